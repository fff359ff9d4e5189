/* Sums whose inputs and output have one dtype, compiled once for each instruction set. */
#include "codecs/accumulate/pass.h"
#include "codecs/cast/vec_put.h"

/* Vectors of elements in each step of the main loop. */
#define UNROLL 4

typedef uint8_t vu8 __attribute__((vector_size(VEC_BYTES)));
typedef uint16_t vu16 __attribute__((vector_size(VEC_BYTES)));

/* The sums of a vector of elements. Only 16-bit floats, which are added as float32, need both. */
struct lanes {
	vi32 first, second;
};

/* `size` bytes, and zeros after them. */
VEC vi32 load_bytes(const char *from, size_t size)
{
	if (size == VEC_BYTES)
		return VEC_AT(vi32, from);
#ifdef BUILD_AVX512
	return (vi32)_mm512_maskz_loadu_epi8(_bzhi_u64(-1, size), from);
#else
	vi32 v = { 0 };

	memcpy(&v, from, size);
	return v;
#endif
}

VEC void store_bytes(char *to, vi32 v, size_t size, enum put put)
{
	if (size == VEC_BYTES)
		vec_store(to, v, put);
	else
#ifdef BUILD_AVX512
		_mm512_mask_storeu_epi8(to, _bzhi_u64(-1, size), (__m512i)v);
#else
		memcpy(to, &v, size);
#endif
}

/* Bfloat16 is split into its even and odd elements, which takes no shuffle. */
VEC struct lanes load_lanes(enum shmbuf_dtype dtype, const char *from, size_t size)
{
	vi32 v = load_bytes(from, size);

	if (dtype == SHMBUF_BFLOAT16)
		return (struct lanes){ (vi32)((vu32)v << 16), v & ~0xffff };
	if (dtype != SHMBUF_FLOAT16)
		return (struct lanes){ v };
	from = size == VEC_BYTES ? from : (const char *)&v;
	return (struct lanes){ (vi32)vf32_load_f16(from),
			       (vi32)vf32_load_f16(from + VEC_BYTES / 2) };
}

/* A NaN here comes from bfloat16 inputs, so its low half is zero, and rounding keeps it a NaN. */
VEC vi32 pack_lanes(enum shmbuf_dtype dtype, struct lanes v)
{
	if (dtype == SHMBUF_BFLOAT16)
		return (vi32)(vf32_round_top_half((vf32)v.first) >> 16 |
			      (vf32_round_top_half((vf32)v.second) & 0xffff0000));
	if (dtype == SHMBUF_BOOL)
		return (vi32)((vu8)v.first != 0) & 0x01010101;
	return dtype == SHMBUF_FLOAT16 ? vf32_pack_f16((vf32)v.first, (vf32)v.second) : v.first;
}

/* Sets the top bit of each element of `overflows` where an integer wraps around. */
VEC struct lanes add_lanes(enum shmbuf_dtype dtype, struct lanes x, struct lanes y, vi32 *overflows)
{
	vi32 a = x.first, b = y.first;
	size_t size = element_size(dtype);

	if (dtype == SHMBUF_BOOL)
		return (struct lanes){ a | b };
	if (dtype == SHMBUF_FLOAT64)
		return (struct lanes){ (vi32)((vf64)a + (vf64)b) };
	if (!is_integer(dtype))
		return (struct lanes){ (vi32)((vf32)a + (vf32)b),
				       (vi32)((vf32)x.second + (vf32)y.second) };

	vi32 sum = size == 1   ? (vi32)((vu8)a + (vu8)b)
		   : size == 2 ? (vi32)((vu16)a + (vu16)b)
		   : size == 4 ? (vi32)((vu32)a + (vu32)b)
			       : (vi32)((vu64)a + (vu64)b);

	*overflows |=
		integer_range_of(dtype).min ? (a ^ sum) & (b ^ sum) : (a & b) | ((a | b) & ~sum);
	return (struct lanes){ sum };
}

VEC bool any_top_bit(enum shmbuf_dtype dtype, vi32 v)
{
	uint64_t most = UINT64_MAX >> (64 - 8 * element_size(dtype));

	return vi32_any((vi32)((vu64)v & UINT64_MAX / most * (most / 2 + 1)) != 0);
}

