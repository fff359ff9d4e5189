/* The PickledBatch type, which collects an object's parts as it is pickled. */
#include "python/multiprocessing/pickled_batch.h"
#include "ipc/queue/gpu_loans.h"
#include "python/native/tensor/methods.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/cuda.h>

#include <stdlib.h>

/* Limits of is_plain(), past which the walk costs more than a pickler of our own. */
#define PLAIN_DEPTH 8
#define PLAIN_ITEM_COST 128

static PyTypeObject *batch_type;

/* Takes `owner`, also on failure. */
static int add_part(struct pickled_batch *self, const struct shmbuf_tensor *view, PyObject *object,
		    PyObject *owner, enum part_kind kind)
{
	size_t count = self->part_count;
	struct part *part = malloc(sizeof(*part)), **parts = self->parts;

	if (part && !(count & (count - 1)))
		parts = reallocarray(parts, MAX(2 * count, 1), sizeof(*parts));
	if (!part || !parts) {
		free(part);
		Py_DECREF(owner);
		return fail_alloc();
	}

	part->view = *view;
	part->object = Py_NewRef(object);
	part->owner = owner;
	part->span = part->narrow_span = tensor_span(view).high;
	part->number = count;
	part->kind = kind;
	if (!shmbuf_tensor_is_contiguous(view)) {
		struct shmbuf_tensor narrow = *view;

		narrow_gaps(&narrow);
		part->narrow_span = MIN((uint64_t)tensor_span(&narrow).high, part->span);
	}
	self->parts = parts;
	parts[self->part_count++] = part;
	return 0;
}

static int add_bytes(struct pickled_batch *self, PyObject *object, enum part_kind kind)
{
	struct shmbuf_tensor bytes;
	Py_buffer view;

	/* While a memoryview lives, its exporter can neither resize nor close. */
	PyObject *owner =
		PyBytes_CheckExact(object) ? Py_NewRef(object) : PyMemoryView_FromObject(object);

	if (!owner || PyObject_GetBuffer(owner, &view, PyBUF_ANY_CONTIGUOUS)) {
		Py_XDECREF(owner);
		return PY_RAISED;
	}

	int err = shmbuf_tensor_wrap(&bytes, view.buf, SHMBUF_UINT8, 1, &(int64_t){ view.len });

	PyBuffer_Release(&view);
	if (!err)
		return add_part(self, &bytes, object, owner, kind);
	Py_DECREF(owner);
	return err;
}

/* Have the put wait for what is queued on `filler` now. */
static int order_after(struct pickled_batch *self, int device, shmbuf_stream filler)
{
	int first = self->stream_device, err = 0;

	if (first == SHMBUF_CPU) {
		self->stream_device = device;
		self->stream = filler;
	} else if (first != device && self->stream) {
		err = shmbuf_cuda_stream_wait(first, NULL, first, self->stream);
		self->stream = NULL;
	}
	if (err || filler == stream_on(self, device))
		return err;
	return shmbuf_cuda_stream_wait(device, stream_on(self, device), device, filler);
}

static int order_after_torch(struct pickled_batch *self, int device)
{
	PyObject *handle = py_support("torch_stream", "(i)", SHMBUF_CUDA_ORDINAL(device));
	shmbuf_stream stream = NULL;
	int err = handle ? py_to_stream(handle, &stream) : PY_RAISED;

	Py_XDECREF(handle);
	return err ? err : order_after(self, device, stream);
}

static int add_own_tensor(struct pickled_batch *self, PyObject *object)
{
	struct shmbuf_tensor view;
	struct py_call call;

	int err = py_begin(&call, NULL);

	if (!err)
		err = py_input(&call, object, &view);
	if (!err && view.device != SHMBUF_CPU)
		err = order_after(self, view.device, call.stream);
	if (!err)
		err = add_part(self, &view, object, Py_NewRef(object), PART_TENSOR);
	if (!err) {
		shmbuf_buffer_ref(view.buffer);
		tensor_base(py_as_tensor(object))->sent_as_copy = true;
	}
	return py_end(&call, err);
}

/* Adds nothing for a tensor that is left to the pickler. */
static int add_tensor(struct pickled_batch *self, PyObject *object)
{
	struct shmbuf_tensor view;
	PyObject *owner;
	int found = plain_tensor_describe(object, self->for_queue && shmbuf_cuda_is_built(), &view,
					  &owner);

	if (found <= 0)
		return found;
	if (view.device != SHMBUF_CPU) {
		int err = add_part(self, &view, object, owner, PART_TORCH);

		return err ? err : order_after_torch(self, view.device);
	}
	if (shmbuf_tensor_nbytes(&view) < self->smallest_shared || !torch_is_shared(object))
		return add_part(self, &view, object, owner, PART_TORCH);
	Py_DECREF(owner);
	return PyErr_Occurred() ? PY_RAISED : 0;
}

