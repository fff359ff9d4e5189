/* A cast's loop for each pair of dtypes, compiled once for each instruction set. */
#include "codecs/cast/vec_put.h"

/* Lists of lanes: `n` of them, `step` apart, from `i` on. */
#define FROM_2(i, step) (i), (i) + (step)
#define FROM_4(i, step) FROM_2(i, step), FROM_2((i) + 2 * (step), step)
#define FROM_8(i, step) FROM_4(i, step), FROM_4((i) + 4 * (step), step)
#define FROM_16(i, step) FROM_8(i, step), FROM_8((i) + 8 * (step), step)
#if LANES == 16
#define WHOLE FROM_16
#define HALF FROM_8
#elif LANES == 8
#define WHOLE FROM_8
#define HALF FROM_4
#else
#define WHOLE FROM_4
#define HALF FROM_2
#endif

typedef float half_vf32 __attribute__((vector_size(VEC_BYTES / 2)));

/* Store 32-bit lanes as two vectors of a 64-bit type. */
#define STORE_WIDENED(type, to, v, put)                                                            \
	do {                                                                                       \
		typedef type both __attribute__((vector_size(2 * VEC_BYTES)));                     \
		both wide = __builtin_convertvector(v, both);                                      \
                                                                                                   \
		vec_store(to, (vi32)__builtin_shufflevector(wide, wide, HALF(0, 1)), put);         \
		vec_store((to) + VEC_BYTES,                                                        \
			  (vi32)__builtin_shufflevector(wide, wide, HALF(LANES64, 1)), put);       \
	} while (0)

/* Of the 64-bit lanes of two vectors. GCC does not find AVX2's two instructions by itself. */
#ifdef BUILD_AVX2
#define WORDS(a, b, odd)                                                                           \
	order_two_packed((__m256i)_mm256_shuffle_ps((vf32)(a), (vf32)(b), (odd) ? 0xdd : 0x88))
#else
#define WORDS(a, b, odd) __builtin_shufflevector(a, b, WHOLE(odd, 2))
#endif

VEC vi32 low_words(vi32 a, vi32 b)
{
	return WORDS(a, b, 0);
}

VEC vi32 high_words(vi32 a, vi32 b)
{
	return WORDS(a, b, 1);
}

VEC vf32 vf32_from_f64(vf64 a, vf64 b)
{
	return __builtin_shufflevector(__builtin_convertvector(a, half_vf32),
				       __builtin_convertvector(b, half_vf32), WHOLE(0, 1));
}

/* Rounds to odd, at 16 bits: enough for a float16, and exact in float32 down to every bfloat16. */
VEC vf64 vf64_shorten(vf64 v)
{
	const uint64_t dropped = ((uint64_t)1 << 37) - 1;

	return (vf64)(((vu64)v | (((vu64)v & dropped) + dropped)) & ~dropped);
}

/* The compiler turns this loop into vectors, whose lanes are no wider than they have to be. */
VEC void cast_integers(enum shmbuf_dtype dtype, char *to, enum shmbuf_dtype from_dtype,
		       const char *from, enum put put)
{
	struct integer_range range = integer_range_of(dtype), given = integer_range_of(from_dtype);
	int64_t min = MAX(range.min, given.min);
	uint64_t max = MIN(range.max, given.max);
	size_t size = element_size(dtype);
	union {
		vi32 vectors[CAST_STRIDE * 8 / VEC_BYTES];
		uint8_t u8[CAST_STRIDE];
		uint16_t u16[CAST_STRIDE];
		uint32_t u32[CAST_STRIDE];
		uint64_t u64[CAST_STRIDE];
	} cast;

	switch (from_dtype == SHMBUF_BOOL ? SHMBUF_UINT8 : from_dtype) {
#define CASE(constant, type)                                                                       \
	case constant:                                                                             \
		for (size_t i = 0; i < CAST_STRIDE; i++) {                                         \
			typedef type loose __attribute__((aligned(1), may_alias));                 \
			type x = ((const loose *)from)[i], least = (type)min, most = (type)max;    \
                                                                                                   \
			if (dtype == SHMBUF_BOOL || from_dtype == SHMBUF_BOOL)                     \
				x = x != 0;                                                        \
			x = x > least ? x : least;                                                 \
			x = x < most ? x : most;                                                   \
			if (size == 1)                                                             \
				cast.u8[i] = (uint8_t)x;                                           \
			else if (size == 2)                                                        \
				cast.u16[i] = (uint16_t)x;                                         \
			else if (size == 4)                                                        \
				cast.u32[i] = (uint32_t)x;                                         \
			else                                                                       \
				cast.u64[i] = (uint64_t)x;                                         \
		}                                                                                  \
		break;
		INTEGER_DTYPES(CASE)
#undef CASE
	default:
		return;
	}
	for (size_t i = 0; i < CAST_STRIDE * size / VEC_BYTES; i++)
		vec_store(to + i * VEC_BYTES, cast.vectors[i], put);
}

