/*
 * The module shmbuf.multiprocessing._native, and its queue of pickled batches.
 *
 * An outcome that the caller expects is a result, never an exception, since catching that would
 * also catch a signal handler's. What is received goes into the caller's list: Python may run a
 * handler as a call returns, and drops the result if that raises.
 */
#include "python/multiprocessing/multiprocessing.h"

#include "ipc/queue/queue_private.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"

#include <poll.h>
#include <signal.h>

struct raw_queue {
	PyObject ob_base;
	struct shmbuf_queue *queue;
	Py_buffer claim;
};

static PyTypeObject *raw_queue_type;

static struct shmbuf_queue *queue_of(PyObject *self)
{
	return ((struct raw_queue *)self)->queue;
}

struct shmbuf_queue *py_to_queue(PyObject *object)
{
	if (Py_TYPE(object) == raw_queue_type)
		return queue_of(object);
	py_raise_type("queue", "a RawQueue", object);
	return NULL;
}

static void raw_queue_dealloc(PyObject *self)
{
	shmbuf_queue_close(queue_of(self));
	PyBuffer_Release(&((struct raw_queue *)self)->claim);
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
	if (!err) {
		self->queue->takes_any_size = true;
		return (PyObject *)self;
	}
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
	if (!err)
		pickled_batch_sent(batch);
	return raise_if_abandoned(self, err, true);
}

static PyObject *requeue(PyObject *self, PyObject *batch)
{
	const struct shmbuf_message *message = pickled_batch_message(batch);
	int err;

	if (!message)
		return NULL;
	PY_UNLOCKED_IF(message->count, err = shmbuf_queue_requeue(queue_of(self), message));
	if (!err)
		pickled_batch_sent(batch);
	return py_none_or_raise(err);
}

static PyObject *get(PyObject *self, PyObject *arguments)
{
	PyObject *list;
	double timeout;

	if (!PyArg_ParseTuple(arguments, "O!d", &PyList_Type, &list, &timeout))
		return NULL;

	struct shmbuf_message *message = pickled_batch_append(list);

	if (!message)
		return NULL;

	int err = shmbuf_queue_get(queue_of(self), message, 0);

	if (err == -ETIMEDOUT && timeout)
		PY_UNLOCKED(err = shmbuf_queue_get(queue_of(self), message, timeout));
	if (err)
		pickled_batch_drop_last(list);
	else if (message->count && queue_is_crowded(queue_of(self)))
		pickled_batch_mark_crowded(PyList_GetItem(list, PyList_Size(list) - 1));
	return done_in_time(err);
}

static PyObject *await_length(PyObject *self, PyObject *arguments)
{
	uint32_t most;
	double timeout;

	if (!PyArg_ParseTuple(arguments, "Id", &most, &timeout))
		return NULL;

	int length = shmbuf_queue_length(queue_of(self)), err = 0;

	if (length < 0 || (uint32_t)length > most)
		PY_UNLOCKED(err = queue_await_length(queue_of(self), most, timeout));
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

static PyObject *taken(PyObject *self, PY_UNUSED)
{
	return PyLong_FromUnsignedLong(queue_of(self)->root->head.link >> 32);
}

static PyObject *record_claims(PyObject *object, PyObject *word)
{
	struct raw_queue *self = (struct raw_queue *)object;

	self->queue->claim = NULL;
	PyBuffer_Release(&self->claim);
	if (PyObject_GetBuffer(word, &self->claim, PyBUF_WRITABLE))
		return NULL;
	if (self->claim.len != sizeof(uint64_t) || (uintptr_t)self->claim.buf % sizeof(uint64_t))
		return py_raise(fail(EINVAL, "a claim needs an aligned word of 8 bytes"));
	self->queue->claim = self->claim.buf;
	self->queue->root->tail.wakes_one = true;
	Py_RETURN_NONE;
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

static PyObject *create_memfd(PY_UNUSED, PyObject *arguments)
{
	uint64_t size;

	if (!PyArg_ParseTuple(arguments, "K", &size))
		return NULL;

	/* Forked children keep it. */
	fork_block();
	int fd = memfd_create_sealed("shmbuf-workers", size);

	fd_disown(fd);
	fork_unblock();
	return fd < 0 ? py_raise(fd) : PyLong_FromLong(fd);
}

static int lifeline = -1;

static void die_if_orphaned(struct progress_task *Py_UNUSED(task))
{
	struct pollfd watched = { lifeline, POLLIN };

	if (poll(&watched, 1, 0) > 0 && watched.revents & POLLHUP)
		kill(getpid(), SIGKILL);
}

/* The progress thread needs no GIL, so this also ends a worker that is deep in C code. */
static PyObject *die_with(PY_UNUSED, PyObject *arguments)
{
	static struct progress_task task;

	if (!PyArg_ParseTuple(arguments, "i", &lifeline))
		return NULL;
	task = (struct progress_task){ die_if_orphaned };
	return py_none_or_raise(progress_add(&task, lifeline));
}

int py_init_multiprocessing(PyObject *Py_UNUSED(module))
{
	static PyMethodDef functions[] = {
		{ "last_error", last_error, METH_NOARGS },
		{ "create_memfd", create_memfd, METH_VARARGS },
		{ "die_with", die_with, METH_VARARGS },
		{ NULL },
	};
	static PyMethodDef methods[] = {
		{ "requeue", requeue, METH_O },
		{ "get", get, METH_VARARGS },
		{ "await_length", await_length, METH_VARARGS },
		{ "wait_as_sole_user", wait_as_sole_user, METH_NOARGS },
		{ "length", length, METH_NOARGS },
		{ "taken", taken, METH_NOARGS },
		{ "record_claims", record_claims, METH_O },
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
	static PyType_Spec spec = { "shmbuf.multiprocessing._native.RawQueue",
				    sizeof(struct raw_queue), 0, Py_TPFLAGS_DEFAULT, slots };
	PyObject *own = PyImport_AddModule("shmbuf.multiprocessing._native");

	if (!own || PyModule_AddFunctions(own, functions) || pickled_batch_init(own) ||
	    mailboxes_init(own) || private_memory_init(own) || lent_tensors_init(own) ||
	    frames_init(own))
		return PY_RAISED;
	raw_queue_type = py_add_type(own, &spec);
	return raw_queue_type ? 0 : PY_RAISED;
}
