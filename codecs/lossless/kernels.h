/* The entry points of the `lossless` block coder: each instruction set's, and the GPU's. */
#ifndef CODECS_LOSSLESS_KERNELS_H
#define CODECS_LOSSLESS_KERNELS_H

#include "codecs/lossless/format.h"
#include "cudadrv/launch.h"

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

/* The decoder's thread blocks have this many warps, which each decode a block. */
#define LOSSLESS_DECODE_WARPS 2

struct lossless_decode_args {
	struct chunked in;
	uint8_t *raw;
	struct lossless_layout layout;
	uint32_t *malformed; /* zeroed */
};

DECLARE_KERNEL(lossless_encode, struct lossless_encode_args, 32)
DECLARE_KERNEL(lossless_decode, struct lossless_decode_args, 32 * LOSSLESS_DECODE_WARPS)

/* The elements that lossless_tile() decodes. These functions size its shared memory. */
#define LOSSLESS_TILE 4096u

HOST_DEVICE unsigned lossless_tile_blocks(unsigned element_size)
{
	return (LOSSLESS_TILE * element_size + LOSSLESS_BLOCK - 1) / LOSSLESS_BLOCK;
}

/* Each decoding warp needs working memory. Beside a tile of 8-byte elements, only one's fits. */
HOST_DEVICE unsigned lossless_tile_warps(unsigned element_size)
{
	return element_size == 4 ? 2 : 1;
}

HOST_DEVICE unsigned lossless_tile_shared_size(unsigned element_size)
{
	return lossless_tile_blocks(element_size) * LOSSLESS_BLOCK +
	       lossless_tile_warps(element_size) * LOSSLESS_WORK_BYTES;
}

#endif
