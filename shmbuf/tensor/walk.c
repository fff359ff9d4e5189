/* Sorting and merging axes, and visiting the tiles of the result. */
#include "shmbuf/tensor/walk.h"

#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>

static int64_t stride_on(const struct shmbuf_tensor *operand, int axis_from_end)
{
	int axis = operand ? operand->rank - axis_from_end : -1;

	if (axis < 0 || operand->shape[axis] == 1)
		return 0;
	return operand->strides[axis] * (int64_t)shmbuf_dtype_size(operand->dtype);
}

/* The sort key of an axis. A stride of 0 wraps around, and so sorts last. */
static uint64_t coarseness(const struct walk_axis *axis, int operand)
{
	return (uint64_t)llabs(axis->strides[operand]) - 1;
}

static bool continues(const struct walk_axis *inner, const struct walk_axis *outer)
{
	for (int i = 0; i < WALK_OPERANDS; i++)
		if (outer->strides[i] != inner->strides[i] * inner->size)
			return false;
	return true;
}

static void merge_axes(struct walk *walk)
{
	int last = 0;

	for (int axis = 1; axis < walk->rank; axis++) {
		if (continues(&walk->axes[last], &walk->axes[axis]))
			walk->axes[last].size *= walk->axes[axis].size;
		else if (++last < axis)
			walk->axes[last] = walk->axes[axis];
	}
	walk->rank = last + 1;
}

void walk_plan(struct walk *walk, const struct shmbuf_tensor *shape, unsigned axes,
	       const struct shmbuf_tensor *const *operands, int count, int key)
{
	walk->count = 1;
	walk->rank = 0;
	walk->axes[0] = (struct walk_axis){ .size = 1 };
	for (int axis = shape->rank - 1; axis >= 0; axis--) {
		if (!(axes >> axis & 1) || shape->shape[axis] == 1)
			continue;

		struct walk_axis *next = &walk->axes[walk->rank++];

		*next = (struct walk_axis){ .size = shape->shape[axis] };
		walk->count *= next->size;
		for (int i = 0; i < count; i++)
			next->strides[i] = stride_on(operands[i], shape->rank - axis);
		for (; key != WALK_IN_ORDER && next > walk->axes &&
		       coarseness(next - 1, key) > coarseness(next, key);
		     next--) {
			struct walk_axis coarser = next[-1];

			next[-1] = *next;
			*next = coarser;
		}
	}
	merge_axes(walk);
	if (walk->rank == 1)
		walk->axes[1] = (struct walk_axis){ .size = 1 };
}

void walk_assign(struct walk *to, const struct walk *from)
{
	memcpy(to, from, offsetof(struct walk, axes) + MAX(from->rank, 2) * sizeof(from->axes[0]));
}

int walk_finest_axis(const struct walk *walk, int operand)
{
	int finest = 0;

	for (int axis = 1; axis < walk->rank; axis++)
		if (coarseness(&walk->axes[axis], operand) <
		    coarseness(&walk->axes[finest], operand))
			finest = axis;
	return finest;
}

void walk_raise_axis(struct walk *walk, int axis)
{
	struct walk_axis raised = walk->axes[axis];

	for (; axis > 1; axis--)
		walk->axes[axis] = walk->axes[axis - 1];
	walk->axes[axis] = raised;
}

struct tiling walk_tiling(const struct walk *walk, int64_t width, int64_t height)
{
	const struct walk_axis *axes = walk->axes;
	struct tiling tiling = { MIN(width, axes[0].size), MIN(MAX(height, 1), axes[1].size), 1 };

	if (tiling.width < axes[0].size)
		tiling.count *= (int64_t)div_round_up(axes[0].size, tiling.width);
	if (tiling.height < axes[1].size)
		tiling.count *= (int64_t)div_round_up(axes[1].size, tiling.height);
	for (int axis = 2; axis < walk->rank; axis++)
		tiling.count *= axes[axis].size;
	return tiling;
}

static int64_t extent_on(const struct tiling *tiling, int axis)
{
	return axis == 0 ? tiling->width : axis == 1 ? tiling->height : 1;
}

static void move(struct tile_cursor *cursor, const struct walk *walk, int axis, int64_t distance)
{
	cursor->index[axis] += distance;
	for (int i = 0; i < WALK_OPERANDS; i++)
		cursor->offsets[i] += distance * walk->axes[axis].strides[i];
}

static void measure(struct tile_cursor *cursor, const struct walk *walk,
		    const struct tiling *tiling)
{
	cursor->width = MIN(tiling->width, walk->axes[0].size - cursor->index[0]);
	cursor->height = MIN(tiling->height, walk->axes[1].size - cursor->index[1]);
}

void tile_seek(struct tile_cursor *cursor, const struct walk *walk, const struct tiling *tiling,
	       int64_t tile)
{
	for (int i = 0; i < WALK_OPERANDS; i++)
		cursor->offsets[i] = 0;
	cursor->index[0] = cursor->index[1] = 0;
	for (int axis = 2; axis < walk->rank; axis++)
		cursor->index[axis] = 0;
	for (int axis = 0; tile; axis++) {
		int64_t extent = extent_on(tiling, axis);
		int64_t tiles = (int64_t)div_round_up(walk->axes[axis].size, extent);

		move(cursor, walk, axis, tile % tiles * extent);
		tile /= tiles;
	}
	measure(cursor, walk, tiling);
}

void tile_next(struct tile_cursor *cursor, const struct walk *walk, const struct tiling *tiling)
{
	for (int axis = 0; axis < walk->rank; axis++) {
		int64_t extent = extent_on(tiling, axis);

		if (cursor->index[axis] + extent < walk->axes[axis].size) {
			move(cursor, walk, axis, extent);
			break;
		}
		move(cursor, walk, axis, -cursor->index[axis]);
	}
	measure(cursor, walk, tiling);
}
