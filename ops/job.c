/*
 * Checking a call of a built-in operation, and what all the families use to describe and plan one.
 */
#include "ops/job.h"

#include "shmbuf/base/util.h"

/* A small call would spend a tenth of its time copying axes that are not in use. */
static void assign(struct shmbuf_tensor *to, const struct shmbuf_tensor *from)
{
	const size_t usual = 4 * sizeof(from->shape[0]);

	if (from->rank * sizeof(from->shape[0]) > usual) {
		*to = *from;
		return;
	}
	memcpy(to, from, offsetof(struct shmbuf_tensor, shape) + usual);
	memcpy(to->strides, from->strides, usual);
}

static int take_input(struct job *job, int index)
{
	const struct op *op = job->op;
	struct shmbuf_operand *operand = &job->in[index];

	*operand = job->call->in[index];
	if (!op->inputs[index])
		return operand_is_given(operand) ? fail(EINVAL, "it takes only %d inputs", index)
						 : 0;
	if (operand->tensor) {
		int err = shmbuf_tensor_check(operand->tensor);

		return err ? err : check_computable(operand->tensor->dtype);
	}
	if (operand->kind == SHMBUF_KIND_BOOL)
		operand->integer = operand->integer != 0;
	if (operand->kind)
		return (unsigned)operand->kind <= SHMBUF_KIND_FLOAT
			       ? 0
			       : fail(EINVAL, "'%s' is no real number", op->inputs[index]);
	if (index < op->required)
		return fail(EINVAL, "the input '%s' is missing", op->inputs[index]);

	/* A plain 0 suits any dtype. */
	if (op->defaults[index] == 0)
		*operand = (struct shmbuf_operand){ .kind = SHMBUF_KIND_BOOL };
	else if (!isnan(op->defaults[index]))
		*operand = (struct shmbuf_operand)SHMBUF_REAL(op->defaults[index]);
	return 0;
}

int check_output(const struct shmbuf_tensor *out, const struct shmbuf_tensor *result)
{
	int err = tensor_check_writable(out);

	if (err)
		return err;
	if (out->codec != SHMBUF_RAW)
		return fail(EINVAL, "the output cannot be an encoded tensor");
	if (!tensor_same_shape(out, result))
		return fail(EINVAL, "the output's shape is %s, but the result's is %s",
			    format_shape(out).text, format_shape(result).text);
	return tensor_check_distinct(out);
}

static int check_out(const struct job *job, const struct shmbuf_tensor *out)
{
	int err = check_output(out, &job->result);

	if (!err)
		err = check_computable(out->dtype);
	if (!err && dtype_class(out->dtype) < dtype_class(job->result.dtype))
		return fail(EINVAL, "the output is %s, but the result is %s",
			    shmbuf_dtype_name(out->dtype), shmbuf_dtype_name(job->result.dtype));
	return err;
}

/* In place is safe where an element is written only after every read of it, as in a map. */
static bool overlaps_an_input(const struct job *job, const struct shmbuf_tensor *out)
{
	const struct op *op = job->op;
	bool works_in_place = !op->reduce && op->family != &window_family;

	for (int i = 0; i < SHMBUF_OP_INPUTS; i++) {
		const struct shmbuf_tensor *in = job->in[i].tensor;

		if (in && in->codec == SHMBUF_RAW && tensors_may_overlap(out, in) &&
		    !(works_in_place && tensors_coincide(out, in)))
			return true;
	}
	return false;
}

static int working_device(const struct job *job, bool is_new)
{
	const struct shmbuf_op_call *call = job->call;
	int device = !is_new	  ? call->out->device
		     : call->pool ? shmbuf_pool_device(call->pool)
				  : SHMBUF_CPU;

	for (int i = 0; device == SHMBUF_CPU && i < SHMBUF_OP_INPUTS; i++)
		if (job->in[i].tensor)
			device = job->in[i].tensor->device;
	return device;
}

int job_describe(struct job *job, const struct shmbuf_op_call *call)
{
	bool is_new = tensor_is_unset(call->out);
	int err = 0;

	job->call = call;
	job->op = &builtin_ops[call->op];
	job->axes = 0;
	for (int i = 0; !err && i < SHMBUF_OP_INPUTS; i++)
		err = take_input(job, i);
	if (!err)
		err = job->op->family->describe(job);
	if (!err && !is_new)
		err = check_out(job, call->out);
	if (err)
		return fail_within(err, "%s", job->op->name);
	job->device = working_device(job, is_new);
	job->overlaps = !is_new && overlaps_an_input(job, call->out);
	return 0;
}

