/* Safetensors: the length of a JSON header, the header, and the tensors' bytes with no gaps. */
#include "codecs/files/formats/json.h"
#include "codecs/files/formats/metadata.h"
#include "codecs/files/reader.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_HEADER 100000000 /* that the safetensors package accepts */
#define DATA_ALIGNMENT 64
#define METADATA "__metadata__"
#define SHORTEST_ROW "\"\":{\"dtype\":\"\",\"shape\":[],\"data_offsets\":[0,0]}"

static const char *const type_names[SHMBUF_DTYPE_END] = {
	[SHMBUF_BOOL] = "BOOL",
	[SHMBUF_INT8] = "I8",
	[SHMBUF_INT16] = "I16",
	[SHMBUF_INT32] = "I32",
	[SHMBUF_INT64] = "I64",
	[SHMBUF_UINT8] = "U8",
	[SHMBUF_UINT16] = "U16",
	[SHMBUF_UINT32] = "U32",
	[SHMBUF_UINT64] = "U64",
	[SHMBUF_FLOAT16] = "F16",
	[SHMBUF_BFLOAT16] = "BF16",
	[SHMBUF_FLOAT32] = "F32",
	[SHMBUF_FLOAT64] = "F64",
	[SHMBUF_COMPLEX64] = "C64",
	[SHMBUF_FLOAT8_E4M3FN] = "F8_E4M3",
	[SHMBUF_FLOAT8_E5M2] = "F8_E5M2",
	[SHMBUF_FLOAT8_E8M0FNU] = "F8_E8M0",
	[SHMBUF_FLOAT8_E4M3FNUZ] = "F8_E4M3FNUZ",
	[SHMBUF_FLOAT8_E5M2FNUZ] = "F8_E5M2FNUZ",
	[SHMBUF_FLOAT6_E2M3FN] = "F6_E2M3",
	[SHMBUF_FLOAT6_E3M2FN] = "F6_E3M2",
	[SHMBUF_FLOAT4_E2M1FN] = "F4",
	[SHMBUF_FLOAT4_E2M1FN_X2] = "F4", /* whose last axis is twice as long in the file */
};

/* Where a tensor's fields lie in the header. */
struct row {
	const char *name, *dtype, *shape;
	int64_t begin, end;
};

static bool recognise(const unsigned char signature[SIGNATURE_SIZE])
{
	unsigned char first = signature[sizeof(uint64_t)];
	bool short_header = !memcmp(signature + sizeof(uint32_t), "\0\0\0", sizeof(uint32_t));

	return first == '{' || (short_header && first && strchr(" \t\r\n", first));
}

/* The bits of a value that has a byte to itself in memory, but is packed in the file; else 0. */
static unsigned packed_bits(enum shmbuf_dtype dtype)
{
	if (dtype == SHMBUF_FLOAT6_E2M3FN || dtype == SHMBUF_FLOAT6_E3M2FN)
		return 6;
	return dtype == SHMBUF_FLOAT4_E2M1FN ? 4 : 0;
}

/* The bytes of `count` elements in the file, or -EINVAL if they are not a whole number. */
static int64_t stored_size(enum shmbuf_dtype dtype, int64_t count)
{
	int64_t bits = packed_bits(dtype);

	if (count * bits % 8)
		return fail(EINVAL,
			    "safetensors needs whole bytes, which %" PRId64 " values of %s are not",
			    count, shmbuf_dtype_name(dtype));
	return bits ? count * bits / 8 : count * (int64_t)shmbuf_dtype_size(dtype);
}

/* Regroup a run of values of `from_bits` as values of `to_bits`. The first is in the low bits. */
static int repack(struct bytes *out, const struct shmbuf_tensor *run, unsigned from_bits,
		  unsigned to_bits)
{
	int err = bytes_alloc(out, run->shape[0] * from_bits / to_bits);

	if (err)
		return err;

	const uint8_t *from = run->data, *end = from + run->shape[0];
	uint8_t *to = (uint8_t *)out->data;

	for (unsigned pending = 0, bits = 0; from < end; from++) {
		if (*from >> from_bits)
			return fail(EINVAL, "the byte 0x%02x is not a value of %s", *from,
				    shmbuf_dtype_name(run->dtype));
		pending |= *from << bits;
		for (bits += from_bits; bits >= to_bits; bits -= to_bits, pending >>= to_bits)
			*to++ = pending & ((1U << to_bits) - 1);
	}
	return 0;
}

