#include "tests/fuzz/fuzz.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define ADDRESS(name) &name##_target,
const struct fuzz_target *const fuzz_targets[] = { FUZZ_TARGETS(ADDRESS) NULL };

const char *const fuzz_specs[SHMBUF_CODEC_END] = {
	"raw",	    "fp16",   "bf16",	      "fp8e4m3",  "fp8e5m2",	  "int8",
	"uint8",    "int16",  "threshold:20", "bitmap:8", "flexible:0.5", "adaptive",
	"lossless", "zstd:1", "gzip:1",	      "int4",
};

void fuzz_failed(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: %s is false. The last error: %s\n", file, line, condition,
		shmbuf_last_error());
	abort();
}

void take_bytes(struct fuzz_input *input, void *out, size_t size)
{
	size_t known = MIN(size, input->size);

	if (!size)
		return;
	memset(out, 0, size);
	memcpy(out, input->data, known);
	input->data += known;
	input->size -= known;
}

uint32_t take_number(struct fuzz_input *input, size_t size)
{
	uint32_t number = 0;

	take_bytes(input, &number, size);
	return number;
}

enum shmbuf_dtype take_dtype(struct fuzz_input *input)
{
	uint32_t dtype = take_number(input, 1) % SHMBUF_DTYPE_END;

	return dtype ? dtype : SHMBUF_FLOAT32;
}

void emit_seed(fuzz_sink *sink, const void *head, size_t head_size, const void *data, size_t size)
{
	static uint8_t seed[FUZZ_MAX_SIZE];

	require(head_size + size <= sizeof(seed));
	memcpy(seed, head, head_size);
	if (size)
		memcpy(seed + head_size, data, size);
	sink(seed, head_size + size);
}

struct shmbuf_tensor seed_tensor(enum shmbuf_dtype dtype, int64_t count, unsigned zeros)
{
	struct shmbuf_tensor floats, cast = { 0 };
	uint64_t state = 1;

	require(!shmbuf_tensor_alloc(&floats, NULL, SHMBUF_FLOAT32, 1, &count));
	for (int64_t i = 0; i < count; i++) {
		state = state * 6364136223846793005 + 1442695040888963407;

		int sum = (int16_t)(state >> 48) + (int16_t)(state >> 32) + (int16_t)(state >> 16);

		((float *)floats.data)[i] = (uint8_t)(state >> 24) < zeros ? 0 : (float)sum / 3000;
	}
	require(!shmbuf_cast(&cast, &floats, dtype, NULL, NULL));
	shmbuf_tensor_release(&floats);
	return cast;
}

bool same_bits(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	uint64_t size = shmbuf_tensor_nbytes(a);

	return a->dtype == b->dtype && a->rank == b->rank &&
	       !memcmp(a->shape, b->shape, a->rank * sizeof(*a->shape)) &&
	       size == shmbuf_tensor_nbytes(b) && (!size || !memcmp(a->data, b->data, size));
}

bool same_values(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	struct shmbuf_tensor wide_a = { 0 }, wide_b = { 0 };
	int64_t count = shmbuf_tensor_count(a);
	bool same = same_bits(a, b);

	if (same || shmbuf_dtype_kind(a->dtype) != SHMBUF_KIND_FLOAT ||
	    count != shmbuf_tensor_count(b))
		return same;
	require(!shmbuf_cast(&wide_a, a, SHMBUF_FLOAT64, NULL, NULL));
	require(!shmbuf_cast(&wide_b, b, SHMBUF_FLOAT64, NULL, NULL));
	same = true;
	for (int64_t i = 0; i < count && same; i++) {
		double x = ((double *)wide_a.data)[i], y = ((double *)wide_b.data)[i];

		same = x == y || (isnan(x) && isnan(y));
	}
	shmbuf_tensor_release(&wide_a);
	shmbuf_tensor_release(&wide_b);
	return same;
}
