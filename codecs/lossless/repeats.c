/* The form of a `lossless` payload for runs and repeats. format.h defines it. */
#include "codecs/lossless/kernels.h"
#include "codecs/lossless/lossless.h"
#include "codecs/lossless/probe.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"

#include <stdlib.h>
#include <string.h>

ISA_DECLARE(const struct probe_kernels, probe_kernels);

/* The first byte has one of these, and above it the number of bytes of padding at the end. */
enum {
	REPEATS_FILL = 1,
	REPEATS_ZSTD = 2,
};
#define PADDING_SHIFT 4

#define REPEATS_CHUNK (1024u * 1024)
#define FILL_TASK (256 * KIB)
#define ZSTD_LEVEL 1

/* The size tells the forms apart, since the host cannot read a payload on a GPU. */
static uint64_t padding_for(uint64_t raw_size, uint64_t size)
{
	return ((raw_size % 4 == 1 ? 3 : 1) - size) % 4;
}

const struct codec *lossless_form(uint64_t raw_size, uint64_t size)
{
	return padding_for(raw_size, size) ? &lossless_codec : &repeats_codec;
}

static int store(struct encode_job *job, uint8_t kind, const void *body, uint64_t size)
{
	uint64_t padding = padding_for(shmbuf_tensor_nbytes(job->input), 1 + size);
	int err = encode_job_allocate(job, 1 + size + padding);
	uint8_t *to = job->out.data;

	if (err)
		return err;
	to[0] = kind | padding << PADDING_SHIFT;
	memset(mempcpy(to + 1, body, size), 0, padding);
	return 0;
}

/* One element throughout */

bool is_fill(const struct shmbuf_tensor *tensor)
{
	uint64_t size = shmbuf_tensor_nbytes(tensor), step = shmbuf_dtype_size(tensor->dtype);

	return size > LOSSLESS_BLOCK &&
	       !memcmp(tensor->data, (const char *)tensor->data + step, size - step);
}

int fill_encode(struct encode_job *job)
{
	return store(job, REPEATS_FILL, job->input->data, shmbuf_dtype_size(job->input->dtype));
}

struct fill {
	uint8_t pattern[LOSSLESS_BLOCK];
	uint8_t *elements;
	uint64_t size;
};

static void fill_part(void *context, size_t index)
{
	const struct fill *fill = context;
	uint64_t end = MIN((index + 1) * FILL_TASK, fill->size);

	for (uint64_t at = index * FILL_TASK; at < end; at += LOSSLESS_BLOCK)
		memcpy(fill->elements + at, fill->pattern, MIN(LOSSLESS_BLOCK, end - at));
}

static void fill_decode(const struct payload *body, void *elements)
{
	struct fill fill = { .elements = elements, .size = chunks_of(body).raw_size };

	memcpy(fill.pattern, body->data, body->size);
	for (size_t size = body->size; size < LOSSLESS_BLOCK; size *= 2)
		memcpy(fill.pattern + size, fill.pattern, size);
	parallel_for(div_round_up(fill.size, FILL_TASK), fill_part, &fill);
}

/* Zstandard on the planes of each chunk */

static int encode_chunk(const struct chunk_coder *coder, uint8_t *out, const uint8_t *raw,
			uint32_t size)
{
	struct chunk_coder zstd = zstd_chunk_coder(ZSTD_LEVEL);

	if (coder->layout.planes == 1)
		return zstd.encode(&zstd, out, raw, size);

	uint8_t *planes = malloc(size);

	if (!planes)
		return -ENOMEM;
	coder->kernels->split(planes, raw, size, coder->layout.planes);

	int coded = zstd.encode(&zstd, out, planes, size);

	free(planes);
	return coded;
}

static int decode_chunk(const struct chunk_coder *coder, uint8_t *raw, uint32_t raw_size,
			const uint8_t *in, uint32_t size, bool may_overrun)
{
	struct chunk_coder zstd = zstd_chunk_coder(ZSTD_LEVEL);

	if (coder->layout.planes == 1)
		return zstd.decode(&zstd, raw, raw_size, in, size, may_overrun);

	uint8_t *planes = malloc(raw_size + LOSSLESS_OVERRUN);
	int err = planes ? zstd.decode(&zstd, planes, raw_size, in, size, may_overrun) : -ENOMEM;

	if (!err)
		coder->kernels->merge(raw, planes, raw_size, coder->layout.planes);
	free(planes);
	return err;
}

