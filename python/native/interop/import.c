/* Describing other libraries' arrays, each by the fastest protocol that its type allows. */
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

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are shared without conversion");

/* The answers of _interop.protocol(). */
enum protocol {
	PROTOCOL_NUMPY,
	PROTOCOL_NUMPY_SCALAR,
	PROTOCOL_TORCH,
	PROTOCOL_DLPACK,
	PROTOCOL_OTHER,
};
#define PROTOCOL_NAMES PY_CHOICES("numpy", "numpy scalar", "torch", "dlpack", "other")

struct known_type {
	PyObject *type;
	int protocol;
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
	return exchange && exchange->describe_object ? exchange : NULL;
}

/* Raises for a type whose memory does not hold its values. */
static int classify(PyObject *type, struct known_type *out)
{
	static struct known_type cache[8];
	static size_t oldest;

	for (size_t i = 0; i < ARRAY_SIZE(cache); i++)
		if (cache[i].type == type) {
			*out = cache[i];
			return 0;
		}

	PyObject *name = py_interop("protocol", "(O)", type);
	int err = name ? py_to_choice(name, "the protocol", PROTOCOL_NAMES, &out->protocol)
		       : PY_RAISED;

	Py_XDECREF(name);
	if (err)
		return err;
	out->type = Py_NewRef(type);
	out->exchange = exchange_of(type);

	struct known_type *slot = &cache[oldest++ % ARRAY_SIZE(cache)];
	PyObject *evicted = slot->type;

	*slot = *out;
	Py_XDECREF(evicted);
	return 0;
}

/* Hold the owner of the described memory, and stage it if it is misaligned on a GPU. */
static int hold_memory(struct foreign *foreign, PyObject *owner, shmbuf_stream home)
{
	int device = foreign->tensor->device;

	foreign->owner = owner;
	if (device == SHMBUF_CPU)
		return py_hold(foreign->call, Py_NewRef(owner));
	if (call_hold_memory(foreign->call, Py_NewRef(owner), device, home))
		return PY_RAISED;
	return tensor_is_aligned(foreign->tensor) ? 0 : stage_bytes(foreign, NULL, false);
}

static int describe_numpy(struct foreign *foreign, PyObject *object)
{
	const struct numpy_array *array = (const struct numpy_array *)object;
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	struct shmbuf_tensor *out = foreign->tensor;
	bool swapped = py_to_dtype(array->dtype, &dtype);

	if (unlikely(swapped)) {
		if (!PyErr_ExceptionMatches(PyExc_ValueError))
			return PY_RAISED;
		PyErr_Clear();

		PyObject *native = py_interop("swapped_dtype", "(O)", array->dtype);

		if (py_hold(foreign->call, native) || py_to_dtype(native, &dtype))
			return PY_RAISED;
	}
	if (py_check(shmbuf_tensor_wrap(out, array->data, dtype, array->rank, array->shape)) ||
	    hold_memory(foreign, object, NULL))
		return PY_RAISED;
	out->flags = array->flags & NUMPY_WRITEABLE ? 0 : SHMBUF_READ_ONLY;
	if (likely(!swapped && set_byte_strides(out, array->strides)))
		return 0;
	return stage_bytes(foreign, array->strides, swapped);
}

static int describe_as_numpy(struct foreign *foreign, PyObject *object)
{
	PyObject *array = py_interop("as_numpy", "(O)", object);

	return py_hold(foreign->call, array) ? PY_RAISED : describe_numpy(foreign, array);
}

static int device_from_dlpack(int type, int id, int *out)
{
	if (type == DL_CPU || type == DL_CUDA_HOST)
		*out = SHMBUF_CPU;
	else if ((type == DL_CUDA || type == DL_CUDA_MANAGED) && id >= 0 &&
		 id < SHMBUF_CUDA_MAX_DEVICES)
		*out = SHMBUF_CUDA(id);
	else
		return py_fail(PyExc_ValueError,
			       "DLPack's device (%d, %d) is neither the CPU nor a CUDA GPU", type,
			       id);
	return 0;
}

