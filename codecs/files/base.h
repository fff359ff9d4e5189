/* The base of the deltas that a reader decodes or a writer encodes, a run at a time. */
#ifndef CODECS_FILES_BASE_H
#define CODECS_FILES_BASE_H

#include "codecs/files/reader.h"

#include <shmbuf/codec.h>

/* For the options of a load or a save: check `base`, which only the codec delta cannot lack. */
int base_check(const struct shmbuf_message *base, const struct shmbuf_codec_spec *spec);

/* run_extract() from `found`, if that is a base for `tensor` in `dtype`. Else `out` is zeroed. */
int base_extract(struct shmbuf_tensor *out, const struct shmbuf_tensor *found,
		 const struct shmbuf_tensor *tensor, enum shmbuf_dtype dtype, int64_t first,
		 int64_t count, shmbuf_stream stream);

/* Find the bases of the reader's current message. `base` may be NULL. */
int reader_match_base(struct shmbuf_reader *reader, const struct shmbuf_message *base);

/* shmbuf_decode() for a part of tensor `index` that starts at its element `first`. */
int reader_decode(const struct shmbuf_reader *reader, size_t index, int64_t first,
		  struct shmbuf_tensor *out, const struct shmbuf_tensor *part);

/* If there is a base, replace such a part that is a delta by its values. */
int reader_apply_base(const struct shmbuf_reader *reader, size_t index, int64_t first,
		      struct shmbuf_tensor *part);

/* Try the base on all the deltas of a file's current message, without moving the reader. */
int reader_try_base(const struct shmbuf_reader *reader);

#endif
