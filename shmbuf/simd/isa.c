/* Choosing the instruction set: the best that the CPU has, or the one that the user names. */
#include "shmbuf/simd/isa.h"

#include "shmbuf/base/error.h"

#include <shmbuf/base.h>

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static const char *const names[ISA_COUNT] = { "portable", "avx2", "avx512" };
static _Atomic int chosen = -1;

static enum isa best_supported(void)
{
#ifdef __x86_64__
	if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2") ||
	    !__builtin_cpu_supports("fma"))
		return ISA_PORTABLE;
	if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
	    !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512cd"))
		return ISA_AVX2;
	return ISA_AVX512;
#else
	return ISA_PORTABLE;
#endif
}

static int find(const char *name)
{
	for (int isa = 0; name && isa < ISA_COUNT; isa++)
		if (!strcmp(name, names[isa]))
			return isa;
	return -1;
}

enum isa isa_current(void)
{
	int isa = atomic_load_explicit(&chosen, memory_order_relaxed);

	if (isa >= 0)
		return isa;
	isa = find(getenv("SHMBUF_ISA"));
	if (isa < 0 || isa > (int)best_supported())
		isa = best_supported();
	chosen = isa;
	return isa;
}

int shmbuf_set_isa(const char *name)
{
	int isa = find(name);

	if (name && isa < 0)
		return fail(EINVAL,
			    "unknown instruction set '%s'; there are avx512, avx2 and portable",
			    name);
	if (isa > (int)best_supported())
		return fail(ENOTSUP, "this CPU does not have %s", name);
	chosen = isa;
	return 0;
}

const char *shmbuf_get_isa(void)
{
	return names[isa_current()];
}
