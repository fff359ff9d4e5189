/* Cuts tensors into runs, casts and encodes those, and hands them to a format. */
#ifndef FILES_WRITER_H
#define FILES_WRITER_H

#include "codecs/files/formats/format.h"
#include "codecs/files/io/atomic_file.h"
#include "codecs/files/io/output.h"
#include "codecs/files/run.h"

#include <shmbuf/codec.h>

struct writer {
	struct output output;
	char *name;
	const struct format *format;
	struct shmbuf_save_options options;
	struct shmbuf_codec_spec spec;
	bool keep_encoded;
	uint64_t messages;
	uint64_t completed; /* the bytes of those */

	/* The message in hand. */
	struct cast_rule cast;
	uint64_t start; /* in the output */
	uint64_t done, total;
	int64_t interrupt_due_ns;

	/* The tensor in hand. */
	enum shmbuf_dtype source_dtype, dtype;
	int64_t count;
	int64_t first; /* of the next run */
	struct shmbuf_codec_spec settled;

	/* The format's. */
	uint64_t checksum;
	void *state;
};

struct shmbuf_writer {
	struct writer writer;
	struct atomic_file file;
	int owned_fd; /* of a path that is a device or a FIFO */
	bool spent;   /* by a failure or a commit */
	bool failed;  /* the messages so far are not all that were meant */
	uint32_t fork_stamp;

	/* A message that comes in pieces. */
	struct shmbuf_message table;
	size_t index;		       /* of the tensor in hand; the table's count at the end */
	struct shmbuf_tensor gathered; /* a run that pieces have filled in part */
	int64_t gathered_count;
};

/* As shmbuf_writer_open() on a descriptor, which errors are to call `name`. */
int writer_open_named(int fd, const char *name, const struct shmbuf_save_options *options,
		      struct shmbuf_writer **out);

/* shmbuf_file_save() or shmbuf_file_write(), with a timeout for either. */
int save_to(struct shmbuf_file_end to, const struct shmbuf_message *message,
	    const struct shmbuf_save_options *options, double timeout);

/* A message is its table, then for each tensor a start and its parts in turn, then an end. */
int writer_begin(struct writer *writer, const struct shmbuf_message *table);
void writer_start_tensor(struct writer *writer, const struct shmbuf_tensor *described);
int writer_add_part(struct writer *writer, const struct shmbuf_tensor *part);
int writer_end(struct writer *writer);

/* Whether the codec has to see the tensor in hand as one part. */
bool writer_needs_whole(const struct writer *writer);

/* The `write_run` of a format that stores raw elements one after another. */
int write_plain_run(struct writer *writer, const struct shmbuf_tensor *run);

/* The dtype in which a tensor of the table is written. */
static inline enum shmbuf_dtype written_dtype(const struct writer *writer,
					      const struct shmbuf_tensor *tensor)
{
	return cast_rule_apply(writer->cast, tensor->dtype);
}

#endif
