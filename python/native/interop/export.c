/*
 * Giving tensors to other libraries by DLPack, NumPy's C API and the CUDA array interface.
 *
 * A DLPack export holds a reference to the buffer and none to any Python object, so its deleter may
 * run in any thread, without the GIL, after the interpreter has ended, or in a forked child.
 */
#include "python/native/tensor/methods.h"

#include <shmbuf/cuda.h>

#include <stdlib.h>

struct dl_export {
	union {
		struct dl_legacy legacy;
		struct dl_versioned versioned;
	};
	struct shmbuf_tensor tensor;
};

static void delete_export(struct dl_export *export)
{
	shmbuf_tensor_release(&export->tensor);
	free(export);
}

static void delete_legacy(struct dl_legacy *self)
{
	delete_export(self->context);
}

static void delete_versioned(struct dl_versioned *self)
{
	delete_export(self->context);
}

/* A consumer renames the capsule when it takes over the duty to call the deleter. */
static void delete_unconsumed(PyObject *capsule)
{
	const char *name = PyCapsule_GetName(capsule);

	if (!strcmp(name, DL_CAPSULE) || !strcmp(name, DL_VERSIONED_CAPSULE))
		delete_export(PyCapsule_GetPointer(capsule, name));
}

static bool is_padded(enum shmbuf_dtype dtype)
{
	return dtype_codes[dtype].bits * dtype_lanes(dtype) < 8;
}

/* Takes over `tensor`, also on failure. */
static struct dl_export *make_export(struct shmbuf_tensor *tensor, bool versioned, bool copied)
{
	struct dl_export *export = malloc(sizeof(*export));
	bool on_host = tensor->device == SHMBUF_CPU;

	if (!export) {
		shmbuf_tensor_release(tensor);
		PyErr_NoMemory();
		return NULL;
	}
	export->tensor = *tensor;

	struct dl_tensor described = {
		.data = tensor->data,
		.device_type = on_host ? DL_CPU : DL_CUDA,
		.device_id = on_host ? 0 : SHMBUF_CUDA_ORDINAL(tensor->device),
		.rank = tensor->rank,
		.code = dtype_codes[tensor->dtype].code,
		.bits = dtype_codes[tensor->dtype].bits,
		.lanes = dtype_lanes(tensor->dtype),
		.shape = export->tensor.shape,
		.strides = export->tensor.strides,
	};
	uint64_t flags = (tensor->flags & SHMBUF_READ_ONLY ? DL_READ_ONLY : 0) |
			 (copied ? DL_IS_COPIED : 0) |
			 (is_padded(tensor->dtype) ? DL_IS_PADDED : 0);

	if (versioned)
		export->versioned = (struct dl_versioned){
			{ DL_MAJOR, DL_MINOR }, export, delete_versioned, flags, described
		};
	else
		export->legacy = (struct dl_legacy){ described, export, delete_legacy };
	return export;
}

static PyObject *make_capsule(struct shmbuf_tensor *tensor, bool versioned, bool copied)
{
	struct dl_export *export = make_export(tensor, versioned, copied);
	const char *name = versioned ? DL_VERSIONED_CAPSULE : DL_CAPSULE;
	PyObject *capsule = export ? PyCapsule_New(export, name, delete_unconsumed) : NULL;

	if (export && !capsule)
		delete_export(export);
	return capsule;
}

static bool has_negative_stride(const struct shmbuf_tensor *tensor)
{
	for (int axis = 0; axis < tensor->rank; axis++)
		if (tensor->strides[axis] < 0)
			return true;
	return false;
}

enum copying {
	COPY_IF_NEEDED,
	COPY_ALWAYS,
	COPY_NEVER,
};

