/* Specs, residuals, encoders and messages, for every lossy codec. */
#include "tests/codecs/fixtures.h"

static struct shmbuf_encoder *new_encoder(const char *spec)
{
	struct shmbuf_encoder *encoder;

	assert_ok(shmbuf_encoder_create(spec, NULL, &encoder));
	return encoder;
}

static struct shmbuf_tensor *next_payload(struct shmbuf_encoder *encoder, const char *name,
					  const struct shmbuf_tensor *values)
{
	struct shmbuf_tensor *payload = unset_tensor();

	assert_ok(shmbuf_encoder_encode(encoder, payload, name, values, NULL, NULL));
	return payload;
}

static void add_entry(struct shmbuf_message *message, const char *name,
		      const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor handle;

	shmbuf_tensor_share(&handle, tensor);
	assert_ok(shmbuf_message_add(message, name, &handle));
}

static void assert_close(const struct shmbuf_tensor *got, const struct shmbuf_tensor *want)
{
	got = on_host(got);
	for (int64_t i = 0; i < want->shape[0]; i++)
		if (!(fabsl(value_at(got, i) - value_at(want, i)) < 1e-5))
			fail_msg("%s: element %d is %Lg, not %Lg", being_tried(), (int)i,
				 value_at(got, i), value_at(want, i));
}

TEST(specs_are_parsed_or_explained)
{
	static const char *const bad[] = { "threshold:",   "threshold:0",   "threshold:-1",
					   "threshold:1x", "threshold:nan", "bitmap:inf",
					   "flexible:1",   "adaptive:2",    "bf16:1" };
	struct shmbuf_codec_spec spec;

	assert_ok(shmbuf_codec_parse("threshold:1e-4", &spec));
	assert_true(spec.codec == SHMBUF_CODEC_THRESHOLD && spec.parameter == 1e-4);
	assert_ok(shmbuf_codec_parse("adaptive", &spec));
	assert_true(spec.codec == SHMBUF_CODEC_ADAPTIVE && spec.parameter == 1e-3);
	assert_ok(shmbuf_codec_parse(NULL, &spec));
	assert_int_equal(spec.codec, SHMBUF_CODEC_RAW);
	FOR_EACH(text, bad)
		assert_fails(shmbuf_codec_parse(*text, &spec), EINVAL, *text);
	assert_fails(shmbuf_codec_parse("int", &spec), EINVAL, "there are raw, fp16, bf16");
	assert_fails(shmbuf_codec_parse("", &spec), EINVAL, "unknown codec");
}

TEST(bad_options_are_refused)
{
	struct shmbuf_tensor *values = zeros(SHMBUF_FLOAT32, 4);
	const struct {
		const char *spec, *why;
		struct shmbuf_encode_options options;
	} cases[] = {
		{ "int8", "residual's shape", { .residual = zeros(SHMBUF_FLOAT32, 5) } },
		{ "int8", "residual's dtype", { .residual = zeros(SHMBUF_FLOAT16, 4) } },
		{ "int8", "overlaps the input", { .residual = values } },
		{ "int8", "no threshold to clip", { .clip = 1 } },
		{ "bitmap:1", "no limit", { .limit = 1 } },
		{ "bitmap:1", "cannot be -1", { .clip = -1 } },
	};

	FOR_EACH(row, cases)
		assert_fails(shmbuf_encode(unset_tensor(), values, row->spec, &row->options),
			     EINVAL, row->why);
	assert_fails(shmbuf_encode(unset_tensor(), encoded(values, "bf16", NULL), "int8", NULL),
		     EINVAL, "already encoded");
}

TEST(options_of_a_later_release_are_refused)
{
	struct shmbuf_codec_state later = { .reserved[2] = 1 };
	const struct shmbuf_encode_options cases[] = { { .reserved[2] = 1 }, { .state = &later } };
	struct shmbuf_encoder *encoder;

	FOR_EACH(options, cases)
		assert_fails(
			shmbuf_encode(unset_tensor(), zeros(SHMBUF_FLOAT32, 4), "int8", options),
			ENOTSUP, "reserved");
	assert_fails(shmbuf_encoder_create("int8",
					   &(struct shmbuf_encoder_options){ .reserved[0] = 1 },
					   &encoder),
		     ENOTSUP, "reserved");
}

