#include "shmbuf/base/deadline.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <shmbuf/base.h>

#define LONGEST_SLICE_NS (100 * NS_PER_MS)
#define ENDLESS_SECONDS 1e9

static bool (*_Atomic interrupt_check)(void);

int64_t deadline_slice_ns(struct deadline *deadline)
{
	if (deadline->timeout < 0 || deadline->timeout > ENDLESS_SECONDS)
		return LONGEST_SLICE_NS;
	if (!(deadline->timeout > 0))
		return 0;

	int64_t now = now_ns();

	if (!deadline->end_ns)
		deadline->end_ns = now + (int64_t)(deadline->timeout * NS_PER_S);
	return MIN(MAX(deadline->end_ns - now, 0), LONGEST_SLICE_NS);
}

void shmbuf_set_interrupt_check(bool (*check)(void))
{
	interrupt_check = check;
}

int check_interrupt(void)
{
	bool (*check)(void) = interrupt_check;

	return check && check() ? fail(EINTR, "the wait was interrupted") : 0;
}
