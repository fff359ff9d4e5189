/*
 * Every operation is planned as a few kernels, which a CPU or a GPU runs. A kernel maps a formula
 * over its inputs, and may reduce the values along some axes. The struct can be copied to a GPU.
 */
#ifndef OPS_KERNEL_KERNEL_H
#define OPS_KERNEL_KERNEL_H

#include "ops/kernel/formulas.h"
#include "shmbuf/tensor/walk.h"

#define KERNEL_INPUTS (WALK_OPERANDS - 1)
#define KERNEL_OUT KERNEL_INPUTS /* the output's place among the operands */

enum reduce_op {
	REDUCE_NONE,
	REDUCE_SUM,
	REDUCE_PRODUCT,
	REDUCE_MIN,
	REDUCE_MAX,
	REDUCE_ARGMIN,
	REDUCE_ARGMAX,
	REDUCE_END
};

/* An accumulator, which has 64 bits; or a constant, in the work type. */
union scalar {
	double real;
	int64_t integer;
	uint64_t natural;
	float single;
};

/* What a kernel computes. */
struct kernel_args {
	uint8_t formula;
	uint8_t work; /* the dtype that the inputs are converted to: one of each_type.h */
	uint8_t reduce;
	bool divides, roots; /* the result is divided by `divisor`; its root is taken */
	bool sets_flag;	     /* write 1 at the index, and not the index itself */
	bool along_rows;     /* a softmax of one input, row by row; the CPU only */
	double divisor;
};

struct kernel {
	struct kernel_args args;
	uint8_t inputs;
	bool is_flat; /* small and contiguous; then only counts and first axes are read */
	uint8_t dtypes[WALK_OPERANDS];
	char *data[WALK_OPERANDS]; /* NULL for a constant */
	union scalar constants[KERNEL_INPUTS];
	struct walk kept;
	struct walk reduced; /* set only for a reduction, or along rows */
};

SCALAR bool reduce_is_index(int reduce)
{
	return reduce >= REDUCE_ARGMIN;
}

SCALAR bool reduce_is_max(int reduce)
{
	return reduce == REDUCE_MAX || reduce == REDUCE_ARGMAX;
}

/* The dtype of the accumulators of a reduction. */
SCALAR enum shmbuf_dtype acc_dtype(const struct kernel_args *args)
{
	if (formula_is_test(args->formula))
		return SHMBUF_INT64;
	if (args->work == SHMBUF_UINT64)
		return SHMBUF_UINT64;
	return args->work >= SHMBUF_FLOAT32 ? SHMBUF_FLOAT64 : SHMBUF_INT64;
}

SCALAR union scalar reduce_identity(int reduce, enum shmbuf_dtype dtype)
{
	union scalar acc;

	if (dtype == SHMBUF_FLOAT64)
		acc.real = reduce <= REDUCE_PRODUCT ? reduce == REDUCE_PRODUCT
			   : reduce_is_max(reduce)  ? -INFINITY
						    : INFINITY;
	else if (reduce <= REDUCE_PRODUCT)
		acc.integer = reduce == REDUCE_PRODUCT;
	else if (dtype == SHMBUF_UINT64)
		acc.natural = reduce_is_max(reduce) ? 0 : UINT64_MAX;
	else
		acc.integer = reduce_is_max(reduce) ? INT64_MIN : INT64_MAX;
	return acc;
}

/* Combine a later value into `acc`. For an extreme, returns whether `next` is the new one. */
SCALAR bool reduce_join(int reduce, enum shmbuf_dtype dtype, union scalar *acc, union scalar next)
{
	bool is_max = reduce_is_max(reduce), wins;

	if (reduce <= REDUCE_PRODUCT) {
		if (dtype == SHMBUF_FLOAT64)
			acc->real = reduce == REDUCE_SUM ? acc->real + next.real
							 : acc->real * next.real;
		else
			acc->natural = reduce == REDUCE_SUM ? acc->natural + next.natural
							    : acc->natural * next.natural;
		return false;
	}
	if (dtype == SHMBUF_FLOAT64)
		wins = acc->real == acc->real &&
		       !(is_max ? next.real <= acc->real : next.real >= acc->real);
	else if (dtype == SHMBUF_UINT64)
		wins = is_max ? next.natural > acc->natural : next.natural < acc->natural;
	else
		wins = is_max ? next.integer > acc->integer : next.integer < acc->integer;
	if (wins)
		*acc = next;
	return wins;
}

SCALAR double reduce_finish(const struct kernel_args *args, double total)
{
	double share = args->divides ? total / args->divisor : total;

	return args->roots ? sqrt(share) : share;
}

/* The widest stride that any input takes on the first axis of one of the kernel's walks. */
SCALAR int64_t widest_stride(const struct kernel *kernel, const struct walk *walk)
{
	int64_t widest = 0;

	for (int i = 0; i < kernel->inputs; i++) {
		int64_t bytes = walk->axes[0].strides[i] < 0 ? -walk->axes[0].strides[i]
							     : walk->axes[0].strides[i];

		widest = bytes > widest ? bytes : widest;
	}
	return walk->axes[0].size > 1 ? widest : INT64_MAX;
}

/* Where the `index`-th element of a walk lies in one operand, in bytes. */
SCALAR int64_t walk_offset(const struct walk *walk, int operand, int64_t index)
{
	int64_t offset = 0;

	for (int axis = 0; axis < walk->rank; axis++) {
		offset += index % walk->axes[axis].size * walk->axes[axis].strides[operand];
		index /= walk->axes[axis].size;
	}
	return offset;
}

#endif
