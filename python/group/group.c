/* The type shmbuf.Group: its life, and what all its methods do around the library's call. */
#include "python/group/group.h"

#include "ipc/group/binding.h"

#include <shmbuf/cuda.h>

struct method {
	struct py_signature signature;
	group_parser *parse;
	bool is_collective;
	uint8_t places[PY_MAX_PARAMETERS]; /* of its parameters in struct group_arguments */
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
	group_reap(self);
}

void group_end_use(struct py_group *self)
{
	self->users--;
	free_if_unused(self);
}

/* The peers are in this call too, and must hear that this rank's arguments were bad. */
static void decline(struct group_call *this, int err)
{
	PyObject *type, *error, *traceback;

	if (this->self->closed)
		return;
	py_raise(err);
	PyErr_Fetch(&type, &error, &traceback);

	PyObject *text = error ? PyObject_Str(error) : NULL;
	const char *reason = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;

	PyErr_Clear();
	error_record("%s", reason ? reason : "its arguments are bad");
	Py_XDECREF(text);
	PY_UNLOCKED(group_decline(this->self->group, this->timeout));
	if (PyErr_Occurred()) {
		Py_XDECREF(type);
		Py_XDECREF(error);
		Py_XDECREF(traceback);
	} else {
		PyErr_Restore(type, error, traceback);
	}
}

static PyObject *list_outs(struct group_call *this)
{
	PyObject *list = PyList_New(0);

	for (int rank = 0; rank < this->self->size && list; rank++) {
		py_append(&list, py_result(&this->call, &this->outs[rank]));
		this->outs[rank].buffer = NULL;
	}
	return list;
}

PyObject *group_call_finish(struct group_call *this, int result)
{
	PyObject *value = NULL;

	/* A receive may succeed after its wait was interrupted. */
	if (result < 0 || PyErr_Occurred())
		raise_group_error(result);
	else if (this->receives)
		value = PyLong_FromLong(result);
	else if (this->makes_outs)
		value = list_outs(this);
	else
		value = this->result ? Py_NewRef(this->result) : py_result(&this->call, &this->out);
	if (!value && this->makes_out)
		shmbuf_tensor_release(&this->out);
	for (int rank = 0; !value && this->makes_outs && rank < this->self->size; rank++)
		shmbuf_tensor_release(&this->outs[rank]);
	return py_return(&this->call, value);
}

static void place_parameters(struct method *method)
{
#define NAME_OF(name) #name,
	static const char *const names[] = { GROUP_PARAMETERS(NAME_OF) };

	for (int i = 0; i < PY_MAX_PARAMETERS && method->signature.names[i]; i++)
		while (strcmp(names[method->places[i]], method->signature.names[i]) != 0)
			method->places[i]++;
}

static int read_arguments(struct method *method, PY_PARAMETERS, struct group_arguments *out)
{
	PyObject *given[PY_MAX_PARAMETERS];

	if (unlikely(!method->signature.count))
		place_parameters(method);
	if (py_parse(&method->signature, PY_ARGUMENTS, given))
		return PY_RAISED;
	for (int i = 0; i < method->signature.count; i++)
		((PyObject **)out)[method->places[i]] = given[i];
	return 0;
}

/* End the call whether this fails or not. `err` is what reading the arguments gave. */
static int begin(struct group_call *this, struct py_group *self, const struct method *method,
		 const struct group_arguments *arg, int err)
{
	int stream_err = py_begin(&this->call, err ? NULL : arg->stream);

	this->self = self;
	this->timeout = self->timeout;
	this->tag = 0;
	this->parts = this->outs = NULL;
	this->message = NULL;
	this->result = Py_None;
	this->makes_out = this->makes_outs = this->receives = false;
	this->work = NULL;
	if (err || stream_err)
		return PY_RAISED;
	if (self->closed)
		return py_fail(PyExc_ValueError, "the group %R is closed", self->name);
	return py_to_timeout(arg->timeout, &this->timeout) ? PY_RAISED : method->parse(this, arg);
}

