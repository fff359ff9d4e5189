/* Setting up and timing the GPU benchmarks. */
#include "tools/bench/gpu/rig.h"

#include "tools/bench/core/ping_pong.h"

#include <err.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define SIMULATED_SIZE (64 * KIB)

static struct machine {
	struct shmbuf_cuda_driver_info driver;
	char shortage[256];
} *machine;

static void look_at_driver(void *unused)
{
	(void)unused;
	snprintf(machine->shortage, sizeof(machine->shortage), "%s",
		 shmbuf_cuda_describe_driver(&machine->driver) ? shmbuf_last_error()
							       : "it needs more GPUs");
}

void gpu_case(int gpus, void (*body)(void *context), void *context, const char *format, ...)
{
	char name[128];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(name, sizeof(name), format, arguments);
	va_end(arguments);
	if (!bench_case("gpu/%s", name))
		return;
	if (!machine) {
		machine = bench_shared_memory(sizeof(*machine));
		bench_join(bench_fork(look_at_driver, NULL));
	}
	if (machine->driver.simulated)
		bench_case("gpu/%s (simulated)", name);
	if (machine->driver.devices < gpus)
		bench_skip(machine->shortage);
	else
		bench_join(bench_fork(body, context));
}

bool rig_is_simulated(void)
{
	return machine->driver.simulated;
}

uint64_t rig_size(uint64_t size)
{
	return rig_is_simulated() ? MIN(size, SIMULATED_SIZE) : size;
}

struct shmbuf_tensor rig_vector(int place, enum shmbuf_dtype dtype, uint64_t size)
{
	int64_t count = (int64_t)(size / shmbuf_dtype_size(dtype));
	uint16_t *halves = aligned_alloc(SHMBUF_ALIGNMENT, round_up(size, SHMBUF_ALIGNMENT));
	struct shmbuf_pool_options options = { .device = place };
	struct shmbuf_tensor values, placed;
	struct shmbuf_pool *pool;

	if (!halves)
		err(1, "aligned_alloc");

	/* Finite, and near 1, in every float dtype. */
	for (uint64_t i = 0; i < size / sizeof(*halves); i++)
		halves[i] = 0x3f00 | (uint16_t)(i * 2654435761U >> 13 & 0x80ff);
	bench_check(shmbuf_tensor_wrap(&values, halves, dtype, 1, &count));
	if (place == PAGEABLE)
		return values;
	if (place == SHMBUF_CPU)
		options = (struct shmbuf_pool_options){ .placement = SHMBUF_PLACE_GPU };
	bench_check(shmbuf_pool_default(&options, &pool));
	bench_check(shmbuf_tensor_clone(&placed, &values, pool, NULL));
	free(halves);
	return placed;
}

CUdeviceptr rig_device_memory(uint64_t size)
{
	CUdeviceptr memory;

	bench_check(device_enter(GPU0, NULL));
	bench_check(CU(MemAlloc, &memory, size));
	bench_check(CU(MemsetD8Async, memory, 0x3c, size, NULL));
	return memory;
}

void *rig_pinned_memory(uint64_t size)
{
	void *memory;

	bench_check(device_enter(GPU0, NULL));
	bench_check(CU(MemHostAlloc, &memory, size, 0));
	return memory;
}

void rig_finish(void)
{
	bench_check(shmbuf_cuda_stream_synchronize(GPU0, NULL));
}
