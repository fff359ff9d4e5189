/* shmbuf_accumulate() against a plain reference. */
#include "tests/codecs/fixtures.h"

#define MOST_INPUTS 300

struct inputs {
	size_t count;
	struct shmbuf_tensor given[MOST_INPUTS];
	const struct shmbuf_tensor *values[MOST_INPUTS]; /* decoded, on the host */
};

static void add_input(struct inputs *inputs, const struct shmbuf_tensor *values, const char *spec)
{
	struct shmbuf_tensor *payload = encoded(values, spec, NULL);

	inputs->values[inputs->count] = decoded(payload);
	inputs->given[inputs->count++] = *placed(payload);
}

/* `want` starts as what the output held. A sparse input adds nothing, not even a zero. */
static void reference_sum(struct shmbuf_tensor *want, const struct inputs *inputs,
			  const struct shmbuf_accumulate_options *options)
{
	enum shmbuf_dtype work = shmbuf_accumulator_dtype(want->dtype);
	double divisor = options->op == SHMBUF_MEAN ? (double)inputs->count : 1;
	double scale = options->has_scale ? options->scale : 1;
	bool from_out = options->add && divisor == 1 && scale == 1;

	for (size_t k = 0; k < inputs->count; k++)
		work = inputs->given[k].dtype == SHMBUF_FLOAT64 ? SHMBUF_FLOAT64 : work;
	for (int64_t i = 0; i < want->shape[0]; i++) {
		double before = (double)value_at(want, i), sum = from_out ? before : -0.0;

		for (size_t k = 0; k < inputs->count; k++) {
			double value = (double)value_at(inputs->values[k], options->first + i);

			if (value != 0 || inputs->given[k].codec != SHMBUF_CODEC_THRESHOLD ||
			    (!k && !from_out))
				sum = rounded(work, sum + value);
		}
		sum = rounded(work, rounded(work, sum / divisor) * rounded(work, scale));
		set_value(want, i, options->add && !from_out ? rounded(work, sum + before) : sum);
	}
}

static void check_sum(const struct inputs *inputs, enum shmbuf_dtype dtype,
		      struct shmbuf_accumulate_options options)
{
	int64_t count = options.count ? options.count : inputs->given->shape[0];
	struct shmbuf_tensor *want = normal_values(dtype, count, 1), *out = guarded(dtype, count);

	assert_ok(shmbuf_tensor_copy(out, want, NULL));
	reference_sum(want, inputs, &options);
	assert_ok(shmbuf_accumulate(out, inputs->given, inputs->count, &options));
	assert_same(out, want);
	assert_guards_hold(out);
}

static const char *any_spec(void)
{
	static const char *const exact[] = { "raw", "raw", "lossless", "zstd" };

	return random_below(3) ? lossy_specs[random_below(ARRAY_SIZE(lossy_specs))]
			       : exact[random_below(ARRAY_SIZE(exact))];
}

static enum shmbuf_dtype any_float(void)
{
	return random_below(3) ? SHMBUF_FLOAT32 : SHMBUF_FLOAT16 + random_below(6);
}

TEST(any_mix_of_codecs_dtypes_and_options_matches_the_reference)
{
	for (int64_t round = 0; round < by_speed(50, 25); round++) {
		int64_t count = 1 + (int64_t)random_below(round % 2 ? 9000 : 600);
		struct shmbuf_accumulate_options options = { .op = random_below(2),
							     .has_scale = !random_below(3),
							     .scale = -0.3,
							     .add = random_below(2) };
		struct inputs inputs = { 0 };

		for (uint64_t k = 1 + random_below(5); k; k--) {
			struct shmbuf_tensor *values = normal_values(any_float(), count, 1);

			set_value(values, 0, -0.0);
			add_input(&inputs, random_below(4) ? values : with_non_finite(values),
				  any_spec());
		}
		if (count > 4096 && random_below(2)) {
			options.first = 4096;
			options.count = 1 + (int64_t)random_below(count - 4096);
		}
		trying("round %d", (int)round);
		check_sum(&inputs, any_float(), options);
		release_tensors();
	}
}

