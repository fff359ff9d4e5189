/* What encoding does for every codec: checks, staging, the residual, messages and pieces. */
#include "codecs/encode.h"
#include "codecs/accumulate/sum.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>

int encode_job_allocate(struct encode_job *job, uint64_t size)
{
	const struct shmbuf_tensor *input = job->input;
	int err = tensor_describe(&job->out, input->dtype, input->rank, input->shape);

	if (err)
		return err;
	job->out.codec = job->codec->id;
	job->out.encoded_size = size;
	return tensor_attach(&job->out, job->pool, input->device, size);
}

static int check_input(const struct shmbuf_tensor *tensor, const struct shmbuf_codec_spec *spec)
{
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
	if (!codec_find(spec->codec))
		return fail(EINVAL, "%d is not a codec", spec->codec);
	if (tensor->codec != SHMBUF_RAW)
		return fail(EINVAL, "the tensor is already encoded, with %s",
			    shmbuf_codec_name(tensor->codec));
	return 0;
}

int encode_check_options(const struct codec *codec, double clip, uint64_t limit)
{
	if (!(clip >= 0))
		return fail(EINVAL, "clip is a number of thresholds, and cannot be %g", clip);
	if (clip && !codec->takes_clip)
		return fail(EINVAL, "%s has no threshold to clip the residual by",
			    codec->info.name);
	if (limit && !codec->takes_limit)
		return fail(EINVAL, "%s takes no limit on the elements sent", codec->info.name);
	return 0;
}

static int make_residual(struct shmbuf_tensor *residual, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_pool *pool;
	int err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = tensor->device },
				      &pool);

	return err ? err
		   : shmbuf_tensor_zeros(residual, pool, shmbuf_accumulator_dtype(tensor->dtype),
					 tensor->rank, tensor->shape);
}

/* Point `*tensor` at a contiguous one on `device`: itself, or a copy that `stand_in` holds. */
static int stage(const struct shmbuf_tensor **tensor, struct shmbuf_tensor *stand_in, int device,
		 shmbuf_stream stream)
{
	const struct shmbuf_tensor *given = *tensor;

	stand_in->buffer = NULL;
	if (!given || (given->device == device && shmbuf_tensor_is_contiguous(given)))
		return 0;
	*tensor = stand_in;
	return tensor_clone_to(stand_in, given, device, stream);
}

/* The payload is made where the input is. Only then, being smaller, does it go to `pool`. */
static int move_payload(struct encode_job *job, struct shmbuf_pool *pool, int device)
{
	struct shmbuf_tensor made = job->out;
	int err = pool ? shmbuf_tensor_clone(&job->out, &made, pool, job->stream)
		       : tensor_clone_to(&job->out, &made, device, job->stream);

	if (!err)
		shmbuf_tensor_release(&made);
	return err;
}

static int run_job(struct encode_job *job, struct shmbuf_tensor *residual)
{
	struct shmbuf_pool *pool = job->pool;
	int home = pool ? shmbuf_pool_device(pool) : job->input->device;
	int device = job->codec->on_gpu ? job->input->device : SHMBUF_CPU;
	struct shmbuf_tensor packed_input, packed_residual;
	int err = stage(&job->input, &packed_input, device, job->stream);

	/* Where moving the payload may yet fail, the residual is changed only afterwards. */
	packed_residual.buffer = NULL;
	job->residual = residual;
	if (!err && residual && (home != device || !shmbuf_tensor_is_contiguous(residual))) {
		err = tensor_clone_to(&packed_residual, residual, device, job->stream);
		job->residual = &packed_residual;
	}
	job->pool = home == device ? pool : NULL;
	if (!err)
		err = job->codec->encode(job);
	if (!err && home != device)
		err = move_payload(job, pool, home);
	if (!err && job->residual != residual)
		err = shmbuf_tensor_copy(residual, &packed_residual, job->stream);
	shmbuf_buffer_unref(packed_residual.buffer);
	shmbuf_buffer_unref(packed_input.buffer);
	job->input = job->residual = NULL;
	return err;
}

static int encode_checked(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			  const struct shmbuf_codec_spec *spec,
			  const struct shmbuf_encode_options *options,
			  struct shmbuf_codec_state *state)
{
	const struct codec *codec = codec_find(spec->codec);
	struct shmbuf_tensor *residual = codec->info.lossy ? options->residual : NULL;
	bool is_new = residual && tensor_is_unset(residual);
	bool clips = !options->state || options->clip_every <= 1 ||
		     state->steps % options->clip_every == 0;
	struct encode_job job = {
		.codec = codec,
		.input = tensor,
		.count = shmbuf_tensor_count(tensor),
		.parameter = spec->parameter,
		.pool = options->pool,
		.stream = options->stream,
		.state = state,
		.clip = clips ? options->clip : 0,
		.limit = options->limit,
	};
	int err = codec->check_count ? codec->check_count(job.count) : 0;

