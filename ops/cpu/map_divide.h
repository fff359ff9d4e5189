/*
 * The part of map_loops.c for division with a remainder, and for powers of integers. CPUs have no
 * vector instruction for these. Each is computed another way, which is exact for ordinary operands;
 * a strip that has any others goes through the scalar formula.
 */

#define SCALAR_CASE(name, inputs, expression)                                                      \
	case F_##name:                                                                             \
		out[lane] = expression;                                                            \
		break;

__attribute__((noinline)) static void
TYPED(divide_by_lanes)(int formula, T *out, const TYPED(unaligned) * x, const TYPED(unaligned) * y)
{
#pragma GCC unroll 1
	for (int lane = 0; lane < STRIP; lane++) {
		T a = x[lane], b = y[lane];

		switch (formula) {
			DIVIDING_FORMULAS(SCALAR_CASE)
		default:
			break;
		}
	}
}

#undef SCALAR_CASE

#ifdef MATH
#define FLAGS_T BITS_T
#else
#define FLAGS_T WRAPPING_T
#endif

#ifdef MATH
#define REAL T

SCALAR REAL TYPED(prepare_divisor)(T b)
{
	return TYPED(abs)(b);
}

/* A fused multiply-add leaves the exact remainder, if the type holds the whole quotient. */
SCALAR T TYPED(by_vector_formula)(int formula, T a, T b, REAL divisor, FLAGS_T *inexact)
{
	T whole = MATH(trunc)(TYPED(abs)(a) / divisor);
	T rest = MULTIPLY_ADD(-whole, divisor, TYPED(abs)(a));

	*inexact |=
		!(HAS_FMA & (whole < (T_BITS == 32 ? 0x1p23F : 0x1p52F)) & (divisor < INFINITY));
	rest = MATH(copysign)(rest < 0 ? rest + divisor : rest, a);
	if (formula == F_FLOOR_DIVIDE)
		return TYPED(floor_divide_with)(a, b, rest);
	return formula == F_REMAINDER ? TYPED(remainder_with)(b, rest) : rest;
}

#elif T_BITS == 8
#define REAL uint16_t

/* 2^16 / |b|, rounded up. The high half of its product with a byte is the quotient. */
SCALAR REAL TYPED(prepare_divisor)(T b)
{
	uint8_t magnitude = TYPED(abs)(b);

	return (int32_t)(65535.0F / (float)MAX(magnitude, 2)) + 1;
}

SCALAR T TYPED(by_vector_formula)(int formula, T a, T b, REAL factor, FLAGS_T *inexact)
{
	uint8_t magnitude = TYPED(abs)(a), divisor = TYPED(abs)(b);
	uint8_t flips = formula == F_FMOD ? 0 : -(TYPED(is_negative)(a ^ b) & (a != 0));
	uint8_t dividend = magnitude + flips, whole = (uint32_t)dividend * factor >> 16;

	(void)inexact;
	whole = (divisor == 1 ? dividend : whole) ^ flips;
	if (formula == F_FMOD) {
		uint8_t rest = b ? magnitude - whole * divisor : 0;

		return TYPED(is_negative)(a) ? -rest : rest;
	}
	return !b ? 0 : formula == F_FLOOR_DIVIDE ? whole : (uint8_t)(a - whole * b);
}
#else
/* Adding this to an integer of REAL's leaves it in the low bits, and rounds any other number. */
#if T_BITS == 16
#define REAL float
#define REAL_OP(name) f32_##name
#define ROUNDER 0x1.8p23F
#else
#define REAL double
#define REAL_OP(name) f64_##name
#define ROUNDER 0x1.8p52
#endif

/* Only with AVX-512 is there a vector instruction that converts 64-bit integers. */
SCALAR REAL TYPED(as_real)(T a)
{
	return T_BITS == 64 ? REAL_OP(from_bits)(REAL_OP(bits)(ROUNDER) + a) - ROUNDER : (REAL)a;
}

