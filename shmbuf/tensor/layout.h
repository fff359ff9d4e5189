/* Questions about a tensor's axes and the memory that it covers. */
#ifndef SHMBUF_TENSOR_LAYOUT_H
#define SHMBUF_TENSOR_LAYOUT_H

#include "shmbuf/tensor/tensor.h"

/* @return the axis counted from the start, or -EINVAL. */
int axis_resolve(int axis, int rank);

/* @return a bit for each listed axis, or for all of them if `axes` is NULL; or -EINVAL. */
int axes_resolve(int count, const int *axes, int rank);

/* Whether the byte ranges of two tensors meet. They may do so without sharing an element. */
bool tensors_may_overlap(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);

/* Of two tensors of one shape. An axis of one element may have any stride. */
bool tensor_same_strides(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);

/* Whether each index means the same bytes in both. */
bool tensors_coincide(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);

/* Whether each index means the same bytes and the same value in both, as in tied tensors. */
bool tensors_are_same_view(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);

/* Refuse a checked output in which several indices may mean one element. */
int tensor_check_distinct(const struct shmbuf_tensor *tensor);

/* Its axes from the smallest stride to the largest; of equal ones, the later first. */
void axes_by_stride(const struct shmbuf_tensor *tensor, int order[SHMBUF_MAX_RANK]);

/* Strides without gaps for a tensor, its axes in the order of those of `like`, of the same rank. */
void order_like(struct shmbuf_tensor *tensor, const struct shmbuf_tensor *like);

#endif
