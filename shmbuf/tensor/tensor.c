/* Allocating, describing and checking a tensor. */
#include "shmbuf/tensor/tensor.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/memory/gpu_hooks.h"
#include "shmbuf/memory/heap.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Keeps every product of a size and a stride, and their sum over the axes, within 64 bits. */
#define MAX_TENSOR_BYTES ((uint64_t)1 << 56)

SLOW_PATH static int explain_shape(enum shmbuf_dtype dtype, int rank, const int64_t *shape)
{
	if (!shmbuf_dtype_size(dtype))
		return dtype ? fail(EINVAL, "%d is not a dtype", dtype)
			     : fail(EINVAL, "the tensor is unset or was released");
	if (rank < 0 || rank > SHMBUF_MAX_RANK)
		return fail(E2BIG, "a tensor of rank %d is past the limit of %d", rank,
			    SHMBUF_MAX_RANK);
	for (int axis = 0; axis < rank; axis++)
		if (shape[axis] < 0)
			return fail(EINVAL, "axis %d has the negative size %" PRId64, axis,
				    shape[axis]);
	return fail(E2BIG, "the shape is too large for any memory");
}

/* The size of a shape, accumulated from its last axis to its first. */
struct shape_extent {
	uint64_t stride; /* of the next axis, in C order */
	bool empty, too_large;
};

static void shape_extent_add(struct shape_extent *extent, int64_t size)
{
	extent->empty |= !size;
	extent->too_large |= __builtin_mul_overflow(extent->stride, (uint64_t)(size ? size : 1),
						    &extent->stride);
}

/* Negative if the shape is not valid. A negative size counts as too large. */
static int64_t bytes_of(const struct shape_extent *whole, enum shmbuf_dtype dtype)
{
	uint64_t size = shmbuf_dtype_size(dtype);

	if (whole->too_large || whole->stride > MAX_TENSOR_BYTES ||
	    whole->stride * size - 1 >= MAX_TENSOR_BYTES)
		return -1;
	return whole->empty ? 0 : (int64_t)(whole->stride * size);
}

int64_t tensor_describe_sized(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, int rank,
			      const int64_t *shape)
{
	struct shape_extent extent = { .stride = 1 };

	if (unlikely((unsigned)rank > SHMBUF_MAX_RANK))
		return error_negative(-explain_shape(dtype, rank, shape));
	for (int axis = rank; axis--;) {
		out->shape[axis] = shape[axis];
		out->strides[axis] = (int64_t)extent.stride;
		shape_extent_add(&extent, shape[axis]);
	}

	int64_t bytes = bytes_of(&extent, dtype);

	if (unlikely(bytes < 0))
		return error_negative(-explain_shape(dtype, rank, shape));
	memset(out, 0, offsetof(struct shmbuf_tensor, shape));
	out->dtype = dtype;
	out->rank = rank;
	return bytes;
}

int tensor_attach(struct shmbuf_tensor *tensor, struct shmbuf_pool *pool, int device, uint64_t size)
{
	int err = 0;

	if (!pool && device != SHMBUF_CPU)
		err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool);
	if (!err)
		err = shmbuf_pool_alloc(pool, size, &tensor->buffer);
	if (err) {
		memset(tensor, 0, offsetof(struct shmbuf_tensor, shape));
		return err;
	}
	tensor->data = tensor->buffer->data;
	tensor->device = tensor->buffer->device;
	status_describe(&tensor->buffer->record->buffer, tensor, NULL);
	return 0;
}

MESSAGE_PATH int shmbuf_tensor_alloc(struct shmbuf_tensor *out, struct shmbuf_pool *pool,
				     enum shmbuf_dtype dtype, int rank, const int64_t *shape)
{
	int64_t bytes = tensor_describe_sized(out, dtype, rank, shape);

	return bytes < 0 ? (int)bytes : tensor_attach(out, pool, SHMBUF_CPU, bytes);
}

