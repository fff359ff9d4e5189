/* NumPy's .npy: a Python dictionary literal of dtype, order and shape, then the elements. */
#include "codecs/files/reader.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_SIZE 6
#define LARGEST_HEADER MIB
#define DATA_ALIGNMENT 64
#define NUMPY_MAX_RANK 64

static const char *const type_codes[SHMBUF_DTYPE_END] = {
	[SHMBUF_BOOL] = "b1",	   [SHMBUF_INT8] = "i1",	[SHMBUF_INT16] = "i2",
	[SHMBUF_INT32] = "i4",	   [SHMBUF_INT64] = "i8",	[SHMBUF_UINT8] = "u1",
	[SHMBUF_UINT16] = "u2",	   [SHMBUF_UINT32] = "u4",	[SHMBUF_UINT64] = "u8",
	[SHMBUF_FLOAT16] = "f2",   [SHMBUF_FLOAT32] = "f4",	[SHMBUF_FLOAT64] = "f8",
	[SHMBUF_COMPLEX64] = "c8", [SHMBUF_COMPLEX128] = "c16",
};

struct npy_header {
	char descr[32];
	bool fortran_order;
	size_t rank;
	int64_t shape[NUMPY_MAX_RANK];
	int64_t strides[SHMBUF_MAX_RANK];
};

static bool recognise(const unsigned char signature[SIGNATURE_SIZE])
{
	return !memcmp(signature, MAGIC, MAGIC_SIZE);
}

static bool accept_token(const char **at, const char *token)
{
	*at += strspn(*at, " \t\r\n");
	if (strncmp(*at, token, strlen(token)) != 0)
		return false;
	*at += strlen(token);
	return true;
}

static bool parse_string(const char **at, char *out, size_t capacity)
{
	if (!accept_token(at, "'") && !accept_token(at, "\""))
		return false;

	const char *end = strchr(*at, (*at)[-1]);

	if (!end || (size_t)(end - *at) >= capacity)
		return false;
	*(char *)mempcpy(out, *at, end - *at) = '\0';
	*at = end + 1;
	return true;
}

static bool parse_shape(const char **at, struct npy_header *header)
{
	if (!accept_token(at, "("))
		return false;
	for (header->rank = 0; !accept_token(at, ")");) {
		char *end;

		if (header->rank == NUMPY_MAX_RANK || !isdigit((unsigned char)**at))
			return false;
		header->shape[header->rank++] = strtoll(*at, &end, 10);
		*at = end + (*end == 'L'); /* Python 2 wrote long integers so */
		if (!accept_token(at, ","))
			return accept_token(at, ")");
	}
	return true;
}

enum key {
	KEY_DESCR = 1,
	KEY_ORDER = 2,
	KEY_SHAPE = 4,
};

/* Returns the key, or 0. */
static unsigned parse_item(const char **at, struct npy_header *header)
{
	char key[16];

	if (!parse_string(at, key, sizeof(key)) || !accept_token(at, ":"))
		return 0;
	if (!strcmp(key, "descr"))
		return parse_string(at, header->descr, sizeof(header->descr)) ? KEY_DESCR : 0;
	if (!strcmp(key, "shape"))
		return parse_shape(at, header) ? KEY_SHAPE : 0;
	if (strcmp(key, "fortran_order") != 0)
		return 0;
	header->fortran_order = accept_token(at, "True");
	return header->fortran_order || accept_token(at, "False") ? KEY_ORDER : 0;
}

static int parse_header(const char *at, struct npy_header *header)
{
	bool good = accept_token(&at, "{");
	unsigned seen = 0;

	while (good && !accept_token(&at, "}")) {
		unsigned key = parse_item(&at, header);

		if (!key && *at == '[')
			return fail(EBADMSG, "it holds records with named fields, not a tensor");
		good = key && (accept_token(&at, ",") || *at == '}');
		seen |= key;
	}
	if (!good || seen != (KEY_DESCR | KEY_ORDER | KEY_SHAPE))
		return fail(EBADMSG, "its .npy header is malformed");
	return 0;
}

