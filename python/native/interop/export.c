/*
 * Giving tensors to other libraries by DLPack and the CUDA array interface.
 *
 * A DLPack export holds a reference to the buffer and none to any Python object, so its deleter may
 * run in any thread, without the GIL, after the interpreter has ended, or in a forked child.
 */
#include "python/native/interop/interop.h"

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
		.code = dl_code_of(tensor->dtype),
		.bits = shmbuf_dtype_size(tensor->dtype) * 8,
		.lanes = 1,
		.shape = export->tensor.shape,
		.strides = export->tensor.strides,
	};
	uint64_t flags =
		(tensor->flags & SHMBUF_READ_ONLY ? DL_READ_ONLY : 0) | (copied ? DL_IS_COPIED : 0);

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

/*
 * PyTorch ignores the read-only flag and cannot take a negative stride, and any consumer may be it.
 */
static int handle_for_export(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			     int device, enum copying copying, shmbuf_stream stream)
{
	bool clone = copying == COPY_ALWAYS || device != tensor->device ||
		     (copying == COPY_IF_NEEDED && has_negative_stride(tensor));
	struct shmbuf_tensor shared;
	struct shmbuf_pool *pool;
	int err = 0;

	shmbuf_tensor_share(&shared, tensor);
	if (!clone && (copying == COPY_NEVER || !(tensor->flags & SHMBUF_READ_ONLY))) {
		*out = shared;
		return 0;
	}
	if (!clone)
		PY_UNLOCKED_IF(shmbuf_tensor_nbytes(tensor) >= PY_SMALL_WORK,
			       err = shmbuf_tensor_writable(out, &shared, stream));
	else if (!(err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device },
					     &pool)))
		PY_UNLOCKED(err = shmbuf_tensor_clone(out, &shared, pool, stream));
	shmbuf_tensor_release(&shared);
	return err;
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
	static struct py_signature signature = {
		"__dlpack__", 0, 1, { "stream", "max_version", "dl_device", "copy" }
	};
	enum {
		STREAM,
		MAX_VERSION,
		DL_DEVICE,
		COPY,
		COUNT
	};
	PyObject *arg[COUNT];
	int major = 0, minor, type = 0, id = 0;
	int64_t stream = 0;
	bool copy = false;

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_bool(arg[COPY], &copy) ||
	    py_to_int(arg[STREAM], "stream", -1, INT64_MAX, &stream) ||
	    (arg[MAX_VERSION] && !PyArg_Parse(arg[MAX_VERSION], "(ii)", &major, &minor)) ||
	    (arg[DL_DEVICE] && !PyArg_Parse(arg[DL_DEVICE], "(ii)", &type, &id)))
		return PY_RAISED;
	if (arg[DL_DEVICE] && type != DL_CPU &&
	    (type != DL_CUDA || id < 0 || id >= SHMBUF_CUDA_MAX_DEVICES))
		return py_fail(PyExc_BufferError, "cannot export to the device %R", arg[DL_DEVICE]);
	*out = (struct export_request){
		.versioned = major >= DL_MAJOR,
		.unordered = stream == -1,
		.device = own_device,
		.copying = arg[COPY] ? (copy ? COPY_ALWAYS : COPY_NEVER) : COPY_IF_NEEDED,
		.stream = stream > 1 ? (shmbuf_stream)stream : NULL,
	};
	if (arg[DL_DEVICE])
		out->device = type == DL_CPU ? SHMBUF_CPU : SHMBUF_CUDA(id);
	return 0;
}

