/* Finding, taking and applying differences, compiled once for each instruction set. */
#include "codecs/delta/kernels.h"

#include "shmbuf/simd/isa.h"
#include "shmbuf/simd/vec.h"

#include <string.h>

#define LINE 64
#define PREFETCH_DISTANCE 2048

/* The changes of a line that are listed without a branch, which would be mispredicted. */
#define USUAL_CHANGES 4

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

/* A bit for each byte of a vector that differs. */
VEC uint64_t differing_bytes(const uint8_t *a, const uint8_t *b)
{
#if defined(BUILD_AVX512)
	return _mm512_cmpneq_epi8_mask((__m512i)VEC_AT(vu8, a), (__m512i)VEC_AT(vu8, b));
#elif defined(BUILD_AVX2)
	return ~(uint32_t)_mm256_movemask_epi8((__m256i)(VEC_AT(vu8, a) == VEC_AT(vu8, b)));
#else
	vu64 flags = (vu64)(VEC_AT(vu8, a) != VEC_AT(vu8, b)) & 0x8040201008040201;

	/* The product has the sum of a word's bytes in its top one. */
	return flags[0] * 0x0101010101010101 >> 56 | flags[1] * 0x0101010101010101 >> 56 << 8;
#endif
}

/* A bit for the first byte of each word of a line that differs. */
VEC uint64_t differing_words(const uint8_t *a, const uint8_t *b, uint32_t word_size)
{
	uint64_t bits = 0;

	for (uint32_t i = 0; i < LINE; i += VEC_BYTES)
		bits |= differing_bytes(a + i, b + i) << i;
	for (uint32_t shift = 1; shift < word_size; shift *= 2)
		bits |= bits >> shift;
	return bits & UINT64_MAX / ((1U << word_size) - 1);
}

VEC uint32_t *list_bits(uint32_t *to, uint64_t bits, uint32_t first)
{
#ifdef BUILD_PORTABLE
	for (; bits; bits &= bits - 1)
		*to++ = first + __builtin_ctzll(bits);
	return to;
#else
	uint32_t *end = to + __builtin_popcountll(bits);

	do {
		for (int i = 0; i < USUAL_CHANGES; i++, bits &= bits - 1) {
			uint32_t offset = first + (uint32_t)_tzcnt_u64(bits);

			__asm__(""
				: "+r"(offset)); /* separate stores are cheaper than a vector's */
			*to++ = offset;
		}
	} while (bits);
	return end;
#endif
}

VEC uint32_t find_as(uint32_t *offsets, uint32_t wanted, const uint8_t *raw, const uint8_t *base,
		     uint32_t *at, uint32_t size, uint32_t word_size)
{
	uint32_t *to = offsets, *full = offsets + wanted;
	size_t i = *at;

	for (; i + LINE <= size && to < full; i += LINE) {
		__builtin_prefetch(raw + i + PREFETCH_DISTANCE);
		to = list_bits(to, differing_words(raw + i, base + i, word_size), i);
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
VEC void gather_as(uint8_t *differences, const uint8_t *raw, const uint8_t *base,
		   const uint32_t *offsets, uint32_t count, uint32_t word_size)
{
	for (size_t i = 0; i < count; i++) {
		uint64_t difference = load_word(raw + offsets[i], word_size) -
				      load_word(base + offsets[i], word_size);

		store_word(differences + i * word_size,
			   difference - is_not_negative(difference, word_size), word_size);
	}
}

static void gather(uint8_t *differences, const uint8_t *raw, const uint8_t *base,
		   const uint32_t *offsets, uint32_t count, uint32_t word_size)
{
	FOR_WORD_SIZE(word_size, gather_as, differences, raw, base, offsets, count);
}

VEC void scatter_as(uint8_t *raw, const uint8_t *differences, const uint32_t *offsets,
		    uint32_t count, uint32_t word_size)
{
	for (size_t i = 0; i < count; i++) {
		uint64_t stored = load_word(differences + i * word_size, word_size);
		uint8_t *word = raw + offsets[i];

		store_word(word,
			   load_word(word, word_size) + stored + is_not_negative(stored, word_size),
			   word_size);
	}
}

static void scatter(uint8_t *raw, const uint8_t *differences, const uint32_t *offsets,
		    uint32_t count, uint32_t word_size)
{
	FOR_WORD_SIZE(word_size, scatter_as, raw, differences, offsets, count);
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

const struct delta_kernels ISA(delta_kernels) = { find, gather, scatter, subtract, add };
