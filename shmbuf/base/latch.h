/*
 * The lock of the message path, which takes several for each message. Zeroed, it is free.
 *
 * It is a biased lock. Once one thread has taken it many times in a row, that thread takes it with
 * plain stores. Any other, usually the progress thread, then pays for both with membarrier().
 */
#ifndef SHMBUF_BASE_LATCH_H
#define SHMBUF_BASE_LATCH_H

#include "shmbuf/base/util.h"

#include <stdatomic.h>
#include <stdbool.h>

enum latch_state {
	LATCH_FREE,
	LATCH_HELD,
	LATCH_WANTED, /* held, and another thread may be asleep on it */
};

struct latch {
	/* The only thread that it is ever biased to, since that writes `owner_inside` unguarded. */
	void *_Atomic owner;
	_Atomic uint32_t owner_inside;
	_Atomic bool biased;

	/* An ordinary futex lock, which guards `biased` and the rest. */
	_Atomic uint32_t state;
	uint32_t streak;
	void *last_holder;
};

/*
 * Call before starting a thread. A process that has only one registers for membarrier() at once.
 * Later that takes milliseconds, which its exit would have to wait for.
 */
void latch_prepare(void);

SLOW_PATH void latch_lock_unbiased(struct latch *latch);
SLOW_PATH void latch_unlock_unbiased(struct latch *latch);
SLOW_PATH void latch_wake_revoker(struct latch *latch);

static inline bool latch_is_owner(const struct latch *latch)
{
	return atomic_load_explicit(&latch->owner, memory_order_relaxed) ==
	       __builtin_thread_pointer();
}

/* Pairs with the wait in revoke_bias(). After the store, the latch may be freed. */
static inline void latch_leave(struct latch *latch)
{
	bool revoked = !atomic_load_explicit(&latch->biased, memory_order_relaxed);

	atomic_store_explicit(&latch->owner_inside, false, memory_order_release);
	if (unlikely(revoked))
		latch_wake_revoker(latch);
}

static inline void latch_lock(struct latch *latch)
{
	if (likely(latch_is_owner(latch) &&
		   atomic_load_explicit(&latch->biased, memory_order_relaxed))) {
		atomic_store_explicit(&latch->owner_inside, true, memory_order_relaxed);
		/* The membarrier() in revoke_bias() makes this a full fence when it matters. */
		atomic_signal_fence(memory_order_seq_cst);
		if (likely(atomic_load_explicit(&latch->biased, memory_order_acquire)))
			return;
		latch_leave(latch);
	}
	latch_lock_unbiased(latch);
}

static inline void latch_unlock(struct latch *latch)
{
	if (likely(latch_is_owner(latch) &&
		   atomic_load_explicit(&latch->owner_inside, memory_order_relaxed)))
		latch_leave(latch);
	else
		latch_unlock_unbiased(latch);
}

/* For its holder: whether another thread is waiting. */
static inline bool latch_is_wanted(const struct latch *latch)
{
	uint32_t state = atomic_load_explicit(&latch->state, memory_order_relaxed);

	return state == LATCH_WANTED ||
	       (state && atomic_load_explicit(&latch->owner_inside, memory_order_relaxed));
}

#endif
