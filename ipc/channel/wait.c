/* How a call waits: it tries, spins, asks the peers to ring, tries again, and sleeps. */
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"

#include <inttypes.h>

#define LOOK_EVERY_NS (2 * NS_PER_MS)

/* Less than it takes to connect and say so, so a broadcast never misses a peer that is known of. */
#define DOOR_LOOK_EVERY_NS (20 * NS_PER_US)

/*
 * A spin that fails is halved next time, since the peer is slow or needs this very core. Now and
 * then a full one, which outlasts a wake-up, finds out whether the peer has become quick again.
 */
#define LONGEST_SPIN_NS (64 * NS_PER_US)
#define FULL_SPIN_EVERY 64
#define TRIES_PER_CLOCK 32

/* In a stream, each look takes a cache line from the peer, so it is first left to get ahead. */
#define STREAM_PAUSE_NS (3 * NS_PER_US)

/* When no bell will ring, each sleep is a fraction of the wait so far, between these. */
#define SHORTEST_NAP_NS (20 * NS_PER_US)
#define LONGEST_NAP_NS (2 * NS_PER_MS)

/*
 * With one peer a wait's first sleep is on a futex, which wakes sooner than a socket and needs no
 * reading afterwards. It hears nothing else, so it is short; shortest where others may connect.
 */
#define LISTENER_DOZE_NS LOOK_EVERY_NS
#define CONNECTOR_DOZE_NS (20 * NS_PER_MS)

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
	channel_glance(channel);
	return 0;
}

static void wake_threads(struct shmbuf_channel *channel)
{
	if (!channel->threads_awaiting_news)
		return;
	channel->news++;
	futex_wake_all(&channel->news);
}

bool channel_await_news(struct shmbuf_channel *channel, int64_t ns)
{
	uint32_t seen = channel->news;

	channel->threads_awaiting_news++;
	channel_unlock(channel);
	futex_wait(&channel->news, seen, ns);
	channel_lock(channel);
	channel->threads_awaiting_news--;
	return channel->news != seen;
}

void channel_spread_news(struct shmbuf_channel *channel)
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

SLOW_PATH int channel_look(struct shmbuf_channel *channel)
{
	int err = 0;

	channel->next_look_ns = coarse_now_ns() + LOOK_EVERY_NS;
	if (channel->listening && listener_has_put_back(&channel->listener) && !channel->polling)
		err = channel_accept(channel);
	/* The second round sees what came after a bell that had been left unread. */
	for (int round = 0; round < 2 && !channel->polling && waiter_wait(channel->waiter, 0);
	     round++) {
		err = read_ready_sockets(channel);
		channel_reap(channel);
	}
	if (unlikely(channel->newest_owed))
		channel_offer_newest(channel);
	return err;
}

SLOW_PATH static void look_and_settle(struct shmbuf_channel *channel)
{
	channel_look(channel);
	for (size_t i = 0; i < channel->link_count; i++) {
		link_check_gpu(channel->links[i]);
		link_settle(channel->links[i]);
	}
}

void channel_glance(struct shmbuf_channel *channel)
{
	if (unlikely(coarse_now_ns() >= channel->next_look_ns))
		look_and_settle(channel);
}

void channel_look_at_door(struct shmbuf_channel *channel)
{
	if (channel->polling)
		return;
	if (!waiter_uses_io_uring(channel->waiter)) {
		int64_t now = now_ns();

		if (now - channel->last_door_look_ns < DOOR_LOOK_EVERY_NS)
			return;
		channel->last_door_look_ns = now;
	}
	if (waiter_wait(channel->waiter, 0) &&
	    (channel->stranger_count || waiter_is_ready(channel->waiter, channel->listener.fd)))
		channel_look(channel);
}

void channel_arm(struct shmbuf_channel *channel, enum want want, enum bell bell)
{
	for (size_t i = 0; i < channel->link_count; i++)
		link_arm(channel->links[i], want, bell);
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
	bool unhurried; /* for room in a queue that keeps the peer busy longer than a wake-up */
};

static int spin(struct shmbuf_channel *channel, const struct wait *wait)
{
	int64_t length = channel->spins++ % FULL_SPIN_EVERY ? channel->spin_ns : LONGEST_SPIN_NS;
	int64_t end = 0;

	if (channel->backlog >= STREAM_BACKLOG)
		for (int64_t resume = now_ns() + STREAM_PAUSE_NS; now_ns() < resume;)
			cpu_relax();
	channel->backlog = 0;
	for (;;) {
		for (size_t tries = 0; tries < TRIES_PER_CLOCK; tries += channel->link_count) {
			cpu_relax();

			int result = wait->attempt(channel, wait->context);

			if (result != -EAGAIN) {
				channel->spin_ns =
					end ? LONGEST_SPIN_NS : MAX(channel->spin_ns, length);
				return result;
			}
			if (!channel->link_count)
				return result;
		}

		int64_t now = now_ns();

		end = end ? end : now + length;
		if (now >= end || wait->unhurried || latch_is_wanted(&channel->lock))
			break;
	}
	channel->spin_ns /= 2;
	return -EAGAIN;
}

