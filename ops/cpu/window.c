/* A reduction over a small window, as in pooling, which stays in registers. */
#include "ops/cpu/cpu.h"

#define MOST_OFFSETS 32

struct windowing {
	const struct kernel *kernel;
	const struct reduce_loops *loops;
	struct tiling tiling;
	int64_t offsets[MOST_OFFSETS];
};

static void window_tiles(void *context, size_t task)
{
	const struct windowing *windowing = context;
	const struct kernel *kernel = windowing->kernel;
	const struct walk_axis *axes = kernel->kept.axes;
	struct window_block block = { .offsets = windowing->offsets,
				      .offset_count = (int)kernel->reduced.count,
				      .x_row_stride = axes[1].strides[0],
				      .out_row_stride = axes[1].strides[KERNEL_OUT],
				      .divisor = kernel->args.divides ? kernel->args.divisor : 1,
				      .of_bools = kernel->dtypes[0] == SHMBUF_BOOL };
	struct tile_cursor at;

	for (tile_begin(&at, &windowing->tiling, task); at.left; tile_next(&at)) {
		block.x = kernel->data[0] + at.offsets[0];
		block.out = kernel->data[KERNEL_OUT] + at.offsets[KERNEL_OUT];
		block.width = at.width;
		block.height = at.height;
		windowing->loops->windows(kernel->args.reduce, &block);
	}
}

bool cpu_reduce_windows(const struct kernel *kernel, const struct reduce_loops *loops)
{
	const struct kernel_args *args = &kernel->args;
	const struct walk_axis *across = kernel->kept.axes;
	int64_t size = element_size(args->work), count = kernel->reduced.count;

	if ((is_integer(args->work) && args->reduce == REDUCE_SUM) || !count ||
	    count > MOST_OFFSETS || args->formula != F_COPY || args->reduce == REDUCE_PRODUCT ||
	    reduce_is_index(args->reduce) || across->size < loops->narrowest ||
	    !is_stored_as(kernel->dtypes[0], args->work) ||
	    kernel->dtypes[KERNEL_OUT] != kernel->dtypes[0] || across->strides[0] != size ||
	    across->strides[KERNEL_OUT] != size)
		return false;

	struct windowing windowing = { kernel, loops };
	int64_t outputs = TASK / count, width = across->size;

	/* The last tile must be a vector wide too. */
	if (width > outputs)
		for (width = outputs & -STRIP; (across->size - 1) % width + 1 < loops->narrowest;)
			width++;
	for (int i = 0; i < count; i++)
		windowing.offsets[i] = walk_offset(&kernel->reduced, 0, i);
	windowing.tiling = walk_tiling(&kernel->kept, width, outputs / width);
	tiling_run(&windowing.tiling, outputs, window_tiles, &windowing);
	return true;
}
