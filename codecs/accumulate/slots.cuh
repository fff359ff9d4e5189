/*
 * The inputs that a thread cannot read its share of: threshold lists and `lossless` blocks. Each
 * warp unpacks one of the next few into a slot of shared memory, all at the same time, and then the
 * whole block adds them in order.
 */
#ifndef CODECS_ACCUMULATE_SLOTS_CUH
#define CODECS_ACCUMULATE_SLOTS_CUH

#include "codecs/sparse/sparse.cuh"

#include "codecs/accumulate/kernels.h"
#include "codecs/lossless/tile.cuh"

static_assert(LOSSLESS_TILE == CODEC_TILE, "the two decode the same tiles");
static_assert(SLOT_MEMORY / (LOSSLESS_STAGE_TABLE + LOSSLESS_WORK_BYTES) >=
		      CODEC_TILE * 8 / LOSSLESS_BLOCK,
	      "a tile of any input fits");

/* What it takes to turn a tile's marks into values. */
struct mark_source {
	struct mark_values by;
	const uint32_t *side_map; /* the tile's part, or NULL */
};

struct threshold_slot {
	uint32_t words[TILE_WORDS];
	struct mark_source source;
};

static_assert(sizeof(threshold_slot) <= THRESHOLD_SLOT_SIZE, "the host sizes the slots");

/* The same in all threads of a block. */
struct slot_queue {
	unsigned next, filled;
};

DEVICE const struct sum_input &input_at(const struct sum_args &args, unsigned index)
{
	return args.table ? args.table[index] : args.inputs[index];
}

DEVICE uint8_t *slot_at(unsigned slot_size, unsigned slot)
{
	DYNAMIC_SHARED(uint8_t, slots);

	return slots + slot * slot_size;
}

/* For each slot that holds a `lossless` block: what warp_unpack() made of it. */
DEVICE enum block_form *block_forms()
{
	__shared__ enum block_form forms[MAX_SLOTS];

	return forms;
}

/* For each of the first TILE_THREADS inputs: the next threshold entry that this block reads. */
DEVICE uint32_t *next_entries()
{
	__shared__ uint32_t next[TILE_THREADS];

	return next;
}

DEVICE void find_first_entries(const struct sum_args &args)
{
	if (!args.has_threshold || threadIdx.x >= args.input_count)
		return;

	struct sum_input input = input_at(args, threadIdx.x);
	int64_t first = args.first + (int64_t)blockIdx.x * args.tiles_per_block * CODEC_TILE;

	if (input.codec == SHMBUF_CODEC_THRESHOLD)
		next_entries()[threadIdx.x] = find_first_entry(input.data, input.size, first);
}

/* `size` is that of the message, which a side map may follow. */
DEVICE mark_source mark_source_of(const struct sum_input &input, uint64_t size, int64_t first,
				  int64_t total)
{
	float threshold = ((const struct sparse_header *)input.data)->threshold;
	const char *side_map = input.data + size + marks_size(first);

	return { mark_values_for(threshold, input.dtype),
		 input.size == size + marks_size(total) ? (const uint32_t *)side_map : NULL };
}

DEVICE void fill_threshold_slot(const struct sum_args &args, unsigned index, int64_t first)
{
	threshold_slot *slot = (threshold_slot *)slot_at(args.slot_size, threadIdx.x / WARP);
	struct sum_input input = input_at(args, index);
	uint32_t entries = entry_count_of(input.data, input.size);
	uint32_t next = index < TILE_THREADS ? next_entries()[index]
					     : find_first_entry(input.data, input.size, first);

	next = mark_entries(input.data, entries, next, first, slot->words);
	if (lane())
		return;
	slot->source = mark_source_of(input, threshold_size(entries), first, args.total);
	if (index < TILE_THREADS)
		next_entries()[index] = next;
}

/* Returns false if the block is malformed. One past the end of the tensor is left out. */
DEVICE_CALL bool fill_lossless_slot(struct chunked in, uint64_t block, unsigned planes,
				    unsigned slot_size)
{
	unsigned slot = threadIdx.x / WARP;
	uint8_t *work = slot_at(slot_size, slot);
	enum block_form form = block * LOSSLESS_BLOCK < in.raw_size
				       ? warp_unpack(work, warp_planes(work), &in, block, planes)
				       : BLOCK_ELEMENTS;

	if (lane() == 0)
		block_forms()[slot] = form;
	return form != BLOCK_MALFORMED;
}

