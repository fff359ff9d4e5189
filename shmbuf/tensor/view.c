/* Views: other ways to index the same memory. */
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/layout.h"

#include <shmbuf/view.h>

#include <inttypes.h>

static int check_viewable(const struct shmbuf_tensor *tensor)
{
	int err = tensor_check_fields(tensor);

	if (!err && tensor->codec != SHMBUF_RAW)
		return fail(EINVAL, "an encoded tensor has no views; decode it first");
	return err;
}

/* @return the axis of a viewable tensor, counted from the start; or a negative errno. */
static int check_axis(const struct shmbuf_tensor *tensor, int axis)
{
	int err = check_viewable(tensor);

	return err ? err : axis_resolve(axis, tensor->rank);
}

static int check_order(enum shmbuf_order order)
{
	return (unsigned)order <= SHMBUF_FORTRAN_ORDER ? 0
						       : fail(EINVAL, "%d is not an order", order);
}

/* Hand out `view`, whose first element lies `offset` elements after the tensor's. */
static int publish(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		   struct shmbuf_tensor *view, int64_t offset)
{
	view->data = tensor->data;
	view->buffer = out == tensor ? tensor->buffer : shmbuf_buffer_ref(tensor->buffer);
	view->device = tensor->device;
	view->flags |= tensor->flags;
	if (shmbuf_tensor_count(view))
		view->data = (char *)view->data + offset * (int64_t)shmbuf_dtype_size(view->dtype);
	*out = *view;
	return 0;
}

static void append_axis(struct shmbuf_tensor *view, const struct shmbuf_tensor *tensor, int axis)
{
	view->shape[view->rank] = tensor->shape[axis];
	view->strides[view->rank++] = tensor->strides[axis];
}

static struct shmbuf_tensor reversed(const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor view = { .dtype = tensor->dtype };

	for (int axis = tensor->rank - 1; axis >= 0; axis--)
		append_axis(&view, tensor, axis);
	return view;
}

int shmbuf_tensor_alloc_ordered(struct shmbuf_tensor *out, struct shmbuf_pool *pool,
				enum shmbuf_dtype dtype, int rank, const int64_t *shape,
				enum shmbuf_order order)
{
	int err = check_order(order);
	int64_t stride = 1;

	if (!err)
		err = shmbuf_tensor_alloc(out, pool, dtype, rank, shape);
	for (int axis = 0; !err && order == SHMBUF_FORTRAN_ORDER && axis < rank; axis++) {
		out->strides[axis] = stride;
		stride *= MAX(shape[axis], 1);
	}
	if (!err)
		status_describe(&out->buffer->record->buffer, out, NULL);
	return err;
}

bool shmbuf_tensor_has_order(const struct shmbuf_tensor *tensor, enum shmbuf_order order)
{
	if (order == SHMBUF_C_ORDER)
		return shmbuf_tensor_is_contiguous(tensor);

	struct shmbuf_tensor view = reversed(tensor);

	return order == SHMBUF_FORTRAN_ORDER && tensor->codec == SHMBUF_RAW &&
	       shmbuf_tensor_is_contiguous(&view);
}

static int64_t clamp_bound(int64_t bound, int64_t size, int64_t step)
{
	if (bound < 0)
		return MAX(bound + size, step < 0 ? -1 : 0);
	return MIN(bound, step < 0 ? size - 1 : size);
}

int shmbuf_tensor_slice(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int axis,
			int64_t start, int64_t stop, int64_t step)
{
	axis = check_axis(tensor, axis);
	if (axis < 0)
		return axis;
	if (!step)
		return fail(EINVAL, "a slice's step cannot be 0");

	struct shmbuf_tensor view = *tensor;

	start = clamp_bound(start, tensor->shape[axis], step);
	stop = clamp_bound(stop, tensor->shape[axis], step);
	if (step > 0)
		view.shape[axis] = stop > start ? (stop - start - 1) / step + 1 : 0;
	else
		view.shape[axis] = stop < start ? (stop - start + 1) / step + 1 : 0;
	if (!shmbuf_tensor_count(&view))
		return publish(out, tensor, &view, 0);
	if (view.shape[axis] > 1)
		view.strides[axis] *= step;
	return publish(out, tensor, &view, start * tensor->strides[axis]);
}

int shmbuf_tensor_select(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int axis,
			 int64_t index)
{
	int others[SHMBUF_MAX_RANK];

	axis = check_axis(tensor, axis);
	if (axis < 0)
		return axis;
	for (int i = 0; i < tensor->rank - 1; i++)
		others[i] = i + (i >= axis);
	return shmbuf_tensor_along(out, tensor, tensor->rank - 1, others, index);
}

int shmbuf_tensor_permute(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			  const int *axes)
{
	struct shmbuf_tensor view = { .dtype = tensor->dtype };
	int err = check_viewable(tensor);

	if (!err && axes)
		err = axes_resolve(tensor->rank, axes, tensor->rank);
	if (err < 0)
		return err;
	for (int i = 0; i < tensor->rank; i++)
		append_axis(&view, tensor, axis_resolve(axes ? axes[i] : -1 - i, tensor->rank));
	return publish(out, tensor, &view, 0);
}

