/*
 * A sum over operands that its GPU cannot reach. Every slice has all the inputs, in order, so the
 * bits are those of one launch. Nothing waits between slices: the other GPUs fill the pinned slots
 * for the next one while this one is added.
 */
#include "codecs/accumulate/devices.h"

#include "cudadrv/gpu.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

/* What a slice may stage: at most this, and at most this share of the GPU's memory. */
#define MAX_STAGED_BYTES (256 * MIB)
#define MEMORY_SHARE 64

static bool is_elsewhere(const struct sum *sum, int device)
{
	bool elsewhere = sum->out->device != device;

	for (size_t i = 0; i < sum->input_count; i++)
		elsewhere |= sum->inputs[i].device != device;
	return elsewhere;
}

/* The bytes that staging takes for each element of the sum: 0 if it is in place or encoded. */
static int staged_size(struct gpu_call *call, const struct shmbuf_tensor *tensor)
{
	int staged =
		tensor->codec == SHMBUF_RAW ? gpu_would_stage(call, tensor, GPU_CONTIGUOUS) : 0;

	return staged > 0 ? (int)shmbuf_dtype_size(tensor->dtype) : staged;
}

/* Elements in a slice, or a negative errno. Only contiguous tensors have ranges. */
static int64_t slice_length(struct gpu_call *call, const struct sum *sum)
{
	uint64_t limit = MIN(MAX_STAGED_BYTES, call->memory / MEMORY_SHARE), per_element = 0;

	for (size_t i = 0; i <= sum->input_count; i++) {
		const struct shmbuf_tensor *tensor = i ? &sum->inputs[i - 1] : sum->out;
		int size = staged_size(call, tensor);

		if (size < 0 || !shmbuf_tensor_is_contiguous(tensor))
			return size < 0 ? size : sum->count;
		per_element += size;
	}
	return per_element ? (int64_t)MAX(limit / per_element / CODEC_TILE, 1) * CODEC_TILE
			   : sum->count;
}

/* What is not staged by the slice is reached, or staged whole, once for all the slices. */
static int reach_once(struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use,
		      struct shmbuf_tensor *view)
{
	int size = staged_size(call, tensor);

	*view = *tensor;
	if (size)
		return MIN(size, 0);
	return gpu_operand(call, tensor, use | (tensor->codec == SHMBUF_RAW ? 0 : GPU_ALIGNED),
			   view);
}

static int run_slices(struct gpu_call *call, const struct sum *sum, int64_t length)
{
	struct shmbuf_tensor *inputs = calloc(sum->input_count, sizeof(*inputs)), out;
	struct sum slice = *sum;

	if (!inputs)
		return fail_alloc();

	int err = reach_once(call, sum->out, GPU_WRITE | (sum->rule.add ? GPU_READ : 0), &out);

	for (size_t i = 0; i < sum->input_count && !err; i++)
		err = reach_once(call, &sum->inputs[i], GPU_READ, &inputs[i]);
	slice.inputs = inputs;
	slice.out = &out;
	out.rank = 1;
	out.strides[0] = 1;
	for (int64_t done = 0; done < sum->count && !err; done += length) {
		slice.first = sum->first + done;
		slice.count = out.shape[0] = MIN(length, sum->count - done);
		err = accumulate_on_gpu(call->device, &slice);
		out.data = (char *)out.data + slice.count * shmbuf_dtype_size(out.dtype);
	}
	free(inputs);
	return err;
}

int accumulate_across_devices(int device, const struct sum *sum)
{
	struct gpu_call call;

	if (sum->count <= CODEC_TILE || !is_elsewhere(sum, device))
		return accumulate_on_gpu(device, sum);

	int err = gpu_begin(&call, device, sum->stream);

	if (err)
		return err;

	int64_t length = slice_length(&call, sum);

	if (length < 0)
		err = (int)length;
	else
		err = length < sum->count ? run_slices(&call, sum, length)
					  : accumulate_on_gpu(device, sum);
	return gpu_end(&call, err);
}
