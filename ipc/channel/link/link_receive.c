#include "ipc/channel/link/latest.h"
#include "ipc/channel/link/link.h"
#include "ipc/channel/link/unpack.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

/* Each failed claim means that the peer has sent again, so only a broken one uses these up. */
#define CLAIM_TRIES 1024

enum fill {
	FILL_WHOLE,
	FILL_UNDER_WAY,
	FILL_SPOILED, /* it never will be whole */
};

static bool is_latest(const struct link *link, const struct slot *slot)
{
	return slot < link->other->queue;
}

static enum fill fill_of(const struct link *link, const struct slot *slot)
{
	uint32_t token = *(const volatile uint32_t *)&slot->header.done_token;

	if (likely(!token))
		return FILL_WHOLE;

	size_t index =
		is_latest(link, slot) ? latest_done_index(token) : queue_done_index(link->in.index);
	bool hopeless = link_has_ended(link) || link->other->gpu_failed;

	if (link->other->done[index] == token)
		return FILL_WHOLE;
	return hopeless ? FILL_SPOILED : FILL_UNDER_WAY;
}

/* A claim is kept while newer messages are still filling, or a fast sender would starve us. */
static const struct slot *next_latest(struct link *link)
{
	struct link_receiver *in = &link->in;
	const struct slot *slots = link->other->latest;

	for (int i = 0; i < CLAIM_TRIES; i++) {
		uint64_t newest = atomic_load_explicit(&link->other->newest, memory_order_acquire);

		if (likely(newest == in->last_latest))
			return NULL;
		if (in->claim != in->last_latest &&
		    (in->claim == newest ||
		     fill_of(link, &slots[stamp_slot(newest)]) != FILL_WHOLE))
			return &slots[stamp_slot(in->claim)];
		in->claim = in->last_latest;
		if (latest_claim(link->own, link->other, newest)) {
			in->claim = newest;
			return &slots[stamp_slot(newest)];
		}
	}
	return NULL;
}

static const struct slot *next_queued(const struct link *link)
{
	const struct slot *slot = &link->other->queue[link->in.index];
	uint32_t number = atomic_load_explicit(&slot->number, memory_order_acquire);

	return number == (uint32_t)(link->in.taken + 1) ? slot : NULL;
}

static bool has_new_latest(const struct link *link)
{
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

/* Whichever kind is found, the other is looked for after that: one sent before it is then seen. */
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

	if (!slot)
		return ARRIVAL_NONE;
	return fill_of(link, slot) == FILL_UNDER_WAY ? ARRIVAL_FILLING : ARRIVAL_READY;
}

static void move_on(struct link *link, const struct slot *slot, unsigned flags)
{
	struct link_receiver *in = &link->in;

	if (unlikely(is_latest(link, slot))) {
		in->last_latest = in->claim;
		atomic_store_explicit(&link->own->latest_taken[stamp_slot(in->claim)], in->claim,
				      memory_order_release);
	} else {
		in->index = flags & SLOT_WRAPS ? 0 : (in->index + 1) % SHMBUF_MAX_DEPTH;
		atomic_store_explicit(&link->own->taken, ++in->taken, memory_order_release);
	}
	link->record->link.received.messages++;
	atomic_thread_fence(memory_order_seq_cst);
	link_ring(link, WANT_ROOM);
}

/* What a killed sender had not finished was never sent. A living sender's failure is reported. */
SLOW_PATH static int drop_spoiled(struct link *link, const struct slot *slot,
				  const struct slot_header *header)
{
	struct shmbuf_message message;
	bool killed = link_has_ended(link) && !link_peer_closed(link) && !link->other->gpu_failed;

	if (!link_has_ended(link) && !unpack(&message, slot, header, link->other, link->borrowing,
					     &link->record->link.received))
		shmbuf_message_release(&message);
	move_on(link, slot, header->flags);
	return killed ? 0 : fail(EIO, "its GPU failed before the message was complete");
}

int link_take(struct link *link, struct shmbuf_message *out)
{
	borrowing_prefetch_return(link->borrowing);
	/* An answer mostly follows the release of what it answers, which is wanted next. */
	if (link->out.last_was_large)
		__builtin_prefetch(&link->other->returns[return_index(link->lending.returns)]);
	for (const struct slot *slot; (slot = next_slot(link));) {
		enum fill fill = fill_of(link, slot);
		struct slot_header header = *(const volatile struct slot_header *)&slot->header;
		int err;

		if (unlikely(fill == FILL_UNDER_WAY))
			return -EINPROGRESS;
		if (unlikely(fill == FILL_SPOILED)) {
			if ((err = drop_spoiled(link, slot, &header)))
				return err;
			continue;
		}
		err = unpack(out, slot, &header, link->other, link->borrowing,
			     &link->record->link.received);
		if (unlikely(err == -EBADMSG || err == -EPERM)) {
			link_break(link);
			break;
		}
		if (!unpack_may_retry(err))
			move_on(link, slot, header.flags);
		if (!err)
			out->peer = link->peer.id;
		if (link->out.last_was_large)
			link_settle(link);
		return err;
	}
	return -EAGAIN;
}
