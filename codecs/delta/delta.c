/* The `delta` codec. codecs/lossless/format.h describes its payload. */
#include "codecs/delta/delta.h"

#include "codecs/delta/chunk.h"
#include "codecs/lossless/lossless.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"
#include "shmbuf/tensor/walk.h"

#include <stdlib.h>
#include <string.h>

/* No `lossless` payload starts so, except one raw block: it is neither a stage nor an offset. */
static const uint8_t signature[8] = { 0x0f, 'd', 'e', 'l', 't', 'a', 1, 0xff };

bool delta_needs_base(const struct payload *payload)
{
	uint64_t raw_size = chunks_of(payload).raw_size;

	return payload->size >= sizeof(signature) &&
	       (raw_size > LOSSLESS_BLOCK || payload->size < raw_size) &&
	       !memcmp(payload->data, signature, sizeof(signature));
}

static struct payload after_signature(const struct payload *payload)
{
	struct payload chunks = *payload;

	chunks.data += sizeof(signature);
	chunks.size -= sizeof(signature);
	return chunks;
}

static struct payload as_lossless(const struct payload *payload)
{
	struct payload alone = *payload;

	alone.codec = lossless_form(chunks_of(payload).raw_size, payload->size);
	return alone;
}

static bool are_alike(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	return a->dtype == b->dtype && tensor_same_shape(a, b);
}

const struct shmbuf_tensor *delta_base_for(const struct shmbuf_tensor *tensor,
					   const struct shmbuf_tensor *found)
{
	static const struct shmbuf_tensor none;

	return found && are_alike(tensor, found) ? found : &none;
}

int delta_check_base(const struct shmbuf_tensor *tensor, const struct shmbuf_tensor *base)
{
	int err = shmbuf_tensor_check(base);

	if (err)
		return fail_within(err, "the base");
	if (base->codec != SHMBUF_RAW)
		return fail(EINVAL, "the base is encoded, with %s; decode it first",
			    shmbuf_codec_name(base->codec));
	if (!are_alike(tensor, base))
		return fail(EINVAL, "the base is %s of shape %s, but the tensor is %s of shape %s",
			    shmbuf_dtype_name(base->dtype), format_shape(base).text,
			    shmbuf_dtype_name(tensor->dtype), format_shape(tensor).text);
	return 0;
}

/* Encoding */

static int encode_alone(struct encode_job *job)
{
	struct encode_job alone = *job;

	alone.codec = &lossless_codec;

	int err = lossless_codec.encode(&alone);

	job->out = alone.out;
	job->out.codec = SHMBUF_CODEC_DELTA;
	return err;
}

static int delta_encode(struct encode_job *job)
{
	const struct shmbuf_tensor *input = job->input;
	uint64_t raw_size = shmbuf_tensor_nbytes(input), size;
	struct delta_coder coder;
	uint8_t *chunks;

	if (!job->base || !raw_size)
		return encode_alone(job);
	delta_coder_init(&coder, input->dtype, input->data, job->base->data);

	int err = chunks_encode_private(&coder.chunks, input->data, raw_size, &chunks, &size);

	if (err)
		return err;

	uint64_t total = sizeof(signature) + size;
	bool smaller =
		coder.used_base && total < coder.lossless_floor && !repeats_are_likely(input);

	if (!smaller) {
		err = encode_alone(job);
		smaller = !err && coder.used_base && total < job->out.encoded_size;
	}
	if (smaller) {
		shmbuf_tensor_release(&job->out);
		err = encode_job_allocate(job, total);
	}
	if (smaller && !err)
		parallel_memcpy(mempcpy(job->out.data, signature, sizeof(signature)), chunks,
				(int64_t)size);
	free(chunks);
	return err;
}

/* Decoding */

static int delta_open(struct payload *payload)
{
	if (payload->device != SHMBUF_CPU)
		return 0;

	struct payload inner =
		delta_needs_base(payload) ? after_signature(payload) : as_lossless(payload);

	return inner.codec->id == SHMBUF_CODEC_DELTA ? chunks_open(&inner)
						     : inner.codec->open(&inner);
}

