/* shmbuf.Group. */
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
struct turn {
	struct py_group *self;
	struct py_call call;
	double timeout;
};

static PyObject *raise_naming_rank(int err)
{
	if ((err != -EOWNERDEAD && err != -ETIMEDOUT) || PyErr_Occurred())
		return py_raise(err);

	struct shmbuf_lost_rank lost = shmbuf_last_lost_rank();

	return py_raise_with(err, Py_BuildValue("{sisisi}", "rank", lost.rank, "peer", lost.rank,
						"pid", lost.pid));
}

static void free_if_unused(struct py_group *self)
{
	struct shmbuf_group *group = self->group;

	if (!self->closed || self->users || !group)
		return;
	self->group = NULL;
	PY_UNLOCKED(shmbuf_group_close(group));
}

/* Call turn_end() whether this fails or not. */
static int turn_begin(struct turn *turn, PyObject *object, PyObject *stream, PyObject *timeout)
{
	struct py_group *self = turn->self = (struct py_group *)object;
	int err = py_begin(&turn->call, stream);

	self->users++;
	turn->timeout = self->timeout;
	if (!err && self->closed)
		return py_fail(PyExc_ValueError, "the group %R is closed", self->name);
	return err ? err : py_to_timeout(timeout, &turn->timeout);
}

/* The peers are in this call too, and must hear that this rank's arguments were bad. */
static int decline_if(struct turn *turn, int err)
{
	PyObject *type, *error, *traceback;

	if (!err || turn->self->closed)
		return err;
	py_raise(err);
	PyErr_Fetch(&type, &error, &traceback);

	PyObject *text = error ? PyObject_Str(error) : NULL;
	const char *reason = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;

	PyErr_Clear();
	error_record("%s", reason ? reason : "its arguments are bad");
	Py_XDECREF(text);
	PY_UNLOCKED(group_decline(turn->self->group, turn->timeout));
	if (PyErr_Occurred()) {
		Py_XDECREF(type);
		Py_XDECREF(error);
		Py_XDECREF(traceback);
	} else {
		PyErr_Restore(type, error, traceback);
	}
	return PY_RAISED;
}

static PyObject *turn_end(struct turn *turn, int err, PyObject *given, struct shmbuf_tensor *made)
{
	if (err)
		raise_naming_rank(err);

	PyObject *result = py_finish(&turn->call, err, given, made);

	turn->self->users--;
	free_if_unused(turn->self);
	return result;
}

/* For a call whose arguments do not even fit its signature. */
static PyObject *decline_unparsed(PyObject *object)
{
	struct turn turn = { (struct py_group *)object };

	py_begin(&turn.call, NULL);
	turn.self->users++;
	turn.timeout = turn.self->timeout;
	return turn_end(&turn, decline_if(&turn, PY_RAISED), NULL, NULL);
}

static int parse_root(const struct turn *turn, PyObject *object, int *root)
{
	int64_t value = 0;
	int err = py_to_int(object, "root", 0, turn->self->size - 1, &value);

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

static int parse_reduction(struct turn *turn, PyObject **arg, struct shmbuf_reduce_options *options,
			   struct shmbuf_tensor *residual)
{
	int op = SHMBUF_SUM, err = py_to_choice(arg[OP], "op", PY_CHOICES("sum", "mean"), &op);

	*options = (struct shmbuf_reduce_options){ .op = op, .has_scale = arg[SCALE] };
	if (err || (err = py_to_double(arg[SCALE], &options->scale)) ||
	    (err = py_to_text(arg[CODEC], "codec", &options->codec)) ||
	    (err = py_to_text(arg[KEY], "key", &options->key)))
		return err;
	if (arg[RESIDUAL])
		err = py_output(&turn->call, arg[RESIDUAL], options->residual = residual);
	options->stream = turn->call.stream;
	return err;
}

static PyObject *all_reduce(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "all_reduce", 1, 2, { REDUCTION_NAMES } };
	struct shmbuf_reduce_options options;
	struct shmbuf_tensor tensor, residual;
	PyObject *arg[REDUCE_PARAMETERS];
	struct turn turn;

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return decline_unparsed(object);

	int err = turn_begin(&turn, object, arg[STREAM], arg[TIMEOUT]);

	if (!err && !(err = py_output(&turn.call, arg[TENSOR], &tensor)))
		err = parse_reduction(&turn, arg, &options, &residual);
	if (!(err = decline_if(&turn, err)))
		PY_UNLOCKED(err = shmbuf_group_all_reduce(turn.self->group, &tensor, &options,
							  turn.timeout));
	return turn_end(&turn, err, arg[TENSOR], NULL);
}

