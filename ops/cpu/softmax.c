/* Softmax along rows, a few at a time, so that all passes find them in the cache. */
#include "ops/cpu/cpu.h"

#define MOST_ROWS STRIP

/* Shorter rows are packed into one run for exp(), or overlapping last strips would waste work. */
#define LONG_ROW 256

struct softmax {
	const struct kernel *kernel;
	const struct map_loops *maps;
	const struct reduce_loops *reduces;
	struct tiling tiling;
};

struct rows {
	char *data;
	int64_t stride;
};

static void reduce_rows(const struct softmax *softmax, enum reduce_op reduce, union scalar *accs,
			struct rows x, int64_t width, int64_t height)
{
	softmax->reduces->rows[reduce](&(struct reduce_block){ .accs = accs,
							       .width = width,
							       .height = height,
							       .x = x.data,
							       .x_row_stride = x.stride });
}

/* A formula of `x` and, for each row, one number from each of the lists. The second may be NULL. */
static void map_rows(const struct softmax *softmax, enum formula formula, struct rows out,
		     struct rows x, const union scalar *first, const union scalar *second,
		     int64_t width, int64_t height)
{
	int64_t size = element_size(softmax->kernel->args.work);
	const union scalar *lists[] = { first, second };
	int count = second ? 2 : 1;
	union scalar strips[2][STRIP];
	struct loop_input in[] = { { NULL, INPUT_IS_RUN },
				   { (char *)strips[0] },
				   { (char *)strips[1] } };

	for (int64_t y = 0; y < height; y++) {
		for (int i = 0; i < count; i++) {
			float single = (float)lists[i][y].real;

			softmax->maps->splat(strips[i], size == sizeof(single)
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
			 const union scalar *shifts, int64_t width, int64_t height)
{
	int64_t size = element_size(softmax->kernel->args.work);

	map_rows(softmax, width < LONG_ROW ? F_SUBTRACT : F_SHIFTED_EXP, out, x, shifts, NULL,
		 width, height);
	if (width < LONG_ROW)
		map_with_tail(softmax->maps->formulas[F_EXP], out.data, size,
			      &(struct loop_input){ out.data, INPUT_IS_RUN }, 1, size,
			      width * height);
}

static void softmax_tile(const struct softmax *softmax, struct rows out, struct rows x,
			 int64_t height)
{
	const struct kernel *kernel = softmax->kernel;
	int64_t width = kernel->reduced.count, size = element_size(kernel->args.work);
	bool is_log = kernel->args.formula == F_LOG_SOFTMAX;
	union scalar shifts[MOST_ROWS], sums[MOST_ROWS];
	struct tile_buffer buffer;

	/* The logarithm needs x again, which `out` may be. */
	bool uses_buffer = is_log || width < LONG_ROW;
	struct rows terms = uses_buffer ? (struct rows){ buffer.bytes, width * size } : out;
	int64_t piece = uses_buffer ? TILE : width;

	for (int64_t y = 0; y < height; y++) {
		shifts[y].real = -INFINITY;
		sums[y].real = 0;
	}
	reduce_rows(softmax, REDUCE_MAX, shifts, x, width, height);
	for (int64_t done = 0; done < width; done += piece) {
		struct rows some = { x.data + done * size, x.stride };

		exponentiate(softmax, terms, some, shifts, MIN(width - done, piece), height);
		reduce_rows(softmax, REDUCE_SUM, sums, terms, MIN(width - done, piece), height);
	}
	if (is_log && height >= MOST_ROWS / 4)
		map_with_tail((*ISA_SELECT(map_loops))[SHMBUF_FLOAT64]->formulas[F_LOG],
			      (char *)sums, sizeof(*sums),
			      &(struct loop_input){ (char *)sums, INPUT_IS_RUN }, 1, sizeof(*sums),
			      height);
	else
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
	const struct kernel *kernel = softmax->kernel;
	const int64_t *along = kernel->reduced.axes[0].strides,
		      *down = kernel->kept.axes[0].strides;
	enum shmbuf_dtype work = kernel->args.work;
	int64_t width = kernel->reduced.count, packed = width * element_size(work);
	bool stages_input = !along[0] || !has_plain_rows(kernel, 0, along[0], work);
	bool stages_output = !has_plain_rows(kernel, KERNEL_OUT, along[KERNEL_OUT], work);
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, kernel);
	for (tile_begin(&at, &softmax->tiling, task); at.left; tile_next(&at)) {
		struct grid from = { kernel->data[0] + at.offsets[0], along[0], down[0] };
		struct grid to = { kernel->data[KERNEL_OUT] + at.offsets[KERNEL_OUT],
				   along[KERNEL_OUT], down[KERNEL_OUT] };
		struct rows x = { from.data, from.row_stride }, out = { to.data, to.row_stride };

		if (stages_input)
			x = (struct rows){
				(char *)stage_input(&stage, 0, work, from, width, at.width), packed
			};
		if (stages_output)
			out = (struct rows){ stage.results.bytes, packed };
		softmax_tile(softmax, out, x, at.width);
		if (stages_output)
			tile_store(kernel->dtypes[KERNEL_OUT], to, work, out.data, width, at.width,
				   false);
	}
}

void cpu_softmax_rows(const struct kernel *kernel)
{
	int64_t width = kernel->reduced.count;
	struct softmax softmax = { kernel, (*ISA_SELECT(map_loops))[kernel->args.work],
				   (*ISA_SELECT(reduce_loops))[kernel->args.work],
				   walk_tiling(&kernel->kept, MIN(MAX(TILE / width, 1), MOST_ROWS),
					       1) };

	tiling_run(&softmax.tiling, TASK / 2 / width, softmax_tiles, &softmax);
}
