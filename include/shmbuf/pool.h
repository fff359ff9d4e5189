/*
 * A pool is a set of shared segments that this process allocates from; a buffer is a counted block
 * of memory, 256-byte aligned if it is a pool's.
 *
 * In a forked child, inherited buffers stay readable and are never reused, releasing them does
 * nothing, and an inherited pool refuses to allocate. The default pools start afresh.
 */
#ifndef SHMBUF_POOL_H
#define SHMBUF_POOL_H

#include <shmbuf/base.h>

#define SHMBUF_ALIGNMENT 256

struct shmbuf_pool;
struct shmbuf_buffer;

enum shmbuf_placement {
	SHMBUF_PLACE_LOCAL = 0,	     /* the NUMA node of the thread that grows the pool */
	SHMBUF_PLACE_NODE = 1,	     /* the node that `near` names */
	SHMBUF_PLACE_INTERLEAVE = 2, /* page by page over all nodes */
	SHMBUF_PLACE_GPU = 3,	     /* the node nearest the GPU whose ordinal is `near` */
};

struct shmbuf_pool_options {
	const char *label; /* shown by `shmbuf ls` */
	int device;
	enum shmbuf_placement placement;
	int near;
	bool pinned;	      /* register host segments with CUDA as they are made */
	uint64_t budget;      /* most bytes in all; 0: SHMBUF_BUDGET, else 3/4 of the memory */
	uint64_t cache_limit; /* most bytes of idle segments; 0: SHMBUF_CACHE, else 1/8 of it */
	uint64_t reserved[4];
};

struct shmbuf_pool_stats {
	uint64_t size;	  /* live + idle + retired */
	uint64_t live;	  /* in buffers that this process or a peer holds */
	uint64_t idle;	  /* ready to be allocated */
	uint64_t retired; /* unusable until the rest of their segment is back */
	uint64_t peak_live;
	uint64_t segments;
	uint64_t largest_segment;
	uint64_t budget;
	uint64_t reserved[4];
};

SHMBUF_API int shmbuf_pool_create(const struct shmbuf_pool_options *options,
				  struct shmbuf_pool **out);

/** Give up the handle. Buffers stay valid, and the pool goes with the last of them. */
SHMBUF_API void shmbuf_pool_destroy(struct shmbuf_pool *pool);

/**
 * The process-wide pool for the device, placement and pinning in `options`, made on first use.
 * Never destroy it. Wherever a pool is asked for, NULL means the default of the device.
 */
SHMBUF_API int shmbuf_pool_default(const struct shmbuf_pool_options *options,
				   struct shmbuf_pool **out);

/**
 * Allocate `size` bytes of committed memory, with whatever they last held. At the budget it waits
 * for no peer's release, and at most 5 s for memory that queued GPU work or a peer's unmapping
 * holds.
 * @return 0, or -ENOMEM with the sizes and the holders in the error text.
 */
SHMBUF_API int shmbuf_pool_alloc(struct shmbuf_pool *pool, uint64_t size,
				 struct shmbuf_buffer **out);

/** Take back what peers have released, and give every idle segment to the system. Waits at most 2 s
 * for the GPU. */
SHMBUF_API void shmbuf_pool_trim(struct shmbuf_pool *pool);

SHMBUF_API int shmbuf_pool_get_stats(struct shmbuf_pool *pool, struct shmbuf_pool_stats *out);
SHMBUF_API int shmbuf_pool_device(const struct shmbuf_pool *pool);

/** Count references to memory from elsewhere. `release(context)` runs after the last one. */
SHMBUF_API int shmbuf_buffer_wrap(void *data, uint64_t size, int device,
				  void (*release)(void *context), void *context,
				  struct shmbuf_buffer **out);

SHMBUF_API struct shmbuf_buffer *shmbuf_buffer_ref(struct shmbuf_buffer *buffer);

/** Never waits, and never calls CUDA for a pool's or a peer's memory: safe in any deleter. */
SHMBUF_API void shmbuf_buffer_unref(struct shmbuf_buffer *buffer);

SHMBUF_API void *shmbuf_buffer_data(const struct shmbuf_buffer *buffer);
SHMBUF_API uint64_t shmbuf_buffer_size(const struct shmbuf_buffer *buffer);

/** The pool of this process that `buffer` came from, or NULL. */
SHMBUF_API struct shmbuf_pool *shmbuf_buffer_pool(const struct shmbuf_buffer *buffer);

#endif
