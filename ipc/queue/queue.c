/*
 * The items hang on a lock-free list in the arena (Michael and Scott's), whose first node is a
 * dummy. A link is `position << 32 | node`, where the position counts the items ever put: it makes
 * a stale exchange fail, and gives the length. The last node's `next` is its own position with
 * NO_BLOCK.
 */
#include "ipc/queue/queue.h"

#include "ipc/queue/item.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* It outlasts a wake-up, so now and then a full spin finds a peer that has become quick again. */
#define LONGEST_SPIN_NS (80 * NS_PER_US)
#define FULL_SPIN_EVERY 32

struct end {
	_Alignas(CACHE_LINE) _Atomic uint64_t link;
	_Atomic uint32_t watched; /* a futex: set by those who sleep until this end moves */
	_Atomic pid_t last_mover;
};

struct root {
	struct end head, tail;
	_Alignas(CACHE_LINE) uint32_t max_items;
};

_Static_assert(sizeof(struct root) <= ARENA_ROOT_SIZE, "the root lies in the arena's header");

/* The smallest blocks hold nothing else, so a stale reader of a node always finds a node. */
struct node {
	_Atomic uint64_t next;
	_Atomic uint32_t item;
};

struct queue {
	struct arena *arena;
	struct root *root;
	_Atomic int64_t spin_ns;
	_Atomic unsigned spins;
};

static pid_t own_pid;

ON_FORK_CHILD(forget_pid)
{
	own_pid = 0;
}

static uint32_t position(uint64_t link)
{
	return link >> 32;
}

/* The two ends are read at different moments, so the head may seem to be ahead. */
static uint32_t distance(uint64_t head, uint64_t tail)
{
	return MAX((int32_t)(position(tail) - position(head)), 0);
}

static uint64_t make_link(uint32_t at, uint32_t node)
{
	return (uint64_t)at << 32 | node;
}

static struct node *node_in(const struct arena_block *block)
{
	return (struct node *)block->data;
}

static int fail_damaged_list(void)
{
	return fail(EBADMSG, "the queue's list of items is damaged");
}

/* Every access is sequentially consistent, so either the sleeper or the mover sees the other. */
static void announce_move(struct end *end)
{
	if (!own_pid)
		own_pid = getpid();
	atomic_store_explicit(&end->last_mover, own_pid, memory_order_relaxed);
	if (end->watched && atomic_exchange(&end->watched, 0))
		futex_wake_all(&end->watched);
}

/* A spin that fails is halved next time, since the peer is slow or needs this very core. */
static bool moves_soon(struct queue *queue, const struct end *end, uint64_t seen)
{
	int64_t length = queue->spins++ % FULL_SPIN_EVERY ? queue->spin_ns : LONGEST_SPIN_NS;

	for (int64_t until = now_ns() + length; now_ns() < until; cpu_relax()) {
		if (end->link != seen) {
			queue->spin_ns = LONGEST_SPIN_NS;
			return true;
		}
	}
	queue->spin_ns = queue->spin_ns / 2;
	return false;
}

/* May return early. Sleeps are short, which covers a mover that dies before it has woken anyone. */
static int await_move(struct queue *queue, struct end *end, uint64_t seen,
		      struct deadline *deadline)
{
	if (!deadline_slice_ns(deadline))
		return fail(ETIMEDOUT, "the queue did not move in time");
	if (moves_soon(queue, end, seen))
		return 0;
	end->watched = 1;
	if (end->link == seen)
		futex_wait(&end->watched, 1, deadline_slice_ns(deadline));
	return end->link == seen ? check_interrupt() : 0;
}

/* Read an end's link, its node and that node's `next`, as they were at one moment. */
static int read_end(struct queue *queue, struct end *end, uint64_t *link, struct arena_block *node,
		    uint64_t *next)
{
	do {
		*link = end->link;

		int err = arena_find(queue->arena, (uint32_t)*link, node);

		if (err)
			return err;
		*next = node_in(node)->next;
	} while (end->link != *link);
	if (position(*next) != position(*link) + ((uint32_t)*next != NO_BLOCK))
		return fail_damaged_list();
	return 0;
}

/* Also moves the tail on for a producer that stopped short of that. */
static int find_last(struct queue *queue, uint64_t *tail, struct arena_block *last)
{
	for (;;) {
		uint64_t next;
		int err = read_end(queue, &queue->root->tail, tail, last, &next);

		if (err || (uint32_t)next == NO_BLOCK)
			return err;
		atomic_compare_exchange_strong(&queue->root->tail.link, tail, next);
	}
}

static int find_room(struct queue *queue, uint64_t *tail, struct arena_block *last,
		     struct deadline *deadline)
{
	for (;;) {
		int err = find_last(queue, tail, last);

		if (err || !queue->root->max_items)
			return err;

		uint64_t head = queue->root->head.link;

		if (distance(head, *tail) < queue->root->max_items)
			return 0;
		err = await_move(queue, &queue->root->head, head, deadline);
		if (err)
			return err;
	}
}

