/* Numbered items for a queue, and an audit of its blocks. */
#ifndef TESTS_QUEUE_SUPPORT_H
#define TESTS_QUEUE_SUPPORT_H

#include "shmbuf/base/util.h"
#include "tests/support/support.h"

#include <shmbuf/queue.h>

#include <unistd.h>

struct shmbuf_queue *new_queue(struct shmbuf_queue_options options);

/* A tensor "x" of `words` values that follow from `number`, and the number as its meta. */
int put_item(struct shmbuf_queue *queue, uint64_t number, int64_t words, double timeout);

/* Check every byte of such an item, and return its number. */
uint64_t check_item(const struct shmbuf_message *message);

/* Get, check and release one. Returns its number, or -1 after the timeout. */
int64_t take_item(struct shmbuf_queue *queue, double timeout);

struct shmbuf_queue_info info_of(struct shmbuf_queue *queue);

/* `pid_text(7).text` is "pid 7". */
struct pid_text {
	char text[24];
};
struct pid_text pid_text(pid_t pid);

/* What the kernel holds for the queue's file. */
uint64_t resident_bytes(struct shmbuf_queue *queue);

/* Sleep, making no call on the queue, until the kernel holds no more than `bytes` for it. */
void await_resident(struct shmbuf_queue *queue, uint64_t bytes);

/* Like holdings_count(), with the progress thread's descriptors open already. */
#define queue_holdings()                                                                           \
	(shmbuf_queue_close(new_queue((struct shmbuf_queue_options){ 0 })), holdings_count())

/*
 * For an empty queue with no call in progress. Checks that no block is both free and in use, or
 * free twice, and counts those that are neither and that no lease's end will free.
 */
int count_lost_blocks(struct shmbuf_queue *queue);

/* The same after the upkeep has run: none is lost, and the counts are the kernel's. */
void audit(struct shmbuf_queue *queue);

#endif