/* The futex to doze on, or NULL for a sleep in the waiter. */
static const _Atomic uint32_t *choose_chimes(const struct shmbuf_channel *channel,
					     const struct wait *wait)
{
	if (wait->has_slept || wait->why == WAITING_FOR_PEERS || channel->link_count != 1 ||
	    channel->stranger_count || channel->polling || channel->polled_outside ||
	    !link_is_open(channel->links[0]))
		return NULL;
	return &channel->links[0]->other->chimes;
}

static enum bell choose_bell(const struct shmbuf_channel *channel, const struct wait *wait,
			     bool will_doze)
{
	if (will_doze)
		return wait->unhurried ? BELL_FUTEX_LATE : BELL_FUTEX;
	return channel->dozing ? BELL_FUTEX : BELL_SOCKET;
}

/* Returns whether there may be news. */
static bool sleep_once(struct shmbuf_channel *channel, int64_t ns, const _Atomic uint32_t *chimes,
		       uint32_t heard)
{
	int64_t doze_ns = channel->listening ? LISTENER_DOZE_NS : CONNECTOR_DOZE_NS;

	if (channel->polling)
		return channel_await_news(channel, ns);
	channel->polling = true;
	channel->dozing = chimes;
	channel_unlock(channel);
	if (chimes)
		futex_wait(chimes, heard, MIN(ns, doze_ns));

	bool news = chimes ? *chimes != heard : waiter_wait(channel->waiter, ns);

	channel_lock(channel);
	channel->polling = channel->dozing = false;
	wake_threads(channel);
	return news;
}

/* The chores of a wait that goes on: they may call the user or CUDA, and so need the lock free. */
static int pause_unlocked(struct shmbuf_channel *channel, struct wait *wait)
{
	wait->next_interrupt_ns = coarse_now_ns() + INTERRUPT_EVERY_NS;
	channel_glance(channel);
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

/* Blocks that wait for this process's GPU go back between sleeps, and a peer may need them. */
static int64_t sleep_length(const struct shmbuf_channel *channel, struct wait *wait, int64_t slice)
{
	if (!channel->look_again_soon && !channel->newest_owed &&
	    !(wait->why == WAITING_FOR_MESSAGE && fence_has_work))
		return slice;

	int64_t now = now_ns();

	wait->start_ns = wait->start_ns ? wait->start_ns : now;
	return MIN(slice, MIN(MAX((now - wait->start_ns) / 8, SHORTEST_NAP_NS), LONGEST_NAP_NS));
}

/* Returns -EAGAIN to go round again. */
static int wait_once(struct shmbuf_channel *channel, struct wait *wait)
{
	int shortage = channel_look(channel);
	int result = wait->attempt(channel, wait->context);

	if (result == -EPIPE && channel->listening && !channel->polling) {
		shortage = channel_accept(channel);
		result = shortage ? shortage : wait->attempt(channel, wait->context);
	}
	if (result != -EAGAIN || shortage)
		return result == -EAGAIN ? shortage : result;

	int64_t slice = deadline_slice_ns(&wait->deadline);

	if (!slice)
		return time_out(channel, wait);

	const _Atomic uint32_t *chimes = choose_chimes(channel, wait);
	uint32_t heard = chimes ? *chimes : 0;

	if (wait->why != WAITING_FOR_PEERS)
		channel_arm(channel, wait->why == WAITING_FOR_MESSAGE ? WANT_MESSAGE : WANT_ROOM,
			    choose_bell(channel, wait, chimes));
	channel->look_again_soon = false;
	if ((result = wait->attempt(channel, wait->context)) != -EAGAIN)
		return result;
	channel_show_waiting(channel, wait->why);

	/* The attempt may have found that the link has ended, and unmapped it. */
	if (chimes && chimes != choose_chimes(channel, wait))
		return -EAGAIN;

	bool news = sleep_once(channel, sleep_length(channel, wait, slice), chimes, heard);

	wait->has_slept = true;
	if (channel->shut_down)
		return refuse_closed(channel);
	/* The bell is left for later: the message matters more. */
	result = wait->attempt(channel, wait->context);
	if (result != -EAGAIN && result != -EPIPE)
		return result;
	result = !news || coarse_now_ns() >= wait->next_interrupt_ns ? pause_unlocked(channel, wait)
								     : 0;
	return result ? result : -EAGAIN;
}

SLOW_PATH int channel_wait(struct shmbuf_channel *channel, enum status_waiting why,
			   channel_attempt *attempt, void *context, double timeout, int result)
{
	struct wait wait = { why, attempt, context, { .timeout = timeout } };

	wait.unhurried = why == WAITING_FOR_ROOM && channel->link_count == 1 &&
			 channel->backlog >= SHMBUF_DEFAULT_SMALL_DEPTH;
	if (result == -EAGAIN && timeout != 0 && why != WAITING_FOR_PEERS && channel->link_count) {
		result = spin(channel, &wait);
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
