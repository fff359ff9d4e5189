/* How a pool allocates: when it reclaims blocks, how far it grows, and when it waits. */
#include "shmbuf/base/error.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"
#include "shmbuf/memory/forks.h"
#include "shmbuf/memory/lender.h"
#include "shmbuf/memory/pool_config.h"
#include "shmbuf/memory/pool_private.h"

#include <stdlib.h>

#define MAX_GROWTH GIB
#define MAX_BUFFER ((uint64_t)1 << 48)

/*
 * How long an allocation that is given no timeout waits, once the pool cannot grow. The GPU's work
 * may be another library's, and never end. Peers unmap what is dropped within a second.
 */
#define FENCE_WAIT_SECONDS 5
#define UNMAP_WAIT_SECONDS 1

static _Thread_local struct pool_wait *thread_wait;
static _Thread_local bool is_sending;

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
	pool->upkeep.run = pool_run_upkeep;
	pool->options = resolved;
	pool->options.label = shown->label;
	heap_init(&pool->heap);
	*out = pool;
	return 0;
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

static void end_hold(struct shmbuf_buffer *buffer, bool in_doubt, bool of_handles)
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
		pool_schedule_upkeep(pool);
	if (--block->holds) {
		slab->segment->lent_only += of_handles ? block->extent.size : 0;
	} else {
		slab->segment->lent_only -= of_handles ? 0 : block->extent.size;
		status_hide(buffer->record);
		heap_free(&pool->heap, block);
	}
	if (unlikely(!slab->segment->live &&
		     (slab->retired || pool->heap.cached > pool->options.cache_limit)))
		pool_shrink_and_unlock(pool, pool->options.cache_limit, ANY_CLASS);
	else
		latch_unlock(&pool->lock);
}

MESSAGE_PATH void block_end_loan(struct shmbuf_buffer *buffer, bool in_doubt)
{
	end_hold(buffer, in_doubt, false);
}

/* All of a block's handles together are one hold on it, as each loan is. */
MESSAGE_PATH static void finish_handles(struct shmbuf_buffer *buffer, bool in_doubt)
{
	end_hold(buffer, in_doubt, true);
}

/* ---- Growing ---- */

/* Under the pool's lock, so that measure_own_use() never takes a send's copy for a held block. */
static int take_block(struct shmbuf_pool *pool, uint64_t size, struct block **out)
{
	int err = heap_alloc(&pool->heap, size, out);

	if (!err)
		atomic_store_explicit(&(*out)->buffer.sender,
				      is_sending ? __builtin_thread_pointer() : NULL,
				      memory_order_relaxed);
	return err;
}

static int try_alloc(struct shmbuf_pool *pool, uint64_t size, struct block **out)
{
	latch_lock(&pool->lock);
	int err = take_block(pool, size, out);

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
	pool_forget_remnants(pool);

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
	/* Halved, not cut to the least: under `ulimit -f` that would take many descriptors. */
	for (step = step <= room ? step : least;;
	     step = MAX(round_up(step / 2, HUGE_PAGE), least)) {
		err = segment_create(&pool->options, step, pool_index, &segment);
		if (err != -ENOMEM || step <= least)
			break;
	}
	if (err)
		return err;

	latch_lock(&pool->lock);
	int not_added = heap_add(&pool->heap, segment, size_class);

	err = not_added ? not_added : take_block(pool, size, out);
	pool_schedule_upkeep(pool);
	latch_unlock(&pool->lock);
	if (not_added)
		segment_destroy(segment);
	return err;
}

/* No idle segment fits this request, so drop those of `class_to_drop` before making a new one. */
static int alloc_or_grow(struct shmbuf_pool *pool, uint64_t size, unsigned class_to_drop,
			 struct block **out)
{
	pthread_mutex_lock(&pool->growth_lock);
	latch_lock(&pool->lock);

	int err = take_block(pool, size, out);

	if (err == -ENOSPC) {
		/* Under the same lock, or it would drop a segment that has just come back and fits.
		 */
		pool_shrink_and_unlock(pool, 0, class_to_drop);
		pool_drop_surplus(pool, size);
		err = grow_and_alloc(pool, size, out);
	} else {
		latch_unlock(&pool->lock);
	}
	pthread_mutex_unlock(&pool->growth_lock);
	return err;
}

