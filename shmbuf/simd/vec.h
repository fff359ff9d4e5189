/*
 * Vectors as wide as the tier's registers, for files in `isa_sources`. They are the compiler's
 * vector types, so C's operators work on them; a comparison gives -1 or 0 in each lane, and a cast
 * keeps the bits. This header adds what operators cannot express. Pointers have any alignment.
 */
#ifndef SHMBUF_SIMD_VEC_H
#define SHMBUF_SIMD_VEC_H

#include "shmbuf/simd/scalar.h"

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
typedef int16_t vi16 __attribute__((vector_size(VEC_BYTES)));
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
 *   vi32_pack_within(dtype, vectors)         one vector of 8- or 16-bit integers that are in range
 *   vi32_pack_float8(sums, signs, fraction)  one of float8, from four of vf32_small_float_sum()
 *   vf32_add_exact_product(v, a, b)          v + a * b, where that product needs no rounding
 *   vf32_nan_in_either(a, b), vi32_any(mask)
 *   vf32_round_to_f16(v)                     to float16 and back
 *   vf32_load_e5m2(pointer), vf32_load_e4m3_over_256(pointer)
 *   vf32_load_f16(pointer), vf32_pack_f16(a, b)
 *   vf32_bits_ge(a, b), vf64_bits_ge(a, b)   a bit for each lane where a >= b
 *   vi16_bits_gt(a, b)                       and where a > b
 *   vf32_by_marks(out, word, choices)        16 floats, each chosen of four by bits i and i + 16
 *   vec_stream(pointer, vi32)                a non-temporal store, aligned to 16 bytes
 *   vec_stream_end()                         before another thread reads what was streamed
 */
#if defined(BUILD_AVX512)
#include "shmbuf/simd/vec_avx512.h"
#elif defined(BUILD_AVX2)
#include "shmbuf/simd/vec_avx2.h"
#else
#include "shmbuf/simd/vec_portable.h"
#endif

/*
 * Rounds by a float addition a magnitude that is not NaN, as small_float_code() does. The code is
 * the low half of the result, as a signed number, plus its exponent field moved to the code's.
 */
VEC vi32 vf32_small_float_sum(vf32 magnitude, int fraction, int bias)
{
	int32_t dropped = 23 - fraction, least_field = 128 - bias;
	int32_t low_half = -((least_field + dropped) << fraction) & 0xffff;
	vi32 power = vi32_max((vi32)magnitude & (int32_t)F32_INFINITY, vi32_all(least_field << 23));

	return (vi32)vf32_add_exact_product(magnitude, (vf32)power,
					    f32_from_bits((127 + dropped) << 23 | low_half));
}

/* Of four vectors of magnitudes, none past the largest code, with the signs of `signs`. */
VEC vi32 vf32_pack_float8(enum shmbuf_dtype dtype, const vf32 *magnitudes, const vf32 *signs)
{
	int fraction = dtype == SHMBUF_FLOAT8_E4M3FN ? 3 : 2;
	vi32 sums[4];

	for (size_t i = 0; i < 4; i++)
		sums[i] = vf32_small_float_sum(magnitudes[i], fraction, fraction == 3 ? 7 : 15);
	return vi32_pack_float8(sums, signs, fraction);
}

/* The top half of each lane is the bfloat16 nearest to a value that is not NaN. */
VEC vu32 vf32_round_top_half(vf32 v)
{
	return (vu32)v + 0x7fff + ((vu32)v >> 16 & 1);
}

/* f32_round_to() for values that are not NaN. */
VEC vf32 vf32_round_to(enum shmbuf_dtype dtype, vf32 v)
{
	if (dtype == SHMBUF_FLOAT16)
		return vf32_round_to_f16(v);
	return dtype == SHMBUF_BFLOAT16 ? (vf32)(vf32_round_top_half(v) & 0xffff0000) : v;
}

/* LANES elements of a dtype that float32 holds exactly: bool, any of up to 16 bits, or itself. */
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

/* vf32_pack_as() for values that are not NaN. */
VEC vi32 vf32_pack_numbers(enum shmbuf_dtype dtype, const vf32 *v)
{
	struct integer_range range = integer_range_of(dtype);
	vf32 largest = vf32_all(dtype == SHMBUF_FLOAT8_E4M3FN ? 448 : 65536), magnitudes[4];
	vi32 codes[4];

	for (size_t i = 0; i < 4 / element_size(dtype); i++) {
		if (dtype == SHMBUF_BOOL)
			codes[i] = vi32_min((vi32)vf32_abs(v[i]), vi32_all(1));
		else if (is_integer(dtype))
			codes[i] = vi32_round(vf32_min(vf32_max(v[i], vf32_all((float)range.min)),
						       vf32_all((float)range.max)));
		else if (dtype == SHMBUF_BFLOAT16)
			codes[i] = (vi32)(vf32_round_top_half(v[i]) >> 16);
		else
			magnitudes[i] = vf32_min(vf32_abs(v[i]), largest);
	}
	if (dtype == SHMBUF_FLOAT8_E4M3FN || dtype == SHMBUF_FLOAT8_E5M2)
		return vf32_pack_float8(dtype, magnitudes, v);
	return vi32_pack_within(dtype == SHMBUF_BFLOAT16 ? SHMBUF_UINT16 : dtype, codes);
}

/* A NaN is 0 as an integer, true as a bool, and as a float has every bit set but the sign. */
VEC vi32 vf32_pack_with_nans(enum shmbuf_dtype dtype, const vf32 *v)
{
	bool is_short = element_size(dtype) == 2;
	int32_t code = dtype == SHMBUF_BOOL ? 1 : is_integer(dtype) ? 0 : is_short ? 0x7fff : 0x7f;
	vf32 numbers[4];
	vi32 nans[4];

	for (size_t i = 0; i < 4 / element_size(dtype); i++) {
		vi32 is_nan = vf32_nan_in_either(v[i], v[i]);

		numbers[i] = (vf32)((vi32)v[i] & ~is_nan);
		nans[i] = is_nan & code;
	}
	return vf32_pack_numbers(dtype, numbers) |
	       vi32_pack_within(is_short ? SHMBUF_INT16 : SHMBUF_INT8, nans);
}

/* One whole vector of one of those dtypes, from as many vectors of floats as that takes. */
VEC vi32 vf32_pack_as(enum shmbuf_dtype dtype, const vf32 *v)
{
	if (dtype == SHMBUF_FLOAT32)
		return (vi32)v[0];
	if (dtype == SHMBUF_FLOAT16)
		return vf32_pack_f16(v[0], v[1]);

	vi32 nans = vf32_nan_in_either(v[0], v[1]);

	if (element_size(dtype) == 1)
		nans |= vf32_nan_in_either(v[2], v[3]);
	return __builtin_expect(vi32_any(nans), 0) ? vf32_pack_with_nans(dtype, v)
						   : vf32_pack_numbers(dtype, v);
}

#endif
