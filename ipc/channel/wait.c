/*
 * How a call waits. It is an attempt, which returns -EAGAIN until it can finish. Every state below
 * but the sleeps makes the attempt again, and leaves as soon as that gives a result.
 *
 *     attempt --> SPIN --> POLL ---- time is up ----> -ETIMEDOUT
 *                           ^  |
 *           +---------------+  v
 *           |                 ARM ---------------+---------------------+
 *           |                  | first sleep,    | otherwise           | another thread
 *           |                  v and one peer    v                     v is asleep
 *           |             FUTEX WAIT        SOCKET WAIT           EVENT WAIT
 *           |                  |                 |                     |
 *           +--------------- WOKEN <-------------+---------------------+
 *                              +----> -EINTR from the interrupt check, -EBADF after a shutdown
 *
 * SPIN         Up to 64 us, with no system call. See spin.h.
 * POLL         Read the sockets that are ready: new peers, segments, doorbells and hang-ups.
 * ARM          Ask each peer for a doorbell, then make a full fence. A peer publishes, makes a full
 *              fence, and then reads the request. So it rings, or this attempt sees its change.
 * FUTEX WAIT   On the peer's wake sequence, which wakes sooner than a socket. It misses new peers
 *              and deaths, so it lasts only a few milliseconds.
 * SOCKET WAIT  On all the sockets, in io_uring or poll(). See waiter.h.
 * EVENT WAIT   On the channel's event count, which the thread that is asleep advances on waking.
 *
 * Only the sleeps and the interrupt check run without the lock. What rings no doorbell, such as a
 * GPU that is filling a message, cuts each sleep short with a growing back-off.
 */
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"

#include <inttypes.h>

#define POLL_EVERY_NS (2 * NS_PER_MS)

/*
 * A broadcast polls the listener at most this often where that takes a system call. A peer needs
 * longer to connect and to tell the program so, and is therefore never missed.
 */
#define LISTENER_POLL_EVERY_NS (20 * NS_PER_US)

#define LONGEST_SPIN_NS (64 * NS_PER_US)
#define FULL_SPIN_EVERY 64

/* Each poll takes a cache line from the peer. In a stream, a pause first lets it get ahead. */
#define STREAM_PAUSE_NS (3 * NS_PER_US)

/* A back-off is an eighth of the wait so far, between these. */
#define SHORTEST_BACKOFF_NS (20 * NS_PER_US)
#define LONGEST_BACKOFF_NS (2 * NS_PER_MS)

/* A listener's is shorter, since new peers wait for it to end. */
#define LISTENER_FUTEX_WAIT_NS POLL_EVERY_NS
#define CONNECTOR_FUTEX_WAIT_NS (20 * NS_PER_MS)

#define INTERRUPT_EVERY_NS (50 * NS_PER_MS)

static int refuse_closed(const struct shmbuf_channel *channel)
{
	return fail(EBADF, "the channel '%s' is closed", channel->name);
}

int channel_enter(struct shmbuf_channel *channel)
{
	if (unlikely(is_inherited(channel->fork_stamp)))
		return fail(
			EBADF,
			"the channel '%s' belongs to the parent process; open one after the fork",
			channel->name);
	channel_lock(channel);
	if (unlikely(channel->shut_down)) {
		channel_unlock(channel);
		return refuse_closed(channel);
	}
	channel_progress(channel);
	return 0;
}

static void wake_threads(struct shmbuf_channel *channel)
{
	if (!channel->event_waiters)
		return;
	channel->event_count++;
	futex_wake_all(&channel->event_count);
}

bool channel_await_event(struct shmbuf_channel *channel, int64_t ns)
{
	uint32_t seen = channel->event_count;

	channel->event_waiters++;
	channel_unlock(channel);
	futex_wait(&channel->event_count, seen, ns);
	channel_lock(channel);
	channel->event_waiters--;
	return channel->event_count != seen;
}

void channel_notify(struct shmbuf_channel *channel)
{
	wake_threads(channel);
	if (channel->polled_outside)
		waiter_set_alarm(channel->waiter, 1);
	channel->polled_outside = false;
}

static int read_ready_sockets(struct shmbuf_channel *channel)
{
	size_t cursor = 0;
	int shortage = 0;

	for (void *owner; (owner = waiter_next_ready(channel->waiter, &cursor));) {
		int err = owner == &channel->listener ? channel_accept(channel)
						      : channel_read_link(channel, owner);

		if (err && err != -EAGAIN && err != -EPIPE)
			shortage = err;
	}
	return shortage;
}

SLOW_PATH int channel_poll(struct shmbuf_channel *channel)
{
	int err = 0;

	channel->next_poll_ns = coarse_now_ns() + POLL_EVERY_NS;
	if (channel->listening && listener_has_put_back(&channel->listener) && !channel->sleeping)
		err = channel_accept(channel);
	/* A socket is watched again only after it is read, so a second round may find more. */
	for (int round = 0; round < 2 && !channel->sleeping && waiter_wait(channel->waiter, 0);
	     round++) {
		err = read_ready_sockets(channel);
		channel_reap(channel);
	}
	if (unlikely(channel->newest_unsent))
		channel_offer_newest(channel);
	return err;
}

