/*
 * Vectors as wide as the tier's registers, for files in `isa_sources`. They are the compiler's
 * vector types, so C's operators work on them; a comparison gives -1 or 0 in each lane, and a cast
 * keeps the bits. This header adds what operators cannot say. Pointers have any alignment.
 */
#ifndef CODECS_VEC_H
#define CODECS_VEC_H

#include "codecs/scalar.h"

#include <shmbuf/dtype.h>

#if defined(BUILD_AVX512)
#define VEC_BYTES 64
#elif defined(BUILD_AVX2)
#define VEC_BYTES 32
#else
#define VEC_BYTES 16
#endif

#define LANES (VEC_BYTES / 4)
#define LANES64 (VEC_BYTES / 8)

/* Inlined so that constant arguments, such as a dtype, choose the code at compile time. */
#define VEC static inline __attribute__((always_inline, unused))

typedef float vf32 __attribute__((vector_size(VEC_BYTES)));
typedef int32_t vi32 __attribute__((vector_size(VEC_BYTES)));
typedef uint32_t vu32 __attribute__((vector_size(VEC_BYTES)));
typedef double vf64 __attribute__((vector_size(VEC_BYTES)));
typedef int64_t vi64 __attribute__((vector_size(VEC_BYTES)));
typedef uint64_t vu64 __attribute__((vector_size(VEC_BYTES)));

/* `VEC_AT(vf32, pointer)` is the vector there, to read or to assign. Scalar types work too. */
#define VEC_AT(type, pointer)                                                                      \
	(((struct __attribute__((packed, may_alias)) { type value; } *)(pointer))->value)

/* Subtracting keeps the sign of a zero, which adding would not. */
VEC vf32 vf32_all(float value)
{
	return value - (vf32){ 0 };
}

VEC vf64 vf64_all(double value)
{
	return value - (vf64){ 0 };
}

VEC vi32 vi32_all(int32_t value)
{
	return value - (vi32){ 0 };
}

VEC vi32 vi32_select(vi32 mask, vi32 yes, vi32 no)
{
	return (mask & yes) | (~mask & no);
}

VEC vf32 vf32_select(vi32 mask, vf32 yes, vf32 no)
{
	return (vf32)vi32_select(mask, (vi32)yes, (vi32)no);
}

VEC vf64 vf64_select(vi64 mask, vf64 yes, vf64 no)
{
	return (vf64)((mask & (vi64)yes) | (~mask & (vi64)no));
}

VEC vf32 vf32_abs(vf32 v)
{
	return (vf32)((vu32)v & ~F32_SIGN);
}

VEC vf64 vf64_abs(vf64 v)
{
	return (vf64)((vu64)v & ~F64_SIGN);
}

VEC vf32 vf32_from_i32(vi32 v)
{
	return __builtin_convertvector(v, vf32);
}

/*
 * Each tier defines these:
 *
 *   vi32_min, vi32_max, vf32_min, vf32_max   with a NaN, the floats give their second argument
 *   vi32_largest(v)                          the greatest lane
 *   vi32_round(vf32)                         nearest even, for values within the range
 *   vi32_load_{u8,i8,u16,i16}(pointer)       LANES narrow integers, widened
 *   vi32_store_{8,16}(pointer, v)            the low bits of each lane
 *   vi32_pack_16(a, b)                       the low bits of two vectors' lanes, as one vector
 *   vi32_pack_8(a, b, c, d)                  and of four
 *   vf32_to_f16(v)                           a code in the low bits of each lane
 *   vf32_round_to_f16(v)                     there and back
 *   vf32_load_e5m2(pointer), vf32_load_e4m3_over_256(pointer)
 *   vf32_load_f16(pointer), vf32_store_f16(pointer, v), vf32_pack_f16(a, b)
 *   vf32_bits_ge(a, b), vf64_bits_ge(a, b)   a bit for each lane where a >= b
 *   vf32_where(bits, yes, no)                `yes` in the lanes whose bit is set
 *   vec_stream(pointer, vi32)                a store past the caches, aligned to 16 bytes
 *   vec_stream_end()                         before another thread reads what was streamed
 */
#if defined(BUILD_AVX512)
#include "codecs/vec_avx512.h"
#elif defined(BUILD_AVX2)
#include "codecs/vec_avx2.h"
#else
#include "codecs/vec_portable.h"
#endif

/* small_float_code() in each lane. */
VEC vi32 vi32_small_float_code(vi32 magnitude, int fraction, int bias)
{
	int32_t dropped = 23 - fraction, smallest_normal = (128 - bias) << 23;
	vi32 exponent = vi32_max(magnitude & (int32_t)F32_INFINITY, vi32_all(smallest_normal));
	vi32 unit =
		exponent + (exponent >> dropped) + ((dropped << 23) - (smallest_normal >> dropped));

	return (vi32)((vf32)magnitude + (vf32)unit);
}

