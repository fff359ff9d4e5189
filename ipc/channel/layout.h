/*
 * The memory that the two ends of a link share. It has a half for each, and only that end writes
 * it, so a death at any point leaves nothing to repair. What the other half holds is never trusted:
 * it is copied, then checked. The file is sparse, and only the pages in use exist; but under
 * strict overcommit, where a page that is missing could raise SIGBUS, all that is mapped exists.
 * A change needs a new PROTOCOL_VERSION (control.h), and the same change in tests/faults/models.
 */
#ifndef IPC_CHANNEL_LAYOUT_H
#define IPC_CHANNEL_LAYOUT_H

#include <shmbuf/channel.h>

#include <stdatomic.h>

#define SLOT_SIZE 384
#define LATEST_SLOTS 3
#define LATEST_DONE_WORDS 1024
#define LOAN_BITS 20
#define MAX_LOANS (1U << LOAN_BITS)

/* The slots and loans that a link has without its extension. */
#define BASE_SLOTS SHMBUF_DEFAULT_SMALL_DEPTH
#define BASE_LOANS (1U << 14)

/* Processors fetch cache lines in pairs. */
#define OWN_LINES _Alignas(128)

/* A mapping is aligned only to this machine's page, so this needs padding, and not _Alignas. */
#define LARGEST_PAGE 65536
#define PAGE_PADDING(bytes) (LARGEST_PAGE - (bytes) % LARGEST_PAGE)

enum slot_flags {
	SLOT_WRAPS = 1 << 0,	 /* the next message is in slot 0 */
	SLOT_SPILLED = 1 << 1,	 /* `bytes` is a `struct spill`, lent as the first loan */
	SLOT_READ_ONLY = 1 << 2, /* the message went to several peers */
	SLOT_STRUCTURED = 1 << 3 /* its table ends with a structure */
};

struct slot_header {
	uint32_t done_token; /* if not 0, the message is whole once its done word holds this */
	uint32_t first_loan; /* the others follow through `next_loan` */
	uint32_t meta_size;
	uint32_t prefetch_offset; /* of the first tensor, in its segment */
	uint32_t count : 19;	  /* of tensors */
	uint32_t size : 9;	  /* of `bytes` */
	uint32_t flags : 4;
};

/* A message with one tensor and a short name fits the first cache line. */
struct slot {
	_Atomic uint32_t number; /* stored last: the queue's count of messages, with this one */
	struct slot_header header;
	uint64_t seq;
	uint8_t bytes[SLOT_SIZE - 32];
};

/* Where a table lies that is too large for its slot. */
struct spill {
	uint64_t serial, offset, size;
};

enum wake_reason {
	WAKE_FOR_MESSAGE,
	WAKE_FOR_ROOM,
	WAKE_REASONS
};

/* Five pairs of lines, the slots, and for each loan its `next_loan` and two `returns`. */
#define BYTES_BEFORE_DONE (5 * 128 + (LATEST_SLOTS + BASE_SLOTS) * SLOT_SIZE + BASE_LOANS * 20)
#define DONE_WORDS_SIZE ((LATEST_DONE_WORDS + SHMBUF_MAX_DEPTH) * 4)

struct link_half {
	/*
	 * Before it sleeps, this end makes a new request: a count, above the kinds of doorbell to
	 * ring. The other end copies it to its answer, and then rings. wait.c has the handshake.
	 */
	OWN_LINES _Atomic uint32_t wake_requests[WAKE_REASONS];
	_Atomic uint64_t room_from; /* no doorbell for room until this many have been taken */
	_Atomic uint32_t closed;    /* a hang-up without this is a death */
	_Atomic uint32_t depth;	    /* as the user set it, or 0 */
	_Atomic uint32_t gpu_failed;
	_Atomic uint32_t aborted; /* the hang-up to come is a death that this end chose */
	_Atomic uint32_t
		thread; /* if both ends are in one process: the last to connect or receive */
	_Atomic uint32_t heartbeat; /* after the hang-up: see drain.c */

