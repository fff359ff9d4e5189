/* The `delta` codec on the host. tests/python/test_delta.py has its messages and strides. */
#include "codecs/codec.h"
#include "shmbuf/base/util.h"
#include "tests/lossless/reference.h"
#include "tests/lossless/samples.h"

#include <string.h>
#include <xxhash.h>

#define CHUNK (256 * KIB)

/* A copy that ends at a page which faults. */
static struct shmbuf_tensor guarded(int place, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor copy = *tensor;
	size_t size = shmbuf_tensor_nbytes(tensor);

	copy.buffer = NULL;
	copy.data = before_guard_page(place, size);
	if (size)
		memcpy(copy.data, tensor->data, size);
	return copy;
}

/* Returns the payload's size. */
static uint64_t check_on_every_tier(const struct shmbuf_tensor *new,
				    const struct shmbuf_tensor *old)
{
	struct shmbuf_tensor first = delta_of(new, old), whole = encoded_as("lossless", new);
	struct shmbuf_tensor base = guarded(1, old);
	uint64_t size = first.encoded_size;

	assert_true(size <= whole.encoded_size);
	assert_true(reference_apply_delta(base.data, shmbuf_tensor_nbytes(old), old->dtype,
					  first.data, size));
	assert_same_bytes(&base, new);
	for (int tier = 0; use_tier(tier); tier++) {
		struct shmbuf_tensor input = guarded(0, new), out = { 0 };

		base = guarded(1, old);

		struct shmbuf_tensor delta = delta_of(&input, &base), payload = guarded(0, &delta);

		assert_same_bytes(&delta, &first);
		assert_ok(shmbuf_decode_delta(&out, &payload, &base, NULL, NULL));
		assert_same_bytes(&out, new);
		assert_same_bytes(&base, old);
		assert_ok(shmbuf_decode_delta(&base, &payload, &base, NULL, NULL));
		assert_same_bytes(&base, new);
		shmbuf_tensor_release(&out);
		shmbuf_tensor_release(&delta);
	}
	shmbuf_tensor_release(&whole);
	shmbuf_tensor_release(&first);
	return size;
}

/* Returns the payload's share of the raw size. */
static double check_sample(enum shmbuf_dtype dtype, int64_t count, enum pattern pattern,
			   double share)
{
	struct shmbuf_tensor old = sample_tensor(dtype, count, pattern);
	struct shmbuf_tensor new = changed_copy(&old, share);
	double ratio = (double)check_on_every_tier(&new, &old) / (double)shmbuf_tensor_nbytes(&old);

	shmbuf_tensor_release(&new);
	shmbuf_tensor_release(&old);
	return ratio;
}

TEST(any_dtype_and_share_of_changes_survives_and_is_no_larger_than_lossless)
{
	static const double shares[] = { 0, 0.001, 0.02, 0.24, 0.5, 1 };

	for (int dtype = 1; dtype < SHMBUF_DTYPE_END; dtype++)
		for (size_t i = 0; i < ARRAY_SIZE(shares); i++)
			check_sample(dtype, random_below(5 * BLOCK / shmbuf_dtype_size(dtype)),
				     random_below(PATTERN_COUNT), shares[i]);
}

TEST(lengths_around_every_boundary_survive)
{
	for (int64_t count = 0; count < 600; count++)
		check_sample(SHMBUF_INT8 + count % 4, count, random_below(PATTERN_COUNT),
			     count % 3 ? 0.05 : 1);
	for (int64_t count = CHUNK / 2 - 1; count <= (int64_t)CHUNK / 2 + 1; count++)
		check_sample(SHMBUF_BFLOAT16, count, NOISE, 0.2);
}

TEST(sizes_follow_the_changes)
{
	assert_true(check_sample(SHMBUF_BFLOAT16, 400000, NORMAL, 0) < 0.0002);
	assert_true(check_sample(SHMBUF_BFLOAT16, 400000, NORMAL, 0.015) < 0.012);
	assert_true(check_sample(SHMBUF_FLOAT32, 200000, NORMAL, 1) < 0.2);
}

TEST(the_largest_differences_survive)
{
	for (int dtype = SHMBUF_INT8; dtype <= SHMBUF_INT64; dtype++) {
		struct shmbuf_tensor old = sample_tensor(dtype, 1000, NOISE);
		struct shmbuf_tensor new = changed_copy(&old, 0);
		size_t size = shmbuf_dtype_size(dtype);

		for (size_t i = 0; i < 3; i++) {
			uint64_t word = 0;

			memcpy(&word, (char *)old.data + i * size, size);
			word += (1ULL << (8 * size - 1)) + i - 1;
			memcpy((char *)new.data + i *size, &word, size);
		}
		assert_true(check_on_every_tier(&new, &old) < 100);
		shmbuf_tensor_release(&new);
		shmbuf_tensor_release(&old);
	}
}

