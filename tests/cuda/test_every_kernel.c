/*
 * Runs every kernel on small inputs, in one process, and compares it with the CPU. This is what
 * compute-sanitizer is given, so each operand has an allocation of exactly its size: in a pool's
 * slab, an access out of bounds would go unseen.
 */
#include "cudadrv/driver.h"
#include "cudadrv/embed/embedded.h"
#include "cudadrv/launch.h"
#include "shmbuf/base/util.h"
#include "tests/cuda/gpu_support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define GPU SHMBUF_CUDA(0)
#define MAX_KERNELS 256
#define INPUTS 3

/* Several blocks of every kernel, the last one partly filled. */
#define ROWS 331
#define COLUMNS 132

#define FOR_EACH(item, array)                                                                      \
	for (const __typeof__(*(array)) *(item) = (array); (item) < (array) + ARRAY_SIZE(array);   \
	     (item)++)

static bool launched[MAX_KERNELS];

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names */
int __real_gpu_launch(struct gpu_call *call, const struct gpu_launch *launch);

int __wrap_gpu_launch(struct gpu_call *call, const struct gpu_launch *launch)
{
	for (size_t i = 0; i < MIN(embedded_kernel_count, MAX_KERNELS); i++)
		launched[i] |= !strcmp(embedded_kernels[i].name, launch->kernel);
	return __real_gpu_launch(call, launch);
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* Tensors live until the program ends. */
static struct shmbuf_tensor *new_tensor(void)
{
	static struct shmbuf_tensor tensors[1024];
	static size_t count;

	assert_true(count < ARRAY_SIZE(tensors));
	return &tensors[count++];
}

/* Whole numbers of at most `limit`, whose sums are exact in any order. */
static struct shmbuf_tensor *matrix(enum shmbuf_dtype dtype, int64_t rows, int64_t columns,
				    double limit)
{
	struct shmbuf_tensor values, *out = new_tensor();

	assert_ok(shmbuf_tensor_alloc(&values, NULL, SHMBUF_FLOAT64, 2,
				      (int64_t[]){ rows, columns }));
	for (int64_t i = 0; i < rows * columns; i++)
		((double *)values.data)[i] = fmin(round(fabs(random_normal()) * limit / 4), limit);
	assert_ok(shmbuf_cast(out, &values, dtype, NULL, NULL));
	shmbuf_tensor_release(&values);
	return out;
}

static struct shmbuf_tensor *sample(enum shmbuf_dtype dtype)
{
	return matrix(dtype, ROWS, COLUMNS, 20);
}

static struct shmbuf_tensor *on_gpu(const struct shmbuf_tensor *host)
{
	struct shmbuf_tensor *out = new_tensor();
	CUdeviceptr memory;
	struct gpu *gpu;

	assert_ok(device_enter(GPU, &gpu));
	gpu->multiprocessors = 1; /* for grids so small that a block does several tiles */
	assert_ok(CU(MemAlloc, &memory, shmbuf_tensor_nbytes(host)));
	device_leave();
	assert_ok(shmbuf_tensor_wrap(out, device_pointer(memory), host->dtype, host->rank,
				     host->shape));
	out->device = GPU;
	out->codec = host->codec;
	out->encoded_size = host->encoded_size;
	assert_ok(shmbuf_tensor_copy(out, host, NULL));
	return out;
}

/* An output like `host`, with other values in it. */
static struct shmbuf_tensor *output_like(const struct shmbuf_tensor *host)
{
	struct shmbuf_tensor other, *out;

	assert_ok(shmbuf_tensor_alloc(&other, NULL, host->dtype, host->rank, host->shape));
	memset(other.data, 0x55, shmbuf_tensor_nbytes(&other));
	out = on_gpu(&other);
	shmbuf_tensor_release(&other);
	return out;
}

static void assert_same(const struct shmbuf_tensor *got, const struct shmbuf_tensor *want,
			const char *what)
{
	struct shmbuf_tensor ours = copy_on(SHMBUF_CPU, got), theirs = copy_on(SHMBUF_CPU, want);
	uint64_t size = shmbuf_tensor_nbytes(&theirs);

	if (shmbuf_tensor_nbytes(&ours) != size || memcmp(ours.data, theirs.data, size) != 0)
		fail_msg("%s of %s differs from the CPU's", what, shmbuf_dtype_name(want->dtype));
	shmbuf_tensor_release(&ours);
	shmbuf_tensor_release(&theirs);
}

static void check_sum(const struct shmbuf_tensor *input, const char *what)
{
	struct shmbuf_tensor inputs[INPUTS], placed[INPUTS], *want = new_tensor(), *got;

	for (size_t i = 0; i < INPUTS; i++) {
		inputs[i] = *input;
		placed[i] = *on_gpu(input);
	}
	assert_ok(shmbuf_accumulate(want, inputs, INPUTS, NULL));
	got = output_like(want);
	assert_ok(shmbuf_accumulate(got, placed, INPUTS, NULL));
	assert_same(got, want, what);
}

static void check_codec(const struct shmbuf_tensor *raw, const char *spec)
{
	struct shmbuf_tensor *want = new_tensor(), *got = new_tensor(), *decoded = new_tensor();

	assert_ok(shmbuf_encode(want, raw, spec, NULL));
	assert_ok(shmbuf_encode(got, on_gpu(raw), spec, NULL));
	assert_same(got, want, spec);
	assert_ok(shmbuf_decode(decoded, want, NULL, NULL));
	got = output_like(decoded);
	assert_ok(shmbuf_decode(got, on_gpu(want), NULL, NULL));
	assert_same(got, decoded, spec);
	check_sum(want, spec);
}

TEST(copies)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_UINT8, SHMBUF_INT16, SHMBUF_FLOAT32,
						    SHMBUF_FLOAT64 };

	require_gpus(1);
	FOR_EACH(dtype, dtypes) {
		const struct shmbuf_tensor *host = sample(*dtype),
					   *sides[] = { host, on_gpu(host) };
		struct shmbuf_tensor *views[3][2];

		for (size_t i = 0; i < 2; i++) {
			views[0][i] = new_tensor();
			views[1][i] = new_tensor();
			views[2][i] = new_tensor();
			assert_ok(shmbuf_tensor_permute(views[0][i], sides[i], (int[]){ 1, 0 }));
			assert_ok(shmbuf_tensor_slice(views[1][i], sides[i], 1, 1, COLUMNS, 2));
			assert_ok(shmbuf_tensor_slice(views[2][i], sides[i], 1, 1, COLUMNS, 1));
		}
		for (size_t i = 0; i < ARRAY_SIZE(views); i++) {
			struct shmbuf_tensor *got = output_like(views[i][0]);

			assert_ok(shmbuf_tensor_copy(got, views[i][1], NULL));
			assert_same(got, views[i][0], "a strided copy");
		}
	}
}

