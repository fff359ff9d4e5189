/* The part of kernels.cu that is compiled for each type. */

DEVICE_CALL quad<T> evaluate(int formula, quad<T> first, quad<T> second, quad<T> third,
			     quad<T> fourth)
{
	switch (formula) {
		EACH_FORMULA(FORMULA_CASE, FORMULA_CASE)
	}
	return first;
}

DEVICE bool beats(T a, T b, bool is_max)
{
	return TYPED(beats)(a, b, is_max);
}

DEVICE T combine(int reduce, T a, T b)
{
	return reduce == REDUCE_SUM ? WRAPPING(a) + WRAPPING(b) : WRAPPING(a) * WRAPPING(b);
}
