/* Small steps on contiguous operands go straight to their loop, with no tiles and no threads. */
#include "ops/cpu/cpu.h"
#include "ops/cpu/tile.h"

#define MOST_ROWS STRIP /* of a fold */

static bool is_run_of(const struct step *step, const struct walk *walk, int operand,
		      enum shmbuf_dtype dtype)
{
	return is_stored_as(step->dtypes[operand], dtype) &&
	       (walk->count == 1 || walk->axes[0].strides[operand] == element_size(dtype));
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
	return step->kept.rank == 1 && step->kept.count <= MOST_ROWS &&
	       step->kept.count * walk->count <= TASK && fused_fold(recipe) && !recipe->marks &&
	       recipe->work >= SHMBUF_FLOAT32 &&
	       step->dtypes[STEP_OUT] ==
		       (fold_is_index(recipe->fold) ? SHMBUF_INT64 : recipe->work);
}

void flat_step_assign(struct step *to, const struct step *from)
{
	const size_t one_axis = offsetof(struct walk, axes) + sizeof(struct walk_axis);

	memcpy(to, from, offsetof(struct step, kept) + one_axis);
	if (from->recipe.fold)
		memcpy(&to->reduced, &from->reduced, one_axis);
}

static void fold_flat(const struct step *step)
{
	const struct recipe *recipe = &step->recipe;
	const int64_t *strides = step->kept.axes[0].strides;
	union cell cells[MOST_ROWS];
	int64_t places[MOST_ROWS];
	struct fold_block rows = { .cells = cells,
				   .places = places,
				   .width = step->reduced.count,
				   .height = step->kept.count,
				   .x = step->data[0],
				   .y = step->data[step->inputs - 1],
				   .x_row_stride = strides[0],
				   .y_row_stride = strides[step->inputs - 1] };

	for (int64_t i = 0; i < rows.height; i++) {
		cells[i] = cell_identity(recipe->fold, SHMBUF_FLOAT64);
		places[i] = 0;
	}
	(*ISA_SELECT(fold_loops))[recipe->work]->rows[fused_fold(recipe)](&rows);
	for (int64_t i = 0; i < rows.height; i++) {
		char *out = step->data[STEP_OUT] + i * strides[STEP_OUT];
		double result = fold_finish(recipe, cells[i].real);

		if (fold_is_index(recipe->fold))
			memcpy(out, &places[i], sizeof(places[i]));
		else if (recipe->work == SHMBUF_FLOAT32)
			memcpy(out, &(float){ (float)result }, sizeof(float));
		else
			memcpy(out, &result, sizeof(result));
	}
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
