/*
 * Staging copies, for operands that the library cannot address: those with strides that are not
 * whole elements, the other byte order, packed bits, or a misaligned address on a GPU.
 */
#include "python/native/interop/interop.h"

#include "codecs/files/bytes.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/view.h>

struct staging {
	struct shmbuf_tensor original, copy; /* both as uint8 */
	bool written;
	struct staging *next;
};

bool tensor_is_aligned(const struct shmbuf_tensor *tensor)
{
	return !((uintptr_t)tensor->data & (word_size_of(tensor->dtype) - 1));
}

bool set_byte_strides(struct shmbuf_tensor *tensor, const Py_ssize_t *strides)
{
	size_t size = shmbuf_dtype_size(tensor->dtype);

	for (int axis = 0; axis < tensor->rank; axis++)
		if (tensor->shape[axis] > 1 && strides[axis] & (size - 1))
			return false;
	for (int axis = 0; axis < tensor->rank; axis++)
		tensor->strides[axis] = strides[axis] >> __builtin_ctzl(size);
	return true;
}

static struct staging *add_staging(struct py_call *call)
{
	struct staging *staging = py_scratch(call, sizeof(*staging));

	if (staging) {
		*staging = (struct staging){ .next = call->stagings };
		call->stagings = staging;
	}
	return staging;
}

static int use_copy(struct foreign *foreign, const struct shmbuf_tensor *copy)
{
	struct shmbuf_tensor *tensor = foreign->tensor, original = *tensor;
	int err = shmbuf_tensor_wrap(tensor, copy->data, original.dtype, original.rank,
				     original.shape);

	tensor->device = original.device;
	tensor->flags = original.flags;
	tensor->buffer = foreign->use == FOREIGN_KEEP ? copy->buffer : NULL;
	foreign->copied = true;
	return py_check(err);
}

/* Axes of size 1 are left out, to make room for those within an element. */
static int append_axis(struct shmbuf_tensor *bytes, int64_t size, int64_t stride)
{
	if (size == 1)
		return 0;
	if (bytes->rank == SHMBUF_MAX_RANK)
		return py_fail(PyExc_ValueError, "the array has too many axes to be converted");
	bytes->shape[bytes->rank] = size;
	bytes->strides[bytes->rank++] = stride;
	return 0;
}

/* A dense array that is only read is swapped by the vector kernels, and keeps its order. */
static int stage_swapped(struct foreign *foreign, struct staging *staging,
			 const struct shmbuf_tensor *dense)
{
	uint64_t size = shmbuf_tensor_nbytes(dense);
	int err;

	PY_UNLOCKED_IF(size >= PY_SMALL_WORK, {
		err = shmbuf_tensor_alloc(&staging->copy, NULL, dense->dtype, dense->rank,
					  dense->shape);
		if (!err)
			copy_swapped(staging->copy.data, dense->data, size,
				     word_size_of(dense->dtype));
	});
	if (py_check(err) || use_copy(foreign, &staging->copy))
		return PY_RAISED;
	if (!shmbuf_tensor_is_contiguous(dense))
		memcpy(foreign->tensor->strides, dense->strides, dense->rank * sizeof(int64_t));
	return 0;
}

int stage_bytes(struct foreign *foreign, const Py_ssize_t *strides, bool swapped)
{
	const struct shmbuf_tensor *tensor = foreign->tensor;
	int64_t size = shmbuf_dtype_size(tensor->dtype), part = word_size_of(tensor->dtype);
	shmbuf_stream stream = call_stream_on(foreign->call, tensor->device);
	struct staging *staging = add_staging(foreign->call);
	int err;

	if (!staging)
		return PY_RAISED;

	struct shmbuf_tensor dense = *tensor;

	if (swapped && foreign->use != FOREIGN_WRITE && tensor->device == SHMBUF_CPU &&
	    (!strides || set_byte_strides(&dense, strides)) &&
	    (shmbuf_tensor_is_contiguous(&dense) ||
	     shmbuf_tensor_has_order(&dense, SHMBUF_FORTRAN_ORDER)))
		return stage_swapped(foreign, staging, &dense);

	/* A stride of -1 within each number makes the copy swap its bytes. */
	struct shmbuf_tensor *bytes = &staging->original;

	bytes->data = (void *)((uintptr_t)tensor->data + (swapped ? part - 1 : 0));
	bytes->device = tensor->device;
	bytes->dtype = SHMBUF_UINT8;
	for (int axis = 0; axis < tensor->rank; axis++)
		if (append_axis(bytes, tensor->shape[axis],
				strides ? strides[axis] : tensor->strides[axis] * size))
			return PY_RAISED;
	if (append_axis(bytes, size / part, part) || append_axis(bytes, part, swapped ? -1 : 1))
		return PY_RAISED;
	PY_UNLOCKED_IF(shmbuf_tensor_nbytes(bytes) >= PY_SMALL_WORK,
		       err = shmbuf_tensor_clone(&staging->copy, bytes, NULL, stream));
	staging->written =
		!err && foreign->use == FOREIGN_WRITE && !(tensor->flags & SHMBUF_READ_ONLY);
	return err ? py_check(err) : use_copy(foreign, &staging->copy);
}

/* Unpack the axes from `axis` on, starting at bit `at`. Returns the end of the output. */
static uint8_t *unpack(uint8_t *to, const struct shmbuf_tensor *packed, int bits, int axis,
		       int64_t at)
{
	if (axis < packed->rank) {
		for (int64_t i = 0; i < packed->shape[axis]; i++)
			to = unpack(to, packed, bits, axis + 1,
				    at + i * packed->strides[axis] * bits);
		return to;
	}

	const uint8_t *from = (const uint8_t *)packed->data + (at >> 3);
	int shift = at & 7, window = from[0] | (shift + bits > 8 ? from[1] << 8 : 0);

	*to = window >> shift & ((1 << bits) - 1);
	return to + 1;
}

int stage_bits(struct foreign *foreign, int bits)
{
	const struct shmbuf_tensor *tensor = foreign->tensor;

	if (foreign->use == FOREIGN_WRITE || tensor->device != SHMBUF_CPU)
		return py_fail(PyExc_ValueError,
			       "packed %s can only be read, and only on the host; pass it as uint8",
			       shmbuf_dtype_name(tensor->dtype));

	struct staging *staging = add_staging(foreign->call);

	if (!staging || py_check(shmbuf_tensor_alloc(&staging->copy, NULL, SHMBUF_UINT8,
						     tensor->rank, tensor->shape)))
		return PY_RAISED;
	if (shmbuf_tensor_count(tensor))
		unpack(staging->copy.data, tensor, bits, 0, 0);
	return use_copy(foreign, &staging->copy);
}

int finish_staging(struct py_call *call)
{
	int first_err = 0;

	for (struct staging *staging = call->stagings; staging; staging = staging->next) {
		shmbuf_stream stream = call_stream_on(call, staging->copy.device);
		int err = 0;

		if (staging->written)
			PY_RUN(call, err = shmbuf_tensor_copy(&staging->original, &staging->copy,
							      stream));
		first_err = first_err ? first_err : err;
		shmbuf_tensor_release(&staging->copy);
	}
	return first_err;
}