static struct chunk_coder coder_for(enum shmbuf_dtype dtype)
{
	struct chunk_coder coder = lossless_block_coder(dtype);

	coder.chunk_size = REPEATS_CHUNK;
	coder.encode = encode_chunk;
	coder.decode = decode_chunk;
	return coder;
}

bool repeats_are_likely(const struct shmbuf_tensor *tensor)
{
	return is_fill(tensor) || ISA_SELECT(probe_kernels)->probe(tensor, 0) >= 0;
}

static int measure(const struct chunk_coder *coder, const uint8_t *raw, uint64_t raw_size,
		   uint64_t *size)
{
	uint8_t *payload = NULL;
	int err = chunks_encode_private(coder, raw, raw_size, &payload, size);

	free(payload);
	return err;
}

/* Zstandard is far slower than blocks, so a large tensor is first tried around `offset`. */
static int try_part(const struct shmbuf_tensor *input, uint64_t offset, bool *promising)
{
	struct chunk_coder zstd = coder_for(input->dtype);
	struct chunk_coder blocks = lossless_block_coder(input->dtype);
	uint64_t window = (uint64_t)PROBE_WINDOW * zstd.layout.planes, length = 2 * window;
	uint64_t size = shmbuf_tensor_nbytes(input), zstd_size, blocks_size;

	*promising = size <= 4 * length;
	if (*promising)
		return 0;

	const uint8_t *part = input->data;

	part += MIN(offset - MIN(offset, window), size - length);

	int err = measure(&zstd, part, length, &zstd_size);

	if (!err)
		err = measure(&blocks, part, length, &blocks_size);
	*promising = !err && zstd_size * 5 < blocks_size * 4;
	return err;
}

int repeats_try(struct encode_job *job)
{
	const struct shmbuf_tensor *input = job->input;
	uint64_t raw_size = shmbuf_tensor_nbytes(input), blocks_size = job->out.encoded_size, size;
	int64_t offset = ISA_SELECT(probe_kernels)->probe(input, blocks_size);
	bool promising = false;
	int err = offset < 0 ? 0 : try_part(input, offset, &promising);

	if (!promising)
		return err;

	struct chunk_coder coder = coder_for(input->dtype);
	uint8_t *chunks;

	err = chunks_encode_private(&coder, input->data, raw_size, &chunks, &size);
	if (err)
		return err;
	/* Blocks are quicker to decode, so they are kept unless this saves a quarter. */
	if ((size + 4) * 4 < blocks_size * 3) {
		shmbuf_tensor_release(&job->out);
		err = store(job, REPEATS_ZSTD, chunks, size);
	}
	free(chunks);
	return err;
}

/* Reading */

/* Returns the kind, or a negative errno. */
static int open_body(const struct payload *payload, struct payload *body)
{
	uint8_t first = *(const volatile uint8_t *)payload->data;
	unsigned kind = first % (1 << PADDING_SHIFT), padding = first >> PADDING_SHIFT;

	*body = *payload;
	if (padding < MIN(4, payload->size)) {
		body->data++;
		body->size -= 1 + padding;
		if (kind == REPEATS_FILL && body->size == shmbuf_dtype_size(payload->dtype))
			return REPEATS_FILL;
		if (kind == REPEATS_ZSTD)
			return chunks_open(body) ? -EBADMSG : REPEATS_ZSTD;
	}
	return fail(EBADMSG, "the lossless payload is malformed");
}

static int repeats_open(struct payload *payload)
{
	struct payload body;
	int kind = payload->device == SHMBUF_CPU ? open_body(payload, &body) : 0;

	return MIN(kind, 0);
}

static int repeats_decode(const struct payload *payload, void *elements, shmbuf_stream stream)
{
	struct chunk_coder coder = coder_for(payload->dtype);
	struct payload body;
	int kind = open_body(payload, &body);

	(void)stream;
	if (kind == REPEATS_ZSTD)
		return chunks_decode(&coder, &body, elements);
	if (kind == REPEATS_FILL)
		fill_decode(&body, elements);
	return MIN(kind, 0);
}

const struct codec repeats_codec = {
	.info = { "lossless" },
	.id = SHMBUF_CODEC_LOSSLESS,
	.chunk_size = REPEATS_CHUNK,
	.open = repeats_open,
	.decode = repeats_decode,
};
