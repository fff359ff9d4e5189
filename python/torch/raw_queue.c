/* RawQueue: the library's queue, carrying parcels. It closes when the object goes. */
#include "ipc/queue/queue.h"
#include "python/torch/parcel.h"

struct raw_queue {
	PyObject ob_base;
	struct queue *queue;
};

static struct queue *queue_of(PyObject *self)
{
	return ((struct raw_queue *)self)->queue;
}

static void raw_queue_dealloc(PyObject *self)
{
	queue_close(queue_of(self));
	py_free(self);
}

static PyObject *wrap(PyTypeObject *type, struct queue *queue)
{
	struct raw_queue *self = (struct raw_queue *)PyType_GenericAlloc(type, 0);

	if (self)
		self->queue = queue;
	else
		queue_close(queue);
	return (PyObject *)self;
}

static PyObject *raw_queue_new(PyTypeObject *type, PyObject *arguments,
			       PyObject *Py_UNUSED(keywords))
{
	unsigned long long budget = 0, cache_limit = 0;
	struct queue *queue;
	int max_items;

	if (!PyArg_ParseTuple(arguments, "i|KK", &max_items, &budget, &cache_limit))
		return NULL;

	int err = queue_create(&(struct queue_options){ MAX(max_items, 0), budget, cache_limit },
			       &queue);

	return err ? py_raise(err) : wrap(type, queue);
}

static PyObject *attach(PyObject *type, PyObject *descriptor)
{
	int fd = PyObject_AsFileDescriptor(descriptor);
	struct queue *queue;

	if (fd < 0)
		return NULL;

	int err = queue_attach(fd, &queue);

	return err ? py_raise(err) : wrap((PyTypeObject *)type, queue);
}

/* A small put or get that need not wait keeps the GIL: a busy thread would hold it for 5 ms. */
static PyObject *put(PyObject *self, PyObject *arguments)
{
	const struct shmbuf_message *message;
	PyObject *parcel;
	double timeout;
	int err = -ETIMEDOUT;

	if (!PyArg_ParseTuple(arguments, "Od", &parcel, &timeout) ||
	    !(message = parcel_message(parcel)))
		return NULL;
	if (!message->count && message->meta_size < PY_SMALL_WORK)
		err = queue_put(queue_of(self), message, 0);
	if (err == -ETIMEDOUT)
		PY_UNLOCKED(err = queue_put(queue_of(self), message, timeout));
	if (err && err != -ETIMEDOUT)
		return py_raise(err);
	return PyBool_FromLong(!err);
}

static PyObject *get(PyObject *self, PyObject *arguments)
{
	struct shmbuf_message message;
	double timeout;
	int copy = false;

	if (!PyArg_ParseTuple(arguments, "d|p", &timeout, &copy))
		return NULL;

	int err = queue_get(queue_of(self), &message, 0);

	if (err == -ETIMEDOUT)
		PY_UNLOCKED(err = queue_get(queue_of(self), &message, timeout));
	if (err)
		return err == -ETIMEDOUT ? Py_NewRef(Py_None) : py_raise(err);

	PyObject *parts = parcel_unpack(&message, copy);

	shmbuf_message_release(&message);
	return parts;
}

static PyObject *has_room(PyObject *self, PyObject *arguments)
{
	double timeout;

	if (!PyArg_ParseTuple(arguments, "d", &timeout))
		return NULL;

	int err = queue_find_room(queue_of(self), 0);

	if (err == -ETIMEDOUT)
		PY_UNLOCKED(err = queue_find_room(queue_of(self), timeout));
	return err && err != -ETIMEDOUT ? py_raise(err) : PyBool_FromLong(!err);
}

static PyObject *length(PyObject *self, PY_UNUSED)
{
	int result = queue_length(queue_of(self));

	return result < 0 ? py_raise(result) : PyLong_FromLong(result);
}

static PyObject *await_change(PyObject *self, PyObject *for_room)
{
	struct queue_summary summary;
	bool room = for_room == Py_True;
	int err;

	PY_UNLOCKED(err = (room ? queue_await_room : queue_await_item)(queue_of(self)));
	if (err != -EOWNERDEAD || (err = queue_describe(queue_fd(queue_of(self)), &summary)))
		return py_none_or_raise(err);
	return PyLong_FromLong(room ? summary.last_consumer : summary.last_producer);
}

static PyObject *descriptor(PyObject *self, PY_UNUSED)
{
	return PyLong_FromLong(queue_fd(queue_of(self)));
}

static PyMethodDef methods[] = {
	{ "attach", attach, METH_O | METH_CLASS },
	{ "put", put, METH_VARARGS },
	{ "get", get, METH_VARARGS },
	{ "has_room", has_room, METH_VARARGS },
	{ "length", length, METH_NOARGS },
	{ "await_change", await_change, METH_O },
	{ "fileno", descriptor, METH_NOARGS },
	{ NULL },
};

int raw_queue_init(PyObject *module)
{
	static PyType_Slot slots[] = {
		{ Py_tp_new, raw_queue_new },
		{ Py_tp_dealloc, raw_queue_dealloc },
		{ Py_tp_methods, methods },
		{ 0 },
	};
	static PyType_Spec spec = { "shmbuf.torch._native.RawQueue", sizeof(struct raw_queue), 0,
				    Py_TPFLAGS_DEFAULT, slots };

	return py_add_type(module, &spec) ? 0 : PY_RAISED;
}
