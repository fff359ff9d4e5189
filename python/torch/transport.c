/*
 * The module shmbuf.torch._native: a loader's pickled batches over a channel. Its results follow
 * the rule in python/multiprocessing/raw_queue.c.
 */
#include "python/torch/torch.h"

#include <shmbuf/channel.h>
#include <shmbuf/cuda.h>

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

	if (!PyArg_ParseTuple(arguments, "OOOI", &channel_object, &batch, &spill, &worker))
		return NULL;

	struct shmbuf_channel *channel = py_to_channel(channel_object);
	struct shmbuf_message *message = channel ? pickled_batch_message(batch) : NULL;
	struct shmbuf_queue *queue = message ? py_to_queue(spill) : NULL;

	if (!queue)
		return NULL;
	PY_UNLOCKED(err = send_or_spill(channel, message, queue, worker));
	if (!err)
		pickled_batch_sent(batch);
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
	struct shmbuf_message *message = channel ? pickled_batch_append(list) : NULL;

	if (!message)
		return NULL;
	PY_UNLOCKED(err = receive_pinned(channel, message, timeout, ordinal));
	if (err)
		pickled_batch_drop_last(list);
	else if (message->meta_size == sizeof(uint32_t)) /* shorter than any batch's */
		PyList_SetItem(list, PyList_Size(list) - 1,
			       PyLong_FromUnsignedLong(*(const uint32_t *)message->meta));
	if (err && err != -ETIMEDOUT && !has_ended(err))
		return py_raise(err);
	return PyBool_FromLong(!has_ended(err));
}

int py_init_torch(PyObject *Py_UNUSED(module))
{
	static PyMethodDef functions[] = {
		{ "send", send_batch, METH_VARARGS },
		{ "receive", receive, METH_VARARGS },
		{ NULL },
	};
	PyObject *own = PyImport_AddModule("shmbuf.torch._native");

	if (!own || PyModule_AddFunctions(own, functions) || collate_init(own))
		return PY_RAISED;
	return 0;
}
