/*
 * A reducing kernel. A task holds the accumulators of one tile of outputs, and passes over the
 * reduced axes. Where there are few such tiles, those axes are cut into parts as well, whose
 * accumulators are joined in order. None of the cuts depends on the number of threads.
 */
#include "ops/cpu/cpu.h"
#include "shmbuf/base/threads.h"

#include <shmbuf/pool.h>

#include <stdatomic.h>

#define ENOUGH_TASKS 64

/* A part takes at least this many elements for each accumulator, so that joining costs little. */
#define SHORTEST_PART 256

/* The hardware prefetcher does not follow more rows than this at once. */
#define STREAMED_ROWS 8

struct reduction {
	const struct kernel *kernel;
	const struct reduce_loops *loops; /* for the dtype that the formula gives */
	int loop;			  /* an index into them */
	bool fused; /* the loop takes the inputs, and not the formula's values */
	bool by_columns;
	bool packs_lines;  /* short rows that have one output are staged as one long row */
	bool is_thin;	   /* see reduce_thin_columns() */
	bool in_place;	   /* no input needs staging */
	bool unstaged;	   /* they are read by the loop of that name */
	int64_t narrowest; /* least width for a column loop */
	enum shmbuf_dtype acc_dtype;

	struct walk *kept, *reduced; /* copies, whose axes may change places */
	struct tiling outputs, runs;
	int64_t piece; /* outputs in one call of a loop */
	int64_t parts;
	union scalar *partials;

	/* An any() or all() with one output stops when it has reached this value. */
	int64_t decisive;
	_Atomic bool decided;
};

struct partial {
	union scalar *accs;
	int64_t *indices;
};

int fused_loop(const struct kernel_args *args)
{
	if (args->formula == F_COPY)
		return args->reduce;
	if (args->reduce != REDUCE_SUM || args->work < SHMBUF_FLOAT32)
		return 0;
	switch (args->formula) {
	case F_SQUARE:
		return REDUCE_SQUARES;
	case F_MULTIPLY:
		return REDUCE_DOT;
	case F_SQUARED_DIFFERENCE:
		return REDUCE_SQUARED_DIFFERENCES;
	case F_ABS_DIFFERENCE:
		return REDUCE_DIFFERENCES;
	default:
		return 0;
	}
}

static bool is_on_bools(const struct kernel *kernel)
{
	return formula_is_test(kernel->args.formula) ||
	       (kernel->args.formula == F_COPY && kernel->dtypes[0] == SHMBUF_BOOL);
}

static bool is_usable(const struct kernel *kernel, int input, int64_t stride_along_row,
		      bool may_repeat)
{
	return has_plain_rows(kernel, input, stride_along_row, kernel->args.work) &&
	       (stride_along_row || may_repeat);
}

/* Reduce `count` runs of `length` elements from `sources`: one for each output, or all for one. */
static void reduce_block(const struct reduction *reduction, struct stage *stage,
			 char *const *sources, int64_t count, int64_t length,
			 struct reduce_block *block)
{
	const struct kernel *kernel = reduction->kernel;
	bool by_columns = reduction->by_columns && count >= reduction->narrowest;
	const struct walk *across = by_columns ? reduction->kept : reduction->reduced;
	const struct walk_axis *down =
		block->one_acc ? &reduction->reduced->axes[1]
			       : (by_columns ? reduction->reduced : reduction->kept)->axes;
	int64_t width = by_columns ? count : length, height = by_columns ? length : count;
	int64_t packed_stride = width * element_size(term_dtype(&kernel->args));
	struct grid in[KERNEL_INPUTS] = { 0 };
	bool unstaged = reduction->unstaged && width >= reduction->narrowest &&
			by_columns == reduction->by_columns;

