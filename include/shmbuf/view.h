/*
 * Views: other ways to index the same memory, on any device. None copies, and none takes an encoded
 * tensor. A negative axis or index counts from the end.
 *
 * `out` is set only on success, and holds a reference of its own. It may be `tensor` itself, which
 * then becomes the view and keeps the reference that it had.
 */
#ifndef SHMBUF_VIEW_H
#define SHMBUF_VIEW_H

#include <shmbuf/message.h>

enum shmbuf_order {
	SHMBUF_C_ORDER = 0,	  /* the last index changes fastest */
	SHMBUF_FORTRAN_ORDER = 1, /* the first does */
};

/** shmbuf_tensor_alloc() in either order. Copy into the result to change a tensor's order. */
SHMBUF_API int shmbuf_tensor_alloc_ordered(struct shmbuf_tensor *out, struct shmbuf_pool *pool,
					   enum shmbuf_dtype dtype, int rank, const int64_t *shape,
					   enum shmbuf_order order);

/** Whether its elements are one run in that order. */
SHMBUF_API bool shmbuf_tensor_has_order(const struct shmbuf_tensor *tensor,
					enum shmbuf_order order);

/**
 * Python's `start:stop:step` on one axis. Bounds are clamped, so INT64_MAX and INT64_MIN reach past
 * the two ends.
 */
SHMBUF_API int shmbuf_tensor_slice(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				   int axis, int64_t start, int64_t stop, int64_t step);

/** Fix the index on one axis, and drop that axis. @return 0, -EINVAL, or -ERANGE for the index. */
SHMBUF_API int shmbuf_tensor_select(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				    int axis, int64_t index);

/** Axis i of the view is `axes[i]` of the tensor, for each of its axes. NULL reverses them. */
SHMBUF_API int shmbuf_tensor_permute(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				     const int *axes);

/**
 * The same elements, taken in `order`, in another shape. One size may be -1, for what is left.
 * @return 0, -EINVAL if the counts differ, or -EXDEV if only a copy could have that shape.
 */
SHMBUF_API int shmbuf_tensor_reshape(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				     int rank, const int64_t *shape, enum shmbuf_order order);

/** Repeat it along new leading axes and axes of size 1, by NumPy's rule. The view is read-only. */
SHMBUF_API int shmbuf_tensor_broadcast(struct shmbuf_tensor *out,
				       const struct shmbuf_tensor *tensor, int rank,
				       const int64_t *shape);

/**
 * One of the sub-tensors that span `axes`, or with NULL every axis. They keep those axes in the
 * tensor's order, and are numbered in C order over the other axes.
 * @return 0, -EINVAL, or -ERANGE for the index.
 */
SHMBUF_API int shmbuf_tensor_along(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				   int axis_count, const int *axes, int64_t index);

/** @return how many such sub-tensors there are, or a negative errno. */
SHMBUF_API int64_t shmbuf_tensor_count_along(const struct shmbuf_tensor *tensor, int axis_count,
					     const int *axes);

#endif
