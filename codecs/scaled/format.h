/*
 * The scaled codecs' payload and arithmetic, for the CPU and the GPU.
 *
 * A payload is little-endian, in tiles of 4096 elements. A tile holds its codes, padded with zeros
 * to a multiple of 8 bytes, and then a scale for each of its blocks: a float32, or a float64 for a
 * float64 tensor. A block has 256 elements, or 128 in int4, where two codes share a byte and the
 * first is its low half. An element is code * abs(scale). In uint8 an offset follows each scale,
 * and an element is 2 * (code * abs(scale) + offset).
 *
 * A negative scale marks a block in which these codes are special:
 *
 *              infinity   minus infinity      NaN
 *   fp8e4m3         448             -448      NaN
 *   fp8e5m2       57344           -57344      NaN
 *   int4              7               -7       -8
 *   int8            127             -127     -128
 *   uint8           254              253      255
 *   int16         32767           -32767   -32768
 *
 * `wide` says that the tensor, and so the arithmetic and the scales, are float64. Otherwise each
 * operation is rounded to float32, which gives the bits that float32 operations do.
 */
#ifndef CODECS_SCALED_FORMAT_H
#define CODECS_SCALED_FORMAT_H

#include "codecs/codec.h"
#include "shmbuf/simd/scalar.h"

struct scaled_format {
	enum shmbuf_dtype code; /* int8 for codes of 4 bits, two of which then share a byte */
	unsigned bits;
	float top; /* the code of a block's largest value */

	/* In a block with values that are not finite: the lower `top`, and their reserved codes. */
	float lower_top, infinity, minus_infinity, nan;
};

SCALAR bool is_scaled(int codec)
{
	return (codec >= SHMBUF_CODEC_FP8E4M3 && codec <= SHMBUF_CODEC_INT16) ||
	       codec == SHMBUF_CODEC_INT4;
}

SCALAR struct scaled_format scaled_format_of(int codec)
{
	static const struct scaled_format formats[] = {
		{ SHMBUF_FLOAT8_E4M3FN, 8, 448, 416, 448, -448, NAN },
		{ SHMBUF_FLOAT8_E5M2, 8, 57344, 49152, 57344, -57344, NAN },
		{ SHMBUF_INT8, 8, 127, 126, 127, -127, -128 },
		{ SHMBUF_UINT8, 8, 255, 252, 254, 253, 255 },
		{ SHMBUF_INT16, 16, 32767, 32766, 32767, -32767, -32768 },
		{ SHMBUF_INT8, 4, 7, 6, 7, -7, -8 },
	};

	return formats[codec == SHMBUF_CODEC_INT4 ? 5 : codec - SHMBUF_CODEC_FP8E4M3];
}

/* With so few steps, int4 gains more from shorter blocks than their scales cost. */
SCALAR unsigned scaled_block_length(struct scaled_format format)
{
	return format.bits == 4 ? CODEC_BLOCK / 2 : CODEC_BLOCK;
}

/* The blocks that `count` elements fill. Each divisor is a constant, which a GPU needs. */
SCALAR uint64_t scaled_blocks_in(struct scaled_format format, uint64_t count)
{
	return format.bits == 4 ? count / (CODEC_BLOCK / 2) : count / CODEC_BLOCK;
}

/* uint8 spans a block from its least value to its greatest. The others are symmetric. */
SCALAR bool scaled_has_offset(enum shmbuf_dtype code)
{
	return code == SHMBUF_UINT8;
}

SCALAR unsigned scaled_block_header_size(enum shmbuf_dtype code, bool wide)
{
	return (wide ? 8 : 4) * (scaled_has_offset(code) ? 2 : 1);
}

/* Of a tile with `count` elements. Padding keeps the scales aligned. */
SCALAR uint64_t scaled_codes_size(struct scaled_format format, uint64_t count)
{
	return (count * format.bits + 63) / 64 * 8;
}

SCALAR uint64_t scaled_tile_size(struct scaled_format format, bool wide, uint64_t count)
{
	return scaled_codes_size(format, count) +
	       scaled_blocks_in(format, count + scaled_block_length(format) - 1) *
		       scaled_block_header_size(format.code, wide);
}

/* Where in the payload the codes and the header are, of the block that starts at `first`. */
struct scaled_place {
	uint64_t codes, header;
};

