/* The module shmbuf._ops: a function for each operation, and the profiler. */
#include "python/ops/ops.h"

#define MODULE_NAME "shmbuf._ops"

/* A function's `self` is a module that holds its number, so that it acts as a plain function. */
static PyModuleDef number_module = { PyModuleDef_HEAD_INIT, .m_name = MODULE_NAME,
				     .m_size = sizeof(int) };

static PyObject *call_builtin(PyObject *self, PY_PARAMETERS)
{
	return op_call(*(int *)PyModule_GetState(self), PY_ARGUMENTS);
}

int op_of(PyObject *object)
{
	PyObject *self = PyCFunction_Check(object) ? PyCFunction_GetSelf(object) : NULL;
	const char *name;

	if (self && PyModule_Check(self) && PyModule_GetDef(self) == &number_module)
		return *(int *)PyModule_GetState(self);
	if (!PyUnicode_Check(object))
		return py_fail_type("an operation", "a name or a function of shmbuf.ops", object);
	if (py_to_text(object, "an operation", &name))
		return PY_RAISED;

	int op = shmbuf_op_find(name);

	return op < 0 ? py_check_as(op, ENOENT, PyExc_ValueError) : op;
}

static int add_builtin(PyObject *module, PyObject *module_name, int op)
{
	struct binding *binding = &op_bindings[op];
	PyObject *self = PyModule_Create(&number_module);

	if (!self)
		return PY_RAISED;
	*(int *)PyModule_GetState(self) = op;
	binding->method = (PyMethodDef)PY_METHOD(shmbuf_op_name(op), call_builtin, binding->doc);

	PyObject *function = PyCFunction_NewEx(&binding->method, self, module_name);
	int err = PyModule_AddObjectRef(module, shmbuf_op_name(op), function);

	Py_XDECREF(function);
	Py_DECREF(self);
	return err;
}

static PyObject *run(PY_UNUSED, PY_PARAMETERS)
{
	int op = nargs ? op_of(args[0]) : py_fail(PyExc_TypeError, "run() needs an operation");

	return op < 0 ? NULL : op_call(op, args + 1, nargs - 1, kwnames);
}

static PyObject *set_profiling(PY_UNUSED, PyObject *object)
{
	bool on = false;
	int err = py_to_bool(object, &on);

	if (!err)
		shmbuf_profile_enable(on);
	return py_none_or_raise(err);
}

static PyObject *reset_profile(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	shmbuf_profile_reset();
	Py_RETURN_NONE;
}

static PyObject *from_causes(unsigned causes)
{
	PyObject *names = PyList_New(0);

	for (unsigned cause = 1; names && cause < SHMBUF_SLOW_END; cause *= 2)
		if (causes & cause)
			py_append(&names, PyUnicode_FromString(shmbuf_slow_cause_name(cause)));
	return names;
}

static PyObject *profile_rows(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	size_t capacity = shmbuf_profile_read(NULL, 0);
	struct shmbuf_profile_row *rows = PyMem_Calloc(capacity, sizeof(*rows));

	if (!rows)
		return PyErr_NoMemory();

	size_t count = shmbuf_profile_read(rows, capacity);
	PyObject *list = PyList_New(0);

	for (const struct shmbuf_profile_row *row = rows; list && row < rows + MIN(count, capacity);
	     row++)
		py_append(&list,
			  Py_BuildValue("(NNKKd)", py_from_text(row->name),
					from_causes(row->causes), (unsigned long long)row->calls,
					(unsigned long long)row->bytes, row->seconds));
	PyMem_Free(rows);
	return list;
}

static PyMethodDef functions[] = {
	PY_METHOD("run", run,
		  "run(op, /, *inputs, **options)\n--\n\nRun an operation, built in or registered, "
		  "by its name."),
	{ "set_profiling", set_profiling, METH_O,
	  "set_profiling(on, /)\n--\n\nStart or stop counting each operation's time and bytes." },
	{ "reset_profile", reset_profile, METH_NOARGS,
	  "reset_profile()\n--\n\nForget what the profiler has counted." },
	{ "_profile_rows", profile_rows, METH_NOARGS },
	{ NULL },
};

int py_init_ops(PyObject *Py_UNUSED(module))
{
	static PyModuleDef definition = { PyModuleDef_HEAD_INIT, .m_name = MODULE_NAME,
					  .m_size = -1, .m_methods = functions };
	PyObject *ops = PyModule_Create(&definition), *name = PyUnicode_FromString("shmbuf.ops");
	int err = !ops || !name || op_init_batch(ops) || op_init_registered(ops) ||
		  op_init_sparse(ops) ||
		  PyDict_SetItemString(PyImport_GetModuleDict(), MODULE_NAME, ops);

	op_bindings_init();
	for (int op = 1; !err && op < SHMBUF_OP_END; op++)
		err = add_builtin(ops, name, op);
	Py_XDECREF(name);
	Py_XDECREF(ops);
	return err ? PY_RAISED : 0;
}
