/* shmbuf.accumulate(). */
#include "python/native/native.h"

#include <shmbuf/accumulate.h>

#define INLINE_INPUTS 8

struct inputs {
	struct shmbuf_tensor *tensors;
	size_t count;
	struct shmbuf_tensor few[INLINE_INPUTS];
};

static int gather_inputs(struct py_call *call, PyObject *given, bool written, struct inputs *out)
{
	PyObject *arrays = PySequence_Tuple(given);

	if (py_hold(call, arrays))
		return PY_RAISED;
	out->count = Py_SIZE(arrays);
	out->tensors = out->count <= INLINE_INPUTS
			       ? out->few
			       : py_scratch(call, out->count * sizeof(*out->tensors));
	if (!out->tensors)
		return PY_RAISED;
	for (size_t i = 0; i < out->count; i++)
		if ((written ? py_output : py_input)(call, PyTuple_GetItem(arrays, i),
						     &out->tensors[i]))
			return PY_RAISED;
	return 0;
}

static PyObject *accumulate(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("accumulate", 1, 3, inputs, out, op, scale, add, mean_of, write_back, dtype,
		     device, pool, stream);
	struct shmbuf_accumulate_options options = { 0 };
	struct shmbuf_tensor out;
	int op = SHMBUF_SUM, err;
	struct inputs inputs;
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
	if (py_begin(&call, arg.stream) || py_use_pool(&call, options.pool) ||
	    py_output(&call, arg.out, &out) || py_check_out(&out, options.dtype, options.pool) ||
	    gather_inputs(&call, arg.inputs, options.write_back, &inputs))
		return py_abort(&call);
	options.op = op;
	options.has_scale = arg.scale;
	options.mean_of = mean_of;
	options.stream = call.stream;
	PY_RUN(&call, err = shmbuf_accumulate(&out, inputs.tensors, inputs.count, &options));
	return py_finish(&call, err, arg.out, &out);
}

static PyMethodDef functions[] = {
	PY_METHOD(
		"accumulate", accumulate,
		"accumulate(inputs, out=None, op='sum', *, scale=None, add=False, mean_of=None, "
		"write_back=False, dtype=None, device=None, pool=None, stream=None)\n--\n\n"
		"scale * (x1 + ... + xk) in one pass, over raw or encoded inputs on any devices."
		"\n\nop='mean' divides by `mean_of`, else by k. `add` adds the result to `out`, and"
		"\n`write_back` also stores it in every input."),
	{ NULL },
};

int py_init_accumulate(PyObject *module)
{
	return PyModule_AddFunctions(module, functions);
}
