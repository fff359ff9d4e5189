/* Bringing a rectangle of a step's operands to the vector loops, and its results back. */
#ifndef OPS_CPU_TILE_H
#define OPS_CPU_TILE_H

#include "ops/cpu/kernels.h"
#include "shmbuf/tensor/block.h"

#define TILE 2048		/* the most elements that are staged at a time */
#define TASK ((int64_t)1 << 15) /* elements in one thread's turn */

/* The extra strip keeps the buffers of a stage from falling in the same cache sets. */
struct tile_buffer {
	_Alignas(CACHE_LINE) char bytes[(TILE + STRIP) * sizeof(union cell)];
};

/* One thread's room. A broadcast input is often the same from tile to tile, and is kept. */
struct stage {
	const struct step *step;
	const struct map_loops *loops;
	struct staged {
		const char *source;
		int64_t width, height;
	} staged[STEP_INPUTS];
	struct tile_buffer inputs[STEP_INPUTS], results;
};

void stage_begin(struct stage *stage, const struct step *step);

static inline bool is_stored_as(enum shmbuf_dtype dtype, enum shmbuf_dtype work)
{
	return dtype == work || (dtype == SHMBUF_BOOL && work == SHMBUF_UINT8);
}

static inline bool is_half(enum shmbuf_dtype dtype)
{
	return dtype == SHMBUF_FLOAT16 || dtype == SHMBUF_BFLOAT16;
}

/* The dtype of the values that the step's formula gives. */
static inline enum shmbuf_dtype term_dtype(const struct recipe *recipe)
{
	return formula_is_test(recipe->formula) ? SHMBUF_UINT8 : recipe->work;
}

/* Whether each row of an input is a run of the work type, or one such element repeated. */
static inline bool has_plain_rows(const struct step *step, int input, int64_t step_along_row)
{
	return is_stored_as(step->dtypes[input], step->recipe.work) &&
	       (!step_along_row || step_along_row == element_size(step->recipe.work));
}

static inline bool grid_is_run(struct grid grid, int64_t width, int64_t height, int64_t size)
{
	return (width == 1 || grid.stride == size) &&
	       (height == 1 || grid.row_stride == width * size);
}

/* An input's elements as one run of the work type. At most TILE, unless they are that already. */
const char *stage_input(struct stage *stage, int input, struct grid from, int64_t width,
			int64_t height);

/* The step's formula over a tile of each input, into one run. */
void stage_evaluate(struct stage *stage, void *out, const struct grid *inputs, int64_t width,
		    int64_t height);

/* The same into rows that are runs, one by one, which spares the packing of inputs that are too. */
void stage_evaluate_rows(struct stage *stage, struct grid out, const struct grid *inputs,
			 int64_t width, int64_t height);

/* Convert a run of at most TILE values, and put them in their places. Integers wrap around. */
void tile_store(enum shmbuf_dtype dtype, struct grid to, enum shmbuf_dtype values_dtype,
		const void *values, int64_t width, int64_t height, bool streamed);

/* A loop over any count of elements, which take `size` bytes going in and `out_size` coming out. */
void map_with_tail(map_loop *loop, char *out, size_t out_size, const struct feed *in, int inputs,
		   size_t size, size_t count);

#endif