/* DLPack's vector types become a last axis. */
static int add_lane_axis(struct shmbuf_tensor *tensor, int lanes)
{
	if (tensor->rank == SHMBUF_MAX_RANK)
		return py_fail(PyExc_ValueError, "a tensor has at most %d axes", SHMBUF_MAX_RANK);
	for (int axis = 0; axis < tensor->rank; axis++)
		tensor->strides[axis] *= lanes;
	tensor->shape[tensor->rank] = lanes;
	tensor->strides[tensor->rank++] = 1;
	return 0;
}

/* Returns the bits of a value if values are packed within bytes, else 0, or PY_RAISED. */
static int describe_dl_tensor(const struct dl_tensor *from, uint64_t flags,
			      struct shmbuf_tensor *out)
{
	bool padded = flags & DL_IS_PADDED;
	enum shmbuf_dtype dtype =
		dtype_from_dlpack(from->code, from->bits, padded ? 1 : from->lanes);
	void *data = (void *)((uintptr_t)from->data + from->byte_offset);

	if (!dtype || !from->lanes)
		return py_fail(PyExc_TypeError,
			       "shmbuf has no dtype for DLPack's code %d, of %d bits and %d lanes",
			       from->code, from->bits, from->lanes);
	if (py_check(shmbuf_tensor_wrap(out, data, dtype, from->rank, from->shape)) ||
	    device_from_dlpack(from->device_type, from->device_id, &out->device))
		return PY_RAISED;
	for (int axis = 0; from->strides && axis < from->rank; axis++)
		out->strides[axis] = from->strides[axis];
	out->flags = flags & DL_READ_ONLY ? SHMBUF_READ_ONLY : 0;
	if (from->lanes != dtype_lanes(dtype) && add_lane_axis(out, from->lanes))
		return PY_RAISED;
	if (!from->data && shmbuf_tensor_count(out))
		return py_fail(PyExc_ValueError, "an array of shape %s has no memory",
			       format_shape(out).text);
	return !padded && from->bits * dtype_lanes(dtype) < 8 ? from->bits : 0;
}

/* As describe_dl_tensor(). The capsule is not consumed, so its own destructor calls the deleter. */
static int read_capsule(PyObject *capsule, struct shmbuf_tensor *out, uint64_t *flags)
{
	if (PyCapsule_IsValid(capsule, DL_CAPSULE))
		return describe_dl_tensor(PyCapsule_GetPointer(capsule, DL_CAPSULE), 0, out);
	if (!PyCapsule_IsValid(capsule, DL_VERSIONED_CAPSULE))
		return py_fail(PyExc_TypeError, "%R is not an unused DLPack capsule", capsule);

	const struct dl_versioned *managed = PyCapsule_GetPointer(capsule, DL_VERSIONED_CAPSULE);

	if (managed->version.major != DL_MAJOR)
		return py_fail(PyExc_BufferError, "DLPack %u is newer than this shmbuf",
			       managed->version.major);
	*flags = managed->flags;
	return describe_dl_tensor(&managed->tensor, *flags, out);
}

int describe_capsule(PyObject *capsule, struct shmbuf_tensor *out)
{
	int bits = read_capsule(capsule, out, &(uint64_t){ 0 });

	return bits > 0 ? py_fail(PyExc_TypeError, "the array's values are packed") : bits;
}

/* With no `home`, the array is ready on the call's own stream. */
static int import_capsule(struct foreign *foreign, PyObject *capsule, const shmbuf_stream *home)
{
	struct shmbuf_tensor *out = foreign->tensor;
	uint64_t flags = 0;
	int bits = read_capsule(capsule, out, &flags);

	if (bits < 0 || py_use_device(foreign->call, out->device))
		return PY_RAISED;
	if (flags & DL_IS_COPIED) {
		foreign->copied = true;
		out->flags = SHMBUF_READ_ONLY;
	}
	if (hold_memory(foreign, capsule,
			home ? *home : call_stream_on(foreign->call, out->device)))
		return PY_RAISED;
	return bits ? stage_bits(foreign, bits) : 0;
}

