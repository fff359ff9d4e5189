/*
 * A sum of strided tensors on the CPU, tile by tile in the order of the output's memory. An operand
 * whose tile is not one run of memory goes through a buffer that stays in the cache.
 */
#include "codecs/accumulate/pass.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/block.h"
#include "shmbuf/tensor/walk.h"

#include <stdlib.h>

#define STRIDED_INPUTS 32
#define BUFFER_BYTES (32 * KIB)

/* Rows of this many bytes are worth a call of their own, which saves copying them. */
#define LONG_ROW 512
#define SHORTEST_ROW 128 /* elements; of fewer, a vector loop repeats or pads too many */

/* Non-temporal stores gain on rows this long, even if the first and last cache lines are partial.
 */
#define STREAMED_ROW (16 * KIB)

/* A tile that transposes spans this many elements of each row that it writes. */
#define TRANSPOSED_WIDTH 64

/* A tile of fewer elements costs more in calls than in work. */
#define SMALL_TILE 128

/* The output is operand 0. The walk has one for each distinct layout, with strides in elements. */
struct strided {
	struct walk walk;
	struct tiling tiling;
	bool rows_in_place; /* each row of a tile is summed where it lies */
	uint8_t layout_of[STRIDED_INPUTS + 1];
};

static const struct shmbuf_tensor *operand_of(const struct sum *sum, size_t index)
{
	return index ? &sum->inputs[index - 1] : sum->out;
}

/* Returns how many layouts there are, counting no further than a walk can take. */
static int find_layouts(const struct sum *sum, const struct shmbuf_tensor **layouts,
			uint8_t *layout_of)
{
	int count = 0;

	for (size_t i = 0; i <= sum->input_count; i++) {
		int at = 0;

		while (at < count && !tensor_same_strides(layouts[at], operand_of(sum, i)))
			at++;
		if (at == WALK_OPERANDS)
			break;
		if (at == count)
			layouts[count++] = operand_of(sum, i);
		layout_of[i] = at;
	}
	return count;
}

bool cpu_takes_strides(const struct sum *sum)
{
	const struct shmbuf_tensor *layouts[WALK_OPERANDS];
	uint8_t layout_of[STRIDED_INPUTS + 1];

	/* One layout is left for the C order of any copies that staging makes. */
	return sum->input_count <= STRIDED_INPUTS && sum_is_elementwise(sum) &&
	       find_layouts(sum, layouts, layout_of) < WALK_OPERANDS;
}

static bool is_run(const struct walk *walk, int layout, int64_t width, int64_t height)
{
	return (width == 1 || walk->axes[0].strides[layout] == 1) &&
	       (height == 1 || walk->axes[1].strides[layout] == width);
}

/* Choose the axis that tiles span beside the first. Returns whether an operand is transposed. */
static bool choose_second_axis(struct walk *walk, int layout_count)
{
	int chosen = 0, longest = 1;

	for (int layout = 1; layout < layout_count && !chosen; layout++)
		chosen = walk->axes[0].strides[layout] ? walk_finest_axis(walk, layout) : 0;
	for (int axis = 2; axis < walk->rank; axis++)
		longest = walk->axes[axis].size > walk->axes[longest].size ? axis : longest;

	bool is_small = walk->axes[0].size * walk->axes[MAX(chosen, 1)].size < SMALL_TILE;

	walk_raise_axis(walk, is_small ? longest : MAX(chosen, 1));
	return chosen;
}

/* Whether an operand has rows that can be used in place only one at a time. */
static bool has_gaps_between_rows(const struct walk *walk, int layout_count)
{
	for (int layout = 0; layout < layout_count; layout++)
		if (walk->axes[0].strides[layout] == 1 && walk->axes[1].strides[layout] &&
		    !is_run(walk, layout, walk->axes[0].size, 2))
			return true;
	return false;
}

static void choose_tiles(struct strided *strided, const struct sum *sum, int layout_count)
{
	struct walk *walk = &strided->walk;
	bool transposes = choose_second_axis(walk, layout_count);
	int64_t width = walk->axes[0].size, buffered = 0, widest = 0;

	for (size_t i = 0; i <= sum->input_count; i++)
		widest = MAX(widest, element_size(operand_of(sum, i)->dtype));

	bool by_rows = !transposes && width >= SHORTEST_ROW && width * widest >= LONG_ROW &&
		       has_gaps_between_rows(walk, layout_count);

	for (size_t i = 0; i <= sum->input_count; i++)
		if (transposes || !is_run(walk, strided->layout_of[i], width, by_rows ? 1 : 2))
			buffered += element_size(operand_of(sum, i)->dtype);

	int64_t most = MIN(CODEC_TILE, BUFFER_BYTES / MAX(buffered, 1) & -CACHE_LINE);

	if (transposes)
		width = MIN(width, MAX(TRANSPOSED_WIDTH, most / walk->axes[1].size & -CACHE_LINE));
	else if (2 * width > most)
		by_rows = true;
	width = MIN(width, most);
	strided->rows_in_place = !buffered && by_rows;
	strided->tiling = walk_tiling(walk, width,
				      strided->rows_in_place ? CODEC_CHUNK / width
				      : by_rows		     ? 1
							     : most / width);
	strided->tiling.per_task = CODEC_CHUNK / (strided->tiling.width * strided->tiling.height);
}

