/* The Message type, and turning a caller's tensors into the library's messages. */
#include "python/native/native.h"

#include <shmbuf/file.h>

struct py_message {
	PyObject ob_base;
	/* A message of one tensor has `name` and `tensor`, and makes its dict only on demand. */
	PyObject *tensors, *name, *tensor;
	PyObject *meta;
	uint64_t peer, seq;
};

static PyTypeObject *message_type;
static PyObject *mapping_class;

static struct py_message *as_message(PyObject *object)
{
	return object && Py_TYPE(object) == message_type ? (struct py_message *)object : NULL;
}

static PyObject *tensors_of(PyObject *object)
{
	struct py_message *self = (struct py_message *)object;

	if (self->tensors)
		return self->tensors;
	if (!self->tensor)
		return PyErr_Format(PyExc_ValueError, "the message was released");
	return self->tensors = Py_BuildValue("{OO}", self->name, self->tensor);
}

/* Short names are cached, since most messages repeat them, and a str caches its hash. */
static PyObject *name_object(const char *text)
{
	static struct {
		PyObject *object;
		char text[24];
	} seen[64];
	size_t length = 0, hash = 0;

	for (; text[length] && length < sizeof(seen->text); length++)
		hash = hash * 31 + (uint8_t)text[length];
	if (length == sizeof(seen->text))
		return py_from_text(text);

	size_t slot = hash % ARRAY_SIZE(seen);

	if (!seen[slot].object || strcmp(seen[slot].text, text) != 0) {
		Py_XDECREF(seen[slot].object);
		seen[slot].object = py_from_text(text);
		memcpy(seen[slot].text, text, length + 1);
	}
	return Py_XNewRef(seen[slot].object);
}

static int add_tensor(struct py_call *call, struct py_message *self, struct shmbuf_entry *entry)
{
	PyObject *name = name_object(entry->name);
	PyObject *tensor = !name  ? NULL
			   : call ? py_result(call, &entry->tensor)
				  : py_tensor_new(&entry->tensor);
	bool failed = !tensor || (self->tensors && PyDict_SetItem(self->tensors, name, tensor));

	/* A received tensor is never handed on, even if decoding put it in a local pool. */
	if (tensor)
		py_as_tensor(tensor)->sent_as_copy = self->peer;
	if (self->tensors) {
		Py_XDECREF(tensor);
		Py_XDECREF(name);
	} else {
		self->name = name;
		self->tensor = tensor;
	}
	return failed ? PY_RAISED : 0;
}

PyObject *py_message_new(struct py_call *call, struct shmbuf_message *message)
{
	struct py_message *self = PyObject_New(struct py_message, message_type);
	int err = PY_RAISED;

	if (self) {
		self->peer = message->peer;
		self->seq = message->seq;
		self->name = self->tensor = NULL;
		self->tensors = message->count == 1 ? NULL : PyDict_New();
		self->meta = PyBytes_FromStringAndSize(message->meta, message->meta_size);
		err = (self->tensors || message->count == 1) && self->meta ? 0 : PY_RAISED;
	}
	for (size_t i = 0; !err && i < message->count; i++)
		err = add_tensor(call, self, &message->entries[i]);
	shmbuf_message_release(message);
	if (err)
		Py_CLEAR(self);
	return (PyObject *)self;
}

PyObject *py_finish_message(struct py_call *call, int err, struct shmbuf_message *message)
{
	return py_return(call, err ? py_raise(err) : py_message_new(call, message));
}

static int input_meta(struct py_call *call, PyObject *meta, struct shmbuf_message *out)
{
	PyObject *bytes =
		PyBytes_CheckExact(meta) ? Py_NewRef(meta) : py_support("meta_bytes", "(O)", meta);

	if (py_hold(call, bytes))
		return PY_RAISED;
	out->meta = PyBytes_AsString(bytes);
	out->meta_size = Py_SIZE(bytes);
	call->bytes += out->meta_size;
	return 0;
}

int py_input_name(struct py_call *call, PyObject *name, const char **out)
{
	if (!name)
		return 0;
	if (likely(!py_to_text(name, "a name", out)))
		return py_hold(call, Py_NewRef(name));
	if (!PyErr_ExceptionMatches(PyExc_UnicodeEncodeError))
		return PY_RAISED;

	/* It came from a file or a peer whose names are not UTF-8. */
	PyErr_Clear();

	PyObject *bytes = PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape");

	return py_hold(call, bytes) || PyBytes_AsStringAndSize(bytes, (char **)out, NULL)
		       ? PY_RAISED
		       : 0;
}

