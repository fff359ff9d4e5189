/* What a `lossless` payload means never changes: no byte or value in this file may be edited. */
#include "shmbuf/base/util.h"
#include "tests/lossless/reference.h"
#include "tests/lossless/samples.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

/* Every tier must accept what the reference does, with the same result, and refuse the rest. */
static bool check_against_reference(enum shmbuf_dtype dtype, int64_t count, const uint8_t *bytes,
				    size_t size, uint8_t *want)
{
	size_t raw_size = count * shmbuf_dtype_size(dtype);
	struct shmbuf_tensor out, payload = wrap_payload(SHMBUF_CODEC_LOSSLESS, dtype, count,
							 before_guard_page(0, size), size);
	bool valid = reference_decode(want, raw_size, dtype, bytes, size);

	memcpy(payload.data, bytes, size);
	assert_ok(shmbuf_tensor_wrap(&out, before_guard_page(1, raw_size), dtype, 1, &count));
	for (int tier = 0; use_tier(tier); tier++) {
		memset(out.data, 0x5a, raw_size);
		if (valid) {
			assert_ok(shmbuf_decode(&out, &payload, NULL, NULL));
			assert_memory_equal(out.data, want, raw_size);
		} else {
			assert_fails(shmbuf_decode(&out, &payload, NULL, NULL), EBADMSG,
				     "lossless");
		}
	}
	return valid;
}

static void check_payload(enum shmbuf_dtype dtype, const uint8_t *bytes, size_t size,
			  const void *want, size_t want_size)
{
	static uint8_t got[3 * BLOCK];

	assert_true(check_against_reference(dtype, want_size / shmbuf_dtype_size(dtype), bytes,
					    size, got));
	assert_memory_equal(got, want, want_size);
}

TEST(each_stage_decodes_as_documented)
{
	// clang-format off
	static const uint8_t payload[] = {
		0x03, 0, 16, 0, 0x05, 0, 0, 0,          /* SKIP: words 0 and 2 of 8 */
		0x14, 0, 16, 0, 0x01, 0x80, 0, 0,       /* LOW, 1 bit: set for 0 and 15 */
		0x02, 0, 16, 0, 100, 0, 0, 0,           /* CENTRE 100 */
		0x21, 0, 2, 0, 0xe4, 0x00, 0x00, 0xc0,  /* ESCAPE, 2 bits: 0 1 2 3 0 ... 0 3 */
		0x30, 1, 1, 0, 0x28, 0, 0, 0,           /* PLAIN, 3 bits, shift 1, XOR 1: 1, 11 */
	};
	static const uint8_t want[64] = {
		201, 198, 202, 204, 200, 200, 200, 200,
		[16] = 200, 200, 200, 200, 200, 200, 200, 215,
	};
	// clang-format on

	check_payload(SHMBUF_UINT8, payload, sizeof(payload), want, sizeof(want));
}

TEST(each_dtype_is_rearranged_as_documented)
{
	static const struct {
		enum shmbuf_dtype dtype;
		size_t planes;
		uint64_t rearranged, element;
	} cases[] = {
		{ SHMBUF_BOOL, 1, 1, 1 },
		{ SHMBUF_UINT16, 2, 0x8103, 0x8103 },
		{ SHMBUF_UINT32, 4, 0x81020305, 0x81020305 },
		{ SHMBUF_UINT64, 8, 0x8102030405060709, 0x8102030405060709 },
		{ SHMBUF_INT8, 1, 5, 0xfd },
		{ SHMBUF_INT16, 2, 0x0202, 0x0101 },
		{ SHMBUF_INT32, 4, 0xffffffff, 0x80000000 },
		{ SHMBUF_INT64, 8, 0x0201, 0xfffffffffffffeff },
		{ SHMBUF_FLOAT8_E4M3FN, 1, 0x79, 0xbc },
		{ SHMBUF_FLOAT8_E5M2, 1, 0x7d, 0xbe },
		{ SHMBUF_FLOAT16, 2, 0x7c01, 0xbe00 },
		{ SHMBUF_BFLOAT16, 2, 0x7f81, 0xbfc0 },
		{ SHMBUF_FLOAT32, 4, 0x7f811234, 0xbfc01234 },
		{ SHMBUF_COMPLEX64, 4, 0x7f811234, 0xbfc01234 },
		{ SHMBUF_FLOAT64, 8, 0x7ff1123456789abc, 0xbff8123456789abc },
		{ SHMBUF_COMPLEX128, 8, 0x81c6000000000001, 0x4813000000000001 },
	};

	for (size_t c = 0; c < ARRAY_SIZE(cases); c++) {
		uint8_t payload[32] = { 0 }, want[64];

		for (size_t p = 0; p < cases[c].planes; p++)
			payload[4 * p + 2] = cases[c].rearranged >> 8 * p; /* PLAIN, 0 bits */
		for (size_t i = 0; i < sizeof(want); i++)
			want[i] = cases[c].element >> 8 * (i % cases[c].planes);
		check_payload(cases[c].dtype, payload, 4 * cases[c].planes, want, sizeof(want));
	}
}

