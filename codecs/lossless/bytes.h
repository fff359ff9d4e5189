/*
 * Vectors of bytes. A `vec` is one or more 64-bit words, on which & | ^ << >> work; the lanes
 * together hold STRIDE consecutive bytes. Each instruction set supplies:
 *
 *   vec_splat, vec_load, vec_store     the last two in working memory
 *   vec_add, vec_sub, vec_min          byte by byte; the limit of vec_min() is below 128
 *   vec_negative                       255 where the top bit is set, else 0
 *   vec_sums                           the sum of each word's bytes
 *   vec_at_least, vec_tally            which bytes reach 1 to 127; add 1 to each flagged byte
 *   vec_compress, vec_expand           flagged bytes to and from a run; the count is all lanes'
 *   vec_pack, vec_unpack               fields of 1 to 7 bits to and from the payload
 *   vec_unzip, vec_zip                 two vectors to and from their even and odd bytes
 *
 * vec_pack() and vec_unpack() are told how many fields are `left`. A GPU stops there, and a CPU
 * goes on for up to LOSSLESS_OVERRUN bytes.
 */
#ifndef CODECS_LOSSLESS_BYTES_H
#define CODECS_LOSSLESS_BYTES_H

#include "codecs/lossless/format.h"
#include "codecs/lossless/lanes.h"

#define EACH_BYTE(byte) (0x0101010101010101ull * (byte))

#if defined(BUILD_AVX512)
#define VEC_BYTES 64u
#define X86(name) _mm512_##name
#define X86_WHOLE(name) _mm512_##name##_si512
#define RAW(v) ((__m512i)(v))
#elif defined(BUILD_AVX2)
#define VEC_BYTES 32u
#define X86(name) _mm256_##name
#define X86_WHOLE(name) _mm256_##name##_si256
#define RAW(v) ((__m256i)(v))
#else
#define VEC_BYTES 8u
#endif
#define STRIDE (VEC_BYTES * LANES)

/* The commonest width of an escape stage. Vector units and GPUs have loops of their own for it. */
#define COMMON_WIDTH 2u
#define HAS_COMMON_LOOPS (STRIDE > 8)

#if VEC_BYTES > 8
#include <immintrin.h>

#define ASCENDING 0x0706050403020100ull

typedef unsigned long long vec __attribute__((vector_size(VEC_BYTES)));

/* What AVX2 and AVX-512 do alike. */
INLINE vec vec_splat(uint8_t byte)
{
	return (vec)X86(set1_epi8)((char)byte);
}

INLINE vec vec_load(const uint8_t *from)
{
	return (vec)X86_WHOLE(loadu)((const void *)from);
}

INLINE void vec_store(uint8_t *to, vec v)
{
	X86_WHOLE(storeu)((void *)to, RAW(v));
}

INLINE void vec_stream(uint8_t *to, vec v)
{
	X86_WHOLE(stream)((void *)to, RAW(v));
}

INLINE vec vec_add(vec a, vec b)
{
	return (vec)X86(add_epi8)(RAW(a), RAW(b));
}

INLINE vec vec_sub(vec a, vec b)
{
	return (vec)X86(sub_epi8)(RAW(a), RAW(b));
}

INLINE vec vec_min(vec v, uint8_t limit)
{
	return (vec)X86(min_epu8)(RAW(v), RAW(vec_splat(limit)));
}

INLINE vec vec_sums(vec v)
{
	return (vec)X86(sad_epu8)(RAW(v), X86_WHOLE(setzero)());
}
#else
typedef uint64_t vec;
#endif

/* In each part of 2 * `half` bits, move the `bits` at the bottom of the upper half down to `bits`.
 */
INLINE vec close_gap(vec v, uint64_t lower_halves, uint32_t half, uint32_t bits)
{
	return (v & lower_halves) | (v & ~lower_halves) >> (half - bits);
}

/* The reverse, which drops any other bits. `low_bits` has the lowest bit of each part. */
INLINE vec open_gap(vec v, uint64_t low_bits, uint32_t half, uint32_t bits)
{
	uint64_t lower = (low_bits << bits) - low_bits;

	return (v & lower) | (v << (half - bits) & lower << half);
}

/* Eight fields at the bottom of each word become its eight bytes. */
INLINE vec fields_to_bytes(vec v, uint32_t width)
{
	v = open_gap(v, 1, 32, 4 * width);
	v = open_gap(v, 0x0000000100000001, 16, 2 * width);
	return open_gap(v, 0x0001000100010001, 8, width);
}

#if defined(BUILD_AVX512)
#include "codecs/lossless/bytes_avx512.h"
#elif defined(BUILD_AVX2)
#include "codecs/lossless/bytes_avx2.h"
#else
#include "codecs/lossless/bytes_words.h"
#endif

/* The bits of `a` where `mask` has a one, and those of `b` elsewhere. */
INLINE vec vec_blend(uint8_t mask, vec a, vec b)
{
	return (a & EACH_BYTE(mask)) | (b & ~EACH_BYTE(mask));
}

/* Which bytes are `limit`, where none is more. */
INLINE vec_flags vec_saturated(vec v, uint8_t limit)
{
#ifdef BUILD_AVX2
	return _mm256_cmpeq_epi8(RAW(v), RAW(vec_splat(limit)));
#else
	return vec_at_least(v, limit);
#endif
}

/* Signed bytes in the order 0, -1, 1, -2, ... */
INLINE vec vec_zigzag(vec v)
{
	return (VEC_BYTES > 8 ? vec_add(v, v) : v << 1 & EACH_BYTE(0xfe)) ^ vec_negative(v);
}

INLINE vec vec_unzigzag(vec v)
{
	return (v >> 1 & EACH_BYTE(0x7f)) ^ vec_negative(v << 7);
}

/* Prefetches the next block a little in each iteration. A GPU's other warps hide that latency. */
INLINE void prefetch_stride(const uint8_t *from, uint32_t planes)
{
#if VEC_BYTES > 8
	for (uint32_t i = 0; i < STRIDE * planes; i += 64)
		__builtin_prefetch(from + i, 0, 2);
#else
	(void)from, (void)planes;
#endif
}

/* Copy between working memory and the payload, where a GPU has only 4-byte alignment. */
INLINE void copy_words(uint8_t *to, const uint8_t *from, uint32_t size)
{
#if LANES > 1
	constexpr int AHEAD = 8, ROW = LANES * 4;
	uint32_t i = lane() * 4;

	ROLLED
	for (; i + (AHEAD - 1) * ROW < size; i += AHEAD * ROW) {
		uint32_t words[AHEAD];

		EACH(k, AHEAD)
			words[k] = load_u32(from + i + k * ROW);
		EACH(k, AHEAD)
			store_u32(to + i + k * ROW, words[k]);
	}
	ROLLED
	for (; i < size; i += ROW)
		store_u32(to + i, load_u32(from + i));
#else
	memcpy(to, from, size);
#endif
}

#endif
