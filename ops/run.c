/* Operations by name and number, and running one call: its output, encoded inputs and device. */
#include "ops/run.h"

#include "ops/job.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/process.h"

#include <shmbuf/codec.h>

#include <stdlib.h>

static struct registered_op {
	const char *name;
	int (*run)(const struct shmbuf_op_call *call, void *context);
	void *context;
} registered[SHMBUF_MAX_REGISTERED_OPS];

/* append() raises it after filling the row, and shmbuf_op_name() loads it before reading one. */
static _Atomic int registered_count;

const char *shmbuf_op_name(int op)
{
	if (op < SHMBUF_OP_END)
		return op > 0 ? builtin_ops[op].name : NULL;
	return op - SHMBUF_OP_END < registered_count ? registered[op - SHMBUF_OP_END].name : NULL;
}

static int find(const char *name)
{
	for (int op = 1; shmbuf_op_name(op); op++)
		if (!strcmp(name, shmbuf_op_name(op)))
			return op;
	return 0;
}

int shmbuf_op_find(const char *name)
{
	int op = find(name);

	return op ? op : fail(ENOENT, "there is no operation called '%.256s'", name);
}

static int append(struct registered_op op)
{
	if (find(op.name))
		return fail(EEXIST, "there is an operation called '%.256s' already", op.name);
	if (registered_count == SHMBUF_MAX_REGISTERED_OPS)
		return fail(E2BIG, "at most %d operations can be registered",
			    SHMBUF_MAX_REGISTERED_OPS);
	op.name = strdup(op.name);
	if (!op.name)
		return fail_alloc();
	registered[registered_count] = op;
	return SHMBUF_OP_END + registered_count++;
}

int shmbuf_op_register(const char *name,
		       int (*run)(const struct shmbuf_op_call *call, void *context), void *context)
{
	if (!name || !*name || !run)
		return fail(EINVAL, "an operation needs a name and a function");
	fork_block();

	int op = append((struct registered_op){ name, run, context });

	fork_unblock();
	return op;
}

static int check_registered(const struct shmbuf_op_call *call)
{
	int err = tensor_is_unset(call->out) ? 0 : tensor_check_writable(call->out);

	for (int i = 0; !err && i < SHMBUF_OP_INPUTS; i++)
		if (call->in[i].tensor)
			err = shmbuf_tensor_check(call->in[i].tensor);
		else if ((unsigned)call->in[i].kind > SHMBUF_KIND_FLOAT)
			err = fail(EINVAL, "input %d is no real number", i);
	return err;
}

static int check_options(const struct shmbuf_op_call *call)
{
	if (!call->out)
		return fail(EINVAL, "the call has no output");
	if ((unsigned)call->dtype >= SHMBUF_DTYPE_END)
		return fail(EINVAL, "%d is an unknown dtype", call->dtype);
	if ((unsigned)call->condition >= SHMBUF_CONDITION_END)
		return fail(EINVAL, "%d is not a condition", call->condition);

	int err = check_reserved(call);

	return !err && call->window ? check_reserved(call->window) : err;
}

int op_check_call(const struct shmbuf_op_call *call)
{
	const char *name = shmbuf_op_name(call->op);

	if (!name)
		return fail(EINVAL, "%d is not an operation", call->op);

	int err = check_options(call);

	if (!err && call->op >= SHMBUF_OP_END)
		err = check_registered(call);
	return err ? fail_within(err, "%s", name) : 0;
}

int decode_on(int device, struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
	      shmbuf_stream stream)
{
	struct shmbuf_pool *pool = NULL;
	int err = 0;

	*out = (struct shmbuf_tensor){ 0 };
	if (device != SHMBUF_SAME_DEVICE)
		err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool);
	return err ? err : shmbuf_decode(out, tensor, pool, stream);
}

struct decoded {
	int count;
	struct shmbuf_tensor tensors[SHMBUF_OP_INPUTS];
};

/* Point the encoded ones among `inputs` at decoded copies on `device`. */
static int decode_inputs(struct decoded *decoded, struct shmbuf_operand *inputs, int device,
			 shmbuf_stream stream)
{
	decoded->count = 0;
	for (int i = 0; i < SHMBUF_OP_INPUTS; i++) {
		struct shmbuf_tensor *raw = &decoded->tensors[decoded->count];

		if (!inputs[i].tensor || inputs[i].tensor->codec == SHMBUF_RAW)
			continue;

		int err = decode_on(device, raw, inputs[i].tensor, stream);

		if (err)
			return err;
		inputs[i].tensor = raw;
		decoded->count++;
	}
	return 0;
}

