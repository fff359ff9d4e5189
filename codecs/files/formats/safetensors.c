/* Safetensors: the length of a JSON header, the header, and the tensors' bytes with no gaps. */
#include "codecs/files/reader.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_HEADER 100000000 /* that the safetensors package accepts */
#define DATA_ALIGNMENT 64
#define METADATA "__metadata__"

/* The only key of metadata that stands for a message's meta of any other form. */
#define HEX_META "shmbuf.meta.hex"

static const char hex_digits[] = "0123456789abcdef";

static const char *const type_names[SHMBUF_DTYPE_END] = {
	[SHMBUF_BOOL] = "BOOL",		  [SHMBUF_INT8] = "I8",
	[SHMBUF_INT16] = "I16",		  [SHMBUF_INT32] = "I32",
	[SHMBUF_INT64] = "I64",		  [SHMBUF_UINT8] = "U8",
	[SHMBUF_UINT16] = "U16",	  [SHMBUF_UINT32] = "U32",
	[SHMBUF_UINT64] = "U64",	  [SHMBUF_FLOAT16] = "F16",
	[SHMBUF_BFLOAT16] = "BF16",	  [SHMBUF_FLOAT32] = "F32",
	[SHMBUF_FLOAT64] = "F64",	  [SHMBUF_FLOAT8_E4M3FN] = "F8_E4M3",
	[SHMBUF_FLOAT8_E5M2] = "F8_E5M2", [SHMBUF_COMPLEX64] = "C64",
};

struct row {
	const char *name;
	const char *dtype;
	json_t *shape;
	json_int_t begin, end;
	size_t position; /* in the header */
};

static bool recognise(const unsigned char signature[SIGNATURE_SIZE])
{
	unsigned char first = signature[sizeof(uint64_t)];
	bool short_header = !memcmp(signature + sizeof(uint32_t), "\0\0\0", sizeof(uint32_t));

	return first == '{' || (short_header && first && strchr(" \t\r\n", first));
}

static bool is_object_of_strings(json_t *object)
{
	const char *key;
	json_t *value;

	json_object_foreach(object, key, value)
		if (!json_is_string(value))
			return false;
	return json_is_object(object);
}

/* The digits of metadata that stands for other bytes, or NULL. */
static const char *hex_meta(json_t *metadata)
{
	json_t *value = json_object_get(metadata, HEX_META);
	size_t length = json_string_length(value);

	if (!length || length % 2 || json_object_size(metadata) != 1 ||
	    strspn(json_string_value(value), hex_digits) != length)
		return NULL;
	return json_string_value(value);
}

static int read_metadata(struct shmbuf_message *table, json_t *metadata)
{
	if (!metadata || json_is_null(metadata))
		return 0;
	if (!json_is_object(metadata))
		return fail(EBADMSG, "its " METADATA " is not a JSON object");

	const char *hex = hex_meta(metadata);
	size_t size = hex ? strlen(hex) / 2 : json_dumpb(metadata, NULL, 0, JSON_COMPACT);
	char *meta = message_reserve(table, size);

	if (!meta || (!hex && json_dumpb(metadata, meta, size, JSON_COMPACT) != size))
		return fail_alloc();
	for (size_t i = 0; hex && i < size; i++)
		meta[i] = (char)((strchr(hex_digits, hex[2 * i]) - hex_digits) * 16 +
				 (strchr(hex_digits, hex[2 * i + 1]) - hex_digits));
	table->meta = meta;
	table->meta_size = size;
	return 0;
}

static int compare_rows(const void *left, const void *right)
{
	const struct row *a = left, *b = right;

	if (a->begin != b->begin)
		return a->begin < b->begin ? -1 : 1;
	if (a->end != b->end)
		return a->end < b->end ? -1 : 1;
	return a->position < b->position ? -1 : 1;
}

