/* What the GPU kernels of the lossy encoders are given. */
#ifndef CODECS_ENCODE_ARGS_H
#define CODECS_ENCODE_ARGS_H

#include "cudadrv/launch.h"
#include "shmbuf/simd/scalar.h"

/* A block of this many threads takes a tile at a time, here and in accumulate. */
#define TILE_THREADS 256

struct encode_source {
	const char *input;
	char *residual; /* or NULL */
	int64_t count;
	double bound; /* on the residual */
	enum shmbuf_dtype dtype, residual_dtype;
};

struct fixed_args {
	struct encode_source source;
	char *payload;
	int codec;
};

/* The suffix names the type that a kernel computes in. */
DECLARE_KERNEL(encode_half_f32, struct fixed_args, TILE_THREADS)
DECLARE_KERNEL(encode_half_f64, struct fixed_args, TILE_THREADS)
DECLARE_KERNEL(encode_scaled_f32, struct fixed_args, TILE_THREADS)
DECLARE_KERNEL(encode_scaled_f64, struct fixed_args, TILE_THREADS)
DECLARE_KERNEL(encode_int4_f32, struct fixed_args, TILE_THREADS)
DECLARE_KERNEL(encode_int4_f64, struct fixed_args, TILE_THREADS)

/* The largest magnitude that the 16-bit `half` can send, and a tensor of `dtype` then hold. */
SCALAR double half_limit(enum shmbuf_dtype half, enum shmbuf_dtype dtype)
{
	return half == SHMBUF_BFLOAT16 && dtype == SHMBUF_FLOAT16 ? 0x1.fep15
								  : largest_finite(half);
}

#endif
