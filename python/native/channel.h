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
	Py_hash_t earlier_failure; /* identifies an exception that was unwinding when it opened */
	STAILQ_HEAD(, unfinished) unfinished;
};

PyObject *channel_send(PyObject *object, PY_PARAMETERS);
PyObject *channel_recv(PyObject *object, PY_PARAMETERS);
PyObject *channel_next(PyObject *object);
void channel_drop_unfinished(struct py_channel *self);

/* In errors.c. */
PyObject *py_raise_peer_left(void);

/* py_raise(), with the attributes of a PeerDied set. */
PyObject *channel_raise(int err);

enum ending {
	ENDING_CLOSE,
	ENDING_ABORT,
	ENDING_BY_EXIT_STATUS, /* the process is exiting, and its status is not known yet */
};

/* Call before the channel is opened. */
int ending_note_open(struct py_channel *self);

/*
 * How the stream ends for `__exit__` with `error`, which may be None; for close(); and for a drop.
 * If an exception interrupts the second, it leaves that set, and says to abort.
 */
enum ending ending_by_exception(PyObject *error);
enum ending ending_of_close(const struct py_channel *self);
enum ending ending_of_drop(void);

#endif
