/*
 * Planning is half of a small call. The usual small call needs none: it is one flat kernel, from
 * contiguous host tensors of one shape and dtype to a new tensor. All others, errors included, are
 * left to job.c.
 */
#include "ops/cpu/cpu.h"
#include "ops/job.h"
#include "ops/run.h"

/* Whether the operation is just the formula and the reduction in its row, with no defaults. */
static bool is_one_kernel(const struct shmbuf_op_call *call, const struct op *op, bool of_integers)
{
	if (op->required > 2 || op->inputs[op->required])
		return false;
	for (int i = op->required; i < SHMBUF_OP_INPUTS; i++)
		if (operand_is_given(&call->in[i]))
			return false;
	if (op->family == &reduction_family)
		return !of_integers && op->formula == F_COPY && call->op != SHMBUF_OP_MEAN &&
		       !call->axes && !call->axis_count && !call->keepdims;
	if (op->family == &elementwise_family && formula_is_test(op->formula))
		return op->required == 2 ? call->in[1].tensor != NULL
					 : !of_integers && op->formula >= F_ISNAN;
	return op->family == &elementwise_family && op->formula != F_POWER &&
	       (!of_integers || op->formula <= F_FMOD);
}

/* The bytes of a valid, raw and contiguous host tensor with the shape and dtype of `x`; else 0. */
static uint64_t flat_size(const struct shmbuf_tensor *tensor, const struct shmbuf_tensor *x)
{
	struct tensor_size size;

	if (tensor->device != SHMBUF_CPU || tensor->codec != SHMBUF_RAW ||
	    tensor->dtype != x->dtype || tensor_measure(tensor, &size) || size.strided)
		return 0;
	return tensor == x || tensor_same_shape(tensor, x) ? size.bytes : 0;
}

bool run_directly(const struct shmbuf_op_call *call)
{
	const struct op *op = &builtin_ops[call->op];
	const struct shmbuf_tensor *x = call->in[0].tensor;
	const struct shmbuf_operand *y = &call->in[1];

	if (!x || x->dtype <= SHMBUF_BOOL || x->dtype > SHMBUF_FLOAT64 ||
	    work_dtype(x->dtype, SHMBUF_CPU) != x->dtype || call->dtype || call->pool ||
	    !is_one_kernel(call, op, is_integer(x->dtype)))
		return false;

	int64_t size = element_size(x->dtype),
		count = (int64_t)flat_size(x, x) >> __builtin_ctzll(size);
	enum shmbuf_dtype dtype = reduce_is_index(op->reduce)	 ? SHMBUF_INT64
				  : formula_is_test(op->formula) ? SHMBUF_BOOL
								 : x->dtype;

	if (!count || count > TASK)
		return false;
	if (op->required == 2 &&
	    (y->tensor ? !flat_size(y->tensor, x)
		       : y->kind < SHMBUF_KIND_INT || y->kind > SHMBUF_KIND_FLOAT ||
				 !number_fits(y, x->dtype)))
		return false;
	if (shmbuf_tensor_alloc(call->out, NULL, dtype, op->reduce ? 0 : x->rank, x->shape))
		return false;

	bool swaps = call->op == SHMBUF_OP_GREATER || call->op == SHMBUF_OP_GREATER_EQUAL;
	struct kernel kernel;

	kernel.args = (struct kernel_args){ op->formula, x->dtype, op->reduce };
	kernel.inputs = op->required;
	kernel.is_flat = true;
	kernel.data[swaps] = x->data;
	kernel.data[!swaps] = y->tensor ? y->tensor->data : NULL;
	kernel.constants[1] = constant_as(x->dtype, y);
	kernel.data[KERNEL_OUT] = call->out->data;
	kernel.kept.count = op->reduce ? 1 : count;
	kernel.kept.axes[0] = (struct walk_axis){ 0 };
	kernel.reduced.count = count;
	return !cpu_run_all(&kernel, 1);
}