TEST(each_codec_is_added_as_it_decodes)
{
	FOR_EACH(dtype, lossy_dtypes) {
		struct inputs inputs = { 0 };
		struct shmbuf_tensor *values = normal_values(*dtype, 2 * 4096 + 99, 1);

		FOR_EACH(spec, lossy_specs)
			add_input(&inputs, values, *spec);
		add_input(&inputs, values, "lossless");
		trying("%s", shmbuf_dtype_name(*dtype));
		check_sum(&inputs, *dtype, (struct shmbuf_accumulate_options){ .op = SHMBUF_MEAN });
	}
}

TEST(inputs_of_one_kind_are_added_in_order)
{
	static const char *const specs[] = { "raw", "raw", "raw", "fp16", "bf16" };

	for (int round = 0; round < 15; round++) {
		int kind = round % 5;
		enum shmbuf_dtype dtype = kind < 2 ? SHMBUF_FLOAT16 + kind : SHMBUF_FLOAT32;
		int64_t count = 4096 + 4 * (1 + (int64_t)random_below(99)) + (round % 4 == 3);
		struct shmbuf_accumulate_options options = { .op = random_below(2),
							     .add = random_below(2) };
		struct inputs inputs = { 0 };

		for (uint64_t k = 1 + random_below(9); k; k--)
			add_input(&inputs, with_non_finite(normal_values(dtype, count, 1)),
				  specs[kind]);
		if (round % 3 == 2) {
			options.first = 4096;
			options.count = count - 4096;
		}
		trying("round %d", round);
		check_sum(&inputs, round % 2 ? dtype : SHMBUF_FLOAT32, options);
		release_tensors();
	}
}

/* From 1 to 19 of them, which fill a GPU's batches of inputs, or leave the last one short. */
TEST(floats_of_the_dtype_of_the_output_match_the_reference)
{
	for (int round = 0; round < 64; round++) {
		enum shmbuf_dtype dtype = lossy_dtypes[round % 4];
		int64_t count = 1 + (int64_t)random_below(round < 32 ? 100 : 1500);
		struct inputs inputs = { 0 };

		for (uint64_t k = 1 + random_below(round < 56 ? 4 : 18); k; k--)
			add_input(&inputs,
				  k == 2 ? random_bits(dtype, count)
					 : normal_values(dtype, count, 1),
				  "raw");
		trying("round %d", round);
		check_sum(&inputs, dtype,
			  (struct shmbuf_accumulate_options){ .op = round >> 2 & 1,
							      .add = round & 8,
							      .has_scale = round & 16,
							      .scale = -0.3 });
		release_tensors();
	}
}

TEST(payloads_of_one_codec_are_added_in_order)
{
	static const char *const specs[] = { "fp8e4m3",	    "fp8e5m2",	"int8", "uint8",
					     "int16",	    "fp16",	"bf16", "threshold:0.5",
					     "threshold:3", "lossless", "int4", "bitmap:0.5" };

	for (int round = 0; round < 3 * (int)ARRAY_SIZE(specs); round++) {
		enum shmbuf_dtype dtype = lossy_dtypes[round % 3];
		int64_t tiles = strstr(specs[round / 3], "threshold") ? by_speed(3, 1) : 1;
		int64_t count =
			4096 * tiles + 4 * (1 + (int64_t)random_below(600)) + (round % 7 == 6);
		uint64_t total = round % 2 ? 9 + random_below(11) : 1 + random_below(8);
		uint64_t not_finite = random_below(2 * total);
		struct shmbuf_accumulate_options options = { .op = random_below(2),
							     .add = random_below(2) };
		struct inputs inputs = { 0 };

		for (uint64_t k = 0; k < total; k++) {
			struct shmbuf_tensor *values = normal_values(dtype, count, 1);

			add_input(&inputs, k == not_finite ? with_non_finite(values) : values,
				  specs[round / 3]);
		}
		if (round % 4 == 1) {
			options.first = 4096;
			options.count = count - 4096;
		}
		trying("%s of %s", specs[round / 3], shmbuf_dtype_name(dtype));
		check_sum(&inputs, random_below(2) ? dtype : SHMBUF_FLOAT32, options);
		release_tensors();
	}
}

