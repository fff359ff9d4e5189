/* Turns an input of any format into a table, and then into the parts of each tensor in turn. */
#ifndef FILES_READER_H
#define FILES_READER_H

#include "codecs/files/formats/format.h"
#include "codecs/files/io/input.h"

/* One payload in a file. It starts out as all of a tensor: raw, little-endian and in C order. */
struct extent {
	int64_t count;
	uint64_t size;
	enum shmbuf_dtype dtype; /* of the stored elements */
	uint8_t codec;
	bool big_endian;
	const int64_t *strides; /* of the whole tensor, if they may differ from C order */

	/* The checksum of the payload extends `checksum`, and is stored after it. */
	bool checksummed;
	uint64_t checksum;

	const char *scheme; /* the name of a compression that is the format's own */
	bool lossy;

	/* Optional: stands in for input_take(). The format then says what lies in the input. */
	int (*take)(struct reader *reader, uint64_t size, struct bytes *out);
	uint64_t stored_size;
	uint64_t end;

	/* Optional: replace a part that is still in the format's own code. */
	int (*expand)(struct shmbuf_tensor *part, enum shmbuf_dtype dtype);
};

struct reader {
	struct input input;
	char *name;
	int owned_fd;

	/* The caller's choices. */
	bool whole_parts;  /* give what can be used in the mapping in one part, however large */
	bool trust_mapped; /* and if that is raw, do not read it for its checksum */

	enum shmbuf_format format_id;
	const struct format *format;
	struct shmbuf_message table;
	uint64_t start; /* of this message in the input */

	size_t index;  /* of the tensor that `extent` belongs to; the table's count at the end */
	int64_t first; /* the extent's first element */
	struct extent extent;
	uint64_t taken; /* bytes of the extent */

	/* The format's. */
	uint64_t checksum; /* the last one that the input held */
	uint8_t previous_codec;
	void *state;
};

/* Close it after a failure too. */
int reader_open(struct reader *reader, struct shmbuf_file_end from, double timeout);
int reader_open_named(struct reader *reader, int fd, const char *name);
void reader_close(struct reader *reader);

/* Read the next message's table. At the end of the input: -EPIPE, or if `needed`, -EBADMSG. */
int reader_begin(struct reader *reader, bool needed);

/*
 * The next elements of tensor `index`, on the host, aligned, and of the table's dtype: one axis of
 * them, raw or encoded, or else the whole tensor with strides. Every tensor has at least one part.
 * A tensor's last part comes only once all of it has been checked, and so does any encoded one.
 */
int reader_next(struct reader *reader, struct shmbuf_tensor *part);

/* Pass over the current extent, unread. */
int reader_skip(struct reader *reader);

/* Say that `err` arose in this input, and unless `index` is past the table, in that tensor. */
int reader_blame(const struct reader *reader, size_t index, int err);

/* For formats: add a tensor to the table. */
int reader_add(struct reader *reader, const char *name, enum shmbuf_dtype dtype, size_t rank,
	       const int64_t *shape);

/* For formats: the next `size` bytes and a terminator, in private memory. Release with free(). */
int reader_read_text(struct reader *reader, uint64_t size, char **out);

#endif
