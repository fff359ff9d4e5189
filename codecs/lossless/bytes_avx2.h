/* bytes.h for AVX2. It avoids PEXT and PDEP, which are very slow before Zen 3. */
#ifndef CODECS_LOSSLESS_BYTES_AVX2_H
#define CODECS_LOSSLESS_BYTES_AVX2_H

#include <immintrin.h>

typedef __m256i vec_flags;

#define RAW(v) ((__m256i)(v))
#define ASCENDING 0x0706050403020100ull

/* For each set of eight flags, the positions of those that are set, a byte each. */
#define POSITION(m, i)                                                                             \
	((uint64_t)((m) >> (i) & 1) * (i) << 8 * __builtin_popcount((m) % (1 << (i))))
#define POSITIONS(m)                                                                               \
	(POSITION(m, 1) | POSITION(m, 2) | POSITION(m, 3) | POSITION(m, 4) | POSITION(m, 5) |      \
	 POSITION(m, 6) | POSITION(m, 7))
#define ROWS_4(m) POSITIONS(m), POSITIONS((m) + 1), POSITIONS((m) + 2), POSITIONS((m) + 3)
#define ROWS_16(m) ROWS_4(m), ROWS_4((m) + 4), ROWS_4((m) + 8), ROWS_4((m) + 12)
#define ROWS_64(m) ROWS_16(m), ROWS_16((m) + 16), ROWS_16((m) + 32), ROWS_16((m) + 48)
static const uint64_t flag_positions[256] = { ROWS_64(0), ROWS_64(64), ROWS_64(128), ROWS_64(192) };

INLINE vec vec_splat(uint8_t byte)
{
	return (vec)_mm256_set1_epi8((char)byte);
}

INLINE vec vec_load(const uint8_t *from)
{
	return (vec)_mm256_loadu_si256((const void *)from);
}

INLINE void vec_store(uint8_t *to, vec v)
{
	_mm256_storeu_si256((void *)to, RAW(v));
}

INLINE void vec_stream(uint8_t *to, vec v)
{
	_mm256_stream_si256((void *)to, RAW(v));
}

INLINE vec vec_add(vec a, vec b)
{
	return (vec)_mm256_add_epi8(RAW(a), RAW(b));
}

INLINE vec vec_sub(vec a, vec b)
{
	return (vec)_mm256_sub_epi8(RAW(a), RAW(b));
}

INLINE vec vec_min(vec v, uint8_t limit)
{
	return (vec)_mm256_min_epu8(RAW(v), RAW(vec_splat(limit)));
}

INLINE vec vec_negative(vec v)
{
	return (vec)_mm256_cmpgt_epi8(_mm256_setzero_si256(), RAW(v));
}

INLINE vec vec_sums(vec v)
{
	return (vec)_mm256_sad_epu8(RAW(v), _mm256_setzero_si256());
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

INLINE uint32_t flags_count(vec_flags flags)
{
	return count_ones(_mm256_movemask_epi8(flags));
}

INLINE void compress_eight(uint8_t *to, __m128i bytes, uint8_t flags)
{
	__m128i order = _mm_loadl_epi64((const void *)&flag_positions[flags]);

	_mm_storel_epi64((void *)to, _mm_shuffle_epi8(bytes, order));
}

INLINE uint32_t vec_compress(uint8_t *to, vec v, vec_flags flags)
{
	uint32_t bits = _mm256_movemask_epi8(flags);
	__m128i low = _mm256_castsi256_si128(RAW(v)), high = _mm256_extracti128_si256(RAW(v), 1);

	compress_eight(to, low, bits);
	compress_eight(to + count_ones(bits & 0xff), _mm_unpackhi_epi64(low, low), bits >> 8);
	compress_eight(to + count_ones(bits & 0xffff), high, bits >> 16);
	compress_eight(to + count_ones(bits << 8), _mm_unpackhi_epi64(high, high), bits >> 24);
	return count_ones(bits);
}

INLINE vec vec_expand(const uint8_t *from, vec_flags flags, uint32_t *count)
{
	uint32_t bits = _mm256_movemask_epi8(flags);
	__m256i halves = _mm256_loadu2_m128i((const void *)(from + count_ones(bits & 0xffff)),
					     (const void *)from);
	/* A flag is -1, so the complement of a running sum counts from 0. */
	__m256i sums = _mm256_add_epi8(flags, _mm256_slli_si256(flags, 1));

	sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 2));
	sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 4));
	sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 8));
	*count = count_ones(bits);
	return (vec)_mm256_shuffle_epi8(halves, ~(sums & flags));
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
	_mm_storeu_si128((void *)to, _mm256_castsi256_si128(halves));
	_mm_storeu_si128((void *)(to + 2 * width), _mm256_extracti128_si256(halves, 1));
}

INLINE vec vec_unpack(const uint8_t *from, uint32_t width, uint32_t left)
{
	uint64_t second = ASCENDING + EACH_BYTE(width);
	vec order = { ASCENDING, second, ASCENDING, second };
	__m256i halves = _mm256_loadu2_m128i((const void *)(from + 2 * width), (const void *)from);

	(void)left;
	return fields_to_bytes((vec)_mm256_shuffle_epi8(halves, RAW(order)), width);
}

INLINE void vec_unzip(vec a, vec b, vec *even, vec *odd)
{
	vec order = { ASCENDING * 2, ASCENDING * 2 + EACH_BYTE(1), ASCENDING * 2,
		      ASCENDING * 2 + EACH_BYTE(1) };
	__m256i x = _mm256_shuffle_epi8(RAW(a), RAW(order));
	__m256i y = _mm256_shuffle_epi8(RAW(b), RAW(order));

	*even = (vec)_mm256_permute4x64_epi64(_mm256_unpacklo_epi64(x, y), 0xd8);
	*odd = (vec)_mm256_permute4x64_epi64(_mm256_unpackhi_epi64(x, y), 0xd8);
}

INLINE void vec_zip(vec even, vec odd, vec *a, vec *b)
{
	__m256i low = _mm256_unpacklo_epi8(RAW(even), RAW(odd));
	__m256i high = _mm256_unpackhi_epi8(RAW(even), RAW(odd));

	*a = (vec)_mm256_permute2x128_si256(low, high, 0x20);
	*b = (vec)_mm256_permute2x128_si256(low, high, 0x31);
}

#endif