TEST(blocks_and_groups_lie_as_documented)
{
	// clang-format off
	static const uint8_t payload[] = {
		20, 0, 0, 0, 0, 0, 0, 0,
		60, 0, 0, 0, 0, 0, 0, 0,
		0x00, 0, 7, 0,                  /* a block of sevens */
		0x02, 0, 0, 32, 10, 20,         /* CENTRE of 8192: 10, 20, 0 ... 0, 30 */
		[55] = 30, 0x00, 0, 2, 0,       /* each is one above its centre */
		'e', 'n', 'd',                  /* as it is */
	};
	// clang-format on
	static uint8_t want[2 * BLOCK + 3] = { [2 * BLOCK] = 'e', 'n', 'd' };

	memset(want, 7, BLOCK);
	memset(want + BLOCK, 1, BLOCK);
	memset(want + BLOCK, 11, 256);
	memset(want + BLOCK + 256, 21, 256);
	memset(want + 2 * BLOCK - 256, 31, 256);
	check_payload(SHMBUF_UINT8, payload, sizeof(payload), want, sizeof(want));
}

TEST(repeats_decode_as_documented)
{
	// clang-format off
	static const uint8_t fill[] = { 0x21, 0x34, 0x12, 0, 0 };  /* two bytes of padding */
	static const uint8_t planes[] = {
		0x02,                                   /* Zstandard, with no padding */
		0x28, 0xb5, 0x2f, 0xfd, 0x20, 64,       /* a frame of 64 bytes */
		0x02, 0x01, 0x00, 0x34,                 /* 32 times 0x34 */
		0x18, 0x00, 0x00, 0x12, 0x12, 0x12,     /* three bytes as they are */
		0xe2, 0x00, 0x00, 0x12,                 /* 28 times 0x12 */
		0x0b, 0x00, 0x00, 0x56,                 /* the last block: once 0x56 */
	};
	// clang-format on
	uint16_t want[32];

	for (size_t i = 0; i < ARRAY_SIZE(want); i++)
		want[i] = 0x1234;
	check_payload(SHMBUF_INT16, fill, sizeof(fill), want, sizeof(want));
	check_payload(SHMBUF_UINT8, (uint8_t[]){ 0x11, 'x', 0 }, 3, "xxxxx", 5);
	want[31] = 0x5634;
	check_payload(SHMBUF_BFLOAT16, planes, sizeof(planes), want, sizeof(want));
}

static int64_t random_block_count(enum shmbuf_dtype dtype)
{
	size_t size = random_below(3) ? 64 + random_below(2000) : BLOCK - random_below(2) * 48;

	return size / shmbuf_dtype_size(dtype);
}

TEST(any_chain_of_stages_decodes)
{
	uint8_t block[BLOCK], raw[BLOCK];

	for (int round = 0; round < 1000; round++) {
		enum shmbuf_dtype dtype = 1 + random_below(SHMBUF_DTYPE_END - 1);
		int64_t count = random_block_count(dtype);
		size_t size = random_block(block, count * shmbuf_dtype_size(dtype), dtype);

		assert_true(check_against_reference(dtype, count, block, size, raw));
		damage(block, size);
		check_against_reference(dtype, count, block, size, raw);
	}
}

