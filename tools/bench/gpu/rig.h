/*
 * What the GPU cases share. On the simulated driver they run shrunk, and are named so: that shows
 * that they work, and their times mean nothing.
 */
#ifndef TOOLS_BENCH_GPU_RIG_H
#define TOOLS_BENCH_GPU_RIG_H

#include "cudadrv/driver.h"
#include "shmbuf/base/util.h"
#include "tools/bench/bench.h"

#define GPU0 SHMBUF_CUDA(0)

/* Beside the devices: host memory that is in no pool, and that the driver has not pinned. */
#define PAGEABLE (-1)

/*
 * Run `body` as the case "gpu/NAME", or skip it if there are not that many GPUs. It gets a process
 * of its own, which has not started CUDA, and whose end frees all that it allocated. With
 * SHMBUF_BENCH_LIST set, this only prints the name.
 */
__attribute__((format(printf, 4, 5))) void gpu_case(int gpus, void (*body)(void *context),
						    void *context, const char *format, ...);

bool rig_is_simulated(void);

/* `size`, or on the simulated driver a small one. */
uint64_t rig_size(uint64_t size);

/* A vector of ordinary values, since a GPU moves zeros with less power and so at a higher clock. */
struct shmbuf_tensor rig_vector(int place, enum shmbuf_dtype dtype, uint64_t size);

/* A vector of `size` bytes that repeats a host vector. */
struct shmbuf_tensor rig_repeat(int place, const struct shmbuf_tensor *period, uint64_t size);

/* Short calls are queued in runs of this many, so that the wait at the end is not what is timed. */
#define RIG_RUN (rig_is_simulated() ? 1 : 10)

/* The limits are measured on the driver's own kinds of memory. These leave GPU0 current. */
CUdeviceptr rig_device_memory(uint64_t size);
void *rig_pinned_memory(uint64_t size);

/* Wait for GPU0's default stream, on which all cases run. */
void rig_finish(void);

#endif
