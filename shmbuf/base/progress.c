/* The progress thread: its tasks, their timers, and its sleep in io_uring or epoll. */
#include "shmbuf/base/progress.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/latch.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/uring.h"
#include "shmbuf/base/util.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define NEVER INT64_MAX
#define BATCH 64
#define LONGEST_SLEEP_NS (3600 * NS_PER_S)
#define RETRY_NS (10 * NS_PER_MS) /* after the kernel has refused to watch a descriptor */
#define NO_SLOT UINT64_MAX	  /* the user data of a cancellation */

struct slot {
	struct progress_task *task; /* NULL once removed; the slot is free if it is not armed */
	int fd;
	int64_t due_ns;
	bool armed; /* the kernel will report `fd` once */
	bool cancelled, backing_off;
};

/* Nothing else is locked while `lock` is held. Slot 0 is the wake-up descriptor's. */
static struct progress {
	pthread_mutex_t lock;
	pthread_cond_t task_done;
	struct slot *slots;
	size_t count, capacity;
	struct progress_task *running;
	int64_t asleep_until_ns; /* 0 while the thread is awake, or has been woken */
	int wake_fd, epoll_fd;	 /* `epoll_fd` is -1 with io_uring */
	struct io_uring ring;
} progress = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER };

/* Held while a task runs, so that a child never inherits one that is half done. */
static pthread_mutex_t run_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool is_progress_thread;

static void before_fork(void)
{
	pthread_mutex_lock(&run_lock);
}

static void after_fork_in_parent(void)
{
	pthread_mutex_unlock(&run_lock);
}

static void after_fork_in_child(void)
{
	free(progress.slots);
	progress = (struct progress){ PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER };
	pthread_mutex_unlock(&run_lock);
}

/* Registered late, and so run first: tasks call fork_block(), which the earlier handlers hold. */
__attribute__((constructor(103))) static void register_fork_handlers(void)
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

bool on_progress_thread(void)
{
	return is_progress_thread;
}

bool progress_uses_io_uring(void)
{
	return progress.epoll_fd < 0;
}

/* ---- The two ways to sleep ---- */

static struct io_uring_sqe *next_request(void)
{
	if (!io_uring_sq_space_left(&progress.ring))
		io_uring_submit(&progress.ring);
	return io_uring_get_sqe(&progress.ring);
}

static bool arm(size_t index, int fd)
{
	if (!progress_uses_io_uring()) {
		struct epoll_event event = { EPOLLIN | EPOLLONESHOT, { .u64 = index } };

		return !epoll_ctl(progress.epoll_fd, EPOLL_CTL_MOD, fd, &event) ||
		       !epoll_ctl(progress.epoll_fd, EPOLL_CTL_ADD, fd, &event);
	}

	struct io_uring_sqe *request = next_request();

	if (!request)
		return false;
	io_uring_prep_poll_add(request, fd, POLLIN);
	request->user_data = index;
	return true;
}

/* The request then completes, which frees its slot. */
static bool cancel(size_t index)
{
	struct io_uring_sqe *request = next_request();

	if (!request)
		return false;
	io_uring_prep_rw(IORING_OP_POLL_REMOVE, request, -1, (void *)index, 0, 0);
	request->user_data = NO_SLOT;
	return true;
}

/* Called without the lock. Returns the number of `ready` slots, or -1 if it could not sleep. */
static int sleep_for(int64_t ns, uint64_t ready[BATCH])
{
	int count = 0;

	if (!progress_uses_io_uring()) {
		struct epoll_event events[BATCH];
		int found = epoll_wait(progress.epoll_fd, events, BATCH,
				       (int)div_round_up(ns, NS_PER_MS));

		for (; count < found; count++)
			ready[count] = events[count].data.u64;
		return found < 0 && errno != EINTR ? -1 : count;
	}

	struct __kernel_timespec limit = { ns / NS_PER_S, ns % NS_PER_S };
	struct io_uring_cqe *completion;
	int err = io_uring_wait_cqe_timeout(&progress.ring, &completion, &limit);

	if (err && err != -ETIME && err != -EINTR)
		return -1;
	while (count < BATCH && !io_uring_peek_cqe(&progress.ring, &completion)) {
		if (completion->user_data != NO_SLOT)
			ready[count++] = completion->user_data;
		io_uring_cqe_seen(&progress.ring, completion);
	}
	return count;
}

