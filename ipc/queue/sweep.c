/* Reclaims the blocks of ended leases, and sweeps up stranded ones. */
#include "ipc/queue/sweep.h"

#include "ipc/queue/item.h"
#include "ipc/queue/list.h"

#include <limits.h>
#include <stdlib.h>

/* The blocks that a process may search each second while it waits for forked children. */
#define BLOCKS_PER_SECOND 20000

struct reclaiming {
	struct arena *arena;
	uint64_t owner; /* the last that was tested */
	bool alive, children_left;
};

static void reclaim_block(const struct arena_block *block, void *context)
{
	struct reclaiming *search = context;
	uint64_t owner = block->state->owner;

	if (owner < FIRST_LEASE)
		return;
	if (owner != search->owner)
		search->alive = owner_is_alive(search->arena, owner);
	search->owner = owner;
	if (search->alive)
		search->children_left |= (uint32_t)owner != UINT32_MAX;
	else if (atomic_compare_exchange_strong(&block->state->owner, &owner, OWNER_NONE))
		arena_free(search->arena, block);
}

bool reclaim_class(struct arena *arena, unsigned size_class)
{
	struct reclaiming search = { arena };

	return arena_visit(arena, size_class, reclaim_block, &search) || search.children_left;
}

static void reclaim_all(struct arena *arena)
{
	uint64_t blocks = 0;
	bool again = false;

	arena->header->reclaim_at = 0;
	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++) {
		again |= reclaim_class(arena, size_class);
		blocks += (uint64_t)arena->header->classes[size_class].count *
			  unit_blocks(size_class);
	}
	if (again)
		atomic_compare_exchange_strong(&arena->header->reclaim_at, &(uint32_t){ 0 },
					       arena_seconds() + blocks / BLOCKS_PER_SECOND);
}

struct sweep {
	struct arena *arena;
	uint32_t units[ARENA_CLASSES];
	uint8_t *marks[ARENA_CLASSES]; /* a bit for each index */

	/* What the counts should be, less what they are. */
	int64_t committed, idle, slab_idle[ARENA_CLASSES];
};

static bool is_marked(const struct sweep *sweep, uint32_t id)
{
	return sweep->marks[class_of(id)][index_of(id) / CHAR_BIT] >> id % CHAR_BIT & 1;
}

/* Fails for a block that is met twice, which ends a walk that a change has sent in circles. */
static bool mark(struct sweep *sweep, uint32_t id)
{
	unsigned size_class = class_of(id);

	if (size_class >= ARENA_CLASSES ||
	    index_of(id) >> slab_bits(size_class) >= sweep->units[size_class] ||
	    is_marked(sweep, id))
		return false;
	sweep->marks[size_class][index_of(id) / CHAR_BIT] |= 1 << id % CHAR_BIT;
	return true;
}

static bool mark_free(struct sweep *sweep, unsigned size_class)
{
	const struct arena_class *shared = &sweep->arena->header->classes[size_class];
	struct arena_block block;

	for (uint32_t id = shared->cached; id != NO_BLOCK; id = block.state->next_free) {
		if (!mark(sweep, id) || arena_find(sweep->arena, id, &block))
			return false;
		if (class_has_slabs(size_class))
			sweep->slab_idle[size_class] += (int64_t)block.capacity;
		else
			sweep->idle += (int64_t)block.state->committed;
	}
	for (uint32_t id = shared->decommitted; id != NO_BLOCK; id = block.state->next_free)
		if (!mark(sweep, id) || arena_find_unit(sweep->arena, id, &block))
			return false;
	return true;
}

static bool mark_item(struct sweep *sweep, uint32_t id)
{
	struct arena_block item;
	uint32_t tensor;

	if (!mark(sweep, id) || arena_find(sweep->arena, id, &item))
		return false;
	for (size_t i = 0; item_tensor_block(&item, i, &tensor); i++)
		if (!mark(sweep, tensor))
			return false;
	return true;
}

/* The first node is the dummy, whose item has been taken. */
static bool mark_queued(struct sweep *sweep)
{
	const struct root *root = root_of(sweep->arena);
	uint32_t dummy = root->head.link;
	struct arena_block node;

	if (root->mailboxes && !mark(sweep, root->mailboxes))
		return false;
	for (uint32_t id = dummy; id != NO_BLOCK; id = node_in(&node)->next)
		if (!mark(sweep, id) || arena_find(sweep->arena, id, &node) ||
		    (id != dummy && !mark_item(sweep, node_in(&node)->item)))
			return false;
	return true;
}

