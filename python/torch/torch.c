/* The module shmbuf.torch._native, and the loader's use of a channel. */
#include "python/torch/parcel.h"

#include <shmbuf/channel.h>
#include <shmbuf/cuda.h>

#include <string.h>

static PyObject *send_message(PyObject *channel_object, struct shmbuf_message *message)
{
	static const struct shmbuf_send_options keep = { .transfer = SHMBUF_KEEP };
	struct shmbuf_channel *channel = py_to_channel(channel_object);
	int err;

	if (!channel || !message)
		return NULL;
	PY_UNLOCKED(err = shmbuf_channel_send(channel, message, &keep, SHMBUF_FOREVER));
	batch_end();
	return py_none_or_raise(err);
}

static PyObject *send_parcel(PY_UNUSED, PyObject *arguments)
{
	PyObject *channel, *parcel;

	if (!PyArg_ParseTuple(arguments, "OO", &channel, &parcel))
		return NULL;
	return send_message(channel, parcel_message(parcel));
}

static PyObject *send_notice(PY_UNUSED, PyObject *arguments)
{
	PyObject *channel;
	uint32_t worker;
	struct shmbuf_message notice = { .meta = &worker, .meta_size = NOTICE_SIZE };

	if (!PyArg_ParseTuple(arguments, "OI", &channel, &worker))
		return NULL;
	return send_message(channel, &notice);
}

/* PyTorch makes a pinned copy of what CUDA declines to register. */
static void try_to_pin(const struct shmbuf_message *message, int device)
{
	for (size_t i = 0; i < message->count; i++)
		shmbuf_tensor_pin(&message->entries[i].tensor, device);
}

static PyObject *receive(PY_UNUSED, PyObject *arguments)
{
	struct shmbuf_message message;
	struct shmbuf_channel *channel;
	PyObject *channel_object, *result;
	double timeout;
	int ordinal, err;

	if (!PyArg_ParseTuple(arguments, "Odi", &channel_object, &timeout, &ordinal) ||
	    !(channel = py_to_channel(channel_object)))
		return NULL;
	PY_UNLOCKED(err = shmbuf_channel_recv(channel, &message, timeout));
	if (err)
		return py_raise(err);
	if (ordinal >= 0)
		PY_UNLOCKED(try_to_pin(&message, SHMBUF_CUDA(ordinal)));
	if (message.meta_size == NOTICE_SIZE) {
		uint32_t worker;

		memcpy(&worker, message.meta, NOTICE_SIZE);
		result = PyLong_FromUnsignedLong(worker);
	} else {
		result = parcel_unpack(&message, false);
	}
	shmbuf_message_release(&message);
	return result;
}

static PyMethodDef functions[] = {
	{ "send_parcel", send_parcel, METH_VARARGS },
	{ "send_notice", send_notice, METH_VARARGS },
	{ "receive", receive, METH_VARARGS },
	{ NULL },
};

int py_init_torch(PyObject *module __attribute__((unused)))
{
	PyObject *own = PyImport_AddModule("shmbuf.torch._native");

	if (!own || PyModule_AddFunctions(own, functions) || pack_init(own) || batch_init(own) ||
	    raw_queue_init(own))
		return PY_RAISED;
	return 0;
}
