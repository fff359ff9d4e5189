/*
 * The queue's list of items: Michael and Scott's lock-free queue, in an arena.
 *
 * The first node is a dummy. A link is `position << 32 | node`, where the position counts the items
 * ever put: it makes a stale compare-and-swap fail, and gives the length. The last node's `next` is
 * its own position with NO_BLOCK. A put takes effect when it swaps that `next`, and a get when it
 * swaps the head. Atomic accesses are sequentially consistent unless they say otherwise.
 */
#include <shmbuf/queue.h>

#include "ipc/common/spin.h"
#include "ipc/queue/item.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define LONGEST_SPIN_NS (80 * NS_PER_US)
#define FULL_SPIN_EVERY 32

struct end {
	_Alignas(CACHE_LINE) _Atomic uint64_t link;
	_Atomic pid_t last_pid; /* of the last process to move it */

	/*
	 * A futex, odd while someone may be asleep until this end moves. It counts, as a flag could
	 * be cleared and set again between one sleeper's last check and its sleep.
	 */
	_Atomic uint32_t wake_sequence;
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

/* An end of the list, as it was at one moment. */
struct snapshot {
	uint64_t link, next;
	struct arena_block node;
};

struct shmbuf_queue {
	struct arena *arena;
	struct root *root;
	struct spin_history spins;
};

static _Atomic pid_t own_pid;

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

/* The link was stored before this reads `wake_sequence`; await_move() does the reverse. */
static void wake_waiters(struct end *end)
{
	if (!own_pid)
		own_pid = getpid();
	atomic_store_explicit(&end->last_pid, own_pid, memory_order_relaxed);

	uint32_t sequence = end->wake_sequence;

	if (sequence & 1 &&
	    atomic_compare_exchange_strong(&end->wake_sequence, &sequence, sequence + 1))
		futex_wake_all(&end->wake_sequence);
}

static bool moves_soon(struct shmbuf_queue *queue, const struct end *end, uint64_t seen)
{
	struct spin spin = spin_begin(&queue->spins, LONGEST_SPIN_NS, FULL_SPIN_EVERY);

	while (end->link == seen)
		if (!spin_continue(&spin, 1))
			return false;
	spin_succeeded(&spin);
	return true;
}

/* May return early. Sleeps are short, in case a process dies between its move and its wake-up. */
static int await_move(struct shmbuf_queue *queue, struct end *end, uint64_t seen,
		      struct deadline *deadline)
{
	if (!deadline_slice_ns(deadline))
		return fail(ETIMEDOUT, "the queue is still %s",
			    end == &queue->root->tail ? "empty" : "full");
	if (moves_soon(queue, end, seen))
		return 0;

	uint32_t sequence = atomic_fetch_or(&end->wake_sequence, 1) | 1;

