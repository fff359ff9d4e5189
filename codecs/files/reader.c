#include "codecs/files/reader.h"

#include "codecs/files/run.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

int reader_open(struct reader *reader, struct shmbuf_file_end from, double timeout)
{
	*reader = (struct reader){ .name = file_end_name(from), .owned_fd = -1 };
	if (!reader->name)
		return fail_alloc();
	if (from.path) {
		if ((from.fd = transfer_open_path(from.path, false, timeout)) < 0)
			return from.fd;
		reader->owned_fd = from.fd;
	}
	return input_open(&reader->input, from.fd, reader->name, timeout);
}

int reader_open_named(struct reader *reader, int fd, const char *name)
{
	*reader = (struct reader){ .name = strdup(name), .owned_fd = -1 };
	return reader->name ? input_open(&reader->input, fd, reader->name, SHMBUF_FOREVER)
			    : fail_alloc();
}

static void forget_message(struct reader *reader)
{
	if (reader->state && reader->format->release_reader)
		reader->format->release_reader(reader);
	free(reader->state);
	reader->state = NULL;
	shmbuf_message_release(&reader->table);
}

void reader_close(struct reader *reader)
{
	input_close(&reader->input);
	forget_message(reader);
	fd_close(reader->owned_fd);
	free(reader->name);
}

int reader_blame(const struct reader *reader, size_t index, int err)
{
	/* A failed system call or wait has named the input already. */
	if (err != -EBADMSG && err != -E2BIG && err != -EINVAL && err != -ENOMEM)
		return err;
	if (index < reader->table.count && reader->format->holds_several)
		error_prefix("tensor '%.256s'", reader->table.entries[index].name);
	return fail_within(err, "%s", reader->name);
}

int reader_add(struct reader *reader, const char *name, enum shmbuf_dtype dtype, size_t rank,
	       const int64_t *shape)
{
	struct shmbuf_tensor tensor;
	int err = tensor_describe(&tensor, dtype, (int)MIN(rank, INT_MAX), shape);

	if (err)
		return rank > SHMBUF_MAX_RANK ? err : -EBADMSG;
	return shmbuf_message_add(&reader->table, name, &tensor);
}

int reader_read_text(struct reader *reader, uint64_t size, char **out)
{
	int err = input_expect(&reader->input, size);

	if (err)
		return err;

	char *text = malloc(size + 1);

	if (!text)
		return fail_alloc();
	if ((err = input_read(&reader->input, text, size))) {
		free(text);
		return err;
	}
	text[size] = '\0';
	*out = text;
	return 0;
}

static int check_names(struct shmbuf_message *table)
{
	/* The check of a message wants data, and does not look at it. */
	for (size_t i = 0; i < table->count; i++)
		table->entries[i].tensor.data = table;

	int err = shmbuf_message_check(table);

	for (size_t i = 0; i < table->count; i++)
		table->entries[i].tensor.data = NULL;
	return err == -EINVAL ? -EBADMSG : err;
}

static const struct shmbuf_tensor *current_tensor(const struct reader *reader)
{
	return &reader->table.entries[reader->index].tensor;
}

static bool is_permuted(const struct shmbuf_tensor *tensor, const int64_t *strides)
{
	struct shmbuf_tensor stored = *tensor;

	memcpy(stored.strides, strides, tensor->rank * sizeof(*strides));
	return !shmbuf_tensor_is_contiguous(&stored);
}

/* Read up to the next payload, or to the end of the message. */
static int begin_extent(struct reader *reader)
{
	const struct format *format = reader->format;
	struct extent *extent = &reader->extent;

	if (reader->index == reader->table.count)
		return format->read_end ? format->read_end(reader) : 0;

	const struct shmbuf_tensor *tensor = current_tensor(reader);

	*extent = (struct extent){ .count = shmbuf_tensor_count(tensor),
				   .size = shmbuf_tensor_nbytes(tensor),
				   .dtype = tensor->dtype };
	reader->taken = 0;

	int err = format->read_head ? format->read_head(reader, extent) : 0;

	if (err)
		return err;
	if (extent->strides && !is_permuted(tensor, extent->strides))
		extent->strides = NULL;
	if (extent->take)
		return 0;
	extent->stored_size = extent->size;
	extent->end = reader->input.position + extent->size;
	return input_expect(&reader->input, extent->size);
}

static int end_extent(struct reader *reader)
{
	int err = reader->extent.checksummed
			  ? input_read(&reader->input, &reader->checksum, sizeof(reader->checksum))
			  : 0;

	if (err)
		return err;
	reader->first += reader->extent.count;
	if (reader->first == shmbuf_tensor_count(current_tensor(reader))) {
		reader->index++;
		reader->first = 0;
	}
	return 0;
}

int reader_begin(struct reader *reader, bool needed)
{
	struct bytes head;

	forget_message(reader);
	reader->start = reader->input.position;
	reader->index = 0;
	reader->first = 0;

	int err = input_peek(&reader->input, SIGNATURE_SIZE, &head);

	if (err)
		return err;
	if (!head.size)
		return needed ? fail(EBADMSG, "%s is empty", reader->name)
			      : fail(EPIPE, "%s has ended", reader->name);
	if ((err = format_recognise(&head, &reader->format_id))) {
		if (reader->start)
			error_prefix("after the message that ends at byte %" PRIu64, reader->start);
		return reader_blame(reader, SIZE_MAX, err);
	}
	reader->format = format_find(reader->format_id);
	if ((err = reader->format->read_table(reader)) || (err = check_names(&reader->table)))
		return reader_blame(reader, SIZE_MAX, err);
	return (err = begin_extent(reader)) ? reader_blame(reader, reader->index, err) : 0;
}