static int make_room(struct py_call *call, struct py_outgoing *out, Py_ssize_t count)
{
	if (count <= PY_INLINE_ENTRIES)
		return 0;
	if (count > SHMBUF_MAX_TENSORS)
		return py_fail(PyExc_ValueError,
			       "%zd tensors in one message is past the limit of %d", count,
			       SHMBUF_MAX_TENSORS);
	out->message.entries = py_scratch(call, count * sizeof(*out->message.entries));
	out->sources =
		out->message.entries ? py_scratch(call, count * sizeof(*out->sources)) : NULL;
	return out->sources ? 0 : PY_RAISED;
}

static int input_entry(struct py_call *call, struct py_outgoing *out, PyObject *name,
		       PyObject *array)
{
	struct shmbuf_entry *entry = &out->message.entries[out->message.count];

	entry->name = SHMBUF_UNNAMED;
	out->sources[out->message.count++] = py_as_tensor(array);

	/* Describing it may run Python code, which may remove it from its dict. */
	Py_INCREF(array);

	int err = py_input_name(call, name, &entry->name);

	if (!err) {
		err = py_input(call, array, &entry->tensor);
		if (err && name)
			py_add_note("It is the tensor called %R.", name);
	}
	Py_DECREF(array);
	return err;
}

static int input_dict(struct py_call *call, struct py_outgoing *out, PyObject *dict)
{
	Py_ssize_t count = PyDict_Size(dict), at = 0;
	PyObject *name, *array;
	int err = make_room(call, out, count);

	while (!err && count-- && PyDict_Next(dict, &at, &name, &array))
		err = input_entry(call, out, name, array);
	return err;
}

int py_is_mapping(PyObject *object)
{
	if (PyDict_CheckExact(object) || as_message(object))
		return 1;
	if (py_as_tensor(object) || PyObject_CheckBuffer(object))
		return 0;

	/* Arrays have a length and subscripts too, so only the class can tell. */
	static PyObject *last_array_type;
	PyObject *type = (PyObject *)Py_TYPE(object), *evicted = last_array_type;

	if (type == last_array_type)
		return 0;

	int result = PyObject_IsInstance(object, mapping_class);

	if (!result && evicted == last_array_type) {
		last_array_type = Py_XNewRef(type);
		Py_XDECREF(evicted);
	}
	return result;
}

int py_input_message(struct py_call *call, PyObject *tensors, PyObject *meta,
		     struct py_outgoing *out)
{
	out->message = (struct shmbuf_message){ .entries = out->inline_entries };
	out->sources = out->inline_sources;
	if (!meta && as_message(tensors))
		meta = as_message(tensors)->meta;
	if (meta && input_meta(call, meta, &out->message))
		return PY_RAISED;
	if (!tensors)
		return 0;

	int is_mapping = py_is_mapping(tensors);

	if (is_mapping <= 0)
		return is_mapping ? PY_RAISED : input_entry(call, out, NULL, tensors);
	if (PyDict_CheckExact(tensors))
		return input_dict(call, out, tensors);

	PyObject *dict =
		as_message(tensors)
			? Py_XNewRef(tensors_of(tensors))
			: PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, tensors, NULL);

	return py_hold(call, dict) ? PY_RAISED : input_dict(call, out, dict);
}

static void drop_tensors(struct py_message *self)
{
	PyObject *tensors = self->tensors, *tensor = self->tensor;

	self->tensors = self->tensor = NULL;
	Py_XDECREF(tensors);
	Py_XDECREF(tensor);
}

static void message_dealloc(PyObject *object)
{
	struct py_message *self = (struct py_message *)object;

	drop_tensors(self);
	Py_XDECREF(self->name);
	Py_XDECREF(self->meta);
	py_free(self);
}

static PyObject *message_subscript(PyObject *object, PyObject *name)
{
	const struct py_message *self = (struct py_message *)object;

	if (self->tensor && PyUnicode_CheckExact(name) && !PyUnicode_Compare(name, self->name))
		return Py_NewRef(self->tensor);

	PyObject *tensors = tensors_of(object);

	return tensors ? PyObject_GetItem(tensors, name) : NULL;
}

static Py_ssize_t message_length(PyObject *object)
{
	PyObject *tensors = tensors_of(object);

	return tensors ? PyDict_Size(tensors) : -1;
}

static int message_contains(PyObject *object, PyObject *name)
{
	PyObject *tensors = tensors_of(object);

	return tensors ? PyDict_Contains(tensors, name) : -1;
}

static PyObject *message_iter(PyObject *object)
{
	PyObject *tensors = tensors_of(object);

	return tensors ? PyObject_GetIter(tensors) : NULL;
}

