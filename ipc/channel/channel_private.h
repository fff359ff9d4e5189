/* What the files of a channel share. Each function needs the lock, unless it says otherwise. */
#ifndef IPC_CHANNEL_CHANNEL_PRIVATE_H
#define IPC_CHANNEL_CHANNEL_PRIVATE_H

#include "ipc/channel/link.h"
#include "ipc/channel/memory_wait.h"
#include "ipc/common/rendezvous.h"
#include "ipc/common/spin.h"
#include "shmbuf/base/progress.h"
#include "shmbuf/memory/lender.h"

TAILQ_HEAD(link_list, link);

struct shmbuf_channel {
	struct latch lock;
	uint32_t fork_stamp;
	bool shut_down, aborted;
	const void *_Atomic likely_slot; /* of the next send; prefetched without the lock */

	/* Peers, and those that have left but have unread messages, oldest first. */
	struct link **links, **targets; /* `targets` is a send's scratch space */
	size_t link_count, link_capacity;
	size_t receive_turn, send_turn;
	uint64_t turn_weight; /* of what the link whose turn it is has given so far */
	uint64_t last_peer_id, next_seq;

	struct link_list pending; /* accepted, but yet to say hello */
	size_t pending_count;
	struct link_list deaths;	       /* yet to be reported */
	size_t death_count, lossy_death_count; /* a lossy one left messages untaken */
	uint64_t abandoned; /* messages that peers closed without taking, since the last flush */

	/* In latest mode, for those who join later. */
	struct descriptor *newest;
	uint64_t newest_seq;
	bool newest_unsent; /* a peer has not been given it yet */
	int64_t unsent_since_ns;
	struct gpu_fill *newest_fill;

	int epoll;		   /* of the listener and every link's socket */
	struct progress_task task; /* watches `epoll` */
	bool unwatched;		   /* but not before its first run */
	bool reclaim_scheduled;
	int64_t next_reclaim_ns, next_gpu_check_ns;
	int64_t listener_polled; /* in now_ticks() */
	bool short_of_resources; /* the last poll could not finish */
	bool sends_from_gpu;

	struct doorbell doorbell;
	unsigned sleepers;
	_Atomic int send_fd;		/* -1 until an event loop asks */
	bool loop_receives, loop_sends; /* an event loop waits on the doorbell's fd; on `send_fd` */
	bool loop_timer;		/* the task's next run wakes it */

	/* What the attempts tell the wait. */
	bool needs_backoff; /* what a call waits for rings no doorbell */
	bool fds_exhausted; /* too many descriptors are in flight */
	uint64_t attempts;  /* to send or flush; each marks the links that hold it up */
	struct spin_history spins;
	uint64_t backlog; /* messages taken since the last wait, or queued ahead of a send */

	bool listening;
	struct listener listener;
	enum shmbuf_mode mode;
	unsigned depth;
	uint64_t expected_peers; /* the stream does not end before this many have come */
	uid_t *allowed_uids;
	size_t allowed_uid_count;
	struct send_pools pools;
	struct lender lender;
	struct status_record *record;
	char name[SHMBUF_MAX_CHANNEL_NAME + 1];
};

/* With a backlog of this many, messages are taken to be a stream, where rate beats latency. */
#define STREAM_BACKLOG 4

/*
 * A send to all must include every peer whose connect has returned, even if the progress thread has
 * yet to run. It polls for them at most this often, and a connect lasts at least this long.
 */
#define LISTENER_POLL_TICKS 32000

/* How soon an event loop tries to send again, when what it waits for rings no doorbell. */
#define SEND_BACKOFF_NS (2 * NS_PER_MS)

/* ---- Peers coming and going: peers.c ---- */

/* Make room for one more peer, so that adding it cannot fail; add a link that has its memory. */
int channel_reserve_peer(struct shmbuf_channel *channel);
void channel_add_peer(struct shmbuf_channel *channel, struct link *link);

/* Act on whatever the sockets hold. A failure is a shortage, after which nothing is lost. */
int channel_poll(struct shmbuf_channel *channel);

/* Have channel_poll() read a socket. `owner` is its link, or the listener. */
int channel_watch(struct shmbuf_channel *channel, int socket, void *owner);

/* Accept all who are waiting. */
int channel_accept(struct shmbuf_channel *channel);

/* As link_read_socket(), and ends the link if it is over. */
int channel_read_link(struct shmbuf_channel *channel, struct link *link);

/* Let go of a link that has ended, unless it has more messages. */
void channel_reap(struct shmbuf_channel *channel, size_t index);

/* Returns -EOWNERDEAD. */
int channel_report_death(struct shmbuf_channel *channel, struct link *link);

void channel_drop_peers(struct shmbuf_channel *channel);

/* Whether having no peers means that more are to come. */
static inline bool channel_expects_peers(const struct shmbuf_channel *channel)
{
	return channel->listening &&
	       (channel->last_peer_id < channel->expected_peers || channel->pending_count ||
		listener_has_put_back(&channel->listener));
}

/* ---- Waiting: wait.c ---- */

/* Called without the lock. Takes it, unless it fails. */
int channel_enter(struct shmbuf_channel *channel);

static inline void channel_lock(struct shmbuf_channel *channel)
{
	latch_lock(&channel->lock);
}

static inline void channel_unlock(struct shmbuf_channel *channel)
{
	latch_unlock(&channel->lock);
}

/* Wake the threads and the event loop that wait on this channel. */
void channel_notify(struct shmbuf_channel *channel);

/* link_arm() on every link. Try once more after this, before sleeping. */
void channel_arm(struct shmbuf_channel *channel, enum wake_reason reason, enum doorbell_kind kind,
		 bool late);

void channel_show_waiting(struct shmbuf_channel *channel, enum status_waiting why);

/* Returns -EAGAIN, with no error text, to be tried again. */
typedef int channel_attempt(struct shmbuf_channel *channel, void *context);

/* Go on with an attempt that has just returned `result`, which is -EAGAIN or -EPIPE. */
int channel_wait(struct shmbuf_channel *channel, enum status_waiting why, channel_attempt *attempt,
		 void *context, struct deadline deadline, int result);

/* Attempt, and wait if need be. An end of stream is believed only after a poll for new peers. */
static inline int channel_run(struct shmbuf_channel *channel, enum status_waiting why,
			      channel_attempt *attempt, void *context, struct deadline deadline)
{
	int result = attempt(channel, context);

	if (result != -EAGAIN && result != -EPIPE)
		return result;
	return channel_wait(channel, why, attempt, context, deadline, result);
}

/* ---- Event loops: event_loop.c ---- */

void channel_wake_event_loop(struct shmbuf_channel *channel);
void channel_wake_event_loop_in(struct shmbuf_channel *channel, int64_t ns);

/* ---- Sending and receiving: send.c, receive.c ---- */

/* Post the newest message to the peers that have not had it. Calls no CUDA. */
void channel_offer_newest(struct shmbuf_channel *channel);
void channel_drop_newest(struct shmbuf_channel *channel);

/* ARRIVAL_READY or more if a receive has anything to report. */
enum arrival channel_best_arrival(struct shmbuf_channel *channel);

/* ---- The progress thread's part: channel.c ---- */

/* Have it end the loans that come back, for as long as any is out. */
void channel_schedule_reclaim(struct shmbuf_channel *channel);

#endif
