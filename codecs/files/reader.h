/* Turns an input of any format into a table, and then into the parts of each tensor in turn. */
#ifndef CODECS_FILES_READER_H
#define CODECS_FILES_READER_H

#include "codecs/files/formats/format.h"
#include "codecs/files/io/input.h"

/* One payload in a file. It starts out as all of a tensor: raw, little-endian and in C order. */
struct extent {
	int64_t count;
	uint64_t size;
	enum shmbuf_dtype dtype; /* of the stored elements */
	uint8_t bits;		 /* in each, if they are packed */
	uint8_t codec;
	bool big_endian;
	const int64_t *strides; /* of the whole tensor, if they may differ from C order */

	/* The checksum of the payload extends `checksum`, and is stored after it. */
	bool checksummed;
	uint64_t checksum;

	const char *scheme; /* the name of a compression that is the format's own */
	bool lossy;

	/* Optional: stands in for input_take(). The format then sets the next two fields. */
	int (*take)(struct shmbuf_reader *reader, uint64_t size, struct bytes *out);
	uint64_t stored_size;
	uint64_t end; /* of the payload in the input */

	/* Optional: replace a part that is still packed, or in an encoding of the format's own. */
	int (*expand)(struct shmbuf_tensor *part, enum shmbuf_dtype dtype);
};

/* The tensors that are asked for, sorted, and each once. With no `names`, all are. */
struct selection {
	const char **names;
	size_t count;
};

struct shmbuf_reader {
	const char *name;
	bool has_path; /* `name` is that path */
	bool is_model; /* it was opened as a folder or an index */
	int owned_fd;
	uint32_t fork_stamp;
	bool trust_mapped; /* raw elements that stay in the mapping are not checksummed */
	bool keep_order;   /* a tensor in Fortran order is loaded so */

	const struct format *format;
	struct selection selection;
	struct shmbuf_message table; /* the selected tensors */
	size_t table_capacity;
	uint32_t *ties;	 /* of the table, as message_find_ties() gives them */
	bool has_floats; /* among the tensors that were left out */
	uint64_t start;	 /* of this message in the input */

	/* The tensors as the input has them. */
	const struct shmbuf_entry *rows;
	size_t row_count;
	const uint32_t *row_ties;
	uint32_t
		*table_rows; /* for each of `table`, the row with its data; NULL if all are there */
	uint32_t *row_shards; /* for each row, its shard; NULL for a single file */
	const struct shmbuf_tensor **row_bases; /* NULL without a base */
	uint64_t earlier_size;			/* of the files before the one that is the input */

	size_t index;  /* of the tensor that `extent` belongs to; the table's count at the end */
	size_t row;    /* and the row that it comes from */
	int64_t first; /* the extent's first element */
	struct extent extent;
	uint64_t taken; /* bytes of the extent */

	/* The format's. */
	uint64_t checksum; /* the last one that the input held */
	uint8_t previous_codec;
	void *state;

	struct input input;
};

/* As shmbuf_reader_open(). Errors call the input `name`. */
int reader_open(struct shmbuf_file_end from, const char *name, double timeout,
		struct shmbuf_reader **out);

/* Fails in a forked child. */
int reader_check_owner(const struct shmbuf_reader *reader);

/* Pass over what is left of this message, and read the next one's table. At the end of the input:
 * -EPIPE if it `may_end`, else -EBADMSG. */
int reader_begin(struct shmbuf_reader *reader, bool may_end);

/* The description of tensor `index`. A tie has no parts, so `index` passes over it. */
static inline const struct shmbuf_tensor *reader_tensor(const struct shmbuf_reader *reader)
{
	return &reader->rows[reader->row].tensor;
}

static inline size_t reader_row_of(const struct shmbuf_reader *reader, size_t index)
{
	return reader->table_rows ? reader->table_rows[index] : index;
}

/* The bytes that have been read or passed over, in all shards. */
static inline uint64_t reader_position(const struct shmbuf_reader *reader)
{
	return reader->earlier_size + reader->input.position;
}

/* Whether the current tensor is stored in Fortran order, and is to stay so. */
bool reader_keeps_fortran_order(const struct shmbuf_reader *reader);

/* Whether the current tensor's parts lie in the input's mapping. */
bool reader_is_in_place(const struct shmbuf_reader *reader);

/*
 * The next elements of tensor `index`, on the host, aligned, and of the table's dtype: one axis of
 * them, raw or encoded, or else the whole tensor with strides. Every tensor has at least one part.
 * An encoded part, and a tensor's last, come only once their checksum has matched. A message's last
 * comes only if the file has not changed.
 */
int reader_next(struct shmbuf_reader *reader, struct shmbuf_tensor *part);

/* Instead of its parts: read a raw tensor of a file straight into `data`, in the file's order. */
bool reader_can_read_into(const struct shmbuf_reader *reader);
int reader_read_into(struct shmbuf_reader *reader, char *data);

/* Pass over the current extent, unread. */
int reader_skip(struct shmbuf_reader *reader);

/* Prefix the error with the input's name, and tensor `index`'s if there is one. Passes 0 on. */
int reader_fail(const struct shmbuf_reader *reader, size_t index, int err);

/* selection.c: the position of `name` in `selection`, or -1. */
ssize_t selection_find(const struct selection *selection, const char *name);

/* Once the format has filled the table and `ties`: make those the rows, and keep the selected. */
int reader_apply_selection(struct shmbuf_reader *reader);

/* For formats: add a tensor to the table. For more than one, reserve room for all of them first. */
int reader_reserve(struct shmbuf_reader *reader, size_t count);
int reader_add(struct shmbuf_reader *reader, const char *name, enum shmbuf_dtype dtype, size_t rank,
	       const int64_t *shape);

/* For formats: the next `size` bytes and a terminator. free() `*out`, which is NULL before. */
int reader_read_text(struct shmbuf_reader *reader, uint64_t size, char **out);

#endif
