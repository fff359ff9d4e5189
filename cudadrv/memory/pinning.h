/* Host memory that GPUs can address. */
#ifndef CUDADRV_MEMORY_PINNING_H
#define CUDADRV_MEMORY_PINNING_H

#include "shmbuf/memory/segment.h"

/* For every GPU; `device` only lends its context. */
int pages_register(int device, void *pages, size_t size);
void pages_unregister(int device, void *pages);

/* With SHMBUF_CPU, through a GPU that the process uses already, if there is one. */
int segment_pin(struct segment *segment, int device);
void segment_unpin(struct segment *segment);

/* Pin the host tensor's segment, if it has one, and say whether it is pinned now. */
bool tensor_try_pin(const struct shmbuf_tensor *tensor, int device);

#endif
