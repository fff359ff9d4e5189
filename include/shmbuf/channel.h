/*
 * One side listens on a name, any number connect, and both may send:
 *
 *     shmbuf_channel_listen("grads", NULL, &channel);
 *     while (shmbuf_channel_recv(channel, &message, SHMBUF_FOREVER) == 0) {
 *             use(shmbuf_message_find(&message, "x"));
 *             shmbuf_message_release(&message);
 *     }
 *
 * A plain name is private to this user and network namespace. A name with a '/' is a socket path.
 * The process's progress thread accepts peers, notices deaths and takes memory back, so none of
 * that waits for a call. Several threads may use a channel at once. In a forked child an inherited
 * one gives -EBADF.
 *
 * A tensor that went to one receiver is that receiver's to write. One that went to several has
 * SHMBUF_READ_ONLY, and shmbuf_tensor_writable() gives a private version.
 *
 * In SHMBUF_SHARE mode the default depth is 1, so a busy worker has at most its next job, and a
 * late one gets its part. The usual depth returns while every worker waits for the listener to read
 * its results, so all the jobs may be sent before the first result is read. Set `depth` for jobs
 * that take microseconds.
 */
#ifndef SHMBUF_CHANNEL_H
#define SHMBUF_CHANNEL_H

#include <shmbuf/message.h>

#include <sys/types.h>

/** Unless an end sets a depth, a send needs fewer than this many messages queued to its peer. */
#define SHMBUF_DEFAULT_DEPTH 16
#define SHMBUF_DEFAULT_SMALL_DEPTH 1024 /* for a message of at most 4 KiB */

#define SHMBUF_MAX_DEPTH 16384
#define SHMBUF_MAX_PEERS 4096
#define SHMBUF_MAX_CHANNEL_NAME 199 /* bytes; a socket path may have 107 */

struct shmbuf_channel;

/** Who gets a listener's message when the send names no peer. */
enum shmbuf_mode {
	SHMBUF_BROADCAST = 0, /* every peer connected now; waits for the first, and for room */
	SHMBUF_SHARE = 1,     /* the first peer to be free: by default each queues one message */
	SHMBUF_LATEST = 2, /* every peer and later joiners; never waits, a peer gets the newest */
};

struct shmbuf_channel_options {
	enum shmbuf_mode mode;
	unsigned depth; /* most messages queued each way; if both ends set it, the lower holds */
	struct shmbuf_pool *pool; /* for copies of what is in no pool; must outlive the channel */
	const uid_t *allow_uids;  /* other users who may connect, through a socket path */
	size_t allow_uid_count;
	bool stay_open; /* a listener whose peers have all closed waits for new ones, not -EPIPE */
	/*
	 * A listener's stream ends only when at least this many peers have come, and all that came
	 * have closed or died. Further peers are served like the others. Not with `stay_open`.
	 */
	uint64_t peers;
	uint64_t reserved[3];
};

/** What a send does with a tensor from a pool of this process. Any other is copied in once. */
enum shmbuf_transfer {
	SHMBUF_HAND_OVER = 0, /* no copy; the sender's handle is spent */
	SHMBUF_COPY = 1,      /* send a snapshot */
	SHMBUF_KEEP = 2,      /* no copy; the sender keeps its handle, and both see later writes */
};

struct shmbuf_send_options {
	uint64_t to; /* a peer's id; 0 follows the channel's mode */
	enum shmbuf_transfer transfer;
	const char *codec;    /* encode raw tensors with this spec; NULL sends all as they are */
	shmbuf_stream stream; /* the stream that fills the message's device tensors */
	bool fail_at_budget;  /* give -ENOMEM at once, and do not wait for memory to come back */
	/* For the codec "delta": the tensors that the receiver has, under the same names. */
	const struct shmbuf_message *base;
	uint64_t reserved[2];
};

struct shmbuf_peer {
	uint64_t id; /* from 1, never reused within a channel */
	pid_t pid;   /* for people to read; 0 if it is in another PID namespace */
	uid_t uid;
	uint64_t undelivered; /* messages sent to it that it has not taken */
	uint64_t reserved[4];
};

/** @return 0, or -EADDRINUSE if a live process listens there. A stale socket path is replaced. */
SHMBUF_API int shmbuf_channel_listen(const char *name, const struct shmbuf_channel_options *options,
				     struct shmbuf_channel **out);

/** Waits for the listener to appear, but not for it to accept: sending may start at once. */
SHMBUF_API int shmbuf_channel_connect(const char *name,
				      const struct shmbuf_channel_options *options, double timeout,
				      struct shmbuf_channel **out);

