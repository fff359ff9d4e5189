/* A pool's policy: when to reclaim blocks, when and how far to grow, and when to shrink. */
#include "shmbuf/base/error.h"
#include "shmbuf/base/latch.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/progress.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"
#include "shmbuf/memory/forks.h"
#include "shmbuf/memory/heap.h"
#include "shmbuf/memory/lender.h"
#include "shmbuf/memory/pool_config.h"

#include <stdlib.h>

#define MAX_GROWTH GIB
#define SURPLUS_ALLOWANCE (32 * MIB)
#define MAX_BUFFER ((uint64_t)1 << 48)

/* With this much waiting for the GPU, an allocation waits too, rather than grow the pool. */
#define MAX_FENCED_BYTES (256 * MIB)

/* How often the progress thread looks at a pool that may have something to give back. */
#define UPKEEP_NS (400 * NS_PER_MS)

/* A block's return is noticed late, and then its segment's idleness, so this allows for both. */
#define EXPIRY_NS ((IDLE_SECONDS - 1) * NS_PER_S)

/* A dropped segment whose memory another process keeps alive. It still counts. */
struct remnant {
	int probe;
	uint64_t bytes;
	struct remnant *next;
};

struct shmbuf_pool {
	struct latch lock;
	uint32_t fork_stamp;
	_Atomic bool destroyed;
	bool expires; /* idle memory goes back */
	bool upkeep_due;
	struct heap heap;
	struct remnant *remnants;
	uint64_t remnant_bytes;
	struct progress_task upkeep; /* added when it first grows */
	pthread_mutex_t growth_lock; /* taken first; committing memory does not hold up releases */
	struct shmbuf_pool_options options;
	struct status_record *record;
};

static _Thread_local struct pool_wait *thread_wait;

static void run_upkeep(struct progress_task *task);

int shmbuf_pool_create(const struct shmbuf_pool_options *options, struct shmbuf_pool **out)
{
	struct shmbuf_pool_options resolved;
	int err = pool_options_resolve(options, &resolved);

	if (err)
		return err;

	struct shmbuf_pool *pool = calloc(1, sizeof(*pool));

	if (!pool)
		return fail_alloc();
	pool->record = status_claim();
	if (!pool->record) {
		free(pool);
		return fail_alloc();
	}
	struct status_pool *shown = &pool->record->pool;

	shown->budget = resolved.budget;
	shown->cache_limit = resolved.cache_limit;
	shown->device = resolved.device;
	snprintf(shown->label, sizeof(shown->label), "%s", resolved.label);
	status_show(pool->record, STATUS_POOL);

	pthread_mutex_init(&pool->growth_lock, NULL);
	pool->fork_stamp = fork_stamp();
	pool->expires = pool_options_expire(options);
	pool->upkeep.run = run_upkeep;
	pool->options = resolved;
	pool->options.label = shown->label;
	heap_init(&pool->heap);
	*out = pool;
	return 0;
}

/* ---- Shrinking ---- */

SLOW_PATH static void schedule_upkeep(struct shmbuf_pool *pool)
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
	int probe = remnant ? host_open_probe(slab->segment) : -1;

	if (probe < 0) {
		free(remnant);
		return;
	}
	*remnant = (struct remnant){ probe, slab->segment->identity.size - slab->released,
				     pool->remnants };
	pool->remnants = remnant;
	count_remnant(pool, (int64_t)remnant->bytes);
	schedule_upkeep(pool);
}

