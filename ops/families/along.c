/* Operations along some axes that keep the shape: the softmaxes, and is-max. */
#include "ops/cpu/cpu.h"
#include "ops/job.h"

#include <stdlib.h>

/* Shorter rows are better taken many at a time, and longer ones shared among the threads. */
#define SHORTEST_ROW 32
#define LONGEST_ROW (1 << 18)

static int describe(struct job *job)
{
	bool gives_bool = job->call->op == SHMBUF_OP_IS_MAX;
	int err = job_describe_axes(job, job->op->required);

	return err ? err : job_set_result(job, gives_bool ? SHMBUF_BOOL : job->dtype, 0, true);
}

static bool has_cached_rows(const struct job *job, const struct shmbuf_tensor *out)
{
	const struct shmbuf_tensor *x = job->in[0].tensor;
	enum shmbuf_dtype work = float_work(job->dtype);
	struct walk row;

	if (job->call->op == SHMBUF_OP_SOFTMAX_DERIVATIVE)
		return false;
	walk_plan(&row, x, job->axes, (const struct shmbuf_tensor *[]){ x, out }, 2, 0);

	const int64_t *strides = row.axes[0].strides;
	bool is_plain = x->dtype == work && out->dtype == work &&
			strides[0] == element_size(work) && strides[1] == element_size(work);

	/* Others are staged, if they fit a tile and their elements lie close together. */
	return row.rank == 1 && row.count >= SHORTEST_ROW &&
	       (is_plain ? row.count <= LONGEST_ROW
			 : row.count <= TILE && llabs(strides[0]) <= 2 * element_size(x->dtype));
}

static void lower_softmax(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	const struct shmbuf_tensor *x = job->in[0].tensor;
	enum shmbuf_dtype work = float_work(job->dtype);
	enum formula formula = job->op->formula;
	struct shmbuf_tensor shifts, sums;

	if (plan->device == SHMBUF_CPU && has_cached_rows(job, out)) {
		plan_reduce(plan, (struct kernel_args){ formula, work, .along_rows = true }, out, x,
			    job->axes, INPUTS({ x }));
		return;
	}
	plan_temporary(plan, &shifts, work, x, job->axes);
	plan_temporary(plan, &sums, work, x, job->axes);
	plan_reduce(plan, (struct kernel_args){ F_COPY, work, REDUCE_MAX }, &shifts, x, job->axes,
		    INPUTS({ x }));
	plan_reduce(plan, (struct kernel_args){ F_SHIFTED_EXP, work, REDUCE_SUM }, &sums, x,
		    job->axes, INPUTS({ x }, { &shifts }));
	if (formula == F_LOG_SOFTMAX)
		plan_map(plan, F_LOG, work, &sums, INPUTS({ &sums }));
	plan_map(plan, formula, work, out, INPUTS({ x }, { &shifts }, { &sums }));
}

static void lower(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	struct shmbuf_tensor dots;

	if (job->call->op == SHMBUF_OP_IS_MAX) {
		plan_fill(plan, out, (struct shmbuf_operand)SHMBUF_INTEGER(0));
		plan_reduce(plan,
			    (struct kernel_args){ F_COPY, job->dtype, REDUCE_ARGMAX,
						  .sets_flag = true },
			    out, out, job->axes, job->in);
	} else if (job->call->op == SHMBUF_OP_SOFTMAX_BACKWARD) {
		plan_temporary(plan, &dots, float_work(job->dtype), out, job->axes);
		plan_reduce(plan, (struct kernel_args){ F_MULTIPLY, job->dtype, REDUCE_SUM }, &dots,
			    out, job->axes, job->in);
		plan_map(plan, F_SOFTMAX_BACKWARD, job->dtype, out,
			 INPUTS(job->in[0], job->in[1], { &dots }));
	} else {
		lower_softmax(job, plan, out);
	}
}

const struct family along_family = { describe, lower };