/* `offset` is where the tensor before this one ends. */
static int add_row(struct reader *reader, const struct row *row, json_int_t offset)
{
	enum shmbuf_dtype dtype = SHMBUF_BOOL;
	size_t rank = json_array_size(row->shape);
	int64_t shape[SHMBUF_MAX_RANK];

	while (!type_names[dtype] || strcmp(type_names[dtype], row->dtype) != 0)
		if (++dtype == SHMBUF_DTYPE_END)
			return fail(EBADMSG, "its dtype '%.32s' is not supported", row->dtype);
	for (size_t axis = 0; axis < MIN(rank, SHMBUF_MAX_RANK); axis++) {
		if (!json_is_integer(json_array_get(row->shape, axis)))
			return fail(EBADMSG, "its shape is not a list of integers");
		shape[axis] = json_integer_value(json_array_get(row->shape, axis));
	}

	int err = reader_add(reader, row->name, dtype, rank, shape);

	if (err)
		return err;

	const struct shmbuf_tensor *tensor = &reader->table.entries[reader->table.count - 1].tensor;

	if (row->begin != offset)
		return fail(EBADMSG, "its data starts at offset %lld, where %lld is due",
			    row->begin, offset);
	if (row->end < offset || (uint64_t)(row->end - offset) != shmbuf_tensor_nbytes(tensor))
		return fail(EBADMSG,
			    "%s %s takes %" PRIu64 " bytes, but its offsets are %lld and %lld",
			    shmbuf_dtype_name(dtype), format_shape(tensor).text,
			    shmbuf_tensor_nbytes(tensor), row->begin, row->end);
	return 0;
}

/* The table follows the order of the data, which is the only one that a pipe can give. */
static int add_rows(struct reader *reader, json_t *header, struct row *rows)
{
	const char *name;
	json_t *value;
	json_int_t offset = 0;
	size_t count = 0;

	json_object_foreach(header, name, value) {
		struct row *row = &rows[count];

		if (!strcmp(name, METADATA))
			continue;
		*row = (struct row){ .name = name, .position = count++ };
		if (json_unpack(value, "{s:s, s:o, s:[II!]}", "dtype", &row->dtype, "shape",
				&row->shape, "data_offsets", &row->begin, &row->end) ||
		    !json_is_array(row->shape))
			return fail(EBADMSG,
				    "tensor '%.256s' lacks a dtype, a shape or two offsets", name);
	}
	qsort(rows, count, sizeof(*rows), compare_rows);
	for (size_t i = 0; i < count; offset = rows[i++].end) {
		int err = add_row(reader, &rows[i], offset);

		if (err)
			return fail_within(err, "tensor '%.256s'", rows[i].name);
	}
	return input_expect(&reader->input, offset);
}