static void release_decoded(struct decoded *decoded)
{
	while (decoded->count)
		shmbuf_tensor_release(&decoded->tensors[--decoded->count]);
}

/* `causes` is NULL unless the call is profiled. */
static int run_kernels(struct job *job, struct gpu_call *gpu, const struct shmbuf_tensor *out,
		       unsigned *causes)
{
	struct plan plan;

	plan_begin(&plan, job->device, gpu, NULL);
	plan.finds_causes = causes;
	job_lower(job, &plan, out);
	if (causes)
		*causes |= plan.causes;
	return plan_end(&plan);
}

static int run_on_gpu(struct job job, unsigned *causes)
{
	/* Other operations may read an element many times, which is slow in remote memory. */
	unsigned use = job.op->family == &elementwise_family ? GPU_READ : GPU_READ | GPU_LOCAL;
	struct shmbuf_tensor views[SHMBUF_OP_INPUTS], out;
	struct gpu_call gpu;
	int err = gpu_begin(&gpu, job.device, job.call->stream);

	if (err)
		return err;
	for (int i = 0; !err && i < SHMBUF_OP_INPUTS; i++) {
		if (job.in[i].tensor) {
			err = gpu_operand(&gpu, job.in[i].tensor, use, &views[i]);
			job.in[i].tensor = &views[i];
		}
	}
	if (!err)
		err = gpu_operand(&gpu, job.call->out, GPU_WRITE, &out);
	if (!err)
		err = run_kernels(&job, &gpu, &out, causes);
	if (!err && causes)
		err = gpu_wait(&gpu);
	return gpu_end(&gpu, err);
}

static unsigned causes_of(const struct job *job)
{
	const struct shmbuf_op_call *call = job->call;
	unsigned causes = job->overlaps ? SHMBUF_SLOW_OVERLAP : 0;

	for (int i = 0; i <= SHMBUF_OP_INPUTS; i++) {
		const struct shmbuf_tensor *tensor =
			i < SHMBUF_OP_INPUTS ? call->in[i].tensor : call->out;

		if (tensor && tensor->device != job->device)
			causes |= SHMBUF_SLOW_TRANSFER;
		if (tensor && tensor->codec != SHMBUF_RAW)
			causes |= SHMBUF_SLOW_DECODE;
	}
	return causes;
}

static int run_builtin(const struct shmbuf_op_call *call, unsigned *causes)
{
	bool is_new = tensor_is_unset(call->out);
	struct decoded decoded;
	struct job job;

	if (is_new && !causes && run_directly(call))
		return 0;

	int err = job_describe(&job, call);

	if (!err && is_new)
		err = job_allocate_out(&job);
	if (err)
		return err;
	if (causes)
		*causes = causes_of(&job);
	err = decode_inputs(&decoded, job.in, job.device, call->stream);
	if (!err)
		err = job.device == SHMBUF_CPU ? run_kernels(&job, NULL, call->out, causes)
					       : run_on_gpu(job, causes);
	release_decoded(&decoded);
	if (err && is_new)
		shmbuf_tensor_release(call->out);
	return err;
}

static int run_registered(const struct shmbuf_op_call *call, unsigned *causes)
{
	const struct registered_op *op = &registered[call->op - SHMBUF_OP_END];
	struct shmbuf_op_call own = *call;
	struct decoded decoded;
	int err = decode_inputs(&decoded, own.in, SHMBUF_SAME_DEVICE, call->stream);

	if (!err)
		err = op->run(&own, op->context);
	if (causes && decoded.count)
		*causes = SHMBUF_SLOW_DECODE;
	if (!err && causes && call->out->device != SHMBUF_CPU)
		err = shmbuf_cuda_stream_synchronize(call->out->device, call->stream);
	release_decoded(&decoded);
	return err;
}

int shmbuf_op_run(const struct shmbuf_op_call *call)
{
	unsigned found = 0, *causes = profile_is_on ? &found : NULL;
	int64_t start = causes ? now_ns() : 0;
	int err = op_check_call(call);

	if (!err)
		err = call->op < SHMBUF_OP_END ? run_builtin(call, causes)
					       : run_registered(call, causes);
	if (!err && causes)
		profile_record(call, found, start);
	return err;
}
