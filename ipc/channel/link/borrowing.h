/*
 * A peer's segments, and the buffers that stand for its blocks. It outlives its link for as long as
 * any of those buffers does. They may be released from any thread; the link's user makes every
 * other call, one at a time.
 */
#ifndef IPC_CHANNEL_LINK_BORROWING_H
#define IPC_CHANNEL_LINK_BORROWING_H

#include "ipc/channel/link/layout.h"
#include "shmbuf/memory/buffer.h"

struct borrowing;

/* NULL if there is no memory. */
struct borrowing *borrowing_open(struct link_half *own, pid_t owner);

/* From here on nothing is written to `own`. */
void borrowing_close(struct borrowing *borrowing);

/* Takes `fd` on success. If it cannot be mapped, each message that uses it says why. */
int borrowing_add_segment(struct borrowing *borrowing, uint32_t serial,
			  const struct segment_identity *identity, int fd);
void borrowing_forget_segment(struct borrowing *borrowing, uint32_t serial);

/* Ask for the cache line that the next release will write. */
void borrowing_prefetch_return(const struct borrowing *borrowing);

/* The same for the line at `offset` in the segment that was used last. */
void borrowing_prefetch_data(const struct borrowing *borrowing, uint32_t offset);

/* The bytes of a loan, as its peer describes them. */
struct loan_terms {
	uint32_t id;
	uint64_t serial, offset, size;
};

/*
 * Check a loan, and make its buffer, which is not live yet: either start or abandon it. Returns 0,
 * -ENOENT with no sentence if the segment has not been announced, or -EBADMSG. If only the mapping
 * of the segment fails, `*out` is set too, so that the loan can be given back.
 */
int borrow(struct borrowing *borrowing, const struct loan_terms *terms, struct shmbuf_buffer **out);
void borrow_start(struct shmbuf_buffer *buffer);

/* Without `give_back`, the loan stays as it was, for another try. */
void borrow_abandon(struct shmbuf_buffer *buffer, bool give_back);

#endif