	for (int i = 0; i < kernel->inputs; i++)
		in[i] = (struct grid){ sources[i], across->axes[0].strides[i], down->strides[i] };
	if (!reduction->fused) {
		stage_evaluate(stage, stage->results.bytes, in, width, height);
		in[0] = (struct grid){ stage->results.bytes, 1, packed_stride };
	}
	for (int i = 0; reduction->fused && !unstaged && i < kernel->inputs; i++)
		if (reduction->packs_lines || !is_usable(kernel, i, in[i].stride, i && !by_columns))
			in[i] = (struct grid){ (char *)stage_input(stage, i, kernel->args.work,
								   in[i], width, height),
					       1, packed_stride };
	/* Lines that staging has packed are one row. */
	if (block->one_acc && in[0].row_stride == packed_stride && !unstaged &&
	    (kernel->inputs == 1 || !reduction->fused)) {
		width *= height;
		height = 1;
	}
	block->width = width;
	block->height = height;
	block->x = in[0].data;
	block->x_row_stride = in[0].row_stride;
	block->y = in[kernel->inputs > 1].data;
	block->y_row_stride = in[kernel->inputs > 1].row_stride;
	block->y_repeats = !in[kernel->inputs > 1].stride;
	if (unstaged)
		reduction->loops->unstaged(reduction->loop, kernel->dtypes[0], by_columns, block);
	else
		(by_columns ? reduction->loops->columns
			    : reduction->loops->rows)[reduction->loop](block);
}

/*
 * Columns that are too few for a vector. The loop reads on past the end of each row, into lanes
 * that are dropped. That would overrun the last rows, so this returns how many it took.
 */
static int64_t reduce_thin_columns(const struct reduction *reduction, char *const *sources,
				   int64_t count, int64_t length, const struct reduce_block *into)
{
	const struct kernel *kernel = reduction->kernel;
	int64_t stride = reduction->reduced->axes[0].strides[0], indices[STRIP] = { 0 };
	int64_t excess = (reduction->narrowest - count) * element_size(kernel->args.work);
	int64_t height = length - (int64_t)div_round_up(excess, stride);
	size_t indices_size = reduce_is_index(kernel->args.reduce) * count * sizeof(*indices);
	union scalar accs[STRIP] = { 0 };

	memcpy(accs, into->accs, count * sizeof(*accs));
	memcpy(indices, into->indices, indices_size);
	for (int64_t top = 0; top < height; top += 4 * COLUMN_ROWS)
		reduction->loops->columns[reduction->loop](&(struct reduce_block){
			accs, indices, into->first_index + top, reduction->narrowest,
			MIN(4 * COLUMN_ROWS, height - top), sources[0] + top * stride, sources[0],
			stride });
	memcpy(into->accs, accs, count * sizeof(*accs));
	memcpy(into->indices, indices, indices_size);
	return MAX(height, 0);
}

static void reduce_run(const struct reduction *reduction, struct stage *stage,
		       const struct tile_cursor *at, const struct tile_cursor *run, int64_t index,
		       struct partial into)
{
	const struct kernel *kernel = reduction->kernel;
	const struct walk_axis *axes = reduction->kept->axes;
	char *sources[KERNEL_INPUTS] = { 0 };
	struct reduce_block block;

	block.one_acc = run->height > 1;
	block.of_bools = is_on_bools(kernel);
	for (int64_t y = 0; y < at->height; y++) {
		for (int64_t x = 0; x < at->width; x += reduction->piece) {
			for (int i = 0; i < kernel->inputs; i++)
				if (kernel->data[i])
					sources[i] = kernel->data[i] + at->offsets[i] +
						     run->offsets[i] + x * axes[0].strides[i] +
						     y * axes[1].strides[i];
			block.accs = into.accs + y * at->width + x;
			block.indices = into.indices + y * at->width + x;
			block.first_index = index;

			int64_t count =
				block.one_acc ? run->height : MIN(reduction->piece, at->width - x);
			int64_t done = reduction->is_thin
					       ? reduce_thin_columns(reduction, sources, count,
								     run->width, &block)
					       : 0;

			if (done) {
				sources[0] += done * reduction->reduced->axes[0].strides[0];
				block.first_index += done;
			}
			reduce_block(reduction, stage, sources, count, run->width - done, &block);
		}
	}
}

