/* What the files of the module shmbuf.torch._native share. */
#ifndef PYTHON_TORCH_TORCH_H
#define PYTHON_TORCH_TORCH_H

#include "python/multiprocessing/multiprocessing.h"

int collate_init(PyObject *module);

/* As tensor_attach_private(), but from a worker's pool if it is large and the budget allows. */
int collate_attach(struct shmbuf_tensor *tensor, uint64_t size);

/* The pool block that holds this range, of those attached since collate_end(); or NULL. */
struct shmbuf_buffer *collate_find_block(const void *data, uint64_t size);
void collate_end(void);

#endif
