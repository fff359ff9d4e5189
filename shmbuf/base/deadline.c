#include "shmbuf/base/deadline.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <shmbuf/base.h>

#define LONGEST_SLICE_NS (100 * NS_PER_MS)
#define SHORTEST_BACKOFF_NS (20 * NS_PER_US)
#define SHORT_BACKOFF_NS (2 * NS_PER_MS) /* the longest in the first second */
#define LONGEST_BACKOFF_NS (50 * NS_PER_MS)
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

/* An eighth, so that the wait ends at most that much late. */
int64_t backoff_ns(int64_t so_far_ns)
{
	return MIN(MAX(so_far_ns / 8, SHORTEST_BACKOFF_NS),
		   so_far_ns < NS_PER_S ? SHORT_BACKOFF_NS : LONGEST_BACKOFF_NS);
}

int deadline_back_off(struct deadline *deadline, int64_t *start_ns)
{
	int64_t slice_ns = deadline_slice_ns(deadline), now = now_ns();

	if (!slice_ns)
		return -ETIMEDOUT;
	*start_ns = *start_ns ? *start_ns : now;

	struct timespec pause = timespec_from_ns(MIN(slice_ns, backoff_ns(now - *start_ns)));

	nanosleep(&pause, NULL);
	return check_interrupt();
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
