/* The part of steps.cu that is compiled for each type. */

DEVICE_CALL quad<T> evaluate(int formula, quad<T> first, quad<T> second, quad<T> third,
			     quad<T> fourth)
{
	/* clang-format off */
	switch (formula) {
	COMMON_FORMULAS(FORMULA_CASE)
	COMMON_TESTS(FORMULA_CASE)
#ifdef MATH
	FLOAT_FORMULAS(FORMULA_CASE)
	FLOAT_TESTS(FORMULA_CASE)
#endif
	}
	/* clang-format on */
	return first;
}

DEVICE bool beats(T a, T b, bool is_max)
{
	return TYPED(beats)(a, b, is_max);
}

DEVICE T combine(int fold, T a, T b)
{
	return fold == FOLD_SUM ? WRAPPING(a) + WRAPPING(b) : WRAPPING(a) * WRAPPING(b);
}
