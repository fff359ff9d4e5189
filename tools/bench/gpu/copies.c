/* shmbuf_tensor_copy() to, from and within a GPU, beside the driver's copy of its own memory. */
#include "tools/bench/gpu/rig.h"

#define ROW 4096

struct job {
	int to_place, from_place;
	uint64_t size;
	bool transposes;

	struct shmbuf_tensor to, from;
	CUdeviceptr plain_to, plain_from;
};

static void ours(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_tensor_copy(&job->to, &job->from, NULL));
	rig_finish();
}

static void plain(void *context)
{
	const struct job *job = context;

	bench_check(CU(MemcpyAsync, job->plain_to, job->plain_from, job->size, NULL));
	rig_finish();
}

static CUdeviceptr drivers_memory(int place, uint64_t size)
{
	return place == GPU0 ? rig_device_memory(size) : device_address(rig_pinned_memory(size));
}

static void transpose_source(struct job *job)
{
	int64_t rows = job->to.shape[0] / ROW;

	job->to.rank = job->from.rank = 2;
	job->to.shape[0] = job->from.shape[0] = job->from.strides[1] = rows;
	job->to.shape[1] = job->from.shape[1] = job->to.strides[0] = ROW;
	job->to.strides[1] = job->from.strides[0] = 1;
}

static void compare(void *context)
{
	struct job *job = context;

	job->size = rig_size(job->size);
	job->to = rig_vector(job->to_place, SHMBUF_FLOAT32, job->size);
	job->from = rig_vector(job->from_place, SHMBUF_FLOAT32, job->size);
	job->plain_to = drivers_memory(job->to_place, job->size);
	job->plain_from = drivers_memory(job->from_place, job->size);
	if (job->transposes)
		transpose_source(job);
	bench_compare(ours, job->transposes ? "a device copy" : "cuMemHostAlloc memory", plain,
		      job);
}

BENCH_GROUP(gpu_copies)
{
	gpu_case(1, compare, &(struct job){ GPU0, SHMBUF_CPU, 256 * MIB }, "upload/256MiB");
	gpu_case(1, compare, &(struct job){ GPU0, SHMBUF_CPU, 3 * MIB }, "upload/3MiB");
	gpu_case(1, compare, &(struct job){ GPU0, PAGEABLE, 256 * MIB }, "upload/pageable");
	gpu_case(1, compare, &(struct job){ SHMBUF_CPU, GPU0, 256 * MIB }, "download/256MiB");
	gpu_case(1, compare, &(struct job){ PAGEABLE, GPU0, 256 * MIB }, "download/pageable");
	gpu_case(1, compare, &(struct job){ GPU0, GPU0, 256 * MIB, true }, "transpose/256MiB");
}
