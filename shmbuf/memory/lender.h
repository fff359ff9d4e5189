/* How a pool's blocks are lent to other processes, and how it asks for them back. */
#ifndef SHMBUF_MEMORY_LENDER_H
#define SHMBUF_MEMORY_LENDER_H

#include "shmbuf/memory/buffer.h"

#include <stdio.h>

/* Keep a pool block out of reuse, whatever happens to its handles, until block_end_loan(). */
void block_begin_loan(struct shmbuf_buffer *buffer);

/*
 * With `retire`, someone may still be using the block, so nothing more is allocated from its
 * segment. The last handle ends its own hold this way too.
 */
void block_end_loan(struct shmbuf_buffer *buffer, bool retire);

struct lender {
	/*
	 * End the loans that have come back, and tell peers about segments that are gone. Without
	 * `may_lock`, the caller may be inside this very lender.
	 */
	void (*settle)(struct lender *lender, bool may_lock);

	/* Append ", SIZE with WHOM" for each peer that has blocks of `pool`. */
	void (*list_holders)(struct lender *lender, const struct shmbuf_pool *pool, FILE *text);

	LIST_ENTRY(lender) all;
};

/* Call these, and allocate from pools, with none of the lender's locks held. */
void lender_add(struct lender *lender);
void lender_remove(struct lender *lender);

void lenders_settle(void);
void lenders_list_holders(const struct shmbuf_pool *pool, FILE *text);

/* When this changes, a lender asks segment_exists() about each segment that its peers know. */
extern _Atomic uint32_t segments_dropped;
void lenders_note_dropped_segments(void);

#endif
