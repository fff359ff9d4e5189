/*
 * Asynchronous calls. The group's thread runs collective work in order, and serves receives while
 * it has none. A thread that has to wait for work runs it itself if that has not begun, which saves
 * two switches of threads.
 */
#include "ipc/group/binding.h"
#include "ipc/group/group_private.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/threads.h"

#include <stdlib.h>
#include <string.h>

#define FULL_SPIN_NS (100 * NS_PER_US)
#define FULL_SPIN_EVERY 16
#define YIELDS 4

/* The sockets are polled between sleeps. */
#define LONGEST_SLEEP_NS (50 * NS_PER_MS)

/* Pairs with eventcount_sleep(): either this sees the sleeper, or its futex sees the count. */
void eventcount_signal(struct eventcount *events)
{
	events->count++;
	if (events->sleepers)
		futex_wake_all(&events->count);
}

static void eventcount_sleep(struct eventcount *events, uint32_t seen, int64_t ns)
{
	events->sleepers++;
	futex_wait(&events->count, seen, ns);
	events->sleepers--;
}

void work_finish(struct shmbuf_work *work, int result)
{
	work->result = result;
	if (result < 0) {
		work->lost = shmbuf_last_lost_rank();
		work->sentence = strdup(shmbuf_last_error());
	}
	work->done = true;
}

void group_wake_thread(struct shmbuf_group *group)
{
	eventcount_signal(&group->started);
	if (group->thread_serves)
		eventcount_signal(&group->control->doorbell);
}

/*
 * Run the oldest work, unless another thread is running some. Returns whether it did. Once `last`
 * is done it runs none, since later work may need a peer that waits for this thread to go on.
 */
static bool run_next(struct shmbuf_group *group, const struct shmbuf_work *last, int *result)
{
	group_lock(group);

	/* In this order: a runner sets `done` before it clears `runner`. */
	bool may_run = !group->runner && !(last && last->done);
	struct shmbuf_work *work = may_run ? TAILQ_FIRST(&group->queued) : NULL;

	if (work) {
		TAILQ_REMOVE(&group->queued, work, entry);
		group->runner = __builtin_thread_pointer();
	}
	group_unlock(group);
	if (!work)
		return false;
	*result = work->run(group, work->context);
	work_finish(work, *result);
	group->runner = NULL;
	group->unfinished--;
	eventcount_signal(&group->finished);
	return true;
}

/* A failure to read a socket shows when a receive needs what is in it. */
static void sleep_on_doorbell(struct shmbuf_group *group, uint32_t seen, int64_t ns)
{
	eventcount_sleep(&group->control->doorbell, seen, ns);
	if (group->control->doorbell.count == seen)
		group_read_sockets(group, NULL, 0, 0);
}

static bool has_receives(struct shmbuf_group *group)
{
	group_lock(group);

	bool any = !TAILQ_EMPTY(&group->receives);

	group_unlock(group);
	return any;
}

static void *run_thread(void *context)
{
	struct shmbuf_group *group = context;

	/* On waking, it then leaves the CPU to the caller, which may be about to wait. */
	if (sched_getscheduler(0) == SCHED_OTHER)
		sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){ 0 });
	for (int result;;) {
		uint32_t started = group->started.count, rung = group->control->doorbell.count;
		bool stops = group->thread_stops;

		group_serve_receives(group);
		if (run_next(group, NULL, &result))
			continue;
		if (stops)
			break;
		if (!has_receives(group)) {
			eventcount_sleep(&group->started, started, -1);
			continue;
		}
		/* Pairs with group_wake_thread(): either that sees this, or this sees its count. */
		group->thread_serves = true;
		if (group->started.count == started)
			sleep_on_doorbell(group, rung, LONGEST_SLEEP_NS);
		group->thread_serves = false;
	}
	group->has_thread = false;
	futex_wake_all(&group->has_thread);
	return NULL;
}

int group_start_thread(struct shmbuf_group *group)
{
	if (group->has_thread)
		return 0;
	group->has_thread = thread_start("shmbuf-group", run_thread, group);
	return group->has_thread
		       ? 0
		       : fail(EAGAIN, "cannot start a thread for the group '%s'", group->name);
}

void group_stop_thread(struct shmbuf_group *group)
{
	group->thread_stops = true;
	group_wake_thread(group);
	while (group->has_thread)
		futex_wait(&group->has_thread, true, -1);
}

int shmbuf_group_start(struct shmbuf_group *group,
		       int (*run)(struct shmbuf_group *group, void *context), void *context,
		       struct shmbuf_work **out)
{
	int err = run ? group_check_open(group) : fail(EINVAL, "the function to run is NULL");

