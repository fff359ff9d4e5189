/* Bytes in order to a descriptor. One write proceeds while the caller prepares the next. */
#ifndef CODECS_FILES_IO_OUTPUT_H
#define CODECS_FILES_IO_OUTPUT_H

#include "codecs/files/bytes.h"
#include "codecs/files/io/transfer.h"

#define OUTPUT_STAGE_SIZE (64 * KIB)

struct output {
	struct transfer transfer;
	uint64_t position; /* bytes accepted */
	uint64_t started;  /* and handed to the transfer */
	struct shmbuf_buffer *in_flight;

	/* Small writes gather in one stage while the other goes out. */
	char (*stages)[OUTPUT_STAGE_SIZE];
	unsigned stage;
	size_t staged;

	/* Send the data on to the disk as it comes, so that a sync at the end has little to do. */
	bool write_back;
	uint64_t written_back;

	/* The output is a new file, whose blocks may be allocated ahead of a large write. */
	bool preallocates;
	uint64_t allocated;

	/* Optional: runs before each write, with the position that the write will reach. */
	int (*prepare)(void *context, uint64_t end);
	void *context;
};

int output_open(struct output *output, int fd, const char *name, double timeout);

/* Drops what has not been flushed. */
void output_close(struct output *output);

/* Copies `data`. */
int output_write(struct output *output, const void *data, uint64_t size);

/* Takes a reference instead. Bytes with no buffer stay valid until the next flush or close. */
int output_send(struct output *output, const struct bytes *bytes);

/* Wait for the write in flight, and leave what is staged. */
int output_wait(struct output *output);
int output_flush(struct output *output);

#endif