SCALAR REAL TYPED(prepare_divisor)(T b)
{
	REAL divisor = TYPED(as_real)(b);

	return divisor == 0 ? 0 : 1 / divisor;
}

/* (a + 1/2) / b has the floor of a / b, and is too far from any integer for rounding to matter. */
SCALAR T TYPED(by_vector_formula)(int formula, T a, T b, REAL reciprocal, FLAGS_T *inexact)
{
	REAL half = 0.5F,
	     share = (TYPED(as_real)(a) + (reciprocal < 0 ? -half : half)) * reciprocal;
	T whole = REAL_OP(bits)(share - half + ROUNDER) - REAL_OP(bits)(ROUNDER);
	T rest = b ? WRAPPING(a) - WRAPPING(whole) * WRAPPING(b) : 0;

	if (T_BITS == 64)
		*inexact |= (uint64_t)(TYPED(abs)(a) | TYPED(abs)(b)) >> 48;
	if (formula == F_FMOD)
		return WRAPPING(rest) -
		       (WRAPPING(b) & -WRAPPING((rest != 0) & TYPED(is_negative)(a ^ b)));
	return formula == F_FLOOR_DIVIDE ? whole : rest;
}

#endif

#ifndef MATH
/* By squaring, for as many bits as the strip's greatest exponent has. */
static void TYPED(map_POWER)(void *out, const struct loop_input *in, size_t count)
{
	for (size_t i = 0; i < count; i += STRIP) {
		const TYPED(unaligned) *a = strip_at(in[0], i, sizeof(T)),
				       *b = strip_at(in[1], i, sizeof(T));
		T results[STRIP], factors[STRIP], bits = 0;

		EACH_LANE(lane) {
			factors[lane] = a[lane];
			results[lane] = b[lane] & 1 ? factors[lane] : 1;
			bits |= b[lane];
		}
		for (int bit = 1; !TYPED(is_negative)(bits) && bit < T_BITS && bits >> bit; bit++) {
			EACH_LANE(lane) {
				factors[lane] = WRAPPING(factors[lane]) * WRAPPING(factors[lane]);
				results[lane] =
					WRAPPING(results[lane]) *
					WRAPPING(b[lane] & (T)((uint64_t)1 << bit) ? factors[lane]
										   : 1);
			}
		}
		for (int lane = 0; TYPED(is_negative)(bits) && lane < STRIP; lane++)
			results[lane] = TYPED(power)(a[lane], b[lane]);
		memcpy((char *)out + i * sizeof(T), results, sizeof(results));
	}
}
#endif

SCALAR void TYPED(divide_strips)(int formula, char *out, const struct loop_input *in, size_t count)
{
	const struct loop_input dividends = in[0], divisors = in[1];
	REAL prepared[STRIP];

	for (size_t i = 0; i < count; i += STRIP) {
		const TYPED(unaligned) *a = strip_at(dividends, i, sizeof(T)),
				       *b = strip_at(divisors, i, sizeof(T));
		FLAGS_T inexact = 0;
		T results[STRIP];

		if (!i || divisors.mask)
			EACH_LANE(lane)
				prepared[lane] = TYPED(prepare_divisor)(b[lane]);
		EACH_LANE(lane)
			results[lane] = TYPED(by_vector_formula)(formula, a[lane], b[lane],
								 prepared[lane], &inexact);
		if (inexact)
			TYPED(divide_by_lanes)(formula, results, a, b);
		memcpy(out + i * sizeof(T), results, sizeof(results));
	}
}

#define DEFINE_DIVISION(name, inputs, expression)                                                  \
	static void TYPED(map_##name)(void *out, const struct loop_input *in, size_t count)        \
	{                                                                                          \
		TYPED(divide_strips)(F_##name, out, in, count);                                    \
	}

DIVIDING_FORMULAS(DEFINE_DIVISION)

#undef DEFINE_DIVISION
#undef FLAGS_T
#undef REAL
#undef REAL_OP
#undef ROUNDER
