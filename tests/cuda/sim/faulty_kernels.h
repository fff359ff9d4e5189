#ifndef TESTS_CUDA_FAULTY_KERNELS_H
#define TESTS_CUDA_FAULTY_KERNELS_H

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

#endif
