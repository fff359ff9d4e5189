/* The part of vec.h for AVX-512. */
#include <immintrin.h>

#define X86(name) _mm512_##name
#define X86_HALF(name) _mm256_##name
#define LOAD_BYTES(from) VEC_AT(__m128i, from)
typedef __m512i x86_int;
typedef __m256i x86_half;

/* Packing works on each 16 bytes apart, which leaves the elements of its arguments interleaved. */
VEC vi32 order_two_packed(x86_int v)
{
	vi64 order = { 0, 2, 4, 6, 1, 3, 5, 7 };

	return (vi32)_mm512_permutexvar_epi64((x86_int)order, v);
}

VEC vi32 order_four_packed(x86_int v)
{
	vi32 order = { 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15 };

	return (vi32)_mm512_permutexvar_epi32((x86_int)order, v);
}

#include "shmbuf/simd/vec_x86.h"

VEC int32_t vi32_largest(vi32 v)
{
	return _mm512_reduce_max_epi32((__m512i)v);
}

VEC vi32 vf32_pack_f16(vf32 a, vf32 b)
{
	return (vi32)_mm512_inserti64x4(_mm512_castsi256_si512(halves_of(a)), halves_of(b), 1);
}

/*
 * A mask as an integer that is safe to widen. GCC 12 merges a comparison with the zero extension
 * that follows it. If it then spills the result, it stores only the mask's bytes and reloads the
 * whole integer. The empty statement keeps the two apart.
 */
#define MASK_BITS(comparison)                                                                      \
	({                                                                                         \
		__auto_type mask_ = (comparison);                                                  \
		__asm__("" : "+r"(mask_));                                                         \
		mask_;                                                                             \
	})

VEC uint32_t vf32_bits_ge(vf32 a, vf32 b)
{
	return MASK_BITS((__mmask16)_mm512_cmp_ps_mask(a, b, _CMP_GE_OQ));
}

VEC uint32_t vi16_bits_gt(vi16 a, vi16 b)
{
	return MASK_BITS((__mmask32)_mm512_cmpgt_epi16_mask((x86_int)a, (x86_int)b));
}

VEC uint32_t vf64_bits_ge(vf64 a, vf64 b)
{
	return MASK_BITS((__mmask8)_mm512_cmp_pd_mask(a, b, _CMP_GE_OQ));
}

VEC vi32 vf32_nan_in_either(vf32 a, vf32 b)
{
	return (vi32)_mm512_movm_epi32(_mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q));
}

VEC bool vi32_any(vi32 mask)
{
	return _mm512_movepi32_mask((x86_int)mask);
}

VEC void vf32_by_marks(vf32 *out, const void *word, const float *choices)
{
	__mmask16 low = VEC_AT(uint16_t, word), high = VEC_AT(uint16_t, (const char *)word + 2);

	*out = _mm512_mask_blend_ps(
		high, _mm512_mask_blend_ps(low, vf32_all(choices[0]), vf32_all(choices[1])),
		_mm512_mask_blend_ps(low, vf32_all(choices[2]), vf32_all(choices[3])));
}

VEC void vec_stream(void *to, vi32 v)
{
	if ((uintptr_t)to % VEC_BYTES == 0) {
		_mm512_stream_si512(to, (__m512i)v);
		return;
	}
	_mm_stream_si128(to, _mm512_castsi512_si128((__m512i)v));
	_mm_stream_si128((__m128i *)to + 1, _mm512_extracti32x4_epi32((__m512i)v, 1));
	_mm_stream_si128((__m128i *)to + 2, _mm512_extracti32x4_epi32((__m512i)v, 2));
	_mm_stream_si128((__m128i *)to + 3, _mm512_extracti32x4_epi32((__m512i)v, 3));
}
