/* The Message type. */
#include "python/native/tree.h"
#include "shmbuf/tensor/tensor.h"

PyTypeObject *message_type;
PyObject *mapping_class, *ordered_dict_class, *counter_class;

bool py_is_message(PyObject *object)
{
	return as_message(object);
}

PyObject *tensors_of(PyObject *object)
{
	struct py_message *self = (struct py_message *)object;

	if (self->tensors)
		return self->tensors;
	if (!self->tensor)
		return PyErr_Format(PyExc_ValueError, "the message was released");
	return self->tensors = Py_BuildValue("{OO}", self->name, self->tensor);
}

static PyObject *tree_of(PyObject *object, const char *conversion)
{
	PyObject *tensors = Py_XNewRef(tensors_of(object));
	PyObject *tree =
		tensors ? tree_build(as_message(object)->structure, tensors, conversion) : NULL;

	Py_XDECREF(tensors);
	return tree;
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

/* Tied entries have one Tensor. */
static int add_tie(struct py_message *self, const char *text, const char *first_text)
{
	PyObject *name = name_object(text), *first = name ? name_object(first_text) : NULL;
	PyObject *tensor = first ? PyObject_GetItem(self->tensors, first) : NULL;
	bool failed = !tensor || PyDict_SetItem(self->tensors, name, tensor);

	Py_XDECREF(tensor);
	Py_XDECREF(first);
	Py_XDECREF(name);
	return failed ? PY_RAISED : 0;
}

PyObject *py_message_new(struct py_call *call, struct shmbuf_message *message)
{
	struct py_message *self = PyObject_New(struct py_message, message_type);
	uint32_t *ties = NULL;
	int err = PY_RAISED;

	if (self) {
		self->peer = message->peer;
		self->seq = message->seq;
		self->name = self->tensor = self->structure = NULL;
		self->tensors = message->count == 1 ? NULL : PyDict_New();
		self->meta = PyBytes_FromStringAndSize(message->meta, message->meta_size);
		err = (self->tensors || message->count == 1) && self->meta ? 0 : PY_RAISED;
	}
	if (!err && unlikely(message->structure)) {
		self->structure = PyBytes_FromString(message->structure);
		err = self->structure ? 0 : PY_RAISED;
	}
	if (!err)
		err = py_check(message_find_ties(message, &ties));
	for (size_t i = 0; !err && i < message->count; i++)
		err = unlikely(is_tied(ties, i)) ? add_tie(self, message->entries[i].name,
							   message->entries[ties[i]].name)
						 : add_tensor(call, self, &message->entries[i]);
	if (unlikely(ties))
		free(ties);
	shmbuf_message_release(message);
	if (err)
		Py_CLEAR(self);
	return (PyObject *)self;
}

PyObject *py_finish_message(struct py_call *call, int err, struct shmbuf_message *message)
{
	return py_return(call, err ? py_raise(err) : py_message_new(call, message));
}

PyObject *py_finish_tree(struct py_call *call, int err, struct shmbuf_message *message)
{
	PyObject *made = py_finish_message(call, err, message);
	PyObject *tree = made ? tree_of(made, NULL) : NULL;

	Py_XDECREF(made);
	return tree;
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
	Py_XDECREF(self->structure);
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

static PyObject *message_tree(PyObject *object, PY_UNUSED)
{
	return tree_of(object, NULL);
}

static PyObject *message_numpy(PyObject *object, PY_UNUSED)
{
	return tree_of(object, "numpy");
}

static PyObject *message_torch(PyObject *object, PY_UNUSED)
{
	return tree_of(object, "torch");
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
	{ "tree", message_tree, METH_NOARGS,
	  "tree($self, /)\n--\n\nThe dicts, lists and tuples that were given, with Tensors in "
	  "them.\n\n"
	  "An OrderedDict or Counter comes back as one, and a state_dict keeps its\n"
	  "_metadata; but safetensors holds a flat OrderedDict as a dict. Any other\n"
	  "mapping is taken only at the root, and becomes a dict. A bytearray or a\n"
	  "NumPy scalar becomes a Tensor.\n\n"
	  "A tensor's name is its path, joined by dots. If two paths read alike,\n"
	  "each string key that has a dot or starts like a number is put in double\n"
	  "quotes. Bytes have a name too, as a uint8 tensor, if they lie in the\n"
	  "outermost dict or reach 4 KiB. The keys and all other values form the\n"
	  "structure, which may have 64 MiB." },
	{ "numpy", message_numpy, METH_NOARGS,
	  "numpy($self, /)\n--\n\nAs tree(), with NumPy arrays that share the tensors' memory." },
	{ "torch", message_torch, METH_NOARGS,
	  "torch($self, /)\n--\n\nAs tree(), with PyTorch tensors that share the tensors' "
	  "memory." },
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
	  "A mapping of names to tensors, with opaque bytes: what was received or loaded.\n\n"
	  "Like any empty mapping, one without tensors is false. A `with` block\n"
	  "calls release(). Sending or saving it passes all of it on." },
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

static PyObject *import_class(const char *module_name, const char *name)
{
	PyObject *module = PyImport_ImportModule(module_name);
	PyObject *found = module ? PyObject_GetAttrString(module, name) : NULL;

	Py_XDECREF(module);
	return found;
}

int py_init_message(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.Message", sizeof(struct py_message), 0,
				    Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
				    slots };

	counter_class = import_class("collections", "Counter");
	ordered_dict_class = counter_class ? import_class("collections", "OrderedDict") : NULL;
	mapping_class = ordered_dict_class ? import_class("collections.abc", "Mapping") : NULL;
	message_type = mapping_class ? py_add_type(module, &spec) : NULL;
	return message_type ? py_discard(PyObject_CallMethod(mapping_class, "register", "O",
							     message_type))
			    : PY_RAISED;
}