static PyObject *add_object(struct pickled_batch *self, PyObject *object, PyObject *key)
{
	size_t count = self->part_count;
	int err = py_as_tensor(object) ? add_own_tensor(self, object) : add_tensor(self, object);

	if (err || self->part_count == count)
		return py_none_or_raise(err);

	PyObject *number = PyLong_FromSize_t(count);

	if (number && PyDict_SetItem(self->numbers, key, number))
		Py_CLEAR(number);
	return number;
}

static PyObject *add_once(PyObject *batch, PyObject *object)
{
	struct pickled_batch *self = (struct pickled_batch *)batch;

	if (!self->numbers)
		self->numbers = PyDict_New();

	PyObject *key = self->numbers ? PyLong_FromVoidPtr(object) : NULL;

	if (!key)
		return NULL;

	PyObject *known = PyDict_GetItem(self->numbers, key);
	PyObject *number = known ? Py_NewRef(known) : add_object(self, object, key);

	Py_DECREF(key);
	return number;
}

static PyObject *add(PyObject *batch, PyObject *object)
{
	if ((PyObject *)Py_TYPE(object) == torch_tensor_type)
		return add_once(batch, object);
	if (py_as_tensor(object) && tensor_of(object)->device != SHMBUF_CPU &&
	    ((struct pickled_batch *)batch)->for_queue)
		return add_once(batch, object);
	Py_RETURN_NONE;
}

static PyObject *add_copy(PyObject *batch, PyObject *object)
{
	if (py_as_tensor(object))
		return add_once(batch, object);
	py_raise_type("tensor", "a Tensor", object);
	return NULL;
}

static PyObject *add_buffer(PyObject *batch, PyObject *object)
{
	return py_none_or_raise(add_bytes((struct pickled_batch *)batch, object, PART_BUFFER));
}

static PyObject *finish(PyObject *batch, PyObject *arguments)
{
	struct pickled_batch *self = (struct pickled_batch *)batch;
	struct batch_header header = { 0 };
	size_t count = self->part_count;
	PyObject *pieces, *reference = NULL;
	const char *plain = NULL;
	int err = 0;

	if (!PyArg_ParseTuple(arguments, "O!|IOHIH", &PyList_Type, &pieces, &header.tag, &reference,
			      &header.mailbox, &header.serial, &header.descriptors))
		return NULL;

	PyObject *only = PyList_Size(pieces) == 1 ? PyList_GetItem(pieces, 0) : Py_None;

	if (!count && !reference && PyBytes_CheckExact(only) &&
	    PyBytes_Size(only) <= (Py_ssize_t)LARGEST_INLINE) {
		plain = PyBytes_AsString(only);
		header.plain_size = PyBytes_Size(only);
	}
	for (Py_ssize_t i = 0; !plain && !err && i < PyList_Size(pieces); i++)
		err = add_bytes(self, PyList_GetItem(pieces, i), PART_PICKLE);
	if (!err)
		err = pickled_batch_write(self, &header, plain);
	if (err)
		return py_raise(err);
	self->reference = Py_XNewRef(reference);
	return PyLong_FromSize_t(self->numbers ? PyDict_Size(self->numbers) : 0);
}

static void drop_parts(struct pickled_batch *self)
{
	while (self->part_count) {
		struct part *part = self->parts[--self->part_count];

		shmbuf_tensor_release(&part->view);
		Py_DECREF(part->object);
		Py_DECREF(part->owner);
		free(part);
	}
}

static PyObject *detach(PyObject *batch, PyObject *known)
{
	struct pickled_batch *self = (struct pickled_batch *)batch;

	if (self->message.count && !self->snapshots) {
		self->snapshots = PyList_New(0);
		if (!self->snapshots)
			return NULL;
	}
	for (size_t i = 0; i < self->message.count; i++) {
		struct shmbuf_tensor *tensor = &self->message.entries[i].tensor;

		if (tensor->device != SHMBUF_CPU && gpu_lends_by_reference(tensor))
			continue;

		PyObject *snapshot =
			tensor_snapshot(tensor, known, stream_on(self, tensor->device));
		int err = snapshot ? PyList_Append(self->snapshots, snapshot) : PY_RAISED;

		if (!err) {
			shmbuf_tensor_release(tensor);
			shmbuf_tensor_share(tensor, tensor_of(snapshot));
		}
		Py_XDECREF(snapshot);
		if (err)
			return NULL;
	}

	/* The copies on a GPU are only queued, so their sources have to stay. */
	if (self->stream_device == SHMBUF_CPU)
		drop_parts(self);
	Py_RETURN_NONE;
}

