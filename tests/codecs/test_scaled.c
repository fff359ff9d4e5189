/* The codecs of a fixed size: fp16, bf16 and the scaled ones. */
#include "tests/codecs/fixtures.h"

#define BLOCK 256

static const char *const scaled_specs[] = {
	"fp8e4m3", "fp8e5m2", "int8", "uint8", "int16", "int4"
};

/* Each block is of another kind: any size, one sign, constant, zero, extreme, or any bits. */
static struct shmbuf_tensor *varied_blocks(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor *values = random_bits(dtype, count);
	double largest = largest_of(dtype), least = (double)value_of_code(dtype, 1);

	for (int64_t first = 0; first < count; first += BLOCK) {
		double size = ldexp(largest / 8, -(int)random_below(ilogb(largest) - ilogb(least)));

		for (int64_t i = first; i < MIN(first + BLOCK, count); i++) {
			double noise = random_normal(), sign = copysign(1, noise);
			double kinds[] = { noise,
					   noise * size,
					   (noise / 8 - 5) * size,
					   size,
					   0 * sign,
					   i % 3 ? largest * sign : noise,
					   least * round(noise * 4),
					   -largest,
					   0x1p-12 * noise + (i % BLOCK == 9) };

			if (first / BLOCK % 10 < 9)
				set_value(values, i, kinds[first / BLOCK % 10]);
		}
	}
	return values;
}

struct block_range {
	long double low, high;
};

static struct block_range range_of_block(const struct shmbuf_tensor *values, int64_t first,
					 int64_t length)
{
	struct block_range range = { INFINITY, -INFINITY };

	for (int64_t i = first; i < MIN(first + length, values->shape[0]); i++) {
		long double value = value_at(values, i);

		if (isfinite(value))
			range = (struct block_range){ MIN(range.low, value),
						      MAX(range.high, value) };
	}
	return range;
}

/* The bounds that docs/codecs.md states. */
static long double stated_bound(const struct shmbuf_tensor *payload, struct block_range block,
				long double value, long double result)
{
	long double peak = MAX(-block.low, block.high);
	long double bounds[SHMBUF_CODEC_END] = {
		[SHMBUF_CODEC_FP8E4M3] = fabsl(value) / 16,
		[SHMBUF_CODEC_FP8E5M2] = fabsl(value) / 8,
		[SHMBUF_CODEC_INT8] = peak / 252,
		[SHMBUF_CODEC_UINT8] = (block.high - block.low) / 504,
		[SHMBUF_CODEC_INT16] = peak / 65532,
		[SHMBUF_CODEC_INT4] = peak / 12,
	};
	long double half_unit = payload->dtype == SHMBUF_FLOAT16
					? MAX(fabsl(result) / 2048, 0x1p-25)
				: payload->dtype == SHMBUF_BFLOAT16 ? fabsl(result) / 256
								    : 0;

	return bounds[payload->codec] + peak * 0x1p-18 + half_unit +
	       (payload->dtype == SHMBUF_FLOAT64 ? DBL_MIN : FLT_MIN);
}

static void check_bound(const struct shmbuf_tensor *values, const struct shmbuf_tensor *payload,
			const struct shmbuf_tensor *results)
{
	struct block_range block = { 0 };
	int64_t length = payload->codec == SHMBUF_CODEC_INT4 ? BLOCK / 2 : BLOCK;

	for (int64_t i = 0; i < values->shape[0]; i++) {
		long double value = value_at(values, i), result = value_at(results, i);

		if (i % length == 0)
			block = range_of_block(values, i, length);
		if (isfinite(value) ? !isfinite(result) ||
					      fabsl(result - value) >
						      stated_bound(payload, block, value, result)
				    : result != value && !(isnan(value) && isnan(result)))
			fail_msg("%s: element %d, %Lg, came back as %Lg", being_tried(), (int)i,
				 value, result);
	}
}

static void check_scaled(const struct shmbuf_tensor *values, const char *spec)
{
	int64_t count = values->shape[0];
	struct shmbuf_tensor *payload = encoded(placed(values), spec, NULL),
			     *copy = on_host(payload);
	struct shmbuf_tensor *out = guarded(values->dtype, count),
			     *want = zeros(values->dtype, count);

	trying("%s, %d of %s", spec, (int)count, shmbuf_dtype_name(values->dtype));
	for (int64_t i = 0; i < count; i++)
		set_value(want, i, scaled_value_at(copy, i));
	assert_ok(shmbuf_decode(out, payload, NULL, NULL));
	assert_same(out, want);
	assert_guards_hold(out);
	check_bound(values, payload, want);

	const char *isa = shmbuf_get_isa();

	assert_ok(shmbuf_set_isa("portable"));
	assert_same(want, decoded(encoded(values, spec, NULL)));
	assert_ok(shmbuf_set_isa(isa));
}

TEST(errors_stay_within_the_stated_bounds)
{
	FOR_EACH(dtype, lossy_dtypes) {
		struct shmbuf_tensor *values = varied_blocks(*dtype, by_speed(3, 1) * 4096 + 1301);

		FOR_EACH(spec, scaled_specs)
			check_scaled(values, *spec);
		with_non_finite(values);
		FOR_EACH(spec, scaled_specs)
			check_scaled(values, *spec);
		release_tensors();
	}
}

