/* The library's threads. */
#ifndef SHMBUF_BASE_THREADS_H
#define SHMBUF_BASE_THREADS_H

#include <stdbool.h>
#include <stddef.h>

/* Start a detached thread of the library, with signals blocked. */
bool thread_start(const char *name, void *(*body)(void *context), void *context);

/*
 * Run task(context, 0 .. count - 1) on the worker threads and the caller, and return when all are
 * done. One task, a nested call, or a call while another thread has the workers runs on the caller.
 * Tasks always see round-to-nearest and no flush to zero, whatever the caller has set, so all
 * floating-point work goes through here, however small.
 */
void parallel_for(size_t count, void (*task)(void *context, size_t index), void *context);

/* Another library's threads. */
struct team {
	void (*run)(void (*body)(void *unused)); /* on each, the caller included */
	int (*member)(void);			 /* which one this is, from 0 */
	unsigned size;
};

/* Have this thread's parallel_for() run on `team`, or with NULL on the library's workers again. */
void parallel_use_team(const struct team *team);

#endif
