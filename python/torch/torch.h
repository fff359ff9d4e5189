/* What the files of the module shmbuf.torch._native share. */
#ifndef PYTHON_TORCH_TORCH_H
#define PYTHON_TORCH_TORCH_H

#include "python/native/native.h"

/* A receiver copies this much or less into its own memory, so that it keeps nothing else alive. */
#define LARGEST_INLINE (32 * KIB)

int pickled_batch_init(PyObject *module);
int collate_init(PyObject *module);
int mailboxes_init(PyObject *module);

/* A new, empty PickledBatch to receive into. */
PyObject *pickled_batch_new(void);

/* The message of a PickledBatch, valid while that lives. NULL with an exception for any other. */
struct shmbuf_message *pickled_batch_message(PyObject *batch);

/* The stream for a put of a PickledBatch's GPU tensors. */
shmbuf_stream pickled_batch_stream(PyObject *batch);

/* Set by load_torch(), which waits for the first use since it imports PyTorch. */
extern PyObject *torch_tensor_type, *pickle_buffer_type;
int load_torch(void);

/* Whether it lies in PyTorch's shared memory. An exception counts as true, and stays set. */
bool torch_is_shared(PyObject *tensor);

/*
 * Describe a plain torch.Tensor whose memory holds its values, on the host unless `gpu_too`.
 * @return 1 with a new reference to what keeps that memory alive, 0 for anything else, or
 * PY_RAISED.
 */
int plain_tensor_describe(PyObject *object, bool gpu_too, struct shmbuf_tensor *out,
			  PyObject **owner);

/* Give a described tensor `size` bytes of ordinary memory. */
int tensor_attach_private(struct shmbuf_tensor *tensor, uint64_t size);

/* The same from a worker's pool, if it is large and the budget allows. */
int collate_attach(struct shmbuf_tensor *tensor, uint64_t size);

/* The pool block that holds this range, of those attached since collate_end(); or NULL. */
struct shmbuf_buffer *collate_find_block(const void *data, uint64_t size);
void collate_end(void);

#endif
