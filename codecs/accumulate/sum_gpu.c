/* A sum on a GPU: one launch, which reads each input where it lies if it can. */
#include "codecs/accumulate/sum.h"
#include "codecs/accumulate/sum_args.h"
#include "codecs/lossless/tile.h"
#include "cudadrv/gpu.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

bool sum_fuses_on_gpu(const struct codec *codec)
{
	return codec->read_values || codec->id == SHMBUF_CODEC_LOSSLESS;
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
	if (err || (err = gpu_operand(call, &view, GPU_READ | (raw ? GPU_CONTIGUOUS : GPU_ALIGNED),
				      &view)))
		return err;
	*out = (struct sum_input){ view.data, view.encoded_size, view.dtype, view.codec };

	/* Decoding these only widens them, as reading raw halves does. */
	if (view.dtype == SHMBUF_FLOAT32 &&
	    (view.codec == SHMBUF_CODEC_FP16 || view.codec == SHMBUF_CODEC_BF16))
		*out = (struct sum_input){ out->data + sum->first * 2, 0,
					   codec_find(view.codec)->plain_dtype, SHMBUF_RAW };
	return 0;
}

static enum shmbuf_dtype dtype_if_alike(const struct sum_args *args)
{
	enum shmbuf_dtype dtype = args->inputs[0].dtype;

	if (args->table ||
	    (dtype != SHMBUF_FLOAT32 && dtype != SHMBUF_FLOAT16 && dtype != SHMBUF_BFLOAT16))
		return SHMBUF_NO_DTYPE;
	for (size_t i = 0; i < args->input_count; i++) {
		const struct sum_input *input = &args->inputs[i];

		if (input->codec != SHMBUF_RAW || input->dtype != dtype ||
		    (uintptr_t)input->data % (4 * element_size(dtype)))
			return SHMBUF_NO_DTYPE;
	}
	return dtype;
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
	if (!err && !(err = gpu_scratch(call, size, &table)))
		err = gpu_write(call, table, inputs, size);
	args->table = table;
	free(inputs);
	return err;
}

static const char *kernel_for(enum shmbuf_dtype work, bool has_lossless)
{
	if (work == SHMBUF_FLOAT32)
		return has_lossless ? "sum_f32_lossless" : "sum_f32";
	return work == SHMBUF_FLOAT64 ? "sum_f64" : "sum_integers";
}

static int launch(struct gpu_call *call, const struct sum *sum, struct sum_args *args)
{
	uint64_t tiles = div_round_up(sum->count, CODEC_TILE);
	unsigned shared_size = 0;

	for (size_t i = 0; i < sum->input_count; i++) {
		const struct shmbuf_tensor *input = &sum->inputs[i];

		args->has_sparse |= codec_find(input->codec)->sparse;
		if (input->codec == SHMBUF_CODEC_LOSSLESS)
			shared_size = MAX(shared_size,
					  lossless_tile_shared_size(element_size(input->dtype)));
	}

	/* A block must search for its first entries, so it gets enough tiles to make up for it. */
	args->tiles_per_block =
		div_round_up(tiles, args->has_sparse ? call->multiprocessors * 8 : INT32_MAX);
	return gpu_launch(call, &(struct gpu_launch){
					.kernel = kernel_for(sum->rule.work, shared_size),
					.blocks = div_round_up(tiles, args->tiles_per_block),
					.threads = TILE_THREADS,
					.shared_size = shared_size,
					.args = args,
					.args_size = sizeof(*args),
				});
}

/* Waits for the stream, to learn whether the sum is right. */
static int launch_checked(struct gpu_call *call, const struct sum *sum, struct sum_args *args)
{
	uint32_t faults;
	int err = gpu_scratch(call, sizeof(faults), (void **)&args->faults);

	if (err)
		return err;
	err = gpu_fill(call, args->faults, 0, sizeof(faults));
	if (err)
		return err;
	err = launch(call, sum, args);
	if (err)
		return err;
	err = gpu_read(call, &faults, args->faults, sizeof(faults));
	if (err)
		return err;
	return faults ? sum_fail(sum, faults) : 0;
}

int accumulate_on_gpu(int device, const struct sum *sum)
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
	if (!(err = address_inputs(&call, sum, &args)) &&
	    !(err = gpu_operand(&call, sum->out,
				GPU_WRITE | GPU_CONTIGUOUS | (sum->rule.add ? GPU_READ : 0),
				&out))) {
		args.out = out.data;
		args.alike = dtype_if_alike(&args);
		err = (sum->rule.max_of ? launch_checked : launch)(&call, sum, &args);
	}
	return gpu_end(&call, err);
}
