/* What the files of shmbuf.Group share. */
#ifndef PYTHON_GROUP_GROUP_H
#define PYTHON_GROUP_GROUP_H

#include "python/native/native.h"

#include <shmbuf/group.h>

struct py_group {
	PyObject ob_base;
	struct shmbuf_group *group; /* NULL once it is closed and no call is using it */
	PyObject *name;
	PyObject *weak_references;
	int rank, size;
	double timeout;
	unsigned users;
	char closed;
	struct group_call *abandoned; /* asynchronous calls whose Work has gone */
};

/* The parameters of all the methods. An argument that a method lacks, or that is None, is NULL. */
/* clang-format off */
#define GROUP_PARAMETERS(X)                                                                        \
	X(tensor) X(parts) X(out) X(op) X(scale) X(wrap) X(codec) X(key) X(residual) X(root)       \
	X(dst) X(src) X(tag) X(splits) X(out_splits) X(stream) X(timeout) X(async_op)
/* clang-format on */

#define DECLARE_ARGUMENT(name) PyObject *name;
struct group_arguments {
	GROUP_PARAMETERS(DECLARE_ARGUMENT)
};

/* One call of a method, with its arguments as the library takes them. */
struct group_call {
	struct py_group *self;
	struct py_call call;
	double timeout;

	/* Makes the library's call, without the GIL. `context` is this struct. */
	int (*run)(struct shmbuf_group *group, void *context);

	int rank; /* the root, the destination or the source */
	int64_t tag;
	struct shmbuf_reduce_options options;
	struct shmbuf_tensor tensor, out, residual;
	struct shmbuf_tensor *parts, *outs; /* one for each rank */
	struct shmbuf_message *message;

	/* The method returns `result`, which `call` holds, or with NULL a new Tensor of `out`. */
	PyObject *result;
	bool makes_out;	 /* `out` is the call's to release, once it is set */
	bool makes_outs; /* the same for `outs`, and the method returns a list of them */
	bool receives;	 /* the method returns the library's result */

	struct shmbuf_work *work;
	struct group_call *next; /* of the abandoned ones */
};

/* ---- calls.c: each sets `run`, and the fields that it reads ---- */

typedef int group_parser(struct group_call *this, const struct group_arguments *arg);

group_parser parse_all_reduce, parse_reduce, parse_broadcast, parse_all_gather, parse_gather,
	parse_scatter, parse_reduce_scatter, parse_all_to_all, parse_barrier, parse_send,
	parse_recv;

/* ---- group.c ---- */

/* End a call that gave `result`, which is negative for a failure, and return the method's value. */
PyObject *group_call_finish(struct group_call *this, int result);

void group_end_use(struct py_group *self);

/* ---- work.c ---- */

int py_init_work(PyObject *module);

/* Takes over a parsed call from PyMem_Malloc(), and returns its Work. A send is made `at_once`. */
PyObject *group_call_start(struct group_call *this, bool at_once);

/* Release the tensors of the abandoned calls that are done. */
void group_reap(struct py_group *self);

#endif