	OWN_LINES _Atomic uint32_t wake_answers[WAKE_REASONS];
	OWN_LINES _Atomic uint64_t taken; /* messages read from the other half's queue */

	/* Latest mode, which ring.c describes. */
	OWN_LINES _Atomic uint64_t newest;
	OWN_LINES _Atomic uint64_t claimed;
	_Atomic uint64_t latest_taken[LATEST_SLOTS];
	OWN_LINES struct slot latest[LATEST_SLOTS];

	struct slot queue[BASE_SLOTS];
	uint32_t next_loan[BASE_LOANS];

	/* The other half's loans, in the order that they ended. See `struct return_cursor`. */
	_Atomic uint64_t returns[2 * BASE_LOANS];

	/* Written by this end's GPU streams, and so in pages of its own. */
	uint8_t before_done[PAGE_PADDING(BYTES_BEFORE_DONE)];
	_Atomic uint32_t done[LATEST_DONE_WORDS + SHMBUF_MAX_DEPTH];
	uint8_t after_done[PAGE_PADDING(DONE_WORDS_SIZE)];
};

/* The entries that lie past the ends of a half's arrays, under the same indices. */
struct link_extension {
	struct slot queue[SHMBUF_MAX_DEPTH];
	uint32_t next_loan[MAX_LOANS];
	_Atomic uint64_t returns[2 * MAX_LOANS];
};

/* By `enum link_side`. An end maps only the halves, until it meets an index past them. */
struct link_memory {
	struct link_half halves[2];
	struct link_extension extensions[2];
};

enum link_side {
	SIDE_CONNECTOR,
	SIDE_LISTENER,
};

#define HALVES_SIZE offsetof(struct link_memory, extensions)

_Static_assert(sizeof(struct slot) == SLOT_SIZE, "slots have a fixed size");
_Static_assert(offsetof(struct link_half, done) % LARGEST_PAGE == 0, "`done` starts a page");
_Static_assert(sizeof(struct link_half) % LARGEST_PAGE == 0, "and its last page is its own");
_Static_assert(SHMBUF_MAX_TENSORS < MAX_LOANS / 2, "the largest message can be lent");

/*
 * `returns` holds a ring of each power of two, and both ends move to a larger one after a loan
 * whose number does not fit. No loan is made again before its return is read, so the ring in use is
 * never full, and a release never waits.
 */
struct return_cursor {
	uint64_t count;
	uint32_t mask;
};

#define SMALLEST_RETURN_MASK 63

static inline size_t return_index(struct return_cursor cursor)
{
	uint32_t mask = cursor.mask | SMALLEST_RETURN_MASK;

	return mask + 1 + (cursor.count & mask);
}

enum return_flags {
	RETURN_IN_DOUBT =
		1 << LOAN_BITS,		/* a child that the borrower could not follow may read it */
	RETURN_PINNED = 2 << LOAN_BITS, /* the borrower has pinned its segment */
	RETURN_FLAGS = 3 << LOAN_BITS,
};

/* The count tells a new word from a stale one, and the top bit from one never written. */
static inline uint64_t return_word(struct return_cursor cursor, uint32_t flags, uint32_t loan)
{
	return (uint64_t)1 << 63 | cursor.count << (LOAN_BITS + 2) | flags | loan;
}

static inline void return_advance(struct return_cursor *cursor, uint32_t loan)
{
	cursor->count++;
	cursor->mask |= UINT32_MAX >> __builtin_clz(loan | 1);
}

static inline size_t queue_done_index(uint32_t slot_index)
{
	return LATEST_DONE_WORDS + slot_index;
}

/* Indexed by token, as the stream of a skipped message may write after its slot is reused. */
static inline size_t latest_done_index(uint32_t token)
{
	return token % LATEST_DONE_WORDS;
}

#endif
