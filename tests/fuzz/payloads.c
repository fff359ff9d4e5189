/* The codecs' payloads: every instruction set, and accumulate, must make the same of one. */
#include "codecs/codec.h"
#include "shmbuf/simd/isa.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>
#include <xxhash.h>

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

	/* Integers may overflow, and the payload's fault may lie outside a range. */
	if (want)
		require(shmbuf_accumulate(&sum, (struct shmbuf_tensor[]){ *want, *want }, 2,
					  &options) == err &&
			(err == -ERANGE || (!err && same_values(&got, &sum))));
	else
		require(err == -EBADMSG || err == -ERANGE || (first && !err));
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
static bool run_payload(const uint8_t *data, size_t size, bool lossy)
{
	struct fuzz_input input = { data, size };
	struct shmbuf_tensor encoded = { .rank = 1, .strides = { 1 } };

	encoded.codec = take_number(&input, 1) % SHMBUF_CODEC_DELTA;
	encoded.dtype = take_dtype(&input);

	enum shmbuf_dtype cast = take_dtype(&input);
	size_t offset = take_number(&input, 1) % MAX_MISALIGNMENT;

	encoded.shape[0] = take_number(&input, 2) % (2 * CODEC_TILE + CODEC_BLOCK);

	const struct codec *codec = codec_find(encoded.codec);

	if (!codec->open || codec->info.lossy != lossy || !codec_takes(codec, encoded.dtype))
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
	return run_payload(data, size, true);
}

static bool run_exact_payload(const uint8_t *data, size_t size)
{
	return run_payload(data, size, false);
}

static void emit_payload(fuzz_sink *sink, int codec, struct shmbuf_tensor values)
{
	uint8_t head[] = { codec, values.dtype,	   SHMBUF_FLOAT32,
			   0,	  values.shape[0], values.shape[0] >> 8 };
	struct shmbuf_tensor encoded;

	require(!shmbuf_encode(&encoded, &values, fuzz_specs[codec], NULL));
	if (encoded.codec == codec)
		emit_seed(sink, head, sizeof(head), encoded.data, encoded.encoded_size);
	shmbuf_tensor_release(&encoded);
	shmbuf_tensor_release(&values);
}

static void seed_lossy_payload(fuzz_sink *sink)
{
	for (int codec = SHMBUF_CODEC_FP16; codec < SHMBUF_CODEC_END; codec++) {
		if (!codec_find(codec)->info.lossy || !codec_find(codec)->open)
			continue;
		for (int dtype = SHMBUF_FLOAT16; dtype <= SHMBUF_FLOAT64; dtype++) {
			struct shmbuf_tensor values = seed_tensor(dtype, 259, 0);

			memset(values.data, 0xff, 16); /* NaNs */
			emit_payload(sink, codec, values);
		}
		emit_payload(sink, codec, seed_tensor(SHMBUF_FLOAT32, 2 * CODEC_TILE, 128));
	}
}

static void seed_exact_payload(fuzz_sink *sink)
{
	static const unsigned zeros[] = { 0, 128, 252 };
	int first = SHMBUF_CODEC_LOSSLESS;

	for (size_t i = 0; i < ARRAY_SIZE(zeros); i++) {
		for (int dtype = SHMBUF_BOOL; dtype < SHMBUF_COMPLEX64; dtype++)
			emit_payload(sink, first, seed_tensor(dtype, i == 1 ? 333 : 512, zeros[i]));
		emit_payload(sink, first + (int)i,
			     seed_tensor(SHMBUF_BFLOAT16, 2 * CODEC_TILE, zeros[i]));
	}
	for (int dtype = SHMBUF_INT16; dtype <= SHMBUF_INT64; dtype++) {
		for (size_t period = 1; period < 100; period *= 50) {
			struct shmbuf_tensor values = seed_tensor(dtype, 2 * CODEC_TILE, 0);
			size_t row = period * shmbuf_dtype_size(dtype);

			for (size_t i = row; i < shmbuf_tensor_nbytes(&values); i++)
				((char *)values.data)[i] = ((char *)values.data)[i - row];
			emit_payload(sink, first, values);
		}
	}
}

static struct shmbuf_tensor delta_base(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor base = heap_tensor(dtype, count);

	for (size_t i = 0; i < shmbuf_tensor_nbytes(&base); i++)
		((uint8_t *)base.data)[i] = i * i * 2654435761U >> 13;
	return base;
}

/* The input: the dtype, a 16-bit count, and a payload of one chunk, whose checksum is put right. */
static bool run_delta_payload(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	enum shmbuf_dtype dtype = take_dtype(&input);
	int64_t count = take_number(&input, 2) % (2 * CODEC_TILE);
	struct shmbuf_tensor base = delta_base(dtype, count), want = { 0 };
	struct shmbuf_tensor delta = base;
	uint8_t *payload = malloc(MAX(input.size, 1));

	require(payload);
	delta.codec = SHMBUF_CODEC_DELTA;
	delta.data = payload;
	delta.encoded_size = input.size;
	take_bytes(&input, payload, delta.encoded_size);
	if (delta.encoded_size > 12 && payload[0] == 0x0f) {
		uint32_t checksum = XXH3_64bits(payload + 12, delta.encoded_size - 12);

		memcpy(payload + 8, &checksum, sizeof(checksum));
	}

	int err = shmbuf_decode_delta(&want, &delta, &base, NULL, NULL);

	require(!err || err == -EBADMSG || err == -EINVAL);
	for (size_t tier = 0; use_tier(tier); tier++) {
		struct shmbuf_tensor out = delta_base(dtype, count);

		require(shmbuf_decode_delta(&out, &delta, &out, NULL, NULL) == err);
		require(same_bits(&out, err ? &base : &want));
		free(out.data);
	}
	shmbuf_tensor_release(&want);
	free(payload);
	free(base.data);
	return !err;
}

/* Few changes, many, and so many that the delta stands alone. */
static void seed_delta_payload(fuzz_sink *sink)
{
	for (int dtype = SHMBUF_INT8; dtype <= SHMBUF_INT64; dtype++) {
		for (size_t step = 1; step < 100; step *= 7) {
			struct shmbuf_tensor base = delta_base(dtype, 2048), delta;
			struct shmbuf_tensor values = delta_base(dtype, 2048);
			size_t size = shmbuf_tensor_nbytes(&values);

			for (size_t i = 0; i < size; i += (step + i % 3) * shmbuf_dtype_size(dtype))
				((uint8_t *)values.data)[i] += 1 + i % 5;
			if (step == 7 && dtype == SHMBUF_INT8)
				memset(values.data, 1, size);
			require(!shmbuf_encode(&delta, &values, "delta",
					       &(struct shmbuf_encode_options){ .base = &base }));
			emit_seed(sink, (uint8_t[]){ dtype, 0, 2048 >> 8 }, 3, delta.data,
				  delta.encoded_size);
			shmbuf_tensor_release(&delta);
			free(values.data);
			free(base.data);
		}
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
const struct fuzz_target delta_payload_target = { "delta_payload", run_delta_payload,
						  seed_delta_payload };
const struct fuzz_target nd4j_message_target = { "nd4j_message", run_nd4j_message,
						 seed_nd4j_message };