static void accumulate(struct reduction *reduction, struct stage *stage,
		       const struct tile_cursor *at, int64_t part, struct partial into)
{
	const struct tiling *runs = &reduction->runs;
	int reduce = reduction->kernel->args.reduce;
	int64_t share = runs->count / reduction->parts, longer = runs->count % reduction->parts;
	int64_t first = part * share + MIN(part, longer), count = at->width * at->height;
	union scalar identity = reduce_identity(reduce, reduction->acc_dtype);
	struct tile_cursor run;

	for (int64_t i = 0; i < count; i++)
		into.accs[i] = identity;
	if (reduce_is_index(reduce))
		memset(into.indices, 0, count * sizeof(int64_t));
	if (!runs->count)
		return;
	tile_seek(&run, runs, first, share + (part < longer));

	int64_t index = 0;

	for (int axis = reduction->reduced->rank; first && axis--;)
		index = index * reduction->reduced->axes[axis].size + run.index[axis];

	for (; run.left && !reduction->decided; tile_next(&run)) {
		reduce_run(reduction, stage, at, &run, index, into);
		if (reduction->decisive >= 0 && (into.accs[0].integer != 0) == reduction->decisive)
			reduction->decided = true;
		index += run.width * run.height;
	}
}

static void mark(const struct reduction *reduction, struct grid out, const struct tile_cursor *at,
		 const int64_t *indices)
{
	for (int64_t y = 0; y < at->height; y++)
		for (int64_t x = 0; x < at->width; x++)
			out.data[x * out.stride + y * out.row_stride +
				 walk_offset(reduction->reduced, KERNEL_OUT, *indices++)] = 1;
}

static void finish(const struct reduction *reduction, const struct tile_cursor *at,
		   struct partial from)
{
	const struct kernel *kernel = reduction->kernel;
	const struct kernel_args *args = &kernel->args;
	const struct walk_axis *axes = reduction->kept->axes;
	struct grid out = { kernel->data[KERNEL_OUT] + at->offsets[KERNEL_OUT],
			    axes[0].strides[KERNEL_OUT], axes[1].strides[KERNEL_OUT] };
	enum shmbuf_dtype dtype = reduction->acc_dtype;
	int64_t count = at->width * at->height;

	if (args->sets_flag) {
		mark(reduction, out, at, from.indices);
		return;
	}
	if (reduce_is_index(args->reduce)) {
		tile_store(kernel->dtypes[KERNEL_OUT], out, SHMBUF_INT64, from.indices, at->width,
			   at->height, false);
		return;
	}
	if (args->divides && dtype != SHMBUF_FLOAT64) {
		for (int64_t i = 0; i < count; i++)
			from.accs[i].real = (double)from.accs[i].integer;
		dtype = SHMBUF_FLOAT64;
	}
	if (args->divides || args->roots) {
		struct kernel_args own = *args;

		for (int64_t i = 0; i < count; i++)
			from.accs[i].real = reduce_finish(&own, from.accs[i].real);
	}
	tile_store(kernel->dtypes[KERNEL_OUT], out, dtype, from.accs, at->width, at->height, false);
}

static void reduce_tiles(void *context, size_t task)
{
	struct reduction *reduction = context;
	_Alignas(CACHE_LINE) union scalar accs[TILE];
	_Alignas(CACHE_LINE) int64_t indices[TILE];
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, reduction->kernel);
	for (tile_begin(&at, &reduction->outputs, task); at.left; tile_next(&at)) {
		accumulate(reduction, &stage, &at, 0, (struct partial){ accs, indices });
		finish(reduction, &at, (struct partial){ accs, indices });
	}
}

/* Each part has its accumulators and then its indices, in cache lines of its own. */
static int64_t part_size(const struct reduction *reduction)
{
	return (int64_t)round_up(reduction->outputs.width * reduction->outputs.height,
				 CACHE_LINE / sizeof(union scalar));
}

static struct partial part_at(const struct reduction *reduction, int64_t index)
{
	union scalar *accs = reduction->partials + 2 * index * part_size(reduction);

	return (struct partial){ accs, &accs[part_size(reduction)].integer };
}

static void reduce_part(void *context, size_t task)
{
	struct reduction *reduction = context;
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, reduction->kernel);
	tile_seek(&at, &reduction->outputs, (int64_t)task / reduction->parts, 1);
	accumulate(reduction, &stage, &at, (int64_t)task % reduction->parts,
		   part_at(reduction, (int64_t)task));
}

