/* The Batch type. */
#include "python/ops/ops.h"

struct py_batch {
	PyObject ob_base;
	struct shmbuf_batch *batch;

	/* The Tensors that a run must look at: those on a GPU, and those that a send may take. */
	PyObject *watched;
	Py_ssize_t length;
	uint64_t bytes;
	bool busy;
};

static PyObject *batch_new(PyTypeObject *type, PyObject *tuple, PyObject *keywords)
{
	if (!PyArg_ParseTupleAndKeywords(tuple, keywords, ":Batch", (char *[]){ NULL }))
		return NULL;

	struct py_batch *self = (struct py_batch *)PyType_GenericAlloc(type, 0);
	int err = self && (self->watched = PyList_New(0)) ? shmbuf_batch_create(&self->batch)
							  : PY_RAISED;

	if (!err)
		return &self->ob_base;
	Py_XDECREF((PyObject *)self);
	return py_raise(err);
}

static void batch_dealloc(PyObject *object)
{
	struct py_batch *self = (struct py_batch *)object;

	shmbuf_batch_destroy(self->batch);
	Py_XDECREF(self->watched);
	py_free(self);
}

static int enter(struct py_batch *self)
{
	if (self->busy)
		return py_fail(PyExc_RuntimeError, "the batch is in use by another call");
	self->busy = true;
	return 0;
}

static int watch(struct py_batch *self, PyObject *tensor)
{
	const struct shmbuf_tensor *described = &py_as_tensor(tensor)->tensor;

	if (described->device == SHMBUF_CPU &&
	    !(described->buffer && shmbuf_buffer_pool(described->buffer)))
		return 0;
	return PyList_Append(self->watched, tensor) ? PY_RAISED : 0;
}

static PyObject *append_parsed(struct py_batch *self, struct op_arguments *arguments)
{
	PyObject *out = arguments->given[ROLE_OUT], *adopted = PyList_New(0);
	struct py_call call;

	py_begin(&call, NULL);

	int err = py_hold(&call, adopted);

	if (!err && !(err = op_adopt(arguments, adopted)) && !(err = op_borrow(arguments, &call)))
		err = shmbuf_batch_add(self->batch, &arguments->call);
	if (!err) {
		self->length++;
		self->bytes += call.bytes;
	}
	for (Py_ssize_t i = 0; !err && i < PyList_Size(adopted); i++)
		err = watch(self, PyList_GetItem(adopted, i));

	PyObject *result = py_finish(&call, op_raise_as(err, ERANGE, PyExc_OverflowError), out,
				     &arguments->out);

	if (result && !out && watch(self, result))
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

static int borrow_watched(struct py_batch *self, struct py_call *call)
{
	struct shmbuf_tensor unused;
	int err = 0;

	for (Py_ssize_t i = 0; !err && i < Py_SIZE(self->watched); i++) {
		struct py_tensor *tensor = (struct py_tensor *)PyList_GetItem(self->watched, i);

		if (tensor->order || tensor->tensor.flags & SHMBUF_SPENT)
			err = py_input(call, &tensor->ob_base, &unused);
	}
	return err;
}

static PyObject *batch_run(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "run", 0, 0, { "stream" } };
	struct py_batch *self = (struct py_batch *)object;
	struct py_call call;
	PyObject *stream;

	if (py_parse(&signature, PY_ARGUMENTS, &stream) || enter(self))
		return NULL;

	int err = py_begin(&call, stream);

	call.bytes = self->bytes;
	if (!err && !(err = borrow_watched(self, &call)))
		PY_RUN(&call, err = shmbuf_batch_run(self->batch, call.stream));
	self->busy = false;
	return py_none_or_raise(py_end(&call, err));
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
