/* Between the kernels, compiled as C++, and the scheduler that runs them. */
#ifndef TESTS_CUDA_KERNEL_ABI_H
#define TESTS_CUDA_KERNEL_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* KERNEL(name, ...) exports one, as cusim_kernel_name. */
struct CUfunc_st {
	const char *name;
	void (*entry)(const void *args);
	size_t args_size;
	unsigned max_threads;
};

struct sim_dim {
	unsigned x, y, z;
};

enum sim_coordinate {
	SIM_THREAD_IDX,
	SIM_BLOCK_DIM,
	SIM_BLOCK_IDX,
	SIM_GRID_DIM
};

enum sim_warp_operation {
	SIM_SHUFFLE, /* the value of `lane` */
	SIM_BALLOT,
	SIM_MATCH,
};

__attribute__((const)) struct sim_dim sim_coordinate(enum sim_coordinate which);
__attribute__((const)) void *sim_dynamic_shared(void);

/* Returns how many threads voted yes. */
unsigned sim_barrier(int line, int vote);
uint64_t sim_warp(enum sim_warp_operation operation, unsigned mask, uint64_t value, unsigned lane);
void sim_access(const void *address, size_t size, int writes);

#ifdef __cplusplus
}
#endif

#endif
