/*
 * The blocks that a consumer holds as tensors.
 *
 * They are the consumer's own, as private memory is, so a write must not cross a fork. Before each
 * fork they are therefore mapped copy-on-write, and shared again when they are released.
 */
#ifndef IPC_QUEUE_HELD_H
#define IPC_QUEUE_HELD_H

#include "ipc/queue/lease.h"

#include <sys/queue.h>

/* Behind the buffer of a consumer's tensor. Allocate it zeroed, and set `block` and `size`. */
struct held_block {
	struct arena_block block;
	uint64_t size;
	struct lease *lease; /* NULL until the item is claimed */
	char *shared;	     /* where its shared mapping waits, while it has a private one */
	LIST_ENTRY(held_block) all;
};

/* Within the change that takes its item. */
void held_claim(struct held_block *held, struct lease *lease);

/* The buffer's deleter. */
void held_release(void *context);

/* How many blocks of a page or more this process holds, of all queues. */
size_t held_count(void);

/* Map an arena's blocks copy-on-write now, as it is about to lose its descriptor. */
void held_make_private(const struct arena *arena);

#endif