static int unpack(struct shmbuf_tensor *part, enum shmbuf_dtype dtype)
{
	struct bytes values = { 0 };
	int err = repack(&values, part, 8, packed_bits(dtype));

	shmbuf_tensor_release(part);
	*part = run_of_bytes(&values, dtype);
	return err;
}

static int read_extent(struct shmbuf_reader *reader, struct extent *extent)
{
	(void)reader;
	extent->bits = packed_bits(extent->dtype);
	extent->size = stored_size(extent->dtype, extent->count);
	extent->expand = extent->bits ? unpack : NULL;
	return 0;
}

static bool scan_offsets(struct json *json, struct row *row)
{
	return json_accept(json, "[") && json_read_integer(json, &row->begin) &&
	       json_accept(json, ",") && json_read_integer(json, &row->end) &&
	       json_accept(json, "]");
}

/* Note where a value that begins with `opening` lies, and pass over it. */
static bool scan_field(struct json *json, char opening, const char **field)
{
	if (*field || !json_accept(json, ""))
		return false;
	*field = json->at;
	return json_skip(json) && **field == opening;
}

/* Returns whether the row has each of its three fields, and only once. */
static bool scan_row(struct json *json, struct row *row)
{
	bool good = json_accept(json, "{");
	unsigned offsets = 0;

	for (size_t i = 0, length; json_next(json, "}", i, &good); i++) {
		char key[16];

		if (!json_read_key(json, key, sizeof(key), &length))
			return false;
		if (!strcmp(key, "dtype")) {
			good = scan_field(json, '"', &row->dtype);
		} else if (!strcmp(key, "shape")) {
			good = scan_field(json, '[', &row->shape);
		} else if (!strcmp(key, "data_offsets")) {
			good = scan_offsets(json, row);
			offsets++;
		} else {
			good = json_skip(json);
		}
	}
	return good && offsets == 1 && row->dtype && row->shape;
}

static int malformed(const struct json *json, const char *text)
{
	return fail(EBADMSG, "its safetensors header is malformed at byte %td", json->at - text);
}

/* Read the metadata, and find the rows. `rows` has room for as many as the text could hold. */
static int scan_header(struct shmbuf_reader *reader, struct json json, struct row *rows,
		       size_t *count)
{
	const char *text = json.at;
	struct json metadata = { 0 };
	bool good = true;

	if (!json_accept(&json, "{"))
		return fail(EBADMSG, "its safetensors header is not a JSON object");
	for (size_t i = 0, length; json_next(&json, "}", i, &good); i++) {
		struct row row = { .name = json.at };
		char name[SHMBUF_MAX_NAME + 1];

		if (!json_read_key(&json, name, sizeof(name), &length) ||
		    strlen(name) < MIN(length, SHMBUF_MAX_NAME))
			return malformed(&json, text);

		struct json value = json;

		if (!strcmp(name, METADATA)) {
			good = !metadata.at && json_skip(&json) && json_accept(&json, "");
			metadata = (struct json){ value.at, json.at };
		} else if (length > SHMBUF_MAX_NAME || *count == SHMBUF_MAX_TENSORS) {
			return fail(E2BIG,
				    "it is past the limit of %d tensors, or of %d bytes in a name",
				    SHMBUF_MAX_TENSORS, SHMBUF_MAX_NAME);
		} else if (scan_row(&json, &row)) {
			rows[(*count)++] = row;
		} else if (json_skip(&value)) {
			return fail(EBADMSG,
				    "tensor '%.256s' lacks a dtype, a shape or two offsets, "
				    "or has one twice",
				    name);
		} else {
			return malformed(&value, text);
		}
	}
	if (!good || !json_accept(&json, "") || json.at != json.end)
		return malformed(&json, text);
	return metadata.at ? read_metadata(&reader->table, metadata) : 0;
}

