/*
 * The one iteration plan: axes that several operands move along together, fastest first. Copies
 * and operations, on the CPU and on a GPU, all follow one. It holds no pointer, so kernels take it.
 */
#ifndef SHMBUF_TENSOR_WALK_H
#define SHMBUF_TENSOR_WALK_H

#include <shmbuf/tensor.h>

#define WALK_OPERANDS 5

struct walk_axis {
	int64_t size;
	int64_t strides[WALK_OPERANDS]; /* in bytes */
};

struct walk {
	int64_t count;
	int rank; /* at least 1; with 1, axes[1] is there too, and has size 1 */
	struct walk_axis axes[SHMBUF_MAX_RANK];
};

/* For `key`: visit the elements in the C order of their indices. */
#define WALK_IN_ORDER (-1)

/*
 * Plan the axes of `shape` whose bit is in `axes`: drop those of size 1, sort the rest by the
 * strides of operand `key`, and merge neighbours. Operands are broadcast to `shape`; NULL ones, and
 * those from `count` on, get strides of 0.
 */
void walk_plan(struct walk *walk, const struct shmbuf_tensor *shape, unsigned axes,
	       const struct shmbuf_tensor *const *operands, int count, int key);

/* Quicker than `*to = *from`, as it copies only the axes in use. */
void walk_assign(struct walk *to, const struct walk *from);

/* The axis on which `operand` has its smallest stride other than 0. */
int walk_finest_axis(const struct walk *walk, int operand);

/* Make `axis` the second one, so that tiles span it. */
void walk_raise_axis(struct walk *walk, int axis);

/* A walk, cut into tiles over its first two axes. */
struct tiling {
	const struct walk *walk;
	int64_t width, height; /* of a whole tile */
	int64_t count;
	int64_t per_task; /* set by tiling_run() */
};

/* The walk must not be empty. Sizes are cut down to those of the axes. */
struct tiling walk_tiling(const struct walk *walk, int64_t width, int64_t height);

/* parallel_for() with one task for about that many elements, but for one tile at least. */
void tiling_run(struct tiling *tiling, int64_t elements, void (*task)(void *context, size_t index),
		void *context);

/* A position in a run of tiles: `for (tile_begin(&at, tiling, task); at.left; tile_next(&at))` */
struct tile_cursor {
	const struct tiling *tiling;
	int64_t left;	       /* tiles in the run, this one included */
	int64_t width, height; /* of this tile */
	int64_t offsets[WALK_OPERANDS];
	int64_t index[SHMBUF_MAX_RANK];
};

void tile_seek(struct tile_cursor *cursor, const struct tiling *tiling, int64_t first,
	       int64_t count);
void tile_begin(struct tile_cursor *cursor, const struct tiling *tiling, size_t task);
void tile_next(struct tile_cursor *cursor);

/* memcpy() of one byte or more, on all threads. */
void parallel_memcpy(void *to, const void *from, int64_t size);

#endif