TEST(sums)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_INT32, SHMBUF_FLOAT8_E4M3FN,
						    SHMBUF_BFLOAT16, SHMBUF_FLOAT32,
						    SHMBUF_FLOAT64 };

	require_gpus(1);
	FOR_EACH(dtype, dtypes)
		check_sum(sample(*dtype), "a sum");
}

TEST(codecs)
{
	static const char *const specs[] = { "bf16",	     "int8",	 "fp8e4m3",
					     "threshold:14", "bitmap:3", "adaptive:0.05",
					     "flexible:0.5", "lossless", "int4" };

	require_gpus(1);
	FOR_EACH(spec, specs) {
		check_codec(sample(SHMBUF_FLOAT32), *spec);
		check_codec(sample(SHMBUF_FLOAT64), *spec);
	}
	check_codec(sample(SHMBUF_BFLOAT16), "lossless");
}

static void check_op(int op, const struct shmbuf_tensor *x, const struct shmbuf_tensor *y,
		     const int *axis)
{
	struct shmbuf_op_call host = { op, new_tensor(), .axes = axis, .axis_count = axis != NULL };
	struct shmbuf_op_call gpu = host;

	host.in[0].tensor = x;
	host.in[1].tensor = y;
	assert_ok(shmbuf_op_run(&host));
	gpu.out = output_like(host.out);
	gpu.in[0].tensor = on_gpu(x);
	gpu.in[1].tensor = y ? on_gpu(y) : NULL;
	assert_ok(shmbuf_op_run(&gpu));
	assert_same(gpu.out, host.out, shmbuf_op_name(op));
}

TEST(operations)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_UINT8, SHMBUF_INT32, SHMBUF_INT64,
						    SHMBUF_FLOAT32, SHMBUF_FLOAT64 };

	require_gpus(1);
	FOR_EACH(dtype, dtypes) {
		const struct shmbuf_tensor *x = sample(*dtype);

		check_op(SHMBUF_OP_ADD, x, sample(*dtype), NULL);
		check_op(SHMBUF_OP_ADD, x, matrix(*dtype, ROWS, 1, 20), NULL);
		check_op(SHMBUF_OP_MAXIMUM, x, sample(SHMBUF_INT16), NULL);
		check_op(SHMBUF_OP_SUM, x, NULL, NULL);
		check_op(SHMBUF_OP_SUM, x, NULL, &(int){ 0 });
		check_op(SHMBUF_OP_ARGMAX, x, NULL, &(int){ 1 });
	}
}

TEST(sparse_rows)
{
	require_gpus(1);

	struct shmbuf_tensor *want = sample(SHMBUF_FLOAT32), *got = on_gpu(want);
	struct shmbuf_coo host = { *matrix(SHMBUF_INT32, 20, 1, ROWS - 1),
				   *matrix(SHMBUF_FLOAT32, 20, COLUMNS, 20),
				   2,
				   { ROWS, COLUMNS } };
	struct shmbuf_coo gpu = {
		*on_gpu(&host.indices), *on_gpu(&host.values), 2, { ROWS, COLUMNS }
	};

	assert_ok(shmbuf_coo_accumulate(want, &host, 2, NULL));
	assert_ok(shmbuf_coo_accumulate(got, &gpu, 2, NULL));
	assert_same(got, want, "adding sparse rows");
}

TEST(no_kernel_was_left_out)
{
	size_t missing = 0;

	require_gpus(1);
	assert_true(embedded_kernel_count <= MAX_KERNELS);
	for (size_t i = 0; i < embedded_kernel_count; i++) {
		if (!launched[i]) {
			print_error("no case of this file runs %s\n", embedded_kernels[i].name);
			missing++;
		}
	}
	assert_int_equal(missing, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(copies),      cmocka_unit_test(sums),
		cmocka_unit_test(codecs),      cmocka_unit_test(operations),
		cmocka_unit_test(sparse_rows), cmocka_unit_test(no_kernel_was_left_out),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
