/*
 * An arena is one growing memfd, in which every process that has it allocates and frees blocks.
 * Unlike a pool's, a block here outlives the process that allocated it, with no descriptor in
 * flight.
 *
 * No lock is shared, so a stopped process delays no one. Each step is one atomic operation, ordered
 * so that a death between two of them can leave a block unused until the arena goes, but never in
 * use twice. Whatever is read from the file is checked before it becomes an address.
 */
#ifndef IPC_QUEUE_ARENA_H
#define IPC_QUEUE_ARENA_H

#include "shmbuf/base/util.h"

#include <stdatomic.h>
#include <stdbool.h>

#define ARENA_CLASSES 40 /* class c holds blocks of ARENA_SMALLEST << c bytes */
#define ARENA_SMALLEST UINT64_C(32)
#define ARENA_INDEX_BITS 26
#define ARENA_CHUNKS ARENA_INDEX_BITS /* of one class; each is twice the size of the one before */
#define ARENA_ROOT_SIZE 512

/* A block's id is its class, above its index within the class. */
#define NO_BLOCK UINT32_MAX

/* Who has a block: one of these, or the id of a lease. */
enum {
	OWNER_NONE,
	OWNER_QUEUE,
	FIRST_LEASE
};

struct arena_class {
	/* Stacks of free blocks, with and without committed memory. A top is `tag << 32 | id`. */
	_Atomic uint64_t cached, decommitted;
	_Atomic uint32_t count; /* of indices given out */
	_Atomic uint64_t chunk_offsets[ARENA_CHUNKS];
};

struct arena_header {
	_Alignas(CACHE_LINE) char root[ARENA_ROOT_SIZE]; /* the queue's; starts zeroed */
	uint64_t magic;
	uint64_t budget;
	uint64_t cache_limit;
	_Atomic uint64_t end;	 /* of the part of the file that chunks have */
	_Atomic uint64_t leases; /* how many were ever made */
	_Atomic int64_t committed;
	_Atomic int64_t idle; /* the part of `committed` that is in free blocks of a page or more */
	struct arena_class classes[ARENA_CLASSES];
};

/* A chunk is a run of blocks, then one of these for each. */
struct block_state {
	_Atomic uint64_t owner;
	_Atomic uint64_t committed; /* bytes from its start; written by whoever has the block */
	_Atomic uint32_t next_free;
};

/* One process's view. A forked child goes on using its copy. */
struct arena {
	_Atomic uint32_t refs; /* the handle's, and one for each lease */
	_Atomic bool closed;
	int fd; /* never mapped, so that its lock goes when it is closed */
	struct arena_header *header;
	struct lease *lease; /* guarded by fork_block() */
	char *_Atomic chunks[ARENA_CLASSES][ARENA_CHUNKS];
};

struct arena_block {
	uint32_t id;
	char *data;
	uint64_t capacity;
	uint64_t offset; /* in the file */
	struct block_state *state;
};

/* Returns a descriptor to attach, or a negative errno. The limits have a pool's defaults. */
int arena_create_file(uint64_t budget, uint64_t cache_limit);

/* Takes `fd` on success only. */
int arena_attach(int fd, struct arena **out);

/* Copy the header of an arena that this process need not be using. */
int arena_read_header(int fd, struct arena_header *out);

/* Give up the handle. Leased blocks stay valid. */
void arena_close(struct arena *arena);
void arena_unref(struct arena *arena);

/* A new description of the file, to be closed with fd_close(); or a negative errno. */
int arena_reopen(const struct arena *arena);

/* Map the block if need be. @return 0, or -EBADMSG for an id that was never given out. */
int arena_find(struct arena *arena, uint32_t id, struct arena_block *out);

/* A block of which the first `size` bytes are committed. */
int arena_alloc(struct arena *arena, uint64_t size, uint64_t owner, struct arena_block *out);

/* Pairs with the load in reclaim(), which frees the block once that owner's lease has ended. */
static inline void arena_set_owner(const struct arena_block *block, uint64_t owner)
{
	atomic_store_explicit(&block->state->owner, owner, memory_order_release);
}

/* Never waits. Blocks smaller than a page keep their contents. */
void arena_free(struct arena *arena, const struct arena_block *block);

#endif
