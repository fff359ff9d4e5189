/* Questions about a tensor's axes and the memory that it covers. */
#include "shmbuf/tensor/layout.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

int axis_resolve(int axis, int rank)
{
	if (axis < -rank || axis >= rank)
		return fail(EINVAL, "axis %d is out of range for a tensor of rank %d", axis, rank);
	return axis < 0 ? axis + rank : axis;
}

int axes_resolve(int count, const int *axes, int rank)
{
	int bits = 0;

	if (count < 0 || (count && !axes))
		return fail(EINVAL, "the list of axes is missing or has a negative length");
	if (!axes)
		return (1 << rank) - 1;
	for (int i = 0; i < count; i++) {
		int axis = axis_resolve(axes[i], rank);

		if (axis < 0)
			return axis;
		if (bits >> axis & 1)
			return fail(EINVAL, "axis %d is listed twice", axis);
		bits |= 1 << axis;
	}
	return bits;
}

bool tensors_may_overlap(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	struct byte_span first = tensor_span(a), second = tensor_span(b);
	int64_t distance = (int64_t)((uintptr_t)b->data - (uintptr_t)a->data);

	return a->device == b->device && first.high && second.high &&
	       first.low < distance + second.high && distance + second.low < first.high;
}

bool tensor_same_strides(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	for (int axis = 0; axis < a->rank; axis++)
		if (a->shape[axis] > 1 && a->strides[axis] != b->strides[axis])
			return false;
	return true;
}

static bool same_place_and_shape(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	return a->data == b->data && a->device == b->device && a->codec == b->codec &&
	       tensor_same_shape(a, b);
}

bool tensors_coincide(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	return same_place_and_shape(a, b) && tensor_same_strides(a, b) &&
	       shmbuf_dtype_size(a->dtype) == shmbuf_dtype_size(b->dtype);
}

bool tensors_are_same_view(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	if (!same_place_and_shape(a, b) || a->dtype != b->dtype)
		return false;
	return a->codec == SHMBUF_RAW ? tensor_same_strides(a, b)
				      : a->encoded_size == b->encoded_size;
}

void axes_by_stride(const struct shmbuf_tensor *tensor, int order[SHMBUF_MAX_RANK])
{
	const int64_t *strides = tensor->strides;

	for (int placed = 0; placed < tensor->rank; placed++) {
		int axis = tensor->rank - 1 - placed, at = placed;

		for (; at && llabs(strides[order[at - 1]]) > llabs(strides[axis]); at--)
			order[at] = order[at - 1];
		order[at] = axis;
	}
}

void order_like(struct shmbuf_tensor *tensor, const struct shmbuf_tensor *like)
{
	int order[SHMBUF_MAX_RANK];
	int64_t stride = 1;
	bool in_c_order = shmbuf_tensor_is_contiguous(like);

	/* A broadcast axis says nothing about where it belongs. */
	for (int axis = 0; axis < like->rank; axis++)
		in_c_order |= !like->strides[axis] && like->shape[axis] > 1;
	if (!in_c_order)
		axes_by_stride(like, order);
	for (int i = 0; i < tensor->rank; i++) {
		int axis = in_c_order ? tensor->rank - 1 - i : order[i];

		tensor->strides[axis] = stride;
		stride *= MAX(tensor->shape[axis], 1);
	}
}

/* Each stride must exceed the reach of the smaller ones, as in any view of a contiguous tensor. */
int tensor_check_distinct(const struct shmbuf_tensor *tensor)
{
	int order[SHMBUF_MAX_RANK];
	int64_t reach = 0;

	if (shmbuf_tensor_is_contiguous(tensor))
		return 0;
	axes_by_stride(tensor, order);
	for (int i = 0; i < tensor->rank; i++) {
		int64_t size = tensor->shape[order[i]], stride = llabs(tensor->strides[order[i]]);

		if (size > 1 && stride <= reach)
			return fail(EINVAL, "the output overlaps itself along axis %d", order[i]);
		reach += (size - 1) * stride;
	}
	return 0;
}
