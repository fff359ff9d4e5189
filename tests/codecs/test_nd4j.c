/* Messages and sums against those that libnd4j made. */
#include "tests/codecs/fixtures.h"

static struct shmbuf_tensor *load(const char *stem, const char *part)
{
	struct shmbuf_tensor *tensor = unset_tensor();
	struct shmbuf_message file;
	char name[128];

	snprintf(name, sizeof(name), "nd4j/%s.%s.npy", stem, part);
	trying("%s", name);
	assert_ok(shmbuf_file_load(data_path(name), NULL, &file));
	shmbuf_tensor_share(tensor, &file.entries[0].tensor);
	shmbuf_message_release(&file);
	return tensor;
}

static struct shmbuf_tensor *imported(const struct shmbuf_tensor *words)
{
	struct shmbuf_tensor *tensor = unset_tensor();

	assert_ok(shmbuf_nd4j_import(tensor, words->data, shmbuf_tensor_nbytes(words),
				     SHMBUF_FLOAT32, NULL));
	return tensor;
}

/* ND4J encodes in place, so the residual starts as negative zeros, which change nothing. */
static void check_recorded(const char *stem, const char *spec_or_codec, uint64_t limit)
{
	struct shmbuf_tensor *words = load(stem, "encoded"), *input = load(stem, "input");
	struct shmbuf_tensor *residual =
		placed(repeated(VECTOR(SHMBUF_FLOAT32, -0.0), input->shape[0]));
	struct shmbuf_tensor *exported = unset_tensor(), *sum = placed(load(stem, "base"));
	char spec[64];

	snprintf(spec, sizeof(spec), strchr(spec_or_codec, ':') ? "%s" : "%s:%.9g", spec_or_codec,
		 ((const float *)words->data)[2]);
	assert_ok(shmbuf_nd4j_export(
		exported,
		encoded(placed(input), spec,
			&(struct shmbuf_encode_options){ .residual = residual, .limit = limit }),
		NULL));
	assert_same(exported, words);
	assert_same(residual, load(stem, "residual"));
	assert_same(decoded(placed(imported(words))), load(stem, "decoded"));
	assert_ok(shmbuf_accumulate(sum, placed(imported(words)), 1,
				    &(struct shmbuf_accumulate_options){ .add = true }));
	assert_same(sum, load(stem, "added"));
}

TEST(recorded_messages_match_bit_for_bit)
{
	static const char *const names[] = { "gradient", "n1",	  "n15",   "n16",  "n17",
					     "n32",	 "n1000", "n4096", "n4099" };
	char stem[64];

	FOR_EACH(name, names) {
		snprintf(stem, sizeof(stem), "threshold/%s", *name);
		check_recorded(stem, "threshold", 0);
		snprintf(stem, sizeof(stem), "bitmap/%s", *name);
		check_recorded(stem, "bitmap", 0);
	}
	check_recorded("threshold/n17_limit2", "threshold", 2);
	check_recorded("threshold/n1000_limit62", "threshold", 62);
	check_recorded("flexible_derived/n17", "flexible:0.1", 0);
	check_recorded("flexible_derived/n1000", "flexible:0.5", 0);
}

/* ND4J divides each input before it adds, so its means agree only to rounding. */
static void check_recorded_sum(const char *stem)
{
	struct shmbuf_tensor *rows = placed(load(stem, "inputs")),
			     *sum = placed(load(stem, "base"));
	struct shmbuf_tensor inputs[5], *mean = unset_tensor(), *want = load(stem, "averaged");

	for (int64_t i = 0; i < rows->shape[0]; i++) {
		struct shmbuf_tensor *row = unset_tensor();

		assert_ok(shmbuf_tensor_select(row, rows, 0, i));
		inputs[i] = *row;
	}
	assert_ok(shmbuf_accumulate(sum, inputs, rows->shape[0],
				    &(struct shmbuf_accumulate_options){ .add = true }));
	assert_same(sum, load(stem, "accumulated"));
	assert_ok(shmbuf_accumulate(mean, inputs, rows->shape[0],
				    &(struct shmbuf_accumulate_options){ .op = SHMBUF_MEAN }));
	mean = on_host(mean);
	for (int64_t i = 0; i < want->shape[0]; i++)
		assert_true(fabsl(value_at(mean, i) - value_at(want, i)) < 1e-6);
}

