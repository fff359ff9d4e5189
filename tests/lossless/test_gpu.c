/* The exact codecs on a GPU. */
#include "shmbuf/base/util.h"
#include "tests/cuda/gpu_support.h"
#include "tests/lossless/reference.h"
#include "tests/lossless/samples.h"

#include <shmbuf/view.h>

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#define GPU SHMBUF_CUDA(0)

static void check_like_host(const struct shmbuf_tensor *tensor, const struct shmbuf_tensor *on_gpu)
{
	struct shmbuf_tensor want = encoded_as("lossless", tensor);
	struct shmbuf_tensor got = encoded_as("lossless", on_gpu);

	assert_int_equal(got.device, GPU);
	assert_same_bytes(&got, &want);
	assert_decodes_to(&got, tensor);
	shmbuf_tensor_release(&got);
	shmbuf_tensor_release(&want);
}

static void check_sample(enum shmbuf_dtype dtype, int64_t count, enum pattern pattern)
{
	struct shmbuf_tensor tensor = sample_tensor(dtype, count, pattern);
	struct shmbuf_tensor on_gpu = copy_on(GPU, &tensor);

	check_like_host(&tensor, &on_gpu);
	shmbuf_tensor_release(&on_gpu);
	shmbuf_tensor_release(&tensor);
}

TEST(a_gpu_makes_the_same_payload_as_the_host)
{
	require_gpus(1);
	for (int dtype = 1; dtype < SHMBUF_DTYPE_END; dtype++) {
		for (int pattern = 0; pattern < PATTERN_COUNT; pattern++)
			check_sample(dtype, random_below(2 * BLOCK / shmbuf_dtype_size(dtype)),
				     pattern);
		check_sample(dtype, dtype - 1, NORMAL);
	}
}

/* Blocks hardly shrink rows of noise, so only a search tells these from weights. */
TEST(a_gpu_finds_the_repeats_that_the_host_does)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_INT8, SHMBUF_BFLOAT16, SHMBUF_FLOAT32,
						    SHMBUF_INT64 };

	require_gpus(1);
	for (size_t d = 0; d < ARRAY_SIZE(dtypes); d++) {
		size_t size = shmbuf_dtype_size(dtypes[d]);
		struct shmbuf_tensor tensor = sample_tensor(dtypes[d], 3 * 3001, NOISE);

		for (size_t row = 1; row < 3; row++)
			memcpy((char *)tensor.data + row * 3001 * size, tensor.data, 3001 * size);
		assert_ok(shmbuf_tensor_reshape(&tensor, &tensor, 2, (int64_t[]){ 3, 3001 },
						SHMBUF_C_ORDER));

		struct shmbuf_tensor on_gpu = copy_on(GPU, &tensor);
		struct shmbuf_tensor encoded = encoded_as("lossless", &on_gpu);

		assert_true(encoded.encoded_size < shmbuf_tensor_nbytes(&tensor) / 2);
		check_like_host(&tensor, &on_gpu);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&on_gpu);
		shmbuf_tensor_release(&tensor);
	}
}

TEST(weights_are_encoded_without_leaving_the_gpu)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_INT8, SHMBUF_FLOAT8_E4M3FN,
						    SHMBUF_BFLOAT16, SHMBUF_FLOAT32 };

	require_gpus(1);
	for (size_t d = 0; d < ARRAY_SIZE(dtypes); d++) {
		struct shmbuf_tensor tensor = sample_tensor(dtypes[d], 9000, NORMAL);
		struct shmbuf_tensor on_gpu = copy_on(GPU, &tensor);
		uint64_t before = shmbuf_get_copy_counters().device_to_host;
		struct shmbuf_tensor encoded = encoded_as("lossless", &on_gpu);

		assert_true(shmbuf_get_copy_counters().device_to_host - before < 100);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&on_gpu);
		shmbuf_tensor_release(&tensor);
	}
}

TEST(many_blocks_find_their_places)
{
	require_gpus(1);
	check_sample(SHMBUF_BFLOAT16, 40 * BLOCK + 1, PATCHWORK);
}

