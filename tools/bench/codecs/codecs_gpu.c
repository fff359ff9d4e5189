/* Casts and lossy codecs on a GPU, beside a device copy that moves as many bytes. */
#include "tools/bench/gpu/rig.h"

#include <string.h>

#define SUMMED 8

enum action {
	ENCODE,
	DECODE,
	ACCUMULATE,
	CAST
};

struct job {
	enum action action;
	const char *spec;
	enum shmbuf_dtype from, to;
	uint64_t size;

	struct shmbuf_tensor inputs[SUMMED], out;
	CUdeviceptr copy_to, copy_from;
	uint64_t copy_size;
};

static void ours(void *context)
{
	struct job *job = context;

	if (job->action == ENCODE) {
		shmbuf_tensor_release(&job->out);
		bench_check(shmbuf_encode(&job->out, job->inputs, job->spec, NULL));
	} else if (job->action == ACCUMULATE) {
		bench_check(shmbuf_accumulate(&job->out, job->inputs, SUMMED, NULL));
	} else {
		bench_check(shmbuf_cast(&job->out, job->inputs, job->to, NULL, NULL));
	}
	rig_finish();
}

static void copy(void *context)
{
	const struct job *job = context;

	bench_check(CU(MemcpyAsync, job->copy_to, job->copy_from, job->copy_size, NULL));
	rig_finish();
}

/* A copy reads and writes each of its bytes, so half of the traffic is as much work. */
static void compare(void *context)
{
	struct job *job = context;
	struct shmbuf_tensor values = rig_vector(GPU0, job->from, rig_size(job->size));
	uint64_t moved = 0;

	for (int i = 0; i < (job->action == ACCUMULATE ? SUMMED : 1); i++) {
		job->inputs[i] = values;
		if (job->action == DECODE || job->action == ACCUMULATE)
			bench_check(shmbuf_encode(&job->inputs[i], &values, job->spec, NULL));
		moved += shmbuf_tensor_nbytes(&job->inputs[i]);
	}
	ours(job);
	job->copy_size = round_up((moved + shmbuf_tensor_nbytes(&job->out)) / 2, 256);
	job->copy_from = rig_device_memory(job->copy_size);
	job->copy_to = rig_device_memory(job->copy_size);
	bench_compare(ours, "a device copy", copy, job);
}

BENCH_GROUP(codecs_gpu)
{
	/*
	 * The values lie evenly from 0.5 to 1 and from 1 to 2, so this threshold sends 1% of them.
	 */
	static const char *const specs[] = { "fp16", "bf16",	       "fp8e4m3",   "int8",
					     "int4", "threshold:1.98", "bitmap:1.5" };
	static const char *const verbs[] = { "encode", "decode", "accumulate-8" };
	static const enum shmbuf_dtype casts[][2] = {
		{ SHMBUF_FLOAT32, SHMBUF_BFLOAT16 },	  { SHMBUF_BFLOAT16, SHMBUF_FLOAT32 },
		{ SHMBUF_FLOAT32, SHMBUF_FLOAT16 },	  { SHMBUF_FLOAT32, SHMBUF_FLOAT8_E4M3FN },
		{ SHMBUF_FLOAT8_E4M3FN, SHMBUF_FLOAT32 }, { SHMBUF_FLOAT64, SHMBUF_FLOAT32 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(specs); i++)
		for (enum action action = ENCODE; action <= ACCUMULATE; action++)
			gpu_case(1, compare,
				 &(struct job){ action, specs[i], SHMBUF_FLOAT32, SHMBUF_FLOAT32,
						GIB },
				 "%s/%.*s/1GiB", verbs[action], (int)strcspn(specs[i], ":"),
				 specs[i]);
	for (size_t i = 0; i < ARRAY_SIZE(casts); i++)
		gpu_case(1, compare, &(struct job){ CAST, NULL, casts[i][0], casts[i][1], GIB },
			 "cast-to/%s/%s/1GiB", shmbuf_dtype_name(casts[i][1]),
			 shmbuf_dtype_name(casts[i][0]));
}
