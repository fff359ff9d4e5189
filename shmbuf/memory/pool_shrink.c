/* How a pool gives memory back: at its cache limit, with age, before it grows, and when trimmed. */
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"
#include "shmbuf/memory/forks.h"
#include "shmbuf/memory/lender.h"
#include "shmbuf/memory/pool_config.h"
#include "shmbuf/memory/pool_private.h"

#include <stdlib.h>

#define SURPLUS_ALLOWANCE (32 * MIB)

/* How long a trim waits for the GPU, whose work may be another library's. */
#define TRIM_WAIT_SECONDS 2

/* How often the progress thread looks at a pool that may have something to give back. */
#define UPKEEP_NS (400 * NS_PER_MS)

/* A block's return is noticed late, and then its segment's idleness, so this allows for both. */
#define EXPIRY_NS ((IDLE_SECONDS - 1) * NS_PER_S)

/* A dropped segment whose memory a process keeps alive. It still counts. */
struct remnant {
	int probe;
	uint64_t id, bytes;
	struct remnant *next;
};

SLOW_PATH void pool_schedule_upkeep(struct shmbuf_pool *pool)
{
	pool->upkeep_due = true;
	progress_schedule(&pool->upkeep, UPKEEP_NS);
}

static void count_remnant(struct shmbuf_pool *pool, int64_t bytes)
{
	pool->remnant_bytes += bytes;
	pool->record->pool.dropped = pool->remnant_bytes;
}

/* With no memory or descriptor to follow it, it goes uncounted. */
static void add_remnant(struct shmbuf_pool *pool, const struct slab *slab)
{
	struct remnant *remnant = malloc(sizeof(*remnant));
	int probe = remnant ? segment_open_probe(slab->segment) : -1;

	if (probe < 0) {
		free(remnant);
		return;
	}
	*remnant =
		(struct remnant){ probe, slab->segment->identity.id,
				  slab->segment->identity.size - slab->released, pool->remnants };
	pool->remnants = remnant;
	count_remnant(pool, (int64_t)remnant->bytes);
	pool_schedule_upkeep(pool);
}

void pool_forget_remnants(struct shmbuf_pool *pool)
{
	for (struct remnant **place = &pool->remnants, *remnant; (remnant = *place);) {
		if (!pool->destroyed && segment_is_in_use(remnant->probe, remnant->id)) {
			place = &remnant->next;
			continue;
		}
		*place = remnant->next;
		count_remnant(pool, -(int64_t)remnant->bytes);
		fd_close(remnant->probe);
		free(remnant);
	}
}

/* Whether the kernel can take pages back from it while other processes still map it. */
static bool is_pageable(const struct segment *segment)
{
	return !segment_gpu_visible(segment) && !segment->pinned_by_peer;
}

static void remove_slab(struct shmbuf_pool *pool, struct slab *slab, struct slab_list *dropped)
{
	const struct segment *segment = slab->segment;

	if (slab->in_doubt && is_pageable(segment))
		heap_release_holes(&pool->heap, slab);
	if (slab->in_doubt || segment->pinned_by_peer || segment->device != SHMBUF_CPU)
		add_remnant(pool, slab);
	heap_remove(&pool->heap, slab, dropped);
}

/* Releasing the pages frees them at once, though a stopped peer or a socket still has the file. */
static void destroy_slabs(struct slab_list *dropped)
{
	if (TAILQ_EMPTY(dropped))
		return;
	for (struct slab *slab = TAILQ_FIRST(dropped), *next; slab; slab = next) {
		next = TAILQ_NEXT(slab, all);
		if (!slab->in_doubt && slab->segment->device == SHMBUF_CPU)
			host_release_pages(slab->segment, 0, slab->segment->identity.size);
		segment_destroy(slab->segment);
		free(slab);
	}
	lenders_note_dropped_segments();
}

SLOW_PATH void pool_shrink_and_unlock(struct shmbuf_pool *pool, uint64_t keep, unsigned size_class)
{
	struct slab_list dropped = TAILQ_HEAD_INITIALIZER(dropped);
	struct heap *heap = &pool->heap;

	for (struct slab *slab = TAILQ_FIRST(&heap->slabs), *next; slab; slab = next) {
		bool surplus = heap->cached > keep &&
			       (size_class == ANY_CLASS || size_class == slab->size_class);

		next = TAILQ_NEXT(slab, all);
		if (!slab->segment->live && (slab->retired || surplus))
			remove_slab(pool, slab, &dropped);
	}
	bool finished = pool->destroyed && TAILQ_EMPTY(&heap->slabs);

	latch_unlock(&pool->lock);
	destroy_slabs(&dropped);
	if (finished) {
		progress_remove(&pool->upkeep);
		pool_forget_remnants(pool);
		heap_finish(heap);
		status_free(pool->record);
		free(pool);
	}
}