/* Any consumer may be PyTorch, which ignores the read-only flag, and rejects negative strides. */
static int handle_for_export(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			     int device, enum copying copying, shmbuf_stream stream)
{
	bool clone = copying == COPY_ALWAYS || device != tensor->device ||
		     (copying == COPY_IF_NEEDED && has_negative_stride(tensor));
	struct shmbuf_pool *pool = NULL;
	struct shmbuf_tensor shared;
	int err;

	if (!clone && (copying == COPY_NEVER || !(tensor->flags & SHMBUF_READ_ONLY))) {
		shmbuf_tensor_share(out, tensor);
		return 0;
	}
	if (clone &&
	    py_check(shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool)))
		return PY_RAISED;

	/* Another thread may spend the Tensor while the GIL is released. */
	shmbuf_tensor_share(&shared, tensor);
	PY_UNLOCKED_IF(clone || shmbuf_tensor_nbytes(&shared) >= PY_SMALL_WORK,
		       err = clone ? shmbuf_tensor_clone(out, &shared, pool, stream)
				   : shmbuf_tensor_writable(out, &shared, stream));
	shmbuf_tensor_release(&shared);
	return py_check(err);
}

struct export_request {
	bool versioned;
	bool unordered; /* stream=-1 */
	int device;
	enum copying copying;
	shmbuf_stream stream;
};

static int parse_request(PY_PARAMETERS, int own_device, struct export_request *out)
{
	PY_SIGNATURE("__dlpack__", 0, 1, stream, max_version, dl_device, copy);
	int major = 0, minor, type = 0, id = 0;
	int64_t stream = 0;
	bool copy = false;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_bool(arg.copy, &copy) ||
	    py_to_int(arg.stream, "stream", -1, INT64_MAX, &stream) ||
	    (arg.max_version && !PyArg_Parse(arg.max_version, "(ii)", &major, &minor)) ||
	    (arg.dl_device && !PyArg_Parse(arg.dl_device, "(ii)", &type, &id)))
		return PY_RAISED;
	if (arg.dl_device && type != DL_CPU &&
	    (type != DL_CUDA || id < 0 || id >= SHMBUF_CUDA_MAX_DEVICES))
		return py_fail(PyExc_BufferError, "cannot export to the device %R", arg.dl_device);
	*out = (struct export_request){
		.versioned = major >= DL_MAJOR,
		.unordered = stream == -1,
		.device = own_device,
		.copying = arg.copy ? (copy ? COPY_ALWAYS : COPY_NEVER) : COPY_IF_NEEDED,
		.stream = stream > 1 ? (shmbuf_stream)stream : NULL,
	};
	if (arg.dl_device)
		out->device = type == DL_CPU ? SHMBUF_CPU : SHMBUF_CUDA(id);
	return 0;
}

PyObject *tensor_dlpack(PyObject *object, PY_PARAMETERS)
{
	struct py_tensor *self = (struct py_tensor *)object;
	struct export_request request;
	struct shmbuf_tensor handle;
	int err = 0;

	if (parse_request(PY_ARGUMENTS, self->tensor.device, &request) ||
	    tensor_check_raw(&self->tensor))
		return NULL;

	const struct shmbuf_tensor *tensor = tensor_of(object);
	bool read_only = tensor->flags & SHMBUF_READ_ONLY, moves = request.device != tensor->device;

	if (!dtype_codes[tensor->dtype].bits || (is_padded(tensor->dtype) && !request.versioned))
		return PyErr_Format(PyExc_BufferError,
				    "this version of DLPack has no %s; use torch() or numpy(), or "
				    "view('uint8') for its bytes",
				    shmbuf_dtype_name(tensor->dtype));
	if (request.copying == COPY_NEVER && (moves || (read_only && !request.versioned)))
		return PyErr_Format(PyExc_BufferError, "a tensor that %s needs a copy",
				    moves ? "changes device" : "is read-only");
	if (tensor_order_before(self, moves && request.device ? NULL : request.stream) ||
	    handle_for_export(&handle, tensor, request.device, request.copying, request.stream))
		return NULL;

	bool copied = handle.data != tensor->data || request.copying == COPY_ALWAYS;

	/* With stream=-1 the consumer does its own ordering, but cannot know of this copy. */
	if (copied && request.unordered && handle.device != SHMBUF_CPU)
		PY_UNLOCKED(err = shmbuf_cuda_stream_synchronize(handle.device, NULL));
	if (err) {
		shmbuf_tensor_release(&handle);
		return py_raise(err);
	}
	return make_capsule(&handle, request.versioned, copied);
}

