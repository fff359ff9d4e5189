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
 * process held is reclaimed by the next put that needs it, except the blocks that were changing
 * hands at that instant: at most one item's, which lie unused until the queue goes.
 */
#ifndef SHMBUF_QUEUE_H
#define SHMBUF_QUEUE_H

#include <shmbuf/message.h>

#include <sys/types.h>

struct shmbuf_queue;

struct shmbuf_queue_options {
	uint32_t max_items;   /* a put waits while there are this many; 0: no limit */
	uint64_t budget;      /* most bytes in items and in the tensors that consumers keep; */
	uint64_t cache_limit; /* and most idle bytes. For 0, see struct shmbuf_pool_options */
	uint64_t reserved[4];
};

struct shmbuf_queue_info {
	uint64_t memory; /* bytes in unread items, in tensors that consumers keep, and idle */
	uint64_t idle;
	uint64_t budget;
	uint32_t items;
	uint32_t max_items;
	pid_t last_producer, last_consumer; /* for people to read; 0 if there was none */
	uint64_t reserved[4];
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
 * Add a copy of a message of host tensors, raw or encoded; the caller keeps the message. Once this
 * has returned 0, the item stays even if this process is killed. On failure nothing was added.
 * @return 0, -ETIMEDOUT while it is full, -ENOMEM past the budget, or -ENOTSUP for a GPU tensor.
 */
SHMBUF_API int shmbuf_queue_put(struct shmbuf_queue *queue, const struct shmbuf_message *message,
				double timeout);

/**
 * Take the oldest item. Its tensors are in C order, lie in the queue's memory, and are the caller's
 * to write. On failure the item is still queued. A consumer that dies loses what it has taken.
 * @param out  Set only on success. Release with shmbuf_message_release(), before or after closing.
 * @return 0, or -ETIMEDOUT while it is empty.
 */
SHMBUF_API int shmbuf_queue_get(struct shmbuf_queue *queue, struct shmbuf_message *out,
				double timeout);

/** For a consumer that cannot handle what it took: a put that ignores `max_items`, so never waits.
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
