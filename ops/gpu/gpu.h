/*
 * Running a struct kernel on a GPU: the CUDA kernels, their arguments, and how threads divide it.
 */
#ifndef OPS_GPU_GPU_H
#define OPS_GPU_GPU_H

#include "cudadrv/launch.h"
#include "ops/kernel/kernel.h"

#define KERNEL_THREADS 256

/* A thread takes this many neighbours on a walk's first axis at once. */
#define QUAD 4

/* And, in the kernels for floats, this many quads, to keep enough loads in flight. */
#define FLOAT_QUADS 2

/* The kernels for dense rows take more, of this many inputs at most. Any others are constants. */
#define DENSE_QUADS 4
#define DENSE_INPUTS 2

/* A reduction's value so far, and for argmin and argmax its index. */
struct partial {
	union scalar acc;
	int64_t index;
};

struct partition {
	uint32_t lanes;	 /* threads of a block that reduce one output; a power of two */
	uint32_t parts;	 /* blocks that do; past 1, they leave `partials` for a second launch */
	bool by_columns; /* neighbouring threads have neighbouring outputs, and not the same one */
	bool joins;	 /* this is that second launch */
	struct partial *partials;
};

struct launch_args {
	struct kernel kernel;
	struct partition partition;

	/* For a batch, in place of the above. */
	const struct kernel *kernels;
	const uint32_t *starts;
};

DECLARE_KERNEL(map_floats, struct launch_args, KERNEL_THREADS)
DECLARE_KERNEL(reduce_floats, struct launch_args, KERNEL_THREADS)
DECLARE_KERNEL(dense_map, struct launch_args, KERNEL_THREADS)
DECLARE_KERNEL(dense_reduce, struct launch_args, KERNEL_THREADS)
DECLARE_KERNEL(dense_map_integers, struct launch_args, KERNEL_THREADS)
DECLARE_KERNEL(dense_reduce_integers, struct launch_args, KERNEL_THREADS)
DECLARE_KERNEL(map_or_reduce, struct launch_args, KERNEL_THREADS)

SCALAR uint64_t quads_in_row(const struct walk *walk)
{
	return ((uint64_t)walk->axes[0].size + QUAD - 1) / QUAD;
}

SCALAR uint64_t quads_in(const struct walk *walk)
{
	uint64_t quads = quads_in_row(walk);

	for (int axis = 1; axis < walk->rank; axis++)
		quads *= walk->axes[axis].size;
	return quads;
}

/* The least power of two that is at least `count`, but no more than `most`. */
SCALAR uint32_t power_of_two_for(uint64_t count, uint32_t most)
{
	uint32_t power = 1;

	while (power < count && power < most)
		power *= 2;
	return power;
}

SCALAR struct partition partition_reduction(const struct kernel *kernel)
{
	struct partition partition = { 1, 1 };
	uint32_t most = KERNEL_THREADS;

	partition.by_columns =
		widest_stride(kernel, &kernel->kept) < widest_stride(kernel, &kernel->reduced);
	if (partition.by_columns)
		most /= power_of_two_for(kernel->kept.count, 64);
	partition.lanes = power_of_two_for(quads_in(&kernel->reduced) / 4, most);
	return partition;
}

/* The inputs of the kernel that adds one row. */
enum {
	ROW_SCALE,
	ROW_VALUE,
	ROW_DENSE
};

/* In bytes, from the first row's place in each. */
struct row_offsets {
	int64_t value, dense;
};

struct add_rows_args {
	struct kernel row;
	const struct row_offsets *offsets; /* those that go to one place are neighbours, in order */
	int64_t count;
};

DECLARE_KERNEL(add_sparse_rows, struct add_rows_args, KERNEL_THREADS)

#ifndef __cplusplus
int gpu_run_kernel(struct gpu_call *call, const struct kernel *kernel);

/*
 * One launch, in which block i runs from `kernels[starts[i]]` to the next start. Both in GPU
 * memory.
 */
int gpu_run_calls(struct gpu_call *call, const struct kernel *kernels, const uint32_t *starts,
		  size_t count);
#endif

#endif
