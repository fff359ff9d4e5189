/* Reads ND4J's arrays, in all three generations of header. */
#include "codecs/files/formats/nd4j.h"

#include "codecs/files/reader.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/codec.h>

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#define TEXT_CAPACITY 32
#define ND4J_MAX_RANK 32
#define MAX_SHAPE_WORDS (1 + 2 * ND4J_MAX_RANK + ND4J_TRAILING_WORDS)
#define GZIP_WINDOW_BITS (15 + 16)
#define DEFLATE_MAX_RATIO 1032

const struct nd4j_type nd4j_types[SHMBUF_DTYPE_END] = {
	[SHMBUF_FLOAT64] = { "DOUBLE", 0, 0x4000 },   [SHMBUF_FLOAT32] = { "FLOAT", 1, 0x2000 },
	[SHMBUF_FLOAT16] = { "HALF", 2, 0x1000 },     [SHMBUF_INT64] = { "LONG", 3, 0x40000 },
	[SHMBUF_INT32] = { "INT", 4, 0x20000 },	      [SHMBUF_INT16] = { "SHORT", 5, 0x10000 },
	[SHMBUF_UINT8] = { "UBYTE", 6, 0x808000 },    [SHMBUF_INT8] = { "BYTE", 7, 0x8000 },
	[SHMBUF_BOOL] = { "BOOL", 8, 0x80000 },	      [SHMBUF_BFLOAT16] = { "BFLOAT16", 11, 0x800 },
	[SHMBUF_UINT16] = { "UINT16", 12, 0x810000 }, [SHMBUF_UINT32] = { "UINT32", 13, 0x820000 },
	[SHMBUF_UINT64] = { "UINT64", 14, 0x840000 },
};

/* The mode tells the generation, and so the width of the length. */
static const struct mode {
	const char *name;
	size_t length_size;
} modes[] = {
	{ "JAVACPP", 4 },	  { "HEAP", 4 }, { "DIRECT", 4 }, { "LONG_SHAPE", 8 },
	{ ND4J_CURRENT_MODE, 8 },
};

struct record {
	char mode[TEXT_CAPACITY];
	char type[TEXT_CAPACITY];
	int64_t length;
};

struct nd4j_reader {
	struct shmbuf_reader *reader;
	int64_t words[MAX_SHAPE_WORDS];
	struct shmbuf_tensor array; /* as the shape record has it; the dtype comes later */
	struct extent extent;

	/* A GZIP payload holds a whole record, which is read through this. */
	bool inflating;
	z_stream gzip;
	uint64_t deflated_left;
	unsigned char deflated[64 * KIB];
};

static bool recognise(const unsigned char signature[SIGNATURE_SIZE])
{
	for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
		size_t length = strlen(modes[i].name);

		if (!signature[0] && signature[1] == length &&
		    !memcmp(signature + 2, modes[i].name, MIN(length, SIGNATURE_SIZE - 2)))
			return true;
	}
	return false;
}

/* Inflate until the output is full or the member ends. Returns zlib's status through `status`. */
static int inflate_more(struct nd4j_reader *nd4j, int *status)
{
	z_stream *gzip = &nd4j->gzip;

	for (*status = Z_OK; gzip->avail_out && *status == Z_OK;) {
		if (!gzip->avail_in && nd4j->deflated_left) {
			gzip->next_in = nd4j->deflated;
			gzip->avail_in = MIN(sizeof(nd4j->deflated), nd4j->deflated_left);
			nd4j->deflated_left -= gzip->avail_in;

			int err = input_read(&nd4j->reader->input, gzip->next_in, gzip->avail_in);

			if (err)
				return err;
		}
		*status = inflate(gzip, Z_NO_FLUSH);
	}
	if (*status == Z_OK || *status == Z_STREAM_END)
		return 0;
	if (*status == Z_MEM_ERROR)
		return fail_alloc();
	return fail(EBADMSG, "its GZIP data is damaged: %s", gzip->msg ? gzip->msg : "it is cut");
}

static int read_bytes(struct nd4j_reader *nd4j, void *data, uint64_t size)
{
	if (!nd4j->inflating)
		return input_read(&nd4j->reader->input, data, size);
	for (nd4j->gzip.next_out = data; size;) {
		int status;

		size -= nd4j->gzip.avail_out = MIN(size, GIB);

		int err = inflate_more(nd4j, &status);

		if (err)
			return err;
		if (nd4j->gzip.avail_out)
			return fail(EBADMSG, "its GZIP data ends before its elements do");
	}
	return 0;
}

