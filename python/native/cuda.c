/* The shmbuf.cuda module: devices, streams and peer access. */
#include "python/native/native.h"

#include <shmbuf/cuda.h>

struct py_stream {
	PyObject ob_base;
	int device;
	shmbuf_stream stream;
};

static PyTypeObject *stream_type;

/* Without an argument, the current GPU. */
static int to_gpu(PyObject *object, int *out)
{
	PyObject *name = object ? Py_NewRef(object) : PyUnicode_FromString("cuda");
	int err = name ? py_to_device(name, out) : PY_RAISED;

	Py_XDECREF(name);
	return !err && *out == SHMBUF_CPU ? py_fail(PyExc_ValueError, "the host is not a GPU")
					  : err;
}

static PyObject *stream_new(PyTypeObject *type, PyObject *tuple, PyObject *keywords)
{
	PY_SIGNATURE("Stream", 0, 1, device);
	int device = SHMBUF_CPU, err;
	shmbuf_stream stream;

	if (py_parse_tuple(&signature, tuple, keywords, arg.all) || to_gpu(arg.device, &device))
		return NULL;
	PY_UNLOCKED(err = shmbuf_cuda_stream_create(device, &stream));
	if (err)
		return py_raise(err);

	struct py_stream *self = PyObject_New(struct py_stream, type);

	if (self) {
		self->device = device;
		self->stream = stream;
	} else {
		shmbuf_cuda_stream_destroy(device, stream);
	}
	return (PyObject *)self;
}

static void stream_dealloc(PyObject *object)
{
	const struct py_stream *self = (struct py_stream *)object;

	shmbuf_cuda_stream_destroy(self->device, self->stream);
	py_free(object);
}

static PyObject *wait_for_stream(int device, shmbuf_stream stream)
{
	struct shmbuf_cuda_event *event;
	int err;

	/* Waiting for an event answers Ctrl-C, which the driver's own waits do not. */
	PY_UNLOCKED(err = shmbuf_cuda_event_record(device, stream, &event));
	if (!err) {
		PY_UNLOCKED(err = shmbuf_cuda_event_wait(event, SHMBUF_FOREVER));
		shmbuf_cuda_event_release(event);
	}
	return py_none_or_raise(err);
}

static PyObject *stream_synchronize(PyObject *object, PY_UNUSED)
{
	const struct py_stream *self = (struct py_stream *)object;

	return wait_for_stream(self->device, self->stream);
}

static PyObject *stream_wait_stream(PyObject *object, PyObject *given)
{
	const struct py_stream *self = (struct py_stream *)object;
	int device =
		Py_TYPE(given) == stream_type ? ((struct py_stream *)given)->device : self->device;
	shmbuf_stream other = NULL;
	int err = py_to_stream(given, &other);

	return py_none_or_raise(
		err ? err : shmbuf_cuda_stream_wait(self->device, self->stream, device, other));
}

static PyObject *stream_protocol(PyObject *object, PY_UNUSED)
{
	return Py_BuildValue("iN", 0, PyLong_FromVoidPtr(((struct py_stream *)object)->stream));
}

static PyObject *stream_device(PyObject *object, void *Py_UNUSED(closure))
{
	return py_from_device(((struct py_stream *)object)->device);
}

static PyObject *stream_repr(PyObject *object)
{
	const struct py_stream *self = (struct py_stream *)object;

	return PyUnicode_FromFormat("<shmbuf.cuda.Stream %p on cuda:%d>", self->stream,
				    SHMBUF_CUDA_ORDINAL(self->device));
}

static PyObject *is_built(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	return PyBool_FromLong(shmbuf_cuda_is_built());
}

static PyObject *is_started(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	return PyBool_FromLong(shmbuf_cuda_is_started());
}

static PyObject *device_count(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	int count;

	PY_UNLOCKED(count = shmbuf_cuda_device_count());
	return count < 0 && count != -ENODEV ? py_raise(count) : PyLong_FromLong(MAX(count, 0));
}

static PyObject *driver_info(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	struct shmbuf_cuda_driver_info info;
	int err;

	PY_UNLOCKED(err = shmbuf_cuda_describe_driver(&info));
	if (err)
		return py_raise(err);
	return py_record("DriverInfo", "(iiN)", info.version, info.devices,
			 PyBool_FromLong(info.simulated));
}

static PyObject *device_info(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("device_info", 0, 1, device);
	struct shmbuf_cuda_device_info info;
	int device = SHMBUF_CPU, err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || to_gpu(arg.device, &device))
		return NULL;
	PY_UNLOCKED(err = shmbuf_cuda_describe_device(device, &info));
	if (err)
		return py_raise(err);
	return py_record(
		"DeviceInfo", "(ssskN(ii)iN)", info.name, info.uuid, info.pci_address, info.memory,
		info.numa_node < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(info.numa_node),
		info.major, info.minor, info.multiprocessors, PyBool_FromLong(info.shareable));
}

