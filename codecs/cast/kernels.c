/* The kernels of cast.h, compiled once for each instruction set. */
#include "codecs/cast/vec_put.h"

/* Elements in the stack buffer of a conversion that has two phases. */
#define BATCH 256

#define F32_DTYPES(X)                                                                              \
	X(SHMBUF_BOOL)                                                                             \
	X(SHMBUF_INT8)                                                                             \
	X(SHMBUF_UINT8)                                                                            \
	X(SHMBUF_INT16)                                                                            \
	X(SHMBUF_UINT16)                                                                           \
	X(SHMBUF_FLOAT16)                                                                          \
	X(SHMBUF_BFLOAT16)                                                                         \
	X(SHMBUF_FLOAT8_E4M3FN)                                                                    \
	X(SHMBUF_FLOAT8_E5M2)                                                                      \
	X(SHMBUF_FLOAT32)

VEC void sum_loop(enum shmbuf_dtype dtype, char *values, const char *const *inputs,
		  size_t input_count, size_t count, enum put put)
{
	size_t size = element_size(dtype);

	for (size_t i = 0; i < count; i += SUM_STRIDE) {
		vf32 sums[SUM_VECTORS];

		sums_begin(sums, values + i * 4, put);
		for (size_t k = 0; k < input_count; k++) {
			const char *from = inputs[k] + i * size;

			if (sum_prefetches(input_count))
				prefetch_ahead(from, SUM_STRIDE * size);
			EACH_SUM(j)
				sums[j] += vf32_load_as(dtype, from + j * LANES * size);
		}
		sums_end(sums, values + i * 4, put);
	}
}

static void sum_whole(char *values, enum shmbuf_dtype dtype, const char *const *inputs,
		      size_t input_count, size_t count, enum put put)
{
	switch (dtype) {
#define CASE(constant)                                                                             \
	case constant:                                                                             \
		sum_loop(constant, values, inputs, input_count, count, put);                       \
		break;
		F32_DTYPES(CASE)
#undef CASE
	default:
		break;
	}
}

static void sum_f32(void *values, enum shmbuf_dtype dtype, const char *const *inputs,
		    size_t input_count, size_t count, enum put put)
{
	size_t rest = count % SUM_STRIDE, whole = count - rest, size = element_size(dtype);

	sum_whole(values, dtype, inputs, input_count, whole, put);
	if (!rest)
		return;

	char padded[SUM_STRIDE * 4] = { 0 }, sums[SUM_STRIDE * 4] = { 0 },
				 *last = (char *)values + whole * 4;

	if (put == PUT_ADD)
		memcpy(sums, last, rest * 4);
	for (size_t k = 0; k < input_count; k++) {
		const char *from = memcpy(padded, inputs[k] + whole * size, rest * size);

		sum_whole(sums, dtype, &from, 1, SUM_STRIDE, put_in_turn(put, k));
	}
	memcpy(last, sums, rest * 4);
}

static void load_f32(void *values, enum shmbuf_dtype dtype, const char *from, size_t count,
		     enum put put)
{
	sum_f32(values, dtype, &from, 1, count, put);
}

static void copy_bytes(char *to, const char *from, size_t size, enum put put)
{
	size_t whole = put == PUT_STREAM ? size - size % VEC_BYTES : 0;

	for (size_t i = 0; i < whole; i += VEC_BYTES)
		vec_stream(to + i, VEC_AT(vi32, from + i));
	memmove(to + whole, from + whole, size - whole);
}

/* The loops on 64-bit values are plain enough for the compiler to turn into vectors. */
#define PUT_EACH(values, count, put, element)                                                      \
	do {                                                                                       \
		if ((put) == PUT_ADD)                                                              \
			for (size_t i = 0; i < (count); i++)                                       \
				(values)[i] += (element);                                          \
		else                                                                               \
			for (size_t i = 0; i < (count); i++)                                       \
				(values)[i] = (element);                                           \
	} while (0)

static void load_f64(loose_f64 *values, enum shmbuf_dtype dtype, const char *from, size_t count,
		     enum put put)
{
	float narrow[BATCH];

	if (element_size(dtype) < 4) {
		load_f32(narrow, dtype, from, count, PUT_STORE);
		from = (const char *)narrow;
	} else {
		prefetch_ahead(from, count * element_size(dtype));
	}
	if (fits_f32(dtype))
		PUT_EACH(values, count, put, ((const loose_f32 *)from)[i]);
	else if (dtype == SHMBUF_FLOAT64)
		PUT_EACH(values, count, put, ((const loose_f64 *)from)[i]);
	else if (dtype == SHMBUF_INT32)
		PUT_EACH(values, count, put, ((const loose_i32 *)from)[i]);
	else
		PUT_EACH(values, count, put, ((const loose_u32 *)from)[i]);
}

