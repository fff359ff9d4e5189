/* Turning Python's arguments into a call of an operation. */
#include "python/ops/ops.h"

#include "shmbuf/tensor/tensor.h"

static int to_real(PyObject *object, struct shmbuf_operand *out)
{
	out->kind = SHMBUF_KIND_FLOAT;
	return py_to_double(object, &out->real);
}

/* An integer past 64 bits counts as a float. */
static int to_integer(PyObject *object, struct shmbuf_operand *out)
{
	int overflow;

	out->kind = PyBool_Check(object) ? SHMBUF_KIND_BOOL : SHMBUF_KIND_INT;
	out->integer = PyLong_AsLongLongAndOverflow(object, &overflow);
	if (!overflow)
		return 0;
	out->kind = SHMBUF_KIND_UINT;
	out->natural = PyLong_AsUnsignedLongLong(object);
	if (!PyErr_Occurred())
		return 0;
	PyErr_Clear();
	return to_real(object, out);
}

/* Leaves `out` zeroed for an array. */
static int to_number(PyObject *object, bool must_be, struct shmbuf_operand *out)
{
	if (PyFloat_CheckExact(object))
		return to_real(object, out);
	if (PyLong_CheckExact(object) || PyBool_Check(object))
		return to_integer(object, out);
	if (!must_be)
		return 0;
	if (!PyIndex_Check(object) || PyObject_HasAttrString(object, "__len__"))
		return to_real(object, out);

	PyObject *integer = PyNumber_Index(object);
	int err = integer ? to_integer(integer, out) : PY_RAISED;

	Py_XDECREF(integer);
	return err;
}

static int to_axes(PyObject *object, struct op_arguments *arguments)
{
	int64_t axes[SHMBUF_MAX_RANK];

	if (py_to_integers(object, "an axis", INT_MIN, INT_MAX, &arguments->call.axis_count, axes))
		return PY_RAISED;
	for (int i = 0; i < arguments->call.axis_count; i++)
		arguments->axes[i] = (int)axes[i];
	arguments->call.axes = arguments->axes;
	return 0;
}

/* One integer stands for both the height and the width. */
static int to_pair(PyObject *object, const char *what, int64_t least, int64_t out[2])
{
	int64_t numbers[SHMBUF_MAX_RANK];
	int count;

	if (!object)
		return 0;
	if (py_to_integers(object, what, least, INT32_MAX, &count, numbers))
		return PY_RAISED;
	if (count != 2 && (count != 1 || PyTuple_Check(object) || PyList_Check(object)))
		return py_fail(PyExc_ValueError, "%s must be an integer or two, not %R", what,
			       object);
	out[0] = numbers[0];
	out[1] = numbers[count - 1];
	return 0;
}

static int to_window(PyObject *const *given, struct shmbuf_window *window)
{
	PyObject *padding = given[ROLE_PADDING];
	bool counts_padding = true;
	int same = 0;

	*window = (struct shmbuf_window){ 0 };
	if ((padding && PyUnicode_Check(padding)
		     ? py_to_choice(padding, "padding", PY_CHOICES("valid", "same"), &same)
		     : to_pair(padding, "padding", 0, window->padding)) ||
	    to_pair(given[ROLE_KERNEL_SIZE], "kernel_size", 1, window->kernel) ||
	    to_pair(given[ROLE_OUTPUT_SIZE], "output_size", 1, window->image) ||
	    to_pair(given[ROLE_STRIDE], "stride", 1, window->stride) ||
	    to_pair(given[ROLE_DILATION], "dilation", 1, window->dilation) ||
	    py_to_bool(given[ROLE_COUNT_INCLUDE_PAD], &counts_padding) ||
	    py_to_bool(given[ROLE_CHANNELS_LAST], &window->channels_last))
		return PY_RAISED;
	window->same = same;
	window->exclude_padding = !counts_padding;
	return 0;
}

