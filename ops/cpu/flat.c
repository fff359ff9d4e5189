/* Small steps on contiguous operands go straight to their loop, with no tiles and no threads. */
#include "ops/cpu/cpu.h"
#include "ops/cpu/tile.h"

static bool is_run_of(const struct step *step, const struct walk *walk, int operand,
		      enum shmbuf_dtype dtype)
{
	return is_stored_as(step->dtypes[operand], dtype) &&
	       (walk->count == 1 || walk->axes[0].steps[operand] == element_size(dtype));
}

bool cpu_step_is_flat(const struct step *step)
{
	const struct recipe *recipe = &step->recipe;
	const struct walk *walk = recipe->fold ? &step->reduced : &step->kept;

	if (recipe->along_rows || walk->rank > 1 || !walk->count || walk->count > TASK)
		return false;
	for (int i = 0; i < step->inputs; i++)
		if (step->data[i] ? !is_run_of(step, walk, i, recipe->work) : recipe->fold)
			return false;
	if (!recipe->fold)
		return is_run_of(step, walk, STEP_OUT, term_dtype(recipe));
	return step->kept.count == 1 && fused_fold(recipe) && !recipe->marks &&
	       recipe->work >= SHMBUF_FLOAT32 &&
	       step->dtypes[STEP_OUT] ==
		       (fold_is_index(recipe->fold) ? SHMBUF_INT64 : recipe->work);
}

static void fold_flat(const struct step *step)
{
	const struct recipe *recipe = &step->recipe;
	union cell cell = cell_identity(recipe->fold, SHMBUF_FLOAT64);
	int64_t place = 0;
	struct fold_block row = { .cells = &cell,
				  .places = &place,
				  .width = step->reduced.count,
				  .height = 1,
				  .x = step->data[0],
				  .y = step->data[step->inputs - 1] };

	(*ISA_SELECT(fold_loops))[recipe->work]->rows[fused_fold(recipe)](&row);
	cell.real = fold_finish(recipe, cell.real);
	if (fold_is_index(recipe->fold))
		memcpy(step->data[STEP_OUT], &place, sizeof(place));
	else if (recipe->work == SHMBUF_FLOAT32)
		memcpy(step->data[STEP_OUT], &(float){ (float)cell.real }, sizeof(float));
	else
		memcpy(step->data[STEP_OUT], &cell, sizeof(double));
}

void cpu_run_flat(const struct step *step)
{
	const struct recipe *recipe = &step->recipe;

	if (recipe->fold) {
		fold_flat(step);
		return;
	}

	const struct map_loops *loops = (*ISA_SELECT(map_loops))[recipe->work];
	union cell strips[STEP_INPUTS][STRIP];
	struct feed feeds[STEP_INPUTS];

	for (int i = 0; i < step->inputs; i++) {
		feeds[i] = (struct feed){ step->data[i], FEED_RUN };
		if (!step->data[i]) {
			loops->spread(strips[i], &step->constants[i]);
			feeds[i] = (struct feed){ (const char *)strips[i], 0 };
		}
	}
	if (step->kept.count % STRIP == 0)
		loops->formulas[recipe->formula](step->data[STEP_OUT], feeds, step->kept.count);
	else
		map_with_tail(loops->formulas[recipe->formula], step->data[STEP_OUT],
			      element_size(term_dtype(recipe)), feeds, step->inputs,
			      element_size(recipe->work), step->kept.count);
}
