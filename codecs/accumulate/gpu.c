/*
 * A sum on a GPU: one launch, which reads each input in place if it can. Operands that the GPU
 * cannot reach are staged, and if those are large the sum runs in slices. Every slice has all the
 * inputs, in order, so the bits are those of one launch.
 */
#include "codecs/accumulate/sum.h"
#include "codecs/encode.h"
#include "codecs/lossless/kernels.h"
#include "codecs/scaled/format.h"
#include "codecs/sparse/format.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

/* What a slice may stage: at most this, and at most this share of the GPU's memory. */
#define MAX_STAGED_BYTES (256 * MIB)
#define MEMORY_SHARE 64

static unsigned slots_of(const struct shmbuf_tensor *input)
{
	if (input->codec == SHMBUF_CODEC_LOSSLESS)
		return lossless_tile_blocks(element_size(input->dtype));
	return input->codec == SHMBUF_CODEC_THRESHOLD;
}

static int address_input(struct gpu_call *call, const struct sum *sum,
			 const struct shmbuf_tensor *input, struct sum_input *out)
{
	struct shmbuf_tensor view = *input;
	struct payload payload;
	bool raw = input->codec == SHMBUF_RAW;
	int err = raw ? 0 : payload_open(&payload, input, sum->first, sum->first + sum->count);

	if (raw && sum->count != shmbuf_tensor_count(input)) {
		view.data = (char *)view.data + sum->first * element_size(view.dtype);
		view.rank = 1;
		view.shape[0] = sum->count;
		view.strides[0] = 1;
	}
	if (!err)
		err = gpu_operand(call, &view, GPU_READ | (raw ? GPU_CONTIGUOUS : GPU_ALIGNED),
				  &view);
	if (err)
		return err;
	*out = (struct sum_input){ view.data, view.encoded_size, view.dtype, view.codec,
				   slots_of(&view) };

	if (view.codec != SHMBUF_CODEC_FP16 && view.codec != SHMBUF_CODEC_BF16)
		return 0;

	enum shmbuf_dtype half = codec_find(view.codec)->plain_dtype;

	/* Decoding these only widens them, as reading raw halves does. */
	if (view.dtype == SHMBUF_FLOAT32 || view.dtype == half)
		*out = (struct sum_input){ out->data + sum->first * 2, 0, half, SHMBUF_RAW };
	return 0;
}

static enum shmbuf_dtype dtype_if_alike(const struct sum_args *args)
{
	const struct sum_input *model = args->inputs;
	bool scaled = is_scaled(model->codec);
	enum shmbuf_dtype stored = scaled ? scaled_format_of(model->codec).code : model->dtype;

	if (args->table || !fits_f32(model->dtype) || is_integer(model->dtype) ||
	    (!scaled && model->codec != SHMBUF_RAW) || model->codec == SHMBUF_CODEC_INT4)
		return SHMBUF_NO_DTYPE;
	for (size_t i = 0; i < args->input_count; i++) {
		const struct sum_input *input = &args->inputs[i];

		if (input->codec != model->codec || input->dtype != model->dtype ||
		    (uintptr_t)input->data % (4 * element_size(stored)))
			return SHMBUF_NO_DTYPE;
	}
	return stored;
}

static int address_inputs(struct gpu_call *call, const struct sum *sum, struct sum_args *args)
{
	bool by_value = sum->input_count <= INPUTS_BY_VALUE;
	struct sum_input *inputs =
		by_value ? args->inputs : calloc(sum->input_count, sizeof(*inputs));
	uint64_t size = sum->input_count * sizeof(*inputs);
	void *table = NULL;
	int err = inputs ? 0 : fail_alloc();

	for (size_t i = 0; i < sum->input_count && !err; i++)
		err = address_input(call, sum, &sum->inputs[i], &inputs[i]);
	if (by_value)
		return err;
	if (!err)
		err = gpu_scratch(call, size, &table);
	if (!err)
		err = gpu_write(call, table, inputs, size);
	args->table = table;
	free(inputs);
	return err;
}

/* Waits for the stream. */
static int read_faults(struct gpu_call *call, const struct sum *sum, const struct sum_args *args)
{
	uint32_t faults = 0;
	int err = gpu_read(call, &faults, args->faults, sizeof(faults));

	return err || !faults ? err : sum_fail(sum, faults);
}

/* payload_open() cannot read GPU memory, so a kernel checks sparse payloads before they are added.
 */
static int prepare_checks(struct gpu_call *call, const struct sum *sum, struct sum_args *args)
{
	uint64_t largest = 0;

	for (size_t i = 0; i < sum->input_count; i++)
		if (is_sparse_codec(sum->inputs[i].codec) && sum->inputs[i].device != SHMBUF_CPU)
			largest = MAX(largest, sum->inputs[i].encoded_size);
	if (!largest && !sum_may_fault(sum))
		return 0;

	int err = gpu_scratch_zeroed(call, sizeof(*args->faults), (void **)&args->faults);

	if (err || !largest)
		return err;
	err = launch_check_sparse(call, gpu_grid(call, largest, 16 * KIB), 0, *args);
	return err ? err : read_faults(call, sum, args);
}

