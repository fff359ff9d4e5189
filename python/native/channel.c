/* Opening and closing channels, and what they say of their peers. */
#include "python/native/channel.h"

#include <stdlib.h>

static PyTypeObject *channel_type;

static struct shmbuf_channel *handle(PyObject *object)
{
	return ((struct py_channel *)object)->channel;
}

struct shmbuf_channel *py_to_channel(PyObject *object)
{
	if (Py_TYPE(object) == channel_type)
		return handle(object);
	py_raise_type("the channel", "a shmbuf.Channel", object);
	return NULL;
}

PyObject *channel_raise(int err)
{
	if (err == -ENOTCONN)
		return py_raise_peer_left();
	if (err != -EOWNERDEAD || PyErr_Occurred())
		return py_raise(err);

	struct shmbuf_peer peer = shmbuf_last_dead_peer();

	return py_raise_with(err, Py_BuildValue("{sksisk}", "peer", peer.id, "pid", peer.pid,
						"undelivered", peer.undelivered));
}

static PyObject *open_channel(PyObject *name, PyObject *pool, PyObject *depth,
			      struct shmbuf_channel_options *options, const double *connect_timeout)
{
	struct py_channel *self = (struct py_channel *)PyType_GenericAlloc(channel_type, 0);
	PyObject *bytes = NULL;
	int64_t messages = 0;

	if (!self)
		return NULL;
	STAILQ_INIT(&self->unfinished);
	self->pool = Py_XNewRef(pool);

	int err = ending_note_open(self);

	if (!err)
		err = py_to_int(depth, "depth", 1, SHMBUF_MAX_DEPTH, &messages);
	if (!err)
		err = py_to_pool(pool, NULL, &options->pool);
	if (!err)
		self->name = py_support("channel_name", "(O)", name);
	if (!err && (!self->name || !PyUnicode_FSConverter(self->name, &bytes)))
		err = PY_RAISED;
	options->depth = messages;

	const char *text = err ? NULL : PyBytes_AsString(bytes);

	if (!err && connect_timeout)
		PY_UNLOCKED(err = shmbuf_channel_connect(text, options, *connect_timeout,
							 &self->channel));
	else if (!err)
		PY_UNLOCKED(err = shmbuf_channel_listen(text, options, &self->channel));
	Py_XDECREF(bytes);
	if (!err)
		return &self->ob_base;
	py_raise(err);
	Py_DECREF(&self->ob_base);
	return NULL;
}

static int parse_uids(struct py_call *call, PyObject *given, struct shmbuf_channel_options *options)
{
	PyObject *numbers = PySequence_Tuple(given);
	uid_t *uids =
		py_hold(call, numbers) ? NULL : py_scratch(call, Py_SIZE(numbers) * sizeof(*uids));
	int64_t uid = 0;

	if (!uids)
		return PY_RAISED;
	for (Py_ssize_t i = 0; i < Py_SIZE(numbers); i++) {
		if (py_to_int(PyTuple_GetItem(numbers, i), "a uid", 0, UINT32_MAX - 1, &uid))
			return PY_RAISED;
		uids[i] = uid;
	}
	options->allow_uids = uids;
	options->allow_uid_count = Py_SIZE(numbers);
	return 0;
}

static PyObject *listen_on(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = { "listen",
						 1,
						 1,
						 { "name", "mode", "depth", "pool", "allow_uids",
						   "stay_open", "peers" } };
	enum {
		NAME,
		MODE,
		DEPTH,
		POOL,
		ALLOW_UIDS,
		STAY_OPEN,
		PEERS,
		COUNT
	};
	struct shmbuf_channel_options options = { 0 };
	PyObject *arg[COUNT], *channel = NULL;
	int mode = SHMBUF_BROADCAST;
	int64_t peers = 0;
	struct py_call call;

	if (py_parse(&signature, PY_ARGUMENTS, arg) ||
	    py_to_choice(arg[MODE], "mode", PY_CHOICES("broadcast", "share", "latest"), &mode) ||
	    py_to_bool(arg[STAY_OPEN], &options.stay_open) ||
	    py_to_int(arg[PEERS], "peers", 1, INT64_MAX, &peers))
		return NULL;
	options.mode = mode;
	options.peers = peers;
	py_begin(&call, NULL);
	if (!arg[ALLOW_UIDS] || !parse_uids(&call, arg[ALLOW_UIDS], &options))
		channel = open_channel(arg[NAME], arg[POOL], arg[DEPTH], &options, NULL);
	py_end(&call, 0);
	return channel;
}

