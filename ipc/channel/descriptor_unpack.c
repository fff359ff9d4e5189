/* Unpacking a descriptor that a peer wrote, which is copied and then checked. */
#include "ipc/channel/descriptor.h"

#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <string.h>

struct table_reader {
	const uint8_t *next, *end; /* in private memory, which the names will point into */
	bool overrun;
	uint64_t bytes, decoded_bytes; /* of the tensors so far */
};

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
	tensor->data = tensor; /* the check only needs it not to be NULL */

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

/*
 * Describe the next tensor, and the bytes that it needs. `entry->tensor.data` is left as the offset
 * of its first element within those.
 */
static int table_read_row(struct table_reader *reader, struct shmbuf_entry *entry,
			  struct loan_extent *extent)
{
	struct shmbuf_tensor *tensor = &entry->tensor;
	struct byte_span span;

	if (read_layout(reader, tensor, &span))
		return fail_within(-EBADMSG, "a tensor is malformed");
	extent->serial = get_number(reader);
	/* An offset before the segment wraps around, and is refused as one past it. */
	extent->offset = get_number(reader) + (uint64_t)span.low;
	extent->size = MAX(span.high - span.low, 1);
	tensor->data = (void *)(uintptr_t)-span.low;
	entry->name = (const char *)reader->next;
	while (get_byte(reader))
		;
	if (reader->overrun)
		return fail(EBADMSG, "a message's table is cut short");
	if (tensor->codec == SHMBUF_RAW && extent->offset & (shmbuf_dtype_size(tensor->dtype) - 1))
		return fail(EBADMSG, "a tensor is not aligned");
	return 0;
}

struct unpacking {
	struct loans *loans;
	uint32_t next_loan;
	size_t loans_left;
	struct shmbuf_buffer *spilled;
	struct table_reader reader;
};

static int borrow_next(struct unpacking *unpacking, struct loan_extent *extent,
		       struct shmbuf_buffer **out)
{
	uint32_t id = extent->id = unpacking->next_loan;
	int err = borrow(unpacking->loans, extent, out);

	/* With a buffer, the id has been checked, and the extension is mapped if it needs that. */
	if (*out && --unpacking->loans_left)
		unpacking->next_loan = *(const volatile uint32_t *)LINK_ENTRY(unpacking->loans,
									      other, next_loan, id);
	return err;
}

static int find_spilled_table(struct unpacking *unpacking, const struct slot *slot,
			      const void **table, uint64_t *size)
{
	struct spill place = *(const volatile struct spill *)slot->bytes;
	struct loan_extent extent = { .serial = place.serial,
				      .offset = place.offset,
				      .size = place.size };

	unpacking->loans_left++;

	int err = borrow_next(unpacking, &extent, &unpacking->spilled);

	if (err)
		return err;
	if (unpacking->spilled->segment->device != SHMBUF_CPU)
		return fail(EBADMSG, "a message's table is on a GPU");
	*table = unpacking->spilled->data;
	*size = place.size;
	return 0;
}

/* The message's one allocation holds the entries, then the private copy of the table. */
static int copy_table(struct unpacking *unpacking, const struct slot *slot,
		      const struct slot_header *header, struct shmbuf_message *message)
{
	const void *table = slot->bytes;
	uint64_t size = header->size;
	int err = header->flags & SLOT_SPILLED ? find_spilled_table(unpacking, slot, &table, &size)
					       : 0;

	if (err)
		return err;
	if (header->size > sizeof(slot->bytes) || header->count > SHMBUF_MAX_TENSORS ||
	    header->meta_size + (uint64_t)header->count * TABLE_SMALLEST_ROW > size ||
	    size - header->meta_size >
		    header->count * (table_row_bound(SHMBUF_MAX_RANK, "") + SHMBUF_MAX_NAME) +
			    (header->flags & SLOT_STRUCTURED ? SHMBUF_MAX_STRUCTURE + 1 : 0))
		return fail(EBADMSG, "a message's sizes disagree");

	size_t entries_size = round_up(header->count * sizeof(struct shmbuf_entry), 16);
	uint8_t *storage = message_reserve(message, entries_size + size);

	if (!storage)
		return fail_alloc();

	uint8_t *copy = memcpy(storage + entries_size, table, size);

	message->entries = (struct shmbuf_entry *)storage;
	message->meta = header->meta_size ? copy : NULL;
	message->meta_size = header->meta_size;
	unpacking->reader = (struct table_reader){ copy + header->meta_size, copy + size };
	return 0;
}

/* Goes on past a segment that can never be mapped, so that all the loans can be returned. */
static int borrow_tensors(struct unpacking *unpacking, size_t count, struct shmbuf_message *message)
{
	int unmappable = 0;

	while (message->count < count) {
		struct shmbuf_entry *entry = &message->entries[message->count];
		struct loan_extent extent;
		int err = table_read_row(&unpacking->reader, entry, &extent);

		if (err)
			return err;
		message->count++;
		err = borrow_next(unpacking, &extent, &entry->tensor.buffer);
		if (unlikely(err) && (unpack_may_retry(err) || !entry->tensor.buffer))
			return err;
		if (unlikely(err))
			unmappable = fail_within(err, "tensor '%.256s'", entry->name);
	}
	return unmappable;
}

SLOW_PATH static int read_structure(struct table_reader *reader, struct shmbuf_message *message)
{
	size_t size = reader->end - reader->next;

	if (!size || size - 1 > SHMBUF_MAX_STRUCTURE ||
	    memchr(reader->next, 0, size) != reader->end - 1)
		return fail(EBADMSG, "a message's structure is cut short");
	message->structure = (const char *)reader->next;
	reader->bytes += size;
	reader->decoded_bytes += size;
	return 0;
}

static void start_tensor(struct shmbuf_entry *entry, bool read_only)
{
	struct shmbuf_tensor *tensor = &entry->tensor;

	borrow_start(tensor->buffer);
	tensor->data = tensor->buffer->data + (uintptr_t)tensor->data;
	tensor->device = tensor->buffer->device;
	if (read_only)
		tensor->flags |= SHMBUF_READ_ONLY;
	status_describe(&tensor->buffer->record->buffer, tensor, entry->name);
}

int descriptor_unpack(struct shmbuf_message *out, const struct slot *slot,
		      const struct slot_header *header, struct loans *loans,
		      struct status_traffic *traffic)
{
	struct unpacking unpacking = { .loans = loans,
				       .next_loan = header->first_loan,
				       .loans_left = header->count };
	struct shmbuf_message message = { .seq = slot->seq };
	int err = copy_table(&unpacking, slot, header, &message);

	if (!err)
		err = borrow_tensors(&unpacking, header->count, &message);
	if (!err && unlikely(header->flags & SLOT_STRUCTURED))
		err = read_structure(&unpacking.reader, &message);
	if (unpacking.spilled)
		borrow_abandon(unpacking.spilled, !unpack_may_retry(err));
	if (unlikely(err)) {
		while (message.count)
			borrow_abandon(message.entries[--message.count].tensor.buffer,
				       !unpack_may_retry(err));
		shmbuf_message_release(&message);
		return err;
	}
	for (size_t i = 0; i < message.count; i++)
		start_tensor(&message.entries[i], header->flags & SLOT_READ_ONLY);
	traffic->bytes += message.meta_size + unpacking.reader.bytes;
	traffic->decoded_bytes += message.meta_size + unpacking.reader.decoded_bytes;
	*out = message;
	return 0;
}
