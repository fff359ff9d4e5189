/* shmbuf_cast() between the computable dtypes. */
#include "tests/codecs/fixtures.h"

#include <fenv.h>

#define EACH_REAL_DTYPE(dtype)                                                                     \
	for (enum shmbuf_dtype dtype = SHMBUF_BOOL; (dtype) < SHMBUF_COMPLEX64; (dtype)++)

static struct shmbuf_tensor *reference_cast(const struct shmbuf_tensor *from, enum shmbuf_dtype to)
{
	struct shmbuf_tensor *want = zeros(to, from->shape[0]);

	for (int64_t i = 0; i < from->shape[0]; i++)
		set_value(want, i, value_at(from, i));
	return want;
}

static void check_cast(const struct shmbuf_tensor *from, enum shmbuf_dtype to)
{
	struct shmbuf_tensor *out = guarded(to, from->shape[0]);

	trying("%s to %s", shmbuf_dtype_name(from->dtype), shmbuf_dtype_name(to));
	assert_ok(shmbuf_cast(out, placed(from), to, NULL, NULL));
	assert_same(out, reference_cast(from, to));
	assert_guards_hold(out);
}

TEST(the_reference_matches_codes_worked_out_by_hand)
{
	static const struct {
		enum shmbuf_dtype dtype;
		double value;
		uint64_t code;
	} known[] = {
		{ SHMBUF_FLOAT16, 1, 0x3c00 },
		{ SHMBUF_FLOAT16, 65519, 0x7bff },
		{ SHMBUF_FLOAT16, 65520, 0x7c00 },
		{ SHMBUF_FLOAT16, -0x1p-25, 0x8000 },
		{ SHMBUF_FLOAT16, 0x3p-25, 2 },
		{ SHMBUF_BFLOAT16, 257, 0x4380 },
		{ SHMBUF_BFLOAT16, 259, 0x4382 },
		{ SHMBUF_FLOAT8_E4M3FN, 1e9, 0x7e },
		{ SHMBUF_FLOAT8_E4M3FN, -0x1p-9, 0x81 },
		{ SHMBUF_FLOAT8_E5M2, 61440, 0x7c },
		{ SHMBUF_FLOAT32, 0.1, 0x3dcccccd },
		{ SHMBUF_INT8, -2.5, 0xfe },
		{ SHMBUF_INT8, 200, 0x7f },
		{ SHMBUF_UINT16, -1, 0 },
		{ SHMBUF_UINT64, 1e30, UINT64_MAX },
		{ SHMBUF_INT32, NAN, 0 },
	};

	FOR_EACH(row, known)
		assert_int_equal(code_of_value(row->dtype, row->value), row->code);
}

/* Around each power of two lie the limits of the integers, and the ties of the floats. */
static struct shmbuf_tensor *awkward_values(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor *values = random_bits(dtype, count);

	for (int64_t i = 0; dtype != SHMBUF_BOOL && i < count; i += 1 + (i % 4 == 2)) {
		int exponent = (int)random_below(70) - 4;
		long double fraction = ldexpl((long double)random_below(4), -(int)random_below(56));
		long double value = ldexpl(1 + fraction, exponent) - 0.5L * random_below(3);

		set_value(values, i, random_below(2) ? value : -value);
		set_code(values, i, code_at(values, i) + random_below(3) - 1);
	}
	return with_non_finite(values);
}

TEST(every_pair_of_dtypes_rounds_once_and_saturates)
{
	EACH_REAL_DTYPE(from) {
		struct shmbuf_tensor *values = awkward_values(from, by_speed(4096, 2048) + 77);

		EACH_REAL_DTYPE(to)
			check_cast(values, to);
		release_tensors();
	}
}

/* The quickest loops take only values below some power of two, so the values here grow slowly. */
static struct shmbuf_tensor *growing_values(enum shmbuf_dtype dtype)
{
	static const int exponents[] = { 0, 7, 8, 15, 16, 23, 24, 25, 30, 31, 32, 50, 51, 52, 63 };
	struct shmbuf_tensor *values = zeros(dtype, ARRAY_SIZE(exponents) * 384);

