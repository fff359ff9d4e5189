/*
 * What vec.h lacks, since its results are the same on every tier: multiply-adds that are fused
 * where the CPU can. With a NaN, the extremes give their second argument, as vf32_min() does.
 */
#ifndef OPS_CPU_VEC_FLOAT_H
#define OPS_CPU_VEC_FLOAT_H

#include "shmbuf/simd/vec.h"

#if defined(BUILD_AVX512)
#define vf64_min _mm512_min_pd
#define vf64_max _mm512_max_pd
#define vf32_multiply_add _mm512_fmadd_ps
#define vf64_multiply_add _mm512_fmadd_pd
#define vf64_from_half(v, half) _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, half))
#define vf32_from_halves(a, b)                                                                     \
	_mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(a)), _mm512_cvtpd_ps(b), 1)
#elif defined(BUILD_AVX2)
#define vf64_min _mm256_min_pd
#define vf64_max _mm256_max_pd
#define vf32_multiply_add _mm256_fmadd_ps
#define vf64_multiply_add _mm256_fmadd_pd
#define vf64_from_half(v, half) _mm256_cvtps_pd(_mm256_extractf128_ps(v, half))
#define vf32_from_halves(a, b) _mm256_set_m128(_mm256_cvtpd_ps(b), _mm256_cvtpd_ps(a))
#else
#define vf64_min(a, b) vf64_select((a) < (b), a, b)
#define vf64_max(a, b) vf64_select((a) > (b), a, b)
#define vf32_multiply_add(a, b, c) ((a) * (b) + (c))
#define vf64_multiply_add vf32_multiply_add
#define vf64_from_half(v, half) ((vf64){ (v)[2 * (half)], (v)[2 * (half) + 1] })
#define vf32_from_halves(a, b) ((vf32){ (a)[0], (a)[1], (b)[0], (b)[1] })
#endif

#endif
