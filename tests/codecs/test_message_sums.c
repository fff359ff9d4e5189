/* shmbuf_message_accumulate(). */
#include "tests/codecs/fixtures.h"

#define ENTRY(name, tensor) { name, *placed(tensor) }
#define MESSAGE(...)                                                                               \
	((struct shmbuf_message){ (struct shmbuf_entry[]){ __VA_ARGS__ },                          \
				  sizeof((struct shmbuf_entry[]){ __VA_ARGS__ }) /                 \
					  sizeof(struct shmbuf_entry) })
#define FLOATS(...) VECTOR(SHMBUF_FLOAT32, __VA_ARGS__)

static const struct shmbuf_accumulate_options adding = { .add = true };

TEST(each_name_gets_the_bits_of_its_own_sum)
{
	static const char *const specs[] = {
		"raw", "int4", "lossless", "threshold:1", "zstd", "raw"
	};
	enum {
		COUNT = ARRAY_SIZE(specs)
	};
	const struct shmbuf_accumulate_options options = { .op = SHMBUF_MEAN };
	struct shmbuf_entry entries[2][COUNT];
	struct shmbuf_message inputs[] = { { entries[0], COUNT, "meta", 4 },
					   { entries[1], COUNT } },
			      sum = { 0 };

	for (int i = 0; i < COUNT; i++) {
		int64_t count = i == COUNT - 1 ? 0 : 1 + i * by_speed(30000, 2000);
		const char *name = i ? &"abcde"[i - 1] : "first";

		entries[0][i] = (struct shmbuf_entry)ENTRY(
			name,
			encoded(normal_values(lossy_dtypes[i % 4], count, 1), specs[i], NULL));
		entries[1][COUNT - 1 - i] = (struct shmbuf_entry)ENTRY(
			name, normal_values(lossy_dtypes[i % 4], count, 1));
	}
	assert_ok(shmbuf_message_accumulate(&sum, inputs, 2, &options));
	assert_int_equal(sum.count, COUNT);
	assert_memory_equal(sum.meta, "meta", 4);
	for (int i = 0; i < COUNT; i++) {
		struct shmbuf_tensor both[] = { entries[0][i].tensor,
						entries[1][COUNT - 1 - i].tensor },
				     *want = unset_tensor();

		assert_ok(shmbuf_accumulate(want, both, 2, &options));
		assert_string_equal(sum.entries[i].name, entries[0][i].name);
		assert_same(&sum.entries[i].tensor, want);
	}
	shmbuf_message_release(&sum);
}

TEST(a_tie_is_summed_once)
{
	struct shmbuf_tensor *step = placed(FLOATS(1, 2)), *total = placed(FLOATS(10, 20));
	struct shmbuf_message tied = MESSAGE({ "a", *step }, { "b", *step }), sum = { 0 };
	struct shmbuf_message copies = MESSAGE({ "a", *step }, ENTRY("b", step));
	struct shmbuf_message unequal = MESSAGE({ "a", *step }, ENTRY("b", FLOATS(1, 3)));
	struct shmbuf_message out = MESSAGE({ "b", *total }, { "a", *total });

	assert_ok(shmbuf_message_accumulate(&out, &tied, 1, &adding));
	assert_ok(shmbuf_message_accumulate(&out, &copies, 1, &adding));
	assert_fails(shmbuf_message_accumulate(&out, &unequal, 1, &adding), EINVAL,
		     "ties 'b' to 'a'");
	assert_same(total, FLOATS(12, 24));

	assert_ok(shmbuf_message_accumulate(&sum, (struct shmbuf_message[]){ tied, out }, 2, NULL));
	assert_ptr_equal(sum.entries[0].tensor.data, sum.entries[1].tensor.data);
	shmbuf_message_release(&sum);
	assert_ok(shmbuf_message_accumulate(&sum, (struct shmbuf_message[]){ tied, unequal }, 2,
					    NULL));
	assert_same(&sum.entries[0].tensor, FLOATS(2, 4));
	assert_same(&sum.entries[1].tensor, FLOATS(2, 5));
	shmbuf_message_release(&sum);
}

TEST(a_failure_names_the_tensor_and_writes_nothing)
{
	struct shmbuf_tensor *total = placed(FLOATS(1, 2)),
			     *counter = placed(VECTOR(SHMBUF_INT8, 100));
	struct shmbuf_message out = MESSAGE({ "w", *total }, { "n", *counter });
	struct shmbuf_entry step = ENTRY("w", FLOATS(5, 5));
	struct shmbuf_message overflowing = MESSAGE(step, { "n", *counter }),
			      lacking = MESSAGE(step);
	struct shmbuf_message longer = MESSAGE(step, ENTRY("n", VECTOR(SHMBUF_INT8, 1, 2)));
	struct shmbuf_message renamed = MESSAGE(step, { "m", *counter });

	assert_fails(shmbuf_message_accumulate(&out, &overflowing, 1, &adding), ERANGE,
		     "tensor 'n'");
	assert_fails(shmbuf_message_accumulate(&out, &longer, 1, &adding), EINVAL, "tensor 'n'");
	assert_fails(shmbuf_message_accumulate(&out, &lacking, 1, &adding), EINVAL,
		     "has a tensor 'n'");
	assert_fails(
		shmbuf_message_accumulate(&out, (struct shmbuf_message[]){ out, renamed }, 2, NULL),
		EINVAL, "input 1: it lacks");
	assert_fails(shmbuf_message_accumulate(&out, &out, 0, NULL), EINVAL, "no inputs");
	assert_fails(shmbuf_message_accumulate(&out, &out, 1,
					       &(struct shmbuf_accumulate_options){ .count = 1 }),
		     EINVAL, "range");
	assert_same(total, FLOATS(1, 2));
	assert_same(counter, VECTOR(SHMBUF_INT8, 100));
}

TEST(every_input_is_read_before_another_name_overwrites_it)
{
	struct shmbuf_tensor *x = placed(FLOATS(1, 2)), *y = placed(FLOATS(10, 20));
	struct shmbuf_message out = MESSAGE({ "a", *x }, { "b", *y }),
			      swapped = MESSAGE({ "a", *y }, { "b", *x });

	assert_ok(shmbuf_message_accumulate(&out, &swapped, 1, &adding));
	assert_same(x, FLOATS(11, 22));
	assert_same(y, FLOATS(11, 22));
}

TEST(outputs_may_interleave_but_not_overlap)
{
	struct shmbuf_tensor *all = placed(FLOATS(1, 2, 3, 4));
	struct shmbuf_message steps =
		MESSAGE(ENTRY("a", FLOATS(10, 10)), ENTRY("b", FLOATS(20, 20)));
	struct shmbuf_message out =
		MESSAGE({ "a", *part_of(all, 0, 2) }, { "b", *part_of(all, 1, 2) });

	assert_fails(shmbuf_message_accumulate(&out, &steps, 1, &adding), EINVAL, "overlap");
	out.entries[0].tensor.strides[0] = out.entries[1].tensor.strides[0] = 2;
	assert_ok(shmbuf_message_accumulate(&out, &steps, 1, &adding));
	assert_same(all, FLOATS(11, 22, 13, 24));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_BOTH_DEVICES(each_name_gets_the_bits_of_its_own_sum),
		ON_BOTH_DEVICES(a_tie_is_summed_once),
		ON_BOTH_DEVICES(a_failure_names_the_tensor_and_writes_nothing),
		ON_BOTH_DEVICES(every_input_is_read_before_another_name_overwrites_it),
		ON_BOTH_DEVICES(outputs_may_interleave_but_not_overlap),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
