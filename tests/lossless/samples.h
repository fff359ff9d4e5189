/* Tensors and payloads for the tests of the exact codecs. */
#ifndef TESTS_LOSSLESS_SAMPLES_H
#define TESTS_LOSSLESS_SAMPLES_H

#include "tests/support/support.h"

enum pattern {
	NORMAL,	      /* floats of deviation 0.02, or integers of deviation 20 */
	HEAVY_TAILED, /* the same, each scaled by a power of two */
	HALF_ZERO,
	SPARSE, /* one in a hundred is not zero */
	MASKED, /* half are zeros of either sign */
	ZEROS,
	CONSTANT,
	WIDENED, /* the low half of each element is zero */
	NOISE,
	PATCHWORK, /* short runs of all the others */
	PATTERN_COUNT
};

struct shmbuf_tensor new_tensor(enum shmbuf_dtype dtype, int64_t count);
struct shmbuf_tensor sample_tensor(enum shmbuf_dtype dtype, int64_t count, enum pattern pattern);

/* A copy in which about that share of the elements has changed, most of them by little. */
struct shmbuf_tensor changed_copy(const struct shmbuf_tensor *tensor, double share);

/* On any device. */
struct shmbuf_tensor delta_of(const struct shmbuf_tensor *tensor, const struct shmbuf_tensor *base);
struct shmbuf_tensor encoded_as(const char *spec, const struct shmbuf_tensor *tensor);

/* With `lossless` on the host, but as blocks whatever the tensor holds. */
struct shmbuf_tensor encoded_as_blocks(const struct shmbuf_tensor *tensor);

void assert_same_bytes(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);
void assert_decodes_to(const struct shmbuf_tensor *encoded, const struct shmbuf_tensor *want);

/* An encoded host tensor that views the caller's bytes. */
struct shmbuf_tensor wrap_payload(int codec, enum shmbuf_dtype dtype, int64_t count, void *payload,
				  size_t size);

/* `size` bytes, at most 1 MiB, that end at a page which faults. There are two such places. */
uint8_t *before_guard_page(int place, size_t size);

/* Overwrite a few bytes, most often where the index and the first stage's word are. */
void damage(uint8_t *payload, size_t size);

/* Switch to the tier-th instruction set that this CPU has; past the last, restore the default. */
bool use_tier(int tier);

#endif