int queue_find_room(struct queue *queue, double timeout)
{
	struct arena_block last;
	uint64_t tail;

	return find_room(queue, &tail, &last, &(struct deadline){ .timeout = timeout });
}

static void set_owner(const struct arena_block *blocks, size_t count, uint64_t owner)
{
	for (size_t i = 0; i < count; i++)
		atomic_store_explicit(&blocks[i].state->owner, owner, memory_order_release);
}

/* `blocks` are the node, the item and its pieces. They are the lease's while this waits. */
static int append(struct queue *queue, const struct arena_block *blocks, size_t count,
		  const struct lease *lease, struct deadline *deadline)
{
	node_in(&blocks[0])->item = blocks[1].id;
	for (;;) {
		struct arena_block last;
		uint64_t tail;
		int err = find_room(queue, &tail, &last, deadline);

		if (err)
			return err;

		uint64_t open_end = make_link(position(tail), NO_BLOCK);
		uint64_t link = make_link(position(tail) + 1, blocks[0].id);

		node_in(&blocks[0])->next = make_link(position(link), NO_BLOCK);
		set_owner(blocks, count, OWNER_ARENA);
		if (atomic_compare_exchange_strong(&node_in(&last)->next, &open_end, link)) {
			atomic_compare_exchange_strong(&queue->root->tail.link, &tail, link);
			announce_move(&queue->root->tail);
			return 0;
		}
		set_owner(blocks, count, lease->id);
	}
}

static uint64_t block_size(const struct shmbuf_message *message, size_t index)
{
	if (index == 0)
		return sizeof(struct node);
	if (index == 1)
		return MAX(item_size(message), 2 * ARENA_SMALLEST);
	return MAX(shmbuf_tensor_nbytes(&message->entries[index - 2].tensor), 2 * ARENA_SMALLEST);
}

static int explain_shortage(struct queue *queue, uint64_t size)
{
	const struct arena_header *header = queue->arena->header;
	char cause[256];

	snprintf(cause, sizeof(cause), "%s", shmbuf_last_error());
	return fail(
		ENOMEM,
		"the queue cannot allocate %s: %s. It has %s, in %d unread items and in tensors "
		"that its consumers keep",
		format_size(size).text, cause, format_size(MAX(header->committed, 0)).text,
		queue_length(queue));
}

static int put_leased(struct queue *queue, const struct shmbuf_message *message,
		      const struct lease *lease, struct deadline *deadline)
{
	size_t count = message->count + 2, made = 0;
	struct arena_block *blocks = calloc(count, sizeof(*blocks));
	int err = blocks ? 0 : fail_alloc();

	while (!err && made < count) {
		err = arena_alloc(queue->arena, block_size(message, made), lease->id,
				  &blocks[made]);
		if (err == -ENOMEM)
			err = explain_shortage(queue, block_size(message, made));
		made += !err;
	}
	if (err || (err = item_fill(blocks + 1, message)) ||
	    (err = append(queue, blocks, count, lease, deadline)))
		while (made)
			arena_free(queue->arena, &blocks[--made]);
	free(blocks);
	return err;
}

int queue_put(struct queue *queue, const struct shmbuf_message *message, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	struct arena_block last;
	struct lease *lease;
	uint64_t tail;

	/* A producer that waits for room takes no memory meanwhile. */
	int err = find_room(queue, &tail, &last, &deadline);

	if (err || (err = lease_get(queue->arena, &lease)))
		return err;
	err = put_leased(queue, message, lease, &deadline);
	lease_unref(lease);
	return err;
}

/* @return 0, -EAGAIN if another consumer came first, or another negative errno. */
static int try_detach(struct queue *queue, uint64_t head, uint64_t next, struct arena_block *item)
{
	struct root *root = queue->root;
	struct arena_block first;
	uint64_t tail = head;
	int err = arena_find(queue->arena, (uint32_t)next, &first);

	if (!err)
		err = arena_find(queue->arena, node_in(&first)->item, item);
	if (err || (err = item_map_pieces(queue->arena, item)))
		return root->head.link == head ? err : -EAGAIN;
	if (root->tail.link == head)
		atomic_compare_exchange_strong(&root->tail.link, &tail, next);
	return atomic_compare_exchange_strong(&root->head.link, &head, next) ? 0 : -EAGAIN;
}

