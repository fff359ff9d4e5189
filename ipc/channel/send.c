/* Sending: choosing the links by the channel's mode, and flushing. */
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <inttypes.h>

struct sending {
	struct descriptor descriptor;
	uint64_t to;
};

/* A sender is told of a death that lost some of its messages, and of its addressee's. */
SLOW_PATH static int report_loss(struct shmbuf_channel *channel, uint64_t to)
{
	struct link *link;

	if (!to && !channel->lossy_death_count)
		return 0;
	TAILQ_FOREACH(link, &channel->deaths, entry)
		if (to ? link->peer.id == to : link->lost > 0)
			return channel_report_death(channel, link);
	return 0;
}

SLOW_PATH static int no_one_to_send_to(struct shmbuf_channel *channel, uint64_t to)
{
	if (to > channel->last_peer_id)
		return fail(EINVAL, "'%s' has never had a peer %" PRIu64, channel->name, to);
	/* A peer that has aborted is reported once its hang-up has been read. */
	for (size_t i = 0; i < channel->link_count; i++) {
		const struct link *link = channel->links[i];

		if ((!to || link->peer.id == to) && !link_has_ended(link) && link->other->aborted)
			return -EAGAIN;
	}
	if (to)
		return fail(EPIPE, "peer %" PRIu64 " has left '%s'", to, channel->name);
	if (channel_expects_peers(channel))
		return -EAGAIN;
	if (channel->death_count)
		return channel_report_death(channel, TAILQ_FIRST(&channel->deaths));
	return fail(EPIPE, "cannot send on '%s': %s", channel->name,
		    channel->listening ? "every peer has closed" : "the listener has closed");
}

/* Fills `channel->targets`, and returns how many there are. */
static size_t list_open_links(struct shmbuf_channel *channel, uint64_t to)
{
	size_t count = 0;

	for (size_t i = 0; i < channel->link_count; i++) {
		struct link *link = channel->links[i];

		if ((!to || link->peer.id == to) && link_is_open(link))
			channel->targets[count++] = link;
	}
	return count;
}

/* Links with equally short queues take turns. */
static struct link *least_busy(struct shmbuf_channel *channel, size_t count,
			       const struct descriptor *descriptor)
{
	size_t first = channel->send_turn, best = count;
	uint64_t shortest = UINT64_MAX;

	for (size_t i = 0; i < count && shortest; i++) {
		size_t turn = (first + i) % count;
		uint64_t queued = link_queued(channel->targets[turn]);

		if (queued < shortest && link_has_room(channel->targets[turn], descriptor)) {
			shortest = queued;
			best = turn;
		}
	}
	if (best == count)
		return NULL;
	channel->send_turn = best + 1;
	return channel->targets[best];
}

static int prepare_all(struct shmbuf_channel *channel, size_t count,
		       const struct descriptor *descriptor)
{
	int err = 0;

	for (size_t i = 0; i < count && !err; i++)
		err = link_prepare(channel->targets[i], descriptor);
	for (size_t i = 0; i < count && !err && descriptor->device != SHMBUF_CPU; i++) {
		err = link_signal(channel->targets[i], descriptor, false);
		/* Drain the signals queued so far, or they could overwrite the next message's. */
		if (err && i)
			shmbuf_cuda_stream_synchronize(descriptor->device, descriptor->stream);
	}
	channel->needs_backoff |= err == -EAGAIN;
	return err;
}

/* A peer whose socket is full gets it in a later call, and delays no other. */
void channel_offer_newest(struct shmbuf_channel *channel)
{
	const struct descriptor *descriptor = channel->newest;

	channel->newest_unsent = false;
	for (size_t i = 0; i < channel->link_count; i++) {
		struct link *link = channel->links[i];

		if (!link_is_open(link) || link->offered == channel->newest_seq + 1)
			continue;
		if (link_prepare(link, descriptor) ||
		    (descriptor->device != SHMBUF_CPU && link_signal(link, descriptor, true))) {
			channel->newest_unsent = true;
			continue;
		}
		link_post_latest(link, descriptor, channel->newest_seq);
		link->offered = channel->newest_seq + 1;
	}
}

SLOW_PATH static int send_latest(struct shmbuf_channel *channel,
				 const struct descriptor *descriptor)
{
	struct descriptor *kept;
	int err = descriptor_keep(descriptor, &kept);

	if (err)
		return err;
	/* The user's stream may be gone when a peer joins; the default stream stands in for it. */
	kept->stream = NULL;
	if (descriptor->device != SHMBUF_CPU && descriptor->stream)
		err = shmbuf_cuda_stream_wait(descriptor->device, NULL, descriptor->device,
					      descriptor->stream);
	if (err) {
		descriptor_free(kept);
		return err;
	}
	descriptor_free(channel->newest);
	channel->newest = kept;
	channel->newest_seq = channel->next_seq++;
	channel_offer_newest(channel);
	return 0;
}

