/* The payloads as codecs/lossless/format.h gives them, a byte at a time, sharing no code. */
#ifndef TESTS_LOSSLESS_REFERENCE_H
#define TESTS_LOSSLESS_REFERENCE_H

#include <shmbuf/dtype.h>

#define BLOCK 8192

/* Returns false if the payload is malformed. */
bool reference_decode(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
		      const uint8_t *payload, size_t size);

/* `raw` holds the base, and after a failure anything. */
bool reference_apply_delta(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
			   const uint8_t *payload, size_t size);

/*
 * A well-formed block of `raw_size` bytes, with random stages and contents and junk in its padding.
 * Returns its size, which is below `raw_size`; that is at least 64.
 */
size_t random_block(uint8_t *block, size_t raw_size, enum shmbuf_dtype dtype);

#endif
