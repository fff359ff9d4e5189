/* The `lossless` codec on the host: round trips, sizes, ranges and sums. */
#include "codecs/codec.h"
#include "shmbuf/base/util.h"
#include "tests/lossless/reference.h"
#include "tests/lossless/samples.h"

#include <stdlib.h>
#include <string.h>

static void check_on_every_tier(const struct shmbuf_tensor *tensor)
{
	size_t size = shmbuf_tensor_nbytes(tensor);
	int64_t count = shmbuf_tensor_count(tensor);
	struct shmbuf_tensor first = encoded_as("lossless", tensor), in, out, payload;

	assert_ok(shmbuf_tensor_wrap(&in, before_guard_page(0, size), tensor->dtype, 1, &count));
	assert_ok(shmbuf_tensor_wrap(&out, before_guard_page(1, size), tensor->dtype, 1, &count));
	assert_true(first.encoded_size <= size + size / 1000);
	assert_true(
		reference_decode(out.data, size, tensor->dtype, first.data, first.encoded_size));
	assert_same_bytes(&out, tensor);

	for (int tier = 0; use_tier(tier); tier++) {
		struct shmbuf_tensor encoded;

		assert_ok(shmbuf_tensor_copy(&in, tensor, NULL));
		encoded = encoded_as("lossless", &in);
		assert_same_bytes(&encoded, &first);
		payload =
			wrap_payload(SHMBUF_CODEC_LOSSLESS, tensor->dtype, count,
				     before_guard_page(0, first.encoded_size), first.encoded_size);
		assert_ok(shmbuf_tensor_copy(&payload, &encoded, NULL));
		memset(before_guard_page(1, size), 0x5a, size);
		assert_ok(shmbuf_decode(&out, &payload, NULL, NULL));
		assert_same_bytes(&out, tensor);
		shmbuf_tensor_release(&encoded);
	}
	shmbuf_tensor_release(&first);
}

static void check_sample(enum shmbuf_dtype dtype, int64_t count, enum pattern pattern)
{
	struct shmbuf_tensor tensor = sample_tensor(dtype, count, pattern);

	check_on_every_tier(&tensor);
	shmbuf_tensor_release(&tensor);
}

TEST(every_tier_makes_the_same_payload_which_the_reference_decodes)
{
	for (int dtype = 1; dtype < SHMBUF_DTYPE_END; dtype++)
		for (int pattern = 0; pattern < PATTERN_COUNT; pattern++)
			for (int round = 0; round < (pattern == PATCHWORK ? 12 : 3); round++)
				check_sample(dtype,
					     random_below(3 * BLOCK / shmbuf_dtype_size(dtype)),
					     pattern);
}

TEST(lengths_around_every_boundary_survive)
{
	for (int64_t count = 0; count < 600; count++)
		check_sample(1 + random_below(SHMBUF_DTYPE_END - 1), count,
			     random_below(PATTERN_COUNT));
	for (int64_t count = BLOCK - 9; count < BLOCK + 9; count++) {
		check_sample(SHMBUF_INT8, count, SPARSE);
		check_sample(SHMBUF_FLOAT16, count, NORMAL);
	}
}

/* Each value is rare among others that compress, so it goes through the stages. */
TEST(every_top_16_bits_survive)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_FLOAT16, SHMBUF_BFLOAT16, SHMBUF_INT16,
						    SHMBUF_FLOAT32, SHMBUF_FLOAT64 };

	for (size_t d = 0; d < ARRAY_SIZE(dtypes); d++) {
		size_t size = shmbuf_dtype_size(dtypes[d]);
		struct shmbuf_tensor tensor = sample_tensor(dtypes[d], 100000, ZEROS);

		for (uint32_t bits = 0; bits < 65536; bits++)
			memcpy((char *)tensor.data + (bits * 3 / 2 + 1) * size - 2, &bits, 2);
		check_on_every_tier(&tensor);
		shmbuf_tensor_release(&tensor);
	}
}

