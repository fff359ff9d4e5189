/*
 * Loads and stores by dtype, for kernels: of several quads of neighbouring elements at once, and of
 * single elements. Every address is aligned to the size of its element.
 */
#ifndef CUDADRV_ELEMENTS_CUH
#define CUDADRV_ELEMENTS_CUH

#include "cudadrv/kernel.cuh"

#include "shmbuf/simd/scalar.h"

#define QUAD 4

/* Aligned, so that one instruction moves it; or two, if the elements have 8 bytes. */
template <typename T> struct alignas(sizeof(T) < 4 ? QUAD * sizeof(T) : 16) packed_quad {
	T at[QUAD];
};

/*
 * Which elements of an array a thread holds. Its quads start at element `first`, and are `stride`
 * elements apart; both are multiples of QUAD. The array ends before element `end`.
 */
struct quad_span {
	unsigned first, stride, end;

	__device__ unsigned index(int i) const
	{
		return first + i / QUAD * stride + i % QUAD;
	}
};

template <typename T, int N> DEVICE bool is_whole_and_aligned(const char *array, quad_span span)
{
	return span.index(N - 1) < span.end && (uintptr_t)array % alignof(packed_quad<T>) == 0;
}

/* The thread's N elements of type T, each in a word of its own. Those past the end are 0. */
template <typename T, int N, typename Word>
DEVICE void load_words_as(const char *array, quad_span span, Word *words)
{
	const T *mine = (const T *)array + span.first;

	if (is_whole_and_aligned<T, N>(array, span)) {
		EACH(q, N / QUAD) {
			packed_quad<T> loaded = *(const packed_quad<T> *)(mine + q * span.stride);

			EACH(i, QUAD)
				words[q * QUAD + i] = loaded.at[i];
		}
		return;
	}
	EACH(i, N)
		words[i] = span.index(i) < span.end ? mine[i / QUAD * span.stride + i % QUAD] : 0;
}

template <typename T, int N, typename Word>
DEVICE void store_words_as(char *array, quad_span span, const Word *words)
{
	T *mine = (T *)array + span.first;

	if (is_whole_and_aligned<T, N>(array, span)) {
		EACH(q, N / QUAD) {
			packed_quad<T> packed;

			EACH(i, QUAD)
				packed.at[i] = (T)words[q * QUAD + i];
			*(packed_quad<T> *)(mine + q * span.stride) = packed;
		}
		return;
	}
	EACH(i, N) {
		if (span.index(i) < span.end)
			mine[i / QUAD * span.stride + i % QUAD] = (T)words[i];
	}
}

/* The same two, for elements of `size` bytes, which are no more than a word has. */
template <int N, typename Word>
DEVICE void load_words(unsigned size, const char *array, quad_span span, Word *words)
{
	if (size == sizeof(Word))
		load_words_as<Word, N>(array, span, words);
	else if (sizeof(Word) == 8 && size == 4)
		load_words_as<uint32_t, N>(array, span, words);
	else if (size == 2)
		load_words_as<uint16_t, N>(array, span, words);
	else
		load_words_as<uint8_t, N>(array, span, words);
}

template <int N, typename Word>
DEVICE void store_words(unsigned size, char *array, quad_span span, const Word *words)
{
	if (size == sizeof(Word))
		store_words_as<Word, N>(array, span, words);
	else if (sizeof(Word) == 8 && size == 4)
		store_words_as<uint32_t, N>(array, span, words);
	else if (size == 2)
		store_words_as<uint16_t, N>(array, span, words);
	else
		store_words_as<uint8_t, N>(array, span, words);
}

/* The template argument SET lists the dtypes that a call can meet. The others get no code. */
enum dtype_set : unsigned {
	HALVES = 1U << SHMBUF_FLOAT16 | 1U << SHMBUF_BFLOAT16,
	FLOATS = HALVES | 1U << SHMBUF_FLOAT32,
	FLOAT8S = 1U << SHMBUF_FLOAT8_E4M3FN | 1U << SHMBUF_FLOAT8_E5M2,
	CODES = FLOAT8S | 1U << SHMBUF_INT8 | 1U << SHMBUF_UINT8 | 1U << SHMBUF_INT16,
	WITHIN_F32 = FLOATS | CODES | 1U << SHMBUF_BOOL | 1U << SHMBUF_UINT16,
};

#define MAY_BE(constant) (SET >> (constant) & 1 && dtype == (constant))

template <unsigned SET> DEVICE unsigned size_among(enum shmbuf_dtype dtype)
{
	return MAY_BE(SHMBUF_FLOAT32) ? 4 : !(SET & ~FLOATS) || element_size(dtype) == 2 ? 2 : 1;
}

/* The vector form of f32_from_e4m3(). A NaN's magnitude carries into the float16's top exponent
 * bit. */
DEVICE void floats_from_e4m3_quad(uint32_t codes, float *values)
{
	EACH(odd, 2) {
		uint32_t pair = odd ? codes : codes << 8, magnitudes = pair >> 1 & 0x3f803f80;
		uint32_t halves =
			magnitudes | ((magnitudes + 0x00800080) & 0x40004000) | (pair & 0x80008000);

		values[odd] = half_to_float(halves) * 256.0F;
		values[odd + 2] = half_to_float(halves >> 16) * 256.0F;
	}
}

