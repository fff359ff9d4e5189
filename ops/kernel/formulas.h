/*
 * Every elementwise formula, once, for each instruction set and the GPU. A row is X(name, inputs,
 * expression in a, b, c and d). A test gives a bool; the others give their inputs' type, T.
 * typed.h defines what the expressions call.
 */
#ifndef OPS_KERNEL_FORMULAS_H
#define OPS_KERNEL_FORMULAS_H

#include "shmbuf/simd/scalar.h"

/* clang-format off */
#define COMMON_FORMULAS(X)                                                                         \
	X(COPY, 1, a)                                                                              \
	X(ADD, 2, WRAPPING(a) + WRAPPING(b))                                                       \
	X(SUBTRACT, 2, WRAPPING(a) - WRAPPING(b))                                                  \
	X(MULTIPLY, 2, WRAPPING(a) * WRAPPING(b))                                                  \
	X(MINIMUM, 2, TYPED(minimum)(a, b))                                                        \
	X(MAXIMUM, 2, TYPED(maximum)(a, b))                                                        \
	X(CLIP, 3, TYPED(minimum)(TYPED(maximum)(a, b), c))                                        \
	X(AXPY, 3, WRAPPING(a) * WRAPPING(b) + WRAPPING(c))                                        \
	X(WHERE, 3, a != 0 ? b : c)                                                                \
	X(NEGATIVE, 1, -WRAPPING(a))                                                               \
	X(ABS, 1, TYPED(abs)(a))                                                                   \
	X(SIGN, 1, TYPED(sign)(a))                                                                 \
	X(SQUARE, 1, WRAPPING(a) * WRAPPING(a))                                                    \
	X(RELU, 1, a <= 0 ? 0 : a)

#define DIVIDING_FORMULAS(X)                                                                       \
	X(FLOOR_DIVIDE, 2, TYPED(floor_divide)(a, b))                                              \
	X(REMAINDER, 2, TYPED(remainder)(a, b))                                                    \
	X(FMOD, 2, TYPED(fmod)(a, b))

#define INTEGER_FORMULAS(X) X(POWER, 2, TYPED(power)(a, b))

/* For floats. F() names the form of a function: that for one element, or that for a vector. */
#define MATH_FORMULAS(X, F)                                                                        \
	X(POWER, 2, F(pow)(a, b))                                                                  \
	X(EXPM1, 1, F(expm1)(a))                                                                   \
	X(LOG, 1, F(log)(a))                                                                       \
	X(LOG1P, 1, F(log1p)(a))                                                                   \
	X(SIN, 1, F(sin)(a))                                                                       \
	X(COS, 1, F(cos)(a))                                                                       \
	X(TANH, 1, F(tanh)(a))                                                                     \
	X(ABS_POWER, 2, F(pow)(F(fabs)(a), b))                                                     \
	X(SHIFTED_LOG, 2, F(log)(a) + b)

#define EXP_FORMULAS(X, F)                                                                         \
	X(EXP, 1, F(exp)(a))                                                                       \
	X(SIGMOID, 1, 1 / (1 + F(exp)(-a)))                                                        \
	X(SHIFTED_EXP, 2, F(exp)(a - b))                                                           \
	X(SOFTMAX, 3, F(exp)(a - b) / c)                                                           \
	X(SOFTMAX_DERIVATIVE, 3, F(times_complement)(F(exp)(a - b) / c))

#define COMMON_TESTS(X)                                                                            \
	X(EQUAL, 2, a == b)                                                                        \
	X(NOT_EQUAL, 2, a != b)                                                                    \
	X(LESS, 2, a < b)                                                                          \
	X(LESS_EQUAL, 2, a <= b)                                                                   \
	X(LOGICAL_AND, 2, (a != 0) & (b != 0))                                                     \
	X(LOGICAL_OR, 2, (a != 0) | (b != 0))                                                      \
	X(LOGICAL_XOR, 2, (a != 0) != (b != 0))

