/* What the files of shmbuf._ops share. */
#ifndef PYTHON_OPS_OPS_H
#define PYTHON_OPS_OPS_H

#include "python/native/native.h"

#include <shmbuf/ops.h>

/* What a parameter means. The first are the inputs, by position. */
enum role {
	ROLE_OUT = SHMBUF_OP_INPUTS,
	ROLE_DTYPE,
	ROLE_POOL,
	ROLE_STREAM,
	ROLE_AXIS,
	ROLE_KEEPDIMS,
	ROLE_ALL_PAIRS,
	ROLE_CONDITION,
	ROLE_KERNEL_SIZE,
	ROLE_OUTPUT_SIZE,
	ROLE_STRIDE,
	ROLE_PADDING,
	ROLE_DILATION,
	ROLE_COUNT_INCLUDE_PAD,
	ROLE_CHANNELS_LAST,
	ROLE_END
};

struct binding {
	struct py_signature signature;
	uint8_t roles[PY_MAX_PARAMETERS];
	int numbers_from; /* inputs from here on are plain numbers */
	bool has_window;
	PyMethodDef method;
	char doc[400];
};

/* By enum shmbuf_op. The first serves every registered operation. */
extern struct binding op_bindings[SHMBUF_OP_END];

void op_bindings_init(void);

/* A call, and all that it points to. */
struct op_arguments {
	PyObject *given[ROLE_END];
	struct shmbuf_op_call call;
	struct shmbuf_tensor out, inputs[SHMBUF_OP_INPUTS];
	int axes[SHMBUF_MAX_RANK];
	struct shmbuf_window window;
};

/* Fill in `given`, and all of the call but its tensors. */
int op_parse(struct op_arguments *arguments, int op, PY_PARAMETERS);

/* Whether an input or ROLE_OUT is given, and is not a plain number. */
bool op_is_array(const struct op_arguments *arguments, int role);

/*
 * Replace the arrays in `given` by Tensors that keep them alive, and that `call` holds. The output
 * must share its array's memory, and so must the inputs of a call that is `repeated`.
 */
int op_adopt(struct op_arguments *arguments, struct py_call *call, bool repeated);

/* Describe the tensors, within a call that has begun. */
int op_borrow(struct op_arguments *arguments, struct py_call *call);

PyObject *op_call(int op, PY_PARAMETERS);

/* The operation that a name or one of the module's functions stands for, or PY_RAISED. */
int op_of(PyObject *object);

int op_init_batch(PyObject *module);
int op_init_registered(PyObject *module);
int op_init_sparse(PyObject *module);

#endif
