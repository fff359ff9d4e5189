/*
 * Vector loops over runs of contiguous elements, at any alignment, on the calling thread.
 * Arithmetic is done on `values` of a work type: float32, float64, or int64 for all integers.
 */
#ifndef CODECS_CAST_CAST_H
#define CODECS_CAST_CAST_H

#include "shmbuf/simd/isa.h"

#include <shmbuf/dtype.h>

/* How a kernel writes its output. */
enum put {
	PUT_STORE,
	PUT_STREAM, /* non-temporal stores, 16-byte aligned; call stream_end() afterwards */
	PUT_ADD,
};

/* The most inputs that are added in one call. */
#define GROUP_SIZE 8

struct convert_kernels {
	/* Any real dtype to any other, as shmbuf_cast() does, or in place. `put` does not add. */
	void (*cast)(enum shmbuf_dtype to_dtype, void *to, enum shmbuf_dtype from_dtype,
		     const void *from, size_t count, enum put put);

	/* Widen elements that `work` holds exactly. */
	void (*load)(enum shmbuf_dtype work, void *values, enum shmbuf_dtype dtype,
		     const void *from, size_t count, enum put put);

	/* As load() into float32 of each of the inputs in turn, but in one pass. */
	void (*sum)(void *values, enum shmbuf_dtype dtype, const char *const *inputs,
		    size_t input_count, size_t count, enum put put);

	/* Narrow values. Floats are cast, and int64 keeps its low bits. `put` does not add. */
	void (*store)(enum shmbuf_dtype dtype, void *to, enum shmbuf_dtype work, const void *values,
		      size_t count, enum put put);

	/* As load() into int64, which may wrap. Returns a bound on the elements' magnitudes. */
	uint64_t (*load_integers)(int64_t *values, enum shmbuf_dtype dtype, const void *from,
				  size_t count, enum put put);

	/* Bit 0: a value is below `min`. Bit 1: one is above `max`. */
	unsigned (*outside)(const int64_t *values, size_t count, int64_t min, int64_t max);

	/* Round floats, in place, to what float16 or bfloat16 holds. */
	void (*round)(enum shmbuf_dtype dtype, float *values, size_t count);

	/* values = values / divisor * scale */
	void (*scale)(enum shmbuf_dtype work, void *values, size_t count, double divisor,
		      double scale);

	/* rest = values - sent, held within `bound` of zero; 0 where that is not finite. */
	void (*subtract)(enum shmbuf_dtype work, void *rest, const void *values, const void *sent,
			 size_t count, double bound);

	/* The largest finite magnitude. */
	double (*peak)(enum shmbuf_dtype work, const void *values, size_t count);

	/* The code of the largest magnitude among 16-bit floats. That of a NaN, if there is one. */
	int16_t (*largest_half)(const int16_t *codes, size_t count);

	void (*stream_end)(void);
};

ISA_DECLARE(const struct convert_kernels, convert_kernels);

static inline void convert_run(enum shmbuf_dtype to_dtype, void *to, enum shmbuf_dtype from_dtype,
			       const void *from, size_t count)
{
	ISA_SELECT(convert_kernels)->cast(to_dtype, to, from_dtype, from, count, PUT_STORE);
}

/* How to write an output that this pass does not read, given all the bytes that the pass moves. */
static inline enum put put_for(const void *to, uint64_t moved)
{
	return moved >= (uint64_t)32 << 20 && (uintptr_t)to % 16 == 0 ? PUT_STREAM : PUT_STORE;
}

#endif
