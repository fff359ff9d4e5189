/* Describing other libraries' arrays, each by the quickest way that its type allows. */
#include "python/native/interop/interop.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/cuda.h>

/* The start of PyArrayObject, which is part of the ABI of NumPy 1 and 2. */
struct numpy_array {
	PyObject ob_base;
	char *data;
	int rank;
	int64_t *shape;
	Py_ssize_t *strides;
	PyObject *base;
	PyObject *dtype;
	int flags;
};

#define NUMPY_WRITEABLE 0x400

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are shared without conversion");

enum protocol {
	PROTOCOL_NUMPY,
	PROTOCOL_EXCHANGE,
	PROTOCOL_DLPACK,
	PROTOCOL_CAPSULE,
	PROTOCOL_BUFFER,
};

struct known_type {
	PyObject *type;
	enum protocol protocol;
	const struct dl_exchange *exchange;
};

const struct dl_exchange *exchange_of(PyObject *type)
{
	PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
	const struct dl_exchange *exchange =
		capsule ? PyCapsule_GetPointer(capsule, DL_EXCHANGE_CAPSULE) : NULL;

	Py_XDECREF(capsule);
	PyErr_Clear();
	while (exchange && exchange->version.major != DL_MAJOR)
		exchange = exchange->previous;
	return exchange;
}

static int classify(PyObject *type, struct known_type *out)
{
	PyObject *is_numpy = py_support("is_numpy_array_type", "(O)", type);

	if (!is_numpy)
		return PY_RAISED;
	*out = (struct known_type){ type, PROTOCOL_BUFFER, exchange_of(type) };
	if (is_numpy == Py_True)
		out->protocol = PROTOCOL_NUMPY;
	else if (out->exchange && out->exchange->describe_object)
		out->protocol = PROTOCOL_EXCHANGE;
	else if (PyObject_HasAttrString(type, "__dlpack__"))
		out->protocol = PROTOCOL_DLPACK;
	else if (type == (PyObject *)&PyCapsule_Type)
		out->protocol = PROTOCOL_CAPSULE;
	Py_DECREF(is_numpy);
	return 0;
}

static int look_up(PyObject *type, struct known_type *out)
{
	static struct known_type known[8];
	static size_t oldest;

	for (size_t i = 0; i < ARRAY_SIZE(known); i++)
		if (known[i].type == type) {
			*out = known[i];
			return 0;
		}
	if (classify(type, out))
		return PY_RAISED;

	struct known_type *slot = &known[oldest++ % ARRAY_SIZE(known)];
	PyObject *evicted = slot->type;

	*slot = *out;
	Py_INCREF(type);
	Py_XDECREF(evicted);
	return 0;
}

bool take_byte_strides(struct shmbuf_tensor *tensor, const Py_ssize_t *strides)
{
	size_t size = shmbuf_dtype_size(tensor->dtype);
	size_t alignment = tensor->dtype >= SHMBUF_COMPLEX64 ? size / 2 : size;
	size_t misfit = (uintptr_t)tensor->data & (alignment - 1);

	for (int axis = 0; strides && axis < tensor->rank; axis++)
		misfit |= tensor->shape[axis] > 1 ? strides[axis] & (size - 1) : 0;
	for (int axis = 0; strides && !misfit && axis < tensor->rank; axis++)
		tensor->strides[axis] = strides[axis] >> __builtin_ctzl(size);
	return !misfit;
}

/* Whatever is unusual, such as another byte order, is left to the buffer protocol. */
static PyObject *describe_numpy(PyObject *object, enum foreign_use use, struct shmbuf_tensor *out)
{
	const struct numpy_array *array = (const struct numpy_array *)object;
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;

	if (py_to_dtype(array->dtype, &dtype) ||
	    shmbuf_tensor_wrap(out, array->data, dtype, array->rank, array->shape) ||
	    !take_byte_strides(out, array->strides)) {
		PyErr_Clear();
		return buffer_describe(object, use, out);
	}
	if (!(array->flags & NUMPY_WRITEABLE))
		out->flags = SHMBUF_READ_ONLY;
	return Py_NewRef(object);
}

static int device_from_dl(int type, int id, int *out)
{
	if (type == DL_CPU || type == DL_CUDA_HOST)
		*out = SHMBUF_CPU;
	else if ((type == DL_CUDA || type == DL_CUDA_MANAGED) && id >= 0 &&
		 id < SHMBUF_CUDA_MAX_DEVICES)
		*out = SHMBUF_CUDA(id);
	else
		return fail(EINVAL, "DLPack's device (%d, %d) is neither the CPU nor a CUDA GPU",
			    type, id);
	return 0;
}

