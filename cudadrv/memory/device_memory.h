/* Device segments: virtual memory allocations, which live while anyone has an fd or a mapping. */
#ifndef CUDADRV_MEMORY_DEVICE_MEMORY_H
#define CUDADRV_MEMORY_DEVICE_MEMORY_H

#include "shmbuf/memory/segment.h"

/* See struct memory_kind. */
int device_memory_headroom(int device, uint64_t *available, uint64_t *total);
int device_memory_create(struct segment *segment, const struct shmbuf_pool_options *options);
int device_memory_import(struct segment *segment);
void device_memory_destroy(struct segment *segment);

/* Let `device` reach the segment around `address`. Returns -ENOENT, silently, if there is none. */
int device_memory_grant(const void *address, int device);

#endif