/* Only AVX-512 clamps 64-bit integers in one instruction. The others first see if any needs it. */
VEC bool longs_fit(enum shmbuf_dtype dtype, enum shmbuf_dtype from_dtype, const char *from)
{
	struct integer_range range = integer_range_of(dtype);
	uint64_t min = from_dtype == SHMBUF_INT64 ? range.min : 0;
	vu64 bits = { 0 };

	if (LANES == 16 || element_size(from_dtype) < 8 || element_size(dtype) == 8 ||
	    dtype == SHMBUF_BOOL)
		return false;
	for (size_t i = 0; i < CAST_STRIDE * 8; i += VEC_BYTES)
		bits |= VEC_AT(vu64, from + i) - min;
	return !vi32_any((vi32)(bits & ~(range.max - min)) != 0);
}

/* Of 64-bit integers that all fit. */
VEC void narrow_longs(enum shmbuf_dtype dtype, char *to, const char *from, enum put put)
{
	size_t size = element_size(dtype);

	for (size_t i = 0; i < CAST_STRIDE; i += VEC_BYTES / size) {
		vi32 words[4];

		for (size_t j = 0; j < 4 / size; j++) {
			const char *pair = from + (i + j * LANES) * 8;

			words[j] = low_words(VEC_AT(vi32, pair), VEC_AT(vi32, pair + VEC_BYTES));
		}
		vec_store(to + i * size, size == 4 ? words[0] : vi32_pack_within(dtype, words),
			  put);
	}
}

/* LANES integers. Sets the lanes of `unfit` where int32 does not hold them. */
VEC vi32 load_integers(enum shmbuf_dtype dtype, const char *from, vi32 *unfit)
{
	switch (dtype) {
	case SHMBUF_BOOL:
		return vi32_min(vi32_load_u8(from), vi32_all(1));
	case SHMBUF_INT8:
		return vi32_load_i8(from);
	case SHMBUF_UINT8:
		return vi32_load_u8(from);
	case SHMBUF_INT16:
		return vi32_load_i16(from);
	case SHMBUF_UINT16:
		return vi32_load_u16(from);
	case SHMBUF_INT32:
		return VEC_AT(vi32, from);
	case SHMBUF_UINT32:
		*unfit |= VEC_AT(vi32, from) >> 31;
		return VEC_AT(vi32, from);
	default:
		break;
	}

	vi32 a = VEC_AT(vi32, from), b = VEC_AT(vi32, from + VEC_BYTES);
	vi32 low = low_words(a, b), high = high_words(a, b);

	*unfit |= dtype == SHMBUF_INT64 ? high ^ low >> 31 : high | low >> 31;
	return low;
}

/* LANES elements, as floats that round to a `dtype` that float32 holds as the elements do. */
VEC vf32 load_floats(enum shmbuf_dtype dtype, enum shmbuf_dtype from_dtype, const char *from,
		     vi32 *unfit)
{
	if (fits_f32(from_dtype))
		return vf32_load_as(from_dtype, from);
	if (from_dtype == SHMBUF_FLOAT64) {
		vf64 a = VEC_AT(vf64, from), b = VEC_AT(vf64, from + VEC_BYTES);

		return dtype == SHMBUF_FLOAT32 ? vf32_from_f64(a, b)
					       : vf32_from_f64(vf64_shorten(a), vf64_shorten(b));
	}

	vi32 integers = load_integers(from_dtype, from, unfit);

	/* Float32 rounds those past 2^24, where bfloat16 alone has not overflowed. */
	if (dtype == SHMBUF_BFLOAT16)
		*unfit |= (vi32)(((vu32)integers + (1 << 24)) >> 25);
	return vf32_from_i32(integers);
}

