/*
 * The loans of links that have ended. A peer that closed its end may still hold blocks, and one
 * that outlives a closed sender may still take messages. Their returns go on through the link's
 * memory, so a connection costs nothing once its blocks are released.
 *
 * No socket is kept to report that such a peer has died, since short connections would use up the
 * descriptors. It counts as gone when its pid is, or its heartbeat stops. A wrong guess is safe:
 * the blocks are then in doubt, and never reused.
 */
#include "cudadrv/completion.h"
#include "ipc/channel/loans.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/progress.h"
#include "shmbuf/memory/lender.h"

#include <signal.h>
#include <unistd.h>

#define POLL_NS (400 * NS_PER_MS)
#define SHRINK_EVERY_NS (10 * NS_PER_S)
#define SILENCE_NS (3 * NS_PER_S)

/* Taken after a channel's lock, and before a pool's. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, loans) draining;
static int64_t next_shrink_ns;

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static struct progress_task task;

ON_FORK_CHILD(forget_ended_links)
{
	lock = start_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	LIST_INIT(&draining);
	next_shrink_ns = 0;
	task.slot = 0;
}

static bool peer_is_gone(struct loans *loans)
{
	uint32_t beat = loans->other->heartbeat;
	int64_t now = coarse_now_ns();

	if (beat != loans->drain.beat || !loans->drain.beat_ns) {
		loans->drain.beat = beat;
		loans->drain.beat_ns = now;
	}
	return now - loans->drain.beat_ns > SILENCE_NS ||
	       (loans->drain.pid && kill(loans->drain.pid, 0) && errno == ESRCH);
}

/* The peer's state is read first, so that all that it returned before that is seen. */
static void reclaim(struct loans *loans)
{
	if (!lending_has_loans(loans))
		return;

	bool gone = peer_is_gone(loans);
	bool done_taking = loans->other->closed || loans->other->aborted;
	bool sound = lending_reclaim(loans);

	if (sound && done_taking && !loans->drain.cancelled) {
		lending_cancel_untaken(loans);
		loans->drain.cancelled = true;
	}
	if (gone || !sound || !lending_is_wanted(loans))
		lending_give_up(loans);
}

static void poll_loans(struct loans *loans)
{
	bool may_return_more = borrowing_has_users(loans);

	/* Otherwise two ends that each miss a return would keep each other waiting for ever. */
	if (may_return_more)
		loans->own->heartbeat++;
	reclaim(loans);
	if (!lending_has_loans(loans) && !may_return_more) {
		LIST_REMOVE(loans, drain.entry);
		loans_free(loans);
	}
}

static void poll_all(void)
{
	pthread_mutex_lock(&lock);
	for (struct loans *loans = LIST_FIRST(&draining), *next; loans; loans = next) {
		next = LIST_NEXT(loans, drain.entry);
		poll_loans(loans);
	}
	if (!LIST_EMPTY(&draining))
		progress_schedule(&task, POLL_NS);
	pthread_mutex_unlock(&lock);
}

static void run_task(struct progress_task *unused)
{
	(void)unused;
	poll_all();
}

static void reclaim_all(struct lender *unused)
{
	(void)unused;
	poll_all();
}

static uint64_t list_holders(struct lender *unused, const struct shmbuf_pool *pool, FILE *text)
{
	struct loans *loans;
	uint64_t own_bytes = 0;

	(void)unused;
	pthread_mutex_lock(&lock);
	LIST_FOREACH(loans, &draining, drain.entry) {
		struct lent_bytes lent = lending_bytes(loans, pool);

		if (lent.all)
			fprintf(text, ", %s with pid %d, from a closed link",
				format_size(lent.all).text, loans->drain.pid);
		own_bytes += loans->drain.pid == getpid() ? lent.without_handles : 0;
	}
	pthread_mutex_unlock(&lock);
	return own_bytes;
}

int drain_start(void)
{
	static struct lender lender = { .reclaim = reclaim_all, .list_holders = list_holders };
	int err = 0;

	pthread_mutex_lock(&start_lock);
	if (!task.slot) {
		task.run = run_task;
		err = progress_add(&task, -1);
		if (!err)
			lender_add(&lender);
	}
	pthread_mutex_unlock(&start_lock);
	return err;
}

/*
 * A process that closes with a few small blocks out often exits next, and then nobody could free
 * the rest of their segments. One that goes on connecting would pay a new segment each time, so
 * this is done seldom.
 */
static void shrink_segments(struct loans *loans)
{
	int64_t now = coarse_now_ns();

	if (!lending_has_loans(loans) || now < next_shrink_ns)
		return;
	next_shrink_ns = now + SHRINK_EVERY_NS;
	for (uint32_t id = 1; id < loans->lending.capacity; id++)
		if (loans->lending.loans[id].block)
			block_shrink_segment(loans->lending.loans[id].block);
}

void drain_add(struct loans *loans, pid_t peer)
{
	export_table_finish(&loans->lending.exports);
	completion_area_close(loans->done_area);
	loans->done_area = NULL;
	loans->drain.pid = peer;
	pthread_mutex_lock(&lock);
	if (LIST_EMPTY(&draining))
		progress_schedule(&task, POLL_NS);
	LIST_INSERT_HEAD(&draining, loans, drain.entry);
	poll_loans(loans);
	if ((loans->own->closed || loans->own->aborted) && peer != getpid())
		shrink_segments(loans);
	pthread_mutex_unlock(&lock);
}

void drain_detach(struct loans *loans)
{
	pthread_mutex_lock(&lock);
	borrowing_close(loans);
	poll_loans(loans);
	pthread_mutex_unlock(&lock);
}