static PyObject *connect_to(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"connect", 1, 1, { "name", "timeout", "depth", "pool" }
	};
	enum {
		NAME,
		TIMEOUT,
		DEPTH,
		POOL,
		COUNT
	};
	struct shmbuf_channel_options options = { 0 };
	double timeout = SHMBUF_FOREVER;
	PyObject *arg[COUNT];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_timeout(arg[TIMEOUT], &timeout))
		return NULL;
	return open_channel(arg[NAME], arg[POOL], arg[DEPTH], &options, &timeout);
}

/* Other threads may be inside calls, so the handle itself lives as long as the object. */
static PyObject *end_stream(PyObject *object, enum ending ending)
{
	struct py_channel *self = (struct py_channel *)object;

	self->closed = true;
	channel_drop_unfinished(self);
	if (ending == ENDING_ABORT)
		PY_UNLOCKED(shmbuf_channel_abort(self->channel));
	else
		PY_UNLOCKED(shmbuf_channel_shutdown(self->channel));
	return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *channel_close(PyObject *object, PY_UNUSED)
{
	return end_stream(object, ending_of_close((struct py_channel *)object));
}

static PyObject *channel_abort(PyObject *object, PY_UNUSED)
{
	return end_stream(object, ENDING_ABORT);
}

static PyObject *channel_exit(PyObject *object, PyObject *arguments)
{
	PyObject *type, *error, *traceback;

	if (!PyArg_UnpackTuple(arguments, "__exit__", 3, 3, &type, &error, &traceback))
		return NULL;
	return end_stream(object, ending_by_exception(error == Py_None ? type : error));
}

static void close_by_status(int status, void *channel)
{
	if (status)
		shmbuf_channel_abort(channel);
	shmbuf_channel_close(channel);
}

static void channel_dealloc(PyObject *object)
{
	struct py_channel *self = (struct py_channel *)object;

	if (self->weak_references)
		PyObject_ClearWeakRefs(object);
	channel_drop_unfinished(self);

	enum ending ending = self->channel && !self->closed ? ending_of_drop() : ENDING_CLOSE;

	/* A channel that is left for the exit keeps its pool. */
	if (ending != ENDING_BY_EXIT_STATUS || on_exit(close_by_status, self->channel)) {
		close_by_status(ending != ENDING_CLOSE, self->channel);
		Py_XDECREF(self->pool);
	}
	Py_XDECREF(self->name);
	py_free(self);
}

static PyObject *channel_wait_peers(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "wait_peers", 0, 2, { "count", "timeout" } };
	double timeout = SHMBUF_FOREVER;
	int64_t count = 1;
	PyObject *arg[2];
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg) ||
	    py_to_int(arg[0], "count", 0, SHMBUF_MAX_PEERS, &count) ||
	    py_to_timeout(arg[1], &timeout))
		return NULL;
	PY_UNLOCKED(err = shmbuf_channel_wait_peers(handle(object), count, timeout));
	return err ? channel_raise(err) : Py_NewRef(Py_None);
}

static PyObject *channel_flush(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "flush", 0, 1, { "timeout" } };
	double timeout = SHMBUF_FOREVER;
	PyObject *arg[1];
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_timeout(arg[0], &timeout))
		return NULL;
	PY_UNLOCKED(err = shmbuf_channel_flush(handle(object), timeout));
	return err ? channel_raise(err) : Py_NewRef(Py_None);
}

static PyObject *channel_peers(PyObject *object, PY_UNUSED)
{
	struct shmbuf_peer *peers = PyMem_Malloc(SHMBUF_MAX_PEERS * sizeof(*peers));
	int count;

	if (!peers)
		return PyErr_NoMemory();
	PY_UNLOCKED(count = shmbuf_channel_peers(handle(object), peers, SHMBUF_MAX_PEERS));

	PyObject *list = count < 0 ? py_raise(count) : PyList_New(0);

	for (int i = 0; list && i < MIN(count, SHMBUF_MAX_PEERS); i++)
		py_append(&list, py_record("Peer", "(kiIk)", peers[i].id, peers[i].pid,
					   peers[i].uid, peers[i].undelivered));
	PyMem_Free(peers);
	return list;
}

static PyObject *channel_fileno(PyObject *object, PY_UNUSED)
{
	int fd = shmbuf_channel_fd(handle(object));

	return fd < 0 ? py_raise(fd) : PyLong_FromLong(fd);
}