PyObject *tensor_dlpack_device(PyObject *object, PY_UNUSED)
{
	int device = ((struct py_tensor *)object)->tensor.device;

	return device == SHMBUF_CPU ? Py_BuildValue("ii", DL_CPU, 0)
				    : Py_BuildValue("ii", DL_CUDA, SHMBUF_CUDA_ORDINAL(device));
}

static const struct dl_exchange *exchange; /* NULL in an older PyTorch */
static PyObject *from_dlpack;

static int load_torch(void)
{
	PyObject *type = py_interop("torch_attribute", "(s)", "Tensor");

	if (!type)
		return PY_RAISED;
	exchange = exchange_of(type);
	Py_DECREF(type);
	from_dlpack = py_interop("torch_attribute", "(s)", "from_dlpack");
	return from_dlpack ? 0 : PY_RAISED;
}

/* PyTorch's DLPack import lacks most later dtypes. A release with the C table has float8. */
static bool torch_imports(enum shmbuf_dtype dtype)
{
	if (dtype == SHMBUF_FLOAT8_E4M3FN || dtype == SHMBUF_FLOAT8_E5M2)
		return exchange;
	return dtype <= SHMBUF_COMPLEX128;
}

/* Takes over `handle`. */
static PyObject *make_torch_tensor(struct shmbuf_tensor *handle)
{
	void *result;

	/* The C table does not initialise PyTorch's CUDA state; from_dlpack() does. */
	if (!exchange || handle->device != SHMBUF_CPU)
		return PyObject_CallFunction(from_dlpack, "N", make_capsule(handle, false, false));

	struct dl_export *export = make_export(handle, true, false);

	return export && !exchange->object_from_managed(&export->versioned, &result) ? result
										     : NULL;
}

PyObject *py_to_torch(const struct shmbuf_tensor *tensor, shmbuf_stream stream)
{
	struct shmbuf_tensor handle;

	if (unlikely(!from_dlpack) && load_torch())
		return NULL;
	if (tensor_check_raw(tensor) ||
	    handle_for_export(&handle, tensor, tensor->device, COPY_IF_NEEDED, stream))
		return NULL;
	if (likely(torch_imports(handle.dtype)))
		return make_torch_tensor(&handle);

	/* The others cross as integers. */
	PyObject *dtype = py_interop("torch_attribute", "(s)", shmbuf_dtype_name(handle.dtype));

	if (!dtype) {
		shmbuf_tensor_release(&handle);
		return NULL;
	}
	handle.dtype = dtype_from_format("i", shmbuf_dtype_size(handle.dtype));

	PyObject *integers = make_torch_tensor(&handle);
	PyObject *result = integers ? PyObject_CallMethod(integers, "view", "O", dtype) : NULL;

	Py_XDECREF(integers);
	Py_DECREF(dtype);
	return result;
}

PyObject *tensor_torch(PyObject *object, PY_UNUSED)
{
	struct py_tensor *self = (struct py_tensor *)object;
	int device = self->tensor.device;

	if (device == SHMBUF_CPU)
		return py_to_torch(tensor_of(object), NULL);

	PyObject *handle = py_support("torch_stream", "(i)", SHMBUF_CUDA_ORDINAL(device));
	shmbuf_stream stream = NULL;
	bool failed = !handle || py_to_stream(handle, &stream) || tensor_order_before(self, stream);

	Py_XDECREF(handle);
	return failed ? NULL : py_to_torch(tensor_of(object), stream);
}

/* Entries of NumPy's C table, which are part of the ABI of NumPy 1 and 2. */
#define NUMPY_ARRAY_TYPE 2
#define NUMPY_NEW_FROM_DESCR 94
#define NUMPY_SET_BASE_OBJECT 282

/* These take over `dtype` and `base`, also on failure. */
typedef PyObject *numpy_new_from_descr(PyObject *type, PyObject *dtype, int rank,
				       const Py_ssize_t *shape, const Py_ssize_t *strides,
				       void *data, int flags, PyObject *prototype);
