/* The Tensor type: its lifetime, attributes and copies. */
#include "python/native/tensor/methods.h"

#include <shmbuf/codec.h>
#include <shmbuf/cuda.h>

PyTypeObject *py_tensor_type;

PyObject *py_tensor_new(struct shmbuf_tensor *tensor)
{
	struct py_tensor *self = PyObject_Malloc(sizeof(*self));

	if (!self) {
		shmbuf_tensor_release(tensor);
		return PyErr_NoMemory();
	}
	copy_tensor_fields(&self->tensor, tensor);
	memset(&self->base, 0,
	       offsetof(struct py_tensor, byte_strides) - offsetof(struct py_tensor, base));
	self->sent = -1;
	memset(tensor, 0, offsetof(struct shmbuf_tensor, shape));
	return PyObject_Init(&self->ob_base, py_tensor_type);
}

static void tensor_dealloc(PyObject *object)
{
	struct py_tensor *self = (struct py_tensor *)object;

	if (self->weak_references)
		PyObject_ClearWeakRefs(object);
	shmbuf_buffer_unref(self->tensor.buffer);
	Py_XDECREF((PyObject *)self->base);
	Py_XDECREF(self->source);
	Py_XDECREF(self->event);
	py_free(self);
	release_deferred();
}

static void release_if_spent(struct py_tensor *self)
{
	if (!(self->tensor.flags & SHMBUF_SPENT) || self->borrowers || self->exposed)
		return;
	shmbuf_buffer_unref(self->tensor.buffer);
	self->tensor.buffer = NULL;
	self->tensor.data = NULL;
}

void py_tensor_spend(struct py_tensor *self)
{
	self->tensor.flags |= SHMBUF_SPENT;
	release_if_spent(self);
}

void tensor_end_borrow(struct py_tensor *self)
{
	self->borrowers--;
	release_if_spent(self);
}

int tensor_check_viewable(const struct shmbuf_tensor *tensor)
{
	if (tensor->flags & SHMBUF_SPENT)
		return py_check(tensor_check_fields(tensor));
	if (tensor->codec != SHMBUF_RAW)
		return py_fail(PyExc_BufferError,
			       "the tensor is encoded; shmbuf.decode() gives its values");
	return 0;
}

int tensor_check_raw(const struct shmbuf_tensor *tensor)
{
	if (tensor_check_viewable(tensor))
		return PY_RAISED;
	return unlikely(tensor_has_mirror(tensor)) ? py_check(shmbuf_tensor_check(tensor)) : 0;
}

enum attribute {
	SHAPE,
	STRIDES,
	NDIM,
	SIZE,
	DTYPE,
	ITEMSIZE,
	NBYTES,
	DEVICE,
	IS_READ_ONLY,
	SPENT,
	CONTIGUOUS,
	PINNED,
	ADDRESS,
	CODEC,
	SENT,
};

static PyObject *get_attribute(PyObject *object, void *closure)
{
	const struct py_tensor *self = (struct py_tensor *)object;
	const struct shmbuf_tensor *tensor = tensor_of(object);

	switch ((enum attribute)(uintptr_t)closure) {
	case SHAPE:
		return py_from_shape(tensor->rank, tensor->shape);
	case STRIDES:
		return py_from_shape(tensor->rank, tensor->strides);
	case NDIM:
		return PyLong_FromLong(tensor->rank);
	case SIZE:
		return PyLong_FromLongLong(shmbuf_tensor_count(tensor));
	case DTYPE:
		return py_from_dtype(tensor->dtype);
	case ITEMSIZE:
		return PyLong_FromSize_t(shmbuf_dtype_size(tensor->dtype));
	case NBYTES:
		return PyLong_FromUnsignedLongLong(shmbuf_tensor_nbytes(tensor));
	case DEVICE:
		return py_from_device(tensor->device);
	case IS_READ_ONLY:
		return PyBool_FromLong(tensor->flags & SHMBUF_READ_ONLY);
	case SPENT:
		return PyBool_FromLong(tensor->flags & SHMBUF_SPENT);
	case CONTIGUOUS:
		return PyBool_FromLong(shmbuf_tensor_is_contiguous(tensor));
	case PINNED:
		return PyBool_FromLong(shmbuf_tensor_is_pinned(tensor));
	case CODEC:
		return PyUnicode_FromString(shmbuf_codec_name(tensor->codec));
	case SENT:
		return self->sent < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(self->sent);
	case ADDRESS:
		return py_check(shmbuf_tensor_check(tensor)) ? NULL
							     : PyLong_FromVoidPtr(tensor->data);
	}
	Py_UNREACHABLE();
}