TEST(elements_may_start_at_any_multiple_of_their_size)
{
	require_gpus(1);
	for (int dtype = SHMBUF_INT8; dtype <= SHMBUF_INT64; dtype++) {
		struct shmbuf_tensor tensor = sample_tensor(dtype, 9000, PATCHWORK), encoded;
		struct shmbuf_tensor on_gpu = copy_on(GPU, &tensor);

		tensor.data = (char *)tensor.data + shmbuf_dtype_size(dtype);
		on_gpu.data = (char *)on_gpu.data + shmbuf_dtype_size(dtype);
		tensor.shape[0] = on_gpu.shape[0] = 8998;
		check_like_host(&tensor, &on_gpu);

		encoded = encoded_as("lossless", &on_gpu);
		on_gpu.data = (char *)on_gpu.data + shmbuf_dtype_size(dtype);
		assert_ok(shmbuf_decode(&on_gpu, &encoded, NULL, NULL));
		assert_same_bytes(&on_gpu, &tensor);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&on_gpu);
		shmbuf_tensor_release(&tensor);
	}
}

static void check_block(enum shmbuf_dtype dtype, int64_t count, uint8_t *block, size_t size)
{
	struct shmbuf_tensor payload =
		wrap_payload(SHMBUF_CODEC_LOSSLESS, dtype, count, block, size);
	struct shmbuf_tensor on_gpu = copy_on(GPU, &payload), want = new_tensor(dtype, count);

	if (reference_decode(want.data, shmbuf_tensor_nbytes(&want), dtype, block, size)) {
		assert_decodes_to(&on_gpu, &want);
	} else {
		assert_fails(shmbuf_decode(&(struct shmbuf_tensor){ 0 }, &on_gpu, NULL, NULL),
			     EBADMSG, "malformed");
		if (shmbuf_dtype_is_computable(dtype))
			assert_fails(
				shmbuf_accumulate(&(struct shmbuf_tensor){ 0 }, &on_gpu, 1, NULL),
				EBADMSG, "malformed");
	}
	shmbuf_tensor_release(&want);
	shmbuf_tensor_release(&on_gpu);
}

TEST(any_chain_of_stages_decodes_and_a_malformed_block_is_refused)
{
	uint8_t block[BLOCK];

	require_gpus(1);
	for (int round = 0; round < 100; round++) {
		enum shmbuf_dtype dtype = 1 + random_below(SHMBUF_DTYPE_END - 1);
		int64_t count =
			(round % 5 ? 64 + random_below(2000) : BLOCK) / shmbuf_dtype_size(dtype);
		size_t size = random_block(block, count * shmbuf_dtype_size(dtype), dtype);

		check_block(dtype, count, block, size);
		damage(block, size);
		check_block(dtype, count, block, size);
	}
}

TEST(a_bad_offset_is_refused)
{
	static const uint64_t offsets[] = { 0, 27, 3 * BLOCK, 1ULL << 40, UINT64_MAX };

	require_gpus(1);
	for (size_t i = 0; i < ARRAY_SIZE(offsets); i++) {
		struct shmbuf_tensor tensor = sample_tensor(SHMBUF_UINT8, 3 * BLOCK, NORMAL);
		struct shmbuf_tensor encoded = encoded_as("lossless", &tensor), on_gpu;

		memcpy(encoded.data, &offsets[i], 8);
		on_gpu = copy_on(GPU, &encoded);
		assert_fails(shmbuf_decode(&(struct shmbuf_tensor){ 0 }, &on_gpu, NULL, NULL),
			     EBADMSG, "malformed");
		shmbuf_tensor_release(&on_gpu);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&tensor);
	}
}

TEST(accumulate_on_a_gpu_gives_the_sum_of_the_raw_tensors)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_INT8, SHMBUF_BFLOAT16, SHMBUF_FLOAT32,
						    SHMBUF_FLOAT64 };

	require_gpus(1);
	for (size_t d = 0; d < ARRAY_SIZE(dtypes); d++) {
		struct shmbuf_tensor raw[2], on_gpu[2], want = { 0 }, got = { 0 };
		struct shmbuf_accumulate_options options = { .dtype =
								     d ? dtypes[d] : SHMBUF_INT16 };

		for (size_t i = 0; i < 2; i++) {
			struct shmbuf_tensor encoded;

			raw[i] = sample_tensor(dtypes[d], 9001, i ? HALF_ZERO : NORMAL);
			encoded = encoded_as("lossless", &raw[i]);
			on_gpu[i] = copy_on(GPU, &encoded);
			shmbuf_tensor_release(&encoded);
		}
		assert_ok(shmbuf_accumulate(&want, raw, 2, &options));
		assert_ok(shmbuf_accumulate(&got, on_gpu, 2, &options));
		assert_int_equal(got.device, GPU);
		assert_same_bytes(&got, &want);
		for (size_t i = 0; i < 2; i++) {
			shmbuf_tensor_release(&raw[i]);
			shmbuf_tensor_release(&on_gpu[i]);
		}
		shmbuf_tensor_release(&want);
		shmbuf_tensor_release(&got);
	}
}

