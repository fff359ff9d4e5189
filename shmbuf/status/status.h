/* The writing side of the status page. */
#ifndef SHMBUF_STATUS_STATUS_H
#define SHMBUF_STATUS_STATUS_H

#include "shmbuf/base/process.h"
#include "shmbuf/status/layout.h"

/* A zeroed, hidden record; a private one if the page is full. NULL if out of memory. */
struct status_record *status_claim(void);
void status_free(struct status_record *record);

/* 0 for a private record. */
uint32_t status_index(const struct status_record *record);

/* The release pairs with read_stable_records(), and orders the fields before the state. */
static inline void status_show(struct status_record *record, enum status_kind kind)
{
	uint32_t uses = atomic_load_explicit(&record->state, memory_order_relaxed) >> 8;

	atomic_store_explicit(&record->state, (uses + 1) << 8 | kind, memory_order_release);
}

/* The fence pairs with read_stable_records(), and orders the state before later changes. */
static inline void status_hide(struct status_record *record)
{
	status_show(record, STATUS_UNUSED);
	atomic_thread_fence(memory_order_release);
}

/*
 * Shows that a call sleeps on a queue. Keep one, zeroed, on the call's stack; begin it before each
 * sleep, and end it once, when the call stops waiting. A call that never sleeps pays one branch.
 * Threads may share a queue, and the process may fork in between. A handle needs no record: the
 * processes that have a queue are found by its descriptor, forked children included.
 */
struct status_wait {
	struct status_record *record;
	uint32_t fork_stamp;
};

/* `queue_fd` is the queue's memfd. `what` is SHMBUF_WAIT_MESSAGE or SHMBUF_WAIT_ROOM. */
void status_queue_wait_begin(struct status_wait *wait, int queue_fd, enum shmbuf_wait what);

static inline void status_wait_end(struct status_wait *wait)
{
	if (wait->record && !is_inherited(wait->fork_stamp))
		status_free(wait->record);
	wait->record = NULL;
}

/* In a forked child: say that it maps segments that it has no records of. */
void status_note_inherited(void);

/* The same for a stored entry or a queue, in any process. Opens the page, so that it is found. */
void status_note_unrecorded(void);

void status_count_copy(enum status_copy kind, uint64_t bytes);
uint64_t status_copied(enum status_copy kind);

#endif
