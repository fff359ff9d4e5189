/* Telling from a few samples whether a tensor has runs and repeats. */
#ifndef CODECS_LOSSLESS_PROBE_H
#define CODECS_LOSSLESS_PROBE_H

#include <shmbuf/tensor.h>

/* How far back, in words, a repeat is looked for. */
#define PROBE_WINDOW 32768u

struct probe_kernels {
	/*
	 * The offset of a word in a run or a repeat, if a fair share of the contiguous host tensor
	 * lies in those; else -1. `coded` is the size of its blocks, or 0 to find all that any size
	 * would. Every tier gives the same.
	 */
	int64_t (*probe)(const struct shmbuf_tensor *tensor, uint64_t coded);
};

#endif