/* small_float_from_f32() in the low `width` bits of each lane. */
VEC vi32 vf32_to_small_float(vf32 v, int width, int fraction, int bias, float largest)
{
	vi32 magnitude = (vi32)vf32_abs(v);
	vi32 held = vi32_min(magnitude, vi32_all((int32_t)f32_bits(largest)));
	vi32 code = vi32_small_float_code(held, fraction, bias) |
		    (((int32_t)F32_INFINITY - magnitude) >> 31);

	return vi32_select(vi32_all(1 << (width - 1)), (vi32)v >> (32 - width), code);
}

VEC vi32 vf32_to_bf16(vf32 v)
{
	vu32 bits = (vu32)v;
	vi32 rounded = (vi32)(bits + 0x7fff + (bits >> 16 & 1));
	vi32 is_nan = (vi32)vf32_abs(v) > (int32_t)F32_INFINITY;

	return (vi32)((vu32)vi32_select(is_nan, (vi32)bits | 0x400000, rounded) >> 16);
}

VEC vi32 vf32_to_e4m3(vf32 v)
{
	return vf32_to_small_float(v, 8, 3, 7, 448);
}

VEC vi32 vf32_to_e5m2(vf32 v)
{
	return vf32_to_small_float(v, 8, 2, 15, 65536);
}

/* LANES elements of a dtype that float32 holds exactly: bool, or any of up to 16 bits, or itself.
 */
VEC vf32 vf32_load_as(enum shmbuf_dtype dtype, const void *from)
{
	switch (dtype) {
	case SHMBUF_BOOL:
		return vf32_from_i32(vi32_min(vi32_load_u8(from), vi32_all(1)));
	case SHMBUF_INT8:
		return vf32_from_i32(vi32_load_i8(from));
	case SHMBUF_UINT8:
		return vf32_from_i32(vi32_load_u8(from));
	case SHMBUF_INT16:
		return vf32_from_i32(vi32_load_i16(from));
	case SHMBUF_UINT16:
		return vf32_from_i32(vi32_load_u16(from));
	case SHMBUF_FLOAT16:
		return vf32_load_f16(from);
	case SHMBUF_BFLOAT16:
		return (vf32)((vu32)vi32_load_u16(from) << 16);
	case SHMBUF_FLOAT8_E5M2:
		return vf32_load_e5m2(from);
	case SHMBUF_FLOAT8_E4M3FN:
		return vf32_load_e4m3_over_256(from) * 256.0F;
	default:
		return VEC_AT(vf32, from);
	}
}

VEC vi32 vf32_to_integer(vf32 v, float min, float max)
{
	vf32 number = (vf32)((vi32)v & ((vi32)vf32_abs(v) <= (int32_t)F32_INFINITY));

	return vi32_round(vf32_min(vf32_max(number, vf32_all(min)), vf32_all(max)));
}

/* The codes of one of those dtypes, in the low bits of each lane. */
VEC vi32 vf32_codes(enum shmbuf_dtype dtype, vf32 v)
{
	switch (dtype) {
	case SHMBUF_BOOL:
		return vi32_min((vi32)vf32_abs(v), vi32_all(1));
	case SHMBUF_INT8:
		return vf32_to_integer(v, INT8_MIN, INT8_MAX);
	case SHMBUF_UINT8:
		return vf32_to_integer(v, 0, UINT8_MAX);
	case SHMBUF_INT16:
		return vf32_to_integer(v, INT16_MIN, INT16_MAX);
	case SHMBUF_UINT16:
		return vf32_to_integer(v, 0, UINT16_MAX);
	case SHMBUF_FLOAT16:
		return vf32_to_f16(v);
	case SHMBUF_BFLOAT16:
		return vf32_to_bf16(v);
	case SHMBUF_FLOAT8_E5M2:
		return vf32_to_e5m2(v);
	case SHMBUF_FLOAT8_E4M3FN:
		return vf32_to_e4m3(v);
	default:
		return (vi32)v;
	}
}

/* One whole vector of elements, from as many vectors of floats as that takes. */
VEC vi32 vf32_pack_as(enum shmbuf_dtype dtype, const vf32 *v)
{
	if (dtype == SHMBUF_FLOAT32)
		return (vi32)v[0];
	if (dtype == SHMBUF_FLOAT16)
		return vf32_pack_f16(v[0], v[1]);
	if (element_size(dtype) == 2)
		return vi32_pack_16(vf32_codes(dtype, v[0]), vf32_codes(dtype, v[1]));
	return vi32_pack_8(vf32_codes(dtype, v[0]), vf32_codes(dtype, v[1]),
			   vf32_codes(dtype, v[2]), vf32_codes(dtype, v[3]));
}

VEC void vf32_store_as(enum shmbuf_dtype dtype, void *to, vf32 v)
{
	if (dtype == SHMBUF_FLOAT32)
		VEC_AT(vf32, to) = v;
	else if (dtype == SHMBUF_FLOAT16)
		vf32_store_f16(to, v);
	else if (dtype == SHMBUF_BFLOAT16 || dtype == SHMBUF_INT16 || dtype == SHMBUF_UINT16)
		vi32_store_16(to, vf32_codes(dtype, v));
	else
		vi32_store_8(to, vf32_codes(dtype, v));
}

#endif
