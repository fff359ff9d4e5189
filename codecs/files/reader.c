/* The part of reading that all formats share: payloads, their checksums, and byte order. */
#include "codecs/files/reader.h"

#include "codecs/files/run.h"
#include "codecs/files/shards/shards.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/view.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The bytes that reader_read_into() reads between two interrupt checks. */
#define LARGEST_READ (256 * MIB)

int reader_open(struct shmbuf_file_end from, const char *name, double timeout,
		struct shmbuf_reader **out)
{
	size_t name_size = strlen(name) + 1;
	struct shmbuf_reader *reader = calloc(1, sizeof(*reader) + name_size);

	if (!reader)
		return fail_alloc();
	reader->name = memcpy(reader + 1, name, name_size);
	reader->fork_stamp = fork_stamp();
	reader->owned_fd = -1;
	reader->has_path = from.path;
	reader->is_model = from.path && names_index(from.path);

	int err = from.path ? transfer_open_path(from.path, false, timeout, &reader->owned_fd) : 0;

	if (!err)
		err = input_open(&reader->input, from.path ? reader->owned_fd : from.fd,
				 reader->name, timeout);
	if (err)
		shmbuf_reader_close(reader);
	else
		*out = reader;
	return err;
}

int shmbuf_reader_open(struct shmbuf_file_end from, double timeout, struct shmbuf_reader **out)
{
	char model[PATH_MAX];
	struct shmbuf_reader *reader;
	int err = reader_open(from, from.path ? from.path : format_descriptor(from.fd).text,
			      timeout, &reader);

	if (!err && from.path && S_ISDIR(reader->input.transfer.opened.st_mode)) {
		shmbuf_reader_close(reader);
		err = find_model(from.path, model);
		if (!err)
			err = reader_open((struct shmbuf_file_end){ model }, model, timeout,
					  &reader);
		if (!err)
			reader->is_model = true;
	}
	if (!err)
		*out = reader;
	return err;
}

static void release_message(struct shmbuf_reader *reader)
{
	if (reader->state && reader->format->release_reader)
		reader->format->release_reader(reader);
	free(reader->state);
	free(reader->row_bases);
	reader->state = reader->row_bases = NULL;
	reader->table_capacity = reader->row_count = reader->row = reader->index = 0;
	reader->row_ties = reader->ties = reader->table_rows = reader->row_shards = NULL;
	reader->first = 0;
	reader->has_floats = false;
	shmbuf_message_release(&reader->table);
}

void shmbuf_reader_close(struct shmbuf_reader *reader)
{
	if (!reader || is_inherited(reader->fork_stamp))
		return;
	input_close(&reader->input);
	release_message(reader);
	fd_close(reader->owned_fd);
	free(reader->selection.names);
	free(reader);
}

int reader_fail(const struct shmbuf_reader *reader, size_t index, int err)
{
	/* A failed system call or wait has named the input already. */
	if (err != -EBADMSG && err != -E2BIG && err != -EINVAL && err != -ENOMEM)
		return err;
	/* What looks like damage may be another program's writing. */
	if (err == -EBADMSG && input_check_unchanged(&reader->input, true))
		index = SIZE_MAX;

	/* The current row may be one that is being passed over. */
	const char *name = index == reader->index && reader->row < reader->row_count
				   ? reader->rows[reader->row].name
			   : index < reader->table.count ? reader->table.entries[index].name
							 : NULL;

	if (name && reader->format->holds_several)
		error_prefix("tensor '%.256s'", name);
	return fail_within(err, "%s", reader->name);
}

int reader_reserve(struct shmbuf_reader *reader, size_t count)
{
	reader->table.entries =
		message_reserve(&reader->table, count * sizeof(struct shmbuf_entry));
	reader->table_capacity = count;
	return reader->table.entries ? 0 : fail_alloc();
}

int reader_add(struct shmbuf_reader *reader, const char *name, enum shmbuf_dtype dtype, size_t rank,
	       const int64_t *shape)
{
	int err = reader->table_capacity ? 0 : reader_reserve(reader, 1);

	if (err)
		return err;

	struct shmbuf_entry *entry = &reader->table.entries[reader->table.count];
	size_t name_size = strlen(name) + 1;
	char *kept = message_reserve(&reader->table, name_size);

	if (!kept)
		return fail_alloc();
	entry->name = memcpy(kept, name, name_size);
	err = tensor_describe(&entry->tensor, dtype, (int)MIN(rank, INT_MAX), shape);
	if (err)
		return rank > SHMBUF_MAX_RANK ? err : -EBADMSG;
	reader->table.count++;
	return 0;
}

int reader_read_text(struct shmbuf_reader *reader, uint64_t size, char **out)
{
	int err = input_expect(&reader->input, size);

	if (err)
		return err;
	*out = malloc(size + 1);
	if (!*out)
		return fail_alloc();
	(*out)[size] = '\0';
	return input_read(&reader->input, *out, size);
}