TEST(sizes_are_near_the_entropy)
{
	static const struct {
		enum shmbuf_dtype dtype;
		enum pattern pattern;
		double most;
	} cases[] = {
		{ SHMBUF_BFLOAT16, NORMAL, 0.68 },
		{ SHMBUF_BFLOAT16, HEAVY_TAILED, 0.755 },
		{ SHMBUF_BFLOAT16, HALF_ZERO, 0.48 },
		{ SHMBUF_BFLOAT16, MASKED, 0.52 },
		{ SHMBUF_FLOAT16, NORMAL, 0.87 },
		{ SHMBUF_FLOAT32, NORMAL, 0.845 },
		{ SHMBUF_FLOAT32, WIDENED, 0.345 },
		{ SHMBUF_FLOAT32, SPARSE, 0.05 },
		{ SHMBUF_FLOAT32, CONSTANT, 0.004 },
		{ SHMBUF_FLOAT32, ZEROS, 0.004 },
		{ SHMBUF_FLOAT64, NORMAL, 0.885 },
		{ SHMBUF_COMPLEX64, NORMAL, 0.845 },
		{ SHMBUF_FLOAT8_E4M3FN, NORMAL, 0.86 },
		{ SHMBUF_FLOAT8_E5M2, NORMAL, 0.73 },
		{ SHMBUF_FLOAT8_E4M3FNUZ, NORMAL, 0.86 },
		{ SHMBUF_FLOAT8_E5M2FNUZ, NORMAL, 0.73 },
		{ SHMBUF_FLOAT8_E4M3B11FNUZ, NORMAL, 0.86 },
		{ SHMBUF_FLOAT8_E4M3, NORMAL, 0.86 },
		{ SHMBUF_FLOAT8_E3M4, NORMAL, 0.99 },
		{ SHMBUF_FLOAT8_E5M3FNU, NORMAL, 0.73 },
		{ SHMBUF_FLOAT8_E8M0FNU, NORMAL, 0.36 },
		{ SHMBUF_INT8, NORMAL, 0.85 },
		{ SHMBUF_INT64, NORMAL, 0.115 },
		{ SHMBUF_BOOL, NORMAL, 0.127 },
		{ SHMBUF_BFLOAT16, NOISE, 1.001 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct shmbuf_tensor tensor =
			sample_tensor(cases[i].dtype, 65536, cases[i].pattern);
		struct shmbuf_tensor encoded = encoded_as("lossless", &tensor);
		double ratio = (double)encoded.encoded_size / (double)shmbuf_tensor_nbytes(&tensor);

		if (ratio > cases[i].most)
			fail_msg("case %zu shrank to %.4f, not %.4f", i, ratio, cases[i].most);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&tensor);
	}
}

/* Large enough for the stores that go past the caches. */
TEST(the_payload_does_not_depend_on_the_thread_count)
{
	struct shmbuf_tensor part = sample_tensor(SHMBUF_BFLOAT16, 1000003, PATCHWORK);
	struct shmbuf_tensor tensor = new_tensor(SHMBUF_BFLOAT16, 18 * part.shape[0]), first;
	size_t part_size = shmbuf_tensor_nbytes(&part);

	for (size_t i = 0; i < 18; i++)
		memcpy((char *)tensor.data + i * part_size, part.data, part_size);
	shmbuf_set_num_threads(1);
	first = encoded_as("lossless", &tensor);
	for (unsigned threads = 1; threads < 12; threads *= 3) {
		struct shmbuf_tensor encoded;

		shmbuf_set_num_threads(threads);
		encoded = encoded_as("lossless", &tensor);
		assert_same_bytes(&encoded, &first);
		assert_decodes_to(&encoded, &tensor);
		shmbuf_tensor_release(&encoded);
	}
	shmbuf_set_num_threads(0);
	shmbuf_tensor_release(&first);
	shmbuf_tensor_release(&tensor);
	shmbuf_tensor_release(&part);
}

static struct shmbuf_tensor slice(const struct shmbuf_tensor *tensor, int64_t first, int64_t count)
{
	struct shmbuf_tensor view;

	assert_ok(shmbuf_tensor_wrap(
		&view, (char *)tensor->data + first * shmbuf_dtype_size(tensor->dtype),
		tensor->dtype, 1, &count));
	return view;
}

