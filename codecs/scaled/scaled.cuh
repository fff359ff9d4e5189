/* The scaled codecs on a GPU. A warp holds two blocks: the two halves of each thread's share. */
#ifndef CODECS_SCALED_SCALED_CUH
#define CODECS_SCALED_SCALED_CUH

#include "codecs/tile.cuh"

#include "codecs/scaled/format.h"

#define BLOCK_SHARE (CODEC_BLOCK / WARP)
#define WARP_BLOCKS (SHARE / BLOCK_SHARE)

template <typename T> struct warp_blocks {
	T scale[WARP_BLOCKS], offset[WARP_BLOCKS];
};

DEVICE unsigned block_in_tile(int block)
{
	return (threadIdx.x / WARP * WARP_BLOCKS + block) * CODEC_BLOCK;
}

template <typename T>
DEVICE uint64_t header_place(enum shmbuf_dtype code, int64_t first, int64_t total, int block)
{
	return scaled_place_of(code, sizeof(T) == 8, first + block_in_tile(block), total).header;
}

template <typename T>
DEVICE warp_blocks<T> load_blocks(enum shmbuf_dtype code, const char *payload, int64_t first,
				  int64_t total)
{
	warp_blocks<T> blocks;

	EACH(b, WARP_BLOCKS) {
		const T *header = (const T *)(payload + header_place<T>(code, first, total, b));
		bool exists = first + block_in_tile(b) < total;

		blocks.scale[b] = exists ? header[0] : 1;
		blocks.offset[b] = exists && scaled_has_offset(code) ? header[1] : 0;
	}
	return blocks;
}

/* For blocks whose values are all finite. `values` may be `numbers`, here and below. */
template <typename T>
DEVICE void finite_values_from_numbers(enum shmbuf_dtype code, const warp_blocks<T> &blocks,
				       const float *numbers, T *values)
{
	auto convert = [&](enum shmbuf_dtype constant) {
		EACH(i, SHARE)
			values[i] = SCALED_VALUE(constant, numbers[i],
						 (T)fabs(blocks.scale[i / BLOCK_SHARE]),
						 blocks.offset[i / BLOCK_SHARE]);
	};

	if (scaled_has_offset(code))
		convert(SHMBUF_UINT8);
	else
		convert(SHMBUF_INT8);
}

template <typename T>
DEVICE void values_from_numbers(struct scaled_format format, const warp_blocks<T> &blocks,
				const float *numbers, T *values)
{
	EACH(i, SHARE) {
		T scale = blocks.scale[i / BLOCK_SHARE], offset = blocks.offset[i / BLOCK_SHARE];
		float number = numbers[i];

		values[i] = SCALED_VALUE(format.code, number, (T)fabs(scale), offset);
		if (scale < 0 && scaled_value_of_special(format, number) != 0)
			values[i] = scaled_value_of_special(format, number);
	}
}

/* Even lanes compute one block's scale and odd lanes the other's: float64 is slow on many GPUs. */
template <typename T>
DEVICE warp_blocks<T> measure_blocks(struct scaled_format format, enum shmbuf_dtype dtype,
				     const T *values, unsigned count)
{
	bool has_offset = scaled_has_offset(format.code), all_finite = true;
	T low = 0, high = 0;

	EACH(b, WARP_BLOCKS) {
		T above = -INFINITY, below = -INFINITY;
		bool finite = true;

		EACH(i, BLOCK_SHARE) {
			T value = values[b * BLOCK_SHARE + i];

			finite &= is_finite(value);
			if (is_finite(value) && place_in_tile(b * BLOCK_SHARE + i) < count) {
				above = fmax(above, value);
				below = fmax(below, -value);
			}
		}
		above = warp_max(has_offset ? above : fmax(above, below));
		below = has_offset ? warp_max(below) : above;
		finite = __all_sync(FULL_WARP, finite);
		if (threadIdx.x % WARP_BLOCKS == (unsigned)b) {
			high = is_finite(above) ? above : 0;
			low = is_finite(above) ? -below : 0;
			all_finite = finite;
		}
	}

	struct scaled_block mine = scaled_block_for(format, dtype, low, high, all_finite);
	warp_blocks<T> blocks;

	EACH(b, WARP_BLOCKS) {
		blocks.scale[b] = __shfl_sync(FULL_WARP, (T)mine.scale, b);
		blocks.offset[b] = __shfl_sync(FULL_WARP, (T)mine.offset, b);
	}
	return blocks;
}

template <typename T>
DEVICE void numbers_from_values(struct scaled_format format, const warp_blocks<T> &blocks,
				const T *values, float *numbers)
{
	EACH(i, SHARE) {
		T scale = blocks.scale[i / BLOCK_SHARE], offset = blocks.offset[i / BLOCK_SHARE];
		T number = SCALED_NUMBER(format.code, values[i], 1 / (T)fabs(scale), offset);

		numbers[i] = scaled_clamp(format, scale > 0, (float)number);
		if (scale < 0 && !is_finite(values[i]))
			numbers[i] = scaled_code_of_special(format, (float)values[i]);
	}
}

template <typename T>
DEVICE void store_blocks(enum shmbuf_dtype code, char *payload, int64_t first, int64_t total,
			 const warp_blocks<T> &blocks)
{
	EACH(b, WARP_BLOCKS) {
		T *header = (T *)(payload + header_place<T>(code, first, total, b));

		if (threadIdx.x % WARP || first + block_in_tile(b) >= total)
			continue;
		header[0] = blocks.scale[b];
		if (scaled_has_offset(code))
			header[1] = blocks.offset[b];
	}
}

template <typename T> DEVICE void encode_scaled(const struct fixed_args &args)
{
	struct scaled_format format = scaled_format_of(args.codec);
	int64_t total = args.source.count;

	EACH_TILE(first, total) {
		unsigned count = tile_count(first, total);
		T values[SHARE], sent[SHARE];
		float numbers[SHARE];
		uint32_t codes[SHARE];

		load_source(args.source, first, count, values);

		warp_blocks<T> blocks = measure_blocks(format, args.source.dtype, values, count);

		numbers_from_values(format, blocks, values, numbers);
		words_from_floats<CODES, SHARE>(format.code, numbers, codes);
		if (count < CODEC_TILE)
			EACH(i, SHARE)
				codes[i] = place_in_tile(i) < count ? codes[i] : 0;
		store_words<SHARE>(
			size_among<CODES>(format.code),
			args.payload +
				scaled_place_of(format.code, sizeof(T) == 8, first, total).codes,
			share_of(scaled_codes_size(format.code, count) / element_size(format.code)),
			codes);
		store_blocks(format.code, args.payload, first, total, blocks);
		if (!args.source.residual)
			continue;
		EACH(i, SHARE)
			codes[i] &= element_size(format.code) == 1 ? 0xff : 0xffff;
		floats_from_words<CODES, SHARE>(format.code, codes, numbers);
		values_from_numbers(format, blocks, numbers, sent);
		round_share(args.source.dtype, sent);
		store_residual(args.source, first, count, values, sent);
	}
}

#endif
