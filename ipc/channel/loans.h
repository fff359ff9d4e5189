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

struct loan {
	struct shmbuf_buffer *block; /* NULL if it is not out */
	uint64_t stamp;		     /* of its message: a latest-mode stamp, or QUEUE_STAMP() */
	uint32_t next;		     /* in that message, or among the unused */
};

/* Of the queue's `number`-th message. */
#define QUEUE_STAMP(number) ((uint64_t)1 << 63 | (number))

/* The blocks that the peer has. Loan 0 is never used. */
struct lending {
	struct loan *loans;
	uint32_t capacity;
	uint32_t first_unused, unused_count;
	struct return_cursor returns;
	struct export_table exports;
	struct {
		uint64_t stamp; /* 0 once its message has been taken or skipped */
		uint32_t first_loan;
	} latest[LATEST_SLOTS];
};

/* The peer's blocks. Any thread may release one. */
struct borrowing {
	struct latch lock; /* guards the next three, and each import's `live` and `orphaned` */
	struct return_cursor returns;
	_Atomic uint32_t next_return; /* its index, for prefetching without the lock */
	size_t users;		      /* the link, and each live buffer */

	struct borrowed **by_id;
	size_t capacity;
	struct import_table imports;
};

/*
 * A link's memory, and the loans that cross it each way. It outlives the link until they have all
 * ended. The channel's lock guards it; but after drain_add(), `lending` is drain.c's.
 */
struct loans {
	struct link_half *own;
	const struct link_half *other;
	struct link_extension *own_extension; /* both NULL until loans_extend() */
	const struct link_extension *other_extension;
	bool extensible; /* the file has the extensions */
	struct lending lending;
	struct borrowing borrowing;

	struct link_memory *memory, *extended; /* mappings of the halves, and of everything */
	struct completion_area *done_area;     /* `own->done`, once a GPU writes it */
	struct {
		pid_t pid;
		bool cancelled; /* the loans of the messages that the peer never took */
		uint32_t beat;
		int64_t beat_ns; /* when the peer's heartbeat last changed */
		LIST_ENTRY(loans) entry;
	} drain;
};

/* `LINK_ENTRY(loans, own, queue, index)` points into a half, or into its extension. */
#define LINK_ENTRY(loans, half, array, index)                                                      \
	(likely((index) < ARRAY_SIZE((loans)->half->array))                                        \
		 ? &(loans)->half->array[index]                                                    \
		 : &(loans)->half##_extension->array[index])

/* Map the link's memfd. `*id` is its inode. */
int loans_open(int fd, enum link_side side, uint64_t *id, struct loans **out);
void loans_free(struct loans *loans);

/* Map the extensions, unless they are mapped. Returns 0 or -ENOMEM. */
int loans_extend(struct loans *loans);

/* ---- After the link has ended: drain.c ---- */

/* Call before opening a link, with no channel locked. */
int drain_start(void);

/* The link's socket has closed. `peer` may be 0. */
void drain_add(struct loans *loans, pid_t peer);

/* Drop the link's reference. Call after drain_add(). */
void drain_detach(struct loans *loans);

/* ---- Lending ---- */

/* Make sure that the peer knows the blocks' segments, and that lending them cannot fail. */
int lending_prepare(struct loans *loans, int socket, struct shmbuf_buffer *const *blocks,
		    size_t count);

/* Write the chain of loans that the blocks will have, and return its first. */
uint32_t lending_write_chain(struct loans *loans, size_t count);

/* Begin those loans. This is apart so that it can follow the post, and not delay it. */
void lending_begin(struct loans *loans, struct shmbuf_buffer *const *blocks, size_t count,
		   uint64_t stamp);

/* End the loans of a latest-mode message that was skipped. */
void lending_cancel(struct loans *loans, uint32_t first, uint64_t stamp);

/* End the loans of every message that has not been taken, once the peer will take no more. */
void lending_cancel_untaken(struct loans *loans);

/* End the loans that the peer has returned. False if it returned one that it did not have. */
bool lending_reclaim(struct loans *loans);

/* End whatever is still out, as in doubt. */
void lending_give_up(struct loans *loans);

/* Whether any block that is out is one that its pool could use again. */
bool lending_is_wanted(const struct loans *loans);

static inline bool lending_has_loans(const struct loans *loans)
{
	return loans->lending.unused_count + 1 < loans->lending.capacity;
}

struct lent_bytes {
	uint64_t all, without_handles;
};

struct lent_bytes lending_bytes(const struct loans *loans, const struct shmbuf_pool *pool);

/* ---- Borrowing ---- */

/* The link borrows no more. Each segment is unmapped when its last buffer is released. */
void borrowing_close(struct loans *loans);
bool borrowing_has_users(struct loans *loans);

/* The same for the segments that the peer said to forget. */
void borrowing_sweep(struct loans *loans);

/* The bytes of a loan, as its peer describes them. */
struct loan_extent {
	uint32_t id;
	uint64_t serial, offset, size;
};

/*
 * Check a loan, and make its buffer, which is not live yet: either start or abandon it. Returns 0,
 * -ENOENT with no error text if the segment has not been announced, -ENOMEM or -EBADMSG. If only
 * the mapping of the segment fails, `*out` is set too, so that the loan can be given back.
 */
int borrow(struct loans *loans, const struct loan_extent *extent, struct shmbuf_buffer **out);
void borrow_start(struct shmbuf_buffer *buffer);

/* Without `give_back`, the loan stays as it was, for another try. */
void borrow_abandon(struct shmbuf_buffer *buffer, bool give_back);

#endif