	for (int64_t i = 0; i < values->shape[0]; i++) {
		long double limit = ldexpl(1, exponents[i / 384]);
		long double tie = limit * (1 - ldexpl(1, -9 - 3 * (int)random_below(2)));
		long double value = (random_below(2) ? limit - 1 : tie) - 0.5L * random_below(3) +
				    random_below(2) / 4.0L;

		set_value(values, i, i % 384 < 192 || random_below(2) ? value : -value);
	}
	return values;
}

TEST(every_pair_of_dtypes_casts_values_of_each_size_and_in_place)
{
	EACH_REAL_DTYPE(from) {
		struct shmbuf_tensor *values = growing_values(from);

		EACH_REAL_DTYPE(to) {
			check_cast(values, to);
			if (shmbuf_dtype_size(to) != shmbuf_dtype_size(from))
				continue;

			struct shmbuf_tensor *part = part_of(values, 1, 1111),
					     *input = placed(part), out = *input;

			out.dtype = to;
			assert_ok(shmbuf_decode(&out, input, NULL, NULL));
			assert_same(&out, reference_cast(part, to));
		}
		release_tensors();
	}
}

TEST(every_code_of_the_narrow_dtypes_widens_exactly)
{
	EACH_REAL_DTYPE(from) {
		if (shmbuf_dtype_size(from) > 2)
			continue;

		struct shmbuf_tensor *codes = zeros(from, 1 << 8 * shmbuf_dtype_size(from));

		for (int64_t i = 0; i < codes->shape[0]; i++)
			set_code(codes, i, i);
		check_cast(codes, SHMBUF_FLOAT32);
	}
}

TEST(values_at_and_beside_each_tie_go_the_right_way)
{
	static const enum shmbuf_dtype narrow[] = { SHMBUF_FLOAT8_E4M3FN, SHMBUF_FLOAT8_E5M2,
						    SHMBUF_FLOAT16, SHMBUF_BFLOAT16 };

	FOR_EACH(to, narrow) {
		int64_t ties = (int64_t)code_of_value(*to, largest_of(*to)) + 1;
		int64_t step = ties > 128 ? by_speed(1, 15) : 1,
			count = div_round_up(ties, step) * 3;

		for (enum shmbuf_dtype from = SHMBUF_FLOAT32; from <= SHMBUF_FLOAT64; from++) {
			struct shmbuf_tensor *values = zeros(from, count);

			for (int64_t i = 0; i < count; i++) {
				int64_t code = ties - 1 - i / 3 * step, gap = MIN(code, ties - 2);
				long double tie =
					value_of_code(*to, code) +
					(value_of_code(*to, gap + 1) - value_of_code(*to, gap)) / 2;

				set_code(values, i,
					 code_of_value(from, i % 2 ? tie : -tie) + i % 3 - 1);
			}
			check_cast(values, *to);
		}
	}
}

TEST(every_short_length_stays_in_bounds)
{
	for (int64_t count = 0; count <= 131; count += by_speed(1, 13)) {
		check_cast(awkward_values(SHMBUF_FLOAT32, count), SHMBUF_FLOAT8_E4M3FN);
		check_cast(awkward_values(SHMBUF_BFLOAT16, count), SHMBUF_FLOAT32);
		check_cast(awkward_values(SHMBUF_FLOAT64, count), SHMBUF_INT16);
	}
}

