/* The part of vec.h for AVX2. */
#include <immintrin.h>

VEC vi32 vi32_min(vi32 a, vi32 b)
{
	return (vi32)_mm256_min_epi32((__m256i)a, (__m256i)b);
}

VEC vf32 vf32_min(vf32 a, vf32 b)
{
	return _mm256_min_ps(a, b);
}

VEC vi32 vi32_max(vi32 a, vi32 b)
{
	return (vi32)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

VEC vf32 vf32_max(vf32 a, vf32 b)
{
	return _mm256_max_ps(a, b);
}

VEC int32_t vi32_largest(vi32 v)
{
	v = vi32_max(v, __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
	v = vi32_max(v, __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
	return vi32_max(v, __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6))[0];
}

VEC vi32 vi32_round(vf32 v)
{
	return (vi32)_mm256_cvtps_epi32(v);
}

VEC vi32 vi32_load_u8(const void *from)
{
	return (vi32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(VEC_AT(int64_t, from)));
}

VEC vi32 vi32_load_u16(const void *from)
{
	return (vi32)_mm256_cvtepu16_epi32(VEC_AT(__m128i, from));
}

VEC vi32 vi32_load_i8(const void *from)
{
	return (vi32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(VEC_AT(int64_t, from)));
}

VEC vi32 vi32_load_i16(const void *from)
{
	return (vi32)_mm256_cvtepi16_epi32(VEC_AT(__m128i, from));
}

VEC vi32 vi32_pack_16(vi32 a, vi32 b)
{
	__m256i halves = _mm256_packus_epi32((__m256i)(a & 0xffff), (__m256i)(b & 0xffff));

	return (vi32)_mm256_permute4x64_epi64(halves, 0xd8);
}

VEC vi32 vi32_pack_8(vi32 a, vi32 b, vi32 c, vi32 d)
{
	__m256i low = _mm256_packus_epi32((__m256i)(a & 0xff), (__m256i)(b & 0xff));
	__m256i high = _mm256_packus_epi32((__m256i)(c & 0xff), (__m256i)(d & 0xff));
	__m256i bytes = _mm256_packus_epi16(low, high);
	vi32 order = { 0, 4, 1, 5, 2, 6, 3, 7 };

	return (vi32)_mm256_permutevar8x32_epi32(bytes, (__m256i)order);
}

VEC void vi32_store_8(void *to, vi32 v)
{
	VEC_AT(int64_t, to) = ((vi64)vi32_pack_8(v, v, v, v))[0];
}

VEC void vi32_store_16(void *to, vi32 v)
{
	VEC_AT(__m128i, to) = _mm256_castsi256_si128((__m256i)vi32_pack_16(v, v));
}

VEC __m128i halves_of(vf32 v)
{
	return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

VEC vi32 vf32_to_f16(vf32 v)
{
	return (vi32)_mm256_cvtepu16_epi32(halves_of(v));
}

VEC vf32 vf32_round_to_f16(vf32 v)
{
	return _mm256_cvtph_ps(halves_of(v));
}

VEC vf32 vf32_load_f16(const void *from)
{
	return _mm256_cvtph_ps(VEC_AT(__m128i, from));
}

VEC void vf32_store_f16(void *to, vf32 v)
{
	VEC_AT(__m128i, to) = halves_of(v);
}

VEC vi32 vf32_pack_f16(vf32 a, vf32 b)
{
	return (vi32)_mm256_set_m128i(halves_of(b), halves_of(a));
}

VEC vf32 vf32_load_e5m2(const void *from)
{
	return _mm256_cvtph_ps(
		_mm_slli_epi16(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(VEC_AT(int64_t, from))), 8));
}

VEC vf32 vf32_load_e4m3_over_256(const void *from)
{
	typedef uint16_t halves __attribute__((vector_size(VEC_BYTES / 2)));
	halves codes =
		(halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(VEC_AT(int64_t, from))) << 7 & 0xbf80;

	/* Only the code of NaN carries into the exponent's top bit. */
	return _mm256_cvtph_ps((__m128i)(codes | ((codes + 0x80) & 0x4000)));
}

VEC uint32_t vf32_bits_ge(vf32 a, vf32 b)
{
	return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}

VEC uint32_t vf64_bits_ge(vf64 a, vf64 b)
{
	return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_GE_OQ));
}

VEC vf32 vf32_where(uint32_t bits, vf32 yes, vf32 no)
{
	vu32 at_sign = (vu32)vi32_all((int32_t)bits) << (vu32){ 31, 30, 29, 28, 27, 26, 25, 24 };

	return _mm256_blendv_ps(no, yes, (vf32)at_sign);
}

VEC void vec_stream(void *to, vi32 v)
{
	_mm_stream_si128(to, _mm256_castsi256_si128((__m256i)v));
	_mm_stream_si128((__m128i *)to + 1, _mm256_extracti128_si256((__m256i)v, 1));
}

VEC void vec_stream_end(void)
{
	_mm_sfence();
}
