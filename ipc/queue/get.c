/* Taking an item, and waiting for one or for room. */
#include "ipc/queue/queue_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/memory/fence.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define LONGEST_SPIN_NS (80 * NS_PER_US)
#define FULL_SPIN_EVERY 32

/* How soon a waiting process gives back a GPU tensor whose queued work has ended. */
#define FENCE_POLL_NS NS_PER_MS

static _Thread_local pid_t own_thread;

ON_FORK_CHILD(forget_thread)
{
	own_thread = 0;
}

static void note_consumer_thread(struct shmbuf_queue *queue)
{
	if (unlikely(!own_thread))
		own_thread = gettid();
	atomic_store_explicit(&queue->consumer_thread, own_thread, memory_order_relaxed);
}

bool queue_has_consumer_thread(const struct shmbuf_queue *queue)
{
	pid_t thread = queue->consumer_thread;

	return thread && thread != gettid() && !tgkill(getpid(), thread, 0);
}

int queue_fail_waiting(const struct shmbuf_queue *queue, const struct end *end, int code,
		       const char *verdict)
{
	bool empty = end == &queue->root->tail;
	const char *state = empty ? "empty" : "full", *role = empty ? "producer" : "consumer";
	pid_t last = end->last_pid;

	if (!last)
		return fail(code, "the queue is %s, and no %s %s; it has had none", state, role,
			    verdict);
	return fail(code, "the queue is %s, and no %s %s; the last was pid %d", state, role,
		    verdict, last);
}

/* A spin would only keep a peer that needs this very core from running. */
static bool moves_soon(struct shmbuf_queue *queue, const struct end *end, uint64_t seen)
{
	if (atomic_load_explicit(&end->last_cpu, memory_order_relaxed) == 1 + sched_getcpu())
		return false;

	struct spin spin = spin_begin(&queue->spins, LONGEST_SPIN_NS, FULL_SPIN_EVERY);

	while (end->link == seen)
		if (!spin_continue(&spin, 1))
			return false;
	spin_succeeded(&spin);
	return true;
}

/* Sleeps are short, in case a process dies between its move and its wake-up. */
int queue_await_move(struct shmbuf_queue *queue, struct end *end, uint64_t seen,
		     struct queue_wait *wait)
{
	if (!deadline_slice_ns(&wait->deadline))
		return queue_fail_waiting(queue, end, ETIMEDOUT, "came in time");
	if (moves_soon(queue, end, seen))
		return 0;

	int64_t slice_ns = deadline_slice_ns(&wait->deadline);

	if (queue->root->mailboxes) {
		fence_collect();
		slice_ns = fence_has_work ? MIN(slice_ns, FENCE_POLL_NS) : slice_ns;
	}
	status_queue_wait_begin(&wait->exported, queue->arena->fd,
				end == &queue->root->tail ? SHMBUF_WAIT_MESSAGE : SHMBUF_WAIT_ROOM);
	list_sleep(end, seen, slice_ns);
	return end->link == seen ? check_interrupt() : 0;
}

/* Returns the claim that it replaces. */
static uint64_t announce_claim(struct shmbuf_queue *queue, const struct snapshot *head,
			       const struct item_reader *reader)
{
	uint64_t earlier = *queue->claim;
	uint32_t word = 0;

	memcpy(&word, reader->shared_meta, MIN(reader->message.meta_size, sizeof(word)));

	/* Pairs with the swap in list_remove(), after which the item's block may be written again.
	 */
	atomic_thread_fence(memory_order_acquire);
	if (queue->root->head.link == head->link)
		*queue->claim = head->link >> 32 << 32 | word;
	return earlier;
}

/* @return 0, 1 if another consumer came first, or a negative errno. */
static int take_first(struct shmbuf_queue *queue, struct snapshot *head, struct lease *lease,
		      struct shmbuf_message *out)
{
	struct item_reader reader = { &queue->gpu };
	struct arena_block first;
	int err = arena_find(queue->arena, (uint32_t)head->next, &first);

	if (!err)
		err = arena_find(queue->arena, node_in(&first)->item, &reader.block);
	if (!err)
		err = item_read(&reader, lease);
	if (err) {
		shmbuf_message_release(&reader.message);
		return queue->root->head.link == head->link ? err : 1;
	}

	uint64_t earlier_claim = queue->claim ? announce_claim(queue, head, &reader) : 0;

	change_begin(lease);

	bool taken = list_remove(queue->arena, head);

