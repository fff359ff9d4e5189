/* The block coder, as each instruction set and the GPU offer it. */
#ifndef CODECS_LOSSLESS_KERNELS_H
#define CODECS_LOSSLESS_KERNELS_H

#include "codecs/lossless/chunk_index.h"
#include "codecs/lossless/format.h"

/* See block_encode() and block_decode(). */
struct lossless_kernels {
	uint32_t (*encode)(uint8_t *out, const uint8_t *raw, uint32_t size,
			   struct lossless_layout layout);
	bool (*decode)(uint8_t *raw, uint32_t raw_size, const uint8_t *in, uint32_t size,
		       struct lossless_layout layout, bool streaming);
};

/* The encoder's thread blocks are one warp each, and code one block. */
struct lossless_encode_args {
	const uint8_t *raw;
	uint64_t raw_size;
	uint8_t *payload;
	struct lossless_layout layout;
	/* Zeroed: the count of blocks taken, the payload's size, and a word for each block. */
	unsigned long long *progress;
};

enum {
	LOSSLESS_BLOCKS_TAKEN,
	LOSSLESS_PAYLOAD_SIZE,
	LOSSLESS_FIRST_BLOCK,
};

/* The decoder's have this many warps, which each decode a block. */
#define LOSSLESS_DECODE_WARPS 2

struct lossless_decode_args {
	struct chunked in;
	uint8_t *raw;
	struct lossless_layout layout;
};

#endif
