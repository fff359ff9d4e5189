/* Sending: choosing the links by the channel's mode, and flushing. */
#include "cudadrv/completion.h"
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* In share mode a job waits at the sender, so that whichever worker is free first gets it. */
#define FAIR_DEPTH 1

struct sending {
	struct descriptor descriptor;
	uint64_t to;
	bool is_dry_run; /* only `descriptor.size` is set, and nothing is posted */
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
		return fail(ENOTCONN, "peer %" PRIu64 " has left '%s'", to, channel->name);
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

static int held_up_by(struct shmbuf_channel *channel, struct link *link)
{
	link->blocks_attempt = channel->attempts;
	return -EAGAIN;
}

/* A peer that waits for this thread cannot take a job, so waiting for it would never end. */
static bool waits_for_this_thread(const struct shmbuf_channel *channel, const struct link *link)
{
	bool sends_block = channel->send_fd < 0; /* an event loop serves its workers meanwhile */

	return link_peer_waits(link, WAKE_FOR_ROOM) ||
	       (sends_block && link_peer_is_this_thread(link));
}

/* The link with the shortest queue; of equals, one whose peer is idle; and of those, each in turn.
 */
SLOW_PATH static struct link *choose_worker(struct shmbuf_channel *channel, size_t count,
					    uint64_t size)
{
	size_t first = channel->send_turn, best = count;
	uint64_t lightest = UINT64_MAX;
	uint32_t depth = 0;

	for (size_t i = 0; i < count && !depth; i++)
		depth = waits_for_this_thread(channel, channel->targets[i]) ? 0 : FAIR_DEPTH;
	for (size_t i = 0; i < count && lightest; i++) {
		size_t turn = (first + i) % count;
		struct link *link = channel->targets[turn];
		uint64_t load = 2 * link_queued(link) + !link_peer_waits(link, WAKE_FOR_MESSAGE);

		if (!link_has_room(link, size, depth)) {
			held_up_by(channel, link);
		} else if (load < lightest) {
			lightest = load;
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

	for (size_t i = 0; i < count && !err; i++) {
		err = link_prepare(channel->targets[i], descriptor);
		if (unlikely(err == -EAGAIN || err == -ETOOMANYREFS)) {
			channel->needs_backoff = true;
			channel->fds_exhausted = err == -ETOOMANYREFS;
			return held_up_by(channel, channel->targets[i]);
		}
	}
	for (size_t i = 0; i < count && !err && descriptor->device != SHMBUF_CPU; i++) {
		err = link_signal(channel->targets[i], descriptor, false);
		/* Drain the signals queued so far, or they could overwrite the next message's. */
		if (err && i)
			shmbuf_cuda_stream_synchronize(descriptor->device, descriptor->stream);
	}
	return err;
}

/* ---- Latest mode ---- */

/*
 * Where a GPU says that it has filled the newest message. The progress thread may not call CUDA, so
 * it waits for that, and then posts the message to late joiners as one that is whole.
 */
struct gpu_fill {
	struct completion_area *area;
	_Atomic uint32_t
		*words; /* indexed by token, as an older message's stream may write later */
	uint32_t token;
	bool pending; /* the newest message is the one with `token` */
};

#define GPU_FILL_SIZE (LATEST_DONE_WORDS * sizeof(uint32_t))

static void gpu_fill_free(struct gpu_fill *fill)
{
	if (!fill)
		return;
	completion_area_close(fill->area);
	if (fill->words != MAP_FAILED)
		munmap(fill->words, GPU_FILL_SIZE);
	free(fill);
}

static int gpu_fill_new(int device, struct gpu_fill **out)
{
	struct gpu_fill *fill = calloc(1, sizeof(*fill));

	if (!fill)
		return fail_alloc();
	fill->words = mmap(NULL, GPU_FILL_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
			   -1, 0);

	int err =
		fill->words == MAP_FAILED
			? fail_alloc()
			: completion_area_open(device, fill->words,
					       round_up(GPU_FILL_SIZE, getpagesize()), &fill->area);

	if (err)
		gpu_fill_free(fill);
	else
		*out = fill;
	return err;
}

static int follow_fill(struct shmbuf_channel *channel, const struct descriptor *descriptor)
{
	bool on_gpu = descriptor->device != SHMBUF_CPU;
	int err = on_gpu && !channel->newest_fill
			  ? gpu_fill_new(descriptor->device, &channel->newest_fill)
			  : 0;
	struct gpu_fill *fill = channel->newest_fill;

	if (!fill)
		return err;

	uint32_t token = fill->token + on_gpu;

	if (on_gpu)
		err = completion_signal(fill->area, descriptor->device, descriptor->stream,
					&fill->words[latest_done_index(token)], token);
	if (!err) {
		fill->token = token;
		fill->pending = on_gpu;
	}
	return err;
}

/* A peer whose socket is full gets it later, and delays no other. `descriptor` may be NULL. */
static void offer(struct shmbuf_channel *channel, const struct descriptor *descriptor)
{
	channel->newest_unsent = false;
	for (size_t i = 0; i < channel->link_count; i++) {
		struct link *link = channel->links[i];

		if (!link_is_open(link) || link->offered == channel->newest_seq + 1)
			continue;
		if (!descriptor || link_prepare(link, descriptor) ||
		    (descriptor->device != SHMBUF_CPU && link_signal(link, descriptor, true))) {
			channel->newest_unsent = true;
			continue;
		}
		link_post_latest(link, descriptor, channel->newest_seq);
		link->offered = channel->newest_seq + 1;
		if (!channel->reclaim_scheduled)
			channel_schedule_reclaim(channel);
	}
	if (!channel->newest_unsent) {
		channel->unsent_since_ns = 0;
		return;
	}

	int64_t now = now_ns();

	channel->unsent_since_ns = channel->unsent_since_ns ? channel->unsent_since_ns : now;
	progress_schedule(&channel->task, backoff_ns(now - channel->unsent_since_ns));
}

void channel_offer_newest(struct shmbuf_channel *channel)
{
	const struct gpu_fill *fill = channel->newest_fill;
	bool filling =
		fill && fill->pending && fill->words[latest_done_index(fill->token)] != fill->token;

	offer(channel, filling ? NULL : channel->newest);
}

void channel_drop_newest(struct shmbuf_channel *channel)
{
	descriptor_free(channel->newest);
	gpu_fill_free(channel->newest_fill);
	channel->newest = NULL;
	channel->newest_fill = NULL;
	channel->newest_unsent = false;
}

SLOW_PATH static int send_latest(struct shmbuf_channel *channel, struct descriptor *descriptor)
{
	struct descriptor *kept;

	descriptor->header.flags |= SLOT_READ_ONLY;

	int err = descriptor_keep(descriptor, &kept);

	if (err)
		return err;
	err = follow_fill(channel, descriptor);
	if (err) {
		descriptor_free(kept);
		return err;
	}
	descriptor_free(channel->newest);
	channel->newest = kept;
	channel->newest_seq = channel->next_seq++;
	offer(channel, descriptor);
	return 0;
}

/* ---- Sending ---- */

/* Returns how many of `channel->targets` get the message, or a negative errno. */
static int choose_targets(struct shmbuf_channel *channel, const struct sending *sending,
			  bool latest)
{
	uint64_t size = sending->descriptor.size;
	int err = unlikely(channel->death_count) ? report_loss(channel, sending->to) : 0;

	if (err)
		return err;

	size_t count = list_open_links(channel, sending->to);

	if (unlikely(!count) && !(latest && channel->listening))
		return no_one_to_send_to(channel, sending->to);
	if (latest)
		return 0;
	if (channel->mode == SHMBUF_SHARE && channel->listening && !sending->to) {
		channel->targets[0] = choose_worker(channel, count, size);
		return channel->targets[0] ? 1 : -EAGAIN;
	}
	for (size_t i = 0; i < count; i++) {
		struct link *link = channel->targets[i];

		if (unlikely(!link_has_room(link, size, 0))) {
			channel->backlog = link->out.sent - link->out.taken;
			err = held_up_by(channel, link);
		}
	}
	return err ? err : (int)count;
}

static int try_send(struct shmbuf_channel *channel, void *context)
{
	struct sending *sending = context;
	struct descriptor *descriptor = &sending->descriptor;
	bool latest = channel->mode == SHMBUF_LATEST && !sending->to;

	channel->attempts++;
	channel->fds_exhausted = false;

	int count = choose_targets(channel, sending, latest);

	if (unlikely(count < 0 || sending->is_dry_run))
		return MIN(count, 0);
	channel->sends_from_gpu |= descriptor->device != SHMBUF_CPU;
	if (latest)
		return send_latest(channel, descriptor);

	int err = prepare_all(channel, count, descriptor);

	if (err)
		return err;
	if (count > 1)
		descriptor->header.flags |= SLOT_READ_ONLY;
	for (int i = 0; i < count; i++)
		link_post(channel->targets[i], descriptor, channel->next_seq);
	channel->next_seq++;
	atomic_store_explicit(&channel->likely_slot, link_next_slot(channel->targets[0]),
			      memory_order_relaxed);
	if (unlikely(!channel->reclaim_scheduled) && descriptor->block_count)
		channel_schedule_reclaim(channel);
	return 0;
}

/* An event loop repeats a send until there is room, and must not copy its tensors each time. */
SLOW_PATH static int check_room(struct shmbuf_channel *channel,
				const struct shmbuf_message *message, uint64_t to)
{
	struct sending sending = { .descriptor.size = message->meta_size,
				   .to = to,
				   .is_dry_run = true };
	int err = shmbuf_message_check(message);

	for (size_t i = 0; i < message->count && !err; i++)
		sending.descriptor.size += shmbuf_tensor_nbytes(&message->entries[i].tensor);
	if (err || sending.descriptor.size <= SMALL_MESSAGE_BYTES)
		return err;
	err = channel_enter(channel);
	if (err)
		return err;

	size_t turn = channel->send_turn;

	err = channel_run(channel, WAITING_FOR_ROOM, try_send, &sending, (struct deadline){ 0 });
	channel->send_turn = turn;
	channel_unlock(channel);
	return err;
}

static int before_sleep_for_memory(struct pool_wait *pool_wait)
{
	struct shmbuf_channel *channel = container_of(pool_wait, struct memory_wait, pool)->channel;
	int err = channel_enter(channel);

	if (err)
		return err;
	/* Nothing sleeps on this doorbell. It tells the peers that this end waits for them. */
	channel_arm(channel, WAKE_FOR_ROOM, DOORBELL_FUTEX, false);
	channel_show_waiting(channel, WAITING_FOR_ROOM);
	channel_unlock(channel);
	return 0;
}

void channel_begin_memory_wait(struct shmbuf_channel *channel, struct memory_wait *wait,
			       double timeout)
{
	*wait = (struct memory_wait){ { { timeout }, before_sleep_for_memory }, channel };
	pool_wait_begin(&wait->pool);
}

void channel_end_memory_wait(struct memory_wait *wait, int err)
{
	struct shmbuf_channel *channel = wait->channel;

	pool_wait_end(&wait->pool);
	if (is_inherited(channel->fork_stamp))
		return;
	channel_lock(channel);
	channel_show_waiting(channel, WAITING_NOT);
	if (err == -ETIMEDOUT && !wait->pool.deadline.timeout && channel->send_fd >= 0) {
		channel->loop_sends = true;
		channel_wake_event_loop_in(channel, SEND_BACKOFF_NS);
	}
	channel_unlock(channel);
}

SLOW_PATH static int pack_when_memory_comes(struct shmbuf_channel *channel,
					    struct descriptor *descriptor,
					    const struct shmbuf_message *message,
					    const struct shmbuf_send_options *options,
					    struct deadline *deadline)
{
	int device = message->count ? message->entries[0].tensor.device : SHMBUF_CPU;
	uint64_t total = descriptor_copied_bytes(message, options, &channel->pools, device);
	struct memory_wait wait;
	struct shmbuf_pool *pool;
	int err = send_pools_get(&channel->pools, device, &pool);

	if (err)
		return err;
	channel_begin_memory_wait(channel, &wait, deadline->timeout);
	err = pool_wait_take_turn(&wait.pool, pool, total);
	if (!err)
		err = descriptor_pack(descriptor, message, options, &channel->pools);
	channel_end_memory_wait(&wait, err);
	*deadline = wait.pool.deadline;
	return err;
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
	struct deadline deadline = { timeout };
	struct sending sending;

	options = options ? options : &defaults;

	int err = check_reserved(options);

	if (err)
		return err;
	if (options->transfer > SHMBUF_KEEP)
		return fail(EINVAL, "%d is not a kind of transfer", options->transfer);
	if (unlikely(is_inherited(channel->fork_stamp)))
		return channel_enter(channel); /* which refuses, and says why */

	if (unlikely(!timeout) && channel->send_fd >= 0)
		err = check_room(channel, message, options->to);
	if (err)
		return err;

	/* A spinning peer holds the slot's cache line, so fetch it while the message is packed. */
	prefetch_to_write(atomic_load_explicit(&channel->likely_slot, memory_order_relaxed));

	bool to_all = channel->listening && !options->to && channel->mode != SHMBUF_SHARE;
	int64_t now = to_all ? now_ticks() : 0;

	err = descriptor_pack(&sending.descriptor, message, options, &channel->pools);
	if (unlikely(err == -ENOMEM) && !options->fail_at_budget)
		err = pack_when_memory_comes(channel, &sending.descriptor, message, options,
					     &deadline);
	if (err)
		return err;
	sending.to = options->to;
	sending.is_dry_run = false;
	err = channel_enter(channel);
	if (!err) {
		/* A clock that has gone back, on another CPU, makes a large difference too. */
		if (to_all &&
		    unlikely((uint64_t)(now - channel->listener_polled) >= LISTENER_POLL_TICKS ||
			     channel->pending_count)) {
			channel->listener_polled = now;
			channel_poll(channel);
		}
		err = channel_run(channel, WAITING_FOR_ROOM, try_send, &sending, deadline);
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
	channel->attempts++;
	channel->fds_exhausted = false;
	for (size_t i = 0; i < channel->link_count; i++) {
		struct link *link = channel->links[i];
		bool unsent = channel->newest && link->offered != channel->newest_seq + 1;

		if (!link_has_ended(link) && (unsent || link_undelivered(link)))
			err = held_up_by(channel, link);
	}
	return err;
}

int shmbuf_channel_flush(struct shmbuf_channel *channel, double timeout)
{
	int err = channel_enter(channel);

	if (err)
		return err;
	err = channel_run(channel, WAITING_FOR_ROOM, try_flush, NULL, (struct deadline){ timeout });
	channel_unlock(channel);
	return err == -ESHUTDOWN ? -EPIPE : err;
}
