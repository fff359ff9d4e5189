/* Writes what ND4J reads from 1.0.0-beta4 on: C order, plain or as a GZIP record. */
#include "codecs/files/formats/nd4j.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#define EMPTY_BIT 0x8

/* A compressed record gives its size first, so its payload waits in a temporary file. */
struct spill {
	FILE *file;
	gzFile gzip;
};

/* Holds the longest shape record and the header of any record after it. */
struct record_text {
	size_t size;
	char bytes[512];
};

static void add_integer(struct record_text *text, uint64_t value, size_t size)
{
	while (size--)
		text->bytes[text->size++] = (char)(value >> 8 * size);
}

static void add_string(struct record_text *text, const char *string)
{
	add_integer(text, strlen(string), 2);
	memcpy(text->bytes + text->size, string, strlen(string));
	text->size += strlen(string);
}

static void add_record_header(struct record_text *text, uint64_t length, const char *type)
{
	add_string(text, ND4J_CURRENT_MODE);
	add_integer(text, length, 8);
	add_string(text, type);
}

static void add_shape_record(struct record_text *text, const struct shmbuf_tensor *array)
{
	add_record_header(text, 1 + 2 * array->rank + ND4J_TRAILING_WORDS,
			  nd4j_types[SHMBUF_INT64].name);
	add_integer(text, array->rank, 8);
	for (int axis = 0; axis < array->rank; axis++)
		add_integer(text, array->shape[axis], 8);
	for (int axis = 0; axis < array->rank; axis++)
		add_integer(text, array->strides[axis], 8);
	add_integer(text,
		    nd4j_types[array->dtype].bits | (shmbuf_tensor_count(array) ? 0 : EMPTY_BIT),
		    8);
	add_integer(text, 1, 8);
	add_integer(text, 'c', 8);
}

static int spill_failed(void)
{
	return fail_errno("cannot keep the GZIP data in a temporary file");
}

static int open_spill(struct shmbuf_writer *writer)
{
	struct spill *spill = writer->state = calloc(1, sizeof(*spill));

	if (!spill)
		return fail_alloc();
	spill->file = tmpfile();

	int fd = spill->file ? fcntl(fileno(spill->file), F_DUPFD_CLOEXEC, 0) : -1;

	if (fd < 0)
		return spill_failed();
	spill->gzip = gzdopen(fd, "w");
	if (!spill->gzip) {
		close(fd);
		return fail_alloc();
	}
	gzsetparams(spill->gzip, (int)writer->spec.parameter, Z_DEFAULT_STRATEGY);
	return 0;
}

static int write_to_spill(const struct spill *spill, const void *data, size_t size)
{
	return gzwrite(spill->gzip, data, size) == (int)size ? 0 : spill_failed();
}

int nd4j_write_table(struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	const struct shmbuf_tensor *tensor = &table->entries[0].tensor;
	enum shmbuf_dtype dtype = written_dtype(writer, tensor);
	struct record_text shape = { 0 }, header = { 0 };
	struct shmbuf_tensor array;
	int err = tensor_describe(&array, dtype, tensor->rank, tensor->shape);

	if (err)
		return err;
	if (!nd4j_types[dtype].name)
		return fail(EINVAL, "ND4J has no %s; cast to another dtype",
			    shmbuf_dtype_name(dtype));
	add_shape_record(&shape, &array);
	add_record_header(&header, shmbuf_tensor_count(&array), nd4j_types[dtype].name);
	err = output_write(&writer->output, shape.bytes, shape.size);
	if (err)
		return err;
	if (writer->spec.codec == SHMBUF_CODEC_RAW)
		return output_write(&writer->output, header.bytes, header.size);
	err = open_spill(writer);
	return err ? err : write_to_spill(writer->state, header.bytes, header.size);
}

int nd4j_write_run(struct shmbuf_writer *writer, const struct shmbuf_tensor *run)
{
	struct bytes swapped;
	int err = bytes_alloc(&swapped, shmbuf_tensor_nbytes(run));

	if (err)
		return err;
	copy_swapped(swapped.data, run->data, swapped.size, shmbuf_dtype_size(run->dtype));
	err = writer->state ? write_to_spill(writer->state, swapped.data, swapped.size)
			    : output_send(&writer->output, &swapped);
	bytes_release(&swapped);
	return err;
}

static int write_compressed_header(struct shmbuf_writer *writer, uint64_t size)
{
	struct record_text header = { 0 };

	add_record_header(&header, size, ND4J_COMPRESSED);
	add_string(&header, ND4J_GZIP);
	add_integer(&header, size, 8);
	add_integer(&header, writer->count * shmbuf_dtype_size(writer->dtype), 8);
	add_integer(&header, writer->count, 8);
	add_integer(&header, nd4j_types[writer->dtype].ordinal, 4);
	return output_write(&writer->output, header.bytes, header.size);
}

int nd4j_write_end(struct shmbuf_writer *writer)
{
	struct spill *spill = writer->state;
	char chunk[32 * KIB];

	if (!spill)
		return 0;

	int status = gzclose(spill->gzip), fd = fileno(spill->file);
	off_t size = lseek(fd, 0, SEEK_END);

	spill->gzip = NULL;
	if (status != Z_OK || size < 0)
		return spill_failed();

	int err = write_compressed_header(writer, size);

	for (off_t offset = 0, got; offset < size && !err; offset += got) {
		got = pread(fd, chunk, sizeof(chunk), offset);
		err = got > 0 ? output_write(&writer->output, chunk, got) : spill_failed();
	}
	return err;
}

void nd4j_release_writer(struct shmbuf_writer *writer)
{
	struct spill *spill = writer->state;

	if (spill->gzip)
		gzclose(spill->gzip);
	if (spill->file)
		fclose(spill->file);
	free(spill);
}
