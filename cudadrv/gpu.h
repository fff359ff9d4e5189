/*
 * Running work on a GPU, for the rest of the library. launch.h and kernel.cuh cover the kernels.
 *
 *     struct gpu_call call;
 *     struct shmbuf_tensor x, y;
 *     int err = gpu_begin(&call, out->device, stream);
 *
 *     if (err)
 *             return err;
 *     err = gpu_operand(&call, in, GPU_READ | GPU_CONTIGUOUS, &x);
 *     if (!err)
 *             err = gpu_operand(&call, out, GPU_WRITE | GPU_CONTIGUOUS, &y);
 *     if (!err)
 *             err = launch_scale(&call, gpu_grid(&call, count, 1024), 0,
 *                                (struct scale_args){ y.data, x.data, count });
 *     return gpu_end(&call, err);
 *
 * Everything is queued on the call's stream, in order. In a build without CUDA all of this links,
 * and gpu_begin() fails with -ENODEV.
 */
#ifndef CUDADRV_GPU_H
#define CUDADRV_GPU_H

#include "cudadrv/launch.h"

#include <shmbuf/cuda.h>

struct gpu_cleanup;

struct gpu_call {
	int device;
	shmbuf_stream stream;
	unsigned multiprocessors;
	uint64_t memory; /* all that the GPU has */

	/* The rest is cudadrv's. */
	int caller_device;
	shmbuf_stream caller_stream;
	uint64_t other_devices; /* a bit for each ordinal whose default stream is ordered with it */
	bool must_wait;
	struct gpu_cleanup *cleanups;
};

/* Make the device's context current. Calls nest. Only a call that began is ended. */
int gpu_begin(struct gpu_call *call, int device, shmbuf_stream stream);

/*
 * Unless `err` is set, copy staged outputs back. Free the scratch memory, order the other streams,
 * wait if host memory is involved, and restore the context. Returns `err`, or its own failure.
 */
int gpu_end(struct gpu_call *call, int err);

enum gpu_use {
	GPU_READ = SHMBUF_ACCESS_READ,
	GPU_WRITE = SHMBUF_ACCESS_WRITE, /* alone: every element will be overwritten */
	GPU_CONTIGUOUS = 1 << 2,	 /* the kernel takes no strides */
	GPU_LOCAL = 1 << 3,   /* it uses atomics, or several passes: stage all but this GPU's own */
	GPU_ALIGNED = 1 << 4, /* `data` must be a multiple of 16 */
};

/*
 * Set `view` to `tensor`, raw or encoded and from any device, as this call's kernels can address
 * it: in place if it is this GPU's, a peer's, a mirror's, or a host segment's (pinned on demand),
 * and otherwise as a contiguous copy in scratch memory. `view` holds no reference, may be `tensor`,
 * and lasts until gpu_end(). Its elements are aligned to their size.
 */
int gpu_operand(struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use,
		struct shmbuf_tensor *view);

/* Whether gpu_operand() would copy `tensor`: 1, 0, or a negative errno. */
int gpu_would_stage(struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use);

/* Uninitialised device memory, 256-byte aligned, until gpu_end(). Cheap, and never waits. */
int gpu_scratch(struct gpu_call *call, uint64_t size, void **out);

int gpu_fill(struct gpu_call *call, void *data, uint8_t byte, uint64_t size);

/* Between two addresses that this call's kernels could use. */
int gpu_copy(struct gpu_call *call, void *to, const void *from, uint64_t size);

/* From any host memory, which may be reused on return. For small tables. */
int gpu_write(struct gpu_call *call, void *to, const void *host, uint64_t size);

/* To any host memory, for a few words. Waits for the stream, so they are there on return. */
int gpu_read(struct gpu_call *call, void *host, const void *from, uint64_t size);

int gpu_wait(struct gpu_call *call);

/* Blocks for a grid-stride loop: one for each `per_block` items, but no more than fill the GPU. */
static inline unsigned gpu_grid(const struct gpu_call *call, uint64_t items, uint64_t per_block)
{
	uint64_t wanted = (items + per_block - 1) / per_block, most = call->multiprocessors * 32;

	return wanted < 1 ? 1 : (unsigned)(wanted < most ? wanted : most);
}

#endif
