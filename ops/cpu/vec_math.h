/*
 * The elementary functions of vf32 and vf64, such as vf64_log(). SLEEF has them all, for every tier
 * and any C library. Where glibc's libmvec has a faster one, that is called instead.
 */
#ifndef OPS_CPU_VEC_MATH_H
#define OPS_CPU_VEC_MATH_H

#include "ops/kernel/formulas.h"
#include "shmbuf/simd/vec.h"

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

/* Older ones give infinity for the largest finite results of exp and pow, and inputs of log1p. */
#define SLEEF_OVERFLOWS_EARLY (SLEEF_VERSION_MAJOR * 100 + SLEEF_VERSION_MINOR < 309)

#define FIX_INFINITIES(V, result, scalar_call)                                                     \
	if (SLEEF_OVERFLOWS_EARLY && V##_bits_ge(V##_abs(result), V##_all(INFINITY))) {            \
		for (size_t lane = 0; lane < sizeof(V) / sizeof((result)[0]); lane++)              \
			(result)[lane] = isinf((result)[lane]) ? (scalar_call) : (result)[lane];   \
	}

/* NOLINTBEGIN(bugprone-macro-parentheses) */

/* libmvec's function is a weak symbol, since it has expm1, log1p and tanh only from glibc 2.35. */
#define DEFINE_UNARY(V, name, scalar, ulps, libmvec_is_faster)                                     \
	__attribute__((weak)) V libmvec_##scalar(V) __asm__(LIBMVEC_##V "v_" #scalar);             \
	VEC V V##_##name(V a)                                                                      \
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
#define DEFINE_POW(V, scalar)                                                                      \
	V libmvec_##scalar(V, V) __asm__(LIBMVEC_##V "vv_" #scalar);                               \
	VEC V V##_pow(V a, V b)                                                                    \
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
	DEFINE_UNARY(vf32, name, name##f, ulps, libmvec_is_faster)                                 \
	DEFINE_UNARY(vf64, name, name, ulps, libmvec_is_faster)

DEFINE_UNARY(vf64, exp, exp, u10, VEC_BYTES < 64)
DEFINE_BOTH(log, u35, VEC_BYTES < 64)
DEFINE_BOTH(sin, u35, VEC_BYTES < 64)
DEFINE_BOTH(cos, u35, VEC_BYTES < 64)
DEFINE_BOTH(tanh, u35, true)
DEFINE_BOTH(expm1, u10, true)
DEFINE_BOTH(log1p, u10, true)
DEFINE_POW(vf32, powf)
DEFINE_POW(vf64, pow)

/* The other functions that MATH_FORMULAS and EXP_FORMULAS call. */
#define vf32_fabs vf32_abs
#define vf64_fabs vf64_abs

VEC vf64 vf64_times_complement(vf64 a)
{
	return a * (1 - a);
}

#endif
