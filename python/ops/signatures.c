/* Each operation's parameters and docstring, made from the library's table. */
#include "python/ops/ops.h"

#include "ops/job.h"

#include <stdio.h>

struct binding op_bindings[SHMBUF_OP_END];

static const struct {
	const char *name, *fallback;
} options[ROLE_END] = {
	[ROLE_OUT] = { "out", "None" },
	[ROLE_DTYPE] = { "dtype", "None" },
	[ROLE_POOL] = { "pool", "None" },
	[ROLE_STREAM] = { "stream", "None" },
	[ROLE_AXIS] = { "axis", "None" },
	[ROLE_KEEPDIMS] = { "keepdims", "False" },
	[ROLE_ALL_PAIRS] = { "all_pairs", "False" },
	[ROLE_CONDITION] = { "condition" },
	[ROLE_KERNEL_SIZE] = { "kernel_size" },
	[ROLE_OUTPUT_SIZE] = { "output_size" },
	[ROLE_STRIDE] = { "stride", "None" },
	[ROLE_PADDING] = { "padding", "0" },
	[ROLE_DILATION] = { "dilation", "1" },
	[ROLE_COUNT_INCLUDE_PAD] = { "count_include_pad", "True" },
	[ROLE_CHANNELS_LAST] = { "channels_last", "False" },
};

struct draft {
	struct binding *binding;
	const struct op *op;
	int count;
};

static void add(struct draft *draft, int role)
{
	const char *name = role < SHMBUF_OP_INPUTS ? draft->op->inputs[role] : options[role].name;

	if (name && draft->count < PY_MAX_PARAMETERS) {
		draft->binding->signature.names[draft->count] = name;
		draft->binding->roles[draft->count++] = role;
	}
}

static void add_range(struct draft *draft, int first, int last)
{
	for (int role = first; role <= last; role++)
		add(draft, role);
}

static void end_required(struct draft *draft)
{
	draft->binding->signature.required = draft->count;
}

static void end_positional(struct draft *draft)
{
	draft->binding->signature.positional = draft->count;
}

/* norm() and count() take their number before the axis, as numpy.linalg.norm() does. */
static void add_reduction(struct draft *draft, int op)
{
	bool number_first = op == SHMBUF_OP_NORM || op == SHMBUF_OP_COUNT;

	if (op == SHMBUF_OP_COUNT)
		add(draft, ROLE_CONDITION);
	end_required(draft);
	if (number_first)
		add(draft, 1);
	add(draft, ROLE_AXIS);
	end_positional(draft);
	add_range(draft, draft->op->required + number_first, SHMBUF_OP_INPUTS - 1);
	if (draft->op->family == &distance_family)
		add(draft, ROLE_ALL_PAIRS);
	add(draft, ROLE_KEEPDIMS);
}

static void add_window(struct draft *draft, int op)
{
	draft->binding->has_window = true;
	add(draft, op == SHMBUF_OP_COL2IM ? ROLE_OUTPUT_SIZE : ROLE_KERNEL_SIZE);
	end_required(draft);
	add_range(draft, ROLE_STRIDE, ROLE_DILATION);
	end_positional(draft);
	add(draft, op == SHMBUF_OP_AVG_POOL2D ? ROLE_COUNT_INCLUDE_PAD : 1);
	add(draft, ROLE_CHANNELS_LAST);
}

__attribute__((format(printf, 2, 3))) static void write_doc(struct binding *binding,
							    const char *format, ...)
{
	size_t length = strlen(binding->doc);
	va_list values;

	va_start(values, format);
	vsnprintf(binding->doc + length, sizeof(binding->doc) - length, format, values);
	va_end(values);
}

static void document(const struct draft *draft)
{
	struct binding *binding = draft->binding;

	write_doc(binding, "%s(", draft->op->name);
	for (int i = 0; i < draft->count; i++) {
		int role = binding->roles[i];

		write_doc(binding, "%s%s%s", i ? ", " : "",
			  i == binding->signature.positional ? "*, " : "",
			  binding->signature.names[i]);
		if (i < binding->signature.required)
			continue;
		if (role >= SHMBUF_OP_INPUTS)
			write_doc(binding, "=%s", options[role].fallback);
		else if (isnan(draft->op->defaults[role]))
			write_doc(binding, "=None");
		else
			write_doc(binding, "=%g", draft->op->defaults[role]);
	}
	write_doc(binding, ")\n--\n\n%s.", draft->op->summary);
}

static void bind_op(int op, const struct op *row)
{
	struct draft draft = { &op_bindings[op], row };

	*draft.binding =
		(struct binding){ .signature.function = row->name, .numbers_from = row->required };
	add_range(&draft, 0, row->required - 1);
	if (row->family == &elementwise_family) {
		draft.binding->numbers_from = SHMBUF_OP_INPUTS;
		end_required(&draft);
		add_range(&draft, row->required, SHMBUF_OP_INPUTS - 1);
		end_positional(&draft);
	} else if (row->family == &along_family) {
		add(&draft, ROLE_AXIS);
		end_required(&draft);
		end_positional(&draft);
	} else if (row->family == &window_family) {
		add_window(&draft, op);
	} else {
		add_reduction(&draft, op);
	}
	add_range(&draft, ROLE_OUT, ROLE_STREAM);
	document(&draft);
}

void op_bindings_init(void)
{
	static const struct op registered = { "run", &elementwise_family,
					      .inputs = { "a", "b", "c", "d" }, .summary = "" };

	bind_op(0, &registered);
	for (int op = 1; op < SHMBUF_OP_END; op++)
		bind_op(op, &builtin_ops[op]);
}
