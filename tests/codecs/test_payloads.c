/* Payloads that are large, in pieces, damaged, or changing while they are read. */
#include "codecs/codec.h"
#include "tests/codecs/fixtures.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

/* This many of the lossy specs, from the first on, encode each tile by itself. */
#define PIECEWISE_SPECS 10

static void check_large_payloads(enum shmbuf_dtype dtype)
{
	int64_t period = 3 * 4096,
		count = (int64_t)round_up(32 * MIB / shmbuf_dtype_size(dtype), period);
	struct shmbuf_tensor *piece = normal_values(dtype, period, 1);
	struct shmbuf_tensor *values = repeated(piece, count), *out = zeros(dtype, count);

	for (size_t i = 0; i < PIECEWISE_SPECS; i++) {
		struct shmbuf_tensor *want = decoded(encoded(piece, lossy_specs[i], NULL));
		struct shmbuf_tensor *payload = encoded(values, lossy_specs[i], NULL);

		trying("%s of %s", lossy_specs[i], shmbuf_dtype_name(dtype));
		assert_ok(shmbuf_decode(out, payload, NULL, NULL));
		shmbuf_tensor_release(payload);
		for (int64_t first = 0; first < count; first += period)
			assert_same(part_of(out, first, period), want);
	}
	release_tensors();
}

TEST(payloads_that_bypass_the_caches_get_the_same_bits)
{
	check_large_payloads(SHMBUF_FLOAT32);
	check_large_payloads(SHMBUF_BFLOAT16);
}

TEST(the_number_of_threads_changes_nothing)
{
	struct shmbuf_tensor *values =
		with_non_finite(repeated(normal_values(SHMBUF_BFLOAT16, 10007, 1), 5 * 65536 + 9));

	FOR_EACH(spec, lossy_specs) {
		struct shmbuf_encode_options alone = { .residual = unset_tensor() };
		struct shmbuf_encode_options together = { .residual = unset_tensor() };

		trying("%s", *spec);
		shmbuf_set_num_threads(1);

		struct shmbuf_tensor *payload = encoded(values, *spec, &alone);

		shmbuf_set_num_threads(3);
		assert_same(encoded(values, *spec, &together), payload);
		assert_same(together.residual, alone.residual);
	}
}

TEST(a_gpu_whose_blocks_take_several_tiles_gives_the_bits_of_the_cpu)
{
	static const char *const specs[] = { "threshold:1.5", "int8" };
	struct shmbuf_cuda_device_info gpu;

	assert_ok(shmbuf_cuda_describe_device(test_device, &gpu));

	int64_t count = (gpu.multiprocessors * 32 + 1) * 4096 + 9;
	struct shmbuf_tensor *values =
		with_non_finite(repeated(normal_values(SHMBUF_FLOAT32, 10007, 1), count));

	FOR_EACH(spec, specs) {
		struct shmbuf_encode_options on_cpu = { .residual = unset_tensor() };
		struct shmbuf_encode_options on_gpu = { .residual = unset_tensor() };
		struct shmbuf_tensor *want = encoded(values, *spec, &on_cpu);
		struct shmbuf_tensor *got = encoded(placed(values), *spec, &on_gpu);

		trying("%s", *spec);
		assert_same(got, want);
		assert_same(on_gpu.residual, on_cpu.residual);
		assert_same(decoded(got), decoded(want));
	}
}

TEST(joined_pieces_are_the_payload_of_the_whole)
{
	struct shmbuf_tensor *values = normal_values(SHMBUF_FLOAT32, 3 * 4096 + 50, 1);

	set_value(values, 5000, INFINITY);
	FOR_EACH(text, lossy_specs) {
		struct shmbuf_tensor pieces[3], *joined = unset_tensor(), *whole = unset_tensor();
		struct shmbuf_codec_spec spec;

		trying("%s", *text);
		assert_ok(shmbuf_codec_parse(*text, &spec));
		assert_ok(codec_resolve(&spec, values, NULL));
		for (int i = 0; i < 3; i++) {
			struct shmbuf_tensor *piece = unset_tensor();

			assert_ok(codec_encode(piece,
					       part_of(values, i * 4096, i < 2 ? 4096 : 4146),
					       &spec, NULL));
			pieces[i] = *piece;
		}
		assert_ok(codec_join(joined, pieces, 3, NULL));
		assert_ok(codec_encode(whole, values, &spec, NULL));
		assert_same(joined, whole);
	}
}