static PyObject *read_parts(PyObject *batch, PyObject *copy)
{
	const struct pickled_batch *self = (struct pickled_batch *)batch;

	return pickled_batch_read(&self->message, copy == Py_True || self->crowded);
}

static PyObject *get_tag(PyObject *batch, void *Py_UNUSED(closure))
{
	const struct batch_header *header = pickled_batch_header(pickled_batch_message(batch));

	return header ? PyLong_FromUnsignedLong(header->tag) : NULL;
}

static PyObject *get_mailbox(PyObject *batch, void *Py_UNUSED(closure))
{
	const struct batch_header *header = pickled_batch_header(pickled_batch_message(batch));

	if (header && !header->descriptors)
		Py_RETURN_NONE;
	return header ? Py_BuildValue("HIH", header->mailbox, header->serial, header->descriptors)
		      : NULL;
}

static PyObject *get_plain(PyObject *batch, void *Py_UNUSED(closure))
{
	const struct batch_header *header = pickled_batch_header(pickled_batch_message(batch));

	if (header && !header->plain_size)
		Py_RETURN_NONE;
	return header ? PyBytes_FromStringAndSize((const char *)(header + 1), header->plain_size)
		      : NULL;
}

static PyObject *get_inline(PyObject *batch, void *Py_UNUSED(closure))
{
	const struct pickled_batch *self = (struct pickled_batch *)batch;

	if (self->message.count || self->reference || self->message.meta_size > 2 * LARGEST_INLINE)
		Py_RETURN_NONE;
	return PyBytes_FromStringAndSize(self->message.meta, (Py_ssize_t)self->message.meta_size);
}

static PyObject *batch_from_inline(PY_UNUSED, PyObject *arguments)
{
	const char *bytes;
	Py_ssize_t size;

	if (!PyArg_ParseTuple(arguments, "y#", &bytes, &size))
		return NULL;

	struct pickled_batch *self = (struct pickled_batch *)PyType_GenericAlloc(batch_type, 0);

	if (!self)
		return NULL;
	self->message.meta = self->meta = malloc(size + 1);
	if (!self->meta) {
		Py_DECREF(self);
		return PyErr_NoMemory();
	}
	memcpy(self->meta, bytes, size);
	self->message.meta_size = size;
	return (PyObject *)self;
}

static PyObject *get_nbytes(PyObject *batch, void *Py_UNUSED(closure))
{
	const struct shmbuf_message *message = pickled_batch_message(batch);
	uint64_t size = message->meta_size;

	for (size_t i = 0; i < message->count; i++)
		size += shmbuf_tensor_nbytes(&message->entries[i].tensor);
	return PyLong_FromUnsignedLongLong(size);
}

struct shmbuf_message *pickled_batch_message(PyObject *batch)
{
	if (Py_TYPE(batch) == batch_type)
		return &((struct pickled_batch *)batch)->message;
	py_raise_type("batch", "a PickledBatch", batch);
	return NULL;
}

shmbuf_stream pickled_batch_stream(PyObject *batch)
{
	return ((struct pickled_batch *)batch)->stream;
}

void pickled_batch_sent(PyObject *batch)
{
	PyObject *reference = ((struct pickled_batch *)batch)->reference;

	if (reference)
		reference_disown(reference);
}

void pickled_batch_mark_crowded(PyObject *batch)
{
	((struct pickled_batch *)batch)->crowded = true;
}

struct shmbuf_message *pickled_batch_append(PyObject *list)
{
	PyObject *batch = PyType_GenericAlloc(batch_type, 0);
	bool added = batch && !PyList_Append(list, batch);

	Py_XDECREF(batch);
	return added ? pickled_batch_message(batch) : NULL;
}

void pickled_batch_drop_last(PyObject *list)
{
	PyList_SetSlice(list, PyList_Size(list) - 1, PY_SSIZE_T_MAX, NULL);
}

static void batch_dealloc(PyObject *batch)
{
	struct pickled_batch *self = (struct pickled_batch *)batch;

	shmbuf_message_release(&self->message);
	drop_parts(self);
	free(self->parts);
	free(self->meta);
	Py_XDECREF(self->numbers);
	Py_XDECREF(self->reference);
	Py_XDECREF(self->snapshots);
	py_free(self);
}

static PyObject *batch_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
	uint64_t smallest_shared = UINT64_MAX;
	int for_queue;

	if (!PyArg_ParseTuple(arguments, "p|K", &for_queue, &smallest_shared))
		return NULL;

	struct pickled_batch *self = (struct pickled_batch *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;
	self->for_queue = for_queue;
	self->smallest_shared = smallest_shared;
	return (PyObject *)self;
}

