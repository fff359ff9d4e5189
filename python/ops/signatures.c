/* Each operation's parameters and docstring, made from the library's table. */
#include "python/ops/ops.h"

#include "ops/job.h"
#include "shmbuf/base/process.h"

#include <stdio.h>

struct binding op_bindings[SHMBUF_OP_END];

static const struct {
	const char *name, *default_text;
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

struct builder {
	struct binding *binding;
	const struct op *op;
	int count;
};

static void add(struct builder *builder, int role)
{
	const char *name = role < SHMBUF_OP_INPUTS ? builder->op->inputs[role] : options[role].name;

	if (name && builder->count < PY_MAX_PARAMETERS) {
		builder->binding->signature.names[builder->count] = name;
		builder->binding->roles[builder->count++] = role;
	}
}

static void add_range(struct builder *builder, int first, int last)
{
	for (int role = first; role <= last; role++)
		add(builder, role);
}

static void end_required(struct builder *builder)
{
	builder->binding->signature.required = builder->count;
}

static void end_positional(struct builder *builder)
{
	builder->binding->signature.positional = builder->count;
}

/* norm() and count() take their number before the axis, as numpy.linalg.norm() does. */
static void add_reduction(struct builder *builder, int op)
{
	bool number_first = op == SHMBUF_OP_NORM || op == SHMBUF_OP_COUNT;

	if (op == SHMBUF_OP_COUNT)
		add(builder, ROLE_CONDITION);
	end_required(builder);
	if (number_first)
		add(builder, 1);
	add(builder, ROLE_AXIS);
	end_positional(builder);
	add_range(builder, builder->op->required + number_first, SHMBUF_OP_INPUTS - 1);
	if (builder->op->family == &distance_family)
		add(builder, ROLE_ALL_PAIRS);
	add(builder, ROLE_KEEPDIMS);
}

static void add_window(struct builder *builder, int op)
{
	builder->binding->has_window = true;
	add(builder, op == SHMBUF_OP_COL2IM ? ROLE_OUTPUT_SIZE : ROLE_KERNEL_SIZE);
	end_required(builder);
	add_range(builder, ROLE_STRIDE, ROLE_DILATION);
	end_positional(builder);
	add(builder, op == SHMBUF_OP_AVG_POOL2D ? ROLE_COUNT_INCLUDE_PAD : 1);
	add(builder, ROLE_CHANNELS_LAST);
}

__attribute__((format(printf, 2, 3))) static void write_doc(struct binding *binding,
							    const char *format, ...)
{
	size_t length = strlen(binding->doc);
	locale_t locale = uselocale(c_locale());
	va_list values;

	va_start(values, format);
	vsnprintf(binding->doc + length, sizeof(binding->doc) - length, format, values);
	va_end(values);
	uselocale(locale);
}

static void document(const struct builder *builder)
{
	struct binding *binding = builder->binding;

	write_doc(binding, "%s(", builder->op->name);
	for (int i = 0; i < builder->count; i++) {
		int role = binding->roles[i];

		write_doc(binding, "%s%s%s", i ? ", " : "",
			  i == binding->signature.positional ? "*, " : "",
			  binding->signature.names[i]);
		if (i < binding->signature.required)
			continue;
		if (role >= SHMBUF_OP_INPUTS)
			write_doc(binding, "=%s", options[role].default_text);
		else if (isnan(builder->op->defaults[role]))
			write_doc(binding, "=None");
		else
			write_doc(binding, "=%g", builder->op->defaults[role]);
	}
	write_doc(binding, ")\n--\n\n%s.", builder->op->summary);
}

static void bind_op(int op, const struct op *row)
{
	struct builder builder = { &op_bindings[op], row };

	*builder.binding =
		(struct binding){ .signature.function = row->name, .numbers_from = row->required };
	add_range(&builder, 0, row->required - 1);
	if (row->family == &elementwise_family) {
		builder.binding->numbers_from = SHMBUF_OP_INPUTS;
		end_required(&builder);
		add_range(&builder, row->required, SHMBUF_OP_INPUTS - 1);
		end_positional(&builder);
	} else if (row->family == &along_family) {
		add(&builder, ROLE_AXIS);
		end_required(&builder);
		end_positional(&builder);
	} else if (row->family == &window_family) {
		add_window(&builder, op);
	} else {
		add_reduction(&builder, op);
	}
	add_range(&builder, ROLE_OUT, ROLE_STREAM);
	document(&builder);
}

void op_bindings_init(void)
{
	static const struct op registered = { "run", &elementwise_family,
					      .inputs = { "a", "b", "c", "d" }, .summary = "" };

	bind_op(0, &registered);
	for (int op = 1; op < SHMBUF_OP_END; op++)
		bind_op(op, &builtin_ops[op]);
}