SLOW_PATH static void poll_and_reclaim(struct shmbuf_channel *channel)
{
	channel_poll(channel);
	for (size_t i = 0; i < channel->link_count; i++) {
		link_check_gpu(channel->links[i]);
		link_reclaim(channel->links[i]);
	}
}

void channel_progress(struct shmbuf_channel *channel)
{
	if (unlikely(coarse_now_ns() >= channel->next_poll_ns))
		poll_and_reclaim(channel);
}

void channel_poll_listener(struct shmbuf_channel *channel)
{
	if (channel->sleeping)
		return;
	if (!waiter_uses_io_uring(channel->waiter)) {
		int64_t now = now_ns();

		if (now - channel->listener_polled_ns < LISTENER_POLL_EVERY_NS)
			return;
		channel->listener_polled_ns = now;
	}
	if (waiter_wait(channel->waiter, 0) &&
	    (channel->pending_count || waiter_is_ready(channel->waiter, channel->listener.fd)))
		channel_poll(channel);
}

void channel_arm(struct shmbuf_channel *channel, enum wake_reason reason, enum doorbell doorbell)
{
	for (size_t i = 0; i < channel->link_count; i++)
		link_arm(channel->links[i], reason, doorbell);
	/* Pairs with the fence in link_notify(). */
	atomic_thread_fence(memory_order_seq_cst);
}

void channel_show_waiting(struct shmbuf_channel *channel, enum status_waiting why)
{
	struct status_channel *shown = &channel->record->channel;

	if (why != WAITING_NOT && shown->waiting != why)
		shown->since_ns = coarse_now_ns();
	shown->waiting = why;
}

struct wait {
	enum status_waiting why;
	channel_attempt *attempt;
	void *context;
	struct deadline deadline;
	int64_t start_ns, next_interrupt_ns;
	bool has_slept;
	bool wake_late; /* the full queue is long, so sleep until half of it is taken */
};

static int attempt_spinning(struct shmbuf_channel *channel, const struct wait *wait)
{
	struct spin spin = spin_begin(&channel->spins, LONGEST_SPIN_NS, FULL_SPIN_EVERY);

	if (channel->backlog >= STREAM_BACKLOG)
		for (int64_t resume = now_ns() + STREAM_PAUSE_NS; now_ns() < resume;)
			cpu_relax();
	channel->backlog = 0;
	for (size_t polls = 0; channel->link_count && spin_continue(&spin, polls);) {
		if (spin.end_ns && (wait->wake_late || latch_is_wanted(&channel->lock))) {
			spin_failed(&spin);
			break;
		}

		int result = wait->attempt(channel, wait->context);

		if (result != -EAGAIN) {
			spin_succeeded(&spin);
			return result;
		}
		polls = channel->link_count;
	}
	return -EAGAIN;
}

/* The wake sequence for a futex wait, or NULL if the sockets have to be watched. */
static const _Atomic uint32_t *choose_futex(const struct shmbuf_channel *channel,
					    const struct wait *wait)
{
	if (wait->has_slept || wait->why == WAITING_FOR_PEERS || channel->link_count != 1 ||
	    channel->pending_count || channel->sleeping || channel->polled_outside ||
	    !link_is_open(channel->links[0]))
		return NULL;
	return &channel->links[0]->other->wake_sequence;
}

static enum doorbell choose_doorbell(const struct shmbuf_channel *channel, const struct wait *wait,
				     bool by_futex)
{
	if (by_futex)
		return wait->wake_late ? DOORBELL_FUTEX_LATE : DOORBELL_FUTEX;
	return channel->in_futex_wait ? DOORBELL_FUTEX : DOORBELL_SOCKET;
}

/* Returns whether something woke it. */
static bool sleep_once(struct shmbuf_channel *channel, int64_t ns,
		       const _Atomic uint32_t *wake_sequence, uint32_t seen)
{
	int64_t futex_ns = channel->listening ? LISTENER_FUTEX_WAIT_NS : CONNECTOR_FUTEX_WAIT_NS;

	if (channel->sleeping)
		return channel_await_event(channel, ns);
	channel->sleeping = true;
	channel->in_futex_wait = wake_sequence;
	channel_unlock(channel);
	if (wake_sequence)
		futex_wait(wake_sequence, seen, MIN(ns, futex_ns));

	bool woken = wake_sequence ? *wake_sequence != seen : waiter_wait(channel->waiter, ns);

	channel_lock(channel);
	channel->sleeping = channel->in_futex_wait = false;
	wake_threads(channel);
	return woken;
}

