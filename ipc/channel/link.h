/*
 * One connection: a socket, which carries segments and doorbells and reports death by hanging up,
 * and the shared memory of layout.h. Every call needs the channel's lock, and none waits.
 */
#ifndef IPC_CHANNEL_LINK_H
#define IPC_CHANNEL_LINK_H

#include "ipc/channel/descriptor.h"
#include "ipc/channel/doorbell.h"

struct link_sender {
	uint64_t sent, taken; /* of the queue; `taken` as last seen */
	uint32_t index, capacity;
	uint64_t newest;      /* the stamp last published in latest mode */
	uint64_t unreclaimed; /* a measure of what was lent since returns were last collected */
	bool last_was_large;
	uint32_t last_token, next_token; /* `next_token` is for the next post, and 0 for the host */
};

struct link_receiver {
	uint64_t taken;
	uint32_t index;
	const struct slot *slot;     /* at `index` */
	uint64_t claim, last_latest; /* stamps; they differ while a claim is held */
};

struct link {
	struct link_half *own;
	const struct link_half *other; /* those of `loans` */
	struct link_receiver in;
	struct link_sender out;
	struct loans *loans; /* NULL until the peer has said hello */
	uint32_t depth;
	uint32_t answered[WAKE_REASONS]; /* the peer's request that was last answered */
	struct doorbell_handle doorbell; /* the peer's */
	unsigned doorbells_wanted; /* the kinds of ours that the peer has found that it lacks */
	unsigned doorbells_sent;
	unsigned doorbells_owed; /* the kinds of the peer's that a failed write left unrung */

	int socket; /* -1 once it has ended */
	bool welcomed;
	bool closed_early; /* the listener closed before it had this end's hello */
	bool aborted;	   /* set when it ends */
	bool broken;	   /* nothing more of it is read */
	int refusal;	   /* the errno that a listener gave */
	char fault[128];
	struct shmbuf_peer peer;
	bool in_this_process;
	struct status_record *record;

	/* The channel keeps these. */
	struct progress_task *task; /* the channel's, which calls link_reclaim() */
	bool listed, newly_ended, death_unreported;
	uint64_t offered; /* one more than the seq of the last latest-mode message posted to it */
	uint64_t blocks_attempt; /* the last of the channel's `attempts` that it held up */
	uint64_t lost;		 /* queued messages that the peer had not taken when it ended */
	TAILQ_ENTRY(link) entry; /* among the pending connections, or the deaths */
};

/* ---- Life cycle: link.c ---- */

/* Takes `socket` on success. */
int link_new(int socket, unsigned depth, struct link **out);

/*
 * The connecting end makes the memory, so that it can send before it is accepted. This one waits,
 * if too many descriptors are in flight, and so comes before any other thread has the channel.
 */
int link_send_hello(struct link *link, bool await_welcome, struct deadline *deadline);

/* Tell the peer why, for a link that is about to be freed. */
void link_refuse(struct link *link, int reason);

/*
 * Act on the records that have come, the hello included. Returns -EAGAIN when there are no more for
 * now, 0 if there may be, -EPIPE if the link should be ended, or a shortage that may pass.
 */
int link_read_socket(struct link *link);

/* Stop trusting the peer, because of the recorded error. Its socket then reads as hung up. */
void link_break(struct link *link);

/*
 * Wait for this end's GPU to finish its messages, and tell the peer that this end will take no
 * more, and why it will hang up.
 */
void link_announce_close(struct link *link, bool abort);

/* Close the socket, and leave the loans to drain. The messages that have come can still be taken.
 */
void link_end(struct link *link);

/* Free all but what a report of the peer's death needs. */
void link_detach(struct link *link);
void link_free(struct link *link);

/* Ask the peer to ring; with `late`, for room, only once the queue is half empty. */
void link_arm(struct link *link, enum wake_reason reason, enum doorbell_kind kind, bool late);

/* Answer such a request. */
void link_ring_doorbell(struct link *link, enum wake_reason reason);

/* Ring `doorbells_owed` through the socket. */
void link_relay_doorbell(struct link *link);