int strided_plan(struct pass *pass)
{
	const struct sum *sum = pass->sum;
	const struct shmbuf_tensor *layouts[WALK_OPERANDS];
	struct strided *strided = malloc(sizeof(*strided));

	if (!strided)
		return fail_alloc();

	int count = find_layouts(sum, layouts, strided->layout_of);
	struct walk *walk = &strided->walk;

	walk_plan(walk, sum->out, ~0U, layouts, count, 0);
	for (int layout = 0; layout < count; layout++)
		for (int axis = 0; axis < walk->rank; axis++)
			walk->axes[axis].strides[layout] >>=
				__builtin_ctz(element_size(layouts[layout]->dtype));
	choose_tiles(strided, sum, count);
	pass->strided = strided;
	pass->task_count = div_round_up(strided->tiling.count, strided->tiling.per_task);
	return 0;
}

static struct grid tile_of(const struct pass *pass, const struct tile_cursor *at, size_t index)
{
	const struct shmbuf_tensor *tensor = operand_of(pass->sum, index);
	const struct walk_axis *axes = pass->strided->walk.axes;
	int64_t size = element_size(tensor->dtype);
	int layout = pass->strided->layout_of[index];

	return (struct grid){ (char *)tensor->data + at->offsets[layout] * size,
			      axes[0].strides[layout] * size, axes[1].strides[layout] * size };
}

/* Non-temporal stores pay only if they fill whole cache lines. */
static bool can_stream(const struct pass *pass, struct grid to, int64_t row_bytes)
{
	return pass->put == PUT_STREAM &&
	       (row_bytes >= (int64_t)STREAMED_ROW
			? (uintptr_t)to.data % 16
			: ((uintptr_t)to.data | to.row_stride | row_bytes) % CACHE_LINE) == 0;
}

static void scatter(const struct pass *pass, const struct tile_cursor *at, struct grid to,
		    struct grid from)
{
	const struct block_kernels *kernels = ISA_SELECT(block_kernels);

	if (to.stride != from.stride || !can_stream(pass, to, from.row_stride)) {
		kernels->copy(to, from, at->width, at->height, from.stride);
		return;
	}
	for (int64_t y = 0; y < at->height; y++)
		kernels->stream(to.data + y * to.row_stride, from.data + y * from.row_stride,
				from.row_stride);
}

static void sum_rows(struct pass *pass, const struct tile_cursor *at)
{
	struct grid out = tile_of(pass, at, 0);
	const char *elements[STRIDED_INPUTS];
	int64_t row_strides[STRIDED_INPUTS];
	size_t count = pass->sum->input_count;
	struct run run = { pass, 0, at->width, out.data, .elements = elements };

	for (size_t i = 0; i < count; i++) {
		struct grid from = tile_of(pass, at, i + 1);

		elements[i] = from.data;
		row_strides[i] = from.row_stride;
	}
	for (int64_t y = 0; y < at->height; y++) {
		run.put = can_stream(pass, out, at->width * out.stride) ? PUT_STREAM : PUT_STORE;
		run_sum(&run);
		run.out = out.data += out.row_stride;
		for (size_t i = 0; i < count; i++)
			elements[i] += row_strides[i];
	}
}

static void sum_tiles(struct pass *pass, size_t task)
{
	const struct block_kernels *kernels = ISA_SELECT(block_kernels);
	const struct strided *strided = pass->strided;
	const struct tiling *tiling = &strided->tiling;
	const struct sum *sum = pass->sum;
	_Alignas(CACHE_LINE) char buffer[BUFFER_BYTES];
	const char *elements[STRIDED_INPUTS + 1];
	struct tile_cursor at;

	/* What each operand's part of the buffer holds. A broadcast one comes again and again. */
	struct {
		const char *source;
		int64_t width, height;
	} held[STRIDED_INPUTS + 1];

	memset(held, 0, (sum->input_count + 1) * sizeof(held[0]));
	for (tile_begin(&at, tiling, task); at.left; tile_next(&at)) {
		struct grid out = tile_of(pass, &at, 0);
		char *unused = buffer;

		for (size_t i = 0; i <= sum->input_count; i++) {
			struct grid from = tile_of(pass, &at, i);
			int64_t size = element_size(operand_of(sum, i)->dtype);

			elements[i] = from.data;
			if (is_run(&strided->walk, strided->layout_of[i], tiling->width,
				   tiling->height) &&
			    (tiling->width == strided->walk.axes[0].size || tiling->height == 1))
				continue;
			if ((i || sum->rule.add || pass->undoes) &&
			    (held[i].source != from.data || held[i].width != at.width ||
			     held[i].height < at.height))
				kernels->copy((struct grid){ unused, size, at.width * size }, from,
					      at.width, at.height, size);
			held[i].source = from.data;
			held[i].width = at.width;
			held[i].height = at.height;
			elements[i] = unused;
			unused += round_up(tiling->width * tiling->height, CACHE_LINE) * size;
		}

		int64_t size = element_size(sum->out->dtype);
		struct run run = { pass, 0, at.width * at.height, (char *)elements[0],
				   .elements = elements + 1 };

		if (run.out == out.data && can_stream(pass, out, (int64_t)run.count * size))
			run.put = PUT_STREAM;
		run_sum(&run);
		if (run.out != out.data)
			scatter(pass, &at, out, (struct grid){ run.out, size, at.width * size });
	}
}

void strided_task(struct pass *pass, size_t task)
{
	struct tile_cursor at;

	if (!pass->strided->rows_in_place)
		sum_tiles(pass, task);
	else
		for (tile_begin(&at, &pass->strided->tiling, task); at.left; tile_next(&at))
			sum_rows(pass, &at);
}
