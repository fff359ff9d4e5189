/* The codecs' payloads: every instruction set, and accumulate, must make the same of one. */
#include "codecs/codec.h"
#include "shmbuf/simd/isa.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>

#define MAX_MISALIGNMENT 8

/* Past the last tier that this CPU has, restores the default. */
static bool use_tier(size_t tier)
{
	static const char *const names[ISA_COUNT] = { "portable", "avx2", "avx512" };

	if (tier < ISA_COUNT && !shmbuf_set_isa(names[tier]))
		return true;
	require(!shmbuf_set_isa(NULL));
	return false;
}

/* From malloc(), whose bounds a sanitizer knows; those of a pool's block it does not. */
static struct shmbuf_tensor heap_tensor(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor tensor;
	void *data = malloc(MAX(count * shmbuf_dtype_size(dtype), 1));

	require(data && !shmbuf_tensor_wrap(&tensor, data, dtype, 1, &count));
	return tensor;
}

/* In each of these, `want` is NULL if decoding refused the payload. */
static void check_cast(const struct shmbuf_tensor *encoded, const struct shmbuf_tensor *want,
		       enum shmbuf_dtype dtype)
{
	struct shmbuf_tensor got = heap_tensor(dtype, encoded->shape[0]), cast = { 0 };

	require(shmbuf_decode(&got, encoded, NULL, NULL) == (want ? 0 : -EBADMSG));
	require(!want ||
		(!shmbuf_cast(&cast, want, dtype, NULL, NULL) && same_values(&got, &cast)));
	shmbuf_tensor_release(&cast);
	free(got.data);
}

static void check_sum(const struct shmbuf_tensor *encoded, const struct shmbuf_tensor *want,
		      int64_t first)
{
	struct shmbuf_accumulate_options options = { .first = first,
						     .count = first ? encoded->shape[0] - first
								    : 0 };
	struct shmbuf_tensor got =
		heap_tensor(shmbuf_accumulator_dtype(encoded->dtype), encoded->shape[0] - first);
	struct shmbuf_tensor sum = heap_tensor(got.dtype, got.shape[0]);
	int err = shmbuf_accumulate(&got, (struct shmbuf_tensor[]){ *encoded, *encoded }, 2,
				    &options);

	/* The fault may lie outside a range. */
	require(want ? !err : err == -EBADMSG || (first && !err));
	require(!want ||
		(!shmbuf_accumulate(&sum, (struct shmbuf_tensor[]){ *want, *want }, 2, &options) &&
		 same_values(&got, &sum)));
	free(got.data);
	free(sum.data);
}

static void check_join(const struct shmbuf_tensor *encoded, const struct shmbuf_tensor *want)
{
	struct shmbuf_tensor joined = { 0 }, got = { 0 }, half;
	int err = codec_join(&joined, (struct shmbuf_tensor[]){ *encoded, *encoded }, 2, NULL);

	if (!err)
		err = shmbuf_decode(&got, &joined, NULL, NULL);
	require(err == (want ? 0 : -EBADMSG));
	for (uint64_t i = 0; want && i < 2; i++) {
		require(!shmbuf_tensor_wrap(&half,
					    (char *)got.data + i * shmbuf_tensor_nbytes(want),
					    want->dtype, 1, want->shape));
		require(same_values(&half, want));
	}
	shmbuf_tensor_release(&joined);
	shmbuf_tensor_release(&got);
}

static bool check_payload(const struct shmbuf_tensor *encoded, enum shmbuf_dtype cast)
{
	struct shmbuf_tensor decoded = heap_tensor(encoded->dtype, encoded->shape[0]);
	int err = shmbuf_decode(&decoded, encoded, NULL, NULL);
	const struct shmbuf_tensor *want = err ? NULL : &decoded;

	require(!err || err == -EBADMSG);
	for (size_t tier = 0; use_tier(tier); tier++) {
		check_cast(encoded, want,
			   !shmbuf_dtype_is_computable(cast) ||
					   !shmbuf_dtype_is_computable(encoded->dtype)
				   ? encoded->dtype
				   : cast);
		if (shmbuf_dtype_is_computable(encoded->dtype))
			check_sum(encoded, want,
				  tier % 2 && encoded->shape[0] > CODEC_TILE ? CODEC_TILE : 0);
	}
	if (encoded->shape[0] && encoded->shape[0] % CODEC_TILE == 0)
		check_join(encoded, want);
	free(decoded.data);
	return !err;
}