int shmbuf_tensor_zeros(struct shmbuf_tensor *out, struct shmbuf_pool *pool,
			enum shmbuf_dtype dtype, int rank, const int64_t *shape)
{
	int err = shmbuf_tensor_alloc(out, pool, dtype, rank, shape);

	if (err)
		return err;
	if (out->device != SHMBUF_CPU)
		err = gpu_hooks.zero(out->device, out->data, shmbuf_tensor_nbytes(out));
	else if (!((struct block *)out->buffer)->is_fresh)
		memset(out->data, 0, shmbuf_tensor_nbytes(out));
	if (err)
		shmbuf_tensor_release(out);
	return err;
}

int shmbuf_tensor_wrap(struct shmbuf_tensor *out, void *data, enum shmbuf_dtype dtype, int rank,
		       const int64_t *shape)
{
	int err = tensor_describe(out, dtype, rank, shape);

	if (!err)
		out->data = data;
	return err;
}

void shmbuf_tensor_share(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor)
{
	*out = *tensor;
	shmbuf_buffer_ref(out->buffer);
}

void shmbuf_tensor_release(struct shmbuf_tensor *tensor)
{
	if (!tensor)
		return;
	shmbuf_buffer_unref(tensor->buffer);
	memset(tensor, 0, offsetof(struct shmbuf_tensor, shape));
}

static int check_strides(const struct shmbuf_tensor *tensor)
{
	for (int axis = 0; axis < tensor->rank; axis++) {
		int64_t reach, limit = MAX_TENSOR_BYTES / 16;

		if (__builtin_mul_overflow(tensor->strides[axis], tensor->shape[axis] - 1,
					   &reach) ||
		    reach > limit || reach < -limit)
			return fail(EINVAL, "the stride of axis %d is too large for any memory",
				    axis);
	}
	return 0;
}

static int check_within_buffer(const struct shmbuf_tensor *tensor, struct byte_span span)
{
	/* A mirror's view lies on another device than its buffer. */
	if (!tensor->buffer || tensor->buffer->device != tensor->device)
		return 0;

	uint64_t offset = (uintptr_t)tensor->data - (uintptr_t)tensor->buffer->data;
	uint64_t size = tensor->buffer->size;

	if (offset > size || (uint64_t)-span.low > offset || (uint64_t)span.high > size - offset)
		return fail(EINVAL, "a tensor of shape %s reaches outside its buffer of %s",
			    format_shape(tensor).text, format_size(size).text);
	return 0;
}

SLOW_PATH static int check_strided(const struct shmbuf_tensor *tensor)
{
	int err = check_strides(tensor);

	return err ? err : check_within_buffer(tensor, tensor_span(tensor));
}

SLOW_PATH static int explain_tensor_flags(unsigned flags)
{
	if (flags & ~(SHMBUF_READ_ONLY | SHMBUF_SPENT))
		return fail(EINVAL,
			    "the tensor's flags, 0x%x, have a bit that shmbuf " SHMBUF_VERSION
			    " does not know",
			    flags);
	return fail(EBADF, "the tensor was handed over by a send; to go on using it, send it with "
			   "copy or keep");
}

static int measure_tensor(const struct shmbuf_tensor *tensor, struct tensor_size *out)
{
	struct shape_extent extent = { .stride = 1 };
	bool strided = false;

	if (unlikely(tensor->flags & ~SHMBUF_READ_ONLY))
		return error_negative(-explain_tensor_flags(tensor->flags));
	for (int axis = MIN(tensor->rank, SHMBUF_MAX_RANK); axis--;) {
		strided |=
			tensor->strides[axis] != (int64_t)extent.stride && tensor->shape[axis] != 1;
		shape_extent_add(&extent, tensor->shape[axis]);
	}

	int64_t decoded = bytes_of(&extent, tensor->dtype);

	if (unlikely(decoded < 0 || tensor->rank > SHMBUF_MAX_RANK))
		return error_negative(-explain_shape(tensor->dtype, tensor->rank, tensor->shape));
	if (tensor->encoded_size > MAX_TENSOR_BYTES || tensor->device < 0)
		return fail(EINVAL, "the tensor's encoded size or device makes no sense");
	out->decoded = decoded;
	out->bytes = tensor->codec == SHMBUF_RAW ? out->decoded : tensor->encoded_size;
	out->strided = strided && decoded && tensor->codec == SHMBUF_RAW;
	if (!out->bytes)
		return 0;
	if (!tensor->data)
		return fail(EINVAL, "a tensor of shape %s has no data", format_shape(tensor).text);
	return out->strided ? check_strided(tensor)
			    : check_within_buffer(tensor, (struct byte_span){ 0, out->bytes });
}

