/* Receiving: the links take turns, and a death or the end of the stream follows the messages. */
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"

#include <inttypes.h>

/*
 * A link keeps its turn for a run of small messages, so that a sender that had to sleep wakes to an
 * empty queue, and not to one free slot. A large message ends the turn.
 */
#define TURN_BYTES (256 * KIB)
#define MESSAGE_WEIGHT (TURN_BYTES / SHMBUF_DEFAULT_SMALL_DEPTH)

/* A segment is announced before the first message that uses it, so it is in the socket. */
SLOW_PATH static int take_after_reading_socket(struct shmbuf_channel *channel, struct link *link,
					       struct shmbuf_message *out)
{
	uint64_t claim = link->in.claim;
	int read = link_has_ended(link) ? -EPIPE : channel_read_link(channel, link);
	int err = link_take(link, out);

	if (err != -ENOENT)
		return err;
	if (read != -EAGAIN && read != -EPIPE)
		return read ? read : -EAGAIN;
	/* In latest mode this may be a newer message, which was sent after the read. */
	if (link->in.claim != claim)
		return -EAGAIN;
	error_record("it used a segment that it never sent");
	link_break(link);
	return -EAGAIN;
}

static int take_from(struct shmbuf_channel *channel, struct link *link, struct shmbuf_message *out)
{
	int err = link_take(link, out);

	if (likely(!err))
		return 0;
	if (err == -ENOENT)
		err = take_after_reading_socket(channel, link, out);
	if (err == -EINPROGRESS) {
		channel->needs_backoff = true;
		return -EAGAIN;
	}
	if (!err || err == -EAGAIN)
		return err;
	return fail_within(err, "a message from peer %" PRIu64 " (pid %d) of '%s'", link->peer.id,
			   link->peer.pid, channel->name);
}

static struct link *next_death(const struct shmbuf_channel *channel)
{
	struct link *link;

	TAILQ_FOREACH(link, &channel->deaths, entry)
		if (!link->listed)
			break;
	return link;
}

static bool stream_has_ended(const struct shmbuf_channel *channel)
{
	return !channel->link_count && !channel_expects_peers(channel);
}

SLOW_PATH MESSAGE_PATH static int take_turn(struct shmbuf_channel *channel, size_t turn,
					    struct shmbuf_message *out)
{
	struct link *link = channel->links[turn];
	uint64_t before = link->record->link.received.bytes;

	if (++channel->backlog > STREAM_BACKLOG)
		link_prefetch_queue(link);

	int err = take_from(channel, link, out);

	if (err != -EAGAIN) {
		uint64_t weight = MAX(MESSAGE_WEIGHT, link->record->link.received.bytes - before);

		weight += turn == channel->receive_turn ? channel->turn_weight : 0;

		bool over = err || weight >= TURN_BYTES;

		channel->receive_turn = turn + over;
		channel->turn_weight = over ? 0 : weight;
	}
	if (unlikely(link_has_ended(link)))
		channel_reap(channel, turn);
	return err;
}

static int try_receive(struct shmbuf_channel *channel, void *out)
{
	size_t turn = channel->receive_turn;

	for (size_t left = channel->link_count; left; left--, turn++) {
		if (unlikely(channel->death_count) && next_death(channel))
			break;
		if (turn >= channel->link_count)
			turn = 0;
		if (!link_may_have_message(channel->links[turn]))
			continue;

		size_t count = channel->link_count;
		int err = take_turn(channel, turn, out);

		if (err != -EAGAIN)
			return err;
		if (unlikely(count != channel->link_count))
			left = channel->link_count + 1;
	}

	struct link *dead = unlikely(channel->death_count) ? next_death(channel) : NULL;

	if (dead)
		return channel_report_death(channel, dead);
	if (unlikely(stream_has_ended(channel)))
		return fail(EPIPE, "every peer of '%s' has closed", channel->name);
	return -EAGAIN;
}

int shmbuf_channel_recv(struct shmbuf_channel *channel, struct shmbuf_message *out, double timeout)
{
	fence_collect();

	int err = channel_enter(channel);

	if (err)
		return err;
	err = channel_run(channel, WAITING_FOR_MESSAGE, try_receive, out,
			  (struct deadline){ timeout });
	if (!err)
		channel->record->channel.waiting = WAITING_NOT;
	channel_unlock(channel);
	return err;
}

enum arrival channel_best_arrival(struct shmbuf_channel *channel)
{
	enum arrival best = ARRIVAL_NONE;

	if (next_death(channel) || stream_has_ended(channel))
		return ARRIVAL_READY;
	for (size_t i = 0; i < channel->link_count && best < ARRIVAL_READY; i++) {
		enum arrival arrival = link_peek(channel->links[i]);

		best = MAX(best, arrival);
	}
	return best;
}
