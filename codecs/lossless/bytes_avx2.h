/* bytes.h for AVX2. It avoids PEXT and PDEP, which are very slow before Zen 3. */
#ifndef CODECS_LOSSLESS_BYTES_AVX2_H
#define CODECS_LOSSLESS_BYTES_AVX2_H

typedef __m256i vec_flags;

/*
 * For each set of eight flags, the positions of those that are set, a byte each; and the same for
 * the upper eight of sixteen. Rows are loaded in pairs, so one is spare.
 */
#define POSITION(m, i)                                                                             \
	((uint64_t)((m) >> (i) & 1) * (i) << 8 * __builtin_popcount((m) % (1 << (i))))
#define POSITIONS(m)                                                                               \
	(POSITION(m, 1) | POSITION(m, 2) | POSITION(m, 3) | POSITION(m, 4) | POSITION(m, 5) |      \
	 POSITION(m, 6) | POSITION(m, 7))
#define ROWS_4(m, b)                                                                               \
	POSITIONS(m) + (b), POSITIONS((m) + 1) + (b), POSITIONS((m) + 2) + (b),                    \
		POSITIONS((m) + 3) + (b)
#define ROWS_16(m, b) ROWS_4(m, b), ROWS_4((m) + 4, b), ROWS_4((m) + 8, b), ROWS_4((m) + 12, b)
#define ROWS_64(m, b)                                                                              \
	ROWS_16(m, b), ROWS_16((m) + 16, b), ROWS_16((m) + 32, b), ROWS_16((m) + 48, b)
#define ROWS(b) ROWS_64(0, b), ROWS_64(64, b), ROWS_64(128, b), ROWS_64(192, b)
#define UPPER_EIGHT 256
static const uint64_t flag_positions[2 * 256 + 1] = { ROWS(0), ROWS(EACH_BYTE(8)) };

INLINE vec vec_negative(vec v)
{
	return (vec)_mm256_cmpgt_epi8(_mm256_setzero_si256(), RAW(v));
}

INLINE uint32_t vec_total(vec sums)
{
	__m128i two = _mm256_castsi256_si128(RAW(sums)) + _mm256_extracti128_si256(RAW(sums), 1);

	return _mm_cvtsi128_si32(two + _mm_unpackhi_epi64(two, two));
}

INLINE uint64_t vec_or_words(vec v)
{
	return v[0] | v[1] | v[2] | v[3];
}

INLINE vec_flags vec_at_least(vec v, uint8_t limit)
{
	return _mm256_cmpeq_epi8(RAW(vec_min(v, limit)), RAW(vec_splat(limit)));
}

INLINE vec vec_tally(vec counts, vec_flags flags)
{
	return vec_sub(counts, (vec)flags);
}

INLINE uint8_t *compress_eight(uint8_t *to, __m128i bytes, size_t half, size_t flags)
{
	__m128i order = _mm_loadu_si128((const void *)(flag_positions + half + flags));

	_mm_storel_epi64((void *)to, _mm_shuffle_epi8(bytes, order));
	return to + __builtin_popcountll(flags);
}

INLINE uint32_t vec_compress(uint8_t *to, vec v, vec_flags flags)
{
	uint32_t bits = _mm256_movemask_epi8(flags), upper = bits >> 16;
	__m128i low = _mm256_castsi256_si128(RAW(v)), high = _mm256_extracti128_si256(RAW(v), 1);
	uint8_t *end = compress_eight(to, low, 0, bits & 255);

	end = compress_eight(end, low, UPPER_EIGHT, bits >> 8 & 255);
	end = compress_eight(end, high, 0, upper & 255);
	compress_eight(end, high, UPPER_EIGHT, upper >> 8);
	return count_ones(bits);
}

/* In each half, add to each byte the one that `from` names, or nothing for -1. */
INLINE __m256i carry_sums(__m256i sums, __m128i from)
{
	return _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, _mm256_broadcastsi128_si256(from)));
}

