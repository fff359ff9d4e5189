/*
 * Bytes in order from a descriptor. A regular file is read with pread(), or on request through a
 * private mapping. From anything else, exactly what is asked for is read. Running out is -EBADMSG.
 */
#ifndef CODECS_FILES_IO_INPUT_H
#define CODECS_FILES_IO_INPUT_H

#include "codecs/files/bytes.h"
#include "codecs/files/io/transfer.h"

#define INPUT_BUFFER_SIZE (8 * KIB)

struct input {
	struct transfer transfer;
	uint64_t position; /* bytes consumed */
	uint64_t size;	   /* of a file, from where the descriptor stood; 0 for a stream */

	/* The bytes at `position` that are in memory: in `buffer`, the mapping, or the caller's. */
	const char *next;
	uint64_t available;
	bool jumped;

	struct bytes mapping;
	struct bytes prefetched;
	char buffer[INPUT_BUFFER_SIZE];
};

/* `input` is zeroed. */
int input_open(struct input *input, int fd, const char *name, double timeout);

/* Leaves a file's descriptor after the bytes consumed. */
void input_close(struct input *input);

/* Start or stop reading through a mapping. What cannot be mapped goes on being read. */
void input_set_mapped(struct input *input, bool mapped);

/* Fails if a file was written to since it was opened. With `may_grow`, appending is allowed. */
int input_check_unchanged(const struct input *input, bool may_grow);

/* Fails if a file has fewer bytes left. A stream shows that only when it ends. */
int input_expect(const struct input *input, uint64_t size);

/* Make `size` bytes available, or as many as are left. At most INPUT_BUFFER_SIZE. */
int input_peek(struct input *input, size_t size);

/* Copy the next bytes, and extend `*checksum` over them unless that is NULL. */
int input_read_summed(struct input *input, void *data, uint64_t size, uint64_t *checksum);

static inline int input_read(struct input *input, void *data, uint64_t size)
{
	return input_read_summed(input, data, size, NULL);
}

/* From a file only: the same, with each word reversed as by copy_swapped(). */
int input_read_swapped(struct input *input, void *data, uint64_t size, size_t word_size);

/* The same, in the mapping or in a buffer of their own. Release `out` after a failure too. */
int input_take(struct input *input, uint64_t size, uint64_t *checksum, struct bytes *out);

/* Have a stream start on the bytes that the next call, an input_take(), will ask for. */
int input_prefetch(struct input *input, uint64_t size);

int input_skip(struct input *input, uint64_t size);

#endif