static int delta_decode(const struct payload *payload, void *elements, shmbuf_stream stream)
{
	struct payload alone = as_lossless(payload);

	if (delta_needs_base(payload))
		return fail(EINVAL, "a delta needs its base to be decoded, and none was given");

	int err = alone.codec->open(&alone);

	return err ? err : alone.codec->decode(&alone, elements, stream);
}

static int decode_chunks(const struct delta_coder *coder, const struct payload *payload)
{
	struct payload chunks = after_signature(payload);
	int err = chunks_open(&chunks);

	if (!err)
		err = chunks_decode(&coder->chunks, &chunks, (void *)coder->raw);
	if (err == DELTA_WRONG_BASE)
		return fail(EINVAL,
			    "wrong base: it differs from the one that the delta was encoded "
			    "against");
	return err;
}

int delta_check(const struct payload *payload, const void *base)
{
	struct delta_coder coder;

	delta_coder_init(&coder, payload->dtype, base, base);
	coder.chunks.check_only = true;
	return decode_chunks(&coder, payload);
}

int delta_apply(const struct payload *payload, const void *base, void *elements, bool checked)
{
	struct delta_coder coder;

	delta_coder_init(&coder, payload->dtype, elements, base);
	coder.checked = checked;
	return decode_chunks(&coder, payload);
}

/* Joining */

/* Turn a piece that stands alone into chunks of values, in memory that the caller frees. */
static int make_chunks(struct payload *piece, uint8_t **chunks)
{
	struct shmbuf_tensor values;
	struct delta_coder coder;
	int err = shmbuf_tensor_alloc(&values, NULL, piece->dtype, 1, &piece->count);

	if (err)
		return err;
	delta_coder_init(&coder, piece->dtype, values.data, NULL);
	err = delta_decode(piece, values.data, NULL);
	if (!err)
		err = chunks_encode_private(&coder.chunks, values.data,
					    shmbuf_tensor_nbytes(&values), chunks, &piece->size);
	piece->data = (const char *)*chunks;
	shmbuf_tensor_release(&values);
	return err;
}

static int join_chunks(struct encode_job *job, struct payload *pieces, size_t count)
{
	uint8_t **made = calloc(count, sizeof(*made));
	int err = made ? 0 : fail_alloc();

	for (size_t i = 0; i < count && !err; i++) {
		if (delta_needs_base(&pieces[i])) {
			pieces[i] = after_signature(&pieces[i]);
			err = chunks_open(&pieces[i]);
		} else {
			err = make_chunks(&pieces[i], &made[i]);
		}
	}
	if (!err)
		err = chunks_join_after(job, pieces, count, sizeof(signature));
	if (!err)
		memcpy(job->out.data, signature, sizeof(signature));
	for (size_t i = 0; made && i < count; i++)
		free(made[i]);
	free(made);
	/* Without the base, the pieces cannot be encoded again. */
	return err == -ENOTSUP ? fail(EBADMSG, "a piece of a delta ends within a chunk") : err;
}

static int delta_join(struct encode_job *job, const struct payload *pieces, size_t count)
{
	struct payload *inner = calloc(count, sizeof(*inner));
	bool needs_base = false;
	int err = 0;

	if (!inner)
		return fail_alloc();
	for (size_t i = 0; i < count; i++)
		needs_base |= delta_needs_base(&pieces[i]);
	for (size_t i = 0; i < count && !err; i++) {
		inner[i] = needs_base ? pieces[i] : as_lossless(&pieces[i]);
		err = inner[i].codec->open(&inner[i]);
	}
	if (!err)
		err = (needs_base ? join_chunks(job, inner, count)
				  : lossless_codec.join(job, inner, count));
	free(inner);
	return err;
}

const struct codec delta_codec = {
	.info = { "delta", "delta",
		  "bit-exact; only what differs from a base that the receiver has", false },
	.id = SHMBUF_CODEC_DELTA,
	.chunk_size = DELTA_CHUNK,
	.encode = delta_encode,
	.open = delta_open,
	.decode = delta_decode,
	.join = delta_join,
};
