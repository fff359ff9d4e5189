/* Softmax along contiguous rows, a few at a time, which are finished while they are in the cache.
 */
#include "ops/cpu/cpu.h"
#include "ops/cpu/tile.h"
#include "shmbuf/base/threads.h"

#define MOST_ROWS STRIP

/* Shorter rows are packed for their exponentials, of which a last strip would repeat too many. */
#define LONG_ROW 256

struct softmax {
	const struct step *step;
	const struct map_loops *maps;
	const struct fold_loops *folds;
	struct tiling tiling;
	int64_t tiles_per_task;
};

struct rows {
	char *data;
	int64_t stride;
};

static void fold_rows(const struct softmax *softmax, enum fold fold, union cell *cells,
		      struct rows x, int64_t width, int64_t height)
{
	softmax->folds->rows[fold](&(struct fold_block){ .cells = cells,
							 .width = width,
							 .height = height,
							 .x = x.data,
							 .x_row_stride = x.stride });
}

/* A formula of `x` and, for each row, one number from each of the lists. The second may be NULL. */
static void map_rows(const struct softmax *softmax, enum formula formula, struct rows out,
		     struct rows x, const union cell *first, const union cell *second,
		     int64_t width, int64_t height)
{
	int64_t size = element_size(softmax->step->recipe.work);
	const union cell *lists[] = { first, second };
	int count = second ? 2 : 1;
	union cell strips[2][STRIP];
	struct feed in[] = { { NULL, FEED_RUN }, { (char *)strips[0] }, { (char *)strips[1] } };

	for (int64_t y = 0; y < height; y++) {
		for (int i = 0; i < count; i++) {
			float single = (float)lists[i][y].real;

			softmax->maps->spread(strips[i], size == sizeof(single)
								 ? (const void *)&single
								 : &lists[i][y]);
		}
		in[0].data = x.data + y * x.stride;
		map_with_tail(softmax->maps->formulas[formula], out.data + y * out.stride, size, in,
			      1 + count, size, width);
	}
}

/* `out` is packed if the rows are short. */
static void exponentiate(const struct softmax *softmax, struct rows out, struct rows x,
			 const union cell *shifts, int64_t width, int64_t height)
{
	int64_t size = element_size(softmax->step->recipe.work);

	map_rows(softmax, width < LONG_ROW ? F_SUBTRACT : F_SHIFTED_EXP, out, x, shifts, NULL,
		 width, height);
	if (width < LONG_ROW)
		map_with_tail(softmax->maps->formulas[F_EXP], out.data, size,
			      &(struct feed){ out.data, FEED_RUN }, 1, size, width * height);
}

static void softmax_tile(const struct softmax *softmax, struct rows out, struct rows x,
			 int64_t height)
{
	const struct step *step = softmax->step;
	int64_t width = step->reduced.count, size = element_size(step->recipe.work);
	bool is_log = step->recipe.formula == F_LOG_SOFTMAX;
	union cell shifts[MOST_ROWS], sums[MOST_ROWS];
	struct tile_buffer buffer;

	/* The logarithm needs x again, which `out` may be. */
	bool uses_buffer = is_log || width < LONG_ROW;
	struct rows terms = uses_buffer ? (struct rows){ buffer.bytes, width * size } : out;
	int64_t piece = uses_buffer ? TILE : width;

	for (int64_t y = 0; y < height; y++) {
		shifts[y].real = -INFINITY;
		sums[y].real = 0;
	}
	fold_rows(softmax, FOLD_MAX, shifts, x, width, height);
	for (int64_t done = 0; done < width; done += piece) {
		struct rows some = { x.data + done * size, x.stride };

		exponentiate(softmax, terms, some, shifts, MIN(width - done, piece), height);
		fold_rows(softmax, FOLD_SUM, sums, terms, MIN(width - done, piece), height);
	}
	for (int64_t y = 0; y < height; y++)
		sums[y].real = is_log ? log(sums[y].real) : 1 / sums[y].real;
	if (is_log)
		map_rows(softmax, F_LOG_SOFTMAX, out, x, shifts, sums, width, height);
	else
		map_rows(softmax, F_MULTIPLY, out, terms, sums, NULL, width, height);
}

static void softmax_tiles(void *context, size_t task)
{
	const struct softmax *softmax = context;
	const struct step *step = softmax->step;
	const int64_t *strides = step->kept.axes[0].strides;
	int64_t first = (int64_t)task * softmax->tiles_per_task;
	struct tile_cursor at;

	tile_seek(&at, &step->kept, &softmax->tiling, first);
	for (int64_t left = MIN(softmax->tiles_per_task, softmax->tiling.count - first); left;
	     left--) {
		softmax_tile(softmax,
			     (struct rows){ step->data[STEP_OUT] + at.offsets[STEP_OUT],
					    strides[STEP_OUT] },
			     (struct rows){ step->data[0] + at.offsets[0], strides[0] }, at.width);
		tile_next(&at, &step->kept, &softmax->tiling);
	}
}

void cpu_softmax_rows(const struct step *step)
{
	int64_t width = step->reduced.count;
	struct softmax softmax = { step, (*ISA_SELECT(map_loops))[step->recipe.work],
				   (*ISA_SELECT(fold_loops))[step->recipe.work],
				   walk_tiling(&step->kept, MIN(MAX(TILE / width, 1), MOST_ROWS),
					       1) };

	softmax.tiles_per_task = MAX(TASK / 2 / (width * softmax.tiling.width), 1);
	parallel_for(div_round_up(softmax.tiling.count, softmax.tiles_per_task), softmax_tiles,
		     &softmax);
}
