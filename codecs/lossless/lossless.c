/* The `lossless` codec. docs/lossless.md describes its payload. */
#include "codecs/lossless/chunks.h"
#include "codecs/lossless/kernels.h"
#include "cudadrv/gpu.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"

#include <string.h>

/* An output of this size would push everything else out of the caches, itself included. */
#define STREAMING_SIZE (16 * MIB)

_Static_assert(LOSSLESS_OVERRUN <= CHUNK_OVERRUN, "the kernels overrun what chunks.c allows");

ISA_DECLARE(const struct lossless_kernels, lossless_kernels);

struct block_coder {
	struct chunk_coder chunks;
	const struct lossless_kernels *kernels;
	struct lossless_layout layout;
	bool streaming;
};

static const struct lossless_kernels *select_kernels(void)
{
#ifdef __x86_64__
	if (isa_current() == ISA_AVX512 &&
	    !(__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2")))
		return &lossless_kernels_avx2;
#endif
	return ISA_SELECT(lossless_kernels);
}

static int encode_block(const struct chunk_coder *chunks, uint8_t *out, const uint8_t *raw,
			uint32_t size)
{
	const struct block_coder *coder = container_of(chunks, struct block_coder, chunks);

	return coder->kernels->encode(out, raw, size, coder->layout);
}

static int decode_block(const struct chunk_coder *chunks, uint8_t *raw, uint32_t raw_size,
			const uint8_t *in, uint32_t size, bool may_overrun)
{
	const struct block_coder *coder = container_of(chunks, struct block_coder, chunks);
	uint8_t padded[LOSSLESS_BLOCK + LOSSLESS_OVERRUN];

	if (!may_overrun)
		in = memcpy(padded, in, size);
	return coder->kernels->decode(raw, raw_size, in, size, coder->layout, coder->streaming)
		       ? 0
		       : -EBADMSG;
}

static struct block_coder coder_for(enum shmbuf_dtype dtype)
{
	return (struct block_coder){ .chunks = { LOSSLESS_BLOCK, encode_block, decode_block },
				     .kernels = select_kernels(),
				     .layout = lossless_layout_of(dtype) };
}

static int launch_encode(struct gpu_call *call, struct encode_job *job, uint64_t raw_size)
{
	struct lossless_encode_args args = { .raw_size = raw_size,
					     .layout = lossless_layout_of(job->input->dtype) };
	uint64_t blocks = chunk_count(raw_size, LOSSLESS_BLOCK);
	uint64_t progress_size = (LOSSLESS_FIRST_BLOCK + blocks) * sizeof(*args.progress);
	struct shmbuf_tensor in, out;
	void *progress;
	int err;

	if ((err = gpu_operand(call, job->input, GPU_READ | GPU_CONTIGUOUS, &in)) ||
	    (err = gpu_operand(call, &job->out, GPU_WRITE | GPU_ALIGNED, &out)) ||
	    (err = gpu_scratch(call, progress_size, &progress)) ||
	    (err = gpu_fill(call, progress, 0, progress_size)))
		return err;
	args.raw = in.data;
	args.payload = out.data;
	args.progress = progress;
	err = GPU_LAUNCH(call, "lossless_encode", blocks, 32, &args);
	return err ? err
		   : gpu_read(call, &job->out.encoded_size, args.progress + LOSSLESS_PAYLOAD_SIZE,
			      sizeof(job->out.encoded_size));
}

static int encode_on_gpu(struct encode_job *job)
{
	struct gpu_call call;
	uint64_t raw_size;
	int err;

	if (!job->count)
		return encode_job_allocate(job, 0);
	if ((err = chunks_allocate(job, LOSSLESS_BLOCK, &raw_size)) ||
	    (err = gpu_begin(&call, job->input->device, job->stream)))
		return err;
	return gpu_end(&call, launch_encode(&call, job, raw_size));
}

static int lossless_encode(struct encode_job *job)
{
	struct block_coder coder = coder_for(job->input->dtype);

	return job->input->device == SHMBUF_CPU ? chunks_encode(&coder.chunks, job)
						: encode_on_gpu(job);
}

static int lossless_open(struct payload *payload)
{
	return chunks_open(LOSSLESS_BLOCK, payload);
}

static int decode_on_gpu(const struct payload *payload, void *elements, shmbuf_stream stream)
{
	struct lossless_decode_args args = { chunks_of(payload), elements,
					     lossless_layout_of(payload->dtype) };
	uint64_t blocks = chunk_count(args.in.raw_size, LOSSLESS_BLOCK);
	struct gpu_call call;
	int err;

	if (!blocks)
		return 0;
	err = gpu_begin(&call, payload->device, stream);
	if (err)
		return err;
	return gpu_end(&call, GPU_LAUNCH(&call, "lossless_decode",
					 div_round_up(blocks, LOSSLESS_DECODE_WARPS),
					 32 * LOSSLESS_DECODE_WARPS, &args));
}

static int lossless_decode(const struct payload *payload, void *elements, shmbuf_stream stream)
{
	struct block_coder coder = coder_for(payload->dtype);

	if (payload->device != SHMBUF_CPU)
		return decode_on_gpu(payload, elements, stream);
	coder.streaming = chunks_of(payload).raw_size >= STREAMING_SIZE &&
			  (uintptr_t)elements % CACHE_LINE == 0;
	return chunks_decode(&coder.chunks, payload, elements);
}

static bool lossless_read_tile(const struct payload *payload, int64_t first, void *elements)
{
	struct block_coder coder = coder_for(payload->dtype);
	struct chunked in = chunks_of(payload);
	uint64_t element_size = shmbuf_dtype_size(payload->dtype), start = first * element_size;
	uint64_t size = MIN(CODEC_TILE * element_size, in.raw_size - start);
	uint8_t block[LOSSLESS_BLOCK];

	if (CODEC_TILE * element_size < LOSSLESS_BLOCK) {
		if (chunk_decode(&coder.chunks, &in, start / LOSSLESS_BLOCK, block))
			return false;
		memcpy(elements, block + start % LOSSLESS_BLOCK, size);
		return true;
	}
	for (uint64_t done = 0; done < size; done += LOSSLESS_BLOCK)
		if (chunk_decode(&coder.chunks, &in, (start + done) / LOSSLESS_BLOCK,
				 (uint8_t *)elements + done))
			return false;
	return true;
}

static int lossless_join(struct encode_job *job, const struct payload *pieces, size_t count)
{
	return chunks_join(LOSSLESS_BLOCK, job, pieces, count);
}

const struct codec lossless_codec = {
	.info = { "lossless", "lossless", "bit-exact and fast; knows how numbers are laid out",
		  false },
	.id = SHMBUF_CODEC_LOSSLESS,
	.on_gpu = true,
	.encode = lossless_encode,
	.open = lossless_open,
	.decode = lossless_decode,
	.read_tile = lossless_read_tile,
	.join = lossless_join,
};
