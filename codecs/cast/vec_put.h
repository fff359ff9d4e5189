/* Unaligned access, prefetching and stores, for the vector loops of casts and codecs. */
#ifndef CODECS_CAST_VEC_PUT_H
#define CODECS_CAST_VEC_PUT_H

#include "codecs/cast/cast.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/vec.h"

#define PREFETCH_DISTANCE 2048

/* For arrays of elements at any alignment. */
typedef float loose_f32 __attribute__((aligned(1), may_alias));
typedef double loose_f64 __attribute__((aligned(1), may_alias));
typedef int32_t loose_i32 __attribute__((aligned(1), may_alias));
typedef uint32_t loose_u32 __attribute__((aligned(1), may_alias));
typedef int64_t loose_i64 __attribute__((aligned(1), may_alias));
typedef uint64_t loose_u64 __attribute__((aligned(1), may_alias));

/* Hardware prefetchers lose track of a stream that is read in short turns with others. */
VEC void prefetch_ahead(const void *from, size_t size)
{
	for (size_t offset = 0; offset < size; offset += CACHE_LINE)
		__builtin_prefetch((const void *)((uintptr_t)from + PREFETCH_DISTANCE + offset));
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