TEST(recorded_sums_match)
{
	check_recorded_sum("accumulate/k2_n17");
	check_recorded_sum("accumulate/k5_n1000");
}

#define ONE 0x3f800000

TEST(entries_are_imported_in_any_order)
{
	assert_same(decoded(imported(VECTOR(SHMBUF_INT32, 3, 4, ONE, 0, -4, 1, 3))),
		    VECTOR(SHMBUF_FLOAT32, 1, 0, 1, -1));
}

static void check_refused(const struct shmbuf_tensor *words, const char *why)
{
	assert_fails(shmbuf_nd4j_import(unset_tensor(), words->data, shmbuf_tensor_nbytes(words),
					SHMBUF_FLOAT32, NULL),
		     EBADMSG, why);
}

TEST(malformed_messages_are_refused)
{
	check_refused(VECTOR(SHMBUF_INT32, 0, 4, ONE), "too few");
	check_refused(VECTOR(SHMBUF_INT32, 0, 4, ONE, 2), "its format is 2");
	check_refused(VECTOR(SHMBUF_INT32, 0, -4, ONE, 0), "negative");
	check_refused(VECTOR(SHMBUF_INT32, 2, 4, ONE, 0, 1), "header calls for 24");
	check_refused(VECTOR(SHMBUF_INT32, 1, 4, ONE, 0, 0), "out of range");
	check_refused(VECTOR(SHMBUF_INT32, 1, 4, ONE, 0, 5), "out of range");
	check_refused(VECTOR(SHMBUF_INT32, 1, 4, ONE, 0, INT32_MIN), "out of range");
	check_refused(VECTOR(SHMBUF_INT32, 2, 4, ONE, 0, 2, -2), "out of order");
	check_refused(VECTOR(SHMBUF_INT32, 0, 4, 0x7fc00000, 0), "not a positive number");
	check_refused(VECTOR(SHMBUF_INT32, 4, 4, ONE, 1, 0x10), "past its 4");
	check_refused(VECTOR(SHMBUF_INT32, 16, 16, ONE, 1, 0, 0x10000), "past its 16");
}

TEST(a_fault_is_found_at_any_place_in_a_long_message)
{
	for (int64_t place = 0; place < 50; place++) {
		struct shmbuf_tensor *words = zeros(SHMBUF_INT32, 54);

		for (int64_t i = 0; i < 54; i++)
			set_value(words, i, i < 4 ? (int[]){ 50, 60, ONE, 0 }[i] : i % 2 ? i : -i);
		imported(words);
		set_value(words, 4 + place, INT32_MIN);
		check_refused(words, "out of range");
		set_value(words, 4 + place, place ? place + 3 : 5);
		check_refused(words, "out of order");
	}
}

TEST(only_what_nd4j_can_hold_is_exported)
{
	struct shmbuf_tensor *values = VECTOR(SHMBUF_FLOAT32, 1, NAN);

	assert_fails(shmbuf_nd4j_export(unset_tensor(), encoded(values, "bitmap:1", NULL), NULL),
		     EINVAL, "NaN");
	assert_fails(shmbuf_nd4j_export(unset_tensor(), encoded(values, "int8", NULL), NULL),
		     EINVAL, "this one is int8");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		EVERYWHERE(recorded_messages_match_bit_for_bit),
		EVERYWHERE(recorded_sums_match),
		RUN_ON("cpu", entries_are_imported_in_any_order),
		ON_EACH_ISA(malformed_messages_are_refused),
		ON_EACH_ISA(a_fault_is_found_at_any_place_in_a_long_message),
		RUN_ON("cpu", only_what_nd4j_can_hold_is_exported),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