/*
 * Retire a slab that has had idle memory for long enough, and give back what is free in a retired
 * one. Returns whether a later look could find more to do, even if no block is freed meanwhile.
 */
static bool age_slab(struct shmbuf_pool *pool, struct slab *slab, int64_t now)
{
	const struct segment *segment = slab->segment;
	bool changed = slab->used;

	slab->used = false;
	slab->used_ns = changed ? now : slab->used_ns;
	/* Pinning has brought back the pages that were released. */
	if (!is_pageable(segment) && slab->released) {
		pool->heap.size += slab->released;
		segment->record->segment.released = slab->released = 0;
	}
	/* Such memory only goes back whole. */
	if (!is_pageable(segment) && segment->live)
		return false;
	if (!slab->retired && pool->expires &&
	    segment->identity.size - segment->live >= HUGE_PAGE) {
		if (now - slab->used_ns < EXPIRY_NS)
			return true;
		heap_retire(&pool->heap, slab);
		changed = true;
	}
	if (slab->retired && segment->live && changed)
		heap_release_holes(&pool->heap, slab);
	return false;
}

void pool_run_upkeep(struct progress_task *task)
{
	struct shmbuf_pool *pool = container_of(task, struct shmbuf_pool, upkeep);
	int64_t now = now_ns();
	struct slab *slab;
	bool again = false;

	latch_lock(&pool->lock);
	pool->upkeep_due = false;
	pool_forget_remnants(pool);
	TAILQ_FOREACH(slab, &pool->heap.slabs, all)
		again |= age_slab(pool, slab, now);
	if (again || pool->remnants)
		pool_schedule_upkeep(pool);
	/* A destroyed pool is freed by the thread that frees its last block. */
	if (pool->destroyed)
		latch_unlock(&pool->lock);
	else
		pool_shrink_and_unlock(pool, pool->options.cache_limit, ANY_CLASS);
}

void pool_drop_idle(struct shmbuf_pool *pool, unsigned size_class)
{
	latch_lock(&pool->lock);
	pool_shrink_and_unlock(pool, 0, size_class);
}

void shmbuf_pool_destroy(struct shmbuf_pool *pool)
{
	if (!pool || is_inherited(pool->fork_stamp))
		return;
	latch_lock(&pool->lock);
	pool->destroyed = true;
	pool->options.cache_limit = 0;
	pool_shrink_and_unlock(pool, 0, ANY_CLASS);
}

/*
 * Size classes peak at different times. Before one grows, drop idle segments of the others, so that
 * the pool stays near its peak of live bytes.
 */
void pool_drop_surplus(struct shmbuf_pool *pool, uint64_t wanted)
{
	const struct heap *heap = &pool->heap;

	latch_lock(&pool->lock);
	uint64_t fair = MAX(heap->peak_live, heap->live + wanted) / 4 * 5 + SURPLUS_ALLOWANCE;
	uint64_t surplus = heap->size - MIN(heap->size, fair);

	pool_shrink_and_unlock(pool, heap->cached - MIN(heap->cached, surplus), ANY_CLASS);
}

void block_shrink_segment(struct shmbuf_buffer *buffer)
{
	struct shmbuf_pool *pool = buffer->pool;
	struct slab *slab = ((struct block *)buffer)->slab;
	const struct segment *segment = slab->segment;

	latch_lock(&pool->lock);
	if (!slab->retired && is_pageable(segment) && segment->identity.size <= HUGE_PAGE &&
	    segment->live < segment->identity.size / 4) {
		heap_retire(&pool->heap, slab);
		heap_release_holes(&pool->heap, slab);
	}
	latch_unlock(&pool->lock);
}

void pool_release_retired(struct shmbuf_pool *pool)
{
	struct slab *slab;

	latch_lock(&pool->lock);
	TAILQ_FOREACH(slab, &pool->heap.slabs, all)
		if (slab->retired && is_pageable(slab->segment))
			heap_release_holes(&pool->heap, slab);
	latch_unlock(&pool->lock);
}

void pools_reclaim(void)
{
	forks_collect();
	fence_collect();
	lenders_reclaim();
}

static bool gpu_holds_memory(void)
{
	return fence_has_work || fence_is_cleaning();
}

/* The last pass begins after the cleanup thread has finished, which may have freed blocks. */
void pool_trim(struct shmbuf_pool *pool)
{
	for (int64_t start_ns = 0;;) {
		bool was_held = gpu_holds_memory();

		pools_reclaim();
		pool_release_retired(pool);
		pool_drop_idle(pool, ANY_CLASS);
		if (gpu_holds_memory() ? !gpu_back_off(&start_ns, TRIM_WAIT_SECONDS) : !was_held)
			break;
	}
	latch_lock(&pool->lock);
	pool_forget_remnants(pool);
	latch_unlock(&pool->lock);
}
