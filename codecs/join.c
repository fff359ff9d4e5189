/* Joining the payloads of a tensor's pieces into one. */
#include "codecs/codec.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

static int open_pieces(struct payload *opened, const struct shmbuf_tensor *pieces, size_t count,
		       int64_t *total)
{
	for (size_t i = 0; i < count; i++) {
		const struct shmbuf_tensor *piece = &pieces[i];
		int err = shmbuf_tensor_check(piece);

		if (err)
			return err;
		err = payload_open(&opened[i], piece, 0, shmbuf_tensor_count(piece));
		if (err)
			return err;
		if (piece->codec != pieces->codec || piece->dtype != pieces->dtype ||
		    piece->device != SHMBUF_CPU || *total % CODEC_TILE ||
		    __builtin_add_overflow(*total, opened[i].count, total))
			return fail(EBADMSG, "piece %zu does not continue the ones before it", i);
	}
	return 0;
}

static int concatenate(struct encode_job *job, const struct payload *pieces, size_t count)
{
	int err = encode_job_allocate(job, job->codec->size(job->codec, pieces->dtype, job->count));
	char *to = job->out.data;

	for (size_t i = 0; i < count && !err; i++)
		if (pieces[i].size)
			to = mempcpy(to, pieces[i].data, pieces[i].size);
	return err;
}

static int encode_again(struct encode_job *job, const struct payload *pieces, size_t count)
{
	struct shmbuf_codec_spec spec = { job->codec->id, job->codec->parameter.fallback };
	struct shmbuf_tensor whole, no_base = { 0 };
	struct shmbuf_encode_options options = {
		.pool = job->pool,
		.base = spec.codec == SHMBUF_CODEC_DELTA ? &no_base : NULL,
	};
	int err = shmbuf_tensor_alloc(&whole, NULL, pieces->dtype, 1, &job->count);

	if (err)
		return err;

	char *to = whole.data;

	for (size_t i = 0; i < count && !err; i++) {
		err = pieces[i].codec->decode(&pieces[i], to, NULL);
		to += pieces[i].count * shmbuf_dtype_size(pieces->dtype);
	}
	if (!err)
		err = codec_encode(&job->out, &whole, &spec, &options);
	shmbuf_tensor_release(&whole);
	return err;
}

int codec_join(struct shmbuf_tensor *out, const struct shmbuf_tensor *pieces, size_t count,
	       struct shmbuf_pool *pool)
{
	if (!count)
		return fail(EINVAL, "there are no pieces to join");

	struct payload *opened = calloc(count, sizeof(*opened));
	struct shmbuf_tensor whole;
	struct encode_job job = { .codec = codec_find(pieces->codec),
				  .input = &whole,
				  .state = &(struct shmbuf_codec_state){ 0 },
				  .pool = pool };
	int err = opened ? open_pieces(opened, pieces, count, &job.count) : fail_alloc();

	if (!err)
		err = tensor_describe(&whole, pieces->dtype, 1, &job.count);
	if (!err) {
		err = (job.codec->size ? concatenate : job.codec->join)(&job, opened, count);
		if (err == -ENOTSUP)
			err = encode_again(&job, opened, count);
	}
	if (err)
		shmbuf_tensor_release(&job.out);
	else
		*out = job.out;
	free(opened);
	return err;
}
