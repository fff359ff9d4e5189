/*
 * Posting messages into a link's memory, and taking them out: in order through the ring of slots,
 * or newest first through the three slots of latest mode.
 */
#include "cudadrv/completion.h"
#include "ipc/channel/link.h"
#include "shmbuf/base/error.h"

#include <string.h>

/*
 * Reading the returned loans costs a cache miss. So it is done once in 16 small sends, and after
 * each large one, whose block is best reused while it is still in the cache.
 */
#define RECLAIM_BYTES MIB
#define SEND_WEIGHT (RECLAIM_BYTES / 16)

/* How many slots ahead of itself each end of a stream prefetches. */
#define PREFETCH_SLOTS 4

/* A claim fails only if the peer has sent again, so only a broken peer uses these up. */
#define CLAIM_TRIES 1024

/*
 * In latest mode neither end waits. A stamp is a version and the slot that holds it. The sender
 * publishes a stamp as `newest`. The receiver stores it as `claimed`, and may read the slot if the
 * stamp is still the newest after that. The sender never writes the newest or the claimed slot,
 * which always leaves it one. Those stores and loads are sequentially consistent, so at least one
 * end sees the other's store. `latest_taken` tells the sender whether a slot's message was
 * received, or was skipped and has loans to cancel.
 */
static uint64_t stamp_after(uint64_t stamp, unsigned slot)
{
	return ((stamp >> 2) + 1) << 2 | slot;
}

static unsigned stamp_slot(uint64_t stamp)
{
	return (stamp & 3) % LATEST_SLOTS;
}

/* Ring the peer's doorbell, if it has asked to be woken for what was just published. */
static void link_notify(struct link *link, enum wake_reason reason)
{
	/* Pairs with the fence in channel_arm(): this sees the request, or the peer the change. */
	atomic_thread_fence(memory_order_seq_cst);
	if (link_peer_waits(link, reason))
		link_ring_doorbell(link, reason);
}

/* ---- Sending ---- */

