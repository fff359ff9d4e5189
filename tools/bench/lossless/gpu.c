/* `lossless` on a GPU, beside a device copy of the raw tensor. */
#include "tools/bench/gpu/rig.h"
#include "tools/bench/lossless/weights.h"

#define TARGET_GB_PER_S 800
#define TIMED_RUNS 5

struct job {
	void (*run)(void *context);
	enum shmbuf_dtype dtype;
	uint64_t size;
	struct shmbuf_tensor raw, encoded, decoded;
};

static void encode(void *context)
{
	struct job *job = context;

	shmbuf_tensor_release(&job->encoded);
	bench_check(shmbuf_encode(&job->encoded, &job->raw, "lossless", NULL));
}

static void decode(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_decode(&job->decoded, &job->encoded, NULL, NULL));
	rig_finish();
}

static void copy(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_tensor_copy(&job->decoded, &job->raw, NULL));
	rig_finish();
}

static void compare(void *context)
{
	struct job *job = context;
	uint64_t size = rig_size(job->size);
	struct shmbuf_tensor weights;

	if (!real_weights(&weights, job->dtype, size))
		return;
	job->raw = rig_vector(GPU0, job->dtype, size);
	bench_check(shmbuf_tensor_copy(&job->raw, &weights, NULL));
	encode(job);
	decode(job);
	bench_compare(job->run, "a device copy", copy, job);

	double start = bench_now();

	for (int i = 0; i < TIMED_RUNS; i++)
		job->run(job);
	bench_report_amount("GB/s", (double)size * TIMED_RUNS / (bench_now() - start) / 1e9,
			    "the target on an H100", TARGET_GB_PER_S);
}

BENCH_GROUP(gpu_lossless)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_BFLOAT16, SHMBUF_FLOAT32 };
	static const unsigned mebibytes[] = { 16, 1024 };

	for (size_t i = 0; i < ARRAY_SIZE(dtypes); i++) {
		for (size_t j = 0; j < ARRAY_SIZE(mebibytes); j++) {
			const char *dtype = shmbuf_dtype_name(dtypes[i]);
			uint64_t size = mebibytes[j] * MIB;

			gpu_case(1, compare, &(struct job){ encode, dtypes[i], size },
				 "lossless/encode/%s/%uMiB", dtype, mebibytes[j]);
			gpu_case(1, compare, &(struct job){ decode, dtypes[i], size },
				 "lossless/decode/%s/%uMiB", dtype, mebibytes[j]);
		}
	}
}
