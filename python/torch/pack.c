/* Parcel: takes tensors out of an object as it is pickled. */
#include "python/native/interop/interop.h"
#include "python/torch/parcel.h"
#include "shmbuf/tensor/tensor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Once the meta is this long, small parts travel as large ones do. */
#define LONGEST_META (256 * MIB)

struct parcel {
	PyObject ob_base;
	struct shmbuf_message message;
	char *meta;
	size_t meta_size, meta_capacity;
	PyObject *numbers; /* id(object) -> the number of its part */
	PyObject *kept;	   /* those objects, and the owners of large parts' memory */
	bool leave_shared; /* tensors that are in PyTorch's shared memory */
};

static PyTypeObject *parcel_type;

static struct {
	PyObject *tensor_type, *to_dlpack, *pickle_buffer_type;
	PyObject *requires_grad, *is_conj, *is_neg, *dict, *untyped_storage, *is_shared;
} torch;

static PyObject *import_from(const char *module_name, const char *name)
{
	PyObject *module = PyImport_ImportModule(module_name);
	PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;

	Py_XDECREF(module);
	return value;
}

static int load_torch(void)
{
	if (torch.tensor_type ||
	    ((torch.requires_grad = PyUnicode_InternFromString("requires_grad")) &&
	     (torch.is_conj = PyUnicode_InternFromString("is_conj")) &&
	     (torch.is_neg = PyUnicode_InternFromString("is_neg")) &&
	     (torch.dict = PyUnicode_InternFromString("__dict__")) &&
	     (torch.untyped_storage = PyUnicode_InternFromString("untyped_storage")) &&
	     (torch.is_shared = PyUnicode_InternFromString("is_shared")) &&
	     (torch.pickle_buffer_type = import_from("pickle", "PickleBuffer")) &&
	     (torch.to_dlpack = import_from("torch.utils.dlpack", "to_dlpack")) &&
	     (torch.tensor_type = import_from("torch", "Tensor"))))
		return 0;
	return PY_RAISED;
}

/* Takes the reference. An exception counts as true, and stays set. */
static bool is_true(PyObject *value)
{
	bool truth = !value || PyObject_IsTrue(value);

	Py_XDECREF(value);
	return truth;
}

static PyObject *call_method(PyObject *object, PyObject *name)
{
	return PyObject_CallMethodObjArgs(object, name, NULL);
}

static bool is_more_than_memory(PyObject *object, const struct shmbuf_tensor *tensor)
{
	enum shmbuf_dtype_kind kind = shmbuf_dtype_kind(tensor->dtype);

	return is_true(PyObject_GetAttr(object, torch.dict)) ||
	       is_true(PyObject_GetAttr(object, torch.requires_grad)) ||
	       is_true(call_method(object, torch.is_neg)) ||
	       (kind == SHMBUF_KIND_COMPLEX && is_true(call_method(object, torch.is_conj)));
}

int plain_tensor_describe(PyObject *object, struct shmbuf_tensor *out, PyObject **owner)
{
	if (load_torch())
		return PY_RAISED;
	if ((PyObject *)Py_TYPE(object) != torch.tensor_type)
		return 0;
	*owner = PyObject_CallFunctionObjArgs(torch.to_dlpack, object, NULL);
	if (*owner && !describe_capsule(*owner, out) && out->device == SHMBUF_CPU &&
	    !is_more_than_memory(object, out))
		return 1;
	Py_XDECREF(*owner);

	/* PyTorch declines the export of a sparse, nested or quantized tensor with an exception. */
	if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
		return PY_RAISED;
	PyErr_Clear();
	return 0;
}

static char *extend_meta(struct parcel *self, size_t size)
{
	size_t end = self->meta_size + round_up(size, 8);

	if (end > self->meta_capacity) {
		char *grown = realloc(self->meta, 2 * end);

		if (!grown)
			return NULL;
		self->meta = grown;
		self->meta_capacity = 2 * end;
	}

	char *start = self->meta + self->meta_size;

	memset(self->meta + end - 8, 0, 8);
	self->meta_size = end;
	return start;
}

