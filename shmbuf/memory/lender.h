/* How a pool's blocks are lent to other processes, and how it gets them back. */
#ifndef SHMBUF_MEMORY_LENDER_H
#define SHMBUF_MEMORY_LENDER_H

#include "shmbuf/memory/buffer.h"

#include <stdio.h>

/* Keep a pool block out of reuse, whatever happens to its handles, until block_end_loan(). */
void block_begin_loan(struct shmbuf_buffer *buffer);

/*
 * With `in_doubt`, someone may still be reading the block. It is then never reused, and its segment
 * is retired: nothing more is allocated from it.
 */
void block_end_loan(struct shmbuf_buffer *buffer, bool in_doubt);

/* Whether its pool has been destroyed, and so has no use for it. */
bool block_is_unwanted(const struct shmbuf_buffer *buffer);

/*
 * Give back the free pages of a block's segment, if that is of the least size and mostly free. The
 * segment serves no more allocations.
 */
void block_shrink_segment(struct shmbuf_buffer *buffer);

/* Whether only loans keep a block of this process out of reuse. */
static inline bool block_has_no_handle(const struct shmbuf_buffer *buffer)
{
	return __atomic_load_n(&buffer->record->buffer.role, __ATOMIC_RELAXED) == ROLE_LENT;
}

struct lender {
	/* End the loans that have come back. */
	void (*reclaim)(struct lender *lender);

	/* Optional: arrange to tell peers that segments are gone. Any locks may be held. */
	void (*segments_dropped)(struct lender *lender);

	/*
	 * Append ", SIZE with WHOM" for each peer that has blocks of `pool`. Returns the bytes that
	 * will not come back while this process waits, because it is that peer itself.
	 */
	uint64_t (*list_holders)(struct lender *lender, const struct shmbuf_pool *pool, FILE *text);

	LIST_ENTRY(lender) all;
};

/* Call these, and allocate from pools, with none of the lender's locks held. */
void lender_add(struct lender *lender);
void lender_remove(struct lender *lender);

void lenders_reclaim(void);
uint64_t lenders_list_holders(const struct shmbuf_pool *pool, FILE *text);

/* When this changes, a lender asks segment_exists() about each segment that its peers know. */
extern _Atomic uint32_t segments_dropped;
void lenders_note_dropped_segments(void);

/*
 * Back-pressure. Between these calls, an allocation by this thread that finds its pool full waits
 * for memory that other processes, or queued GPU work, have. It fails with -ETIMEDOUT at the
 * deadline, and still with -ENOMEM if none can come.
 */
struct pool_wait {
	struct deadline deadline;
	int (*before_sleep)(struct pool_wait *wait); /* optional; an error ends the wait */
	struct shmbuf_pool *turn;
};

void pool_wait_begin(struct pool_wait *wait);
void pool_wait_end(struct pool_wait *wait);

/*
 * For a wait that is to allocate `total` bytes in several blocks, after a try that failed. Threads
 * that each had a part of what they need would wait for each other, so one waits at a time.
 */
int pool_wait_take_turn(struct pool_wait *wait, struct shmbuf_pool *pool, uint64_t total);

/*
 * While this is set, the thread allocates copies for a send. Another thread that is short of memory
 * can wait for those. And since a send has a timeout of its own, an allocation at the budget does
 * not wait its usual few seconds for the GPU.
 */
void pool_set_sending(bool sending);

#endif
