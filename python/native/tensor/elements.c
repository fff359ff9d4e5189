/* A Tensor's elements, to and from Python's numbers. */
#include "codecs/cast/cast.h"
#include "python/native/tensor/methods.h"

#include <shmbuf/codec.h>
#include <shmbuf/view.h>

union scalar {
	int64_t integer;
	uint64_t natural;
	double parts[2];
	float narrow_parts[2];
};

static bool is_python_complex(enum shmbuf_dtype dtype)
{
	return dtype == SHMBUF_COMPLEX64 || dtype == SHMBUF_COMPLEX128;
}

static int check_has_numbers(enum shmbuf_dtype dtype)
{
	if (shmbuf_dtype_is_computable(dtype) || is_python_complex(dtype))
		return 0;
	return py_fail(PyExc_TypeError,
		       "shmbuf carries %s, but does not convert it to or from numbers; use "
		       "numpy(), torch() or view('uint8')",
		       shmbuf_dtype_name(dtype));
}

static bool is_number(PyObject *object)
{
	return PyLong_Check(object) || PyFloat_Check(object) || PyComplex_Check(object);
}

/* The dtype that holds `number`, on its way into a tensor of `target`. */
static enum shmbuf_dtype store_scalar(PyObject *number, enum shmbuf_dtype target, union scalar *out)
{
	if (is_python_complex(target)) {
		double real = PyComplex_RealAsDouble(number), imag = PyComplex_ImagAsDouble(number);

		*out = target == SHMBUF_COMPLEX64 ? (union scalar){ .narrow_parts = { real, imag } }
						  : (union scalar){ .parts = { real, imag } };
		return target;
	}
	if (!PyLong_Check(number) || shmbuf_dtype_kind(target) == SHMBUF_KIND_FLOAT) {
		out->parts[0] = PyFloat_AsDouble(number);
		return SHMBUF_FLOAT64;
	}
	if (target == SHMBUF_UINT64) {
		out->natural = PyLong_AsUnsignedLongLong(number);
		return target;
	}
	out->integer = PyLong_AsLongLong(number);
	return SHMBUF_INT64;
}

/* The value is cast before it is repeated, so that repeating it is a plain copy. */
static int assign(struct shmbuf_tensor *to, const struct shmbuf_tensor *value, shmbuf_stream stream)
{
	bool one_element = !to->rank && !value->rank && value->codec == SHMBUF_RAW;

	if (one_element && to->device == SHMBUF_CPU && value->device == SHMBUF_CPU &&
	    shmbuf_dtype_is_computable(to->dtype) && shmbuf_dtype_is_computable(value->dtype)) {
		convert_run(to->dtype, to->data, value->dtype, value->data, 1);
		return 0;
	}
	if (tensor_same_shape(to, value))
		return shmbuf_decode(to, value, NULL, stream);

	struct shmbuf_tensor cast = { 0 };
	int err = shmbuf_cast(&cast, value, to->dtype, NULL, stream);

	if (err)
		return err;
	err = shmbuf_tensor_broadcast(&cast, &cast, to->rank, to->shape);
	if (!err)
		err = shmbuf_tensor_copy(to, &cast, stream);
	shmbuf_tensor_release(&cast);
	return err;
}

static int input_value(struct py_call *call, PyObject *value, enum shmbuf_dtype target,
		       union scalar *scalar, struct shmbuf_tensor *out)
{
	if (!value)
		return py_fail(PyExc_TypeError, "a tensor's elements cannot be deleted");
	if (!is_number(value))
		return py_input(call, value, out);
	if (check_has_numbers(target))
		return PY_RAISED;

	enum shmbuf_dtype dtype = store_scalar(value, target, scalar);

	return PyErr_Occurred() ? PY_RAISED
				: py_check(shmbuf_tensor_wrap(out, scalar, dtype, 0, NULL));
}