/* Four chunks: of few changes, of many, of unrelated values, and of noise. */
static void make_mixed(struct shmbuf_tensor *old, struct shmbuf_tensor *new)
{
	*old = sample_tensor(SHMBUF_FLOAT32, CHUNK, NORMAL);
	*new = changed_copy(old, 0.02);

	struct shmbuf_tensor parts[] = { changed_copy(old, 1),
					 sample_tensor(SHMBUF_FLOAT32, CHUNK, WIDENED),
					 sample_tensor(SHMBUF_FLOAT32, CHUNK, NOISE) };

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		size_t start = (i + 1) * CHUNK;

		memcpy((char *)new->data + start, (char *)parts[i].data + start, CHUNK);
		shmbuf_tensor_release(&parts[i]);
	}
}

TEST(each_chunk_takes_its_smallest_kind_on_any_number_of_threads)
{
	struct shmbuf_tensor old, new, deltas[2];

	make_mixed(&old, &new);
	assert_true(check_on_every_tier(&new, &old) < (0.01 + 0.2 + 0.35 + 1) * CHUNK);
	for (unsigned i = 0; i < 2; i++) {
		shmbuf_set_num_threads(1 + 4 * i);
		deltas[i] = delta_of(&new, &old);
	}
	shmbuf_set_num_threads(0);
	assert_same_bytes(&deltas[0], &deltas[1]);
	shmbuf_tensor_release(&deltas[0]);
	shmbuf_tensor_release(&deltas[1]);
	shmbuf_tensor_release(&new);
	shmbuf_tensor_release(&old);
}

TEST(joined_pieces_apply_as_a_whole_whichever_of_them_have_a_base)
{
	struct shmbuf_tensor old, new, none = { 0 };

	make_mixed(&old, &new);
	for (unsigned with_base = 0; with_base < 4; with_base++) {
		struct shmbuf_tensor pieces[2], joined, out = { 0 };

		for (size_t i = 0; i < 2; i++) {
			struct shmbuf_tensor part = new, base = old;

			part.shape[0] = base.shape[0] = i ? CHUNK * 3 / 4 : CHUNK / 4;
			part.data = (char *)part.data + i * CHUNK;
			base.data = (char *)base.data + i * CHUNK;
			pieces[i] = delta_of(&part, with_base >> i & 1 ? &base : &none);
		}
		assert_ok(codec_join(&joined, pieces, 2, NULL));
		assert_ok(shmbuf_decode_delta(&out, &joined, with_base ? &old : NULL, NULL, NULL));
		assert_same_bytes(&out, &new);
		shmbuf_tensor_release(&out);
		shmbuf_tensor_release(&joined);
		shmbuf_tensor_release(&pieces[0]);
		shmbuf_tensor_release(&pieces[1]);
	}
	shmbuf_tensor_release(&new);
	shmbuf_tensor_release(&old);
}

TEST(one_wrong_bit_anywhere_in_the_base_is_refused_with_nothing_written)
{
	struct shmbuf_tensor old = sample_tensor(SHMBUF_BFLOAT16, 3 * CHUNK / 2 + 5, NOISE);
	struct shmbuf_tensor new = changed_copy(&old, 0.02), delta = delta_of(&new, &old);
	size_t size = shmbuf_tensor_nbytes(&old);

	for (size_t round = 0; round < 20; round++) {
		struct shmbuf_tensor base = guarded(0, &old), out = guarded(1, &old);
		size_t at = random_below(3 * CHUNK);

		((uint8_t *)base.data)[at] ^= 1 << round % 8;
		assert_fails(
			shmbuf_decode_delta(round % 2 ? &base : &out, &delta, &base, NULL, NULL),
			EINVAL, "wrong base");
		((uint8_t *)base.data)[at] ^= 1 << round % 8;
		assert_memory_equal(base.data, old.data, size);
		assert_memory_equal(out.data, old.data, size);
	}
	shmbuf_tensor_release(&delta);
	shmbuf_tensor_release(&new);
	shmbuf_tensor_release(&old);
}

