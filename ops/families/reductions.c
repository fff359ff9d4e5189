/* Reductions of one tensor over some axes. */
#include "ops/job.h"

#define FEW_ELEMENTS 32

static bool needs_an_element(const struct job *job)
{
	if (job->call->op == SHMBUF_OP_NORM)
		return number_value(&job->in[1]) == -INFINITY;
	return job->op->reduce >= REDUCE_MIN && !formula_is_test(job->op->formula);
}

static enum shmbuf_dtype result_dtype(const struct job *job)
{
	const struct op *op = job->op;

	if (formula_is_test(op->formula))
		return op->reduce == REDUCE_SUM ? SHMBUF_INT64 : SHMBUF_BOOL;
	if (reduce_is_index(op->reduce))
		return SHMBUF_INT64;
	if (op->rule == KEEPS || job->call->dtype)
		return job->dtype;
	return total_dtype(job->dtype);
}

static int check_condition(const struct job *job)
{
	enum shmbuf_condition condition = job->call->condition;
	double tolerance = number_value(&job->in[2]);

	if (!(tolerance >= 0))
		return fail(EINVAL, "the tolerance must be 0 or more, not %g", tolerance);
	if (tolerance > 0 && condition > SHMBUF_IF_NOT_EQUAL)
		return fail(EINVAL, "only equality and inequality take a tolerance");
	return 0;
}

static int describe(struct job *job)
{
	const struct shmbuf_op_call *call = job->call;
	int err = job_describe_axes(job, 1);

	if (!err && call->op == SHMBUF_OP_COUNT)
		err = check_condition(job);
	if (err)
		return err;
	if (needs_an_element(job) && !count_on(&job->domain, job->axes))
		return fail(EINVAL, "there is no element along those axes of the shape %s",
			    format_shape(&job->domain).text);
	if (call->dtype == SHMBUF_BOOL && job->op->rule == TOTALS)
		return fail(EINVAL, "it is not defined for bool");
	if (call->op == SHMBUF_OP_NORM && isnan(number_value(&job->in[1])))
		return fail(EINVAL, "the order cannot be NaN");
	return job_set_result(job, result_dtype(job), job->axes, call->keepdims);
}

void plan_norm(struct plan *plan, enum shmbuf_dtype dtype, double p,
	       const struct shmbuf_tensor *out, const struct shmbuf_tensor *x, unsigned axes)
{
	struct kernel_args args = { p == 2 ? F_SQUARE : F_ABS, dtype, REDUCE_SUM, .roots = p == 2 };
	struct shmbuf_tensor sums;

	if (isinf(p) && count_on(x, axes))
		args.reduce = p > 0 ? REDUCE_MAX : REDUCE_MIN;
	if (p == 1 || p == 2 || isinf(p)) {
		plan_reduce(plan, args, out, x, axes, INPUTS({ x }));
	} else if (p == 0) {
		args.formula = F_NOT_EQUAL;
		plan_reduce(plan, args, out, x, axes, INPUTS({ x }, SHMBUF_REAL(0)));
	} else {
		args.formula = F_ABS_POWER;
		plan_temporary(plan, &sums, SHMBUF_FLOAT64, out, 0);
		plan_reduce(plan, args, &sums, x, axes, INPUTS({ x }, SHMBUF_REAL(p)));
		plan_map(plan, F_POWER, SHMBUF_FLOAT64, out, INPUTS({ &sums }, SHMBUF_REAL(1 / p)));
	}
}

/* Two passes, since one over x and its squares cancels where the mean is large. */
static void lower_variance(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	const struct shmbuf_tensor *x = job->in[0].tensor;
	struct kernel_args args = { F_COPY, job->dtype, REDUCE_SUM, .divides = true,
				    .divisor = (double)count_on(x, job->axes) };
	struct shmbuf_tensor means;

	plan_temporary(plan, &means, float_work(job->dtype), x, job->axes);
	plan_reduce(plan, args, &means, x, job->axes, INPUTS({ x }));
	args.formula = F_SQUARED_DIFFERENCE;
	args.divisor = fmax(args.divisor - number_value(&job->in[1]), 0);
	args.roots = job->call->op == SHMBUF_OP_STD;
	plan_reduce(plan, args, out, x, job->axes, INPUTS({ x }, { &means }));
}

static void lower_logsumexp(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	const struct shmbuf_tensor *x = job->in[0].tensor;
	const struct shmbuf_operand zero = SHMBUF_REAL(0);
	enum shmbuf_dtype work = float_work(job->dtype);
	struct shmbuf_tensor shifts, sums;

	plan_temporary(plan, &shifts, work, x, job->axes);
	plan_temporary(plan, &sums, work, x, job->axes);
	plan_reduce(plan, (struct kernel_args){ F_COPY, work, REDUCE_MAX }, &shifts, x, job->axes,
		    INPUTS({ x }));
	plan_map(plan, F_NAN_TO_NUM, work, &shifts, INPUTS({ &shifts }, zero, zero, zero));
	plan_reduce(plan, (struct kernel_args){ F_SHIFTED_EXP, work, REDUCE_SUM }, &sums, x,
		    job->axes, INPUTS({ x }, { &shifts }));
	plan_map(plan, F_SHIFTED_LOG, work, out, INPUTS({ &sums }, { &shifts }));
}

