/* The block coder, compiled once for each instruction set. */
#ifdef BUILD_AVX512
/* Beyond x86-64-v4: lossless.c uses the AVX2 kernels on a CPU that lacks these. */
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512vbmi,avx512vbmi2"))), apply_to = function)
#else
#pragma GCC target("avx512vbmi,avx512vbmi2")
#endif
#endif

#include "codecs/lossless/kernels.h"

#include "codecs/lossless/block_decode.h"
#include "codecs/lossless/block_encode.h"
#include "shmbuf/simd/isa.h"

static uint32_t encode(uint8_t *out, const uint8_t *raw, uint32_t size,
		       struct lossless_layout layout)
{
	_Alignas(64) uint8_t work[LOSSLESS_WORK_BYTES];

	return block_encode(out, raw, size, layout, work);
}

static bool decode(uint8_t *raw, uint32_t raw_size, const uint8_t *in, uint32_t size,
		   struct lossless_layout layout, bool streaming)
{
	_Alignas(64) uint8_t work[LOSSLESS_WORK_BYTES];

	return block_decode(raw, raw_size, in, size, layout, work, streaming);
}

static void split(uint8_t *planes, const uint8_t *raw, uint32_t size, uint8_t word_size)
{
	_Alignas(64) uint8_t work[LOSSLESS_WORK_BYTES];

	for (uint32_t done = 0; done < size; done += LOSSLESS_BLOCK) {
		uint32_t count = chunk_raw_size(size - done, LOSSLESS_BLOCK, 0) / word_size;

		split_planes(work, raw + done, count, (struct lossless_layout){ word_size });
		for (uint32_t p = 0; p < word_size; p++)
			memcpy(planes + (p * size + done) / word_size,
			       work + p * lossless_plane_stride(word_size), count);
	}
}

static void merge(uint8_t *raw, const uint8_t *planes, uint32_t size, uint8_t word_size)
{
	const uint8_t *from[LOSSLESS_MAX_PLANES] = { 0 };
	uint32_t count = size / word_size;

	for (size_t p = 0; p < word_size; p++)
		from[p] = planes + p * count;
	merge_planes(raw, from, count, (struct lossless_layout){ word_size }, false);
}

const struct lossless_kernels ISA(lossless_kernels) = { encode, decode, split, merge };

#if defined(BUILD_AVX512) && defined(__clang__)
#pragma clang attribute pop
#endif
