/* Telling from a few samples whether a tensor has runs and repeats. */
#ifndef CODECS_LOSSLESS_PROBE_H
#define CODECS_LOSSLESS_PROBE_H

#include "codecs/lossless/format.h"

struct shmbuf_tensor;

/* How far back, in words, a repeat is looked for. */
#define PROBE_WINDOW 32768u

#define PROBE_WORDS 32u /* in a sample */
#define PROBE_FEWEST_WORDS (2 * PROBE_WORDS)

/* One sample in so many has to lie in a run or a repeat. */
#define PROBE_SHARE 4

struct probe_plan {
	uint32_t samples;
	uint32_t length; /* of a repeat, in words */
	uint32_t few;	 /* a sample with no more words than this set is a run of zeros */
	bool zeros;	 /* whether such a run counts */
	uint64_t reach;	 /* of one search, in bytes */
	uint64_t budget; /* of all the searches that fail */
};

/* The first word of a sample. The golden ratio keeps the samples out of step with the rows. */
HOST_DEVICE uint64_t probe_place(uint64_t words, uint32_t samples, uint32_t index)
{
	uint64_t stratum = (words - PROBE_WORDS - 2) / samples;

	return 2 + index * stratum + stratum * (uint8_t)(index * 158 + 79) / 256;
}

struct probe_kernels {
	/*
	 * The offset of a word in a run or a repeat, if a fair share of the contiguous host tensor
	 * lies in those; else -1. `coded` is the size of its blocks, or 0 to find all that any size
	 * would. Every tier gives the same.
	 */
	int64_t (*probe)(const struct shmbuf_tensor *tensor, uint64_t coded);

	/* How it would search. This reads none of the elements. */
	struct probe_plan (*plan)(const struct shmbuf_tensor *tensor, uint64_t coded);
};

#endif