/* LANES floats, rounded. Sets the lanes of `unfit` where `dtype` or int32 does not hold them. */
VEC vi32 load_rounded(enum shmbuf_dtype dtype, enum shmbuf_dtype from_dtype, const char *from,
		      vi32 *unfit)
{
	struct integer_range range = integer_range_of(dtype);

	if (from_dtype != SHMBUF_FLOAT64) {
		vf32 v = vf32_load_as(from_dtype, from);

		*unfit |= (vi32)(((vu32)vf32_abs(v) + (F32_SIGN - f32_bits(0x1p31F))) & F32_SIGN);
		return vi32_round(range.min ? v : vf32_max(v, vf32_all(0)));
	}

	vf64 a = VEC_AT(vf64, from), b = VEC_AT(vf64, from + VEC_BYTES);

	if (dtype == SHMBUF_BOOL)
		return ((low_words((vi32)a, (vi32)b) |
			 (high_words((vi32)a, (vi32)b) & INT32_MAX)) != 0) &
		       1;
	a += INTEGER_UNIT + 0x1p31;
	b += INTEGER_UNIT + 0x1p31;
	*unfit |= high_words((vi32)a, (vi32)b) ^ (int32_t)(f64_bits(INTEGER_UNIT) >> 32);

	vi32 v = low_words((vi32)a, (vi32)b) ^ INT32_MIN;

	return vi32_min(vi32_max(v, vi32_all((int32_t)range.min)),
			vi32_all((int32_t)MIN(range.max, INT32_MAX)));
}

/* Between float64 and 64-bit integers. */
VEC vi32 cast_longs(enum shmbuf_dtype dtype, enum shmbuf_dtype from_dtype, const char *from,
		    vi32 *unfit)
{
	uint64_t unit = f64_bits(INTEGER_UNIT);
	bool is_signed = dtype == SHMBUF_INT64 || from_dtype == SHMBUF_INT64;
	vu64 sum = dtype == SHMBUF_FLOAT64 ? VEC_AT(vu64, from) + unit
					   : (vu64)(VEC_AT(vf64, from) + INTEGER_UNIT);

	*unfit |= (vi32)((sum ^ unit) >> (is_signed ? 52 : 51));
	return dtype == SHMBUF_FLOAT64 ? (vi32)((vf64)sum - INTEGER_UNIT) : (vi32)(sum - unit);
}

/* The vectors of 32-bit lanes that a step takes. Checking a float's size pays only for several. */
VEC size_t vectors_of(enum shmbuf_dtype dtype, enum shmbuf_dtype from_dtype)
{
	if (is_integer(dtype) && is_integer(from_dtype))
		return CAST_STRIDE / LANES;
	return element_size(dtype) == 1 || (is_integer(dtype) && element_size(dtype) == 4) ? 4 : 2;
}

