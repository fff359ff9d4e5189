/* Indexing a Tensor, and the other ways to see the same memory. */
#include "python/native/tensor/methods.h"
#include "shmbuf/memory/buffer.h"

#include <shmbuf/view.h>

/* `view` borrows the reference of `object`. */
static PyObject *new_view(PyObject *object, int err, struct shmbuf_tensor *view)
{
	if (err)
		return py_raise(err);
	shmbuf_buffer_ref(view->buffer);

	struct py_tensor *self = (struct py_tensor *)py_tensor_new(view);

	if (self) {
		self->base = tensor_base((struct py_tensor *)object);
		self->sent_as_copy = true;
		Py_INCREF(&self->base->ob_base);
	}
	return (PyObject *)self;
}

/* Call this after any Python code has run, since another thread may spend the Tensor. */
static int borrow_raw(PyObject *object, struct shmbuf_tensor *out)
{
	*out = *tensor_of(object);
	return tensor_check_viewable(out);
}

static int insert_axis(struct shmbuf_tensor *view, int axis)
{
	if (view->rank == SHMBUF_MAX_RANK)
		return fail(E2BIG, "a tensor has at most %d axes", SHMBUF_MAX_RANK);
	for (int i = view->rank++; i > axis; i--) {
		view->shape[i] = view->shape[i - 1];
		view->strides[i] = view->strides[i - 1];
	}
	view->shape[axis] = view->strides[axis] = 1;
	return 0;
}

static int index_axis(struct shmbuf_tensor *view, int *axis, PyObject *part)
{
	Py_ssize_t start, stop, step;

	if (part == Py_None)
		return insert_axis(view, (*axis)++);
	if (PySlice_Check(part))
		return PySlice_Unpack(part, &start, &stop, &step)
			       ? PY_RAISED
			       : shmbuf_tensor_slice(view, view, (*axis)++, start, stop, step);
	if (!PyIndex_Check(part) || PyBool_Check(part))
		return py_fail_type("an index", "an integer, a slice, ... or None", part);
	start = PyNumber_AsSsize_t(part, PyExc_IndexError);
	if (start == -1 && PyErr_Occurred())
		return PY_RAISED;
	return py_check_as(shmbuf_tensor_select(view, view, *axis, start), ERANGE,
			   PyExc_IndexError);
}

static int index_axes(struct shmbuf_tensor *view, PyObject *parts)
{
	Py_ssize_t indexed = 0, ellipses = 0;
	int axis = 0, err = 0, rank = view->rank;

	for (Py_ssize_t i = 0; i < Py_SIZE(parts); i++) {
		PyObject *part = PyTuple_GetItem(parts, i);

		ellipses += part == Py_Ellipsis;
		indexed += part != Py_Ellipsis && part != Py_None;
	}
	if (ellipses > 1)
		return py_fail(PyExc_IndexError, "an index can have only one ...");
	if (indexed > rank)
		return py_fail(PyExc_IndexError, "%zd indices are too many for %d axes", indexed,
			       rank);
	for (Py_ssize_t i = 0; !err && i < Py_SIZE(parts); i++) {
		PyObject *part = PyTuple_GetItem(parts, i);

		if (part == Py_Ellipsis)
			axis += rank - indexed;
		else
			err = index_axis(view, &axis, part);
	}
	return err;
}

int apply_index(struct shmbuf_tensor *view, PyObject *index)
{
	int axis = 0;

	if (tensor_check_viewable(view))
		return PY_RAISED;
	if (PyLong_CheckExact(index) && view->rank)
		return py_check(index_axis(view, &axis, index));

	PyObject *parts = PyTuple_Check(index) ? Py_NewRef(index) : PyTuple_Pack(1, index);
	int err = parts ? py_check(index_axes(view, parts)) : PY_RAISED;

	Py_XDECREF(parts);
	return err;
}

PyObject *tensor_subscript(PyObject *object, PyObject *index)
{
	struct py_tensor *self = (struct py_tensor *)object;
	struct shmbuf_tensor view;

	copy_tensor_fields(&view, tensor_of(object));
	/* An index may run Python code, which may spend the Tensor. */
	self->borrowers++;

	PyObject *result = new_view(object, apply_index(&view, index), &view);

	tensor_end_borrow(self);
	return result;
}

