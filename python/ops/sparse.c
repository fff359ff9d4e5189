/* What the class COO calls. Each function's first argument is one of those. */
#include "python/ops/ops.h"

static int borrow_part(struct py_call *call, PyObject *object, const char *name, bool written,
		       struct shmbuf_tensor *out)
{
	PyObject *part = PyObject_GetAttrString(object, name);
	int err = !part	    ? PY_RAISED
		  : written ? py_output(call, part, out)
			    : py_input(call, part, out);

	Py_XDECREF(part);
	return err;
}

static int borrow_coo(struct py_call *call, PyObject *object, bool written, struct shmbuf_coo *coo)
{
	PyObject *shape = PyObject_GetAttrString(object, "shape");
	int err = shape ? py_to_shape(shape, &coo->rank, coo->shape) : PY_RAISED;

	Py_XDECREF(shape);
	if (err || (err = borrow_part(call, object, "values", written, &coo->values)))
		return err;
	return borrow_part(call, object, "indices", written, &coo->indices);
}

static int raise_bad_index(int err)
{
	return op_raise_as(err, ERANGE, PyExc_IndexError);
}

static PyObject *coo_check(PY_UNUSED, PyObject *object)
{
	struct shmbuf_coo coo = { 0 };
	struct py_call call;
	int err = py_begin(&call, NULL);

	if (!err && !(err = borrow_coo(&call, object, false, &coo)))
		err = shmbuf_coo_check(&coo);
	return py_none_or_raise(py_end(&call, err));
}

static PyObject *coo_sort(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = { "sort", 1, 2, { "coo", "stream" } };
	struct shmbuf_coo coo = { 0 };
	struct py_call call;
	PyObject *arg[2];

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return NULL;

	int err = py_begin(&call, arg[1]);

	if (!err && !(err = borrow_coo(&call, arg[0], true, &coo)))
		PY_RUN(&call, err = shmbuf_coo_sort(&coo, call.stream));
	return py_none_or_raise(py_end(&call, raise_bad_index(err)));
}

static PyObject *coo_coalesce(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = { "coalesce", 1, 3, { "coo", "pool", "stream" } };
	struct shmbuf_coo coo = { 0 }, merged = { 0 };
	struct shmbuf_pool *pool = NULL;
	struct py_call call;
	PyObject *arg[3];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_pool(arg[1], NULL, &pool))
		return NULL;

	int err = py_begin(&call, arg[2]);

	if (!err && !(err = py_use_pool(&call, pool)) &&
	    !(err = borrow_coo(&call, arg[0], false, &coo)))
		PY_RUN(&call, err = shmbuf_coo_coalesce(&merged, &coo, pool, call.stream));

	PyObject *indices = err ? NULL : py_result(&call, &merged.indices);
	PyObject *pair =
		indices ? Py_BuildValue("(NN)", indices, py_result(&call, &merged.values)) : NULL;

	shmbuf_coo_release(&merged);
	if (py_end(&call, err || pair ? raise_bad_index(err) : PY_RAISED))
		Py_CLEAR(pair);
	return pair;
}

static PyObject *coo_accumulate(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"add_to", 1, 4, { "coo", "dense", "scale", "stream" }
	};
	struct shmbuf_coo coo = { 0 };
	struct shmbuf_tensor dense;
	struct py_call call;
	PyObject *arg[4];
	double scale = 1;

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_double(arg[2], &scale))
		return NULL;

	int err = py_begin(&call, arg[3]);

	if (!err && !(err = py_output(&call, arg[1], &dense)) &&
	    !(err = borrow_coo(&call, arg[0], false, &coo)))
		PY_RUN(&call, err = shmbuf_coo_accumulate(&dense, &coo, scale, call.stream));
	return py_finish(&call, raise_bad_index(err), arg[1], &dense);
}

int op_init_sparse(PyObject *module)
{
	static PyMethodDef functions[] = {
		{ "_coo_check", coo_check, METH_O },
		PY_METHOD("_coo_sort", coo_sort, NULL),
		PY_METHOD("_coo_coalesce", coo_coalesce, NULL),
		PY_METHOD("_coo_accumulate", coo_accumulate, NULL),
		{ NULL },
	};

	return PyModule_AddFunctions(module, functions);
}
