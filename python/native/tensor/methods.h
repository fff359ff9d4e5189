/* What the files that implement Tensor share. */
#ifndef PYTHON_NATIVE_TENSOR_METHODS_H
#define PYTHON_NATIVE_TENSOR_METHODS_H

#include "python/native/interop/interop.h"
#include "shmbuf/tensor/tensor.h"

static inline struct py_tensor *tensor_base(struct py_tensor *self)
{
	return self->base ? self->base : self;
}

/* A Tensor's handle. A view turns read-only once a send has handed its base to a receiver. */
static inline struct shmbuf_tensor *tensor_of(PyObject *object)
{
	struct py_tensor *self = (struct py_tensor *)object;

	if (self->base && self->base->tensor.flags & SHMBUF_SPENT)
		self->tensor.flags |= SHMBUF_READ_ONLY;
	return &self->tensor;
}

/* An assignment that skips unused axes, since copying the whole struct takes 30 ns. */
static inline void copy_tensor_fields(struct shmbuf_tensor *to, const struct shmbuf_tensor *from)
{
	const int few = 4;

	if (unlikely(from->rank > few)) {
		*to = *from;
		return;
	}
	memcpy(to, from, offsetof(struct shmbuf_tensor, shape) + few * sizeof(*to->shape));
	memcpy(to->strides, from->strides, few * sizeof(*to->strides));
}

/* Raise if it is spent or encoded. */
int tensor_check_viewable(const struct shmbuf_tensor *tensor);

/* The same before its elements are used: also fetch newer ones from a GPU's mirror. */
int tensor_check_raw(const struct shmbuf_tensor *tensor);

/* Make `stream` wait for the last work that this module queued on the tensor. */
int tensor_order_before(struct py_tensor *self, shmbuf_stream stream);

/* Called at the end of each call that borrowed it. */
void tensor_end_borrow(struct py_tensor *self);

/* Make `view` the part of itself that `index` names. */
int apply_index(struct shmbuf_tensor *view, PyObject *index);

PyObject *tensor_dlpack(PyObject *object, PY_PARAMETERS);
PyObject *tensor_dlpack_device(PyObject *object, PyObject *unused);
PyObject *tensor_numpy(PyObject *object, PyObject *unused);
PyObject *tensor_torch(PyObject *object, PyObject *unused);
PyObject *tensor_cuda_array_interface(PyObject *object, void *closure);
int tensor_get_buffer(PyObject *object, Py_buffer *view, int flags);

PyObject *tensor_subscript(PyObject *object, PyObject *index);
PyObject *tensor_reshape(PyObject *object, PyObject *arguments);
PyObject *tensor_transpose(PyObject *object, PyObject *arguments);
PyObject *tensor_transposed(PyObject *object, void *closure);
PyObject *tensor_view(PyObject *object, PyObject *given);
PyObject *tensor_payload(PyObject *object, void *closure);

int tensor_assign(PyObject *object, PyObject *index, PyObject *value);
PyObject *tensor_tolist(PyObject *object, PyObject *unused);
PyObject *tensor_item(PyObject *object, PY_PARAMETERS);
PyObject *tensor_int(PyObject *object);
PyObject *tensor_float(PyObject *object);
PyObject *tensor_compare(PyObject *object, PyObject *other, int op);
int tensor_truth(PyObject *object);

#endif
