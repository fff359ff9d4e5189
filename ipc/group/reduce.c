/*
 * The arithmetic of reductions. Sums and means are those of accumulate, and the other operations
 * the formulas of ops/, applied in rank order.
 */
#include "codecs/accumulate/sum.h"
#include "codecs/cast/cast.h"
#include "ipc/group/group_private.h"
#include "ops/plan.h"
#include "shmbuf/base/threads.h"

/* A result of this much is still in the first-level cache when it is next read. */
#define RUN_BYTES (16 * KIB)

static const struct reduction {
	const char *name;
	enum formula formula, on_bools;
} reductions[] = {
	[SHMBUF_SUM] = { "sum", F_ADD, F_LOGICAL_OR },
	[SHMBUF_MEAN] = { "mean" },
	[SHMBUF_PRODUCT] = { "prod", F_MULTIPLY, F_LOGICAL_AND },
	[SHMBUF_MINIMUM] = { "min", F_MINIMUM, F_LOGICAL_AND },
	[SHMBUF_MAXIMUM] = { "max", F_MAXIMUM, F_LOGICAL_OR },
	[SHMBUF_BITWISE_AND] = { "and", .on_bools = F_LOGICAL_AND },
	[SHMBUF_BITWISE_OR] = { "or", .on_bools = F_LOGICAL_OR },
	[SHMBUF_BITWISE_XOR] = { "xor", .on_bools = F_LOGICAL_XOR },
};

const struct shmbuf_reduce_options default_reduction;

const char *reduction_name(int op)
{
	return (size_t)op < ARRAY_SIZE(reductions) ? reductions[op].name : NULL;
}

/* Complex numbers are added part by part. */
static enum shmbuf_dtype real_dtype(enum shmbuf_dtype dtype)
{
	switch (dtype) {
	case SHMBUF_COMPLEX32:
		return SHMBUF_FLOAT16;
	case SHMBUF_BCOMPLEX32:
		return SHMBUF_BFLOAT16;
	case SHMBUF_COMPLEX64:
		return SHMBUF_FLOAT32;
	case SHMBUF_COMPLEX128:
		return SHMBUF_FLOAT64;
	default:
		return dtype;
	}
}

static bool is_accumulated(const struct signature *signature)
{
	return signature->op <= SHMBUF_MEAN && !signature->wraps;
}

int call_describe_reduction(struct call *call, const struct shmbuf_reduce_options *options)
{
	struct signature *signature = &call->signature;
	enum shmbuf_dtype dtype = signature->dtype, real = real_dtype(dtype);
	enum shmbuf_dtype_kind kind = shmbuf_dtype_kind(real);
	int op = options->op;
	bool grows = (op == SHMBUF_SUM || op == SHMBUF_PRODUCT) &&
		     (kind == SHMBUF_KIND_INT || kind == SHMBUF_KIND_UINT);

	if (!reduction_name(op))
		return fail(EINVAL, "unknown reduction %d", op);
	if (!shmbuf_dtype_is_computable(real))
		return fail(EINVAL, "cannot reduce %s", shmbuf_dtype_name(dtype));
	if ((op > SHMBUF_MEAN && real != dtype) ||
	    (op >= SHMBUF_BITWISE_AND && kind == SHMBUF_KIND_FLOAT))
		return fail(EINVAL, "cannot reduce %s with \"%s\"", shmbuf_dtype_name(dtype),
			    reduction_name(op));
	signature->op = op;
	signature->wraps = grows && options->wrap;
	signature->scale = options->has_scale ? options->scale : 1;
	if (signature->scale != 1 && op > SHMBUF_MEAN)
		return fail(EINVAL, "a scale is for a sum or a mean, and not for \"%s\"",
			    reduction_name(op));
	if (signature->scale != 1 && kind != SHMBUF_KIND_FLOAT)
		return fail(EINVAL, "a scale needs a float tensor, not %s",
			    shmbuf_dtype_name(dtype));
	call->may_overflow = grows && !options->wrap;
	call->needs_host = !is_accumulated(signature) || real != dtype;
	return check_reserved(options);
}

