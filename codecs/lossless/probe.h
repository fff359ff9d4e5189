/* Telling from a few samples whether a tensor has runs and repeats. */
#ifndef CODECS_LOSSLESS_PROBE_H
#define CODECS_LOSSLESS_PROBE_H

#include <shmbuf/tensor.h>

/* How far back, in words, a repeat is looked for. */
#define PROBE_WINDOW 32768u

struct probe_kernels {
	/*
	 * The offset of a word that lies in a run or a repeat, if a fair share of the contiguous
	 * host tensor does; else -1. Runs of zeros count only with `zeros`. Every tier gives the
	 * same.
	 */
	int64_t (*probe)(const struct shmbuf_tensor *tensor, bool zeros);
};

#endif
