/* Coding the chunks of a host payload (see format.h) on the worker threads. */
#ifndef CODECS_LOSSLESS_CHUNKS_H
#define CODECS_LOSSLESS_CHUNKS_H

#include "codecs/codec.h"
#include "codecs/lossless/format.h"

/* The hooks run on worker threads, so they record no error. */
struct chunk_coder {
	uint32_t chunk_size;

	/*
	 * Returns the coded size, `size` if it would be no less, or a negative errno. May write up
	 * to LOSSLESS_OVERRUN bytes past that.
	 */
	int (*encode)(const struct chunk_coder *coder, uint8_t *out, const uint8_t *raw,
		      uint32_t size);

	/* Returns 0 or a negative errno. With `may_overrun`, it may read as far past `size`. */
	int (*decode)(const struct chunk_coder *coder, uint8_t *raw, uint32_t raw_size,
		      const uint8_t *in, uint32_t size, bool may_overrun);

	int level; /* of zstd and gzip; the rest are for `lossless` */
	const struct lossless_kernels *kernels;
	struct lossless_layout layout;
	bool streaming;

	bool check_only; /* decoding writes nothing */
};

struct chunked chunks_of(const struct payload *payload);

/* Give the job room for the largest payload that its input can have. */
int chunks_allocate(struct encode_job *job, uint64_t *raw_size);

/* These four do the work of the hooks of the same names in `struct codec`. */
int chunks_encode(const struct chunk_coder *coder, struct encode_job *job);
int chunks_open(struct payload *payload);
int chunks_decode(const struct chunk_coder *coder, const struct payload *payload, void *elements);
int chunks_join(struct encode_job *job, const struct payload *pieces, size_t count);

/* As chunks_encode(), into memory that the caller frees. `*payload` is set only on success. */
int chunks_encode_private(const struct chunk_coder *coder, const uint8_t *raw, uint64_t raw_size,
			  uint8_t **payload, uint64_t *size);

/* As chunks_join(), leaving `lead` bytes at the start for the caller to fill. */
int chunks_join_after(struct encode_job *job, const struct payload *pieces, size_t count,
		      uint64_t lead);

/* One chunk, on this thread. Returns 0 or a negative errno, and records no error. */
int chunk_decode(const struct chunk_coder *coder, const struct chunked *in, uint64_t chunk,
		 uint8_t *raw);

#endif