static PyObject *reduce(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"reduce", 1, 2, { REDUCTION_NAMES, "root", "out" }
	};
	struct shmbuf_tensor tensor, out, residual;
	struct shmbuf_reduce_options options;
	PyObject *arg[REDUCE_PARAMETERS];
	struct turn turn;
	int root = 0;

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return decline_unparsed(object);

	int err = turn_begin(&turn, object, arg[STREAM], arg[TIMEOUT]);
	PyObject *result = Py_None;

	if (!err && !(err = parse_root(&turn, arg[ROOT], &root)) && root == turn.self->rank)
		err = py_output(&turn.call, result = arg[OUT] ? arg[OUT] : arg[TENSOR], &out);
	if (!err && !(err = py_input(&turn.call, arg[TENSOR], &tensor)))
		err = parse_reduction(&turn, arg, &options, &residual);
	if (!(err = decline_if(&turn, err)))
		PY_UNLOCKED(err = shmbuf_group_reduce(turn.self->group, &out, &tensor, root,
						      &options, turn.timeout));
	return turn_end(&turn, err, result, NULL);
}

static PyObject *broadcast(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"broadcast", 1, 2, { "tensor", "root", "stream", "timeout" }
	};
	struct shmbuf_tensor tensor;
	struct turn turn;
	PyObject *arg[4];
	int root = 0;

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return decline_unparsed(object);

	int err = turn_begin(&turn, object, arg[2], arg[3]);

	if (!err && !(err = parse_root(&turn, arg[1], &root)))
		err = (root == turn.self->rank ? py_input : py_output)(&turn.call, arg[0], &tensor);
	if (!(err = decline_if(&turn, err)))
		PY_UNLOCKED(err = shmbuf_group_broadcast(turn.self->group, &tensor, root,
							 turn.call.stream, turn.timeout));
	return turn_end(&turn, err, arg[0], NULL);
}

static PyObject *all_gather(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"all_gather", 1, 2, { "tensor", "out", "stream", "timeout" }
	};
	struct shmbuf_tensor tensor, out;
	struct turn turn;
	PyObject *arg[4];

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return decline_unparsed(object);

	int err = turn_begin(&turn, object, arg[2], arg[3]);

	if (!err && !(err = py_input(&turn.call, arg[0], &tensor)))
		err = py_output(&turn.call, arg[1], &out);
	if (!(err = decline_if(&turn, err)))
		PY_UNLOCKED(err = shmbuf_group_all_gather(turn.self->group, &out, &tensor,
							  turn.call.stream, turn.timeout));
	return turn_end(&turn, err, arg[1], &out);
}

static PyObject *barrier(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "barrier", 0, 1, { "timeout" } };
	PyObject *timeout;
	struct turn turn;

	if (py_parse(&signature, PY_ARGUMENTS, &timeout))
		return decline_unparsed(object);

	int err = decline_if(&turn, turn_begin(&turn, object, NULL, timeout));

	if (!err)
		PY_UNLOCKED(err = shmbuf_group_barrier(turn.self->group, turn.timeout));
	return turn_end(&turn, err, Py_None, NULL);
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

	if (err || (err = py_to_int(rank, "rank", 0, size_value - 1, &rank_value)))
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
	raise_naming_rank(err);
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
		"Replace `tensor` by the sum or mean of every rank's, and return it.\n\n"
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
