/* The part of map_loops.c that is compiled for each type. */

typedef T TYPED(unaligned) __attribute__((aligned(1), may_alias));

static void TYPED(splat)(void *strip, const void *element)
{
	T value = *(const TYPED(unaligned) *)element;

	EACH_LANE(lane)
		((TYPED(unaligned) *)strip)[lane] = value;
}

#ifdef MATH
COMMON_FORMULAS(DEFINE_FORMULA)
FLOAT_FORMULAS(DEFINE_FORMULA)
COMMON_TESTS(DEFINE_TEST)
FLOAT_TESTS(DEFINE_TEST)
MATH_FORMULAS(DEFINE_VECTOR_FORMULA, VECTOR)
#if T_BITS == 32
EXP_FORMULAS(DEFINE_FORMULA, TYPED)
#else
EXP_FORMULAS(DEFINE_VECTOR_FORMULA, VECTOR)
#endif
#else
EACH_FORMULA(DEFINE_FORMULA, DEFINE_TEST)
#endif

const struct map_loops LOOPS_OF(map_loops, SUFFIX) = {
	.formulas = { EACH_FORMULA(LIST_LOOP, LIST_LOOP) },
	.splat = TYPED(splat),
};
