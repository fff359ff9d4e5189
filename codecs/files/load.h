/* Loading, for the callers that open the reader themselves: the store and Python. */
#ifndef CODECS_FILES_LOAD_H
#define CODECS_FILES_LOAD_H

#include "codecs/files/reader.h"

enum load_mode {
	LOAD_NEXT,	 /* the next message; an empty input has ended */
	LOAD_FILE,	 /* the only message, with nothing after it */
	LOAD_UNVERIFIED, /* the same, without reading the raw tensors that stay in a mapping */
};

int load_message(struct shmbuf_reader *reader, const struct shmbuf_load_options *options,
		 enum load_mode mode, struct shmbuf_message *out);

/* All the parts of the reader's current tensor, as one tensor in private memory. */
int load_current(struct shmbuf_reader *reader, struct shmbuf_tensor *out);

#endif