static PyObject *synchronize(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("synchronize", 0, 2, device, stream);
	int device = SHMBUF_CPU;
	struct py_call call;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || to_gpu(arg.device, &device))
		return NULL;

	int err = py_begin(&call, arg.stream);

	if (py_end(&call, err ? err : py_use_device(&call, device)))
		return NULL;
	return wait_for_stream(device, call.stream);
}

static PyObject *peer_access(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("peer_access", 2, 2, device, peer);
	int device = SHMBUF_CPU, peer = SHMBUF_CPU, access;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || to_gpu(arg.device, &device) ||
	    to_gpu(arg.peer, &peer))
		return NULL;
	PY_UNLOCKED(access = shmbuf_cuda_peer_access(device, peer));
	return access < 0 ? py_raise(access)
			  : PyUnicode_FromString(shmbuf_peer_access_name(access));
}

static PyObject *allow_peer_access(PY_UNUSED, PyObject *object)
{
	bool allow = true;

	if (py_to_bool(object, &allow))
		return NULL;
	shmbuf_cuda_allow_peer_access(allow);
	Py_RETURN_NONE;
}

static PyObject *copy_counters(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	struct shmbuf_copy_counters bytes = shmbuf_get_copy_counters();

	return py_record("CopyCounters", "(kkkk)", bytes.host_to_host, bytes.host_to_device,
			 bytes.device_to_host, bytes.device_to_device);
}

static PyMethodDef top_level_functions[] = {
	{ "copy_counters", copy_counters, METH_NOARGS,
	  "copy_counters()\n--\n\nThe bytes that shmbuf has copied in this process, each way." },
	{ NULL },
};

static PyMethodDef functions[] = {
	{ "is_built", is_built, METH_NOARGS,
	  "is_built()\n--\n\nWhether this build has CUDA support. Loads nothing." },
	{ "is_started", is_started, METH_NOARGS,
	  "is_started()\n--\n\nWhether shmbuf has started CUDA in this process. Loads nothing." },
	{ "device_count", device_count, METH_NOARGS,
	  "device_count()\n--\n\n"
	  "How many GPUs this process sees. Starts CUDA. If it is 0, driver_info() raises why." },
	{ "driver_info", driver_info, METH_NOARGS, "driver_info()\n--\n\nDescribe the driver." },
	PY_METHOD("device_info", device_info, "device_info(device=None)\n--\n\nDescribe a GPU."),
	PY_METHOD("synchronize", synchronize,
		  "synchronize(device=None, stream=None)\n--\n\n"
		  "Wait for the work on `stream`, else on the GPU's current stream."),
	PY_METHOD(
		"peer_access", peer_access,
		"peer_access(device, peer)\n--\n\n"
		"How `device` reaches `peer`: 'self', 'direct', 'unsupported', 'broken' or 'off'."),
	{ "allow_peer_access", allow_peer_access, METH_O,
	  "allow_peer_access(allow, /)\n--\n\n"
	  "Allow or forbid direct access between GPUs from now on." },
	{ NULL },
};

static PyMethodDef methods[] = {
	{ "synchronize", stream_synchronize, METH_NOARGS,
	  "synchronize($self, /)\n--\n\nWait for its work." },
	{ "wait_stream", stream_wait_stream, METH_O,
	  "wait_stream($self, other, /)\n--\n\n"
	  "Make its later work wait for what is queued on `other` now." },
	{ "__cuda_stream__", stream_protocol, METH_NOARGS },
	{ NULL },
};

static PyMemberDef members[] = {
	{ "cuda_stream", T_ULONG, offsetof(struct py_stream, stream), READONLY, "Its CUstream." },
	{ NULL },
};

static PyGetSetDef attributes[] = {
	{ "device", stream_device, NULL, "'cuda:N'." },
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc, "Stream(device=None)\n--\n\n"
		     "A CUDA stream that does not wait for the default one, for any `stream=`." },
	{ Py_tp_new, stream_new },
	{ Py_tp_dealloc, stream_dealloc },
	{ Py_tp_repr, stream_repr },
	{ Py_tp_methods, methods },
	{ Py_tp_members, members },
	{ Py_tp_getset, attributes },
	{ 0 },
};

int py_init_cuda(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.cuda.Stream", sizeof(struct py_stream), 0,
				    Py_TPFLAGS_IMMUTABLETYPE, slots };
	PyObject *cuda = PyImport_AddModule("shmbuf.cuda");

	stream_type = cuda ? py_add_type(cuda, &spec) : NULL;
	if (!stream_type || PyModule_AddFunctions(cuda, functions) ||
	    PyModule_SetDocString(cuda, "GPUs: devices, streams and peer access.") ||
	    PyModule_AddObjectRef(module, "cuda", cuda))
		return PY_RAISED;
	return PyModule_AddFunctions(module, top_level_functions);
}