/* The member's checksum comes at its end. */
static int check_gzip_ends(struct nd4j_reader *nd4j)
{
	unsigned char extra;
	int status;

	nd4j->gzip.next_out = &extra;
	nd4j->gzip.avail_out = 1;

	int err = inflate_more(nd4j, &status);

	if (!err && (!nd4j->gzip.avail_out || nd4j->gzip.avail_in || nd4j->deflated_left))
		err = fail(EBADMSG, "its GZIP data goes on after its elements");
	nd4j->gzip.next_out = NULL;
	return err;
}

static int take_inflated(struct shmbuf_reader *reader, uint64_t size, struct bytes *out)
{
	int err = bytes_alloc(out, size);

	if (!err)
		err = read_bytes(reader->state, out->data, size);
	return err || reader->taken + size < reader->extent.size ? err
								 : check_gzip_ends(reader->state);
}

static int read_integer(struct nd4j_reader *nd4j, size_t size, int64_t *out)
{
	uint64_t word = 0;
	int err = read_bytes(nd4j, &word, size);

	*out = (int64_t)__builtin_bswap64(word) >> (64 - 8 * size);
	return err;
}

static int malformed(const char *what)
{
	return fail(EBADMSG, "its ND4J %s is malformed", what);
}

static int read_text(struct nd4j_reader *nd4j, char text[TEXT_CAPACITY])
{
	int64_t length;
	int err = read_integer(nd4j, 2, &length);

	if (err)
		return err;
	if (length < 0 || length >= TEXT_CAPACITY)
		return malformed("record");
	memset(text, 0, TEXT_CAPACITY);
	err = read_bytes(nd4j, text, length);
	if (!err && strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") != (size_t)length)
		return malformed("record");
	return err;
}

static int read_record_header(struct nd4j_reader *nd4j, struct record *record)
{
	const struct mode *mode = modes;
	int err = read_text(nd4j, record->mode);

	if (err)
		return err;
	while (strcmp(mode->name, record->mode) != 0)
		if (++mode == modes + ARRAY_SIZE(modes))
			return malformed("record");
	err = read_integer(nd4j, mode->length_size, &record->length);
	if (err)
		return err;
	return record->length < 0 ? malformed("record") : read_text(nd4j, record->type);
}

static int parse_type(const char *name, enum shmbuf_dtype *out)
{
	for (*out = SHMBUF_BOOL; *out < SHMBUF_DTYPE_END; ++*out)
		if (nd4j_types[*out].name && !strcmp(nd4j_types[*out].name, name))
			return 0;
	return fail(EBADMSG, "its ND4J type %s is not supported", name);
}

static int read_shape(struct nd4j_reader *nd4j)
{
	const int64_t *words = nd4j->words;
	enum shmbuf_dtype type;
	struct record record;
	int err = read_record_header(nd4j, &record);

	if (err)
		return err;
	if (parse_type(record.type, &type) || (type != SHMBUF_INT32 && type != SHMBUF_INT64) ||
	    record.length > MAX_SHAPE_WORDS)
		return malformed("shape");
	for (int64_t i = 0; i < record.length && !err; i++)
		err = read_integer(nd4j, shmbuf_dtype_size(type), &nd4j->words[i]);
	if (err)
		return err;

	int64_t rank = words[0];

	if (rank < 0 || rank > ND4J_MAX_RANK || record.length < 1 + 2 * rank + ND4J_TRAILING_WORDS)
		return malformed("shape");
	err = tensor_describe(&nd4j->array, SHMBUF_FLOAT64, (int)rank, words + 1);
	if (err)
		return rank > SHMBUF_MAX_RANK ? err : -EBADMSG;
	/* The stride of an axis with one element is arbitrary. */
	for (int axis = 0; axis < rank; axis++)
		nd4j->array.strides[axis] = words[1 + axis] > 1 ? words[1 + rank + axis] : 0;
	return 0;
}

/* The order letter may be wrong for a permuted array, so only the strides count. */
static int check_layout(const struct shmbuf_tensor *array, int64_t length)
{
	int64_t last = 0, reach;

	if (length != shmbuf_tensor_count(array))
		return fail(EBADMSG, "it has %" PRId64 " elements for the shape %s", length,
			    format_shape(array).text);
	for (int axis = 0; axis < array->rank && length; axis++)
		if (array->strides[axis] < 0 ||
		    __builtin_mul_overflow(array->strides[axis], array->shape[axis] - 1, &reach) ||
		    __builtin_add_overflow(last, reach, &last) || last >= length)
			return fail(EBADMSG, "its strides reach outside its elements");
	return 0;
}

/* Up to 1.0.0-beta6, a threshold or bitmap message kept the shape of the array that it encodes. */
static bool is_wrapped_message(struct nd4j_reader *nd4j, int64_t length)
{
	int64_t count = shmbuf_tensor_count(&nd4j->array);
	struct input *input = &nd4j->reader->input;
	uint32_t words[4];

	if (nd4j->inflating || nd4j->array.dtype != SHMBUF_INT32 || length == count ||
	    length < (int64_t)ARRAY_SIZE(words) || input_peek(input, sizeof(words)) ||
	    input->available < sizeof(words))
		return false;
	memcpy(words, input->next, sizeof(words));
	return __builtin_bswap32(words[1]) == count && __builtin_bswap32(words[3]) <= 1;
}

static int describe_plain(struct nd4j_reader *nd4j, const struct record *record)
{
	enum shmbuf_dtype dtype;
	int err = parse_type(record->type, &dtype);

	if (err)
		return err;
	nd4j->array.dtype = nd4j->extent.dtype = dtype;
	nd4j->extent.big_endian = true;
	if (is_wrapped_message(nd4j, record->length) &&
	    tensor_describe(&nd4j->array, dtype, 1, &record->length))
		return -EBADMSG;
	return check_layout(&nd4j->array, record->length);
}

/* A sign, three bits of exponent with a bias of 3, and four of fraction. */
static float float8_value(unsigned code)
{
	int exponent = (int)(code >> 4 & 7), fraction = (int)(code & 15);
	float magnitude = exponent == 7 ? (fraction ? NAN : INFINITY)
			  : exponent	? ldexpf((float)(16 + fraction), exponent - 7)
					: ldexpf((float)fraction, -6);

	return code & 0x80 ? -magnitude : magnitude;
}

static int expand_float8(struct shmbuf_tensor *part, enum shmbuf_dtype dtype)
{
	struct shmbuf_tensor expanded;
	float values[256];
	int err = shmbuf_tensor_alloc(&expanded, NULL, SHMBUF_FLOAT32, 1, part->shape);

	(void)dtype;
	if (err)
		return err;
	for (unsigned code = 0; code < ARRAY_SIZE(values); code++)
		values[code] = float8_value(code);

	const uint8_t *restrict from = part->data;
	float *restrict to = expanded.data;

	for (int64_t i = 0; i < expanded.shape[0]; i++)
		to[i] = values[from[i]];
	shmbuf_tensor_release(part);
	*part = expanded;
	return 0;
}

static int expand_threshold(struct shmbuf_tensor *part, enum shmbuf_dtype dtype)
{
	struct shmbuf_tensor imported;
	int err = shmbuf_nd4j_import(&imported, part->data, part->encoded_size, dtype, NULL);

	if (err)
		return err == -EINVAL ? -EBADMSG : err;
	err = imported.shape[0] == part->shape[0] ? 0 : malformed("threshold message");
	shmbuf_tensor_release(part);
	*part = imported;
	return err;
}

/* These payloads are little-endian. The integers are not scaled. */
static const struct algorithm {
	const char *name;
	bool lossy;
	enum shmbuf_dtype stored; /* none for the array's own */
	uint8_t codec;
	int (*expand)(struct shmbuf_tensor *part, enum shmbuf_dtype dtype);
} algorithms[] = {
	{ "NOOP" },
	{ ND4J_GZIP },
	{ "FLOAT16", true, SHMBUF_FLOAT16 },
	{ "FLOAT8", true, SHMBUF_UINT8, .expand = expand_float8 },
	{ "INT8", true, SHMBUF_INT8 },
	{ "UINT8", true, SHMBUF_UINT8 },
	{ "INT16", true, SHMBUF_INT16 },
	{ "THRESHOLD", true, .codec = SHMBUF_CODEC_THRESHOLD, .expand = expand_threshold },
};

static int open_gzip(struct nd4j_reader *nd4j, uint64_t payload_size)
{
	struct record inner;

	if (inflateInit2(&nd4j->gzip, GZIP_WINDOW_BITS) != Z_OK)
		return fail_alloc();
	nd4j->inflating = true;
	nd4j->deflated_left = payload_size;
	nd4j->extent.take = take_inflated;

	int err = read_record_header(nd4j, &inner);

	if (!err)
		err = describe_plain(nd4j, &inner);
	if (err)
		return err;
	if (inner.length * shmbuf_dtype_size(nd4j->array.dtype) / DEFLATE_MAX_RATIO > payload_size)
		return fail(EBADMSG, "its GZIP data is too short for its shape");
	return 0;
}

/* Before 1.0.0-beta4 the type was not stored, and only floats were compressed. */
static int read_original_type(struct nd4j_reader *nd4j, const struct record *record,
			      int64_t element_size)
{
	bool stored = !strcmp(record->mode, ND4J_CURRENT_MODE);
	int64_t ordinal = element_size == 8 ? 0 : element_size == 2 ? 2 : 1;
	int err = stored ? read_integer(nd4j, 4, &ordinal) : 0;

	for (int dtype = SHMBUF_BOOL; dtype < SHMBUF_DTYPE_END && !err; dtype++) {
		if (nd4j_types[dtype].name && nd4j_types[dtype].ordinal == ordinal) {
			nd4j->array.dtype = dtype;
			return 0;
		}
	}
	return err ? err : malformed("compressed record");
}

static int describe_compressed(struct nd4j_reader *nd4j, const struct record *record)
{
	const struct algorithm *algorithm = algorithms;
	struct extent *extent = &nd4j->extent;
	int64_t sizes[3]; /* the payload's bytes, the original's, and its elements */
	char name[TEXT_CAPACITY];
	int err = read_text(nd4j, name);

	for (size_t i = 0; i < ARRAY_SIZE(sizes) && !err; i++)
		err = read_integer(nd4j, 8, &sizes[i]);
	if (err)
		return err;

	int64_t size = sizes[0], count = sizes[2];

	err = check_layout(&nd4j->array, count);
	if (!err)
		err = read_original_type(nd4j, record, sizes[1] / MAX(count, 1));
	if (err)
		return err;
	if (size != record->length)
		return malformed("compressed record");
	while (strcmp(algorithm->name, name) != 0)
		if (++algorithm == algorithms + ARRAY_SIZE(algorithms))
			return fail(EBADMSG, "its ND4J compression %s is not supported", name);
	*extent =
		(struct extent){ .dtype = algorithm->stored ? algorithm->stored : nd4j->array.dtype,
				 .codec = algorithm->codec,
				 .scheme = algorithm->name,
				 .lossy = algorithm->lossy,
				 .stored_size = size,
				 .expand = algorithm->expand };

	struct input *input = &nd4j->reader->input;

	err = input_expect(input, size);
	if (err)
		return err;
	extent->end = input->position + size;
	if (!strcmp(name, ND4J_GZIP))
		return open_gzip(nd4j, size);
	if (!extent->codec && (uint64_t)size != count * shmbuf_dtype_size(extent->dtype))
		return malformed("compressed record");
	return 0;
}

static int read_table(struct shmbuf_reader *reader)
{
	struct nd4j_reader *nd4j = reader->state = calloc(1, sizeof(*nd4j));
	struct record record;

	if (!nd4j)
		return fail_alloc();
	nd4j->reader = reader;

	int err = read_shape(nd4j);

	if (!err)
		err = read_record_header(nd4j, &record);
	if (err)
		return err;
	err = strcmp(record.type, ND4J_COMPRESSED) != 0 ? describe_plain(nd4j, &record)
							: describe_compressed(nd4j, &record);
	if (err)
		return err;
	return reader_add(reader, SHMBUF_UNNAMED, nd4j->array.dtype, nd4j->array.rank,
			  nd4j->array.shape);
}

static int read_extent(struct shmbuf_reader *reader, struct extent *extent)
{
	const struct nd4j_reader *nd4j = reader->state;

	*extent = nd4j->extent;
	extent->count = shmbuf_tensor_count(&nd4j->array);
	extent->size = extent->codec ? extent->stored_size
				     : extent->count * shmbuf_dtype_size(extent->dtype);
	extent->strides = nd4j->array.strides;
	return 0;
}

static void release_reader(struct shmbuf_reader *reader)
{
	struct nd4j_reader *nd4j = reader->state;

	if (nd4j->inflating)
		inflateEnd(&nd4j->gzip);
}

const struct format nd4j_format = {
	.id = SHMBUF_FORMAT_ND4J,
	.name = "nd4j",
	.extension = ".bin",
	.title = "an ND4J file",
	.own_codec = SHMBUF_CODEC_GZIP,
	.recognise = recognise,
	.read_table = read_table,
	.read_extent = read_extent,
	.release_reader = release_reader,
	.write_table = nd4j_write_table,
	.write_run = nd4j_write_run,
	.write_end = nd4j_write_end,
	.release_writer = nd4j_release_writer,
};
