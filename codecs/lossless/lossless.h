/*
 * A `lossless` payload has one of two forms. Blocks can be decoded one by one, on any device. The
 * form for repeats is decoded whole, on the host.
 */
#ifndef CODECS_LOSSLESS_LOSSLESS_H
#define CODECS_LOSSLESS_LOSSLESS_H

#include "codecs/lossless/chunks.h"

/* Both have the same name and number. Only the first encodes. */
extern const struct codec lossless_codec, repeats_codec;

/* The one that reads a payload of `size` bytes. */
const struct codec *lossless_form(uint64_t raw_size, uint64_t size);

struct chunk_coder lossless_block_coder(enum shmbuf_dtype dtype);
struct chunk_coder zstd_chunk_coder(int level);

/* These take contiguous host tensors. If this is false, `lossless` stores the tensor as blocks. */
bool repeats_are_likely(const struct shmbuf_tensor *tensor);

/* Whether the tensor is one element over and over, and long enough for that to be stored once. */
bool is_fill(const struct shmbuf_tensor *tensor);
int fill_encode(struct encode_job *job);

/* Replace the blocks in `job->out` if the form for repeats is much smaller. */
int repeats_try(struct encode_job *job);

#endif
