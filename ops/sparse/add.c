/* Adding the rows of a COO tensor to a dense one, with one kernel that is planned for all rows. */
#include "ops/cpu/cpu.h"
#include "ops/dtypes.h"
#include "ops/gpu/gpu.h"
#include "ops/plan.h"
#include "ops/sparse/rows.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

/* How many rows ahead the dense tensor is prefetched. */
#define PREFETCH_ROWS 16

struct adding {
	struct kernel kernel;
	const struct rows *rows;
	int64_t value_stride, dense_strides[SHMBUF_MAX_RANK];
};

static struct shmbuf_tensor first_row(const struct shmbuf_tensor *tensor, int leading_axes)
{
	struct shmbuf_tensor row = *tensor;

	for (int axis = 0; axis < leading_axes; axis++)
		row.shape[axis] = 1;
	return row;
}

static int plan_rows(struct adding *adding, const struct shmbuf_tensor *dense,
		     const struct shmbuf_tensor *values, double scale)
{
	enum shmbuf_dtype dtype = is_integer(dense->dtype)
					  ? dense->dtype
					  : dtype_promote(dense->dtype, values->dtype);
	struct shmbuf_tensor place = first_row(dense, adding->rows->columns),
			     value = first_row(values, 1);
	struct shmbuf_operand factor = SHMBUF_REAL(scale);
	struct kernel_list list = { &adding->kernel, 0, 1 };
	struct plan plan;

	if (is_integer(dtype))
		factor = (struct shmbuf_operand)SHMBUF_INTEGER((int64_t)scale);
	plan_begin(&plan, dense->device, NULL, &list);
	plan_map(&plan, F_AXPY, dtype, &place, INPUTS(factor, { &value }, { &place }));
	adding->value_stride = values->strides[0] * element_size(values->dtype);
	for (int axis = 0; axis < adding->rows->columns; axis++)
		adding->dense_strides[axis] = dense->strides[axis] * element_size(dense->dtype);
	return plan_end(&plan);
}

static inline struct row_offsets offsets_of(const struct adding *adding, int64_t row)
{
	const int64_t *index = rows_at(adding->rows, row);
	struct row_offsets offsets = { row * adding->value_stride, 0 };

	for (int axis = 0; axis < adding->rows->columns; axis++)
		offsets.dense += index[axis] * adding->dense_strides[axis];
	return offsets;
}

/* Rows of one float are too short for a kernel each. */
SCALAR void add_singles(const struct adding *adding, int columns, enum shmbuf_dtype dtype)
{
	typedef float unaligned_float __attribute__((aligned(1)));
	typedef double unaligned_double __attribute__((aligned(1)));
	const struct kernel *kernel = &adding->kernel;
	const union scalar scale = kernel->constants[ROW_SCALE];
	const int64_t *index = rows_at(adding->rows, 0);
	const int64_t count = adding->rows->count, value_stride = adding->value_stride;
	const char *value = kernel->data[ROW_VALUE];
	char *dense = kernel->data[ROW_DENSE];

#pragma GCC unroll 4
	for (int64_t row = 0; row < count; row++, value += value_stride) {
		char *place = dense;

		for (int axis = 0; axis < columns; axis++)
			place += *index++ * adding->dense_strides[axis];
		if (dtype == SHMBUF_FLOAT32)
			*(unaligned_float *)place += scale.single * *(const unaligned_float *)value;
		else
			*(unaligned_double *)place += scale.real * *(const unaligned_double *)value;
	}
}

static void add_on_cpu(void *context, size_t index)
{
	const struct adding *adding = context;
	struct kernel kernel = adding->kernel;
	char *dense = kernel.data[ROW_DENSE], *values = kernel.data[ROW_VALUE];
	int64_t count = adding->rows->count;
	bool is_single = kernel.is_flat && kernel.kept.count == 1 && !is_integer(kernel.args.work);

	(void)index;
	if (is_single && adding->rows->columns == 1 && kernel.args.work == SHMBUF_FLOAT32)
		add_singles(adding, 1, SHMBUF_FLOAT32);
	else if (is_single && adding->rows->columns == 1)
		add_singles(adding, 1, SHMBUF_FLOAT64);
	else if (is_single)
		add_singles(adding, adding->rows->columns, kernel.args.work);
	for (int64_t row = 0; !is_single && row < count; row++) {
		struct row_offsets at = offsets_of(adding, row);

		__builtin_prefetch(dense +
				   offsets_of(adding, MIN(row + PREFETCH_ROWS, count - 1)).dense);
		kernel.data[ROW_VALUE] = values + at.value;
		kernel.data[ROW_DENSE] = kernel.data[KERNEL_OUT] = dense + at.dense;
		cpu_run(&kernel);
	}
}

static int launch(struct gpu_call *gpu, struct adding *adding, struct row_offsets *offsets)
{
	const struct rows *rows = adding->rows;
	size_t size = rows->count * sizeof(*offsets);
	void *uploaded;

	for (int64_t rank = 0; rank < rows->count; rank++)
		offsets[rank] = offsets_of(adding, rows->order[rank]);

	int err = gpu_scratch(gpu, size, &uploaded);

	if (!err)
		err = gpu_copy(gpu, uploaded, offsets, size);
	if (err)
		return err;

	struct add_rows_args args = { adding->kernel, uploaded, rows->count };

	err = launch_add_sparse_rows(
		gpu, gpu_grid(gpu, rows->count * adding->kernel.kept.count, KERNEL_THREADS), 0,
		args);

	int wait_err = gpu_wait(gpu);

	return err ? err : wait_err;
}

static int add_on_gpu(struct adding *adding, struct rows *rows, const struct shmbuf_tensor *dense,
		      const struct shmbuf_tensor *values, double scale, shmbuf_stream stream)
{
	struct shmbuf_tensor dense_view, values_view;
	struct gpu_call gpu;
	int err = rows_sort(rows);

	if (!err)
		err = gpu_begin(&gpu, dense->device, stream);
	if (err)
		return err;

	struct row_offsets *offsets = calloc(adding->rows->count, sizeof(*offsets));

	err = offsets ? gpu_operand(&gpu, dense, GPU_READ | GPU_WRITE, &dense_view) : fail_alloc();
	if (!err)
		err = gpu_operand(&gpu, values, GPU_READ, &values_view);
	if (!err)
		err = plan_rows(adding, &dense_view, &values_view, scale);
	if (!err)
		err = launch(&gpu, adding, offsets);
	free(offsets);
	return gpu_end(&gpu, err);
}

int rows_add(struct shmbuf_tensor *dense, struct rows *rows, const struct shmbuf_tensor *values,
	     double scale, shmbuf_stream stream)
{
	struct adding adding = { .rows = rows };

	if (!shmbuf_tensor_count(values))
		return 0;
	if (dense->device != SHMBUF_CPU)
		return add_on_gpu(&adding, rows, dense, values, scale, stream);

	int err = plan_rows(&adding, dense, values, scale);

	if (!err)
		parallel_for(1, add_on_cpu, &adding);
	return err;
}
