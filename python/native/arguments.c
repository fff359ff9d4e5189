/* Matching arguments to parameters, and turning them into the library's values and back. */
#include "python/native/native.h"

#include <shmbuf/cuda.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* An entry of `names` is one name, or from PY_SIGNATURE() a list of them with commas. */
static int intern_names(struct py_signature *signature)
{
	int count = 0;

	for (int i = 0; i < PY_MAX_PARAMETERS && signature->names[i]; i++)
		for (const char *at = signature->names[i]; *at; at += strspn(at, ", ")) {
			size_t length = strcspn(at, ",");
			PyObject *name = PyUnicode_FromStringAndSize(at, length);

			if (!name)
				return PY_RAISED;
			PyUnicode_InternInPlace(&name);
			signature->interned[count++] = name;
			at += length;
		}
	signature->count = count;
	return 0;
}

static int start_parse(struct py_signature *signature, Py_ssize_t given, PyObject **out)
{
	if (unlikely(!signature->count) && intern_names(signature))
		return PY_RAISED;
	if (given > signature->positional)
		return py_fail(PyExc_TypeError,
			       "%s() takes at most %d positional arguments (%zd given)",
			       signature->function, signature->positional, given);
	memset(out, 0, signature->count * sizeof(*out));
	return 0;
}

static int find_parameter(const struct py_signature *signature, PyObject *name)
{
	for (int i = 0; i < signature->count; i++)
		if (signature->interned[i] == name)
			return i;
	for (int i = 0; i < signature->count; i++)
		if (PyUnicode_Check(name) && !PyUnicode_Compare(name, signature->interned[i]))
			return i;
	return -1;
}

static int place_keyword(const struct py_signature *signature, PyObject *name, PyObject *value,
			 PyObject **out)
{
	int index = find_parameter(signature, name);

	if (index < 0)
		return py_fail(PyExc_TypeError, "%s() got an unexpected keyword argument %R",
			       signature->function, name);
	if (out[index])
		return py_fail(PyExc_TypeError, "%s() got multiple values for argument %R",
			       signature->function, name);
	out[index] = value;
	return 0;
}

static int end_parse(const struct py_signature *signature, PyObject **out)
{
	for (int i = 0; i < signature->required; i++)
		if (!out[i])
			return py_fail(PyExc_TypeError, "%s() is missing the argument %R",
				       signature->function, signature->interned[i]);
	for (int i = signature->required; i < signature->count; i++)
		if (out[i] == Py_None)
			out[i] = NULL;
	return 0;
}

int py_parse(struct py_signature *signature, PY_PARAMETERS, PyObject **out)
{
	Py_ssize_t keywords = kwnames ? Py_SIZE(kwnames) : 0;

	if (start_parse(signature, nargs, out))
		return PY_RAISED;
	for (Py_ssize_t i = 0; i < nargs; i++)
		out[i] = args[i];
	for (Py_ssize_t i = 0; i < keywords; i++)
		if (place_keyword(signature, PyTuple_GetItem(kwnames, i), args[nargs + i], out))
			return PY_RAISED;
	return end_parse(signature, out);
}

int py_parse_tuple(struct py_signature *signature, PyObject *tuple, PyObject *keywords,
		   PyObject **out)
{
	PyObject *name, *value;

	if (start_parse(signature, Py_SIZE(tuple), out))
		return PY_RAISED;
	for (Py_ssize_t i = 0; i < Py_SIZE(tuple); i++)
		out[i] = PyTuple_GetItem(tuple, i);
	for (Py_ssize_t at = 0; keywords && PyDict_Next(keywords, &at, &name, &value);)
		if (place_keyword(signature, name, value, out))
			return PY_RAISED;
	return end_parse(signature, out);
}

int py_to_bool(PyObject *object, bool *out)
{
	int truth = object ? PyObject_IsTrue(object) : *out;

	if (truth < 0)
		return PY_RAISED;
	*out = truth;
	return 0;
}

int py_to_double(PyObject *object, double *out)
{
	if (!object)
		return 0;
	*out = PyFloat_AsDouble(object);
	return *out == -1.0 && PyErr_Occurred() ? PY_RAISED : 0;
}