/*
 * The input: the codec, the dtype, one to cast to, the misalignment, a 16-bit count, the payload.
 */
static bool run_payload(const uint8_t *data, size_t size, int first_codec, int last_codec)
{
	struct fuzz_input input = { data, size };
	struct shmbuf_tensor encoded = { .rank = 1, .strides = { 1 } };

	encoded.codec = first_codec + take_number(&input, 1) % (last_codec + 1 - first_codec);
	encoded.dtype = take_dtype(&input);

	enum shmbuf_dtype cast = take_dtype(&input);
	size_t offset = take_number(&input, 1) % MAX_MISALIGNMENT;

	encoded.shape[0] = take_number(&input, 2) % (2 * CODEC_TILE + CODEC_BLOCK);
	if (!codec_takes(codec_find(encoded.codec), encoded.dtype))
		return false;

	char *payload = malloc(MAX(offset + input.size, 1));

	require(payload);
	encoded.encoded_size = input.size;
	encoded.data = payload + offset;
	take_bytes(&input, encoded.data, input.size);

	bool accepted = check_payload(&encoded, cast);

	free(payload);
	return accepted;
}

static bool run_lossy_payload(const uint8_t *data, size_t size)
{
	return run_payload(data, size, SHMBUF_CODEC_FP16, SHMBUF_CODEC_BITMAP);
}

static bool run_exact_payload(const uint8_t *data, size_t size)
{
	return run_payload(data, size, SHMBUF_CODEC_LOSSLESS, SHMBUF_CODEC_GZIP);
}

static void emit_payload(fuzz_sink *sink, int codec, int first_codec, struct shmbuf_tensor values)
{
	uint8_t head[] = { codec - first_codec, values.dtype,	     SHMBUF_FLOAT32, 0,
			   values.shape[0],	values.shape[0] >> 8 };
	struct shmbuf_tensor encoded;

	require(!shmbuf_encode(&encoded, &values, fuzz_specs[codec], NULL));
	if (encoded.codec == codec)
		emit_seed(sink, head, sizeof(head), encoded.data, encoded.encoded_size);
	shmbuf_tensor_release(&encoded);
	shmbuf_tensor_release(&values);
}

static void seed_lossy_payload(fuzz_sink *sink)
{
	for (int codec = SHMBUF_CODEC_FP16; codec <= SHMBUF_CODEC_BITMAP; codec++) {
		for (int dtype = SHMBUF_FLOAT16; dtype <= SHMBUF_FLOAT64; dtype++) {
			struct shmbuf_tensor values = seed_tensor(dtype, 259, 0);

			memset(values.data, 0xff, 16); /* NaNs */
			emit_payload(sink, codec, SHMBUF_CODEC_FP16, values);
		}
		emit_payload(sink, codec, SHMBUF_CODEC_FP16,
			     seed_tensor(SHMBUF_FLOAT32, 2 * CODEC_TILE, 128));
	}
}

static void seed_exact_payload(fuzz_sink *sink)
{
	static const unsigned zeros[] = { 0, 128, 252 };
	int first = SHMBUF_CODEC_LOSSLESS;

	for (size_t i = 0; i < ARRAY_SIZE(zeros); i++) {
		for (int dtype = SHMBUF_BOOL; dtype < SHMBUF_COMPLEX64; dtype++)
			emit_payload(sink, first, first,
				     seed_tensor(dtype, i == 1 ? 333 : 512, zeros[i]));
		emit_payload(sink, first + (int)i, first,
			     seed_tensor(SHMBUF_BFLOAT16, 2 * CODEC_TILE, zeros[i]));
	}
}

