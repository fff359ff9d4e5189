/* Elementwise operations, with broadcasting. */
#include "ops/job.h"

static int check_number(const struct job *job, int index)
{
	const struct shmbuf_operand *number = &job->in[index];

	if (number->tensor || !number->kind || number_fits(number, job->dtype))
		return 0;
	return fail(ERANGE, "the number %.17g is out of the range of %s", number_value(number),
		    shmbuf_dtype_name(job->dtype));
}

/* A bound that is absent, or beyond the range of the dtype, becomes the limit of that range. */
static void default_bound(struct job *job, int index, bool is_upper, bool finite)
{
	struct shmbuf_operand *bound = &job->in[index];

	if (!bound->tensor && (!bound->kind || (!number_fits(bound, job->dtype) &&
						(number_value(bound) > 0) == is_upper)))
		*bound = dtype_limit(job->dtype, is_upper, finite);
}

static int promote(struct job *job)
{
	switch (job->call->op) {
	case SHMBUF_OP_WHERE:
		return job_promote(job, 1, 2, job->op->rule);
	case SHMBUF_OP_ISCLOSE:
		return job_promote(job, 0, 2, job->op->rule);
	case SHMBUF_OP_LEAKY_RELU:
	case SHMBUF_OP_NAN_TO_NUM:
		return job_promote(job, 0, 1, job->op->rule);
	default:
		return job_promote(job, 0, SHMBUF_OP_INPUTS, job->op->rule);
	}
}

static int describe(struct job *job)
{
	int op = job->call->op, err = promote(job);

	if (!err)
		err = job_broadcast(job, job->in, SHMBUF_OP_INPUTS);
	if (err)
		return err;
	if (formula_is_test(job->op->formula)) {
		job->dtype = comparison_dtype(job->dtype, job->in);
		return job_set_result(job, SHMBUF_BOOL, 0, true);
	}
	if (op == SHMBUF_OP_CLIP) {
		default_bound(job, 1, false, false);
		default_bound(job, 2, true, false);
	} else if (op == SHMBUF_OP_NAN_TO_NUM) {
		default_bound(job, 2, true, true);
		default_bound(job, 3, false, true);
	}
	if (is_integer(job->dtype) && job->op->rule != WHOLE) {
		for (int i = op == SHMBUF_OP_WHERE; !err && i < SHMBUF_OP_INPUTS; i++)
			err = check_number(job, i);
		if (!err && op == SHMBUF_OP_POWER && !job->in[1].tensor &&
		    number_value(&job->in[1]) < 0)
			return fail(EINVAL, "integers cannot be raised to a negative power");
	}
	return err ? err : job_set_result(job, job->dtype, 0, true);
}

/* A power that has a quicker formula of one input, as in NumPy and PyTorch; else F_POWER. */
static enum formula plain_power(const struct job *job)
{
	double exponent = job->in[1].tensor ? NAN : number_value(&job->in[1]);

	if (exponent == 1 || exponent == 2)
		return exponent == 1 ? F_COPY : F_SQUARE;
	if (is_integer(job->dtype))
		return F_POWER;
	if (exponent == 0.5 || exponent == -0.5)
		return exponent > 0 ? F_SQRT : F_RSQRT;
	return exponent == -1 ? F_RECIPROCAL : exponent == 3 ? F_CUBE : F_POWER;
}

static void lower_where(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	struct shmbuf_operand condition = job->in[0];
	struct shmbuf_tensor truths;

	if (!condition.tensor) {
		condition = (struct shmbuf_operand)SHMBUF_INTEGER(number_value(&condition) != 0);
	} else if (dtype_promote(condition.tensor->dtype, job->dtype) != job->dtype) {
		plan_temporary(plan, &truths, SHMBUF_BOOL, condition.tensor, 0);
		plan_map(plan, F_NOT_EQUAL, condition.tensor->dtype, &truths,
			 INPUTS(condition, SHMBUF_INTEGER(0)));
		condition.tensor = &truths;
	}
	plan_map(plan, F_WHERE, job->dtype, out, INPUTS(condition, job->in[1], job->in[2]));
}

static void lower_formula(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	int op = job->call->op;
	bool swaps = op == SHMBUF_OP_GREATER || op == SHMBUF_OP_GREATER_EQUAL;
	const struct shmbuf_operand *in = swaps ? INPUTS(job->in[1], job->in[0]) : job->in;
	enum formula formula = exact_comparison(job, job->op->formula, in);
	enum shmbuf_dtype dtype = job->dtype;

	if (op == SHMBUF_OP_WHERE)
		lower_where(job, plan, out);
	else if (op == SHMBUF_OP_LOGICAL_NOT)
		plan_map(plan, formula, dtype, out, INPUTS(in[0], SHMBUF_INTEGER(0)));
	else if (op == SHMBUF_OP_POWER && plain_power(job) != F_POWER)
		plan_map(plan, plain_power(job), dtype, out, INPUTS(in[0]));
	else if (job->op->rule == WHOLE && is_integer(dtype))
		plan_map(plan, F_COPY, dtype, out, INPUTS(in[0]));
	else
		plan_map(plan, op == SHMBUF_OP_ADD && dtype == SHMBUF_BOOL ? F_LOGICAL_OR : formula,
			 dtype, out, in);
}

/* Integers wrap around in their own dtype, even where they are computed in a wider one. */
static void lower(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	struct shmbuf_tensor wrapped;

	if (!is_integer(job->dtype) || job->dtype == SHMBUF_BOOL || out->dtype == job->dtype ||
	    formula_is_test(job->op->formula) ||
	    work_dtype(job->dtype, plan->device) == job->dtype) {
		lower_formula(job, plan, out);
		return;
	}
	plan_temporary(plan, &wrapped, job->dtype, out, 0);
	lower_formula(job, plan, &wrapped);
	plan_copy(plan, out, &wrapped);
}

const struct family elementwise_family = { describe, lower };