int py_to_int(PyObject *object, const char *what, int64_t least, int64_t most, int64_t *out)
{
	int overflow;

	if (!object)
		return 0;
	if (!PyLong_CheckExact(object) && !PyIndex_Check(object))
		return py_fail_type(what, "an integer", object);

	long long value = PyLong_AsLongLongAndOverflow(object, &overflow);

	if (value == -1 && PyErr_Occurred())
		return PY_RAISED;
	if (overflow || value < least || value > most)
		return py_fail(PyExc_ValueError, "%s must be from %lld to %lld, not %R", what,
			       (long long)least, (long long)most, object);
	*out = value;
	return 0;
}

/* A negative timeout is a deadline that has passed, as in `end - time.monotonic()`. */
int py_to_timeout(PyObject *object, double *out)
{
	if (!object)
		return 0;
	if (py_to_double(object, out))
		return PY_RAISED;
	if (isnan(*out))
		return py_fail(PyExc_ValueError, "timeout must be seconds or None, not nan");
	*out = *out > INT32_MAX ? SHMBUF_FOREVER : MAX(*out, 0);
	return 0;
}

int py_to_text(PyObject *object, const char *what, const char **out)
{
	Py_ssize_t size;

	if (!object)
		return 0;
	if (!PyUnicode_CheckExact(object) && !PyUnicode_Check(object))
		return py_fail_type(what, "a str", object);

	const char *text = PyUnicode_AsUTF8AndSize(object, &size);

	if (!text)
		return PY_RAISED;
	if (strlen(text) != (size_t)size)
		return py_fail(PyExc_ValueError, "%s must not hold a NUL, as %R does", what,
			       object);
	*out = text;
	return 0;
}

int py_to_choice(PyObject *object, const char *what, const char *const *choices, int *out)
{
	char listed[128] = "";
	size_t length = 0;

	if (!object)
		return 0;
	for (int i = 0; choices[i]; i++)
		if (PyUnicode_Check(object) &&
		    !PyUnicode_CompareWithASCIIString(object, choices[i])) {
			*out = i;
			return 0;
		}
	for (int i = 0; choices[i] && length < sizeof(listed); i++)
		length += snprintf(listed + length, sizeof(listed) - length, "%s'%s'",
				   !i		    ? ""
				   : choices[i + 1] ? ", "
						    : " or ",
				   choices[i]);
	return py_fail(PyExc_ValueError, "%s must be %s, not %R", what, listed, object);
}

PyObject *py_from_dtype(enum shmbuf_dtype dtype)
{
	static PyObject *dtype_names[SHMBUF_DTYPE_END];

	if (!dtype_names[dtype])
		dtype_names[dtype] = PyUnicode_InternFromString(shmbuf_dtype_name(dtype));
	return Py_XNewRef(dtype_names[dtype]);
}

static int parse_dtype(PyObject *object, enum shmbuf_dtype *out)
{
	PyObject *name = PyUnicode_Check(object) ? Py_NewRef(object)
						 : py_interop("dtype_name", "(O)", object);
	const char *text = NULL;
	int err = name ? py_to_text(name, "dtype", &text) : PY_RAISED;

	if (!err)
		err = py_check(shmbuf_dtype_parse(text, out));
	Py_XDECREF(name);
	return err;
}

/* Cached by identity, since string literals and other libraries' dtypes are long-lived objects. */
int py_to_dtype(PyObject *object, enum shmbuf_dtype *out)
{
	static struct {
		PyObject *object;
		enum shmbuf_dtype dtype;
	} seen[64];

	if (!object)
		return 0;

	size_t slot = (uintptr_t)object * UINT64_C(0x9e3779b97f4a7c15) >> 58;

	/* Two ways, or the two dtypes of one call could evict each other each time. */
	for (size_t way = 0; way < 2; way++) {
		if (seen[slot ^ way].object == object) {
			*out = seen[slot ^ way].dtype;
			return 0;
		}
	}
	if (parse_dtype(object, out))
		return PY_RAISED;

	PyObject *evicted = seen[slot ^ 1].object;

	seen[slot ^ 1] = seen[slot];
	seen[slot].object = Py_NewRef(object);
	seen[slot].dtype = *out;
	Py_XDECREF(evicted);
	return 0;
}

