/* Reading and writing a kernel's operands, a quad at a time, with any stride and dtype. */
#ifndef OPS_GPU_OPERANDS_CUH
#define OPS_GPU_OPERANDS_CUH

#include "cudadrv/elements.cuh"

#include "ops/gpu/gpu.h"

template <typename T> struct quad {
	T at[QUAD];
};

template <typename T> constexpr bool is_float = (T)0.5 != 0;

/* The dtype of a work type, and that of the accumulators of its reductions. */
template <typename T>
constexpr shmbuf_dtype wide_dtype = is_float<T> ? SHMBUF_FLOAT64
				    : (T)-1 < 0 ? SHMBUF_INT64
						: SHMBUF_UINT64;
template <typename T>
constexpr shmbuf_dtype own_dtype = sizeof(T) == 4 ? SHMBUF_FLOAT32 : wide_dtype<T>;

template <typename T> DEVICE T load(shmbuf_dtype dtype, const char *from)
{
	return is_float<T> ? (T)load_real(dtype, from) : (T)load_integer(dtype, from);
}

/* `held` is the dtype of `value`. A float never goes to an integer, and integers wrap around. */
DEVICE_CALL void store(shmbuf_dtype dtype, char *to, shmbuf_dtype held, scalar value)
{
	if (is_integer(dtype))
		store_bits(to, element_size(dtype),
			   dtype == SHMBUF_BOOL ? value.natural != 0 : value.natural);
	else
		store_real(dtype, to,
			   held == SHMBUF_FLOAT64 ? value.real
			   : held == SHMBUF_INT64 ? (double)value.integer
						  : (double)value.natural);
}

template <typename T> DEVICE scalar scalar_of(T value)
{
	scalar result;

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
	int64_t stride;
	int count;
};

DEVICE bool is_whole(const quad_place &place, int size)
{
	return place.count == QUAD && place.stride == size &&
	       (uintptr_t)place.data % (QUAD * size) == 0;
}

DEVICE bool is_whole_halves(const quad_place &place)
{
	return (place.dtype == SHMBUF_FLOAT16 || place.dtype == SHMBUF_BFLOAT16) &&
	       is_whole(place, 2);
}

DEVICE bool is_whole_floats(const quad_place &place)
{
	return (place.dtype == SHMBUF_FLOAT32 && is_whole(place, 4)) || is_whole_halves(place);
}

DEVICE bool is_whole_bytes(const quad_place &place)
{
	return (place.dtype == SHMBUF_UINT8 || place.dtype == SHMBUF_BOOL) && is_whole(place, 1);
}

/* For the 64-bit work types: whether integer_from_word() gives the value of such an element. */
template <typename T> DEVICE bool widens_as_integer(shmbuf_dtype dtype)
{
	return sizeof(T) == 8 && is_integer(dtype) && !(is_float<T> && dtype == SHMBUF_UINT64);
}

/* element_size() of an integer dtype, with no branch. */
DEVICE unsigned integer_size(shmbuf_dtype dtype)
{
	return dtype == SHMBUF_BOOL ? 1 : 1 << (dtype - SHMBUF_INT8) % 4U;
}

template <typename T> DEVICE bool is_whole_narrow_integers(const quad_place &place)
{
	unsigned size = integer_size(place.dtype);

	return widens_as_integer<T>(place.dtype) & (size < 8) & (place.count == QUAD) &
	       (place.stride == size) & !((uintptr_t)place.data & (QUAD * size - 1));
}

template <typename T> DEVICE_CALL quad<T> load_any_quad(quad_place from)
{
	uint64_t words[QUAD];
	quad<T> values;

	if (widens_as_integer<T>(from.dtype)) {
		EACH(i, QUAD)
			words[i] = load_bits(from.data + min(i, from.count - 1) * from.stride,
					     integer_size(from.dtype));
		EACH(i, QUAD)
			values.at[i] = (T)integer_from_word(from.dtype, words[i]);
		return values;
	}
	EACH(i, QUAD)
		values.at[i] =
			load<T>(from.dtype, from.data + min(i, from.count - 1) * from.stride);
	return values;
}

/* The bytes of the `index`-th quad of an aligned run, whose elements have at most 4 each. */
DEVICE quad<float> fetch_whole(unsigned size, const char *run, uint64_t index)
{
	if (size == 4) {
		float4 words = ((const float4 *)run)[index];

		return { { words.x, words.y, words.z, words.w } };
	}
	if (size == 1)
		return { { ((const float *)run)[index] } };

	float2 words = ((const float2 *)run)[index];

	return { { words.x, words.y } };
}

