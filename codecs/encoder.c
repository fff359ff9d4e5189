/* The encoder: a codec with a table of residuals, which can be saved and loaded. */
#include "codecs/accumulate/sum.h"
#include "codecs/delta/delta.h"
#include "codecs/encode.h"
#include "codecs/match.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <stdio.h>
#include <stdlib.h>

#define RESIDUAL_PREFIX "residual/"
#define STATE_PREFIX "state/"

/* A saved state is `threshold`, `steps` and `sent`, as float64. */
#define STATE_VALUES 3

struct shmbuf_encoder {
	struct shmbuf_codec_spec spec;
	struct shmbuf_encoder_options options;
	struct residuals residuals;
};

int shmbuf_encoder_create(const char *spec, const struct shmbuf_encoder_options *options,
			  struct shmbuf_encoder **out)
{
	struct shmbuf_encoder made = { .options = options ? *options
							  : (struct shmbuf_encoder_options){ 0 } };
	int err = check_reserved(&made.options);

	if (err)
		return err;
	err = shmbuf_codec_parse(spec, &made.spec);
	if (err)
		return err;
	if (made.spec.codec == SHMBUF_CODEC_DELTA)
		return fail(EINVAL,
			    "delta needs a base with each call, which an encoder does not take");
	err = encode_check_options(codec_find(made.spec.codec), made.options.clip,
				   made.options.limit);
	if (err)
		return err;

	struct shmbuf_encoder *encoder = malloc(sizeof(*encoder));

	if (!encoder)
		return fail_alloc();
	*encoder = made;
	*out = encoder;
	return 0;
}

void shmbuf_encoder_reset(struct shmbuf_encoder *encoder)
{
	residuals_clear(&encoder->residuals);
}

void shmbuf_encoder_destroy(struct shmbuf_encoder *encoder)
{
	if (encoder)
		residuals_clear(&encoder->residuals);
	free(encoder);
}

int shmbuf_encoder_encode(struct shmbuf_encoder *encoder, struct shmbuf_tensor *out,
			  const char *name, const struct shmbuf_tensor *tensor,
			  struct shmbuf_pool *pool, shmbuf_stream stream)
{
	bool has_residual = !encoder->options.no_residual &&
			    shmbuf_codec_info(encoder->spec.codec)->lossy &&
			    shmbuf_codec_applies(&encoder->spec, tensor->dtype);
	struct residual *kept;
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
	name = name ? name : "";
	err = has_residual ? residuals_get(&encoder->residuals, name, tensor, stream, &kept)
			   : residuals_add(&encoder->residuals, name, &kept);
	if (err)
		return err;

	struct shmbuf_encode_options options = {
		.pool = pool,
		.stream = stream,
		.residual = has_residual ? &kept->tensor : NULL,
		.state = &kept->state,
		.clip = encoder->options.clip,
		.clip_every = encoder->options.clip_every,
		.limit = encoder->options.limit,
	};

	kept->previous_state = kept->state;
	shmbuf_tensor_release(&kept->backup);
	return encode_with_backup(out, tensor, &encoder->spec, &options, &kept->backup);
}

/* Restore the residual: from its backup, or else as residual + encoded - input. */
static void take_back(struct residual *kept, const struct shmbuf_tensor *input,
		      const struct shmbuf_tensor *encoded, shmbuf_stream stream)
{
	struct sum sum = {
		.out = &kept->tensor,
		.inputs = encoded,
		.input_count = 1,
		.count = shmbuf_tensor_count(input),
		.rule = { 1, 1, shmbuf_accumulator_dtype(input->dtype), .add = true },
		.stream = stream,
	};

	kept->state = kept->previous_state;
	if (!tensor_is_unset(&kept->backup)) {
		shmbuf_tensor_copy(&kept->tensor, &kept->backup, stream);
		return;
	}
	if (tensor_is_unset(&kept->tensor) || sum_run(&sum))
		return;
	sum.inputs = input;
	sum.rule.scale = -1;
	sum.rule.finite_only = true;
	sum_run(&sum);
}

void shmbuf_encoder_take_back(struct shmbuf_encoder *encoder, const struct shmbuf_message *message,
			      const struct shmbuf_message *encoded, shmbuf_stream stream)
{
	for (size_t i = 0; i < encoded->count; i++) {
		const struct shmbuf_entry *entry = &message->entries[i];
		const struct shmbuf_tensor *payload = &encoded->entries[i].tensor;
		struct residual *kept = residuals_find(&encoder->residuals, entry->name);

		if (kept && entry->tensor.codec == SHMBUF_RAW && payload->codec != SHMBUF_RAW)
			take_back(kept, &entry->tensor, payload, stream);
	}
}

