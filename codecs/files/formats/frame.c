/* The frame, as docs/formats.md defines it. Every release must read what this version writes. */
#include "codecs/files/reader.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Version 2 adds ties and the structure to the table. A message with neither is version 1. */
#define NEWEST_VERSION 2
#define PAYLOAD_ALIGNMENT 256
#define PIECE_LOSSY 1

struct frame_header {
	char magic[8];
	uint32_t version;
	uint32_t tensor_count;
	uint64_t table_size;
	uint64_t meta_size;
	uint64_t checksum;
};

/* The shape and the name follow. */
struct table_row {
	uint8_t dtype;
	uint8_t rank;
	uint16_t name_size;
};

struct piece_header {
	uint64_t count;
	uint64_t size;
	uint8_t codec;
	uint8_t flags;
	uint8_t reserved[6];
	uint64_t checksum;
};

_Static_assert(sizeof(struct frame_header) == 40 && sizeof(struct table_row) == 4 &&
		       sizeof(struct piece_header) == 32,
	       "these are stored");
_Static_assert(RUN_ELEMENTS % CHECKSUM_BLOCK == 0, "a run extends a checksum by whole blocks");

#define LARGEST_ROW (sizeof(struct table_row) + SHMBUF_MAX_RANK * sizeof(int64_t) + SHMBUF_MAX_NAME)

static const char zeros[PAYLOAD_ALIGNMENT];

static uint64_t header_checksum(const struct frame_header *header)
{
	return checksum_extend(0, header, offsetof(struct frame_header, checksum));
}

static uint64_t piece_checksum(uint64_t previous, const struct piece_header *piece)
{
	return checksum_extend(previous, piece, offsetof(struct piece_header, checksum));
}

static bool recognise(const unsigned char signature[SIGNATURE_SIZE])
{
	return !memcmp(signature, FRAME_MAGIC, strlen(FRAME_MAGIC));
}

static int damaged(const char *what)
{
	return fail(EBADMSG, "it is damaged: %s does not match its checksum", what);
}

static int too_new(const char *what, unsigned number)
{
	return fail(EBADMSG, "it has %s %u, which needs a later release of shmbuf", what, number);
}

static int read_header(struct shmbuf_reader *reader, struct frame_header *header)
{
	int err = input_read(&reader->input, header, sizeof(*header));

	if (err)
		return err;
	if (header->checksum != header_checksum(header))
		return damaged("its header");
	if (!header->version || header->version > NEWEST_VERSION)
		return too_new("format version", header->version);

	uint64_t count = header->tensor_count;
	uint64_t added = header->version > 1 ? count * sizeof(uint32_t) + SHMBUF_MAX_STRUCTURE : 0;

	if (count > SHMBUF_MAX_TENSORS || header->meta_size > SHMBUF_MAX_META ||
	    header->table_size > count * LARGEST_ROW + added)
		return fail(EBADMSG, "its header gives sizes that are past the limits");
	return 0;
}

static int malformed_table(void)
{
	return fail(EBADMSG, "its table of tensors is malformed");
}

static int parse_row(struct shmbuf_reader *reader, const char **at, const char *end)
{
	struct table_row row;
	int64_t shape[SHMBUF_MAX_RANK];
	char name[SHMBUF_MAX_NAME + 1];

	if ((size_t)(end - *at) < sizeof(row))
		return malformed_table();
	memcpy(&row, *at, sizeof(row));
	*at += sizeof(row);

	size_t shape_size = row.rank * sizeof(int64_t);

	if (row.rank > SHMBUF_MAX_RANK || row.name_size > SHMBUF_MAX_NAME ||
	    (size_t)(end - *at) < shape_size + row.name_size ||
	    memchr(*at + shape_size, '\0', row.name_size))
		return malformed_table();
	if (row.dtype >= SHMBUF_DTYPE_END)
		return too_new("dtype", row.dtype);
	memcpy(shape, *at, shape_size);
	memcpy(name, *at + shape_size, row.name_size);
	name[row.name_size] = '\0';
	*at += shape_size + row.name_size;
	return reader_add(reader, name, row.dtype, row.rank, shape);
}