/* The first operand on a GPU gives the call its device, and its stream unless one was named. */
static void inherit_stream(struct py_call *call, int device, shmbuf_stream home)
{
	if (call->device != SHMBUF_CPU)
		return;
	call->device = device;
	if (!call->has_stream)
		call->stream = home;
}

/*
 * DLPack orders the producer's stream only before ours, and CuPy takes that of its current device.
 * So where the array's own stream is known, the call orders it both ways, and passes stream=-1.
 */
static int choose_stream(struct py_call *call, PyObject *object, int device, shmbuf_stream *home,
			 Py_ssize_t *asked)
{
	PyObject *known = py_support("home_stream", "(Oi)", object, SHMBUF_CUDA_ORDINAL(device));

	if (py_hold(call, known))
		return PY_RAISED;
	if (known == Py_None) {
		if (py_use_device(call, device))
			return PY_RAISED;
		*home = call_stream_on(call, device);
		*asked = (Py_ssize_t)(*home ? *home : SHMBUF_STREAM_LEGACY);
		return 0;
	}
	if (py_to_stream(known, home))
		return PY_RAISED;
	inherit_stream(call, device, *home);
	*asked = -1;
	return 0;
}

static int describe_dlpack(struct foreign *foreign, PyObject *object)
{
	PyObject *where = PyObject_CallMethod(object, "__dlpack_device__", NULL), *exported;
	int type = 0, id = 0, device = SHMBUF_CPU, immutable;
	struct py_call *call = foreign->call;
	shmbuf_stream home = NULL;
	Py_ssize_t asked = 0;

	if (py_hold(call, where) || !PyArg_Parse(where, "(ii)", &type, &id) ||
	    device_from_dlpack(type, id, &device))
		return PY_RAISED;
	if (device != SHMBUF_CPU && choose_stream(call, object, device, &home, &asked))
		return PY_RAISED;

	PyObject *answer = py_interop("export", "(Onii)", object, asked,
				      foreign->use == FOREIGN_READ, foreign->use == FOREIGN_WRITE);

	if (py_hold(call, answer) || !PyArg_ParseTuple(answer, "Op", &exported, &immutable))
		return PY_RAISED;
	if (exported == Py_None ? describe_as_numpy(foreign, object)
				: import_capsule(foreign, exported, &home))
		return PY_RAISED;
	foreign->tensor->flags |= immutable ? SHMBUF_READ_ONLY : 0;
	return 0;
}

/* From _interop.torch_objects(). _locate_lazy_bits() there finds and verifies the two words. */
static struct {
	PyObject *all, *dtype, *int8, *uint8, *detach, *increment_version;
	int impl_word, keys_word;
	unsigned long long lazy_keys; /* 0 if the two words are unknown */
} torch;

static int load_torch(void)
{
	PyObject *all = py_interop("torch_objects", "()");

	if (!all || !PyArg_ParseTuple(all, "OOOOOiiK", &torch.dtype, &torch.int8, &torch.uint8,
				      &torch.detach, &torch.increment_version, &torch.impl_word,
				      &torch.keys_word, &torch.lazy_keys))
		return PY_RAISED;
	torch.all = all;
	return 0;
}

int increment_version(PyObject *source)
{
	PyObject *tensors = PyTuple_Pack(1, source);
	PyObject *result =
		tensors ? PyObject_CallFunctionObjArgs(torch.increment_version, tensors, NULL)
			: NULL;

	Py_XDECREF(tensors);
	return py_discard(result);
}

/*
 * PyTorch's DLPack table omits the lazy conjugate and negative bits, and labels its narrow integers
 * as int8 and uint8. Returns whether its description of `object` is complete.
 */
static bool is_plain(PyObject *object, enum shmbuf_dtype dtype)
{
	if (!torch.lazy_keys ||
	    ((const uint64_t *const *)object)[torch.impl_word][torch.keys_word] & torch.lazy_keys)
		return false;
	if (dtype != SHMBUF_INT8 && dtype != SHMBUF_UINT8)
		return true;

	PyObject *own = PyObject_GetAttr(object, torch.dtype);
	bool is_byte = own == torch.int8 || own == torch.uint8;

	Py_XDECREF(own);
	return is_byte;
}

