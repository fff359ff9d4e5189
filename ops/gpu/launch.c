/* Choosing the CUDA kernel and the grid that run a struct kernel. */
#include "cudadrv/gpu.h"
#include "ops/gpu/gpu.h"
#include "shmbuf/base/util.h"

/* Several times what a multiprocessor holds at once, so that none idles near the end. */
#define BLOCKS_PER_MULTIPROCESSOR 16

/* A thread takes at least this many quads before the reduced axes are shared among blocks. */
#define FEWEST_QUADS 8

static bool has_dense_kernel(enum shmbuf_dtype work, enum shmbuf_dtype input)
{
	if (work == SHMBUF_INT64)
		return is_integer(input) && element_size(input) <= 4;
	return input == SHMBUF_FLOAT32 || input == SHMBUF_FLOAT16 || input == SHMBUF_BFLOAT16;
}

static bool input_is_dense(const struct kernel *kernel, const struct walk *row, int input)
{
	enum shmbuf_dtype dtype = kernel->dtypes[input];
	int64_t size = element_size(dtype);
	uint64_t starts = (uintptr_t)kernel->data[input];

	for (int axis = 0; kernel->args.reduce && axis < kernel->kept.rank; axis++)
		starts |= kernel->kept.axes[axis].size > 1 ? kernel->kept.axes[axis].strides[input]
							   : 0;
	return has_dense_kernel(kernel->args.work, dtype) && row->axes[0].strides[input] == size &&
	       starts % (QUAD * size) == 0;
}

/* Whether a map, or each output of a reduction, reads one run of whole, aligned quads. */
static bool is_dense(const struct kernel *kernel)
{
	const struct walk *row = kernel->args.reduce ? &kernel->reduced : &kernel->kept;

	if ((kernel->args.work != SHMBUF_FLOAT32 && kernel->args.work != SHMBUF_INT64) ||
	    row->rank != 1 || row->axes[0].size % QUAD)
		return false;
	for (int i = 0; i < kernel->inputs; i++)
		if (kernel->data[i] && (i >= DENSE_INPUTS || !input_is_dense(kernel, row, i)))
			return false;
	return true;
}

static int launch(struct gpu_call *call, const struct launch_args *args, uint64_t items,
		  uint64_t per_block)
{
	unsigned blocks = gpu_grid(call, items, per_block);
	bool reduces = args->kernel.args.reduce;

	if (is_dense(&args->kernel) && args->kernel.args.work == SHMBUF_INT64)
		return (reduces ? launch_dense_reduce_integers
				: launch_dense_map_integers)(call, blocks, 0, *args);
	if (is_dense(&args->kernel))
		return (reduces ? launch_dense_reduce : launch_dense_map)(call, blocks, 0, *args);
	if (args->kernel.args.work == SHMBUF_FLOAT32)
		return (reduces ? launch_reduce_floats : launch_map_floats)(call, blocks, 0, *args);
	return launch_map_or_reduce(call, blocks, 0, *args);
}

static int launch_reduce(struct gpu_call *call, struct launch_args *args)
{
	const struct kernel *kernel = &args->kernel;
	struct partition *partition = &args->partition;
	uint64_t outputs = kernel->kept.count,
		 blocks = div_round_up(outputs, KERNEL_THREADS / partition->lanes);
	uint64_t parts = MIN(call->multiprocessors * BLOCKS_PER_MULTIPROCESSOR / blocks,
			     quads_in(&kernel->reduced) / (partition->lanes * FEWEST_QUADS));
	void *partials;

	if (parts <= 1)
		return launch(call, args, blocks, 1);

	int err = gpu_scratch(call, outputs * parts * sizeof(struct partial), &partials);

	if (err)
		return err;
	partition->parts = parts;
	partition->partials = partials;
	err = launch(call, args, blocks * parts, 1);
	if (err)
		return err;
	partition->joins = true;
	partition->by_columns = false;
	partition->lanes = power_of_two_for(parts, KERNEL_THREADS);
	return launch(call, args, outputs, KERNEL_THREADS / partition->lanes);
}

int gpu_run_kernel(struct gpu_call *call, const struct kernel *kernel)
{
	struct launch_args args = { *kernel };

	if (!kernel->args.reduce)
		return launch(call, &args, quads_in(&kernel->kept),
			      KERNEL_THREADS * (is_dense(kernel) ? DENSE_QUADS : FLOAT_QUADS));
	args.partition = partition_reduction(kernel);
	return launch_reduce(call, &args);
}

int gpu_run_calls(struct gpu_call *call, const struct kernel *kernels, const uint32_t *starts,
		  size_t count)
{
	struct launch_args args = { .kernels = kernels, .starts = starts };

	return launch_map_or_reduce(call, count, 0, args);
}
