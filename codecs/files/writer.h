/* Cuts tensors into runs, casts and encodes those, and hands them to a format. */
#ifndef CODECS_FILES_WRITER_H
#define CODECS_FILES_WRITER_H

#include "codecs/files/formats/format.h"
#include "codecs/files/io/atomic_file.h"
#include "codecs/files/io/output.h"
#include "codecs/files/run.h"

#include <shmbuf/codec.h>

struct shmbuf_writer {
	struct output output;
	struct atomic_file file; /* unless the output is a descriptor, a device or a FIFO */
	int owned_fd;		 /* of such a device or FIFO */
	uint32_t fork_stamp;
	const char *name;
	const struct format *format;
	struct shmbuf_save_options options;
	struct shmbuf_codec_spec spec;
	bool keep_encoded;
	bool committed, failed, aborted;
	uint64_t messages;
	uint64_t earlier_size;		    /* of the files before the one that is the output */
	const struct shmbuf_reader *source; /* of a conversion; else NULL */

	/* The current message. */
	const struct shmbuf_message *table; /* NULL between messages */
	struct shmbuf_message own_table;    /* shmbuf_writer_begin()'s copy */
	const uint32_t *ties;		    /* NULL if the format has each tensor written in full */
	const struct shmbuf_tensor **bases; /* for the codec delta */
	struct cast_rule cast;
	uint64_t start; /* in the output */
	uint64_t done, total;
	int64_t interrupt_due_ns;

	/* The current tensor. */
	size_t index;
	enum shmbuf_dtype dtype; /* as it is written */
	struct shmbuf_codec_spec tensor_spec;
	int64_t count;
	int64_t first;	       /* element of the next run */
	struct bytes gathered; /* the next run, when it comes in several parts */
	int64_t gathered_count;

	/* The format's. */
	bool reversed; /* the axes of a tensor, which comes as one part, are written last to first
			*/
	uint64_t checksum;
	void *state;
};

/* shmbuf_writer_open(), for a conversion from `source` unless that is NULL. */
int writer_open(struct shmbuf_file_end to, const struct shmbuf_save_options *options,
		const struct shmbuf_reader *source, double timeout, struct shmbuf_writer **out);

/* Write the file `file` of a directory, whose descriptor this takes over. Errors call it `name`. */
int writer_open_at(int directory, const char *file, const char *name,
		   const struct shmbuf_save_options *options, struct shmbuf_writer **out);

/* shmbuf_file_save() or shmbuf_file_write(), with a timeout for either. */
int save_to(struct shmbuf_file_end to, const struct shmbuf_message *message,
	    const struct shmbuf_save_options *options, double timeout);

/* Begin a message. `table` and `ties` must last until its end, which the last part brings about. */
int writer_begin(struct shmbuf_writer *writer, const struct shmbuf_message *table,
		 const uint32_t *ties);

/* The next elements of the current tensor. An empty tensor has one empty part. */
int writer_add(struct shmbuf_writer *writer, const struct shmbuf_tensor *part);

/* The `write_run` of a format that stores raw elements one after another. */
int write_plain_run(struct shmbuf_writer *writer, const struct shmbuf_tensor *run);

/* The dtype in which a tensor of the table is written. */
static inline enum shmbuf_dtype written_dtype(const struct shmbuf_writer *writer,
					      const struct shmbuf_tensor *tensor)
{
	return cast_rule_apply(writer->cast, tensor->dtype);
}

#endif
