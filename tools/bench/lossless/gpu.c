/* `lossless` on a GPU, beside a device copy of the raw bytes, and beside the rate that is its
 * target. */
#include "tools/bench/gpu/rig.h"
#include "tools/bench/lossless/weights.h"

#define TARGET_BYTES_PER_S 800e9
#define TIMED_RUNS 9
#define SUMMED 8
#define MADE_UP_SIZE (4 * MIB)
#define REAL_SIZE (128 * MIB)

struct job {
	void (*run)(void *context);
	enum shmbuf_dtype dtype;
	uint64_t size;
	int count;

	struct shmbuf_tensor raw, encoded[SUMMED], out;
};

static void encode(void *context)
{
	struct job *job = context;

	shmbuf_tensor_release(job->encoded);
	bench_check(shmbuf_encode(job->encoded, &job->raw, "lossless", NULL));
	rig_finish();
}

static void decode(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_decode(&job->out, job->encoded, NULL, NULL));
	rig_finish();
}

static void accumulate(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_accumulate(&job->out, job->encoded, job->count, NULL));
	rig_finish();
}

static void copy(void *context)
{
	struct job *job = context;

	for (int i = 0; i < job->count; i++)
		bench_check(shmbuf_tensor_copy(&job->out, &job->raw, NULL));
	rig_finish();
}

static void compare(void *context)
{
	struct job *job = context;
	uint64_t size = rig_size(job->size);
	struct shmbuf_tensor weights;
	double times[TIMED_RUNS];
	size_t runs = rig_is_simulated() ? 1 : TIMED_RUNS;

	if (!has_real_weights())
		made_up_weights(&weights, job->dtype, MIN(size, MADE_UP_SIZE));
	else if (!real_weights(&weights, job->dtype, MIN(size, REAL_SIZE)))
		return;
	job->raw = rig_repeat(GPU0, &weights, size);
	for (int i = 0; i < job->count; i++)
		bench_check(shmbuf_encode(&job->encoded[i], &job->raw, "lossless", NULL));
	decode(job);
	bench_compare(job->run, "a device copy of the raw bytes", copy, job);
	for (size_t i = 0; i < runs; i++) {
		double start = bench_now();

		job->run(job);
		times[i] = bench_now() - start;
	}
	bench_report(bench_median(times, runs), "800 GB/s of raw bytes",
		     (double)size * job->count / TARGET_BYTES_PER_S);
}

BENCH_GROUP(gpu_lossless)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_BFLOAT16, SHMBUF_FLOAT32 };
	static const unsigned mebibytes[] = { 1024, 16 };
	const char *weights = has_real_weights() ? "gpt2" : "made-up";

	for (size_t i = 0; i < ARRAY_SIZE(dtypes); i++) {
		const char *dtype = shmbuf_dtype_name(dtypes[i]);

		for (size_t j = 0; j < ARRAY_SIZE(mebibytes); j++) {
			uint64_t size = mebibytes[j] * MIB;

			gpu_case(1, compare, &(struct job){ encode, dtypes[i], size, 1 },
				 "lossless/encode/%s/%uMiB/%s", dtype, mebibytes[j], weights);
			gpu_case(1, compare, &(struct job){ decode, dtypes[i], size, 1 },
				 "lossless/decode/%s/%uMiB/%s", dtype, mebibytes[j], weights);
		}
		gpu_case(1, compare, &(struct job){ accumulate, dtypes[i], 256 * MIB, SUMMED },
			 "lossless/accumulate-8/%s/256MiB/%s", dtype, weights);
	}
}
