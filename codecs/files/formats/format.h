/* What a file format implements. reader.c and writer.c do the rest, alike for all of them. */
#ifndef CODECS_FILES_FORMATS_FORMAT_H
#define CODECS_FILES_FORMATS_FORMAT_H

#include "codecs/files/bytes.h"

#include <shmbuf/file.h>

/* Every format is known by this many bytes, and no valid file has fewer. */
#define SIGNATURE_SIZE 10

/* Tensors move in runs of this many elements, and a frame's pieces are multiples of it. */
#define RUN_ELEMENTS SHMBUF_PIECE_ELEMENTS

#define FRAME_MAGIC "\x89SHMBUF\n"
#define NPY_MAGIC "\x93NUMPY"

struct extent;

struct format {
	enum shmbuf_format id;
	const char *name;
	const char *extension;
	const char *title;   /* "a .npy file" */
	bool holds_several;  /* named tensors, and meta */
	bool allows_trailer; /* its usual readers ignore what follows the data */
	uint8_t own_codec;   /* one that it applies by itself */

	bool (*recognise)(const unsigned char signature[SIGNATURE_SIZE]);

	/* Add tensors without data, and meta, to `reader->table`. */
	int (*read_table)(struct shmbuf_reader *reader);

	/* Read up to the next payload, and correct `extent` where it differs. */
	int (*read_extent)(struct shmbuf_reader *reader, struct extent *extent);

	/* Optional: read what follows the last payload. */
	int (*read_end)(struct shmbuf_reader *reader);

	/* Optional: release what `reader->state` holds, before that is freed. */
	void (*release_reader)(struct shmbuf_reader *reader);

	/* Only the names, dtypes and shapes of `table` count, and its meta. */
	int (*write_table)(struct shmbuf_writer *writer, const struct shmbuf_message *table);

	/* The next elements, in one axis on the host. Only an empty tensor has an empty run. */
	int (*write_run)(struct shmbuf_writer *writer, const struct shmbuf_tensor *run);

	/* All optional. `commit` stands in for that of the writer's one file. */
	int (*write_end)(struct shmbuf_writer *writer);
	int (*commit)(struct shmbuf_writer *writer);
	void (*release_writer)(struct shmbuf_writer *writer);
};

extern const struct format frame_format, npy_format, safetensors_format, nd4j_format;

/* Safetensors files behind an index. */
extern const struct format shards_format;

/* NULL for SHMBUF_FORMAT_AUTO, or what is not a format. */
const struct format *format_find(enum shmbuf_format id);

/* NULL if the path ends in no format's extension. */
const struct format *format_of_extension(const char *path);

/* The format of an input that starts so, or -EBADMSG with what it seems to be instead. */
int format_recognise(const char *start, size_t size, const struct format **out);

/* Whether these bytes, after a message of the format `before` or NULL, are to be ignored. */
bool format_is_trailer(const struct format *before, const char *start, size_t size);

/* `format_descriptor(fd).text` is "standard input" or "descriptor 5". */
struct descriptor_text {
	char text[24];
};
struct descriptor_text format_descriptor(int fd);

#endif
