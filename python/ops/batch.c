/* The Batch type. */
#include "python/native/tensor/methods.h"
#include "python/ops/ops.h"

struct py_batch {
	PyObject ob_base;
	struct shmbuf_batch *batch;

	/* Lists of the Tensors that each run checks: those of a GPU, of a pool, or of PyTorch. */
	PyObject *inputs, *outputs;
	Py_ssize_t length;
	uint64_t bytes;
	bool busy;
};

static PyObject *batch_new(PyTypeObject *type, PyObject *tuple, PyObject *keywords)
{
	if (!PyArg_ParseTupleAndKeywords(tuple, keywords, ":Batch", (char *[]){ NULL }))
		return NULL;

	struct py_batch *self = (struct py_batch *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;
	self->inputs = PyList_New(0);
	self->outputs = PyList_New(0);
	if (!self->inputs || !self->outputs || py_check(shmbuf_batch_create(&self->batch)))
		Py_CLEAR(self);
	return (PyObject *)self;
}

static void batch_dealloc(PyObject *object)
{
	struct py_batch *self = (struct py_batch *)object;

	shmbuf_batch_destroy(self->batch);
	Py_XDECREF(self->inputs);
	Py_XDECREF(self->outputs);
	py_free(self);
}

static int enter(struct py_batch *self)
{
	if (self->busy)
		return py_fail(PyExc_RuntimeError, "the batch is in use by another call");
	self->busy = true;
	return 0;
}

static int track(PyObject *list, PyObject *object)
{
	const struct shmbuf_tensor *tensor = tensor_of(object);
	bool in_pool = tensor->buffer && shmbuf_buffer_pool(tensor->buffer);

	if (tensor->device == SHMBUF_CPU && !in_pool && !tensor_base(py_as_tensor(object))->source)
		return 0;
	return PyList_Append(list, object) ? PY_RAISED : 0;
}

static PyObject *append_parsed(struct py_batch *self, struct op_arguments *arguments)
{
	PyObject *out = arguments->given[ROLE_OUT];
	struct py_call call;

	if (py_begin(&call, NULL) || op_adopt(arguments, &call, true) ||
	    op_borrow(arguments, &call) ||
	    py_check(shmbuf_batch_add(self->batch, &arguments->call)))
		return py_abort(&call);
	self->length++;
	self->bytes += call.bytes;
	for (int role = 0; role <= ROLE_OUT; role++)
		if (op_is_array(arguments, role) &&
		    track(role == ROLE_OUT ? self->outputs : self->inputs, arguments->given[role]))
			return py_abort(&call);

	PyObject *result = py_finish(&call, 0, out, &arguments->out);

	if (result && !out && track(self->outputs, result))
		Py_CLEAR(result);
	return result;
}

static PyObject *batch_append(PyObject *object, PY_PARAMETERS)
{
	struct py_batch *self = (struct py_batch *)object;
	struct op_arguments arguments;
	int op = nargs ? op_of(args[0]) : py_fail(PyExc_TypeError, "append() needs an operation");

	if (op < 0 || op_parse(&arguments, op, args + 1, nargs - 1, kwnames))
		return NULL;
	if (arguments.given[ROLE_STREAM])
		return PyErr_Format(PyExc_TypeError, "a batch takes its stream in run()");
	if (enter(self))
		return NULL;

	PyObject *result = append_parsed(self, &arguments);

	self->busy = false;
	return result;
}

/* Order GPU work, refuse what a send has handed over, and tell autograd of the writes. */
static int borrow_tracked(struct py_call *call, PyObject *list, bool written)
{
	struct shmbuf_tensor unused;

	for (Py_ssize_t i = 0; i < Py_SIZE(list); i++) {
		PyObject *object = PyList_GetItem(list, i);
		const struct py_tensor *base = tensor_base((struct py_tensor *)object);

		if (base->tensor.device == SHMBUF_CPU && !(base->tensor.flags & SHMBUF_SPENT) &&
		    !(written && base->source))
			continue;
		if ((written ? py_output : py_input)(call, object, &unused))
			return PY_RAISED;
	}
	return 0;
}

static PyObject *batch_run(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("run", 0, 0, stream);
	struct py_batch *self = (struct py_batch *)object;
	struct py_call call;
	int err = PY_RAISED;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || enter(self))
		return NULL;
	if (py_begin(&call, arg.stream) || borrow_tracked(&call, self->outputs, true) ||
	    borrow_tracked(&call, self->inputs, false))
		goto end;
	call.bytes = self->bytes;
	PY_RUN(&call, err = shmbuf_batch_run(self->batch, call.stream));
end:
	self->busy = false;
	return py_finish(&call, err, Py_None, NULL);
}

static Py_ssize_t batch_length(PyObject *object)
{
	return ((struct py_batch *)object)->length;
}

static PyMethodDef methods[] = {
	PY_METHOD("append", batch_append,
		  "append($self, op, /, *inputs, **options)\n--\n\n"
		  "Check and plan a call, and give the output that each run will fill."),
	PY_METHOD("run", batch_run,
		  "run($self, /, *, stream=None)\n--\n\nRun the calls in order, on what their "
		  "tensors hold now."),
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc, "Batch()\n--\n\nCalls that are checked and planned once, and run together any "
		     "number of times." },
	{ Py_tp_new, batch_new },
	{ Py_tp_dealloc, batch_dealloc },
	{ Py_tp_methods, methods },
	{ Py_sq_length, batch_length },
	{ 0 },
};

int op_init_batch(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.ops.Batch", sizeof(struct py_batch), 0,
				    Py_TPFLAGS_IMMUTABLETYPE, slots };

	return py_add_type(module, &spec) ? 0 : PY_RAISED;
}
