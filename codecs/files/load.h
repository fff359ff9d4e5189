#ifndef FILES_LOAD_H
#define FILES_LOAD_H

#include "codecs/files/reader.h"

/*
 * Load the one message of an input that was just opened. Without `verify`, raw tensors that stay in
 * the mapping are not read.
 */
int load_only_message(struct reader *reader, const struct shmbuf_load_options *options, bool verify,
		      struct shmbuf_message *out);

/* Of an input that may hold several. -EPIPE at its end. */
int load_next_message(struct reader *reader, const struct shmbuf_load_options *options,
		      struct shmbuf_message *out);

/* The same from the headers alone. */
int describe_next_message(struct reader *reader, struct shmbuf_file_info *out);

/* shmbuf_file_load() or shmbuf_file_read(), with a timeout for either. */
int load_from(struct shmbuf_file_end from, const struct shmbuf_load_options *options,
	      double timeout, struct shmbuf_message *out);

/* All of the reader's next tensor as a raw one of `dtype`, in the mapping if possible. */
int load_next_tensor(struct reader *reader, enum shmbuf_dtype dtype, struct shmbuf_tensor *out);

#endif
