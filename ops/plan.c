#include "ops/plan.h"

#include "ops/cpu/cpu.h"
#include "ops/dtypes.h"
#include "ops/gpu/launch.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/layout.h"

#include <stdlib.h>

void plan_begin(struct plan *plan, int device, struct gpu_call *gpu, struct step_list *kept)
{
	memset(plan, 0, offsetof(struct plan, buffers));
	plan->device = device;
	plan->gpu = gpu;
	plan->kept = kept;
	plan->room_used = 0;
}

int plan_end(struct plan *plan)
{
	while (plan->buffer_count)
		shmbuf_buffer_unref(plan->buffers[--plan->buffer_count]);
	return plan->err;
}

void order_like(struct shmbuf_tensor *tensor, const struct shmbuf_tensor *like)
{
	int order[SHMBUF_MAX_RANK];
	int64_t stride = 1;
	bool in_c_order = shmbuf_tensor_is_contiguous(like);

	/* A broadcast axis says nothing about where it belongs. */
	for (int axis = 0; axis < like->rank; axis++)
		in_c_order |= !like->strides[axis] && like->shape[axis] > 1;
	if (!in_c_order)
		axes_by_stride(like, order);
	for (int i = 0; i < tensor->rank; i++) {
		int axis = in_c_order ? tensor->rank - 1 - i : order[i];

		tensor->strides[axis] = stride;
		stride *= MAX(tensor->shape[axis], 1);
	}
}

static int attach_temporary(struct plan *plan, struct shmbuf_tensor *out)
{
	uint64_t size = shmbuf_tensor_nbytes(out), cells = div_round_up(size, sizeof(union cell));

	if (plan->gpu)
		return gpu_scratch(plan->gpu, size, &out->data);
	if (!plan->kept && cells <= ARRAY_SIZE(plan->room) - plan->room_used) {
		out->data = plan->room + plan->room_used;
		plan->room_used += cells;
		return 0;
	}

	int err = tensor_attach(out, NULL, plan->device, size);

	if (!err)
		plan->buffers[plan->buffer_count++] = out->buffer;
	out->buffer = NULL;
	return err;
}

void plan_temporary(struct plan *plan, struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		    const struct shmbuf_tensor *like, unsigned axes)
{
	int64_t shape[SHMBUF_MAX_RANK];

	for (int axis = 0; axis < like->rank; axis++)
		shape[axis] = axes >> axis & 1 ? 1 : like->shape[axis];
	if (!plan->err && !(plan->err = tensor_describe(out, dtype, like->rank, shape))) {
		order_like(out, like);
		out->device = plan->device;
		plan->err = attach_temporary(plan, out);
	}
	if (plan->err)
		*out = *like;
}

static union cell constant_as(enum shmbuf_dtype work, const struct shmbuf_operand *number)
{
	if (work == SHMBUF_FLOAT32)
		return (union cell){ .single = (float)number_value(number) };
	if (work == SHMBUF_FLOAT64)
		return (union cell){ .real = number_value(number) };
	return (union cell){ .integer = number->integer };
}

/* Sets all but the walks. Returns the input with the most elements. */
static int start_step(struct step *step, const struct plan *plan, struct recipe recipe,
		      const struct shmbuf_tensor **operands, const struct shmbuf_operand *inputs)
{
	int largest = 0, count = 0;
	int64_t most = -1;

	recipe.work = work_dtype(recipe.work, plan->device);
	memset(step, 0, offsetof(struct step, kept));
	step->recipe = recipe;
	for (; count < STEP_INPUTS && operand_is_given(&inputs[count]); count++) {
		const struct shmbuf_tensor *tensor = operands[count] = inputs[count].tensor;

		if (!tensor) {
			step->constants[count] = constant_as(recipe.work, &inputs[count]);
			continue;
		}
		step->data[count] = tensor->data;
		step->dtypes[count] = tensor->dtype;
		if (recipe.fold && shmbuf_tensor_count(tensor) > most) {
			most = shmbuf_tensor_count(tensor);
			largest = count;
		}
	}
	step->inputs = count;
	step->data[STEP_OUT] = operands[STEP_OUT]->data;
	step->dtypes[STEP_OUT] = operands[STEP_OUT]->dtype;
	return largest;
}

static int64_t finest_step(const struct walk *walk, int operand)
{
	int64_t step = llabs(walk->axes[walk_finest_axis(walk, operand)].strides[operand]);

	return step ? step : INT64_MAX;
}