TEST(short_and_wholly_non_finite_blocks_work)
{
	FOR_EACH(spec, scaled_specs) {
		for (int64_t count = 0; count < 300; count = count * by_speed(2, 16) + 1)
			check_scaled(normal_values(SHMBUF_FLOAT32, count, 1e-20), *spec);
		check_scaled(repeated(VECTOR(SHMBUF_FLOAT32, NAN, INFINITY, -INFINITY), 300),
			     *spec);
	}
}

TEST(a_payload_is_laid_out_as_documented)
{
	struct shmbuf_tensor *payload =
		on_host(encoded(placed(VECTOR(SHMBUF_FLOAT32, 254, -3, 5, 0.9)), "int8", NULL));

	assert_int_equal(payload->encoded_size, 12);
	assert_memory_equal(payload->data, "\x7f\xfe\x02\0\0\0\0\0\0\0\0\x40", 12);

	payload =
		on_host(encoded(placed(VECTOR(SHMBUF_FLOAT32, 14, -3, 5, 0.9, -14)), "int4", NULL));
	assert_int_equal(payload->encoded_size, 12);
	assert_memory_equal(payload->data, "\xe7\x02\x09\0\0\0\0\0\0\0\0\x40", 12);
}

TEST(int4_is_seven_times_smaller_than_float32)
{
	struct shmbuf_tensor *values = normal_values(SHMBUF_FLOAT32, 5000, 1);

	assert_true(7 * encoded(placed(values), "int4", NULL)->encoded_size <=
		    shmbuf_tensor_nbytes(values));
}

TEST(fp16_and_bf16_are_casts)
{
	FOR_EACH(dtype, lossy_dtypes) {
		for (enum shmbuf_dtype half = SHMBUF_FLOAT16; half <= SHMBUF_BFLOAT16; half++) {
			const char *spec = half == SHMBUF_FLOAT16 ? "fp16" : "bf16";
			struct shmbuf_tensor *values = with_non_finite(varied_blocks(*dtype, 5001));
			struct shmbuf_tensor *want = zeros(*dtype, 5001);
			struct shmbuf_tensor *payload = encoded(placed(values), spec, NULL);

			trying("%s of %s", spec, shmbuf_dtype_name(*dtype));
			for (int64_t i = 0; i < 5001; i++)
				set_value(want, i, rounded(half, (double)value_at(values, i)));
			assert_int_equal(shmbuf_tensor_nbytes(payload), 2 * 5001);
			assert_int_equal(payload->codec == SHMBUF_RAW, *dtype == half);
			assert_same(decoded(payload), want);
		}
	}
}

static void check_residual(enum shmbuf_dtype dtype, enum shmbuf_dtype kept_as, const char *spec)
{
	enum shmbuf_dtype work = shmbuf_accumulator_dtype(dtype);
	int64_t count = 4096 + 300;
	struct shmbuf_tensor *values = with_non_finite(normal_values(dtype, count, 1));
	struct shmbuf_tensor *want = normal_values(kept_as, count, 0.1), *residual = placed(want);
	struct shmbuf_tensor *payload = encoded(
		placed(values), spec, &(struct shmbuf_encode_options){ .residual = residual });
	struct shmbuf_tensor *sent = decoded(payload), *wholes = zeros(dtype, count);
	double slack = payload->codec == SHMBUF_CODEC_INT4 ? 0.5 : 0.05;

	trying("%s of %s", spec, shmbuf_dtype_name(dtype));
	for (int64_t i = 0; payload->codec != SHMBUF_RAW && i < count; i++) {
		double whole =
			rounded(work, (double)value_at(values, i) + (double)value_at(want, i));
		double rest = rounded(work, whole - (double)value_at(sent, i));

		assert_true(isfinite(whole) ? fabs(rest) <= slack + fabs(whole) / 7
					    : !isfinite(rest));
		set_value(want, i, isfinite(rest) ? rest : 0);
		set_value(wholes, i, whole);
	}
	assert_same(residual, want);
	if (dtype == kept_as && dtype == work)
		assert_same(sent, decoded(encoded(wholes, spec, NULL)));
}

TEST(the_residual_is_what_was_not_sent)
{
	for (size_t i = 0; i < 16; i += by_speed(1, 3)) {
		FOR_EACH(dtype, lossy_dtypes)
			check_residual(*dtype, i % 2 ? *dtype : shmbuf_accumulator_dtype(*dtype),
				       lossy_specs[i / 2]);
		release_tensors();
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		EVERYWHERE(errors_stay_within_the_stated_bounds),
		EVERYWHERE(short_and_wholly_non_finite_blocks_work),
		EVERYWHERE(a_payload_is_laid_out_as_documented),
		ON_BOTH_DEVICES(int4_is_seven_times_smaller_than_float32),
		EVERYWHERE(fp16_and_bf16_are_casts),
		EVERYWHERE(the_residual_is_what_was_not_sent),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