static bool has_order(const struct shmbuf_tensor *tensor, const int64_t *strides,
		      enum shmbuf_order order)
{
	struct shmbuf_tensor stored = *tensor;

	memcpy(stored.strides, strides, tensor->rank * sizeof(*strides));
	return shmbuf_tensor_has_order(&stored, order);
}

bool reader_keeps_fortran_order(const struct shmbuf_reader *reader)
{
	const struct extent *extent = &reader->extent;

	return reader->keep_order && extent->strides && !extent->scheme &&
	       has_order(reader_tensor(reader), extent->strides, SHMBUF_FORTRAN_ORDER);
}

/* A frame's checksums show a change within it, but not one between two frames. */
static int end_message(struct shmbuf_reader *reader)
{
	int err = reader->format->read_end ? reader->format->read_end(reader) : 0;
	bool frame = reader->format == &frame_format;

	return err || (frame && !reader->start) ? err
						: input_check_unchanged(&reader->input, frame);
}

/* Read up to the current row's next payload. */
static int open_extent(struct shmbuf_reader *reader)
{
	const struct shmbuf_tensor *tensor = reader_tensor(reader);
	struct extent *extent = &reader->extent;

	*extent = (struct extent){ .count = shmbuf_tensor_count(tensor),
				   .size = shmbuf_tensor_nbytes(tensor),
				   .dtype = tensor->dtype };
	reader->taken = 0;

	int err = reader->format->read_extent(reader, extent);

	if (err)
		return err;
	if (extent->strides && has_order(tensor, extent->strides, SHMBUF_C_ORDER))
		extent->strides = NULL;
	if (extent->take)
		return 0;
	extent->stored_size = extent->size;
	extent->end = reader->input.position + extent->size;
	return input_expect(&reader->input, extent->size);
}

static bool row_is_selected(const struct shmbuf_reader *reader)
{
	return reader->index < reader->table.count &&
	       reader_row_of(reader, reader->index) == reader->row;
}

/* After a payload: read its checksum, and compare that if `verify`. */
static int close_extent(struct shmbuf_reader *reader, bool verify)
{
	const struct extent *extent = &reader->extent;
	int err = extent->checksummed
			  ? input_read(&reader->input, &reader->checksum, sizeof(reader->checksum))
			  : 0;

	if (err)
		return err;
	if (verify && extent->checksum != reader->checksum)
		return fail(EBADMSG, "it is damaged: its data does not match its checksum");
	reader->first += extent->count;
	if (reader->first == shmbuf_tensor_count(reader_tensor(reader))) {
		reader->index += row_is_selected(reader);
		reader->row++;
		reader->first = 0;
	}
	return 0;
}

static int skip_extent(struct shmbuf_reader *reader)
{
	int err = input_skip(&reader->input, reader->extent.end - reader->input.position);

	return err ? err : close_extent(reader, false);
}

/* Read up to the next payload of a selected tensor, or to the end of the message. */
static int begin_extent(struct shmbuf_reader *reader)
{
	for (;;) {
		while (reader->index < reader->table.count && is_tied(reader->ties, reader->index))
			reader->index++;
		while (reader->row < reader->row_count && is_tied(reader->row_ties, reader->row))
			reader->row++;
		if (reader->row == reader->row_count)
			return end_message(reader);

		int err = open_extent(reader);

		if (err || row_is_selected(reader))
			return err;
		err = skip_extent(reader);
		if (err)
			return err;
	}
}

static int next_extent(struct shmbuf_reader *reader, bool verify)
{
	int err = close_extent(reader, verify);

	return err ? err : begin_extent(reader);
}

static int read_table(struct shmbuf_reader *reader)
{
	int err = reader->format->read_table(reader);

	if (!err)
		err = message_check_table(&reader->table);
	if (!err)
		err = reader_apply_selection(reader);
	if (err)
		release_message(reader);
	return err == -EINVAL ? -EBADMSG : err;
}

int reader_check_owner(const struct shmbuf_reader *reader)
{
	if (is_inherited(reader->fork_stamp))
		return fail(EBADF, "the reader of %s belongs to the parent process", reader->name);
	return 0;
}

int reader_begin(struct shmbuf_reader *reader, bool may_end)
{
	struct input *input = &reader->input;
	int err = reader_check_owner(reader);

	while (!err && reader->index < reader->table.count)
		err = reader_skip(reader);
	if (err)
		return err;
	release_message(reader);
	reader->start = input->position;
	err = input_peek(input, SIGNATURE_SIZE);
	if (err)
		return reader_fail(reader, SIZE_MAX, err);
	if (!input->available && !may_end)
		return fail(EBADMSG, "%s is empty", reader->name);
	if (!input->available || format_is_trailer(reader->format, input->next, input->available))
		return fail(EPIPE, "%s has ended", reader->name);
	err = format_recognise(input->next, input->available, &reader->format);
	if (err && reader->start)
		error_prefix("after the message that ends at byte %" PRIu64, reader->start);
	if (!err)
		err = read_table(reader);
	if (err)
		return reader_fail(reader, SIZE_MAX, err);
	err = begin_extent(reader);
	return reader_fail(reader, reader->index, err);
}

