/* What a file format implements. reader.c and writer.c do the rest, alike for all of them. */
#ifndef CODECS_FILES_FORMATS_FORMAT_H
#define CODECS_FILES_FORMATS_FORMAT_H

#include "codecs/files/bytes.h"

#include <shmbuf/file.h>

/* Every format is known by this many bytes, and no valid file has fewer. */
#define SIGNATURE_SIZE 10

/* Tensors move in runs of this many elements, and a frame's pieces are multiples of it. */
#define RUN_ELEMENTS SHMBUF_PIECE_ELEMENTS

struct reader;
struct writer;
struct extent;

struct format {
	const char *name;
	const char *extension;
	const char *title;  /* "a .npy file" */
	bool holds_several; /* named tensors, and meta */
	bool holds_encoded;
	bool rewritten_in_place; /* by the programs that usually write it */
	uint8_t own_codec;	 /* one that it applies by itself */

	bool (*recognise)(const unsigned char signature[SIGNATURE_SIZE]);

	/* Add tensors without data, and meta, to `reader->table`. */
	int (*read_table)(struct reader *reader);

	/* Optional: read up to the next payload, and correct `extent` where it differs. */
	int (*read_head)(struct reader *reader, struct extent *extent);

	/* Optional: read what follows the last payload. */
	int (*read_end)(struct reader *reader);

	/* Optional: release what `reader->state` holds, before that is freed. */
	void (*release_reader)(struct reader *reader);

	/* Only the names, dtypes and shapes of `table` count, and its meta. */
	int (*write_table)(struct writer *writer, const struct shmbuf_message *table);

	/* The next elements, in one axis on the host. Only an empty tensor has an empty run. */
	int (*write_run)(struct writer *writer, const struct shmbuf_tensor *run);

	/* Both optional. */
	int (*write_end)(struct writer *writer);
	void (*release_writer)(struct writer *writer);
};

extern const struct format frame_format, npy_format, safetensors_format, nd4j_format;

/* NULL for SHMBUF_FORMAT_AUTO, or what is not a format. */
const struct format *format_find(enum shmbuf_format id);

/* The format of an input that starts with `head`, or -EBADMSG with what it seems to be instead. */
int format_recognise(const struct bytes *head, enum shmbuf_format *out);

/* The path, or words such as "standard input". Release with free(); NULL if out of memory. */
char *file_end_name(struct shmbuf_file_end end);

#endif