int call_accumulate(struct call *call, struct shmbuf_tensor *out,
		    const struct shmbuf_tensor *inputs, int64_t first, int64_t count)
{
	struct shmbuf_accumulate_options options = { .op = call->signature.op,
						     .has_scale = true,
						     .scale = call->signature.scale,
						     .first = first,
						     .count = count,
						     .stream = call->stream };
	int err = shmbuf_accumulate(out, inputs, call->group->size, &options);

	if (err != -ERANGE || !call->may_overflow)
		return err;
	call->overflowed = true;
	return 0;
}

/* At most RUN_BYTES of the output, and of each rank's input. */
struct run {
	struct call *call;
	enum shmbuf_dtype dtype;
	int size;
	int64_t count;
	char *out;
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];
};

/* The commonest sums skip accumulate's checks, and its temporary for a sum in place. */
static void sum_floats(const struct run *run)
{
	const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
	const struct signature *signature = &run->call->signature;
	int divisor = signature->op == SHMBUF_MEAN ? run->size : 1;
	_Alignas(CACHE_LINE) float widened[RUN_BYTES / sizeof(uint16_t)];
	void *values = run->dtype == SHMBUF_FLOAT32 ? (void *)run->out : widened;

	kernels->sum(values, run->dtype, run->inputs, run->size, run->count, PUT_STORE);
	if (divisor != 1 || signature->scale != 1)
		kernels->scale(SHMBUF_FLOAT32, values, run->count, divisor, signature->scale);
	if (values == widened)
		kernels->store(run->dtype, run->out, SHMBUF_FLOAT32, values, run->count, PUT_STORE);
}

static void view_run(struct shmbuf_tensor *view, const struct run *run, const void *data)
{
	shmbuf_tensor_wrap(view, (void *)data, run->dtype, 1, &run->count);
}

static int sum_any(const struct run *run)
{
	struct shmbuf_tensor views[SHMBUF_MAX_GROUP_SIZE], out;

	for (int rank = 0; rank < run->size; rank++)
		view_run(&views[rank], run, run->inputs[rank]);
	view_run(&out, run, run->out);
	return call_accumulate(run->call, &out, views, 0, 0);
}

static void combine_bits(int op, char *out, const char *x, const char *y, size_t bytes)
{
	typedef uint8_t bits __attribute__((vector_size(CACHE_LINE)));
	uint8_t keeps_common = op == SHMBUF_BITWISE_XOR ? 0 : UINT8_MAX;
	uint8_t keeps_single = op == SHMBUF_BITWISE_AND ? 0 : UINT8_MAX;
	size_t at = 0;

	for (bits a, b; at + sizeof(a) <= bytes; at += sizeof(a)) {
		memcpy(&a, x + at, sizeof(a));
		memcpy(&b, y + at, sizeof(b));
		a = (a & b & keeps_common) | ((a ^ b) & keeps_single);
		memcpy(out + at, &a, sizeof(a));
	}
	for (; at < bytes; at++)
		out[at] = (char)((x[at] & y[at] & keeps_common) | ((x[at] ^ y[at]) & keeps_single));
}

static int combine(const struct run *run, char *out, const char *x, const char *y)
{
	int op = run->call->signature.op;
	struct shmbuf_tensor views[3];
	struct plan plan;

	if (op >= SHMBUF_BITWISE_AND && run->dtype != SHMBUF_BOOL) {
		combine_bits(op, out, x, y, run->count * element_size(run->dtype));
		return 0;
	}
	view_run(&views[0], run, out);
	view_run(&views[1], run, x);
	view_run(&views[2], run, y);
	plan_begin(&plan, SHMBUF_CPU, NULL, NULL);
	plan_map(&plan,
		 run->dtype == SHMBUF_BOOL ? reductions[op].on_bools : reductions[op].formula,
		 run->dtype, &views[0], INPUTS({ &views[1] }, { &views[2] }));
	return plan_end(&plan);
}