/* The library reads these, or the method returns them, after the caller's references have gone. */
static int hold_arguments(struct group_call *this, const struct group_arguments *arg)
{
	PyObject *needed[] = { this->result, arg->codec, arg->key };

	for (size_t i = 0; i < ARRAY_SIZE(needed); i++)
		if (needed[i] && py_hold(&this->call, Py_NewRef(needed[i])))
			return PY_RAISED;
	return 0;
}

static PyObject *call_method(struct method *method, PyObject *object, PY_PARAMETERS)
{
	struct py_group *self = (struct py_group *)object;
	struct group_call blocking, *this = &blocking;
	struct group_arguments arg = { 0 };
	bool is_async = false;
	PyObject *value;

	if (unlikely(self->abandoned))
		group_reap(self);
	self->users++;

	int err = read_arguments(method, PY_ARGUMENTS, &arg) ? PY_RAISED
							     : py_to_bool(arg.async_op, &is_async);
	struct group_call *lasting = is_async ? PyMem_Malloc(sizeof(*this)) : NULL;

	if (is_async && !lasting)
		err = py_discard(PyErr_NoMemory());
	this = lasting ? lasting : this;
	err = begin(this, self, method, &arg, err);
	if (!err && lasting)
		err = hold_arguments(this, &arg);
	if (err && method->is_collective)
		decline(this, err);
	if (!err && lasting) {
		/* A thread's own stream means nothing to another, but the default one follows it.
		 */
		if (this->call.stream == SHMBUF_STREAM_PER_THREAD)
			this->call.stream = this->options.stream = NULL;
		value = group_call_start(this, method->parse == parse_send);
	} else {
		if (!err)
			PY_UNLOCKED(err = this->run(self->group, this));
		value = group_call_finish(this, err);
		PyMem_Free(lasting);
	}
	group_end_use(self);
	return value;
}

#define DEFINE_METHOD(name, is_collective, required, positional, ...)                              \
	static PyObject *call_##name(PyObject *object, PY_PARAMETERS)                              \
	{                                                                                          \
		static struct method method = {                                                    \
			{ #name, required, positional, { __VA_ARGS__, "async_op" } },              \
			parse_##name,                                                              \
			is_collective                                                              \
		};                                                                                 \
                                                                                                   \
		return call_method(&method, object, PY_ARGUMENTS);                                 \
	}

#define COMMON "stream", "timeout"
#define REDUCTION "scale", "wrap", "codec", "key", "residual"

DEFINE_METHOD(all_reduce, true, 1, 2, "tensor", "op", REDUCTION, COMMON)
DEFINE_METHOD(reduce, true, 1, 2, "tensor", "op", "root", "out", REDUCTION, COMMON)
DEFINE_METHOD(broadcast, true, 1, 2, "tensor", "root", COMMON)
DEFINE_METHOD(all_gather, true, 1, 2, "tensor", "out", COMMON)
DEFINE_METHOD(gather, true, 1, 3, "tensor", "root", "out", COMMON)
DEFINE_METHOD(scatter, true, 1, 3, "parts", "root", "out", "splits", COMMON)
DEFINE_METHOD(reduce_scatter, true, 1, 3, "parts", "op", "out", "scale", "wrap", "splits", COMMON)
DEFINE_METHOD(all_to_all, true, 1, 2, "parts", "out", "splits", "out_splits", COMMON)
DEFINE_METHOD(barrier, true, 0, 1, "timeout")
DEFINE_METHOD(send, false, 2, 3, "tensor", "dst", "tag", COMMON)
DEFINE_METHOD(recv, false, 1, 3, "out", "src", "tag", COMMON)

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
	self->closed = true;
	free_if_unused(self);
	Py_XDECREF(self->name);
	py_free(self);
}

static PyObject *represent(PyObject *object)
{
	const struct py_group *self = (struct py_group *)object;

	return PyUnicode_FromFormat("<shmbuf.Group %R, rank %d of %d%s>", self->name, self->rank,
				    self->size, self->closed ? ", closed" : "");
}

#define REDUCTION_TEXT "scale=None, wrap=False, codec=None, key=None, residual=None, "
#define COMMON_TEXT "stream=None, timeout=None, async_op=False)\n--\n\n"

