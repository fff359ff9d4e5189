/* The library's error codes as Python's exceptions. */
#include "python/native/native.h"

static PyObject *format_error, *peer_died;

static PyObject *plain_exception_for(int code)
{
	switch (code) {
	case EINVAL:
	case E2BIG:
	case EBADF:
		return PyExc_ValueError;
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

PyObject *py_raise(int err)
{
	if (PyErr_Occurred())
		return NULL;

	const char *sentence = shmbuf_last_error();
	PyObject *text = PyUnicode_DecodeUTF8(sentence, strlen(sentence), "backslashreplace");
	PyObject *type = plain_exception_for(-err);

	if (!text)
		return NULL;

	PyObject *error = type ? PyObject_CallFunctionObjArgs(type, text, NULL)
			       : PyObject_CallFunction(PyExc_OSError, "iO", -err, text);

	if (error)
		PyErr_SetObject((PyObject *)Py_TYPE(error), error);
	Py_XDECREF(error);
	Py_DECREF(text);
	return NULL;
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
	PyObject *unknown =
		Py_BuildValue("{sOsOsO}", "peer", Py_None, "pid", Py_None, "undelivered", Py_None);

	if (!unknown)
		return PY_RAISED;
	peer_died = PyErr_NewExceptionWithDoc(
		"shmbuf.PeerDied",
		"A peer ended without closing. On a channel, `peer`, `pid` and `undelivered` say "
		"who it was, and how many messages it never took.",
		PyExc_ConnectionError, unknown);
	Py_DECREF(unknown);
	if (PyModule_AddObjectRef(module, "PeerDied", peer_died))
		return PY_RAISED;
	format_error = PyErr_NewExceptionWithDoc(
		"shmbuf.FormatError", "A file, frame or payload is malformed or damaged.",
		PyExc_ValueError, NULL);
	return PyModule_AddObjectRef(module, "FormatError", format_error);
}
