/*
 * Conversions of single values, for C and CUDA C alike. Narrowing rounds once, to nearest even, and
 * overflows as IEEE 754 does; float8_e4m3fn has no infinity, and overflows to NaN.
 */
#ifndef CODECS_SCALAR_H
#define CODECS_SCALAR_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define SCALAR static __host__ __device__ __forceinline__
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
 * The code of a magnitude in a format with that many fraction bits and that exponent bias, as if
 * its exponent had no upper limit. Adding `unit` has the hardware round a subnormal result.
 */
SCALAR uint32_t small_float_code(uint32_t magnitude, int fraction, int bias)
{
	int dropped = 23 - fraction;
	uint32_t unit = (uint32_t)(127 - bias + dropped + 1) << 23;
	uint32_t rounded = magnitude + (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1);

	if (magnitude < (uint32_t)(127 - bias + 1) << 23)
		return f32_bits(f32_from_bits(magnitude) + f32_from_bits(unit)) - unit;
	return (rounded - ((uint32_t)(127 - bias) << 23)) >> dropped;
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
#ifdef __CUDA_ARCH__
	float value;

	asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
	return value;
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
#ifdef __CUDA_ARCH__
	uint16_t code;

	asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
	return code;
#else
	uint32_t bits = f32_bits(value), magnitude = bits & ~F32_SIGN;
	uint32_t code = small_float_code(magnitude, 10, 15);

	code = magnitude > F32_INFINITY ? 0x7e00 : code < 0x7c00 ? code : 0x7c00;
	return (uint16_t)(code | (bits >> 16 & 0x8000));
#endif
}

SCALAR float f32_from_e5m2(uint8_t code)
{
	return f32_from_f16((uint16_t)(code << 8));
}

SCALAR uint8_t e5m2_from_f32(float value)
{
	uint32_t bits = f32_bits(value), magnitude = bits & ~F32_SIGN;
	uint32_t code = small_float_code(magnitude, 2, 15);

	code = magnitude > F32_INFINITY ? 0x7f : code < 0x7c ? code : 0x7c;
	return (uint8_t)(code | (bits >> 24 & 0x80));
}

/* Moved into a float16, its exponent is 8 too low. */
SCALAR float f32_from_e4m3(uint8_t code)
{
	uint32_t magnitude = (code & 0x7f) == 0x7f ? 0x7e00 : (code & 0x7f) << 7;

	return f32_from_f16((uint16_t)(magnitude | (code & 0x80) << 8)) * 256.0F;
}

SCALAR uint8_t e4m3_from_f32(float value)
{
	uint32_t bits = f32_bits(value), code = small_float_code(bits & ~F32_SIGN, 3, 7);

	return (uint8_t)((code < 0x7f ? code : 0x7f) | (bits >> 24 & 0x80));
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

SCALAR uint64_t u64_from_f64(double value)
{
	double whole = rint(value);

	return whole >= 0x1p64 ? UINT64_MAX : whole > 0 ? (uint64_t)whole : 0;
}

#endif