static void load_i64(loose_u64 *values, enum shmbuf_dtype dtype, const char *from, size_t count,
		     enum put put)
{
	switch (dtype) {
#define CASE(constant, type)                                                                       \
	case constant: {                                                                           \
		typedef type loose __attribute__((aligned(1), may_alias));                         \
		PUT_EACH(values, count, put, (uint64_t)(int64_t)((const loose *)from)[i]);         \
		break;                                                                             \
	}
		INTEGER_DTYPES(CASE)
#undef CASE
	default:
		PUT_EACH(values, count, put, from[i] != 0);
	}
}

static uint64_t load_integers(int64_t *restrict values, enum shmbuf_dtype dtype, const void *from,
			      size_t count, enum put put)
{
	const loose_i64 *longs = from;
	int64_t is_signed = dtype == SHMBUF_INT64 ? -1 : 0;
	uint64_t bits = 0;

	if (element_size(dtype) < 8) {
		load_i64((loose_u64 *)values, dtype, from, count, put);
		return UINT32_MAX;
	}
	for (size_t i = 0; i < count; i++) {
		bits |= longs[i] ^ (longs[i] >> 63 & is_signed);
		values[i] = (int64_t)((put == PUT_ADD ? (uint64_t)values[i] : 0) + longs[i]);
	}
	return bits;
}

static unsigned outside(const int64_t *values, size_t count, int64_t min, int64_t max)
{
	int64_t least = 0, most = 0;

	for (size_t i = 0; i < count; i++) {
		least = MIN(least, values[i]);
		most = MAX(most, values[i]);
	}
	return (least < min) | (most > max) << 1;
}

static void store_i64(enum shmbuf_dtype dtype, char *to, const loose_u64 *values, size_t count)
{
	typedef uint16_t loose_u16 __attribute__((aligned(1), may_alias));

	if (dtype == SHMBUF_BOOL)
		PUT_EACH(to, count, PUT_STORE, (char)(values[i] != 0));
	else if (element_size(dtype) == 1)
		PUT_EACH(to, count, PUT_STORE, (char)values[i]);
	else if (element_size(dtype) == 2)
		PUT_EACH((loose_u16 *)to, count, PUT_STORE, (uint16_t)values[i]);
	else
		PUT_EACH((loose_u32 *)to, count, PUT_STORE, (uint32_t)values[i]);
}

VEC uint32_t i32_from_f64(double value, double min, double max)
{
	double number = value == value ? value : 0;
	double held = number < min ? min : number;

	return (uint32_t)f64_bits((held > max ? max : held) + INTEGER_UNIT);
}

/* A 64-bit integer is rounded here, so it is rounded to odd if it will be rounded again. */
static void widen(double *values, enum shmbuf_dtype dtype, const void *from, size_t count,
		  bool to_odd)
{
	const loose_i64 *signed_from = from;
	const loose_u64 *unsigned_from = from;

	if (dtype == SHMBUF_INT64 && to_odd)
		PUT_EACH(values, count, PUT_STORE, f64_odd_from_i64(signed_from[i]));
	else if (dtype == SHMBUF_INT64)
		PUT_EACH(values, count, PUT_STORE, (double)signed_from[i]);
	else if (dtype == SHMBUF_UINT64 && to_odd)
		PUT_EACH(values, count, PUT_STORE, f64_odd_from_u64(unsigned_from[i]));
	else if (dtype == SHMBUF_UINT64)
		PUT_EACH(values, count, PUT_STORE, (double)unsigned_from[i]);
	else
		load_f64(values, dtype, from, count, PUT_STORE);
}

static void cast(enum shmbuf_dtype dtype, void *to, enum shmbuf_dtype from_dtype, const void *from,
		 size_t count, enum put put);