static int describe_by_table(const struct dl_exchange *exchange, PyObject *object,
			     struct shmbuf_tensor *out)
{
	struct dl_tensor described;

	return exchange->describe_object(object, &described)
		       ? PY_RAISED
		       : describe_dl_tensor(&described, 0, out);
}

static int hold_torch(struct foreign *foreign, const struct dl_exchange *exchange, PyObject *object)
{
	int device = foreign->tensor->device;
	shmbuf_stream home = NULL;

	if (device != SHMBUF_CPU) {
		if (exchange->current_stream(DL_CUDA, SHMBUF_CUDA_ORDINAL(device), &home))
			return PY_RAISED;
		home = home == SHMBUF_STREAM_LEGACY ? NULL : home;
		inherit_stream(foreign->call, device, home);
	}
	return hold_memory(foreign, object, home);
}

/* Through an alias that DLPack describes correctly, and that nobody else can resize or redirect. */
static int describe_torch_alias(struct foreign *foreign, const struct dl_exchange *exchange,
				PyObject *object)
{
	PyObject *answer = py_interop("torch_alias", "(Oi)", object, foreign->use == FOREIGN_WRITE);
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	PyObject *alias, *true_dtype;
	int copied;

	if (py_hold(foreign->call, answer) ||
	    !PyArg_ParseTuple(answer, "OOOp", &foreign->source, &alias, &true_dtype, &copied) ||
	    py_to_dtype(true_dtype, &dtype))
		return PY_RAISED;
	foreign->copied = copied;
	if (exchange ? describe_by_table(exchange, alias, foreign->tensor) ||
			       hold_torch(foreign, exchange, alias)
		     : describe_dlpack(foreign, alias))
		return PY_RAISED;
	foreign->tensor->dtype = dtype;
	return 0;
}

static int describe_torch(struct foreign *foreign, const struct dl_exchange *exchange,
			  PyObject *object)
{
	foreign->call->has_torch_operand = true;
	if (unlikely(!torch.all) && load_torch())
		return PY_RAISED;
	if (!exchange)
		return describe_torch_alias(foreign, exchange, object);
	if (likely(!describe_by_table(exchange, object, foreign->tensor) &&
		   is_plain(object, foreign->tensor->dtype))) {
		foreign->source = object;
		/* The caller may later point its own tensor at other memory. */
		if (foreign->use == FOREIGN_KEEP) {
			foreign->source = PyObject_CallFunctionObjArgs(torch.detach, object, NULL);
			if (py_hold(foreign->call, foreign->source))
				return PY_RAISED;
		}
		return hold_torch(foreign, exchange, foreign->source);
	}
	if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
		return PY_RAISED;
	PyErr_Clear();
	return describe_torch_alias(foreign, exchange, object);
}

int foreign_describe(struct foreign *foreign, PyObject *object)
{
	struct known_type known;

	if (classify((PyObject *)Py_TYPE(object), &known))
		return PY_RAISED;
	if (known.protocol == PROTOCOL_NUMPY)
		return describe_numpy(foreign, object);
	if (known.protocol == PROTOCOL_TORCH)
		return describe_torch(foreign, known.exchange, object);
	if (known.protocol == PROTOCOL_DLPACK)
		return describe_dlpack(foreign, object);
	if (known.protocol == PROTOCOL_OTHER && PyObject_CheckBuffer(object))
		return describe_buffer(foreign, object);
	if (!PyCapsule_CheckExact(object))
		return describe_as_numpy(foreign, object);

	/* Another consumer may take the caller's capsule later, and free the memory. */
	if (foreign->use == FOREIGN_KEEP)
		return py_fail(PyExc_TypeError, "pass the array itself, and not its capsule");
	if (import_capsule(foreign, object, NULL))
		return PY_RAISED;

	/* Without a version it has no read-only flag, and there is no array to ask. */
	foreign->tensor->flags |= PyCapsule_IsValid(object, DL_CAPSULE) ? SHMBUF_READ_ONLY : 0;
	return 0;
}