int reader_skip(struct shmbuf_reader *reader)
{
	int err = skip_extent(reader);

	if (!err)
		err = begin_extent(reader);
	return reader_fail(reader, reader->index, err);
}

/* Whether raw elements at `address` must be copied before they can be used. */
static bool needs_copy(const struct extent *extent, uintptr_t address)
{
	size_t element_size = shmbuf_dtype_size(extent->dtype);

	return extent->codec == SHMBUF_RAW &&
	       ((extent->big_endian && element_size > 1) || address % element_size);
}

bool reader_is_in_place(const struct shmbuf_reader *reader)
{
	const struct input *input = &reader->input;
	const struct extent *extent = &reader->extent;

	return input->mapping.buffer && !extent->scheme && !extent->expand &&
	       !needs_copy(extent, input->transfer.origin + input->position);
}

bool reader_can_read_into(const struct shmbuf_reader *reader)
{
	const struct extent *extent = &reader->extent;

	return reader->input.size && extent->codec == SHMBUF_RAW && !extent->scheme &&
	       !extent->expand && !reader_is_in_place(reader) &&
	       (!extent->strides || reader_keeps_fortran_order(reader));
}

int reader_read_into(struct shmbuf_reader *reader, char *data)
{
	struct extent *extent = &reader->extent;
	size_t word_size = extent->big_endian ? word_size_of(extent->dtype) : 1;
	int err = 0;

	for (uint64_t done = 0; done < extent->size && !err; done += LARGEST_READ) {
		uint64_t size = MIN(LARGEST_READ, extent->size - done);

		err = done ? check_interrupt() : 0;
		if (!err && word_size > 1)
			err = input_read_swapped(&reader->input, data + done, size, word_size);
		else if (!err)
			err = input_read_summed(&reader->input, data + done, size,
						extent->checksummed ? &extent->checksum : NULL);
	}
	if (!err)
		err = next_extent(reader, extent->checksummed);
	return reader_fail(reader, reader->index, err);
}

static uint64_t next_part_size(const struct shmbuf_reader *reader)
{
	const struct extent *extent = &reader->extent;
	uint64_t left = extent->size - reader->taken;
	uint64_t bits = extent->bits ? extent->bits : 8 * shmbuf_dtype_size(extent->dtype);

	if (extent->codec != SHMBUF_RAW || extent->strides || reader_is_in_place(reader))
		return left;
	return MIN(left, RUN_ELEMENTS / 8 * bits);
}

/* Take a part's bytes, and have the next ones on their way while these are used. */
static int take_bytes(struct shmbuf_reader *reader, struct bytes *bytes)
{
	struct extent *extent = &reader->extent;
	uint64_t size = next_part_size(reader);
	bool trusted = reader->trust_mapped && reader_is_in_place(reader) && !extent->codec;
	bool verify = extent->checksummed && !trusted;
	int err = extent->take ? extent->take(reader, size, bytes)
			       : input_take(&reader->input, size, verify ? &extent->checksum : NULL,
					    bytes);

	reader->taken += size;
	if (!err && reader->taken == extent->size)
		err = next_extent(reader, verify);
	if (err || reader->index == reader->table.count || extent->take)
		return err;
	return input_prefetch(&reader->input, next_part_size(reader));
}

static int make_native(struct bytes *bytes, const struct extent *extent)
{
	struct bytes copy;
	int err = bytes_alloc(&copy, bytes->size);

	if (err)
		return err;
	copy_swapped(copy.data, bytes->data, bytes->size,
		     extent->big_endian ? word_size_of(extent->dtype) : 1);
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

	*part = run_of_bytes(bytes, extent->dtype);
	if (!raw) {
		part->codec = extent->codec;
		part->encoded_size = bytes->size;
		part->shape[0] = extent->count;
	}
	if (!err && extent->expand)
		err = extent->expand(part, tensor->dtype);
	if (!err && (part->dtype != tensor->dtype || (extent->strides && !raw)))
		err = cast_in_place(part, tensor->dtype, NULL);
	if (!err && extent->strides) {
		part->rank = tensor->rank;
		memcpy(part->shape, tensor->shape, tensor->rank * sizeof(int64_t));
		memcpy(part->strides, extent->strides, tensor->rank * sizeof(int64_t));
	}
	return err;
}

int reader_next(struct shmbuf_reader *reader, struct shmbuf_tensor *part)
{
	struct extent extent = reader->extent;
	size_t index = reader->index;
	struct bytes bytes = { 0 };
	int err = take_bytes(reader, &bytes);

	if (err) {
		bytes_release(&bytes);
		return reader_fail(reader, reader->index, err);
	}
	err = make_part(part, &bytes, &extent, &reader->table.entries[index].tensor);
	if (err)
		shmbuf_tensor_release(part);
	return reader_fail(reader, index, err);
}
