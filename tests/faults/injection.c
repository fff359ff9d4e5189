/* Each function fails with an error that its manual gives for a shortage or a bad disk. */
#include "tests/faults/injection.h"

#include "shmbuf/base/progress.h"

#include <errno.h>
#include <zlib.h>
#include <zstd_errors.h>

struct injection injection;

static bool fails(const char *name, int code)
{
	if (!injection.armed || on_progress_thread() != injection.on_progress_thread)
		return false;
	if (--injection.countdown == 0)
		injection.failed = name;
	else if (!injection.lasting || !injection.failed || code != ENOMEM)
		return false;
	errno = code;
	return true;
}

/*
 * Every argument is an integer or a pointer, and a callee ignores the registers it has no use for.
 */
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h
#define WRAP(name, result, code)                                                                   \
	long __real_##name(PARAMETERS);                                                            \
	long __wrap_##name(PARAMETERS)                                                             \
	{                                                                                          \
		return fails(#name, code) ? (long)(result)                                         \
					  : __real_##name(a, b, c, d, e, f, g, h);                 \
	}

#include "tests/faults/failing_calls.h"
