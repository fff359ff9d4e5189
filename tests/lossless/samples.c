/* The sample tensors and comparisons of samples.h. */
#include "tests/lossless/samples.h"

#include "codecs/lossless/lossless.h"
#include "shmbuf/base/util.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>

/* The bits of a float of this layout near `value`. Those that are too small become zero. */
static uint64_t float_bits(double value, int exponent_bits, int mantissa_bits)
{
	int exponent;
	double fraction = frexp(fabs(value), &exponent) * 2 - 1;
	int64_t biased = MIN(exponent + (1 << (exponent_bits - 1)) - 2, (1 << exponent_bits) - 2);
	uint64_t sign = (uint64_t)(signbit(value) != 0) << (exponent_bits + mantissa_bits);

	if (value == 0 || biased < 1)
		return sign;
	return sign | (uint64_t)biased << mantissa_bits | (uint64_t)ldexp(fraction, mantissa_bits);
}

static uint64_t element_bits(enum shmbuf_dtype dtype, double value)
{
	switch (dtype) {
	case SHMBUF_BOOL:
		return value > 0;
	case SHMBUF_FLOAT8_E4M3FN:
	case SHMBUF_FLOAT8_E4M3FNUZ:
	case SHMBUF_FLOAT8_E4M3B11FNUZ:
	case SHMBUF_FLOAT8_E4M3:
		return float_bits(value * 16, 4, 3);
	case SHMBUF_FLOAT8_E3M4:
		return float_bits(value * 4, 3, 4);
	case SHMBUF_FLOAT8_E5M3FNU:
		return float_bits(fabs(value), 5, 3);
	case SHMBUF_FLOAT8_E8M0FNU:
		return float_bits(fabs(value), 8, 0);
	case SHMBUF_FLOAT8_E5M2:
	case SHMBUF_FLOAT8_E5M2FNUZ:
		return float_bits(value, 5, 2);
	case SHMBUF_FLOAT16:
		return float_bits(value * 0.02, 5, 10);
	case SHMBUF_BFLOAT16:
		return float_bits(value * 0.02, 8, 7);
	case SHMBUF_FLOAT32:
	case SHMBUF_COMPLEX64:
		return float_bits(value * 0.02, 8, 23);
	case SHMBUF_FLOAT64:
	case SHMBUF_COMPLEX128:
		return float_bits(value * 2, 11, 52);
	default:
		return llround(
			(shmbuf_dtype_kind(dtype) == SHMBUF_KIND_UINT ? fabs(value) : value) * 20);
	}
}

static uint64_t sample_bits(enum shmbuf_dtype dtype, size_t size, enum pattern pattern)
{
	switch (pattern) {
	case NORMAL:
		return element_bits(dtype, random_normal());
	case HEAVY_TAILED:
		return element_bits(dtype, ldexp(random_normal(), (int)random_below(9) - 4));
	case HALF_ZERO:
	case SPARSE:
		return random_below(pattern == SPARSE ? 100 : 2)
			       ? 0
			       : element_bits(dtype, random_normal());
	case MASKED:
		return element_bits(dtype, random_normal() * (double)random_below(2));
	case ZEROS:
		return 0;
	case CONSTANT:
		return element_bits(dtype, 1.7);
	case WIDENED:
		return element_bits(dtype, random_normal()) >> 4 * size << 4 * size;
	default:
		return random_u64();
	}
}

struct shmbuf_tensor new_tensor(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_tensor_alloc(&tensor, NULL, dtype, 1, &count));
	return tensor;
}

struct shmbuf_tensor sample_tensor(enum shmbuf_dtype dtype, int64_t count, enum pattern pattern)
{
	struct shmbuf_tensor tensor = new_tensor(dtype, count);
	size_t size = shmbuf_dtype_size(dtype), run = 0;
	enum pattern current = pattern;

	if (shmbuf_dtype_kind(dtype) == SHMBUF_KIND_COMPLEX)
		size /= 2;
	if (shmbuf_dtype_kind(dtype) == SHMBUF_KIND_OPAQUE)
		size = 1;
	for (size_t at = 0, end = shmbuf_tensor_nbytes(&tensor); at < end; at += size) {
		uint64_t bits;

		if (pattern == PATCHWORK && run-- == 0) {
			current = random_below(PATCHWORK);
			run = random_below(1 << random_below(15));
		}
		bits = sample_bits(dtype, size, current);
		memcpy((char *)tensor.data + at, &bits, size);
	}
	return tensor;
}

