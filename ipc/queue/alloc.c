/* The allocator in a queue's memory: power-of-two size classes, each with lock-free stacks. */
#include "ipc/queue/sweep.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/memfd.h"

#include <stdlib.h>
#include <sys/mman.h>

/* A class of more units than this is searched for ended leases eight times for each doubling. */
#define FEW_UNITS 64

static struct arena_class *shared_class(const struct arena *arena, uint32_t id)
{
	return &arena->header->classes[class_of(id)];
}

/* The tag changes with every push and pop, so that a stale exchange fails. */
static uint64_t next_top(uint64_t top, uint32_t id)
{
	return ((top >> 32) + 1) << 32 | id;
}

/* Push a chain of blocks that runs from `first` to `last`. */
static void push(_Atomic uint64_t *stack, uint32_t first, struct block_state *last)
{
	uint64_t top = *stack;

	/* The exchange publishes the link, and pairs with the load of the top in pop(). */
	do
		atomic_store_explicit(&last->next_free, (uint32_t)top, memory_order_relaxed);
	while (!atomic_compare_exchange_weak(stack, &top, next_top(top, first)));
}

/* @return 0, -ENOENT if the stack is empty, or another negative errno. */
static int pop(struct arena *arena, _Atomic uint64_t *stack,
	       int (*find)(struct arena *, uint32_t, struct arena_block *), struct arena_block *out)
{
	for (uint64_t top = *stack; (uint32_t)top != NO_BLOCK;) {
		int err = find(arena, (uint32_t)top, out);

		if (err ||
		    atomic_compare_exchange_weak(stack, &top, next_top(top, out->state->next_free)))
			return err;
	}
	return -ENOENT;
}

/* Each class of slabs has its own count, on the cache line that its stack has brought in. */
static void count_idle(struct arena *arena, const struct arena_block *block, int64_t blocks)
{
	if (class_has_slabs(class_of(block->id)))
		shared_class(arena, block->id)->idle += blocks * (int64_t)block->capacity;
	else
		arena->header->idle += blocks * (int64_t)block->state->committed;
}

/* Call after the push: arena_trim() clears the word before it takes the stack. */
static void note_freed(struct arena_class *shared, uint32_t freed_at)
{
	uint32_t oldest = shared->oldest_freed;

	if (!oldest || freed_at < oldest)
		shared->oldest_freed = freed_at;
}

static int pop_cached(struct arena *arena, unsigned size_class, struct arena_block *out)
{
	int err = pop(arena, &arena->header->classes[size_class].cached, arena_find, out);

	if (!err)
		count_idle(arena, out, -1);
	return err;
}

void arena_decommit(struct arena *arena, const struct arena_block *unit)
{
	uint64_t committed = atomic_exchange(&unit->state->committed, 0);
	int failed = madvise(unit->data, unit->capacity, MADV_REMOVE);

	/* Locked pages cannot be removed, and after mlockall() all are. */
	if (failed) {
		munlock(unit->data, unit->capacity);
		failed = madvise(unit->data, unit->capacity, MADV_REMOVE);
	}
	arena->header->committed -= (int64_t)committed;

	/* A sweep tries again, unless the kernel never removes pages. */
	if (failed && errno == ENOMEM)
		arena->header->sweep_wanted = true;
	else
		push(&shared_class(arena, unit->id)->decommitted, unit->id, unit->state);
}

void arena_free(struct arena *arena, const struct arena_block *block)
{
	struct arena_header *header = arena->header;
	struct arena_class *shared = shared_class(arena, block->id);
	int64_t committed = (int64_t)block->state->committed;
	uint32_t now = arena_seconds();

	if (class_of(block->id) == TICKET_CLASS)
		*(_Atomic uint64_t *)block->data = 0;
	arena_set_owner(block, OWNER_NONE);
	if (!class_has_slabs(class_of(block->id)) &&
	    (!committed || arena->closed || header->committed > (int64_t)header->budget ||
	     header->idle + committed > (int64_t)header->cache_limit)) {
		arena_decommit(arena, block);
		return;
	}
	atomic_store_explicit(&block->state->freed_at, now, memory_order_relaxed);
	count_idle(arena, block, 1);
	push(&shared->cached, block->id, block->state);
	note_freed(shared, now);
}

/* Step along a stack that the caller has taken. If that fails, the rest is left to a sweep. */
static bool take_next(struct arena *arena, uint32_t *id, struct arena_block *out)
{
	if (*id == NO_BLOCK)
		return false;
	if (arena_find(arena, *id, out)) {
		arena->header->sweep_wanted = true;
		return false;
	}
	*id = out->state->next_free;
	return true;
}

static uint32_t unit_of(const struct arena_block *block)
{
	return index_of(block->id) >> slab_bits(class_of(block->id));
}

