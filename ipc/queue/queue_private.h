/* What queue.c, put.c and get.c share, and what the Python module needs beyond the public calls. */
#ifndef IPC_QUEUE_QUEUE_PRIVATE_H
#define IPC_QUEUE_QUEUE_PRIVATE_H

#include <shmbuf/queue.h>

#include "ipc/common/spin.h"
#include "ipc/queue/item.h"
#include "ipc/queue/list.h"
#include "shmbuf/base/progress.h"
#include "shmbuf/status/status.h"

struct shmbuf_queue {
	struct arena *arena;
	struct root *root;
	struct queue_gpu gpu;
	struct spin_history spins;
	_Atomic pid_t consumer_thread; /* the last of this process to call get */
	_Atomic uint32_t upkeep_stamp; /* a forked child adds the task anew */
	struct progress_task upkeep;
	bool takes_any_size; /* whether a put may pass the budget, as passes_budget() decides */

	/*
	 * If set, a get stores `position << 32 | the meta's first word` here before it takes an
	 * item, and undoes that if it loses. So others can tell which item a dead consumer had.
	 */
	_Atomic uint64_t *claim;
};

/* One call's waiting. End `exported` before the call returns. */
struct queue_wait {
	struct deadline deadline;
	struct status_wait exported;
};

/* Call first in a put, get or wait. */
int queue_enter(struct shmbuf_queue *queue);

/* Reclaim what dead processes left, and give idle memory back: all of it, if `urgent`. */
void queue_upkeep(struct shmbuf_queue *queue, bool urgent);

/* Wait until the end's link is not `seen`. May return early. */
int queue_await_move(struct shmbuf_queue *queue, struct end *end, uint64_t seen,
		     struct queue_wait *wait);

/* Records "the queue is empty" or "full", `verdict`, and who last moved the end. */
int queue_fail_waiting(const struct shmbuf_queue *queue, const struct end *end, int code,
		       const char *verdict);

/* Whether a thread of this process other than the caller takes items. */
bool queue_has_consumer_thread(const struct shmbuf_queue *queue);

/* Wait until it has `most` items or fewer. @return 0, or -ETIMEDOUT. */
int queue_await_length(struct shmbuf_queue *queue, uint32_t most, double timeout);

/* Whether a consumer should copy what it has taken, as keeping it could starve the producers. */
bool queue_is_crowded(const struct shmbuf_queue *queue);

#endif