TEST(with_a_residual_a_half_sends_its_limit_and_keeps_the_rest)
{
	static const struct {
		const char *spec;
		enum shmbuf_dtype dtype;
		double value, sent;
	} cases[] = {
		{ "fp16", SHMBUF_FLOAT32, 1e5, 65504 },
		{ "fp16", SHMBUF_FLOAT64, 1e15, 65504 },
		{ "fp16", SHMBUF_BFLOAT16, 0x1p20, 65536 },
		{ "bf16", SHMBUF_FLOAT16, 65504, 65280 },
		{ "bf16", SHMBUF_FLOAT32, FLT_MAX, 0x1.fep127 },
	};

	FOR_EACH(row, cases) {
		struct shmbuf_encode_options options = { .residual = unset_tensor() };
		struct shmbuf_tensor *values =
			VECTOR(row->dtype, row->value, -row->value, 1, -INFINITY, NAN);
		double rest = row->value - row->sent;

		trying("%s of %s", row->spec, shmbuf_dtype_name(row->dtype));
		assert_same(decoded(encoded(placed(values), row->spec, &options)),
			    VECTOR(row->dtype, row->sent, -row->sent, 1, -INFINITY, NAN));
		assert_same(options.residual,
			    VECTOR(shmbuf_accumulator_dtype(row->dtype), rest, -rest, 0, 0, 0));
	}
}

TEST(a_message_that_clipped_can_be_taken_back)
{
	struct shmbuf_tensor *small = placed(VECTOR(SHMBUF_FLOAT32, 0.5, -3));
	struct shmbuf_message message = { 0 }, out;
	struct shmbuf_encoder *encoder;

	assert_ok(shmbuf_encoder_create("threshold:1",
					&(struct shmbuf_encoder_options){ .clip = 5 }, &encoder));
	next_payload(encoder, "w", small);
	add_entry(&message, "w", placed(VECTOR(SHMBUF_FLOAT32, 100, -100)));
	assert_ok(shmbuf_encoder_encode_message(encoder, &out, &message, NULL, NULL));
	assert_same(shmbuf_encoder_residual(encoder, "w"), VECTOR(SHMBUF_FLOAT32, 5, -5));
	shmbuf_encoder_take_back(encoder, &message, &out, NULL);
	assert_same(shmbuf_encoder_residual(encoder, "w"), VECTOR(SHMBUF_FLOAT32, 0.5, -2));
	shmbuf_message_release(&out);
	shmbuf_message_release(&message);
	shmbuf_encoder_destroy(encoder);
}

TEST(integers_pass_through_and_any_shape_is_kept)
{
	struct shmbuf_tensor *integers = random_bits(SHMBUF_INT64, 9);
	struct shmbuf_tensor *scalar = placed(VECTOR(SHMBUF_FLOAT32, -INFINITY));

	scalar->rank = 0;
	FOR_EACH(spec, lossy_specs) {
		trying("%s", *spec);
		assert_same(encoded(placed(integers), *spec, NULL), integers);
		assert_same(decoded(encoded(scalar, *spec, NULL)), scalar);
		assert_int_equal(decoded(encoded(scalar, *spec, NULL))->rank, 0);
		assert_int_equal(
			decoded(encoded(placed(zeros(SHMBUF_FLOAT32, 0)), *spec, NULL))->shape[0],
			0);
	}
}

TEST(strides_and_devices_change_nothing)
{
	struct shmbuf_tensor *values = normal_values(SHMBUF_FLOAT32, 3000, 1);
	struct shmbuf_encode_options options = { 0 };

	assert_ok(shmbuf_pool_default(NULL, &options.pool));
	FOR_EACH(spec, lossy_specs) {
		struct shmbuf_tensor *residual = normal_values(SHMBUF_FLOAT32, 3000, 1);

		trying("%s", *spec);
		options.residual = scattered(residual);

		struct shmbuf_tensor *payload = encoded(scattered(values), *spec, &options);

		assert_int_equal(payload->device, SHMBUF_CPU);
		assert_same(payload,
			    encoded(values, *spec,
				    &(struct shmbuf_encode_options){ .residual = residual }));
		assert_same(options.residual, residual);
	}
}

