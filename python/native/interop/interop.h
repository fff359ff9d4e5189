/* How tensors come from other libraries and go to them. */
#ifndef PYTHON_NATIVE_INTEROP_INTEROP_H
#define PYTHON_NATIVE_INTEROP_INTEROP_H

#include "python/native/interop/dlpack.h"
#include "python/native/native.h"

enum foreign_use {
	FOREIGN_READ,  /* within a call; an awkward layout is copied */
	FOREIGN_WRITE, /* within a call */
	FOREIGN_KEEP,  /* for longer, whatever becomes of the object */
};

/*
 * Describe another library's array, and choose the call's stream if it is the first on a GPU.
 * `hold->owner` becomes a new reference to what keeps the memory alive.
 */
int foreign_describe(struct py_call *call, PyObject *object, enum foreign_use use,
		     struct shmbuf_tensor *out, struct py_hold *hold);

/* The same through the buffer protocol alone. Returns the owner. */
PyObject *buffer_describe(PyObject *object, enum foreign_use use, struct shmbuf_tensor *out);

/* The same for an unused DLPack capsule, which keeps the memory alive. */
int describe_capsule(PyObject *capsule, struct shmbuf_tensor *out);

/* Whether its address and its strides in bytes suit its dtype. If so, sets its strides. */
bool take_byte_strides(struct shmbuf_tensor *tensor, const Py_ssize_t *strides);

/* NULL, with no exception, for a type that has none. */
const struct dl_exchange *exchange_of(PyObject *type);

/* Describe `object` for as long as the returned owner lives, with its stream ordered. */
PyObject *call_borrow_foreign(struct py_call *call, PyObject *object, enum foreign_use use,
			      struct shmbuf_tensor *out);

/* The stream on which `call` touches memory of `device`. */
static inline shmbuf_stream call_stream_on(const struct py_call *call, int device)
{
	return device == call->device ? call->stream : NULL;
}

/* Make `stream` wait for the last work that this module queued on the tensor. */
int tensor_order_before(const struct py_tensor *self, shmbuf_stream stream);

/* Called at the end of each call that borrowed it. */
void tensor_end_borrow(struct py_tensor *self);

/* Drop the references that deleters, which may lack the GIL, have left. */
void release_orphans(void);

/* Make `view` the part of itself that `index` names. */
int apply_index(struct shmbuf_tensor *view, PyObject *index);

/* Slots and methods of Tensor. */
PyObject *tensor_dlpack(PyObject *object, PY_PARAMETERS);
PyObject *tensor_dlpack_device(PyObject *object, PyObject *unused);
PyObject *tensor_torch(PyObject *object, PyObject *unused);
PyObject *tensor_cuda_array_interface(PyObject *object, void *closure);
PyObject *tensor_subscript(PyObject *object, PyObject *index);
int tensor_assign(PyObject *object, PyObject *index, PyObject *value);
Py_ssize_t tensor_length(PyObject *object);
PyObject *tensor_reshape(PyObject *object, PyObject *arguments);
PyObject *tensor_transpose(PyObject *object, PyObject *arguments);
PyObject *tensor_transposed(PyObject *object, void *closure);
PyObject *tensor_view(PyObject *object, PyObject *given);
PyObject *tensor_payload(PyObject *object, void *closure);
PyObject *tensor_copy(PyObject *object, PY_PARAMETERS);
PyObject *tensor_deep_copy(PyObject *object, PyObject *unused);
PyObject *tensor_to(PyObject *object, PY_PARAMETERS);
PyObject *tensor_astype(PyObject *object, PY_PARAMETERS);
PyObject *tensor_writable(PyObject *object, PyObject *unused);
PyObject *tensor_pin(PyObject *object, PY_PARAMETERS);
PyObject *tensor_acquire(PyObject *object, PY_PARAMETERS);
PyObject *tensor_tolist(PyObject *object, PyObject *unused);
PyObject *tensor_item(PyObject *object, PY_PARAMETERS);
PyObject *tensor_int(PyObject *object);
PyObject *tensor_float(PyObject *object);
PyObject *tensor_compare(PyObject *object, PyObject *other, int op);
int tensor_truth(PyObject *object);
int tensor_get_buffer(PyObject *object, Py_buffer *view, int flags);

/* An assignment, without the unused axes: starting a copy of them all takes 30 ns. */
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

/* shmbuf_tensor_check(), and that it is not encoded. */
int tensor_check_raw(const struct shmbuf_tensor *tensor);

#endif