/* The lease is taken after the wait, since a fork during that would make it a stale one. */
static int detach(struct queue *queue, struct taken *item, struct deadline *deadline)
{
	for (;;) {
		struct arena_block dummy;
		uint64_t head, next;
		int err = read_end(queue, &queue->root->head, &head, &dummy, &next);

		if (!err && (uint32_t)next == NO_BLOCK) {
			err = await_move(queue, &queue->root->tail, head, deadline);
			if (!err)
				continue;
		}
		if (err || (err = lease_get(queue->arena, &item->lease)))
			return err;
		err = try_detach(queue, head, next, &item->block);
		if (!err) {
			item->block.state->owner = item->lease->id;
			arena_free(queue->arena, &dummy);
			announce_move(&queue->root->head);
			return 0;
		}
		lease_unref(item->lease);
		if (err != -EAGAIN)
			return err;
	}
}

int queue_get(struct queue *queue, struct shmbuf_message *out, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	struct shmbuf_message message = { 0 };
	struct taken item;
	int err = detach(queue, &item, &deadline);

	if (err)
		return err;
	err = item_open(&item, &message);
	arena_free(queue->arena, &item.block);
	lease_unref(item.lease);
	if (err)
		shmbuf_message_release(&message);
	else
		*out = message;
	return err;
}

int queue_length(struct queue *queue)
{
	struct arena_block last;
	uint64_t tail;
	int err = find_last(queue, &tail, &last);

	return err ? err : (int)distance(queue->root->head.link, tail);
}

static int start_list(struct arena *arena, uint32_t max_items)
{
	struct root *root = (struct root *)arena->header->root;
	struct arena_block dummy;
	int err = arena_alloc(arena, sizeof(struct node), OWNER_ARENA, &dummy);

	if (err)
		return err;
	node_in(&dummy)->next = make_link(0, NO_BLOCK);
	root->head.link = root->tail.link = make_link(0, dummy.id);
	root->max_items = max_items;
	return 0;
}

static int wrap_arena(struct arena *arena, struct queue **out)
{
	*out = calloc(1, sizeof(**out));
	if (!*out)
		return fail_alloc();
	(*out)->arena = arena;
	(*out)->root = (struct root *)arena->header->root;
	return 0;
}

int queue_create(const struct queue_options *options, struct queue **out)
{
	struct arena *arena;
	int err = arena_create(options->budget, options->cache_limit, &arena);

	if (!err &&
	    ((err = start_list(arena, options->max_items)) || (err = wrap_arena(arena, out))))
		arena_close(arena);
	return err;
}

int queue_attach(int fd, struct queue **out)
{
	struct arena *arena;
	int err = arena_attach(fd, &arena);

	if (err)
		close(fd);
	else if ((err = wrap_arena(arena, out)))
		arena_close(arena);
	return err;
}

void queue_close(struct queue *queue)
{
	if (queue)
		arena_close(queue->arena);
	free(queue);
}

int queue_fd(const struct queue *queue)
{
	return queue->arena->fd;
}

/* @return 1 if the queue has what a process of this kind gives, 0 if not, or a negative errno. */
static int is_served_by(struct queue *queue, enum presence helper)
{
	int length = queue_length(queue);
	uint32_t most = queue->root->max_items;

	if (length < 0)
		return length;
	return helper == MAY_PUT ? length > 0 : !most || (uint32_t)length < most;
}

/* If the queue stood still while no helper was present, all others wait as this one does. */
static int await_helper(struct queue *queue, enum presence helper)
{
	struct end *end = helper == MAY_PUT ? &queue->root->tail : &queue->root->head;
	struct deadline deadline = { .timeout = SHMBUF_FOREVER };
	int result = presence_withdraw(queue->arena, helper);

	while (!result) {
		uint64_t seen = end->link;

		result = is_served_by(queue, helper);
		if (!result && !presence_of_others(queue->arena, helper) &&
		    !(result = is_served_by(queue, helper)) && end->link == seen)
			result = fail(EOWNERDEAD, "no one is left to end a wait on the queue");
		if (!result)
			result = await_move(queue, end, seen, &deadline);
	}

	int err = presence_mark(queue->arena->fd);

	return result < 0 ? result : err;
}

int queue_await_item(struct queue *queue)
{
	return await_helper(queue, MAY_PUT);
}

int queue_await_room(struct queue *queue)
{
	return await_helper(queue, MAY_GET);
}

int queue_describe(int fd, struct queue_summary *out)
{
	struct arena_header header;
	struct root root;
	struct stat info;
	int err = arena_read_header(fd, &header);

	if (err)
		return err;
	if (fstat(fd, &info))
		return fail_errno("cannot examine a queue");
	memcpy(&root, header.root, sizeof(root));
	*out = (struct queue_summary){
		.memory = (uint64_t)info.st_blocks * S_BLKSIZE,
		.idle = MAX(header.idle, 0),
		.budget = header.budget,
		.items = distance(root.head.link, root.tail.link),
		.max_items = root.max_items,
		.last_producer = root.tail.last_mover,
		.last_consumer = root.head.last_mover,
	};
	return 0;
}
