/* An elementwise kernel: tiles over its first two axes, shared among the threads. */
#include "ops/cpu/cpu.h"

/* Rows this long are taken where they lie, one by one. Shorter ones are packed into one run. */
#define LONG_ROW 128
#define LONG_ROW_BYTES 256 /* or this long */

/* Smaller, so that the operands and their converted copies fit in the L1 cache together. */
#define CONVERTED_TILE (TILE / 2)

struct map {
	const struct kernel *kernel;
	struct walk walk;
	struct tiling tiling;
	bool streamed, by_rows;
};

static void map_tiles(void *context, size_t task)
{
	const struct map *map = context;
	const struct kernel *kernel = map->kernel;
	const struct walk_axis *axes = map->walk.axes;
	enum shmbuf_dtype dtype = kernel->dtypes[KERNEL_OUT];
	struct grid grids[WALK_OPERANDS];
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, kernel);
	for (int i = 0; i < WALK_OPERANDS; i++)
		grids[i] = (struct grid){ NULL, axes[0].strides[i], axes[1].strides[i] };
	for (tile_begin(&at, &map->tiling, task); at.left; tile_next(&at)) {
		for (int i = 0; i < WALK_OPERANDS; i++)
			if (kernel->data[i])
				grids[i].data = kernel->data[i] + at.offsets[i];

		struct grid out = grids[KERNEL_OUT];

		if (map->by_rows) {
			stage_evaluate_rows(&stage, out, grids, at.width, at.height);
		} else if (!map->streamed && is_stored_as(dtype, stage.terms) &&
			   grid_is_run(out, at.width, at.height, element_size(dtype))) {
			stage_evaluate(&stage, out.data, grids, at.width, at.height);
		} else {
			stage_evaluate(&stage, stage.results.bytes, grids, at.width, at.height);
			tile_store(dtype, out, stage.terms, stage.results.bytes, at.width,
				   at.height, map->streamed);
		}
	}
	if (map->streamed)
		ISA_SELECT(block_kernels)->stream_end();
}

static bool inputs_have_plain_rows(const struct kernel *kernel, enum shmbuf_dtype dtype)
{
	for (int i = 0; i < kernel->inputs; i++)
		if (kernel->data[i] &&
		    !has_plain_rows(kernel, i, kernel->kept.axes[0].strides[i], dtype))
			return false;
	return true;
}

/* An output that is also read is in the cache already. */
static bool should_stream(const struct kernel *kernel)
{
	int64_t size = element_size(kernel->dtypes[KERNEL_OUT]);

	for (int i = 0; i < kernel->inputs; i++)
		if (kernel->data[i] == kernel->data[KERNEL_OUT])
			return false;
	return kernel->kept.count * size >= (int64_t)SMALLEST_STREAMED &&
	       kernel->kept.axes[0].strides[KERNEL_OUT] == size &&
	       kernel->kept.axes[0].size >= 2 * LONG_ROW;
}

static int transposed_axis(const struct kernel *kernel)
{
	for (int i = 0; i < kernel->inputs; i++) {
		int finest =
			kernel->kept.axes[0].strides[i] ? walk_finest_axis(&kernel->kept, i) : 0;

		if (finest)
			return finest;
	}
	return 0;
}

void cpu_map(const struct kernel *kernel)
{
	struct map map;

	map.kernel = kernel;
	map.streamed = should_stream(kernel);
	walk_assign(&map.walk, &kernel->kept);
	const struct walk_axis *axes = map.walk.axes;
	int transposed = transposed_axis(kernel);
	enum shmbuf_dtype dtype = loop_dtype(kernel),
			  terms = is_half(dtype) ? dtype : term_dtype(&kernel->args);
	bool is_converted = !is_stored_as(kernel->dtypes[KERNEL_OUT], terms);
	int64_t tile = is_converted ? CONVERTED_TILE : TILE, width = MIN(axes[0].size, tile);

	bool is_long = width >= LONG_ROW || width * element_size(dtype) >= LONG_ROW_BYTES;

	map.by_rows = is_long && !map.streamed && !is_converted &&
		      axes[0].strides[KERNEL_OUT] == element_size(terms);

	int64_t height = width < LONG_ROW || map.by_rows ? tile / width : 1;

	if (transposed) {
		walk_raise_axis(&map.walk, transposed);
		width = MIN(width, MAX(map.by_rows ? LONG_ROW : LONG_ROW / 2,
				       TILE / axes[1].size & -STRIP));
		height = TILE / width;
	} else if (map.by_rows && inputs_have_plain_rows(kernel, dtype)) {
		width = MIN(axes[0].size, TASK);
		height = TASK / width;
	}
	map.tiling = walk_tiling(&map.walk, width, height);
	tiling_run(&map.tiling, TASK, map_tiles, &map);
}