int job_allocate_out(const struct job *job)
{
	struct shmbuf_tensor *out = job->call->out;

	assign(out, &job->result);
	return tensor_attach(out, job->call->pool, job->device, job->result_size);
}

/* With `dtype`, cast the inputs first: a kernel would only convert them to its wider work type. */
static void narrow_inputs(struct job *job, struct plan *plan, struct shmbuf_tensor *narrowed)
{
	enum shmbuf_dtype dtype = job->call->dtype;

	for (int i = job->call->op == SHMBUF_OP_WHERE; i < SHMBUF_OP_INPUTS; i++) {
		const struct shmbuf_tensor *in = job->in[i].tensor;

		if (!in || dtype_promote(in->dtype, dtype) == dtype || dtype == SHMBUF_FLOAT32)
			continue;
		plan_temporary(plan, &narrowed[i], dtype, in, 0);
		plan_copy(plan, &narrowed[i], in);
		job->in[i].tensor = &narrowed[i];
	}
}

void job_lower(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	struct shmbuf_tensor narrowed[SHMBUF_OP_INPUTS], staged;
	enum shmbuf_dtype dtype = job->result.dtype;

	if (!job->result_size)
		return;
	if (job->call->dtype)
		narrow_inputs(job, plan, narrowed);

	/* An integer result wraps around in its own dtype, whatever the output's is. */
	if (job->overlaps || (out->dtype != dtype && is_integer(dtype))) {
		plan_temporary(plan, &staged, is_integer(dtype) ? dtype : out->dtype, out, 0);
		job->op->family->lower(job, plan, &staged);
		plan_copy(plan, out, &staged);
	} else {
		job->op->family->lower(job, plan, out);
	}
}

int job_promote(struct job *job, int first, int count, enum dtype_rule rule)
{
	enum shmbuf_dtype dtype = operands_dtype(job->in + first, count), asked = job->call->dtype;

	if (asked &&
	    (!shmbuf_dtype_is_computable(asked) || dtype_class(asked) < dtype_class(dtype)))
		return fail(EINVAL, "%s cannot be computed on as %s", shmbuf_dtype_name(dtype),
			    shmbuf_dtype_name(asked));
	job->dtype = dtype = asked ? asked : dtype;
	if (dtype == SHMBUF_BOOL && rule == NO_BOOL)
		return fail(EINVAL, "it is not defined for bool; use a logical operation");
	if (dtype == SHMBUF_BOOL && rule == NUMERIC)
		job->dtype = SHMBUF_INT8;
	if (is_integer(dtype) && rule >= TO_FLOAT)
		job->dtype =
			rule == TO_FLOAT ? dtype_promote(dtype, SHMBUF_FLOAT16) : SHMBUF_FLOAT64;
	if (asked && asked != job->dtype)
		return fail(EINVAL, "it is not defined for %s", shmbuf_dtype_name(asked));
	return 0;
}

static bool widen_domain(struct shmbuf_tensor *domain, const struct shmbuf_tensor *tensor)
{
	int64_t *sizes = domain->shape + domain->rank - tensor->rank;

	for (int axis = 0; axis < tensor->rank; axis++)
		if (sizes[axis] != tensor->shape[axis] && sizes[axis] != 1 &&
		    tensor->shape[axis] != 1)
			return false;
	for (int axis = 0; axis < tensor->rank; axis++)
		if (sizes[axis] == 1)
			sizes[axis] = tensor->shape[axis];
	return true;
}

int job_broadcast(struct job *job, const struct shmbuf_operand *operands, int count)
{
	struct shmbuf_tensor *domain = &job->domain;
	const struct shmbuf_tensor *leader = NULL;
	bool alike = true;

	for (int i = 0; i < count; i++) {
		const struct shmbuf_tensor *tensor = operands[i].tensor;

		alike &= !tensor || !leader || tensor_same_shape(tensor, leader);
		if (tensor && (!leader || tensor->rank > leader->rank))
			leader = tensor;
	}
	if (!leader)
		return tensor_describe(domain, SHMBUF_BOOL, 0, NULL);
	assign(domain, leader);
	if (alike && leader->codec == SHMBUF_RAW)
		return 0;
	for (int i = 0; i < count; i++)
		if (operands[i].tensor && operands[i].tensor != leader &&
		    !widen_domain(domain, operands[i].tensor))
			return fail(EINVAL, "the shapes %s and %s do not broadcast",
				    format_shape(domain).text,
				    format_shape(operands[i].tensor).text);

	/* The first input that has the whole shape gives the order. */
	for (int i = 0; i < count; i++) {
		const struct shmbuf_tensor *tensor = operands[i].tensor;

		if (tensor && tensor->codec == SHMBUF_RAW && tensor_same_shape(tensor, domain)) {
			assign(domain, tensor);
			return 0;
		}
	}
	return tensor_describe(domain, SHMBUF_BOOL, domain->rank, domain->shape);
}

