/*
 * The module shmbuf.torch._native: pickled batches over a queue or a channel.
 *
 * An outcome that the caller expects is a result, never an exception, since catching that would
 * also catch a signal handler's. What is received goes into the caller's list: Python may run a
 * handler as a call returns, and drops the result if that raises.
 */
#include "python/torch/torch.h"

#include <shmbuf/channel.h>
#include <shmbuf/cuda.h>
#include <shmbuf/queue.h>

struct raw_queue {
	PyObject ob_base;
	struct shmbuf_queue *queue;
};

static PyTypeObject *raw_queue_type;

static struct shmbuf_queue *queue_of(PyObject *self)
{
	return ((struct raw_queue *)self)->queue;
}

static void raw_queue_dealloc(PyObject *self)
{
	shmbuf_queue_close(queue_of(self));
	py_free(self);
}

static PyObject *raw_queue_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
	static char *names[] = { "max_items", "budget", "fd", "gpu_fd", NULL };
	struct shmbuf_queue_options options = { 0 };
	int fd = -1, gpu_fd = INT_MIN;

	if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|IKii", names, &options.max_items,
					 &options.budget, &fd, &gpu_fd))
		return NULL;

	struct raw_queue *self = (struct raw_queue *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;

	int err = fd < 0 ? shmbuf_queue_create(&options, &self->queue)
			 : shmbuf_queue_attach(fd, &self->queue);

	if (!err && gpu_fd != INT_MIN)
		shmbuf_queue_attach_gpu(self->queue, gpu_fd);
	if (!err)
		return (PyObject *)self;
	if (fd >= 0)
		close(fd);
	if (gpu_fd >= 0)
		close(gpu_fd);
	Py_DECREF(self);
	return py_raise(err);
}

static PyObject *done_in_time(int err)
{
	return err && err != -ETIMEDOUT ? py_raise(err) : PyBool_FromLong(!err);
}

/* PeerDied gets the pid of the last consumer, or else producer, unless that is this process. */
static PyObject *raise_if_abandoned(PyObject *self, int err, bool by_consumers)
{
	struct shmbuf_queue_info info;

	if (err != -EOWNERDEAD || shmbuf_queue_describe(shmbuf_queue_fd(queue_of(self)), &info))
		return done_in_time(err);

	pid_t pid = by_consumers ? info.last_consumer : info.last_producer;

	return py_raise_with(err, pid && pid != getpid() ? Py_BuildValue("{si}", "pid", pid)
							 : Py_BuildValue("{sO}", "pid", Py_None));
}

/* A small put or get that need not wait keeps the GIL: a busy thread would hold it for 5 ms. */
static PyObject *put(PyObject *self, PyObject *arguments)
{
	PyObject *batch;
	double timeout;
	int sole_user = false, err = -ETIMEDOUT;

	if (Py_TYPE(self) != raw_queue_type)
		Py_RETURN_NOTIMPLEMENTED;
	if (!PyArg_ParseTuple(arguments, "Od|p", &batch, &timeout, &sole_user))
		return NULL;

	const struct shmbuf_message *message = pickled_batch_message(batch);

	if (!message)
		return NULL;

	struct shmbuf_queue_put_options options = { pickled_batch_stream(batch), sole_user };

	if (!message->count && message->meta_size < PY_SMALL_WORK)
		err = shmbuf_queue_put(queue_of(self), message, 0);
	if (err == -ETIMEDOUT)
		PY_UNLOCKED(
			err = shmbuf_queue_put_with(queue_of(self), message, &options, timeout));
	return raise_if_abandoned(self, err, true);
}

static PyObject *requeue(PyObject *self, PyObject *batch)
{
	const struct shmbuf_message *message = pickled_batch_message(batch);
	int err;

	if (!message)
		return NULL;
	PY_UNLOCKED_IF(message->count, err = shmbuf_queue_requeue(queue_of(self), message));
	return py_none_or_raise(err);
}

/* Append an empty batch to `list`, so that nothing can fail once a message is taken. */
static struct shmbuf_message *append_batch(PyObject *list)
{
	PyObject *batch = pickled_batch_new();
	bool added = batch && !PyList_Append(list, batch);

	Py_XDECREF(batch);
	return added ? pickled_batch_message(batch) : NULL;
}

static void drop_last(PyObject *list)
{
	PyList_SetSlice(list, PyList_Size(list) - 1, PY_SSIZE_T_MAX, NULL);
}

static PyObject *get(PyObject *self, PyObject *arguments)
{
	PyObject *list;
	double timeout;

	if (!PyArg_ParseTuple(arguments, "O!d", &PyList_Type, &list, &timeout))
		return NULL;

	struct shmbuf_message *message = append_batch(list);

	if (!message)
		return NULL;

	int err = shmbuf_queue_get(queue_of(self), message, 0);

	if (err == -ETIMEDOUT && timeout)
		PY_UNLOCKED(err = shmbuf_queue_get(queue_of(self), message, timeout));
	if (err)
		drop_last(list);
	return done_in_time(err);
}

static PyObject *has_room(PyObject *self, PyObject *arguments)
{
	double timeout;

	if (!PyArg_ParseTuple(arguments, "d", &timeout))
		return NULL;

	int err = shmbuf_queue_wait(queue_of(self), SHMBUF_QUEUE_ROOM, false, 0);

	if (err == -ETIMEDOUT)
		PY_UNLOCKED(
			err = shmbuf_queue_wait(queue_of(self), SHMBUF_QUEUE_ROOM, false, timeout));
	return done_in_time(err);
}