static int parse_dtype(const char *descr, enum shmbuf_dtype *out)
{
	const char *code = descr + strspn(descr, "<>|=");

	for (*out = SHMBUF_BOOL; *out < SHMBUF_DTYPE_END; ++*out)
		if (type_codes[*out] && !strcmp(code, type_codes[*out]))
			return 0;
	if (*code == 'O')
		return fail(EBADMSG, "it holds a pickle of Python objects, not a tensor");
	if (*code == 'V')
		return fail(EBADMSG,
			    "its dtype '%s' is plain bytes, which is all that NumPy keeps of "
			    "bfloat16 and float8; save those as safetensors",
			    descr);
	return fail(EBADMSG, "its dtype '%s' is not supported", descr);
}

static int read_header(struct reader *reader, struct npy_header *header)
{
	unsigned char start[MAGIC_SIZE + 2];
	uint32_t size = 0;
	char *text;
	int err = input_read(&reader->input, start, sizeof(start));

	if (err)
		return err;

	unsigned major = start[MAGIC_SIZE], minor = start[MAGIC_SIZE + 1];

	if (major < 1 || major > 3 || minor)
		return fail(EBADMSG, "it is of .npy version %u.%u; 1.0 to 3.0 are known", major,
			    minor);
	if ((err = input_read(&reader->input, &size, major == 1 ? 2 : 4)))
		return err;
	if (size > LARGEST_HEADER)
		return fail(EBADMSG, "its .npy header claims %s, past the limit of %s",
			    format_size(size).text, format_size(LARGEST_HEADER).text);
	if ((err = reader_read_text(reader, size, &text)))
		return err;
	err = parse_header(text, header);
	free(text);
	return err;
}

static int read_table(struct reader *reader)
{
	struct npy_header *header = reader->state = calloc(1, sizeof(*header));
	enum shmbuf_dtype dtype;
	int err;

	if (!header)
		return fail_alloc();
	if ((err = read_header(reader, header)) || (err = parse_dtype(header->descr, &dtype)))
		return err;
	return reader_add(reader, SHMBUF_UNNAMED, dtype, header->rank, header->shape);
}

static int read_head(struct reader *reader, struct extent *extent)
{
	struct npy_header *header = reader->state;

	extent->big_endian = header->descr[0] == '>';
	if (header->fortran_order) {
		for (size_t axis = 0; axis < header->rank; axis++)
			header->strides[axis] =
				axis ? header->strides[axis - 1] * header->shape[axis - 1] : 1;
		extent->strides = header->strides;
	}
	return 0;
}

static int write_table(struct writer *writer, const struct shmbuf_message *table)
{
	const struct shmbuf_tensor *tensor = &table->entries[0].tensor;
	enum shmbuf_dtype dtype = written_dtype(writer, tensor);
	char header[sizeof(struct shape_text) + 4 * DATA_ALIGNMENT] = MAGIC "\1";
	size_t size = SIGNATURE_SIZE;

	if (!type_codes[dtype])
		return fail(EINVAL, "NumPy has no %s; cast to float32, or use .safetensors",
			    shmbuf_dtype_name(dtype));
	size += snprintf(header + size, sizeof(header) - size,
			 "{'descr': '%c%s', 'fortran_order': False, 'shape': %s, }",
			 shmbuf_dtype_size(dtype) == 1 ? '|' : '<', type_codes[dtype],
			 format_shape(tensor).text);
	while ((size + 1) % DATA_ALIGNMENT)
		header[size++] = ' ';
	header[size++] = '\n';
	memcpy(header + MAGIC_SIZE + 2, &(uint16_t){ size - SIGNATURE_SIZE }, sizeof(uint16_t));
	return output_write(&writer->output, header, size);
}

const struct format npy_format = {
	.name = "npy",
	.extension = ".npy",
	.title = "a .npy file",
	.rewritten_in_place = true,
	.recognise = recognise,
	.read_table = read_table,
	.read_head = read_head,
	.write_table = write_table,
	.write_run = write_plain_run,
};