/*
 * Choose what travels for `tensor`, and leave in `tensor` the strides that it will arrive with.
 * It keeps its own, unless that would mean copying the gaps between its elements.
 */
static void choose_payload(struct shmbuf_tensor *tensor, struct shmbuf_tensor *payload)
{
	int64_t span = tensor_span(tensor).high;
	uint64_t size = shmbuf_tensor_nbytes(tensor);
	struct shmbuf_buffer *block =
		size > LARGEST_SMALL_PART ? batch_find_block(tensor->data, span) : NULL;

	*payload = *tensor;
	if (!block && (uint64_t)span > size)
		tensor_describe(tensor, payload->dtype, payload->rank, payload->shape);
	else if (!shmbuf_tensor_is_contiguous(tensor))
		shmbuf_tensor_wrap(payload, tensor->data, SHMBUF_UINT8, 1, &span);
	payload->buffer = shmbuf_buffer_ref(block);
}

static int add_large(struct parcel *self, struct shmbuf_tensor *payload, PyObject *owner)
{
	char name[24];

	snprintf(name, sizeof(name), "%zu", self->message.count);
	if (PyList_Append(self->kept, owner))
		return PY_RAISED;
	return shmbuf_message_add(&self->message, name, payload);
}

static int add_small(const struct shmbuf_tensor *payload, char *place, uint64_t size)
{
	struct shmbuf_tensor to;

	if (shmbuf_tensor_is_contiguous(payload)) {
		if (size)
			memcpy(place, payload->data, size);
		return 0;
	}

	int err = shmbuf_tensor_wrap(&to, place, payload->dtype, payload->rank, payload->shape);

	return err ? err : shmbuf_tensor_copy(&to, payload, NULL);
}

static int add_part(struct parcel *self, struct shmbuf_tensor *tensor, PyObject *owner,
		    bool is_tensor)
{
	struct shmbuf_tensor payload;

	choose_payload(tensor, &payload);

	uint64_t size = shmbuf_tensor_nbytes(&payload);
	size_t axes = tensor->rank * sizeof(int64_t),
	       header = sizeof(struct part_record) + 2 * axes;
	bool is_large = size > LARGEST_SMALL_PART || (size && self->meta_size > LONGEST_META);
	char *place = extend_meta(self, header + (is_large ? 0 : size));

	if (!place) {
		shmbuf_tensor_release(&payload);
		return fail_alloc();
	}
	*(struct part_record *)place =
		(struct part_record){ size, tensor->dtype, tensor->rank, is_tensor, is_large };
	memcpy(place + header - 2 * axes, tensor->shape, axes);
	memcpy(place + header - axes, tensor->strides, axes);

	int err = is_large ? add_large(self, &payload, owner)
			   : add_small(&payload, place + header, size);

	shmbuf_tensor_release(&payload);
	return err;
}

/* @return 1 if it was added, 0 if it is scattered or shorter than `least`, or a negative errno. */
static int add_bytes(struct parcel *self, PyObject *object, uint64_t least)
{
	PyObject *owner = PyMemoryView_FromObject(object);
	struct shmbuf_tensor bytes;
	Py_buffer view;
	int err = 0;

	if (!owner || PyObject_GetBuffer(owner, &view, PyBUF_FULL_RO)) {
		Py_XDECREF(owner);
		return PY_RAISED;
	}

	int64_t size = view.len;
	bool wanted = (uint64_t)size >= least && PyBuffer_IsContiguous(&view, 'A');

	if (wanted && !(err = shmbuf_tensor_wrap(&bytes, view.buf, SHMBUF_UINT8, 1, &size)))
		err = add_part(self, &bytes, owner, false);
	PyBuffer_Release(&view);
	Py_DECREF(owner);
	return err ? err : wanted;
}