typedef int numpy_set_base_object(PyObject *array, PyObject *base);

static void **numpy_table;
static PyObject *numpy_dtypes[SHMBUF_DTYPE_END];

static int load_numpy_dtype(enum shmbuf_dtype dtype)
{
	PyObject *answer = py_interop("numpy_objects", "(si)", shmbuf_dtype_name(dtype),
				      !!dtype_codes[dtype].format);
	void **table = answer ? PyCapsule_GetPointer(PyTuple_GetItem(answer, 0), NULL) : NULL;

	if (table) {
		numpy_table = table;
		numpy_dtypes[dtype] = Py_NewRef(PyTuple_GetItem(answer, 1));
	}
	Py_XDECREF(answer);
	return table ? 0 : PY_RAISED;
}

/* numpy.asarray() gives the same, but parses the buffer's format each time. */
PyObject *tensor_numpy(PyObject *object, PY_UNUSED)
{
	enum shmbuf_dtype dtype = tensor_of(object)->dtype;
	Py_buffer view;

	if (unlikely(!numpy_dtypes[dtype]) &&
	    (tensor_check_viewable(tensor_of(object)) || load_numpy_dtype(dtype)))
		return NULL;
	if (tensor_get_buffer(object, &view, PyBUF_STRIDES))
		return NULL;

	numpy_new_from_descr *new_array = numpy_table[NUMPY_NEW_FROM_DESCR];
	numpy_set_base_object *set_base = numpy_table[NUMPY_SET_BASE_OBJECT];
	PyObject *array = new_array(numpy_table[NUMPY_ARRAY_TYPE], Py_NewRef(numpy_dtypes[dtype]),
				    view.ndim, view.shape, view.strides, view.buf,
				    view.readonly ? 0 : NUMPY_WRITEABLE, NULL);

	if (array && set_base(array, Py_NewRef(object)))
		Py_CLEAR(array);
	PyBuffer_Release(&view);
	return array;
}

static PyObject *array_typestr(enum shmbuf_dtype dtype)
{
	size_t size = shmbuf_dtype_size(dtype);
	int kind = dtype_codes[dtype].format ? "VbiufcV"[shmbuf_dtype_kind(dtype)] : 'V';

	return PyUnicode_FromFormat("%c%c%zu", size == 1 ? '|' : '<', kind, size);
}

/* Some consumers ignore the interface's stream, so this waits for the tensor's work. */
PyObject *tensor_cuda_array_interface(PyObject *object, void *Py_UNUSED(closure))
{
	struct py_tensor *self = (struct py_tensor *)object;
	const struct shmbuf_tensor *tensor = tensor_of(object);
	int64_t strides[SHMBUF_MAX_RANK];
	int err = 0;

	if (tensor->device == SHMBUF_CPU)
		return PyErr_Format(PyExc_AttributeError,
				    "a tensor on the host has no __cuda_array_interface__");
	if (tensor_check_raw(tensor) || tensor_order_before(self, NULL))
		return NULL;
	self->exposed = true;
	if (tensor_base(self)->pending)
		PY_UNLOCKED(err = shmbuf_cuda_stream_synchronize(tensor->device, NULL));
	if (err)
		return py_raise(err);
	for (int axis = 0; axis < tensor->rank; axis++)
		strides[axis] = tensor->strides[axis] * (int64_t)shmbuf_dtype_size(tensor->dtype);
	return Py_BuildValue(
		"{sN sN s(NN) sN sO si}", "shape", py_from_shape(tensor->rank, tensor->shape),
		"typestr", array_typestr(tensor->dtype), "data",
		PyLong_FromVoidPtr(shmbuf_tensor_count(tensor) ? tensor->data : NULL),
		PyBool_FromLong(tensor->flags & SHMBUF_READ_ONLY), "strides",
		shmbuf_tensor_is_contiguous(tensor) ? Py_NewRef(Py_None)
						    : py_from_shape(tensor->rank, strides),
		"stream", Py_None, "version", 3);
}
