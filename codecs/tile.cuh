/*
 * How a GPU block divides a tile. Each thread has a share of four quads of neighbouring elements,
 * placed so that a warp reads one run of memory with each instruction, and holds two whole
 * CODEC_BLOCKs.
 */
#ifndef CODECS_TILE_CUH
#define CODECS_TILE_CUH

#include "cudadrv/elements.cuh"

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

/* This thread's elements, in a tile that has `count`. */
DEVICE quad_span share_of(unsigned count)
{
	return { place_in_tile(0), WARP * QUAD, count };
}

DEVICE enum shmbuf_dtype half_dtype_of(int codec)
{
	return codec == SHMBUF_CODEC_FP16 ? SHMBUF_FLOAT16 : SHMBUF_BFLOAT16;
}

/* Round decoded values to the tensor's dtype. */
template <typename T> DEVICE void round_share(enum shmbuf_dtype dtype, T *values)
{
	if (sizeof(T) == 4 && dtype == SHMBUF_FLOAT16) {
		EACH(i, SHARE)
			values[i] = f32_round_to(SHMBUF_FLOAT16, values[i]);
	} else if (sizeof(T) == 4 && dtype == SHMBUF_BFLOAT16) {
		EACH(i, SHARE)
			values[i] = f32_round_to(SHMBUF_BFLOAT16, values[i]);
	}
}

/* A tile of an encoder's input or residual, from element `first` on. */
template <typename T>
DEVICE void load_values(enum shmbuf_dtype dtype, const char *tensor, int64_t first, unsigned count,
			T *values)
{
	if constexpr (sizeof(T) == 8)
		load_words_as<double, SHARE>(tensor + first * 8, share_of(count), values);
	else
		load_floats<FLOATS, SHARE>(dtype, tensor + first * element_size(dtype),
					   share_of(count), values);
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

template <typename T>
DEVICE void store_residual(const struct encode_source &source, int64_t first, unsigned count,
			   const T *values, const T *sent)
{
	char *tile = source.residual + first * element_size(source.residual_dtype);
	T rest[SHARE], bound = (T)source.bound;

	EACH(i, SHARE)
		rest[i] = sizeof(T) == 8 ? (T)f64_residual(values[i] - sent[i], bound)
					 : (T)f32_residual(values[i] - sent[i], bound);
	if constexpr (sizeof(T) == 8)
		store_words_as<double, SHARE>(tile, share_of(count), rest);
	else
		store_floats<FLOATS, SHARE>(source.residual_dtype, tile, share_of(count), rest);
}

template <typename T> DEVICE bool is_finite(T value)
{
	return fabs(value) < (T)INFINITY;
}

template <typename T> DEVICE T warp_max(T value)
{
	EACH(bit, 5)
		value = fmax(value, __shfl_xor_sync(FULL_WARP, value, 1 << bit));
	return value;
}

#define EACH_TILE(first, count)                                                                    \
	ROLLED for (int64_t first = (int64_t)blockIdx.x * CODEC_TILE; first < (count);             \
		    first += (int64_t)gridDim.x * CODEC_TILE)

DEVICE int64_t span_end(int64_t count, uint32_t tiles)
{
	return min(count, ((int64_t)blockIdx.x + 1) * tiles * CODEC_TILE);
}

/* The same as EACH_TILE(), for a block that takes neighbouring tiles. */
#define EACH_TILE_OF_SPAN(first, count, tiles)                                                     \
	ROLLED for (int64_t first = (int64_t)blockIdx.x * (tiles) * CODEC_TILE;                    \
		    first < span_end(count, tiles); first += CODEC_TILE)

#endif