static void read_stats(struct shmbuf_pool *pool, struct shmbuf_pool_stats *stats)
{
	struct slab *slab;

	latch_lock(&pool->lock);
	pool_forget_remnants(pool);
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

static uint64_t remnant_bytes(struct shmbuf_pool *pool)
{
	latch_lock(&pool->lock);
	uint64_t bytes = pool->remnant_bytes;

	latch_unlock(&pool->lock);
	return bytes;
}

static uint64_t freed_blocks(struct shmbuf_pool *pool)
{
	latch_lock(&pool->lock);
	uint64_t count = pool->heap.frees;

	latch_unlock(&pool->lock);
	return count;
}

/* In live blocks and in remnants. */
static uint64_t live_bytes(struct shmbuf_pool *pool)
{
	latch_lock(&pool->lock);
	uint64_t bytes = pool->heap.live + pool->remnant_bytes;

	latch_unlock(&pool->lock);
	return bytes;
}

struct own_use {
	uint64_t held; /* in blocks with handles, except copies that other threads are sending */
	uint64_t unusable; /* the rest of their segments, where those are of another size class */
};

static struct own_use measure_own_use(struct shmbuf_pool *pool, uint64_t size)
{
	struct own_use use = { 0 };
	struct slab *slab;

	latch_lock(&pool->lock);
	TAILQ_FOREACH(slab, &pool->heap.slabs, all) {
		uint64_t held = 0;

		for (struct block *block = slab->first; block; block = block->after) {
			const void *sender = block->buffer.sender;

			if (block->holds && !block_has_no_handle(&block->buffer) &&
			    (!sender || sender == __builtin_thread_pointer()))
				held += block->extent.size;
		}
		use.held += held;
		if (held && !slab->retired && slab->size_class != size_class_of(size))
			use.unusable += slab->segment->identity.size - held;
	}
	latch_unlock(&pool->lock);
	return use;
}

/* What a shortage can wait for. */
struct prospect {
	bool fits;    /* beside what this process keeps */
	bool can_end; /* enough memory may come back by itself */
	int seconds;  /* how long to wait for that without a timeout; 0 if only peers can end it */
};

/* Whether the cleanup thread may be about to free memory that this pool could use. */
static bool awaits_cleanup(const struct shmbuf_pool *pool)
{
	return pool->options.device != SHMBUF_CPU && fence_is_cleaning();
}

/* Records who has the pool's memory. */
static struct prospect explain_shortage(struct shmbuf_pool *pool, uint64_t size)
{
	struct shmbuf_pool_stats stats;
	char cause[256], holders[512] = "";
	FILE *text = fmemopen(holders, sizeof(holders) - 1, "w");
	uint64_t own_loans = 0, forked = forks_waiting_bytes(pool);
	uint64_t fenced = fence_waiting_bytes(pool), remnants = remnant_bytes(pool);

	snprintf(cause, sizeof(cause), "%s", shmbuf_last_error());
	if (text) {
		if (forked)
			fprintf(text, ", %s with forked children", format_size(forked).text);
		if (remnants)
			fprintf(text, ", %s that a dead peer's child or a pin keeps alive",
				format_size(remnants).text);
		if (fenced)
			fprintf(text, ", %s released behind queued GPU work",
				format_size(fenced).text);
		own_loans = lenders_list_holders(pool, text);
		fclose(text);
	}
	read_stats(pool, &stats);

	struct own_use use = measure_own_use(pool, size);
	uint64_t held = use.held;

	error_record(
		"pool '%s' cannot allocate %s: %s. It has %s: %s idle, %s retired, %s with this "
		"process%s",
		pool->options.label, format_size(size).text, cause, format_size(stats.size).text,
		format_size(stats.idle).text, format_size(stats.retired).text,
		format_size(held).text, holders);

	bool on_its_way = fenced || awaits_cleanup(pool);
	bool unmapping = pool->options.device != SHMBUF_CPU && stats.retired;
	uint64_t kept = held + own_loans;

	/* Some of `kept` may be the mirrors of fenced buffers. */
	if (round_up(kept - MIN(held, fenced) + (fenced ? 0 : use.unusable) + size, HUGE_PAGE) >
	    stats.budget)
		return (struct prospect){ false };
	return (struct prospect){ true, on_its_way || live_bytes(pool) > kept,
				  on_its_way ? FENCE_WAIT_SECONDS
					     : unmapping * UNMAP_WAIT_SECONDS };
}

static int reclaim_and_alloc(struct shmbuf_pool *pool, uint64_t size, struct block **out)
{
	pools_reclaim();
	pool_release_retired(pool);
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
	pools_reclaim();

	int err = alloc_or_grow(pool, size, size_class_of(size), out);

	for (int64_t start_ns = 0; err == -ENOMEM;) {
		uint64_t live = live_bytes(pool), frees = freed_blocks(pool);
		uint32_t drops = segments_dropped;
		bool awaited = awaits_cleanup(pool) || fence_waiting_bytes(pool);

		err = reclaim_and_alloc(pool, size, out);
		if (err != -ENOMEM)
			break;

		struct prospect prospect = explain_shortage(pool, size);

		if (thread_wait && prospect.can_end) {
			int ended = sleep_for_memory(thread_wait, &start_ns);

			if (ended)
				return ended;
			continue;
		}

		/* The last of the memory may have come back since the attempt. */
		bool changed = (awaited && !awaits_cleanup(pool) && !fence_waiting_bytes(pool)) ||
			       drops != segments_dropped || live_bytes(pool) < live ||
			       (prospect.fits && thread_wait && freed_blocks(pool) != frees);

		if (!changed && !gpu_back_off(&start_ns, is_sending ? 0 : prospect.seconds))
			break;
	}
	return err;
}

void pool_wait_begin(struct pool_wait *wait)
{
	thread_wait = wait;
}

int pool_wait_take_turn(struct pool_wait *wait, struct shmbuf_pool *pool, uint64_t total)
{
	void *self = __builtin_thread_pointer();
	int64_t start_ns = 0;

	if (total > pool->options.budget)
		return fail_within(-ENOMEM, "the message needs %s", format_size(total).text);
	for (;;) {
		void *waiter = NULL;

		if (atomic_compare_exchange_strong(&pool->waiter, &waiter, self))
			wait->turn = pool;
		/* A signal handler may send while its own thread has the turn. */
		if (!waiter || waiter == self)
			return 0;

		int err = sleep_for_memory(wait, &start_ns);

		if (err)
			return err;
	}
}

void pool_wait_end(struct pool_wait *wait)
{
	if (wait->turn)
		wait->turn->waiter = NULL;
	thread_wait = NULL;
}

void pool_set_sending(bool sending)
{
	is_sending = sending;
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
	buffer->finish = finish_handles;
	buffer_start(buffer, block->slab->segment, size, ROLE_HELD);
	*out = buffer;
	return 0;
}

void shmbuf_pool_trim(struct shmbuf_pool *pool)
{
	if (!resolve(&pool))
		pool_trim(pool);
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
