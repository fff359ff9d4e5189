/* Unaligned access, prefetching and stores, for the vector loops of casts and codecs. */
#ifndef CODECS_CAST_VEC_PUT_H
#define CODECS_CAST_VEC_PUT_H

#include "codecs/cast/cast.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/vec.h"

/* How far ahead to prefetch a stream that is one of four. Fewer streams need to go further. */
#define PREFETCH_DISTANCE 2048

/* For arrays of elements at any alignment. */
typedef float loose_f32 __attribute__((aligned(1), may_alias));
typedef double loose_f64 __attribute__((aligned(1), may_alias));
typedef int32_t loose_i32 __attribute__((aligned(1), may_alias));
typedef uint32_t loose_u32 __attribute__((aligned(1), may_alias));
typedef int64_t loose_i64 __attribute__((aligned(1), may_alias));
typedef uint64_t loose_u64 __attribute__((aligned(1), may_alias));

#define INTEGER_DTYPES(X)                                                                          \
	X(SHMBUF_INT8, int8_t)                                                                     \
	X(SHMBUF_UINT8, uint8_t)                                                                   \
	X(SHMBUF_INT16, int16_t)                                                                   \
	X(SHMBUF_UINT16, uint16_t)                                                                 \
	X(SHMBUF_INT32, int32_t)                                                                   \
	X(SHMBUF_UINT32, uint32_t)                                                                 \
	X(SHMBUF_INT64, int64_t)                                                                   \
	X(SHMBUF_UINT64, uint64_t)

/* Within 2^51 of zero, adding this leaves the nearest integer in a double's low bits. */
#define INTEGER_UNIT 0x1.8p52

/* A cast's loop takes a multiple of this many elements. */
#define CAST_STRIDE 64
#define CAST_DTYPES (SHMBUF_FLOAT8_E5M2 + 1)

/* Returns how many it cast: between integers and floats, it stops short of very large values. */
typedef size_t cast_loop_fn(char *to, const char *from, size_t count, enum put put);

/* By the dtypes of the result and of the input. */
extern cast_loop_fn *const ISA(cast_loops)[CAST_DTYPES][CAST_DTYPES];

/* Hardware prefetchers lose track of a stream that is read in short turns with others. */
VEC void prefetch_one_of(size_t streams, const void *from, size_t size)
{
	for (size_t offset = 0; offset < size; offset += CACHE_LINE)
		__builtin_prefetch(
			(const void *)((uintptr_t)from + 4 * PREFETCH_DISTANCE / streams + offset));
}

/* For a loop that may take turns with a few others. */
VEC void prefetch_ahead(const void *from, size_t size)
{
	prefetch_one_of(4, from, size);
}

VEC void vec_store(void *to, vi32 v, enum put put)
{
	if (put == PUT_STREAM)
		vec_stream(to, v);
	else
		VEC_AT(vi32, to) = v;
}

/* A sum of several inputs is kept in this many registers, and stored only when it is whole. */
#define SUM_VECTORS 8
#define SUM_STRIDE (SUM_VECTORS * LANES)
#define EACH_SUM(j) _Pragma("GCC unroll 8") for (size_t j = 0; (j) < SUM_VECTORS; (j)++)

/* Hardware prefetchers do well on many streams that advance together; software ones then hurt. */
VEC bool sum_prefetches(size_t input_count)
{
	return input_count <= 2;
}

/* A sum starts from -0, since -0 + x is x for every x, and +0 + -0 is not -0. */
VEC void sums_begin(vf32 *sums, const char *values, enum put put)
{
	if (put == PUT_ADD)
		EACH_SUM(j)
			sums[j] = VEC_AT(vf32, values + j * VEC_BYTES);
	else
		EACH_SUM(j)
			sums[j] = vf32_all(-0.0F);
}

VEC void sums_end(const vf32 *sums, char *values, enum put put)
{
	if (put == PUT_STREAM)
		EACH_SUM(j)
			vec_stream(values + j * VEC_BYTES, (vi32)sums[j]);
	else
		EACH_SUM(j)
			VEC_AT(vf32, values + j * VEC_BYTES) = sums[j];
}

/* How to put the index-th of several inputs that are read one after the other. */
VEC enum put put_in_turn(enum put put, size_t index)
{
	return index || put == PUT_ADD ? PUT_ADD : PUT_STORE;
}

#endif
