/* What the loops of casts and codecs share. */
#ifndef CODECS_VEC_PUT_H
#define CODECS_VEC_PUT_H

#include "codecs/convert.h"
#include "codecs/vec.h"
#include "shmbuf/util.h"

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

VEC void vf32_put(void *to, vf32 v, enum put put)
{
	if (put == PUT_STREAM)
		vec_stream(to, (vi32)v);
	else
		VEC_AT(vf32, to) = put == PUT_ADD ? VEC_AT(vf32, to) + v : v;
}

/* The first `count` lanes. */
VEC void vf32_put_some(loose_f32 *to, vf32 v, size_t count, enum put put)
{
	for (size_t i = 0; i < count; i++)
		to[i] = put == PUT_ADD ? to[i] + v[i] : v[i];
}

/* Compiles `loop(..., put)` once for each kind of put. */
#define FOR_PUT(put, loop, ...)                                                                    \
	((put) == PUT_ADD      ? loop(__VA_ARGS__, PUT_ADD)                                        \
	 : (put) == PUT_STREAM ? loop(__VA_ARGS__, PUT_STREAM)                                     \
			       : loop(__VA_ARGS__, PUT_STORE))

#endif
