/* Running a kernel on the CPU: a small, contiguous one straight in its loop, and others by kind. */
#include "ops/cpu/cpu.h"
#include "shmbuf/base/threads.h"

#define MOST_ROWS STRIP /* of a reduction */

static bool is_run_of(const struct kernel *kernel, const struct walk *walk, int operand,
		      enum shmbuf_dtype dtype)
{
	return is_stored_as(kernel->dtypes[operand], dtype) &&
	       (walk->count == 1 || walk->axes[0].strides[operand] == element_size(dtype));
}

bool cpu_kernel_is_flat(const struct kernel *kernel)
{
	const struct kernel_args *args = &kernel->args;
	const struct walk *walk = args->reduce ? &kernel->reduced : &kernel->kept;

	if (args->along_rows || walk->rank > 1 || !walk->count || walk->count > TASK)
		return false;
	for (int i = 0; i < kernel->inputs; i++)
		if (kernel->data[i] ? !is_run_of(kernel, walk, i, args->work) : args->reduce)
			return false;
	if (!args->reduce)
		return is_run_of(kernel, walk, KERNEL_OUT, term_dtype(args));
	return kernel->kept.rank == 1 && kernel->kept.count <= MOST_ROWS &&
	       kernel->kept.count * walk->count <= TASK && fused_loop(args) && !args->sets_flag &&
	       args->work >= SHMBUF_FLOAT32 &&
	       kernel->dtypes[KERNEL_OUT] ==
		       (reduce_is_index(args->reduce) ? SHMBUF_INT64 : args->work);
}

static void reduce_flat(const struct kernel *kernel)
{
	const struct kernel_args *args = &kernel->args;
	const int64_t *strides = kernel->kept.axes[0].strides;
	union scalar accs[MOST_ROWS];
	int64_t indices[MOST_ROWS];
	struct reduce_block rows = { .accs = accs,
				     .indices = indices,
				     .width = kernel->reduced.count,
				     .height = kernel->kept.count,
				     .x = kernel->data[0],
				     .y = kernel->data[kernel->inputs - 1],
				     .x_row_stride = strides[0],
				     .y_row_stride = strides[kernel->inputs - 1] };

	for (int64_t i = 0; i < rows.height; i++) {
		accs[i] = reduce_identity(args->reduce, SHMBUF_FLOAT64);
		indices[i] = 0;
	}
	(*ISA_SELECT(reduce_loops))[args->work]->rows[fused_loop(args)](&rows);
	for (int64_t i = 0; i < rows.height; i++) {
		char *out = kernel->data[KERNEL_OUT] + i * strides[KERNEL_OUT];
		double result = reduce_finish(args, accs[i].real);

		if (reduce_is_index(args->reduce))
			memcpy(out, &indices[i], sizeof(indices[i]));
		else if (args->work == SHMBUF_FLOAT32)
			memcpy(out, &(float){ (float)result }, sizeof(float));
		else
			memcpy(out, &result, sizeof(result));
	}
}

static void map_flat(const struct kernel *kernel)
{
	const struct kernel_args *args = &kernel->args;
	const struct map_loops *loops = (*ISA_SELECT(map_loops))[args->work];
	union scalar strips[KERNEL_INPUTS][STRIP];
	struct loop_input loop_inputs[KERNEL_INPUTS];

	for (int i = 0; i < kernel->inputs; i++) {
		loop_inputs[i] = (struct loop_input){ kernel->data[i], INPUT_IS_RUN };
		if (!kernel->data[i]) {
			loops->splat(strips[i], &kernel->constants[i]);
			loop_inputs[i] = (struct loop_input){ (const char *)strips[i], 0 };
		}
	}
	if (kernel->kept.count % STRIP == 0)
		loops->formulas[args->formula](kernel->data[KERNEL_OUT], loop_inputs,
					       kernel->kept.count);
	else
		map_with_tail(loops->formulas[args->formula], kernel->data[KERNEL_OUT],
			      element_size(term_dtype(args)), loop_inputs, kernel->inputs,
			      element_size(args->work), kernel->kept.count);
}

int cpu_run(const struct kernel *kernel)
{
	if (kernel->is_flat && kernel->args.reduce)
		reduce_flat(kernel);
	else if (kernel->is_flat)
		map_flat(kernel);
	else if (kernel->args.reduce)
		return cpu_reduce(kernel);
	else if (kernel->args.along_rows)
		cpu_softmax_rows(kernel);
	else
		cpu_map(kernel);
	return 0;
}

struct sequence {
	const struct kernel *kernels;
	size_t count;
	int err;
};

static void run_sequence(void *context, size_t task)
{
	struct sequence *sequence = context;

	(void)task;
	for (size_t i = 0; !sequence->err && i < sequence->count; i++)
		sequence->err = cpu_run(&sequence->kernels[i]);
}

int cpu_run_all(const struct kernel *kernels, size_t count)
{
	struct sequence sequence = { kernels, count };

	parallel_for(1, run_sequence, &sequence);
	return sequence.err;
}