static PyObject *dict_view(PyObject *object, const char *which)
{
	PyObject *tensors = tensors_of(object);

	return tensors ? PyObject_CallMethod(tensors, which, NULL) : NULL;
}

static PyObject *message_keys(PyObject *object, PY_UNUSED)
{
	return dict_view(object, "keys");
}

static PyObject *message_values(PyObject *object, PY_UNUSED)
{
	return dict_view(object, "values");
}

static PyObject *message_items(PyObject *object, PY_UNUSED)
{
	return dict_view(object, "items");
}

static PyObject *message_get(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "get", 1, 2, { "key", "default" } };
	PyObject *arg[2], *tensors = tensors_of(object);

	if (!tensors || py_parse(&signature, PY_ARGUMENTS, arg))
		return NULL;
	return PyObject_CallMethod(tensors, "get", "OO", arg[0], py_or_none(arg[1]));
}

static PyObject *message_numpy(PyObject *object, PY_UNUSED)
{
	return py_support("converted", "(Os)", object, "numpy");
}

static PyObject *message_torch(PyObject *object, PY_UNUSED)
{
	return py_support("converted", "(Os)", object, "torch");
}

static PyObject *message_release(PyObject *object, PY_UNUSED)
{
	drop_tensors((struct py_message *)object);
	Py_RETURN_NONE;
}

static PyObject *message_repr(PyObject *object)
{
	const struct py_message *self = (struct py_message *)object;

	return self->tensors || self->tensor ? py_support("message_repr", "(O)", object)
					     : PyUnicode_FromString("<shmbuf.Message, released>");
}

static PyObject *message_tensor(PyObject *object, void *Py_UNUSED(closure))
{
	PyObject *tensor = ((struct py_message *)object)->tensor;

	if (tensor || !tensors_of(object))
		return Py_XNewRef(tensor);
	return PyErr_Format(PyExc_ValueError, "the message has %zd tensors, and not just one",
			    message_length(object));
}

static PyMethodDef methods[] = {
	{ "keys", message_keys, METH_NOARGS, "keys($self, /)\n--\n\nThe tensors' names." },
	{ "values", message_values, METH_NOARGS, "values($self, /)\n--\n\nThe tensors." },
	{ "items", message_items, METH_NOARGS, "items($self, /)\n--\n\nEach name and its tensor." },
	PY_METHOD("get", message_get,
		  "get($self, key, default=None, /)\n--\n\nThe tensor of that name, or `default`."),
	{ "numpy", message_numpy, METH_NOARGS,
	  "numpy($self, /)\n--\n\nA dict of NumPy arrays that share the tensors' memory." },
	{ "torch", message_torch, METH_NOARGS,
	  "torch($self, /)\n--\n\nA dict of PyTorch tensors that share the tensors' memory." },
	{ "release", message_release, METH_NOARGS,
	  "release($self, /)\n--\n\nRelease the tensors now. Any that you hold stay valid." },
	{ "__enter__", py_enter, METH_NOARGS },
	{ "__exit__", message_release, METH_VARARGS },
	{ NULL },
};

static PyMemberDef members[] = {
	{ "meta", T_OBJECT, offsetof(struct py_message, meta), READONLY, "Its opaque bytes." },
	{ "peer", T_ULONG, offsetof(struct py_message, peer), READONLY,
	  "Who sent it, for send(to=); 0 if it did not come from a channel." },
	{ "seq", T_ULONG, offsetof(struct py_message, seq), READONLY,
	  "How many messages the sender's channel had sent before it." },
	{ NULL },
};

static PyGetSetDef attributes[] = {
	{ "tensor", message_tensor, NULL, "Its only tensor." },
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc,
	  "A mapping of names to tensors, with opaque bytes: what was received or loaded." },
	{ Py_tp_dealloc, message_dealloc },
	{ Py_tp_repr, message_repr },
	{ Py_tp_iter, message_iter },
	{ Py_mp_subscript, message_subscript },
	{ Py_mp_length, message_length },
	{ Py_sq_contains, message_contains },
	{ Py_tp_methods, methods },
	{ Py_tp_members, members },
	{ Py_tp_getset, attributes },
	{ 0 },
};

int py_init_message(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.Message", sizeof(struct py_message), 0,
				    Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
				    slots };
	PyObject *abc = PyImport_ImportModule("collections.abc");

	mapping_class = abc ? PyObject_GetAttrString(abc, "Mapping") : NULL;
	Py_XDECREF(abc);
	message_type = mapping_class ? py_add_type(module, &spec) : NULL;
	return message_type ? py_discard(PyObject_CallMethod(mapping_class, "register", "O",
							     message_type))
			    : PY_RAISED;
}