TEST(a_payload_decodes_by_the_range_and_to_other_dtypes)
{
	static const enum shmbuf_dtype targets[] = { SHMBUF_FLOAT16, SHMBUF_FLOAT64, SHMBUF_INT32 };

	FOR_EACH(spec, lossy_specs) {
		enum shmbuf_dtype dtype = lossy_dtypes[(spec - lossy_specs + 2) % 4];
		struct shmbuf_tensor *payload = encoded(
			placed(with_non_finite(normal_values(dtype, 9000, 1))), *spec, NULL);
		struct shmbuf_tensor *whole = decoded(payload);

		FOR_EACH(to, targets) {
			struct shmbuf_tensor *out = guarded(*to, 1001), *want = unset_tensor();

			trying("%s to %s", *spec, shmbuf_dtype_name(*to));
			assert_ok(codec_decode_range(out, payload, 4096, NULL));
			assert_ok(shmbuf_cast(want, part_of(whole, 4096, 1001), *to, NULL, NULL));
			assert_same(out, want);
			assert_guards_hold(out);
		}
	}
}

TEST(every_other_dtype_passes_through_lossy_codecs_and_survives_exact_ones)
{
	static const char *const exact_specs[] = { "lossless", "zstd", "gzip" };

	for (enum shmbuf_dtype dtype = SHMBUF_FLOAT8_E4M3FN; dtype < SHMBUF_DTYPE_END; dtype++) {
		struct shmbuf_tensor *values = zeros(dtype, 4096 + 99),
				     *end = placed(zeros(dtype, 90));
		struct shmbuf_encode_options options = { .residual = unset_tensor() };

		trying("%s", shmbuf_dtype_name(dtype));
		for (uint64_t i = 0; i < shmbuf_tensor_nbytes(values); i++)
			((uint8_t *)values->data)[i] = random_below(4);
		values = placed(values);
		FOR_EACH(spec, lossy_specs)
			assert_same(encoded(values, *spec, &options), values);
		assert_null(options.residual->buffer);
		FOR_EACH(spec, exact_specs) {
			struct shmbuf_tensor *payload = encoded(values, *spec, NULL);

			assert_true(payload->encoded_size < shmbuf_tensor_nbytes(values) / 2);
			assert_same(decoded(payload), values);
			assert_ok(codec_decode_range(end, payload, 4096, NULL));
			assert_same(end, part_of(values, 4096, 90));
		}
		release_tensors();
	}
}

TEST(a_malformed_payload_is_refused_and_nothing_is_added)
{
	static const struct {
		const char *spec;
		int word;
		int32_t value;
	} cases[] = {
		{ "threshold:1", 0, 3 },     { "threshold:1", 1, 8999 }, { "threshold:1", 2, 0 },
		{ "threshold:1", 3, 1 },     { "threshold:1", 4, 0 },	 { "threshold:1", 900, 1 },
		{ "threshold:1", -1, 9001 }, { "bitmap:1", 0, 3 },	 { "bitmap:1", 2, -1 },
		{ "lossless", 6, 1 },	     { "lossless", 8, -1 },
	};
	struct shmbuf_tensor *values = normal_values(SHMBUF_FLOAT32, 9000, 1),
			     *total = placed(values);

	FOR_EACH(row, cases) {
		struct shmbuf_tensor *payload = encoded(values, row->spec, NULL);
		int64_t words = (int64_t)payload->encoded_size / 4;

		trying("%s, word %d", row->spec, row->word);
		((int32_t *)payload->data)[(row->word + words) % words] = row->value;
		payload = placed(payload);
		assert_fails(shmbuf_decode(unset_tensor(), payload, NULL, NULL), EBADMSG,
			     "malformed");
		assert_fails(shmbuf_accumulate(total, payload, 1,
					       &(struct shmbuf_accumulate_options){ .add = true }),
			     EBADMSG, "malformed");
		assert_same(total, values);
	}
}

TEST(a_payload_of_the_wrong_size_or_kind_is_refused)
{
	FOR_EACH(spec, lossy_specs) {
		struct shmbuf_tensor *payload =
			encoded(normal_values(SHMBUF_FLOAT32, 700, 1), *spec, NULL);
		struct shmbuf_tensor cut = *payload, longer = *payload, integers = *payload;

		cut.encoded_size -= 4;
		longer.shape[0] = (int64_t)1 << 50;
		integers.dtype = SHMBUF_INT32;
		assert_fails(shmbuf_decode(unset_tensor(), &cut, NULL, NULL), EBADMSG,
			     "700 elements");
		assert_fails(shmbuf_decode(unset_tensor(), &longer, NULL, NULL), EBADMSG,
			     "elements");
		assert_fails(shmbuf_decode(unset_tensor(), &integers, NULL, NULL), EBADMSG,
			     "int32");
	}
}