static int take_argument(struct op_arguments *arguments, const struct binding *binding, int role,
			 PyObject *object)
{
	struct shmbuf_op_call *call = &arguments->call;
	int condition = 0, err;

	arguments->given[role] = object;
	switch (role) {
	case 0 ... SHMBUF_OP_INPUTS - 1:
		return to_number(object, role >= binding->numbers_from, &call->in[role]);
	case ROLE_DTYPE:
		return py_to_dtype(object, &call->dtype);
	case ROLE_POOL:
		return py_to_pool(object, NULL, &call->pool);
	case ROLE_AXIS:
		return object == Py_None ? 0 : to_axes(object, arguments);
	case ROLE_KEEPDIMS:
		return py_to_bool(object, &call->keepdims);
	case ROLE_ALL_PAIRS:
		return py_to_bool(object, &call->all_pairs);
	case ROLE_CONDITION:
		err = py_to_choice(object, "the condition",
				   PY_CHOICES("==", "!=", "<", "<=", ">", ">=", "abs<",
					      "abs<=", "abs>", "abs>=", "nan", "inf", "finite"),
				   &condition);
		call->condition = condition;
		return err;
	default:
		return 0;
	}
}

int op_parse(struct op_arguments *arguments, int op, PY_PARAMETERS)
{
	struct binding *binding = &op_bindings[op < SHMBUF_OP_END ? op : 0];
	PyObject *parsed[PY_MAX_PARAMETERS];

	if (py_parse(&binding->signature, PY_ARGUMENTS, parsed))
		return PY_RAISED;
	memset(arguments, 0, offsetof(struct op_arguments, out));
	arguments->call.op = op;
	arguments->call.out = &arguments->out;
	for (int i = 0; i < binding->signature.count; i++)
		if (parsed[i] && take_argument(arguments, binding, binding->roles[i], parsed[i]))
			return PY_RAISED;
	if (!binding->has_window)
		return 0;
	arguments->call.window = &arguments->window;
	return to_window(arguments->given, &arguments->window);
}

bool op_is_array(const struct op_arguments *arguments, int role)
{
	return arguments->given[role] && (role == ROLE_OUT || !arguments->call.in[role].kind);
}

int op_adopt(struct op_arguments *arguments, struct py_call *call, bool repeated)
{
	for (int role = 0; role <= ROLE_OUT; role++) {
		if (!op_is_array(arguments, role))
			continue;

		PyObject *tensor = py_tensor_adopt(arguments->given[role]);

		if (py_hold(call, tensor))
			return PY_RAISED;
		if ((repeated || role == ROLE_OUT) && tensor != arguments->given[role] &&
		    py_as_tensor(tensor)->is_snapshot)
			return py_fail(PyExc_ValueError,
				       "this call must share the array's memory, which its byte "
				       "order, strides or lazy view do not allow");
		arguments->given[role] = tensor;
	}
	return 0;
}

int op_borrow(struct op_arguments *arguments, struct py_call *call)
{
	if (py_output(call, arguments->given[ROLE_OUT], &arguments->out))
		return PY_RAISED;
	if (!arguments->given[ROLE_OUT] && py_use_pool(call, arguments->call.pool))
		return PY_RAISED;
	for (int i = 0; i < SHMBUF_OP_INPUTS; i++) {
		if (!op_is_array(arguments, i))
			continue;
		if (py_input(call, arguments->given[i], &arguments->inputs[i]))
			return PY_RAISED;
		arguments->call.in[i].tensor = &arguments->inputs[i];
	}
	arguments->call.stream = call->stream;
	return 0;
}

/* Small operands that broadcast against each other may still be much work. */
static bool is_long(const struct op_arguments *arguments, const struct py_call *call)
{
	const struct shmbuf_operand *in = arguments->call.in;

	return call->bytes >= PY_SMALL_WORK || call->device != SHMBUF_CPU ||
	       (call->bytes >= 2 * KIB && in[0].tensor && in[1].tensor &&
		(arguments->call.all_pairs || !tensor_same_shape(in[0].tensor, in[1].tensor)) &&
		shmbuf_tensor_count(in[0].tensor) * shmbuf_tensor_count(in[1].tensor) >=
			16 * (int64_t)MIB);
}

PyObject *op_call(int op, PY_PARAMETERS)
{
	struct op_arguments arguments;
	struct py_call call;
	int err;

	if (op_parse(&arguments, op, PY_ARGUMENTS))
		return NULL;

	PyObject *out = arguments.given[ROLE_OUT];

	/* A registered function may keep its Tensors, so those must own their arrays. */
	if (py_begin(&call, arguments.given[ROLE_STREAM]) ||
	    (op >= SHMBUF_OP_END && op_adopt(&arguments, &call, false)) ||
	    op_borrow(&arguments, &call))
		return py_abort(&call);
	PY_RUN_IF_LONG(&call, is_long(&arguments, &call), err = shmbuf_op_run(&arguments.call));
	return py_finish(&call, err, out, &arguments.out);
}
