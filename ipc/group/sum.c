/* A call's reduction, as accumulate does it. */
#include "ipc/group/group_private.h"

struct shmbuf_accumulate_options call_reduction(const struct call *call)
{
	return (struct shmbuf_accumulate_options){ .op = call->terms.op,
						   .has_scale = true,
						   .scale = call->terms.scale,
						   .stream = call->stream };
}

int call_sum(const struct call *call, void *out, const void *const *inputs, size_t bytes)
{
	struct shmbuf_tensor views[SHMBUF_MAX_GROUP_SIZE + 1];
	struct shmbuf_accumulate_options options = call_reduction(call);
	int64_t count = bytes / shmbuf_dtype_size(call->terms.dtype);
	int size = call->group->size;

	for (int i = 0; i <= size; i++)
		shmbuf_tensor_wrap(&views[i], i < size ? (void *)inputs[i] : out, call->terms.dtype,
				   1, &count);
	return shmbuf_accumulate(&views[size], views, size, &options);
}