#define ATTRIBUTE(name, which, doc) { name, get_attribute, NULL, doc, (void *)(which) }

static PyGetSetDef attributes[] = {
	ATTRIBUTE("shape", SHAPE, "The size of each axis."),
	ATTRIBUTE("strides", STRIDES, "The stride of each axis, in elements."),
	ATTRIBUTE("ndim", NDIM, "The number of axes."),
	ATTRIBUTE("size", SIZE, "The number of elements."),
	ATTRIBUTE("dtype", DTYPE, "The name of the elements' type, such as 'float32'."),
	ATTRIBUTE("itemsize", ITEMSIZE, "The bytes in an element."),
	ATTRIBUTE("nbytes", NBYTES, "The bytes of the elements, or of the payload if encoded."),
	ATTRIBUTE("device", DEVICE, "'cpu' or 'cuda:N'."),
	ATTRIBUTE("readonly", IS_READ_ONLY,
		  "Whether others read this memory, so it must not change."),
	ATTRIBUTE("spent", SPENT, "Whether a send has handed it over."),
	ATTRIBUTE("is_contiguous", CONTIGUOUS, "Whether its bytes are one run in C order."),
	ATTRIBUTE("is_pinned", PINNED, "Whether it is host memory that is registered with CUDA."),
	ATTRIBUTE("address", ADDRESS, "Where the first element lies, on its device."),
	ATTRIBUTE("codec", CODEC, "What it is encoded with, or 'raw'."),
	ATTRIBUTE("sent", SENT, "How many elements encode() put in it; None for any other tensor."),
	{ "payload", tensor_payload, NULL, "Its bytes, encoded or raw, as a view of uint8." },
	{ "T", tensor_transposed, NULL, "A view with the axes reversed." },
	{ "__cuda_array_interface__", tensor_cuda_array_interface },
	{ NULL },
};

static PyObject *tensor_repr(PyObject *object)
{
	return py_support("tensor_repr", "(O)", object);
}

/* By identity, as in PyTorch, so that a tensor can be a key. */
static Py_hash_t tensor_hash(PyObject *object)
{
	return (Py_hash_t)((uintptr_t)object / sizeof(void *));
}

static PyObject *tensor_iter(PyObject *object)
{
	return py_support("rows", "(O)", object);
}

static PyObject *tensor_reduce(PyObject *object, PY_UNUSED)
{
	return py_support("reduce_tensor", "(O)", object);
}

static PyObject *tensor_bytes(PyObject *object, PY_UNUSED)
{
	return tensor_check_raw(tensor_of(object)) ? NULL
						   : py_support("tensor_bytes", "(O)", object);
}

/* NumPy calls this when the buffer protocol refuses: for a dtype of ml_dtypes, or for the error. */
static PyObject *tensor_array(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("__array__", 0, 1, dtype, copy);

	if (py_parse(&signature, PY_ARGUMENTS, arg.all))
		return NULL;

	PyObject *array = tensor_numpy(object, NULL);

	return array ? py_interop("cast_numpy", "(NOO)", array, py_or_none(arg.dtype),
				  py_or_none(arg.copy))
		     : NULL;
}

static PyObject *tensor_jax_array(PyObject *object, PY_UNUSED)
{
	return py_interop("to_jax", "(O)", object);
}

static Py_ssize_t tensor_length(PyObject *object)
{
	if (tensor_of(object)->rank)
		return tensor_of(object)->shape[0];
	PyErr_SetString(PyExc_TypeError, "a tensor of no axes has no length");
	return -1;
}

static PyObject *clone(PyObject *object, struct shmbuf_pool *pool, PyObject *stream)
{
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err;

	if (py_begin(&call, stream) || py_use_pool(&call, pool) || py_input(&call, object, &tensor))
		return py_abort(&call);
	PY_RUN(&call, err = shmbuf_tensor_clone(&out, &tensor, pool, call.stream));
	return py_finish_encoded(&call, err, &out, ((struct py_tensor *)object)->sent);
}

