/* fp16 and bf16: the payload is the tensor, cast. */
#include "codecs/encode.h"

static uint64_t half_size(const struct codec *codec, enum shmbuf_dtype dtype, int64_t count)
{
	(void)dtype;
	return count * element_size(codec->plain_dtype);
}

/* With a residual, a finite value that would overflow sends the limit, and the rest is kept. */
static void half_write(const struct encode_walk *walk, int64_t first, size_t count,
		       const void *values)
{
	const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
	const struct encode_job *job = walk->job;
	enum shmbuf_dtype half = job->codec->plain_dtype;
	double limit = half_limit(half, job->input->dtype), clamped[CODEC_TILE];
	int16_t *codes = (int16_t *)job->out.data + first;

	kernels->store(half, codes, walk->work, values, count, PUT_STORE);

	int16_t largest = kernels->largest_half(codes, count);

	if ((half == SHMBUF_FLOAT16 ? f32_from_f16(largest) : f32_from_bf16(largest)) <= limit)
		return;
	convert_run(SHMBUF_FLOAT64, clamped, walk->work, values, count);
	for (size_t i = 0; i < count; i++)
		if (isfinite(clamped[i]))
			clamped[i] = fmin(fmax(clamped[i], -limit), limit);
	convert_run(half, codes, SHMBUF_FLOAT64, clamped, count);
}

/* Without a residual, the input need not be widened first. */
static int cast_on_cpu(struct encode_job *job)
{
	int err = encode_job_allocate(job, half_size(job->codec, job->input->dtype, job->count));
	struct shmbuf_tensor halves = job->out;

	halves.codec = SHMBUF_RAW;
	halves.encoded_size = 0;
	halves.dtype = job->codec->plain_dtype;
	return err ? err : shmbuf_decode(&halves, job->input, NULL, NULL);
}

static int half_encode(struct encode_job *job)
{
	if (!job->residual && job->input->device == SHMBUF_CPU)
		return cast_on_cpu(job);
	return encode_fixed(job, half_write, NULL, launch_encode_half_f32, launch_encode_half_f64);
}

static int half_open(struct payload *payload)
{
	payload->unrounded = element_size(payload->dtype) == 2;
	payload->groupable = !payload->unrounded;
	return 0;
}

static void half_read(const struct payload *payloads, size_t payload_count, int64_t first,
		      size_t count, void *values, enum put put,
		      __attribute__((unused)) uint64_t *cursor)
{
	const char *inputs[GROUP_SIZE];

	for (size_t k = 0; k < payload_count; k++)
		inputs[k] = payloads[k].data + first * 2;
	ISA_SELECT(convert_kernels)
		->sum(values, payloads->codec->plain_dtype, inputs, payload_count, count, put);
}

#define HALF_CODEC(codec_id, name, dtype, summary)                                                 \
	{                                                                                          \
		.info = { name, name, summary, true },                                             \
		.id = (codec_id),                                                                  \
		.plain_dtype = (dtype),                                                            \
		.on_gpu = true,                                                                    \
		.size = half_size,                                                                 \
		.encode = half_encode,                                                             \
		.open = half_open,                                                                 \
		.read_values = half_read,                                                          \
	}

const struct codec fp16_codec =
	HALF_CODEC(SHMBUF_CODEC_FP16, "fp16", SHMBUF_FLOAT16, "rounded to float16");
const struct codec bf16_codec =
	HALF_CODEC(SHMBUF_CODEC_BF16, "bf16", SHMBUF_BFLOAT16, "rounded to bfloat16");
