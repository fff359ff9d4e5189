/* What the files of the Channel type share. */
#ifndef PYTHON_CHANNEL_H
#define PYTHON_CHANNEL_H

#include "python/native/native.h"

#include <shmbuf/channel.h>

#include <sys/queue.h>

/* A message that was taken from its link, but could not be decoded or moved. */
struct unfinished {
	struct shmbuf_message message;
	STAILQ_ENTRY(unfinished) next;
};

struct py_channel {
	PyObject ob_base;
	struct shmbuf_channel *channel;
	PyObject *name;
	PyObject *pool;
	PyObject *weak_references;
	char closed;
	STAILQ_HEAD(, unfinished) unfinished;
};

PyObject *channel_send(PyObject *object, PY_PARAMETERS);
PyObject *channel_recv(PyObject *object, PY_PARAMETERS);
PyObject *channel_next(PyObject *object);
void channel_drop_unfinished(struct py_channel *self);

/* py_raise(), with the attributes of a PeerDied set. */
PyObject *channel_raise(int err);

#endif