/* A tie is encoded under its first name, unless another has a residual of its own to send. */
static bool follows_tie(struct shmbuf_encoder *encoder, const char *name)
{
	struct residual *kept = residuals_find(&encoder->residuals, name);

	if (!kept)
		return true;
	kept->previous_state = kept->state;
	return tensor_is_unset(&kept->tensor);
}

/* `encoded` has the names already, so that adding one cannot fail after a residual has changed. */
static int encode_entries(struct shmbuf_encoder *encoder, struct shmbuf_message *encoded,
			  const struct shmbuf_message *message, const struct shmbuf_message *base,
			  struct shmbuf_pool *pool, shmbuf_stream stream)
{
	const struct shmbuf_tensor **bases;
	uint32_t *ties = NULL;
	int err = message_find_bases(message, base, &bases);

	if (!err)
		err = message_find_ties(message, &ties);
	for (size_t i = 0; i < message->count && !err; i++) {
		const struct shmbuf_tensor *input = &message->entries[i].tensor;
		struct shmbuf_tensor *tensor = &encoded->entries[i].tensor;
		const char *name = message->entries[i].name;

		if (input->codec != SHMBUF_RAW ||
		    !codec_applies_in_message(&encoder->spec, input->dtype, input->rank))
			shmbuf_tensor_share(tensor, input);
		else if (is_tied(ties, i) && follows_tie(encoder, name))
			shmbuf_tensor_share(tensor, &encoded->entries[ties[i]].tensor);
		else if (bases)
			err = codec_encode(
				tensor, input, &encoder->spec,
				&(struct shmbuf_encode_options){
					pool, stream, .base = delta_base_for(input, bases[i]) });
		else
			err = shmbuf_encoder_encode(encoder, tensor, name, input, pool, stream);
		if (err)
			error_prefix("tensor '%.256s'", name);
	}
	free(ties);
	free(bases);
	return err;
}

static int encode_message(struct shmbuf_encoder *encoder, struct shmbuf_message *out,
			  const struct shmbuf_message *message, const struct shmbuf_message *base,
			  struct shmbuf_pool *pool, shmbuf_stream stream)
{
	struct shmbuf_message encoded = { 0 };
	int err = shmbuf_message_check(message);

	if (err)
		return err;
	err = shmbuf_message_set_meta(&encoded, message->meta, message->meta_size);
	if (!err)
		err = shmbuf_message_set_structure(&encoded, message->structure);
	for (size_t i = 0; i < message->count && !err; i++)
		err = shmbuf_message_add(&encoded, message->entries[i].name,
					 &(struct shmbuf_tensor){ 0 });
	if (!err)
		err = encode_entries(encoder, &encoded, message, base, pool, stream);
	if (err) {
		shmbuf_encoder_take_back(encoder, message, &encoded, stream);
		shmbuf_message_release(&encoded);
		return err;
	}
	*out = encoded;
	return 0;
}

int shmbuf_encoder_encode_message(struct shmbuf_encoder *encoder, struct shmbuf_message *out,
				  const struct shmbuf_message *message, struct shmbuf_pool *pool,
				  shmbuf_stream stream)
{
	return encode_message(encoder, out, message, NULL, pool, stream);
}

int shmbuf_message_encode(struct shmbuf_message *out, const struct shmbuf_message *message,
			  const char *spec, struct shmbuf_pool *pool, shmbuf_stream stream)
{
	struct shmbuf_encoder encoder = { .options.no_residual = true };
	int err = shmbuf_codec_parse(spec, &encoder.spec);

	if (err)
		return err;
	err = encode_message(&encoder, out, message, NULL, pool, stream);
	residuals_clear(&encoder.residuals);
	return err;
}

int shmbuf_message_encode_delta(struct shmbuf_message *out, const struct shmbuf_message *message,
				const struct shmbuf_message *base, struct shmbuf_pool *pool,
				shmbuf_stream stream)
{
	struct shmbuf_encoder encoder = { .spec.codec = SHMBUF_CODEC_DELTA };
	int err = encode_check_has_base(&encoder.spec, base);

	return err ? err : encode_message(&encoder, out, message, base, pool, stream);
}

struct shmbuf_tensor *shmbuf_encoder_residual(struct shmbuf_encoder *encoder, const char *name)
{
	struct residual *kept = residuals_find(&encoder->residuals, name ? name : "");

