/* The functions behind shmbuf.ops.COO. Each takes a COO as its first argument. */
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
	if (err || borrow_part(call, object, "values", written, &coo->values))
		return PY_RAISED;
	return borrow_part(call, object, "indices", written, &coo->indices);
}

static int check_indices(int err)
{
	return py_check_as(err, ERANGE, PyExc_IndexError);
}

static PyObject *coo_check(PY_UNUSED, PyObject *object)
{
	struct shmbuf_coo coo = { 0 };
	struct py_call call;

	if (py_begin(&call, NULL) || borrow_coo(&call, object, false, &coo))
		return py_abort(&call);
	return py_finish(&call, check_indices(shmbuf_coo_check(&coo)), Py_None, NULL);
}

static PyObject *coo_sort(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("sort", 1, 2, coo, stream);
	struct shmbuf_coo coo = { 0 };
	struct py_call call;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all))
		return NULL;
	if (py_begin(&call, arg.stream) || borrow_coo(&call, arg.coo, true, &coo))
		return py_abort(&call);
	PY_RUN(&call, err = shmbuf_coo_sort(&coo, call.stream));
	return py_finish(&call, check_indices(err), Py_None, NULL);
}

static PyObject *coo_coalesce(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("coalesce", 1, 3, coo, pool, stream);
	struct shmbuf_coo coo = { 0 }, merged = { 0 };
	struct shmbuf_pool *pool = NULL;
	struct py_call call;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_pool(arg.pool, NULL, &pool))
		return NULL;
	if (py_begin(&call, arg.stream) || py_use_pool(&call, pool) ||
	    borrow_coo(&call, arg.coo, false, &coo))
		return py_abort(&call);
	PY_RUN(&call, err = shmbuf_coo_coalesce(&merged, &coo, pool, call.stream));

	PyObject *indices = check_indices(err) ? NULL : py_result(&call, &merged.indices);
	PyObject *pair =
		indices ? Py_BuildValue("(NN)", indices, py_result(&call, &merged.values)) : NULL;

	shmbuf_coo_release(&merged);
	return py_return(&call, pair);
}

static PyObject *coo_accumulate(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("add_to", 1, 4, coo, dense, scale, stream);
	struct shmbuf_coo coo = { 0 };
	struct shmbuf_tensor dense;
	struct py_call call;
	double scale = 1;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_double(arg.scale, &scale))
		return NULL;
	if (py_begin(&call, arg.stream) || py_output(&call, arg.dense, &dense) ||
	    borrow_coo(&call, arg.coo, false, &coo))
		return py_abort(&call);
	PY_RUN(&call, err = shmbuf_coo_accumulate(&dense, &coo, scale, call.stream));
	return py_finish(&call, check_indices(err), arg.dense, &dense);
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
