/* The type shmbuf.Group: its arguments and errors, over <shmbuf/group.h>. */
#include "ipc/group/decline.h"
#include "python/native/native.h"

struct py_group {
	PyObject ob_base;
	struct shmbuf_group *group; /* NULL once it is closed and no call is using it */
	PyObject *name;
	PyObject *weak_references;
	int rank, size;
	double timeout;
	unsigned users;
	char closed;
};

/* One collective call: what every one of them parses, and how it ends. */
struct py_collective {
	struct py_group *self;
	struct py_call call;
	double timeout;
};

static void raise_group_error(int err)
{
	struct shmbuf_lost_rank lost = shmbuf_last_lost_rank();

	if ((err == -EOWNERDEAD || err == -ETIMEDOUT) && !PyErr_Occurred())
		py_raise_with(err, Py_BuildValue("{sisisi}", "rank", lost.rank, "peer", lost.rank,
						 "pid", lost.pid));
	else
		py_raise(err);
}

static void free_if_unused(struct py_group *self)
{
	struct shmbuf_group *group = self->group;

	if (!self->closed || self->users || !group)
		return;
	self->group = NULL;
	PY_UNLOCKED(shmbuf_group_close(group));
}

/* Call end() whether this fails or not. `err` is what parsing the arguments gave. */
static int begin(struct py_collective *collective, PyObject *object, int err,
		 PyObject *const *stream, PyObject *const *timeout)
{
	struct py_group *self = (struct py_group *)object;
	int stream_err = py_begin(&collective->call, err || !stream ? NULL : *stream);

	collective->self = self;
	collective->timeout = self->timeout;
	self->users++;
	if (err || stream_err)
		return err ? err : stream_err;
	if (self->closed)
		return py_fail(PyExc_ValueError, "the group %R is closed", self->name);
	return py_to_timeout(*timeout, &collective->timeout);
}

/* The peers are in this call too, and must hear that this rank's arguments were bad. */
static void decline(struct py_collective *collective, int err)
{
	PyObject *type, *error, *traceback;

	if (collective->self->closed)
		return;
	py_raise(err);
	PyErr_Fetch(&type, &error, &traceback);

	PyObject *text = error ? PyObject_Str(error) : NULL;
	const char *reason = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;

	PyErr_Clear();
	error_record("%s", reason ? reason : "its arguments are bad");
	Py_XDECREF(text);
	PY_UNLOCKED(group_decline(collective->self->group, collective->timeout));
	if (PyErr_Occurred()) {
		Py_XDECREF(type);
		Py_XDECREF(error);
		Py_XDECREF(traceback);
	} else {
		PyErr_Restore(type, error, traceback);
	}
}

static PyObject *end(struct py_collective *collective, int err, PyObject *given,
		     struct shmbuf_tensor *made)
{
	if (err)
		raise_group_error(err);

	PyObject *result = py_finish(&collective->call, err, given, made);

	collective->self->users--;
	free_if_unused(collective->self);
	return result;
}

static int parse_root(const struct py_collective *collective, PyObject *object, int *root)
{
	int64_t value = 0;
	int err = py_to_int(object, "root", 0, collective->self->size - 1, &value);

	*root = (int)value;
	return err;
}

/* The parameters of reduce(). all_reduce() has all but the last two. */
enum {
	TENSOR,
	OP,
	SCALE,
	CODEC,
	KEY,
	RESIDUAL,
	STREAM,
	TIMEOUT,
	ROOT,
	OUT,
	REDUCE_PARAMETERS
};

#define REDUCTION_NAMES "tensor", "op", "scale", "codec", "key", "residual", "stream", "timeout"

/* Call it last, when the operands have decided the stream. */
static int parse_reduction(struct py_call *call, PyObject **arg,
			   struct shmbuf_reduce_options *options, struct shmbuf_tensor *residual)
{
	int op = SHMBUF_SUM, err = py_to_choice(arg[OP], "op", PY_CHOICES("sum", "mean"), &op);

	*options = (struct shmbuf_reduce_options){ .op = op,
						   .has_scale = arg[SCALE],
						   .residual = arg[RESIDUAL] ? residual : NULL };
	if (!err)
		err = py_to_double(arg[SCALE], &options->scale);
	if (!err)
		err = py_to_text(arg[CODEC], "codec", &options->codec);
	if (!err)
		err = py_to_text(arg[KEY], "key", &options->key);
	if (!err && arg[RESIDUAL])
		err = py_output(call, arg[RESIDUAL], residual);
	options->stream = call->stream;
	return err;
}

