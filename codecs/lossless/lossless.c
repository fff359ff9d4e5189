/* The `lossless` codec. format.h describes its payload. */
#include "codecs/lossless/lossless.h"

#include "codecs/accumulate/sum.h"
#include "codecs/encode.h"
#include "codecs/lossless/kernels.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"
#include "shmbuf/tensor/tensor.h"

#include <string.h>

/* An output of this size cannot stay in the caches, so it gets non-temporal stores. */
#define STREAMING_SIZE (16 * MIB)

/* The distances that one thread of a GPU tries for a repeat. */
#define PROBE_STEPS 8

ISA_DECLARE(const struct lossless_kernels, lossless_kernels);
ISA_DECLARE(const struct probe_kernels, probe_kernels);

static const struct lossless_kernels *select_kernels(void)
{
#ifdef __x86_64__
	if (isa_current() == ISA_AVX512 &&
	    !(__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2")))
		return &lossless_kernels_avx2;
#endif
	return ISA_SELECT(lossless_kernels);
}

static int encode_block(const struct chunk_coder *coder, uint8_t *out, const uint8_t *raw,
			uint32_t size)
{
	return coder->kernels->encode(out, raw, size, coder->layout);
}

static int decode_block(const struct chunk_coder *coder, uint8_t *raw, uint32_t raw_size,
			const uint8_t *in, uint32_t size, bool may_overrun)
{
	uint8_t padded[LOSSLESS_BLOCK + LOSSLESS_OVERRUN];

	if (!may_overrun)
		in = memcpy(padded, in, size);
	return coder->kernels->decode(raw, raw_size, in, size, coder->layout, coder->streaming)
		       ? 0
		       : -EBADMSG;
}

struct chunk_coder lossless_block_coder(enum shmbuf_dtype dtype)
{
	return (struct chunk_coder){ LOSSLESS_BLOCK, encode_block, decode_block,
				     .kernels = select_kernels(),
				     .layout = lossless_layout_of(dtype) };
}

/* Blocks that save nothing give the plan with the shortest repeats. */
static int probe_on_gpu(struct gpu_call *call, const struct shmbuf_tensor *in, void *found)
{
	uint32_t word_size = lossless_layout_of(in->dtype).planes;
	uint64_t size = shmbuf_tensor_nbytes(in), words = size / word_size;
	struct lossless_probe_args args = { in->data, words, word_size,
					    ISA_SELECT(probe_kernels)->plan(in, size), found };
	uint64_t each =
		div_round_up(MIN(words, PROBE_WINDOW), LOSSLESS_PROBE_THREADS * PROBE_STEPS);

	return words < PROBE_FEWEST_WORDS
		       ? 0
		       : launch_lossless_probe(call, each * args.plan.samples, 0, args);
}

/* A tensor whose every sample is a run of zeros may be one element throughout. */
static bool may_have_repeats(const struct encode_job *job, struct lossless_samples found)
{
	struct probe_plan plan = ISA_SELECT(probe_kernels)->plan(job->input, job->out.encoded_size);
	uint32_t hits = __builtin_popcount(found.repeats), zeros = __builtin_popcount(found.zeros);

	return hits + (plan.zeros || zeros == plan.samples ? zeros : 0) >=
	       plan.samples / PROBE_SHARE;
}

static int encode_on_host(struct encode_job *job)
{
	if (is_fill(job->input))
		return fill_encode(job);

	struct chunk_coder coder = lossless_block_coder(job->input->dtype);
	int err = chunks_encode(&coder, job);

	return err ? err : repeats_try(job);
}

/* Replace a GPU's blocks, if the host stores the tensor as repeats. */
static int try_through_host(struct encode_job *job)
{
	struct shmbuf_tensor copy = { 0 };
	struct encode_job host = { job->codec, &copy, job->count };
	int err = tensor_clone_to(&copy, job->input, SHMBUF_CPU, job->stream);

	if (!err)
		err = encode_on_host(&host);
	if (!err && codec_of(&host.out) == &repeats_codec) {
		shmbuf_tensor_release(&job->out);
		err = encode_job_allocate(job, host.out.encoded_size);
		if (!err)
			err = shmbuf_tensor_copy(&job->out, &host.out, job->stream);
	}
	shmbuf_tensor_release(&host.out);
	shmbuf_tensor_release(&copy);
	return err;
}

static int encode_on_gpu(struct encode_job *job)
{
	struct {
		uint64_t size;
		struct lossless_samples samples;
	} result = { 0 };
	struct lossless_encode_args args = { .layout = lossless_layout_of(job->input->dtype) };
	struct shmbuf_tensor in;
	struct gpu_call call;
	int err = chunks_allocate(job, &args.raw_size);

	if (err)
		return err;
	err = gpu_begin(&call, job->input->device, job->stream);
	if (err)
		return err;

	uint64_t blocks = chunk_count(args.raw_size, LOSSLESS_BLOCK);
	uint64_t grid = MIN(div_round_up(blocks, LOSSLESS_WARPS),
			    (uint64_t)call.multiprocessors * LOSSLESS_RESIDENT_BLOCKS);

	err = gpu_operand(&call, job->input, GPU_READ | GPU_CONTIGUOUS, &in);
	if (!err)
		err = gpu_scratch_zeroed(&call,
					 (LOSSLESS_FIRST_BLOCK + blocks) * sizeof(*args.progress),
					 (void **)&args.progress);
	if (!err)
		err = gpu_scratch(&call, grid * LOSSLESS_WARPS * LOSSLESS_BLOCK,
				  (void **)&args.coded);
	if (!err) {
		args.raw = in.data;
		args.payload = job->out.data;
		err = launch_lossless_encode(
			&call, grid, LOSSLESS_WARPS * LOSSLESS_WORK_SIZE(args.layout.planes), args);
	}
	if (!err)
		err = probe_on_gpu(&call, &in, args.progress + LOSSLESS_SAMPLES);
	if (!err)
		err = gpu_read(&call, &result, args.progress + LOSSLESS_PAYLOAD_SIZE,
			       sizeof(result));
	err = gpu_end(&call, err);
	if (err)
		return err;
	job->out.encoded_size = result.size;
	return may_have_repeats(job, result.samples) ? try_through_host(job) : 0;
}

static int lossless_encode(struct encode_job *job)
{
	if (job->input->device == SHMBUF_CPU)
		return encode_on_host(job);
	return job->count ? encode_on_gpu(job) : encode_job_allocate(job, 0);
}

static int decode_on_gpu(const struct payload *payload, void *elements, shmbuf_stream stream)
{
	struct lossless_decode_args args = { chunks_of(payload), elements,
					     lossless_layout_of(payload->dtype) };
	uint64_t blocks = chunk_count(args.in.raw_size, LOSSLESS_BLOCK);
	uint32_t malformed = 0;
	struct gpu_call call;
	int err = gpu_begin(&call, payload->device, stream);

	if (err)
		return err;
	err = gpu_scratch_zeroed(&call, sizeof(malformed), (void **)&args.malformed);
	if (!err)
		err = launch_lossless_decode(
			&call, div_round_up(blocks, LOSSLESS_WARPS),
			LOSSLESS_WARPS * lossless_unpack_size(args.layout.planes), args);
	if (!err)
		err = gpu_read(&call, &malformed, args.malformed, sizeof(malformed));
	if (!err && malformed)
		err = sum_fail(NULL, SUM_MALFORMED(SHMBUF_CODEC_LOSSLESS));
	return gpu_end(&call, err);
}

static int lossless_decode(const struct payload *payload, void *elements, shmbuf_stream stream)
{
	struct chunk_coder coder = lossless_block_coder(payload->dtype);

	if (payload->device != SHMBUF_CPU && payload->count)
		return decode_on_gpu(payload, elements, stream);
	coder.streaming = chunks_of(payload).raw_size >= STREAMING_SIZE &&
			  (uintptr_t)elements % CACHE_LINE == 0;
	return chunks_decode(&coder, payload, elements);
}

static bool lossless_read_tile(const struct payload *payload, int64_t first, void *elements)
{
	struct chunk_coder coder = lossless_block_coder(payload->dtype);
	struct chunked in = chunks_of(payload);
	uint64_t element_size = shmbuf_dtype_size(payload->dtype), start = first * element_size;
	uint64_t size = MIN(CODEC_TILE * element_size, in.raw_size - start);
	uint8_t block[LOSSLESS_BLOCK];

	if (CODEC_TILE * element_size < LOSSLESS_BLOCK) {
		if (chunk_decode(&coder, &in, start / LOSSLESS_BLOCK, block))
			return false;
		memcpy(elements, block + start % LOSSLESS_BLOCK, size);
		return true;
	}
	for (uint64_t done = 0; done < size; done += LOSSLESS_BLOCK)
		if (chunk_decode(&coder, &in, (start + done) / LOSSLESS_BLOCK,
				 (uint8_t *)elements + done))
			return false;
	return true;
}

static int lossless_join(struct encode_job *job, const struct payload *pieces, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (pieces[i].codec == &repeats_codec)
			return -ENOTSUP;
	return chunks_join(job, pieces, count);
}

const struct codec lossless_codec = {
	.info = { "lossless", "lossless", "bit-exact and fast; knows how numbers are laid out",
		  false },
	.id = SHMBUF_CODEC_LOSSLESS,
	.on_gpu = true,
	.chunk_size = LOSSLESS_BLOCK,
	.encode = lossless_encode,
	.open = chunks_open,
	.decode = lossless_decode,
	.read_tile = lossless_read_tile,
	.join = lossless_join,
};
