/*
 * The progress thread does the work that must not wait for the program's next call. Each process
 * has one, started by the first progress_add(), and a forked child starts with none and no tasks.
 * It owns the process's io_uring, so no request is ever left armed on one of the program's threads.
 *
 * Tasks run one at a time, and never during a fork. A task may take locks, but waits for nothing
 * else, and calls neither CUDA nor the program. It must tolerate being run for no reason.
 */
#ifndef SHMBUF_BASE_PROGRESS_H
#define SHMBUF_BASE_PROGRESS_H

#include "shmbuf/base/deadline.h"

#include <stddef.h>

/* Set `run`, and zero the rest, which is progress.c's. */
struct progress_task {
	void (*run)(struct progress_task *task);
	size_t slot; /* 0 unless it has been added */
};

/* Run `task` whenever `fd`, which may be -1, is readable, and when it is scheduled. */
int progress_add(struct progress_task *task, int fd);

/*
 * Give a descriptor to a task that was added with none. It is watched from the task's next run,
 * which is within `ns`. This cannot fail.
 */
void progress_watch(struct progress_task *task, int fd, int64_t ns);

/*
 * On return the task is not running, unless it is the caller, and its descriptor may be closed.
 * Hold no lock that it takes. Does nothing for a task that has not been added.
 */
void progress_remove(struct progress_task *task);

/* Have it run once, within `ns`. Any locks may be held. */
void progress_schedule(struct progress_task *task, int64_t ns);

/* For a task that cannot read its descriptor now: run it again in `ns`, and not before. */
void progress_back_off(struct progress_task *task, int64_t ns);

bool on_progress_thread(void);

/* Whether the thread sleeps in io_uring. It uses epoll where that is denied. */
bool progress_uses_io_uring(void);

#endif