static int compare_rows(const void *left, const void *right)
{
	const struct row *a = left, *b = right;

	if (a->begin != b->begin)
		return a->begin < b->begin ? -1 : 1;
	if (a->end != b->end)
		return a->end < b->end ? -1 : 1;
	return a->name < b->name ? -1 : 1;
}

/* `end` is that of the header's text. */
static int add_tensor(struct shmbuf_reader *reader, const char *name, const struct row *row,
		      const char *end)
{
	enum shmbuf_dtype dtype = SHMBUF_BOOL;
	struct json sizes = { row->shape + 1, end };
	int64_t shape[SHMBUF_MAX_RANK + 1];
	size_t rank = 0, length;
	bool good = true;
	char type[32];

	json_read_string(&(struct json){ row->dtype, end }, type, sizeof(type), &length);
	while (!type_names[dtype] || strcmp(type_names[dtype], type) != 0)
		if (++dtype == SHMBUF_DTYPE_END)
			return fail(EBADMSG, "its dtype '%s' is not supported", type);
	for (; json_next(&sizes, "]", rank, &good); rank++)
		good = json_read_integer(&sizes, &shape[MIN(rank, SHMBUF_MAX_RANK)]);
	if (!good)
		return fail(EBADMSG, "its shape is not a list of integers");

	/* PyTorch has F4 only in pairs. */
	if (dtype == SHMBUF_FLOAT4_E2M1FN && rank - 1 < SHMBUF_MAX_RANK && !(shape[rank - 1] % 2)) {
		dtype = SHMBUF_FLOAT4_E2M1FN_X2;
		shape[rank - 1] /= 2;
	}
	return reader_add(reader, name, dtype, rank, shape);
}

/* `offset` is where the tensor before this one ends. */
static int check_offsets(const struct shmbuf_tensor *tensor, const struct row *row, int64_t offset)
{
	int64_t size = stored_size(tensor->dtype, shmbuf_tensor_count(tensor));

	if (size < 0)
		return -EBADMSG;
	if (row->begin != offset)
		return fail(EBADMSG,
			    "its data starts at offset %" PRId64 ", where %" PRId64 " is due",
			    row->begin, offset);
	if (row->end < offset || row->end - offset != size)
		return fail(EBADMSG,
			    "%s %s takes %" PRId64 " bytes, but its offsets are %" PRId64
			    " and %" PRId64,
			    shmbuf_dtype_name(tensor->dtype), format_shape(tensor).text, size,
			    row->begin, row->end);
	return 0;
}

/* The table follows the order of the data, which is the only one that a pipe can give. */
static int parse_header(struct shmbuf_reader *reader, struct json json, struct row *rows)
{
	size_t count = 0, length;
	int64_t offset = 0;
	int err = scan_header(reader, json, rows, &count);

	if (!err)
		err = reader_reserve(reader, count);
	if (err)
		return err;
	qsort(rows, count, sizeof(*rows), compare_rows);
	for (size_t i = 0; i < count; offset = rows[i++].end) {
		char name[SHMBUF_MAX_NAME + 1];

		json_read_string(&(struct json){ rows[i].name, json.end }, name, sizeof(name),
				 &length);
		err = add_tensor(reader, name, &rows[i], json.end);
		if (!err)
			err = check_offsets(&reader->table.entries[i].tensor, &rows[i], offset);
		if (err)
			return fail_within(err, "tensor '%.256s'", name);
	}
	return input_expect(&reader->input, offset);
}

static int read_table(struct shmbuf_reader *reader)
{
	char *text = NULL;
	uint64_t size;
	int err = input_read(&reader->input, &size, sizeof(size));

	if (err)
		return err;
	if (size > LARGEST_HEADER)
		return fail(EBADMSG, "its safetensors header claims %s, past the limit of 100 MB",
			    format_size(size).text);

	size_t most_rows = MIN(size / strlen(SHORTEST_ROW) + 1, SHMBUF_MAX_TENSORS);
	struct row *rows = malloc(most_rows * sizeof(*rows));

	err = rows ? reader_read_text(reader, size, &text) : fail_alloc();
	if (!err)
		err = parse_header(reader, (struct json){ text, text + size }, rows);
	free(text);
	free(rows);
	return err;
}