int tensor_assign(PyObject *object, PyObject *index, PyObject *value)
{
	struct shmbuf_tensor to, from;
	union scalar scalar;
	struct py_call call;
	int err = PY_RAISED;

	if (py_begin(&call, NULL) || py_output(&call, object, &to) || apply_index(&to, index))
		goto end;
	call.bytes = shmbuf_tensor_nbytes(&to);
	if (input_value(&call, value, to.dtype, &scalar, &from))
		goto end;
	PY_RUN(&call, err = assign(&to, &from, call.stream));
end:
	return py_end(&call, err) ? -1 : 0;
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

/* Ends the call. */
static PyObject *to_python(struct py_call *call, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor wide = { 0 };
	struct shmbuf_pool *host;
	int err;

	if (check_has_numbers(tensor->dtype) || py_check(shmbuf_pool_default(NULL, &host)))
		return py_abort(call);
	PY_RUN(call, err = shmbuf_cast(&wide, tensor, widest(tensor->dtype), host, call->stream));

	PyObject *result = py_end(call, err) ? NULL : nest(&wide, 0, 0);

	shmbuf_tensor_release(&wide);
	return result;
}

PyObject *tensor_tolist(PyObject *object, PY_UNUSED)
{
	struct shmbuf_tensor tensor;
	struct py_call call;

	if (py_begin(&call, NULL) || py_input(&call, object, &tensor))
		return py_abort(&call);
	return to_python(&call, &tensor);
}

/* Make `view` its one element at `index` in C order. */
static int select_flat(struct shmbuf_tensor *view, int64_t index)
{
	int64_t count = shmbuf_tensor_count(view), offset = 0;

	if (index < -count || index >= count)
		return py_fail(PyExc_IndexError, "%ld is no index into %ld elements", index, count);
	index += index < 0 ? count : 0;
	for (int axis = view->rank - 1; index; axis--) {
		offset += index % view->shape[axis] * view->strides[axis];
		index /= view->shape[axis];
	}
	view->data = (char *)view->data + offset * (int64_t)shmbuf_dtype_size(view->dtype);
	view->rank = 0;
	return 0;
}

static PyObject *element(PyObject *object, int64_t index)
{
	struct shmbuf_tensor view;
	union scalar scalar;
	struct py_call call;

	if (py_begin(&call, NULL) || py_input(&call, object, &view) || tensor_check_raw(&view) ||
	    select_flat(&view, index))
		return py_abort(&call);
	if (view.device != SHMBUF_CPU || !shmbuf_dtype_is_computable(view.dtype))
		return to_python(&call, &view);

	enum shmbuf_dtype wide = widest(view.dtype);

	if (wide == view.dtype)
		memcpy(&scalar, view.data, shmbuf_dtype_size(wide));
	else
		convert_run(wide, &scalar, view.dtype, view.data, 1);
	view.dtype = wide;
	view.data = &scalar;
	return py_return(&call, number_at(&view, 0));
}

static PyObject *only_element(PyObject *object)
{
	long long count = shmbuf_tensor_count(tensor_of(object));

	if (count != 1)
		return PyErr_Format(
			PyExc_ValueError,
			"a tensor of %lld elements is not one number or truth; use numpy(), "
			"torch() or tolist()",
			count);
	return element(object, 0);
}

PyObject *tensor_item(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("item", 0, 1, index);
	int64_t index = 0;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    py_to_int(arg.index, "index", INT64_MIN, INT64_MAX, &index))
		return NULL;
	return arg.index ? element(object, index) : only_element(object);
}

static PyObject *item_as(PyObject *object, PyObject *(*convert)(PyObject *))
{
	PyObject *item = only_element(object);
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

/* Python's default, identity, would make `t[0] == 1` and `1 in t` false whatever the values. */
PyObject *tensor_compare(PyObject *object, PyObject *other, int op)
{
	bool other_is_tensor = py_as_tensor(other);

	if (object == other || !(other_is_tensor || is_number(other) || PyList_Check(other)))
		Py_RETURN_NOTIMPLEMENTED;

	PyObject *left = only_element(object);
	PyObject *right = !left ? NULL : other_is_tensor ? only_element(other) : Py_NewRef(other);
	PyObject *result = NULL;

	if (right && PyList_Check(right))
		py_raise_type("what a tensor is compared with", "a number or a tensor", right);
	else if (right)
		result = PyObject_RichCompare(left, right, op);
	Py_XDECREF(left);
	Py_XDECREF(right);
	return result;
}

int tensor_truth(PyObject *object)
{
	PyObject *item = only_element(object);
	int truth = item ? PyObject_IsTrue(item) : -1;

	Py_XDECREF(item);
	return truth;
}
