/*
 * The elementary functions of vf32 and vf64, such as vf64_log(). SLEEF has them all, for every tier
 * and any C library. Where glibc's libmvec has a faster one, that is called instead.
 */
#ifndef OPS_CPU_VEC_MATH_H
#define OPS_CPU_VEC_MATH_H

#include "ops/cpu/vec_float.h"
#include "ops/kernel/formulas.h"
#include "shmbuf/base/util.h"

#include <float.h>
#include <sleef.h>

/* Both libraries put the lanes and the instruction set in a function's name. */
#if defined(BUILD_AVX512)
#define SLEEF_vf32(name, ulps) Sleef_##name##f16_##ulps##avx512f
#define SLEEF_vf64(name, ulps) Sleef_##name##d8_##ulps##avx512f
#define LIBMVEC_vf32 "_ZGVeN16"
#define LIBMVEC_vf64 "_ZGVeN8"
#elif defined(BUILD_AVX2)
#define SLEEF_vf32(name, ulps) Sleef_##name##f8_##ulps##avx2
#define SLEEF_vf64(name, ulps) Sleef_##name##d4_##ulps##avx2
#define LIBMVEC_vf32 "_ZGVdN8"
#define LIBMVEC_vf64 "_ZGVdN4"
#else
#define SLEEF_vf32(name, ulps) Sleef_##name##f4_##ulps
#define SLEEF_vf64(name, ulps) Sleef_##name##d2_##ulps
#define LIBMVEC_vf32 "_ZGVbN4"
#define LIBMVEC_vf64 "_ZGVbN2"
#endif

#if defined(__x86_64__) && defined(__GLIBC__)
#define HAS_LIBMVEC true
#else
#define HAS_LIBMVEC false
#endif

/* Older ones give infinity for the largest finite results of expm1 and pow, and inputs of log1p. */
#define SLEEF_OVERFLOWS_EARLY (SLEEF_VERSION_MAJOR * 100 + SLEEF_VERSION_MINOR < 309)

#define FIX_INFINITIES(V, result, scalar_call)                                                     \
	if (SLEEF_OVERFLOWS_EARLY && V##_bits_ge(V##_abs(result), V##_all(INFINITY))) {            \
		for (size_t lane = 0; lane < sizeof(V) / sizeof((result)[0]); lane++)              \
			(result)[lane] = isinf((result)[lane]) ? (scalar_call) : (result)[lane];   \
	}

/* NOLINTBEGIN(bugprone-macro-parentheses) */

