/* Operations that are Python functions. */
#include "python/ops/ops.h"

#include "shmbuf/tensor/tensor.h"

#include <shmbuf/codec.h>
#include <shmbuf/cuda.h>

/* The function's own calls are on the current stream, so the call's is waited for first. */
static PyObject *wrap_operand(const struct shmbuf_tensor *tensor, shmbuf_stream stream)
{
	struct shmbuf_tensor shared;
	int err = tensor->device == SHMBUF_CPU
			  ? 0
			  : shmbuf_cuda_stream_synchronize(tensor->device, stream);

	if (err)
		return py_raise(err);
	shmbuf_tensor_share(&shared, tensor);

	PyObject *object = py_tensor_new(&shared);

	if (object)
		py_as_tensor(object)->sent_as_copy = true;
	return object;
}

static PyObject *from_operand(const struct shmbuf_operand *operand, shmbuf_stream stream)
{
	if (operand->tensor)
		return wrap_operand(operand->tensor, stream);
	switch (operand->kind) {
	case SHMBUF_KIND_BOOL:
		return PyBool_FromLong(operand->integer);
	case SHMBUF_KIND_INT:
		return PyLong_FromLongLong(operand->integer);
	case SHMBUF_KIND_UINT:
		return PyLong_FromUnsignedLongLong(operand->natural);
	case SHMBUF_KIND_FLOAT:
		return PyFloat_FromDouble(operand->real);
	default:
		return Py_NewRef(Py_None);
	}
}

/* The result is copied unless it is the output already, or is a new Tensor that can become it. */
static int take_result(const struct shmbuf_op_call *op, PyObject *result, PyObject *out)
{
	struct py_tensor *own = py_as_tensor(result);
	struct shmbuf_tensor tensor;
	struct py_call call;

	if (result == Py_None && out == Py_None)
		return py_fail(PyExc_TypeError, "%s() was given no output, and returned none",
			       shmbuf_op_name(op->op));
	if (result == Py_None && op->out->device == SHMBUF_CPU)
		return 0;
	if (result == Py_None)
		result = out;

	PyObject *stream = PyLong_FromVoidPtr(op->stream);

	if (!stream)
		return PY_RAISED;

	bool is_fresh = own && Py_REFCNT(result) == 1 && !own->sent_as_copy &&
			own->tensor.codec == SHMBUF_RAW;
	int err = py_begin(&call, stream) ? PY_RAISED : py_input(&call, result, &tensor);

	if (err || result == out)
		goto end;
	if (is_fresh && out == Py_None && !op->pool && !op->dtype && tensor.buffer &&
	    shmbuf_buffer_pool(tensor.buffer))
		shmbuf_tensor_share(op->out, &tensor);
	else
		err = shmbuf_cast(op->out, &tensor, op->dtype ? op->dtype : tensor.dtype, op->pool,
				  op->stream);
end:
	Py_DECREF(stream);
	return py_end(&call, err);
}

static int call_function(const struct shmbuf_op_call *op, PyObject *function)
{
	int count = SHMBUF_OP_INPUTS;

	while (count && !op->in[count - 1].tensor && !op->in[count - 1].kind)
		count--;

	PyObject *inputs = PyTuple_New(count);

	for (int i = 0; inputs && i < count; i++) {
		PyObject *input = from_operand(&op->in[i], op->stream);

		if (!input || PyTuple_SetItem(inputs, i, input))
			Py_CLEAR(inputs);
	}

	PyObject *out = !inputs			   ? NULL
			: tensor_is_unset(op->out) ? Py_NewRef(Py_None)
						   : wrap_operand(op->out, op->stream);
	PyObject *keywords = out ? Py_BuildValue("{sO}", "out", out) : NULL;
	PyObject *result = keywords ? PyObject_Call(function, inputs, keywords) : NULL;
	int err = result ? take_result(op, result, out) : PY_RAISED;

	Py_XDECREF(result);
	Py_XDECREF(keywords);
	Py_XDECREF(out);
	Py_XDECREF(inputs);
	return err;
}

static int run_function(const struct shmbuf_op_call *op, void *function)
{
	PyGILState_STATE state = PyGILState_Ensure();
	int err = call_function(op, function);

	PyGILState_Release(state);
	return err;
}

static PyObject *register_function(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("register", 2, 2, name, function);
	const char *name;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_text(arg.name, "the name", &name))
		return NULL;
	if (!PyCallable_Check(arg.function))
		return py_raise(py_fail_type("the function", "callable", arg.function));

	int op = shmbuf_op_register(name, run_function, arg.function);

	if (op < 0)
		return py_raise(py_check_as(op, EEXIST, PyExc_ValueError));
	Py_INCREF(arg.function);
	Py_RETURN_NONE;
}

int op_init_registered(PyObject *module)
{
	static PyMethodDef functions[] = {
		PY_METHOD("register", register_function,
			  "register(name, function)\n--\n\n"
			  "Add an operation for run() and batches, permanently. It is called as "
			  "function(*inputs, out=out), and either returns its result or fills "
			  "`out`."),
		{ NULL },
	};

	return PyModule_AddFunctions(module, functions);
}