static bool is_shared(PyObject *tensor)
{
	PyObject *storage = call_method(tensor, torch.untyped_storage);
	bool shared = !storage || is_true(call_method(storage, torch.is_shared));

	Py_XDECREF(storage);
	return shared;
}

/* @return 1 if it was added, 0 if it is left to the pickler, or a negative errno. */
static int add_tensor(struct parcel *self, PyObject *object)
{
	struct shmbuf_tensor tensor;
	PyObject *owner;
	int result = plain_tensor_describe(object, &tensor, &owner);

	if (result <= 0)
		return result;
	if (self->leave_shared && is_shared(object))
		result = PyErr_Occurred() ? PY_RAISED : 0;
	else if (!(result = add_part(self, &tensor, owner, true)))
		result = 1;
	Py_DECREF(owner);
	return result;
}

static PyObject *add_object(struct parcel *self, PyObject *object, PyObject *key)
{
	int added = (PyObject *)Py_TYPE(object) == torch.tensor_type
			    ? add_tensor(self, object)
			    : add_bytes(self, object, LARGEST_SMALL_PART + 1);

	if (added <= 0)
		return py_none_or_raise(added);

	PyObject *number = PyLong_FromSsize_t(PyDict_Size(self->numbers));

	if (number &&
	    (PyList_Append(self->kept, object) || PyDict_SetItem(self->numbers, key, number)))
		Py_CLEAR(number);
	return number;
}

/* The pickler calls this for every object that it meets. */
static PyObject *persistent_id(PyObject *parcel, PyObject *object)
{
	struct parcel *self = (struct parcel *)parcel;
	PyObject *type = (PyObject *)Py_TYPE(object);

	if (type != torch.tensor_type && type != torch.pickle_buffer_type)
		Py_RETURN_NONE;

	PyObject *key = PyLong_FromVoidPtr(object);

	if (!key)
		return NULL;

	PyObject *known = PyDict_GetItem(self->numbers, key);
	PyObject *number = known ? Py_NewRef(known) : add_object(self, object, key);

	Py_DECREF(key);
	return number;
}

static PyObject *finish(PyObject *parcel, PyObject *pickle)
{
	int added = add_bytes((struct parcel *)parcel, pickle, 0);

	return py_none_or_raise(MIN(added, 0));
}

struct shmbuf_message *parcel_message(PyObject *parcel)
{
	struct parcel *self = (struct parcel *)parcel;

	if (Py_TYPE(parcel) != parcel_type) {
		py_raise_type("parcel", "a Parcel", parcel);
		return NULL;
	}
	self->message.meta = self->meta;
	self->message.meta_size = self->meta_size;
	return &self->message;
}

static void parcel_dealloc(PyObject *parcel)
{
	struct parcel *self = (struct parcel *)parcel;

	shmbuf_message_release(&self->message);
	free(self->meta);
	Py_XDECREF(self->numbers);
	Py_XDECREF(self->kept);
	py_free(self);
}

static PyObject *parcel_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
	int leave_shared;

	if (!PyArg_ParseTuple(arguments, "p", &leave_shared) || load_torch())
		return NULL;

	struct parcel *self = (struct parcel *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;
	self->leave_shared = leave_shared;
	if (!(self->numbers = PyDict_New()) || !(self->kept = PyList_New(0)))
		Py_CLEAR(self);
	return (PyObject *)self;
}

static PyMethodDef methods[] = {
	{ "persistent_id", persistent_id, METH_O },
	{ "finish", finish, METH_O },
	{ NULL },
};

int pack_init(PyObject *module)
{
	static PyType_Slot slots[] = {
		{ Py_tp_new, parcel_new },
		{ Py_tp_dealloc, parcel_dealloc },
		{ Py_tp_methods, methods },
		{ 0 },
	};
	static PyType_Spec spec = { "shmbuf.torch._native.Parcel", sizeof(struct parcel), 0,
				    Py_TPFLAGS_DEFAULT, slots };

	parcel_type = py_add_type(module, &spec);
	return parcel_type ? 0 : PY_RAISED;
}
