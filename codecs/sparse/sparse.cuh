/* threshold and bitmap on a GPU. Four neighbouring threads share each word of marks. */
#ifndef CODECS_SPARSE_SPARSE_CUH
#define CODECS_SPARSE_SPARSE_CUH

#include "codecs/tile.cuh"

#include "codecs/sparse/format.h"

#define TILE_WORDS (CODEC_TILE / MARKS_PER_WORD)
#define TILE_WARPS (TILE_THREADS / WARP)
#define QUAD_MARKS ((MARK_HIT | MARK_SIGN) * 15)

static_assert(TILE_WORDS == TILE_THREADS, "a thread lists one word of a tile");

DEVICE unsigned shift_in_word()
{
	return threadIdx.x % 4 * 4;
}

/* For each quad of this thread's share, its marks, moved down to bit 0. */
DEVICE void load_marks(const uint32_t *tile, unsigned count, uint32_t *marks)
{
	EACH(q, QUADS) {
		unsigned place = place_in_tile(q * 4);

		marks[q] = place < count ? tile[place / MARKS_PER_WORD] >> shift_in_word() : 0;
	}
}

/* Each of the four threads stores the word of one quad, which makes one store for a warp. */
DEVICE void store_marks(uint32_t *tile, unsigned count, const uint32_t *marks)
{
	uint32_t mine = 0;

	EACH(q, QUADS) {
		uint32_t word = marks[q] << shift_in_word();

		word |= __shfl_xor_sync(FULL_WARP, word, 1);
		word |= __shfl_xor_sync(FULL_WARP, word, 2);
		mine = threadIdx.x % 4 == (unsigned)q ? word : mine;
	}

	unsigned index = place_in_tile(threadIdx.x % 4 * 4) / MARKS_PER_WORD;

	if (index * MARKS_PER_WORD < count)
		tile[index] = mine;
}

DEVICE float value_of_mark(const uint32_t *marks, int i, struct mark_values by)
{
	bool hit = marks[i / 4] & MARK_HIT << i % 4, sign = marks[i / 4] & MARK_SIGN << i % 4;

	return sign ? -(hit ? by.step : by.half_step) : hit ? by.step : by.none;
}

/* The entries that a threshold payload has room for, whatever its header says. */
DEVICE uint32_t entry_count_of(const char *payload, uint64_t size)
{
	uint64_t claimed = (uint32_t)((const struct sparse_header *)payload)->entries;

	return threshold_size(claimed) <= size ? (uint32_t)claimed : 0;
}

DEVICE uint32_t find_first_entry(const char *payload, uint64_t size, int64_t first)
{
	return entries_before(payload + sizeof(struct sparse_header), entry_count_of(payload, size),
			      first);
}

/* Called by the whole grid, whose threads each check some of the entries. */
DEVICE bool sparse_is_valid(int codec, const char *payload, uint64_t size, int64_t count)
{
	struct sparse_header header = *(const struct sparse_header *)payload;
	const char *entries = payload + sizeof(header);
	bool valid = !header_problem(header, codec, size, count);
	uint64_t end = valid && codec == SHMBUF_CODEC_THRESHOLD ? header.entries : 0;

	for (uint64_t i = grid_thread(); i < end; i += grid_threads()) {
		uint32_t position = entry_position(entry_at(entries, i));

		valid &= position <= count &&
			 position > (i ? entry_position(entry_at(entries, i - 1)) : 0);
	}
	return valid;
}

/* One warp marks the tile's entries from `next` on. Returns the next. */
DEVICE uint32_t mark_entries(const char *payload, uint32_t entries, uint32_t next, int64_t first,
			     uint32_t *tile)
{
	constexpr int AHEAD = 4;
	int taken;

	EACH(i, TILE_WORDS / WARP)
		tile[i * WARP + threadIdx.x % WARP] = 0;
	__syncwarp();
	do {
		int32_t loaded[AHEAD];

		EACH(k, AHEAD) {
			uint64_t index = (uint64_t)next + k * WARP + threadIdx.x % WARP;

			loaded[k] =
				index < entries
					? entry_at(payload + sizeof(struct sparse_header), index)
					: 0;
		}
		taken = 0;
		EACH(k, AHEAD) {
			uint32_t place = entry_position(loaded[k]) - 1 - (uint32_t)first;

			if (place < CODEC_TILE)
				atomicOr(&tile[place / MARKS_PER_WORD],
					 (loaded[k] < 0 ? MARK_HIT | MARK_SIGN : MARK_HIT)
						 << place % MARKS_PER_WORD);
			taken += __popc(__ballot_sync(FULL_WARP, place < CODEC_TILE));
		}
		next += taken;
	} while (taken == AHEAD * WARP);
	return next;
}