static enum shmbuf_dtype dtype_from_dl(const struct dl_tensor *from)
{
	for (enum shmbuf_dtype dtype = SHMBUF_BOOL; dtype < SHMBUF_DTYPE_END; dtype++)
		if (dl_code_of(dtype) == from->code && shmbuf_dtype_size(dtype) * 8 == from->bits)
			return from->lanes == 1 ? dtype : SHMBUF_NO_DTYPE;
	return SHMBUF_NO_DTYPE;
}

static int describe_dl(const struct dl_tensor *from, uint64_t flags, struct shmbuf_tensor *out)
{
	enum shmbuf_dtype dtype = dtype_from_dl(from);
	void *data = (void *)((uintptr_t)from->data + from->byte_offset);

	if (!dtype)
		return py_fail(PyExc_TypeError,
			       "shmbuf has no dtype for DLPack's code %d, of %d bits and %d lanes",
			       from->code, from->bits, from->lanes);

	int err = shmbuf_tensor_wrap(out, data, dtype, from->rank, from->shape);

	if (err || (err = device_from_dl(from->device_type, from->device_id, &out->device)))
		return err;
	for (int axis = 0; from->strides && axis < from->rank; axis++)
		out->strides[axis] = from->strides[axis];
	out->flags = flags & DL_READ_ONLY ? SHMBUF_READ_ONLY : 0;
	if (!take_byte_strides(out, NULL))
		return fail(EINVAL, "the tensor's address is not aligned for %s",
			    shmbuf_dtype_name(dtype));
	return data ? 0 : shmbuf_tensor_check(out);
}

/* The capsule is held unconsumed, so that its own destructor calls the deleter. */
int describe_capsule(PyObject *capsule, struct shmbuf_tensor *out)
{
	if (PyCapsule_IsValid(capsule, DL_CAPSULE))
		return describe_dl(PyCapsule_GetPointer(capsule, DL_CAPSULE), 0, out);
	if (!PyCapsule_IsValid(capsule, DL_VERSIONED_CAPSULE))
		return py_fail(PyExc_TypeError, "%R is not an unused DLPack capsule", capsule);

	const struct dl_versioned *managed = PyCapsule_GetPointer(capsule, DL_VERSIONED_CAPSULE);

	if (managed->version.major != DL_MAJOR)
		return py_fail(PyExc_BufferError, "DLPack %u is newer than this shmbuf",
			       managed->version.major);
	return describe_dl(&managed->tensor, managed->flags, out);
}

/* A capsule from the caller may be consumed by someone else later, so it can only be copied. */
static int describe_given_capsule(struct py_call *call, PyObject *capsule, enum foreign_use use,
				  struct shmbuf_tensor *out, struct py_hold *hold)
{
	int err = use == FOREIGN_KEEP
			  ? py_fail(PyExc_TypeError, "pass the array itself, and not its capsule")
			  : describe_capsule(capsule, out);

	if (err || (err = py_use_device(call, out->device)))
		return err;
	hold->owner = Py_NewRef(capsule);
	hold->home = call_stream_on(call, out->device);
	return 0;
}

/* The first operand on a GPU gives the call its device, and its stream unless one was named. */
static void follow_home(struct py_call *call, int device, shmbuf_stream home)
{
	if (call->device != SHMBUF_CPU)
		return;
	call->device = device;
	if (!call->has_stream)
		call->stream = home;
}

/*
 * DLPack orders the producer's stream only before ours, and CuPy takes that of its current device.
 * So where the array's own stream is known, the call orders it, both ways, and asks for nothing.
 */
static int choose_dlpack_stream(struct py_call *call, PyObject *object, int device,
				struct py_hold *hold, Py_ssize_t *asked)
{
	PyObject *home = py_support("home_stream", "(Oi)", object, SHMBUF_CUDA_ORDINAL(device));
	int err = home ? 0 : PY_RAISED;

	if (home == Py_None) {
		err = py_use_device(call, device);
		hold->home = call_stream_on(call, device);
		*asked = (Py_ssize_t)(hold->home ? hold->home : SHMBUF_STREAM_LEGACY);
	} else if (home && !(err = py_to_stream(home, &hold->home))) {
		follow_home(call, device, hold->home);
		*asked = -1;
	}
	Py_XDECREF(home);
	return err;
}