struct shmbuf_tensor changed_copy(const struct shmbuf_tensor *tensor, double share)
{
	size_t size = shmbuf_dtype_size(tensor->dtype);
	struct shmbuf_tensor copy;

	assert_ok(shmbuf_tensor_clone(&copy, tensor, NULL, NULL));
	for (int64_t i = 0, count = shmbuf_tensor_count(tensor); i < count; i++) {
		uint8_t *element = (uint8_t *)copy.data + i * size;

		if ((double)random_below(1 << 20) >= share * (1 << 20))
			continue;
		if (random_below(16))
			element[0] += random_below(2) ? 1 : -1;
		else
			element[random_below(size)] ^= 1 << random_below(8);
	}
	return copy;
}

struct shmbuf_tensor delta_of(const struct shmbuf_tensor *tensor, const struct shmbuf_tensor *base)
{
	struct shmbuf_tensor delta;

	assert_ok(shmbuf_encode(&delta, tensor, "delta",
				&(struct shmbuf_encode_options){ .base = base }));
	assert_int_equal(delta.codec, SHMBUF_CODEC_DELTA);
	return delta;
}

struct shmbuf_tensor encoded_as(const char *spec, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor encoded;

	assert_ok(shmbuf_encode(&encoded, tensor, spec, NULL));
	return encoded;
}

struct shmbuf_tensor encoded_as_blocks(const struct shmbuf_tensor *tensor)
{
	struct chunk_coder coder = lossless_block_coder(tensor->dtype);
	struct encode_job job = { &lossless_codec, tensor, shmbuf_tensor_count(tensor) };

	assert_ok(chunks_encode(&coder, &job));
	return job.out;
}

static struct shmbuf_tensor on_host(const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor copy;
	struct shmbuf_pool *pool;

	assert_ok(shmbuf_pool_default(NULL, &pool));
	assert_ok(shmbuf_tensor_clone(&copy, tensor, pool, NULL));
	return copy;
}

void assert_same_bytes(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	struct shmbuf_tensor x = on_host(a), y = on_host(b);
	size_t size = shmbuf_tensor_nbytes(&x);

	if (size != shmbuf_tensor_nbytes(&y) || (size && memcmp(x.data, y.data, size) != 0))
		fail_msg("%zu and %zu bytes differ, for %zu %s elements with %s", size,
			 (size_t)shmbuf_tensor_nbytes(&y), (size_t)shmbuf_tensor_count(a),
			 shmbuf_dtype_name(a->dtype), shmbuf_get_isa());
	shmbuf_tensor_release(&x);
	shmbuf_tensor_release(&y);
}

void assert_decodes_to(const struct shmbuf_tensor *encoded, const struct shmbuf_tensor *want)
{
	struct shmbuf_tensor decoded = { 0 };

	assert_ok(shmbuf_decode(&decoded, encoded, NULL, NULL));
	assert_same_bytes(&decoded, want);
	shmbuf_tensor_release(&decoded);
}

struct shmbuf_tensor wrap_payload(int codec, enum shmbuf_dtype dtype, int64_t count, void *payload,
				  size_t size)
{
	return (struct shmbuf_tensor){ .data = payload,
				       .encoded_size = size,
				       .dtype = dtype,
				       .rank = 1,
				       .codec = codec,
				       .shape = { count },
				       .strides = { 1 } };
}

uint8_t *before_guard_page(int place, size_t size)
{
	static uint8_t *starts[2];

	if (!starts[place]) {
		starts[place] = mmap(NULL, 2 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		assert_int_equal(mprotect(starts[place], MIB, PROT_READ | PROT_WRITE), 0);
	}
	assert_true(size <= MIB);
	return starts[place] + MIB - size;
}

void damage(uint8_t *payload, size_t size)
{
	for (size_t left = 1 + random_below(3); left; left--) {
		volatile uint8_t *byte =
			payload + random_below(random_below(2) ? size : MIN(size, 48));

		*byte = random_below(2) ? *byte ^ 1u << random_below(8) : random_u64();
	}
}

bool use_tier(int tier)
{
	static const char *const names[] = { "portable", "avx2", "avx512" };

	if (tier < (int)ARRAY_SIZE(names) && shmbuf_set_isa(names[tier]) == 0)
		return true;
	assert_ok(shmbuf_set_isa(NULL));
	return false;
}