PyObject *tensor_dlpack(PyObject *object, PY_PARAMETERS)
{
	const struct py_tensor *self = (struct py_tensor *)object;
	const struct shmbuf_tensor *tensor = &self->tensor;
	struct export_request request;
	struct shmbuf_tensor handle;
	int err = parse_request(PY_ARGUMENTS, tensor->device, &request);

	if (err || (err = tensor_check_raw(tensor)))
		return py_raise(err);

	bool read_only = tensor->flags & SHMBUF_READ_ONLY, moves = request.device != tensor->device;

	if (request.copying == COPY_NEVER && (moves || (read_only && !request.versioned)))
		return PyErr_Format(PyExc_BufferError, "a tensor that %s needs a copy",
				    moves ? "changes device" : "is read-only");

	/*
	 * With stream=-1 the consumer orders the tensor's work itself, but cannot know of a copy.
	 */
	err = tensor_order_before(self, moves && request.device ? NULL : request.stream);
	if (err || (err = handle_for_export(&handle, tensor, request.device, request.copying,
					    request.stream)))
		return py_raise(err);

	bool copied = handle.data != tensor->data || request.copying == COPY_ALWAYS;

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

static int find_torch_exchange(const struct dl_exchange **out)
{
	static const struct dl_exchange *exchange;
	static bool looked;

	if (!looked) {
		PyObject *type = py_support("torch_tensor_type", "()");

		if (!type)
			return PY_RAISED;
		exchange = exchange_of(type);
		looked = true;
		Py_DECREF(type);
	}
	*out = exchange;
	return 0;
}

PyObject *py_to_torch(const struct shmbuf_tensor *tensor, shmbuf_stream stream)
{
	const struct dl_exchange *exchange;
	struct shmbuf_tensor handle;
	void *result;
	int err = find_torch_exchange(&exchange);

	if (err || (err = tensor_check_raw(tensor)) ||
	    (err = handle_for_export(&handle, tensor, tensor->device, COPY_IF_NEEDED, stream)))
		return py_raise(err);

	/* Only the way through Python starts PyTorch's own CUDA state. */
	if (!exchange || handle.device != SHMBUF_CPU)
		return py_support("torch_from_capsule", "(N)", make_capsule(&handle, false, false));

	struct dl_export *export = make_export(&handle, true, false);

	return export && !exchange->object_from_managed(&export->versioned, &result) ? result
										     : NULL;
}

PyObject *tensor_torch(PyObject *object, PY_UNUSED)
{
	const struct py_tensor *self = (struct py_tensor *)object;
	int device = self->tensor.device;

	if (device == SHMBUF_CPU)
		return py_to_torch(&self->tensor, NULL);

	PyObject *handle = py_support("torch_stream", "(i)", SHMBUF_CUDA_ORDINAL(device));
	shmbuf_stream stream = NULL;
	int err = handle ? py_to_stream(handle, &stream) : PY_RAISED;

	Py_XDECREF(handle);
	if (err || (err = tensor_order_before(self, stream)))
		return py_raise(err);
	return py_to_torch(&self->tensor, stream);
}

static PyObject *array_typestr(enum shmbuf_dtype dtype)
{
	size_t size = shmbuf_dtype_size(dtype);
	bool unknown_to_numpy = dtype == SHMBUF_BFLOAT16 || dtype == SHMBUF_FLOAT8_E4M3FN ||
				dtype == SHMBUF_FLOAT8_E5M2;

	return PyUnicode_FromFormat("%c%c%zu", size == 1 ? '|' : '<',
				    unknown_to_numpy ? 'V' : "Vbiufc"[shmbuf_dtype_kind(dtype)],
				    size);
}

/* Some consumers ignore the interface's stream, so the tensor's work is waited for here. */
PyObject *tensor_cuda_array_interface(PyObject *object, void *Py_UNUSED(closure))
{
	struct py_tensor *self = (struct py_tensor *)object;
	const struct shmbuf_tensor *tensor = &self->tensor;
	int64_t strides[SHMBUF_MAX_RANK];

	if (tensor->device == SHMBUF_CPU)
		return PyErr_Format(PyExc_AttributeError,
				    "a tensor on the host has no __cuda_array_interface__");

	int err = tensor_check_raw(tensor);

	if (err || (err = tensor_order_before(self, NULL)))
		return py_raise(err);
	self->exposed = true;
	if (self->order->pending)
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