	return kept && !tensor_is_unset(&kept->tensor) ? &kept->tensor : NULL;
}

struct shmbuf_codec_state *shmbuf_encoder_state(struct shmbuf_encoder *encoder, const char *name)
{
	struct residual *kept = residuals_find(&encoder->residuals, name ? name : "");

	return kept ? &kept->state : NULL;
}

static struct shmbuf_tensor state_view(double *values)
{
	return (struct shmbuf_tensor){ .data = values,
				       .dtype = SHMBUF_FLOAT64,
				       .rank = 1,
				       .shape = { STATE_VALUES },
				       .strides = { 1 } };
}

static int save_tensor(struct shmbuf_message *saved, const char *prefix, const char *name,
		       const struct shmbuf_tensor *tensor, shmbuf_stream stream)
{
	char full_name[SHMBUF_MAX_NAME + 2];
	struct shmbuf_tensor copy;
	int err = tensor_clone_to(&copy, tensor, SHMBUF_CPU, stream);

	if (err)
		return err;
	/* A name that is cut here is still long enough to be refused. */
	snprintf(full_name, sizeof(full_name), "%s%s", prefix, name);
	err = shmbuf_message_add(saved, full_name, &copy);
	if (err)
		shmbuf_tensor_release(&copy);
	return err;
}

int shmbuf_encoder_save(const struct shmbuf_encoder *encoder, struct shmbuf_message *out,
			shmbuf_stream stream)
{
	struct shmbuf_message saved = { 0 };
	int err = 0;

	for (const struct residual *kept = encoder->residuals.first; kept && !err;
	     kept = kept->next) {
		double values[STATE_VALUES] = { kept->state.threshold, (double)kept->state.steps,
						(double)kept->state.sent };
		struct shmbuf_tensor state = state_view(values);

		err = save_tensor(&saved, STATE_PREFIX, kept->name, &state, NULL);
		if (!err && !tensor_is_unset(&kept->tensor))
			err = save_tensor(&saved, RESIDUAL_PREFIX, kept->name, &kept->tensor,
					  stream);
	}
	if (err)
		shmbuf_message_release(&saved);
	else
		*out = saved;
	return err;
}

static int load_state(struct shmbuf_codec_state *state, const struct shmbuf_tensor *saved,
		      shmbuf_stream stream)
{
	double values[STATE_VALUES];
	struct shmbuf_tensor view = state_view(values);
	int err = shmbuf_decode(&view, saved, NULL, stream);

	if (err)
		return err;
	for (int i = 0; i < STATE_VALUES; i++)
		if (!(values[i] >= 0 && values[i] <= (i ? 0x1p63 : DBL_MAX)))
			return fail(EINVAL, "%g is out of range", values[i]);
	*state = (struct shmbuf_codec_state){ values[0], (uint64_t)values[1], (uint64_t)values[2] };
	return 0;
}

static int load_entry(struct residuals *residuals, const struct shmbuf_entry *entry,
		      shmbuf_stream stream)
{
	bool is_state = !strncmp(entry->name, STATE_PREFIX, strlen(STATE_PREFIX));
	const struct shmbuf_tensor *tensor = &entry->tensor;
	struct residual *kept;

	if ((!is_state && strncmp(entry->name, RESIDUAL_PREFIX, strlen(RESIDUAL_PREFIX)) != 0) ||
	    shmbuf_dtype_kind(tensor->dtype) != SHMBUF_KIND_FLOAT)
		return fail(EINVAL, "it is not one that an encoder saves");

	int err = residuals_add(residuals, strchr(entry->name, '/') + 1, &kept);

	if (err || is_state)
		return err ? err : load_state(&kept->state, tensor, stream);
	return shmbuf_cast(&kept->tensor, tensor, shmbuf_accumulator_dtype(tensor->dtype), NULL,
			   stream);
}

int shmbuf_encoder_load(struct shmbuf_encoder *encoder, const struct shmbuf_message *saved,
			shmbuf_stream stream)
{
	struct residuals loaded = { 0 };
	int err = shmbuf_message_check(saved);

	for (size_t i = 0; i < saved->count && !err; i++) {
		err = load_entry(&loaded, &saved->entries[i], stream);
		if (err)
			err = fail_within(err, "tensor '%.256s'", saved->entries[i].name);
	}
	residuals_clear(err ? &loaded : &encoder->residuals);
	if (!err)
		encoder->residuals = loaded;
	return err;
}