/* f(2, 3) and f((2, 3)) are the same. */
static int parse_numbers(PyObject *arguments, int *count, int64_t out[SHMBUF_MAX_RANK])
{
	return py_to_shape(Py_SIZE(arguments) == 1 ? PyTuple_GetItem(arguments, 0) : arguments,
			   count, out);
}

PyObject *tensor_reshape(PyObject *object, PyObject *arguments)
{
	int64_t shape[SHMBUF_MAX_RANK];
	struct shmbuf_tensor view;
	int rank;

	if (parse_numbers(arguments, &rank, shape) || borrow_raw(object, &view))
		return NULL;

	int err = shmbuf_tensor_reshape(&view, &view, rank, shape, SHMBUF_C_ORDER);

	if (err != -EXDEV)
		return new_view(object, err, &view);

	PyObject *copy = py_cast(&(struct py_cast){ .x = object });

	if (copy && py_check(shmbuf_tensor_reshape(tensor_of(copy), tensor_of(copy), rank, shape,
						   SHMBUF_C_ORDER)))
		Py_CLEAR(copy);
	return copy;
}

PyObject *tensor_transposed(PyObject *object, void *Py_UNUSED(closure))
{
	struct shmbuf_tensor view;
	int err = borrow_raw(object, &view);

	return new_view(object, err ? err : shmbuf_tensor_permute(&view, &view, NULL), &view);
}

PyObject *tensor_transpose(PyObject *object, PyObject *arguments)
{
	int64_t numbers[SHMBUF_MAX_RANK];
	int count, axes[SHMBUF_MAX_RANK];
	struct shmbuf_tensor view;

	if (!Py_SIZE(arguments))
		return tensor_transposed(object, NULL);
	if (parse_numbers(arguments, &count, numbers) || borrow_raw(object, &view))
		return NULL;
	if (count != view.rank)
		return PyErr_Format(PyExc_ValueError, "name all %d axes, not %d", view.rank, count);
	for (int i = 0; i < count; i++)
		axes[i] = MAX(MIN(numbers[i], INT_MAX), INT_MIN);
	return new_view(object, shmbuf_tensor_permute(&view, &view, axes), &view);
}

/* As in NumPy, the last axis absorbs a change of element size. */
static int reinterpret(struct shmbuf_tensor *view, enum shmbuf_dtype dtype)
{
	int64_t from = shmbuf_dtype_size(view->dtype), to = shmbuf_dtype_size(dtype);
	Py_ssize_t strides[SHMBUF_MAX_RANK];
	int last = view->rank - 1;

	for (int axis = 0; axis <= last; axis++)
		strides[axis] = view->strides[axis] * from;
	if (from != to) {
		if (last < 0 || (view->strides[last] != 1 && view->shape[last] > 1) ||
		    view->shape[last] * from % to)
			return fail(EINVAL, "the last axis is not a contiguous run of whole %s",
				    shmbuf_dtype_name(dtype));
		view->shape[last] = view->shape[last] * from / to;
		strides[last] = to;
	}
	view->dtype = dtype;

	/* Peers and GPU kernels rely on aligned addresses. Other host memory needs none. */
	bool needs_alignment =
		view->device != SHMBUF_CPU || (view->buffer && view->buffer->segment);

	if (!set_byte_strides(view, strides) ||
	    (needs_alignment && to > from && !tensor_is_aligned(view)))
		return fail(EINVAL, "the tensor is not aligned for %s", shmbuf_dtype_name(dtype));
	return 0;
}

PyObject *tensor_view(PyObject *object, PyObject *given)
{
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	struct shmbuf_tensor view;

	if (py_to_dtype(given, &dtype) || borrow_raw(object, &view))
		return NULL;
	return new_view(object, reinterpret(&view, dtype), &view);
}

PyObject *tensor_payload(PyObject *object, void *Py_UNUSED(closure))
{
	struct shmbuf_tensor view = *tensor_of(object);
	int err = tensor_check_fields(&view);

	if (!err && !shmbuf_tensor_is_contiguous(&view))
		err = fail(EINVAL, "the tensor's bytes are not one run; copy() it first");
	view.shape[0] = shmbuf_tensor_nbytes(&view);
	view.strides[0] = view.rank = 1;
	view.dtype = SHMBUF_UINT8;
	view.codec = SHMBUF_RAW;
	view.encoded_size = 0;
	return new_view(object, err, &view);
}
