/* Packing a message into a descriptor. */
#include "ipc/channel/descriptor.h"

#include "codecs/codec.h"
#include "codecs/delta/delta.h"
#include "codecs/match.h"
#include "shmbuf/base/error.h"
#include "shmbuf/memory/lender.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

/* ---- Choosing the memory to send from ---- */

SLOW_PATH int send_pools_get(struct send_pools *pools, int device, struct shmbuf_pool **out)
{
	if (pools->given && shmbuf_pool_device(pools->given) == device) {
		*out = pools->given;
		return 0;
	}
	if (!pools->exclusive)
		return shmbuf_pool_default(
			device == SHMBUF_CPU ? NULL
					     : &(struct shmbuf_pool_options){ .device = device },
			out);
	if (device > SHMBUF_CUDA_MAX_DEVICES)
		return fail(ENODEV, "there is no GPU %d", SHMBUF_CUDA_ORDINAL(device));
	*out = pools->own[device];
	if (*out)
		return 0;

	struct shmbuf_pool_options options = { .label = pools->label, .device = device };
	struct shmbuf_pool *made;
	int err = shmbuf_pool_create(&options, &made);

	if (err)
		return err;
	if (atomic_compare_exchange_strong(&pools->own[device], out, made))
		*out = made;
	else
		shmbuf_pool_destroy(made);
	return 0;
}

/* Whether the tensor can be sent where it lies. */
static bool may_lend(const struct send_pools *pools, const struct shmbuf_tensor *tensor)
{
	const struct shmbuf_pool *pool = shmbuf_buffer_pool(tensor->buffer);

	/* A tensor on another device than its buffer is a mirror, which lies in no segment. */
	if (!pool || tensor->device != tensor->buffer->device)
		return false;
	if (tensor->codec == SHMBUF_RAW &&
	    (uintptr_t)tensor->data & (shmbuf_dtype_size(tensor->dtype) - 1))
		return false;
	return !pools->exclusive || pool == pools->given || pool == pools->own[tensor->device];
}

void send_pools_finish(struct send_pools *pools)
{
	for (size_t device = 0; device < ARRAY_SIZE(pools->own); device++)
		shmbuf_pool_destroy(pools->own[device]);
}

/* ---- Packing ---- */

static uint8_t *put_number(uint8_t *at, uint64_t number)
{
	for (; number >= 0x80; number >>= 7)
		*at++ = number | 0x80;
	*at++ = number;
	return at;
}

