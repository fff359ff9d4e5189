/*
 * Bytes in order from a descriptor: a file through a private mapping, and anything else by reading
 * exactly what is asked for. Running out is -EBADMSG.
 */
#ifndef CODECS_FILES_IO_INPUT_H
#define CODECS_FILES_IO_INPUT_H

#include "codecs/files/bytes.h"
#include "codecs/files/io/transfer.h"

#define INPUT_MAX_PEEK 16

struct input {
	struct transfer transfer;
	uint64_t position; /* bytes consumed */

	struct bytes file; /* from where the descriptor stood to the end; no buffer for a stream */
	uint64_t file_offset;
	uint64_t dropped;

	char peeked[INPUT_MAX_PEEK];
	size_t peeked_size;
	struct bytes ahead;
};

int input_open(struct input *input, int fd, const char *name, double timeout);

/* Leaves a file's descriptor after the bytes consumed. */
void input_close(struct input *input);

static inline bool input_is_mapped(const struct input *input)
{
	return input->file.buffer;
}

/* Fails if a file has fewer bytes left. A stream shows that only when it ends. */
int input_expect(const struct input *input, uint64_t size);

/* The next bytes without consuming them: `size` or more, unless the input ends first. */
int input_peek(struct input *input, size_t size, struct bytes *out);

int input_read(struct input *input, void *data, uint64_t size);

/* The next bytes where they lie in the mapping, or in a buffer of their own. */
int input_take(struct input *input, uint64_t size, struct bytes *out);

/* Have a stream start on the bytes that the next call, an input_take(), will ask for. */
int input_prefetch(struct input *input, uint64_t size);

int input_skip(struct input *input, uint64_t size);

/* For one pass over a mapping: fault `bytes` in at once, and unmap the pages long before them. */
void input_slide_window(struct input *input, const struct bytes *bytes);

#endif
