/* A call that has been checked, and what each family of operations does with one. */
#ifndef OPS_JOB_H
#define OPS_JOB_H

#include "ops/dtypes.h"
#include "ops/plan.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/layout.h"

struct job {
	const struct shmbuf_op_call *call;
	const struct op *op;
	struct shmbuf_operand in[SHMBUF_OP_INPUTS]; /* with the defaults filled in */
	int device;				    /* where the work is done */
	bool overlaps; /* `out` overlaps an input, and needs a temporary */

	/* For describe() to set. */
	enum shmbuf_dtype dtype; /* that the inputs are promoted to */
	unsigned axes;
	struct shmbuf_tensor
		domain; /* the shape that the inputs are broadcast to, in their order */
	struct shmbuf_tensor result; /* as a zeroed `out` is allocated */
	uint64_t result_size;
};

struct family {
	/* Looks only at the shapes, strides and dtypes of the tensors. */
	int (*describe)(struct job *job);

	/* Emits the kernels. The tensors are raw by now, and addressable by the plan's device. */
	void (*lower)(struct job *job, struct plan *plan, const struct shmbuf_tensor *out);
};

extern const struct family elementwise_family, reduction_family, distance_family, along_family,
	window_family;

/* What becomes of bools and integers. */
enum dtype_rule {
	KEEPS,
	NUMERIC,   /* bool becomes int8 */
	NO_BOOL,   /* bool is refused */
	WHOLE,	   /* they are their own result */
	TOTALS,	   /* the result has 64 bits */
	TO_FLOAT,  /* the smallest float that holds them */
	TO_DOUBLE, /* float64 */
};

struct op {
	const char *name;
	const struct family *family;
	uint8_t rule;
	uint8_t formula, reduce;
	uint8_t required; /* inputs that have no default */
	const char *inputs[SHMBUF_OP_INPUTS];
	const char *summary;
	double defaults[SHMBUF_OP_INPUTS];
};

/* By enum shmbuf_op. */
extern const struct op builtin_ops[SHMBUF_OP_END];

/* Check a call of a built-in operation. */
int job_describe(struct job *job, const struct shmbuf_op_call *call);

/* Allocate the call's zeroed `out`. */
int job_allocate_out(const struct job *job);

/* Emit the kernels. Call it only once, as it leaves the inputs pointing at temporaries. */
void job_lower(struct job *job, struct plan *plan, const struct shmbuf_tensor *out);

static inline int check_computable(enum shmbuf_dtype dtype)
{
	if (shmbuf_dtype_is_computable(dtype))
		return 0;
	return fail(EINVAL, "%s tensors are carried, but not computed on",
		    shmbuf_dtype_name(dtype));
}

/* Refuse an output that cannot be written element by element, or lacks the shape of `result`. */
int check_output(const struct shmbuf_tensor *out, const struct shmbuf_tensor *result);

/* For the families. */

/* Set `dtype` from `count` inputs, starting at `first`, and from the call's own and the rule. */
int job_promote(struct job *job, int first, int count, enum dtype_rule rule);

/* Set `domain` from the tensors among the operands. */
int job_broadcast(struct job *job, const struct shmbuf_operand *operands, int count);

/* For `count` tensors, and then numbers: set `dtype`, `domain`, and `axes` from the call. */
int job_describe_axes(struct job *job, int count);

/* Describe `result` as the domain without `axes`, or with `keepdims` with those of size 1. */
int job_set_result(struct job *job, enum shmbuf_dtype dtype, unsigned axes, bool keepdims);

/* Refuse a call whose first `count` inputs are not tensors, or whose others are not numbers. */
int job_expect_tensors(const struct job *job, int count);

/* The dtype in which two operands compare exactly. A number is rounded as a tensor's would be. */
enum shmbuf_dtype comparison_dtype(enum shmbuf_dtype dtype, struct shmbuf_operand *operands);

/* For a uint64 tensor and a signed one, which float64 would round: a test on uint64 `dtype`. */
enum formula exact_comparison(struct job *job, enum formula test, const struct shmbuf_operand *in);

/* out = (sum of |x|^p) ^ (1 / p), or the limit of that. */
void plan_norm(struct plan *plan, enum shmbuf_dtype dtype, double p,
	       const struct shmbuf_tensor *out, const struct shmbuf_tensor *x, unsigned axes);

/* `view` is the job's output with the reduced axes put back, at size 1. */
const struct shmbuf_tensor *with_reduced_axes(struct shmbuf_tensor *view, const struct job *job,
					      const struct shmbuf_tensor *out);

/* How many elements lie along those axes. */
int64_t count_on(const struct shmbuf_tensor *tensor, unsigned axes);

/* What a temporary holds that is computed from values of that dtype. */
static inline enum shmbuf_dtype float_work(enum shmbuf_dtype dtype)
{
	return is_integer(dtype) || dtype == SHMBUF_FLOAT64 ? SHMBUF_FLOAT64 : SHMBUF_FLOAT32;
}

/* The dtype of a float result that reduces many values. No float8 has the range for one. */
static inline enum shmbuf_dtype reduced_dtype(enum shmbuf_dtype dtype)
{
	return is_integer(dtype) || element_size(dtype) == 1 ? float_work(dtype) : dtype;
}

static inline enum shmbuf_dtype total_dtype(enum shmbuf_dtype dtype)
{
	if (!is_integer(dtype))
		return reduced_dtype(dtype);
	return dtype >= SHMBUF_UINT8 ? SHMBUF_UINT64 : SHMBUF_INT64;
}

#endif
