/* Operations that the program has added. */
#ifndef OPS_REGISTRY_H
#define OPS_REGISTRY_H

#include <shmbuf/ops.h>

struct registered_op {
	const char *name;
	int (*run)(const struct shmbuf_op_call *call, void *context);
	void *context;
};

/* NULL if `op` is built in, or is none. */
const struct registered_op *registered_op(int op);

/* Refuse a call that names no operation or has no output. */
int op_check_call(const struct shmbuf_op_call *call);

#endif