static PyObject *channel_prepare_poll(PyObject *object, PY_UNUSED)
{
	int ready = !STAILQ_EMPTY(&((struct py_channel *)object)->unfinished);

	if (!ready)
		ready = shmbuf_channel_prepare_poll(handle(object));
	return ready < 0 ? py_raise(ready) : PyBool_FromLong(ready);
}

static PyObject *asyncio_module;

static PyObject *channel_recv_async(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"recv_async", 0, 1, { "timeout", "decode", "device", "stream", "base" }
	};
	PyObject *arg[5];
	double timeout = SHMBUF_FOREVER;

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_timeout(arg[0], &timeout))
		return NULL;
	return py_call_python("shmbuf._asyncio", &asyncio_module, "receive", "(OdOOOO)", object,
			      timeout, py_or_none(arg[1]), py_or_none(arg[2]), py_or_none(arg[3]),
			      py_or_none(arg[4]));
}

static PyObject *channel_send_async(PyObject *object, PyObject *arguments, PyObject *keywords)
{
	return py_call_python("shmbuf._asyncio", &asyncio_module, "start_send", "(OOO)", object,
			      arguments, py_or_none(keywords));
}

static PyObject *channel_send_fileno(PyObject *object, PY_UNUSED)
{
	int fd = shmbuf_channel_send_fd(handle(object));

	return fd < 0 ? py_raise(fd) : PyLong_FromLong(fd);
}

static PyObject *channel_clear_send_fileno(PyObject *object, PY_UNUSED)
{
	shmbuf_channel_clear_send_fd(handle(object));
	Py_RETURN_NONE;
}

static PyObject *channel_anext(PyObject *object)
{
	return py_call_python("shmbuf._asyncio", &asyncio_module, "next_message", "(O)", object);
}

static PyObject *channel_pool(PyObject *object, void *Py_UNUSED(closure))
{
	struct shmbuf_pool *pool;
	int err = shmbuf_channel_pool(handle(object), &pool);

	return err ? py_raise(err) : py_from_pool(pool, object);
}

static PyObject *channel_backend(PyObject *object, void *Py_UNUSED(closure))
{
	return PyUnicode_FromString(shmbuf_channel_backend(handle(object)));
}

static PyObject *channel_repr(PyObject *object)
{
	const struct py_channel *self = (struct py_channel *)object;

	return PyUnicode_FromFormat("<shmbuf.Channel %R%s>", self->name,
				    self->closed ? ", closed" : "");
}

static PyMethodDef functions[] = {
	PY_METHOD("listen", listen_on,
		  "listen(name, *, mode='broadcast', depth=None, pool=None, allow_uids=None, "
		  "stay_open=False, peers=None)\n--\n\n"
		  "A channel that any number of peers connect to. A name with a '/' is a socket "
		  "path.\n\nA send goes to every peer ('broadcast'), to the first that is free "
		  "('share'), "
		  "or replaces what\nthey have not read ('latest'). With `stay_open`, the stream "
		  "goes on when all have closed.\nWith `peers`, it ends only when at least that "
		  "many have come, and all have gone.\n\n"
		  "A peer that died counts towards `peers`, and any beyond that number are\n"
		  "served too. `peers` and `stay_open` exclude each other."),
	PY_METHOD("connect", connect_to,
		  "connect(name, *, timeout=None, depth=None, pool=None)\n--\n\n"
		  "A channel to the listener on `name`. Waits for that to appear."),
	{ NULL },
};

#define SEND_SIGNATURE                                                                             \
	"($self, /, tensors=None, *, meta=None, codec=None, base=None, to=None, copy=False, "      \
	"keep=False, stream=None, timeout=None)\n--\n\n"
#define RECV_SIGNATURE                                                                             \
	"($self, /, timeout=None, *, decode=True, base=None, device=None, stream=None)\n--\n\n"