/* A pickler's reducer_override. In Python, it would slow the pickling of ordinary instances. */
static PyObject *reduce_if_listed(PyObject *bound, PyObject *object)
{
	PyObject *type = (PyObject *)Py_TYPE(object);
	int listed =
		torch_tensor_type && PyObject_TypeCheck(object, (PyTypeObject *)torch_tensor_type);

	for (Py_ssize_t i = 1; !listed && i < PyTuple_Size(bound); i++)
		listed = PySequence_Contains(PyTuple_GetItem(bound, i), type);
	if (listed < 0)
		return NULL;
	if (!listed)
		Py_RETURN_NOTIMPLEMENTED;
	return PyObject_CallFunctionObjArgs(PyTuple_GetItem(bound, 0), object, NULL);
}

static PyObject *reducer_for(PY_UNUSED, PyObject *arguments)
{
	static PyMethodDef method = { "reducer_override", reduce_if_listed, METH_O };

	return PyCFunction_New(&method, arguments);
}

static PyObject *function_type;

static bool has_plain_items(PyObject *container, int depth, Py_ssize_t *room);

/* `*room` is roughly how many more bytes its pickle may have. */
static bool is_plain(PyObject *object, int depth, Py_ssize_t *room)
{
	PyTypeObject *type = Py_TYPE(object);

	*room -= PLAIN_ITEM_COST;
	if (type == &PyUnicode_Type)
		*room -= 4 * PyUnicode_GetLength(object);
	else if (type == &PyBytes_Type)
		*room -= PyBytes_Size(object);
	else if (type == &PyTuple_Type || type == &PyList_Type || type == &PyDict_Type)
		return depth && has_plain_items(object, depth - 1, room);
	else if (type != &PyLong_Type && type != &PyFloat_Type && type != &PyBool_Type &&
		 object != Py_None && (PyObject *)type != function_type)
		return false;
	return *room > 0;
}

static bool has_plain_items(PyObject *container, int depth, Py_ssize_t *room)
{
	bool is_list = PyList_CheckExact(container);
	Py_ssize_t size = PyObject_Size(container), position = 0;
	PyObject *key, *value;

	if (size * PLAIN_ITEM_COST > *room)
		return false;
	if (PyDict_CheckExact(container)) {
		while (PyDict_Next(container, &position, &key, &value))
			if (!is_plain(key, depth, room) || !is_plain(value, depth, room))
				return false;
		return true;
	}
	for (; position < size; position++) {
		value = is_list ? PyList_GetItem(container, position)
				: PyTuple_GetItem(container, position);
		if (!is_plain(value, depth, room))
			return false;
	}
	return true;
}

static PyObject *is_plain_object(PY_UNUSED, PyObject *object)
{
	return PyBool_FromLong(is_plain(object, PLAIN_DEPTH, &(Py_ssize_t){ LARGEST_INLINE }));
}

static PyObject *use_torch(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	return py_none_or_raise(load_torch());
}

int pickled_batch_init(PyObject *module)
{
	static PyMethodDef functions[] = {
		{ "reducer_for", reducer_for, METH_VARARGS },
		{ "is_plain", is_plain_object, METH_O },
		{ "batch_from_inline", batch_from_inline, METH_VARARGS },
		{ "use_torch", use_torch, METH_NOARGS },
		{ NULL },
	};
	static PyMethodDef methods[] = {
		{ "add", add, METH_O },
		{ "add_copy", add_copy, METH_O },
		{ "add_buffer", add_buffer, METH_O },
		{ "finish", finish, METH_VARARGS },
		{ "detach", detach, METH_O },
		{ "parts", read_parts, METH_O },
		{ NULL },
	};
	static PyGetSetDef properties[] = {
		{ "tag", get_tag },	  { "mailbox", get_mailbox }, { "plain", get_plain },
		{ "inline", get_inline }, { "nbytes", get_nbytes },   { NULL },
	};
	static PyType_Slot slots[] = {
		{ Py_tp_new, batch_new },
		{ Py_tp_dealloc, batch_dealloc },
		{ Py_tp_methods, methods },
		{ Py_tp_getset, properties },
		{ 0 },
	};
	static PyType_Spec spec = { "shmbuf.multiprocessing._native.PickledBatch",
				    sizeof(struct pickled_batch), 0, Py_TPFLAGS_DEFAULT, slots };

	PyObject *types = PyImport_ImportModule("types");

	function_type = types ? PyObject_GetAttrString(types, "FunctionType") : NULL;
	Py_XDECREF(types);
	batch_type = function_type ? py_add_type(module, &spec) : NULL;
	if (!batch_type || PyModule_AddFunctions(module, functions))
		return PY_RAISED;
	return PyModule_AddIntConstant(module, "LARGEST_INLINE", LARGEST_INLINE);
}
