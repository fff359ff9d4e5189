/* NumPy's .npy: a Python dictionary literal of dtype, order and shape, then the elements. */
#include "codecs/files/reader.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/view.h>

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC_SIZE 6
#define LARGEST_HEADER MIB
#define DATA_ALIGNMENT 64
#define NUMPY_MAX_RANK 64

/* The code that NumPy writes, then the other spellings that numpy.dtype() takes on 64-bit Linux. */
static const struct {
	const char *code, *aliases;
} types[SHMBUF_DTYPE_END] = {
	[SHMBUF_BOOL] = { "b1", " ? bool_ " },
	[SHMBUF_INT8] = { "i1", " b byte " },
	[SHMBUF_INT16] = { "i2", " h short " },
	[SHMBUF_INT32] = { "i4", " i intc " },
	[SHMBUF_INT64] = { "i8", " l q n p int int_ intp long longlong " },
	[SHMBUF_UINT8] = { "u1", " B ubyte " },
	[SHMBUF_UINT16] = { "u2", " H ushort " },
	[SHMBUF_UINT32] = { "u4", " I uintc " },
	[SHMBUF_UINT64] = { "u8", " L Q N P uint uintp ulong ulonglong " },
	[SHMBUF_FLOAT16] = { "f2", " e half " },
	[SHMBUF_FLOAT32] = { "f4", " f single " },
	[SHMBUF_FLOAT64] = { "f8", " d float double " },
	[SHMBUF_LONGDOUBLE] = { "f16", " g float128 " },
	[SHMBUF_COMPLEX64] = { "c8", " F csingle " },
	[SHMBUF_COMPLEX128] = { "c16", " D complex cdouble " },
	[SHMBUF_CLONGDOUBLE] = { "c32", " G complex256 " },
};

struct npy_shape {
	size_t rank;
	int64_t sizes[NUMPY_MAX_RANK];
};

struct npy_header {
	char descr[48];
	bool records;  /* the descr is a list of fields */
	bool subarray; /* each element is an array of several */
	bool big_endian;
	bool fortran_order;
	struct npy_shape shape;
	int64_t strides[SHMBUF_MAX_RANK];
};

static bool recognise(const unsigned char signature[SIGNATURE_SIZE])
{
	return !memcmp(signature, NPY_MAGIC, MAGIC_SIZE);
}

/* Skips white space and comments first. */
static bool accept_token(const char **at, const char *token)
{
	for (*at += strspn(*at, " \t\f\r\n\\"); **at == '#'; *at += strspn(*at, " \t\f\r\n\\"))
		*at += strcspn(*at, "\r\n");
	if (strncmp(*at, token, strlen(token)) != 0)
		return false;
	*at += strlen(token);
	return true;
}

/* Python joins adjacent literals. Triple quotes read as three of them, of which two are empty. */
static bool parse_string(const char **at, char *out, size_t capacity)
{
	for (size_t length = 0; accept_token(at, "");) {
		const char *quote = *at + (**at && strchr("uUrR", **at));
		const char *end =
			*quote == '\'' || *quote == '"' ? strchr(quote + 1, *quote) : NULL;

		if (!end || length + (end - quote) > capacity)
			return !end && length;
		*(char *)mempcpy(out + length, quote + 1, end - quote - 1) = '\0';
		length += end - quote - 1;
		*at = end + 1;
	}
	return false;
}

static bool parse_size(const char **at, struct npy_shape *shape)
{
	char *end;

	accept_token(at, "+");
	if (shape->rank == NUMPY_MAX_RANK || !isdigit((unsigned char)**at))
		return false;
	shape->sizes[shape->rank++] = strtoll(*at, &end, strncasecmp(*at, "0x", 2) ? 10 : 16);
	*at = end;
	accept_token(at, "L"); /* Python 2 wrote long integers so */
	return true;
}

static bool parse_tuple(const char **at, struct npy_shape *shape)
{
	if (!accept_token(at, "("))
		return false;
	for (shape->rank = 0; !accept_token(at, ")");) {
		if (!parse_size(at, shape))
			return false;
		if (!accept_token(at, ","))
			return accept_token(at, ")");
	}
	return true;
}

/* NumPy reads an element that is an array, such as '(1,)f4', only if that holds one number. */
static bool parse_subarray(const char **at, struct npy_header *header)
{
	struct npy_shape shape = { 0 };
	bool good = parse_tuple(at, &shape) || parse_size(at, &shape);

	for (size_t axis = 0; axis < shape.rank; axis++)
		header->subarray |= shape.sizes[axis] != 1;
	return good;
}

static bool parse_descr(const char **at, struct npy_header *header)
{
	bool tuple = accept_token(at, "(");

	header->records = accept_token(at, "[");
	if (header->records || !parse_string(at, header->descr, sizeof(header->descr)))
		return false;
	if (tuple && accept_token(at, ",") && !parse_subarray(at, header))
		return false;
	return !tuple || accept_token(at, ")");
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
		return parse_descr(at, header) ? KEY_DESCR : 0;
	if (!strcmp(key, "shape"))
		return parse_tuple(at, &header->shape) ? KEY_SHAPE : 0;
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

		good = key && (accept_token(&at, ",") || *at == '}');
		seen |= key;
	}
	if (header->records || (strchr(header->descr, ',') && !strchr(header->descr, '(')))
		return fail(EBADMSG,
			    "it holds a structured array, with named fields, not a tensor");
	if (!good || seen != (KEY_DESCR | KEY_ORDER | KEY_SHAPE))
		return fail(EBADMSG, "its .npy header is malformed");
	return 0;
}

