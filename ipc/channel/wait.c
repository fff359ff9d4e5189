/*
 * How a call waits. It is an attempt, which returns -EAGAIN until it can finish. The attempt is
 * made again in SPIN, and after ARM and SLEEP, and the call leaves as soon as that gives a result.
 *
 *     attempt --> SPIN --> ARM --> SLEEP --> WOKEN --> -EINTR from the interrupt check,
 *                           ^ |                |       -EBADF after a shutdown
 *                           | +-- time is up --|-----> POLL --> -ETIMEDOUT
 *                           +------------------+
 *
 * SPIN lasts up to 64 us, with no system call. See spin.h.
 *
 * ARM reads the doorbell's word, asks each peer to ring, and makes a full fence. A peer publishes,
 * makes a full fence, and then reads the request. So it rings, or the attempt sees its change.
 *
 * SLEEP is on that word, a futex. Peers ring it for messages and room, and the progress thread for
 * what comes through the sockets: new peers, segments and hang-ups.
 *
 * POLL reads the sockets, so that a call never reports a timeout, or the end of the stream, only
 * because the progress thread has yet to run.
 *
 * Only the sleep and the interrupt check run without the lock. What rings no doorbell, such as a
 * GPU that is filling a message, cuts each sleep short with a growing back-off.
 */
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"

#include <inttypes.h>

#define LONGEST_SPIN_NS (64 * NS_PER_US)
#define FULL_SPIN_EVERY 64

/* Each poll takes a cache line from the peer. In a stream, a pause first lets it get ahead. */
#define STREAM_PAUSE_NS (3 * NS_PER_US)

/* A sender that asked to be woken late looks again after this long, for a slow receiver's sake. */
#define LATE_WAKE_NS (20 * NS_PER_MS)

/* A worker that begins to wait for this end may be given more jobs, and rings no doorbell. */
#define WORKER_CHECK_NS (100 * NS_PER_MS)

#define INTERRUPT_EVERY_NS (50 * NS_PER_MS)
#define CHECK_GPU_EVERY_NS (2 * NS_PER_MS)
#define PEERS_NAMED 3

static int refuse_closed(const struct shmbuf_channel *channel)
{
	return fail(EBADF, "the channel '%s' is closed", channel->name);
}

/* This calls CUDA, and so cannot be left to the progress thread. */
SLOW_PATH static void check_gpus(struct shmbuf_channel *channel)
{
	int64_t now = coarse_now_ns();

	if (now < channel->next_gpu_check_ns)
		return;
	channel->next_gpu_check_ns = now + CHECK_GPU_EVERY_NS;
	for (size_t i = 0; i < channel->link_count; i++)
		link_check_gpu(channel->links[i]);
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
	if (unlikely(channel->sends_from_gpu))
		check_gpus(channel);
	return 0;
}

void channel_notify(struct shmbuf_channel *channel)
{
	if (channel->sleepers)
		doorbell_ring(doorbell_own_handle(&channel->doorbell), DOORBELL_FUTEX);
	channel_wake_event_loop(channel);
}