static PyMethodDef methods[] = {
	PY_METHOD("send", channel_send,
		  "send" SEND_SIGNATURE "Send an array, or nested dicts, lists and tuples.\n\n"
		  "A pool's tensor is handed over and spent, unless `copy` sends a snapshot or "
		  "`keep`\nshares it. Anything else is copied once. After an error, nothing was "
		  "sent.\n\n"
		  "A lone array is named 'tensor'."),
	{ "send_async", (PyCFunction)(void (*)(void))channel_send_async,
	  METH_VARARGS | METH_KEYWORDS,
	  "send_async" SEND_SIGNATURE "send() for asyncio. If it is cancelled, nothing was sent." },
	{ "send_fileno", channel_send_fileno, METH_NOARGS,
	  "send_fileno($self, /)\n--\n\nFor event loops: readable when a send that timed out at "
	  "once is worth repeating." },
	{ "clear_send_fileno", channel_clear_send_fileno, METH_NOARGS,
	  "clear_send_fileno($self, /)\n--\n\nCall when send_fileno() is readable, before "
	  "repeating the sends." },
	PY_METHOD("recv", channel_recv,
		  "recv" RECV_SIGNATURE "The next message of any peer.\n\n"
		  "Raises TimeoutError, EOFError once every peer has closed, or PeerDied once for "
		  "each\ndeath. The channel goes on working after each."),
	PY_METHOD("recv_async", channel_recv_async,
		  "recv_async" RECV_SIGNATURE "recv() for asyncio. Cancelling it loses nothing."),
	PY_METHOD("wait_peers", channel_wait_peers,
		  "wait_peers($self, /, count=1, timeout=None)\n--\n\n"
		  "Wait until there are that many peers."),
	PY_METHOD("flush", channel_flush,
		  "flush($self, /, timeout=None)\n--\n\n"
		  "Wait until every peer has taken what was sent to it."),
	{ "peers", channel_peers, METH_NOARGS, "peers($self, /)\n--\n\nWho is connected now." },
	{ "fileno", channel_fileno, METH_NOARGS,
	  "fileno($self, /)\n--\n\nA descriptor for event loops; see prepare_poll()." },
	{ "prepare_poll", channel_prepare_poll, METH_NOARGS,
	  "prepare_poll($self, /)\n--\n\n"
	  "True if recv() has something to report now; False if it is safe to wait on fileno()." },
	{ "close", channel_close, METH_NOARGS,
	  "close($self, /)\n--\n\nEnd the stream. Peers get what was sent, and then the end.\n\n"
	  "While an exception passes through, as in a `finally` clause, it aborts instead." },
	{ "abort", channel_abort, METH_NOARGS,
	  "abort($self, /)\n--\n\n"
	  "End the stream as failed. Peers get what was sent, and then PeerDied." },
	{ "__enter__", py_enter, METH_NOARGS },
	{ "__exit__", channel_exit, METH_VARARGS },
	{ NULL },
};

static PyMemberDef members[] = {
	{ "name", T_OBJECT, offsetof(struct py_channel, name), READONLY, "Its name or path." },
	{ "closed", T_BOOL, offsetof(struct py_channel, closed), READONLY,
	  "Whether it was closed or aborted." },
	{ "__weaklistoffset__", T_PYSSIZET, offsetof(struct py_channel, weak_references),
	  READONLY },
	{ NULL },
};

static PyGetSetDef attributes[] = {
	{ "pool", channel_pool, NULL, "The pool whose host tensors it sends without a copy." },
	{ "backend", channel_backend, NULL, "How it waits: 'io_uring' or 'poll'." },
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc, "One end of a channel, from listen() or connect(). Iterate over it to receive "
		     "until every peer has closed.\n\n"
		     "Its peers get PeerDied, and not the end, if an exception leaves its\n"
		     "`with` block, even a cancellation or GeneratorExit. So they do if a\n"
		     "`finally`, an __exit__, or an `except` that always raises again closes\n"
		     "it while an exception passes, or if it is open when the process exits\n"
		     "with an exception or another status than 0.\n\n"
		     "A dropped channel ends only when Python frees it, which a stored\n"
		     "exception, such as a Future's, delays. It then counts as failed only if\n"
		     "the traceback shows that its function raised. So it looks finished if\n"
		     "the exception is still stored at exit, is that of a task that nobody\n"
		     "awaits, or is stored and has a cause. Where the linker has merged\n"
		     "SystemExit's deallocator with NameError's, as in conda-forge's builds,\n"
		     "so does a NameError in a thread or under a handler." },
	{ Py_tp_dealloc, channel_dealloc },
	{ Py_tp_repr, channel_repr },
	{ Py_tp_iter, PyObject_SelfIter },
	{ Py_tp_iternext, channel_next },
	{ Py_am_aiter, PyObject_SelfIter },
	{ Py_am_anext, channel_anext },
	{ Py_tp_methods, methods },
	{ Py_tp_members, members },
	{ Py_tp_getset, attributes },
	{ 0 },
};

int py_init_channel(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.Channel", sizeof(struct py_channel), 0,
				    Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
				    slots };

	channel_type = py_add_type(module, &spec);
	return channel_type ? PyModule_AddFunctions(module, functions) : PY_RAISED;
}