/* Returns false, and stores nothing, if a value is too large for this way. */
VEC bool cast_step(enum shmbuf_dtype dtype, char *to, enum shmbuf_dtype from_dtype,
		   const char *from, enum put put)
{
	size_t size = element_size(dtype), from_size = element_size(from_dtype);
	bool rounds = is_integer(dtype) && !(fits_f32(dtype) && fits_f32(from_dtype));
	bool longs = size == 8 && from_size == 8;
	size_t vectors = vectors_of(dtype, from_dtype) * (longs ? 2 : 1);
	vi32 unfit = { 0 }, integers[4];
	vf32 floats[4];

	for (size_t j = 0; j < vectors; j++) {
		const char *lanes = from + j * (longs ? VEC_BYTES : LANES * from_size);

		if (longs)
			integers[j] = cast_longs(dtype, from_dtype, lanes, &unfit);
		else if (rounds)
			integers[j] = load_rounded(dtype, from_dtype, lanes, &unfit);
		else if (size == 8 && is_integer(from_dtype))
			integers[j] = load_integers(from_dtype, lanes, &unfit);
		else
			floats[j] = load_floats(dtype, from_dtype, lanes, &unfit);
	}
	if ((rounds || (is_integer(from_dtype) && from_size >= 4)) &&
	    unlikely(vi32_any(unfit != 0)))
		return false;
	for (size_t j = 0; j < vectors; j += MAX(4 / size, 1)) {
		char *at = to + j * (longs ? VEC_BYTES : LANES * size);

		if (longs || (rounds && size == 4))
			vec_store(at, integers[j], put);
		else if (size == 8 && rounds)
			STORE_WIDENED(int64_t, at, integers[j], put);
		else if (size == 8 && is_integer(from_dtype))
			STORE_WIDENED(double, at, integers[j], put);
		else if (size == 8)
			STORE_WIDENED(double, at, floats[j], put);
		else if (rounds)
			vec_store(at, vi32_pack_within(dtype, integers), put);
		else if (is_integer(from_dtype) && dtype == SHMBUF_BFLOAT16)
			vec_store(at, vf32_pack_numbers(dtype, floats), put);
		else
			vec_store(at, vf32_pack_as(dtype, floats + j), put);
	}
	return true;
}

VEC size_t cast_loop(enum shmbuf_dtype dtype, char *to, enum shmbuf_dtype from_dtype,
		     const char *from, size_t count, enum put put)
{
	size_t size = element_size(dtype), from_size = element_size(from_dtype);
	size_t step = vectors_of(dtype, from_dtype) * LANES, i = 0;

	for (; dtype != from_dtype && i < count; i += step) {
		prefetch_ahead(from + i * from_size, step * from_size);
		if (is_integer(dtype) && is_integer(from_dtype) &&
		    longs_fit(dtype, from_dtype, from + i * from_size))
			narrow_longs(dtype, to + i * size, from + i * from_size, put);
		else if (is_integer(dtype) && is_integer(from_dtype))
			cast_integers(dtype, to + i * size, from_dtype, from + i * from_size, put);
		else if (!cast_step(dtype, to + i * size, from_dtype, from + i * from_size, put))
			break;
	}
	return i;
}

/* clang-format off */
#define ROW(X, from)                                                                               \
	X(BOOL, from) X(INT8, from) X(INT16, from) X(INT32, from) X(INT64, from)                   \
	X(UINT8, from) X(UINT16, from) X(UINT32, from) X(UINT64, from)                             \
	X(FLOAT16, from) X(BFLOAT16, from) X(FLOAT32, from) X(FLOAT64, from)

/* Float8 has loops only to and from the floats of up to 32 bits. */
#define FLOAT8(X, other)                                                                           \
	X(FLOAT8_E4M3FN, other) X(FLOAT8_E5M2, other) X(other, FLOAT8_E4M3FN) X(other, FLOAT8_E5M2)

#define PAIRS(X)                                                                                   \
	ROW(X, BOOL) ROW(X, INT8) ROW(X, INT16) ROW(X, INT32) ROW(X, INT64)                        \
	ROW(X, UINT8) ROW(X, UINT16) ROW(X, UINT32) ROW(X, UINT64)                                 \
	ROW(X, FLOAT16) ROW(X, BFLOAT16) ROW(X, FLOAT32) ROW(X, FLOAT64)                           \
	FLOAT8(X, FLOAT16) FLOAT8(X, BFLOAT16) FLOAT8(X, FLOAT32)
/* clang-format on */

#define DEFINE_LOOP(dtype, from_dtype)                                                             \
	static size_t dtype##_from_##from_dtype(char *to, const char *from, size_t count,          \
						enum put put)                                      \
	{                                                                                          \
		return cast_loop(SHMBUF_##dtype, to, SHMBUF_##from_dtype, from, count, put);       \
	}
PAIRS(DEFINE_LOOP)

#define LIST_LOOP(dtype, from_dtype)                                                               \
	[SHMBUF_##dtype][SHMBUF_##from_dtype] = dtype##_from_##from_dtype,
cast_loop_fn *const ISA(cast_loops)[CAST_DTYPES][CAST_DTYPES] = { PAIRS(LIST_LOOP) };
