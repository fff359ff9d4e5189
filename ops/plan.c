/* Turning a formula and its operands into a kernel, and running or recording that. */
#include "ops/plan.h"

#include "ops/cpu/cpu.h"
#include "ops/dtypes.h"
#include "ops/gpu/gpu.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/layout.h"

#include <stdlib.h>

void plan_begin(struct plan *plan, int device, struct gpu_call *gpu, struct kernel_list *recorded)
{
	memset(plan, 0, offsetof(struct plan, buffers));
	plan->device = device;
	plan->gpu = gpu;
	plan->recorded = recorded;
	plan->small_space_used = 0;
}

int plan_end(struct plan *plan)
{
	while (plan->buffer_count)
		shmbuf_buffer_unref(plan->buffers[--plan->buffer_count]);
	return plan->err;
}

int64_t describe_like(struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		      const struct shmbuf_tensor *like, unsigned axes)
{
	int64_t shape[SHMBUF_MAX_RANK];
	bool descends = true;

	shape[0] = 0; /* unused at rank 0, which GCC cannot tell */
	for (int axis = 0; axis < like->rank; axis++) {
		shape[axis] = axes >> axis & 1 ? 1 : like->shape[axis];
		descends &= !axis || llabs(like->strides[axis - 1]) >= llabs(like->strides[axis]);
	}

	int64_t bytes = tensor_describe_sized(out, dtype, like->rank, shape);

	if (bytes >= 0 && !descends)
		order_like(out, like);
	return bytes;
}