static void corrupt(const struct shmbuf_tensor *payload, uint64_t random)
{
	uint64_t words = payload->encoded_size / 4;
	volatile int32_t *word =
		(int32_t *)payload->data + (random >> 8) % (random & 3 ? words : 4);

	*word = random & 4 ? (int32_t)(random >> 32) : (int32_t)(random >> 32) % 10000;
}

static void decode_or_refuse(struct shmbuf_tensor *out, const struct shmbuf_tensor *payload)
{
	int err = shmbuf_decode(out, payload, NULL, NULL);

	assert_true(err == 0 || err == -EBADMSG);
}

TEST(a_damaged_payload_is_decoded_within_bounds_or_refused)
{
	struct shmbuf_tensor *values = with_non_finite(normal_values(SHMBUF_FLOAT32, 5000, 1));

	for (size_t i = 0; i < PIECEWISE_SPECS; i++) {
		struct shmbuf_tensor *intact = encoded(values, lossy_specs[i], NULL);
		struct shmbuf_tensor *out = guarded(SHMBUF_FLOAT32, 5000);

		trying("%s", lossy_specs[i]);
		for (int64_t round = 0; round < (i < 7 ? 1 : by_speed(200, 15)); round++) {
			struct shmbuf_tensor *damaged = on_host(intact);

			for (int64_t hit = 0; hit < (i < 7 ? 5000 : 1 + round % 4); hit++)
				corrupt(damaged, random_u64());
			decode_or_refuse(out, placed(damaged));
		}
		assert_guards_hold(out);
	}
}

struct writer {
	struct shmbuf_tensor target;
	const void *intact;
	atomic_bool stop;
};

static void *corrupt_and_restore(void *context)
{
	struct writer *writer = context;

	for (uint64_t random = 1; !writer->stop; random = random * 6364136223846793005 + 1) {
		corrupt(&writer->target, random ^ random >> 29);
		memcpy(writer->target.data, writer->intact, writer->target.encoded_size);
	}
	return NULL;
}

TEST(a_payload_that_changes_is_read_within_bounds)
{
	struct shmbuf_tensor *intact =
		encoded(normal_values(SHMBUF_FLOAT32, 9000, 1), "threshold:2", NULL);
	struct shmbuf_tensor *out = guarded(SHMBUF_FLOAT32, 9000);
	size_t page = sysconf(_SC_PAGESIZE), room = round_up(intact->encoded_size, page);
	char *mapping = mmap(NULL, room + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct writer writer = { *intact, intact->data };
	pthread_t thread;

	assert_int_equal(mprotect(mapping, room, PROT_READ | PROT_WRITE), 0);
	writer.target.buffer = NULL;
	writer.target.data =
		memcpy(mapping + room - intact->encoded_size, intact->data, intact->encoded_size);
	assert_int_equal(pthread_create(&thread, NULL, corrupt_and_restore, &writer), 0);
	for (int round = 0; round < 5000; round++)
		decode_or_refuse(out, &writer.target);
	writer.stop = true;
	pthread_join(thread, NULL);
	assert_guards_hold(out);
	munmap(mapping, room + page);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_EACH_ISA(payloads_that_bypass_the_caches_get_the_same_bits),
		RUN_ON("cpu", the_number_of_threads_changes_nothing),
		RUN_ON("gpu", a_gpu_whose_blocks_take_several_tiles_gives_the_bits_of_the_cpu),
		RUN_ON("cpu", joined_pieces_are_the_payload_of_the_whole),
		EVERYWHERE(a_payload_decodes_by_the_range_and_to_other_dtypes),
		ON_BOTH_DEVICES(
			every_other_dtype_passes_through_lossy_codecs_and_survives_exact_ones),
		ON_BOTH_DEVICES(a_malformed_payload_is_refused_and_nothing_is_added),
		RUN_ON("cpu", a_payload_of_the_wrong_size_or_kind_is_refused),
		EVERYWHERE(a_damaged_payload_is_decoded_within_bounds_or_refused),
		RUN_ON("cpu", a_payload_that_changes_is_read_within_bounds),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
