/* The `lossless` codec. format.h describes its payload. */
#include "codecs/lossless/lossless.h"

#include "codecs/accumulate/sum.h"
#include "codecs/encode.h"
#include "codecs/lossless/kernels.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"

#include <string.h>

/* An output of this size cannot stay in the caches, so it gets non-temporal stores. */
#define STREAMING_SIZE (16 * MIB)

ISA_DECLARE(const struct lossless_kernels, lossless_kernels);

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

static int encode_on_gpu(struct encode_job *job)
{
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
		err = gpu_read(&call, &job->out.encoded_size, args.progress + LOSSLESS_PAYLOAD_SIZE,
			       sizeof(job->out.encoded_size));
	return gpu_end(&call, err);
}

static int lossless_encode(struct encode_job *job)
{
	if (job->input->device != SHMBUF_CPU)
		return job->count ? encode_on_gpu(job) : encode_job_allocate(job, 0);
	if (is_fill(job->input))
		return fill_encode(job);

	struct chunk_coder coder = lossless_block_coder(job->input->dtype);
	int err = chunks_encode(&coder, job);

	return err ? err : repeats_try(job);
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
