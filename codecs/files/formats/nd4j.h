/*
 * ND4J's arrays: a record of shape words, then a record of elements or a compressed one. A record
 * is a mode, a length and a type, then its elements. Numbers are big-endian, and a text is a 16-bit
 * length and that many bytes.
 */
#ifndef CODECS_FILES_FORMATS_ND4J_H
#define CODECS_FILES_FORMATS_ND4J_H

#include "codecs/files/formats/format.h"

#define ND4J_CURRENT_MODE "MIXED_DATA_TYPES"
#define ND4J_COMPRESSED "COMPRESSED"
#define ND4J_GZIP "GZIP"

/* The rank, the sizes and the strides come before these: type bits, element stride and order. */
#define ND4J_TRAILING_WORDS 3

struct nd4j_type {
	const char *name; /* NULL if ND4J lacks the dtype */
	int32_t ordinal;
	uint32_t bits;
};

extern const struct nd4j_type nd4j_types[SHMBUF_DTYPE_END];

/* As in `struct format`. */
int nd4j_write_table(struct shmbuf_writer *writer, const struct shmbuf_message *table);
int nd4j_write_run(struct shmbuf_writer *writer, const struct shmbuf_tensor *run);
int nd4j_write_end(struct shmbuf_writer *writer);
void nd4j_release_writer(struct shmbuf_writer *writer);

#endif