static void lower_count(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	static const uint8_t tests[SHMBUF_CONDITION_END] = {
		F_EQUAL,      F_NOT_EQUAL, F_LESS,	     F_LESS_EQUAL,  F_LESS,
		F_LESS_EQUAL, F_ABS_LESS,  F_ABS_LESS_EQUAL, F_ABS_GREATER, F_ABS_GREATER_EQUAL,
		F_ISNAN,      F_ISINF,	   F_ISFINITE,
	};
	enum shmbuf_condition condition = job->call->condition;
	kernel_inputs in = { job->in[0], job->in[1] };
	struct kernel_args args = { tests[condition], comparison_dtype(job->dtype, in),
				    REDUCE_SUM };

	if (number_value(&job->in[2]) > 0) {
		args.formula = condition == SHMBUF_IF_EQUAL ? F_ISCLOSE : F_NOT_CLOSE;
		in[2] = (struct shmbuf_operand)SHMBUF_REAL(0);
		in[3] = job->in[2];
	} else if (condition == SHMBUF_IF_GREATER || condition == SHMBUF_IF_GREATER_EQUAL) {
		in[0] = in[1];
		in[1] = job->in[0];
	} else if (condition >= SHMBUF_IF_NAN) {
		in[1] = (struct shmbuf_operand){ 0 };
	}
	if (args.formula >= F_ISNAN)
		args.work = dtype_promote(args.work, SHMBUF_FLOAT16);
	plan_reduce(plan, args, out, job->in[0].tensor, job->axes, in);
}

/*
 * Bools for any() and all(), if that is quicker. To them, a byte that is not 0 is as good as true.
 * And where each result has few elements, a pass that tests them costs less than accumulators.
 */
static bool find_truths(struct plan *plan, struct shmbuf_tensor *truths,
			const struct shmbuf_tensor *x, int64_t count)
{
	if (is_integer(x->dtype) && element_size(x->dtype) == 1) {
		*truths = *x;
		truths->dtype = SHMBUF_BOOL;
		return true;
	}
	if (count > FEW_ELEMENTS)
		return false;
	plan_temporary(plan, truths, SHMBUF_BOOL, x, 0);
	plan_map(plan, F_NOT_EQUAL, x->dtype, truths, INPUTS({ x }, SHMBUF_INTEGER(0)));
	return true;
}

static void lower_one_reduction(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	const struct shmbuf_tensor *x = job->in[0].tensor;
	struct kernel_args args = { job->op->formula, job->dtype, job->op->reduce };
	int op = job->call->op;
	int64_t count = count_on(x, job->axes);
	kernel_inputs in = { { x } };
	struct shmbuf_tensor truths;

	if (op == SHMBUF_OP_MEAN || op == SHMBUF_OP_ABS_MEAN) {
		args.divides = true;
		args.divisor = (double)count;
		if (is_integer(x->dtype) && element_size(x->dtype) <= 2)
			args.work = x->dtype; /* exact, and quicker */
	}
	if (args.formula == F_ABS && args.work == SHMBUF_INT32)
		args.work = SHMBUF_INT64; /* for the magnitude of the lowest */
	if (args.formula == F_NOT_EQUAL && !count) {
		plan_fill(plan, out, (struct shmbuf_operand)SHMBUF_INTEGER(op == SHMBUF_OP_ALL));
		return;
	}
	if (args.formula == F_NOT_EQUAL && args.reduce != REDUCE_SUM && job->dtype == x->dtype &&
	    plan->device == SHMBUF_CPU && find_truths(plan, &truths, x, count)) {
		args.work = SHMBUF_BOOL;
		in[0].tensor = &truths;
	}
	if (args.formula == F_NOT_EQUAL && args.work == SHMBUF_BOOL)
		args.formula = F_COPY;
	else if (args.formula == F_NOT_EQUAL)
		in[1] = (struct shmbuf_operand)SHMBUF_INTEGER(0);
	plan_reduce(plan, args, out, x, job->axes, in);
}

static void lower(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	struct shmbuf_tensor view;

	out = with_reduced_axes(&view, job, out);
	switch (job->call->op) {
	case SHMBUF_OP_NORM:
		plan_norm(plan, job->dtype, number_value(&job->in[1]), out, job->in[0].tensor,
			  job->axes);
		break;
	case SHMBUF_OP_VAR:
	case SHMBUF_OP_STD:
		lower_variance(job, plan, out);
		break;
	case SHMBUF_OP_LOGSUMEXP:
		lower_logsumexp(job, plan, out);
		break;
	case SHMBUF_OP_COUNT:
		lower_count(job, plan, out);
		break;
	default:
		lower_one_reduction(job, plan, out);
	}
}

const struct family reduction_family = { describe, lower };