/*
 * Unpack the inputs from number `index` of the tile at `first` on, as far as there are slots, and
 * return how many are filled. That goes on into the block's next tiles, unless there is a threshold
 * input, each of whose tiles starts at the entry where the one before ended.
 */
template <bool LOSSLESS>
DEVICE unsigned fill_slots(const struct sum_args &args, int64_t first, unsigned index)
{
	int64_t end = args.has_threshold ? first + 1 : span_end(args.count, args.tiles_per_block);
	unsigned warp = threadIdx.x / WARP, filled = 0, own_index = 0, part = 0;
	int64_t own_first = 0;

	ROLLED
	while (first < end) {
		unsigned needed = input_at(args, index).slots;

		if (filled + needed > args.slot_count)
			break;
		if (warp >= filled) {
			own_index = index;
			own_first = args.first + first;
			part = warp - filled;
		}
		filled += needed;
		if (++index == args.input_count) {
			index = 0;
			first += CODEC_TILE;
		}
	}

	const struct sum_input &input = input_at(args, own_index);

	__syncthreads();
	if (warp < filled && (!LOSSLESS || input.codec == SHMBUF_CODEC_THRESHOLD)) {
		fill_threshold_slot(args, own_index, own_first);
	} else if (warp < filled) {
		uint64_t planes = element_size(input.dtype);
		struct chunked in = { (const uint8_t *)input.data, input.size,
				      args.total * planes };

		if (!fill_lossless_slot(in, own_first * planes / LOSSLESS_BLOCK + part, planes,
					args.slot_size))
			atomicOr(args.faults, SUM_MALFORMED(SHMBUF_CODEC_LOSSLESS));
	}
	__syncthreads();
	return filled;
}

/* The first slot of an input's tile. The whole block calls this for each tile and input in turn. */
template <bool LOSSLESS>
DEVICE unsigned take_slots(const struct sum_args &args, slot_queue &queue, int64_t first,
			   unsigned index, unsigned needed)
{
	if (needed && queue.next == queue.filled)
		queue = { 0, fill_slots<LOSSLESS>(args, first, index) };
	queue.next += needed;
	return queue.next - needed;
}

/* Two quads fill a vector of each plane. */
template <unsigned PLANES, typename Word>
DEVICE void merge_share(const uint8_t *planes, unsigned transform, Word *words)
{
	EACH(pair, QUADS / 2) {
		vec v[LOSSLESS_MAX_PLANES];

		EACH(p, (int)PLANES) {
			const uint8_t *quad =
				planes + p * lossless_plane_stride(PLANES) + pair * 2 * WARP * QUAD;

			v[p] = load_u32(quad) | (vec)load_u32(quad + WARP * QUAD) << 32;
		}
		planes_to_elements(v, PLANES, transform);
		EACH(i, 8)
			words[pair * 8 + i] = v[i * PLANES / 8] >> i * PLANES % 8 * 8 &
					      UINT64_MAX >> (64 - 8 * PLANES);
	}
}

/* As load_words(), for the tile of a `lossless` input that starts at element `first`. */
template <typename Word>
DEVICE void load_lossless_words(const struct sum_args &args, enum shmbuf_dtype dtype, unsigned slot,
				int64_t first, unsigned count, Word *words)
{
	struct lossless_layout layout = lossless_layout_of(dtype);
	unsigned start =
		(unsigned)first * layout.planes % LOSSLESS_BLOCK + place_in_tile(0) * layout.planes;

	slot += start / LOSSLESS_BLOCK;
	start %= LOSSLESS_BLOCK;

	const uint8_t *block = warp_planes(slot_at(args.slot_size, slot));

	if (block_forms()[slot] != BLOCK_PLANES)
		load_words<SHARE>(layout.planes, (const char *)block + start,
				  { 0, WARP * QUAD, CODEC_TILE }, words);
	else if (layout.planes == 1)
		merge_share<1>(block + start, layout.transform, words);
	else if (layout.planes == 2)
		merge_share<2>(block + start / 2, layout.transform, words);
	else if (sizeof(Word) == 4 || layout.planes == 4)
		merge_share<4>(block + start / 4, layout.transform, words);
	else
		merge_share<8>(block + start / 8, layout.transform, words);
	if (count < CODEC_TILE)
		EACH(i, SHARE)
			words[i] = place_in_tile(i) < count ? words[i] : 0;
}

#endif
