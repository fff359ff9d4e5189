/* Coding the chunks of a host payload (see chunk_index.h) on the worker threads. */
#ifndef CODECS_LOSSLESS_CHUNKS_H
#define CODECS_LOSSLESS_CHUNKS_H

#include "codecs/codec.h"
#include "codecs/lossless/chunk_index.h"

/* How many bytes past a coded chunk its coder may write, or read. */
#define CHUNK_OVERRUN 64

/* The hooks run on worker threads, so they record no error. */
struct chunk_coder {
	uint32_t chunk_size;

	/* Returns the coded size, `size` if it would be no less, or a negative errno. */
	int (*encode)(const struct chunk_coder *coder, uint8_t *out, const uint8_t *raw,
		      uint32_t size);

	/* Returns 0 or a negative errno. Without `may_overrun`, the payload ends close by. */
	int (*decode)(const struct chunk_coder *coder, uint8_t *raw, uint32_t raw_size,
		      const uint8_t *in, uint32_t size, bool may_overrun);
};

struct chunked chunks_of(const struct payload *payload);

/* Give the job room for the largest payload that its input can have. */
int chunks_allocate(struct encode_job *job, uint32_t chunk_size, uint64_t *raw_size);

/* These four do the work of the hooks of the same names in `struct codec`. */
int chunks_encode(const struct chunk_coder *coder, struct encode_job *job);
int chunks_open(uint32_t chunk_size, const struct payload *payload);
int chunks_decode(const struct chunk_coder *coder, const struct payload *payload, void *elements);
int chunks_join(uint32_t chunk_size, struct encode_job *job, const struct payload *pieces,
		size_t count);

/* One chunk, on this thread. Returns 0 or a negative errno, and records no error. */
int chunk_decode(const struct chunk_coder *coder, const struct chunked *in, uint64_t chunk,
		 uint8_t *raw);

#endif
