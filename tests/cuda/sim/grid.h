/* A kernel launch, as the simulator queues and runs it. */
#ifndef TESTS_CUDA_GRID_H
#define TESTS_CUDA_GRID_H

#include "tests/cuda/sim/kernel_abi.h"
#include "tests/cuda/sim/sim.h"

#define MAX_THREADS 1024
#define MAX_SHARED (48 * 1024)

struct grid {
	const struct CUfunc_st *kernel;
	struct sim_dim blocks;
	unsigned threads;
	unsigned shared_size;
	_Alignas(16) char args[4096];
};

/* The work that a launch queues; `payload` is a struct grid. */
void grid_run(CUcontext runner, void *payload);

#endif