/* What version 2 has after the rows: a tie for each, and then the structure. */
static int parse_ties(struct shmbuf_reader *reader, const char *at, const char *end)
{
	struct shmbuf_message *table = &reader->table;
	size_t size = end - at, ties_size = table->count * sizeof(uint32_t);

	if (size < ties_size || memchr(at + ties_size, '\0', size - ties_size))
		return malformed_table();

	char *kept = message_reserve(table, size + 1);
	uint32_t *ties = (uint32_t *)kept;

	if (!kept)
		return fail_alloc();
	*(char *)mempcpy(kept, at, size) = '\0';
	table->structure = size > ties_size ? kept + ties_size : NULL;
	for (size_t i = 0; i < table->count; i++) {
		if (ties[i] == i)
			continue;
		if (ties[i] > i || is_tied(ties, ties[i]))
			return malformed_table();

		const struct shmbuf_tensor *first = &table->entries[ties[i]].tensor;
		const struct shmbuf_tensor *tensor = &table->entries[i].tensor;

		if (tensor->dtype != first->dtype || !tensor_same_shape(tensor, first))
			return malformed_table();
		reader->ties = ties;
	}
	return 0;
}

/* `text` is the table, the meta and their checksum. */
static int parse_table(struct shmbuf_reader *reader, const struct frame_header *header,
		       const char *text)
{
	const char *meta = text + header->table_size;
	uint64_t checksum = checksum_extend(header->checksum, text, header->table_size);

	memcpy(&reader->checksum, meta + header->meta_size, sizeof(reader->checksum));
	if (reader->checksum != checksum_extend(checksum, meta, header->meta_size))
		return damaged("its table");

	/* An entry is far larger than its row, so first see that the file could hold so many. */
	uint64_t count = header->tensor_count;
	int err = header->version == 1
			  ? input_expect(&reader->input, count * sizeof(struct piece_header))
			  : 0;

	if (!err && count * sizeof(struct table_row) > header->table_size)
		err = malformed_table();
	if (!err)
		err = reader_reserve(reader, count);
	for (uint64_t i = 0; i < count && !err; i++)
		err = parse_row(reader, &text, meta);
	if (!err && header->version > 1)
		err = parse_ties(reader, text, meta);
	else if (!err && text != meta)
		err = malformed_table();
	return err ? err : shmbuf_message_set_meta(&reader->table, meta, header->meta_size);
}

static int read_table(struct shmbuf_reader *reader)
{
	struct frame_header header;
	char *text = NULL;
	int err = read_header(reader, &header);

	if (err)
		return err;
	err = reader_read_text(reader, header.table_size + header.meta_size + sizeof(uint64_t),
			       &text);
	if (!err)
		err = parse_table(reader, &header, text);
	free(text);
	return err;
}

static int read_padding(struct shmbuf_reader *reader)
{
	size_t size = (reader->start - reader->input.position) % PAYLOAD_ALIGNMENT;
	char padding[PAYLOAD_ALIGNMENT];
	int err = input_read(&reader->input, padding, size);

	if (!err && memcmp(padding, zeros, size) != 0)
		return fail(EBADMSG, "it is damaged: its padding is not zero");
	return err;
}

/* `whole` describes all of the tensor; `before` is the codec of the piece before this one. */
static bool piece_fits(const struct piece_header *piece, const struct extent *whole, int64_t first,
		       uint8_t before)
{
	uint64_t left = whole->count - first;

	if (piece->codec == SHMBUF_RAW)
		return !first && piece->count == left && piece->size == whole->size;
	return (!first || piece->codec == before) &&
	       (piece->count == left ||
		(piece->count && piece->count < left && piece->count % RUN_ELEMENTS == 0));
}

static int read_extent(struct shmbuf_reader *reader, struct extent *extent)
{
	struct piece_header piece;
	int err = input_read(&reader->input, &piece, sizeof(piece));

	if (err)
		return err;
	if (piece.checksum != piece_checksum(reader->checksum, &piece))
		return damaged("the header of a piece");
	if (!shmbuf_codec_info(piece.codec))
		return too_new("codec", piece.codec);
	if (piece.flags & ~PIECE_LOSSY ||
	    memcmp(piece.reserved, zeros, sizeof(piece.reserved)) != 0)
		return too_new("the piece flags", piece.flags);
	if (!piece_fits(&piece, extent, reader->first, reader->previous_codec))
		return fail(EBADMSG,
			    "a piece of %" PRIu64 " elements in %" PRIu64 " bytes does not "
			    "fit its tensor",
			    piece.count, piece.size);
	reader->previous_codec = piece.codec;
	extent->count = (int64_t)piece.count;
	extent->size = piece.size;
	extent->codec = piece.codec;
	extent->lossy = piece.flags & PIECE_LOSSY;
	extent->checksummed = true;
	extent->checksum = piece.checksum;
	return read_padding(reader);
}

