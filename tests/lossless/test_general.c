/* The `zstd` and `gzip` codecs. */
#include "shmbuf/base/util.h"
#include "tests/lossless/samples.h"

#include <string.h>
#include <zlib.h>
#include <zstd.h>

#define CHUNK 262144

static const char *const specs[] = { "zstd", "gzip:1" };

TEST(any_tensor_survives_and_grows_by_little)
{
	static const int64_t sizes[] = { 0, 16, 1008, CHUNK, CHUNK + 16, 2 * CHUNK + 4800 };

	for (size_t i = 0; i < 4 * ARRAY_SIZE(sizes); i++) {
		enum shmbuf_dtype dtype = 1 + random_below(SHMBUF_DTYPE_END - 1);
		uint64_t size = sizes[i / 4];
		struct shmbuf_tensor tensor = sample_tensor(dtype, size / shmbuf_dtype_size(dtype),
							    i & 2 ? NOISE : PATCHWORK);
		struct shmbuf_tensor encoded = encoded_as(specs[i % 2], &tensor);

		assert_true(encoded.encoded_size <= size + size / 1000);
		assert_decodes_to(&encoded, &tensor);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&tensor);
	}
}

TEST(the_payload_does_not_depend_on_the_thread_count)
{
	struct shmbuf_tensor tensor = sample_tensor(SHMBUF_INT32, 2 * CHUNK + 3, SPARSE);

	for (size_t i = 0; i < ARRAY_SIZE(specs); i++) {
		struct shmbuf_tensor one, many;

		shmbuf_set_num_threads(1);
		one = encoded_as(specs[i], &tensor);
		shmbuf_set_num_threads(5);
		many = encoded_as(specs[i], &tensor);
		assert_same_bytes(&one, &many);
		shmbuf_tensor_release(&one);
		shmbuf_tensor_release(&many);
	}
	shmbuf_set_num_threads(0);
	shmbuf_tensor_release(&tensor);
}

static void expand_with_library(int codec, uint8_t *raw, size_t raw_size, uint8_t *in, size_t size)
{
	z_stream z = { .next_in = in, .avail_in = size, .next_out = raw, .avail_out = raw_size };

	if (codec == SHMBUF_CODEC_ZSTD) {
		assert_int_equal(ZSTD_decompress(raw, raw_size, in, size), raw_size);
		return;
	}
	assert_memory_equal(in, "\x1f\x8b", 2);
	assert_int_equal(inflateInit2(&z, 31), Z_OK);
	assert_int_equal(inflate(&z, Z_FINISH), Z_STREAM_END);
	assert_int_equal(z.total_out, raw_size);
	inflateEnd(&z);
}

TEST(each_chunk_is_what_its_library_reads)
{
	struct shmbuf_tensor tensor = sample_tensor(SHMBUF_UINT8, CHUNK + 5000, SPARSE);
	struct shmbuf_tensor out = new_tensor(SHMBUF_UINT8, CHUNK + 5000);

	for (size_t i = 0; i < ARRAY_SIZE(specs); i++) {
		struct shmbuf_tensor encoded = encoded_as(specs[i], &tensor);
		uint8_t *payload = encoded.data, *raw = memset(out.data, 1, CHUNK + 5000);
		uint64_t second;

		memcpy(&second, payload, 8);
		expand_with_library(encoded.codec, raw, CHUNK, payload + 8, second - 8);
		expand_with_library(encoded.codec, raw + CHUNK, 5000, payload + second,
				    encoded.encoded_size - second);
		assert_same_bytes(&out, &tensor);
		shmbuf_tensor_release(&encoded);
	}
	shmbuf_tensor_release(&out);
	shmbuf_tensor_release(&tensor);
}

TEST(a_higher_level_makes_a_smaller_payload)
{
	static const char *const levels[][2] = { { "zstd:1", "zstd:19" }, { "gzip:1", "gzip:9" } };
	struct shmbuf_tensor tensor = sample_tensor(SHMBUF_INT32, 5000, NORMAL), out;

	for (size_t i = 0; i < ARRAY_SIZE(levels); i++) {
		struct shmbuf_tensor low = encoded_as(levels[i][0], &tensor);
		struct shmbuf_tensor high = encoded_as(levels[i][1], &tensor);

		assert_true(high.encoded_size < low.encoded_size);
		assert_decodes_to(&high, &tensor);
		shmbuf_tensor_release(&low);
		shmbuf_tensor_release(&high);
	}
	assert_fails(shmbuf_encode(&out, &tensor, "zstd:20", NULL), EINVAL, "1 to 19");
	assert_fails(shmbuf_encode(&out, &tensor, "gzip:0", NULL), EINVAL, "1 to 9");
	shmbuf_tensor_release(&tensor);
}

TEST(a_chunk_of_another_length_is_refused)
{
	struct shmbuf_tensor tensor = sample_tensor(SHMBUF_INT32, 5000, NORMAL);

	for (size_t i = 0; i < 4 * ARRAY_SIZE(specs); i++) {
		struct shmbuf_tensor encoded = encoded_as(specs[i / 4], &tensor), out = { 0 };

		if (i & 2)
			encoded.encoded_size += i & 1 ? 1 : -1;
		else
			encoded.shape[0] += i & 1 ? 1 : -1;
		assert_fails(shmbuf_decode(&out, &encoded, NULL, NULL), EBADMSG, "chunk 0");
		shmbuf_tensor_release(&encoded);
	}
	shmbuf_tensor_release(&tensor);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(any_tensor_survives_and_grows_by_little),
		cmocka_unit_test(the_payload_does_not_depend_on_the_thread_count),
		cmocka_unit_test(each_chunk_is_what_its_library_reads),
		cmocka_unit_test(a_higher_level_makes_a_smaller_payload),
		cmocka_unit_test(a_chunk_of_another_length_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
