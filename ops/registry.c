#include "ops/registry.h"

#include "ops/job.h"
#include "shmbuf/base/process.h"

#include <stdlib.h>

static struct registered_op registered[SHMBUF_MAX_REGISTERED_OPS];
static _Atomic int registered_count; /* raised after its row is whole, so readers take no lock */

const struct registered_op *registered_op(int op)
{
	return op >= SHMBUF_OP_END && op - SHMBUF_OP_END < registered_count
		       ? &registered[op - SHMBUF_OP_END]
		       : NULL;
}

const char *shmbuf_op_name(int op)
{
	if (op > 0 && op < SHMBUF_OP_END)
		return builtin_ops[op].name;
	return registered_op(op) ? registered_op(op)->name : NULL;
}

int op_check_call(const struct shmbuf_op_call *call)
{
	if (!shmbuf_op_name(call->op))
		return fail(EINVAL, "%d is not an operation", call->op);
	return call->out ? 0 : fail(EINVAL, "%s: the call has no output", shmbuf_op_name(call->op));
}

static int find(const char *name)
{
	for (int op = 1; shmbuf_op_name(op); op++)
		if (!strcmp(name, shmbuf_op_name(op)))
			return op;
	return 0;
}

int shmbuf_op_find(const char *name)
{
	int op = find(name);

	return op ? op : fail(ENOENT, "there is no operation called '%.256s'", name);
}

static int append(struct registered_op op)
{
	if (find(op.name))
		return fail(EEXIST, "there is an operation called '%.256s' already", op.name);
	if (registered_count == SHMBUF_MAX_REGISTERED_OPS)
		return fail(E2BIG, "at most %d operations can be registered",
			    SHMBUF_MAX_REGISTERED_OPS);
	if (!(op.name = strdup(op.name)))
		return fail_alloc();
	registered[registered_count] = op;
	return SHMBUF_OP_END + registered_count++;
}

int shmbuf_op_register(const char *name,
		       int (*run)(const struct shmbuf_op_call *call, void *context), void *context)
{
	if (!name || !*name || !run)
		return fail(EINVAL, "an operation needs a name and a function");
	fork_block();

	int op = append((struct registered_op){ name, run, context });

	fork_unblock();
	return op;
}
