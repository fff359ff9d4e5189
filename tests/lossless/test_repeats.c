/* `lossless` on runs and repeats: masks, position ids and the like. */
#include "codecs/lossless/lossless.h"
#include "shmbuf/base/util.h"
#include "tests/lossless/reference.h"
#include "tests/lossless/samples.h"

#include <string.h>

enum shape {
	CAUSAL,
	PADDING,
	POSITIONS,
	COUNTING,
	SAME_ROWS,
	ONES,
	ONE_HOT,
	SHAPE_COUNT
};

static int32_t value_at(enum shape shape, uint32_t row, uint32_t column, uint32_t columns)
{
	uint32_t length = row * 2654435761U % columns;

	switch (shape) {
	case CAUSAL:
		return column <= row % columns;
	case PADDING:
		return column < length;
	case POSITIONS:
		return (int32_t)column;
	case COUNTING:
		return (int32_t)((row * columns + column) % 30000);
	case SAME_ROWS:
		return (int32_t)(column * column * 2654435761U >> 25);
	case ONES:
		return 1;
	default:
		return column == length;
	}
}

static struct shmbuf_tensor rows_of(enum shape shape, enum shmbuf_dtype dtype, int64_t rows,
				    int64_t columns)
{
	struct shmbuf_tensor integers = new_tensor(SHMBUF_INT32, rows * columns), cast = { 0 };

	for (int64_t i = 0; i < rows * columns; i++)
		((int32_t *)integers.data)[i] = value_at(shape, i / columns, i % columns, columns);
	assert_ok(shmbuf_cast(&cast, &integers, dtype, NULL, NULL));
	shmbuf_tensor_release(&integers);
	return cast;
}

/* Between 0.1 and 2.2 MiB, so that some have several chunks. Blocks take 7 to 80% of these. */
TEST(masks_and_positions_shrink_to_a_few_bytes_a_row_on_every_tier)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_BOOL, SHMBUF_BFLOAT16, SHMBUF_INT32,
						    SHMBUF_FLOAT32, SHMBUF_INT64 };
	const int64_t rows = 271, columns = 1023;

	for (size_t i = 0; i < ARRAY_SIZE(dtypes) * SHAPE_COUNT; i++) {
		struct shmbuf_tensor tensor =
			rows_of(i % SHAPE_COUNT, dtypes[i / SHAPE_COUNT], rows, columns);
		struct shmbuf_tensor first = encoded_as("lossless", &tensor);
		struct shmbuf_tensor out = new_tensor(tensor.dtype, rows * columns);

		if (first.encoded_size > (i % SHAPE_COUNT == ONES ? 12U : 32U * rows))
			fail_msg("case %zu has %zu bytes", i, (size_t)first.encoded_size);
		assert_true(reference_decode(out.data, shmbuf_tensor_nbytes(&out), out.dtype,
					     first.data, first.encoded_size));
		assert_same_bytes(&out, &tensor);
		for (int tier = 0; use_tier(tier); tier++) {
			struct shmbuf_tensor encoded = encoded_as("lossless", &tensor);

			assert_same_bytes(&encoded, &first);
			assert_decodes_to(&encoded, &tensor);
			shmbuf_tensor_release(&encoded);
		}
		shmbuf_tensor_release(&out);
		shmbuf_tensor_release(&first);
		shmbuf_tensor_release(&tensor);
	}
}

TEST(weights_are_not_taken_for_repeats)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_BFLOAT16, SHMBUF_FLOAT16, SHMBUF_FLOAT32,
						    SHMBUF_FLOAT8_E4M3FN, SHMBUF_INT8 };

	for (size_t d = 0; d < ARRAY_SIZE(dtypes); d++) {
		struct shmbuf_tensor tensor = sample_tensor(dtypes[d], 100000, NORMAL);

		assert_false(repeats_are_likely(&tensor));
		shmbuf_tensor_release(&tensor);
	}
}

/* Multiplying by a mask leaves zeros of either sign, among which the values are too few to sample.
 */
TEST(a_few_values_among_signed_zeros_cost_little)
{
	struct shmbuf_tensor tensor = new_tensor(SHMBUF_BFLOAT16, 1 << 18), encoded;

	for (int64_t i = 0; i < tensor.shape[0]; i++)
		((uint16_t *)tensor.data)[i] =
			random_u64() & (random_below(1000) ? 0x8000 : 0xffff);
	encoded = encoded_as("lossless", &tensor);
	assert_true(encoded.encoded_size < shmbuf_tensor_nbytes(&tensor) * 15 / 100);
	assert_decodes_to(&encoded, &tensor);
	shmbuf_tensor_release(&encoded);
	shmbuf_tensor_release(&tensor);
}

TEST(repeats_are_summed_decoded_in_ranges_and_joined_with_blocks)
{
	for (enum shape shape = SAME_ROWS; shape <= ONES; shape++) {
		struct shmbuf_tensor raw[] = { rows_of(shape, SHMBUF_FLOAT32, 48, 256),
					       sample_tensor(SHMBUF_FLOAT32, 48 * 256, NORMAL) };
		struct shmbuf_tensor encoded[] = { encoded_as("lossless", &raw[0]),
						   encoded_as("lossless", &raw[1]) };
		struct shmbuf_tensor want = { 0 }, got = { 0 }, joined, both = { 0 };
		struct shmbuf_tensor range = new_tensor(SHMBUF_FLOAT32, 100);
		size_t size = shmbuf_tensor_nbytes(raw);

		assert_ptr_equal(codec_of(&encoded[0]), &repeats_codec);
		assert_ok(shmbuf_accumulate(&want, raw, 2, NULL));
		assert_ok(shmbuf_accumulate(&got, encoded, 2, NULL));
		assert_same_bytes(&got, &want);
		assert_ok(codec_decode_range(&range, &encoded[0], CODEC_TILE, NULL));
		assert_memory_equal(range.data, (float *)raw[0].data + CODEC_TILE, 400);
		assert_ok(codec_join(&joined, encoded, 2, NULL));
		assert_ok(shmbuf_decode(&both, &joined, NULL, NULL));
		for (size_t i = 0; i < 2; i++) {
			assert_memory_equal((char *)both.data + i * size, raw[i].data, size);
			shmbuf_tensor_release(&raw[i]);
			shmbuf_tensor_release(&encoded[i]);
		}
		shmbuf_tensor_release(&both);
		shmbuf_tensor_release(&joined);
		shmbuf_tensor_release(&range);
		shmbuf_tensor_release(&got);
		shmbuf_tensor_release(&want);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(masks_and_positions_shrink_to_a_few_bytes_a_row_on_every_tier),
		cmocka_unit_test(weights_are_not_taken_for_repeats),
		cmocka_unit_test(a_few_values_among_signed_zeros_cost_little),
		cmocka_unit_test(repeats_are_summed_decoded_in_ranges_and_joined_with_blocks),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
