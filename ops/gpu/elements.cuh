/* Reading and writing elements of any dtype in a kernel, singly and in quads. */
#ifndef OPS_GPU_ELEMENTS_CUH
#define OPS_GPU_ELEMENTS_CUH

#include "cudadrv/kernel.cuh"

#include "ops/gpu/args.h"

template <typename T> struct quad {
	T at[QUAD];
};

template <typename T> constexpr bool is_float = (T)0.5 != 0;

/* The dtype of a work type, and that of the cells of its folds. */
template <typename T>
constexpr shmbuf_dtype wide_dtype = is_float<T> ? SHMBUF_FLOAT64
				    : (T)-1 < 0 ? SHMBUF_INT64
						: SHMBUF_UINT64;
template <typename T>
constexpr shmbuf_dtype own_dtype = sizeof(T) == 4 ? SHMBUF_FLOAT32 : wide_dtype<T>;

DEVICE_CALL int64_t load_integer(shmbuf_dtype dtype, const char *from)
{
	switch (dtype) {
	case SHMBUF_BOOL:
		return *from != 0;
	case SHMBUF_INT8:
		return *(const int8_t *)from;
	case SHMBUF_UINT8:
		return *(const uint8_t *)from;
	case SHMBUF_INT16:
		return *(const int16_t *)from;
	case SHMBUF_UINT16:
		return *(const uint16_t *)from;
	case SHMBUF_INT32:
		return *(const int32_t *)from;
	case SHMBUF_UINT32:
		return *(const uint32_t *)from;
	default:
		return *(const int64_t *)from;
	}
}

DEVICE_CALL double load_real(shmbuf_dtype dtype, const char *from)
{
	switch (dtype) {
	case SHMBUF_FLOAT64:
		return *(const double *)from;
	case SHMBUF_FLOAT32:
		return *(const float *)from;
	case SHMBUF_FLOAT16:
		return f32_from_f16(*(const uint16_t *)from);
	case SHMBUF_BFLOAT16:
		return f32_from_bf16(*(const uint16_t *)from);
	case SHMBUF_FLOAT8_E4M3FN:
		return f32_from_e4m3(*from);
	case SHMBUF_FLOAT8_E5M2:
		return f32_from_e5m2(*from);
	case SHMBUF_UINT64:
		return (double)*(const uint64_t *)from;
	default:
		return (double)load_integer(dtype, from);
	}
}

template <typename T> DEVICE T load(shmbuf_dtype dtype, const char *from)
{
	return is_float<T> ? (T)load_real(dtype, from) : (T)load_integer(dtype, from);
}

/* `held` is the dtype of the cell. A float never goes to an integer, and integers wrap around. */
DEVICE_CALL void store(shmbuf_dtype dtype, char *to, shmbuf_dtype held, cell value)
{
	if (dtype == SHMBUF_BOOL) {
		*to = value.natural != 0;
		return;
	}
	if (!is_integer(dtype)) {
		double real = held == SHMBUF_FLOAT64 ? value.real
			      : held == SHMBUF_INT64 ? (double)value.integer
						     : (double)value.natural;
		float odd = f32_odd_from_f64(real);

		value.natural = dtype == SHMBUF_FLOAT64		? f64_bits(real)
				: dtype == SHMBUF_FLOAT32	? f32_bits((float)real)
				: dtype == SHMBUF_FLOAT16	? f16_from_f32(odd)
				: dtype == SHMBUF_BFLOAT16	? bf16_from_f32(odd)
				: dtype == SHMBUF_FLOAT8_E4M3FN ? e4m3_from_f32(odd)
								: e5m2_from_f32(odd);
	}
	if (element_size(dtype) == 8)
		*(uint64_t *)to = value.natural;
	else if (element_size(dtype) == 4)
		*(uint32_t *)to = (uint32_t)value.natural;
	else if (element_size(dtype) == 2)
		*(uint16_t *)to = (uint16_t)value.natural;
	else
		*to = (char)value.natural;
}

template <typename T> DEVICE cell cell_of(T value)
{
	cell result;

	if (is_float<T>)
		result.real = (double)value;
	else
		result.natural = (uint64_t)value;
	return result;
}

/* Up to QUAD elements of one operand. */
struct quad_place {
	shmbuf_dtype dtype;
	char *data;
	int64_t step;
	int count;
};

