/*
 * The queue's list of items: Michael and Scott's lock-free queue, in an arena.
 *
 * The first node is a dummy. A link is `position << 32 | node`, where the position counts the items
 * ever put: it makes a stale compare-and-swap fail, and gives the length. The last node's `next` is
 * its own position with NO_BLOCK. A put takes effect when it swaps that `next`, and a get when it
 * swaps the head. Atomic accesses are sequentially consistent unless they say otherwise.
 */
#ifndef IPC_QUEUE_LIST_H
#define IPC_QUEUE_LIST_H

#include "ipc/queue/lease.h"

struct end {
	_Alignas(CACHE_LINE) _Atomic uint64_t link;
	_Atomic pid_t last_pid; /* of the last process to move it */

	/*
	 * A futex, odd while someone may be asleep until this end moves. It counts, as a flag could
	 * be cleared and set again between one sleeper's last check and its sleep.
	 */
	_Atomic uint32_t wake_sequence;

	_Atomic int last_cpu; /* 1 + that of the last move; only a hint */

	/* Set where each sleeper takes an item, as a pool's workers do: a move then wakes one. */
	bool wakes_one;
};

struct root {
	struct end head, tail;
	_Alignas(CACHE_LINE) uint32_t max_items;
	_Atomic uint32_t mailboxes;  /* the block of their table; 0 before the first GPU tensor */
	_Atomic uint64_t gpu_memory; /* in the mailboxes' segments */

	/* When the longest wait for memory began, and last said that it goes on. Only hints. */
	_Alignas(CACHE_LINE) _Atomic int64_t oldest_wait_ns, oldest_wait_seen_ns;
};

_Static_assert(sizeof(struct root) <= ARENA_ROOT_SIZE, "the root lies in the arena's header");

struct node {
	_Atomic uint64_t next;
	_Atomic uint32_t item;
};

/* An end of the list, as it was at one moment. */
struct snapshot {
	uint64_t link, next;
	struct arena_block node;
};

static inline struct root *root_of(const struct arena *arena)
{
	return (struct root *)arena->header->root;
}

static inline struct node *node_in(const struct arena_block *block)
{
	return (struct node *)block->data;
}

/* The two ends are read at different moments, so the head may seem to be ahead. */
static inline uint32_t distance(uint64_t head, uint64_t tail)
{
	return MAX((int32_t)((tail >> 32) - (head >> 32)), 0);
}

/* Before any other process has the arena. */
int list_start(struct arena *arena, uint32_t max_items);

int list_read_head(struct arena *arena, struct snapshot *head);
int list_read_tail(struct arena *arena, struct snapshot *tail);

/* Add `blocks`, which are a node, its item and the item's tensors, unless `tail` is stale. */
bool list_append(const struct lease *lease, struct snapshot *tail, const struct arena_block *blocks,
		 size_t count);

/* Within a change: take the first item off the list, and free the dummy, unless `head` is stale. */
bool list_remove(struct arena *arena, struct snapshot *head);

/* Sleep until the end's link is not `seen`, for at most `ns`. May return early. */
void list_sleep(struct end *end, uint64_t seen, int64_t ns);

/* Call after moving an end. */
void list_wake(struct end *end);

#endif