static void join_parts(const struct reduction *reduction, int64_t tile)
{
	struct partial all = part_at(reduction, tile * reduction->parts);
	int reduce = reduction->kernel->args.reduce;
	struct tile_cursor at;

	tile_seek(&at, &reduction->outputs, tile, 1);
	for (int64_t part = 1; part < reduction->parts; part++) {
		struct partial next = part_at(reduction, tile * reduction->parts + part);

		for (int64_t i = 0; i < at.width * at.height; i++)
			if (reduce_join(reduce, reduction->acc_dtype, &all.accs[i], next.accs[i]) &&
			    reduce_is_index(reduce))
				all.indices[i] = next.indices[i];
	}
	finish(reduction, &at, all);
}

static int reduce_in_parts(struct reduction *reduction)
{
	int64_t tasks = reduction->outputs.count * reduction->parts;
	struct shmbuf_buffer *buffer;
	int err = shmbuf_pool_alloc(NULL, 2 * tasks * part_size(reduction) * sizeof(union scalar),
				    &buffer);

	if (err)
		return err;
	reduction->partials = shmbuf_buffer_data(buffer);
	parallel_for(tasks, reduce_part, reduction);
	for (int64_t tile = 0; tile < reduction->outputs.count; tile++)
		join_parts(reduction, tile);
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

static bool needs_no_staging(const struct reduction *reduction)
{
	const struct walk_axis *row =
		(reduction->by_columns ? reduction->kept : reduction->reduced)->axes;
	enum shmbuf_dtype dtype = reduction->kernel->dtypes[0], work = reduction->kernel->args.work;
	int loop = reduction->loop;

	if (!reduction->fused || !reduction->loops->unstaged || row->size < STRIP ||
	    loop == REDUCE_PRODUCT || (loop > REDUCE_MAX && loop != REDUCE_SQUARES))
		return false;
	if (dtype == work)
		return !reduction->by_columns && row->strides[0] == 2 * (int64_t)element_size(work);
	return work == SHMBUF_FLOAT32 && is_half(dtype) && row->strides[0] == sizeof(uint16_t);
}

static void choose_shape(struct reduction *reduction)
{
	const struct kernel *kernel = reduction->kernel;
	const struct walk_axis *kept = reduction->kept->axes, *reduced = reduction->reduced->axes;

	int64_t shortest_line = reduce_is_index(kernel->args.reduce) ? 8 * STRIP
				: is_integer(kernel->args.work)	     ? 4 * STRIP
								     : STRIP;

	if (reduced->size < STRIP)
		lead_with_long_axis(reduction->kept);
	reduction->packs_lines = kept->size == 1 && kernel->inputs == 1 && reduced->size > 2 &&
				 reduced->size < shortest_line && reduced[1].size > 1 &&
				 reduced->strides[0] == element_size(kernel->dtypes[0]);
	if (kept->size < reduction->narrowest && !reduce_is_index(kernel->args.reduce) &&
	    !reduction->packs_lines)
		lead_with_long_axis(reduction->reduced);

	bool outputs_are_closer =
		widest_stride(kernel, reduction->kept) < widest_stride(kernel, reduction->reduced);
	int64_t length, outputs, lines = 1, size = element_size(kernel->args.work);
	bool is_index = reduce_is_index(kernel->args.reduce);
	int64_t shortest = is_index && size == sizeof(float) ? 2 * STRIP : reduction->narrowest;

	reduction->by_columns = kept->size >= reduction->narrowest &&
				(outputs_are_closer || reduced->size < shortest);
	reduction->in_place = reduction->fused && !reduction->packs_lines;
	for (int i = 0; i < kernel->inputs; i++)
		reduction->in_place &=
			is_usable(kernel, i, (reduction->by_columns ? kept : reduced)->strides[i],
				  i && !reduction->by_columns);

	reduction->unstaged = needs_no_staging(reduction);
	reduction->in_place |= reduction->unstaged;

	if (reduction->by_columns) {
		int64_t rows = kept->size > TILE / 2
				       ? STREAMED_ROWS
				       : MAX(TILE / kept->size & -COLUMN_ROWS, COLUMN_ROWS);

		/* Or updating the accumulators, which are wider, would take longer than the rows.
		 */
		if (size < (int64_t)sizeof(float) && reduction->in_place)
			rows = MAX(rows, 2 * COLUMN_ROWS);
		length = MIN(reduced->size, rows);
		reduction->piece = reduction->in_place || kept->size * length <= TILE
					   ? TILE
					   : TILE / length & -STRIP;
		outputs = TILE;
	} else if (outputs_are_closer) {
		reduction->piece = outputs = kept->size;
		reduction->is_thin =
			reduction->fused && kernel->inputs == 1 && !reduction->unstaged &&
			is_usable(kernel, 0, kept->strides[0], false) && reduced->strides[0] > 0 &&
			outputs * 16 >= reduction->narrowest * MAX(size, 4);
		length = (reduction->is_thin ? TASK : TILE) / outputs & -STRIP;
	} else {
		bool reads_twice = is_index && reduction->acc_dtype != SHMBUF_FLOAT64;
		int64_t most = !reduction->in_place			 ? TILE
			       : reads_twice || reduction->decisive >= 0 ? 8 * TILE / MIN(size, 4)
									 : TASK;

		/* With one-byte elements a task of the usual size is too short to pay. */
		if (most == TASK && size == 1 && reduced->size > 4 * TASK)
			most = 4 * TASK;
		length = MIN(reduced->size, most);
		reduction->piece = most / length;
		outputs = length < reduced->size ? 1 : MIN(TILE, TASK / length);
		if (!(is_index && reduction->in_place) &&
		    MIN(reduction->piece, reduced[1].size) > kept->size) {
			lines = reduction->piece;
			reduction->piece = outputs = 1;
		}
	}
	reduction->runs = walk_tiling(reduction->reduced, length, lines);
	reduction->outputs =
		walk_tiling(reduction->kept, outputs, outputs / MIN(outputs, kept->size));
}

/* `loop` is the one that computes the formula too, or 0. */
static int run_reduction(const struct kernel *kernel, const struct reduce_loops *loops, int loop)
{
	const struct kernel_args *args = &kernel->args;
	struct walk kept, reduced;
	struct reduction reduction = {
		.kernel = kernel,
		.loops = loops,
		.loop = loop ? loop : args->reduce,
		.fused = loop,
		.narrowest = reduce_is_index(args->reduce) ? STRIP : loops->narrowest,
		.acc_dtype = acc_dtype(args),
		.kept = &kept,
		.reduced = &reduced,
		.parts = 1,
		.decisive = -1,
	};

	walk_assign(&kept, &kernel->kept);
	walk_assign(&reduced, &kernel->reduced);
	if (is_on_bools(kernel) && kernel->kept.count == 1 && reduction.acc_dtype == SHMBUF_INT64 &&
	    (args->reduce == REDUCE_MIN || args->reduce == REDUCE_MAX))
		reduction.decisive = args->reduce == REDUCE_MAX;
	if (kernel->reduced.count)
		choose_shape(&reduction);
	else
		reduction.outputs = walk_tiling(reduction.kept, TILE, 1);

	int64_t work =
		reduction.outputs.width * reduction.outputs.height * MAX(kernel->reduced.count, 1);

	if (work >= 2 * TASK && reduction.outputs.count < ENOUGH_TASKS) {
		reduction.parts =
			MIN(MIN(work / TASK, kernel->reduced.count / SHORTEST_PART),
			    MIN(reduction.runs.count, ENOUGH_TASKS / reduction.outputs.count));
		if (reduction.parts > 1)
			return reduce_in_parts(&reduction);
		reduction.parts = 1;
	}
	tiling_run(&reduction.outputs, TASK / MAX(kernel->reduced.count, 1), reduce_tiles,
		   &reduction);
	return 0;
}

static int count_nonzeros(struct kernel kernel)
{
	kernel.args.formula = F_COPY;
	kernel.inputs = 1;
	return run_reduction(&kernel, (*ISA_SELECT(reduce_loops))[kernel.args.work],
			     REDUCE_NONZEROS);
}

int cpu_reduce(const struct kernel *kernel)
{
	const struct kernel_args *args = &kernel->args;
	const struct reduce_loops *loops = (*ISA_SELECT(reduce_loops))[term_dtype(args)];

	if (cpu_reduce_windows(kernel, loops) || cpu_reduce_pairs(kernel, loops))
		return 0;
	if (args->formula == F_NOT_EQUAL && args->reduce == REDUCE_SUM && is_integer(args->work) &&
	    !kernel->data[1] && !kernel->constants[1].integer)
		return count_nonzeros(*kernel);
	return run_reduction(kernel, loops, fused_loop(args));
}
