#include "ipc/channel/link/unpack.h"

#include "ipc/channel/link/wire_format.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/tensor.h"

#include <string.h>

struct unpacking {
	const struct link_half *peer;
	struct borrowing *borrowing;
	uint32_t next_loan;
	size_t loans_left;
	struct shmbuf_buffer *spilled;
	struct table_reader reader;
};

static int borrow_next(struct unpacking *unpacking, struct loan_terms *terms,
		       struct shmbuf_buffer **out)
{
	terms->id = unpacking->next_loan;
	if (--unpacking->loans_left)
		unpacking->next_loan = *(const volatile uint32_t *)&unpacking->peer
						->next_loan[terms->id % MAX_LOANS];
	return borrow(unpacking->borrowing, terms, out);
}

static int find_spilled_table(struct unpacking *unpacking, const struct slot *slot,
			      const void **table, uint64_t *size)
{
	struct spill place = *(const volatile struct spill *)slot->bytes;
	struct loan_terms terms = { .serial = place.serial,
				    .offset = place.offset,
				    .size = place.size };

	unpacking->loans_left++;

	int err = borrow_next(unpacking, &terms, &unpacking->spilled);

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
		    header->count * (table_row_bound(SHMBUF_MAX_RANK, "") + SHMBUF_MAX_NAME))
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

/* A segment that can never be mapped does not stop this, so that all the loans can go back. */
static int borrow_tensors(struct unpacking *unpacking, size_t count, struct shmbuf_message *message)
{
	int unmappable = 0;

	while (message->count < count) {
		struct shmbuf_entry *entry = &message->entries[message->count];
		struct loan_terms terms;
		int err = table_read_row(&unpacking->reader, entry, &terms);

		if (err)
			return err;
		message->count++;
		err = borrow_next(unpacking, &terms, &entry->tensor.buffer);
		if (unlikely(err) && (unpack_may_retry(err) || !entry->tensor.buffer))
			return err;
		if (unlikely(err))
			unmappable = fail_within(err, "tensor '%.256s'", entry->name);
	}
	return unmappable;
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

int unpack(struct shmbuf_message *out, const struct slot *slot, const struct slot_header *header,
	   const struct link_half *peer, struct borrowing *borrowing,
	   struct status_traffic *traffic)
{
	struct unpacking unpacking = { .peer = peer,
				       .borrowing = borrowing,
				       .next_loan = header->first_loan,
				       .loans_left = header->count };
	struct shmbuf_message message = { .seq = slot->seq };
	int err = copy_table(&unpacking, slot, header, &message);

	if (!err)
		err = borrow_tensors(&unpacking, header->count, &message);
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
