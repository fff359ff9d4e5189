/* An elementwise step: tiles over its first two axes, shared among the threads. */
#include "ops/cpu/cpu.h"
#include "ops/cpu/tile.h"
#include "shmbuf/base/threads.h"

/* Rows this long are taken where they lie, one by one. Shorter ones are packed into one run. */
#define LONG_ROW 128

/* Operands that are converted on the way share the first cache with their copies. */
#define CONVERTED_TILE (TILE / 2)

struct map {
	const struct step *step;
	struct walk walk;
	struct tiling tiling;
	int64_t tiles_per_task;
	bool streamed, by_rows;
	map_loop *half_loop;
};

/* The loop that takes the operands' rows as they are, if they are halves; else NULL. */
static map_loop *half_loop_of(const struct step *step)
{
	const struct walk_axis *row = step->kept.axes;
	enum shmbuf_dtype dtype = step->dtypes[STEP_OUT];

	if (!is_half(dtype) || step->recipe.work != SHMBUF_FLOAT32 || row->size < LONG_ROW ||
	    row->strides[STEP_OUT] != sizeof(uint16_t))
		return NULL;
	for (int i = 0; i < step->inputs; i++)
		if (!step->data[i] || step->dtypes[i] != dtype ||
		    row->strides[i] != sizeof(uint16_t))
			return NULL;
	return (*ISA_SELECT(half_loops))[dtype == SHMBUF_BFLOAT16][step->recipe.formula];
}

static void map_half_rows(map_loop *loop, const struct grid *grids, int64_t width, int64_t height)
{
	for (int64_t y = 0; y < height; y++) {
		struct feed feeds[] = { { grids[0].data + y * grids[0].row_stride, FEED_RUN },
					{ grids[1].data + y * grids[1].row_stride, FEED_RUN } };

		map_with_tail(loop, grids[STEP_OUT].data + y * grids[STEP_OUT].row_stride,
			      sizeof(uint16_t), feeds, ARRAY_SIZE(feeds), sizeof(uint16_t), width);
	}
}

static void map_tiles(void *context, size_t task)
{
	const struct map *map = context;
	const struct step *step = map->step;
	const struct walk_axis *axes = map->walk.axes;
	enum shmbuf_dtype terms = term_dtype(&step->recipe), dtype = step->dtypes[STEP_OUT];
	int64_t first = (int64_t)task * map->tiles_per_task;
	struct grid grids[WALK_OPERANDS];
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, step);
	for (int i = 0; i < WALK_OPERANDS; i++)
		grids[i] = (struct grid){ NULL, axes[0].strides[i], axes[1].strides[i] };
	tile_seek(&at, &map->walk, &map->tiling, first);
	for (int64_t left = MIN(map->tiles_per_task, map->tiling.count - first); left; left--) {
		for (int i = 0; i < WALK_OPERANDS; i++)
			if (step->data[i])
				grids[i].data = step->data[i] + at.offsets[i];

		struct grid out = grids[STEP_OUT];

		if (map->half_loop) {
			map_half_rows(map->half_loop, grids, at.width, at.height);
		} else if (map->by_rows) {
			stage_evaluate_rows(&stage, out, grids, at.width, at.height);
		} else if (!map->streamed && is_stored_as(dtype, terms) &&
			   grid_is_run(out, at.width, at.height, element_size(dtype))) {
			stage_evaluate(&stage, out.data, grids, at.width, at.height);
		} else {
			stage_evaluate(&stage, stage.results.bytes, grids, at.width, at.height);
			tile_store(dtype, out, terms, stage.results.bytes, at.width, at.height,
				   map->streamed);
		}
		tile_next(&at, &map->walk, &map->tiling);
	}
	if (map->streamed)
		ISA_SELECT(block_kernels)->stream_end();
}

static bool inputs_have_plain_rows(const struct step *step)
{
	for (int i = 0; i < step->inputs; i++)
		if (step->data[i] && !has_plain_rows(step, i, step->kept.axes[0].strides[i]))
			return false;
	return true;
}

/* An output that is also read is in the cache already. */
static bool should_stream(const struct step *step)
{
	int64_t size = element_size(step->dtypes[STEP_OUT]);

	for (int i = 0; i < step->inputs; i++)
		if (step->data[i] == step->data[STEP_OUT])
			return false;
	return step->kept.count * size >= (int64_t)SMALLEST_STREAMED &&
	       step->kept.axes[0].strides[STEP_OUT] == size &&
	       step->kept.axes[0].size >= 2 * LONG_ROW;
}

static int turned_axis(const struct step *step)
{
	for (int i = 0; i < step->inputs; i++) {
		int finest = step->kept.axes[0].strides[i] ? walk_finest_axis(&step->kept, i) : 0;

		if (finest)
			return finest;
	}
	return 0;
}

void cpu_map(const struct step *step)
{
	struct map map;

	map.step = step;
	map.half_loop = half_loop_of(step);
	map.streamed = !map.half_loop && should_stream(step);
	walk_assign(&map.walk, &step->kept);
	const struct walk_axis *axes = map.walk.axes;
	int turned = turned_axis(step);
	enum shmbuf_dtype terms = term_dtype(&step->recipe);
	bool is_converted = !is_stored_as(step->dtypes[STEP_OUT], terms);
	int64_t tile = is_converted ? CONVERTED_TILE : TILE, width = MIN(axes[0].size, tile);

	map.by_rows = width >= LONG_ROW && !map.streamed && !is_converted &&
		      axes[0].strides[STEP_OUT] == element_size(terms);

	int64_t height = width < LONG_ROW || map.by_rows ? tile / width : 1;

	if (turned) {
		walk_raise_axis(&map.walk, turned);
		width = MIN(width, MAX(map.by_rows ? LONG_ROW : LONG_ROW / 2,
				       TILE / axes[1].size & -STRIP));
		height = TILE / width;
	} else if (map.half_loop || (map.by_rows && inputs_have_plain_rows(step))) {
		width = MIN(axes[0].size, TASK);
		height = TASK / width;
	}
	map.tiling = walk_tiling(&map.walk, width, height);
	map.tiles_per_task = TASK / (map.tiling.width * map.tiling.height);
	parallel_for(div_round_up(map.tiling.count, map.tiles_per_task), map_tiles, &map);
}
