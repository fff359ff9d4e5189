/* The scaled codecs on a GPU. A warp holds N blocks, each with an equal part of a thread's share.
 */
#ifndef CODECS_SCALED_SCALED_CUH
#define CODECS_SCALED_SCALED_CUH

#include "codecs/tile.cuh"

#include "codecs/scaled/format.h"

#define WARP_BLOCKS (WARP * SHARE / CODEC_BLOCK)
#define WARP_BLOCKS_INT4 (2 * WARP_BLOCKS)

template <typename T, int N> struct warp_blocks {
	T scale[N], offset[N];
};

template <int N> DEVICE unsigned block_in_tile(int block)
{
	return (threadIdx.x / WARP * N + block) * (WARP * SHARE / N);
}

template <typename T, int N>
DEVICE uint64_t header_place(struct scaled_format format, int64_t first, int64_t total, int block)
{
	return scaled_place_of(format, sizeof(T) == 8, first + block_in_tile<N>(block), total)
		.header;
}

template <typename T, int N>
DEVICE warp_blocks<T, N> load_blocks(struct scaled_format format, const char *payload,
				     int64_t first, int64_t total)
{
	warp_blocks<T, N> blocks;

	EACH(b, N) {
		const T *header =
			(const T *)(payload + header_place<T, N>(format, first, total, b));
		bool exists = first + block_in_tile<N>(b) < total;

		blocks.scale[b] = exists ? header[0] : 1;
		blocks.offset[b] = exists && scaled_has_offset(format.code) ? header[1] : 0;
	}
	return blocks;
}

/* For blocks whose values are all finite. `values` may be `numbers`, here and below. */
template <typename T, int N>
DEVICE void finite_values_from_numbers(enum shmbuf_dtype code, const warp_blocks<T, N> &blocks,
				       const float *numbers, T *values)
{
	auto convert = [&](enum shmbuf_dtype constant) {
		EACH(i, SHARE)
			values[i] = SCALED_VALUE(constant, numbers[i],
						 (T)fabs(blocks.scale[i * N / SHARE]),
						 blocks.offset[i * N / SHARE]);
	};

	if (scaled_has_offset(code))
		convert(SHMBUF_UINT8);
	else
		convert(SHMBUF_INT8);
}

template <typename T, int N>
DEVICE void values_from_numbers(struct scaled_format format, const warp_blocks<T, N> &blocks,
				const float *numbers, T *values)
{
	EACH(i, SHARE) {
		T scale = blocks.scale[i * N / SHARE], offset = blocks.offset[i * N / SHARE];
		float number = numbers[i];

		values[i] = SCALED_VALUE(format.code, number, (T)fabs(scale), offset);
		if (scale < 0 && scaled_value_of_special(format, number) != 0)
			values[i] = scaled_value_of_special(format, number);
	}
}

/* Each of N lanes computes the scale of one block: float64 is slow on many GPUs. */
template <typename T, int N>
DEVICE warp_blocks<T, N> measure_blocks(struct scaled_format format, enum shmbuf_dtype dtype,
					const T *values, unsigned count)
{
	bool has_offset = scaled_has_offset(format.code), all_finite = true;
	T low = 0, high = 0;

	EACH(b, N) {
		T above = -INFINITY, below = -INFINITY;
		bool finite = true;

		EACH(i, SHARE / N) {
			T value = values[b * SHARE / N + i];

			finite &= is_finite(value);
			if (is_finite(value) && place_in_tile(b * SHARE / N + i) < count) {
				above = fmax(above, value);
				below = fmax(below, -value);
			}
		}
		above = warp_max(has_offset ? above : fmax(above, below));
		below = has_offset ? warp_max(below) : above;
		finite = __all_sync(FULL_WARP, finite);
		if (threadIdx.x % N == (unsigned)b) {
			high = is_finite(above) ? above : 0;
			low = is_finite(above) ? -below : 0;
			all_finite = finite;
		}
	}

	struct scaled_block mine = scaled_block_for(format, dtype, low, high, all_finite);
	warp_blocks<T, N> blocks;

	EACH(b, N) {
		blocks.scale[b] = __shfl_sync(FULL_WARP, (T)mine.scale, b);
		blocks.offset[b] = __shfl_sync(FULL_WARP, (T)mine.offset, b);
	}
	return blocks;
}