TEST(every_float8_code_is_added)
{
	for (enum shmbuf_dtype dtype = SHMBUF_FLOAT8_E4M3FN; dtype <= SHMBUF_FLOAT8_E5M2; dtype++) {
		struct shmbuf_tensor *codes = zeros(dtype, 4 * 257);
		struct inputs inputs = { 0 };

		for (int64_t i = 0; i < codes->shape[0]; i++)
			set_code(codes, i, i % 257 % 256);
		for (int k = 0; k < 3; k++)
			add_input(&inputs, codes, "raw");
		check_sum(&inputs, SHMBUF_FLOAT32, (struct shmbuf_accumulate_options){ 0 });
	}
}

/* A block of a GPU takes several tiles, and unpacks inputs of the next while it is at one. */
TEST(unpacked_inputs_are_added_across_tiles)
{
	static const char *const mixes[][3] = { { "lossless", "raw", "lossless" },
						{ "raw", "lossless", "int8" },
						{ "threshold:1", "threshold:3", "bitmap:1" },
						{ "lossless", "threshold:2", "lossless" } };

	for (size_t round = 0; round < 2 * ARRAY_SIZE(mixes); round++) {
		struct inputs inputs = { 0 };

		for (size_t k = 0; k < 3; k++)
			add_input(&inputs,
				  normal_values(lossy_dtypes[(round + k) % 4], 7 * 4096 + 5, 1),
				  mixes[round / 2][k]);
		trying("round %zu", round);
		check_sum(&inputs, SHMBUF_FLOAT32,
			  (struct shmbuf_accumulate_options){ .add = round % 2 });
		release_tensors();
	}
}

TEST(hundreds_of_inputs_are_added_in_order)
{
	struct inputs inputs = { 0 };
	struct shmbuf_tensor *noise = normal_values(SHMBUF_FLOAT32, 4200 + MOST_INPUTS, 1);

	for (int k = 0; k < MOST_INPUTS; k++)
		add_input(&inputs, part_of(noise, k, 4200), k % 30 == 29 ? "threshold:1" : "raw");
	check_sum(&inputs, SHMBUF_FLOAT32, (struct shmbuf_accumulate_options){ 0 });
}

TEST(a_sum_that_bypasses_the_caches_gets_the_same_bits)
{
	static const char *const specs[] = { "raw", "bf16", "int8", "threshold:1", "bitmap:1" };
	int64_t period = 3 * 4096, count = 400 * period;
	struct shmbuf_tensor *piece = normal_values(SHMBUF_FLOAT32, period, 1);
	struct shmbuf_tensor *whole = repeated(piece, count), *out = zeros(SHMBUF_FLOAT32, count);
	struct shmbuf_accumulate_options options = { .op = SHMBUF_MEAN };

	FOR_EACH(spec, specs) {
		struct shmbuf_tensor *payload = encoded(whole, *spec, NULL);
		struct shmbuf_tensor *want = zeros(SHMBUF_FLOAT32, period);
		struct inputs small = { 0 };

		trying("%s", *spec);
		add_input(&small, piece, *spec);
		add_input(&small, piece, "raw");
		add_input(&small, piece, *spec);
		reference_sum(want, &small, &options);
		assert_ok(shmbuf_accumulate(
			out, (struct shmbuf_tensor[]){ *payload, *whole, *payload }, 3, &options));
		for (int64_t first = 0; first < count; first += period)
			assert_same(part_of(out, first, period), want);
		shmbuf_tensor_release(payload);
	}
}

static long double nearest_even_quotient(__int128 total, int divisor)
{
	__int128 floor = total / divisor - (total % divisor < 0),
		 twice_rest = 2 * (total - floor * divisor);

	return (long double)(floor +
			     (twice_rest > divisor || (twice_rest == divisor && floor % 2)));
}