/* Send the peer the handles that it has found that it lacks. A failure only makes it slower. */
void link_share_doorbell(struct link *link, struct doorbell *doorbell);

static inline uint32_t thread_tag(void)
{
	return (uint32_t)((uintptr_t)__builtin_thread_pointer() >> 6) | 1;
}

static inline void link_note_thread(struct link *link)
{
	if (unlikely(link->in_this_process))
		atomic_store_explicit(&link->own->thread, thread_tag(), memory_order_relaxed);
}

/* Whether the calling thread may be the one that takes this link's messages. */
static inline bool link_peer_is_this_thread(const struct link *link)
{
	uint32_t thread = link->other->thread;

	return link->in_this_process && (!thread || thread == thread_tag());
}

/* Whether the peer has asked to be woken for this, and has not been. */
static inline bool link_peer_waits(const struct link *link, enum wake_reason reason)
{
	return atomic_load_explicit(&link->other->wake_requests[reason], memory_order_relaxed) !=
	       link->answered[reason];
}

static inline bool link_has_ended(const struct link *link)
{
	return link->socket < 0;
}

static inline bool link_peer_closed(const struct link *link)
{
	return atomic_load_explicit(&link->other->closed, memory_order_acquire) && !link->broken;
}

/* Whether messages may be sent on it. */
static inline bool link_is_open(const struct link *link)
{
	return !link_has_ended(link) && !link_peer_closed(link) && !link->other->aborted;
}

/* ---- Sending: ring.c ---- */

/* Messages in the queue, as of now. */
uint64_t link_queued(struct link *link);

/* The same, and one for a latest-mode message that has not been taken. */
uint64_t link_undelivered(struct link *link);

/* For a message of `size` bytes. `default_depth` holds unless an end has set one, or it is 0. */
bool link_has_room(struct link *link, uint64_t size, uint32_t default_depth);

/*
 * Do all that can fail. Returns 0; or with no error text -EAGAIN if the socket is full or has hung
 * up, or -ETOOMANYREFS. The peer sees nothing of the message until it is posted.
 */
int link_prepare(struct link *link, const struct descriptor *descriptor);

/* Then, for a descriptor that a GPU fills: have its stream write the next post's `done` word. */
int link_signal(struct link *link, const struct descriptor *descriptor, bool latest);

struct slot *link_next_slot(const struct link *link);
void link_post(struct link *link, const struct descriptor *descriptor, uint64_t seq);
void link_post_latest(struct link *link, const struct descriptor *descriptor, uint64_t seq);

/*
 * End the loans that have come back, tell the peer about segments that are gone, and ring any
 * doorbell that is owed. Returns whether there will be more of that to do.
 */
bool link_reclaim(struct link *link);

/* Tell the peer if this end's GPU has failed, since it would wait for its messages for ever. */
void link_check_gpu(struct link *link);

/* ---- Receiving: ring.c ---- */

enum arrival {
	ARRIVAL_NONE,
	ARRIVAL_FILLING, /* the peer's GPU is still at work on it, and rings no doorbell */
	ARRIVAL_READY,
	ARRIVAL_FAILED, /* that GPU never will finish it */
};

/* The cheap test for a loop over many links. If false, link_peek() would say ARRIVAL_NONE. */
static inline bool link_may_have_message(const struct link *link)
{
	return atomic_load_explicit(&link->in.slot->number, memory_order_relaxed) ==
		       (uint32_t)(link->in.taken + 1) ||
	       atomic_load_explicit(&link->other->newest, memory_order_relaxed) !=
		       link->in.last_latest;
}

enum arrival link_peek(struct link *link);

/* Only for a receiver that is behind. Otherwise it takes cache lines that the sender is writing. */
void link_prefetch_queue(const struct link *link);

/*
 * Returns 0; or with no error text -EAGAIN if there is nothing, -EINPROGRESS if it is still
 * filling, or -ENOENT if the socket has to be read first.
 */
int link_take(struct link *link, struct shmbuf_message *out);

#endif