static int describe_dlpack(struct py_call *call, PyObject *object, enum foreign_use use,
			   struct shmbuf_tensor *out, struct py_hold *hold)
{
	PyObject *where = PyObject_CallMethod(object, "__dlpack_device__", NULL);
	int type = 0, id = 0, device = SHMBUF_CPU;
	Py_ssize_t stream = 0;
	int err = where && PyArg_Parse(where, "(ii)", &type, &id) ? 0 : PY_RAISED;

	Py_XDECREF(where);
	if (err || (err = device_from_dl(type, id, &device)) ||
	    (device != SHMBUF_CPU &&
	     (err = choose_dlpack_stream(call, object, device, hold, &stream))))
		return err;
	hold->owner = py_support("dlpack_capsule", "(OnN)", object, stream,
				 PyBool_FromLong(use == FOREIGN_WRITE));
	err = hold->owner ? describe_capsule(hold->owner, out) : PY_RAISED;
	if (err) {
		py_raise(err);
		Py_XDECREF(hold->owner);
	}
	return err;
}

/*
 * PyTorch conjugates and negates lazily, and its C table does not say so. Only a complex tensor or
 * the imaginary part of one can be in that state.
 */
static bool may_be_lazy(const struct shmbuf_tensor *tensor)
{
	if (shmbuf_dtype_kind(tensor->dtype) != SHMBUF_KIND_FLOAT)
		return shmbuf_dtype_kind(tensor->dtype) == SHMBUF_KIND_COMPLEX;
	for (int axis = 0; axis < tensor->rank; axis++)
		if (tensor->shape[axis] > 1 && tensor->strides[axis] % 2)
			return false;
	return true;
}

/* Returns the object to hold: itself, or a copy with the right values. */
static PyObject *describe_by_table(const struct dl_exchange *exchange, PyObject *object,
				   enum foreign_use use, struct shmbuf_tensor *out)
{
	struct dl_tensor described;
	int err = exchange->describe_object(object, &described) ? PY_RAISED
								: describe_dl(&described, 0, out);

	if (err)
		return py_raise(err);
	if (!may_be_lazy(out))
		return Py_NewRef(object);

	PyObject *owner =
		py_support("resolved", "(ON)", object, PyBool_FromLong(use == FOREIGN_WRITE));

	if (owner && owner != object &&
	    (exchange->describe_object(owner, &described) || describe_dl(&described, 0, out)))
		Py_CLEAR(owner);
	return owner ? owner : py_raise(-EINVAL);
}

static int describe_exchange(struct py_call *call, const struct dl_exchange *exchange,
			     PyObject *object, enum foreign_use use, struct shmbuf_tensor *out,
			     struct py_hold *hold)
{
	hold->owner = describe_by_table(exchange, object, use, out);
	if (!hold->owner)
		return PY_RAISED;
	if (out->device == SHMBUF_CPU)
		return 0;
	if (exchange->current_stream(DL_CUDA, SHMBUF_CUDA_ORDINAL(out->device), &hold->home)) {
		Py_DECREF(hold->owner);
		return PY_RAISED;
	}
	if (hold->home == SHMBUF_STREAM_LEGACY)
		hold->home = NULL;
	follow_home(call, out->device, hold->home);
	return 0;
}

int foreign_describe(struct py_call *call, PyObject *object, enum foreign_use use,
		     struct shmbuf_tensor *out, struct py_hold *hold)
{
	struct known_type known;
	int err = look_up((PyObject *)Py_TYPE(object), &known);

	if (err)
		return err;
	hold->home = NULL;
	if (known.protocol == PROTOCOL_NUMPY || known.protocol == PROTOCOL_BUFFER) {
		hold->owner = known.protocol == PROTOCOL_NUMPY ? describe_numpy(object, use, out)
							       : buffer_describe(object, use, out);
		err = hold->owner ? 0 : PY_RAISED;
	} else if (known.protocol == PROTOCOL_CAPSULE) {
		err = describe_given_capsule(call, object, use, out, hold);
	} else if (known.protocol == PROTOCOL_EXCHANGE && use != FOREIGN_KEEP) {
		err = describe_exchange(call, known.exchange, object, use, out, hold);
	} else {
		err = describe_dlpack(call, object, use, out, hold);
	}
	if (!err)
		hold->device = out->device;
	return err;
}