/* The blocks that stay go back on the stack first, since giving memory back is slow. */
void arena_trim(struct arena *arena, unsigned size_class, uint32_t freed_by)
{
	struct arena_class *shared = &arena->header->classes[size_class];
	uint32_t units = shared->count, whole = unit_blocks(size_class);
	uint16_t *old_blocks = calloc(units + 1, sizeof(*old_blocks)); /* in each unit */
	struct arena_block block;

	if (!old_blocks)
		return;
	shared->oldest_freed = 0;

	uint64_t top = shared->cached;

	while (!atomic_compare_exchange_weak(&shared->cached, &top, next_top(top, NO_BLOCK)))
		continue;
	for (uint32_t id = top; take_next(arena, &id, &block);)
		if (block.state->freed_at <= freed_by && unit_of(&block) < units)
			old_blocks[unit_of(&block)]++;
	for (uint32_t id = top; take_next(arena, &id, &block);) {
		uint32_t freed_at = block.state->freed_at;

		if (old_blocks[MIN(unit_of(&block), units)] == whole) {
			count_idle(arena, &block, -1);
			continue;
		}
		push(&shared->cached, block.id, block.state);
		if (freed_at > freed_by)
			note_freed(shared, freed_at);
	}
	for (uint32_t unit = 0; unit < units; unit++)
		if (old_blocks[unit] == whole &&
		    !arena_find_unit(arena, unit_id(size_class, unit), &block))
			arena_decommit(arena, &block);
	free(old_blocks);
}

void arena_trim_all(struct arena *arena)
{
	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++)
		if (arena->header->classes[size_class].oldest_freed)
			arena_trim(arena, size_class, UINT32_MAX);
}

static int commit(struct arena *arena, const struct arena_block *unit, uint64_t size)
{
	uint64_t step = MIN(unit->capacity, HUGE_PAGE), start = unit->state->committed;

	if (start >= size)
		return 0;

	uint64_t end = round_up(size, step);
	int err = arena_reserve(arena, end - start);

	if (err)
		return err;
	for (uint64_t at = start; !err && at < end; at += step) {
		/* Set first, so that after a death here the pages still count. */
		unit->state->committed = at + step;
		err = arena_commit(arena, unit->offset + at, unit->data + at, step);
		if (err) {
			unit->state->committed = at;
			arena->header->committed -= (int64_t)(end - at);
		}
	}
	return err;
}

/* Keep a new slab's first block, and cache the others. */
static void split(struct arena *arena, const struct arena_block *slab, struct arena_block *out)
{
	uint32_t blocks = unit_blocks(class_of(slab->id));
	struct arena_block last;

	for (uint32_t place = 1; place < blocks; place++) {
		last = block_in_unit(slab, place);
		atomic_store_explicit(&last.state->next_free, last.id + 1, memory_order_relaxed);
	}
	last = block_in_unit(slab, blocks - 1);
	count_idle(arena, &last, blocks - 1);
	push(&shared_class(arena, slab->id)->cached, slab->id + 1, last.state);
	*out = block_in_unit(slab, 0);
}

SLOW_PATH static int take_uncached(struct arena *arena, unsigned size_class,
				   struct arena_block *out)
{
	struct arena_class *shared = &arena->header->classes[size_class];
	struct arena_block unit;
	int err = -ENOENT;

	if (shared->count < FEW_UNITS || ++shared->since_reclaim > shared->count / 8) {
		shared->since_reclaim = 0;
		reclaim_class(arena, size_class);
		err = pop_cached(arena, size_class, out);
	}
	if (err != -ENOENT)
		return err;
	err = pop(arena, &shared->decommitted, arena_find_unit, &unit);
	if (err == -ENOENT)
		err = arena_add_unit(arena, size_class, &unit);
	if (err)
		return err;
	*out = unit;
	if (!class_has_slabs(size_class))
		return 0;
	err = commit(arena, &unit, unit.capacity);
	if (err)
		arena_decommit(arena, &unit);
	else
		split(arena, &unit, out);
	return err;
}

static unsigned class_for(uint64_t size)
{
	return __builtin_clzll(ARENA_SMALLEST - 1) - __builtin_clzll(MAX(size, ARENA_SMALLEST) - 1);
}

uint64_t arena_cost(uint64_t size)
{
	return size > HUGE_PAGE ? round_up(size, HUGE_PAGE) : class_size(class_for(size));
}

int arena_alloc(struct arena *arena, uint64_t size, uint64_t owner, struct arena_block *out)
{
	if (size > class_size(ARENA_CLASSES - 1))
		return fail(ENOMEM, "a queue cannot hold %s in one piece", format_size(size).text);

	unsigned size_class = class_for(size);
	int err = pop_cached(arena, size_class, out);

	if (err == -ENOENT)
		err = take_uncached(arena, size_class, out);
	if (err)
		return err;
	if (class_of(out->id) != size_class)
		return fail(EBADMSG, "the queue's free blocks are damaged");
	err = class_has_slabs(size_class) ? 0 : commit(arena, out, size);
	if (err)
		arena_free(arena, out);
	else
		arena_set_owner(out, owner);
	return err;
}