/* The values of N elements, from their zero-extended bits. */
template <unsigned SET, int N>
DEVICE void floats_from_words(enum shmbuf_dtype dtype, const uint32_t *words, float *values)
{
	if (MAY_BE(SHMBUF_FLOAT32)) {
		EACH(i, N)
			values[i] = f32_from_bits(words[i]);
	} else if (MAY_BE(SHMBUF_BFLOAT16)) {
		EACH(i, N)
			values[i] = f32_from_bf16(words[i]);
	} else if (MAY_BE(SHMBUF_FLOAT8_E4M3FN)) {
		EACH(i, N)
			values[i] = f32_from_e4m3(words[i]);
	} else if (!(SET & ~(FLOATS | FLOAT8S)) || MAY_BE(SHMBUF_FLOAT16) ||
		   MAY_BE(SHMBUF_FLOAT8_E5M2)) {
		EACH(i, N)
			values[i] = f32_from_f16(words[i] << (MAY_BE(SHMBUF_FLOAT8_E5M2) ? 8 : 0));
	} else {
		int32_t sign = -(int32_t)integer_range_of(dtype).min,
			most = MAY_BE(SHMBUF_BOOL) ? 1 : INT32_MAX;

		EACH(i, N)
			values[i] = (float)min(((int32_t)words[i] ^ sign) - sign, most);
	}
}

/* Rounds to nearest even. For an integer dtype it saturates, and turns NaN into 0. */
template <unsigned SET, int N>
DEVICE void words_from_floats(enum shmbuf_dtype dtype, const float *values, uint32_t *words)
{
	if (MAY_BE(SHMBUF_FLOAT32)) {
		EACH(i, N)
			words[i] = f32_bits(values[i]);
	} else if (MAY_BE(SHMBUF_BFLOAT16)) {
		EACH(i, N)
			words[i] = bf16_from_f32(values[i]);
	} else if (MAY_BE(SHMBUF_FLOAT8_E4M3FN)) {
		EACH(i, N)
			words[i] = e4m3_from_f32(values[i]);
	} else if (MAY_BE(SHMBUF_FLOAT8_E5M2)) {
		EACH(i, N)
			words[i] = e5m2_from_f32(values[i]);
	} else if (!(SET & ~(FLOATS | FLOAT8S)) || MAY_BE(SHMBUF_FLOAT16)) {
		EACH(i, N)
			words[i] = f16_from_f32(values[i]);
	} else if (MAY_BE(SHMBUF_BOOL)) {
		EACH(i, N)
			words[i] = values[i] != 0;
	} else {
		struct integer_range range = integer_range_of(dtype);

		EACH(i, N)
			words[i] =
				min(max(__float2int_rn(values[i]), (int)range.min), (int)range.max);
	}
}

template <unsigned SET, int N>
DEVICE void load_floats(enum shmbuf_dtype dtype, const char *array, quad_span span, float *values)
{
	uint32_t words[N];

	load_words<N>(size_among<SET>(dtype), array, span, words);
	floats_from_words<SET, N>(dtype, words, values);
}

template <unsigned SET, int N>
DEVICE void store_floats(enum shmbuf_dtype dtype, char *array, quad_span span, const float *values)
{
	uint32_t words[N];

	words_from_floats<SET, N>(dtype, values, words);
	store_words<N>(size_among<SET>(dtype), array, span, words);
}

/* One element of 1, 2, 4 or 8 bytes, zero-extended. */
DEVICE uint64_t load_bits(const char *from, unsigned size)
{
	return size == 8   ? *(const uint64_t *)from
	       : size == 4 ? *(const uint32_t *)from
	       : size == 2 ? *(const uint16_t *)from
			   : *(const uint8_t *)from;
}

DEVICE void store_bits(char *to, unsigned size, uint64_t bits)
{
	if (size == 8)
		*(uint64_t *)to = bits;
	else if (size == 4)
		*(uint32_t *)to = (uint32_t)bits;
	else if (size == 2)
		*(uint16_t *)to = (uint16_t)bits;
	else
		*(uint8_t *)to = (uint8_t)bits;
}

/* From the zero-extended bits of an integer, or of a bool as 0 or 1. A uint64 keeps its bits. */
DEVICE int64_t integer_from_word(enum shmbuf_dtype dtype, uint64_t word)
{
	uint64_t sign = -(uint64_t)integer_range_of(dtype).min;

	return dtype == SHMBUF_BOOL ? word != 0 : (int64_t)((word ^ sign) - sign);
}

DEVICE_CALL int64_t load_integer(enum shmbuf_dtype dtype, const char *from)
{
	return integer_from_word(dtype, load_bits(from, element_size(dtype)));
}

/* One element of any computable dtype. */
DEVICE_CALL double load_real(enum shmbuf_dtype dtype, const char *from)
{
	if (dtype == SHMBUF_FLOAT64)
		return *(const double *)from;
	if (dtype == SHMBUF_UINT64)
		return (double)*(const uint64_t *)from;
	if (is_integer(dtype))
		return (double)load_integer(dtype, from);

	uint32_t word = (uint32_t)load_bits(from, element_size(dtype));
	float value;

	floats_from_words<FLOATS | FLOAT8S, 1>(dtype, &word, &value);
	return value;
}

/* One element of any float dtype, rounded once. */
DEVICE_CALL void store_real(enum shmbuf_dtype dtype, char *to, double value)
{
	float narrow = dtype == SHMBUF_FLOAT32 ? (float)value : f32_odd_from_f64(value);
	uint32_t word;

	words_from_floats<FLOATS | FLOAT8S, 1>(dtype, &narrow, &word);
	store_bits(to, element_size(dtype), dtype == SHMBUF_FLOAT64 ? f64_bits(value) : word);
}

#endif