void channel_arm(struct shmbuf_channel *channel, enum wake_reason reason, enum doorbell_kind kind,
		 bool late)
{
	if (unlikely(channel->unwatched))
		progress_schedule(&channel->task, 0);
	for (size_t i = 0; i < channel->link_count; i++)
		link_arm(channel->links[i], reason, kind, late);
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

/* The periodic work of a long wait. It may call the user or CUDA, so it drops the lock. */
static int pause_unlocked(struct shmbuf_channel *channel, struct wait *wait)
{
	wait->next_interrupt_ns = coarse_now_ns() + INTERRUPT_EVERY_NS;
	if (channel->sends_from_gpu)
		check_gpus(channel);
	channel_unlock(channel);
	if (wait->why == WAITING_FOR_MESSAGE)
		fence_collect();

	int err = check_interrupt();

	channel_lock(channel);
	return err || !channel->shut_down ? err : refuse_closed(channel);
}

struct peer_names {
	char text[PEERS_NAMED * 48 + 32];
};

/* The peers that a wait is for: all of them, or those that the last attempt marked. */
static struct peer_names name_peers(const struct shmbuf_channel *channel, bool all)
{
	struct peer_names names = { "" };
	size_t count = 0, length = 0;

	for (size_t i = 0; i < channel->link_count; i++) {
		const struct link *link = channel->links[i];

		if ((all || link->blocks_attempt == channel->attempts) && count++ < PEERS_NAMED)
			length += snprintf(names.text + length, sizeof(names.text) - length,
					   "%speer %" PRIu64 " (pid %d)", length ? ", " : "",
					   link->peer.id, link->peer.pid);
	}
	if (count > PEERS_NAMED)
		snprintf(names.text + length, sizeof(names.text) - length, " and %zu more",
			 count - PEERS_NAMED);
	return names;
}

static int time_out(const struct shmbuf_channel *channel, const struct wait *wait)
{
	struct peer_names peers = name_peers(channel, wait->why != WAITING_FOR_ROOM);
	double timeout = wait->deadline.timeout;
	const char *name = channel->name;

	if (channel->listening && !channel->link_count && channel->expected_peers > 1 &&
	    channel->expected_peers != UINT64_MAX)
		return fail(ETIMEDOUT,
			    "timed out after %g s: %" PRIu64 " of %" PRIu64
			    " peers have come to '%s'",
			    timeout, channel->last_peer_id, channel->expected_peers, name);
	if (wait->why == WAITING_FOR_MESSAGE)
		return fail(ETIMEDOUT, "timed out after %g s, waiting for a message on '%s'%s%s",
			    timeout, name, *peers.text ? " from " : ", which has no peer",
			    peers.text);
	if (!*peers.text)
		return fail(ETIMEDOUT,
			    "timed out after %g s, waiting for a peer to connect on '%s'", timeout,
			    name);
	if (wait->why == WAITING_FOR_PEERS)
		return fail(ETIMEDOUT,
			    "timed out after %g s, waiting for an answer on '%s' from %s", timeout,
			    name, peers.text);
	if (channel->fds_exhausted)
		return fail(ETIMEDOUT, "timed out after %g s, sending to %s on '%s': %s", timeout,
			    peers.text, name, FDS_IN_FLIGHT_CAUSE);
	return fail(ETIMEDOUT, "timed out after %g s, waiting for %s to take messages on '%s'",
		    timeout, peers.text, name);
}

/* Blocks behind the release fence are returned only between sleeps, and a peer may need them. */
static int64_t sleep_length(const struct shmbuf_channel *channel, struct wait *wait, int64_t slice)
{
	if (!channel->needs_backoff && !(wait->why == WAITING_FOR_MESSAGE && fence_has_work))
		return wait->wake_late ? MIN(slice, LATE_WAKE_NS) : slice;

	int64_t now = now_ns();

	wait->start_ns = wait->start_ns ? wait->start_ns : now;
	return MIN(slice, backoff_ns(now - wait->start_ns));
}

/* The last try of a wait. For an event loop, it arms the doorbell so that the loop tries again. */
static int give_up(struct shmbuf_channel *channel, struct wait *wait, int shortage)
{
	bool for_loop =
		wait->why == WAITING_FOR_ROOM && !wait->deadline.timeout && channel->send_fd >= 0;

	if (for_loop)
		channel_arm(channel, WAKE_FOR_ROOM, DOORBELL_RELAYED, false);
	channel->needs_backoff = false;

	int result = wait->attempt(channel, wait->context);

	if (result != -EAGAIN || shortage)
		return result == -EAGAIN ? shortage : result;
	channel->loop_sends |= for_loop;
	if (for_loop && channel->needs_backoff)
		channel_wake_event_loop_in(channel, SEND_BACKOFF_NS);
	else if (for_loop && channel->mode == SHMBUF_SHARE && channel->link_count)
		channel_wake_event_loop_in(channel, WORKER_CHECK_NS);
	return time_out(channel, wait);
}

/* `*result` is that of the last attempt. Returns whether it is now the call's. */
static bool wait_once(struct shmbuf_channel *channel, struct wait *wait, int *result)
{
	int64_t slice = deadline_slice_ns(&wait->deadline);
	bool polled =
		!slice || *result == -EPIPE || channel->short_of_resources || !channel->link_count;
	int shortage = polled ? channel_poll(channel) : 0;

	if (!slice || shortage) {
		*result = give_up(channel, wait, shortage);
		*result = *result == -EPIPE && shortage ? shortage : *result;
		return true;
	}

	_Atomic uint32_t *word = channel->doorbell.word;
	uint32_t seen = *word;

	if (wait->why != WAITING_FOR_PEERS)
		channel_arm(channel,
			    wait->why == WAITING_FOR_MESSAGE ? WAKE_FOR_MESSAGE : WAKE_FOR_ROOM,
			    DOORBELL_FUTEX, wait->wake_late);
	channel->needs_backoff = false;
	*result = wait->attempt(channel, wait->context);
	if (*result != -EAGAIN)
		return *result != -EPIPE || polled;

	int64_t ns = sleep_length(channel, wait, slice);

	channel_show_waiting(channel, wait->why);
	channel->sleepers++;
	channel_unlock(channel);
	futex_wait(word, seen, ns);
	channel_lock(channel);
	channel->sleepers--;
	*result =
		channel->shut_down ? refuse_closed(channel) : wait->attempt(channel, wait->context);
	if (*result != -EAGAIN)
		return *result != -EPIPE;
	if (*word != seen && coarse_now_ns() < wait->next_interrupt_ns)
		return false;

	int err = pause_unlocked(channel, wait);

	*result = err ? err : -EAGAIN;
	return err;
}

SLOW_PATH int channel_wait(struct shmbuf_channel *channel, enum status_waiting why,
			   channel_attempt *attempt, void *context, struct deadline deadline,
			   int result)
{
	struct wait wait = { why, attempt, context, deadline };
	bool may_wait = deadline.timeout != 0;

	wait.wake_late = why == WAITING_FOR_ROOM && channel->link_count == 1 &&
			 channel->backlog >= SHMBUF_DEFAULT_SMALL_DEPTH;
	if (result == -EAGAIN && may_wait && why != WAITING_FOR_PEERS && channel->link_count) {
		result = attempt_spinning(channel, &wait);
		if (result != -EAGAIN && result != -EPIPE)
			return result;
	}
	wait.next_interrupt_ns = coarse_now_ns() + INTERRUPT_EVERY_NS;
	while (!wait_once(channel, &wait, &result))
		continue;
	if (may_wait)
		channel_show_waiting(channel, WAITING_NOT);
	return result;
}
