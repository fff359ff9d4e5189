/* Large operations on a GPU, beside a copy on it that moves as many bytes in all. */
#include "tools/bench/bench.h"

#define SIDE 8192
#define REPEATS 10 /* between two waits */

struct work {
	struct shmbuf_op_call call;
	struct shmbuf_tensor from, to; /* of the copy */
};

static void ours(void *context)
{
	struct work *work = context;

	for (int i = 0; i < REPEATS; i++)
		bench_check(shmbuf_op_run(&work->call));
	bench_check(shmbuf_cuda_stream_synchronize(SHMBUF_CUDA(0), NULL));
}

static void copy(void *context)
{
	struct work *work = context;

	for (int i = 0; i < REPEATS; i++)
		bench_check(shmbuf_tensor_copy(&work->to, &work->from, NULL));
	bench_check(shmbuf_cuda_stream_synchronize(SHMBUF_CUDA(0), NULL));
}

static bool has_real_gpu(void)
{
	struct shmbuf_cuda_driver_info driver;

	return shmbuf_cuda_device_count() > 0 && !shmbuf_cuda_describe_driver(&driver) &&
	       !driver.simulated;
}

/* `axis` is -1 for every axis. */
static void compare(int op, enum shmbuf_dtype dtype, int inputs, int axis)
{
	struct shmbuf_tensor in[2] = { 0 }, out = { 0 };
	struct work work = { { op, &out, .axes = axis < 0 ? NULL : &axis,
			       .axis_count = axis >= 0 } };
	struct shmbuf_pool *pool;

	if (!bench_case("ops/gpu/%s%s/%s", shmbuf_op_name(op),
			axis < 0 ? ""
			: axis	 ? "-axis1"
				 : "-axis0",
			shmbuf_dtype_name(dtype)))
		return;
	if (!has_real_gpu()) {
		bench_skip("there is no GPU");
		return;
	}
	bench_check(shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = SHMBUF_CUDA(0) },
					&pool));
	for (int i = 0; i < inputs; i++) {
		bench_check(shmbuf_tensor_zeros(&in[i], pool, dtype, 2, (int64_t[]){ SIDE, SIDE }));
		work.call.in[i].tensor = &in[i];
	}
	bench_check(shmbuf_op_run(&work.call));

	int64_t half =
		(int64_t)(inputs * shmbuf_tensor_nbytes(in) + shmbuf_tensor_nbytes(&out)) / 2;

	bench_check(shmbuf_tensor_zeros(&work.from, pool, SHMBUF_UINT8, 1, &half));
	bench_check(shmbuf_tensor_zeros(&work.to, pool, SHMBUF_UINT8, 1, &half));
	bench_compare(ours, "a copy", copy, &work);
	shmbuf_tensor_release(&work.to);
	shmbuf_tensor_release(&work.from);
	shmbuf_tensor_release(&out);
	shmbuf_tensor_release(&in[1]);
	shmbuf_tensor_release(&in[0]);
}

BENCH_GROUP(ops_gpu)
{
	compare(SHMBUF_OP_ADD, SHMBUF_FLOAT32, 2, -1);
	compare(SHMBUF_OP_ADD, SHMBUF_BFLOAT16, 2, -1);
	compare(SHMBUF_OP_ADD, SHMBUF_FLOAT64, 2, -1);
	compare(SHMBUF_OP_EXP, SHMBUF_FLOAT32, 1, -1);
	compare(SHMBUF_OP_SUM, SHMBUF_FLOAT32, 1, -1);
	compare(SHMBUF_OP_SUM, SHMBUF_FLOAT32, 1, 0);
	compare(SHMBUF_OP_SUM, SHMBUF_FLOAT32, 1, 1);
	compare(SHMBUF_OP_NORM, SHMBUF_BFLOAT16, 1, -1);
	compare(SHMBUF_OP_ARGMAX, SHMBUF_FLOAT32, 1, -1);
	compare(SHMBUF_OP_DOT, SHMBUF_FLOAT32, 2, -1);
}
