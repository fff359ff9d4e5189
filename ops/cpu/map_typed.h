/* The part of map_loops.c that is compiled for each type. */

typedef T TYPED(unaligned) __attribute__((aligned(1), may_alias));

static void TYPED(splat)(void *strip, const void *element)
{
	T value = *(const TYPED(unaligned) *)element;

	for (int lane = 0; lane < STRIP << FILLS_HALF_A_VECTOR; lane++)
		((TYPED(unaligned) *)strip)[lane] = value;
}

#include "ops/cpu/map_divide.h"

COMMON_FORMULAS(DEFINE_FORMULA)
COMMON_TESTS(DEFINE_TEST)
#ifdef MATH
FLOAT_FORMULAS(DEFINE_FORMULA)
FLOAT_TESTS(DEFINE_TEST)
MATH_FORMULAS(DEFINE_VECTOR_FORMULA, VECTOR)
EXP_FORMULAS(DEFINE_FORMULA, TYPED)
#elif defined(T_IS_UINT64)
MIXED_SIGN_TESTS(DEFINE_TEST)
#endif

const struct map_loops LOOPS_OF(map_loops, SUFFIX) = {
	.formulas = { EACH_FORMULA(LIST_LOOP, LIST_LOOP) },
	.splat = TYPED(splat),
};