	if (err)
		return err;

	struct shmbuf_work *work = malloc(sizeof(*work));

	if (!work)
		return fail_alloc();
	*work = (struct shmbuf_work){
		.group = group, .fork_stamp = group->fork_stamp, .run = run, .context = context
	};
	group_lock(group);
	err = group_start_thread(group);
	if (!err) {
		TAILQ_INSERT_TAIL(&group->queued, work, entry);
		group->unfinished++;
	}
	group_unlock(group);
	if (err) {
		free(work);
		return err;
	}
	group_wake_thread(group);
	*out = work;
	return 0;
}

/*
 * Wait for `work`, or with NULL for all. It does not spin, since the thread that it waits for may
 * need this CPU. Work that it runs itself could outlast a timeout, so it then runs none.
 */
static int await_collective(struct shmbuf_group *group, const struct shmbuf_work *work,
			    double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	int err = 0;

	for (int result = 0; !err;) {
		uint32_t seen = group->finished.count;

		if (work ? work->done : !group->unfinished)
			break;
		if (timeout < 0 && run_next(group, work, &result)) {
			err = result == -EINTR ? result : 0;
			continue;
		}

		int64_t slice = deadline_slice_ns(&deadline);

		if (!slice) {
			err = -ETIMEDOUT;
			break;
		}
		eventcount_sleep(&group->finished, seen, slice);
		if (group->finished.count == seen) {
			group_stamp_wait(group);
			err = check_interrupt();
		}
	}
	/* The group's thread may have gone to sleep while this one ran work. */
	if (group->unfinished)
		group_wake_thread(group);
	return err;
}

int group_await_work(struct shmbuf_group *group)
{
	return await_collective(group, NULL, SHMBUF_FOREVER);
}

static bool doorbell_rings_soon(struct shmbuf_group *group, uint32_t seen)
{
	const struct eventcount *doorbell = &group->control->doorbell;

	if (group->oversubscribed) {
		for (int i = 0; i < YIELDS && doorbell->count == seen; i++)
			sched_yield();
		return doorbell->count != seen;
	}

	struct spin spin = spin_begin(&group->receive_spins, FULL_SPIN_NS, FULL_SPIN_EVERY);

	while (doorbell->count == seen)
		if (!spin_continue(&spin, 1))
			return false;
	spin_succeeded(&spin);
	return true;
}

int work_await_receive(struct shmbuf_work *work, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	struct shmbuf_group *group = work->group;

	for (int64_t start_ns = 0, checked_ns = 0;;) {
		uint32_t seen = group->control->doorbell.count;

		group_serve_receives(group);
		if (work->done)
			return 0;

		int64_t slice = deadline_slice_ns(&deadline);

		if (!slice)
			return -ETIMEDOUT;
		if (!start_ns && doorbell_rings_soon(group, seen))
			continue;

		/* Sleeps double, so that a short timeout of the receive's own is kept too. */
		int64_t now = now_ns();

		if (!start_ns)
			start_ns = checked_ns = now - NS_PER_MS;
		sleep_on_doorbell(group, seen, MIN(MIN(now - start_ns, LONGEST_SLEEP_NS), slice));
		/* Tensors for other receives may keep the doorbell ringing. */
		if (group->control->doorbell.count != seen && now - checked_ns < LONGEST_SLEEP_NS)
			continue;
		checked_ns = now;
		group_stamp_wait(group);

		int err = check_interrupt();

		if (err)
			return err;
	}
}

bool work_has_ended(const struct shmbuf_work *work)
{
	return work->done || is_inherited(work->fork_stamp);
}

bool shmbuf_work_is_done(struct shmbuf_work *work)
{
	/* The group's thread may be held up in a collective call. */
	if (!work_has_ended(work) && !work->run)
		group_serve_receives(work->group);
	return work_has_ended(work);
}

int shmbuf_work_wait(struct shmbuf_work *work, double timeout)
{
	int err = 0;

	if (!work->done && is_inherited(work->fork_stamp))
		return fail(EBADF, "the call was started by the parent process");
	if (!work->done)
		err = work->run ? await_collective(work->group, work, timeout)
				: work_await_receive(work, timeout);
	if (err == -EINTR)
		return err;
	if (!work->done)
		return fail(ETIMEDOUT, "timed out after %g s: the call is still running", timeout);
	if (work->result < 0) {
		set_last_lost_rank(work->lost);
		error_record("%s", work->sentence ? work->sentence : strerror(-work->result));
	}
	return work->result;
}

void shmbuf_work_release(struct shmbuf_work *work)
{
	if (work)
		free(work->sentence);
	free(work);
}