/* In odd rounds the checksum is put right, so that the rest of the decoder meets the damage. */
TEST(a_damaged_payload_is_treated_as_by_the_reference_with_nothing_written)
{
	static uint8_t copy[8 * BLOCK], want[8 * BLOCK];

	for (int sample = 0; sample < 48; sample++) {
		enum shmbuf_dtype dtype = SHMBUF_INT8 + sample % 4;
		struct shmbuf_tensor old = sample_tensor(dtype, 3000, NOISE);
		struct shmbuf_tensor new = changed_copy(&old, sample % 3 ? 0.05 : 1);
		struct shmbuf_tensor delta = delta_of(&new, &old);
		size_t raw_size = shmbuf_tensor_nbytes(&old);

		for (int round = 0; round < 30; round++) {
			size_t size =
				round > 5 ? delta.encoded_size : random_below(delta.encoded_size);
			struct shmbuf_tensor payload =
				wrap_payload(SHMBUF_CODEC_DELTA, dtype, 3000, copy, size);

			memcpy(copy, delta.data, size);
			if (round > 5)
				damage(copy, size);
			if (round % 2 && size > 12)
				memcpy(copy + 8, &(uint32_t){ XXH3_64bits(copy + 12, size - 12) },
				       4);
			memcpy(want, old.data, raw_size);
			payload = guarded(0, &payload);

			bool valid = reference_apply_delta(want, raw_size, dtype, copy, size);
			struct shmbuf_tensor base = guarded(1, &old);
			int err = shmbuf_decode_delta(&base, &payload, &base, NULL, NULL);

			assert_true(valid ? !err
					  : err == -EBADMSG || (err == -EINVAL && round % 2));
			assert_true(round % 2 || !valid || !memcmp(want, new.data, raw_size));
			assert_memory_equal(base.data, valid ? want : old.data, raw_size);
		}
		shmbuf_tensor_release(&delta);
		shmbuf_tensor_release(&new);
		shmbuf_tensor_release(&old);
	}
}

/* These bytes never change. */
TEST(the_sample_decodes_as_documented)
{
	// clang-format off
	static uint8_t payload[] = {
		0x0f, 'd', 'e', 'l', 't', 'a', 0x01, 0xff,
		0xcb, 0x3c, 0x2a, 0xf0,                 /* the checksum */
		0x6e, 0x25, 0x2c, 0xc1, 0x18, 0x69, 0xfb, 0x2f, /* the base's hash */
		0,                                      /* sparse */
		2, 0,                                   /* two changes */
		8, 0, 3, 0, 0, 0, 1, 0, 0, 0,           /* after gaps of 3 and 1 */
		4, 0, 0x00, 0x00, 0xfe, 0xff,           /* by 1 and -2 */
	};
	// clang-format on
	uint16_t values[32] = { 0 }, want[32] = { [3] = 1, [5] = 0xfffe };
	struct shmbuf_tensor base, delta = wrap_payload(SHMBUF_CODEC_DELTA, SHMBUF_BFLOAT16, 32,
							payload, sizeof(payload));

	assert_ok(shmbuf_tensor_wrap(&base, values, SHMBUF_BFLOAT16, 1, delta.shape));
	assert_ok(shmbuf_decode_delta(&base, &delta, &base, NULL, NULL));
	assert_memory_equal(values, want, sizeof(want));
}

TEST(raw_values_that_start_like_a_delta_stand_alone)
{
	struct shmbuf_tensor old = sample_tensor(SHMBUF_UINT8, 100, NOISE);
	struct shmbuf_tensor new = sample_tensor(SHMBUF_UINT8, 100, NOISE);

	memcpy(new.data, "\017delta\001\377", 9);
	assert_int_equal(check_on_every_tier(&new, &old), 100);
	shmbuf_tensor_release(&new);
	shmbuf_tensor_release(&old);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			any_dtype_and_share_of_changes_survives_and_is_no_larger_than_lossless),
		cmocka_unit_test(lengths_around_every_boundary_survive),
		cmocka_unit_test(sizes_follow_the_changes),
		cmocka_unit_test(the_largest_differences_survive),
		cmocka_unit_test(each_chunk_takes_its_smallest_kind_on_any_number_of_threads),
		cmocka_unit_test(joined_pieces_apply_as_a_whole_whichever_of_them_have_a_base),
		cmocka_unit_test(
			one_wrong_bit_anywhere_in_the_base_is_refused_with_nothing_written),
		cmocka_unit_test(
			a_damaged_payload_is_treated_as_by_the_reference_with_nothing_written),
		cmocka_unit_test(the_sample_decodes_as_documented),
		cmocka_unit_test(raw_values_that_start_like_a_delta_stand_alone),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
