/* shmbuf.accumulate(). */
#include "python/native/native.h"

#include "shmbuf/tensor/tensor.h"

#include <shmbuf/accumulate.h>

#define INLINE_INPUTS 8

static PyObject *add_arrays(struct py_call *call, PyObject *arrays, PyObject *given_out,
			    struct shmbuf_accumulate_options *options)
{
	struct shmbuf_tensor few[INLINE_INPUTS], out;
	size_t count = Py_SIZE(arrays);
	struct shmbuf_tensor *inputs =
		count <= INLINE_INPUTS ? few : py_scratch(call, count * sizeof(*inputs));
	int err;

	if (!inputs || py_output(call, given_out, &out) ||
	    py_check_out(&out, options->dtype, options->pool))
		return py_abort(call);
	for (size_t i = 0; i < count; i++)
		if ((options->write_back ? py_output : py_input)(call, PyTuple_GetItem(arrays, i),
								 &inputs[i]))
			return py_abort(call);
	options->stream = call->stream;
	PY_RUN(call, err = shmbuf_accumulate(&out, inputs, count, options));
	return py_finish(call, err, given_out, &out);
}

static int gather_trees(struct py_call *call, PyObject *trees, bool written,
			struct shmbuf_message *messages)
{
	struct py_outgoing *each = py_scratch(call, Py_SIZE(trees) * sizeof(*each));

	for (Py_ssize_t i = 0; each && i < Py_SIZE(trees); i++) {
		PyObject *tree = PyTuple_GetItem(trees, i);

		if (written ? py_output_message(call, tree, &each[i])
			    : py_input_message(call, tree, NULL, &each[i]))
			return PY_RAISED;
		messages[i] = each[i].message;
	}
	return each ? 0 : PY_RAISED;
}

static PyObject *add_trees(struct py_call *call, PyObject *trees, PyObject *given_out,
			   struct shmbuf_accumulate_options *options)
{
	struct shmbuf_message *inputs = py_scratch(call, Py_SIZE(trees) * sizeof(*inputs));
	struct py_outgoing out = { 0 };
	int err;

	if (!inputs || (given_out && py_output_message(call, given_out, &out)))
		return py_abort(call);
	for (size_t i = 0; i < out.message.count; i++)
		if (py_check_out(&out.message.entries[i].tensor, options->dtype, options->pool))
			return py_abort(call);
	if (gather_trees(call, trees, options->write_back, inputs))
		return py_abort(call);
	options->stream = call->stream;
	PY_RUN(call,
	       err = shmbuf_message_accumulate(&out.message, inputs, Py_SIZE(trees), options));
	if (given_out)
		return py_finish(call, err, given_out, NULL);
	return py_is_message(PyTuple_GetItem(trees, 0)) ? py_finish_message(call, err, &out.message)
							: py_finish_tree(call, err, &out.message);
}

static PyObject *accumulate(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("accumulate", 1, 3, inputs, out, op, scale, add, mean_of, write_back, dtype,
		     device, pool, stream);
	struct shmbuf_accumulate_options options = { .keep_layout = true };
	int op = SHMBUF_SUM;
	struct py_call call;
	int64_t mean_of = 0;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    py_to_choice(arg.op, "op", PY_CHOICES("sum", "mean"), &op) ||
	    py_to_double(arg.scale, &options.scale) || py_to_bool(arg.add, &options.add) ||
	    py_to_int(arg.mean_of, "mean_of", 1, INT64_MAX, &mean_of) ||
	    py_to_bool(arg.write_back, &options.write_back) ||
	    py_to_dtype(arg.dtype, &options.dtype) ||
	    py_to_pool(arg.pool, arg.device, &options.pool))
		return NULL;
	if (PyDict_Check(arg.inputs) || py_is_message(arg.inputs))
		return PyErr_Format(
			PyExc_TypeError,
			"inputs is a list of arrays or of trees; for one tree, pass [tree]");
	options.op = op;
	options.has_scale = arg.scale;
	options.mean_of = mean_of;
	if (py_begin(&call, arg.stream) || py_use_pool(&call, options.pool))
		return py_abort(&call);

	PyObject *inputs = PySequence_Tuple(arg.inputs);

	if (py_hold(&call, inputs))
		return py_abort(&call);

	int are_trees = Py_SIZE(inputs) ? py_is_tree(PyTuple_GetItem(inputs, 0)) : 0;

	if (are_trees < 0)
		return py_abort(&call);
	return (are_trees ? add_trees : add_arrays)(&call, inputs, arg.out, &options);
}

static PyMethodDef functions[] = {
	PY_METHOD(
		"accumulate", accumulate,
		"accumulate(inputs, out=None, op='sum', *, scale=None, add=False, mean_of=None, "
		"write_back=False, dtype=None, device=None, pool=None, stream=None)\n--\n\n"
		"scale * (x1 + ... + xk) in one pass, over raw or encoded inputs on any devices."
		"\n\nop='mean' divides by `mean_of`, else by k. `add` adds the result to `out`, and"
		"\n`write_back` also stores it in every input. Trees and messages are added tensor"
		"\nby tensor."),
	{ NULL },
};

int py_init_accumulate(PyObject *module)
{
	return PyModule_AddFunctions(module, functions);
}
