/* Running kernels on the CPU. All of it happens inside parallel_for(). */
#ifndef OPS_CPU_CPU_H
#define OPS_CPU_CPU_H

#include "ops/cpu/loops.h"
#include "shmbuf/tensor/block.h"

/* Run kernels in order, and stop at the first failure. */
int cpu_run_all(const struct kernel *kernels, size_t count);

/* Run one kernel. The caller must be a task of parallel_for(). */
int cpu_run(const struct kernel *kernel);

/* Whether the kernel is small and contiguous, so that it needs no tiles and no threads. */
bool cpu_kernel_is_flat(const struct kernel *kernel);

void cpu_map(const struct kernel *kernel);
void cpu_softmax_rows(const struct kernel *kernel);
int cpu_reduce(const struct kernel *kernel);

/* Quicker ways for some reductions. Each returns false if the kernel is not of its kind. */
bool cpu_reduce_windows(const struct kernel *kernel, const struct reduce_loops *loops);
bool cpu_reduce_pairs(const struct kernel *kernel, const struct reduce_loops *loops);

/* The reduction loop that also computes the formula, or 0 if that needs a pass of its own. */
int fused_loop(const struct kernel_args *args);

#define TILE 2048		/* the most elements that are staged at a time */
#define TASK ((int64_t)1 << 15) /* elements in one task of parallel_for() */

/* The extra strip keeps the buffers of a stage from falling in the same cache sets. */
struct tile_buffer {
	_Alignas(CACHE_LINE) char bytes[(TILE + STRIP) * sizeof(union scalar)];
};

/* One thread's staging buffers. They keep a broadcast input that repeats from tile to tile. */
struct stage {
	const struct kernel *kernel;
	const struct map_loops *loops;
	map_loop *loop;
	enum shmbuf_dtype dtype, terms; /* of the loop's runs, going in and coming out */
	struct staged {
		const char *source;
		int64_t width, height;
		enum shmbuf_dtype dtype;
	} staged[KERNEL_INPUTS];
	struct tile_buffer inputs[KERNEL_INPUTS], results;
};

void stage_begin(struct stage *stage, const struct kernel *kernel);

/* The dtype of the runs that an elementwise kernel's loop takes: the work type or a 16-bit float.
 */
enum shmbuf_dtype loop_dtype(const struct kernel *kernel);

static inline bool is_stored_as(enum shmbuf_dtype dtype, enum shmbuf_dtype work)
{
	return dtype == work || (dtype == SHMBUF_BOOL && work == SHMBUF_UINT8);
}

static inline bool is_half(enum shmbuf_dtype dtype)
{
	return dtype == SHMBUF_FLOAT16 || dtype == SHMBUF_BFLOAT16;
}

/* The dtype of the values that the kernel's formula gives. */
static inline enum shmbuf_dtype term_dtype(const struct kernel_args *args)
{
	return formula_is_test(args->formula) ? SHMBUF_UINT8 : args->work;
}

/* Whether each row of an input is a run of `dtype`, or one element of the work type repeated. */
static inline bool has_plain_rows(const struct kernel *kernel, int input, int64_t stride_along_row,
				  enum shmbuf_dtype dtype)
{
	if (!stride_along_row)
		return is_stored_as(kernel->dtypes[input], kernel->args.work);
	return is_stored_as(kernel->dtypes[input], dtype) &&
	       stride_along_row == element_size(dtype);
}

static inline bool grid_is_run(struct grid grid, int64_t width, int64_t height, int64_t size)
{
	return (width == 1 || grid.stride == size) &&
	       (height == 1 || grid.row_stride == width * size);
}

/* An input's elements as one run of `work`. At most TILE, unless they are that already. */
const char *stage_input(struct stage *stage, int input, enum shmbuf_dtype work, struct grid from,
			int64_t width, int64_t height);

/* The kernel's formula over a tile of each input, into one run. */
void stage_evaluate(struct stage *stage, void *out, const struct grid *inputs, int64_t width,
		    int64_t height);

/* The same, row by row, for an output with contiguous rows. Such inputs then need no packing. */
void stage_evaluate_rows(struct stage *stage, struct grid out, const struct grid *inputs,
			 int64_t width, int64_t height);

/* Convert a run of at most TILE values, and put them in their places. Integers wrap around. */
void tile_store(enum shmbuf_dtype dtype, struct grid to, enum shmbuf_dtype values_dtype,
		const void *values, int64_t width, int64_t height, bool streamed);

/* A loop over any count of elements, which take `size` bytes going in and `out_size` coming out. */
void map_with_tail(map_loop *loop, char *out, size_t out_size, const struct loop_input *in,
		   int inputs, size_t size, size_t count);

#endif
