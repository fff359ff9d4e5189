/*
 * How a block holds a tile. Each thread has a share of four quads of neighbouring elements, placed
 * so that a warp reads one run of memory with each instruction, and holds two whole CODEC_BLOCKs.
 */
#ifndef CODECS_TILE_CUH
#define CODECS_TILE_CUH

#include "cudadrv/kernel.cuh"

#include "codecs/codec.h"
#include "codecs/encode_args.h"

#define SHARE (CODEC_TILE / TILE_THREADS)
#define QUADS (SHARE / 4)

/* Where in the tile the i-th element of this thread's share is. */
DEVICE unsigned place_in_tile(int i)
{
	return threadIdx.x / WARP * (WARP * SHARE) + threadIdx.x % WARP * 4 + i / 4 * (WARP * 4) +
	       i % 4;
}

DEVICE unsigned tile_count(int64_t first, int64_t end)
{
	return end - first < CODEC_TILE ? (unsigned)(end - first) : CODEC_TILE;
}

template <typename T> struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) quad {
	T element[4];
};

template <typename T> DEVICE bool is_whole_and_aligned(const char *tile, unsigned count)
{
	return count == CODEC_TILE && (uintptr_t)tile % alignof(quad<T>) == 0;
}

/* The bits of this thread's elements, each in a word. Those past `count` are 0. */
template <typename T, typename Word>
DEVICE void load_words_as(const char *tile, unsigned count, Word *words)
{
	const T *mine = (const T *)tile + place_in_tile(0);

	if (is_whole_and_aligned<T>(tile, count)) {
		EACH(q, QUADS) {
			quad<T> loaded = ((const quad<T> *)mine)[q * WARP];

			EACH(i, 4)
				words[q * 4 + i] = loaded.element[i];
		}
		return;
	}
	EACH(i, SHARE)
		words[i] = place_in_tile(i) < count ? mine[i / 4 * (WARP * 4) + i % 4] : 0;
}

template <typename T, typename Word>
DEVICE void store_words_as(char *tile, unsigned count, const Word *words)
{
	T *mine = (T *)tile + place_in_tile(0);

	if (is_whole_and_aligned<T>(tile, count)) {
		EACH(q, QUADS) {
			quad<T> packed;

			EACH(i, 4)
				packed.element[i] = (T)words[q * 4 + i];
			((quad<T> *)mine)[q * WARP] = packed;
		}
		return;
	}
	EACH(i, SHARE) {
		if (place_in_tile(i) < count)
			mine[i / 4 * (WARP * 4) + i % 4] = (T)words[i];
	}
}

/* Which dtypes a kernel meets at some place. The others take no code there. */
enum dtype_set : unsigned {
	HALVES = 1U << SHMBUF_FLOAT16 | 1U << SHMBUF_BFLOAT16,
	FLOATS = HALVES | 1U << SHMBUF_FLOAT32,
	CODES = 1U << SHMBUF_INT8 | 1U << SHMBUF_UINT8 | 1U << SHMBUF_INT16 |
		1U << SHMBUF_FLOAT8_E4M3FN | 1U << SHMBUF_FLOAT8_E5M2,
	WITHIN_F32 = FLOATS | CODES | 1U << SHMBUF_BOOL | 1U << SHMBUF_UINT16,
};

#define MAY_BE(constant) (SET >> (constant) & 1 && dtype == (constant))

template <unsigned SET>
DEVICE void floats_from_words(enum shmbuf_dtype dtype, const uint32_t *words, float *values)
{
	if (MAY_BE(SHMBUF_FLOAT32)) {
		EACH(i, SHARE)
			values[i] = f32_from_bits(words[i]);
	} else if (MAY_BE(SHMBUF_BFLOAT16)) {
		EACH(i, SHARE)
			values[i] = f32_from_bf16(words[i]);
	} else if (MAY_BE(SHMBUF_FLOAT8_E4M3FN)) {
		EACH(i, SHARE)
			values[i] = f32_from_e4m3(words[i]);
	} else if (!(SET & CODES) || dtype == SHMBUF_FLOAT16 || dtype == SHMBUF_FLOAT8_E5M2) {
		EACH(i, SHARE)
			values[i] = f32_from_f16(words[i] << (dtype == SHMBUF_FLOAT16 ? 0 : 8));
	} else {
		int32_t sign = -(int32_t)integer_range_of(dtype).min,
			most = MAY_BE(SHMBUF_BOOL) ? 1 : INT32_MAX;

		EACH(i, SHARE)
			values[i] = (float)min(((int32_t)words[i] ^ sign) - sign, most);
	}
}