uint64_t link_queued(struct link *link)
{
	/* Pairs with the store in mark_taken(), which follows the last read of the slot. */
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

static uint32_t depth_for(const struct link *link, uint64_t size, uint32_t default_depth)
{
	uint32_t own = link->depth;
	uint32_t other = atomic_load_explicit(&link->other->depth, memory_order_relaxed);

	if (own || other)
		return MIN(own ? own : SHMBUF_MAX_DEPTH, other ? other : SHMBUF_MAX_DEPTH);
	if (default_depth)
		return default_depth;
	return size <= SMALL_MESSAGE_BYTES ? SHMBUF_DEFAULT_SMALL_DEPTH : SHMBUF_DEFAULT_DEPTH;
}

bool link_has_room(struct link *link, uint64_t size, uint32_t default_depth)
{
	uint32_t depth = depth_for(link, size, default_depth);

	depth = MIN(depth, link->out.capacity);
	return link->out.sent - link->out.taken < depth || link_queued(link) < depth;
}

int link_prepare(struct link *link, const struct descriptor *descriptor)
{
	struct loans *loans = link->loans;
	int err = 0;

	if (unlikely(loans->lending.unused_count < descriptor->block_count))
		link_reclaim(link);
	if (unlikely(link->out.index == BASE_SLOTS - 1) && loans->extensible &&
	    MAX(link->out.capacity, depth_for(link, 0, 0)) > BASE_SLOTS)
		err = loans_extend(loans);
	if (!err && descriptor->device != SHMBUF_CPU && !loans->done_area)
		err = completion_area_open(descriptor->device, link->own->done,
					   round_up(sizeof(link->own->done), LARGEST_PAGE),
					   &loans->done_area);
	if (!err)
		err = lending_prepare(loans, link->socket, descriptor->blocks,
				      descriptor->block_count);
	return err == -EPIPE ? -EAGAIN : err;
}

SLOW_PATH int link_signal(struct link *link, const struct descriptor *descriptor, bool latest)
{
	struct link_sender *out = &link->out;

	if (!++out->last_token)
		out->last_token = 1;
	out->next_token = out->last_token;

	size_t index = latest ? latest_done_index(out->next_token) : queue_done_index(out->index);
	int err = completion_signal(link->loans->done_area, descriptor->device, descriptor->stream,
				    &link->own->done[index], out->next_token);

	if (err)
		link_check_gpu(link);
	return err;
}

void link_check_gpu(struct link *link)
{
	struct completion_area *area = link_has_ended(link) ? NULL : link->loans->done_area;

	if (area && !link->own->gpu_failed && completion_health(area))
		link->own->gpu_failed = true;
}

SLOW_PATH bool link_reclaim(struct link *link)
{
	link->out.unreclaimed = 0;
	if (link_has_ended(link) || link->broken)
		return false;
	if (lending_has_loans(link->loans) && !lending_reclaim(link->loans)) {
		error_record("it returned a block that it did not have");
		link_break(link);
	}
	if (unlikely(link->doorbells_owed))
		link_relay_doorbell(link);
	return export_table_forget_dropped(&link->loans->lending.exports, link->socket) ||
	       lending_has_loans(link->loans) || link->doorbells_owed;
}

static uint32_t fill_slot(struct link *link, struct slot *slot, const struct descriptor *descriptor,
			  uint64_t seq, unsigned flags)
{
	struct slot_header header = descriptor->header;

	header.done_token = descriptor->device == SHMBUF_CPU ? 0 : link->out.next_token;
	header.first_loan = lending_write_chain(link->loans, descriptor->block_count);
	header.flags |= flags;
	slot->header = header;
	slot->seq = seq;
	/* A copy of fixed size is inlined, and this one stays within the first cache line. */
	if (header.size <= SHORT_TABLE_BYTES)
		memcpy(slot->bytes, descriptor->bytes, SHORT_TABLE_BYTES);
	else
		memcpy(slot->bytes, descriptor->bytes, header.size);
	return header.first_loan;
}

/* The bookkeeping follows the post, so that it does not delay a receiver that is spinning. */
static void finish_post(struct link *link, const struct descriptor *descriptor, uint64_t stamp)
{
	struct status_traffic *traffic = &link->record->link.sent;

	lending_begin(link->loans, descriptor->blocks, descriptor->block_count, stamp);
	traffic->messages++;
	traffic->bytes += descriptor->size;
	traffic->decoded_bytes += descriptor->decoded_size;
	link_notify(link, WAKE_FOR_MESSAGE);
	link->out.last_was_large = descriptor->size >= RECLAIM_BYTES;
	link->out.unreclaimed += SEND_WEIGHT + descriptor->size;
	if (link->out.unreclaimed >= RECLAIM_BYTES)
		link_reclaim(link);
}

/* The ring can grow only at its last slot, where the queued messages do not wrap. */
SLOW_PATH static void grow_or_wrap(struct link *link, const struct descriptor *descriptor)
{
	struct link_sender *out = &link->out;

	link->record->link.depth = depth_for(link, descriptor->size, 0);
	if (out->index != BASE_SLOTS || link->loans->extended)
		out->capacity = MAX(out->capacity, depth_for(link, 0, 0));
	if (!link->loans->extensible)
		out->capacity = MIN(out->capacity, BASE_SLOTS);
	out->index %= out->capacity;
}

struct slot *link_next_slot(const struct link *link)
{
	return LINK_ENTRY(link->loans, own, queue, link->out.index);
}

void link_post(struct link *link, const struct descriptor *descriptor, uint64_t seq)
{
	struct link_sender *out = &link->out;
	struct slot *slot = link_next_slot(link);

	if (unlikely(++out->index == out->capacity))
		grow_or_wrap(link, descriptor);
	fill_slot(link, slot, descriptor, seq, out->index ? 0 : SLOT_WRAPS);
	/* Pairs with next_queued(); publishes the slot, its loans and their blocks. */
	atomic_store_explicit(&slot->number, (uint32_t)++out->sent, memory_order_release);
	finish_post(link, descriptor, QUEUE_STAMP(out->sent));
	if (out->index + PREFETCH_SLOTS < out->capacity) {
		prefetch_to_write(slot + 1 + PREFETCH_SLOTS);
		prefetch_to_write((char *)(slot + 1 + PREFETCH_SLOTS) + CACHE_LINE);
	}
}

/* Cancel the messages that the peer has skipped, and return a slot that is free. */
static unsigned sweep_latest(struct link *link)
{
	struct lending *lending = &link->loans->lending;
	struct link_sender *out = &link->out;
	unsigned claimed = stamp_slot(atomic_load(&link->other->claimed)), free_slot = 0;

	for (unsigned slot = 0; slot < LATEST_SLOTS; slot++) {
		uint64_t stamp = lending->latest[slot].stamp;

		if (slot == claimed || slot == stamp_slot(out->newest))
			continue;
		if (stamp && link->other->latest_taken[slot] != stamp) {
			lending_cancel(link->loans, lending->latest[slot].first_loan, stamp);
			link->record->link.skipped++;
		}
		lending->latest[slot].stamp = 0;
		free_slot = slot;
	}
	return free_slot;
}

void link_post_latest(struct link *link, const struct descriptor *descriptor, uint64_t seq)
{
	struct link_sender *out = &link->out;
	struct lending *lending = &link->loans->lending;
	unsigned slot = sweep_latest(link);

	lending->latest[slot].first_loan =
		fill_slot(link, &link->own->latest[slot], descriptor, seq, 0);
	lending->latest[slot].stamp = out->newest = stamp_after(out->newest, slot);
	atomic_store(&link->own->newest, out->newest);
	finish_post(link, descriptor, out->newest);
	sweep_latest(link);
}

/* ---- Receiving ---- */

static bool is_latest(const struct link *link, const struct slot *slot)
{
	return slot != link->in.slot;
}

static enum arrival arrival_of(const struct link *link, const struct slot *slot)
{
	uint32_t token = *(const volatile uint32_t *)&slot->header.done_token;

	if (likely(!token))
		return ARRIVAL_READY;

	size_t index =
		is_latest(link, slot) ? latest_done_index(token) : queue_done_index(link->in.index);
	bool sender_failed = link_has_ended(link) || link->other->gpu_failed;

	if (link->other->done[index] == token)
		return ARRIVAL_READY;
	return sender_failed ? ARRIVAL_FAILED : ARRIVAL_FILLING;
}

/* A claim is kept while a GPU fills newer messages, or a fast sender would starve the receiver. */
static const struct slot *next_latest(struct link *link)
{
	struct link_receiver *in = &link->in;
	const struct slot *slots = link->other->latest;

	for (int i = 0; i < CLAIM_TRIES; i++) {
		/* Pairs with the store in link_post_latest(). */
		uint64_t newest = atomic_load_explicit(&link->other->newest, memory_order_acquire);

		if (likely(newest == in->last_latest))
			return NULL;
		if (in->claim != in->last_latest &&
		    (in->claim == newest ||
		     arrival_of(link, &slots[stamp_slot(newest)]) != ARRIVAL_READY))
			return &slots[stamp_slot(in->claim)];
		in->claim = in->last_latest;
		atomic_store(&link->own->claimed, newest);
		if (atomic_load(&link->other->newest) == newest) {
			in->claim = newest;
			return &slots[stamp_slot(newest)];
		}
	}
	return NULL;
}

static const struct slot *next_queued(const struct link *link)
{
	const struct slot *slot = link->in.slot;
	/* Pairs with the store in link_post(). */
	uint32_t number = atomic_load_explicit(&slot->number, memory_order_acquire);

	return number == (uint32_t)(link->in.taken + 1) ? slot : NULL;
}

static bool has_new_latest(const struct link *link)
{
	/* Pairs with the store in link_post_latest(). */
	return atomic_load_explicit(&link->other->newest, memory_order_acquire) !=
	       link->in.last_latest;
}

SLOW_PATH static const struct slot *next_of_both(struct link *link, const struct slot *queued)
{
	const struct slot *latest = next_latest(link);

	if (!latest)
		return queued;
	queued = next_queued(link);
	return queued && queued->seq <= latest->seq ? queued : latest;
}

/* After one kind of message is found, the other kind is polled, so an earlier one is not missed. */
static const struct slot *next_slot(struct link *link)
{
	if (unlikely(link->broken))
		return NULL;

	const struct slot *queued = next_queued(link);

	return likely(!has_new_latest(link)) ? queued : next_of_both(link, queued);
}

SLOW_PATH enum arrival link_peek(struct link *link)
{
	const struct slot *slot = next_slot(link);

	return slot ? arrival_of(link, slot) : ARRIVAL_NONE;
}

static void mark_taken(struct link *link, const struct slot *slot, unsigned flags)
{
	struct link_receiver *in = &link->in;

	/* These stores pair with the loads in sweep_latest() and link_queued(). */
	if (unlikely(is_latest(link, slot))) {
		in->last_latest = in->claim;
		atomic_store_explicit(&link->own->latest_taken[stamp_slot(in->claim)], in->claim,
				      memory_order_release);
	} else {
		in->index = flags & SLOT_WRAPS ? 0 : (in->index + 1) % SHMBUF_MAX_DEPTH;
		in->slot = LINK_ENTRY(link->loans, other, queue, in->index);
		atomic_store_explicit(&link->own->taken, ++in->taken, memory_order_release);
	}
	link->record->link.received.messages++;
	link_note_thread(link);
	link_notify(link, WAKE_FOR_ROOM);
}

/* A message that a killed sender's GPU had not finished counts as never sent, and is no error. */
SLOW_PATH static int drop_failed(struct link *link, const struct slot *slot,
				 const struct slot_header *header)
{
	struct shmbuf_message message;
	bool killed = link_has_ended(link) && !link_peer_closed(link) && !link->other->gpu_failed;

	if (!link_has_ended(link) &&
	    !descriptor_unpack(&message, slot, header, link->loans, &link->record->link.received))
		shmbuf_message_release(&message);
	mark_taken(link, slot, header->flags);
	return killed ? 0 : fail(EIO, "its GPU failed before the message was complete");
}

void link_prefetch_queue(const struct link *link)
{
	const struct loans *loans = link->loans;
	uint32_t mask = (loans->extended ? SHMBUF_MAX_DEPTH : BASE_SLOTS) - 1;
	uint32_t far_index = (link->in.index + 2 * PREFETCH_SLOTS) & mask;
	uint32_t near_index = (link->in.index + PREFETCH_SLOTS) & mask;
	const struct slot *far = LINK_ENTRY(loans, other, queue, far_index);
	const struct slot *near = LINK_ENTRY(loans, other, queue, near_index);
	const struct imported_segment *last_used = LIST_FIRST(&loans->borrowing.imports.segments);
	uint32_t offset = *(const volatile uint32_t *)&near->header.prefetch_offset;

	__builtin_prefetch(far);
	__builtin_prefetch((const char *)far + CACHE_LINE);
	if (last_used && last_used->segment && offset < last_used->identity.size)
		__builtin_prefetch(last_used->segment->data + offset);
}

int link_take(struct link *link, struct shmbuf_message *out)
{
	struct loans *loans = link->loans;
	uint32_t next_return =
		atomic_load_explicit(&loans->borrowing.next_return, memory_order_relaxed);

	prefetch_to_write(LINK_ENTRY(loans, own, returns, next_return));
	/* A peer that replies has mostly released the request, whose loan is reclaimed below. */
	if (link->out.last_was_large && !link_has_ended(link)) {
		size_t index = return_index(loans->lending.returns);

		__builtin_prefetch(LINK_ENTRY(loans, other, returns, index));
	}
	for (const struct slot *slot; (slot = next_slot(link));) {
		enum arrival arrival = arrival_of(link, slot);
		struct slot_header header = *(const volatile struct slot_header *)&slot->header;
		int err;

		if (unlikely(arrival == ARRIVAL_FILLING))
			return -EINPROGRESS;
		if (unlikely(link->in.index == BASE_SLOTS - 1) && !is_latest(link, slot)) {
			header.flags |= loans->extensible ? 0 : SLOT_WRAPS;
			if (!(header.flags & SLOT_WRAPS) && loans_extend(loans))
				return -ENOMEM;
		}
		if (unlikely(arrival == ARRIVAL_FAILED)) {
			err = drop_failed(link, slot, &header);
			if (err)
				return err;
			continue;
		}
		err = descriptor_unpack(out, slot, &header, link->loans,
					&link->record->link.received);
		if (unlikely(err == -EBADMSG || err == -EPERM)) {
			link_break(link);
			break;
		}
		if (!unpack_may_retry(err))
			mark_taken(link, slot, header.flags);
		if (!err)
			out->peer = link->peer.id;
		if (link->out.last_was_large)
			link_reclaim(link);
		return err;
	}
	return -EAGAIN;
}