	if (end->link == seen)
		futex_wait(&end->wake_sequence, sequence, deadline_slice_ns(deadline));
	return end->link == seen ? check_interrupt() : 0;
}

static int read_end(struct shmbuf_queue *queue, struct end *end, struct snapshot *out)
{
	do {
		out->link = end->link;

		int err = arena_find(queue->arena, (uint32_t)out->link, &out->node);

		if (err)
			return err;
		out->next = node_in(&out->node)->next;
	} while (end->link != out->link);
	if (position(out->next) != position(out->link) + ((uint32_t)out->next != NO_BLOCK))
		return fail(EBADMSG, "the queue's list of items is damaged");
	return 0;
}

/* Also moves the tail on for a producer that linked its node and then stopped or died. */
static int find_last(struct shmbuf_queue *queue, struct snapshot *tail)
{
	for (;;) {
		int err = read_end(queue, &queue->root->tail, tail);

		if (err || (uint32_t)tail->next == NO_BLOCK)
			return err;
		atomic_compare_exchange_strong(&queue->root->tail.link, &tail->link, tail->next);
	}
}

/* Find the last node once there is room after it. With no deadline, there always is. */
static int find_room(struct shmbuf_queue *queue, struct snapshot *tail, struct deadline *deadline)
{
	for (;;) {
		int err = find_last(queue, tail);

		if (err || !deadline || !queue->root->max_items)
			return err;

		uint64_t head = queue->root->head.link;

		if (distance(head, tail->link) < queue->root->max_items)
			return 0;
		err = await_move(queue, &queue->root->head, head, deadline);
		if (err)
			return err;
	}
}

/*
 * `blocks` are the node, the item and its tensors. They pass from the lease to the queue before
 * they are linked: the other way round, a death in between would have a queued item reclaimed.
 */
static int append(struct shmbuf_queue *queue, const struct arena_block *blocks, size_t count,
		  const struct lease *lease, struct deadline *deadline)
{
	node_in(&blocks[0])->item = blocks[1].id;
	for (;;) {
		struct snapshot tail;
		int err = find_room(queue, &tail, deadline);

		if (err)
			return err;

		uint64_t link = make_link(position(tail.link) + 1, blocks[0].id);

		node_in(&blocks[0])->next = make_link(position(link), NO_BLOCK);
		for (size_t i = 0; i < count; i++)
			arena_set_owner(&blocks[i], OWNER_QUEUE);
		if (atomic_compare_exchange_strong(&node_in(&tail.node)->next, &tail.next, link)) {
			atomic_compare_exchange_strong(&queue->root->tail.link, &tail.link, link);
			wake_waiters(&queue->root->tail);
			return 0;
		}
		for (size_t i = 0; i < count; i++)
			arena_set_owner(&blocks[i], lease->id);
	}
}

/* Allocate the block that append() expects at `index`. */
static int alloc_block(struct shmbuf_queue *queue, const struct shmbuf_message *message,
		       size_t index, const struct lease *lease, struct arena_block *out)
{
	uint64_t size = sizeof(struct node);
	char cause[256];

	if (index) {
		size = index == 1 ? item_size(message)
				  : shmbuf_tensor_nbytes(&message->entries[index - 2].tensor);
		size = MAX(size, 2 * ARENA_SMALLEST);
	}

	int err = arena_alloc(queue->arena, size, lease->id, out);

	if (err != -ENOMEM)
		return err;
	snprintf(cause, sizeof(cause), "%s", shmbuf_last_error());
	return fail(
		ENOMEM,
		"the queue cannot allocate %s: %s. It has %s, in %d unread items and in tensors "
		"that its consumers keep",
		format_size(size).text, cause,
		format_size(MAX(queue->arena->header->committed, 0)).text,
		shmbuf_queue_length(queue));
}

static int put_leased(struct shmbuf_queue *queue, const struct shmbuf_message *message,
		      const struct lease *lease, struct deadline *deadline)
{
	size_t count = message->count + 2, made = 0;
	struct arena_block *blocks = calloc(count, sizeof(*blocks));
	int err = blocks ? 0 : fail_alloc();

	while (!err && made < count) {
		err = alloc_block(queue, message, made, lease, &blocks[made]);
		made += !err;
	}
	if (!err)
		err = item_write(blocks + 1, message);
	if (!err)
		err = append(queue, blocks, count, lease, deadline);
	while (err && made)
		arena_free(queue->arena, &blocks[--made]);
	free(blocks);
	return err;
}

static int check_message(const struct shmbuf_message *message)
{
	int err = check_reserved(message);

	if (!err)
		err = shmbuf_message_check(message);
	for (size_t i = 0; !err && i < message->count; i++)
		if (message->entries[i].tensor.device != SHMBUF_CPU)
			err = fail(ENOTSUP,
				   "tensor '%.256s' is on a GPU, and a queue carries only "
				   "host tensors",
				   message->entries[i].name);
	return err;
}

static int put(struct shmbuf_queue *queue, const struct shmbuf_message *message,
	       struct deadline *deadline)
{
	struct snapshot tail;
	struct lease *lease;
	int err = check_message(message);

	/* A producer that waits for room takes no memory meanwhile. */
	if (!err)
		err = find_room(queue, &tail, deadline);
	if (!err)
		err = lease_get(queue->arena, &lease);
	if (err)
		return err;
	err = put_leased(queue, message, lease, deadline);
	lease_unref(lease);
	return err;
}

int shmbuf_queue_put(struct shmbuf_queue *queue, const struct shmbuf_message *message,
		     double timeout)
{
	return put(queue, message, &(struct deadline){ .timeout = timeout });
}

int shmbuf_queue_requeue(struct shmbuf_queue *queue, const struct shmbuf_message *message)
{
	return put(queue, message, NULL);
}

/* @return 0, 1 if another consumer came first, or a negative errno. */
static int take_first(struct shmbuf_queue *queue, struct snapshot *head, struct lease *lease,
		      struct shmbuf_message *out)
{
	struct root *root = queue->root;
	struct item_reader reader = { 0 };
	struct arena_block first;
	uint64_t tail = head->link;
	int err = arena_find(queue->arena, (uint32_t)head->next, &first);

	if (!err)
		err = arena_find(queue->arena, node_in(&first)->item, &reader.block);
	if (!err)
		err = item_read(&reader, lease);
	if (err) {
		shmbuf_message_release(&reader.message);
		return root->head.link == head->link ? err : 1;
	}