/* libmvec's function is a weak symbol, since it has expm1, log1p and tanh only from glibc 2.35. */
#define DEFINE_UNARY(V, function, name, scalar, ulps, libmvec_is_faster)                           \
	__attribute__((weak)) V libmvec_##scalar(V) __asm__(LIBMVEC_##V "v_" #scalar);             \
	VEC V V##_##function(V a)                                                                  \
	{                                                                                          \
		if (HAS_LIBMVEC && (libmvec_is_faster) && libmvec_##scalar)                        \
			return libmvec_##scalar(a);                                                \
                                                                                                   \
		V result = SLEEF_##V(name, ulps)(a);                                               \
                                                                                                   \
		FIX_INFINITIES(V, result, scalar(a[lane]))                                         \
		return result;                                                                     \
	}

/* This symbol is not weak, so that the linker keeps libmvec. */
#define DEFINE_POW(V, function, scalar)                                                            \
	V libmvec_##scalar(V, V) __asm__(LIBMVEC_##V "vv_" #scalar);                               \
	VEC V V##_##function(V a, V b)                                                             \
	{                                                                                          \
		if (HAS_LIBMVEC)                                                                   \
			return libmvec_##scalar(a, b);                                             \
                                                                                                   \
		V result = SLEEF_##V(pow, u10)(a, b);                                              \
                                                                                                   \
		FIX_INFINITIES(V, result, scalar(a[lane], b[lane]))                                \
		return result;                                                                     \
	}

/* NOLINTEND(bugprone-macro-parentheses) */

/* `ulps` is SLEEF's bound on the error, in tenths of a unit in the last place. */
#define DEFINE_BOTH(name, ulps, libmvec_is_faster)                                                 \
	DEFINE_UNARY(vf32, name, name, name##f, ulps, libmvec_is_faster)                           \
	DEFINE_UNARY(vf64, name, name, name, ulps, libmvec_is_faster)

DEFINE_UNARY(vf32, library_log, log, logf, u35, VEC_BYTES < 64)
DEFINE_UNARY(vf64, log, log, log, u35, VEC_BYTES < 64)
DEFINE_BOTH(sin, u35, VEC_BYTES < 64)
DEFINE_BOTH(cos, u35, VEC_BYTES < 64)
DEFINE_BOTH(tanh, u35, true)
DEFINE_BOTH(expm1, u10, true)
DEFINE_BOTH(log1p, u10, true)
DEFINE_POW(vf32, library_pow, powf)
DEFINE_POW(vf64, pow, pow)

/*
 * The libraries' float32 logarithm and power spend half their time on rare inputs. For a positive,
 * normal number, 2^exponent * (1 + fraction), a polynomial in the fraction is enough.
 */
struct split {
	vf32 exponent, fraction; /* 1 + fraction lies between the roots of 1/2 and of 2 */
	vi32 is_unusual;
};

VEC struct split vf32_split(vf32 a)
{
	vi32 exponent = (vi32)((vu32)a - 0x3f3504f3) >> 23;

	return (struct split){ vf32_from_i32(exponent),
			       (vf32)((vu32)a - ((vu32)exponent << 23)) - 1,
			       (vu32)a - f32_bits(FLT_MIN) >= F32_INFINITY - f32_bits(FLT_MIN) };
}

/* The coefficients start with the highest. */
#define POLYNOMIAL(V, x, ...)                                                                      \
	({                                                                                         \
		static const __typeof__((x)[0]) coefficients[] = { __VA_ARGS__ };                  \
		V sum = V##_all(coefficients[0]);                                                  \
                                                                                                   \
		_Pragma("GCC unroll 16") for (size_t k = 1; k < ARRAY_SIZE(coefficients); k++)     \
			sum = V##_multiply_add(sum, x, V##_all(coefficients[k]));                  \
		sum;                                                                               \
	})

VEC vf32 vf32_log(vf32 a)
{
	struct split split = vf32_split(a);
	vf32 f = split.fraction;
	vf32 tail = POLYNOMIAL(vf32, f, 0.08734751F, -0.14307483F, 0.14917989F, -0.16570514F,
			       0.19962071F, -0.25001755F, 0.3333395F, -0.4999999F);
	vf32 result = vf32_multiply_add(split.exponent, vf32_all((float)M_LN2),
					vf32_multiply_add(tail, f * f, f));

	if (__builtin_expect(vi32_any(split.is_unusual), 0))
		return vf32_select(split.is_unusual, vf32_library_log(a), result);
	return result;
}

VEC vf64 vf64_log2_of_split(vf64 exponent, vf64 f)
{
	return vf64_multiply_add(
		f,
		POLYNOMIAL(vf64, f, 0.09703254660808272, -0.16906257294008387, 0.17205704093469207,
			   -0.17890887131133776, 0.20504348345752968, -0.2404671972880057,
			   0.2885761732927842, -0.3606741496188148, 0.48089788921397897,
			   -0.7213475156578509, 1.4426950417996305),
		exponent);
}

/* 2^(b * log2(a)). That product is in float64, since its whole part takes up to 7 of its bits. */
VEC vf32 vf32_pow(vf32 a, vf32 b)
{
	struct split split = vf32_split(a);
	vf64 low = vf64_from_half(b, 0) * vf64_log2_of_split(vf64_from_half(split.exponent, 0),
							     vf64_from_half(split.fraction, 0));
	vf64 high = vf64_from_half(b, 1) * vf64_log2_of_split(vf64_from_half(split.exponent, 1),
							      vf64_from_half(split.fraction, 1));
	vf32 rounded = vf32_from_halves(low, high) + 0x1.8p23F, whole = rounded - 0x1.8p23F;
	vf32 r = vf32_from_halves(low - vf64_from_half(whole, 0), high - vf64_from_half(whole, 1));
	vf32 power = POLYNOMIAL(vf32, r, 0.0001535336F, 0.0013398875F, 0.009618437F, 0.055503324F,
				0.24022648F, 0.6931472F, 1);
	vf32 result = (vf32)((vu32)power + ((vu32)rounded << 23));
	vi32 is_unusual = split.is_unusual | ~(vf32_abs(whole) < 125);

	if (__builtin_expect(vi32_any(is_unusual), 0))
		return vf32_select(is_unusual, vf32_library_pow(a, b), result);
	return result;
}

/* The other functions that MATH_FORMULAS calls. */
#define vf32_fabs vf32_abs
#define vf64_fabs vf64_abs

#endif
