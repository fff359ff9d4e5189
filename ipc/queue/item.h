/* A message in an arena: one block for the item, and one for each tensor, called a piece. */
#ifndef SHMBUF_ITEM_H
#define SHMBUF_ITEM_H

#include "ipc/queue/lease.h"

#include <shmbuf/message.h>

/* A block that was taken from the queue. */
struct taken {
	struct lease *lease;
	struct arena_block block;
};

/* The size of the item's own block. */
uint64_t item_size(const struct shmbuf_message *message);

/* `blocks` are the item and its pieces. */
int item_fill(const struct arena_block *blocks, const struct shmbuf_message *message);

/* Map the pieces of an item that is not ours yet, so that a failure leaves it in the queue. */
int item_map_pieces(struct arena *arena, const struct arena_block *block);

/* Hand the pieces to the lease, and add them and the meta to `message`. */
int item_open(const struct taken *taken, struct shmbuf_message *message);

#endif