int py_to_device(PyObject *object, int *out)
{
	int64_t ordinal = 0;

	if (!object)
		return 0;
	if (PyUnicode_Check(object) && !PyUnicode_CompareWithASCIIString(object, "cpu")) {
		*out = SHMBUF_CPU;
		return 0;
	}

	PyObject *number = py_support("device_ordinal", "(O)", object);
	int err =
		number ? py_to_int(number, "the device", -1, SHMBUF_CUDA_MAX_DEVICES - 1, &ordinal)
		       : PY_RAISED;

	Py_XDECREF(number);
	if (!err)
		*out = SHMBUF_CUDA(ordinal);
	return err;
}

PyObject *py_from_device(int device)
{
	return device == SHMBUF_CPU ? PyUnicode_FromString("cpu")
				    : PyUnicode_FromFormat("cuda:%d", SHMBUF_CUDA_ORDINAL(device));
}

int py_to_stream(PyObject *object, shmbuf_stream *out)
{
	int64_t handle = 0;

	if (!object)
		return 0;

	PyObject *number = PyLong_CheckExact(object) ? Py_NewRef(object)
						     : py_support("stream_handle", "(O)", object);
	int err = number ? py_to_int(number, "the stream", 0, INT64_MAX, &handle) : PY_RAISED;

	Py_XDECREF(number);
	if (!err)
		*out = (shmbuf_stream)handle == SHMBUF_STREAM_LEGACY ? NULL : (shmbuf_stream)handle;
	return err;
}

int py_to_placement(PyObject *node, enum shmbuf_placement *placement, int *near)
{
	int64_t number = 0;
	int device = SHMBUF_CPU;

	if (!node)
		return 0;
	if (PyIndex_Check(node)) {
		if (py_to_int(node, "node", 0, INT_MAX, &number))
			return PY_RAISED;
		*placement = SHMBUF_PLACE_NODE;
		*near = number;
	} else if (PyUnicode_Check(node) && !PyUnicode_CompareWithASCIIString(node, "interleave")) {
		*placement = SHMBUF_PLACE_INTERLEAVE;
	} else if (!py_to_device(node, &device) && device != SHMBUF_CPU) {
		*placement = SHMBUF_PLACE_GPU;
		*near = SHMBUF_CUDA_ORDINAL(device);
	} else {
		PyErr_Clear();
		return py_fail(PyExc_ValueError,
			       "node must be a number, 'interleave' or a GPU like 'cuda:0', not %R",
			       node);
	}
	return 0;
}

int py_to_integers(PyObject *object, const char *what, int64_t least, int64_t most, int *count,
		   int64_t out[SHMBUF_MAX_RANK])
{
	/* An array of no axes has the methods of a sequence, but no length. */
	if (!PyTuple_CheckExact(object) &&
	    (!PySequence_Check(object) || PySequence_Size(object) < 0)) {
		PyErr_Clear();
		*count = 1;
		return py_to_int(object, what, least, most, out);
	}

	PyObject *items = PySequence_Tuple(object);
	int err = 0;

	if (!items)
		return PY_RAISED;
	if (Py_SIZE(items) > SHMBUF_MAX_RANK)
		err = py_fail(PyExc_ValueError, "%zd axes are past the limit of %d", Py_SIZE(items),
			      SHMBUF_MAX_RANK);
	*count = Py_SIZE(items);
	for (int i = 0; !err && i < *count; i++)
		err = py_to_int(PyTuple_GetItem(items, i), what, least, most, &out[i]);
	Py_DECREF(items);
	return err;
}

PyObject *py_from_shape(int rank, const int64_t *shape)
{
	PyObject *tuple = PyTuple_New(rank);

	for (int axis = 0; tuple && axis < rank; axis++) {
		PyObject *size = PyLong_FromLongLong(shape[axis]);

		if (!size || PyTuple_SetItem(tuple, axis, size))
			Py_CLEAR(tuple);
	}
	return tuple;
}

PyObject *py_from_text(const char *text)
{
	return PyUnicode_DecodeUTF8(text, strlen(text), "surrogateescape");
}