static PyObject *tensor_copy(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("copy", 0, 0, pool, stream);
	struct shmbuf_pool *pool = NULL;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_pool(arg.pool, NULL, &pool))
		return NULL;
	return clone(object, pool, arg.stream);
}

static PyObject *tensor_deep_copy(PyObject *object, PY_UNUSED)
{
	return clone(object, NULL, NULL);
}

static PyObject *tensor_to(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("to", 0, 1, device, pool, stream);
	const struct shmbuf_tensor *tensor = tensor_of(object);
	struct shmbuf_pool *pool = NULL;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    py_to_pool(arg.pool, arg.device, &pool) || py_check(shmbuf_tensor_check(tensor)))
		return NULL;
	if (!pool || (arg.pool ? shmbuf_buffer_pool(tensor->buffer) == pool
			       : shmbuf_pool_device(pool) == tensor->device))
		return Py_NewRef(object);
	return clone(object, pool, arg.stream);
}

static PyObject *tensor_astype(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("astype", 1, 1, dtype, pool, stream);

	if (py_parse(&signature, PY_ARGUMENTS, arg.all))
		return NULL;
	return py_cast(
		&(struct py_cast){ object, arg.dtype, .pool = arg.pool, .stream = arg.stream });
}

static PyObject *tensor_writable(PyObject *object, PY_UNUSED)
{
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err;

	if (py_begin(&call, NULL) || py_input(&call, object, &tensor))
		return py_abort(&call);
	if (!(tensor_of(object)->flags & SHMBUF_READ_ONLY))
		return py_return(&call, Py_NewRef(object));
	tensor.flags |= SHMBUF_READ_ONLY;
	PY_RUN(&call, err = shmbuf_tensor_writable(&out, &tensor, call.stream));
	return py_finish_alias(&call, err, &out);
}

static PyObject *tensor_pin(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("pin", 0, 1, device);
	struct shmbuf_tensor tensor;
	int device = SHMBUF_CPU, err;
	struct py_call call;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_device(arg.device, &device))
		return NULL;
	if (py_begin(&call, NULL) || py_input(&call, object, &tensor))
		return py_abort(&call);
	PY_UNLOCKED(err = shmbuf_tensor_pin(&tensor, device));
	return py_finish(&call, err, object, NULL);
}

static PyObject *tensor_acquire(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("acquire", 1, 2, device, access, stream);
	int device = SHMBUF_CPU, access = 0, err;
	struct shmbuf_tensor tensor, out;
	struct py_call call;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_device(arg.device, &device) ||
	    py_to_choice(arg.access, "access", PY_CHOICES("r", "w", "rw"), &access))
		return NULL;
	if (py_begin(&call, arg.stream) || py_use_device(&call, device) ||
	    py_input(&call, object, &tensor))
		return py_abort(&call);
	tensor.flags = tensor_of(object)->flags;
	PY_UNLOCKED(err = shmbuf_tensor_acquire(&out, &tensor, device, SHMBUF_ACCESS_READ + access,
						call.stream));
	return py_finish_alias(&call, err, &out);
}