int tensor_check_fields(const struct shmbuf_tensor *tensor)
{
	return measure_tensor(tensor, &(struct tensor_size){ 0 });
}

bool tensor_has_mirror(const struct shmbuf_tensor *tensor)
{
	return tensor->buffer && __atomic_load_n(&tensor->buffer->mirror, __ATOMIC_RELAXED);
}

int tensor_measure(const struct shmbuf_tensor *tensor, struct tensor_size *out)
{
	int err = measure_tensor(tensor, out);

	return !err && unlikely(tensor_has_mirror(tensor)) ? mirror_update_host(tensor, false)
							   : err;
}

int shmbuf_tensor_check(const struct shmbuf_tensor *tensor)
{
	return tensor_measure(tensor, &(struct tensor_size){ 0 });
}

int tensor_check_writable(const struct shmbuf_tensor *tensor)
{
	int err = tensor_check_fields(tensor);

	if (err)
		return err;
	if (tensor->flags & SHMBUF_READ_ONLY)
		return fail(EINVAL, "the tensor is read-only");
	return unlikely(tensor_has_mirror(tensor)) ? mirror_update_host(tensor, true) : 0;
}

int64_t shmbuf_tensor_count(const struct shmbuf_tensor *tensor)
{
	int64_t count = 1;

	for (int axis = 0; axis < tensor->rank; axis++)
		count *= tensor->shape[axis];
	return count;
}

uint64_t shmbuf_tensor_nbytes(const struct shmbuf_tensor *tensor)
{
	if (tensor->codec != SHMBUF_RAW)
		return tensor->encoded_size;
	return shmbuf_tensor_count(tensor) * shmbuf_dtype_size(tensor->dtype);
}

bool shmbuf_tensor_is_contiguous(const struct shmbuf_tensor *tensor)
{
	int64_t stride = 1;

	if (tensor->codec != SHMBUF_RAW)
		return true;
	for (int axis = tensor->rank - 1; axis >= 0; axis--) {
		if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride)
			return shmbuf_tensor_count(tensor) == 0;
		stride *= tensor->shape[axis];
	}
	return true;
}

bool tensor_same_shape(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	bool same = a->rank == b->rank;

	for (int axis = 0; same && axis < a->rank; axis++)
		same = a->shape[axis] == b->shape[axis];
	return same;
}

struct byte_span tensor_span(const struct shmbuf_tensor *tensor)
{
	int64_t size = (int64_t)shmbuf_dtype_size(tensor->dtype);
	struct byte_span span = { 0, size };

	if (tensor->codec != SHMBUF_RAW)
		return (struct byte_span){ 0, (int64_t)tensor->encoded_size };
	if (!shmbuf_tensor_count(tensor))
		return (struct byte_span){ 0, 0 };
	for (int axis = 0; axis < tensor->rank; axis++) {
		int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis] * size;

		span.low += MIN(reach, 0);
		span.high += MAX(reach, 0);
	}
	return span;
}

SLOW_PATH struct shape_text format_shape(const struct shmbuf_tensor *tensor)
{
	struct shape_text out = { "(" };
	size_t length = 1;

	for (int axis = 0; axis < MIN(tensor->rank, SHMBUF_MAX_RANK); axis++)
		length += snprintf(out.text + length, sizeof(out.text) - length, "%s%" PRId64,
				   axis ? ", " : "", tensor->shape[axis]);
	snprintf(out.text + length, sizeof(out.text) - length, tensor->rank == 1 ? ",)" : ")");
	return out;
}
