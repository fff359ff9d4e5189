/* threshold, bitmap, flexible and adaptive. */
#include "tests/codecs/fixtures.h"

static int64_t count_non_zero(const struct shmbuf_tensor *values)
{
	int64_t count = 0;

	for (int64_t i = 0; i < values->shape[0]; i++)
		count += isfinite(value_at(values, i)) && value_at(values, i) != 0;
	return count;
}

static float threshold_of(const struct shmbuf_tensor *payload)
{
	return ((const float *)on_host(payload)->data)[2];
}

/* The threshold and the form are taken from the payload where the rule has none. */
static struct shmbuf_tensor *check_sparse(const struct shmbuf_tensor *values,
					  struct shmbuf_tensor *residual, const char *spec,
					  struct sparse_rule rule)
{
	int64_t count = values->shape[0];
	struct shmbuf_codec_state counts = { 0 };
	struct shmbuf_encode_options options = { .residual = residual ? placed(residual) : NULL,
						 .state = &counts,
						 .clip = rule.clip,
						 .limit = rule.limit };
	struct shmbuf_tensor *input = placed(values), *payload = encoded(input, spec, &options);
	struct shmbuf_tensor *words = zeros(SHMBUF_UINT32, 2 * count + 8);
	struct shmbuf_tensor *want = zeros(values->dtype, count),
			     *out = guarded(values->dtype, count);

	trying("%s, %d of %s, limit %d", spec, (int)count, shmbuf_dtype_name(values->dtype),
	       (int)rule.limit);
	if (!rule.threshold) {
		rule.threshold = threshold_of(payload);
		rule.bitmap = payload->codec == SHMBUF_CODEC_BITMAP;
	}
	words->encoded_size = reference_sparse(words->data, want, values, residual, rule);
	words->dtype = values->dtype;
	words->shape[0] = count;
	words->codec = rule.bitmap ? SHMBUF_CODEC_BITMAP : SHMBUF_CODEC_THRESHOLD;
	assert_same(payload, words);
	assert_same(input, values);
	assert_int_equal(counts.sent, count_non_zero(want));
	if (residual)
		assert_same(options.residual, residual);
	assert_ok(shmbuf_decode(out, payload, NULL, NULL));
	assert_same(out, want);
	assert_guards_hold(out);
	return payload;
}

static void check_both_forms(const struct shmbuf_tensor *values, struct shmbuf_tensor *residual,
			     float threshold, double clip)
{
	char spec[64];

	for (int bitmap = 0; bitmap < 2; bitmap++) {
		snprintf(spec, sizeof(spec), "%s:%.9g", bitmap ? "bitmap" : "threshold", threshold);
		check_sparse(values, residual, spec,
			     (struct sparse_rule){ threshold, bitmap, bitmap, clip });
	}
}

TEST(messages_match_words_worked_out_by_hand)
{
	struct shmbuf_tensor *values = placed(VECTOR(SHMBUF_FLOAT32, 1, 0.9, -0.5, -3, -0.4));
	const int32_t sparse[] = { 2, 5, 0x3f800000, 0, 1, -4 };
	const int32_t bitmap[] = { 5, 5, 0x3f800000, 1, 0xc0009 };

	assert_memory_equal(on_host(encoded(values, "threshold:1", NULL))->data, sparse,
			    sizeof(sparse));
	assert_memory_equal(on_host(encoded(values, "bitmap:1", NULL))->data, bitmap,
			    sizeof(bitmap));
}

TEST(every_dtype_and_density_matches_the_reference)
{
	FOR_EACH(dtype, lossy_dtypes) {
		int64_t count = 4096 + 777;
		struct shmbuf_tensor *values = normal_values(*dtype, count, 1);

		check_both_forms(values, NULL, 2.6F, 0);
		check_both_forms(values, normal_values(*dtype, count, 1), 0.01F, 0);
		check_both_forms(with_non_finite(values),
				 normal_values(shmbuf_accumulator_dtype(*dtype), count, 1), 0.7F,
				 1.5);
		check_both_forms(random_bits(*dtype, 999), zeros(*dtype, 999), 1, 0);
		check_both_forms(random_bits(*dtype, 999), NULL, 1, 0);
		check_both_forms(VECTOR(*dtype, 1, -1, 0.5, -0.5, 0.99, -0.99, -0.49, -0.0), NULL,
				 1, 0);
		release_tensors();
	}
}

TEST(every_short_length_matches_the_reference)
{
	for (int64_t count = 0; count < 70; count += by_speed(1, 16))
		check_both_forms(normal_values(SHMBUF_FLOAT32, count, 1),
				 zeros(SHMBUF_FLOAT32, count), 0.5F, 0);
}

TEST(chunks_join_up_whatever_lies_in_each)
{
	int64_t chunk = by_speed(65536, 4096), count = 3 * chunk + 100;
	struct shmbuf_tensor *values = repeated(normal_values(SHMBUF_FLOAT32, 5003, 1), count);

	memset((float *)values->data + chunk, 0, chunk * sizeof(float));
	set_value(values, 2 * chunk + 41, NAN);
	check_both_forms(values, NULL, 1, 0);
	check_both_forms(values, zeros(SHMBUF_FLOAT32, count), 1, 0);
}