static PyMethodDef methods[] = {
	PY_METHOD("__dlpack__", tensor_dlpack,
		  "__dlpack__($self, /, stream=None, *, max_version=None, dl_device=None, "
		  "copy=None)\n--\n\nExport it as a DLPack capsule."),
	{ "__dlpack_device__", tensor_dlpack_device, METH_NOARGS },
	PY_METHOD("__array__", tensor_array,
		  "__array__($self, /, dtype=None, *, copy=None)\n--\n\nA NumPy array of it."),
	{ "__jax_array__", tensor_jax_array, METH_NOARGS },
	{ "__bytes__", tensor_bytes, METH_NOARGS },
	{ "numpy", tensor_numpy, METH_NOARGS,
	  "numpy($self, /)\n--\n\nA NumPy array that shares its memory." },
	{ "torch", tensor_torch, METH_NOARGS,
	  "torch($self, /)\n--\n\nA PyTorch tensor that shares its memory." },
	{ "tolist", tensor_tolist, METH_NOARGS,
	  "tolist($self, /)\n--\n\nIts values as nested lists." },
	PY_METHOD("item", tensor_item,
		  "item($self, /, index=None)\n--\n\n"
		  "Its only element, or the one at that place in C order, as a number."),
	{ "reshape", tensor_reshape, METH_VARARGS,
	  "reshape($self, /, *shape)\n--\n\nThe same elements in another shape: a view if "
	  "possible." },
	{ "transpose", tensor_transpose, METH_VARARGS,
	  "transpose($self, /, *axes)\n--\n\nA view with the axes in that order, else reversed." },
	{ "view", tensor_view, METH_O,
	  "view($self, dtype, /)\n--\n\nThe same bytes as elements of another dtype." },
	PY_METHOD("copy", tensor_copy,
		  "copy($self, /, *, pool=None, stream=None)\n--\n\n"
		  "A contiguous copy in a pool. An encoded tensor stays encoded."),
	PY_METHOD("to", tensor_to,
		  "to($self, /, device=None, *, pool=None, stream=None)\n--\n\n"
		  "A copy on that device or in that pool, or itself if it is there."),
	PY_METHOD("astype", tensor_astype,
		  "astype($self, /, dtype, *, pool=None, stream=None)\n--\n\n"
		  "The same as shmbuf.cast(self, dtype)."),
	{ "writable", tensor_writable, METH_NOARGS,
	  "writable($self, /)\n--\n\nItself, or if it is read-only a version whose writes stay "
	  "private." },
	PY_METHOD("pin", tensor_pin,
		  "pin($self, /, device=None)\n--\n\n"
		  "Register its shared memory with CUDA, without a copy. Returns itself."),
	PY_METHOD("acquire", tensor_acquire,
		  "acquire($self, /, device, access='r', *, stream=None)\n--\n\n"
		  "A handle to it on the host or in a GPU's mirror, copying only if that side is "
		  "stale.\n\n"
		  "`access` is 'r', 'rw', or 'w' if every element will be overwritten."),
	{ "__copy__", tensor_deep_copy, METH_NOARGS },
	{ "__deepcopy__", tensor_deep_copy, METH_O },
	{ "__reduce__", tensor_reduce, METH_NOARGS },
	{ NULL },
};

static PyMemberDef members[] = {
	{ "__weaklistoffset__", T_PYSSIZET, offsetof(struct py_tensor, weak_references), READONLY },
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc, "A strided or encoded tensor, on the host or a GPU. Make one with empty(), "
		     "zeros() or asarray().\n\n"
		     "One of a single element converts to a number, and compares as one.\n"
		     "Comparing a larger one is a ValueError.\n\n"
		     "DLPack exports a read-only tensor as writable() gives it, and one with a\n"
		     "negative stride as a copy. With copy=False, as with numpy(), the memory\n"
		     "is shared, and marked read-only if it is. Pinned memory is exported as\n"
		     "the host's. torch.asarray() and torch.frombuffer() read flat bytes: they\n"
		     "raise unless it has one axis, and their `dtype` reinterprets the bytes.\n\n"
		     "A value of fewer than 8 bits has a byte of its own, except in\n"
		     "float4_e2m1fn_x2 and the bits* dtypes." },
	{ Py_tp_dealloc, tensor_dealloc },
	{ Py_tp_repr, tensor_repr },
	{ Py_tp_getset, attributes },
	{ Py_tp_methods, methods },
	{ Py_tp_members, members },
	{ Py_tp_iter, tensor_iter },
	{ Py_mp_length, tensor_length },
	{ Py_mp_subscript, tensor_subscript },
	{ Py_mp_ass_subscript, tensor_assign },
	{ Py_tp_richcompare, tensor_compare },
	{ Py_tp_hash, tensor_hash },
	{ Py_nb_bool, tensor_truth },
	{ Py_nb_int, tensor_int },
	{ Py_nb_float, tensor_float },
	{ Py_bf_getbuffer, tensor_get_buffer },
	{ 0 },
};

int py_init_tensor(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.Tensor", sizeof(struct py_tensor), 0,
				    Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
				    slots };

	py_tensor_type = py_add_type(module, &spec);
	return py_tensor_type ? 0 : PY_RAISED;
}