static int describe_reshaped(struct shmbuf_tensor *view, const struct shmbuf_tensor *tensor,
			     int rank, const int64_t *shape)
{
	int64_t sizes[SHMBUF_MAX_RANK], count = shmbuf_tensor_count(tensor);
	int open = -1;

	for (int axis = 0; axis < MIN(rank, SHMBUF_MAX_RANK); axis++) {
		if (shape[axis] == -1 && open >= 0)
			return fail(EINVAL, "only one size may be -1");
		if (shape[axis] == -1)
			open = axis;
		sizes[axis] = axis == open ? 1 : shape[axis];
	}

	int err = tensor_describe(view, tensor->dtype, rank, sizes);

	if (err)
		return err;

	int64_t known = shmbuf_tensor_count(view);

	if (open >= 0 ? !known || count % known : known != count) {
		if (open >= 0)
			view->shape[open] = -1;
		return fail(EINVAL, "cannot reshape %s to %s", format_shape(tensor).text,
			    format_shape(view).text);
	}
	if (open >= 0)
		sizes[open] = count / known;
	return tensor_describe(view, tensor->dtype, rank, sizes);
}

/* Cut each new axis, from the last, out of a run of the old axes that has one even stride. */
static bool restride(struct shmbuf_tensor *view, const struct shmbuf_tensor *tensor)
{
	int64_t left = 1, stride = 1;
	int old = tensor->rank;

	for (int axis = view->rank - 1; axis >= 0; axis--) {
		while (left % view->shape[axis]) {
			if (tensor->shape[--old] == 1)
				continue;
			if (left == 1)
				stride = tensor->strides[old];
			else if (tensor->strides[old] != stride * left)
				return false;
			left *= tensor->shape[old];
		}
		view->strides[axis] = stride;
		stride *= view->shape[axis];
		left /= view->shape[axis];
	}
	return true;
}

int shmbuf_tensor_reshape(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int rank,
			  const int64_t *shape, enum shmbuf_order order)
{
	struct shmbuf_tensor view, old;
	int err = check_viewable(tensor);

	if (!err)
		err = check_order(order);
	if (!err)
		err = describe_reshaped(&view, tensor, rank, shape);
	if (err)
		return err;
	if (!shmbuf_tensor_count(tensor))
		return publish(out, tensor, &view, 0);
	old = order == SHMBUF_C_ORDER ? *tensor : reversed(tensor);
	if (order != SHMBUF_C_ORDER)
		view = reversed(&view);

	bool possible = restride(&view, &old);

	if (order != SHMBUF_C_ORDER)
		view = reversed(&view);
	if (!possible)
		return fail(EXDEV, "with its strides, only a copy of %s can be reshaped to %s",
			    format_shape(tensor).text, format_shape(&view).text);
	return publish(out, tensor, &view, 0);
}

int shmbuf_tensor_broadcast(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int rank,
			    const int64_t *shape)
{
	struct shmbuf_tensor view;
	int err = check_viewable(tensor);

	if (!err)
		err = tensor_describe(&view, tensor->dtype, rank, shape);
	if (err)
		return err;

	bool fits = rank >= tensor->rank;

	for (int axis = 0, old = tensor->rank - rank; fits && axis < rank; axis++, old++) {
		bool repeated = old < 0 || tensor->shape[old] == 1;

		fits = repeated || tensor->shape[old] == shape[axis];
		view.strides[axis] = repeated ? 0 : tensor->strides[old];
	}
	if (!fits)
		return fail(EINVAL, "cannot broadcast %s to %s", format_shape(tensor).text,
			    format_shape(&view).text);
	view.flags = SHMBUF_READ_ONLY;
	return publish(out, tensor, &view, 0);
}

int64_t shmbuf_tensor_count_along(const struct shmbuf_tensor *tensor, int axis_count,
				  const int *axes)
{
	int err = check_viewable(tensor);
	int spanned = err ? err : axes_resolve(axis_count, axes, tensor->rank);
	int64_t count = 1;

	if (spanned < 0)
		return spanned;
	for (int axis = 0; axis < tensor->rank; axis++)
		count *= spanned >> axis & 1 ? 1 : tensor->shape[axis];
	return count;
}

int shmbuf_tensor_along(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			int axis_count, const int *axes, int64_t index)
{
	struct shmbuf_tensor view = { .dtype = tensor->dtype };
	int64_t offset = 0, count = shmbuf_tensor_count_along(tensor, axis_count, axes);

	if (count < 0)
		return (int)count;
	if (index < -count || index >= count)
		return fail(ERANGE, "index %" PRId64 " is out of range for a size of %" PRId64,
			    index, count);
	if (index < 0)
		index += count;

	int spanned = axes_resolve(axis_count, axes, tensor->rank);

	for (int axis = 0; axis < tensor->rank; axis++) {
		if (spanned >> axis & 1) {
			append_axis(&view, tensor, axis);
		} else {
			count /= tensor->shape[axis];
			offset += index / count * tensor->strides[axis];
			index %= count;
		}
	}
	return publish(out, tensor, &view, offset);
}