static int try_send(struct shmbuf_channel *channel, void *context)
{
	struct sending *sending = context;
	struct descriptor *descriptor = &sending->descriptor;
	bool latest = channel->mode == SHMBUF_LATEST && !sending->to;
	int err = unlikely(channel->death_count) ? report_loss(channel, sending->to) : 0;

	if (err)
		return err;

	size_t count = list_open_links(channel, sending->to);

	if (unlikely(!count) && !(latest && channel->listening))
		return no_one_to_send_to(channel, sending->to);
	if (latest)
		return send_latest(channel, descriptor);
	if (channel->mode == SHMBUF_SHARE && count > 1) {
		channel->targets[0] = least_busy(channel, count, descriptor);
		if (!channel->targets[0])
			return -EAGAIN;
		count = 1;
	}
	for (size_t i = 0; i < count; i++) {
		struct link *link = channel->targets[i];

		if (unlikely(!link_has_room(link, descriptor))) {
			channel->backlog = link->out.sent - link->out.taken;
			return -EAGAIN;
		}
	}
	err = prepare_all(channel, count, descriptor);
	if (err)
		return err;
	if (count > 1)
		descriptor->header.flags |= SLOT_READ_ONLY;
	for (size_t i = 0; i < count; i++)
		link_post(channel->targets[i], descriptor, channel->next_seq);
	channel->next_seq++;

	const struct link *first = channel->targets[0];

	atomic_store_explicit(&channel->likely_slot, &first->own->queue[first->out.index],
			      memory_order_relaxed);
	return 0;
}

static void spend_pool_tensors(struct shmbuf_message *message)
{
	for (size_t i = 0; i < message->count; i++) {
		struct shmbuf_tensor *tensor = &message->entries[i].tensor;

		if (shmbuf_buffer_pool(tensor->buffer)) {
			shmbuf_tensor_release(tensor);
			tensor->flags = SHMBUF_SPENT;
		}
	}
}

MESSAGE_PATH int shmbuf_channel_send(struct shmbuf_channel *channel, struct shmbuf_message *message,
				     const struct shmbuf_send_options *options, double timeout)
{
	static const struct shmbuf_send_options defaults;
	struct sending sending;

	options = options ? options : &defaults;

	int err = check_reserved(options);

	if (err)
		return err;
	if (options->transfer > SHMBUF_KEEP)
		return fail(EINVAL, "%d is not a kind of transfer", options->transfer);
	if (unlikely(is_inherited(channel->fork_stamp)))
		return channel_enter(channel); /* which refuses, and says why */

	/* A spinning peer holds the slot's cache line, so fetch it while the message is packed. */
	prefetch_to_write(atomic_load_explicit(&channel->likely_slot, memory_order_relaxed));
	err = descriptor_pack(&sending.descriptor, message, options, &channel->pools);
	if (err)
		return err;
	sending.to = options->to;
	err = channel_enter(channel);
	if (!err) {
		if (channel->listening && !sending.to && channel->mode != SHMBUF_SHARE)
			channel_poll_listener(channel);
		err = channel_run(channel, WAITING_FOR_ROOM, try_send, &sending, timeout);
		channel_unlock(channel);
	}
	descriptor_release(&sending.descriptor);
	if (!err && options->transfer == SHMBUF_HAND_OVER)
		spend_pool_tensors(message);
	return err;
}

static int try_flush(struct shmbuf_channel *channel, void *context)
{
	uint64_t abandoned = channel->abandoned;
	int err = report_loss(channel, 0);

	(void)context;
	channel->backlog = 0;
	if (err)
		return err;
	if (abandoned) {
		channel->abandoned = 0;
		/* Not -EPIPE yet, which channel_run() would retry after a poll for new peers. */
		return fail(ESHUTDOWN, "a peer closed '%s' with %" PRIu64 " message%s not taken",
			    channel->name, abandoned, abandoned == 1 ? "" : "s");
	}
	for (size_t i = 0; i < channel->link_count; i++)
		if (!link_has_ended(channel->links[i]) && link_undelivered(channel->links[i]))
			return -EAGAIN;
	return channel->newest_unsent ? -EAGAIN : 0;
}

int shmbuf_channel_flush(struct shmbuf_channel *channel, double timeout)
{
	int err = channel_enter(channel);

	if (err)
		return err;
	err = channel_run(channel, WAITING_FOR_ROOM, try_flush, NULL, timeout);
	channel_unlock(channel);
	return err == -ESHUTDOWN ? -EPIPE : err;
}
