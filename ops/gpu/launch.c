#include "ops/gpu/launch.h"

#include "ops/gpu/args.h"
#include "shmbuf/base/util.h"

/* Several times what a multiprocessor holds at once, so that none runs dry at the end. */
#define BLOCKS_PER_MULTIPROCESSOR 16

/* A thread takes at least this many quads before the reduced axes are shared among blocks. */
#define FEWEST_QUADS 8

static bool input_is_dense(const struct step *step, const struct walk *row, int input)
{
	enum shmbuf_dtype dtype = step->dtypes[input];
	int64_t size = element_size(dtype);
	uint64_t starts = (uintptr_t)step->data[input];

	for (int axis = 0; step->recipe.fold && axis < step->kept.rank; axis++)
		starts |= step->kept.axes[axis].size > 1 ? step->kept.axes[axis].strides[input] : 0;
	return (dtype == SHMBUF_FLOAT32 || dtype == SHMBUF_FLOAT16 || dtype == SHMBUF_BFLOAT16) &&
	       row->axes[0].strides[input] == size && starts % (QUAD * size) == 0;
}

/* Whether a map, or each output of a fold, reads one run of whole, aligned quads of floats. */
static bool is_dense(const struct step *step)
{
	const struct walk *row = step->recipe.fold ? &step->reduced : &step->kept;

	if (step->recipe.work != SHMBUF_FLOAT32 || row->rank != 1 || row->axes[0].size % QUAD)
		return false;
	for (int i = 0; i < step->inputs; i++)
		if (step->data[i] && (i >= DENSE_INPUTS || !input_is_dense(step, row, i)))
			return false;
	return true;
}

static int launch(struct gpu_call *call, const struct step_args *args, uint64_t items,
		  uint64_t per_block)
{
	unsigned blocks = gpu_grid(call, items, per_block);
	bool reduces = args->step.recipe.fold;

	if (is_dense(&args->step))
		return (reduces ? launch_dense_fold : launch_dense_map)(call, blocks, 0, *args);
	if (args->step.recipe.work == SHMBUF_FLOAT32)
		return (reduces ? launch_fold_floats : launch_map_floats)(call, blocks, 0, *args);
	return launch_any_steps(call, blocks, 0, *args);
}

static int launch_fold(struct gpu_call *call, struct step_args *args)
{
	const struct step *step = &args->step;
	struct sharing *sharing = &args->sharing;
	uint64_t outputs = step->kept.count,
		 blocks = div_round_up(outputs, STEP_THREADS / sharing->lanes);
	uint64_t parts = MIN(call->multiprocessors * BLOCKS_PER_MULTIPROCESSOR / blocks,
			     quads_in(&step->reduced) / (sharing->lanes * FEWEST_QUADS));
	void *partials;

	if (parts <= 1)
		return launch(call, args, blocks, 1);

	int err = gpu_scratch(call, outputs * parts * sizeof(struct gathered), &partials);

	if (err)
		return err;
	sharing->parts = parts;
	sharing->partials = partials;
	if ((err = launch(call, args, blocks * parts, 1)))
		return err;
	sharing->joins = true;
	sharing->by_columns = false;
	sharing->lanes = power_of_two_for(parts, STEP_THREADS);
	return launch(call, args, outputs, STEP_THREADS / sharing->lanes);
}

int gpu_run_step(struct gpu_call *call, const struct step *step)
{
	struct step_args args = { *step };

	if (!step->recipe.fold)
		return launch(call, &args, quads_in(&step->kept),
			      STEP_THREADS * (is_dense(step) ? DENSE_QUADS : FLOAT_QUADS));
	args.sharing = share_fold(step);
	return launch_fold(call, &args);
}

int gpu_run_calls(struct gpu_call *call, const struct step *steps, const uint32_t *starts,
		  size_t count)
{
	struct step_args args = { .steps = steps, .starts = starts };

	return launch_any_steps(call, count, 0, args);
}
