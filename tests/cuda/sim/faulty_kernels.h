/* The kernel of faulty_kernels.cu, and its argument. */
#ifndef TESTS_CUDA_FAULTY_KERNELS_H
#define TESTS_CUDA_FAULTY_KERNELS_H

#include "cudadrv/launch.h"

#include <stdint.h>

#define REVERSE_THREADS 64

enum mistake {
	MISTAKE_NONE,
	MISTAKE_NO_BARRIER,
	MISTAKE_DIVERGENT_BARRIER,
	MISTAKE_OVERRUN,
	MISTAKE_MISALIGNED,
};

struct reverse_args {
	uint32_t *data;
	enum mistake mistake;
};

DECLARE_KERNEL(test_reverse, struct reverse_args, REVERSE_THREADS)

#endif
