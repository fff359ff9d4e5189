/* Finding, taking and applying differences, compiled once for each instruction set. */
#include "codecs/delta/kernels.h"

#include "shmbuf/simd/isa.h"
#include "shmbuf/simd/vec.h"

#include <string.h>

#define LINE 64
#define USUAL_CHANGES 3 /* in a line */

/* The hardware's prefetching stops at the end of each page, so these reach into the next. */
#define PREFETCH_DISTANCE 4096
#define CHANGES_AHEAD 128

#define XXH_INLINE_ALL
#define XXH_PREFETCH_DIST PREFETCH_DISTANCE
#include <xxhash.h>

/* Calls `function` with a constant as its last argument, so that each size gets its own loop. */
#define FOR_WORD_SIZE(word_size, function, ...)                                                    \
	((word_size) == 1   ? function(__VA_ARGS__, 1)                                             \
	 : (word_size) == 2 ? function(__VA_ARGS__, 2)                                             \
	 : (word_size) == 4 ? function(__VA_ARGS__, 4)                                             \
			    : function(__VA_ARGS__, 8))

typedef uint8_t vu8 __attribute__((vector_size(VEC_BYTES)));
typedef uint16_t vu16 __attribute__((vector_size(VEC_BYTES)));

VEC uint64_t load_word(const uint8_t *from, uint32_t word_size)
{
	uint64_t word = 0;

	memcpy(&word, from, word_size);
	return word;
}

VEC void store_word(uint8_t *to, uint64_t word, uint32_t word_size)
{
	memcpy(to, &word, word_size);
}

static uint64_t hash(const void *data, size_t size)
{
	return XXH3_64bits(data, size);
}

#ifdef BUILD_AVX512

/* A bit for each word of a line that differs. */
VEC uint64_t compare_line(const uint8_t *raw, const uint8_t *base, uint32_t word_size)
{
	__m512i a = _mm512_loadu_si512(raw), b = _mm512_loadu_si512(base);

	return word_size == 1	? _mm512_cmpneq_epi8_mask(a, b)
	       : word_size == 2 ? MASK_BITS(_mm512_cmpneq_epi16_mask(a, b))
	       : word_size == 4 ? MASK_BITS(_mm512_cmpneq_epi32_mask(a, b))
				: MASK_BITS(_mm512_cmpneq_epi64_mask(a, b));
}

/* Append the offsets of those words. */
VEC uint32_t *list_line(uint32_t *to, uint64_t bits, uint32_t first, uint32_t word_size)
{
	vu32 offsets = (vu32){ 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15 } * word_size;

	for (uint32_t i = 0; i < LINE; i += LANES * word_size, bits >>= LANES) {
		__m512i all = (__m512i)(offsets + (first + i));

		_mm512_storeu_si512(to, _mm512_mask_compress_epi32(all, (uint16_t)bits, all));
		to += __builtin_popcount((uint16_t)bits);
	}
	return to;
}

#else

/* A bit for each byte of a vector that differs. */
VEC uint64_t differing_bytes(const uint8_t *a, const uint8_t *b)
{
#ifdef BUILD_AVX2
	return ~(uint32_t)_mm256_movemask_epi8((__m256i)(VEC_AT(vu8, a) == VEC_AT(vu8, b)));
#else
	vu64 flags = (vu64)(VEC_AT(vu8, a) != VEC_AT(vu8, b)) & 0x8040201008040201;

	/* The product has the sum of a word's bytes in its top one. */
	return flags[0] * 0x0101010101010101 >> 56 | flags[1] * 0x0101010101010101 >> 56 << 8;
#endif
}

/* A bit for the first byte of each word of a line that differs. */
VEC uint64_t compare_line(const uint8_t *raw, const uint8_t *base, uint32_t word_size)
{
	uint64_t bits = 0;

	for (uint32_t i = 0; i < LINE; i += VEC_BYTES)
		bits |= differing_bytes(raw + i, base + i) << i;
	for (uint32_t shift = 1; shift < word_size; shift *= 2)
		bits |= bits >> shift;
	return bits & UINT64_MAX / ((1U << word_size) - 1);
}

/* The first few are stored whether they exist or not, as a branch would be mispredicted. */
VEC uint32_t *list_line(uint32_t *to, uint64_t bits, uint32_t first, uint32_t word_size)
{
	(void)word_size;
	do {
		for (int i = 0; i < USUAL_CHANGES; i++, bits &= bits - 1) {
			*to = first + __builtin_ctzll(bits | 1ULL << 63);
			to += bits != 0;
		}
	} while (bits);
	return to;
}

#endif