static void forget_remnants(struct shmbuf_pool *pool)
{
	for (struct remnant **place = &pool->remnants, *remnant; (remnant = *place);) {
		if (!pool->destroyed && host_is_in_use(remnant->probe)) {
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
	if ((slab->in_doubt || segment->pinned_by_peer) && segment->device == SHMBUF_CPU)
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

#define ANY_CLASS (~0U)

/* Drops idle slabs, oldest first, until at most `keep` bytes are cached; then unlocks the pool. */
SLOW_PATH static void shrink_and_unlock(struct shmbuf_pool *pool, uint64_t keep,
					unsigned size_class)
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
		forget_remnants(pool);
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
	if (!is_pageable(segment))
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

static void run_upkeep(struct progress_task *task)
{
	struct shmbuf_pool *pool = container_of(task, struct shmbuf_pool, upkeep);
	int64_t now = now_ns();
	struct slab *slab;
	bool again = false;

	latch_lock(&pool->lock);
	pool->upkeep_due = false;
	forget_remnants(pool);
	TAILQ_FOREACH(slab, &pool->heap.slabs, all)
		again |= age_slab(pool, slab, now);
	if (again || pool->remnants)
		schedule_upkeep(pool);
	/* A destroyed pool is freed by the thread that frees its last block. */
	if (pool->destroyed)
		latch_unlock(&pool->lock);
	else
		shrink_and_unlock(pool, pool->options.cache_limit, ANY_CLASS);
}

static void drop_idle(struct shmbuf_pool *pool, unsigned size_class)
{
	latch_lock(&pool->lock);
	shrink_and_unlock(pool, 0, size_class);
}

void shmbuf_pool_destroy(struct shmbuf_pool *pool)
{
	if (!pool || is_inherited(pool->fork_stamp))
		return;
	latch_lock(&pool->lock);
	pool->destroyed = true;
	pool->options.cache_limit = 0;
	shrink_and_unlock(pool, 0, ANY_CLASS);
}

/* ---- Loans ---- */

bool block_is_unwanted(const struct shmbuf_buffer *buffer)
{
	return buffer->pool->destroyed;
}

void block_begin_loan(struct shmbuf_buffer *buffer)
{
	latch_lock(&buffer->pool->lock);
	((struct block *)buffer)->holds++;
	latch_unlock(&buffer->pool->lock);
}

MESSAGE_PATH void block_end_loan(struct shmbuf_buffer *buffer, bool in_doubt)
{
	struct block *block = (struct block *)buffer;
	struct shmbuf_pool *pool = buffer->pool;
	struct slab *slab = block->slab;

	latch_lock(&pool->lock);
	if (unlikely(in_doubt)) {
		block->in_doubt = slab->in_doubt = slab->used = true;
		heap_retire(&pool->heap, slab);
	}
	if (unlikely(!pool->upkeep_due))
		schedule_upkeep(pool);
	if (--block->holds == 0) {
		status_hide(buffer->record);
		heap_free(&pool->heap, block);
	}
	if (unlikely(!slab->segment->live &&
		     (slab->retired || pool->heap.cached > pool->options.cache_limit)))
		shrink_and_unlock(pool, pool->options.cache_limit, ANY_CLASS);
	else
		latch_unlock(&pool->lock);
}

/* ---- Growing ---- */

static int try_alloc(struct shmbuf_pool *pool, uint64_t size, struct block **out)
{
	latch_lock(&pool->lock);
	int err = heap_alloc(&pool->heap, size, out);

	latch_unlock(&pool->lock);
	return err;
}

/* A size class grows by a quarter, rounded down to whole blocks of the size being allocated. */
static uint64_t growth_step(uint64_t class_size, uint64_t size, uint64_t room)
{
	uint64_t step = MIN(MIN(class_size / 4, MAX_GROWTH), room / 2);

	return round_up(MAX(step / size, 1) * size, HUGE_PAGE);
}

/* The caller holds the growth lock, so the pool can only shrink meanwhile. */
static int grow_and_alloc(struct shmbuf_pool *pool, uint64_t size, struct block **out)
{
	uint64_t least = round_up(size, HUGE_PAGE), budget = pool->options.budget;
	uint32_t pool_index = status_index(pool->record);
	unsigned size_class = size_class_of(size);
	struct segment *segment;

	latch_lock(&pool->lock);
	forget_remnants(pool);

	uint64_t room = budget - MIN(budget, pool->heap.size + pool->remnant_bytes);
	uint64_t step = growth_step(pool->heap.class_size[size_class], size, room);

	latch_unlock(&pool->lock);
	if (least > room)
		return fail(ENOMEM, "its budget is %s, of which %s is free, and a segment needs %s",
			    format_size(budget).text, format_size(room).text,
			    format_size(least).text);

	int err = pool->upkeep.slot ? 0 : progress_add(&pool->upkeep, -1);

	if (err)
		return err;
	err = segment_create(&pool->options, step <= room ? step : least, pool_index, &segment);
	if (err == -ENOMEM && step > least)
		err = segment_create(&pool->options, least, pool_index, &segment);
	if (err)
		return err;

	latch_lock(&pool->lock);
	int not_added = heap_add(&pool->heap, segment, size_class);

	err = not_added ? not_added : heap_alloc(&pool->heap, size, out);
	schedule_upkeep(pool);
	latch_unlock(&pool->lock);
	if (not_added)
		segment_destroy(segment);
	return err;
}

/*
 * Size classes peak at different times. Before one grows, drop idle segments of the others, so that
 * the pool stays near its peak of live bytes.
 */
static void drop_surplus(struct shmbuf_pool *pool, uint64_t wanted)
{
	const struct heap *heap = &pool->heap;

	latch_lock(&pool->lock);
	uint64_t fair = MAX(heap->peak_live, heap->live + wanted) / 4 * 5 + SURPLUS_ALLOWANCE;
	uint64_t surplus = heap->size - MIN(heap->size, fair);

	shrink_and_unlock(pool, heap->cached - MIN(heap->cached, surplus), ANY_CLASS);
}

/* No idle segment fits this request, so drop those of `class_to_drop` before making a new one. */
static int alloc_or_grow(struct shmbuf_pool *pool, uint64_t size, unsigned class_to_drop,
			 struct block **out)
{
	pthread_mutex_lock(&pool->growth_lock);
	int err = try_alloc(pool, size, out);

	if (err == -ENOSPC) {
		drop_idle(pool, class_to_drop);
		drop_surplus(pool, size);
		if (pool->options.device != SHMBUF_CPU || pool->options.pinned)
			fence_collect(false);
		err = grow_and_alloc(pool, size, out);
	}
	pthread_mutex_unlock(&pool->growth_lock);
	return err;
}

static void read_stats(struct shmbuf_pool *pool, struct shmbuf_pool_stats *stats)
{
	struct slab *slab;

	latch_lock(&pool->lock);
	forget_remnants(pool);
	*stats = (struct shmbuf_pool_stats){ .size = pool->heap.size + pool->remnant_bytes,
					     .retired = pool->remnant_bytes,
					     .live = pool->heap.live,
					     .peak_live = pool->heap.peak_live,
					     .budget = pool->options.budget };
	TAILQ_FOREACH(slab, &pool->heap.slabs, all) {
		uint64_t size = slab->segment->identity.size;

		*(slab->retired ? &stats->retired : &stats->idle) +=
			size - slab->released - slab->segment->live;
		stats->largest_segment = MAX(stats->largest_segment, size);
		stats->segments++;
	}
	latch_unlock(&pool->lock);
}

/* What is out of the pool's reach. */
static uint64_t live_bytes(struct shmbuf_pool *pool)
{
	latch_lock(&pool->lock);
	uint64_t bytes = pool->heap.live + pool->remnant_bytes;

	latch_unlock(&pool->lock);
	return bytes;
}

static uint64_t bytes_with_handles(struct shmbuf_pool *pool)
{
	struct slab *slab;
	uint64_t bytes = 0;

	latch_lock(&pool->lock);
	TAILQ_FOREACH(slab, &pool->heap.slabs, all)
		for (struct block *block = slab->first; block; block = block->after)
			if (block->holds && !block_has_no_handle(&block->buffer))
				bytes += block->extent.size;
	latch_unlock(&pool->lock);
	return bytes;
}

/* Records who has the pool's memory. Returns whether enough of it may come back by itself. */
static bool explain_shortage(struct shmbuf_pool *pool, uint64_t size)
{
	struct shmbuf_pool_stats stats;
	char cause[256], holders[512] = "";
	FILE *text = fmemopen(holders, sizeof(holders) - 1, "w");
	uint64_t own_loans = 0, forked = forks_waiting_bytes(pool);

	snprintf(cause, sizeof(cause), "%s", shmbuf_last_error());
	if (text) {
		if (forked)
			fprintf(text, ", %s with forked children", format_size(forked).text);
		own_loans = lenders_list_holders(pool, text);
		fclose(text);
	}
	read_stats(pool, &stats);

	uint64_t held = bytes_with_handles(pool);

	error_record(
		"pool '%s' cannot allocate %s: %s. It has %s: %s idle, %s retired, %s with this "
		"process%s",
		pool->options.label, format_size(size).text, cause, format_size(stats.size).text,
		format_size(stats.idle).text, format_size(stats.retired).text,
		format_size(held).text, holders);
	return live_bytes(pool) > held + own_loans &&
	       round_up(held + own_loans + size, HUGE_PAGE) <= stats.budget;
}

static void reclaim_all(bool wait_for_gpu)
{
	forks_collect();
	fence_collect(wait_for_gpu);
	lenders_reclaim();
}

static void release_retired(struct shmbuf_pool *pool)
{
	struct slab *slab;

	latch_lock(&pool->lock);
	TAILQ_FOREACH(slab, &pool->heap.slabs, all)
		if (slab->retired && is_pageable(slab->segment))
			heap_release_holes(&pool->heap, slab);
	latch_unlock(&pool->lock);
}

static int alloc_at_any_cost(struct shmbuf_pool *pool, uint64_t size, struct block **out)
{
	reclaim_all(true);
	release_retired(pool);
	return alloc_or_grow(pool, size, ANY_CLASS, out);
}

/* A release rings no doorbell, so that it can be a single store. */
static int sleep_for_memory(struct pool_wait *wait, int64_t *start_ns)
{
	int err = wait->before_sleep ? wait->before_sleep(wait) : 0;

	/* The interrupt check may run a signal handler, whose allocations are not this call's. */
	thread_wait = NULL;
	if (!err)
		err = deadline_back_off(&wait->deadline, start_ns);
	thread_wait = wait;
	if (err == -ETIMEDOUT)
		return fail_within(err, "timed out after %g s, waiting for memory",
				   wait->deadline.timeout);
	return err;
}

SLOW_PATH static int alloc_slowly(struct shmbuf_pool *pool, uint64_t size, struct block **out)
{
	reclaim_all(fence_waiting_bytes() > MAX(MAX_FENCED_BYTES, 2 * size));

	int err = alloc_or_grow(pool, size, size_class_of(size), out);

	for (int64_t start_ns = 0; err == -ENOMEM;) {
		uint64_t live = live_bytes(pool);

		err = alloc_at_any_cost(pool, size, out);
		if (err != -ENOMEM)
			break;
		if (!explain_shortage(pool, size)) {
			/* The last of the memory may have come back since the attempt. */
			if (thread_wait && live_bytes(pool) < live)
				continue;
			break;
		}
		if (!thread_wait)
			break;

		int ended = sleep_for_memory(thread_wait, &start_ns);

		if (ended)
			return ended;
	}
	return err;
}

void pool_wait_begin(struct pool_wait *wait)
{
	thread_wait = wait;
}

void pool_wait_end(void)
{
	thread_wait = NULL;
}

static int resolve(struct shmbuf_pool **pool)
{
	if (!*pool)
		return shmbuf_pool_default(NULL, pool);
	if (unlikely(is_inherited((*pool)->fork_stamp)))
		return fail(EBADF,
			    "this pool belongs to the parent process; make one after the fork");
	return 0;
}

int shmbuf_pool_alloc(struct shmbuf_pool *pool, uint64_t size, struct shmbuf_buffer **out)
{
	struct block *block;
	int err = resolve(&pool);

	if (err)
		return err;
	if (size > MAX_BUFFER)
		return fail(ENOMEM, "cannot allocate %s", format_size(size).text);

	uint64_t rounded = round_up(MAX(size, 1), SHMBUF_ALIGNMENT);

	err = try_alloc(pool, rounded, &block);
	if (unlikely(err == -ENOSPC))
		err = alloc_slowly(pool, rounded, &block);
	if (err)
		return err;

	struct shmbuf_buffer *buffer = &block->buffer;

	buffer->pool = pool;
	buffer->finish = block_end_loan; /* all its handles together count as one loan */
	buffer_start(buffer, block->slab->segment, size, ROLE_HELD);
	*out = buffer;
	return 0;
}

void shmbuf_pool_trim(struct shmbuf_pool *pool)
{
	if (resolve(&pool))
		return;
	reclaim_all(true);
	release_retired(pool);
	drop_idle(pool, ANY_CLASS);
	fence_collect(false);
}

int shmbuf_pool_get_stats(struct shmbuf_pool *pool, struct shmbuf_pool_stats *out)
{
	int err = resolve(&pool);

	if (err)
		return err;
	forks_collect();
	lenders_reclaim();
	read_stats(pool, out);
	return 0;
}

int shmbuf_pool_device(const struct shmbuf_pool *pool)
{
	return pool ? pool->options.device : SHMBUF_CPU;
}