TEST(a_limit_leaves_the_later_matches_in_the_residual)
{
	int64_t count = by_speed(70000, 9000);
	struct shmbuf_tensor *values = with_non_finite(normal_values(SHMBUF_FLOAT32, count, 1));
	const uint64_t limits[] = { 1, count / 5, count * 0.31, count - 1, count + 1 };

	FOR_EACH(limit, limits)
		check_sparse(values, zeros(SHMBUF_FLOAT32, count), "threshold:1",
			     (struct sparse_rule){ 1, .limit = *limit });
}

TEST(flexible_steps_by_a_fraction_below_the_finite_peak)
{
	FOR_EACH(dtype, lossy_dtypes) {
		struct shmbuf_tensor *values = with_non_finite(normal_values(*dtype, 5000, 1));
		struct shmbuf_tensor *residual = zeros(*dtype, 5000);

		set_value(values, 4500, -6);
		set_value(residual, 4500, -2);
		check_sparse(values, residual, "flexible:0.75", (struct sparse_rule){ 2 });
	}

	struct shmbuf_tensor *just_below_one = VECTOR(SHMBUF_FLOAT64, 0, 1 - 0x1p-40);

	assert_int_equal(
		count_non_zero(decoded(encoded(placed(just_below_one), "flexible:0", NULL))), 1);
	assert_int_equal(
		encoded(placed(zeros(SHMBUF_FLOAT32, 99)), "flexible:0.1", NULL)->encoded_size, 16);
}

TEST(adaptive_sends_the_smaller_form)
{
	struct shmbuf_tensor *values = normal_values(SHMBUF_FLOAT32, 6000, 1e-4);
	struct sparse_rule any = { 0 };

	assert_int_equal(
		check_sparse(values, zeros(SHMBUF_FLOAT32, 6000), "adaptive:0.05", any)->codec,
		SHMBUF_CODEC_THRESHOLD);
	assert_int_equal(
		check_sparse(values, zeros(SHMBUF_FLOAT32, 6000), "adaptive:0.08", any)->codec,
		SHMBUF_CODEC_BITMAP);
	check_sparse(zeros(SHMBUF_FLOAT32, 0), NULL, "adaptive", any);
	check_sparse(zeros(SHMBUF_FLOAT16, 500), NULL, "adaptive", any);
	check_sparse(VECTOR(SHMBUF_FLOAT32, NAN, INFINITY), NULL, "adaptive", any);
}

TEST(adaptive_holds_its_density_as_the_data_changes)
{
	int64_t count = 20000;
	struct shmbuf_codec_state steering = { 0 };
	struct shmbuf_encode_options options = { .residual = unset_tensor(), .state = &steering };

	for (int era = 0; era < 3; era++) {
		struct shmbuf_tensor *noise = normal_values(SHMBUF_FLOAT32, 2 * count,
							    (double[]){ 1e-6, 1e-2, 5e-3 }[era]);
		uint64_t sent = 0;

		for (int step = 0; step < 60; step++) {
			encoded(part_of(noise, (int64_t)random_below(count), count),
				"adaptive:0.01", &options);
			sent += step >= 20 ? steering.sent : 0;
		}
		assert_in_range(sent / 40, 140, 280);
	}
}

TEST(clipping_waits_for_its_turn)
{
	struct shmbuf_codec_state counts = { 0 };
	struct shmbuf_encode_options options = {
		.residual = unset_tensor(), .state = &counts, .clip = 5, .clip_every = 3
	};
	struct shmbuf_tensor *values = placed(VECTOR(SHMBUF_FLOAT32, 11, -11));
	const double left[] = { 10, 20, 5, 15 };

	FOR_EACH(rest, left) {
		encoded(values, "threshold:1", &options);
		assert_same(options.residual, VECTOR(SHMBUF_FLOAT32, *rest, -*rest));
	}
}

TEST(more_elements_than_a_position_can_name_are_refused)
{
	struct shmbuf_tensor *huge = zeros(SHMBUF_FLOAT32, 1), *residual = unset_tensor();

	huge->shape[0] = (int64_t)1 << 40;
	huge->strides[0] = 0;
	for (size_t i = 8; i < ARRAY_SIZE(lossy_specs); i++)
		assert_fails(shmbuf_encode(unset_tensor(), huge, lossy_specs[i],
					   &(struct shmbuf_encode_options){ .residual = residual }),
			     E2BIG, "past the limit of 2147483647");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		EVERYWHERE(messages_match_words_worked_out_by_hand),
		EVERYWHERE(every_dtype_and_density_matches_the_reference),
		EVERYWHERE(every_short_length_matches_the_reference),
		EVERYWHERE(chunks_join_up_whatever_lies_in_each),
		ON_BOTH_DEVICES(a_limit_leaves_the_later_matches_in_the_residual),
		EVERYWHERE(flexible_steps_by_a_fraction_below_the_finite_peak),
		EVERYWHERE(adaptive_sends_the_smaller_form),
		RUN_ON("cpu", adaptive_holds_its_density_as_the_data_changes),
		ON_BOTH_DEVICES(clipping_waits_for_its_turn),
		RUN_ON("cpu", more_elements_than_a_position_can_name_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
