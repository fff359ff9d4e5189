/*
 * A batch keeps every call, and the kernels of those that are small and need no staging. Neighbours
 * of that kind form a group, which is one loop on the CPU, and one launch on a GPU.
 */
#include "cudadrv/memory/memory.h"
#include "ops/cpu/cpu.h"
#include "ops/gpu/gpu.h"
#include "ops/job.h"
#include "ops/run.h"

#include <stdlib.h>

/* Past this many elements, planning is a small part of a call, and one GPU block is too few. */
#define SMALL_CALL 32768

/* Bounds the cost of comparing each new call with all the others of its launch. */
#define CALLS_IN_A_LAUNCH 2048

struct held_call {
	struct held_call *next;
	struct shmbuf_op_call call;
	struct shmbuf_tensor out, inputs[SHMBUF_OP_INPUTS];
	int axes[SHMBUF_MAX_RANK];
	struct shmbuf_window window;
	size_t kernel_count;
	int temporary_count;
	struct shmbuf_buffer *temporaries[PLAN_TEMPORARIES];
};

struct group {
	struct group *next;
	struct held_call *first, *last;
	size_t call_count;
	bool is_planned;
	int device;
	struct kernel_list list;
	struct shmbuf_tensor table; /* on the GPU: the kernels, and each call's first one */
};

struct shmbuf_batch {
	struct group *first, *last;
};

int shmbuf_batch_create(struct shmbuf_batch **out)
{
	*out = calloc(1, sizeof(**out));
	return *out ? 0 : fail_alloc();
}

static void free_call(struct held_call *held)
{
	for (int i = 0; i < SHMBUF_OP_INPUTS; i++)
		shmbuf_tensor_release(&held->inputs[i]);
	while (held->temporary_count)
		shmbuf_buffer_unref(held->temporaries[--held->temporary_count]);
	shmbuf_tensor_release(&held->out);
	free(held);
}

static void free_group(struct group *group)
{
	for (struct held_call *held = group->first, *next; held; held = next) {
		next = held->next;
		free_call(held);
	}
	shmbuf_tensor_release(&group->table);
	free(group->list.kernels);
	free(group);
}

void shmbuf_batch_destroy(struct shmbuf_batch *batch)
{
	for (struct group *group = batch ? batch->first : NULL, *next; group; group = next) {
		next = group->next;
		free_group(group);
	}
	free(batch);
}

static void hold(struct held_call *held, const struct shmbuf_op_call *call)
{
	held->call = *call;
	shmbuf_tensor_share(&held->out, call->out);
	held->call.out = &held->out;
	for (int i = 0; i < SHMBUF_OP_INPUTS; i++) {
		if (call->in[i].tensor) {
			shmbuf_tensor_share(&held->inputs[i], call->in[i].tensor);
			held->call.in[i].tensor = &held->inputs[i];
		}
	}
	if (call->axes)
		held->call.axes = memcpy(held->axes, call->axes, call->axis_count * sizeof(int));
	if (call->window)
		held->call.window = memcpy(&held->window, call->window, sizeof(held->window));
}

/* Whether a kernel on `device` can use the tensor where it lies. */
static bool is_resident(const struct shmbuf_tensor *tensor, int device)
{
	return !tensor || (tensor->codec == SHMBUF_RAW && tensor->device == device &&
			   (uintptr_t)tensor->data % element_size(tensor->dtype) == 0);
}

static bool can_plan(const struct job *job)
{
	for (int i = 0; i < SHMBUF_OP_INPUTS; i++)
		if (!is_resident(job->in[i].tensor, job->device))
			return false;
	return is_resident(job->call->out, job->device) &&
	       shmbuf_tensor_count(&job->domain) <= SMALL_CALL;
}

static bool writes_what_it_uses(const struct held_call *writer, const struct held_call *user)
{
	for (int i = 0; i < SHMBUF_OP_INPUTS; i++)
		if (user->call.in[i].tensor && tensors_may_overlap(&writer->out, &user->inputs[i]))
			return true;
	return tensors_may_overlap(&writer->out, &user->out);
}

/* The calls of one launch run in any order. */
static bool may_join(const struct group *group, const struct held_call *held, int device)
{
	if (!group || !group->is_planned || group->device != device)
		return false;
	if (device == SHMBUF_CPU)
		return true;
	for (const struct held_call *other = group->first; other; other = other->next)
		if (writes_what_it_uses(other, held) || writes_what_it_uses(held, other))
			return false;
	return group->call_count < CALLS_IN_A_LAUNCH;
}

static int plan_call(struct group *group, struct held_call *held, struct job *job)
{
	size_t before = group->list.count;
	struct plan plan;

	plan_begin(&plan, job->device, NULL, &group->list);
	job_lower(job, &plan, &held->out);
	if (plan.err) {
		group->list.count = before;
		return plan_end(&plan);
	}
	held->kernel_count = group->list.count - before;
	held->temporary_count = plan.buffer_count;
	memcpy(held->temporaries, plan.buffers, plan.buffer_count * sizeof(plan.buffers[0]));
	shmbuf_tensor_release(&group->table);
	return 0;
}

