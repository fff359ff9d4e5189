/* Large operations on a GPU, beside a copy on it that moves as many bytes in all. */
#include "tools/bench/gpu/rig.h"

#define EVERY_AXIS (-1)

struct job {
	int op;
	enum shmbuf_dtype dtype;
	int inputs, axis;

	struct shmbuf_op_call call;
	CUdeviceptr copy_to, copy_from;
	uint64_t copy_size;
};

static void ours(void *context)
{
	struct job *job = context;

	for (int i = 0; i < RIG_RUN; i++)
		bench_check(shmbuf_op_run(&job->call));
	rig_finish();
}

static void copy(void *context)
{
	const struct job *job = context;

	for (int i = 0; i < RIG_RUN; i++)
		bench_check(CU(MemcpyAsync, job->copy_to, job->copy_from, job->copy_size, NULL));
	rig_finish();
}

static void compare(void *context)
{
	struct job *job = context;
	int64_t side = rig_is_simulated() ? 64 : 8192;
	uint64_t size = (uint64_t)(side * side) * shmbuf_dtype_size(job->dtype);
	struct shmbuf_tensor in[2], out = { 0 };

	job->call = (struct shmbuf_op_call){ job->op, &out };
	if (job->axis != EVERY_AXIS) {
		job->call.axes = &job->axis;
		job->call.axis_count = 1;
	}
	for (int i = 0; i < job->inputs; i++) {
		in[i] = rig_vector(GPU0, job->dtype, size);
		in[i].rank = 2;
		in[i].shape[0] = in[i].shape[1] = in[i].strides[0] = side;
		in[i].strides[1] = 1;
		job->call.in[i].tensor = &in[i];
	}
	bench_check(shmbuf_op_run(&job->call));
	job->copy_size = round_up((job->inputs * size + shmbuf_tensor_nbytes(&out)) / 2, 256);
	job->copy_from = rig_device_memory(job->copy_size);
	job->copy_to = rig_device_memory(job->copy_size);
	bench_compare(ours, "a device copy", copy, job);
}

BENCH_GROUP(ops_gpu)
{
	static const char *const axes[] = { "", "-axis0", "-axis1" };
	static struct job jobs[] = {
		{ SHMBUF_OP_ADD, SHMBUF_FLOAT32, 2, EVERY_AXIS },
		{ SHMBUF_OP_ADD, SHMBUF_BFLOAT16, 2, EVERY_AXIS },
		{ SHMBUF_OP_ADD, SHMBUF_FLOAT64, 2, EVERY_AXIS },
		{ SHMBUF_OP_ADD, SHMBUF_INT32, 2, EVERY_AXIS },
		{ SHMBUF_OP_MULTIPLY, SHMBUF_INT64, 2, EVERY_AXIS },
		{ SHMBUF_OP_MAXIMUM, SHMBUF_UINT8, 2, EVERY_AXIS },
		{ SHMBUF_OP_EXP, SHMBUF_FLOAT32, 1, EVERY_AXIS },
		{ SHMBUF_OP_SUM, SHMBUF_FLOAT32, 1, EVERY_AXIS },
		{ SHMBUF_OP_SUM, SHMBUF_FLOAT32, 1, 0 },
		{ SHMBUF_OP_SUM, SHMBUF_FLOAT32, 1, 1 },
		{ SHMBUF_OP_SUM, SHMBUF_INT32, 1, EVERY_AXIS },
		{ SHMBUF_OP_NORM, SHMBUF_BFLOAT16, 1, EVERY_AXIS },
		{ SHMBUF_OP_ARGMAX, SHMBUF_FLOAT32, 1, EVERY_AXIS },
		{ SHMBUF_OP_DOT, SHMBUF_FLOAT32, 2, EVERY_AXIS },
	};

	for (struct job *job = jobs; job < jobs + ARRAY_SIZE(jobs); job++)
		gpu_case(1, compare, job, "ops/%s%s/%s", shmbuf_op_name(job->op),
			 axes[job->axis + 1], shmbuf_dtype_name(job->dtype));
}
