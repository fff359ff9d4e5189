/* The GPU kernels that encode and decode a whole `lossless` payload. */
#include "codecs/lossless/tile.cuh"

#include "codecs/lossless/block_encode.h"

/* A block's word of `progress` holds its size once it is coded, and later where it ends. */
#define HAS_SIZE (1ull << 62)
#define HAS_END (1ull << 63)

/*
 * Where a block starts: the sizes of those before it, back to one that knows its end. Blocks are
 * handed out in the order in which warps ask, so those that this one waits for are running.
 */
DEVICE uint64_t find_start(volatile unsigned long long *words, int64_t block, uint64_t index_size)
{
	uint64_t start = 0;

	for (int64_t other = block - 1 - lane();; other -= WARP) {
		unsigned long long word = other < 0 ? HAS_END | index_size : 0;

		while (!word)
			word = words[other];

		uint32_t nearest = __ffs(__ballot_sync(FULL_WARP, word >= HAS_END));

		start += lanes_sum(!nearest || lane() + 1 < nearest ? (uint32_t)word : 0);
		if (nearest)
			return start + __shfl_sync(FULL_WARP, word, nearest - 1) - HAS_END;
	}
}

DEVICE void encode_block(const lossless_encode_args &args, uint64_t block, uint8_t *coded,
			 uint8_t *work)
{
	volatile unsigned long long *words = args.progress + LOSSLESS_FIRST_BLOCK;
	const uint8_t *raw = args.raw + block * LOSSLESS_BLOCK;
	uint32_t raw_size = chunk_raw_size(args.raw_size, LOSSLESS_BLOCK, block);

	warp_prefetch(raw, raw_size);

	uint32_t size = block_encode(coded, raw, raw_size, args.layout, work);

	if (lane() == 0)
		words[block] = HAS_SIZE | size;

	uint64_t start = find_start(words, block, chunk_index_size(args.raw_size, LOSSLESS_BLOCK));

	if (lane() == 0) {
		words[block] = HAS_END | (start + size);
		if (block)
			store_u64(args.payload + (block - 1) * 8, start);
		if ((block + 1) * LOSSLESS_BLOCK >= args.raw_size)
			args.progress[LOSSLESS_PAYLOAD_SIZE] = start + size;
	}
	warp_copy(args.payload + start, size < raw_size ? coded : raw, size);
	lanes_sync();
}

/* The bound on threads leaves registers for as many warps as shared memory allows. */
#define RESIDENT_THREADS (LOSSLESS_RESIDENT_BLOCKS * LOSSLESS_WARPS * WARP)

KERNEL(lossless_encode, lossless_encode_args, RESIDENT_THREADS)
{
	DYNAMIC_SHARED(uint8_t, shared);

	for (;;) {
		uint64_t block = lanes_first(
			lane() ? 0 : atomicAdd(&args.progress[LOSSLESS_BLOCKS_TAKEN], 1ull));

		if (block * LOSSLESS_BLOCK >= args.raw_size)
			return;
		encode_block(args, block, args.coded + grid_thread() / WARP * LOSSLESS_BLOCK,
			     shared + threadIdx.x / WARP * LOSSLESS_WORK_SIZE(args.layout.planes));
	}
}

KERNEL(lossless_decode, lossless_decode_args, RESIDENT_THREADS)
{
	DYNAMIC_SHARED(uint8_t, shared);
	uint32_t planes = args.layout.planes;
	uint64_t block = grid_thread() / WARP;

	if (block * LOSSLESS_BLOCK >= args.in.raw_size)
		return;

	uint8_t *work = shared + threadIdx.x / WARP * lossless_unpack_size(planes);
	uint8_t *raw = args.raw + block * LOSSLESS_BLOCK;
	enum block_form form = warp_unpack(work, raw, &args.in, block, planes);
	const uint8_t *from[LOSSLESS_MAX_PLANES];

	EACH(p, (int)LOSSLESS_MAX_PLANES)
		from[p] = warp_planes(work) + p * lossless_plane_stride(planes);
	if (form == BLOCK_PLANES)
		merge_planes(raw, from,
			     chunk_raw_size(args.in.raw_size, LOSSLESS_BLOCK, block) / planes,
			     args.layout, false);
	else if (form == BLOCK_MALFORMED)
		atomicOr(args.malformed, 1U);
}
