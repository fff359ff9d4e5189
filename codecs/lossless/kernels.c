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

const struct lossless_kernels ISA(lossless_kernels) = { encode, decode };

#if defined(BUILD_AVX512) && defined(__clang__)
#pragma clang attribute pop
#endif
