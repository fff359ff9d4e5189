/* Describing a caller's array, tree or Message as one of the library's messages. */
#include "python/native/tree.h"

#include <shmbuf/file.h>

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

/* The error of a tree's leaf names its path in the text itself. */
__attribute__((cold)) static void name_in_error(PyObject *name, bool in_tree)
{
	PyObject *type = PyErr_Occurred(), *value, *traceback;

	if (!in_tree ||
	    (type != PyExc_TypeError && type != PyExc_ValueError && type != PyExc_BufferError)) {
		py_add_note("It is the tensor called %R.", name);
		return;
	}
	PyErr_Fetch(&type, &value, &traceback);
	PyErr_Format(type, "%R: %S", name, py_or_none(value));
	Py_DECREF(type);
	Py_XDECREF(value);
	Py_XDECREF(traceback);
}

typedef int describe_fn(struct py_call *call, PyObject *object, struct shmbuf_tensor *out);

static inline int add_entry(struct py_call *call, struct py_outgoing *out, PyObject *name,
			    PyObject *array, describe_fn *describe)
{
	struct shmbuf_entry *entry = &out->message.entries[out->message.count];

	entry->name = SHMBUF_UNNAMED;
	out->sources[out->message.count++] = py_as_tensor(array);

	/* Describing it may run Python code, which may remove it from its dict. */
	Py_INCREF(array);

	int err = py_input_name(call, name, &entry->name);

	if (!err) {
		err = describe(call, array, &entry->tensor);
		if (err && name)
			name_in_error(name, out->message.structure);
	}
	Py_DECREF(array);
	return err;
}

/* `structure` may be NULL. */
static int add_leaves(struct py_call *call, struct py_outgoing *out, PyObject *leaves,
		      PyObject *structure, describe_fn *describe)
{
	Py_ssize_t count = PyDict_Size(leaves), at = 0;
	PyObject *name, *array;

	if (py_hold(call, Py_NewRef(leaves)) || (structure && py_hold(call, Py_NewRef(structure))))
		return PY_RAISED;
	out->message.structure = structure ? PyBytes_AsString(structure) : NULL;

	int err = make_room(call, out, count);

	while (!err && count-- && PyDict_Next(leaves, &at, &name, &array))
		err = add_entry(call, out, name, array, describe);
	return err;
}

static int add_tree(struct py_call *call, struct py_outgoing *out, PyObject *tree,
		    describe_fn *describe)
{
	PyObject *leaves, *structure;

	if (as_message(tree)) {
		leaves = tensors_of(tree);
		return leaves ? add_leaves(call, out, leaves, as_message(tree)->structure, describe)
			      : PY_RAISED;
	}
	if (tree_flatten(tree, &leaves, &structure))
		return PY_RAISED;

	int err = add_leaves(call, out, leaves, structure, describe);

	Py_DECREF(leaves);
	Py_XDECREF(structure);
	return err;
}

/* A flat dict of familiar arrays is read only once. At anything else, this starts again. */
static int input_dict(struct py_call *call, struct py_outgoing *out, PyObject *dict)
{
	Py_ssize_t count = PyDict_Size(dict), at = 0;
	PyObject *name, *array;
	int err = make_room(call, out, count);

	for (; !err && count && PyDict_Next(dict, &at, &name, &array); count--) {
		if (unlikely(!PyUnicode_CheckExact(name) || !is_familiar_array(array)))
			break;
		err = add_entry(call, out, name, array, py_input);
	}
	if (likely(!err && !count))
		return 0;
	/* The limits on names and their number may not apply to a tree. */
	if (err && !PyErr_ExceptionMatches(PyExc_ValueError))
		return err;
	PyErr_Clear();
	out->message.count = 0;
	return add_tree(call, out, dict, py_input);
}

static int is_mapping(PyObject *object)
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

int py_is_tree(PyObject *object)
{
	if (is_familiar_array(object))
		return 0;
	return PyList_Check(object) || PyTuple_Check(object) ? 1 : is_mapping(object);
}

static int add_any(struct py_call *call, struct py_outgoing *out, PyObject *tensors,
		   describe_fn *describe)
{
	int is_tree = py_is_tree(tensors);

	if (is_tree < 0)
		return PY_RAISED;
	return is_tree ? add_tree(call, out, tensors, describe)
		       : add_entry(call, out, NULL, tensors, describe);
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
	if (is_familiar_array(tensors) ||
	    (!PyDict_CheckExact(tensors) && PyObject_CheckBuffer(tensors)))
		return add_entry(call, out, NULL, tensors, py_input);
	return PyDict_CheckExact(tensors) ? input_dict(call, out, tensors)
					  : add_any(call, out, tensors, py_input);
}

int py_output_message(struct py_call *call, PyObject *tensors, struct py_outgoing *out)
{
	out->message = (struct shmbuf_message){ .entries = out->inline_entries };
	out->sources = out->inline_sources;
	return add_any(call, out, tensors, py_output);
}
