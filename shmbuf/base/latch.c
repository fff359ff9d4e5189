#include "shmbuf/base/latch.h"

#include "shmbuf/base/futex.h"

void latch_wait(struct latch *latch)
{
	while (atomic_exchange(&latch->state, LATCH_WANTED) != LATCH_FREE)
		futex_wait(&latch->state, LATCH_WANTED, -1);
}

/* The latch may have been freed by now, which at worst wakes someone for nothing. */
void latch_wake(struct latch *latch)
{
	futex_wake(&latch->state, 1);
}
