/* The records that gpu_loans.c and gpu_borrow.c share, in the arena and in this process. */
#ifndef IPC_QUEUE_GPU_STATE_H
#define IPC_QUEUE_GPU_STATE_H

#include "ipc/queue/gpu_loans.h"
#include "shmbuf/memory/lender.h"

#define MAILBOXES 256

/* What a ticket needs of its segment. */
enum need {
	NEED_NOTHING,
	NEED_COUNTING, /* a consumer has mapped it */
	NEED_DESCRIPTOR,
};

struct ticket {
	_Atomic uint64_t token; /* unique to the loan; 0 once the ticket has been freed */
	uint64_t lender;	/* the lease that it goes back to */
	uint64_t segment, offset;
	uint32_t mailbox;
	_Atomic uint32_t need;
};

/*
 * A row is free, or a producer's lease has it and may write tickets for it, or it is closed, with
 * OWNER_QUEUE. A closed row's tickets only dwindle, and any process may take it to clear it.
 */
struct mailbox_row {
	_Atomic uint64_t owner;
	_Atomic uint64_t segment; /* the id of the one in the mailbox, or 0 */
	_Atomic uint64_t size;	  /* which counts until no consumer has it either */
	_Atomic uint64_t device;  /* a digest of its UUID */
};

struct gpu_export {
	uint32_t serial; /* of the segment; 0 if this process does not have the row */
	uint32_t used_at;
	size_t loans;
};

struct gpu_loan {
	struct shmbuf_buffer *buffer;
	struct arena_block ticket;
	uint64_t token;
	struct gpu_export *export;
	struct gpu_loan *next;
};

struct gpu_import {
	_Atomic uint32_t refs; /* the state's, and one for each buffer */
	struct segment *segment;
};

/* What one process has lent and mapped. */
struct gpu_state {
	struct lender lender;
	struct lease *lease;
	struct mailbox_row *rows;

	pthread_mutex_t lock; /* guards the rest; not held while allocating from a pool */
	uint32_t loans_made;
	struct gpu_loan *loans; /* whose items have been queued */
	struct gpu_export exports[MAILBOXES];
	struct gpu_import *imports[MAILBOXES];
};

static inline struct ticket *ticket_in(const struct arena_block *block)
{
	return (struct ticket *)block->data;
}

/* This process's, made on first use. */
int gpu_state_open(struct queue_gpu *gpu, struct lease *lease, struct gpu_state **out);

void gpu_import_unref(struct gpu_import *import);

#endif
