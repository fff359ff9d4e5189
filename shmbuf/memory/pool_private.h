/* A pool, as pool.c, which allocates, and pool_shrink.c, which gives memory back, share it. */
#ifndef SHMBUF_MEMORY_POOL_PRIVATE_H
#define SHMBUF_MEMORY_POOL_PRIVATE_H

#include "shmbuf/base/latch.h"
#include "shmbuf/base/progress.h"
#include "shmbuf/memory/heap.h"

struct shmbuf_pool {
	struct latch lock;
	uint32_t fork_stamp;
	_Atomic bool destroyed;
	bool expires; /* idle memory goes back */
	bool upkeep_due;
	void *_Atomic waiter; /* the thread whose turn it is to wait for memory */
	struct heap heap;
	struct remnant *remnants;
	uint64_t remnant_bytes;
	struct progress_task upkeep; /* added when it first grows */
	pthread_mutex_t growth_lock; /* taken first; committing memory does not hold up releases */
	struct shmbuf_pool_options options;
	struct status_record *record;
};

#define ANY_CLASS (~0U)

/* These need the pool's lock. */
SLOW_PATH void pool_schedule_upkeep(struct shmbuf_pool *pool);
void pool_forget_remnants(struct shmbuf_pool *pool);

/* Drops idle slabs, oldest first, until at most `keep` bytes are cached; then unlocks the pool. */
SLOW_PATH void pool_shrink_and_unlock(struct shmbuf_pool *pool, uint64_t keep, unsigned size_class);

/* The rest take it. */
void pool_run_upkeep(struct progress_task *task);
void pool_drop_idle(struct shmbuf_pool *pool, unsigned size_class);
void pool_drop_surplus(struct shmbuf_pool *pool, uint64_t wanted);
void pool_release_retired(struct shmbuf_pool *pool);
void pool_trim(struct shmbuf_pool *pool);

/* Take back, for every pool, what children, GPUs and peers have finished with. Never waits. */
void pools_reclaim(void);

#endif