/* Only the last step writes `out`, which may be one of the inputs. */
static int combine_all(const struct run *run)
{
	_Alignas(CACHE_LINE) char partial[RUN_BYTES];
	int err = 0;

	if (run->size == 1)
		memmove(run->out, run->inputs[0], run->count * element_size(run->dtype));
	for (int rank = 1; rank < run->size && !err; rank++)
		err = combine(run, rank == run->size - 1 ? run->out : partial,
			      rank == 1 ? run->inputs[0] : partial, run->inputs[rank]);
	return err;
}

/* A product that has grown past every dtype is held there, since a later zero still counts. */
static bool product_overflows(const struct run *run)
{
	const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
	const __int128 beyond = (__int128)1 << 65;
	struct integer_range range = integer_range_of(run->dtype);
	bool overflows = false;

	for (int64_t first = 0; first < run->count; first += CODEC_BLOCK) {
		int64_t count = MIN(CODEC_BLOCK, run->count - first), factors[CODEC_BLOCK];
		__int128 products[CODEC_BLOCK];

		for (int64_t i = 0; i < count; i++)
			products[i] = 1;
		for (int rank = 0; rank < run->size; rank++) {
			kernels->load(SHMBUF_INT64, factors, run->dtype,
				      run->inputs[rank] + first * element_size(run->dtype), count,
				      PUT_STORE);
			for (int64_t i = 0; i < count; i++) {
				__int128 factor = run->dtype == SHMBUF_UINT64
							  ? (__int128)(uint64_t)factors[i]
							  : factors[i];

				if (__builtin_mul_overflow(products[i], factor, &products[i]))
					products[i] = beyond;
			}
		}
		for (int64_t i = 0; i < count; i++)
			overflows |= products[i] < range.min || products[i] > range.max;
	}
	return overflows;
}

static int reduce_run(const struct run *run)
{
	struct call *call = run->call;

	if (!is_accumulated(&call->signature)) {
		if (call->may_overflow && product_overflows(run))
			call->overflowed = true;
		return combine_all(run);
	}
	if (run->size > GROUP_SIZE ||
	    (run->dtype != SHMBUF_FLOAT32 && run->dtype != SHMBUF_BFLOAT16 &&
	     run->dtype != SHMBUF_FLOAT16))
		return sum_any(run);
	sum_floats(run);
	return 0;
}

int call_reduce(struct call *call, char *out, const char *const *inputs, size_t bytes)
{
	struct run run;
	int err = 0;

	run.call = call;
	run.dtype = real_dtype(call->signature.dtype);
	run.size = call->group->size;
	for (size_t at = 0; at < bytes && !err; at += RUN_BYTES) {
		run.count = MIN(RUN_BYTES, bytes - at) >> __builtin_ctzl(element_size(run.dtype));
		run.out = out + at;
		for (int rank = 0; rank < run.size; rank++)
			run.inputs[rank] = inputs[rank] + at;
		err = reduce_run(&run);
	}
	return err;
}

struct small_reduction {
	struct call *call;
	char *out;
	const char *const *inputs;
	size_t bytes;
	int err;
};

static void reduce_small(void *context, size_t only_task)
{
	struct small_reduction *task = context;

	(void)only_task;
	task->err = call_reduce(task->call, task->out, task->inputs, task->bytes);
}

int call_reduce_small(struct call *call, char *out, const char *const *inputs, size_t bytes)
{
	struct small_reduction task = { call, out, inputs, bytes };

	parallel_for(1, reduce_small, &task);
	return task.err;
}

int call_check_overflow(struct call *call)
{
	bool overflowed = call->overflowed;
	bool all_have_the_result =
		call_is_inline(call) && call->signature.collective == COLLECTIVE_ALL_REDUCE;
	int err = all_have_the_result ? 0 : call_vote(call, FLAG_OVERFLOWED, &overflowed);

	if (err || !overflowed)
		return err;
	call->in_progress = false;
	return fail(ERANGE,
		    "the %s over the group '%s' does not fit %s; give it a wider dtype, or `wrap`",
		    call->signature.op == SHMBUF_SUM ? "sum" : "product", call->group->name,
		    shmbuf_dtype_name(call->signature.dtype));
}