/* Returns a bit for each codec that a payload had. */
static unsigned check_nothing_is_lost(const char *spec, int steps)
{
	struct shmbuf_encoder *encoder = new_encoder(spec);
	struct shmbuf_tensor *owed = zeros(SHMBUF_FLOAT64, 1000);
	unsigned codecs = 0;

	trying("%s", spec);
	for (int step = 0; step < steps; step++) {
		struct shmbuf_tensor *values =
			normal_values(SHMBUF_FLOAT32, 1000, step % 4 < 2 ? 1 : 0.01);
		struct shmbuf_tensor *payload = next_payload(encoder, "w", placed(values));
		struct shmbuf_tensor *sent = decoded(payload);

		for (int64_t i = 0; i < 1000; i++)
			set_value(owed, i,
				  value_at(owed, i) + value_at(values, i) - value_at(sent, i));
		codecs |= 1U << payload->codec;
	}
	assert_close(shmbuf_encoder_residual(encoder, "w"), owed);
	assert_int_equal(shmbuf_encoder_state(encoder, "w")->steps, steps);
	shmbuf_encoder_destroy(encoder);
	return codecs;
}

TEST(what_was_sent_plus_the_residual_is_what_was_put_in)
{
	FOR_EACH(spec, lossy_specs)
		check_nothing_is_lost(*spec, 3);
	assert_int_equal(check_nothing_is_lost("adaptive:0.06", 12),
			 1 << SHMBUF_CODEC_THRESHOLD | 1 << SHMBUF_CODEC_BITMAP);
}

TEST(a_saved_encoder_carries_on_with_the_same_bits)
{
	struct shmbuf_encoder *first = new_encoder("adaptive:0.02"),
			      *second = new_encoder("adaptive:0.02");
	struct shmbuf_tensor *values = placed(normal_values(SHMBUF_BFLOAT16, 3000, 1));
	const char *path = scratch_path("encoder.safetensors");
	struct shmbuf_message saved, loaded, foreign = { 0 };

	next_payload(first, "a/b", values);
	next_payload(first, "a/b", values);
	next_payload(second, "forgotten", values);
	assert_ok(shmbuf_encoder_save(first, &saved, NULL));
	assert_ok(shmbuf_file_save(path, &saved, NULL));
	assert_ok(shmbuf_file_load(path, NULL, &loaded));
	assert_ok(shmbuf_encoder_load(second, &loaded, NULL));
	assert_null(shmbuf_encoder_state(second, "forgotten"));

	add_entry(&foreign, "weights", values);
	assert_fails(shmbuf_encoder_load(second, &foreign, NULL), EINVAL, "'weights'");
	for (int step = 0; step < 2; step++)
		assert_same(next_payload(second, "a/b", values),
			    next_payload(first, "a/b", values));
	assert_int_equal(shmbuf_encoder_state(second, "a/b")->steps, 4);

	assert_fails(shmbuf_encoder_encode(first, unset_tensor(), "a/b", part_of(values, 0, 5),
					   NULL, NULL),
		     EINVAL, "shape");
	shmbuf_encoder_reset(first);
	next_payload(first, "a/b", part_of(values, 0, 5));
	shmbuf_message_release(&foreign);
	shmbuf_message_release(&loaded);
	shmbuf_message_release(&saved);
	shmbuf_encoder_destroy(second);
	shmbuf_encoder_destroy(first);
}

