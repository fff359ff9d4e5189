/* The part of map_kernels.c that is compiled for each type. */

typedef T TYPED(loose) __attribute__((aligned(1), may_alias));

static void TYPED(spread)(void *strip, const void *element)
{
	T value = *(const TYPED(loose) *)element;

	EACH_LANE(lane)
		((TYPED(loose) *)strip)[lane] = value;
}

/* clang-format off */
COMMON_FORMULAS(DEFINE_FORMULA)
COMMON_TESTS(DEFINE_TEST)
#ifdef MATH
FLOAT_FORMULAS(DEFINE_FORMULA)
FLOAT_TESTS(DEFINE_TEST)
#endif

const struct map_loops LOOPS_OF(map_loops, SUFFIX) = {
	.formulas = {
		COMMON_FORMULAS(LIST_LOOP)
		COMMON_TESTS(LIST_LOOP)
#ifdef MATH
		FLOAT_FORMULAS(LIST_LOOP)
		FLOAT_TESTS(LIST_LOOP)
#endif
	},
	.spread = TYPED(spread),
};
/* clang-format on */
