/*
 * Copies through a few pinned slots, for memory that a GPU cannot reach. One slot fills while
 * another drains, so a long copy runs at the speed of its slower half.
 */
#ifndef CUDADRV_COPY_BOUNCE_H
#define CUDADRV_COPY_BOUNCE_H

#include "cudadrv/gpu.h"

/* From any host memory, which has been read when this returns. */
int bounce_from_host(struct gpu_call *call, void *to, const void *from, uint64_t size);

/* Between the call's GPU and another, whose half runs on its default stream. Never blocks. */
int bounce_between(struct gpu_call *call, void *to, int to_device, const void *from,
		   int from_device, uint64_t size);

#endif