static PyObject *all_reduce(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "all_reduce", 1, 2, { REDUCTION_NAMES } };
	PyObject *arg[REDUCE_PARAMETERS] = { 0 };
	struct shmbuf_reduce_options options;
	struct shmbuf_tensor tensor, residual;
	struct py_collective this;
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	err = begin(&this, object, err, &arg[STREAM], &arg[TIMEOUT]);
	if (!err)
		err = py_output(&this.call, arg[TENSOR], &tensor);
	if (!err)
		err = parse_reduction(&this.call, arg, &options, &residual);
	if (err)
		decline(&this, err);
	else
		PY_UNLOCKED(err = shmbuf_group_all_reduce(this.self->group, &tensor, &options,
							  this.timeout));
	return end(&this, err, arg[TENSOR], NULL);
}

static PyObject *reduce(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"reduce", 1, 2, { REDUCTION_NAMES, "root", "out" }
	};
	PyObject *arg[REDUCE_PARAMETERS] = { 0 }, *result = Py_None;
	struct shmbuf_tensor tensor, out, residual;
	struct shmbuf_reduce_options options;
	struct py_collective this;
	int root = 0, err = py_parse(&signature, PY_ARGUMENTS, arg);

	err = begin(&this, object, err, &arg[STREAM], &arg[TIMEOUT]);
	if (!err)
		err = parse_root(&this, arg[ROOT], &root);
	if (!err && root == this.self->rank) {
		result = arg[OUT] ? arg[OUT] : arg[TENSOR];
		err = py_output(&this.call, result, &out);
	}
	if (!err)
		err = py_input(&this.call, arg[TENSOR], &tensor);
	if (!err)
		err = parse_reduction(&this.call, arg, &options, &residual);
	if (err)
		decline(&this, err);
	else
		PY_UNLOCKED(err = shmbuf_group_reduce(this.self->group, &out, &tensor, root,
						      &options, this.timeout));
	return end(&this, err, result, NULL);
}

static PyObject *broadcast(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"broadcast", 1, 2, { "tensor", "root", "stream", "timeout" }
	};
	struct py_collective this;
	struct shmbuf_tensor tensor;
	PyObject *arg[4] = { 0 };
	int root = 0, err = py_parse(&signature, PY_ARGUMENTS, arg);

	err = begin(&this, object, err, &arg[2], &arg[3]);
	if (!err)
		err = parse_root(&this, arg[1], &root);
	if (!err)
		err = (root == this.self->rank ? py_input : py_output)(&this.call, arg[0], &tensor);
	if (err)
		decline(&this, err);
	else
		PY_UNLOCKED(err = shmbuf_group_broadcast(this.self->group, &tensor, root,
							 this.call.stream, this.timeout));
	return end(&this, err, arg[0], NULL);
}

static PyObject *all_gather(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"all_gather", 1, 2, { "tensor", "out", "stream", "timeout" }
	};
	struct shmbuf_tensor tensor, out;
	struct py_collective this;
	PyObject *arg[4] = { 0 };
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	err = begin(&this, object, err, &arg[2], &arg[3]);
	if (!err)
		err = py_input(&this.call, arg[0], &tensor);
	if (!err)
		err = py_output(&this.call, arg[1], &out);
	if (err)
		decline(&this, err);
	else
		PY_UNLOCKED(err = shmbuf_group_all_gather(this.self->group, &out, &tensor,
							  this.call.stream, this.timeout));
	return end(&this, err, arg[1], &out);
}

static PyObject *barrier(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "barrier", 0, 1, { "timeout" } };
	struct py_collective this;
	PyObject *timeout;
	int err = py_parse(&signature, PY_ARGUMENTS, &timeout);

	err = begin(&this, object, err, NULL, &timeout);
	if (err)
		decline(&this, err);
	else
		PY_UNLOCKED(err = shmbuf_group_barrier(this.self->group, this.timeout));
	return end(&this, err, Py_None, NULL);
}

static PyObject *close_group(PyObject *object, PyObject *Py_UNUSED(ignored))
{
	struct py_group *self = (struct py_group *)object;

	self->closed = true;
	shmbuf_group_shutdown(self->group);
	free_if_unused(self);
	Py_RETURN_NONE;
}

static int join(struct py_group *self, PyObject *name, PyObject *rank, PyObject *size)
{
	int64_t rank_value, size_value;
	PyObject *bytes;
	int err = py_to_int(size, "size", 1, SHMBUF_MAX_GROUP_SIZE, &size_value);

	if (!err)
		err = py_to_int(rank, "rank", 0, size_value - 1, &rank_value);
	if (err)
		return err;
	if (!PyUnicode_FSDecoder(name, &self->name) || !PyUnicode_FSConverter(self->name, &bytes))
		return PY_RAISED;
	self->rank = (int)rank_value;
	self->size = (int)size_value;

	const char *text = PyBytes_AsString(bytes);

	PY_UNLOCKED(
		err = shmbuf_group_join(text, self->rank, self->size, self->timeout, &self->group));
	Py_DECREF(bytes);
	return err;
}

