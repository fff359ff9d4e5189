/*
 * One connection: a socket, which carries descriptors and bells and reports death by hanging up,
 * and the shared memory of link_layout.h. Its channel's lock guards every call, and none of them
 * waits.
 */
#ifndef IPC_CHANNEL_LINK_LINK_H
#define IPC_CHANNEL_LINK_LINK_H

#include "ipc/channel/link/borrowing.h"
#include "ipc/channel/link/descriptor.h"
#include "ipc/channel/link/lending.h"
#include "shmbuf/base/util.h"

struct link_sender {
	uint64_t sent, taken; /* of the queue; `taken` as last seen */
	uint32_t index, capacity;
	uint64_t newest; /* the stamp last published; see latest.h */
	struct {
		uint64_t stamp; /* 0 once its message has been taken or skipped */
		uint32_t first_loan;
	} latest[LATEST_SLOTS];
	uint64_t uncollected; /* a measure of what was lent since returns were last collected */
	bool last_was_large;
	struct completion_area *done_area;
	uint32_t last_token, next_token; /* `next_token` is for the next post, and 0 for the host */
};

struct link_receiver {
	uint64_t taken;
	uint32_t index;
	uint64_t claim, last_latest; /* stamps; they differ while a claim is held */
};

struct link {
	struct link_half *own;
	const struct link_half *other; /* both NULL until the peer has said hello */
	struct link_receiver in;
	struct link_sender out;
	struct lending lending;
	struct borrowing *borrowing;
	uint32_t depth;
	uint32_t rung[WANT_KINDS]; /* the peer's count when its bell was last rung */
	bool armed[WANT_KINDS];	   /* the peer will ring the socket, or has rung unheard */

	int socket; /* -1 once it has ended */
	bool welcomed;
	bool closed_unheard; /* the listener closed before it had our hello */
	bool aborted;
	bool broken; /* nothing more of it is read */
	int refusal; /* the errno that a listener gave */
	char fault[128];
	struct shmbuf_peer peer;
	struct link_memory *memory;
	struct status_record *record;

	/* The channel's. */
	bool listed, death_unreported;
	uint64_t offered; /* one more than the seq of the last latest-mode message posted to it */
	uint64_t lost;	  /* queued messages that the peer had not taken when it ended */
	TAILQ_ENTRY(link) waiting;
};

/* ---- Life cycle: link.c ---- */

/* Takes `socket` on success. */
int link_new(int socket, unsigned depth, struct link **out);

/* The connecting end makes the memory, so that it can send before it is accepted. */
int link_say_hello(struct link *link, bool await_welcome);

/* Tell the peer why, for a link that is about to be freed. */
void link_refuse(struct link *link, int reason);

/*
 * Act on the records that have come, the hello included. Returns -EAGAIN when there are no more for
 * now, 0 if there may be, -EPIPE if the link should be ended, or a shortage that may pass.
 */
int link_read_socket(struct link *link);

/* Stop trusting the peer, because of the recorded error. Its socket then reads as hung up. */
void link_break(struct link *link);

/* Wait for this end's GPU to finish its messages, and say that the hang-up to come is no death. */
void link_announce_close(struct link *link, bool abort);

/* Close the socket and retire the loans. The messages that have come can still be taken. */
void link_end(struct link *link);

/* Give up everything but what names the peer. */
void link_detach(struct link *link);
void link_free(struct link *link);

enum bell {
	BELL_SOCKET,
	BELL_FUTEX,
	BELL_FUTEX_LATE, /* for room: once the queue is half empty */
};

/* Ask the peer to ring when there is what this end wants. */
void link_arm(struct link *link, enum want want, enum bell bell);
void link_ring_now(struct link *link, enum want want);

/* Call after a full fence that follows what the peer waits for. */
static inline void link_ring(struct link *link, enum want want)
{
	if (atomic_load_explicit(&link->other->wants[want], memory_order_relaxed) !=
	    link->rung[want])
		link_ring_now(link, want);
}

/* How many slots ahead of itself each end of a stream asks for cache lines. */
#define PREFETCH_SLOTS 4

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

/* ---- Sending: link_send.c ---- */

/* Messages in the queue, as of now. */
uint64_t link_queued(struct link *link);

/* The same, and one for a latest-mode message that has not been taken. */
uint64_t link_undelivered(struct link *link);

bool link_has_room(struct link *link, const struct parcel *parcel);

/*
 * Do all that can fail. Returns 0; or with no sentence -EAGAIN if the socket is full or has hung
 * up. The peer sees nothing of the message until it is posted.
 */
int link_prepare(struct link *link, const struct parcel *parcel);

/* Then, for a parcel that a GPU fills: have its stream write the next post's `done` word. */
int link_signal(struct link *link, const struct parcel *parcel, bool latest);

void link_post(struct link *link, const struct parcel *parcel, uint64_t seq);
void link_post_latest(struct link *link, const struct parcel *parcel, uint64_t seq);

/* End the loans that have come back, and tell the peer about segments that are gone. */
void link_settle(struct link *link);

/* Tell the peer if this end's GPU has failed, since it would wait for its messages for ever. */
void link_check_gpu(struct link *link);

/* ---- Receiving: link_receive.c ---- */

enum arrival {
	ARRIVAL_NONE,
	ARRIVAL_FILLING, /* the peer's GPU is still at work on it, and will ring no bell */
	ARRIVAL_READY,
};

/* The cheap test for a loop over many links. If false, link_peek() would say ARRIVAL_NONE. */
static inline bool link_may_have_message(const struct link *link)
{
	return atomic_load_explicit(&link->other->queue[link->in.index].number,
				    memory_order_relaxed) == (uint32_t)(link->in.taken + 1) ||
	       atomic_load_explicit(&link->other->newest, memory_order_relaxed) !=
		       link->in.last_latest;
}

enum arrival link_peek(struct link *link);

/* Only for a receiver that is behind: otherwise this takes the lines from under the sender. */
static inline void link_prefetch_queue(const struct link *link)
{
	const struct slot *queue = link->other->queue;
	const struct slot *far = &queue[(link->in.index + 2 * PREFETCH_SLOTS) % SHMBUF_MAX_DEPTH];
	const struct slot *near = &queue[(link->in.index + PREFETCH_SLOTS) % SHMBUF_MAX_DEPTH];

	__builtin_prefetch(far);
	__builtin_prefetch((const char *)far + CACHE_LINE);
	borrowing_prefetch_data(link->borrowing,
				*(const volatile uint32_t *)&near->header.prefetch_offset);
}

/*
 * Returns 0; or with no sentence -EAGAIN if there is nothing, -EINPROGRESS if it is still filling,
 * or -ENOENT if the socket has to be read first.
 */
int link_take(struct link *link, struct shmbuf_message *out);

#endif
