/* The buffer protocol, both ways. */
#include "python/native/interop/interop.h"

/*
 * The struct module has no code for bfloat16 or the 8-bit floats. They go as opaque bytes in a
 * named field, which no consumer can mistake for integers.
 */
static const char *const formats[SHMBUF_DTYPE_END] = {
	[SHMBUF_BOOL] = "?",
	[SHMBUF_INT8] = "b",
	[SHMBUF_INT16] = "h",
	[SHMBUF_INT32] = "i",
	[SHMBUF_INT64] = "l",
	[SHMBUF_UINT8] = "B",
	[SHMBUF_UINT16] = "H",
	[SHMBUF_UINT32] = "I",
	[SHMBUF_UINT64] = "L",
	[SHMBUF_FLOAT16] = "e",
	[SHMBUF_BFLOAT16] = "T{2x:bfloat16:}",
	[SHMBUF_FLOAT32] = "f",
	[SHMBUF_FLOAT64] = "d",
	[SHMBUF_FLOAT8_E4M3FN] = "T{1x:float8_e4m3fn:}",
	[SHMBUF_FLOAT8_E5M2] = "T{1x:float8_e5m2:}",
	[SHMBUF_COMPLEX64] = "Zf",
	[SHMBUF_COMPLEX128] = "Zd",
};

static enum shmbuf_dtype dtype_of_format(const char *format, size_t size)
{
	enum shmbuf_dtype_kind kind = SHMBUF_KIND_NONE;

	/* The sizes of the integer codes depend on the prefix, so the item size decides. */
	if (strlen(format) == 1 && strchr("bhilqn", *format))
		kind = SHMBUF_KIND_INT;
	else if (strlen(format) == 1 && strchr("BHILQNc", *format))
		kind = SHMBUF_KIND_UINT;
	for (enum shmbuf_dtype dtype = SHMBUF_BOOL; dtype < SHMBUF_DTYPE_END; dtype++)
		if (shmbuf_dtype_size(dtype) == size &&
		    (shmbuf_dtype_kind(dtype) == kind || !strcmp(format, formats[dtype])))
			return dtype;
	return SHMBUF_NO_DTYPE;
}

static void swap_bytes(char *bytes, size_t size, size_t word)
{
	for (char *start = bytes; start < bytes + size; start += word)
		for (char *low = start, *high = start + word - 1; low < high; low++, high--) {
			char byte = *low;

			*low = *high;
			*high = byte;
		}
}

/* Point `out` at an aligned copy in C order and in this machine's byte order. */
static PyObject *tidy_copy(Py_buffer *view, bool swapped, struct shmbuf_tensor *out)
{
	PyObject *copy = PyByteArray_FromStringAndSize(NULL, view->len);
	bool is_complex = shmbuf_dtype_kind(out->dtype) == SHMBUF_KIND_COMPLEX;

	if (!copy)
		return NULL;
	out->data = PyByteArray_AsString(copy);
	if (PyBuffer_ToContiguous(out->data, view, view->len, 'C'))
		Py_CLEAR(copy);
	else if (swapped)
		swap_bytes(out->data, view->len, view->itemsize / (is_complex ? 2 : 1));
	return copy;
}

static PyObject *describe_view(Py_buffer *view, enum foreign_use use, struct shmbuf_tensor *out)
{
	const char *code = view->format + strspn(view->format, "@=<>!^");
	bool swapped = view->itemsize > 1 && strchr(">!", *view->format);
	enum shmbuf_dtype dtype = dtype_of_format(code, view->itemsize);

	if (!dtype)
		return PyErr_Format(PyExc_TypeError,
				    "shmbuf has no dtype for the buffer format '%s'", view->format);

	int err = shmbuf_tensor_wrap(out, view->buf, dtype, view->ndim, view->shape);

	if (err)
		return py_raise(err);
	out->flags = view->readonly ? SHMBUF_READ_ONLY : 0;
	if (!swapped && !view->suboffsets && take_byte_strides(out, view->strides))
		return Py_NewRef(view->obj);
	if (use == FOREIGN_WRITE)
		return PyErr_Format(PyExc_ValueError, "an array that is written must be aligned, "
						      "and in this machine's byte order");
	/* A write to the copy would never reach the array. */
	out->flags = SHMBUF_READ_ONLY;
	return tidy_copy(view, swapped, out);
}

PyObject *buffer_describe(PyObject *object, enum foreign_use use, struct shmbuf_tensor *out)
{
	Py_buffer view;

	if (!PyObject_CheckBuffer(object)) {
		py_raise_type("a tensor", "an array with DLPack or the buffer protocol", object);
		return NULL;
	}

	/* While a memoryview lives, its exporter can neither resize nor close. */
	PyObject *memory = PyMemoryView_FromObject(object), *owner = NULL;

	if (memory && !PyObject_GetBuffer(memory, &view, PyBUF_FULL_RO)) {
		owner = describe_view(&view, use, out);
		PyBuffer_Release(&view);
	}
	Py_XDECREF(memory);
	return owner;
}

static const char *why_not_exported(const Py_buffer *view, int flags)
{
	if (flags & PyBUF_WRITABLE && view->readonly)
		return "the tensor is read-only";
	if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS)
		return PyBuffer_IsContiguous(view, 'F') ? NULL
							: "the tensor is not in Fortran order";
	if ((flags & PyBUF_ANY_CONTIGUOUS) == PyBUF_ANY_CONTIGUOUS)
		return PyBuffer_IsContiguous(view, 'A') ? NULL : "the tensor is not contiguous";
	if ((flags & PyBUF_C_CONTIGUOUS) == PyBUF_C_CONTIGUOUS ||
	    (flags & PyBUF_STRIDES) != PyBUF_STRIDES)
		return PyBuffer_IsContiguous(view, 'C') ? NULL : "the tensor is not in C order";
	return NULL;
}

int tensor_get_buffer(PyObject *object, Py_buffer *view, int flags)
{
	struct py_tensor *self = (struct py_tensor *)object;
	struct shmbuf_tensor *tensor = &self->tensor;
	Py_ssize_t size = shmbuf_dtype_size(tensor->dtype);
	int err = tensor_check_raw(tensor);

	view->obj = NULL;
	if (err) {
		py_raise(err);
		return -1;
	}
	for (int axis = 0; axis < tensor->rank; axis++)
		self->byte_strides[axis] = tensor->strides[axis] * size;
	*view = (Py_buffer){
		.buf = tensor->data ? tensor->data : (void *)self->byte_strides,
		.len = shmbuf_tensor_nbytes(tensor),
		.itemsize = size,
		.readonly = tensor->flags & SHMBUF_READ_ONLY,
		.ndim = tensor->rank,
		.format = flags & PyBUF_FORMAT ? (char *)formats[tensor->dtype] : NULL,
		.shape = tensor->rank ? tensor->shape : NULL,
		.strides = tensor->rank ? self->byte_strides : NULL,
	};

	const char *refusal = tensor->device == SHMBUF_CPU
				      ? why_not_exported(view, flags)
				      : "the tensor is on a GPU; copy it with to('cpu') first";

	if (refusal) {
		PyErr_SetString(PyExc_BufferError, refusal);
		return -1;
	}
	if ((flags & PyBUF_STRIDES) != PyBUF_STRIDES)
		view->strides = NULL;
	if (!(flags & PyBUF_ND)) {
		view->shape = NULL;
		view->ndim = 1;
	}
	/* torch.frombuffer() and numpy.ndarray() release the view at once, and keep the object. */
	self->exposed = true;
	view->obj = Py_NewRef(object);
	return 0;
}
