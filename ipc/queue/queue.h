/*
 * A first-in, first-out queue of messages, for any number of producers and consumers. A process
 * gets it by fork, or by a duplicate of its descriptor. An item whose put has returned stays until
 * it is taken or the last process lets go of the queue, whatever becomes of its producer.
 *
 * Items are copied in, and read in place. Tensors come out as plain bytes, in C order, without
 * names.
 */
#ifndef SHMBUF_QUEUE_H
#define SHMBUF_QUEUE_H

#include <shmbuf/message.h>

#include <sys/types.h>

struct queue;

struct queue_options {
	uint32_t max_items; /* 0 for no limit */
	uint64_t budget;    /* these two as for a pool */
	uint64_t cache_limit;
};

int queue_create(const struct queue_options *options, struct queue **out);

/* Takes `fd`, also on failure. */
int queue_attach(int fd, struct queue **out);
int queue_fd(const struct queue *queue);

/* No other call may be using the queue. What was taken from it stays valid. */
void queue_close(struct queue *queue);

/* @return 0, or -ETIMEDOUT while it is full. Another producer may still take the room. */
int queue_find_room(struct queue *queue, double timeout);

/* @return 0, -ETIMEDOUT while it is full, or -ENOMEM. The caller keeps the message. */
int queue_put(struct queue *queue, const struct shmbuf_message *message, double timeout);

/* @return 0, or -ETIMEDOUT while it is empty. Release `out` with shmbuf_message_release(). */
int queue_get(struct queue *queue, struct shmbuf_message *out, double timeout);

/* @return how many items there are, or a negative errno. */
int queue_length(struct queue *queue);

/*
 * Wait for an item, or for room, in a process that can do nothing else meanwhile. So others that
 * wait for the same need not count on it.
 * @return 0 once a get or put is worth trying, or -EOWNERDEAD if no one is left to end the wait.
 */
int queue_await_item(struct queue *queue);
int queue_await_room(struct queue *queue);

struct queue_summary {
	uint64_t memory; /* bytes, in unread items, in tensors that consumers keep, and idle */
	uint64_t idle;
	uint64_t budget;
	uint32_t items;
	uint32_t max_items;
	pid_t last_producer, last_consumer; /* for people to read; 0 if there was none */
};

/* Look at a queue through any readable descriptor of its file, without joining or changing it. */
int queue_describe(int fd, struct queue_summary *out);

#endif
