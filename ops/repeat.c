#include "ops/repeat.h"

#include "ops/cpu/cpu.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/tensor/layout.h"
#include "shmbuf/tensor/tensor.h"

#include <stdatomic.h>

struct remembered {
	_Alignas(CACHE_LINE) atomic_flag busy; /* a thread that finds it so plans for itself */
	struct shmbuf_op_call call;	       /* what it points to is gone */
	int axes[SHMBUF_MAX_RANK];
	struct shmbuf_tensor input, result; /* only their layouts */
	uint64_t result_size;
	struct step step;
};

static struct remembered last_calls[SHMBUF_OP_END];

static struct remembered *take(int op)
{
	struct remembered *last = &last_calls[op];

	return atomic_flag_test_and_set_explicit(&last->busy, memory_order_acquire) ? NULL : last;
}

static void give_back(struct remembered *last)
{
	atomic_flag_clear_explicit(&last->busy, memory_order_release);
}

bool call_may_repeat(const struct shmbuf_op_call *call)
{
	const struct shmbuf_tensor *input = call->in[0].tensor;

	for (int i = 1; i < SHMBUF_OP_INPUTS; i++)
		if (call->in[i].tensor)
			return false;
	return input && input->device == SHMBUF_CPU && input->codec == SHMBUF_RAW &&
	       tensor_is_unset(call->out) && !call->pool && !call->window &&
	       (!call->axes || (unsigned)call->axis_count <= SHMBUF_MAX_RANK);
}

static void copy_layout(struct shmbuf_tensor *to, const struct shmbuf_tensor *from)
{
	memset(to, 0, offsetof(struct shmbuf_tensor, shape));
	to->dtype = from->dtype;
	to->rank = from->rank;
	for (int axis = 0; axis < from->rank; axis++) {
		to->shape[axis] = from->shape[axis];
		to->strides[axis] = from->strides[axis];
	}
}

void remember_call(const struct shmbuf_op_call *call, const struct step *step)
{
	if (step->data[0] != call->in[0].tensor->data || step->data[STEP_OUT] != call->out->data)
		return;
	for (int i = 1; i < step->inputs; i++)
		if (step->data[i])
			return;

	struct remembered *last = take(call->op);

	if (!last)
		return;
	last->call = *call;
	for (int i = 0; call->axes && i < call->axis_count; i++)
		last->axes[i] = call->axes[i];
	copy_layout(&last->input, call->in[0].tensor);
	copy_layout(&last->result, call->out);
	last->result_size = shmbuf_tensor_nbytes(call->out);
	flat_step_assign(&last->step, step);
	give_back(last);
}

static bool is_alike(const struct remembered *last, const struct shmbuf_op_call *call)
{
	const struct shmbuf_op_call *old = &last->call;
	const struct shmbuf_tensor *input = call->in[0].tensor;
	bool alike = old->op == call->op && old->dtype == call->dtype &&
		     !old->axes == !call->axes && old->axis_count == call->axis_count &&
		     old->keepdims == call->keepdims && old->all_pairs == call->all_pairs &&
		     old->condition == call->condition && last->input.dtype == input->dtype &&
		     last->input.rank == input->rank;

	for (int i = 1; alike && i < SHMBUF_OP_INPUTS; i++)
		alike = old->in[i].kind == call->in[i].kind &&
			(!old->in[i].kind || old->in[i].integer == call->in[i].integer);
	for (int i = 0; alike && call->axes && i < call->axis_count; i++)
		alike = last->axes[i] == call->axes[i];
	for (int axis = 0; alike && axis < input->rank; axis++)
		alike = last->input.shape[axis] == input->shape[axis] &&
			last->input.strides[axis] == input->strides[axis];
	return alike;
}

static void run_step(void *step, size_t index)
{
	(void)index;
	cpu_run_flat(step);
}

bool repeat_call(const struct shmbuf_op_call *call)
{
	struct remembered *last = take(call->op);

	if (!last)
		return false;

	bool repeats = is_alike(last, call) && !shmbuf_tensor_check(call->in[0].tensor);

	if (repeats) {
		copy_layout(call->out, &last->result);
		repeats = !tensor_attach(call->out, NULL, SHMBUF_CPU, last->result_size);
	}
	if (repeats) {
		last->step.data[0] = call->in[0].tensor->data;
		last->step.data[STEP_OUT] = call->out->data;
		parallel_for(1, run_step, &last->step);
	}
	give_back(last);
	return repeats;
}
