/* The arguments that all the encoding kernels share. */
#ifndef CODECS_ENCODE_ARGS_H
#define CODECS_ENCODE_ARGS_H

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

#endif
