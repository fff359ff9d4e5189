/* Softmax along contiguous rows, each finished while it is in the cache. */
#include "ops/cpu/cpu.h"
#include "ops/cpu/tile.h"
#include "shmbuf/threads.h"

struct softmax {
	const struct step *step;
	const struct map_loops *maps;
	const struct fold_loops *folds;
	int64_t rows_per_task;
};

static double fold_row(const struct softmax *softmax, enum fold fold, const char *x, int64_t count)
{
	union cell cell = cell_identity(fold, SHMBUF_FLOAT64);

	softmax->folds->rows[fold](
		&(struct fold_block){ .cells = &cell, .width = count, .height = 1, .x = x });
	return cell.real;
}

static struct feed repeat(const struct softmax *softmax, union cell *strip, double value)
{
	union cell constant = { .real = value };

	if (softmax->step->recipe.work == SHMBUF_FLOAT32)
		constant.single = (float)value;
	softmax->maps->spread(strip, &constant);
	return (struct feed){ (const char *)strip, 0 };
}

static void softmax_row(const struct softmax *softmax, char *out, const char *x)
{
	const struct step *step = softmax->step;
	map_loop *const *loops = softmax->maps->formulas;
	int64_t count = step->reduced.count, size = element_size(step->recipe.work);
	union cell strips[2][STRIP];
	struct feed in[3] = { { x, FEED_RUN },
			      repeat(softmax, strips[0], fold_row(softmax, FOLD_MAX, x, count)) };

	if (step->recipe.formula == F_SOFTMAX) {
		map_with_tail(loops[F_SHIFTED_EXP], out, size, in, 2, size, count);
		in[0].data = out;
		in[1] = repeat(softmax, strips[0], 1 / fold_row(softmax, FOLD_SUM, out, count));
		map_with_tail(loops[F_MULTIPLY], out, size, in, 2, size, count);
		return;
	}

	struct tile_buffer terms;
	double sum = 0;

	for (int64_t done = 0; done < count; done += TILE) {
		int64_t some = MIN(count - done, TILE);

		in[0].data = x + done * size;
		map_with_tail(loops[F_SHIFTED_EXP], terms.bytes, size, in, 2, size, some);
		sum += fold_row(softmax, FOLD_SUM, terms.bytes, some);
	}
	in[0].data = x;
	in[2] = repeat(softmax, strips[1], log(sum));
	map_with_tail(loops[F_LOG_SOFTMAX], out, size, in, 3, size, count);
}

static void softmax_rows(void *context, size_t task)
{
	const struct softmax *softmax = context;
	const struct step *step = softmax->step;
	struct tiling rows = { 1, 1, step->kept.count };
	int64_t first = (int64_t)task * softmax->rows_per_task;
	struct tile_cursor at;

	tile_seek(&at, &step->kept, &rows, first);
	for (int64_t left = MIN(softmax->rows_per_task, rows.count - first); left; left--) {
		softmax_row(softmax, step->data[STEP_OUT] + at.offsets[STEP_OUT],
			    step->data[0] + at.offsets[0]);
		tile_next(&at, &step->kept, &rows);
	}
}

void cpu_softmax_rows(const struct step *step)
{
	struct softmax softmax = { step, (*ISA_SELECT(map_loops))[step->recipe.work],
				   (*ISA_SELECT(fold_loops))[step->recipe.work],
				   MAX(TASK / 2 / step->reduced.count, 1) };

	parallel_for(div_round_up(step->kept.count, softmax.rows_per_task), softmax_rows, &softmax);
}
