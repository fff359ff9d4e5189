/* Running one call: its output, its encoded inputs, and the device where its steps go. */
#include "ops/job.h"
#include "ops/profile.h"
#include "ops/registry.h"
#include "ops/repeat.h"
#include "shmbuf/base/deadline.h"

#include <shmbuf/codec.h>

struct decoded {
	int count;
	struct shmbuf_tensor tensors[SHMBUF_OP_INPUTS];
};

/* A payload moves to `device` before it is decoded. With SHMBUF_SAME_DEVICE it stays. */
static int decode_inputs(struct decoded *decoded, struct shmbuf_operand *inputs, int device,
			 shmbuf_stream stream)
{
	decoded->count = 0;
	for (int i = 0; i < SHMBUF_OP_INPUTS; i++) {
		struct shmbuf_tensor *raw = &decoded->tensors[decoded->count];
		struct shmbuf_pool *pool = NULL;
		int err = 0;

		if (!inputs[i].tensor || inputs[i].tensor->codec == SHMBUF_RAW)
			continue;
		*raw = (struct shmbuf_tensor){ 0 };
		if (device != SHMBUF_SAME_DEVICE)
			err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device },
						  &pool);
		if (err || (err = shmbuf_decode(raw, inputs[i].tensor, pool, stream)))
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
static int run_steps(struct job *job, struct gpu_call *gpu, const struct shmbuf_tensor *out,
		     unsigned *causes)
{
	struct plan plan;

	plan_begin(&plan, job->device, gpu, NULL);
	plan.explains = causes;
	job_lower(job, &plan, out);
	if (causes)
		*causes |= plan.causes;
	return plan_end(&plan);
}

static int run_and_remember(struct job *job)
{
	struct step step;
	struct plan plan;

	plan_begin(&plan, SHMBUF_CPU, NULL, NULL);
	plan.only_step = &step;
	job_lower(job, &plan, job->call->out);
	if (!plan.err && plan.has_steps && plan.only_step)
		remember_call(job->call, &step);
	return plan_end(&plan);
}

static int run_on_gpu(struct job job, unsigned *causes)
{
	/* Other operations may read an element many times, which is slow from afar. */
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
	if (!err && !(err = gpu_operand(&gpu, job.call->out, GPU_WRITE, &out)))
		err = run_steps(&job, &gpu, &out, causes);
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
	bool is_new = tensor_is_unset(call->out), may_repeat = !causes && call_may_repeat(call);
	struct decoded decoded;
	struct job job;

	if (may_repeat && repeat_call(call))
		return 0;

	int err = job_describe(&job, call);

	if (err || (is_new && (err = job_allocate_out(&job))))
		return err;
	if (causes)
		*causes = causes_of(&job);
	if (!(err = decode_inputs(&decoded, job.in, job.device, call->stream)))
		err = may_repeat		 ? run_and_remember(&job)
		      : job.device == SHMBUF_CPU ? run_steps(&job, NULL, call->out, causes)
						 : run_on_gpu(job, causes);
	release_decoded(&decoded);
	if (err && is_new)
		shmbuf_tensor_release(call->out);
	return err;
}

static int run_registered(const struct shmbuf_op_call *call, unsigned *causes)
{
	const struct registered_op *op = registered_op(call->op);
	struct shmbuf_op_call own = *call;
	struct decoded decoded;
	int err = tensor_is_unset(call->out) ? 0 : tensor_check_writable(call->out);

	for (int i = 0; !err && i < SHMBUF_OP_INPUTS; i++)
		if (call->in[i].tensor)
			err = shmbuf_tensor_check(call->in[i].tensor);
	if (err)
		return fail_within(err, "%s", op->name);
	if (!(err = decode_inputs(&decoded, own.in, SHMBUF_SAME_DEVICE, call->stream)))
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
