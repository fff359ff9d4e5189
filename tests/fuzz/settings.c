/* What steers an encoder: its spec and its saved state. One that is accepted must work. */
#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>

#define COUNT 40
#define MAX_ENTRIES 4

/* `err` is what encoding `encoded` gave. Settings that do not suit a tensor are refused. */
static void check_encoded(int err, struct shmbuf_tensor *encoded)
{
	struct shmbuf_tensor decoded = { 0 };

	require(!err || err == -EINVAL);
	if (err)
		return;
	require(!shmbuf_decode(&decoded, encoded, NULL, NULL));
	shmbuf_tensor_release(&decoded);
	shmbuf_tensor_release(encoded);
}

static bool run_spec(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *)data, size);
	struct shmbuf_codec_spec spec;

	require(text);

	int err = shmbuf_codec_parse(text, &spec);

	require(!err || err == -EINVAL);
	for (int dtype = SHMBUF_FLOAT16; !err && dtype <= SHMBUF_FLOAT64; dtype++) {
		struct shmbuf_tensor values = seed_tensor(dtype, COUNT, 64), encoded;

		check_encoded(shmbuf_encode(&encoded, &values, text, NULL), &encoded);
		shmbuf_tensor_release(&values);
	}
	free(text);
	return !err;
}

static void seed_spec(fuzz_sink *sink)
{
	static const char *const more[] = { "delta", "adaptive:1e-3", "threshold:0x1p-120",
					    "bitmap:1e38" };

	for (size_t i = 0; i < ARRAY_SIZE(fuzz_specs) && fuzz_specs[i]; i++)
		emit_seed(sink, fuzz_specs[i], strlen(fuzz_specs[i]), NULL, 0);
	for (size_t i = 0; i < ARRAY_SIZE(more); i++)
		emit_seed(sink, more[i], strlen(more[i]), NULL, 0);
}

/* An entry: its name's prefix and letter, its dtype, rank and axes, and its elements. */
static void take_entry(struct fuzz_input *input, struct shmbuf_message *saved)
{
	static const char *const prefixes[] = { "state/", "residual/", "state", "" };
	const char *prefix = prefixes[take_number(input, 1) % ARRAY_SIZE(prefixes)];
	struct shmbuf_tensor tensor;
	int64_t shape[2];
	char name[16];

	snprintf(name, sizeof(name), "%s%c", prefix, take_number(input, 1));

	enum shmbuf_dtype dtype = take_dtype(input);
	int rank = (int)take_number(input, 1) % 3;

	for (int axis = 0; axis < rank; axis++)
		shape[axis] = take_number(input, 1) % (COUNT + 1);
	require(!shmbuf_tensor_alloc(&tensor, NULL, dtype, rank, shape));
	take_bytes(input, tensor.data, shmbuf_tensor_nbytes(&tensor));
	require(!shmbuf_message_add(saved, name, &tensor));
}

/* The input: the codec, the clip, the dtype to encode, and the entries of a saved state. */
static bool run_encoder_state(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	const char *spec = fuzz_specs[take_number(&input, 1) % SHMBUF_CODEC_END];
	struct shmbuf_encoder_options options = { .clip = take_number(&input, 1) };
	struct shmbuf_message saved = { 0 }, again;
	struct shmbuf_encoder *encoder;

	if (shmbuf_encoder_create(spec, &options, &encoder))
		return false;

	struct shmbuf_tensor values = seed_tensor(SHMBUF_FLOAT16 + take_number(&input, 1) % 4,
						  COUNT, 64),
			     encoded;

	while (input.size && saved.count < MAX_ENTRIES)
		take_entry(&input, &saved);

	int err = shmbuf_encoder_load(encoder, &saved, NULL);

	require(!err || err == -EINVAL);
	for (int step = 0; step < 3; step++)
		check_encoded(shmbuf_encoder_encode(encoder, &encoded, "x", &values, NULL, NULL),
			      &encoded);
	require(!shmbuf_encoder_save(encoder, &again, NULL) &&
		!shmbuf_encoder_load(encoder, &again, NULL));
	shmbuf_message_release(&again);
	shmbuf_message_release(&saved);
	shmbuf_tensor_release(&values);
	shmbuf_encoder_destroy(encoder);
	return !err;
}

static void seed_encoder_state(fuzz_sink *sink)
{
	struct shmbuf_tensor residual = seed_tensor(SHMBUF_FLOAT32, COUNT, 0);

	for (int codec = SHMBUF_CODEC_FP16; codec <= SHMBUF_CODEC_ADAPTIVE; codec++) {
		struct __attribute__((packed)) {
			uint8_t settings[3], state_head[5];
			double state[3];
			uint8_t residual_head[5];
		} head = { { codec, 0, 2 },
			   { 0, 'x', SHMBUF_FLOAT64, 1, 3 },
			   { 0.5, 7, 3 },
			   { 1, 'x', SHMBUF_FLOAT32, 1, COUNT } };

		emit_seed(sink, &head, sizeof(head), residual.data,
			  shmbuf_tensor_nbytes(&residual));
	}
	shmbuf_tensor_release(&residual);
}

const struct fuzz_target spec_target = { "spec", run_spec, seed_spec };
const struct fuzz_target encoder_state_target = { "encoder_state", run_encoder_state,
						  seed_encoder_state };