/* Up to a BATCH of any values, between an integer and a float dtype. */
static void cast_through_f64(enum shmbuf_dtype dtype, void *to, enum shmbuf_dtype from_dtype,
			     const void *from, size_t count)
{
	struct integer_range range = integer_range_of(dtype);
	double values[BATCH];
	uint32_t words[BATCH];

	widen(values, from_dtype, from, count, dtype != SHMBUF_FLOAT64);
	if (!is_integer(dtype)) {
		cast(dtype, to, SHMBUF_FLOAT64, values, count, PUT_STORE);
	} else if (dtype == SHMBUF_INT64) {
		PUT_EACH((loose_i64 *)to, count, PUT_STORE,
			 i64_from_f64(values[i], INT64_MIN, INT64_MAX));
	} else if (dtype == SHMBUF_UINT64) {
		PUT_EACH((loose_u64 *)to, count, PUT_STORE, u64_from_f64(values[i]));
	} else {
		PUT_EACH(words, count, PUT_STORE,
			 i32_from_f64(values[i], (double)range.min, (double)range.max));
		cast(dtype, to, range.min ? SHMBUF_INT32 : SHMBUF_UINT32, words, count, PUT_STORE);
	}
}

/* For a pair with float8 that has no loop. What is to become float8 is rounded to odd first. */
static void cast_through_f32(enum shmbuf_dtype dtype, char *to, enum shmbuf_dtype from_dtype,
			     const char *from, size_t count, enum put put)
{
	for (size_t done = 0; done < count; done += BATCH) {
		size_t some = MIN(BATCH, count - done);
		const void *source = from + done * element_size(from_dtype);
		_Alignas(CACHE_LINE) float values[BATCH];

		if (from_dtype == SHMBUF_FLOAT64)
			PUT_EACH(values, some, PUT_STORE,
				 f32_odd_from_f64(((const loose_f64 *)source)[i]));
		else
			cast(SHMBUF_FLOAT32, values, from_dtype, source, some, PUT_STORE);
		cast(dtype, to + done * element_size(dtype), SHMBUF_FLOAT32, values, some, put);
	}
}

/* A multiple of CAST_STRIDE. */
VEC void cast_strides(enum shmbuf_dtype dtype, char *to, enum shmbuf_dtype from_dtype,
		      const char *from, size_t count, enum put put)
{
	cast_loop_fn *loop = ISA(cast_loops)[dtype][from_dtype];
	size_t size = element_size(dtype), from_size = element_size(from_dtype);

	for (size_t done = loop(to, from, count, put); unlikely(done < count);) {
		size_t some = MIN(BATCH - done % CAST_STRIDE, count - done);

		cast_through_f64(dtype, to + done * size, from_dtype, from + done * from_size,
				 some);
		done += some;
		done += loop(to + done * size, from + done * from_size, count - done, put);
	}
}

static void cast(enum shmbuf_dtype dtype, void *to, enum shmbuf_dtype from_dtype, const void *from,
		 size_t count, enum put put)
{
	size_t size = element_size(dtype), from_size = element_size(from_dtype);

	if (dtype == from_dtype) {
		copy_bytes(to, from, count * size, put);
		return;
	}
	if (!ISA(cast_loops)[dtype][from_dtype]) {
		cast_through_f32(dtype, to, from_dtype, from, count, put);
		return;
	}

	/* Unless the cast is in place, strides may overlap: at the start, to align the stores. */
	bool overlaps = to != from && count >= CAST_STRIDE;
	size_t head = overlaps && count >= 16 * CAST_STRIDE ? -(uintptr_t)to % VEC_BYTES / size : 0;
	size_t rest = (count - head) % CAST_STRIDE, end = count - rest;

	if (head)
		cast_strides(dtype, to, from_dtype, from, CAST_STRIDE, PUT_STORE);
	cast_strides(dtype, (char *)to + head * size, from_dtype,
		     (const char *)from + head * from_size, end - head, put);
	if (rest && overlaps) {
		cast_strides(dtype, (char *)to + (count - CAST_STRIDE) * size, from_dtype,
			     (const char *)from + (count - CAST_STRIDE) * from_size, CAST_STRIDE,
			     PUT_STORE);
	} else if (rest) {
		char padded[CAST_STRIDE * 8], result[CAST_STRIDE * 8];

		memset(padded, 0, CAST_STRIDE * from_size);
		memcpy(padded, (const char *)from + end * from_size, rest * from_size);
		cast_strides(dtype, result, from_dtype, padded, CAST_STRIDE, PUT_STORE);
		memcpy((char *)to + end * size, result, rest * size);
	}
}

static void load(enum shmbuf_dtype work, void *values, enum shmbuf_dtype dtype, const void *from,
		 size_t count, enum put put)
{
	if (put != PUT_ADD) {
		cast(work, values, work == SHMBUF_INT64 && element_size(dtype) == 8 ? work : dtype,
		     from, count, put);
		return;
	}
	if (work == SHMBUF_FLOAT32) {
		load_f32(values, dtype, from, count, put);
		return;
	}
	for (size_t done = 0; done < count; done += BATCH) {
		size_t some = MIN(BATCH, count - done);
		const char *source = (const char *)from + done * element_size(dtype);
		void *target = (char *)values + done * 8;

		if (work == SHMBUF_FLOAT64)
			load_f64(target, dtype, source, some, put);
		else
			load_i64(target, dtype, source, some, put);
	}
}

