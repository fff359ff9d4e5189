/*
 * What the `lossless`, `zstd` and `gzip` payloads have in common: the raw bytes are cut into chunks
 * of one size, and the payload is the 64-bit offset of each chunk but the first, then the chunks.
 * A chunk that would not shrink is stored as it is, and is known by its size.
 */
#ifndef CODECS_LOSSLESS_CHUNK_INDEX_H
#define CODECS_LOSSLESS_CHUNK_INDEX_H

#include "shmbuf/base/host_device.h"

#include <stdbool.h>
#include <stdint.h>

struct chunked {
	const uint8_t *payload;
	uint64_t size;
	uint64_t raw_size;
};

HOST_DEVICE uint64_t chunk_count(uint64_t raw_size, uint32_t chunk_size)
{
	return (raw_size + chunk_size - 1) / chunk_size;
}

HOST_DEVICE uint64_t chunk_index_size(uint64_t raw_size, uint32_t chunk_size)
{
	return raw_size ? (raw_size - 1) / chunk_size * 8 : 0;
}

HOST_DEVICE uint32_t chunk_raw_size(uint64_t raw_size, uint32_t chunk_size, uint64_t chunk)
{
	uint64_t left = raw_size - chunk * chunk_size;

	return left < chunk_size ? (uint32_t)left : chunk_size;
}

/* Whether a chunk may lie from `start` to `end`, as an index says. */
HOST_DEVICE bool chunk_fits(const struct chunked *in, uint32_t chunk_size, uint64_t chunk,
			    uint64_t start, uint64_t end)
{
	return start >= chunk_index_size(in->raw_size, chunk_size) && start < end &&
	       end <= in->size && end - start <= chunk_raw_size(in->raw_size, chunk_size, chunk);
}

#endif
