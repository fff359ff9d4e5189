/*
 * The one iteration plan: axes that several operands move along together, fastest first. Copies
 * and operations, on the CPU and on a GPU, all follow one. It holds no pointer, and goes by value.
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

/* A place in a walk, cut into tiles over its first two axes. */
struct tile_cursor {
	int64_t width, height; /* of this tile */
	int64_t offsets[WALK_OPERANDS];
	int64_t index[SHMBUF_MAX_RANK];
};

struct tiling {
	int64_t width, height; /* of a whole tile */
	int64_t count;
};

/* The walk must not be empty. Sizes are cut down to those of the axes. */
struct tiling walk_tiling(const struct walk *walk, int64_t width, int64_t height);
void tile_seek(struct tile_cursor *cursor, const struct walk *walk, const struct tiling *tiling,
	       int64_t tile);
void tile_next(struct tile_cursor *cursor, const struct walk *walk, const struct tiling *tiling);

#endif