DEVICE bool is_whole(const quad_place &place, int size)
{
	return place.count == QUAD && place.step == size &&
	       (uintptr_t)place.data % (QUAD * size) == 0;
}

DEVICE bool is_whole_halves(const quad_place &place)
{
	return (place.dtype == SHMBUF_FLOAT16 || place.dtype == SHMBUF_BFLOAT16) &&
	       is_whole(place, 2);
}

DEVICE bool is_whole_bytes(const quad_place &place)
{
	return (place.dtype == SHMBUF_UINT8 || place.dtype == SHMBUF_BOOL) && is_whole(place, 1);
}

template <typename T> DEVICE_CALL quad<T> load_any_quad(quad_place from)
{
	quad<T> values;

	EACH(i, QUAD)
		values.at[i] = load<T>(from.dtype, from.data + min(i, from.count - 1) * from.step);
	return values;
}

/* The `index`-th quad of an aligned run of float32, or of 16-bit floats. */
DEVICE quad<float> fetch_whole(shmbuf_dtype dtype, const char *run, uint64_t index)
{
	if (dtype == SHMBUF_FLOAT32) {
		float4 words = ((const float4 *)run)[index];

		return { { words.x, words.y, words.z, words.w } };
	}

	float2 words = ((const float2 *)run)[index];

	return { { words.x, words.y } };
}

DEVICE void widen_halves(shmbuf_dtype dtype, quad<float> &values)
{
	uint32_t words[2] = { f32_bits(values.at[0]), f32_bits(values.at[1]) };

	EACH(i, QUAD) {
		uint16_t code = (uint16_t)(words[i / 2] >> i % 2 * 16);

		values.at[i] = dtype == SHMBUF_FLOAT16 ? f32_from_f16(code) : f32_from_bf16(code);
	}
}

/* Start the loads, and use none, so that those of several quads overlap. A short one repeats. */
template <typename T> DEVICE quad<T> fetch(const quad_place &from)
{
	quad<T> values = {};

	if constexpr (sizeof(T) == 4) {
		if ((from.dtype == SHMBUF_FLOAT32 && is_whole(from, 4)) || is_whole_halves(from))
			return fetch_whole(from.dtype, from.data, 0);
		if (is_whole_bytes(from))
			return { { *(const float *)from.data } };
	}
	if (from.dtype != own_dtype<T>)
		return load_any_quad<T>(from);
	EACH(i, QUAD)
		values.at[i] = *(const T *)(from.data + min(i, from.count - 1) * from.step);
	return values;
}

/* Finish what fetch() began. */
template <typename T> DEVICE void widen(const quad_place &from, quad<T> &values)
{
	if constexpr (sizeof(T) == 4) {
		uint32_t word = f32_bits(values.at[0]);

		if (is_whole_bytes(from)) {
			EACH(i, QUAD)
				values.at[i] = (float)(word >> 8 * i & 0xff);
		} else if (is_whole_halves(from)) {
			widen_halves(from.dtype, values);
		}
	}
}

template <typename T> DEVICE void put(const quad_place &to, const quad<T> &values)
{
	if (to.dtype == SHMBUF_BOOL && is_whole(to, 1)) {
		uint32_t word = 0;

		EACH(i, QUAD)
			word |= (uint32_t)(values.at[i] != 0) << 8 * i;
		*(uint32_t *)to.data = word;
		return;
	}
	if constexpr (sizeof(T) == 4) {
		if (to.dtype == SHMBUF_FLOAT32 && is_whole(to, 4)) {
			*(float4 *)to.data =
				make_float4(values.at[0], values.at[1], values.at[2], values.at[3]);
			return;
		}
		if (is_whole_halves(to)) {
			uint32_t codes[QUAD];

			EACH(i, QUAD)
				codes[i] = to.dtype == SHMBUF_FLOAT16 ? f16_from_f32(values.at[i])
								      : bf16_from_f32(values.at[i]);
			*(uint2 *)to.data =
				make_uint2(codes[0] | codes[1] << 16, codes[2] | codes[3] << 16);
			return;
		}
	}
	EACH(i, QUAD) {
		if (i < to.count && to.dtype == own_dtype<T>)
			*(T *)(to.data + i * to.step) = values.at[i];
		else if (i < to.count)
			store(to.dtype, to.data + i * to.step, wide_dtype<T>,
			      cell_of(values.at[i]));
	}
}

#endif
