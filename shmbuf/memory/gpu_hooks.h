/* What the core needs from a GPU. cudadrv/ defines the table; without a GPU, calls give -ENODEV. */
#ifndef SHMBUF_MEMORY_GPU_HOOKS_H
#define SHMBUF_MEMORY_GPU_HOOKS_H

#include "shmbuf/memory/buffer.h"

struct gpu_hooks {
	struct memory_kind memory;

	/*
	 * Let `device` address a peer's GPU segment, which is imported first if `data` is NULL.
	 * Makes no context on the GPU that has the memory. Gives -ENODEV if `device` has no direct
	 * access.
	 */
	int (*map_for)(struct segment *segment, int device);

	/* The NUMA node nearest `device`, or -1 if that is unknown. */
	int (*numa_node)(int device, int *node);

	/* Register a whole host segment, once, and set its `pinned` and its record's. */
	int (*pin)(struct segment *segment);
	void (*unpin)(struct segment *segment);

	/* As shmbuf_tensor_copy(), already checked and not empty, with a side on a GPU. */
	int (*copy)(struct shmbuf_tensor *to, const struct shmbuf_tensor *from,
		    shmbuf_stream stream);

	/* Zero device memory. Complete on return. */
	int (*zero)(int device, void *data, uint64_t size);

	/*
	 * Mark all the work queued so far, on every stream of every GPU that this process uses.
	 * This invalidates any graph capture there, whatever the thread's capture mode.
	 */
	int (*fence_record)(void **fence);

	/* Whether that work is over, by success or failure. A fence that has passed is freed. */
	bool (*fence_passed)(void *fence);

	/* From now on, this thread's queries and frees leave other threads' graph captures alone.
	 */
	int (*relax_capture_mode)(void);

	/* Free `buffer->mirror`, after the buffer's fence has passed. */
	void (*drop_mirror)(struct shmbuf_buffer *buffer);
};

extern const struct gpu_hooks gpu_hooks;

#endif