static PyObject *wait_as_sole_user(PyObject *self, PY_UNUSED)
{
	int err;

	PY_UNLOCKED(
		err = shmbuf_queue_wait(queue_of(self), SHMBUF_QUEUE_ITEM, true, SHMBUF_FOREVER));
	return raise_if_abandoned(self, err, false);
}

static PyObject *length(PyObject *self, PY_UNUSED)
{
	int result = shmbuf_queue_length(queue_of(self));

	return result < 0 ? py_raise(result) : PyLong_FromLong(result);
}

static PyObject *descriptors(PyObject *self, PY_UNUSED)
{
	return Py_BuildValue("ii", shmbuf_queue_fd(queue_of(self)),
			     shmbuf_queue_gpu_fd(queue_of(self)));
}

static PyObject *last_error(PY_UNUSED, PyObject *Py_UNUSED(arguments))
{
	return py_from_text(shmbuf_last_error());
}

static bool has_ended(int err)
{
	return err == -EPIPE || err == -EOWNERDEAD;
}

/* When the trainer keeps the whole pool, a batch goes by `spill`, and the worker's number here. */
static int send_or_spill(struct shmbuf_channel *channel, struct shmbuf_message *message,
			 struct shmbuf_queue *spill, uint32_t worker)
{
	static const struct shmbuf_send_options keep = { .transfer = SHMBUF_KEEP,
							 .fail_at_budget = true };
	struct shmbuf_message notice = { .meta = &worker, .meta_size = sizeof(worker) };
	int err = shmbuf_channel_send(channel, message, &keep, SHMBUF_FOREVER);

	if (err != -ENOMEM)
		return err;
	err = shmbuf_queue_requeue(spill, message);
	return err ? err : shmbuf_channel_send(channel, &notice, NULL, SHMBUF_FOREVER);
}

static PyObject *send_batch(PY_UNUSED, PyObject *arguments)
{
	PyObject *channel_object, *batch, *spill;
	uint32_t worker;
	int err;

	if (!PyArg_ParseTuple(arguments, "OOO!I", &channel_object, &batch, raw_queue_type, &spill,
			      &worker))
		return NULL;

	struct shmbuf_channel *channel = py_to_channel(channel_object);
	struct shmbuf_message *message = channel ? pickled_batch_message(batch) : NULL;

	if (!message)
		return NULL;
	PY_UNLOCKED(err = send_or_spill(channel, message, queue_of(spill), worker));
	collate_end();
	return err && !has_ended(err) ? py_raise(err) : PyBool_FromLong(!err);
}

/* Pinning may fail: PyTorch makes a pinned copy of what CUDA declines to register. */
static int receive_pinned(struct shmbuf_channel *channel, struct shmbuf_message *message,
			  double timeout, int ordinal)
{
	int err = shmbuf_channel_recv(channel, message, timeout);

	for (size_t i = 0; !err && ordinal >= 0 && i < message->count; i++)
		shmbuf_tensor_pin(&message->entries[i].tensor, SHMBUF_CUDA(ordinal));
	return err;
}

static PyObject *receive(PY_UNUSED, PyObject *arguments)
{
	PyObject *channel_object, *list;
	double timeout;
	int ordinal, err;

	if (!PyArg_ParseTuple(arguments, "OO!di", &channel_object, &PyList_Type, &list, &timeout,
			      &ordinal))
		return NULL;

	struct shmbuf_channel *channel = py_to_channel(channel_object);
	struct shmbuf_message *message = channel ? append_batch(list) : NULL;

	if (!message)
		return NULL;
	PY_UNLOCKED(err = receive_pinned(channel, message, timeout, ordinal));
	if (err)
		drop_last(list);
	else if (message->meta_size == sizeof(uint32_t)) /* shorter than any batch's */
		PyList_SetItem(list, PyList_Size(list) - 1,
			       PyLong_FromUnsignedLong(*(const uint32_t *)message->meta));
	if (err && err != -ETIMEDOUT && !has_ended(err))
		return py_raise(err);
	return PyBool_FromLong(!has_ended(err));
}

int py_init_torch(PyObject *module __attribute__((unused)))
{
	static PyMethodDef functions[] = {
		{ "send", send_batch, METH_VARARGS },
		{ "receive", receive, METH_VARARGS },
		{ "last_error", last_error, METH_NOARGS },
		{ NULL },
	};
	static PyMethodDef methods[] = {
		{ "requeue", requeue, METH_O },
		{ "get", get, METH_VARARGS },
		{ "has_room", has_room, METH_VARARGS },
		{ "wait_as_sole_user", wait_as_sole_user, METH_NOARGS },
		{ "length", length, METH_NOARGS },
		{ "descriptors", descriptors, METH_NOARGS },
		{ NULL },
	};
	static PyType_Slot slots[] = {
		{ Py_tp_new, raw_queue_new },
		{ Py_tp_dealloc, raw_queue_dealloc },
		{ Py_tp_methods, methods },
		{ Py_nb_lshift, put },
		{ 0 },
	};
	static PyType_Spec spec = { "shmbuf.torch._native.RawQueue", sizeof(struct raw_queue), 0,
				    Py_TPFLAGS_DEFAULT, slots };
	PyObject *own = PyImport_AddModule("shmbuf.torch._native");

	if (!own || PyModule_AddFunctions(own, functions) || pickled_batch_init(own) ||
	    collate_init(own) || mailboxes_init(own))
		return PY_RAISED;
	raw_queue_type = py_add_type(own, &spec);
	return raw_queue_type ? 0 : PY_RAISED;
}
