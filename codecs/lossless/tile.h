/* The shared memory that lossless_tile() needs; see tile.cuh. */
#ifndef CODECS_LOSSLESS_TILE_H
#define CODECS_LOSSLESS_TILE_H

#include "codecs/lossless/format.h"

#define LOSSLESS_TILE 4096u

/* A tile of single bytes is half of one. */
HOST_DEVICE unsigned lossless_tile_blocks(unsigned element_size)
{
	return (LOSSLESS_TILE * element_size + LOSSLESS_BLOCK - 1) / LOSSLESS_BLOCK;
}

/* Each warp needs working memory, and beside the largest tile only one's fits. */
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