	if (!err && residual)
		err = is_new ? make_residual(residual, tensor) : residual_check(residual, tensor);
	if (err)
		return err;
	err = run_job(&job, residual);
	if (!err) {
		*out = job.out;
		return 0;
	}
	shmbuf_tensor_release(&job.out);
	if (is_new)
		shmbuf_tensor_release(residual);
	return err;
}

int codec_encode(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		 const struct shmbuf_codec_spec *spec, const struct shmbuf_encode_options *options)
{
	static const struct shmbuf_encode_options defaults;

	options = options ? options : &defaults;

	int err = check_input(tensor, spec);

	if (err ||
	    (err = encode_check_options(codec_find(spec->codec), options->clip, options->limit)))
		return err;

	struct shmbuf_codec_state state =
		options->state ? *options->state : (struct shmbuf_codec_state){ 0 };

	state.steps++;
	state.sent = shmbuf_tensor_count(tensor);
	if (shmbuf_codec_applies(spec, tensor->dtype))
		err = encode_checked(out, tensor, spec, options, &state);
	else
		err = shmbuf_tensor_clone(out, tensor, options->pool, options->stream);
	if (!err && options->state)
		*options->state = state;
	return err;
}

int shmbuf_encode(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, const char *spec,
		  const struct shmbuf_encode_options *options)
{
	struct shmbuf_codec_spec parsed;
	int err = shmbuf_codec_parse(spec, &parsed);

	return err ? err : codec_encode(out, tensor, &parsed, options);
}

int encode_message(struct shmbuf_message *out, const struct shmbuf_message *message,
		   const struct shmbuf_codec_spec *spec, encode_entry_fn *encode, void *context)
{
	struct shmbuf_message encoded = { 0 };
	int err = shmbuf_message_check(message);

	if (err || (err = shmbuf_message_set_meta(&encoded, message->meta, message->meta_size)))
		return err;

	/* The table is whole before the first residual changes. */
	for (size_t i = 0; i < message->count && !err; i++)
		err = shmbuf_message_add(&encoded, message->entries[i].name,
					 &(struct shmbuf_tensor){ 0 });
	for (size_t i = 0; i < message->count && !err; i++) {
		const struct shmbuf_entry *entry = &message->entries[i];
		struct shmbuf_tensor *tensor = &encoded.entries[i].tensor;

		if (entry->tensor.codec != SHMBUF_RAW ||
		    !shmbuf_codec_applies(spec, entry->tensor.dtype))
			shmbuf_tensor_share(tensor, &entry->tensor);
		else if ((err = encode(context, tensor, entry)))
			err = fail_within(err, "tensor '%.256s'", entry->name);
	}
	*out = encoded;
	return err;
}

struct stateless {
	struct shmbuf_codec_spec spec;
	struct shmbuf_encode_options options;
};

static int encode_stateless(void *context, struct shmbuf_tensor *out,
			    const struct shmbuf_entry *entry)
{
	const struct stateless *how = context;

	return codec_encode(out, &entry->tensor, &how->spec, &how->options);
}

int shmbuf_message_encode(struct shmbuf_message *out, const struct shmbuf_message *message,
			  const char *spec, struct shmbuf_pool *pool, shmbuf_stream stream)
{
	struct stateless how = { .options = { .pool = pool, .stream = stream } };
	struct shmbuf_message encoded = { 0 };
	int err = shmbuf_codec_parse(spec, &how.spec);

	if (err || (err = encode_message(&encoded, message, &how.spec, encode_stateless, &how)))
		shmbuf_message_release(&encoded);
	else
		*out = encoded;
	return err;
}

int codec_settle(struct shmbuf_codec_spec *spec, const struct shmbuf_tensor *whole,
		 shmbuf_stream stream)
{
	int err = check_input(whole, spec);

	if (err || !shmbuf_codec_applies(spec, whole->dtype) || !codec_find(spec->codec)->settle)
		return err;

	struct shmbuf_tensor packed;
	struct encode_job job = {
		.codec = codec_find(spec->codec),
		.input = whole,
		.count = shmbuf_tensor_count(whole),
		.parameter = spec->parameter,
		.stream = stream,
	};

	if (!(err = stage(&job.input, &packed, whole->device, stream)))
		err = job.codec->settle(&job, spec);
	shmbuf_buffer_unref(packed.buffer);
	return err;
}