	if (taken)
		item_claim(&reader, lease);
	change_end(lease);
	if (!taken) {
		if (queue->claim)
			*queue->claim = earlier_claim;
		shmbuf_message_release(&reader.message);
		return 1;
	}
	list_wake(&queue->root->head);
	*out = reader.message;
	return 0;
}

/* @return as take_first(), with 1 also after a wait. */
static int try_get(struct shmbuf_queue *queue, struct shmbuf_message *out, struct queue_wait *wait)
{
	struct snapshot head;
	struct lease *lease;
	int err = list_read_head(queue->arena, &head);

	if (err)
		return err;
	if ((uint32_t)head.next == NO_BLOCK) {
		err = queue_await_move(queue, &queue->root->tail, head.link, wait);
		return err ? err : 1;
	}

	/* Only after the wait, since a fork during that would make the lease stale. */
	err = lease_get(queue->arena, &lease);
	if (err)
		return err;
	err = take_first(queue, &head, lease, out);
	lease_unref(lease);
	return err;
}

int shmbuf_queue_get(struct shmbuf_queue *queue, struct shmbuf_message *out, double timeout)
{
	struct queue_wait wait = { { timeout } };
	int err = queue_enter(queue);

	if (err)
		return err;
	note_consumer_thread(queue);
	do
		err = try_get(queue, out, &wait);
	while (err > 0);
	status_wait_end(&wait.exported);
	return err;
}

int shmbuf_queue_length(struct shmbuf_queue *queue)
{
	struct snapshot tail;
	int err = list_read_tail(queue->arena, &tail);

	return err ? err : (int)distance(queue->root->head.link, tail.link);
}

int queue_await_length(struct shmbuf_queue *queue, uint32_t most, double timeout)
{
	struct queue_wait wait = { { timeout } };
	struct end *head = &queue->root->head;
	int err = queue_enter(queue);

	while (!err) {
		uint64_t seen = head->link;
		int length = shmbuf_queue_length(queue);

		if (length < 0 || (uint32_t)length <= most) {
			err = MIN(length, 0);
			break;
		}
		err = queue_await_move(queue, head, seen, &wait);
	}
	status_wait_end(&wait.exported);
	return err;
}

/* `role` is that of the processes which could end the wait. A sole user gives its `lease`. */
static int await_event(struct shmbuf_queue *queue, enum queue_role role, const struct lease *lease,
		       struct queue_wait *wait)
{
	struct end *end = role == MAY_PUT ? &queue->root->tail : &queue->root->head;
	uint32_t most = queue->root->max_items;

	for (;;) {
		/* In this order, so that a peer's last move is seen if its absence is. */
		uint64_t seen = end->link;
		bool abandoned = lease && !others_have_role(queue->arena, role);
		int length = shmbuf_queue_length(queue);

		if (length < 0)
			return length;
		if (role == MAY_PUT ? length > 0 : !most || (uint32_t)length < most)
			return 0;
		if (abandoned && end->link == seen)
			return queue_fail_waiting(queue, end, EOWNERDEAD, "is left");
		if (lease && role == MAY_PUT)
			lease->slot->blocked = !queue->root->mailboxes || !fence_has_work;

		int err = queue_await_move(queue, end, seen, wait);

		if (err)
			return err;
	}
}

static int await_as_sole_user(struct shmbuf_queue *queue, enum queue_role role,
			      struct queue_wait *wait)
{
	struct lease *lease;
	int err = lease_get(queue->arena, &lease);

	if (err)
		return err;
	err = role_withdraw(queue->arena, role);
	if (!err) {
		int outcome = await_event(queue, role, lease, wait);

		lease->slot->blocked = false;
		err = roles_take(queue->arena);
		err = outcome ? outcome : err;
	}
	lease_unref(lease);
	return err;
}

int shmbuf_queue_wait(struct shmbuf_queue *queue, enum shmbuf_queue_event event, bool sole_user,
		      double timeout)
{
	struct queue_wait wait = { { timeout } };
	enum queue_role role = event == SHMBUF_QUEUE_ITEM ? MAY_PUT : MAY_GET;

	if (event != SHMBUF_QUEUE_ITEM && event != SHMBUF_QUEUE_ROOM)
		return fail(EINVAL, "%d is not an event of a queue", event);

	int err = queue_enter(queue);

	if (err)
		return err;
	err = sole_user ? await_as_sole_user(queue, role, &wait)
			: await_event(queue, role, NULL, &wait);
	status_wait_end(&wait.exported);
	return err;
}
