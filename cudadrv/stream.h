/* Events, which are recycled and never destroyed, and the release fence that is made of them. */
#ifndef CUDADRV_STREAM_H
#define CUDADRV_STREAM_H

#include "cudadrv/driver.h"

struct shmbuf_cuda_event {
	CUevent handle;
	int device;
	struct shmbuf_cuda_event *next; /* among the spare ones, or in a fence */
};

/* An event of `device`, whose context is current. */
int event_take(int device, struct shmbuf_cuda_event **out);

/* Block until the event has passed, or only ask. Returns the driver's answer. */
CUresult event_status(const struct shmbuf_cuda_event *event, bool wait);

/* The GPU that a stream belongs to; `device`, whose context is current, for a default stream. */
int stream_device(int device, shmbuf_stream stream, int *out);

/* See gpu_hooks.h. */
int gpu_fence_record(void **fence);
bool gpu_fence_passed(void *fence, bool wait);

#endif
