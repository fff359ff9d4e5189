/*
 * A folding step. A task holds the cells of one tile of outputs, and passes over the reduced axes.
 * Where there are few such tiles, those axes are cut into parts as well, whose cells are joined in
 * order. None of the cuts depends on the number of threads.
 */
#include "ops/cpu/cpu.h"
#include "ops/cpu/tile.h"
#include "shmbuf/base/threads.h"

#include <shmbuf/pool.h>

#include <stdatomic.h>

#define ENOUGH_TASKS 64

/* A part takes at least this many elements for each cell, so that joining costs little. */
#define SHORTEST_PART 256

/* More rows at once are more streams than a prefetcher follows. */
#define STREAMED_ROWS 8

struct folding {
	const struct step *step;
	const struct fold_loops *loops; /* for the terms' type */
	int loop;			/* among them */
	bool fused; /* the loop takes the inputs, and not the formula's values */
	bool by_columns;
	bool in_place;	   /* no input needs staging */
	bool unstaged;	   /* nor do these, which have loops of their own */
	int64_t narrowest; /* block for a column loop */
	enum shmbuf_dtype cell_dtype;

	struct walk *kept, *reduced; /* copies, whose axes may change places */
	struct tiling outputs, runs;
	int64_t piece; /* outputs in one call of a loop */
	int64_t tiles_per_task, parts;
	union cell *partials;

	/* A lone any() or all() stops when this is its answer. */
	int64_t decisive;
	_Atomic bool decided;
};

struct gathered {
	union cell *cells;
	int64_t *places;
};

int fused_fold(const struct recipe *recipe)
{
	if (recipe->formula == F_COPY)
		return recipe->fold;
	if (recipe->fold != FOLD_SUM || recipe->work < SHMBUF_FLOAT32)
		return 0;
	switch (recipe->formula) {
	case F_SQUARE:
		return FOLD_SQUARES;
	case F_MULTIPLY:
		return FOLD_DOT;
	case F_SQUARED_DIFFERENCE:
		return FOLD_SQUARED_DIFFERENCES;
	case F_ABS_DIFFERENCE:
		return FOLD_DIFFERENCES;
	default:
		return 0;
	}
}

static bool is_usable(const struct step *step, int input, int64_t step_along_row, bool may_repeat)
{
	return has_plain_rows(step, input, step_along_row) && (step_along_row || may_repeat);
}

/* Fold `count` runs of `length` elements from `sources`: one for each output, or all for one. */
static void fold_block(const struct folding *folding, struct stage *stage, char *const *sources,
		       int64_t count, int64_t length, struct fold_block *block)
{
	const struct step *step = folding->step;
	bool by_columns = folding->by_columns && count >= folding->narrowest;
	const struct walk *across = by_columns ? folding->kept : folding->reduced;
	const struct walk_axis *down =
		block->one_cell ? &folding->reduced->axes[1]
				: (by_columns ? folding->reduced : folding->kept)->axes;
	int64_t width = by_columns ? count : length, height = by_columns ? length : count;
	int64_t packed_step = width * element_size(term_dtype(&step->recipe));
	struct grid in[STEP_INPUTS] = { 0 };
	bool unstaged = folding->unstaged && width >= folding->narrowest;

	for (int i = 0; i < step->inputs; i++)
		in[i] = (struct grid){ sources[i], across->axes[0].strides[i], down->strides[i] };
	if (!folding->fused) {
		stage_evaluate(stage, stage->results.bytes, in, width, height);
		in[0] = (struct grid){ stage->results.bytes, 1, packed_step };
	}
	for (int i = 0; folding->fused && !unstaged && i < step->inputs; i++)
		if (!is_usable(step, i, in[i].stride, i && !by_columns))
			in[i] = (struct grid){ (char *)stage_input(stage, i, in[i], width, height),
					       1, packed_step };
	block->width = width;
	block->height = height;
	block->x = in[0].data;
	block->x_row_stride = in[0].row_stride;
	block->y = in[step->inputs > 1].data;
	block->y_row_stride = in[step->inputs > 1].row_stride;
	block->y_repeats = !in[step->inputs > 1].stride;
	if (unstaged)
		folding->loops->unstaged_rows(folding->loop, step->dtypes[0], block);
	else
		(by_columns ? folding->loops->columns : folding->loops->rows)[folding->loop](block);
}