/* A sum of one input is a cast. Its tiles span coded blocks, stored blocks and a short last one. */
TEST(accumulate_reads_every_layout_and_kind_of_block)
{
	require_gpus(1);
	for (int dtype = SHMBUF_INT8; shmbuf_dtype_is_computable(dtype); dtype++) {
		int64_t count = 6 * BLOCK / shmbuf_dtype_size(dtype) + 77;
		struct shmbuf_tensor raw = sample_tensor(dtype, count, PATCHWORK), want = { 0 };

		for (size_t i = BLOCK; i < 2 * BLOCK; i++)
			((uint8_t *)raw.data)[i] = (uint8_t)random_u64();

		struct shmbuf_tensor encoded = encoded_as_blocks(&raw), got = { 0 };
		struct shmbuf_tensor on_gpu[] = { copy_on(GPU, &raw), copy_on(GPU, &encoded) };

		assert_ok(shmbuf_accumulate(&want, &on_gpu[0], 1, NULL));
		assert_ok(shmbuf_accumulate(&got, &on_gpu[1], 1, NULL));
		assert_same_bytes(&got, &want);
		shmbuf_tensor_release(&on_gpu[0]);
		shmbuf_tensor_release(&on_gpu[1]);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&raw);
		shmbuf_tensor_release(&want);
		shmbuf_tensor_release(&got);
	}
}

struct scribbler {
	struct shmbuf_tensor payloads[2];
	atomic_bool stop;
};

/* Flips a few bytes at a time, and then back, so that most of each payload stays well formed. */
static void *scribble(void *context)
{
	struct scribbler *s = context;

	for (uint64_t step = 0; !s->stop; step++) {
		uint64_t batch = step / 64, hash = (batch * 32 + step % 32) * 0x9e3779b97f4a7c15;
		const struct shmbuf_tensor *payload = &s->payloads[batch % 2];

		((volatile uint8_t *)payload->data)[(hash >> 32) % payload->encoded_size] ^=
			hash >> 24;
	}
	return NULL;
}

/* The kernel reads a host pool in place, and a fault in it would fail every later call. */
TEST(a_sum_stays_in_bounds_while_its_payloads_change)
{
	require_gpus(1);

	struct shmbuf_tensor raw = sample_tensor(SHMBUF_BFLOAT16, 3 * BLOCK, NORMAL);
	struct shmbuf_tensor out = copy_on(GPU, &raw);
	struct scribbler s = { { encoded_as("lossless", &raw),
				 encoded_as("threshold:0.01", &raw) } };
	pthread_t thread;

	assert_ok(pthread_create(&thread, NULL, scribble, &s));
	for (int round = 0; round < 40; round++) {
		int err = shmbuf_accumulate(&out, s.payloads, 1 + round % 2, NULL);

		assert_true(!err || err == -EBADMSG);
	}
	s.stop = true;
	pthread_join(thread, NULL);
	check_sample(SHMBUF_BFLOAT16, BLOCK, NORMAL);
	shmbuf_tensor_release(&s.payloads[0]);
	shmbuf_tensor_release(&s.payloads[1]);
	shmbuf_tensor_release(&out);
	shmbuf_tensor_release(&raw);
}

