/* The part of vec.h for AVX-512. */
#include <immintrin.h>

VEC vi32 vi32_min(vi32 a, vi32 b)
{
	return (vi32)_mm512_min_epi32((__m512i)a, (__m512i)b);
}

VEC vf32 vf32_min(vf32 a, vf32 b)
{
	return _mm512_min_ps(a, b);
}

VEC vi32 vi32_max(vi32 a, vi32 b)
{
	return (vi32)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

VEC vf32 vf32_max(vf32 a, vf32 b)
{
	return _mm512_max_ps(a, b);
}

VEC int32_t vi32_largest(vi32 v)
{
	return _mm512_reduce_max_epi32((__m512i)v);
}

VEC vi32 vi32_round(vf32 v)
{
	return (vi32)_mm512_cvtps_epi32(v);
}

VEC vi32 vi32_load_u8(const void *from)
{
	return (vi32)_mm512_cvtepu8_epi32(VEC_AT(__m128i, from));
}

VEC vi32 vi32_load_u16(const void *from)
{
	return (vi32)_mm512_cvtepu16_epi32(VEC_AT(__m256i, from));
}

VEC vi32 vi32_load_i8(const void *from)
{
	return (vi32)_mm512_cvtepi8_epi32(VEC_AT(__m128i, from));
}

VEC vi32 vi32_load_i16(const void *from)
{
	return (vi32)_mm512_cvtepi16_epi32(VEC_AT(__m256i, from));
}

VEC vi32 vi32_pack_16(vi32 a, vi32 b)
{
	vi32 even_halves =
		(vi32){ 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15 } * 0x40004 + 0x20000;

	return (vi32)_mm512_permutex2var_epi16((__m512i)a, (__m512i)even_halves, (__m512i)b);
}

VEC vi32 vi32_pack_8(vi32 a, vi32 b, vi32 c, vi32 d)
{
	__m512i low = _mm512_packus_epi32((__m512i)(a & 0xff), (__m512i)(b & 0xff));
	__m512i high = _mm512_packus_epi32((__m512i)(c & 0xff), (__m512i)(d & 0xff));
	__m512i bytes = _mm512_packus_epi16(low, high);
	vi32 order = { 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15 };

	return (vi32)_mm512_permutexvar_epi32((__m512i)order, bytes);
}

VEC void vi32_store_8(void *to, vi32 v)
{
	VEC_AT(__m128i, to) = _mm512_cvtepi32_epi8((__m512i)v);
}

VEC void vi32_store_16(void *to, vi32 v)
{
	VEC_AT(__m256i, to) = _mm512_cvtepi32_epi16((__m512i)v);
}

VEC __m256i halves_of(vf32 v)
{
	return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

VEC vi32 vf32_to_f16(vf32 v)
{
	return (vi32)_mm512_cvtepu16_epi32(halves_of(v));
}

VEC vf32 vf32_round_to_f16(vf32 v)
{
	return _mm512_cvtph_ps(halves_of(v));
}

VEC vf32 vf32_load_f16(const void *from)
{
	return _mm512_cvtph_ps(VEC_AT(__m256i, from));
}

VEC void vf32_store_f16(void *to, vf32 v)
{
	VEC_AT(__m256i, to) = halves_of(v);
}

VEC vi32 vf32_pack_f16(vf32 a, vf32 b)
{
	return (vi32)_mm512_inserti64x4(_mm512_castsi256_si512(halves_of(a)), halves_of(b), 1);
}

VEC vf32 vf32_load_e5m2(const void *from)
{
	return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(VEC_AT(__m128i, from)), 8));
}

VEC vf32 vf32_load_e4m3_over_256(const void *from)
{
	typedef uint16_t halves __attribute__((vector_size(VEC_BYTES / 2)));
	halves codes = (halves)_mm256_cvtepi8_epi16(VEC_AT(__m128i, from)) << 7 & 0xbf80;

	/* Only the code of NaN carries into the exponent's top bit. */
	return _mm512_cvtph_ps((__m256i)(codes | ((codes + 0x80) & 0x4000)));
}

VEC uint32_t vf32_bits_ge(vf32 a, vf32 b)
{
	return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}

VEC uint32_t vf64_bits_ge(vf64 a, vf64 b)
{
	return _mm512_cmp_pd_mask(a, b, _CMP_GE_OQ);
}

VEC vf32 vf32_where(uint32_t bits, vf32 yes, vf32 no)
{
	return _mm512_mask_blend_ps((__mmask16)bits, no, yes);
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

VEC void vec_stream_end(void)
{
	_mm_sfence();
}