/* Only for uint64. One input holds the bits of an int64: the name says which, if that matters. */
#define MIXED_SIGN_TESTS(X)                                                                        \
	X(MIXED_EQUAL, 2, (a == b) & (a <= INT64_MAX))                                             \
	X(MIXED_NOT_EQUAL, 2, (a != b) | (a > INT64_MAX))                                          \
	X(SIGNED_LESS, 2, (a < b) | (a > INT64_MAX))                                               \
	X(SIGNED_LESS_EQUAL, 2, (a <= b) | (a > INT64_MAX))                                        \
	X(LESS_SIGNED, 2, (a < b) & (b <= INT64_MAX))                                              \
	X(LESS_EQUAL_SIGNED, 2, (a <= b) & (b <= INT64_MAX))

#define FLOAT_FORMULAS(X)                                                                          \
	X(DIVIDE, 2, a / b)                                                                        \
	X(RECIPROCAL, 1, 1 / a)                                                                    \
	X(CUBE, 1, a * a * a)                                                                      \
	X(FLOOR, 1, MATH(floor)(a))                                                                \
	X(CEIL, 1, MATH(ceil)(a))                                                                  \
	X(TRUNC, 1, MATH(trunc)(a))                                                                \
	X(ROUND, 1, MATH(rint)(a))                                                                 \
	X(SQRT, 1, MATH(sqrt)(a))                                                                  \
	X(RSQRT, 1, 1 / MATH(sqrt)(a))                                                             \
	X(LEAKY_RELU, 2, a > 0 ? a : a * b)                                                        \
	X(NAN_TO_NUM, 4, TYPED(nan_to_num)(a, b, c, d))                                            \
	X(ABS_DIFFERENCE, 2, TYPED(abs)(a - b))                                                    \
	X(SQUARED_DIFFERENCE, 2, (a - b) * (a - b))                                                \
	X(SOFTMAX_BACKWARD, 3, (a - c) * b)                                                        \
	X(LOG_SOFTMAX, 3, a - b - c)                                                               \
	X(COSINE_SIMILARITY, 3, TYPED(cosine)(a, b, c))                                            \
	X(COSINE_DISTANCE, 3, 1 - TYPED(cosine)(a, b, c))                                          \
	X(JACCARD, 2, a == 0 && b == 0 ? 0 : 1 - a / b)

#define FLOAT_TESTS(X)                                                                             \
	X(ISNAN, 1, a != a)                                                                        \
	X(ISINF, 1, TYPED(abs)(a) == INFINITY)                                                     \
	X(ISFINITE, 1, TYPED(abs)(a) < INFINITY)                                                   \
	X(ISCLOSE, 4, TYPED(is_close)(a, b, c, d))                                                 \
	X(NOT_CLOSE, 4, !TYPED(is_close)(a, b, c, d))                                              \
	X(ABS_LESS, 2, TYPED(abs)(a) < b)                                                          \
	X(ABS_LESS_EQUAL, 2, TYPED(abs)(a) <= b)                                                   \
	X(ABS_GREATER, 2, TYPED(abs)(a) > b)                                                       \
	X(ABS_GREATER_EQUAL, 2, TYPED(abs)(a) >= b)

#define FORMULA_NAME(name, inputs, expression) F_##name,
enum formula {
	COMMON_FORMULAS(FORMULA_NAME)
	DIVIDING_FORMULAS(FORMULA_NAME)
	MATH_FORMULAS(FORMULA_NAME, MATH)
	EXP_FORMULAS(FORMULA_NAME, TYPED)
	FLOAT_FORMULAS(FORMULA_NAME)
	COMMON_TESTS(FORMULA_NAME)
	MIXED_SIGN_TESTS(FORMULA_NAME)
	FLOAT_TESTS(FORMULA_NAME)
	FORMULA_END
};
/* clang-format on */

SCALAR bool formula_is_test(int formula)
{
	return formula >= F_EQUAL;
}

#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)

/* each_type.h defines T, WRAPPING_T, SUFFIX, and for a float MATH(). */
#define TYPED(name) PASTE(name##_, SUFFIX)
#define WRAPPING(value) ((WRAPPING_T)(value))

#if (defined(__FMA__) || defined(__ARM_FEATURE_FMA)) && !defined(__cplusplus)
#define HAS_FMA true
#define MULTIPLY_ADD(a, b, c) MATH(fma)(a, b, c)
#else
#define HAS_FMA false
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

#endif