/* Sizes the shared memory, and the blocks' spans of tiles. Returns whether an input is lossless. */
static bool plan_slots(const struct gpu_call *call, const struct sum *sum, struct sum_args *args)
{
	uint64_t tiles = div_round_up(sum->count, CODEC_TILE), slots = 0;
	unsigned lossless_size = 0;

	for (size_t i = 0; i < sum->input_count; i++) {
		const struct shmbuf_tensor *input = &sum->inputs[i];

		slots += slots_of(input);
		args->has_threshold |= input->codec == SHMBUF_CODEC_THRESHOLD;
		if (input->codec == SHMBUF_CODEC_LOSSLESS)
			lossless_size = MAX(lossless_size,
					    lossless_unpack_size(element_size(input->dtype)));
	}
	args->slot_size = MAX(lossless_size, args->has_threshold ? THRESHOLD_SLOT_SIZE : 0);
	args->slot_count = lossless_size ? SLOT_MEMORY / lossless_size : MAX_SLOTS;

	/*
	 * A block searches for its first threshold entry, so it gets enough tiles to repay that.
	 * Otherwise it gets the fewest that leave no slot empty.
	 */
	args->tiles_per_block =
		div_round_up(tiles, args->has_threshold ? call->multiprocessors * 6 : INT32_MAX);
	while (!args->has_threshold && args->tiles_per_block * slots % args->slot_count)
		args->tiles_per_block++;
	return lossless_size;
}

static int launch(struct gpu_call *call, const struct sum *sum, struct sum_args *args)
{
	bool has_lossless = plan_slots(call, sum, args);
	__auto_type kernel = sum->rule.work == SHMBUF_INT64	? launch_sum_integers
			     : sum->rule.work == SHMBUF_FLOAT64 ? launch_sum_f64
			     : has_lossless			? launch_sum_f32_lossless
								: launch_sum_f32;
	uint64_t span = (uint64_t)args->tiles_per_block * CODEC_TILE;
	int err = kernel(call, div_round_up(sum->count, span), args->slot_count * args->slot_size,
			 *args);

	return err || !sum_may_fault(sum) ? err : read_faults(call, sum, args);
}

static unsigned use_of_out(const struct sum *sum)
{
	return GPU_WRITE | GPU_CONTIGUOUS | (sum->rule.add ? GPU_READ : 0);
}

/* It is a call of its own, so that what it stages is freed when it ends. */
static int run_slice(int device, const struct sum *sum)
{
	struct sum_args args = {
		.first = sum->first,
		.count = sum->count,
		.total = shmbuf_tensor_count(sum->inputs),
		.rule = sum->rule,
		.dtype = sum->out->dtype,
		.input_count = sum->input_count,
	};
	struct shmbuf_tensor out;
	struct gpu_call call;
	int err = gpu_begin(&call, device, sum->stream);

	if (err)
		return err;
	err = address_inputs(&call, sum, &args);
	if (!err)
		err = prepare_checks(&call, sum, &args);
	if (!err)
		err = gpu_operand(&call, sum->out, use_of_out(sum), &out);
	if (!err) {
		args.out = out.data;
		args.alike = dtype_if_alike(&args);
		err = launch(&call, sum, &args);
	}
	return gpu_end(&call, err);
}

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

/* An operand that is not staged slice by slice is made addressable once, for all the slices. */
static int address_once(struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use,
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

	int err = address_once(call, sum->out, use_of_out(sum), &out);

	for (size_t i = 0; i < sum->input_count && !err; i++)
		err = address_once(call, &sum->inputs[i], GPU_READ, &inputs[i]);
	slice.inputs = inputs;
	slice.out = &out;
	out.rank = 1;
	out.strides[0] = 1;
	for (int64_t done = 0; done < sum->count && !err; done += length) {
		slice.first = sum->first + done;
		slice.count = out.shape[0] = MIN(length, sum->count - done);
		err = run_slice(call->device, &slice);
		out.data = (char *)out.data + slice.count * shmbuf_dtype_size(out.dtype);
	}
	free(inputs);
	return err;
}

int accumulate_on_gpu(int device, const struct sum *sum)
{
	struct gpu_call call;

	if (sum->count <= CODEC_TILE || !is_elsewhere(sum, device))
		return run_slice(device, sum);

	int err = gpu_begin(&call, device, sum->stream);

	if (err)
		return err;

	int64_t length = slice_length(&call, sum);

	if (length < 0)
		err = (int)length;
	else
		err = length < sum->count ? run_slices(&call, sum, length) : run_slice(device, sum);
	return gpu_end(&call, err);
}