static void mark_if_leased(const struct arena_block *block, void *sweep)
{
	if (block->state->owner >= FIRST_LEASE)
		mark(sweep, block->id);
}

static bool count_committed(struct sweep *sweep, unsigned size_class)
{
	struct arena_block unit;

	sweep->committed += (int64_t)arena_states_size(sweep->arena, size_class);
	for (uint32_t index = 0; index < sweep->units[size_class]; index++) {
		if (arena_find_unit(sweep->arena, unit_id(size_class, index), &unit))
			return false;
		sweep->committed += (int64_t)unit.state->committed;
	}
	return true;
}

static bool mark_all(struct sweep *sweep)
{
	const struct arena_header *header = sweep->arena->header;

	sweep->committed = -header->committed;
	sweep->idle = -header->idle;
	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++) {
		uint64_t units = sweep->units[size_class] = header->classes[size_class].count;

		sweep->slab_idle[size_class] = -header->classes[size_class].idle;
		sweep->marks[size_class] =
			calloc((units << slab_bits(size_class)) / CHAR_BIT + 1, 1);
		if (!sweep->marks[size_class] || !mark_free(sweep, size_class) ||
		    !count_committed(sweep, size_class))
			return false;
	}
	if (!mark_queued(sweep))
		return false;
	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++)
		if (arena_visit(sweep->arena, size_class, mark_if_leased, sweep))
			return false;
	return true;
}

/* A unit with no memory is marked by its first block alone, so those are sorted out first. */
static bool mark_empty_slabs(struct sweep *sweep, unsigned size_class)
{
	struct arena_block unit;

	for (uint32_t index = 0; index < sweep->units[size_class]; index++) {
		if (arena_find_unit(sweep->arena, unit_id(size_class, index), &unit))
			return false;
		if (unit.state->committed)
			continue;
		for (uint32_t place = 1; place < unit_blocks(size_class); place++)
			mark(sweep, unit.id + place);
	}
	return true;
}

static void free_unmarked(struct sweep *sweep, unsigned size_class)
{
	struct arena *arena = sweep->arena;
	struct arena_class *shared = &arena->header->classes[size_class];
	uint32_t blocks = unit_blocks(size_class);
	struct arena_block unit;

	shared->idle += sweep->slab_idle[size_class];
	shared->oldest_freed = sweep->units[size_class] > 0;
	for (uint32_t index = 0; index < sweep->units[size_class]; index++) {
		if (arena_find_unit(arena, unit_id(size_class, index), &unit))
			return;
		for (uint32_t place = 0; place < blocks; place++) {
			struct arena_block block = block_in_unit(&unit, place);

			if (is_marked(sweep, block.id))
				continue;
			if (unit.state->committed)
				arena_free(arena, &block);
			else
				arena_decommit(arena, &unit);
		}
	}
}

/* The sweep is itself a change, so that of two at once, neither acts. */
static bool try_sweep(struct lease *lease)
{
	struct sweep sweep = { lease->arena };
	struct arena_header *header = lease->arena->header;
	uint32_t before, after;
	bool valid = leases_quiet(lease, 1, &before) && mark_all(&sweep);

	for (unsigned size_class = 0; valid && class_has_slabs(size_class); size_class++)
		valid = mark_empty_slabs(&sweep, size_class);
	valid = valid && leases_quiet(lease, 1, &after) && after == before;
	if (valid) {
		header->committed += sweep.committed;
		header->idle += sweep.idle;
	}
	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++) {
		if (valid)
			free_unmarked(&sweep, size_class);
		free(sweep.marks[size_class]);
	}
	return valid;
}

void arena_repair(struct lease *lease, bool urgent)
{
	struct arena_header *header = lease->arena->header;
	uint32_t reclaim_at = header->reclaim_at;

	change_begin(lease);
	if (reclaim_at && (urgent || reclaim_at <= arena_seconds()))
		reclaim_all(lease->arena);
	if (atomic_exchange(&header->sweep_wanted, false) && !try_sweep(lease))
		header->sweep_wanted = true;
	change_end(lease);
}