static int attach_temporary(struct plan *plan, struct shmbuf_tensor *out, uint64_t size)
{
	uint64_t words = div_round_up(size, sizeof(union scalar));

	if (plan->gpu)
		return gpu_scratch(plan->gpu, size, &out->data);
	if (!plan->recorded && words <= ARRAY_SIZE(plan->small_space) - plan->small_space_used) {
		out->data = plan->small_space + plan->small_space_used;
		plan->small_space_used += words;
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
	int64_t size = plan->err ? plan->err : describe_like(out, dtype, like, axes);

	out->device = plan->device;
	plan->err = size < 0 ? (int)size : attach_temporary(plan, out, size);
	if (plan->err)
		*out = *like;
}

union scalar constant_as(enum shmbuf_dtype work, const struct shmbuf_operand *number)
{
	if (work == SHMBUF_FLOAT32)
		return (union scalar){ .single = (float)number_value(number) };
	if (work == SHMBUF_FLOAT64)
		return (union scalar){ .real = number_value(number) };
	return (union scalar){ .integer = number->integer };
}

/* Sets all but the walks. Returns the input with the most elements. */
static int start_kernel(struct kernel *kernel, const struct plan *plan, struct kernel_args args,
			const struct shmbuf_tensor **operands, const struct shmbuf_operand *inputs)
{
	int largest = 0, count = 0;
	int64_t most = -1;

	args.work = work_dtype(args.work, plan->device);
	/* The terms of a reduction, such as magnitudes and products, need more bits. */
	if (args.reduce && args.formula != F_COPY && !formula_is_test(args.formula) &&
	    (args.work == SHMBUF_INT8 || args.work == SHMBUF_INT16))
		args.work = SHMBUF_INT32;
	memset(kernel, 0, offsetof(struct kernel, kept));
	kernel->args = args;
	for (; count < KERNEL_INPUTS && operand_is_given(&inputs[count]); count++) {
		const struct shmbuf_tensor *tensor = operands[count] = inputs[count].tensor;

		if (!tensor) {
			kernel->constants[count] = constant_as(args.work, &inputs[count]);
			continue;
		}
		kernel->data[count] = tensor->data;
		kernel->dtypes[count] = tensor->dtype;
		if (args.reduce && inputs[1].tensor && shmbuf_tensor_count(tensor) > most) {
			most = shmbuf_tensor_count(tensor);
			largest = count;
		}
	}
	kernel->inputs = count;
	kernel->data[KERNEL_OUT] = operands[KERNEL_OUT]->data;
	kernel->dtypes[KERNEL_OUT] = operands[KERNEL_OUT]->dtype;
	return largest;
}

static int64_t finest_stride(const struct walk *walk, int operand)
{
	int64_t stride = llabs(walk->axes[walk_finest_axis(walk, operand)].strides[operand]);

	return stride ? stride : INT64_MAX;
}

static unsigned causes_of(const struct kernel *kernel)
{
	const struct walk *kept = &kernel->kept, *reduced = &kernel->reduced;
	bool reduces = kernel->args.reduce;
	unsigned causes = reduces && reduced->rank > 1 ? SHMBUF_SLOW_SCATTERED : 0, finest_axes = 0;

	for (int i = 0; i < WALK_OPERANDS - reduces; i++) {
		int64_t across = finest_stride(kept, i),
			along = reduces ? finest_stride(reduced, i) : INT64_MAX;
		const struct walk *walk = along < across ? reduced : kept;
		bool is_broadcast = false;

		if (MIN(across, along) == INT64_MAX)
			continue;
		if (MIN(across, along) > element_size(kernel->dtypes[i]))
			causes |= SHMBUF_SLOW_STRIDED;
		for (int axis = 0; axis < kept->rank; axis++)
			is_broadcast |= !kept->axes[axis].strides[i] && kept->axes[axis].size > 1;
		for (int axis = 0; reduces && axis < reduced->rank; axis++)
			is_broadcast |=
				!reduced->axes[axis].strides[i] && reduced->axes[axis].size > 1;
		if (!is_broadcast)
			finest_axes |= 1U << (walk_finest_axis(walk, i) +
					      (walk == reduced) * SHMBUF_MAX_RANK);
	}
	return finest_axes & (finest_axes - 1) ? causes | SHMBUF_SLOW_MIXED_ORDERS : causes;
}

static int record(struct kernel_list *list, const struct kernel *kernel)
{
	if (list->count == list->capacity) {
		size_t capacity = MAX(2 * list->capacity, 16);
		struct kernel *kernels = reallocarray(list->kernels, capacity, sizeof(*kernels));

		if (!kernels)
			return fail_alloc();
		list->kernels = kernels;
		list->capacity = capacity;
	}
	list->kernels[list->count++] = *kernel;
	return 0;
}

static void emit(struct plan *plan, struct kernel *kernel)
{
	if (!kernel->kept.count)
		return;
	if (plan->finds_causes)
		plan->causes |= causes_of(kernel);
	kernel->is_flat = plan->device == SHMBUF_CPU && cpu_kernel_is_flat(kernel);
	if (plan->recorded)
		plan->err = record(plan->recorded, kernel);
	else
		plan->err = plan->gpu ? gpu_run_kernel(plan->gpu, kernel) : cpu_run_all(kernel, 1);
}

void plan_map(struct plan *plan, enum formula formula, enum shmbuf_dtype dtype,
	      const struct shmbuf_tensor *out, const kernel_inputs inputs)
{
	const struct shmbuf_tensor *operands[WALK_OPERANDS] = { [KERNEL_OUT] = out };
	struct kernel kernel;

	if (plan->err)
		return;
	start_kernel(&kernel, plan, (struct kernel_args){ formula, dtype }, operands, inputs);
	walk_plan(&kernel.kept, out, ~0U, operands, WALK_OPERANDS, KERNEL_OUT);
	kernel.reduced.count = 1;
	kernel.reduced.rank = 0;
	emit(plan, &kernel);
}

void plan_copy(struct plan *plan, const struct shmbuf_tensor *out, const struct shmbuf_tensor *in)
{
	plan_map(plan, F_COPY, in->dtype, out, INPUTS({ in }));
}

void plan_fill(struct plan *plan, const struct shmbuf_tensor *out, struct shmbuf_operand value)
{
	plan_map(plan, F_COPY, out->dtype, out, INPUTS(value));
}

void plan_reduce(struct plan *plan, struct kernel_args args, const struct shmbuf_tensor *out,
		 const struct shmbuf_tensor *domain, unsigned axes, const kernel_inputs inputs)
{
	const struct shmbuf_tensor *operands[WALK_OPERANDS] = { [KERNEL_OUT] = out };
	struct kernel kernel;

	if (plan->err)
		return;

	int key = start_kernel(&kernel, plan, args, operands, inputs);

	walk_plan(&kernel.kept, domain, ~axes, operands, WALK_OPERANDS, key);
	walk_plan(&kernel.reduced, domain, axes, operands, WALK_OPERANDS,
		  reduce_is_index(args.reduce) ? WALK_IN_ORDER : key);
	emit(plan, &kernel);
}
