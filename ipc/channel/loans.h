/*
 * Each block in a message is a numbered loan. The sender keeps the block out of reuse until the
 * receiver has written that number into its ring of returns.
 */
#ifndef IPC_CHANNEL_LOANS_H
#define IPC_CHANNEL_LOANS_H

#include "ipc/channel/layout.h"
#include "ipc/common/segment_table.h"
#include "shmbuf/base/latch.h"
#include "shmbuf/memory/buffer.h"

/* ---- The blocks that the peer has ---- */

struct loan {
	struct shmbuf_buffer *block; /* NULL if it is not out */
	uint64_t stamp;		     /* of the latest-mode message that it is part of, or 0 */
	uint32_t next;		     /* in that message, or among the unused */
};

/* Zeroed to begin with. Loan 0 is never used. */
struct lending {
	struct loan *loans;
	uint32_t capacity;
	uint32_t first_unused, unused_count;
	struct return_cursor returns;
	struct export_table exports;
};

/* Make sure that the peer knows the blocks' segments, and that lending them cannot fail. */
int lending_prepare(struct lending *lending, int socket, struct shmbuf_buffer *const *blocks,
		    size_t count);

/* Write the chain of loans that the blocks will have, and return its first. */
uint32_t lending_write_chain(const struct lending *lending, struct link_half *own, size_t count);

/* Begin those loans. This is apart so that it can follow the post, and not delay it. */
void lending_begin(struct lending *lending, struct shmbuf_buffer *const *blocks, size_t count,
		   uint64_t stamp);

/* End the loans of a latest-mode message that was skipped. */
void lending_cancel(struct lending *lending, uint32_t first, uint64_t stamp);

/* End the loans that the peer has returned. False if it returned one that it did not have. */
bool lending_reclaim(struct lending *lending, const struct link_half *peer);

uint64_t lending_bytes(const struct lending *lending, const struct shmbuf_pool *pool);

/* Retire whatever is still out, and free the record. */
void lending_finish(struct lending *lending);

/* ---- The peer's blocks ---- */

/*
 * This outlives its link for as long as a borrowed buffer does. Any thread may release a buffer;
 * every other call needs the channel's lock.
 */
struct borrowing {
	struct latch lock; /* guards the next four, and each import's `live` and `orphaned` */
	struct link_half *own;
	struct return_cursor returns;
	_Atomic uint32_t next_return; /* its index, for prefetching without the lock */
	size_t users;		      /* the link, and each live buffer */

	struct borrowed **by_id;
	size_t capacity;
	struct import_table imports;
};

/* NULL if there is no memory. */
struct borrowing *borrowing_open(struct link_half *own);

/* From here on nothing is written to `own`. */
void borrowing_close(struct borrowing *borrowing);

/* Unmap the segments that the peer said to forget, each when its last buffer is released. */
void borrowing_sweep(struct borrowing *borrowing);

/* The bytes of a loan, as its peer describes them. */
struct loan_extent {
	uint32_t id;
	uint64_t serial, offset, size;
};

/*
 * Check a loan, and make its buffer, which is not live yet: either start or abandon it. Returns 0,
 * -ENOENT with no sentence if the segment has not been announced, or -EBADMSG. If only the mapping
 * of the segment fails, `*out` is set too, so that the loan can be given back.
 */
int borrow(struct borrowing *borrowing, const struct loan_extent *extent,
	   struct shmbuf_buffer **out);
void borrow_start(struct shmbuf_buffer *buffer);

/* Without `give_back`, the loan stays as it was, for another try. */
void borrow_abandon(struct shmbuf_buffer *buffer, bool give_back);

#endif