VEC uint32_t find_as(uint32_t *offsets, uint32_t wanted, const uint8_t *raw, const uint8_t *base,
		     uint32_t *at, uint32_t size, uint32_t word_size)
{
	uint32_t *to = offsets, *full = offsets + wanted;
	size_t i = *at;

	/* Several lines are loaded before any store, whose address a load may have to wait for. */
	for (; i + DELTA_FIND_STEP <= size && to < full; i += DELTA_FIND_STEP) {
		uint64_t bits[DELTA_FIND_STEP / LINE];

#pragma GCC unroll 8
		for (size_t k = 0; k < DELTA_FIND_STEP; k += LINE) {
			__builtin_prefetch(raw + i + k + PREFETCH_DISTANCE);
			bits[k / LINE] = compare_line(raw + i + k, base + i + k, word_size);
		}
#pragma GCC unroll 8
		for (size_t k = 0; k < DELTA_FIND_STEP; k += LINE)
			to = list_line(to, bits[k / LINE], i + k, word_size);
	}
	for (; i < size && to < full; i += word_size)
		if (load_word(raw + i, word_size) != load_word(base + i, word_size))
			*to++ = i;
	*at = i;
	return to - offsets;
}

static uint32_t find(uint32_t *offsets, uint32_t wanted, const uint8_t *raw, const uint8_t *base,
		     uint32_t *at, uint32_t size, uint32_t word_size)
{
	return FOR_WORD_SIZE(word_size, find_as, offsets, wanted, raw, base, at, size);
}

VEC uint64_t is_not_negative(uint64_t word, uint32_t word_size)
{
	return ~word >> (8 * word_size - 1) & 1;
}

/* No listed word has a difference of 0, so the positive ones are stored one lower. */
VEC void gather_as(uint8_t *differences, uint32_t *restrict gaps, const uint8_t *raw,
		   const uint8_t *base, const uint32_t *restrict offsets, uint32_t count,
		   uint32_t word_size)
{
	for (size_t i = 1; i < count; i++)
		gaps[i] = (offsets[i] - offsets[i - 1]) / word_size - 1;
	for (size_t i = 0; i < count; i++) {
		uint64_t difference = load_word(raw + offsets[i], word_size) -
				      load_word(base + offsets[i], word_size);

		store_word(differences + i * word_size,
			   difference - is_not_negative(difference, word_size), word_size);
	}
}

static void gather(uint8_t *differences, uint32_t *gaps, const uint8_t *raw, const uint8_t *base,
		   const uint32_t *offsets, uint32_t count, uint32_t word_size)
{
	FOR_WORD_SIZE(word_size, gather_as, differences, gaps, raw, base, offsets, count);
}

static uint64_t span(const uint32_t *gaps, uint32_t count)
{
	uint64_t words = count;

	for (size_t i = 0; i < count; i++)
		words += gaps[i];
	return words;
}

VEC void scatter_as(uint8_t *raw, const uint8_t *differences, const uint32_t *gaps, uint32_t count,
		    uint32_t word_size)
{
	size_t at = -(size_t)1, ahead = at;

	for (size_t i = 0; i < CHANGES_AHEAD && i < count; i++) {
		ahead += (size_t)gaps[i] + 1;
		__builtin_prefetch(raw + ahead * word_size, 1);
	}
	for (size_t i = 0; i < count; i++) {
		uint64_t stored = load_word(differences + i * word_size, word_size);

		/* Past the last change, the lines that the next batch is likely to start with. */
		ahead += i + CHANGES_AHEAD < count ? (size_t)gaps[i + CHANGES_AHEAD] + 1
						   : LINE / word_size;
		__builtin_prefetch(raw + ahead * word_size, 1);
		at += (size_t)gaps[i] + 1;
		store_word(raw + at * word_size,
			   load_word(raw + at * word_size, word_size) + stored +
				   is_not_negative(stored, word_size),
			   word_size);
	}
}

static void scatter(uint8_t *raw, const uint8_t *differences, const uint32_t *gaps, uint32_t count,
		    uint32_t word_size)
{
	FOR_WORD_SIZE(word_size, scatter_as, raw, differences, gaps, count);
}

#define COMBINE(type)                                                                              \
	(vu8)(adds ? VEC_AT(type, a + i) + VEC_AT(type, b + i)                                     \
		   : VEC_AT(type, a + i) - VEC_AT(type, b + i))

VEC void combine_as(uint8_t *to, const uint8_t *a, const uint8_t *b, uint32_t size, bool adds,
		    uint32_t word_size)
{
	size_t i = 0;

	for (; i + VEC_BYTES <= size; i += VEC_BYTES)
		VEC_AT(vu8, to + i) = word_size == 1   ? COMBINE(vu8)
				      : word_size == 2 ? COMBINE(vu16)
				      : word_size == 4 ? COMBINE(vu32)
						       : COMBINE(vu64);
	for (; i < size; i += word_size) {
		uint64_t first = load_word(a + i, word_size), second = load_word(b + i, word_size);

		store_word(to + i, adds ? first + second : first - second, word_size);
	}
}

static void subtract(uint8_t *to, const uint8_t *a, const uint8_t *b, uint32_t size,
		     uint32_t word_size)
{
	FOR_WORD_SIZE(word_size, combine_as, to, a, b, size, false);
}

static void add(uint8_t *to, const uint8_t *a, const uint8_t *b, uint32_t size, uint32_t word_size)
{
	FOR_WORD_SIZE(word_size, combine_as, to, a, b, size, true);
}

const struct delta_kernels
	ISA(delta_kernels) = { hash, find, gather, span, scatter, subtract, add };
