/* Futexes that work on private and on shared memory alike. */
#ifndef SHMBUF_BASE_FUTEX_H
#define SHMBUF_BASE_FUTEX_H

#include "shmbuf/base/deadline.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Sleep while `*word` is `seen`, for at most `ns` unless that is negative. May return early. */
static inline void futex_wait(const _Atomic uint32_t *word, uint32_t seen, int64_t ns)
{
	struct timespec limit = timespec_from_ns(ns);

	syscall(SYS_futex, word, FUTEX_WAIT, seen, ns < 0 ? NULL : &limit, NULL, 0);
}

static inline void futex_wake(_Atomic uint32_t *word, int sleepers)
{
	syscall(SYS_futex, word, FUTEX_WAKE, sleepers, NULL, NULL, 0);
}

static inline void futex_wake_all(_Atomic uint32_t *word)
{
	futex_wake(word, INT_MAX);
}

#endif
