#include "ipc/channel/link/wire_format.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

enum row_flags {
	ROW_STRIDED = 1 << 0,
	ROW_READ_ONLY = 1 << 1,
};

static uint8_t *put_number(uint8_t *at, uint64_t number)
{
	for (; number >= 0x80; number >>= 7)
		*at++ = number | 0x80;
	*at++ = number;
	return at;
}

uint8_t *table_write_row(uint8_t *row, const char *name, const struct shmbuf_tensor *tensor,
			 const struct tensor_size *size)
{
	const struct shmbuf_buffer *block = tensor->buffer;
	bool strided = size->strided;
	const char *data = size->bytes ? tensor->data : block->data;

	*row++ = tensor->dtype;
	*row++ = tensor->rank;
	*row++ = tensor->codec;
	*row++ = (strided ? ROW_STRIDED : 0) |
		 (tensor->flags & SHMBUF_READ_ONLY ? ROW_READ_ONLY : 0);
	for (int axis = 0; axis < tensor->rank; axis++)
		row = put_number(row, tensor->shape[axis]);
	if (tensor->codec != SHMBUF_RAW)
		row = put_number(row, tensor->encoded_size);
	for (int axis = 0; strided && axis < tensor->rank; axis++)
		row = put_number(row, (uint64_t)tensor->strides[axis] << 1 ^
					      (uint64_t)(tensor->strides[axis] >> 63));
	row = put_number(row, block->segment->serial);
	row = put_number(row, data - block->segment->data);
	do
		*row++ = *name;
	while (*name++);
	return row;
}

static uint8_t get_byte(struct table_reader *reader)
{
	if (likely(reader->next < reader->end))
		return *reader->next++;
	reader->overrun = true;
	return 0;
}

static uint64_t get_number(struct table_reader *reader)
{
	uint64_t number = 0;

	for (unsigned shift = 0; shift < 64; shift += 7) {
		uint8_t byte = get_byte(reader);

		number |= (uint64_t)(byte & 0x7f) << shift;
		if (byte < 0x80)
			break;
	}
	return number;
}

SLOW_PATH static int read_unusual_layout(struct table_reader *reader, struct shmbuf_tensor *tensor,
					 struct byte_span *span)
{
	if (tensor->codec != SHMBUF_RAW)
		tensor->encoded_size = get_number(reader);
	for (int axis = 0; tensor->codec == SHMBUF_RAW && axis < tensor->rank; axis++) {
		uint64_t zigzag = get_number(reader);

		tensor->strides[axis] = (int64_t)(zigzag >> 1 ^ -(zigzag & 1));
	}
	tensor->data = tensor; /* the check asks only that there be some */

	int err = shmbuf_tensor_check(tensor);

	if (!err)
		*span = tensor_span(tensor);
	return err;
}

static int read_layout(struct table_reader *reader, struct shmbuf_tensor *tensor,
		       struct byte_span *span)
{
	uint8_t dtype = get_byte(reader), rank = get_byte(reader);
	uint8_t codec = get_byte(reader), flags = get_byte(reader);

	for (int axis = 0; axis < MIN(rank, SHMBUF_MAX_RANK); axis++)
		tensor->shape[axis] = (int64_t)get_number(reader);

	int64_t bytes = tensor_describe_sized(tensor, dtype, rank, tensor->shape);

	if (bytes < 0)
		return (int)bytes;
	tensor->flags = flags & ROW_READ_ONLY ? SHMBUF_READ_ONLY : 0;
	tensor->codec = codec;
	*span = (struct byte_span){ 0, bytes };

	bool usual = codec == SHMBUF_RAW && !(flags & ROW_STRIDED);
	int err = likely(usual) ? 0 : read_unusual_layout(reader, tensor, span);

	reader->decoded_bytes += bytes;
	reader->bytes += codec == SHMBUF_RAW ? (uint64_t)bytes : tensor->encoded_size;
	return err;
}

int table_read_row(struct table_reader *reader, struct shmbuf_entry *entry,
		   struct loan_terms *terms)
{
	struct shmbuf_tensor *tensor = &entry->tensor;
	struct byte_span span;

	if (read_layout(reader, tensor, &span))
		return fail_within(-EBADMSG, "a tensor is malformed");
	terms->serial = get_number(reader);
	/* An offset before the segment wraps around, and is refused as one past it. */
	terms->offset = get_number(reader) + (uint64_t)span.low;
	terms->size = MAX(span.high - span.low, 1);
	tensor->data = (void *)(uintptr_t)-span.low;
	entry->name = (const char *)reader->next;
	while (get_byte(reader))
		;
	if (reader->overrun)
		return fail(EBADMSG, "a message's table is cut short");
	if (tensor->codec == SHMBUF_RAW && terms->offset & (shmbuf_dtype_size(tensor->dtype) - 1))
		return fail(EBADMSG, "a tensor is not aligned");
	return 0;
}