/* `tensor` lies in a pool's block. Returns the end of the row. */
static uint8_t *table_write_row(uint8_t *row, const char *name, const struct shmbuf_tensor *tensor,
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

struct packing {
	struct descriptor *descriptor;
	const struct shmbuf_send_options *options;
	struct shmbuf_codec_spec codec;
	const struct shmbuf_tensor **bases; /* for delta: each entry's, or NULL */
	struct send_pools *pools;
	uint8_t *rows, *rows_end;
	size_t structure_size; /* with its NUL, or 0 */
};

static int make_storage(struct descriptor *descriptor, size_t count)
{
	descriptor->storage = count < ARRAY_SIZE(descriptor->inline_storage)
				      ? descriptor->inline_storage
				      : malloc((count + 1) * sizeof(*descriptor->storage));
	if (!descriptor->storage)
		return fail_alloc();
	descriptor->blocks = descriptor->storage + 1;
	descriptor->block_count = 0;
	return 0;
}

/* Points `*tensor` at `made` if it has to be encoded or copied. */
static int make_sendable(const struct packing *packing, const struct shmbuf_tensor **tensor,
			 struct shmbuf_tensor *made)
{
	const struct shmbuf_tensor *given = *tensor;
	bool encode = packing->codec.codec != SHMBUF_CODEC_RAW && given->codec == SHMBUF_RAW &&
		      codec_applies_in_message(&packing->codec, given->dtype, given->rank);

	if (!encode && packing->options->transfer != SHMBUF_COPY && may_lend(packing->pools, given))
		return 0;

	struct shmbuf_encode_options encoding = { .stream = packing->options->stream };
	int err = send_pools_get(packing->pools, given->device, &encoding.pool);

	if (err)
		return err;
	if (unlikely(packing->bases))
		encoding.base =
			delta_base_for(given, packing->bases[packing->descriptor->block_count]);
	*tensor = made;
	pool_set_sending(true);
	err = encode ? codec_encode(made, given, &packing->codec, &encoding)
		     : shmbuf_tensor_clone(made, given, encoding.pool, encoding.stream);
	pool_set_sending(false);
	return err;
}

/* One stream signals that the whole message is filled, so it waits for the other GPUs first. */
static int note_device(struct descriptor *descriptor, int device)
{
	if (descriptor->device == SHMBUF_CPU)
		descriptor->device = device;
	if (device == SHMBUF_CPU || device == descriptor->device)
		return 0;
	return shmbuf_cuda_stream_wait(descriptor->device, descriptor->stream, device, NULL);
}

/* `row` is that of `first`, the earlier entry that this one is tied to. */
static void pack_tie(struct packing *packing, size_t first, const uint8_t *row, size_t layout_size)
{
	struct descriptor *descriptor = packing->descriptor;
	const struct shmbuf_entry *entry = &descriptor->source->entries[descriptor->block_count];
	struct shmbuf_buffer *block = descriptor->blocks[first];

	if (block != entry->tensor.buffer)
		shmbuf_buffer_ref(block);
	descriptor->blocks[descriptor->block_count++] = block;
	memcpy(packing->rows_end, row, layout_size);
	packing->rows_end =
		(uint8_t *)stpcpy((char *)packing->rows_end + layout_size, entry->name) + 1;
}

static int pack_tensor(struct packing *packing, const struct shmbuf_entry *entry)
{
	struct descriptor *descriptor = packing->descriptor;
	const struct shmbuf_tensor *tensor = &entry->tensor;
	struct shmbuf_tensor made;
	struct tensor_size size;
	int err = tensor_measure(tensor, &size);

	if (!err)
		err = make_sendable(packing, &tensor, &made);
	if (err)
		return fail_within(err, "tensor '%.256s'", entry->name);
	if (tensor == &made)
		size = (struct tensor_size){ shmbuf_tensor_nbytes(&made), size.decoded };
	descriptor->blocks[descriptor->block_count++] = tensor->buffer;
	descriptor->size += size.bytes;
	descriptor->decoded_size += size.decoded;
	status_describe(&tensor->buffer->record->buffer, tensor, entry->name);
	packing->rows_end = table_write_row(packing->rows_end, entry->name, tensor, &size);
	return note_device(descriptor, tensor->device);
}

/* Frees `ties`. */
SLOW_PATH static int pack_with_ties(struct packing *packing, const struct shmbuf_message *message,
				    uint32_t *ties)
{
	const uint8_t **rows = malloc(message->count * sizeof(*rows));
	int err = rows ? 0 : fail_alloc();

	for (size_t i = 0; rows && i < message->count && !err; i++) {
		size_t first = ties[i];

		rows[i] = packing->rows_end;
		if (first == i)
			err = pack_tensor(packing, &message->entries[i]);
		else
			pack_tie(packing, first, rows[first],
				 rows[first + 1] - rows[first] -
					 strlen(message->entries[first].name) - 1);
	}
	free(rows);
	free(ties);
	return err;
}

SLOW_PATH static int spill(struct packing *packing, uint64_t size, uint8_t **table)
{
	struct descriptor *descriptor = packing->descriptor;
	struct shmbuf_buffer *block;
	struct shmbuf_pool *pool;
	int err = send_pools_get(packing->pools, SHMBUF_CPU, &pool);

	pool_set_sending(true);
	if (!err)
		err = shmbuf_pool_alloc(pool, size, &block);
	pool_set_sending(false);
	if (err)
		return err;

	struct spill place = { block->segment->serial, block->data - block->segment->data, size };

	*--descriptor->blocks = block;
	descriptor->block_count++;
	descriptor->header.flags |= SLOT_SPILLED;
	descriptor->header.size = sizeof(place);
	memcpy(descriptor->bytes, &place, sizeof(place));
	*table = (uint8_t *)block->data;
	return 0;
}

static int pack_table(struct packing *packing, const struct shmbuf_message *message)
{
	struct descriptor *descriptor = packing->descriptor;
	uint8_t *table = descriptor->bytes;
	uint32_t *ties;
	int err = message_find_ties(message, &ties);

	if (unlikely(ties))
		err = pack_with_ties(packing, message, ties);
	else
		for (size_t i = 0; i < message->count && !err; i++)
			err = pack_tensor(packing, &message->entries[i]);
	if (unlikely(message->structure)) {
		packing->rows_end =
			mempcpy(packing->rows_end, message->structure, packing->structure_size);
		descriptor->header.flags |= SLOT_STRUCTURED;
		descriptor->size += packing->structure_size;
		descriptor->decoded_size += packing->structure_size;
	}

	size_t rows_size = packing->rows_end - packing->rows, size = message->meta_size + rows_size;

	descriptor->header.size = size;
	if (descriptor->block_count)
		descriptor->header.prefetch_offset =
			descriptor->blocks[0]->data - descriptor->blocks[0]->segment->data;
	if (!err && size > sizeof(descriptor->bytes))
		err = spill(packing, size, &table);
	if (err)
		return err;
	if (message->meta_size)
		memcpy(table, message->meta, message->meta_size);
	if (packing->rows != table + message->meta_size)
		memcpy(table + message->meta_size, packing->rows, rows_size);
	return 0;
}

SLOW_PATH static int choose_codec(struct packing *packing, const struct shmbuf_message *message)
{
	const struct shmbuf_send_options *options = packing->options;
	int err = options->codec ? shmbuf_codec_parse(options->codec, &packing->codec) : 0;

	if (!err)
		err = encode_check_has_base(&packing->codec, options->base);
	return err ? err : message_find_bases(message, options->base, &packing->bases);
}

static void free_bases(const struct packing *packing)
{
	if (unlikely(packing->bases))
		free(packing->bases);
}

int descriptor_pack(struct descriptor *descriptor, const struct shmbuf_message *message,
		    const struct shmbuf_send_options *options, struct send_pools *pools)
{
	struct packing packing = { .descriptor = descriptor, .options = options, .pools = pools };
	size_t bound = 0;
	int err = message_check_table(message);

	if (!err && (options->codec || options->base))
		err = choose_codec(&packing, message);
	if (!err)
		err = make_storage(descriptor, message->count);
	if (err) {
		free_bases(&packing);
		return err;
	}
	descriptor->header =
		(struct slot_header){ .count = message->count, .meta_size = message->meta_size };
	if (unlikely(pools->exclusive))
		memset(descriptor->bytes, 0, SHORT_TABLE_BYTES);
	descriptor->size = descriptor->decoded_size = message->meta_size;
	descriptor->device = SHMBUF_CPU;
	descriptor->stream = options->stream;
	descriptor->source = message;

	if (unlikely(message->structure))
		bound = packing.structure_size = strlen(message->structure) + 1;
	for (size_t i = 0; i < message->count; i++)
		bound += table_row_bound(message->entries[i].tensor.rank, message->entries[i].name);

	bool fits_slot = message->meta_size + bound <= sizeof(descriptor->bytes);

	packing.rows_end = fits_slot ? descriptor->bytes + message->meta_size : malloc(bound + 1);
	packing.rows = packing.rows_end;
	err = packing.rows ? pack_table(&packing, message) : fail_alloc();
	if (!fits_slot)
		free(packing.rows);
	free_bases(&packing);
	if (err)
		descriptor_release(descriptor);
	return err;
}

uint64_t descriptor_copied_bytes(const struct shmbuf_message *message,
				 const struct shmbuf_send_options *options,
				 const struct send_pools *pools, int device)
{
	uint64_t bytes = 0;
	uint32_t *ties;

	if (options->codec || message_find_ties(message, &ties))
		return 0;
	for (size_t i = 0; i < message->count; i++) {
		const struct shmbuf_tensor *tensor = &message->entries[i].tensor;

		if (!is_tied(ties, i) && tensor->device == device && !shmbuf_tensor_check(tensor) &&
		    (options->transfer == SHMBUF_COPY || !may_lend(pools, tensor)))
			bytes += shmbuf_tensor_nbytes(tensor);
	}
	free(ties);
	return bytes;
}

int descriptor_keep(const struct descriptor *descriptor, struct descriptor **out)
{
	struct descriptor *kept = malloc(sizeof(*kept));

	if (!kept)
		return fail_alloc();
	*kept = *descriptor;
	kept->source = NULL;
	kept->device = SHMBUF_CPU;

	int err = make_storage(kept, descriptor->block_count);

	if (err) {
		free(kept);
		return err;
	}
	for (size_t i = 0; i < descriptor->block_count; i++) {
		descriptor->blocks[i]->sender = NULL;
		kept->blocks[kept->block_count++] = shmbuf_buffer_ref(descriptor->blocks[i]);
	}
	*out = kept;
	return 0;
}

void descriptor_release(struct descriptor *descriptor)
{
	for (size_t i = 0; i < descriptor->block_count; i++) {
		ptrdiff_t entry =
			&descriptor->blocks[i] - (descriptor->storage + 1); /* -1: the table */

		if (!descriptor->source || entry < 0 ||
		    descriptor->blocks[i] != descriptor->source->entries[entry].tensor.buffer)
			shmbuf_buffer_unref(descriptor->blocks[i]);
	}
	if (descriptor->storage != descriptor->inline_storage)
		free(descriptor->storage);
}

void descriptor_free(struct descriptor *kept)
{
	if (kept)
		descriptor_release(kept);
	free(kept);
}
