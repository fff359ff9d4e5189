/* A latch's futex lock, and granting and revoking its bias. */
#include "shmbuf/base/latch.h"

#include "shmbuf/base/futex.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/progress.h"
#include "shmbuf/base/threads.h"

#include <linux/membarrier.h>
#include <sys/stat.h>

/* A revocation takes a few microseconds, which this many acquisitions more than repay. */
#define STREAK_FOR_BIAS 1024

/*
 * Unlocking reads whether there is a waiter and then stores, with no atomic instruction. If the
 * holder is preempted between the two, a waiter that falls asleep meanwhile loses this much.
 */
#define LONGEST_SLEEP_NS NS_PER_MS

static _Atomic bool membarrier_asked, membarrier_works;

ON_FORK_CHILD(forget_membarrier)
{
	membarrier_asked = membarrier_works = false;
}

static void *register_membarrier(void *unused)
{
	membarrier_works =
		!syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
	return unused;
}

void latch_prepare(void)
{
	struct stat tasks;
	/* The folder has two links, and one for each thread. */
	bool alone = !stat("/proc/self/task", &tasks) && tasks.st_nlink == 3;

	if (alone && !atomic_exchange(&membarrier_asked, true))
		register_membarrier(NULL);
}

/* Among threads, registering waits for the kernel's RCU, so a thread of its own does it. */
static bool may_bias(void)
{
	if (!membarrier_asked && !atomic_exchange(&membarrier_asked, true))
		thread_start("shmbuf-setup", register_membarrier, NULL);
	return membarrier_works;
}

static void revoke_bias(struct latch *latch)
{
	latch->biased = false;
	/* A seccomp filter may have come since. Stores do not stay buffered for a millisecond. */
	if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0))
		for (int64_t end = now_ns() + NS_PER_MS; now_ns() < end;)
			cpu_relax();
	while (latch->owner_inside)
		futex_wait(&latch->owner_inside, true, LONGEST_SLEEP_NS);
}

void latch_lock_unbiased(struct latch *latch)
{
	void *self = __builtin_thread_pointer();
	uint32_t state = LATCH_FREE;

	if (!atomic_compare_exchange_strong(&latch->state, &state, LATCH_HELD))
		while (atomic_exchange(&latch->state, LATCH_WANTED) != LATCH_FREE)
			futex_wait(&latch->state, LATCH_WANTED, LONGEST_SLEEP_NS);
	if (latch->biased)
		revoke_bias(latch);
	latch->streak = latch->last_holder == self ? latch->streak + 1 : 0;
	latch->last_holder = self;
	if (latch->streak >= STREAK_FOR_BIAS && (!latch->owner || latch->owner == self) &&
	    !on_progress_thread() && may_bias()) {
		latch->owner = self;
		latch->biased = true;
	}
}

/* The latch may have been freed by the time of the wake, which at worst wakes someone in vain. */
void latch_unlock_unbiased(struct latch *latch)
{
	bool wanted = atomic_load_explicit(&latch->state, memory_order_relaxed) == LATCH_WANTED;

	atomic_store_explicit(&latch->state, LATCH_FREE, memory_order_release);
	if (wanted)
		futex_wake(&latch->state, 1);
}

void latch_wake_revoker(struct latch *latch)
{
	futex_wake(&latch->owner_inside, 1);
}