SCALAR struct scaled_place scaled_place_of(struct scaled_format format, bool wide, uint64_t first,
					   uint64_t total)
{
	uint64_t within = first % CODEC_TILE, left = total - (first - within);
	uint64_t tile = first / CODEC_TILE * scaled_tile_size(format, wide, CODEC_TILE);
	struct scaled_place place = {
		tile + within * format.bits / 8,
		tile + scaled_codes_size(format, left < CODEC_TILE ? left : CODEC_TILE) +
			scaled_blocks_in(format, within) *
				scaled_block_header_size(format.code, wide),
	};

	return place;
}

/* With an offset, both are of the values halved, so that no range overflows. */
struct scaled_block {
	double scale; /* negative if the block has values that are not finite */
	double offset;
};

SCALAR double scaled_round(double value, bool wide)
{
	return wide ? value : (double)(float)value;
}

/* The largest magnitude that a scale covers. The margin keeps it from decoding to infinity. */
SCALAR double scaled_most(enum shmbuf_dtype dtype)
{
	return largest_finite(dtype) * (element_size(dtype) == 2 ? 1 : 1 - 0x1p-20);
}

/* For finite values from `low` to `high`, or without an offset, of magnitudes up to `high`. */
SCALAR struct scaled_block scaled_block_for(struct scaled_format format, enum shmbuf_dtype dtype,
					    double low, double high, bool all_finite)
{
	bool wide = dtype == SHMBUF_FLOAT64;
	double most = scaled_most(dtype);
	double least_scale = wide ? DBL_MIN : (double)FLT_MIN;
	double per_code = all_finite ? 1.0 / format.top : 1.0 / format.lower_top;
	double span = high < most ? high : most;
	struct scaled_block block = { 0, 0 };

	if (scaled_has_offset(format.code)) {
		block.offset = scaled_round((low < -most  ? -most
					     : low < most ? low
							  : most) *
						    0.5,
					    wide) +
			       0.0;
		span = span * 0.5 - block.offset;
	}
	block.scale = scaled_round(span * per_code, wide);
	block.scale = block.scale > least_scale ? block.scale : least_scale;
	block.scale = all_finite ? block.scale : -block.scale;
	return block;
}

/*
 * From a finite value to the number that is rounded to its code, and back. `inverse` is 1 /
 * |scale|. They are macros so that floats, doubles and vectors share them: the operands set the
 * precision.
 */
#define SCALED_NUMBER(code, value, inverse, offset)                                                \
	((scaled_has_offset(code) ? (value) * 0.5F - (offset) : (value)) * (inverse))
#define SCALED_VALUE(code, number, scale, offset)                                                  \
	(scaled_has_offset(code) ? ((number) * (scale) + (offset)) * 2 : (number) * (scale))

/* Keep a number among the codes of finite values, in a block that is `all_finite` or not. */
SCALAR float scaled_clamp(struct scaled_format format, bool all_finite, float number)
{
	float top = all_finite ? format.top : format.lower_top;
	float bottom = scaled_has_offset(format.code) ? 0 : -top;

	number = number > bottom ? number : bottom;
	return number < top ? number : top;
}

/* The number that the low 4 bits stand for. */
SCALAR int32_t scaled_int4(uint32_t bits)
{
	return (int32_t)(bits << 28) >> 28;
}

SCALAR float scaled_code_of_special(struct scaled_format format, float value)
{
	return value > 0 ? format.infinity : value < 0 ? format.minus_infinity : format.nan;
}

/* In a block with a negative scale: what a code stands for if that is not finite, and else 0. */
SCALAR float scaled_value_of_special(struct scaled_format format, float number)
{
	if (number == format.infinity || number == format.minus_infinity)
		return number == format.infinity ? INFINITY : -INFINITY;
	return number == format.nan ? NAN : 0;
}

/* The CPU's kernels: `write` and `fast_path` of `struct encode_walk`, and a codec's read_values().
 */
struct encode_walk;
struct scaled_encoder {
	void (*write)(const struct encode_walk *walk, int64_t first, size_t count,
		      const void *values);
	size_t (*update)(const struct encode_walk *walk, int64_t first, size_t count);
};

struct scaled_decoder {
	void (*read)(const struct payload *payloads, size_t payload_count, int64_t first,
		     size_t count, void *values, enum put put);
};

#endif
