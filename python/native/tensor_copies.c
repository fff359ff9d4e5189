/* The methods of Tensor that bring its values elsewhere: to other tensors, devices, or Python. */
#include "python/native/interop.h"

#include <shmbuf/codec.h>
#include <shmbuf/cuda.h>

static PyObject *clone(PyObject *object, struct shmbuf_pool *pool, PyObject *stream)
{
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err = py_begin(&call, stream);

	if (!err && !(err = py_use_pool(&call, pool)) && !(err = py_input(&call, object, &tensor)))
		PY_RUN(&call, err = shmbuf_tensor_clone(&out, &tensor, pool, call.stream));

	PyObject *result = py_finish(&call, err, NULL, &out);

	if (result)
		py_as_tensor(result)->sent = py_as_tensor(object)->sent;
	return result;
}

PyObject *tensor_copy(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "copy", 0, 0, { "pool", "stream" } };
	struct shmbuf_pool *pool = NULL;
	PyObject *arg[2];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_pool(arg[0], NULL, &pool))
		return NULL;
	return clone(object, pool, arg[1]);
}

PyObject *tensor_deep_copy(PyObject *object, PY_UNUSED)
{
	return clone(object, NULL, NULL);
}

PyObject *tensor_to(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "to", 0, 1, { "device", "pool", "stream" } };
	const struct shmbuf_tensor *tensor = &((struct py_tensor *)object)->tensor;
	struct shmbuf_pool *pool = NULL;
	PyObject *arg[3];
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = py_to_pool(arg[1], arg[0], &pool)) || (err = shmbuf_tensor_check(tensor)))
		return py_raise(err);
	if (!pool || (arg[1] ? shmbuf_buffer_pool(tensor->buffer) == pool
			     : shmbuf_pool_device(pool) == tensor->device))
		return Py_NewRef(object);
	return clone(object, pool, arg[2]);
}

PyObject *tensor_astype(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "astype", 1, 1, { "dtype", "pool", "stream" } };
	PyObject *arg[3];

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return NULL;
	return py_cast(&(struct py_cast){
		.x = object, .dtype = arg[0], .pool = arg[1], .stream = arg[2] });
}

PyObject *tensor_writable(PyObject *object, PY_UNUSED)
{
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err = py_begin(&call, NULL);

	if (err || (err = py_input(&call, object, &tensor)) ||
	    !(py_as_tensor(object)->tensor.flags & SHMBUF_READ_ONLY))
		return py_finish(&call, err, object, NULL);
	tensor.flags |= SHMBUF_READ_ONLY;
	PY_RUN(&call, err = shmbuf_tensor_writable(&out, &tensor, call.stream));
	return py_finish_alias(&call, err, &out);
}

PyObject *tensor_pin(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "pin", 0, 1, { "device" } };
	struct shmbuf_tensor tensor;
	int device = SHMBUF_CPU;
	struct py_call call;
	PyObject *arg[1];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_device(arg[0], &device))
		return NULL;

	int err = py_begin(&call, NULL);

	if (!err && !(err = py_input(&call, object, &tensor)))
		PY_UNLOCKED(err = shmbuf_tensor_pin(&tensor, device));
	return py_finish(&call, err, object, NULL);
}

PyObject *tensor_acquire(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"acquire", 1, 2, { "device", "access", "stream" }
	};
	int device = SHMBUF_CPU, access = 0;
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	PyObject *arg[3];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_device(arg[0], &device) ||
	    py_to_choice(arg[1], "access", PY_CHOICES("r", "w", "rw"), &access))
		return NULL;

	int err = py_begin(&call, arg[2]);

	if (!err && !(err = py_use_device(&call, device)) &&
	    !(err = py_input(&call, object, &tensor))) {
		tensor.flags = py_as_tensor(object)->tensor.flags;
		PY_UNLOCKED(err = shmbuf_tensor_acquire(&out, &tensor, device,
							SHMBUF_ACCESS_READ + access, call.stream));
	}
	return py_finish_alias(&call, err, &out);
}

/* The dtype whose elements Python's numbers are made from. */
static enum shmbuf_dtype widest(enum shmbuf_dtype dtype)
{
	switch (shmbuf_dtype_kind(dtype)) {
	case SHMBUF_KIND_INT:
		return SHMBUF_INT64;
	case SHMBUF_KIND_UINT:
		return SHMBUF_UINT64;
	case SHMBUF_KIND_FLOAT:
		return SHMBUF_FLOAT64;
	default:
		return dtype;
	}
}

static PyObject *number_at(const struct shmbuf_tensor *wide, int64_t at)
{
	const double *doubles = wide->data;
	const float *floats = wide->data;

	switch (wide->dtype) {
	case SHMBUF_BOOL:
		return PyBool_FromLong(((const uint8_t *)wide->data)[at]);
	case SHMBUF_INT64:
		return PyLong_FromLongLong(((const int64_t *)wide->data)[at]);
	case SHMBUF_UINT64:
		return PyLong_FromUnsignedLongLong(((const uint64_t *)wide->data)[at]);
	case SHMBUF_COMPLEX64:
		return PyComplex_FromDoubles(floats[2 * at], floats[2 * at + 1]);
	case SHMBUF_COMPLEX128:
		return PyComplex_FromDoubles(doubles[2 * at], doubles[2 * at + 1]);
	default:
		return PyFloat_FromDouble(doubles[at]);
	}
}

static PyObject *nest(const struct shmbuf_tensor *wide, int axis, int64_t at)
{
	if (axis == wide->rank)
		return number_at(wide, at);

	PyObject *list = PyList_New(wide->shape[axis]);

	for (int64_t i = 0; list && i < wide->shape[axis]; i++) {
		PyObject *item = nest(wide, axis + 1, at + i * wide->strides[axis]);

		if (!item || PyList_SetItem(list, i, item))
			Py_CLEAR(list);
	}
	return list;
}

static PyObject *to_python(PyObject *object, bool as_lists)
{
	struct shmbuf_tensor tensor, wide = { 0 };
	struct shmbuf_pool *host;
	struct py_call call;
	int err = py_begin(&call, NULL);

	if (!err && !(err = py_input(&call, object, &tensor)) &&
	    !(err = shmbuf_pool_default(NULL, &host)))
		PY_RUN(&call,
		       err = shmbuf_cast(&wide, &tensor, widest(tensor.dtype), host, call.stream));

	PyObject *result = py_end(&call, err) ? NULL : nest(&wide, as_lists ? 0 : wide.rank, 0);

	shmbuf_tensor_release(&wide);
	return result;
}

PyObject *tensor_tolist(PyObject *object, PY_UNUSED)
{
	return to_python(object, true);
}

PyObject *tensor_item(PyObject *object, PY_UNUSED)
{
	long long count = shmbuf_tensor_count(&((struct py_tensor *)object)->tensor);

	if (count != 1)
		return PyErr_Format(PyExc_ValueError,
				    "a tensor of %lld elements is not one number or truth", count);
	return to_python(object, false);
}

static PyObject *item_as(PyObject *object, PyObject *(*convert)(PyObject *))
{
	PyObject *item = tensor_item(object, NULL);
	PyObject *result = item ? convert(item) : NULL;

	Py_XDECREF(item);
	return result;
}

PyObject *tensor_int(PyObject *object)
{
	return item_as(object, PyNumber_Long);
}

PyObject *tensor_float(PyObject *object)
{
	return item_as(object, PyNumber_Float);
}

int tensor_truth(PyObject *object)
{
	PyObject *item = tensor_item(object, NULL);
	int truth = item ? PyObject_IsTrue(item) : -1;

	Py_XDECREF(item);
	return truth;
}
