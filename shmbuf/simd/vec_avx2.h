/* The part of vec.h for AVX2. */
#include <immintrin.h>

#define X86(name) _mm256_##name
#define X86_HALF(name) _mm_##name
#define LOAD_BYTES(from) _mm_cvtsi64_si128(VEC_AT(int64_t, from))
typedef __m256i x86_int;
typedef __m128i x86_half;

/* Packing works on each 16 bytes apart, which leaves the elements of its arguments interleaved. */
VEC vi32 order_two_packed(x86_int v)
{
	return (vi32)_mm256_permute4x64_epi64(v, 0xd8);
}

VEC vi32 order_four_packed(x86_int v)
{
	return (vi32)_mm256_permutevar8x32_epi32(v, (x86_int)(vi32){ 0, 4, 1, 5, 2, 6, 3, 7 });
}

#include "shmbuf/simd/vec_x86.h"

VEC int32_t vi32_largest(vi32 v)
{
	v = vi32_max(v, __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
	v = vi32_max(v, __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
	return vi32_max(v, __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6))[0];
}

VEC vi32 vf32_pack_f16(vf32 a, vf32 b)
{
	return (vi32)_mm256_set_m128i(halves_of(b), halves_of(a));
}

VEC uint32_t vf32_bits_ge(vf32 a, vf32 b)
{
	return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}

VEC uint32_t vi16_bits_gt(vi16 a, vi16 b)
{
	x86_int mask = (x86_int)(a > b);

	return _mm_movemask_epi8(
		_mm_packs_epi16(_mm256_castsi256_si128(mask), _mm256_extracti128_si256(mask, 1)));
}

VEC uint32_t vf64_bits_ge(vf64 a, vf64 b)
{
	return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_GE_OQ));
}

VEC vi32 vf32_nan_in_either(vf32 a, vf32 b)
{
	return (vi32)_mm256_cmp_ps(a, b, _CMP_UNORD_Q);
}

VEC bool vi32_any(vi32 mask)
{
	return _mm256_movemask_ps((vf32)mask);
}

VEC void vf32_by_marks(vf32 *out, const void *word, const float *choices)
{
	vu32 bits = (vu32)vi32_all(VEC_AT(int32_t, word)) >> (vu32){ 0, 1, 2, 3, 4, 5, 6, 7 };
	x86_int indices = weigh_halves((vi32)bits & 0x01010101, 1, 2);
	vf32 table = _mm256_set_m128(VEC_AT(__m128, choices), VEC_AT(__m128, choices));

	out[0] = _mm256_permutevar_ps(table, indices);
	out[1] = _mm256_permutevar_ps(table, _mm256_srli_epi32(indices, 8));
}

VEC void vec_stream(void *to, vi32 v)
{
	_mm_stream_si128(to, _mm256_castsi256_si128((__m256i)v));
	_mm_stream_si128((__m128i *)to + 1, _mm256_extracti128_si256((__m256i)v, 1));
}
