/* Sorting and merging axes, and visiting the tiles of the result. */
#include "shmbuf/tensor/walk.h"

#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>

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

/* Add an axis behind the others, or with a `key`, behind those with smaller strides. */
static void insert_axis(struct walk *walk, const struct walk_axis *axis, int key)
{
	int at = walk->rank++;

	for (; key != WALK_IN_ORDER && at &&
	       coarseness(&walk->axes[at - 1], key) > coarseness(axis, key);
	     at--)
		walk->axes[at] = walk->axes[at - 1];
	walk->axes[at] = *axis;
}

/* In bytes, on the axis that is that far from the end. 0 where the operand is broadcast. */
static int64_t stride_on(const struct shmbuf_tensor *operand, int axis_from_end)
{
	int axis = operand ? operand->rank - axis_from_end : -1;

	if (axis < 0 || operand->shape[axis] == 1)
		return 0;
	return operand->strides[axis] * (int64_t)shmbuf_dtype_size(operand->dtype);
}

/* Sets `count`, and finishes the usual plan, in which all axes merge in C order into one. */
static bool plan_one_axis(struct walk *walk, const struct shmbuf_tensor *shape, unsigned axes,
			  const struct shmbuf_tensor *const *operands, int count)
{
	int64_t elements = 1;

	for (int axis = 0; axis < shape->rank; axis++)
		elements *= axes >> axis & 1 ? shape->shape[axis] : 1;
	walk->count = elements;
	walk->rank = 1;
	walk->axes[0] = (struct walk_axis){ .size = elements };
	walk->axes[1] = (struct walk_axis){ .size = 1 };
	for (int i = 0; elements != 1 && i < count; i++) {
		const struct shmbuf_tensor *operand = operands[i];
		int64_t run = 1, stride = 0;

		if (!operand)
			continue;
		for (int own = operand->rank, axis = shape->rank; own-- && axis--;) {
			if (!(axes >> axis & 1) || operand->shape[own] == 1)
				continue;
			if (run == 1)
				stride = operand->strides[own];
			if (operand->strides[own] != stride * run)
				return false;
			run *= operand->shape[own];
		}
		if (run == elements)
			walk->axes[0].strides[i] =
				stride * (int64_t)shmbuf_dtype_size(operand->dtype);
		else if (run != 1)
			return false;
	}
	return true;
}

void walk_plan(struct walk *walk, const struct shmbuf_tensor *shape, unsigned axes,
	       const struct shmbuf_tensor *const *operands, int count, int key)
{
	if (plan_one_axis(walk, shape, axes, operands, count))
		return;
	walk->rank = 0;
	for (int axis = shape->rank - 1; axis >= 0; axis--) {
		struct walk_axis next = { .size = shape->shape[axis] };

		if (!(axes >> axis & 1) || next.size == 1)
			continue;
		for (int i = 0; i < count; i++)
			next.strides[i] = stride_on(operands[i], shape->rank - axis);
		insert_axis(walk, &next, key);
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
	struct tiling tiling = { walk, MIN(width, axes[0].size), MIN(MAX(height, 1), axes[1].size),
				 1 };

	if (tiling.width < axes[0].size)
		tiling.count *= (int64_t)div_round_up(axes[0].size, tiling.width);
	if (tiling.height < axes[1].size)
		tiling.count *= (int64_t)div_round_up(axes[1].size, tiling.height);
	for (int axis = 2; axis < walk->rank; axis++)
		tiling.count *= axes[axis].size;
	return tiling;
}

void tiling_run(struct tiling *tiling, int64_t elements, void (*task)(void *context, size_t index),
		void *context)
{
	tiling->per_task = MAX(elements / (tiling->width * tiling->height), 1);
	parallel_for(div_round_up(tiling->count, tiling->per_task), task, context);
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

void tile_seek(struct tile_cursor *cursor, const struct tiling *tiling, int64_t first,
	       int64_t count)
{
	const struct walk *walk = tiling->walk;
	int64_t tile = first;

	cursor->tiling = tiling;
	cursor->left = count;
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

void tile_begin(struct tile_cursor *cursor, const struct tiling *tiling, size_t task)
{
	int64_t first = (int64_t)task * tiling->per_task;

	tile_seek(cursor, tiling, first, MIN(tiling->per_task, tiling->count - first));
}

void tile_next(struct tile_cursor *cursor)
{
	const struct tiling *tiling = cursor->tiling;
	const struct walk *walk = tiling->walk;

	if (!--cursor->left)
		return;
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