int job_describe_axes(struct job *job, int count)
{
	int err = job_expect_tensors(job, count);

	if (!err)
		err = job_promote(job, 0, count, job->op->rule);
	if (!err)
		err = job_broadcast(job, job->in, count);

	int axes =
		err ? err : axes_resolve(job->call->axis_count, job->call->axes, job->domain.rank);

	job->axes = axes;
	return MIN(axes, 0);
}

int job_set_result(struct job *job, enum shmbuf_dtype dtype, unsigned axes, bool keepdims)
{
	struct shmbuf_tensor *result = &job->result;
	int64_t bytes = describe_like(result, dtype, &job->domain, axes);
	int rank = 0;

	job->result_size = bytes;
	if (bytes < 0 || keepdims)
		return (int)MIN(bytes, 0);
	for (int axis = 0; axis < result->rank; axis++) {
		if (!(axes >> axis & 1)) {
			result->shape[rank] = result->shape[axis];
			result->strides[rank++] = result->strides[axis];
		}
	}
	result->rank = rank;
	return 0;
}

int job_expect_tensors(const struct job *job, int count)
{
	for (int i = 0; i < SHMBUF_OP_INPUTS && job->op->inputs[i]; i++)
		if (!job->in[i].tensor == (i < count))
			return fail(EINVAL, "'%s' must be a %s", job->op->inputs[i],
				    i < count ? "tensor" : "plain number");
	return 0;
}

enum shmbuf_dtype comparison_dtype(enum shmbuf_dtype dtype, struct shmbuf_operand *operands)
{
	for (struct shmbuf_operand *number = operands; number < operands + 2; number++) {
		if (number->tensor || !number->kind)
			continue;
		if (!is_integer(dtype))
			*number = (struct shmbuf_operand)SHMBUF_REAL(number_rounded(number, dtype));
		else if (!number_fits(number, dtype))
			dtype = dtype_promote(dtype, operands_dtype(number, 1));

		/* In float64, the largest int64 would equal the numbers just past it. */
		if (dtype == SHMBUF_FLOAT64 && number->kind == SHMBUF_KIND_UINT &&
		    number_value(number) == 0x1p63)
			*number = (struct shmbuf_operand)SHMBUF_REAL(nextafter(0x1p63, INFINITY));
	}
	return dtype;
}

enum formula exact_comparison(struct job *job, enum formula test, const struct shmbuf_operand *in)
{
	if (job->dtype != SHMBUF_FLOAT64 || job->call->dtype || test < F_EQUAL ||
	    test > F_LESS_EQUAL || !in[0].tensor || !in[1].tensor ||
	    !is_integer(in[0].tensor->dtype) || !is_integer(in[1].tensor->dtype))
		return test;

	bool x_is_signed = in[0].tensor->dtype != SHMBUF_UINT64;

	job->dtype = SHMBUF_UINT64;
	if (test == F_LESS)
		return x_is_signed ? F_SIGNED_LESS : F_LESS_SIGNED;
	if (test == F_LESS_EQUAL)
		return x_is_signed ? F_SIGNED_LESS_EQUAL : F_LESS_EQUAL_SIGNED;
	return test == F_EQUAL ? F_MIXED_EQUAL : F_MIXED_NOT_EQUAL;
}

const struct shmbuf_tensor *with_reduced_axes(struct shmbuf_tensor *view, const struct job *job,
					      const struct shmbuf_tensor *out)
{
	if (!out->rank || out->rank == job->domain.rank)
		return out;
	memcpy(view, out, offsetof(struct shmbuf_tensor, shape));
	view->rank = job->domain.rank;
	for (int axis = 0, kept = 0; axis < view->rank; axis++) {
		bool is_reduced = job->axes >> axis & 1;

		view->shape[axis] = is_reduced ? 1 : out->shape[kept];
		view->strides[axis] = is_reduced ? 0 : out->strides[kept++];
	}
	return view;
}

int64_t count_on(const struct shmbuf_tensor *tensor, unsigned axes)
{
	int64_t count = 1;

	for (int axis = 0; axis < tensor->rank; axis++)
		count *= axes >> axis & 1 ? tensor->shape[axis] : 1;
	return count;
}
