/* The library's error codes as Python's exceptions. */
#include "python/native/channel.h"

static PyObject *format_error, *peer_died, *peer_left;

static PyObject *plain_exception_for(int code)
{
	switch (code) {
	case EINVAL:
	case E2BIG:
	case EBADF:
		return PyExc_ValueError;
	case ERANGE:
		return PyExc_OverflowError;
	case EBADMSG:
		return format_error;
	case ENOMEM:
		return PyExc_MemoryError;
	case ETIMEDOUT:
		return PyExc_TimeoutError;
	case EPIPE:
		return PyExc_EOFError;
	case EOWNERDEAD:
		return peer_died;
	}
	return NULL;
}

/* With no `type`, the OSError for `err`. */
static PyObject *make_exception(PyObject *type, int err)
{
	const char *message = shmbuf_last_error();
	PyObject *text = PyUnicode_DecodeUTF8(message, strlen(message), "backslashreplace");

	if (!text)
		return NULL;

	PyObject *error = type ? PyObject_CallFunctionObjArgs(type, text, NULL)
			       : PyObject_CallFunction(PyExc_OSError, "iO", -err, text);

	Py_DECREF(text);
	return error;
}

static PyObject *raise_as(PyObject *type, int err, PyObject *attributes)
{
	PyObject *error = PyErr_Occurred() ? NULL : make_exception(type, err), *name, *value;

	for (Py_ssize_t at = 0; error && attributes && PyDict_Next(attributes, &at, &name, &value);)
		if (PyObject_SetAttr(error, name, value))
			Py_CLEAR(error);
	if (error)
		PyErr_SetObject((PyObject *)Py_TYPE(error), error);
	Py_XDECREF(error);
	Py_XDECREF(attributes);
	return NULL;
}

PyObject *py_raise_peer_left(void)
{
	return raise_as(peer_left, -ENOTCONN, NULL);
}

PyObject *py_raise_with(int err, PyObject *attributes)
{
	return raise_as(plain_exception_for(-err), err, attributes);
}

void py_raise_os_error(int err)
{
	raise_as(NULL, err, NULL);
}

PyObject *py_raise(int err)
{
	return py_raise_with(err, NULL);
}

int py_check_as(int err, int code, PyObject *type)
{
	if (err == -code)
		raise_as(type, err, NULL);
	return py_check(err);
}

void py_add_note(const char *format, ...)
{
	PyObject *type, *error, *traceback;
	va_list values;

	PyErr_Fetch(&type, &error, &traceback);
	PyErr_NormalizeException(&type, &error, &traceback);
	va_start(values, format);
	py_discard(
		PyObject_CallMethod(error, "add_note", "N", PyUnicode_FromFormatV(format, values)));
	va_end(values);
	PyErr_Restore(type, error, traceback);
}

void py_raise_type(const char *what, const char *expected, PyObject *object)
{
	PyObject *name = PyType_GetName(Py_TYPE(object));

	if (name)
		PyErr_Format(PyExc_TypeError, "%s must be %s, not %U", what, expected, name);
	Py_XDECREF(name);
}

int py_init_errors(PyObject *module)
{
	PyObject *unknown = Py_BuildValue("{sOsOsOsO}", "rank", Py_None, "peer", Py_None, "pid",
					  Py_None, "undelivered", Py_None);

	if (!unknown)
		return PY_RAISED;
	peer_died = PyErr_NewExceptionWithDoc(
		"shmbuf.PeerDied",
		"A peer ended without closing. On a channel, `peer`, `pid` and `undelivered` say "
		"who it was, and how many messages it never took. In a group, `rank` and `pid` do.",
		PyExc_ConnectionError, unknown);
	Py_DECREF(unknown);
	if (PyModule_AddObjectRef(module, "PeerDied", peer_died))
		return PY_RAISED;
	peer_left = PyErr_NewExceptionWithDoc(
		"shmbuf.PeerLeft",
		"The peer that a send names is no longer connected. The channel goes on working.",
		PyExc_ConnectionError, NULL);
	if (PyModule_AddObjectRef(module, "PeerLeft", peer_left))
		return PY_RAISED;
	format_error = PyErr_NewExceptionWithDoc(
		"shmbuf.FormatError", "A file, frame or payload is malformed or damaged.",
		PyExc_ValueError, NULL);
	return PyModule_AddObjectRef(module, "FormatError", format_error);
}