/* The periodic work of a long wait. It may call the user or CUDA, so it drops the lock. */
static int pause_unlocked(struct shmbuf_channel *channel, struct wait *wait)
{
	wait->next_interrupt_ns = coarse_now_ns() + INTERRUPT_EVERY_NS;
	channel_progress(channel);
	channel_unlock(channel);
	if (wait->why == WAITING_FOR_MESSAGE)
		fence_collect(false);

	int err = check_interrupt();

	channel_lock(channel);
	return err || !channel->shut_down ? err : refuse_closed(channel);
}

static int time_out(const struct shmbuf_channel *channel, const struct wait *wait)
{
	const char *what = "an answer";

	if (channel->listening && !channel->link_count && channel->expected_peers > 1 &&
	    channel->expected_peers != UINT64_MAX)
		return fail(ETIMEDOUT,
			    "timed out after %g s: %" PRIu64 " of %" PRIu64
			    " peers have come to '%s'",
			    wait->deadline.timeout, channel->last_peer_id, channel->expected_peers,
			    channel->name);
	if (wait->why == WAITING_FOR_MESSAGE)
		what = "a message";
	else if (wait->why == WAITING_FOR_ROOM)
		what = channel->link_count ? "a peer to take its messages" : "a peer to connect";
	return fail(ETIMEDOUT, "timed out after %g s, waiting for %s on '%s'",
		    wait->deadline.timeout, what, channel->name);
}

/* Blocks behind the release fence are returned only between sleeps, and a peer may need them. */
static int64_t sleep_length(const struct shmbuf_channel *channel, struct wait *wait, int64_t slice)
{
	if (!channel->needs_backoff && !channel->newest_unsent &&
	    !(wait->why == WAITING_FOR_MESSAGE && fence_has_work))
		return slice;

	int64_t now = now_ns();

	wait->start_ns = wait->start_ns ? wait->start_ns : now;
	return MIN(slice,
		   MIN(MAX((now - wait->start_ns) / 8, SHORTEST_BACKOFF_NS), LONGEST_BACKOFF_NS));
}

/* Returns -EAGAIN to go round again. */
static int wait_once(struct shmbuf_channel *channel, struct wait *wait)
{
	int shortage = channel_poll(channel);
	int result = wait->attempt(channel, wait->context);

	if (result == -EPIPE && channel->listening && !channel->sleeping) {
		shortage = channel_accept(channel);
		result = shortage ? shortage : wait->attempt(channel, wait->context);
	}
	if (result != -EAGAIN || shortage)
		return result == -EAGAIN ? shortage : result;

	int64_t slice = deadline_slice_ns(&wait->deadline);

	if (!slice)
		return time_out(channel, wait);

	const _Atomic uint32_t *wake_sequence = choose_futex(channel, wait);
	uint32_t seen = wake_sequence ? *wake_sequence : 0;

	if (wait->why != WAITING_FOR_PEERS)
		channel_arm(channel,
			    wait->why == WAITING_FOR_MESSAGE ? WAKE_FOR_MESSAGE : WAKE_FOR_ROOM,
			    choose_doorbell(channel, wait, wake_sequence));
	channel->needs_backoff = false;
	result = wait->attempt(channel, wait->context);
	if (result != -EAGAIN)
		return result;
	channel_show_waiting(channel, wait->why);

	/* The attempt may have found that the link has ended, and unmapped it. */
	if (wake_sequence && wake_sequence != choose_futex(channel, wait))
		return -EAGAIN;

	bool woken = sleep_once(channel, sleep_length(channel, wait, slice), wake_sequence, seen);

	wait->has_slept = true;
	if (channel->shut_down)
		return refuse_closed(channel);
	/* The doorbell is read later, so that it does not delay the message. */
	result = wait->attempt(channel, wait->context);
	if (result != -EAGAIN && result != -EPIPE)
		return result;
	result = !woken || coarse_now_ns() >= wait->next_interrupt_ns
			 ? pause_unlocked(channel, wait)
			 : 0;
	return result ? result : -EAGAIN;
}

SLOW_PATH int channel_wait(struct shmbuf_channel *channel, enum status_waiting why,
			   channel_attempt *attempt, void *context, double timeout, int result)
{
	struct wait wait = { why, attempt, context, { .timeout = timeout } };

	wait.wake_late = why == WAITING_FOR_ROOM && channel->link_count == 1 &&
			 channel->backlog >= SHMBUF_DEFAULT_SMALL_DEPTH;
	if (result == -EAGAIN && timeout != 0 && why != WAITING_FOR_PEERS && channel->link_count) {
		result = attempt_spinning(channel, &wait);
		if (result != -EAGAIN && result != -EPIPE)
			return result;
	}
	wait.next_interrupt_ns = coarse_now_ns() + INTERRUPT_EVERY_NS;
	do
		result = wait_once(channel, &wait);
	while (result == -EAGAIN);
	if (timeout != 0)
		channel_show_waiting(channel, WAITING_NOT);
	return result;
}