static void fold_run(const struct folding *folding, struct stage *stage,
		     const struct tile_cursor *at, const struct tile_cursor *run, int64_t place,
		     struct gathered into)
{
	const struct step *step = folding->step;
	const struct walk_axis *axes = folding->kept->axes;
	char *sources[STEP_INPUTS] = { 0 };
	struct fold_block block;

	block.first_place = place;
	block.one_cell = run->height > 1;
	for (int64_t y = 0; y < at->height; y++) {
		for (int64_t x = 0; x < at->width; x += folding->piece) {
			for (int i = 0; i < step->inputs; i++)
				if (step->data[i])
					sources[i] = step->data[i] + at->offsets[i] +
						     run->offsets[i] + x * axes[0].strides[i] +
						     y * axes[1].strides[i];
			block.cells = into.cells + y * at->width + x;
			block.places = into.places + y * at->width + x;
			fold_block(folding, stage, sources,
				   block.one_cell ? run->height
						  : MIN(folding->piece, at->width - x),
				   run->width, &block);
		}
	}
}

static void gather(struct folding *folding, struct stage *stage, const struct tile_cursor *at,
		   int64_t part, struct gathered into)
{
	const struct tiling *runs = &folding->runs;
	int fold = folding->step->recipe.fold;
	int64_t share = runs->count / folding->parts, longer = runs->count % folding->parts;
	int64_t first = part * share + MIN(part, longer), count = at->width * at->height;
	union cell identity = cell_identity(fold, folding->cell_dtype);
	struct tile_cursor run;

	for (int64_t i = 0; i < count; i++)
		into.cells[i] = identity;
	if (fold_is_index(fold))
		memset(into.places, 0, count * sizeof(int64_t));
	if (!runs->count)
		return;
	tile_seek(&run, folding->reduced, runs, first);

	int64_t row = folding->reduced->axes[0].size;
	int64_t place =
		first ? first / (int64_t)div_round_up(row, runs->width) * row + run.index[0] : 0;

	for (int64_t left = share + (part < longer); left && !folding->decided; left--) {
		fold_run(folding, stage, at, &run, place, into);
		if (folding->decisive >= 0 && into.cells[0].integer == folding->decisive)
			folding->decided = true;
		place += run.width;
		tile_next(&run, folding->reduced, runs);
	}
}

static void mark(const struct folding *folding, struct grid out, const struct tile_cursor *at,
		 const int64_t *places)
{
	for (int64_t y = 0; y < at->height; y++)
		for (int64_t x = 0; x < at->width; x++)
			out.data[x * out.stride + y * out.row_stride +
				 walk_offset(folding->reduced, STEP_OUT, *places++)] = 1;
}

static void finish(const struct folding *folding, const struct tile_cursor *at,
		   struct gathered from)
{
	const struct step *step = folding->step;
	const struct recipe *recipe = &step->recipe;
	const struct walk_axis *axes = folding->kept->axes;
	struct grid out = { step->data[STEP_OUT] + at->offsets[STEP_OUT], axes[0].strides[STEP_OUT],
			    axes[1].strides[STEP_OUT] };
	enum shmbuf_dtype dtype = folding->cell_dtype;
	int64_t count = at->width * at->height;

	if (recipe->marks) {
		mark(folding, out, at, from.places);
		return;
	}
	if (fold_is_index(recipe->fold)) {
		tile_store(step->dtypes[STEP_OUT], out, SHMBUF_INT64, from.places, at->width,
			   at->height, false);
		return;
	}
	if (recipe->divides && dtype != SHMBUF_FLOAT64) {
		for (int64_t i = 0; i < count; i++)
			from.cells[i].real = (double)from.cells[i].integer;
		dtype = SHMBUF_FLOAT64;
	}
	if (recipe->divides || recipe->roots) {
		struct recipe own = *recipe;

		for (int64_t i = 0; i < count; i++)
			from.cells[i].real = fold_finish(&own, from.cells[i].real);
	}
	tile_store(step->dtypes[STEP_OUT], out, dtype, from.cells, at->width, at->height, false);
}

