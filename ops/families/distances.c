/* Distances between the sub-tensors of two operands: with broadcasting, or between all pairs. */
#include "ops/job.h"

#include "shmbuf/base/util.h"

/* x and y at one rank, so that `axes` means the same in both. */
struct pair {
	struct shmbuf_tensor x, y;
	unsigned axes;
};

static void append_axes(struct shmbuf_tensor *view, const struct shmbuf_tensor *tensor,
			unsigned axes)
{
	for (int axis = 0; axis < tensor->rank; axis++) {
		if (axes >> axis & 1) {
			view->shape[view->rank] = tensor->shape[axis];
			view->strides[view->rank++] = tensor->strides[axis];
		}
	}
}

static void append_ones(struct shmbuf_tensor *view, int count)
{
	for (; count > 0; count--) {
		view->shape[view->rank] = 1;
		view->strides[view->rank++] = 0;
	}
}

/* x as [its other axes, 1..., the spanned ones], and y as [1..., its other axes, the spanned]. */
static int cross(struct pair *pair, const struct job *job)
{
	static const int last_axis = -1;
	const struct shmbuf_tensor *x = job->in[0].tensor, *y = job->in[1].tensor;
	const int *axes = job->call->axes ? job->call->axes : &last_axis;
	int count = job->call->axes ? job->call->axis_count : 1;
	int x_axes = axes_resolve(count, axes, x->rank),
	    y_axes = x_axes < 0 ? x_axes : axes_resolve(count, axes, y->rank);
	int others = x->rank + y->rank - 2 * count;

	if (y_axes < 0)
		return y_axes;
	if (others + count > SHMBUF_MAX_RANK)
		return fail(E2BIG, "all pairs would take %d axes, past the limit of %d",
			    others + count, SHMBUF_MAX_RANK);
	append_axes(&pair->x, x, ~x_axes);
	append_ones(&pair->x, y->rank - count);
	append_axes(&pair->x, x, x_axes);
	append_ones(&pair->y, x->rank - count);
	append_axes(&pair->y, y, ~y_axes);
	append_axes(&pair->y, y, y_axes);
	pair->axes = ((1U << count) - 1) << others;
	if (memcmp(pair->x.shape + others, pair->y.shape + others, count * sizeof(int64_t)) != 0)
		return fail(EINVAL, "the shapes %s and %s differ along the compared axes",
			    format_shape(x).text, format_shape(y).text);
	return 0;
}

static int make_pair(struct pair *pair, const struct job *job)
{
	const struct shmbuf_tensor *x = job->in[0].tensor, *y = job->in[1].tensor;
	int rank = MAX(x->rank, y->rank);

	memcpy(&pair->x, x, offsetof(struct shmbuf_tensor, shape));
	memcpy(&pair->y, y, offsetof(struct shmbuf_tensor, shape));
	pair->x.rank = pair->y.rank = 0;
	if (job->call->all_pairs)
		return cross(pair, job);
	append_ones(&pair->x, rank - x->rank);
	append_axes(&pair->x, x, ~0U);
	append_ones(&pair->y, rank - y->rank);
	append_axes(&pair->y, y, ~0U);

	int axes = axes_resolve(job->call->axis_count, job->call->axes, rank);

	pair->axes = axes;
	return MIN(axes, 0);
}

static int describe(struct job *job)
{
	struct pair pair;
	int err = job_expect_tensors(job, 2);

	if (!err)
		err = job_promote(job, 0, 2, job->op->rule);
	if (!err)
		err = make_pair(&pair, job);
	if (!err)
		err = job_broadcast(
			job, job->call->all_pairs ? INPUTS({ &pair.x }, { &pair.y }) : job->in, 2);
	if (err)
		return err;
	job->axes = pair.axes;
	return job_set_result(
		job, job->op->rule == TOTALS ? total_dtype(job->dtype) : reduced_dtype(job->dtype),
		job->axes, job->call->keepdims);
}

static void sum_of(struct job *job, struct plan *plan, struct shmbuf_tensor *sums,
		   enum formula formula, const struct pair *pair)
{
	plan_temporary(plan, sums, float_work(job->dtype), &job->domain, job->axes);
	plan_reduce(plan, (struct kernel_args){ formula, job->dtype, REDUCE_SUM }, sums,
		    &job->domain, job->axes, INPUTS({ &pair->x }, { &pair->y }));
}

/* Each sub-tensor's norm is taken once, however many others it meets. */
static void norms_of(struct job *job, struct plan *plan, struct shmbuf_tensor *norms,
		     struct shmbuf_tensor spread)
{
	for (int axis = 0; axis < spread.rank; axis++) {
		if (job->axes >> axis & 1 && spread.shape[axis] == 1) {
			spread.shape[axis] = job->domain.shape[axis];
			spread.strides[axis] = 0;
		}
	}
	plan_temporary(plan, norms, float_work(job->dtype), &spread, job->axes);
	plan_norm(plan, job->dtype, 2, norms, &spread, job->axes);
}

static void lower(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	enum formula formula = exact_comparison(job, job->op->formula, job->in);
	struct kernel_args args = { formula, job->dtype, REDUCE_SUM };
	struct shmbuf_tensor view, parts[3];
	struct pair pair;
	int op = job->call->op;

	if (!plan->err)
		plan->err = make_pair(&pair, job);
	if (plan->err)
		return;
	out = with_reduced_axes(&view, job, out);
	if (op == SHMBUF_OP_COSINE_SIMILARITY || op == SHMBUF_OP_COSINE_DISTANCE) {
		sum_of(job, plan, &parts[0], F_MULTIPLY, &pair);
		norms_of(job, plan, &parts[1], pair.x);
		norms_of(job, plan, &parts[2], pair.y);
		plan_map(plan, args.formula, job->dtype, out,
			 INPUTS({ &parts[0] }, { &parts[1] }, { &parts[2] }));
	} else if (op == SHMBUF_OP_JACCARD) {
		sum_of(job, plan, &parts[0], F_MINIMUM, &pair);
		sum_of(job, plan, &parts[1], F_MAXIMUM, &pair);
		plan_map(plan, args.formula, job->dtype, out, INPUTS({ &parts[0] }, { &parts[1] }));
	} else {
		if (op == SHMBUF_OP_DOT)
			args.work = total_dtype(job->dtype);
		args.roots = op == SHMBUF_OP_EUCLIDEAN;
		args.divides = op == SHMBUF_OP_HAMMING;
		args.divisor = (double)count_on(&job->domain, job->axes);
		plan_reduce(plan, args, out, &job->domain, job->axes,
			    INPUTS({ &pair.x }, { &pair.y }));
	}
}

const struct family distance_family = { describe, lower };