TEST(a_gpu_decodes_and_sums_the_repeats_that_the_host_found)
{
	require_gpus(1);
	for (int period = 1; period < 1000; period *= 300) {
		struct shmbuf_tensor raw = new_tensor(SHMBUF_INT32, 20000), want = { 0 },
				     got = { 0 };

		for (int i = 0; i < raw.shape[0]; i++)
			((int32_t *)raw.data)[i] = i % period + 1;

		struct shmbuf_tensor encoded = encoded_as("lossless", &raw);
		struct shmbuf_tensor on_gpu = copy_on(GPU, &encoded);

		assert_true(encoded.encoded_size < 1000);
		assert_decodes_to(&on_gpu, &raw);
		assert_ok(shmbuf_accumulate(&want, (struct shmbuf_tensor[]){ raw, raw }, 2, NULL));
		assert_ok(shmbuf_accumulate(&got, (struct shmbuf_tensor[]){ on_gpu, encoded }, 2,
					    NULL));
		assert_int_equal(got.device, GPU);
		assert_same_bytes(&got, &want);
		shmbuf_tensor_release(&got);
		shmbuf_tensor_release(&want);
		shmbuf_tensor_release(&on_gpu);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&raw);
	}
}

TEST(delta_takes_its_tensor_and_its_base_from_either_device)
{
	require_gpus(1);

	struct shmbuf_tensor old = sample_tensor(SHMBUF_BFLOAT16, 20000, NORMAL);
	struct shmbuf_tensor new = changed_copy(&old, 0.02), want = delta_of(&new, &old);

	for (int places = 0; places < 4; places++) {
		struct shmbuf_tensor input = copy_on(places & 1 ? GPU : SHMBUF_CPU, &new);
		struct shmbuf_tensor base = copy_on(places & 2 ? GPU : SHMBUF_CPU, &old);
		struct shmbuf_tensor delta = delta_of(&input, &base), out = { 0 };

		assert_int_equal(delta.device, input.device);
		assert_same_bytes(&delta, &want);
		assert_ok(shmbuf_decode_delta(&out, &delta, &base, NULL, NULL));
		assert_int_equal(out.device, input.device);
		assert_same_bytes(&out, &new);
		assert_ok(shmbuf_decode_delta(&base, &delta, &base, NULL, NULL));
		assert_fails(shmbuf_decode_delta(&base, &delta, &base, NULL, NULL), EINVAL,
			     "wrong base");
		assert_same_bytes(&base, &new);
		shmbuf_tensor_release(&out);
		shmbuf_tensor_release(&delta);
		shmbuf_tensor_release(&base);
		shmbuf_tensor_release(&input);
	}
	shmbuf_tensor_release(&want);
	shmbuf_tensor_release(&new);
	shmbuf_tensor_release(&old);
}

TEST(zstd_and_gzip_take_tensors_on_a_gpu)
{
	require_gpus(1);
	for (int i = 0; i < 2; i++) {
		struct shmbuf_tensor tensor = sample_tensor(SHMBUF_INT32, 5000, NORMAL);
		struct shmbuf_tensor on_gpu = copy_on(GPU, &tensor);
		struct shmbuf_tensor encoded = encoded_as(i ? "gzip" : "zstd", &on_gpu);

		assert_true(encoded.encoded_size < 10000);
		assert_decodes_to(&encoded, &tensor);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&on_gpu);
		shmbuf_tensor_release(&tensor);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_gpu_makes_the_same_payload_as_the_host),
		cmocka_unit_test(a_gpu_finds_the_repeats_that_the_host_does),
		cmocka_unit_test(weights_are_encoded_without_leaving_the_gpu),
		cmocka_unit_test(many_blocks_find_their_places),
		cmocka_unit_test(elements_may_start_at_any_multiple_of_their_size),
		cmocka_unit_test(any_chain_of_stages_decodes_and_a_malformed_block_is_refused),
		cmocka_unit_test(a_bad_offset_is_refused),
		cmocka_unit_test(accumulate_on_a_gpu_gives_the_sum_of_the_raw_tensors),
		cmocka_unit_test(accumulate_reads_every_layout_and_kind_of_block),
		cmocka_unit_test(a_sum_stays_in_bounds_while_its_payloads_change),
		cmocka_unit_test(a_gpu_decodes_and_sums_the_repeats_that_the_host_found),
		cmocka_unit_test(delta_takes_its_tensor_and_its_base_from_either_device),
		cmocka_unit_test(zstd_and_gzip_take_tensors_on_a_gpu),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