static void fold_tiles(void *context, size_t task)
{
	struct folding *folding = context;
	int64_t first = (int64_t)task * folding->tiles_per_task;
	_Alignas(CACHE_LINE) union cell cells[TILE];
	_Alignas(CACHE_LINE) int64_t places[TILE];
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, folding->step);
	tile_seek(&at, folding->kept, &folding->outputs, first);
	for (int64_t left = MIN(folding->tiles_per_task, folding->outputs.count - first); left;
	     left--) {
		gather(folding, &stage, &at, 0, (struct gathered){ cells, places });
		finish(folding, &at, (struct gathered){ cells, places });
		tile_next(&at, folding->kept, &folding->outputs);
	}
}

/* Each part has its cells and then its places, in cache lines of its own. */
static int64_t part_size(const struct folding *folding)
{
	return (int64_t)round_up(folding->outputs.width * folding->outputs.height,
				 CACHE_LINE / sizeof(union cell));
}

static struct gathered part_at(const struct folding *folding, int64_t index)
{
	union cell *cells = folding->partials + 2 * index * part_size(folding);

	return (struct gathered){ cells, &cells[part_size(folding)].integer };
}

static void fold_part(void *context, size_t task)
{
	struct folding *folding = context;
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, folding->step);
	tile_seek(&at, folding->kept, &folding->outputs, (int64_t)task / folding->parts);
	gather(folding, &stage, &at, (int64_t)task % folding->parts,
	       part_at(folding, (int64_t)task));
}

static void join_parts(const struct folding *folding, int64_t tile)
{
	struct gathered all = part_at(folding, tile * folding->parts);
	int fold = folding->step->recipe.fold;
	struct tile_cursor at;

	tile_seek(&at, folding->kept, &folding->outputs, tile);
	for (int64_t part = 1; part < folding->parts; part++) {
		struct gathered next = part_at(folding, tile * folding->parts + part);

		for (int64_t i = 0; i < at.width * at.height; i++)
			if (cell_join(fold, folding->cell_dtype, &all.cells[i], next.cells[i]) &&
			    fold_is_index(fold))
				all.places[i] = next.places[i];
	}
	finish(folding, &at, all);
}

static int fold_in_parts(struct folding *folding)
{
	int64_t tasks = folding->outputs.count * folding->parts;
	struct shmbuf_buffer *buffer;
	int err = shmbuf_pool_alloc(NULL, 2 * tasks * part_size(folding) * sizeof(union cell),
				    &buffer);

	if (err)
		return err;
	folding->partials = shmbuf_buffer_data(buffer);
	parallel_for(tasks, fold_part, folding);
	for (int64_t tile = 0; tile < folding->outputs.count; tile++)
		join_parts(folding, tile);
	shmbuf_buffer_unref(buffer);
	return 0;
}

/* The loops want a long axis first, even if a short one lies closer in memory. */
static void lead_with_long_axis(struct walk *walk)
{
	int longest = 0;

	for (int axis = 1; axis < walk->rank; axis++)
		if (walk->axes[longest].size < STRIP &&
		    walk->axes[axis].size > walk->axes[longest].size)
			longest = axis;
	if (!longest)
		return;
	walk_raise_axis(walk, longest);

	struct walk_axis shorter = walk->axes[0];

	walk->axes[0] = walk->axes[1];
	walk->axes[1] = shorter;
}

static bool has_unstaged_rows(const struct folding *folding)
{
	const struct walk_axis *row = folding->reduced->axes;
	enum shmbuf_dtype dtype = folding->step->dtypes[0], work = folding->step->recipe.work;

	if (!folding->fused || !folding->loops->unstaged_rows || row->size < STRIP ||
	    (folding->loop != FOLD_SUM && folding->loop != FOLD_SQUARES))
		return false;
	if (dtype == work)
		return row->strides[0] == 2 * (int64_t)element_size(work);
	return work == SHMBUF_FLOAT32 && is_half(dtype) && row->strides[0] == sizeof(uint16_t);
}