static int print_row(struct printer *printer, const struct shmbuf_entry *entry,
		     enum shmbuf_dtype dtype, int64_t *offset)
{
	const struct shmbuf_tensor *tensor = &entry->tensor;
	bool pairs = dtype == SHMBUF_FLOAT4_E2M1FN_X2;

	if (!type_names[dtype] || (pairs && !tensor->rank))
		return fail(EINVAL, "safetensors has no %s%s; use .shmbuf",
			    shmbuf_dtype_name(dtype), pairs ? " of rank 0" : "");

	int64_t size = stored_size(dtype, shmbuf_tensor_count(tensor));

	if (size < 0)
		return (int)size;
	if (!strcmp(entry->name, METADATA))
		return fail(EINVAL, "safetensors keeps that name for itself");
	if (!print_string(printer, entry->name))
		return fail(EINVAL, "safetensors needs names in UTF-8");
	print(printer, ":{\"dtype\":\"");
	print(printer, type_names[dtype]);
	print(printer, "\",\"shape\":[");
	for (int axis = 0; axis < tensor->rank; axis++)
		print_integer(printer, axis ? "," : "",
			      tensor->shape[axis] * (pairs && axis == tensor->rank - 1 ? 2 : 1));
	print_integer(printer, "],\"data_offsets\":[", *offset);
	if (__builtin_add_overflow(*offset, size, offset))
		return fail(E2BIG, "the tensors are too large for any file");
	print_integer(printer, ",", *offset);
	print(printer, "]}");
	return 0;
}

static int print_header(struct printer *printer, const struct shmbuf_writer *writer,
			const struct shmbuf_message *table)
{
	int64_t offset = 0;
	bool has_metadata = table->meta_size || !message_is_flat(table);

	print(printer, has_metadata ? "{\"" METADATA "\":" : "{");

	int err = has_metadata ? print_metadata(printer, table) : 0;

	if (err)
		return err;
	for (size_t i = 0; i < table->count; i++) {
		const struct shmbuf_entry *entry = &table->entries[i];

		print(printer, i || has_metadata ? "," : "");
		err = print_row(printer, entry, written_dtype(writer, &entry->tensor), &offset);
		if (err)
			return fail_within(err, "tensor '%.256s'", entry->name);
	}
	print(printer, "}");
	while ((sizeof(uint64_t) + printer->size) % DATA_ALIGNMENT)
		print(printer, " ");
	return printer->err;
}

/* The header is printed twice: without an output to check and measure it, and then for real. */
static int write_table(struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	struct printer measured = { 0 };
	int err = table->meta_size > LARGEST_HEADER ? 0 : print_header(&measured, writer, table);

	if (err)
		return err;
	if (MAX(measured.size, table->meta_size) > LARGEST_HEADER)
		return fail(E2BIG, "the names and metadata are past safetensors' limit of 100 MB");
	err = output_write(&writer->output, &measured.size, sizeof(measured.size));
	return err ? err : print_header(&(struct printer){ &writer->output }, writer, table);
}

static int write_run(struct shmbuf_writer *writer, const struct shmbuf_tensor *run)
{
	struct bytes packed = { 0 };

	if (!packed_bits(run->dtype))
		return write_plain_run(writer, run);

	int err = repack(&packed, run, packed_bits(run->dtype), 8);

	if (!err)
		err = output_send(&writer->output, &packed);
	bytes_release(&packed);
	return err;
}

const struct format safetensors_format = {
	.id = SHMBUF_FORMAT_SAFETENSORS,
	.name = "safetensors",
	.extension = ".safetensors",
	.title = "a safetensors file",
	.holds_several = true,
	.recognise = recognise,
	.read_table = read_table,
	.read_extent = read_extent,
	.write_table = write_table,
	.write_run = write_run,
};