TEST(integers_are_added_exactly)
{
	for (enum shmbuf_dtype dtype = SHMBUF_BOOL; dtype <= SHMBUF_UINT64; dtype++) {
		int64_t count = 4096 + 30;
		enum shmbuf_dtype wider = dtype == SHMBUF_BOOL ? dtype : SHMBUF_INT64;
		struct shmbuf_tensor *sum = zeros(wider, count), *mean = zeros(dtype, count);
		struct shmbuf_tensor *got_sum = unset_tensor(), *got_mean = unset_tensor();
		struct inputs inputs = { 0 };

		trying("%s", shmbuf_dtype_name(dtype));
		for (int k = 0; k < 3; k++)
			add_input(&inputs, random_bits(dtype, count), "raw");
		add_input(&inputs, repeated(random_bits(dtype, 1), count), "lossless");
		for (int64_t i = 0; i < count; i++) {
			__int128 total = 0;

			for (int k = 0; k < 4; k++)
				total += (__int128)value_at(inputs.values[k], i);
			set_value(sum, i, (long double)total);
			set_value(mean, i, nearest_even_quotient(total, 4));
		}
		if (shmbuf_dtype_size(dtype) < 8) {
			assert_ok(shmbuf_accumulate(
				got_sum, inputs.given, 4,
				&(struct shmbuf_accumulate_options){ .dtype = wider }));
			assert_same(got_sum, sum);
		}
		assert_ok(shmbuf_accumulate(
			got_mean, inputs.given, 4,
			&(struct shmbuf_accumulate_options){ .op = SHMBUF_MEAN }));
		assert_same(got_mean, mean);
	}
}

/* Zeros, but for the last element, which is in a short second tile. */
static struct shmbuf_tensor *ending_in(enum shmbuf_dtype dtype, __int128 last)
{
	struct shmbuf_tensor *tensor = zeros(dtype, 4096 + 9);

	set_code(tensor, 4096 + 8, (uint64_t)last);
	return placed(tensor);
}

/* a + b, of `dtype`, with each way of naming the output. */
static void check_integer_sum(enum shmbuf_dtype dtype, __int128 a, __int128 b, bool fits)
{
	enum {
		NEW,
		OUT_IS_INPUT,
		ADD,
		WRITE_BACK,
		WAYS
	};

	for (int way = NEW; way < WAYS; way++) {
		struct shmbuf_tensor inputs[] = { *ending_in(dtype, a), *ending_in(dtype, b) };
		struct shmbuf_tensor *out =
			way == NEW || way == WRITE_BACK ? unset_tensor() : &inputs[1];
		struct shmbuf_accumulate_options options = { .add = way == ADD,
							     .write_back = way == WRITE_BACK };
		int err = shmbuf_accumulate(out, inputs, way == ADD ? 1 : 2, &options);

		trying("%s, way %d", shmbuf_dtype_name(dtype), way);
		if (fits) {
			assert_ok(err);
			assert_same(out, ending_in(dtype, a + b));
		} else {
			assert_fails(err, ERANGE, shmbuf_dtype_name(dtype));
			assert_fails(err, ERANGE, "wider dtype");
			assert_same(&inputs[0], ending_in(dtype, a));
			assert_same(&inputs[1], ending_in(dtype, b));
		}
	}
}

TEST(an_integer_sum_that_does_not_fit_fails_and_loses_nothing)
{
	for (enum shmbuf_dtype dtype = SHMBUF_INT8; dtype <= SHMBUF_UINT64; dtype++) {
		bool is_signed = shmbuf_dtype_kind(dtype) == SHMBUF_KIND_INT;
		__int128 max = ((__int128)1 << (8 * shmbuf_dtype_size(dtype) - is_signed)) - 1;

		check_integer_sum(dtype, max - 1, 1, true);
		check_integer_sum(dtype, max, 1, false);
		if (is_signed) {
			check_integer_sum(dtype, -max, -1, true);
			check_integer_sum(dtype, -max, -2, false);
		}
		release_tensors();
	}
}

TEST(only_the_final_value_of_a_mixed_sum_must_fit)
{
	typedef struct shmbuf_accumulate_options options;
	struct shmbuf_tensor huge = *ending_in(SHMBUF_UINT64, UINT64_MAX);
	struct shmbuf_tensor least = *ending_in(SHMBUF_INT64, INT64_MIN);
	struct shmbuf_tensor inputs[] = { huge, huge, least, least, least, least };
	struct shmbuf_tensor halves[] = { least, least }, *out = ending_in(SHMBUF_INT8, 0);

	assert_ok(shmbuf_accumulate(out, inputs, 6, NULL));
	assert_same(out, ending_in(SHMBUF_INT8, -2));
	assert_fails(shmbuf_accumulate(ending_in(SHMBUF_UINT64, 0), inputs, 6, NULL), ERANGE,
		     "uint64");
	assert_fails(shmbuf_accumulate(ending_in(SHMBUF_INT64, 0), inputs, 1, NULL), ERANGE,
		     "fit int64");
	assert_fails(shmbuf_accumulate(unset_tensor(), halves, 2,
				       &(options){ .op = SHMBUF_MEAN, .mean_of = 1 }),
		     ERANGE, "float64");
	out = ending_in(SHMBUF_BOOL, 0);
	assert_ok(shmbuf_accumulate(out, halves, 2, NULL));
	assert_same(out, ending_in(SHMBUF_BOOL, 1));
}

