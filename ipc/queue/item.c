#include "ipc/queue/item.h"

#include "shmbuf/base/error.h"

#include <stdlib.h>
#include <string.h>

/* An item's block starts with this, and has its meta after the pieces. */
struct item {
	uint64_t count;
	uint64_t meta_size;
	struct piece {
		uint64_t block;
		uint64_t size;
	} pieces[];
};

static int fail_damaged_item(void)
{
	return fail(EBADMSG, "an item in the queue is damaged");
}

static uint64_t meta_offset(uint64_t count)
{
	return sizeof(struct item) + count * sizeof(struct piece);
}

uint64_t item_size(const struct shmbuf_message *message)
{
	return meta_offset(message->count) + message->meta_size;
}

/* Helper threads would cost a short copy more than they save: the consumer spins on their core. */
static int copy_in(char *place, const struct shmbuf_tensor *from)
{
	struct shmbuf_tensor to;
	uint64_t size = shmbuf_tensor_nbytes(from);

	if (size && size <= 2 * MIB && from->device == SHMBUF_CPU &&
	    shmbuf_tensor_is_contiguous(from)) {
		memcpy(place, from->data, size);
		return 0;
	}

	int err = shmbuf_tensor_wrap(&to, place, from->dtype, from->rank, from->shape);

	return err ? err : shmbuf_tensor_copy(&to, from, NULL);
}

int item_fill(const struct arena_block *blocks, const struct shmbuf_message *message)
{
	struct item *item = (struct item *)blocks[0].data;

	item->count = message->count;
	item->meta_size = message->meta_size;
	if (message->meta_size)
		memcpy(blocks[0].data + meta_offset(message->count), message->meta,
		       message->meta_size);
	for (size_t i = 0; i < message->count; i++) {
		const struct shmbuf_tensor *from = &message->entries[i].tensor;
		int err = copy_in(blocks[i + 1].data, from);

		if (err)
			return err;
		item->pieces[i] = (struct piece){ blocks[i + 1].id, shmbuf_tensor_nbytes(from) };
	}
	return 0;
}

/* Another consumer may take and overwrite it meanwhile, so nothing counts as damage here. */
int item_map_pieces(struct arena *arena, const struct arena_block *block)
{
	const volatile struct item *item = (struct item *)block->data;
	uint64_t count = item->count;
	struct arena_block piece;

	if (count > SHMBUF_MAX_TENSORS || meta_offset(count) > block->capacity)
		return 0;
	for (uint64_t i = 0; i < count; i++) {
		int err = arena_find(arena, (uint32_t)item->pieces[i].block, &piece);

		if (err)
			return err == -EBADMSG ? 0 : err;
	}
	return 0;
}

static void release_piece(void *context)
{
	struct taken *piece = context;

	lease_return(piece->lease, &piece->block);
	lease_unref(piece->lease);
	free(piece);
}

static int add_piece(struct shmbuf_message *message, struct lease *lease, struct piece piece)
{
	struct shmbuf_tensor tensor;
	struct arena_block block;
	int64_t size = (int64_t)piece.size;
	int err = arena_find(lease->arena, (uint32_t)piece.block, &block);

	if (err)
		return err;
	if (piece.size > block.capacity)
		return fail_damaged_item();
	block.state->owner = lease->id;

	struct taken *taken = malloc(sizeof(*taken));

	if (!taken)
		return fail_alloc();
	*taken = (struct taken){ lease_ref(lease), block };
	err = shmbuf_tensor_wrap(&tensor, block.data, SHMBUF_UINT8, 1, &size);
	if (err || (err = shmbuf_buffer_wrap(block.data, piece.size, SHMBUF_CPU, release_piece,
					     taken, &tensor.buffer))) {
		release_piece(taken);
		return err;
	}
	err = shmbuf_message_add(message, "", &tensor);
	if (err)
		shmbuf_tensor_release(&tensor);
	return err;
}

int item_open(const struct taken *taken, struct shmbuf_message *message)
{
	const volatile struct item *item = (struct item *)taken->block.data;
	uint64_t count = item->count, meta_size = item->meta_size, room = taken->block.capacity;

	if (count > SHMBUF_MAX_TENSORS || meta_size > room || meta_offset(count) + meta_size > room)
		return fail_damaged_item();
	for (uint64_t i = 0; i < count; i++) {
		int err = add_piece(message, taken->lease, item->pieces[i]);

		if (err)
			return err;
	}
	return shmbuf_message_set_meta(message, taken->block.data + meta_offset(count), meta_size);
}
