/* Clocks, and the rule that every wait follows. */
#ifndef SHMBUF_BASE_DEADLINE_H
#define SHMBUF_BASE_DEADLINE_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define NS_PER_US INT64_C(1000)
#define NS_PER_MS INT64_C(1000000)
#define NS_PER_S INT64_C(1000000000)

static inline int64_t clock_read_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline int64_t now_ns(void)
{
	return clock_read_ns(CLOCK_MONOTONIC);
}

/* Advances every few milliseconds, and costs a few nanoseconds. */
static inline int64_t coarse_now_ns(void)
{
	return clock_read_ns(CLOCK_MONOTONIC_COARSE);
}

/* For short intervals on the message path: the cheapest clock. A tick is a nanosecond or less. */
static inline int64_t now_ticks(void)
{
#if defined(__x86_64__)
	return (int64_t)__builtin_ia32_rdtsc();
#else
	return now_ns();
#endif
}

static inline struct timespec timespec_from_ns(int64_t ns)
{
	return (struct timespec){ .tv_sec = ns / NS_PER_S, .tv_nsec = ns % NS_PER_S };
}

/* Start with `{ .timeout = seconds }`. The clock is first read when the call has to wait. */
struct deadline {
	double timeout;
	int64_t end_ns;
};

/* How long the next sleep may last: 0 once the time is up, and never over a tenth of a second. */
int64_t deadline_slice_ns(struct deadline *deadline);

/* How long to sleep between polls of what cannot wake the caller, who has waited `so_far_ns`. */
int64_t backoff_ns(int64_t so_far_ns);

/*
 * Sleep for that long, with no lock held. Start `*start_ns` at 0. Returns 0, -EINTR, or with no
 * sentence -ETIMEDOUT.
 */
int deadline_back_off(struct deadline *deadline, int64_t *start_ns);

/* Call with no lock held after a sleep that brought nothing. Returns 0, or fails with -EINTR. */
int check_interrupt(void);

#endif