static int refuse_dtype(const char *descr, const char *code)
{
	const char *what = "is not supported";

	if (*code == 'O' || !strncmp(code, "object", 6))
		what = "is a pickle of Python objects, not a tensor";
	else if (*code == 'V' || !strcmp(code, "void"))
		what = "is plain bytes, which is all that NumPy keeps of bfloat16 and float8; save "
		       "those as safetensors";
	else if ((*code && strchr("SUaT", *code)) || strstr("bytes_ str_ unicode c", code))
		what = "is strings, not numbers";
	else if (*code == 'M' || *code == 'm' || strstr(code, "time"))
		what = "is dates or durations, not numbers; save a view of it as int64";
	return fail(EBADMSG, "its dtype '%s' %s", descr, what);
}

/* A descr is a byte order, a subarray's shape, the byte order again and a type; all but that
 * optional. */
static int parse_dtype(struct npy_header *header, enum shmbuf_dtype *out)
{
	const char *code = header->descr + strspn(header->descr, "<>|=");
	char word[sizeof(header->descr) + 2], sized[24], *end;

	parse_subarray(&code, header);
	code += strspn(code, "<>|=");
	header->big_endian = memchr(header->descr, '>', code - header->descr);
	if (!*code || header->subarray)
		return refuse_dtype(header->descr, "?");

	long size = strtol(code + 1, &end, 10);

	snprintf(sized, sizeof(sized), "%c%ld", *code, *end ? 0 : size);
	snprintf(word, sizeof(word), " %s ", code);
	for (*out = SHMBUF_BOOL; *out < SHMBUF_DTYPE_END; ++*out)
		if (types[*out].code &&
		    (!strcmp(sized, types[*out].code) || !strcmp(code, shmbuf_dtype_name(*out)) ||
		     (!strchr(code, ' ') && strstr(types[*out].aliases, word))))
			return 0;
	return refuse_dtype(header->descr, code);
}

static int read_header(struct shmbuf_reader *reader, struct npy_header *header)
{
	unsigned char start[MAGIC_SIZE + 2];
	uint32_t size = 0;
	char *text = NULL;
	int err = input_read(&reader->input, start, sizeof(start));

	if (err)
		return err;

	unsigned major = start[MAGIC_SIZE], minor = start[MAGIC_SIZE + 1];

	if (major < 1 || major > 3 || minor)
		return fail(EBADMSG, "it is of .npy version %u.%u; 1.0 to 3.0 are known", major,
			    minor);
	err = input_read(&reader->input, &size, major == 1 ? 2 : 4);
	if (err)
		return err;
	if (size > LARGEST_HEADER)
		return fail(EBADMSG, "its .npy header claims %s, past the limit of %s",
			    format_size(size).text, format_size(LARGEST_HEADER).text);
	err = reader_read_text(reader, size, &text);
	if (!err)
		err = parse_header(text, header);
	free(text);
	return err;
}

static int read_table(struct shmbuf_reader *reader)
{
	struct npy_header *header = reader->state = calloc(1, sizeof(*header));
	enum shmbuf_dtype dtype;

	if (!header)
		return fail_alloc();

	int err = read_header(reader, header);

	if (!err)
		err = parse_dtype(header, &dtype);
	if (err)
		return err;
	return reader_add(reader, SHMBUF_UNNAMED, dtype, header->shape.rank, header->shape.sizes);
}

static int read_extent(struct shmbuf_reader *reader, struct extent *extent)
{
	struct npy_header *header = reader->state;
	int64_t stride = 1;

	for (size_t axis = 0; axis < header->shape.rank; stride *= header->shape.sizes[axis++])
		header->strides[axis] = stride;
	extent->strides = header->fortran_order ? header->strides : NULL;
	extent->big_endian = header->big_endian;
	return 0;
}

static int write_table(struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	const struct shmbuf_tensor *tensor = &table->entries[0].tensor;
	enum shmbuf_dtype dtype = written_dtype(writer, tensor);
	char header[sizeof(struct shape_text) + 4 * DATA_ALIGNMENT] = NPY_MAGIC "\1";
	size_t size = SIGNATURE_SIZE;

	if (!types[dtype].code)
		return fail(EINVAL, "NumPy has no %s; %s", shmbuf_dtype_name(dtype),
			    shmbuf_dtype_is_computable(dtype)
				    ? "cast to float32, or use .safetensors"
				    : "use .shmbuf");
	/* As NumPy does, this spares a Fortran array the transposition. */
	writer->reversed = !shmbuf_tensor_is_contiguous(tensor) &&
			   shmbuf_tensor_has_order(tensor, SHMBUF_FORTRAN_ORDER);
	size += snprintf(header + size, sizeof(header) - size,
			 "{'descr': '%c%s', 'fortran_order': %s, 'shape': %s, }",
			 shmbuf_dtype_size(dtype) == 1 ? '|' : '<', types[dtype].code,
			 writer->reversed ? "True" : "False", format_shape(tensor).text);
	while ((size + 1) % DATA_ALIGNMENT)
		header[size++] = ' ';
	header[size++] = '\n';
	memcpy(header + MAGIC_SIZE + 2, &(uint16_t){ size - SIGNATURE_SIZE }, sizeof(uint16_t));
	return output_write(&writer->output, header, size);
}

const struct format npy_format = {
	.id = SHMBUF_FORMAT_NPY,
	.name = "npy",
	.extension = ".npy",
	.title = "a .npy file",
	.allows_trailer = true,
	.recognise = recognise,
	.read_table = read_table,
	.read_extent = read_extent,
	.write_table = write_table,
	.write_run = write_plain_run,
};