static void store(enum shmbuf_dtype dtype, void *to, enum shmbuf_dtype work, const void *values,
		  size_t count, enum put put)
{
	size_t size = element_size(dtype);

	if (work != SHMBUF_INT64 || size == 8) {
		cast(dtype, to, work == SHMBUF_INT64 ? dtype : work, values, count, put);
		return;
	}
	for (size_t done = 0; done < count; done += BATCH) {
		size_t some = MIN(BATCH, count - done);
		char *target = (char *)to + done * size, staged[BATCH * 4];

		store_i64(dtype, put == PUT_STREAM ? staged : target,
			  (const loose_u64 *)values + done, some);
		if (put == PUT_STREAM)
			copy_bytes(target, staged, some * size, put);
	}
}

static void round_values(enum shmbuf_dtype dtype, float *values, size_t count)
{
	size_t i = 0;

	for (; i + LANES <= count; i += LANES) {
		vf32 v = VEC_AT(vf32, values + i);

		VEC_AT(vf32, values + i) =
			vf32_select(vf32_nan_in_either(v, v), v, vf32_round_to(dtype, v));
	}
	for (; i < count; i++)
		values[i] = f32_round_to(dtype, values[i]);
}

static void scale_values(enum shmbuf_dtype work, void *values, size_t count, double divisor,
			 double scale)
{
	loose_f32 *floats = values;
	loose_f64 *doubles = values;
	bool power_of_two = !(f64_bits(divisor) << 12);
	double inverse = 1 / divisor;

	if (work == SHMBUF_FLOAT64)
		PUT_EACH(doubles, count, PUT_STORE, doubles[i] / divisor * scale);
	else if (power_of_two)
		PUT_EACH(floats, count, PUT_STORE, floats[i] * (float)inverse * (float)scale);
	else
		PUT_EACH(floats, count, PUT_STORE, floats[i] / (float)divisor * (float)scale);
}

static void subtract(enum shmbuf_dtype work, void *rest, const void *values, const void *sent,
		     size_t count, double bound)
{
	if (work == SHMBUF_FLOAT64)
		PUT_EACH((loose_f64 *)rest, count, PUT_STORE,
			 f64_residual(((const loose_f64 *)values)[i] - ((const loose_f64 *)sent)[i],
				      bound));
	else
		PUT_EACH((loose_f32 *)rest, count, PUT_STORE,
			 f32_residual(((const loose_f32 *)values)[i] - ((const loose_f32 *)sent)[i],
				      (float)bound));
}

/* The bits of magnitudes compare as integers do. */
static double peak(enum shmbuf_dtype work, const void *values, size_t count)
{
	int64_t wide = 0;
	int32_t narrow = 0;

	prefetch_ahead(values, count * element_size(work));
	for (size_t i = 0; work == SHMBUF_FLOAT64 && i < count; i++) {
		int64_t magnitude = ((const loose_i64 *)values)[i] & INT64_MAX;

		magnitude &= -(int64_t)(magnitude < (int64_t)F64_INFINITY);
		wide = MAX(wide, magnitude);
	}
	for (size_t i = 0; work == SHMBUF_FLOAT32 && i < count; i++) {
		int32_t magnitude = ((const loose_i32 *)values)[i] & INT32_MAX;

		magnitude &= -(int32_t)(magnitude < (int32_t)F32_INFINITY);
		narrow = MAX(narrow, magnitude);
	}
	return work == SHMBUF_FLOAT64 ? f64_from_bits(wide) : f32_from_bits(narrow);
}

static int16_t largest_half(const int16_t *codes, size_t count)
{
	int16_t largest = 0;

	for (size_t i = 0; i < count; i++) {
		int16_t magnitude = (int16_t)(codes[i] & INT16_MAX);

		if (magnitude > largest)
			largest = magnitude;
	}
	return largest;
}

const struct convert_kernels ISA(convert_kernels) = {
	.cast = cast,
	.load = load,
	.sum = sum_f32,
	.store = store,
	.load_integers = load_integers,
	.outside = outside,
	.round = round_values,
	.scale = scale_values,
	.subtract = subtract,
	.peak = peak,
	.largest_half = largest_half,
	.stream_end = vec_stream_end,
};