static char *append_row(char *at, const struct shmbuf_entry *entry, enum shmbuf_dtype dtype)
{
	struct table_row row = { dtype, entry->tensor.rank, strlen(entry->name) };

	at = mempcpy(at, &row, sizeof(row));
	at = mempcpy(at, entry->tensor.shape, row.rank * sizeof(int64_t));
	return mempcpy(at, entry->name, row.name_size);
}

static int write_checked(struct shmbuf_writer *writer, const void *data, uint64_t size)
{
	writer->checksum = checksum_extend(writer->checksum, data, size);
	return output_write(&writer->output, data, size);
}

static int write_checksum(struct shmbuf_writer *writer)
{
	return output_write(&writer->output, &writer->checksum, sizeof(writer->checksum));
}

static int write_padding(struct shmbuf_writer *writer)
{
	return output_write(&writer->output, zeros,
			    (writer->start - writer->output.position) % PAYLOAD_ALIGNMENT);
}

static int write_table(struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	const char *structure = table->structure ?: "";
	size_t structure_size = strlen(structure);
	bool extended = writer->ties || structure_size;
	struct frame_header header = { FRAME_MAGIC, extended ? 2 : 1, table->count,
				       extended ? table->count * sizeof(uint32_t) + structure_size
						: 0,
				       table->meta_size };
	int err;

	for (size_t i = 0; i < table->count; i++)
		header.table_size += sizeof(struct table_row) + strlen(table->entries[i].name) +
				     table->entries[i].tensor.rank * sizeof(int64_t);

	char *rows = malloc(header.table_size + 1), *at = rows;

	if (!rows)
		return fail_alloc();
	for (size_t i = 0; i < table->count; i++)
		at = append_row(at, &table->entries[i],
				written_dtype(writer, &table->entries[i].tensor));
	for (uint32_t i = 0; extended && i < table->count; i++)
		at = mempcpy(at, writer->ties ? &writer->ties[i] : &i, sizeof(i));
	memcpy(at, structure, structure_size);
	writer->checksum = header.checksum = header_checksum(&header);
	err = output_write(&writer->output, &header, sizeof(header));
	if (!err)
		err = write_checked(writer, rows, header.table_size);
	if (!err)
		err = write_checked(writer, table->meta, table->meta_size);
	if (!err)
		err = write_checksum(writer);
	free(rows);
	return err;
}

static int write_piece_header(struct shmbuf_writer *writer, uint8_t codec, uint64_t count,
			      uint64_t size)
{
	struct piece_header piece = { count, size, codec,
				      shmbuf_codec_info(codec)->lossy ? PIECE_LOSSY : 0 };

	writer->checksum = piece.checksum = piece_checksum(writer->checksum, &piece);

	int err = output_write(&writer->output, &piece, sizeof(piece));

	return err ? err : write_padding(writer);
}

/* An encoded run is a piece. The runs of a raw tensor make one piece, which can be mapped. */
static int write_run(struct shmbuf_writer *writer, const struct shmbuf_tensor *run)
{
	struct bytes bytes = run_bytes(run);
	bool encoded = run->codec != SHMBUF_RAW;
	int err = 0;

	if (encoded)
		err = write_piece_header(writer, run->codec, run->shape[0], bytes.size);
	else if (!writer->first)
		err = write_piece_header(writer, SHMBUF_RAW, writer->count,
					 writer->count * shmbuf_dtype_size(run->dtype));
	if (!err)
		err = output_send(&writer->output, &bytes);
	if (err)
		return err;
	writer->checksum = checksum_extend(writer->checksum, bytes.data, bytes.size);
	return encoded || writer->first + run->shape[0] == writer->count ? write_checksum(writer)
									 : 0;
}

const struct format frame_format = {
	.id = SHMBUF_FORMAT_FRAME,
	.name = "shmbuf",
	.extension = ".shmbuf",
	.title = "a frame",
	.holds_several = true,
	.recognise = recognise,
	.read_table = read_table,
	.read_extent = read_extent,
	.read_end = read_padding,
	.write_table = write_table,
	.write_run = write_run,
	.write_end = write_padding,
};
