/* What the kernel in sparse.cu takes. */
#ifndef OPS_GPU_SPARSE_ARGS_H
#define OPS_GPU_SPARSE_ARGS_H

#include "cudadrv/launch.h"
#include "ops/step.h"

#define SPARSE_THREADS 256

/* The inputs of the step that adds one row. */
enum {
	ROW_SCALE,
	ROW_VALUE,
	ROW_DENSE
};

/* In bytes, from the first row's place in each. */
struct row_offsets {
	int64_t value, dense;
};

struct sparse_args {
	struct step row;
	const struct row_offsets *offsets; /* those that go to one place are neighbours, in order */
	int64_t count;
};

DECLARE_KERNEL(add_sparse_rows, struct sparse_args, SPARSE_THREADS)

#endif
