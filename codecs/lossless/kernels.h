/* The entry points of the `lossless` block coder: each instruction set's, and the GPU's. */
#ifndef CODECS_LOSSLESS_KERNELS_H
#define CODECS_LOSSLESS_KERNELS_H

#include "codecs/lossless/format.h"
#include "codecs/lossless/probe.h"
#include "cudadrv/launch.h"

/* See block_encode() and block_decode(). */
struct lossless_kernels {
	uint32_t (*encode)(uint8_t *out, const uint8_t *raw, uint32_t size,
			   struct lossless_layout layout);
	bool (*decode)(uint8_t *raw, uint32_t raw_size, const uint8_t *in, uint32_t size,
		       struct lossless_layout layout, bool streaming);

	/*
	 * Between `size` bytes of words and their planes, end to end, with no bits rearranged.
	 * merge() may read LOSSLESS_OVERRUN bytes past the planes.
	 */
	void (*split)(uint8_t *planes, const uint8_t *raw, uint32_t size, uint8_t word_size);
	void (*merge)(uint8_t *raw, const uint8_t *planes, uint32_t size, uint8_t word_size);
};

/*
 * A warp codes a block. Shared memory bounds how many do so at a time: a multiprocessor of an H100
 * holds this many thread blocks of this many warps.
 */
#define LOSSLESS_RESIDENT_BLOCKS 6
#define LOSSLESS_WARPS 4

/* The encoder's warps take blocks in turn until none is left. */
struct lossless_encode_args {
	const uint8_t *raw;
	uint64_t raw_size;
	uint8_t *payload;
	uint8_t *coded; /* LOSSLESS_BLOCK bytes for each warp, where a block waits for its place */
	struct lossless_layout layout;
	/* Zeroed: the words below, and one for each block. */
	unsigned long long *progress;
};

enum {
	LOSSLESS_BLOCKS_TAKEN,
	LOSSLESS_PAYLOAD_SIZE,
	LOSSLESS_SAMPLES, /* a struct lossless_samples */
	LOSSLESS_FIRST_BLOCK,
};

/* Each has a bit for each sample. */
struct lossless_samples {
	uint32_t repeats; /* it lies in a run, or also occurs within the window */
	uint32_t zeros;	  /* it is a run of zeros */
};

/* Each sample has an equal share of the grid. */
struct lossless_probe_args {
	const uint8_t *raw;
	uint64_t words;
	uint32_t word_size;
	struct probe_plan plan;
	struct lossless_samples *found; /* zeroed */
};

#define LOSSLESS_PROBE_THREADS 256

struct lossless_decode_args {
	struct chunked in;
	uint8_t *raw;
	struct lossless_layout layout;
	uint32_t *malformed; /* zeroed */
};

DECLARE_KERNEL(lossless_encode, struct lossless_encode_args, 32 * LOSSLESS_WARPS)
DECLARE_KERNEL(lossless_probe, struct lossless_probe_args, LOSSLESS_PROBE_THREADS)
DECLARE_KERNEL(lossless_decode, struct lossless_decode_args, 32 * LOSSLESS_WARPS)

/* The elements that a sum decodes at a time, and the blocks that hold them. */
#define LOSSLESS_TILE 4096u

HOST_DEVICE unsigned lossless_tile_blocks(unsigned element_size)
{
	return (LOSSLESS_TILE * element_size + LOSSLESS_BLOCK - 1) / LOSSLESS_BLOCK;
}

#define LOSSLESS_STAGE_TABLE 64u

/* The shared memory of a warp that decodes. One that encodes has LOSSLESS_WORK_SIZE(). */
HOST_DEVICE unsigned lossless_unpack_size(unsigned planes)
{
	return LOSSLESS_STAGE_TABLE + LOSSLESS_WORK_SIZE(planes);
}

#endif