TEST(a_damaged_or_cut_payload_is_treated_as_by_the_reference)
{
	static uint8_t copy[4 * BLOCK], raw[3 * BLOCK];
	int refused = 0, rounds = 0;

	for (int sample = 0; sample < 60; sample++) {
		enum shmbuf_dtype dtype = 1 + random_below(SHMBUF_DTYPE_END - 1);
		int64_t count = 64 + random_below(2 * BLOCK / shmbuf_dtype_size(dtype));
		struct shmbuf_tensor tensor = sample_tensor(dtype, count, sample % PATTERN_COUNT);
		struct shmbuf_tensor encoded = encoded_as("lossless", &tensor);
		size_t size = encoded.encoded_size;

		for (int round = 0; round < 20; round++, rounds++) {
			memcpy(copy, encoded.data, size);
			if (round > 3)
				damage(copy, size);
			refused += !check_against_reference(
				dtype, count, copy, round > 3 ? size : random_below(size + 9), raw);
		}
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&tensor);
	}
	assert_in_range(refused, rounds / 4, rounds - rounds / 10);
}

TEST(a_ninth_stage_is_refused)
{
	uint8_t payload[36] = { 0 }, raw[64];

	for (size_t stage = 0; stage < 8; stage++)
		payload[stage ? 4 * stage + 4 : 0] = 0x03; /* SKIP everything */
	payload[32] = 0;
	assert_true(check_against_reference(SHMBUF_UINT8, 64, payload, 36, raw));
	assert_false(check_against_reference(SHMBUF_UINT8, 64,
					     (uint8_t[40]){ [0] = 3,
							    [8] = 3,
							    [12] = 3,
							    [16] = 3,
							    [20] = 3,
							    [24] = 3,
							    [28] = 3,
							    [32] = 3 },
					     40, raw));
}

TEST(a_small_payload_cannot_claim_a_huge_tensor)
{
	uint8_t bytes[64] = { 0 };

	for (int codec = SHMBUF_CODEC_LOSSLESS; codec <= SHMBUF_CODEC_GZIP; codec++) {
		struct shmbuf_tensor out = { 0 };
		struct shmbuf_tensor payload =
			wrap_payload(codec, SHMBUF_FLOAT32, 1LL << 38, bytes, 64);

		assert_fails(shmbuf_decode(&out, &payload, NULL, NULL), EBADMSG, "cannot hold");
	}
}

struct meddler {
	uint8_t *payload;
	const uint8_t *original;
	size_t size;
	_Atomic bool stop;
};

static void *damage_and_mend(void *context)
{
	struct meddler *v = context;

	while (!v->stop) {
		for (int i = 0; i < 20; i++)
			damage(v->payload, v->size);
		memcpy(v->payload, v->original, v->size);
	}
	return NULL;
}

TEST(a_payload_that_changes_is_read_in_bounds)
{
	static const char *const specs[] = { "lossless", "lossless", "lossless", "zstd", "gzip" };

	for (size_t i = 0; i < ARRAY_SIZE(specs); i++) {
		struct shmbuf_tensor tensor =
			sample_tensor(SHMBUF_FLOAT16, 5000, i ? SPARSE : NORMAL);
		struct shmbuf_tensor encoded = encoded_as(specs[i], &tensor), payload = encoded,
				     out;
		struct meddler v = { before_guard_page(0, encoded.encoded_size), encoded.data,
				     encoded.encoded_size };
		pthread_t thread;

		payload.buffer = NULL;
		payload.data = memcpy(v.payload, v.original, v.size);
		assert_ok(shmbuf_tensor_wrap(&out, before_guard_page(1, 10000), SHMBUF_FLOAT16, 1,
					     tensor.shape));
		assert_int_equal(pthread_create(&thread, NULL, damage_and_mend, &v), 0);
		for (int round = 0; round < 6000; round++) {
			int err;

			use_tier(round % 3);
			err = shmbuf_decode(&out, &payload, NULL, NULL);
			assert_true(!err || err == -EBADMSG);
		}
		v.stop = true;
		assert_int_equal(pthread_join(thread, NULL), 0);
		assert_decodes_to(&payload, &tensor);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&tensor);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_stage_decodes_as_documented),
		cmocka_unit_test(each_dtype_is_rearranged_as_documented),
		cmocka_unit_test(blocks_and_groups_lie_as_documented),
		cmocka_unit_test(repeats_decode_as_documented),
		cmocka_unit_test(any_chain_of_stages_decodes),
		cmocka_unit_test(a_damaged_or_cut_payload_is_treated_as_by_the_reference),
		cmocka_unit_test(a_ninth_stage_is_refused),
		cmocka_unit_test(a_small_payload_cannot_claim_a_huge_tensor),
		cmocka_unit_test(a_payload_that_changes_is_read_in_bounds),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