template <typename T, int N>
DEVICE void numbers_from_values(struct scaled_format format, const warp_blocks<T, N> &blocks,
				const T *values, float *numbers)
{
	EACH(i, SHARE) {
		T scale = blocks.scale[i * N / SHARE], offset = blocks.offset[i * N / SHARE];
		T number = SCALED_NUMBER(format.code, values[i], 1 / (T)fabs(scale), offset);

		numbers[i] = scaled_clamp(format, scale > 0, (float)number);
		if (scale < 0 && !is_finite(values[i]))
			numbers[i] = scaled_code_of_special(format, (float)values[i]);
	}
}

template <typename T, int N>
DEVICE void store_blocks(struct scaled_format format, char *payload, int64_t first, int64_t total,
			 const warp_blocks<T, N> &blocks)
{
	EACH(b, N) {
		T *header = (T *)(payload + header_place<T, N>(format, first, total, b));

		if (threadIdx.x % WARP || first + block_in_tile<N>(b) >= total)
			continue;
		header[0] = blocks.scale[b];
		if (scaled_has_offset(format.code))
			header[1] = blocks.offset[b];
	}
}

/* The codes of a quad fill 16 bits. A tile is padded to whole words, so each quad has them all. */
DEVICE void load_int4(const char *tile, unsigned count, float *numbers)
{
	EACH(q, QUADS) {
		unsigned place = place_in_tile(q * QUAD);
		uint32_t codes = place < count ? ((const uint16_t *)tile)[place / QUAD] : 0;

		EACH(i, QUAD)
			numbers[q * QUAD + i] = (float)scaled_int4(codes >> 4 * i);
	}
}

DEVICE void store_int4(char *tile, unsigned count, const uint32_t *codes)
{
	EACH(q, QUADS) {
		unsigned place = place_in_tile(q * QUAD);
		uint32_t packed = 0;

		EACH(i, QUAD)
			packed |= (codes[q * QUAD + i] & 15) << 4 * i;
		if (place < count)
			((uint16_t *)tile)[place / QUAD] = (uint16_t)packed;
	}
}

/* The values of the int4 tile that starts at element `first`, and has `count` that are needed. */
template <typename T>
DEVICE void read_int4(const char *payload, int64_t first, unsigned count, int64_t total, T *values)
{
	struct scaled_format format = scaled_format_of(SHMBUF_CODEC_INT4);
	float numbers[SHARE];

	load_int4(payload + scaled_place_of(format, sizeof(T) == 8, first, total).codes, count,
		  numbers);
	values_from_numbers(format, load_blocks<T, WARP_BLOCKS_INT4>(format, payload, first, total),
			    numbers, values);
}

template <typename T, int N>
DEVICE void encode_blocks(const struct fixed_args &args, struct scaled_format format)
{
	int64_t total = args.source.count;

	EACH_TILE(first, total) {
		unsigned count = tile_count(first, total);
		T values[SHARE], sent[SHARE];
		float numbers[SHARE];
		uint32_t codes[SHARE];
		char *tile =
			args.payload + scaled_place_of(format, sizeof(T) == 8, first, total).codes;
		unsigned padded = scaled_codes_size(format, count) * 8 / format.bits;

		load_source(args.source, first, count, values);

		warp_blocks<T, N> blocks =
			measure_blocks<T, N>(format, args.source.dtype, values, count);

		numbers_from_values(format, blocks, values, numbers);
		words_from_floats<CODES, SHARE>(format.code, numbers, codes);
		if (count < CODEC_TILE)
			EACH(i, SHARE)
				codes[i] = place_in_tile(i) < count ? codes[i] : 0;
		if (N == WARP_BLOCKS_INT4)
			store_int4(tile, padded, codes);
		else
			store_words<SHARE>(size_among<CODES>(format.code), tile, share_of(padded),
					   codes);
		store_blocks(format, args.payload, first, total, blocks);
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

template <typename T> DEVICE void encode_scaled(const struct fixed_args &args)
{
	encode_blocks<T, WARP_BLOCKS>(args, scaled_format_of(args.codec));
}

template <typename T> DEVICE void encode_int4(const struct fixed_args &args)
{
	encode_blocks<T, WARP_BLOCKS_INT4>(args, scaled_format_of(SHMBUF_CODEC_INT4));
}

#endif