template <unsigned SET>
DEVICE void words_from_floats(enum shmbuf_dtype dtype, const float *values, uint32_t *words)
{
	if (MAY_BE(SHMBUF_FLOAT32)) {
		EACH(i, SHARE)
			words[i] = f32_bits(values[i]);
	} else if (MAY_BE(SHMBUF_BFLOAT16)) {
		EACH(i, SHARE)
			words[i] = bf16_from_f32(values[i]);
	} else if (!(SET & CODES) || MAY_BE(SHMBUF_FLOAT16)) {
		EACH(i, SHARE)
			words[i] = f16_from_f32(values[i]);
	} else if (MAY_BE(SHMBUF_FLOAT8_E4M3FN)) {
		EACH(i, SHARE)
			words[i] = e4m3_from_f32(values[i]);
	} else if (MAY_BE(SHMBUF_FLOAT8_E5M2)) {
		EACH(i, SHARE)
			words[i] = e5m2_from_f32(values[i]);
	} else if (MAY_BE(SHMBUF_BOOL)) {
		EACH(i, SHARE)
			words[i] = values[i] != 0;
	} else {
		struct integer_range range = integer_range_of(dtype);

		/* This conversion saturates, and turns NaN into 0. */
		EACH(i, SHARE)
			words[i] =
				min(max(__float2int_rn(values[i]), (int)range.min), (int)range.max);
	}
}

template <unsigned SET>
DEVICE void load_floats(enum shmbuf_dtype dtype, const char *tile, unsigned count, float *values)
{
	uint32_t words[SHARE];

	if (MAY_BE(SHMBUF_FLOAT32))
		load_words_as<uint32_t>(tile, count, words);
	else if (!(SET & CODES) || element_size(dtype) == 2)
		load_words_as<uint16_t>(tile, count, words);
	else
		load_words_as<uint8_t>(tile, count, words);
	floats_from_words<SET>(dtype, words, values);
}

template <unsigned SET>
DEVICE void store_words(enum shmbuf_dtype dtype, char *tile, unsigned count, const uint32_t *words)
{
	if (MAY_BE(SHMBUF_FLOAT32))
		store_words_as<uint32_t>(tile, count, words);
	else if (!(SET & CODES) || element_size(dtype) == 2)
		store_words_as<uint16_t>(tile, count, words);
	else
		store_words_as<uint8_t>(tile, count, words);
}

template <unsigned SET>
DEVICE void store_floats(enum shmbuf_dtype dtype, char *tile, unsigned count, const float *values)
{
	uint32_t words[SHARE];

	words_from_floats<SET>(dtype, values, words);
	store_words<SET>(dtype, tile, count, words);
}

/* What a tensor of `dtype` holds of decoded values. */
DEVICE void round_share(enum shmbuf_dtype dtype, float *values)
{
	if (dtype == SHMBUF_FLOAT16) {
		EACH(i, SHARE)
			values[i] = f32_round_to(SHMBUF_FLOAT16, values[i]);
	} else if (dtype == SHMBUF_BFLOAT16) {
		EACH(i, SHARE)
			values[i] = f32_round_to(SHMBUF_BFLOAT16, values[i]);
	}
}

DEVICE void round_share(enum shmbuf_dtype, double *)
{
}

/* A tile of an encoder's input or residual, from element `first` on. */
DEVICE void load_values(enum shmbuf_dtype dtype, const char *tensor, int64_t first, unsigned count,
			float *values)
{
	load_floats<FLOATS>(dtype, tensor + first * element_size(dtype), count, values);
}

DEVICE void load_values(enum shmbuf_dtype, const char *tensor, int64_t first, unsigned count,
			double *values)
{
	load_words_as<double>(tensor + first * 8, count, values);
}

/* Input plus residual. */
template <typename T>
DEVICE void load_source(const struct encode_source &source, int64_t first, unsigned count,
			T *values)
{
	T kept[SHARE];

	load_values(source.dtype, source.input, first, count, values);
	if (!source.residual)
		return;
	load_values(source.residual_dtype, source.residual, first, count, kept);
	EACH(i, SHARE)
		values[i] += kept[i];
}

DEVICE void store_residual(const struct encode_source &source, int64_t first, unsigned count,
			   const float *values, const float *sent)
{
	float rest[SHARE], bound = (float)source.bound;

	EACH(i, SHARE)
		rest[i] = f32_residual(values[i] - sent[i], bound);
	store_floats<FLOATS>(source.residual_dtype,
			     source.residual + first * element_size(source.residual_dtype), count,
			     rest);
}

DEVICE void store_residual(const struct encode_source &source, int64_t first, unsigned count,
			   const double *values, const double *sent)
{
	double rest[SHARE];

	EACH(i, SHARE)
		rest[i] = f64_residual(values[i] - sent[i], source.bound);
	store_words_as<double>(source.residual + first * 8, count, rest);
}

DEVICE bool is_finite(float value)
{
	return fabsf(value) <= FLT_MAX;
}

DEVICE bool is_finite(double value)
{
	return fabs(value) <= DBL_MAX;
}

template <typename T> DEVICE T warp_max(T value)
{
	EACH(step, 5)
		value = fmax(value, __shfl_xor_sync(FULL_WARP, value, 1 << step));
	return value;
}

#define EACH_TILE(first, count)                                                                    \
	ROLLED for (int64_t first = (int64_t)blockIdx.x * CODEC_TILE; first < (count);             \
		    first += (int64_t)gridDim.x * CODEC_TILE)

/* The same, for a block that takes neighbouring tiles. */
#define EACH_TILE_OF_SPAN(first, count, tiles)                                                     \
	ROLLED for (int64_t first = (int64_t)blockIdx.x * (tiles) * CODEC_TILE;                    \
		    first < (count) && first < (blockIdx.x + 1LL) * (tiles) * CODEC_TILE;          \
		    first += CODEC_TILE)

#endif
