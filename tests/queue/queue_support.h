/* Numbered items for a queue, and an audit of its blocks. */
#ifndef TESTS_QUEUE_SUPPORT_H
#define TESTS_QUEUE_SUPPORT_H

#include "tests/faults/faults_support.h"

#include <shmbuf/queue.h>

#include <unistd.h>

/* A node, the item's own block, and its tensor's. */
#define BLOCKS_PER_ITEM 3

struct shmbuf_queue *new_queue(struct shmbuf_queue_options options);

/* A tensor "x" of `words` values that follow from `number`, and the number as its meta. */
int put_item(struct shmbuf_queue *queue, uint64_t number, int64_t words, double timeout);

/* Check every byte of such an item, and return its number. */
uint64_t check_item(const struct shmbuf_message *message);

/* Get, check and release one. Returns its number, or -1 after the timeout. */
int64_t take_item(struct shmbuf_queue *queue, double timeout);

struct shmbuf_queue_info info_of(struct shmbuf_queue *queue);

/*
 * For an empty queue with no call in progress. Checks that no block is both free and in use, or
 * free twice, and counts those with memory that are neither and that no lease's end will free.
 */
int count_lost_blocks(struct shmbuf_queue *queue);

#endif