/* `job` is NULL for a call that is not planned. */
static int append(struct shmbuf_batch *batch, struct held_call *held, struct job *job)
{
	bool joins = job && may_join(batch->last, held, job->device);
	struct group *group = joins ? batch->last : calloc(1, sizeof(*group));

	if (!group)
		return fail_alloc();

	int err = job ? plan_call(group, held, job) : 0;

	if (err) {
		if (!joins)
			free_group(group);
		return err;
	}
	if (!joins) {
		group->is_planned = job;
		group->device = job ? job->device : SHMBUF_CPU;
		*(batch->last ? &batch->last->next : &batch->first) = group;
		batch->last = group;
	}
	*(group->last ? &group->last->next : &group->first) = held;
	group->last = held;
	group->call_count++;
	return 0;
}

int shmbuf_batch_add(struct shmbuf_batch *batch, const struct shmbuf_op_call *call)
{
	struct job job;
	int err = op_check_call(call);

	if (err)
		return err;

	bool is_builtin = call->op < SHMBUF_OP_END, is_new = tensor_is_unset(call->out);

	if (call->axes && (call->axis_count < 0 || call->axis_count > SHMBUF_MAX_RANK))
		return fail(EINVAL, "a call cannot have %d axes", call->axis_count);
	if (!is_builtin && is_new)
		return fail(EINVAL, "%s: in a batch, a registered operation needs its output",
			    shmbuf_op_name(call->op));
	if (is_builtin)
		err = job_describe(&job, call);
	if (!err && is_new)
		err = job_allocate_out(&job);
	if (err)
		return err;

	struct held_call *held = calloc(1, sizeof(*held));

	if (held)
		hold(held, call);
	err = held ? append(batch, held, is_builtin && can_plan(&job) ? &job : NULL) : fail_alloc();
	if (err && held)
		free_call(held);
	if (err && is_new)
		shmbuf_tensor_release(call->out);
	return err;
}

/* Waits for the upload, since a later run may be on another stream. */
static int upload(struct group *group, struct gpu_call *gpu)
{
	size_t kernels_size = group->list.count * sizeof(struct kernel),
	       size = (group->call_count + 1) * sizeof(uint32_t);
	uint32_t *starts = calloc(1, size), *start = starts;
	struct shmbuf_tensor *table = &group->table;

	if (!starts)
		return fail_alloc();
	for (const struct held_call *held = group->first; held; held = held->next, start++)
		start[1] = start[0] + held->kernel_count;

	int err = tensor_describe(table, SHMBUF_UINT8, 1,
				  &(int64_t){ (int64_t)(kernels_size + size) });

	if (!err)
		err = tensor_attach(table, NULL, group->device, kernels_size + size);
	if (!err)
		err = gpu_copy(gpu, table->data, group->list.kernels, kernels_size);
	if (!err)
		err = gpu_copy(gpu, (char *)table->data + kernels_size, starts, size);

	int wait_err = gpu_wait(gpu);

	if (err || wait_err)
		shmbuf_tensor_release(table);
	free(starts);
	return err ? err : wait_err;
}

static int run_on_gpu(struct group *group, shmbuf_stream stream)
{
	struct gpu_call gpu;
	int err = gpu_begin(&gpu, group->device, stream);

	if (err)
		return err;
	if (tensor_is_unset(&group->table))
		err = upload(group, &gpu);
	if (!err) {
		const struct kernel *kernels = group->table.data;

		err = gpu_run_calls(&gpu, kernels, (const uint32_t *)(kernels + group->list.count),
				    group->call_count);
	}
	return gpu_end(&gpu, err);
}

/* A tensor can get a mirror at any time, and must then be brought up to date before each call. */
static bool has_mirrors(const struct group *group)
{
	bool found = false;

	for (const struct held_call *held = live_mirrors ? group->first : NULL; held;
	     held = held->next) {
		found |= tensor_has_mirror(&held->out);
		for (int i = 0; i < SHMBUF_OP_INPUTS; i++)
			found |= tensor_has_mirror(&held->inputs[i]);
	}
	return found;
}

static int run_group(struct group *group, shmbuf_stream stream)
{
	int err = 0;

	if (!group->is_planned || profile_is_on || has_mirrors(group)) {
		for (struct held_call *held = group->first; !err && held; held = held->next) {
			held->call.stream = stream;
			err = shmbuf_op_run(&held->call);
		}
		return err;
	}
	if (group->device != SHMBUF_CPU)
		return run_on_gpu(group, stream);
	return cpu_run_all(group->list.kernels, group->list.count);
}

int shmbuf_batch_run(struct shmbuf_batch *batch, shmbuf_stream stream)
{
	int err = 0;

	for (struct group *group = batch->first; !err && group; group = group->next)
		err = run_group(group, stream);
	return err;
}