/* ---- The thread ---- */

/* Returns when the next task is due. A descriptor is submitted before the lock lets it close. */
static int64_t arm_all(int64_t now)
{
	int64_t next_ns = NEVER;

	for (size_t index = 0; index < progress.count; index++) {
		struct slot *slot = &progress.slots[index];

		if (!slot->task && slot->armed && !slot->cancelled)
			slot->cancelled = cancel(index);
		if (!slot->task)
			continue;
		if (slot->fd >= 0 && !slot->armed && !slot->backing_off) {
			slot->armed = arm(index, slot->fd);
			if (!slot->armed)
				slot->due_ns = MIN(slot->due_ns, now + RETRY_NS);
		}
		next_ns = MIN(next_ns, slot->due_ns);
	}
	if (progress_uses_io_uring() && io_uring_submit(&progress.ring) < 0)
		next_ns = MIN(next_ns, now + RETRY_NS);
	return next_ns;
}

/* Called with the lock, which it drops meanwhile. */
static void run_task(size_t index)
{
	pthread_mutex_unlock(&progress.lock);
	pthread_mutex_lock(&run_lock);
	pthread_mutex_lock(&progress.lock);

	struct slot *slot = &progress.slots[index];
	struct progress_task *task = progress.running = slot->task;

	slot->due_ns = NEVER;
	slot->backing_off = false;
	pthread_mutex_unlock(&progress.lock);
	if (task)
		task->run(task);
	pthread_mutex_unlock(&run_lock);
	pthread_mutex_lock(&progress.lock);
	progress.running = NULL;
	pthread_cond_broadcast(&progress.task_done);
}

static void *run_tasks(void *unused)
{
	is_progress_thread = true;
	pthread_mutex_lock(&progress.lock);
	for (;;) {
		uint64_t ready[BATCH];
		int64_t now = now_ns(), next_ns = arm_all(now);

		progress.asleep_until_ns = next_ns;
		pthread_mutex_unlock(&progress.lock);

		int count = sleep_for(MIN(MAX(next_ns - now, 0), LONGEST_SLEEP_NS), ready);

		/* A seccomp filter may have come since the start. Polling still gets the work done.
		 */
		if (count < 0)
			nanosleep(&(struct timespec){ .tv_nsec = RETRY_NS }, NULL);
		pthread_mutex_lock(&progress.lock);
		progress.asleep_until_ns = 0;
		for (size_t index = 0; count < 0 && index < progress.count; index++)
			if (progress.slots[index].fd >= 0)
				progress.slots[index].due_ns = 0;
		for (int i = 0; i < count; i++) {
			progress.slots[ready[i]].armed = false;
			progress.slots[ready[i]].due_ns = 0;
		}
		now = now_ns();
		for (size_t index = 0; index < progress.count; index++)
			if (progress.slots[index].task && progress.slots[index].due_ns <= now)
				run_task(index);
	}
	return unused;
}

static void wake_thread(void)
{
	if (progress.asleep_until_ns && !fd_was_taken(progress.wake_fd))
		eventfd_write(progress.wake_fd, 1);
	progress.asleep_until_ns = 0;
}

static void clear_wake_fd(struct progress_task *task)
{
	if (fd_was_taken(progress.wake_fd))
		progress_back_off(task, LONGEST_SLEEP_NS);
	else
		eventfd_read(progress.wake_fd, &(eventfd_t){ 0 });
}

/* ---- Tasks ---- */