TEST(a_message_keeps_its_names_meta_and_integers)
{
	struct shmbuf_tensor *floats = VECTOR(SHMBUF_FLOAT32, 1, 257),
			     *ids = VECTOR(SHMBUF_INT32, 1, 257);
	struct shmbuf_message message = { 0 }, out;

	add_entry(&message, "x", placed(floats));
	add_entry(&message, "ids", placed(ids));
	assert_ok(shmbuf_message_set_meta(&message, "note", 4));
	assert_ok(shmbuf_message_encode(&out, &message, "bf16", NULL, NULL));
	shmbuf_message_release(&message);
	assert_int_equal(shmbuf_message_find(&out, "x")->codec, SHMBUF_CODEC_BF16);
	assert_ok(shmbuf_message_decode(&out, SHMBUF_CPU, NULL));
	assert_int_equal(shmbuf_message_find(&out, "ids")->device, SHMBUF_CPU);
	assert_same(shmbuf_message_find(&out, "x"), VECTOR(SHMBUF_FLOAT32, 1, 256));
	assert_same(shmbuf_message_find(&out, "ids"), ids);
	assert_memory_equal(out.meta, "note", 4);
	shmbuf_message_release(&out);
}

TEST(a_message_that_fails_leaves_the_residuals_as_they_were)
{
	FOR_EACH(spec, lossy_specs) {
		struct shmbuf_encoder *encoder = new_encoder(*spec);
		struct shmbuf_tensor *values = normal_values(SHMBUF_FLOAT32, 500, 1);
		struct shmbuf_message message = { 0 }, out;

		trying("%s", *spec);
		next_payload(encoder, "good", placed(values));
		next_payload(encoder, "reshaped", placed(values));

		struct shmbuf_tensor *before = on_host(shmbuf_encoder_residual(encoder, "good"));

		for (int i = 0; i < 2; i++) {
			set_value(values, i, i ? NAN : -INFINITY);
			set_value(before, i, 0);
		}
		add_entry(&message, "good", placed(values));
		add_entry(&message, "reshaped", placed(zeros(SHMBUF_FLOAT32, 3)));
		assert_fails(shmbuf_encoder_encode_message(encoder, &out, &message, NULL, NULL),
			     EINVAL, "tensor 'reshaped'");
		assert_close(shmbuf_encoder_residual(encoder, "good"), before);
		assert_int_equal(shmbuf_encoder_state(encoder, "good")->steps, 1);
		shmbuf_message_release(&message);
		shmbuf_encoder_destroy(encoder);
	}
}

TEST(a_full_pool_takes_nothing_from_the_residual)
{
	struct shmbuf_tensor *values = placed(normal_values(SHMBUF_FLOAT32, 5000, 1));
	struct shmbuf_tensor *before = normal_values(SHMBUF_FLOAT32, 5000, 1);
	struct shmbuf_encode_options options = { .residual = placed(before) };

	assert_ok(shmbuf_pool_create(
		&(struct shmbuf_pool_options){ .device = test_device, .budget = 1 },
		&options.pool));
	FOR_EACH(spec, lossy_specs) {
		trying("%s", *spec);
		assert_fails(shmbuf_encode(unset_tensor(), values, *spec, &options), ENOMEM, NULL);
		assert_close(options.residual, before);
	}
	options.clip = 1;
	assert_fails(shmbuf_encode(unset_tensor(), values, "threshold:0.1", &options), ENOMEM,
		     NULL);
	assert_close(options.residual, before);
	shmbuf_pool_destroy(options.pool);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(specs_are_parsed_or_explained),
		RUN_ON("cpu", bad_options_are_refused),
		RUN_ON("cpu", options_of_a_later_release_are_refused),
		EVERYWHERE(with_a_residual_a_half_sends_its_limit_and_keeps_the_rest),
		ON_BOTH_DEVICES(a_message_that_clipped_can_be_taken_back),
		ON_BOTH_DEVICES(integers_pass_through_and_any_shape_is_kept),
		ON_BOTH_DEVICES(strides_and_devices_change_nothing),
		ON_BOTH_DEVICES(what_was_sent_plus_the_residual_is_what_was_put_in),
		ON_BOTH_DEVICES(a_saved_encoder_carries_on_with_the_same_bits),
		ON_BOTH_DEVICES(a_message_keeps_its_names_meta_and_integers),
		ON_BOTH_DEVICES(a_message_that_fails_leaves_the_residuals_as_they_were),
		ON_BOTH_DEVICES(a_full_pool_takes_nothing_from_the_residual),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