static PyMethodDef methods[] = {
	PY_METHOD(
		"all_reduce", call_all_reduce,
		"all_reduce($self, /, tensor, op='sum', *, " REDUCTION_TEXT COMMON_TEXT
		"Replace `tensor`, or each array of a tree, by the reduction of every rank's, and\n"
		"return it. `op` is 'sum', 'mean', 'prod', 'min', 'max', 'and', 'or' or 'xor'.\n"
		"Without `wrap`, an integer result that does not fit raises OverflowError on "
		"every\n"
		"rank, and changes nothing.\n\n"
		"With a lossy `codec`, what is not sent is added to the next tensor of the same "
		"`key`,\nor kept in `residual`. With neither it is dropped, and sparse codecs are "
		"refused."),
	PY_METHOD("reduce", call_reduce,
		  "reduce($self, /, tensor, op='sum', *, root=0, "
		  "out=None, " REDUCTION_TEXT COMMON_TEXT
		  "all_reduce() for `root` alone, into `out` or in place. The others get None."),
	PY_METHOD(
		"broadcast", call_broadcast,
		"broadcast($self, /, tensor, root=0, *, " COMMON_TEXT
		"Overwrite `tensor`, or each array of a tree, with that of `root`, and return it."),
	PY_METHOD("all_gather", call_all_gather,
		  "all_gather($self, /, tensor, out=None, *, " COMMON_TEXT
		  "Every rank's tensor, stacked along a new first axis. `out` may also have them\n"
		  "joined or flat, or be a list of arrays, whose sizes may differ."),
	PY_METHOD("gather", call_gather,
		  "gather($self, /, tensor, root=0, out=None, *, " COMMON_TEXT
		  "all_gather() for `root` alone. The others get None."),
	PY_METHOD(
		"scatter", call_scatter,
		"scatter($self, /, parts, root=0, out=None, *, splits=None, " COMMON_TEXT
		"Fill `out` with this rank's part of the root's `parts`: a list of arrays, or one\n"
		"that is cut along its first axis, equally or by `splits`."),
	PY_METHOD("reduce_scatter", call_reduce_scatter,
		  "reduce_scatter($self, /, parts, op='sum', out=None, *, scale=None, wrap=False, "
		  "splits=None, " COMMON_TEXT
		  "The reduction of this rank's part of every rank's `parts`, which are as in\n"
		  "scatter()."),
	PY_METHOD(
		"all_to_all", call_all_to_all,
		"all_to_all($self, /, parts, out=None, *, splits=None, "
		"out_splits=None, " COMMON_TEXT
		"Send each rank its part of `parts`, and fill the parts of `out` with what comes\n"
		"from each. Both are as in scatter(). By default, `out` is new and like `parts`."),
	PY_METHOD("barrier", call_barrier,
		  "barrier($self, /, timeout=None, *, async_op=False)\n--\n\n"
		  "Wait until every rank has come here."),
	PY_METHOD("send", call_send,
		  "send($self, /, tensor, dst, tag=0, *, " COMMON_TEXT
		  "Leave a copy for the rank `dst`, without waiting for it to be received."),
	PY_METHOD("recv", call_recv,
		  "recv($self, /, out, src=None, tag=0, *, " COMMON_TEXT
		  "Fill `out` with the next tensor of that tag from `src`, or from any rank, and\n"
		  "return the sender's rank."),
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
	  "missing, make a\nnew group.\n\n"
	  "A timeout blames the ranks that are stopped, hung or absent. It passes\n"
	  "over a late rank that is itself waiting, in this group or another,\n"
	  "unless all the late ones are. A rank also waits while its user has as\n"
	  "many descriptors in flight as `ulimit -n` allows, and the timeout then\n"
	  "says so on every rank.\n\n"
	  "A part and its output have the same dtype and number of elements. For a\n"
	  "tree, the ranks agree on its order, names, shapes and plain values. A\n"
	  "tied tensor is reduced once, and a number is refused, since it cannot be\n"
	  "changed in place." },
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

	return py_add_type(module, &spec) ? py_init_work(module) : PY_RAISED;
}
