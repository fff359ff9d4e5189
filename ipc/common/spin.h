/*
 * The adaptive spin that channels, groups and queues make before they sleep:
 *
 *     struct spin spin = spin_begin(&history, 64 * NS_PER_US, 64);
 *
 *     while (!ready())
 *             if (!spin_continue(&spin, 1))
 *                     return sleep_until_ready();
 *     spin_succeeded(&spin);
 *
 * A spin that runs out is halved next time, because the peer is slow or needs this very core. One
 * that succeeds restores the full length. Two sides that both sleep would never find that the other
 * has become quick again, so now and then a spin has the full length anyway.
 */
#ifndef IPC_COMMON_SPIN_H
#define IPC_COMMON_SPIN_H

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/util.h"

#include <stdatomic.h>

/* The clock costs as much as many polls, and is not read at all if one of the first succeeds. */
#define SPIN_POLLS_PER_CLOCK 32

/* Zeroed to begin with. Threads may share one: a lost update only mistunes one spin. */
struct spin_history {
	_Atomic int64_t length_ns;
	_Atomic unsigned count;
};

struct spin {
	struct spin_history *history;
	int64_t full_ns, length_ns;
	int64_t end_ns; /* 0 until the clock has been read */
	size_t polls;	/* since it was last read */
};

/* `full_ns` should outlast a wake-up. One spin in `full_every` is that long whatever came before.
 */
static inline struct spin spin_begin(struct spin_history *history, int64_t full_ns,
				     unsigned full_every)
{
	unsigned count = atomic_load_explicit(&history->count, memory_order_relaxed);
	int64_t length_ns = atomic_load_explicit(&history->length_ns, memory_order_relaxed);

	atomic_store_explicit(&history->count, count + 1, memory_order_relaxed);
	return (struct spin){ history, full_ns, count % full_every ? length_ns : full_ns };
}

/* For a caller that stops early, for a reason of its own. spin_continue() does this by itself. */
static inline void spin_failed(const struct spin *spin)
{
	_Atomic int64_t *length_ns = &spin->history->length_ns;

	atomic_store_explicit(length_ns, atomic_load_explicit(length_ns, memory_order_relaxed) / 2,
			      memory_order_relaxed);
}

/* Call after `polls` polls that found nothing. Pauses the CPU, or returns false if time is up. */
static inline bool spin_continue(struct spin *spin, size_t polls)
{
	spin->polls += polls;
	if (spin->polls >= SPIN_POLLS_PER_CLOCK) {
		int64_t now = now_ns();

		spin->polls = 0;
		if (!spin->end_ns)
			spin->end_ns = now + spin->length_ns;
		if (now >= spin->end_ns) {
			spin_failed(spin);
			return false;
		}
	}
	cpu_relax();
	return true;
}

/* Success in the first few polls is no evidence that a longer spin would pay. */
static inline void spin_succeeded(const struct spin *spin)
{
	atomic_store_explicit(&spin->history->length_ns,
			      spin->end_ns ? spin->full_ns : spin->length_ns, memory_order_relaxed);
}

#endif
