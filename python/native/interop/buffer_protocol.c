/* The buffer protocol, both ways. */
#include "python/native/tensor/methods.h"

#include <dlfcn.h>

#define FLATTENING "torch.asarray() would flatten a shmbuf.Tensor; use its torch() method"

static int describe_view(struct foreign *foreign, const Py_buffer *view)
{
	const char *code = view->format + strspn(view->format, "@=<>!^");
	bool swapped = view->itemsize > 1 && strchr(">!", *view->format);
	enum shmbuf_dtype dtype = dtype_from_format(code, view->itemsize);
	struct shmbuf_tensor *out = foreign->tensor;

	if (!dtype)
		return py_fail(PyExc_TypeError, "shmbuf has no dtype for the buffer format '%s'",
			       view->format);
	if (py_check(shmbuf_tensor_wrap(out, view->buf, dtype, view->ndim, view->shape)))
		return PY_RAISED;
	out->flags = view->readonly ? SHMBUF_READ_ONLY : 0;
	if (!swapped && set_byte_strides(out, view->strides))
		return 0;
	return stage_bytes(foreign, view->strides, swapped);
}

int describe_buffer(struct foreign *foreign, PyObject *object)
{
	Py_buffer view;

	/* While a memoryview lives, its exporter can neither resize nor close. */
	foreign->owner = PyMemoryView_FromObject(object);
	if (py_hold(foreign->call, foreign->owner) ||
	    PyObject_GetBuffer(foreign->owner, &view, PyBUF_RECORDS_RO))
		return PY_RAISED;

	int err = describe_view(foreign, &view);

	PyBuffer_Release(&view);
	return err;
}

static const char *why_not_exported(const Py_buffer *view, int flags)
{
	/* NumPy then calls __array__(), which gives the dtype of ml_dtypes. */
	if (flags & PyBUF_FORMAT && !view->format)
		return "the buffer protocol has no format for the tensor's dtype; use numpy(), or "
		       "view('uint8') for its bytes";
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

/*
 * torch.asarray() prefers the buffer protocol to DLPack, and ignores the shape. Its request looks
 * like that of readinto(), so only the caller tells them apart. PyTorch replaces the exception with
 * its own, hence the warning.
 */
static bool refuse_flattening(void *caller)
{
	Dl_info library;

	if (!dladdr(caller, &library) || !strstr(library.dli_fname, "libtorch_python"))
		return false;
	if (!PyErr_WarnEx(PyExc_UserWarning, FLATTENING, 1))
		PyErr_SetString(PyExc_BufferError, FLATTENING);
	return true;
}

int tensor_get_buffer(PyObject *object, Py_buffer *view, int flags)
{
	struct py_tensor *self = (struct py_tensor *)object;
	struct shmbuf_tensor *tensor = tensor_of(object);
	Py_ssize_t size = shmbuf_dtype_size(tensor->dtype);

	view->obj = NULL;
	if (tensor_check_raw(tensor))
		return -1;
	for (int axis = 0; axis < tensor->rank; axis++)
		self->byte_strides[axis] = tensor->strides[axis] * size;
	*view = (Py_buffer){
		.buf = tensor->data ? tensor->data : (void *)self->byte_strides,
		.len = shmbuf_tensor_nbytes(tensor),
		.itemsize = size,
		.readonly = tensor->flags & SHMBUF_READ_ONLY,
		.ndim = tensor->rank,
		.format = flags & PyBUF_FORMAT ? (char *)dtype_codes[tensor->dtype].format : NULL,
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
	if (!(flags & PyBUF_ND) && tensor->rank != 1 &&
	    refuse_flattening(__builtin_return_address(0)))
		return -1;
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