	/* The dummy is about to be freed, so the tail must not stay on it. */
	if (root->tail.link == tail)
		atomic_compare_exchange_strong(&root->tail.link, &tail, head->next);
	if (!atomic_compare_exchange_strong(&root->head.link, &head->link, head->next)) {
		shmbuf_message_release(&reader.message);
		return 1;
	}
	item_claim(&reader, lease);
	arena_free(queue->arena, &head->node);
	wake_waiters(&root->head);
	*out = reader.message;
	return 0;
}

int shmbuf_queue_get(struct shmbuf_queue *queue, struct shmbuf_message *out, double timeout)
{
	struct deadline deadline = { .timeout = timeout };

	for (;;) {
		struct snapshot head;
		struct lease *lease;
		int err = read_end(queue, &queue->root->head, &head);

		if (err)
			return err;
		if ((uint32_t)head.next == NO_BLOCK) {
			err = await_move(queue, &queue->root->tail, head.link, &deadline);
			if (err)
				return err;
			continue;
		}

		/* Only after the wait, since a fork during that would make the lease a stale one.
		 */
		err = lease_get(queue->arena, &lease);
		if (err)
			return err;
		err = take_first(queue, &head, lease, out);
		lease_unref(lease);
		if (err <= 0)
			return err;
	}
}

int shmbuf_queue_length(struct shmbuf_queue *queue)
{
	struct snapshot tail;
	int err = find_last(queue, &tail);

	return err ? err : (int)distance(queue->root->head.link, tail.link);
}

/* `role` is that of the processes which could end the wait. */
static int await_role(struct shmbuf_queue *queue, enum presence role, bool sole_user,
		      struct deadline *deadline)
{
	struct end *end = role == MAY_PUT ? &queue->root->tail : &queue->root->head;
	uint32_t most = queue->root->max_items;

	for (;;) {
		/* In this order, so that a peer's last move is seen if its absence is. */
		uint64_t seen = end->link;
		bool abandoned = sole_user && !presence_of_others(queue->arena, role);
		int length = shmbuf_queue_length(queue);

		if (length < 0)
			return length;
		if (role == MAY_PUT ? length > 0 : !most || (uint32_t)length < most)
			return 0;
		if (abandoned && end->link == seen)
			return fail(EOWNERDEAD, "the queue is %s, and no %s is left",
				    length ? "full" : "empty", length ? "consumer" : "producer");

		int err = await_move(queue, end, seen, deadline);

		if (err)
			return err;
	}
}

int shmbuf_queue_wait(struct shmbuf_queue *queue, enum shmbuf_queue_event event, bool sole_user,
		      double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	enum presence role = event == SHMBUF_QUEUE_ITEM ? MAY_PUT : MAY_GET;

	if (event != SHMBUF_QUEUE_ITEM && event != SHMBUF_QUEUE_ROOM)
		return fail(EINVAL, "%d is not an event of a queue", event);
	if (!sole_user)
		return await_role(queue, role, false, &deadline);

	int err = presence_withdraw(queue->arena, role);

	if (err)
		return err;
	err = await_role(queue, role, true, &deadline);

	int restored = presence_mark(queue->arena->fd);

	return err ? err : restored;
}

static int start_list(struct shmbuf_queue *queue, uint32_t max_items)
{
	struct arena_block dummy;
	int err = arena_alloc(queue->arena, sizeof(struct node), OWNER_QUEUE, &dummy);

	if (err)
		return err;
	node_in(&dummy)->next = make_link(0, NO_BLOCK);
	queue->root->head.link = queue->root->tail.link = make_link(0, dummy.id);
	queue->root->max_items = max_items;
	return 0;
}

int shmbuf_queue_attach(int fd, struct shmbuf_queue **out)
{
	struct shmbuf_queue *queue = calloc(1, sizeof(*queue));

	if (!queue)
		return fail_alloc();

	int err = arena_attach(fd, &queue->arena);

	if (err) {
		free(queue);
		return err;
	}
	queue->root = (struct root *)queue->arena->header->root;
	*out = queue;
	return 0;
}

int shmbuf_queue_create(const struct shmbuf_queue_options *options, struct shmbuf_queue **out)
{
	struct shmbuf_queue_options wanted =
		options ? *options : (struct shmbuf_queue_options){ 0 };
	struct shmbuf_queue *queue;
	int err = check_reserved(&wanted);
	int fd = err ? err : arena_create_file(wanted.budget, wanted.cache_limit);

	if (fd < 0)
		return fd;
	err = shmbuf_queue_attach(fd, &queue);
	if (err) {
		close(fd);
		return err;
	}
	err = start_list(queue, wanted.max_items);
	if (err)
		shmbuf_queue_close(queue);
	else
		*out = queue;
	return err;
}

void shmbuf_queue_close(struct shmbuf_queue *queue)
{
	if (queue)
		arena_close(queue->arena);
	free(queue);
}

int shmbuf_queue_fd(const struct shmbuf_queue *queue)
{
	return queue->arena->fd;
}

int shmbuf_queue_describe(int fd, struct shmbuf_queue_info *out)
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
	*out = (struct shmbuf_queue_info){
		.memory = (uint64_t)info.st_blocks * S_BLKSIZE,
		.idle = MAX(header.idle, 0),
		.budget = header.budget,
		.items = distance(root.head.link, root.tail.link),
		.max_items = root.max_items,
		.last_producer = root.tail.last_pid,
		.last_consumer = root.head.last_pid,
	};
	return 0;
}
