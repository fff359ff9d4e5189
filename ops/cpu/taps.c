/* A fold of a few rows of floats, as in pooling, goes from registers straight to its output. */
#include "ops/cpu/cpu.h"
#include "ops/cpu/tile.h"
#include "shmbuf/base/threads.h"

#define MOST_TAPS 32

struct tapping {
	const struct step *step;
	const struct fold_loops *loops;
	struct tiling tiling;
	int64_t tiles_per_task;
	int64_t taps[MOST_TAPS];
};

static void tap_tiles(void *context, size_t task)
{
	const struct tapping *tapping = context;
	const struct step *step = tapping->step;
	const struct walk_axis *axes = step->kept.axes;
	int64_t first = (int64_t)task * tapping->tiles_per_task;
	struct tap_block block = { .taps = tapping->taps,
				   .tap_count = (int)step->reduced.count,
				   .x_row_stride = axes[1].strides[0],
				   .out_row_stride = axes[1].strides[STEP_OUT],
				   .divisor = step->recipe.divides ? step->recipe.divisor : 1 };
	struct tile_cursor at;

	tile_seek(&at, &step->kept, &tapping->tiling, first);
	for (int64_t left = MIN(tapping->tiles_per_task, tapping->tiling.count - first); left;
	     left--) {
		block.x = step->data[0] + at.offsets[0];
		block.out = step->data[STEP_OUT] + at.offsets[STEP_OUT];
		block.width = at.width;
		block.height = at.height;
		tapping->loops->taps(step->recipe.fold, &block);
		tile_next(&at, &step->kept, &tapping->tiling);
	}
}

bool cpu_fold_taps(const struct step *step, const struct fold_loops *loops)
{
	const struct recipe *recipe = &step->recipe;
	const struct walk_axis *across = step->kept.axes;
	int64_t size = element_size(recipe->work), count = step->reduced.count;

	if (!loops->taps || !count || count > MOST_TAPS || recipe->formula != F_COPY ||
	    recipe->fold == FOLD_PRODUCT || fold_is_index(recipe->fold) ||
	    across->size < loops->narrowest || step->dtypes[0] != recipe->work ||
	    step->dtypes[STEP_OUT] != recipe->work || across->strides[0] != size ||
	    across->strides[STEP_OUT] != size)
		return false;

	struct tapping tapping = { step, loops };
	int64_t outputs = TASK / count, width = across->size;

	/* The last tile must be a vector wide too. */
	if (width > outputs)
		for (width = outputs & -STRIP; (across->size - 1) % width + 1 < loops->narrowest;)
			width++;
	for (int i = 0; i < count; i++)
		tapping.taps[i] = walk_offset(&step->reduced, 0, i);
	tapping.tiling = walk_tiling(&step->kept, width, outputs / width);
	tapping.tiles_per_task = MAX(outputs / (tapping.tiling.width * tapping.tiling.height), 1);
	parallel_for(div_round_up(tapping.tiling.count, tapping.tiles_per_task), tap_tiles,
		     &tapping);
	return true;
}
