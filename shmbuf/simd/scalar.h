/*
 * Conversions of single values, for C and CUDA C alike. Narrowing rounds once, to nearest even, and
 * overflows as IEEE 754 does; float8_e4m3fn has no infinity, and saturates as in PyTorch.
 */
#ifndef SHMBUF_SIMD_SCALAR_H
#define SHMBUF_SIMD_SCALAR_H

#include "shmbuf/base/host_device.h"

#include <shmbuf/dtype.h>

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define SCALAR HOST_DEVICE
#else
#define SCALAR static inline __attribute__((always_inline, unused))
#endif

#define F32_SIGN 0x80000000U
#define F32_INFINITY 0x7f800000U
#define F64_SIGN 0x8000000000000000U
#define F64_INFINITY 0x7ff0000000000000U

SCALAR uint32_t f32_bits(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

SCALAR float f32_from_bits(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

SCALAR uint64_t f64_bits(double value)
{
	uint64_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

SCALAR double f64_from_bits(uint64_t bits)
{
	double value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

/*
 * The code of a magnitude, at most 65536, in a format with that many fraction bits and that
 * exponent bias. The last bit of `unit` is worth the format's last at this exponent, so adding it
 * has the hardware round; and its low bits already hold what the exponent adds to the code.
 */
SCALAR uint32_t small_float_code(uint32_t magnitude, int fraction, int bias)
{
	int dropped = 23 - fraction;
	uint32_t smallest_normal = (uint32_t)(128 - bias) << 23;
	uint32_t exponent =
		magnitude < smallest_normal ? smallest_normal : magnitude & F32_INFINITY;
	uint32_t unit = exponent + (dropped << 23) + ((exponent - smallest_normal) >> dropped);

	return f32_bits(f32_from_bits(magnitude) + f32_from_bits(unit)) & 0xffff;
}

/* The same for any value, with magnitudes held to `largest`. */
SCALAR uint32_t small_float_from_f32(float value, int width, int fraction, int bias, float largest)
{
	uint32_t bits = f32_bits(value), magnitude = bits & ~F32_SIGN, sign = 1U << (width - 1);
	uint32_t held = magnitude < f32_bits(largest) ? magnitude : f32_bits(largest);
	uint32_t code =
		magnitude > F32_INFINITY ? sign - 1 : small_float_code(held, fraction, bias);

	return code | (bits >> (32 - width) & sign);
}

SCALAR float f32_from_bf16(uint16_t code)
{
	return f32_from_bits((uint32_t)code << 16);
}

SCALAR uint16_t bf16_from_f32(float value)
{
	uint32_t bits = f32_bits(value);

	if ((bits & ~F32_SIGN) > F32_INFINITY)
		return (uint16_t)(bits >> 16 | 0x40);
	return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

SCALAR float f32_from_f16(uint16_t code)
{
#ifdef CUDADRV_KERNEL_CUH
	return half_to_float(code);
#else
	uint32_t magnitude = code & 0x7fff, bits = (magnitude << 13) + (112U << 23);

	if (magnitude >= 0x7c00)
		bits |= F32_INFINITY;
	else if (magnitude < 0x400)
		bits = f32_bits((float)magnitude * 0x1p-24F);
	return f32_from_bits(bits | (uint32_t)(code & 0x8000) << 16);
#endif
}

SCALAR uint16_t f16_from_f32(float value)
{
#ifdef CUDADRV_KERNEL_CUH
	return float_to_half(value);
#else
	return (uint16_t)small_float_from_f32(value, 16, 10, 15, 65536);
#endif
}

SCALAR uint8_t e5m2_from_f32(float value)
{
	return (uint8_t)small_float_from_f32(value, 8, 2, 15, 65536);
}

/* Moved into a float16, its exponent is 8 too low. */
SCALAR float f32_from_e4m3(uint8_t code)
{
	uint32_t magnitude = (code & 0x7f) == 0x7f ? 0x7e00 : (code & 0x7f) << 7;

	return f32_from_f16((uint16_t)(magnitude | (code & 0x80) << 8)) * 256.0F;
}

SCALAR uint8_t e4m3_from_f32(float value)
{
	return (uint8_t)small_float_from_f32(value, 8, 3, 7, 448);
}

/*
 * Round to odd: toward zero, with the last bit set if anything was lost. Rounding the result again,
 * to a type at least two bits shorter, gives what rounding `value` once would.
 */
SCALAR float f32_odd_from_f64(double value)
{
	float nearest = (float)value;
	uint32_t too_far = fabs((double)nearest) > fabs(value);
	uint32_t inexact = (double)nearest != value;

	return f32_from_bits((f32_bits(nearest) - too_far) | inexact);
}

SCALAR double f64_odd_from_u64(uint64_t value)
{
	uint64_t short_enough = (value | ((value & 0x7ff) + 0x7ff)) & ~(uint64_t)0x7ff;

	return (double)(value >> 53 ? short_enough : value);
}

SCALAR double f64_odd_from_i64(int64_t value)
{
	return value < 0 ? -f64_odd_from_u64(-(uint64_t)value) : f64_odd_from_u64((uint64_t)value);
}

/* Nearest even, within `min` and `max`, which are those of an integer type. NaN gives 0. */
SCALAR int64_t i64_from_f64(double value, int64_t min, int64_t max)
{
	double whole = rint(value);

	if (whole != whole)
		return 0;
	return whole <= (double)min ? min : whole >= (double)max ? max : (int64_t)whole;
}

/* Round to float16 or bfloat16 and back. Any other dtype leaves the value as it is. */
SCALAR float f32_round_to(enum shmbuf_dtype dtype, float value)
{
	if (dtype == SHMBUF_FLOAT16)
		return f32_from_f16(f16_from_f32(value));
	return dtype == SHMBUF_BFLOAT16 ? f32_from_bf16(bf16_from_f32(value)) : value;
}

/* Of float16, bfloat16, float32 or float64. */
SCALAR double largest_finite(enum shmbuf_dtype dtype)
{
	if (dtype == SHMBUF_FLOAT16 || dtype == SHMBUF_BFLOAT16)
		return dtype == SHMBUF_FLOAT16 ? 65504 : 0x1.fep127;
	return dtype == SHMBUF_FLOAT32 ? FLT_MAX : DBL_MAX;
}

/* shmbuf_dtype_size() of a real dtype, for kernels, where a constant folds. */
SCALAR unsigned element_size(enum shmbuf_dtype dtype)
{
	switch (dtype) {
	case SHMBUF_INT16:
	case SHMBUF_UINT16:
	case SHMBUF_FLOAT16:
	case SHMBUF_BFLOAT16:
		return 2;
	case SHMBUF_INT32:
	case SHMBUF_UINT32:
	case SHMBUF_FLOAT32:
		return 4;
	case SHMBUF_INT64:
	case SHMBUF_UINT64:
	case SHMBUF_FLOAT64:
		return 8;
	default:
		return 1;
	}
}

SCALAR bool fits_f32(enum shmbuf_dtype dtype)
{
	return element_size(dtype) <= 2 || dtype == SHMBUF_FLOAT32;
}

SCALAR uint64_t u64_from_f64(double value)
{
	double whole = rint(value);

	return whole >= 0x1p64 ? UINT64_MAX : whole > 0 ? (uint64_t)whole : 0;
}

SCALAR bool is_integer(enum shmbuf_dtype dtype)
{
	return dtype >= SHMBUF_BOOL && dtype <= SHMBUF_UINT64;
}

struct integer_range {
	int64_t min;
	uint64_t max;
};

SCALAR struct integer_range integer_range_of(enum shmbuf_dtype dtype)
{
	bool is_signed = dtype >= SHMBUF_INT8 && dtype <= SHMBUF_INT64;
	uint64_t max = UINT64_MAX >> (64 - 8 * element_size(dtype) + is_signed);
	struct integer_range range = { is_signed ? -(int64_t)max - 1 : 0, max };

	return range;
}

/* What a cast passes through: float32, float64 or int64. */
SCALAR enum shmbuf_dtype cast_work_type(enum shmbuf_dtype to, enum shmbuf_dtype from)
{
	if (fits_f32(to) && fits_f32(from))
		return SHMBUF_FLOAT32;
	return is_integer(to) && is_integer(from) ? SHMBUF_INT64 : SHMBUF_FLOAT64;
}

/* What a residual keeps of `rest`: nothing that is not finite, and no more than `bound`. */
SCALAR float f32_residual(float rest, float bound)
{
	int32_t magnitude = (int32_t)(f32_bits(rest) & ~F32_SIGN), most = (int32_t)f32_bits(bound);
	uint32_t held =
		(uint32_t)(magnitude < most ? magnitude : most) | (f32_bits(rest) & F32_SIGN);

	return f32_from_bits(magnitude < (int32_t)F32_INFINITY ? held : 0);
}

SCALAR double f64_residual(double rest, double bound)
{
	int64_t magnitude = (int64_t)(f64_bits(rest) & ~F64_SIGN), most = (int64_t)f64_bits(bound);
	uint64_t held =
		(uint64_t)(magnitude < most ? magnitude : most) | (f64_bits(rest) & F64_SIGN);

	return f64_from_bits(magnitude < (int64_t)F64_INFINITY ? held : 0);
}

#endif
