/* Decoding `lossless` payloads inside a kernel. They start on a multiple of 4 bytes. */
#ifndef CODECS_LOSSLESS_TILE_CUH
#define CODECS_LOSSLESS_TILE_CUH

#include "cudadrv/kernel.cuh"

#include "codecs/lossless/block_decode.h"
#include "codecs/lossless/kernels.h"

/* Prefetch all the cache lines at once, so that the loops that follow wait for memory only once. */
DEVICE void warp_prefetch(const uint8_t *data, uint32_t size)
{
#ifdef __CUDACC__
	for (uint32_t i = lane() * 128; i < size; i += WARP * 128)
		asm volatile("prefetch.L1 [%0];" : : "l"(data + i));
#else
	(void)data, (void)size;
#endif
}

DEVICE void warp_copy(uint8_t *to, const uint8_t *from, uint32_t size)
{
	uint32_t words = ((uintptr_t)to | (uintptr_t)from) % 4 ? 0 : size / 4 * 4;

	copy_words(to, from, words);
	for (uint32_t i = words + lane(); i < size; i += WARP)
		to[i] = from[i];
}

/* Every lane gets the same answer, even if the index is changing. */
DEVICE uint64_t warp_block_start(const struct chunked *in, uint64_t block)
{
	const uint8_t *entry = in->payload + block * 8;

	if (block * LOSSLESS_BLOCK >= in->raw_size)
		return in->size;
	if (!block)
		return chunk_index_size(in->raw_size, LOSSLESS_BLOCK);
	return lanes_first(load_u32(entry - 8)) | (uint64_t)lanes_first(load_u32(entry - 4)) << 32;
}

/* One whole warp decodes one block. Returns false if it is malformed. */
DEVICE bool warp_decode(uint8_t *raw, const struct chunked *in, uint64_t block,
			struct lossless_layout layout, uint8_t *work)
{
	uint64_t start = warp_block_start(in, block), end = warp_block_start(in, block + 1);
	uint32_t raw_size = chunk_raw_size(in->raw_size, LOSSLESS_BLOCK, block);

	if (!chunk_fits(in, LOSSLESS_BLOCK, block, start, end))
		return false;
	warp_prefetch(in->payload + start, end - start);
	if (end - start < raw_size)
		return start % 4 == 0 && block_decode(raw, raw_size, in->payload + start,
						      end - start, layout, work, false);
	warp_copy(raw, in->payload + start, raw_size);
	return true;
}

/*
 * Decode into `shared` the blocks that hold LOSSLESS_TILE computable elements from `first` on. All
 * threads of a block of at least two warps call this, between two __syncthreads(). It returns
 * false to a warp that found its block malformed.
 */
DEVICE_CALL bool lossless_tile(const char *payload, uint64_t size, enum shmbuf_dtype dtype,
			       int64_t count, int64_t first, unsigned char *shared)
{
	struct lossless_layout layout = lossless_layout_of(dtype);
	struct chunked in = { (const uint8_t *)payload, size, (uint64_t)count * layout.planes };
	uint32_t blocks = lossless_tile_blocks(layout.planes), warp = threadIdx.x / WARP;
	uint32_t warps = lossless_tile_warps(layout.planes);
	uint64_t start = (uint64_t)first * layout.planes, first_block = start / LOSSLESS_BLOCK;
	bool valid = true;

	for (uint32_t i = warp; warp < warps && i < blocks; i += warps) {
		if ((first_block + i) * LOSSLESS_BLOCK < in.raw_size)
			valid &= warp_decode(
				shared + i * LOSSLESS_BLOCK, &in, first_block + i, layout,
				shared + blocks * LOSSLESS_BLOCK + warp * LOSSLESS_WORK_BYTES);
		lanes_sync();
	}
	return valid;
}

#endif