INLINE vec vec_expand(const uint8_t *from, vec_flags flags, uint32_t *count)
{
	uint32_t bits = _mm256_movemask_epi8(flags);
	__m256i halves = _mm256_loadu2_m128i((const void *)(from + count_ones(bits << 16)),
					     (const void *)from);
	/* Flags are 255 times 0 or 1, so this factor gives their running count in each four. */
	__m256i factor = _mm256_set1_epi32(-0x04030201), sums;

	__asm__("" : "+x"(factor)); /* or GCC turns one multiplication into a dozen shifts */
	sums = _mm256_mullo_epi32(flags, factor);
	sums = carry_sums(sums, _mm_setr_epi32(-1, 0x03030303, -1, 0x0b0b0b0b));
	sums = carry_sums(sums, _mm_setr_epi32(-1, -1, 0x07070707, 0x07070707));
	*count = count_ones(bits);
	return (vec)(_mm256_shuffle_epi8(halves, _mm256_add_epi8(sums, flags)) & flags);
}

INLINE void pack_twos(uint8_t *to, __m256i fours)
{
	__m256i bytes = _mm256_shuffle_epi8(fours, _mm256_set1_epi32(0x0c080400));

	_mm_storel_epi64((void *)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes),
							_mm256_extracti128_si256(bytes, 1)));
}

/* Each byte goes to the top of two 16-bit words, which each spread one half of it. */
INLINE vec unpack_twos(const uint8_t *from)
{
	vec first = { 0x0180018000800080, 0x0380038002800280, 0x0580058004800480,
		      0x0780078006800680 };
	__m256i words =
		_mm256_shuffle_epi8(_mm256_set1_epi64x((long long)load_u64(from)), RAW(first));

	words = _mm256_mulhi_epu16(words & _mm256_set1_epi32((int)0xf0000f00),
				   _mm256_set1_epi32(65 << 20 | 65 << 8));
	return (vec)words & EACH_BYTE(3);
}

INLINE void vec_pack(uint8_t *to, vec v, uint32_t width, uint32_t left)
{
	vec numbers = { ASCENDING, ASCENDING + EACH_BYTE(8), ASCENDING, ASCENDING + EACH_BYTE(8) };
	vec order = numbers + ((vec)vec_at_least(numbers, width) & EACH_BYTE(8 - width));
	__m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi16((short)(1 | 256 << width)), RAW(v));
	vec fours = (vec)_mm256_madd_epi16(pairs, _mm256_set1_epi32(1 | 65536 << 2 * width));
	__m256i halves =
		_mm256_shuffle_epi8(RAW(close_gap(fours, 0xffffffff, 32, 4 * width)), RAW(order));

	(void)left;
	if (__builtin_constant_p(width) && width == 2)
		return pack_twos(to, RAW(fours));
	_mm_storeu_si128((void *)to, _mm256_castsi256_si128(halves));
	_mm_storeu_si128((void *)(to + 2 * width), _mm256_extracti128_si256(halves, 1));
}

INLINE vec vec_unpack(const uint8_t *from, uint32_t width, uint32_t left)
{
	uint64_t second = ASCENDING + EACH_BYTE(width);
	vec order = { ASCENDING, second, ASCENDING, second };
	__m256i halves = _mm256_loadu2_m128i((const void *)(from + 2 * width), (const void *)from);

	(void)left;
	if (__builtin_constant_p(width) && width == 2)
		return unpack_twos(from);
	return fields_to_bytes((vec)_mm256_shuffle_epi8(halves, RAW(order)), width);
}

INLINE void vec_unzip(vec a, vec b, vec *even, vec *odd)
{
	vec order = { ASCENDING * 2, ASCENDING * 2 + EACH_BYTE(1), ASCENDING * 2,
		      ASCENDING * 2 + EACH_BYTE(1) };
	__m256i x =
		_mm256_shuffle_epi8(_mm256_permute2x128_si256(RAW(a), RAW(b), 0x20), RAW(order));
	__m256i y =
		_mm256_shuffle_epi8(_mm256_permute2x128_si256(RAW(a), RAW(b), 0x31), RAW(order));

	*even = (vec)_mm256_unpacklo_epi64(x, y);
	*odd = (vec)_mm256_unpackhi_epi64(x, y);
}

INLINE void vec_zip(vec even, vec odd, vec *a, vec *b)
{
	__m256i low = _mm256_unpacklo_epi8(RAW(even), RAW(odd));
	__m256i high = _mm256_unpackhi_epi8(RAW(even), RAW(odd));

	*a = (vec)_mm256_permute2x128_si256(low, high, 0x20);
	*b = (vec)_mm256_permute2x128_si256(low, high, 0x31);
}

#endif