/* The sum of `value` over the threads before this one, and over all. */
DEVICE uint32_t block_sum_before(uint32_t value, uint32_t *total)
{
	__shared__ uint32_t of_warp[TILE_WARPS];
	uint32_t before = warp_running_sum(value) - value;

	__syncthreads();
	if (threadIdx.x % WARP == WARP - 1)
		of_warp[threadIdx.x / WARP] = before + value;
	__syncthreads();
	*total = 0;
	EACH(warp, TILE_WARPS) {
		before += (unsigned)warp < threadIdx.x / WARP ? of_warp[warp] : 0;
		*total += of_warp[warp];
	}
	return before;
}

/* Returns how many it marked. */
template <typename T>
DEVICE uint32_t mark_share(const struct sparse_args &args, int64_t first, unsigned count,
			   const T *values, uint32_t *marks)
{
	uint32_t side_marks[QUADS] = { 0 }, marked = 0;
	bool finite = true;

	EACH(q, QUADS)
		marks[q] = 0;
	EACH(i, SHARE) {
		marks[i / 4] |= (fabs(values[i]) >= args.values.step ? MARK_HIT << i % 4 : 0) |
				(values[i] <= -args.values.half_step ? MARK_SIGN << i % 4 : 0);
		finite &= is_finite(values[i]);
	}
	if (!finite) {
		args.totals->not_finite = 1;
		EACH(i, SHARE) {
			if (!is_finite(values[i])) {
				marks[i / 4] &= ~((MARK_HIT | MARK_SIGN) << i % 4);
				side_marks[i / 4] |= side_mark_of(values[i]) << i % 4;
			}
		}
	}
	store_marks(args.marks + first / MARKS_PER_WORD, count, marks);
	store_marks(args.side_map + first / MARKS_PER_WORD, count, side_marks);
	EACH(q, QUADS)
		marked += __popc((marks[q] | marks[q] >> 16) & 0xffff);
	return marked;
}

template <typename T> DEVICE void find_peak(const struct sparse_args &args)
{
	T peak = 0;

	EACH_TILE(first, args.source.count) {
		T values[SHARE];

		load_source(args.source, first, tile_count(first, args.source.count), values);
		EACH(i, SHARE)
			peak = is_finite(values[i]) ? fmax(peak, fabs(values[i])) : peak;
	}
	peak = warp_max(peak);

	/* Most warps find a larger peak there already, and skip the atomic. */
	if (threadIdx.x % WARP == 0 && f64_bits(peak) > args.totals->peak_bits)
		atomicMax(&args.totals->peak_bits, (unsigned long long)f64_bits(peak));
}

template <typename T> DEVICE void scan_sparse(const struct sparse_args &args)
{
	struct encode_source source = args.source;
	uint32_t marked = 0, total;

	/* Undoing computes residual + sent - input, so it loads the input by itself. */
	if (args.mode & SCAN_UNDO)
		source.residual = NULL;
	EACH_TILE_OF_SPAN(first, source.count, args.tiles_per_block) {
		unsigned count = tile_count(first, source.count);
		T values[SHARE], sent[SHARE];
		uint32_t marks[QUADS];

		load_source(source, first, count, values);
		if (args.mode & SCAN_MARK)
			marked += mark_share(args, first, count, values, marks);
		else
			load_marks(args.marks + first / MARKS_PER_WORD, count, marks);
		if (args.mode == SCAN_MARK || !args.source.residual)
			continue;
		EACH(i, SHARE)
			sent[i] = value_of_mark(marks, i, args.values);
		if (args.mode & SCAN_UNDO) {
			T kept[SHARE];

			load_values(source.residual_dtype, args.source.residual, first, count,
				    kept);
			EACH(i, SHARE) {
				T input = values[i];

				values[i] = sent[i] + kept[i];
				sent[i] = input;
			}
		}
		store_residual(args.source, first, count, values, sent);
	}
	block_sum_before(marked, &total);
	if (threadIdx.x == 0 && args.mode & SCAN_MARK) {
		args.block_counts[blockIdx.x] = total;
		atomicAdd(&args.totals->marked, total);
	}
}

/* A block adds up the counts of those before it itself, so it waits for none of them. */
DEVICE void list_marks(const struct sparse_args &args)
{
	uint32_t earlier = 0, listed, total;

	for (unsigned block = threadIdx.x; block < blockIdx.x; block += TILE_THREADS)
		earlier += args.block_counts[block];
	block_sum_before(earlier, &listed);
	EACH_TILE_OF_SPAN(first, args.source.count, args.tiles_per_block) {
		int64_t start = first + threadIdx.x * MARKS_PER_WORD;
		uint32_t word = start < args.source.count ? args.marks[start / MARKS_PER_WORD] : 0,
			 hits = word & 0xffff;
		uint32_t index = listed + block_sum_before(__popc(hits), &total);

		for (; hits && index < args.most_entries; hits &= hits - 1) {
			int bit = __ffs(hits) - 1;
			int32_t position = (int32_t)(start + bit + 1);

			args.entries[index++] = word & MARK_SIGN << bit ? -position : position;
		}
		if (hits && args.drop_rest)
			args.marks[start / MARKS_PER_WORD] = word & ~(hits | hits << 16);
		listed += total;
	}
}

#endif
