/*
 * A first-in, first-out queue of messages, for any number of producers and consumers.
 *
 * A queue has no name and no owner. It is one memfd, which lasts while any process has it. A forked
 * child goes on using the handle that it inherited; any other process gets shmbuf_queue_fd() across
 * exec or by SCM_RIGHTS, and attaches. It needs /proc.
 *
 * Unlike a channel's, its memory is written by every process that has it, so they must trust one
 * another. They share no lock, and one that is stopped or killed at any instruction delays no
 * other. An item is in the queue whole or not at all, and goes to one consumer at most. What a dead
 * process held is reclaimed without any call, by the progress thread of one that has the queue.
 */
#ifndef SHMBUF_QUEUE_H
#define SHMBUF_QUEUE_H

#include <shmbuf/message.h>

#include <sys/types.h>

struct shmbuf_queue;

struct shmbuf_queue_options {
	uint32_t max_items;   /* a put waits while there are this many; 0: no limit */
	uint64_t budget;      /* most bytes of host memory that the queue takes in all; */
	uint64_t cache_limit; /* and most idle bytes. For 0, see struct shmbuf_pool_options */
	uint64_t reserved[4];
};

struct shmbuf_queue_put_options {
	shmbuf_stream stream; /* fills the GPU tensors; of the first one's GPU */
	bool sole_user;	      /* as for shmbuf_queue_wait() */
	uint64_t reserved[4];
};

struct shmbuf_queue_info {
	uint64_t memory; /* host bytes: unread items, tensors that consumers keep, and idle ones */
	uint64_t idle;
	uint64_t budget;
	uint32_t items;
	uint32_t max_items;
	pid_t last_producer, last_consumer; /* for people to read; 0 if there was none */
	uint64_t gpu_memory; /* in segments that its tensors lie in; updated once a second */
	uint64_t reserved[3];
};

enum shmbuf_queue_event {
	SHMBUF_QUEUE_ITEM = 0, /* it is not empty */
	SHMBUF_QUEUE_ROOM = 1, /* it is not full */
};

SHMBUF_API int shmbuf_queue_create(const struct shmbuf_queue_options *options,
				   struct shmbuf_queue **out);

/** The descriptor to hand to another process. It is the queue's own, and is close-on-exec. */
SHMBUF_API int shmbuf_queue_fd(const struct shmbuf_queue *queue);

/**
 * Join a queue through a duplicate of its descriptor.
 * @param fd  Taken on success. Close any other duplicate, which would count as a living peer.
 * @return 0, or -EBADMSG if it is not a queue of this version of the library.
 */
SHMBUF_API int shmbuf_queue_attach(int fd, struct shmbuf_queue **out);

/**
 * GPU tensors need a second descriptor, which is handed on in the same way. Without it, a handle's
 * put or get of one gives -ENOTSUP. The first call returns -1 for such a handle.
 * A queue that was made under `ulimit -f` also needs it for its memory past that size.
 * @param fd  Taken. With -1, the handle closes the one that it has, unless the queue is of that
 *            kind. No other call may overlap.
 */
SHMBUF_API int shmbuf_queue_gpu_fd(const struct shmbuf_queue *queue);
SHMBUF_API void shmbuf_queue_attach_gpu(struct shmbuf_queue *queue, int fd);

/**
 * Add a message of raw or encoded tensors; the caller keeps it. Once this has returned 0, the item
 * stays even if this process is killed. On failure nothing was added.
 *
 * A writable C-order tensor in one of this process's GPU pools goes by reference, so both sides see
 * later writes. Any other is copied, on its own device. The call waits for the GPU's work on them,
 * whatever the timeout. At a budget, it waits for memory that others have yet to take or release.
 * @return 0, -ETIMEDOUT, or -ENOMEM if no such memory can come; likewise -ETOOMANYREFS at the limit
 *         on descriptors in flight.
 */
SHMBUF_API int shmbuf_queue_put(struct shmbuf_queue *queue, const struct shmbuf_message *message,
				double timeout);

/** The same with options, which may be NULL. With `sole_user` it may also give -EOWNERDEAD. */
SHMBUF_API int shmbuf_queue_put_with(struct shmbuf_queue *queue,
				     const struct shmbuf_message *message,
				     const struct shmbuf_queue_put_options *options,
				     double timeout);

/**
 * Take the oldest item. Its tensors are in C order, complete, on the device that they were on, and
 * the caller's to write; tied ones arrive as separate copies. After a fork, each side's writes to a
 * host tensor of a page or more are its own. On failure the item is still queued. A consumer that
 * dies loses what it has taken.
 * @param out  Set only on success. Release with shmbuf_message_release(), before or after closing.
 * @return 0, -ETIMEDOUT while it is empty, or -ENODEV if this process cannot use the item's GPU.
 */
SHMBUF_API int shmbuf_queue_get(struct shmbuf_queue *queue, struct shmbuf_message *out,
				double timeout);

/**
 * For a consumer that cannot handle what it took: a put that ignores `max_items` and the budget,
 * and never waits.
 */
SHMBUF_API int shmbuf_queue_requeue(struct shmbuf_queue *queue,
				    const struct shmbuf_message *message);

/**
 * Wait until a get or a put is worth trying. Another process may still come first.
 * @param sole_user  No other thread or handle of this process will use the queue meanwhile. This
 *                   wait and others like it then fail, once no process is left that could end them.
 * @return 0, -ETIMEDOUT, or with `sole_user` -EOWNERDEAD. The queue goes on working after each.
 */
SHMBUF_API int shmbuf_queue_wait(struct shmbuf_queue *queue, enum shmbuf_queue_event event,
				 bool sole_user, double timeout);

/** @return how many items there are, or a negative errno. */
SHMBUF_API int shmbuf_queue_length(struct shmbuf_queue *queue);

/** Describe a queue through any readable descriptor of it, without joining or changing it. */
SHMBUF_API int shmbuf_queue_describe(int fd, struct shmbuf_queue_info *out);

/** Free the handle, which no other call may be using. The items stay for the other processes. */
SHMBUF_API void shmbuf_queue_close(struct shmbuf_queue *queue);

#endif
