/* A call's reduction, as accumulate does it. */
#include "codecs/cast/cast.h"
#include "ipc/group/group_private.h"

struct shmbuf_accumulate_options call_reduction(const struct call *call)
{
	return (struct shmbuf_accumulate_options){ .op = call->terms.op,
						   .has_scale = true,
						   .scale = call->terms.scale,
						   .stream = call->stream };
}

/*
 * The commonest case is spared accumulate's checks, and its detour for an output that is an input.
 */
static bool takes_shortcut(const struct call *call)
{
	return call->terms.dtype == SHMBUF_FLOAT32 && call->group->size <= GROUP_SIZE;
}

size_t call_run_bytes(const struct call *call)
{
	if (!takes_shortcut(call))
		return 16 * KIB;
	return call->group->size == 2 ? KIB / 2 : 4 * KIB;
}

static void sum_floats(const struct call *call, void *out, const char *const *inputs, size_t count)
{
	const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
	int size = call->group->size, divisor = call->terms.op == SHMBUF_MEAN ? size : 1;

	kernels->sum(out, SHMBUF_FLOAT32, inputs, size, count, PUT_STORE);
	if (divisor != 1 || call->terms.scale != 1)
		kernels->scale(SHMBUF_FLOAT32, out, count, divisor, call->terms.scale);
}

int call_sum(const struct call *call, void *out, const char *const *inputs, size_t bytes)
{
	if (takes_shortcut(call)) {
		sum_floats(call, out, inputs, bytes / sizeof(float));
		return 0;
	}

	struct shmbuf_tensor views[SHMBUF_MAX_GROUP_SIZE + 1];
	struct shmbuf_accumulate_options options = call_reduction(call);
	int64_t count = bytes / shmbuf_dtype_size(call->terms.dtype);
	int size = call->group->size;

	for (int i = 0; i <= size; i++)
		shmbuf_tensor_wrap(&views[i], i < size ? (void *)inputs[i] : out, call->terms.dtype,
				   1, &count);
	return shmbuf_accumulate(&views[size], views, size, &options);
}
