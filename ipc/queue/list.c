/* The steps of the lock-free list, and sleeping until one of its ends moves. */
#include "ipc/queue/list.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/process.h"

#include <sched.h>

static _Atomic pid_t own_pid;

ON_FORK_CHILD(forget_pid)
{
	own_pid = 0;
}

static uint32_t position(uint64_t link)
{
	return link >> 32;
}

static uint64_t make_link(uint32_t at, uint32_t node)
{
	return (uint64_t)at << 32 | node;
}

/* The sequence stays odd, as others may still be asleep. */
static bool wake_one(struct end *end)
{
	end->wake_sequence += 2;
	return syscall(SYS_futex, &end->wake_sequence, FUTEX_WAKE, 1, NULL, NULL, 0) > 0;
}

/* The link was stored before this reads `wake_sequence`; list_sleep() does the reverse. */
void list_wake(struct end *end)
{
	if (!own_pid)
		own_pid = getpid();
	atomic_store_explicit(&end->last_pid, own_pid, memory_order_relaxed);
	atomic_store_explicit(&end->last_cpu, 1 + sched_getcpu(), memory_order_relaxed);

	if (end->wakes_one && end->wake_sequence & 1 && wake_one(end))
		return;

	uint32_t sequence = end->wake_sequence;

	if (sequence & 1 &&
	    atomic_compare_exchange_strong(&end->wake_sequence, &sequence, sequence + 1))
		futex_wake_all(&end->wake_sequence);
}

void list_sleep(struct end *end, uint64_t seen, int64_t ns)
{
	uint32_t sequence = atomic_fetch_or(&end->wake_sequence, 1) | 1;

	if (end->link == seen)
		futex_wait(&end->wake_sequence, sequence, ns);
}

int list_start(struct arena *arena, uint32_t max_items)
{
	struct root *root = root_of(arena);
	struct arena_block dummy;
	int err = arena_alloc(arena, sizeof(struct node), OWNER_QUEUE, &dummy);

	if (err)
		return err == -EDQUOT ? fail_within(-ENOMEM, "cannot make a queue") : err;
	node_in(&dummy)->next = make_link(0, NO_BLOCK);
	root->head.link = root->tail.link = make_link(0, dummy.id);
	root->max_items = max_items;
	return 0;
}

static int read_end(struct arena *arena, struct end *end, struct snapshot *out)
{
	do {
		out->link = end->link;

		int err = arena_find(arena, (uint32_t)out->link, &out->node);

		if (err)
			return err;
		out->next = node_in(&out->node)->next;
	} while (end->link != out->link);
	if (position(out->next) != position(out->link) + ((uint32_t)out->next != NO_BLOCK))
		return fail(EBADMSG, "the queue's list of items is damaged");
	return 0;
}

int list_read_head(struct arena *arena, struct snapshot *head)
{
	return read_end(arena, &root_of(arena)->head, head);
}

/* Also moves the tail on for a producer that linked its node and then stopped or died. */
int list_read_tail(struct arena *arena, struct snapshot *tail)
{
	struct end *end = &root_of(arena)->tail;

	for (;;) {
		int err = read_end(arena, end, tail);

		if (err || (uint32_t)tail->next == NO_BLOCK)
			return err;
		atomic_compare_exchange_strong(&end->link, &tail->link, tail->next);
	}
}

/*
 * The blocks pass from the lease to the queue before they are linked: the other way round, a death
 * in between would have a queued item reclaimed.
 */
bool list_append(const struct lease *lease, struct snapshot *tail, const struct arena_block *blocks,
		 size_t count)
{
	struct end *end = &root_of(lease->arena)->tail;
	uint64_t link = make_link(position(tail->link) + 1, blocks[0].id);

	node_in(&blocks[0])->item = blocks[1].id;
	node_in(&blocks[0])->next = make_link(position(link), NO_BLOCK);
	change_begin(lease);
	for (size_t i = 0; i < count; i++)
		arena_set_owner(&blocks[i], OWNER_QUEUE);

	bool linked =
		atomic_compare_exchange_strong(&node_in(&tail->node)->next, &tail->next, link);

	for (size_t i = 0; !linked && i < count; i++)
		arena_set_owner(&blocks[i], lease->id);
	change_end(lease);
	if (linked) {
		atomic_compare_exchange_strong(&end->link, &tail->link, link);
		list_wake(end);
	}
	return linked;
}

bool list_remove(struct arena *arena, struct snapshot *head)
{
	struct root *root = root_of(arena);
	uint64_t tail = head->link;

	/* The dummy is about to be freed, so the tail must not stay on it. */
	if (root->tail.link == tail)
		atomic_compare_exchange_strong(&root->tail.link, &tail, head->next);
	if (!atomic_compare_exchange_strong(&root->head.link, &head->link, head->next))
		return false;
	arena_free(arena, &head->node);
	return true;
}