static void choose_shape(struct folding *folding)
{
	const struct step *step = folding->step;
	const struct walk_axis *kept = folding->kept->axes, *reduced = folding->reduced->axes;

	if (reduced->size < STRIP)
		lead_with_long_axis(folding->kept);
	if (kept->size < folding->narrowest && !fold_is_index(step->recipe.fold))
		lead_with_long_axis(folding->reduced);

	bool outputs_are_closer =
		step_spread(step, folding->kept) < step_spread(step, folding->reduced);
	int64_t length, outputs, lines = 1;

	folding->by_columns = kept->size >= folding->narrowest &&
			      (outputs_are_closer || reduced->size < folding->narrowest);
	folding->in_place = folding->fused;
	for (int i = 0; i < step->inputs; i++)
		folding->in_place &=
			is_usable(step, i, (folding->by_columns ? kept : reduced)->strides[i],
				  i && !folding->by_columns);

	folding->unstaged = !folding->by_columns && has_unstaged_rows(folding);
	folding->in_place |= folding->unstaged;

	if (folding->by_columns) {
		int64_t rows = kept->size > TILE / 2
				       ? STREAMED_ROWS
				       : MAX(TILE / kept->size & -COLUMN_ROWS, COLUMN_ROWS);

		length = MIN(reduced->size, rows);
		folding->piece = folding->in_place || kept->size * length <= TILE
					 ? TILE
					 : TILE / length & -STRIP;
		outputs = TILE;
	} else if (outputs_are_closer) {
		folding->piece = outputs = kept->size;
		length = TILE / outputs & -STRIP;
	} else {
		bool looks_twice =
			fold_is_index(step->recipe.fold) && folding->cell_dtype != SHMBUF_FLOAT64;
		int64_t most = !folding->in_place		       ? TILE
			       : looks_twice || folding->decisive >= 0 ? 2 * TILE
								       : TASK;

		/* A task's worth of bytes is over too soon. */
		if (most == TASK && step->recipe.work == SHMBUF_UINT8 && reduced->size > 4 * TASK)
			most = 4 * TASK;
		length = MIN(reduced->size, most);
		folding->piece = most / length;
		outputs = length < reduced->size ? 1 : MIN(TILE, TASK / length);
		if (!fold_is_index(step->recipe.fold) &&
		    MIN(folding->piece, reduced[1].size) > kept->size) {
			lines = folding->piece;
			folding->piece = outputs = 1;
		}
	}
	folding->runs = walk_tiling(folding->reduced, length, lines);
	folding->outputs = walk_tiling(folding->kept, outputs, outputs / MIN(outputs, kept->size));
}

int cpu_fold(const struct step *step)
{
	const struct recipe *recipe = &step->recipe;
	bool on_bools = formula_is_test(recipe->formula) ||
			(recipe->formula == F_COPY && step->dtypes[0] == SHMBUF_BOOL);
	const struct fold_loops *loops = (*ISA_SELECT(fold_loops))[term_dtype(recipe)];

	if (cpu_fold_taps(step, loops) || cpu_fold_pairs(step, loops))
		return 0;

	struct walk kept, reduced;
	struct folding folding = {
		.step = step,
		.loops = loops,
		.loop = fused_fold(recipe) ? fused_fold(recipe) : recipe->fold,
		.fused = fused_fold(recipe),
		.narrowest = fold_is_index(recipe->fold) ? STRIP : loops->narrowest,
		.cell_dtype = cell_dtype(recipe),
		.kept = &kept,
		.reduced = &reduced,
		.parts = 1,
		.decisive = -1,
	};

	walk_assign(&kept, &step->kept);
	walk_assign(&reduced, &step->reduced);
	if (on_bools && step->kept.count == 1 && folding.cell_dtype == SHMBUF_INT64 &&
	    (recipe->fold == FOLD_MIN || recipe->fold == FOLD_MAX))
		folding.decisive = recipe->fold == FOLD_MAX;
	if (step->reduced.count)
		choose_shape(&folding);
	else
		folding.outputs = walk_tiling(folding.kept, TILE, 1);

	int64_t work = folding.outputs.width * folding.outputs.height * MAX(step->reduced.count, 1);

	if (work >= 2 * TASK && folding.outputs.count < ENOUGH_TASKS) {
		folding.parts = MIN(MIN(work / TASK, step->reduced.count / SHORTEST_PART),
				    MIN(folding.runs.count, ENOUGH_TASKS / folding.outputs.count));
		if (folding.parts > 1)
			return fold_in_parts(&folding);
		folding.parts = 1;
	}
	folding.tiles_per_task = MAX(TASK / work, 1);
	parallel_for(div_round_up(folding.outputs.count, folding.tiles_per_task), fold_tiles,
		     &folding);
	return 0;
}