static unsigned causes_of(const struct step *step)
{
	const struct walk *kept = &step->kept, *reduced = &step->reduced;
	bool folds = step->recipe.fold;
	unsigned causes = folds && reduced->rank > 1 ? SHMBUF_SLOW_SCATTERED : 0, finest_axes = 0;

	for (int i = 0; i < WALK_OPERANDS - folds; i++) {
		int64_t across = finest_step(kept, i),
			along = folds ? finest_step(reduced, i) : INT64_MAX;
		const struct walk *walk = along < across ? reduced : kept;
		bool is_broadcast = false;

		if (MIN(across, along) == INT64_MAX)
			continue;
		if (MIN(across, along) > element_size(step->dtypes[i]))
			causes |= SHMBUF_SLOW_STRIDED;
		for (int axis = 0; axis < kept->rank; axis++)
			is_broadcast |= !kept->axes[axis].strides[i] && kept->axes[axis].size > 1;
		for (int axis = 0; folds && axis < reduced->rank; axis++)
			is_broadcast |=
				!reduced->axes[axis].strides[i] && reduced->axes[axis].size > 1;
		if (!is_broadcast)
			finest_axes |= 1U << (walk_finest_axis(walk, i) +
					      (walk == reduced) * SHMBUF_MAX_RANK);
	}
	return finest_axes & (finest_axes - 1) ? causes | SHMBUF_SLOW_MIXED_ORDERS : causes;
}

static int keep(struct step_list *list, const struct step *step)
{
	if (list->count == list->capacity) {
		size_t capacity = MAX(2 * list->capacity, 16);
		struct step *steps = reallocarray(list->steps, capacity, sizeof(*steps));

		if (!steps)
			return fail_alloc();
		list->steps = steps;
		list->capacity = capacity;
	}
	list->steps[list->count++] = *step;
	return 0;
}

struct running {
	const struct step *step;
	int err;
};

static void run_step(void *context, size_t index)
{
	struct running *running = context;

	(void)index;
	running->err = cpu_run(running->step);
}

static void emit(struct plan *plan, struct step *step)
{
	if (!step->kept.count)
		return;
	if (plan->explains)
		plan->causes |= causes_of(step);
	step->is_flat = plan->device == SHMBUF_CPU && cpu_step_is_flat(step);
	if (plan->has_steps || !step->is_flat)
		plan->only_step = NULL;
	else if (plan->only_step)
		flat_step_assign(plan->only_step, step);
	plan->has_steps = true;
	if (plan->kept) {
		plan->err = keep(plan->kept, step);
	} else if (plan->gpu) {
		plan->err = gpu_run_step(plan->gpu, step);
	} else {
		struct running running = { step };

		parallel_for(1, run_step, &running);
		plan->err = running.err;
	}
}

void plan_map(struct plan *plan, enum formula formula, enum shmbuf_dtype dtype,
	      const struct shmbuf_tensor *out, const step_inputs inputs)
{
	const struct shmbuf_tensor *operands[WALK_OPERANDS] = { [STEP_OUT] = out };
	struct step step;

	if (plan->err)
		return;
	start_step(&step, plan, (struct recipe){ formula, dtype }, operands, inputs);
	walk_plan(&step.kept, out, ~0U, operands, WALK_OPERANDS, STEP_OUT);
	step.reduced.count = 1;
	step.reduced.rank = 0;
	emit(plan, &step);
}

void plan_copy(struct plan *plan, const struct shmbuf_tensor *out, const struct shmbuf_tensor *in)
{
	plan_map(plan, F_COPY, in->dtype, out, INPUTS({ in }));
}

void plan_fill(struct plan *plan, const struct shmbuf_tensor *out, struct shmbuf_operand value)
{
	plan_map(plan, F_COPY, out->dtype, out, INPUTS(value));
}

void plan_fold(struct plan *plan, struct recipe recipe, const struct shmbuf_tensor *out,
	       const struct shmbuf_tensor *domain, unsigned axes, const step_inputs inputs)
{
	const struct shmbuf_tensor *operands[WALK_OPERANDS] = { [STEP_OUT] = out };
	struct step step;

	if (plan->err)
		return;

	int key = start_step(&step, plan, recipe, operands, inputs);

	walk_plan(&step.kept, domain, ~axes, operands, WALK_OPERANDS, key);
	walk_plan(&step.reduced, domain, axes, operands, WALK_OPERANDS,
		  fold_is_index(recipe.fold) ? WALK_IN_ORDER : key);
	emit(plan, &step);
}
