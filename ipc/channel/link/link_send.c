#include "cudadrv/completion.h"
#include "ipc/channel/link/latest.h"
#include "ipc/channel/link/link.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <string.h>

/*
 * Looking for returned loans costs a cache miss, so it is done once in so many small sends, and
 * after each large one, whose block is worth having back while it is still in the cache.
 */
#define COLLECT_BYTES MIB
#define SEND_WEIGHT (COLLECT_BYTES / 16)

uint64_t link_queued(struct link *link)
{
	/* Pairs with the receiver's store, which follows its last read of the slot. */
	uint64_t taken = atomic_load_explicit(&link->other->taken, memory_order_acquire);

	if (unlikely(taken < link->out.taken || taken > link->out.sent)) {
		error_record("it took a message that was never sent");
		link_break(link);
	} else {
		link->out.taken = taken;
	}
	return link->out.sent - link->out.taken;
}

uint64_t link_undelivered(struct link *link)
{
	uint64_t newest = link->out.newest;

	return link_queued(link) +
	       (newest && link->other->latest_taken[stamp_slot(newest)] != newest);
}

static uint32_t depth_for(const struct link *link, bool small)
{
	uint32_t own = link->depth;
	uint32_t other = atomic_load_explicit(&link->other->depth, memory_order_relaxed);

	if (own || other)
		return MIN(own ? own : SHMBUF_MAX_DEPTH, other ? other : SHMBUF_MAX_DEPTH);
	return small ? SHMBUF_DEFAULT_SMALL_DEPTH : SHMBUF_DEFAULT_DEPTH;
}

bool link_has_room(struct link *link, const struct parcel *parcel)
{
	uint32_t depth = depth_for(link, parcel->size <= SMALL_MESSAGE_BYTES);

	depth = MIN(depth, link->out.capacity);
	return link->out.sent - link->out.taken < depth || link_queued(link) < depth;
}

int link_prepare(struct link *link, const struct parcel *parcel)
{
	int err = 0;

	if (unlikely(link->lending.unused_count < parcel->block_count))
		link_settle(link);
	if (parcel->device != SHMBUF_CPU && !link->out.done_area)
		err = completion_area_open(parcel->device, link->own->done,
					   round_up(sizeof(link->own->done), 65536),
					   &link->out.done_area);
	if (!err)
		err = lending_prepare(&link->lending, link->socket, parcel->blocks,
				      parcel->block_count);
	return err == -EPIPE ? -EAGAIN : err;
}

SLOW_PATH int link_signal(struct link *link, const struct parcel *parcel, bool latest)
{
	struct link_sender *out = &link->out;

	if (!++out->last_token)
		out->last_token = 1;
	out->next_token = out->last_token;

	size_t index = latest ? latest_done_index(out->next_token) : queue_done_index(out->index);
	int err = completion_signal(out->done_area, parcel->device, parcel->stream,
				    &link->own->done[index], out->next_token);

	if (err)
		link_check_gpu(link);
	return err;
}

void link_check_gpu(struct link *link)
{
	if (link->out.done_area && !link->own->gpu_failed && completion_health(link->out.done_area))
		link->own->gpu_failed = true;
}

SLOW_PATH void link_settle(struct link *link)
{
	link->out.uncollected = 0;
	if (link_has_ended(link) || link->broken)
		return;
	if (!lending_collect(&link->lending, link->other)) {
		error_record("it returned a block that it did not have");
		link_break(link);
	}
	lending_forget_dropped(&link->lending, link->socket);
}

static uint32_t fill_slot(struct link *link, struct slot *slot, const struct parcel *parcel,
			  uint64_t seq, unsigned flags)
{
	struct slot_header header = parcel->header;

	header.done_token = parcel->device == SHMBUF_CPU ? 0 : link->out.next_token;
	header.first_loan = lending_write_chain(&link->lending, link->own, parcel->block_count);
	header.flags |= flags;
	slot->header = header;
	slot->seq = seq;
	/* The usual size goes without a call, and touches no second cache line. */
	if (header.size <= SHORT_TABLE_BYTES)
		memcpy(slot->bytes, parcel->bytes, SHORT_TABLE_BYTES);
	else
		memcpy(slot->bytes, parcel->bytes, header.size);
	return header.first_loan;
}

/* The message is already on its way, so nothing here adds to its latency but the bell's. */
static void finish_post(struct link *link, const struct parcel *parcel, uint64_t stamp)
{
	struct status_traffic *traffic = &link->record->link.sent;

	lending_begin(&link->lending, parcel->blocks, parcel->block_count, stamp);
	traffic->messages++;
	traffic->bytes += parcel->size;
	traffic->decoded_bytes += parcel->decoded_size;
	atomic_thread_fence(memory_order_seq_cst);
	link_ring(link, WANT_MESSAGE);
	link->out.last_was_large = parcel->size >= COLLECT_BYTES;
	link->out.uncollected += SEND_WEIGHT + parcel->size;
	if (link->out.uncollected >= COLLECT_BYTES)
		link_settle(link);
}

void link_post(struct link *link, const struct parcel *parcel, uint64_t seq)
{
	struct link_sender *out = &link->out;
	struct slot *slot = &link->own->queue[out->index++];

	/* At its last slot the queue is in one piece, and so can be made longer. */
	if (unlikely(out->index == out->capacity)) {
		link->record->link.depth = depth_for(link, parcel->size <= SMALL_MESSAGE_BYTES);
		out->capacity = MAX(out->capacity, depth_for(link, true));
		out->index %= out->capacity;
	}
	fill_slot(link, slot, parcel, seq, out->index ? 0 : SLOT_WRAPS);
	/* Pairs with the load in link_receive.c; publishes the slot, its loans and their blocks. */
	atomic_store_explicit(&slot->number, (uint32_t)++out->sent, memory_order_release);
	finish_post(link, parcel, 0);
	if (out->index + PREFETCH_SLOTS < out->capacity) {
		prefetch_to_write(slot + 1 + PREFETCH_SLOTS);
		prefetch_to_write((char *)(slot + 1 + PREFETCH_SLOTS) + CACHE_LINE);
	}
}

/* Take back the messages that the peer can no longer get, and return a slot that is free. */
static unsigned sweep_latest(struct link *link)
{
	struct link_sender *out = &link->out;
	unsigned claimed = latest_claimed_slot(link->other), free_slot = 0;

	for (unsigned slot = 0; slot < LATEST_SLOTS; slot++) {
		uint64_t stamp = out->latest[slot].stamp;

		if (slot == claimed || slot == stamp_slot(out->newest))
			continue;
		if (stamp && link->other->latest_taken[slot] != stamp) {
			lending_cancel(&link->lending, out->latest[slot].first_loan, stamp);
			link->record->link.skipped++;
		}
		out->latest[slot].stamp = 0;
		free_slot = slot;
	}
	return free_slot;
}

void link_post_latest(struct link *link, const struct parcel *parcel, uint64_t seq)
{
	struct link_sender *out = &link->out;
	unsigned slot = sweep_latest(link);

	out->latest[slot].first_loan = fill_slot(link, &link->own->latest[slot], parcel, seq, 0);
	out->latest[slot].stamp = out->newest = stamp_after(out->newest, slot);
	latest_publish(link->own, out->newest);
	finish_post(link, parcel, out->newest);
	sweep_latest(link);
}
