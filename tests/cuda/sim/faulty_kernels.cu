/* Kernels with known mistakes, to show that the simulator catches them. No GPU runs these. */
#include "cudadrv/kernel.cuh"

#include "tests/cuda/sim/faulty_kernels.h"

/* Each block writes its 64 words in reverse, unless `mistake` gets in the way. */
DEFINE_KERNEL(test_reverse)
{
	__shared__ uint32_t words[REVERSE_THREADS];
	uint32_t *data = args.data + blockIdx.x * REVERSE_THREADS;

	if (args.mistake == MISTAKE_MISALIGNED)
		data = (uint32_t *)((char *)data + 2);
	words[threadIdx.x] = data[threadIdx.x + (args.mistake == MISTAKE_OVERRUN)];
	if (args.mistake != MISTAKE_NO_BARRIER &&
	    (args.mistake != MISTAKE_DIVERGENT_BARRIER || threadIdx.x % 2))
		__syncthreads();
	data[threadIdx.x] = words[REVERSE_THREADS - 1 - threadIdx.x];
}
