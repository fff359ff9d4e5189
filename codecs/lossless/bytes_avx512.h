/* bytes.h for AVX-512 with VBMI and VBMI2. */
#ifndef CODECS_LOSSLESS_BYTES_AVX512_H
#define CODECS_LOSSLESS_BYTES_AVX512_H

typedef uint64_t vec_flags;

#define WORD_NUMBERS ((vec){ 0, 1, 2, 3, 4, 5, 6, 7 })
#define BYTE_NUMBERS (WORD_NUMBERS * EACH_BYTE(8) + ASCENDING)

INLINE vec vec_negative(vec v)
{
	return (vec)_mm512_movm_epi8(_mm512_movepi8_mask(RAW(v)));
}

INLINE uint32_t vec_total(vec sums)
{
	return _mm512_reduce_add_epi64(RAW(sums));
}

INLINE uint64_t vec_or_words(vec v)
{
	return _mm512_reduce_or_epi64(RAW(v));
}

INLINE vec_flags vec_at_least(vec v, uint8_t limit)
{
	return _mm512_cmpge_epu8_mask(RAW(v), RAW(vec_splat(limit)));
}

INLINE uint32_t flags_count(vec_flags flags)
{
	return __builtin_popcountll(flags);
}

INLINE vec vec_tally(vec counts, vec_flags flags)
{
	return (vec)_mm512_mask_add_epi8(RAW(counts), flags, RAW(counts), RAW(vec_splat(1)));
}

INLINE uint32_t vec_compress(uint8_t *to, vec v, vec_flags flags)
{
	/* Straight to memory, this instruction is very slow on Zen 4. */
	vec_store(to, (vec)_mm512_mask_compress_epi8(RAW(v), flags, RAW(v)));
	return flags_count(flags);
}

INLINE vec vec_expand(const uint8_t *from, vec_flags flags, uint32_t *count)
{
	*count = flags_count(flags);
	return (vec)_mm512_maskz_expand_epi8(flags, RAW(vec_load(from)));
}

INLINE void vec_pack(uint8_t *to, vec v, uint32_t width, uint32_t left)
{
	__m512i order = _mm512_maskz_compress_epi8(EACH_BYTE((1u << width) - 1), RAW(BYTE_NUMBERS));
	__m512i pairs = _mm512_maddubs_epi16(_mm512_set1_epi16((short)(1 | 256 << width)), RAW(v));
	vec fours = (vec)_mm512_madd_epi16(pairs, _mm512_set1_epi32(1 | 65536 << 2 * width));

	(void)left;
	vec_store(to, (vec)_mm512_permutexvar_epi8(
			      order, RAW(close_gap(fours, 0xffffffff, 32, 4 * width))));
}

INLINE vec vec_unpack(const uint8_t *from, uint32_t width, uint32_t left)
{
	vec order = WORD_NUMBERS * EACH_BYTE(width) + ASCENDING;
	__m512i words = _mm512_permutexvar_epi8(RAW(order), RAW(vec_load(from)));

	(void)left;
	return (vec)_mm512_multishift_epi64_epi8(_mm512_set1_epi64(ASCENDING * width), words) &
	       vec_splat((1u << width) - 1);
}

INLINE void vec_unzip(vec a, vec b, vec *even, vec *odd)
{
	vec order = BYTE_NUMBERS * 2;

	*even = (vec)_mm512_permutex2var_epi8(RAW(a), RAW(order), RAW(b));
	*odd = (vec)_mm512_permutex2var_epi8(RAW(a), RAW(order + EACH_BYTE(1)), RAW(b));
}

INLINE void vec_zip(vec even, vec odd, vec *a, vec *b)
{
	vec order = WORD_NUMBERS * EACH_BYTE(4) + 0x4303420241014000;

	*a = (vec)_mm512_permutex2var_epi8(RAW(even), RAW(order), RAW(odd));
	*b = (vec)_mm512_permutex2var_epi8(RAW(even), RAW(order + EACH_BYTE(32)), RAW(odd));
}

#endif
