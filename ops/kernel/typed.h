/* What the formulas call, for one type T. each_type.h includes this once for each. */

#ifdef MATH

SCALAR bool TYPED(is_nan)(T a)
{
	return a != a;
}

SCALAR T TYPED(abs)(T a)
{
	return MATH(fabs)(a);
}

/* A NaN in `a` wins. One in `b` falls through the comparison. */
SCALAR T TYPED(minimum)(T a, T b)
{
	return TYPED_FROM_BITS(TYPED_BITS(a < b ? a : b) | -(BITS_T)(a != a));
}

SCALAR T TYPED(maximum)(T a, T b)
{
	return TYPED_FROM_BITS(TYPED_BITS(a > b ? a : b) | -(BITS_T)(a != a));
}

SCALAR T TYPED(sign)(T a)
{
	return a > 0 ? 1 : a == 0 ? 0 : a != a ? a : -1;
}

SCALAR T TYPED(fmod)(T a, T b)
{
	return MATH(fmod)(a, b);
}

/* `rest` is fmod(a, b). */
SCALAR T TYPED(remainder_with)(T b, T rest)
{
	return rest == 0 ? MATH(copysign)((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

SCALAR T TYPED(remainder)(T a, T b)
{
	return TYPED(remainder_with)(b, TYPED(fmod)(a, b));
}

/* As in Python, it agrees with the remainder, which floor(a / b) does not. */
SCALAR T TYPED(floor_divide_with)(T a, T b, T rest)
{
	T whole = MATH(rint)((a - rest) / b) - (T)((rest != 0) & ((rest < 0) != (b < 0)));

	return b == 0	    ? a / b
	       : whole == 0 ? TYPED_FROM_BITS((TYPED_BITS(a) ^ TYPED_BITS(b)) & TYPED_BITS(-(T)0))
			    : whole;
}

SCALAR T TYPED(floor_divide)(T a, T b)
{
	return TYPED(floor_divide_with)(a, b, TYPED(fmod)(a, b));
}

/*
 * libmvec's exp() goes scalar for results near zero, which every masked softmax has. This is
 * 2^n * e^r with a polynomial for e^r. 2^n comes in two factors, to reach the subnormals.
 */
SCALAR T TYPED(exp)(T a)
{
#if T_BITS == 32 && !defined(__cplusplus)
	const float unit = 0x1.8p23F + 2 * 127; /* rounds n, and gives both factors their bias */
	uint32_t magnitude = f32_bits(a) & ~F32_SIGN, most = f32_bits(104);
	float x = f32_from_bits((magnitude < most ? magnitude : most) | (f32_bits(a) & F32_SIGN));
	float rounded = MULTIPLY_ADD(x, 0x1.715476p0F, unit), n = rounded - unit;
	float r = MULTIPLY_ADD(n, -0x1.7f7d1cp-20F, MULTIPLY_ADD(n, -0x1.62e4p-1F, x)), r2 = r * r;
	float high = MULTIPLY_ADD(0.0013814599F, r2, MULTIPLY_ADD(0.008368717F, r, 0.04166839F));
	float low = MULTIPLY_ADD(0.16666521F, r, 0.49999994F);
	float power = MULTIPLY_ADD(MULTIPLY_ADD(high, r2, low), r2, r + 1);
	uint32_t exponents = f32_bits(rounded), half = exponents >> 1;

	return power * f32_from_bits(half << 23) *
	       f32_from_bits((exponents - half) << 23 | -(uint32_t)(a != a));
#elif !defined(__cplusplus)
	static const double factorials[] = { 6227020800, 479001600, 39916800, 3628800,
					     362880,	 40320,	    5040,     720,
					     120,	 24,	    6,	      2 };
	const double unit = 0x1.8p52 + 2 * 1023;
	double x = a < -746 ? -746 : a > 746 ? 746 : a;
	double rounded = MULTIPLY_ADD(x, 0x1.71547652b82fep0, unit), n = rounded - unit;
	double r = MULTIPLY_ADD(n, -0x1.a39ef35793c76p-33, MULTIPLY_ADD(n, -0x1.62e42feep-1, x));
	double r2 = r * r, odd = 1 / factorials[0], even = 1 / factorials[1];
	uint64_t exponents = f64_bits(rounded), half = exponents >> 1;

#pragma GCC unroll 5
	for (int i = 2; i < 12; i += 2) {
		odd = MULTIPLY_ADD(odd, r2, 1 / factorials[i]);
		even = MULTIPLY_ADD(even, r2, 1 / factorials[i + 1]);
	}
	return (MULTIPLY_ADD(MULTIPLY_ADD(odd, r, even), r2, r) + 1) * f64_from_bits(half << 52) *
	       f64_from_bits((exponents - half) << 52);
#else
	return MATH(exp)(a);
#endif
}

/* A select without branches. For nested `?:` the compiler emits twice the instructions. */
SCALAR T TYPED(select)(bool condition, T yes, T no)
{
	return TYPED_FROM_BITS(TYPED_BITS(no) ^
			       ((TYPED_BITS(no) ^ TYPED_BITS(yes)) & -(BITS_T)condition));
}

SCALAR T TYPED(nan_to_num)(T a, T nan, T highest, T lowest)
{
	T number = TYPED(abs)(a) == INFINITY ? TYPED(select)(a > 0, highest, lowest) : a;

	return TYPED(select)(a != a, nan, number);
}

SCALAR T TYPED(times_complement)(T a)
{
	return a * (1 - a);
}

/* Like PyTorch, a vector of zeros has a similarity of 0 with any other. */
SCALAR T TYPED(cosine)(T dot, T x_norm, T y_norm)
{
	return x_norm * y_norm == 0 ? 0 : dot / (x_norm * y_norm);
}

SCALAR bool TYPED(is_close)(T a, T b, T relative, T absolute)
{
	return (a == b) | ((int)(TYPED(abs)(a - b) <= absolute + relative * TYPED(abs)(b)) &
			   (TYPED(abs)(b) < INFINITY));
}

#else

SCALAR bool TYPED(is_nan)(T a)
{
	(void)a;
	return false;
}

SCALAR bool TYPED(is_negative)(T a)
{
	return (a < 1) & (a != 0);
}

SCALAR T TYPED(abs)(T a)
{
	return TYPED(is_negative)(a) ? -WRAPPING(a) : WRAPPING(a);
}

SCALAR T TYPED(minimum)(T a, T b)
{
	return a < b ? a : b;
}

SCALAR T TYPED(maximum)(T a, T b)
{
	return a > b ? a : b;
}

SCALAR T TYPED(sign)(T a)
{
	return TYPED(minimum)(TYPED(maximum)(a, LOWEST ? (T)-1 : 0), 1);
}

/* Dividing by 0 gives 0, as in NumPy. Dividing the lowest integer by -1 would trap too. */
SCALAR bool TYPED(is_minus_one)(T a)
{
	return TYPED(is_negative)(a) && a == (T)-1;
}

SCALAR T TYPED(fmod)(T a, T b)
{
	return b == 0 || TYPED(is_minus_one)(b) ? 0 : a % b;
}

SCALAR bool TYPED(rounds_down)(T rest, T b)
{
	return (rest != 0) & (TYPED(is_negative)(rest) != TYPED(is_negative)(b));
}

SCALAR T TYPED(remainder)(T a, T b)
{
	T rest = TYPED(fmod)(a, b);

	return TYPED(rounds_down)(rest, b) ? rest + b : rest;
}

SCALAR T TYPED(floor_divide)(T a, T b)
{
	if (b == 0 || TYPED(is_minus_one)(b))
		return WRAPPING(a) * WRAPPING(b);
	return a / b - TYPED(rounds_down)(a % b, b);
}

/* A negative power is rounded toward zero, as in PyTorch. */
SCALAR T TYPED(power)(T a, T b)
{
	WRAPPING_T result = 1, factor = a;

	if (TYPED(is_negative)(b))
		return a == 1 || TYPED(is_minus_one)(a) ? (b & 1 ? a : 1) : 0;
	for (; b; b >>= 1, factor *= factor)
		result *= b & 1 ? factor : 1;
	return result;
}

#endif

/* Whether `a` displaces `b`, which came before it, as the extreme. The first NaN stays. */
SCALAR bool TYPED(beats)(T a, T b, bool is_max)
{
	return (!TYPED(is_nan)(b)) & !(is_max ? a <= b : a >= b);
}

/* Calls X for each formula of this type that gives a T, and TEST for each that gives a bool. */
#if defined(MATH)
#define EACH_FORMULA(X, TEST)                                                                      \
	COMMON_FORMULAS(X)                                                                         \
	DIVIDING_FORMULAS(X)                                                                       \
	MATH_FORMULAS(X, MATH)                                                                     \
	EXP_FORMULAS(X, TYPED) FLOAT_FORMULAS(X) COMMON_TESTS(TEST) FLOAT_TESTS(TEST)
#elif defined(T_IS_UINT64)
#define EACH_FORMULA(X, TEST)                                                                      \
	COMMON_FORMULAS(X)                                                                         \
	DIVIDING_FORMULAS(X) INTEGER_FORMULAS(X) COMMON_TESTS(TEST) MIXED_SIGN_TESTS(TEST)
#else
#define EACH_FORMULA(X, TEST)                                                                      \
	COMMON_FORMULAS(X) DIVIDING_FORMULAS(X) INTEGER_FORMULAS(X) COMMON_TESTS(TEST)
#endif

#include TYPED_CODE

#undef T
#undef EACH_FORMULA
#undef T_IS_UINT64
#undef T_BITS
#undef WRAPPING_T
#undef BITS_T
#undef SUFFIX
#undef MATH
#undef LOWEST
#undef HIGHEST
#undef ACC
