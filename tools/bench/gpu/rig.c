/* Setting up and timing the GPU benchmarks. */
#include "tools/bench/gpu/rig.h"

#include "tools/bench/core/ping_pong.h"

#include <err.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define SIMULATED_SIZE (64 * KIB)

/* Vectors repeat after this many bytes, since filling gigabytes on the host takes seconds. */
#define PERIOD (4 * MIB)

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
	if (getenv("SHMBUF_BENCH_LIST")) {
		printf("gpu/%s\n", name);
		return;
	}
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

static struct shmbuf_tensor allocate(int place, enum shmbuf_dtype dtype, uint64_t size)
{
	int64_t count = (int64_t)(size / shmbuf_dtype_size(dtype));
	struct shmbuf_pool_options options = { .device = place };
	struct shmbuf_tensor vector;
	struct shmbuf_pool *pool;

	if (place == PAGEABLE) {
		void *memory = aligned_alloc(SHMBUF_ALIGNMENT, round_up(size, SHMBUF_ALIGNMENT));

		if (!memory)
			err(1, "aligned_alloc");
		bench_check(shmbuf_tensor_wrap(&vector, memory, dtype, 1, &count));
		return vector;
	}
	if (place == SHMBUF_CPU)
		options = (struct shmbuf_pool_options){ .placement = SHMBUF_PLACE_GPU };
	bench_check(shmbuf_pool_default(&options, &pool));
	bench_check(shmbuf_tensor_alloc(&vector, pool, dtype, 1, &count));
	return vector;
}

struct shmbuf_tensor rig_repeat(int place, const struct shmbuf_tensor *period, uint64_t size)
{
	struct shmbuf_tensor vector = allocate(place, period->dtype, size);
	struct shmbuf_tensor from = *period, to = vector;

	for (int64_t done = 0; done < vector.shape[0]; done += to.shape[0]) {
		from.shape[0] = to.shape[0] =
			MIN(done ? done : from.shape[0], vector.shape[0] - done);
		to.data = (char *)vector.data + done * shmbuf_dtype_size(vector.dtype);
		bench_check(shmbuf_tensor_copy(&to, &from, NULL));
		from = vector;
	}
	return vector;
}

struct shmbuf_tensor rig_vector(int place, enum shmbuf_dtype dtype, uint64_t size)
{
	struct shmbuf_tensor period = allocate(PAGEABLE, dtype, MIN(size, PERIOD)), vector;
	uint16_t *halves = period.data;

	/* Finite, and near 1, in every float dtype. */
	for (uint64_t i = 0; i < MIN(size, PERIOD) / sizeof(*halves); i++)
		halves[i] = 0x3f00 | (uint16_t)(i * 2654435761U >> 13 & 0x80ff);
	vector = rig_repeat(place, &period, size);
	free(halves);
	return vector;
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
