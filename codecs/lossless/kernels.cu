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

/* The host's probe, without its limits on the search: it finds all that the host would. */
template <typename Word> DEVICE void probe_sample(const lossless_probe_args &args)
{
	uint32_t threads = (uint32_t)grid_threads() / args.plan.samples;
	uint32_t index = (uint32_t)grid_thread() / threads,
		 thread = (uint32_t)grid_thread() % threads;
	uint64_t place = probe_place(args.words, args.plan.samples, index);
	const Word *sample = (const Word *)args.raw + place;
	uint32_t nonzero = 0, regular = 0, start = PROBE_WORDS - args.plan.length;

	for (int i = 0; i < (int)PROBE_WORDS; i++) {
		Word word = sample[i], last = sample[i - 1], next = 2 * last - sample[i - 2];

		start = word && (uint32_t)i < start ? i : start;
		nonzero += word != 0;
		regular += word && (word == last || word == next);
	}

	bool zeros = nonzero <= args.plan.few, hit = zeros || regular > PROBE_WORDS / 2;

	if (hit && thread)
		return;
	for (uint32_t back = thread + 1; !hit && back <= place && back <= PROBE_WINDOW;
	     back += threads) {
		const Word *ours = sample + start, *earlier = ours - back;
		uint32_t same = 0;

		while (same < args.plan.length && ours[same] == earlier[same])
			same++;
		hit = same == args.plan.length;
	}
	if (hit)
		atomicOr(zeros ? &args.found->zeros : &args.found->repeats, 1U << index);
}

KERNEL(lossless_probe, lossless_probe_args, LOSSLESS_PROBE_THREADS)
{
	if (args.word_size == 1)
		probe_sample<uint8_t>(args);
	else if (args.word_size == 2)
		probe_sample<uint16_t>(args);
	else if (args.word_size == 4)
		probe_sample<uint32_t>(args);
	else
		probe_sample<uint64_t>(args);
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