TEST(a_range_decodes_alone)
{
	for (int dtype = 1; dtype < SHMBUF_DTYPE_END; dtype++) {
		struct shmbuf_tensor tensor = sample_tensor(dtype, 3 * CODEC_TILE + 77, NORMAL);
		struct shmbuf_tensor encoded = encoded_as("lossless", &tensor);

		for (int64_t first = 0; first < tensor.shape[0]; first += CODEC_TILE) {
			int64_t count = MIN(CODEC_TILE + 5, tensor.shape[0] - first);
			struct shmbuf_tensor out = new_tensor(dtype, count),
					     want = slice(&tensor, first, count);

			assert_ok(codec_decode_range(&out, &encoded, first, NULL));
			assert_same_bytes(&out, &want);
			shmbuf_tensor_release(&out);
		}
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&tensor);
	}
}

TEST(joined_pieces_are_the_payload_of_the_whole)
{
	static const char *const specs[] = { "lossless", "zstd:1" };
	static const int64_t cuts[] = { 256 * KIB, 3 * CODEC_TILE };
	struct shmbuf_tensor tensor = sample_tensor(SHMBUF_INT8, 600001, PATCHWORK);

	for (size_t i = 0; i < 4; i++) {
		int64_t cut = cuts[i % 2];
		struct shmbuf_tensor whole = encoded_as(specs[i / 2], &tensor), pieces[3], joined;

		for (int64_t p = 0; p < 3; p++) {
			struct shmbuf_tensor part =
				slice(&tensor, p * cut, p < 2 ? cut : tensor.shape[0] - 2 * cut);

			pieces[p] = encoded_as(specs[i / 2], &part);
		}
		assert_ok(codec_join(&joined, pieces, 3, NULL));
		assert_decodes_to(&joined, &tensor);
		if (i < 3) /* the level is not stored, so pieces that are encoded again lose it */
			assert_same_bytes(&joined, &whole);
		for (size_t p = 0; p < 3; p++)
			shmbuf_tensor_release(&pieces[p]);
		shmbuf_tensor_release(&joined);
		shmbuf_tensor_release(&whole);
	}
	shmbuf_tensor_release(&tensor);
}

TEST(accumulate_gives_the_sum_of_the_raw_tensors)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_INT8, SHMBUF_BFLOAT16, SHMBUF_FLOAT32,
						    SHMBUF_FLOAT64 };

	for (size_t d = 0; d < ARRAY_SIZE(dtypes); d++) {
		struct shmbuf_tensor raw[3], encoded[3], want = { 0 }, got = { 0 };
		struct shmbuf_accumulate_options options = { .dtype =
								     d ? dtypes[d] : SHMBUF_INT16 };

		for (size_t i = 0; i < 3; i++) {
			raw[i] = sample_tensor(dtypes[d], 70001, i);
			encoded[i] = encoded_as("lossless", &raw[i]);
		}
		assert_ok(shmbuf_accumulate(&want, raw, 3, &options));
		assert_ok(shmbuf_accumulate(&got, encoded, 3, &options));
		assert_same_bytes(&got, &want);

		memset(encoded[1].data, 0xff, 8);
		assert_fails(shmbuf_accumulate(&got, encoded, 3, NULL), EBADMSG, "malformed");
		for (size_t i = 0; i < 3; i++) {
			shmbuf_tensor_release(&raw[i]);
			shmbuf_tensor_release(&encoded[i]);
		}
		shmbuf_tensor_release(&want);
		shmbuf_tensor_release(&got);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_tier_makes_the_same_payload_which_the_reference_decodes),
		cmocka_unit_test(lengths_around_every_boundary_survive),
		cmocka_unit_test(every_top_16_bits_survive),
		cmocka_unit_test(sizes_are_near_the_entropy),
		cmocka_unit_test(the_payload_does_not_depend_on_the_thread_count),
		cmocka_unit_test(a_range_decodes_alone),
		cmocka_unit_test(joined_pieces_are_the_payload_of_the_whole),
		cmocka_unit_test(accumulate_gives_the_sum_of_the_raw_tensors),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
