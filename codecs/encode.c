/* What encoding does for every codec: checks, staging and the residual. */
#include "codecs/encode.h"
#include "codecs/accumulate/sum.h"
#include "codecs/delta/delta.h"
#include "shmbuf/base/error.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/tensor.h"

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

static int check_input(const struct shmbuf_tensor *tensor)
{
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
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

int encode_check_has_base(const struct shmbuf_codec_spec *spec, bool has_base)
{
	if (spec->codec == SHMBUF_CODEC_DELTA && !has_base)
		return fail(EINVAL, "delta needs a base to encode against");
	if (spec->codec != SHMBUF_CODEC_DELTA && has_base)
		return fail(EINVAL, "%s takes no base; delta does", shmbuf_codec_name(spec->codec));
	return 0;
}

static int make_residual(struct shmbuf_tensor *residual, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_pool *pool;
	int err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = tensor->device },
				      &pool);

	if (!err)
		err = shmbuf_tensor_zeros(residual, pool, shmbuf_accumulator_dtype(tensor->dtype),
					  tensor->rank, tensor->shape);
	if (!err)
		residual->buffer->sender = NULL; /* it outlasts the send that makes it */
	return err;
}

/* Point `*tensor` at a contiguous one on `device`: itself, or a copy that `copy` holds. */
static int stage(const struct shmbuf_tensor **tensor, struct shmbuf_tensor *copy, int device,
		 shmbuf_stream stream)
{
	const struct shmbuf_tensor *given = *tensor;

	copy->buffer = NULL;
	if (!given || (given->device == device && shmbuf_tensor_is_contiguous(given)))
		return 0;
	*tensor = copy;
	return tensor_clone_to(copy, given, device, stream);
}

/* The payload is made on the input's device and then moved, since it is the smaller of the two. */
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
	int target = pool ? shmbuf_pool_device(pool) : job->input->device;
	int device = job->codec->on_gpu ? job->input->device : SHMBUF_CPU;
	struct shmbuf_tensor packed_input, packed_residual, packed_base = { 0 };

	job->residual = residual;
	job->pool = target == device ? pool : NULL;

	/* This is just a cast, which follows strides itself. */
	bool is_cast = job->codec->plain_dtype && !residual && device == SHMBUF_CPU;

	packed_input.buffer = NULL;

	int err = is_cast ? 0 : stage(&job->input, &packed_input, device, job->stream);

	if (err)
		return err;
	err = stage(&job->residual, &packed_residual, device, job->stream);
	if (!err)
		err = stage(&job->base, &packed_base, device, job->stream);
	if (!err)
		err = job->codec->encode(job);
	if (!err && target != device)
		err = move_payload(job, pool, target);
	if (!err && job->residual != residual)
		err = shmbuf_tensor_copy(residual, &packed_residual, job->stream);
	shmbuf_buffer_unref(packed_base.buffer);
	shmbuf_buffer_unref(packed_residual.buffer);
	shmbuf_buffer_unref(packed_input.buffer);
	job->input = job->residual = job->base = NULL;
	return err;
}

static int run_with_residual(struct encode_job *job, struct shmbuf_tensor *residual,
			     struct shmbuf_tensor *backup)
{
	bool is_new = tensor_is_unset(residual);
	int device = job->input->device;
	int err =
		is_new ? make_residual(residual, job->input) : residual_check(residual, job->input);

	if (err)
		return err;
	/* A codec undoes its own failures, but neither clipping nor a failed move of the payload.
	 */
	if (job->clip || (job->pool && shmbuf_pool_device(job->pool) != device))
		err = tensor_clone_to(backup, residual, device, job->stream);
	if (!err)
		err = run_job(job, residual);
	if (err && is_new)
		shmbuf_tensor_release(residual);
	else if (err && !tensor_is_unset(backup))
		shmbuf_tensor_copy(residual, backup, job->stream);
	return err;
}

static int encode_checked(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			  const struct shmbuf_codec_spec *spec,
			  const struct shmbuf_encode_options *options,
			  struct shmbuf_codec_state *state, struct shmbuf_tensor *backup)
{
	const struct codec *codec = codec_find(spec->codec);
	bool clips = !options->state || options->clip_every <= 1 ||
		     state->steps % options->clip_every == 0;
	struct encode_job job = {
		.codec = codec,
		.input = tensor,
		.count = shmbuf_tensor_count(tensor),
		.parameter = spec->parameter,
		.pool = options->pool,
		.stream = options->stream,
		.base = options->base && !tensor_is_unset(options->base) ? options->base : NULL,
		.state = state,
		.clip = clips ? options->clip : 0,
		.limit = options->limit,
	};
	int err = codec->check_count ? codec->check_count(job.count) : 0;

	if (err)
		return err;
	err = codec->info.lossy && options->residual
		      ? run_with_residual(&job, options->residual, backup)
		      : run_job(&job, NULL);
	if (err)
		shmbuf_tensor_release(&job.out);
	else
		*out = job.out;
	return err;
}

int encode_with_backup(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		       const struct shmbuf_codec_spec *spec,
		       const struct shmbuf_encode_options *options, struct shmbuf_tensor *backup)
{
	struct shmbuf_codec_state state =
		options->state ? *options->state : (struct shmbuf_codec_state){ 0 };

	if (check_reserved(options) || check_reserved(&state))
		return -ENOTSUP;

	int err = check_input(tensor);

	if (err)
		return err;
	err = encode_check_options(codec_find(spec->codec), options->clip, options->limit);
	if (!err)
		err = encode_check_has_base(spec, options->base);
	if (!err && options->base && !tensor_is_unset(options->base))
		err = delta_check_base(tensor, options->base);
	if (err)
		return err;
	state.steps++;
	state.sent = shmbuf_tensor_count(tensor);
	if (shmbuf_codec_applies(spec, tensor->dtype))
		err = encode_checked(out, tensor, spec, options, &state, backup);
	else
		err = shmbuf_tensor_clone(out, tensor, options->pool, options->stream);
	if (!err && options->state)
		*options->state = state;
	return err;
}

int codec_encode(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		 const struct shmbuf_codec_spec *spec, const struct shmbuf_encode_options *options)
{
	static const struct shmbuf_encode_options defaults;
	struct shmbuf_tensor backup = { 0 };
	int err = encode_with_backup(out, tensor, spec, options ? options : &defaults, &backup);

	shmbuf_buffer_unref(backup.buffer);
	return err;
}

int shmbuf_encode(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, const char *spec,
		  const struct shmbuf_encode_options *options)
{
	struct shmbuf_codec_spec parsed;
	int err = shmbuf_codec_parse(spec, &parsed);

	return err ? err : codec_encode(out, tensor, &parsed, options);
}

int codec_resolve(struct shmbuf_codec_spec *spec, const struct shmbuf_tensor *whole,
		  shmbuf_stream stream)
{
	int err = check_input(whole);

	if (err || !shmbuf_codec_applies(spec, whole->dtype) || !codec_find(spec->codec)->resolve)
		return err;

	struct shmbuf_tensor packed;
	struct encode_job job = {
		.codec = codec_find(spec->codec),
		.input = whole,
		.count = shmbuf_tensor_count(whole),
		.parameter = spec->parameter,
		.stream = stream,
	};

	err = stage(&job.input, &packed, whole->device, stream);
	if (err)
		return err;
	err = job.codec->resolve(&job, spec);
	shmbuf_buffer_unref(packed.buffer);
	return err;
}
