/* A message in an arena: one block for its table and meta, and one for each tensor. */
#ifndef IPC_QUEUE_ITEM_H
#define IPC_QUEUE_ITEM_H

#include "ipc/queue/gpu_loans.h"

#include <shmbuf/message.h>

/* An item that has been read, but may yet go to another consumer. */
struct item_reader {
	struct queue_gpu *gpu;
	struct arena_block block;
	struct shmbuf_message message;
	struct held_block **tensor_blocks; /* in the message's storage */
	const char *shared_meta;
};

/* The size of each of a message's blocks: its own at `index` 0, and then its tensors'. */
uint64_t item_block_size(const struct shmbuf_message *message, size_t index);

int item_write(const struct arena_block *blocks, const struct shmbuf_message *message,
	       struct gpu_put *gpu);

/* The block of a queued item's tensor. False past the last. */
bool item_tensor_block(const struct arena_block *item, size_t index, uint32_t *out);

/*
 * Do all that can fail in taking `reader->block`, while it is still queued. Another consumer may
 * overwrite it meanwhile, so the result counts only if the head has not moved. Unless the item is
 * then claimed, release `reader->message`.
 */
int item_read(struct item_reader *reader, struct lease *lease);

/* Within the change that took it off the list: give its tensors to the lease, and free its own
 * block. */
void item_claim(struct item_reader *reader, struct lease *lease);

#endif