/* The input: the dtype, how often the rest is repeated, and the elements. */
static bool run_lossless_input(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	enum shmbuf_dtype dtype = take_dtype(&input);
	size_t repeats = take_number(&input, 1) + 1,
	       bytes = MIN(repeats * input.size, FUZZ_MAX_SIZE);
	struct shmbuf_tensor raw = heap_tensor(dtype, (int64_t)(bytes / shmbuf_dtype_size(dtype))),
			     first;
	struct shmbuf_tensor decoded = heap_tensor(dtype, raw.shape[0]);

	bytes = shmbuf_tensor_nbytes(&raw);
	for (size_t done = 0; done < bytes; done += input.size)
		memcpy((char *)raw.data + done, input.data, MIN(input.size, bytes - done));
	require(!shmbuf_encode(&first, &raw, "lossless", NULL));
	require(first.encoded_size <= bytes + bytes / 1000);
	for (size_t tier = 0; use_tier(tier); tier++) {
		struct shmbuf_tensor again;

		require(!shmbuf_encode(&again, &raw, "lossless", NULL) &&
			same_bits(&again, &first));
		require(!shmbuf_decode(&decoded, &again, NULL, NULL) && same_bits(&decoded, &raw));
		shmbuf_tensor_release(&again);
	}
	shmbuf_tensor_release(&first);
	free(decoded.data);
	free(raw.data);
	return true;
}

static void seed_lossless_input(fuzz_sink *sink)
{
	for (int dtype = SHMBUF_BOOL; dtype < SHMBUF_COMPLEX64; dtype++) {
		struct shmbuf_tensor values = seed_tensor(dtype, 128, dtype % 3 * 126);

		emit_seed(sink, (uint8_t[]){ dtype, 7 }, 2, values.data,
			  shmbuf_tensor_nbytes(&values));
		shmbuf_tensor_release(&values);
	}
}

/* The input: the dtype, and an ND4J threshold or bitmap message. */
static bool run_nd4j_message(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	enum shmbuf_dtype dtype = SHMBUF_FLOAT16 + take_number(&input, 1) % 4;
	struct shmbuf_tensor imported, words, again;
	int err = shmbuf_nd4j_import(&imported, input.data, input.size, dtype, NULL);

	if (err) {
		require(err == -EBADMSG);
		return false;
	}
	require(imported.shape[0] > 2 * CODEC_TILE || check_payload(&imported, dtype));
	require(!shmbuf_nd4j_export(&words, &imported, NULL));
	require(!shmbuf_nd4j_import(&again, words.data, shmbuf_tensor_nbytes(&words), dtype, NULL));
	require(same_bits(&again, &imported));
	shmbuf_tensor_release(&again);
	shmbuf_tensor_release(&words);
	shmbuf_tensor_release(&imported);
	return true;
}

static void seed_nd4j_message(fuzz_sink *sink)
{
	for (int codec = SHMBUF_CODEC_THRESHOLD; codec <= SHMBUF_CODEC_BITMAP; codec++) {
		struct shmbuf_tensor values = seed_tensor(SHMBUF_FLOAT32, 100, 0), encoded, words;

		require(!shmbuf_encode(&encoded, &values, fuzz_specs[codec], NULL));
		require(!shmbuf_nd4j_export(&words, &encoded, NULL));
		emit_seed(sink, "\2", 1, words.data, shmbuf_tensor_nbytes(&words));
		shmbuf_tensor_release(&words);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&values);
	}
}

const struct fuzz_target lossy_payload_target = { "lossy_payload", run_lossy_payload,
						  seed_lossy_payload };
const struct fuzz_target exact_payload_target = { "exact_payload", run_exact_payload,
						  seed_exact_payload };
const struct fuzz_target lossless_input_target = { "lossless_input", run_lossless_input,
						   seed_lossless_input };
const struct fuzz_target nd4j_message_target = { "nd4j_message", run_nd4j_message,
						 seed_nd4j_message };