/**
 * Send a message. Once this has returned 0, it arrives even if this process is killed.
 * On failure nothing was sent to anyone, and the caller keeps every tensor. A send that finds 1024
 * or more messages queued sleeps until half are taken, or for 20 ms, before it tries again.
 * At its pool's budget, a send that has to copy waits for memory that other processes have.
 * @return 0, -ETIMEDOUT, -ENOMEM if no such memory can come, -EPIPE if there is no one left to send
 *         to, -ENOTCONN if the addressee has left, or -EOWNERDEAD if it died, or, once, if another
 *         peer died with messages still queued for it. The other peers have not got this message
 *         then, so send it again.
 */
SHMBUF_API int shmbuf_channel_send(struct shmbuf_channel *channel, struct shmbuf_message *message,
				   const struct shmbuf_send_options *options, double timeout);

/**
 * Receive the next message of any peer, with its tensors as they were sent, encoded or raw.
 * @param out  Set only on success. Release with shmbuf_message_release(), before or after closing.
 * @return 0, -ETIMEDOUT, -EPIPE once every peer has closed, or -EOWNERDEAD once for each death or
 *         abort, after that peer's messages. The channel goes on working after each. After
 *         -ENOMEM or -EMFILE the message is still queued; -ENODEV and -EIO drop one on a GPU.
 */
SHMBUF_API int shmbuf_channel_recv(struct shmbuf_channel *channel, struct shmbuf_message *out,
				   double timeout);

/** The peer that this thread's last -EOWNERDEAD was about. */
SHMBUF_API struct shmbuf_peer shmbuf_last_dead_peer(void);

/** Wait until there are `count` peers. One that has left counts while it has unread messages. */
SHMBUF_API int shmbuf_channel_wait_peers(struct shmbuf_channel *channel, size_t count,
					 double timeout);

/** Describe up to `capacity` peers. @return how many there are, or a negative errno. */
SHMBUF_API int shmbuf_channel_peers(struct shmbuf_channel *channel, struct shmbuf_peer *out,
				    size_t capacity);

/**
 * Wait until every peer has taken what was sent to it.
 * @return 0, -ETIMEDOUT, -EOWNERDEAD as a send does, or -EPIPE, once, if peers closed without
 *         taking everything.
 */
SHMBUF_API int shmbuf_channel_flush(struct shmbuf_channel *channel, double timeout);

/** The pool whose host tensors this channel sends without a copy, whoever its peers are. */
SHMBUF_API int shmbuf_channel_pool(struct shmbuf_channel *channel, struct shmbuf_pool **out);

/** For event loops: one fd, the channel's own, or a negative errno. */
SHMBUF_API int shmbuf_channel_fd(struct shmbuf_channel *channel);

/**
 * Call before each poll of the fd.
 * @return 1 if a receive has something to report now, 0 if it is safe to wait for the fd to become
 *         readable, or a negative errno.
 */
SHMBUF_API int shmbuf_channel_prepare_poll(struct shmbuf_channel *channel);

/**
 * For event loops that send: a second fd, the channel's own, or a negative errno. After a send or a
 * flush with a timeout of 0 has given -ETIMEDOUT, it becomes readable when that is worth repeating.
 * Then clear it, and repeat every such call.
 */
SHMBUF_API int shmbuf_channel_send_fd(struct shmbuf_channel *channel);
SHMBUF_API void shmbuf_channel_clear_send_fd(struct shmbuf_channel *channel);

/** Where the progress thread sleeps: "io_uring", or "poll" where that is denied or SHMBUF_WAIT=poll
 * is set. */
SHMBUF_API const char *shmbuf_channel_backend(const struct shmbuf_channel *channel);

/**
 * End the stream: peers get what was sent, then the end. Calls in other threads, and later ones,
 * fail with -EBADF. The handle stays valid until shmbuf_channel_close().
 */
SHMBUF_API void shmbuf_channel_shutdown(struct shmbuf_channel *channel);

/**
 * The same for a stream that has failed: peers get what was sent, then -EOWNERDEAD. Does nothing
 * after a shutdown, and a shutdown or close after it does not undo it.
 */
SHMBUF_API void shmbuf_channel_abort(struct shmbuf_channel *channel);

/** Shut down and free. No other call may be using the channel. Exiting without it is a death. */
SHMBUF_API void shmbuf_channel_close(struct shmbuf_channel *channel);

#endif