TEST(a_sum_must_fit_the_inputs_that_it_is_written_back_to)
{
	static const enum shmbuf_dtype wider[] = { SHMBUF_INT64, SHMBUF_FLOAT32 };

	FOR_EACH(dtype, wider) {
		struct shmbuf_tensor inputs[] = { *ending_in(SHMBUF_INT16, 200),
						  *ending_in(SHMBUF_UINT8, 100) };
		struct shmbuf_accumulate_options options = { .write_back = true, .dtype = *dtype };

		assert_fails(shmbuf_accumulate(unset_tensor(), inputs, 2, &options), ERANGE,
			     "uint8");
		options.op = SHMBUF_MEAN;
		assert_ok(shmbuf_accumulate(unset_tensor(), inputs, 2, &options));
		assert_same(&inputs[1], ending_in(SHMBUF_UINT8, 150));
	}
}

TEST(integers_add_into_wider_and_float_outputs)
{
	struct shmbuf_tensor inputs[] = { *placed(VECTOR(SHMBUF_INT8, 127, -128)),
					  *placed(VECTOR(SHMBUF_UINT16, 65535, 1)) };
	struct shmbuf_tensor *wide = placed(VECTOR(SHMBUF_INT64, 1, 1));
	struct shmbuf_tensor *floats = placed(VECTOR(SHMBUF_FLOAT32, 1, 1));
	struct shmbuf_accumulate_options options = { .add = true };

	assert_ok(shmbuf_accumulate(wide, inputs, 2, &options));
	assert_same(wide, VECTOR(SHMBUF_INT64, 65663, -126));
	options.op = SHMBUF_MEAN;
	assert_ok(shmbuf_accumulate(floats, inputs, 2, &options));
	assert_same(floats, VECTOR(SHMBUF_FLOAT32, 32832, -62.5));
}

TEST(adding_in_several_calls_gives_the_bits_of_one)
{
	struct shmbuf_tensor *total = unset_tensor(), *in_turn = unset_tensor(),
			     *at_once = unset_tensor();
	struct inputs inputs = { 0 };

	for (int k = 0; k < 3; k++) {
		add_input(&inputs, normal_values(SHMBUF_BFLOAT16, 999, 1), lossy_specs[3 * k]);
		assert_ok(shmbuf_accumulate(
			total, &inputs.given[k], 1,
			&(struct shmbuf_accumulate_options){ .add = k, .dtype = SHMBUF_FLOAT32 }));
	}
	assert_ok(shmbuf_accumulate(
		in_turn, total, 1,
		&(struct shmbuf_accumulate_options){
			.op = SHMBUF_MEAN, .mean_of = 3, .dtype = SHMBUF_BFLOAT16 }));
	assert_ok(shmbuf_accumulate(at_once, inputs.given, 3,
				    &(struct shmbuf_accumulate_options){ .op = SHMBUF_MEAN }));
	assert_same(in_turn, at_once);
}

TEST(the_output_may_be_an_input_overlap_one_or_have_strides)
{
	struct shmbuf_tensor *values = normal_values(SHMBUF_FLOAT32, 5001, 1);

	for (int round = 0; round < 12; round++) {
		struct shmbuf_accumulate_options options = { .add = round % 2,
							     .op = round / 2 % 2 };
		struct shmbuf_tensor *whole = placed(values),
				     *outs[] = { part_of(whole, 0, 5000), part_of(whole, 1, 5000),
						 scattered(part_of(values, 0, 5000)) };
		struct shmbuf_tensor *out = outs[round / 4], *want = on_host(out);
		struct inputs inputs = { 3,
					 { *outs[2], *outs[0], *outs[0] },
					 { on_host(outs[2]), on_host(outs[0]), on_host(outs[0]) } };

		trying("round %d", round);
		reference_sum(want, &inputs, &options);
		assert_ok(shmbuf_accumulate(out, inputs.given, 3, &options));
		assert_same(out, want);
	}
}