static int take_slot(struct progress_task *task, int fd)
{
	size_t index = 0;

	while (index < progress.count &&
	       (progress.slots[index].task || progress.slots[index].armed))
		index++;
	if (index == progress.capacity) {
		struct slot *slots = reallocarray(progress.slots, 2 * index + 8, sizeof(*slots));

		if (!slots)
			return fail_alloc();
		progress.slots = slots;
		progress.capacity = 2 * index + 8;
	}
	progress.slots[index] = (struct slot){ .task = task, .fd = fd, .due_ns = NEVER };
	progress.count = MAX(progress.count, index + 1);
	task->slot = index;
	return 0;
}

static int start(void)
{
	static struct progress_task wake_task = { .run = clear_wake_fd };
	bool has_ring = !uring_open(&progress.ring, BATCH);
	int err = 0;

	progress.wake_fd = progress.epoll_fd = -1;
	if (!has_ring)
		progress.epoll_fd = OWNED_FD(epoll_create1(EPOLL_CLOEXEC));
	if (has_ring || progress.epoll_fd >= 0)
		progress.wake_fd = OWNED_FD(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (progress.wake_fd < 0)
		err = fail_errno("cannot make the progress thread's descriptors");
	if (!err)
		err = take_slot(&wake_task, progress.wake_fd);
	latch_prepare();
	if (!err && !thread_start("shmbuf-progress", run_tasks, NULL))
		err = fail(ENOMEM, "cannot start the progress thread: out of threads or memory");
	if (!err)
		return 0;
	progress.count = 0;
	fd_close(progress.wake_fd);
	fd_close(progress.epoll_fd);
	if (has_ring)
		uring_close(&progress.ring);
	return err;
}

int progress_add(struct progress_task *task, int fd)
{
	fork_block();
	pthread_mutex_lock(&progress.lock);

	int err = progress.count ? 0 : start();

	if (!err)
		err = take_slot(task, fd);
	if (!err && fd >= 0)
		wake_thread();
	pthread_mutex_unlock(&progress.lock);
	fork_unblock();
	return err;
}

/* A task that a child inherited has a stale slot number. */
static struct slot *slot_of(const struct progress_task *task)
{
	bool added = task->slot < progress.count && progress.slots[task->slot].task == task;

	return added ? &progress.slots[task->slot] : NULL;
}

void progress_remove(struct progress_task *task)
{
	pthread_mutex_lock(&progress.lock);

	struct slot *slot = slot_of(task);

	if (slot) {
		slot->task = NULL;
		task->slot = 0;
	}
	if (slot && slot->armed && !progress_uses_io_uring()) {
		epoll_ctl(progress.epoll_fd, EPOLL_CTL_DEL, slot->fd, NULL);
		slot->armed = false;
	}
	/* io_uring keeps the file open until the thread has cancelled its request. */
	if (slot && slot->armed)
		wake_thread();
	while (progress.running == task && !is_progress_thread)
		pthread_cond_wait(&progress.task_done, &progress.lock);
	pthread_mutex_unlock(&progress.lock);
}

static void schedule(struct progress_task *task, int64_t ns, bool back_off)
{
	int64_t due_ns = now_ns() + ns;

	pthread_mutex_lock(&progress.lock);

	struct slot *slot = slot_of(task);

	if (slot && (back_off || due_ns < slot->due_ns)) {
		slot->due_ns = due_ns;
		slot->backing_off |= back_off;
		if (due_ns < progress.asleep_until_ns)
			wake_thread();
	}
	pthread_mutex_unlock(&progress.lock);
}

void progress_schedule(struct progress_task *task, int64_t ns)
{
	schedule(task, ns, false);
}

void progress_watch(struct progress_task *task, int fd, int64_t ns)
{
	pthread_mutex_lock(&progress.lock);
	progress.slots[task->slot].fd = fd;
	progress.slots[task->slot].backing_off = true;
	pthread_mutex_unlock(&progress.lock);
	schedule(task, ns, false);
}

void progress_back_off(struct progress_task *task, int64_t ns)
{
	schedule(task, ns, true);
}
