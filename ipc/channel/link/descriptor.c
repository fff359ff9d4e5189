#include "ipc/channel/link/descriptor.h"

#include "codecs/codec.h"
#include "ipc/channel/link/wire_format.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

struct packing {
	struct parcel *parcel;
	const struct shmbuf_send_options *options;
	struct shmbuf_codec_spec codec;
	struct outbox *outbox;
	uint8_t *rows, *rows_end;
};

static int make_storage(struct parcel *parcel, size_t count)
{
	parcel->storage = count < ARRAY_SIZE(parcel->few)
				  ? parcel->few
				  : malloc((count + 1) * sizeof(*parcel->storage));
	if (!parcel->storage)
		return fail_alloc();
	parcel->blocks = parcel->storage + 1;
	parcel->block_count = 0;
	return 0;
}

/* Points `*tensor` at `made` if it has to be encoded or copied. */
static int make_sendable(const struct packing *packing, const struct shmbuf_tensor **tensor,
			 struct shmbuf_tensor *made)
{
	const struct shmbuf_tensor *given = *tensor;
	bool encode = packing->codec.codec != SHMBUF_CODEC_RAW && given->codec == SHMBUF_RAW &&
		      shmbuf_codec_applies(&packing->codec, given->dtype);

	if (!encode && packing->options->transfer != SHMBUF_COPY &&
	    outbox_may_lend(packing->outbox, given))
		return 0;

	struct shmbuf_encode_options encoding = { .stream = packing->options->stream };
	int err = outbox_pool(packing->outbox, given->device, &encoding.pool);

	if (err)
		return err;
	*tensor = made;
	return encode ? codec_encode(made, given, &packing->codec, &encoding)
		      : shmbuf_tensor_clone(made, given, encoding.pool, encoding.stream);
}

/* One stream signals the whole message, so it waits for the other GPUs' default streams. */
static int note_device(struct parcel *parcel, int device)
{
	if (parcel->device == SHMBUF_CPU)
		parcel->device = device;
	if (device == SHMBUF_CPU || device == parcel->device)
		return 0;
	return shmbuf_cuda_stream_wait(parcel->device, parcel->stream, device, NULL);
}

static int pack_tensor(struct packing *packing, const struct shmbuf_entry *entry)
{
	struct parcel *parcel = packing->parcel;
	const struct shmbuf_tensor *tensor = &entry->tensor;
	struct shmbuf_tensor made;
	struct tensor_size size;
	int err = tensor_measure(tensor, &size);

	if (err || (err = make_sendable(packing, &tensor, &made)))
		return fail_within(err, "tensor '%.256s'", entry->name);
	if (tensor == &made)
		size = (struct tensor_size){ shmbuf_tensor_nbytes(&made), size.decoded };
	parcel->blocks[parcel->block_count++] = tensor->buffer;
	parcel->size += size.bytes;
	parcel->decoded_size += size.decoded;
	status_describe(&tensor->buffer->record->buffer, tensor, entry->name);
	packing->rows_end = table_write_row(packing->rows_end, entry->name, tensor, &size);
	return note_device(parcel, tensor->device);
}

SLOW_PATH static int spill(struct packing *packing, uint64_t size, uint8_t **table)
{
	struct parcel *parcel = packing->parcel;
	struct shmbuf_buffer *block;
	struct shmbuf_pool *pool;
	int err = outbox_pool(packing->outbox, SHMBUF_CPU, &pool);

	if (err || (err = shmbuf_pool_alloc(pool, size, &block)))
		return err;

	struct spill place = { block->segment->serial, block->data - block->segment->data, size };

	*--parcel->blocks = block;
	parcel->block_count++;
	parcel->header.flags |= SLOT_SPILLED;
	parcel->header.size = sizeof(place);
	memcpy(parcel->bytes, &place, sizeof(place));
	*table = (uint8_t *)block->data;
	return 0;
}

static int pack_table(struct packing *packing, const struct shmbuf_message *message)
{
	struct parcel *parcel = packing->parcel;
	uint8_t *table = parcel->bytes;
	int err = 0;

	for (size_t i = 0; i < message->count && !err; i++)
		err = pack_tensor(packing, &message->entries[i]);

	size_t rows_size = packing->rows_end - packing->rows, size = message->meta_size + rows_size;

	parcel->header.size = size;
	if (parcel->block_count)
		parcel->header.prefetch_offset =
			parcel->blocks[0]->data - parcel->blocks[0]->segment->data;
	if (err || (size > sizeof(parcel->bytes) && (err = spill(packing, size, &table))))
		return err;
	if (message->meta_size)
		memcpy(table, message->meta, message->meta_size);
	if (packing->rows != table + message->meta_size)
		memcpy(table + message->meta_size, packing->rows, rows_size);
	return 0;
}

int parcel_pack(struct parcel *parcel, const struct shmbuf_message *message,
		const struct shmbuf_send_options *options, struct outbox *outbox)
{
	struct packing packing = { .parcel = parcel, .options = options, .outbox = outbox };
	size_t bound = 0;
	int err = message_check_table(message);

	if (err || (options->codec && (err = shmbuf_codec_parse(options->codec, &packing.codec))) ||
	    (err = make_storage(parcel, message->count)))
		return err;
	parcel->header =
		(struct slot_header){ .count = message->count, .meta_size = message->meta_size };
	if (unlikely(outbox->exclusive))
		memset(parcel->bytes, 0, SHORT_TABLE_BYTES);
	parcel->size = parcel->decoded_size = message->meta_size;
	parcel->device = SHMBUF_CPU;
	parcel->stream = options->stream;
	parcel->source = message;

	for (size_t i = 0; i < message->count; i++)
		bound += table_row_bound(message->entries[i].tensor.rank, message->entries[i].name);

	bool fits_slot = message->meta_size + bound <= sizeof(parcel->bytes);

	packing.rows_end = fits_slot ? parcel->bytes + message->meta_size : malloc(bound + 1);
	packing.rows = packing.rows_end;
	err = packing.rows ? pack_table(&packing, message) : fail_alloc();
	if (!fits_slot)
		free(packing.rows);
	if (err)
		parcel_release(parcel);
	return err;
}

int parcel_keep(const struct parcel *parcel, struct parcel **out)
{
	struct parcel *kept = malloc(sizeof(*kept));

	if (!kept)
		return fail_alloc();
	*kept = *parcel;
	kept->source = NULL;
	kept->header.flags |= SLOT_READ_ONLY;

	int err = make_storage(kept, parcel->block_count);

	if (err) {
		free(kept);
		return err;
	}
	for (size_t i = 0; i < parcel->block_count; i++)
		kept->blocks[kept->block_count++] = shmbuf_buffer_ref(parcel->blocks[i]);
	*out = kept;
	return 0;
}

void parcel_release(struct parcel *parcel)
{
	for (size_t i = 0; i < parcel->block_count; i++) {
		ptrdiff_t entry = &parcel->blocks[i] - (parcel->storage + 1); /* -1: the table */

		if (!parcel->source || entry < 0 ||
		    parcel->blocks[i] != parcel->source->entries[entry].tensor.buffer)
			shmbuf_buffer_unref(parcel->blocks[i]);
	}
	if (parcel->storage != parcel->few)
		free(parcel->storage);
}
