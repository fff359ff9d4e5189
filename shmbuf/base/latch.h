/*
 * The lock of the message path, which takes seven for each message: pthread's would be a quarter of
 * its work. Zeroed, it is free. Like pthread's, it spares a process with one thread the atomics.
 */
#ifndef SHMBUF_BASE_LATCH_H
#define SHMBUF_BASE_LATCH_H

#include "shmbuf/base/util.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/single_threaded.h>

enum latch_state {
	LATCH_FREE,
	LATCH_HELD,
	LATCH_WANTED, /* held, and another thread may be asleep on it */
};

struct latch {
	_Atomic uint32_t state;
};

SLOW_PATH void latch_wait(struct latch *latch);
SLOW_PATH void latch_wake(struct latch *latch);

static inline bool latch_try(struct latch *latch)
{
	uint32_t state = LATCH_FREE;

	if (!__libc_single_threaded)
		return atomic_compare_exchange_strong(&latch->state, &state, LATCH_HELD);
	state = atomic_load_explicit(&latch->state, memory_order_relaxed);
	atomic_store_explicit(&latch->state, LATCH_HELD, memory_order_relaxed);
	return state == LATCH_FREE;
}

static inline void latch_lock(struct latch *latch)
{
	if (unlikely(!latch_try(latch)))
		latch_wait(latch);
}

static inline void latch_unlock(struct latch *latch)
{
	if (__libc_single_threaded)
		atomic_store_explicit(&latch->state, LATCH_FREE, memory_order_release);
	else if (unlikely(atomic_exchange(&latch->state, LATCH_FREE) == LATCH_WANTED))
		latch_wake(latch);
}

static inline bool latch_is_wanted(const struct latch *latch)
{
	return atomic_load_explicit(&latch->state, memory_order_relaxed) == LATCH_WANTED;
}

#endif
