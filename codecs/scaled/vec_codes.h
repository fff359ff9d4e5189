/* What the vector loops of the scaled codecs share. */
#ifndef CODECS_SCALED_VEC_CODES_H
#define CODECS_SCALED_VEC_CODES_H

#include "codecs/cast/vec_put.h"
#include "codecs/scaled/format.h"

#define SCALED_CODECS(X)                                                                           \
	X(SHMBUF_CODEC_FP8E4M3)                                                                    \
	X(SHMBUF_CODEC_FP8E5M2)                                                                    \
	X(SHMBUF_CODEC_INT8)                                                                       \
	X(SHMBUF_CODEC_UINT8)                                                                      \
	X(SHMBUF_CODEC_INT16)                                                                      \
	X(SHMBUF_CODEC_INT4)

/* A block of finite values in one payload. */
struct plain_block {
	const char *codes;
	float scale, offset;
};

/* LANES codes of 4 bits, widened. */
VEC vi32 vi32_load_i4(const char *from)
{
#if LANES == 16
	vu32 both = (vu32)(VEC_AT(int64_t, from) - (vi64){ 0 });
	vu32 words =
		__builtin_shufflevector(both, both, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1);

	return (vi32)(words << (vu32){ 28, 24, 20, 16, 12, 8, 4, 0, 28, 24, 20, 16, 12, 8, 4,
				       0 }) >>
	       28;
#elif LANES == 8
	return (vi32)((vu32)vi32_all(VEC_AT(int32_t, from))
		      << (vu32){ 28, 24, 20, 16, 12, 8, 4, 0 }) >>
	       28;
#else
	return (vi32)((vu32)vi32_all(VEC_AT(uint16_t, from)) << (vu32){ 28, 24, 20, 16 }) >> 28;
#endif
}

VEC vf32 values_at(struct scaled_format format, struct plain_block block, size_t index)
{
	enum shmbuf_dtype code = format.code;
	const char *codes = block.codes + index * format.bits / 8;

	if (format.bits == 4)
		return SCALED_VALUE(code, vf32_from_i32(vi32_load_i4(codes)), block.scale, 0.0F);
	if (code == SHMBUF_FLOAT8_E4M3FN)
		return SCALED_VALUE(code, vf32_load_e4m3_over_256(codes), block.scale * 256, 0.0F);
	return SCALED_VALUE(code, vf32_load_as(code, codes), block.scale, block.offset);
}

#endif
