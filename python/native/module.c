/* The module itself, and the settings of the whole process. */
#include "python/native/native.h"

#include <unistd.h>

#if defined(PYPY_VERSION) || defined(Py_GIL_DISABLED)
#error "shmbuf needs CPython 3.11 or later, with the GIL: not PyPy, and not a free-threaded build"
#endif

PyObject *py_support_module, *py_interop_module, *py_records_module;

PyTypeObject *py_add_type(PyObject *module, PyType_Spec *spec)
{
	PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);

	if (type && PyModule_AddType(module, type))
		Py_CLEAR(type);
	return type;
}

void py_free(void *object)
{
	PyTypeObject *type = Py_TYPE((PyObject *)object);

	PyObject_Free(object);
	Py_DECREF(type);
}

PyObject *py_enter(PyObject *object, PY_UNUSED)
{
	return Py_NewRef(object);
}

void py_append(PyObject **list, PyObject *item)
{
	if (!item || PyList_Append(*list, item))
		Py_CLEAR(*list);
	Py_XDECREF(item);
}

PyObject *py_call_python(const char *module_name, PyObject **module, const char *function,
			 const char *format, ...)
{
	va_list values;

	va_start(values, format);
	PyObject *arguments = Py_VaBuildValue(format, values);
	va_end(values);

	if (arguments && !*module)
		*module = PyImport_ImportModule(module_name);

	PyObject *callable =
		arguments && *module ? PyObject_GetAttrString(*module, function) : NULL;
	PyObject *result = callable ? PyObject_CallObject(callable, arguments) : NULL;

	Py_XDECREF(callable);
	Py_XDECREF(arguments);
	return result;
}

/* Python runs signal handlers in the main thread only, so other threads need not take the GIL. */
static bool signal_handler_raised(void)
{
	if (gettid() != getpid())
		return false;

	PyGILState_STATE state = PyGILState_Ensure();
	bool raised = PyErr_Occurred() || PyErr_CheckSignals();

	PyGILState_Release(state);
	return raised;
}

static PyObject *set_num_threads(PY_UNUSED, PyObject *object)
{
	int64_t count = 0;
	int err = object == Py_None ? 0 : py_to_int(object, "the thread count", 0, INT_MAX, &count);

	if (!err)
		PY_UNLOCKED(shmbuf_set_num_threads(count));
	return py_none_or_raise(err);
}

static PyObject *get_num_threads(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	return PyLong_FromUnsignedLong(shmbuf_get_num_threads());
}

static PyObject *set_isa(PY_UNUSED, PyObject *object)
{
	const char *name = NULL;
	int err = object == Py_None ? 0 : py_to_text(object, "the instruction set", &name);

	return py_none_or_raise(err ? err : shmbuf_set_isa(name));
}

static PyObject *get_isa(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	return PyUnicode_FromString(shmbuf_get_isa());
}

static PyMethodDef functions[] = {
	{ "set_num_threads", set_num_threads, METH_O,
	  "set_num_threads(count, /)\n--\n\n"
	  "Set how many threads large copies, codecs and operations use. 0 restores the default." },
	{ "get_num_threads", get_num_threads, METH_NOARGS,
	  "get_num_threads()\n--\n\nHow many threads large copies, codecs and operations use." },
	{ "set_isa", set_isa, METH_O,
	  "set_isa(name, /)\n--\n\n"
	  "Choose the kernels: 'avx512', 'avx2' or 'portable'. None restores the default." },
	{ "get_isa", get_isa, METH_NOARGS,
	  "get_isa()\n--\n\nThe instruction set whose kernels are in use." },
	{ NULL },
};

static int (*const parts[])(PyObject *module) = {
	py_init_errors,	      py_init_tensor,  py_init_pool,
	py_init_message,      py_init_channel, py_init_codec,
	py_init_accumulate,   py_init_encoder, py_init_file,
	py_init_cuda,	      py_init_group,   py_init_ops,
	py_init_record_table, py_init_torch,   py_init_multiprocessing,
};

/* The types and the callbacks belong to the process, so only one interpreter may use them. */
static PyObject *first_contents;
static bool finalized;

static void note_finalized(void)
{
	finalized = true;
}

static int fill_module(PyObject *module)
{
	if (PyInterpreterState_GetID(PyInterpreterState_Get()) != 0) {
		PyErr_SetString(PyExc_ImportError,
				"shmbuf cannot be imported in a subinterpreter; use the main "
				"interpreter, or another process");
		return -1;
	}
	if (finalized) {
		PyErr_SetString(
			PyExc_ImportError,
			"shmbuf cannot be imported again after Py_Finalize(); use a new process");
		return -1;
	}
	/* After a removal from sys.modules, live objects must still be of the module's types. */
	if (first_contents)
		return PyDict_Merge(PyModule_GetDict(module), first_contents, false);

	int err = PyModule_AddStringConstant(module, "__version__", shmbuf_version());

	for (size_t i = 0; !err && i < ARRAY_SIZE(parts); i++)
		err = parts[i](module);
	if (err)
		return -1;
	shmbuf_set_interrupt_check(signal_handler_raised);
	Py_AtExit(note_finalized);
	first_contents = PyDict_Copy(PyModule_GetDict(module));
	return first_contents ? 0 : -1;
}

/* With a single phase, Python would copy the module into a subinterpreter without asking. */
PyMODINIT_FUNC PyInit__native(void)
{
	static PyModuleDef_Slot slots[] = { { Py_mod_exec, fill_module }, { 0 } };
	static PyModuleDef definition = { PyModuleDef_HEAD_INIT, .m_name = "shmbuf._native",
					  .m_methods = functions, .m_slots = slots };

	return PyModuleDef_Init(&definition);
}