TEST(a_mean_is_written_back_to_its_inputs)
{
	struct shmbuf_tensor inputs[] = { *placed(VECTOR(SHMBUF_FLOAT16, 1, 2)),
					  *VECTOR(SHMBUF_FLOAT16, 3, 7) };

	assert_ok(shmbuf_accumulate(
		inputs, inputs, 2,
		&(struct shmbuf_accumulate_options){ .op = SHMBUF_MEAN, .write_back = true }));
	FOR_EACH(input, inputs)
		assert_same(input, VECTOR(SHMBUF_FLOAT16, 2, 4.5));
}

static void check_refused(struct shmbuf_tensor *second, struct shmbuf_accumulate_options options,
			  const char *why)
{
	struct shmbuf_tensor inputs[] = { *zeros(SHMBUF_FLOAT32, 8), *second },
			     *out = unset_tensor();

	assert_fails(shmbuf_accumulate(out, inputs, 2, &options), EINVAL, why);
	assert_null(out->buffer);
}

TEST(bad_sums_are_refused)
{
	typedef struct shmbuf_accumulate_options options;
	struct shmbuf_tensor *fine = zeros(SHMBUF_FLOAT32, 8),
			     *payload = encoded(fine, "int8", NULL);

	check_refused(zeros(SHMBUF_FLOAT32, 9), (options){ 0 }, "input 1: its shape is (9");
	check_refused(zeros(SHMBUF_FLOAT16, 8), (options){ 0 }, "its dtype is float16");
	check_refused(zeros(SHMBUF_COMPLEX64, 8), (options){ 0 }, "cannot accumulate complex64");
	check_refused(fine, (options){ .dtype = SHMBUF_INT32 }, "float32 into int32");
	check_refused(fine, (options){ .add = true }, "no output to add to");
	check_refused(fine, (options){ .first = 4, .count = 5 }, "not within the 8");
	check_refused(payload, (options){ .first = 4, .count = 4 }, "multiple of 4096");
	check_refused(payload, (options){ .write_back = true }, "encoded");
	check_refused(fine, (options){ .op = 2 }, "unknown reduction");
	check_refused(fine, (options){ .dtype = SHMBUF_DTYPE_END }, "into unknown");
	assert_fails(shmbuf_accumulate(unset_tensor(), fine, 1, &(options){ .reserved[2] = 1 }),
		     ENOTSUP, "reserved");
	assert_fails(shmbuf_accumulate(unset_tensor(), fine, 0, NULL), EINVAL, "no inputs");
	assert_fails(shmbuf_accumulate(zeros(SHMBUF_FLOAT32, 7), fine, 1, NULL), EINVAL,
		     "output's shape");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		EVERYWHERE(any_mix_of_codecs_dtypes_and_options_matches_the_reference),
		EVERYWHERE(each_codec_is_added_as_it_decodes),
		ON_BOTH_DEVICES(inputs_of_one_kind_are_added_in_order),
		ON_EACH_ISA(floats_of_the_dtype_of_the_output_match_the_reference),
		EVERYWHERE(payloads_of_one_codec_are_added_in_order),
		ON_BOTH_DEVICES(every_float8_code_is_added),
		ON_BOTH_DEVICES(unpacked_inputs_are_added_across_tiles),
		ON_BOTH_DEVICES(hundreds_of_inputs_are_added_in_order),
		ON_EACH_ISA(a_sum_that_bypasses_the_caches_gets_the_same_bits),
		EVERYWHERE(integers_are_added_exactly),
		EVERYWHERE(an_integer_sum_that_does_not_fit_fails_and_loses_nothing),
		EVERYWHERE(only_the_final_value_of_a_mixed_sum_must_fit),
		ON_BOTH_DEVICES(a_sum_must_fit_the_inputs_that_it_is_written_back_to),
		EVERYWHERE(integers_add_into_wider_and_float_outputs),
		ON_BOTH_DEVICES(adding_in_several_calls_gives_the_bits_of_one),
		EVERYWHERE(the_output_may_be_an_input_overlap_one_or_have_strides),
		ON_BOTH_DEVICES(a_mean_is_written_back_to_its_inputs),
		RUN_ON("cpu", bad_sums_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