static PyObject *new_group(PyTypeObject *type, PyObject *tuple, PyObject *keywords)
{
	static struct py_signature signature = {
		"Group", 3, 4, { "name", "rank", "size", "timeout" }
	};
	double timeout = SHMBUF_FOREVER;
	PyObject *arg[4];

	if (py_parse_tuple(&signature, tuple, keywords, arg) || py_to_timeout(arg[3], &timeout))
		return NULL;

	struct py_group *self = (struct py_group *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;
	self->timeout = timeout;

	int err = join(self, arg[0], arg[1], arg[2]);

	if (!err)
		return &self->ob_base;
	raise_group_error(err);
	Py_DECREF(&self->ob_base);
	return NULL;
}

static void free_group(PyObject *object)
{
	struct py_group *self = (struct py_group *)object;

	if (self->weak_references)
		PyObject_ClearWeakRefs(object);
	shmbuf_group_close(self->group);
	Py_XDECREF(self->name);
	py_free(self);
}

static PyObject *represent(PyObject *object)
{
	const struct py_group *self = (struct py_group *)object;

	return PyUnicode_FromFormat("<shmbuf.Group %R, rank %d of %d%s>", self->name, self->rank,
				    self->size, self->closed ? ", closed" : "");
}

#define REDUCTION_SIGNATURE                                                                        \
	"tensor, op='sum', *, scale=None, codec=None, key=None, residual=None, stream=None, "      \
	"timeout=None"

static PyMethodDef methods[] = {
	PY_METHOD(
		"all_reduce", all_reduce,
		"all_reduce($self, /, " REDUCTION_SIGNATURE ")\n--\n\n"
		"Replace `tensor` by the sum or mean of every rank's, and return it. An integer\n"
		"sum that does not fit raises OverflowError on every rank, and changes nothing.\n\n"
		"With a lossy `codec`, what is not sent is added to the next tensor of the same "
		"`key`,\nor kept in `residual`. With neither it is dropped, and sparse codecs are "
		"refused."),
	PY_METHOD("reduce", reduce,
		  "reduce($self, /, " REDUCTION_SIGNATURE ", root=0, out=None)\n--\n\n"
		  "all_reduce() for `root` alone, into `out` or in place. The others get None."),
	PY_METHOD("broadcast", broadcast,
		  "broadcast($self, /, tensor, root=0, *, stream=None, timeout=None)\n--\n\n"
		  "Overwrite `tensor` with that of `root`, and return it."),
	PY_METHOD("all_gather", all_gather,
		  "all_gather($self, /, tensor, out=None, *, stream=None, timeout=None)\n--\n\n"
		  "Every rank's tensor, stacked along a new first axis."),
	PY_METHOD("barrier", barrier,
		  "barrier($self, /, timeout=None)\n--\n\nWait until every rank has come here."),
	{ "close", close_group, METH_NOARGS,
	  "close($self, /)\n--\n\nLeave the group. Ranks that still wait for this one get "
	  "PeerDied." },
	{ "__enter__", py_enter, METH_NOARGS },
	{ "__exit__", close_group, METH_VARARGS },
	{ NULL },
};

static PyMemberDef members[] = {
	{ "name", T_OBJECT, offsetof(struct py_group, name), READONLY, "Its name or path." },
	{ "rank", T_INT, offsetof(struct py_group, rank), READONLY, "This member's number." },
	{ "size", T_INT, offsetof(struct py_group, size), READONLY, "How many ranks there are." },
	{ "closed", T_BOOL, offsetof(struct py_group, closed), READONLY,
	  "Whether close() was called." },
	{ "__weaklistoffset__", T_PYSSIZET, offsetof(struct py_group, weak_references), READONLY },
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc,
	  "Group(name, rank, size, timeout=None)\n--\n\n"
	  "Wait for ranks 0 to size - 1 of one machine, to make collective calls with them.\n\n"
	  "`timeout` is also the default of each call. If ranks disagree on a call, all get "
	  "ValueError\nand may go on. After PeerDied or TimeoutError, whose `rank` says who was "
	  "missing, make a\nnew group." },
	{ Py_tp_new, new_group },
	{ Py_tp_dealloc, free_group },
	{ Py_tp_repr, represent },
	{ Py_tp_methods, methods },
	{ Py_tp_members, members },
	{ 0 },
};

int py_init_group(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.Group", sizeof(struct py_group), 0,
				    Py_TPFLAGS_IMMUTABLETYPE, slots };

	return py_add_type(module, &spec) ? 0 : PY_RAISED;
}