static int read_header(struct reader *reader, json_t **out)
{
	json_error_t error;
	uint64_t size;
	char *text;
	int err = input_read(&reader->input, &size, sizeof(size));

	if (err)
		return err;
	if (size > LARGEST_HEADER)
		return fail(EBADMSG, "its safetensors header claims %s, past the limit of 100 MB",
			    format_size(size).text);
	if ((err = reader_read_text(reader, size, &text)))
		return err;
	*out = json_loadb(text, size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
	free(text);
	if (json_is_object(*out))
		return 0;
	err = fail(EBADMSG, "its safetensors header is malformed: %s",
		   *out ? "it is not a JSON object" : error.text);
	json_decref(*out);
	return err;
}

static int read_table(struct reader *reader)
{
	json_t *header;
	int err = read_header(reader, &header);

	if (err)
		return err;

	struct row *rows = calloc(json_object_size(header) + 1, sizeof(*rows));

	err = rows ? add_rows(reader, header, rows) : fail_alloc();
	if (!err)
		err = read_metadata(&reader->table, json_object_get(header, METADATA));
	free(rows);
	json_decref(header);
	return err;
}

/* NULL if out of memory. */
static json_t *make_metadata(const unsigned char *meta, size_t size)
{
	json_t *metadata =
		json_loadb((const char *)meta, size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, NULL);

	if (is_object_of_strings(metadata) && !hex_meta(metadata))
		return metadata;
	json_decref(metadata);

	char *hex = malloc(2 * size);

	if (!hex)
		return NULL;
	for (size_t i = 0; i < size; i++) {
		hex[2 * i] = hex_digits[meta[i] / 16];
		hex[2 * i + 1] = hex_digits[meta[i] % 16];
	}
	metadata = json_pack("{s:s%}", HEX_META, hex, 2 * size);
	free(hex);
	return metadata;
}

/* Jansson's calls that take over a reference fail on NULL, so one check covers a chain of them. */
static int add_entry(json_t *header, const struct shmbuf_entry *entry, enum shmbuf_dtype dtype,
		     json_int_t *offset)
{
	if (!type_names[dtype])
		return fail(EINVAL, "safetensors has no %s; use .shmbuf or .npy",
			    shmbuf_dtype_name(dtype));
	if (!strcmp(entry->name, METADATA))
		return fail(EINVAL, "safetensors keeps that name for itself");

	json_t *shape = json_array();
	json_int_t begin = *offset;
	int failed = 0;

	*offset += shmbuf_tensor_count(&entry->tensor) * (json_int_t)shmbuf_dtype_size(dtype);
	for (int axis = 0; axis < entry->tensor.rank; axis++)
		failed |= json_array_append_new(shape, json_integer(entry->tensor.shape[axis]));

	json_t *value = json_pack("{s:s, s:o, s:[II]}", "dtype", type_names[dtype], "shape", shape,
				  "data_offsets", begin, *offset);

	if (failed || !value) {
		json_decref(value);
		return fail_alloc();
	}
	errno = 0;
	if (json_object_set_new(header, entry->name, value))
		return errno == ENOMEM ? fail_alloc()
				       : fail(EINVAL, "safetensors needs names in UTF-8");
	return 0;
}

static int too_large(void)
{
	return fail(E2BIG, "the names and metadata are past safetensors' limit of 100 MB");
}

static int fill_header(const struct writer *writer, json_t *header,
		       const struct shmbuf_message *table)
{
	json_int_t offset = 0;

	if (table->meta_size > LARGEST_HEADER)
		return too_large();
	if (table->meta_size &&
	    json_object_set_new(header, METADATA, make_metadata(table->meta, table->meta_size)))
		return fail_alloc();
	for (size_t i = 0; i < table->count; i++) {
		const struct shmbuf_entry *entry = &table->entries[i];
		int err = add_entry(header, entry, written_dtype(writer, &entry->tensor), &offset);

		if (err)
			return fail_within(err, "tensor '%.256s'", entry->name);
	}
	return 0;
}

static int write_text(struct output *output, const char *text)
{
	uint64_t length = strlen(text);
	uint64_t padded = round_up(sizeof(padded) + length, DATA_ALIGNMENT) - sizeof(padded);
	char spaces[DATA_ALIGNMENT];
	int err = padded > LARGEST_HEADER ? too_large() : 0;

	memset(spaces, ' ', sizeof(spaces));
	if (err || (err = output_write(output, &padded, sizeof(padded))) ||
	    (err = output_write(output, text, length)))
		return err;
	return output_write(output, spaces, padded - length);
}

static int write_table(struct writer *writer, const struct shmbuf_message *table)
{
	json_t *header = json_object();
	int err = header ? fill_header(writer, header, table) : fail_alloc();
	char *text = err ? NULL : json_dumps(header, JSON_COMPACT);

	if (!err)
		err = text ? write_text(&writer->output, text) : fail_alloc();
	free(text);
	json_decref(header);
	return err;
}

const struct format safetensors_format = {
	.name = "safetensors",
	.extension = ".safetensors",
	.title = "a safetensors file",
	.holds_several = true,
	.recognise = recognise,
	.read_table = read_table,
	.write_table = write_table,
	.write_run = write_plain_run,
};