int reader_skip(struct reader *reader)
{
	int err = input_skip(&reader->input, reader->extent.end - reader->input.position);

	if (err || (err = end_extent(reader)) || (err = begin_extent(reader)))
		return reader_blame(reader, reader->index, err);
	return 0;
}

/* Whether raw elements at `address` must be copied before they can be used. */
static bool needs_copy(const struct extent *extent, uintptr_t address)
{
	size_t element_size = shmbuf_dtype_size(extent->dtype);

	return extent->codec == SHMBUF_RAW &&
	       ((extent->big_endian && element_size > 1) || address % element_size);
}

static bool is_used_in_place(const struct reader *reader)
{
	const struct input *input = &reader->input;
	const struct extent *extent = &reader->extent;

	return reader->whole_parts && input_is_mapped(input) && !extent->scheme &&
	       !needs_copy(extent, input->file_offset + input->position);
}

static uint64_t next_part_size(const struct reader *reader)
{
	const struct extent *extent = &reader->extent;
	uint64_t left = extent->size - reader->taken;

	if (extent->codec != SHMBUF_RAW || extent->strides || is_used_in_place(reader))
		return left;
	return MIN(left, RUN_ELEMENTS * shmbuf_dtype_size(extent->dtype));
}

/* Take a part's bytes, and have the next ones on their way before checking these. */
static int take_checked(struct reader *reader, struct bytes *bytes, size_t *blamed)
{
	struct extent *extent = &reader->extent;
	uint64_t size = next_part_size(reader), checksum = extent->checksum;
	bool check = extent->checksummed && !(reader->trust_mapped && is_used_in_place(reader) &&
					      extent->codec == SHMBUF_RAW);
	int err = extent->take ? extent->take(reader, size, bytes)
			       : input_take(&reader->input, size, bytes);

	if (err)
		return err;
	if (!reader->whole_parts)
		input_slide_window(&reader->input, bytes);
	reader->taken += size;

	bool last = reader->taken == extent->size;

	if (last && (err = end_extent(reader)))
		return err;

	uint64_t stored = reader->checksum;

	if (last && (err = begin_extent(reader))) {
		/* A damaged checksum also breaks the next one, which it seeds. */
		if (!check || checksum_extend(checksum, bytes->data, size) == stored) {
			*blamed = reader->index;
			return err;
		}
	} else if (reader->index < reader->table.count && !extent->take &&
		   (err = input_prefetch(&reader->input, next_part_size(reader)))) {
		return err;
	}
	if (!check)
		return 0;
	checksum = checksum_extend(checksum, bytes->data, size);
	if (!last)
		extent->checksum = checksum;
	else if (checksum != stored)
		return fail(EBADMSG, "it is damaged: its data does not match its checksum");
	return err;
}

static int make_native(struct bytes *bytes, const struct extent *extent)
{
	size_t word_size = shmbuf_dtype_size(extent->dtype);
	struct bytes copy;
	int err = bytes_alloc(&copy, bytes->size);

	if (err)
		return err;
	if (shmbuf_dtype_kind(extent->dtype) == SHMBUF_KIND_COMPLEX)
		word_size /= 2;
	copy_swapped(copy.data, bytes->data, bytes->size, extent->big_endian ? word_size : 1);
	bytes_release(bytes);
	*bytes = copy;
	return 0;
}

/* Moves `bytes` into `part`, also on failure. */
static int make_part(struct shmbuf_tensor *part, struct bytes *bytes, const struct extent *extent,
		     const struct shmbuf_tensor *tensor)
{
	bool raw = extent->codec == SHMBUF_RAW;
	int err = needs_copy(extent, (uintptr_t)bytes->data) ? make_native(bytes, extent) : 0;

	*part = (struct shmbuf_tensor){
		.data = bytes->data,
		.buffer = bytes->buffer,
		.encoded_size = raw ? 0 : bytes->size,
		.dtype = extent->dtype,
		.rank = 1,
		.codec = extent->codec,
		.shape = { raw ? (int64_t)(bytes->size / shmbuf_dtype_size(extent->dtype))
			       : extent->count },
		.strides = { 1 },
	};
	if (err || (extent->expand && (err = extent->expand(part, tensor->dtype))))
		return err;
	if ((part->dtype != tensor->dtype || (extent->strides && !raw)) &&
	    (err = cast_in_place(part, tensor->dtype, NULL)))
		return err;
	if (extent->strides) {
		part->rank = tensor->rank;
		memcpy(part->shape, tensor->shape, tensor->rank * sizeof(int64_t));
		memcpy(part->strides, extent->strides, tensor->rank * sizeof(int64_t));
	}
	return 0;
}

int reader_next(struct reader *reader, struct shmbuf_tensor *part)
{
	const struct shmbuf_tensor *tensor = current_tensor(reader);
	struct extent extent = reader->extent;
	size_t blamed = reader->index;
	struct bytes bytes = { 0 };
	int err = take_checked(reader, &bytes, &blamed);

	if (err)
		bytes_release(&bytes);
	else if ((err = make_part(part, &bytes, &extent, tensor)))
		shmbuf_tensor_release(part);
	return err ? reader_blame(reader, blamed, err) : 0;
}
