/* Coding one chunk of a `delta` payload. codecs/lossless/format.h defines it. */
#ifndef CODECS_DELTA_CHUNK_H
#define CODECS_DELTA_CHUNK_H

#include "codecs/lossless/chunks.h"

#define DELTA_CHUNK (256u * 1024)

/* What decoding a chunk returns if the base is not the one that it was encoded against. */
#define DELTA_WRONG_BASE (-ESTALE)

struct delta_coder {
	struct chunk_coder chunks;
	struct chunk_coder values, differences, gaps; /* of the blocks in a chunk */
	const struct delta_kernels *kernels;
	uint32_t word_size;

	/* A chunk lies as far into `base` as into `raw`. An encoder may have no base. */
	const uint8_t *raw, *base;

	bool checked; /* decoding: an earlier pass has compared the hashes */

	/* Encoding: the bytes that `lossless` would take at least, if it stored blocks. */
	_Atomic uint64_t lossless_floor;
	_Atomic bool used_base; /* some chunk depends on it */
};

void delta_coder_init(struct delta_coder *coder, enum shmbuf_dtype dtype, const void *raw,
		      const void *base);

#endif