TEST(outputs_that_bypass_the_caches_get_the_same_bits)
{
	static const enum shmbuf_dtype pairs[][2] = {
		{ SHMBUF_FLOAT32, SHMBUF_BFLOAT16 }, { SHMBUF_FLOAT16, SHMBUF_FLOAT32 },
		{ SHMBUF_FLOAT32, SHMBUF_INT8 },     { SHMBUF_FLOAT32, SHMBUF_FLOAT64 },
		{ SHMBUF_FLOAT64, SHMBUF_FLOAT32 },  { SHMBUF_INT64, SHMBUF_INT32 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
		enum shmbuf_dtype from = pairs[i][0], to = pairs[i][1];
		int64_t count = 33 * MIB / (shmbuf_dtype_size(from) + shmbuf_dtype_size(to)) + 5;
		struct shmbuf_tensor *piece = normal_values(from, 1009, 100);
		struct shmbuf_tensor *out = part_of(zeros(to, count + 16), 16, count);

		trying("%s to %s", shmbuf_dtype_name(from), shmbuf_dtype_name(to));
		assert_ok(shmbuf_cast(out, repeated(piece, count), to, NULL, NULL));
		assert_same(out, repeated(reference_cast(piece, to), count));
		release_tensors();
	}
}

TEST(strides_and_overlap_change_nothing)
{
	struct shmbuf_tensor *values = awkward_values(SHMBUF_FLOAT32, 5000);
	struct shmbuf_tensor *out = scattered(zeros(SHMBUF_FLOAT16, 5000));

	assert_ok(shmbuf_cast(out, scattered(values), SHMBUF_FLOAT16, NULL, NULL));
	assert_same(out, reference_cast(values, SHMBUF_FLOAT16));

	struct shmbuf_tensor *wide = placed(values), *narrow = part_of(wide, 0, 5000);

	narrow->dtype = SHMBUF_BFLOAT16;
	assert_ok(shmbuf_cast(narrow, wide, SHMBUF_BFLOAT16, NULL, NULL));
	assert_ok(shmbuf_cast(wide, narrow, SHMBUF_FLOAT32, NULL, NULL));
	assert_same(wide, reference_cast(reference_cast(values, SHMBUF_BFLOAT16), SHMBUF_FLOAT32));
}

TEST(the_callers_rounding_mode_is_ignored)
{
	struct shmbuf_tensor *values = awkward_values(SHMBUF_FLOAT64, 1000), *out = unset_tensor();

	fesetround(FE_UPWARD);

	int err = shmbuf_cast(out, values, SHMBUF_FLOAT32, NULL, NULL), mode = fegetround();

	fesetround(FE_TONEAREST);
	assert_ok(err);
	assert_int_equal(mode, FE_UPWARD);
	assert_same(out, reference_cast(values, SHMBUF_FLOAT32));
}

TEST(bad_casts_are_refused)
{
	struct shmbuf_tensor *floats = zeros(SHMBUF_FLOAT32, 4), *out = zeros(SHMBUF_INT8, 4);

	assert_fails(shmbuf_cast(unset_tensor(), floats, SHMBUF_COMPLEX64, NULL, NULL), EINVAL,
		     "cannot cast float32 to complex64");
	assert_fails(shmbuf_decode(out, zeros(SHMBUF_COMPLEX64, 4), NULL, NULL), EINVAL,
		     "cannot cast complex64 to int8");
	assert_fails(shmbuf_decode(zeros(SHMBUF_INT8, 5), floats, NULL, NULL), EINVAL, "shape");
	out->flags = SHMBUF_READ_ONLY;
	assert_fails(shmbuf_decode(out, floats, NULL, NULL), EINVAL, "the output");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_reference_matches_codes_worked_out_by_hand),
		EVERYWHERE(every_pair_of_dtypes_rounds_once_and_saturates),
		ON_EACH_ISA(every_pair_of_dtypes_casts_values_of_each_size_and_in_place),
		EVERYWHERE(every_code_of_the_narrow_dtypes_widens_exactly),
		EVERYWHERE(values_at_and_beside_each_tie_go_the_right_way),
		EVERYWHERE(every_short_length_stays_in_bounds),
		ON_EACH_ISA(outputs_that_bypass_the_caches_get_the_same_bits),
		ON_BOTH_DEVICES(strides_and_overlap_change_nothing),
		RUN_ON("cpu", the_callers_rounding_mode_is_ignored),
		RUN_ON("cpu", bad_casts_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