/* As scale() of cast.h. A divisor that is a power of two comes as its `inverse`. */
VEC vi32 rescale(enum shmbuf_dtype dtype, vi32 v, double divisor, double inverse, double scale)
{
	if (dtype == SHMBUF_FLOAT64)
		return (vi32)((inverse ? (vf64)v * inverse : (vf64)v / divisor) * scale);
	return (vi32)((inverse ? (vf32)v * (float)inverse : (vf32)v / (float)divisor) *
		      (float)scale);
}

/* Sums `vectors` of `size` bytes, from byte `at` on. Returns false if an integer overflows. */
VEC bool sum_step(enum shmbuf_dtype dtype, const struct alike_sum *sum, size_t at, size_t vectors,
		  size_t size, enum put put)
{
	struct lanes sums[UNROLL];
	vi32 overflows = { 0 };

	for (size_t j = 0; j < vectors; j++)
		sums[j] = load_lanes(dtype, sum->inputs[0] + at + j * VEC_BYTES, size);
	for (size_t k = 1; k < sum->input_count; k++)
		for (size_t j = 0; j < vectors; j++)
			sums[j] = add_lanes(
				dtype, sums[j],
				load_lanes(dtype, sum->inputs[k] + at + j * VEC_BYTES, size),
				&overflows);
	if (is_integer(dtype) && dtype != SHMBUF_BOOL && unlikely(any_top_bit(dtype, overflows)))
		return false;
	if (!is_integer(dtype) && sum->rescales) {
		for (size_t j = 0; j < vectors; j++) {
			sums[j].first = rescale(dtype, sums[j].first, sum->divisor, sum->inverse,
						sum->scale);
			sums[j].second = rescale(dtype, sums[j].second, sum->divisor, sum->inverse,
						 sum->scale);
			if (sum->adds_out)
				sums[j] = add_lanes(
					dtype, sums[j],
					load_lanes(dtype, sum->out + at + j * VEC_BYTES, size),
					&overflows);
		}
	}
	for (size_t j = 0; j < vectors; j++)
		store_bytes(sum->out + at + j * VEC_BYTES, pack_lanes(dtype, sums[j]), size, put);
	return true;
}

/* A long run starts with a short step, after which no store crosses a cache line. */
VEC size_t sum_loop(enum shmbuf_dtype dtype, struct alike_sum sum, size_t count, enum put put)
{
	size_t size = element_size(dtype), end = count * size, at = 0;
	size_t head = end >= 32 * VEC_BYTES ? -(uintptr_t)sum.out % VEC_BYTES / size * size : 0;

	/* The commonest sum, of two, gets a loop that keeps both addresses in registers. */
	const char *two[] = { sum.inputs[0], sum.inputs[sum.input_count - 1] };
	struct alike_sum pair = { dtype, sum.out, two, 2 };

	while (at < end) {
		for (; sum.input_count == 2 && !sum.rescales && at >= head &&
		       at + UNROLL * VEC_BYTES <= end;
		     at += UNROLL * VEC_BYTES)
			if (!sum_step(dtype, &pair, at, UNROLL, VEC_BYTES, put))
				return at / size;
		for (; at >= head && at + UNROLL * VEC_BYTES <= end; at += UNROLL * VEC_BYTES)
			if (!sum_step(dtype, &sum, at, UNROLL, VEC_BYTES, put))
				return at / size;

		size_t some = at < head ? head : MIN(VEC_BYTES, end - at);

		if (some && !sum_step(dtype, &sum, at, 1, some, PUT_STORE))
			break;
		at += some;
	}
	return at / size;
}

static size_t sum_alike(const struct alike_sum *sum, size_t count, enum put put)
{
	switch (sum->dtype) {
#define CASE(constant, ...)                                                                        \
	case constant:                                                                             \
		return sum_loop(constant, *sum, count, put);
		INTEGER_DTYPES(CASE)
		CASE(SHMBUF_BOOL)
		CASE(SHMBUF_FLOAT16)
		CASE(SHMBUF_BFLOAT16)
		CASE(SHMBUF_FLOAT32)
		CASE(SHMBUF_FLOAT64)
#undef CASE
	default:
		return 0;
	}
}

const struct alike_kernels ISA(alike_kernels) = { .sum = sum_alike };
