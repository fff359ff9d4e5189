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

enum block_form {
	BLOCK_MALFORMED,
	BLOCK_ELEMENTS, /* it was stored as it is */
	BLOCK_PLANES,
};

/* A warp's lossless_unpack_size() bytes of shared memory hold a plane's stages, then the planes. */
DEVICE uint8_t *warp_planes(uint8_t *work)
{
	static_assert(LOSSLESS_MAX_STAGES * sizeof(parsed_stage) == LOSSLESS_STAGE_TABLE,
		      "the host sizes the table");
	return work + LOSSLESS_STAGE_TABLE;
}

/* One whole warp decodes one block as far as its planes, or else copies it to `elements`. */
DEVICE enum block_form warp_unpack(uint8_t *work, uint8_t *elements, const struct chunked *in,
				   uint64_t block, uint32_t planes)
{
	uint64_t start = warp_block_start(in, block), end = warp_block_start(in, block + 1);
	uint32_t raw_size = chunk_raw_size(in->raw_size, LOSSLESS_BLOCK, block);

	if (!chunk_fits(in, LOSSLESS_BLOCK, block, start, end))
		return BLOCK_MALFORMED;

	struct block_reader r = { in->payload + start, 0, (uint32_t)(end - start) };
	struct parsed_stage *stages = (struct parsed_stage *)work;

	warp_prefetch(r.in, r.size);
	if (r.size == raw_size) {
		warp_copy(elements, r.in, raw_size);
		return BLOCK_ELEMENTS;
	}
	if (start % 4)
		return BLOCK_MALFORMED;
	ROLLED
	for (uint32_t p = 0; p < planes; p++) {
		uint32_t depth = parse_stages(&r, raw_size / planes, stages);

		lanes_sync();
		if (!depth ||
		    !read_stages(r.in, warp_planes(work) + p * lossless_plane_stride(planes),
				 stages, depth))
			return BLOCK_MALFORMED;
	}
	return r.at == r.size ? BLOCK_PLANES : BLOCK_MALFORMED;
}

#endif
