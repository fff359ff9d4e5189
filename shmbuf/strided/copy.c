#include "shmbuf/error.h"
#include "shmbuf/gpu_hooks.h"
#include "shmbuf/tensor_util.h"
#include "shmbuf/threads.h"
#include "shmbuf/util.h"

#include <string.h>

#define COPY_CHUNK (16 * MIB)

struct byte_copy {
	char *to;
	const char *from;
	uint64_t size;
};

static void copy_chunk(void *context, size_t index)
{
	const struct byte_copy *copy = context;
	uint64_t offset = index * COPY_CHUNK;

	memcpy(copy->to + offset, copy->from + offset, MIN(COPY_CHUNK, copy->size - offset));
}

static void copy_axis(const struct shmbuf_tensor *to, char *target,
		      const struct shmbuf_tensor *from, const char *source, int axis)
{
	int64_t size = (int64_t)shmbuf_dtype_size(to->dtype);

	if (axis == to->rank) {
		memcpy(target, source, size);
		return;
	}
	for (int64_t i = 0; i < to->shape[axis]; i++)
		copy_axis(to, target + i * to->strides[axis] * size, from,
			  source + i * from->strides[axis] * size, axis + 1);
}

int shmbuf_tensor_copy(struct shmbuf_tensor *to, const struct shmbuf_tensor *from,
		       shmbuf_stream stream)
{
	int err = shmbuf_tensor_check(from);

	if (err || (err = tensor_check_writable(to)))
		return err;
	if (to->dtype != from->dtype || !tensor_same_shape(to, from))
		return fail(EINVAL, "cannot copy %s %s into %s %s", shmbuf_dtype_name(from->dtype),
			    format_shape(from).text, shmbuf_dtype_name(to->dtype),
			    format_shape(to).text);

	uint64_t size = shmbuf_tensor_nbytes(from);

	if (to->codec != from->codec || shmbuf_tensor_nbytes(to) != size)
		return fail(EINVAL, "cannot copy between tensors that are encoded differently");
	if (!size)
		return 0;
	if (to->device != SHMBUF_CPU || from->device != SHMBUF_CPU)
		return gpu_hooks.copy(to, from, stream);
	status_count_copy(COPY_HOST_TO_HOST, size);
	if (shmbuf_tensor_is_contiguous(to) && shmbuf_tensor_is_contiguous(from))
		parallel_for(div_round_up(size, COPY_CHUNK), copy_chunk,
			     &(struct byte_copy){ to->data, from->data, size });
	else
		copy_axis(to, to->data, from, from->data, 0);
	return 0;
}