template <typename T> DEVICE_CALL quad<T> widen_integers(shmbuf_dtype dtype, quad<float> bytes)
{
	unsigned size = integer_size(dtype);
	quad<T> values;

	EACH(i, QUAD) {
		uint32_t word = size == 4   ? f32_bits(bytes.at[i])
				: size == 2 ? f32_bits(bytes.at[i / 2]) >> i % 2 * 16 & 0xffff
					    : f32_bits(bytes.at[0]) >> i * 8 & 0xff;

		values.at[i] = (T)integer_from_word(dtype, word);
	}
	return values;
}

DEVICE void widen_halves(shmbuf_dtype dtype, quad<float> &values)
{
	uint32_t low = f32_bits(values.at[0]), high = f32_bits(values.at[1]);
	uint32_t words[] = { low & 0xffff, low >> 16, high & 0xffff, high >> 16 };

	floats_from_words<HALVES, QUAD>(dtype, words, values.at);
}

/* The values of what fetch_whole() gave: floats for a float `T`, and else integers. */
template <typename T> DEVICE quad<T> widen_whole(shmbuf_dtype dtype, quad<float> bytes)
{
	if constexpr (is_float<T>) {
		if (dtype != SHMBUF_FLOAT32)
			widen_halves(dtype, bytes);
		return bytes;
	} else {
		return widen_integers<T>(dtype, bytes);
	}
}

/*
 * Issue the loads without using the values, so that several quads' overlap. A short quad repeats
 * its last element.
 */
template <typename T> DEVICE quad<T> fetch(const quad_place &from)
{
	quad<T> values = {};

	if constexpr (sizeof(T) == 4) {
		if (is_whole_floats(from))
			return fetch_whole(size_among<FLOATS>(from.dtype), from.data, 0);
		if (is_whole_bytes(from))
			return fetch_whole(1, from.data, 0);
	} else if (is_whole_narrow_integers<T>(from)) {
		quad<float> bytes = fetch_whole(integer_size(from.dtype), from.data, 0);

		memcpy(&values, &bytes, sizeof(bytes));
		return values;
	} else if (from.dtype == own_dtype<T> && is_whole(from, 8)) {
		packed_quad<T> packed = *(const packed_quad<T> *)from.data;

		memcpy(&values, &packed, sizeof(packed));
		return values;
	}
	if (from.dtype != own_dtype<T>)
		return load_any_quad<T>(from);
	EACH(i, QUAD)
		values.at[i] = *(const T *)(from.data + min(i, from.count - 1) * from.stride);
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
	} else if (is_whole_narrow_integers<T>(from)) {
		quad<float> bytes;

		memcpy(&bytes, &values, sizeof(bytes));
		values = widen_integers<T>(from.dtype, bytes);
	}
}

template <typename T> DEVICE_CALL void store_integers(quad_place to, quad<T> values)
{
	unsigned size = integer_size(to.dtype);

	if (to.stride == size) {
		store_words<QUAD>(size, to.data, { 0, 0, (unsigned)to.count }, values.at);
		return;
	}
	EACH(i, QUAD)
		if (i < to.count)
			store_bits(to.data + i * to.stride, size, values.at[i]);
}

template <typename T> DEVICE void put(const quad_place &to, const quad<T> &values)
{
	constexpr quad_span whole = { 0, 0, QUAD };

	if (to.dtype == SHMBUF_BOOL && is_whole(to, 1)) {
		uint32_t truths[QUAD];

		EACH(i, QUAD)
			truths[i] = values.at[i] != 0;
		store_words_as<uint8_t, QUAD>(to.data, whole, truths);
		return;
	}
	if constexpr (sizeof(T) == 4) {
		if (is_whole_floats(to)) {
			store_floats<FLOATS, QUAD>(to.dtype, to.data, whole, values.at);
			return;
		}
	}
	if constexpr (!is_float<T>) {
		if (is_integer(to.dtype) && to.dtype != SHMBUF_BOOL) {
			store_integers(to, values);
			return;
		}
	}
	EACH(i, QUAD) {
		if (i < to.count && to.dtype == own_dtype<T>)
			*(T *)(to.data + i * to.stride) = values.at[i];
		else if (i < to.count)
			store(to.dtype, to.data + i * to.stride, wide_dtype<T>,
			      scalar_of(values.at[i]));
	}
}

#endif
