/*
 * An arena is one growing memfd, in which every process that has it allocates and frees blocks.
 * Unlike a pool's, a block here outlives the process that allocated it, with no descriptor in
 * flight. arena.c has its layout, files.c its memory, and alloc.c its allocator.
 *
 * No lock is shared, so a stopped process delays no one. Each step is one atomic operation, ordered
 * so that a death between two of them can strand a block until the next sweep (sweep.h), but never
 * leaves it in use twice. Whatever is read from the file is checked before it becomes an address.
 */
#ifndef IPC_QUEUE_ARENA_H
#define IPC_QUEUE_ARENA_H

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/util.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

#define ARENA_CLASSES 40 /* class c holds blocks of ARENA_SMALLEST << c bytes */
#define ARENA_SMALLEST UINT64_C(32)
#define ARENA_INDEX_BITS 26
#define ARENA_CHUNKS ARENA_INDEX_BITS /* of one class; each is twice the size of the one before */
#define ARENA_ROOT_SIZE 512
#define MAX_LEASES 16384

/* The first two classes hold one type each, so a stale reader always finds that type, or zeros. */
enum {
	NODE_CLASS,
	TICKET_CLASS, /* freeing one clears its first word */
	FIRST_DATA_CLASS
};

/* A block's id is its class, above its index within the class. */
#define NO_BLOCK UINT32_MAX

/* Who has a block: one of these, or a lease (lease.h). */
#define OWNER_NONE 0
#define OWNER_QUEUE 1
#define FIRST_LEASE (UINT64_C(1) << 32)

/*
 * Memory is committed and given back in units. A block of a page or more is a unit. Smaller blocks
 * share a slab, which also holds their states, and has the id of its first block.
 */
struct arena_class {
	/* Stacks of free blocks, and of units with no memory. A top is `tag << 32 | id`. */
	_Alignas(CACHE_LINE) _Atomic uint64_t cached;
	_Atomic uint64_t decommitted;
	_Atomic int64_t idle;		/* bytes in `cached`, if they are in slabs */
	_Atomic uint32_t oldest_freed;	/* about the least `freed_at` in `cached`; 0: none to age */
	_Atomic uint32_t count;		/* of units */
	_Atomic uint32_t since_reclaim; /* units committed */
	_Alignas(CACHE_LINE) _Atomic uint64_t chunk_offsets[ARENA_CHUNKS];
};

struct lease_slot {
	_Alignas(CACHE_LINE) _Atomic uint64_t lease; /* 0 if the slot is free */
	_Atomic uint64_t changes;		     /* those ever begun << 32 | those under way */
	_Atomic uint64_t process;		     /* unlike a pid, unique across namespaces */
	_Atomic pid_t pid;
	_Atomic bool blocked; /* it frees nothing until it gets an item */
	_Atomic bool current; /* it is the lease of an open handle */
};

struct arena_header {
	_Alignas(CACHE_LINE) char root[ARENA_ROOT_SIZE]; /* the queue's; starts zeroed */
	uint64_t magic;
	uint64_t budget;
	uint64_t gpu_budget; /* 0 unless a budget was given */
	uint64_t cache_limit;
	uint64_t file_size; /* at which the next file begins; UINT64_MAX if there is one only */
	_Atomic uint64_t lock_folder; /* which one has the lock files, if there are any */
	uint32_t idle_seconds;	      /* after which a free block's memory goes back; 0: never */
	_Atomic uint32_t reclaim_at;  /* when to look for blocks of ended leases; 0: no need */
	_Atomic uint32_t reaped_at;   /* one process in each second looks for ended leases */
	_Atomic bool sweep_wanted;
	_Atomic uint32_t slot_count;
	_Atomic uint64_t end;	 /* of the part of the file that chunks have */
	_Atomic uint64_t leases; /* how many were ever made */

	_Alignas(CACHE_LINE) _Atomic int64_t committed; /* in units and the chunks' states */
	_Atomic int64_t idle;				/* in free blocks of a page or more */
	struct arena_class classes[ARENA_CLASSES];
	struct lease_slot slots[];
};

/* A chunk is a run of units, then one of these for each. */
struct block_state {
	_Atomic uint64_t owner;
	_Atomic uint64_t committed; /* bytes from a unit's start; written by whoever has it */
	_Atomic uint32_t next_free;
	_Atomic uint32_t freed_at;
};

/* One process's view. A forked child goes on using its copy. */
struct arena {
	_Atomic uint32_t refs; /* the handle's, and one for each lease */
	_Atomic bool closed;
	int fd;	     /* never mapped, so that its lock goes when it is closed */
	int kept_fd; /* once `fd` is closed, one with no lock, for the blocks still held; or -1 */
	uint64_t inode, file_size;
	const _Atomic int *chain; /* the handle's, for the later files; guarded by fork_block() */
	bool has_lock_files;
	_Atomic bool has_withdrawn;
	void *_Atomic role_mapping; /* holds the lock file of the kind that it last kept */
	struct arena_header *header;
	struct lease *lease; /* guarded by fork_block() */
	char *_Atomic chunks[ARENA_CLASSES][ARENA_CHUNKS];
};

/* A block, or a unit. */
struct arena_block {
	uint32_t id;
	char *data;
	uint64_t capacity;
	uint64_t offset; /* in the file */
	struct block_state *state;
};

extern unsigned arena_page_bits;

/* Set while this thread requeues an item, which must not be lost for lack of budget. */
extern _Thread_local bool arena_ignores_budget;

#define SLAB_PAGE_BITS 3

static inline uint64_t class_size(unsigned size_class)
{
	return ARENA_SMALLEST << size_class;
}

static inline bool class_has_slabs(unsigned size_class)
{
	return !(class_size(size_class) >> arena_page_bits);
}

/* How many low bits of an index tell the blocks of a unit apart. */
static inline unsigned slab_bits(unsigned size_class)
{
	return class_has_slabs(size_class)
		       ? arena_page_bits + SLAB_PAGE_BITS - __builtin_ctzll(class_size(size_class))
		       : 0;
}

static inline uint64_t unit_size(unsigned size_class)
{
	return class_size(size_class) << slab_bits(size_class);
}

static inline uint32_t unit_blocks(unsigned size_class)
{
	return class_has_slabs(size_class) ? unit_size(size_class) / (class_size(size_class) +
								      sizeof(struct block_state))
					   : 1;
}

static inline unsigned class_of(uint32_t id)
{
	return id >> ARENA_INDEX_BITS;
}

static inline uint32_t index_of(uint32_t id)
{
	return id % (UINT32_C(1) << ARENA_INDEX_BITS);
}

static inline uint32_t unit_id(unsigned size_class, uint32_t unit)
{
	return size_class << ARENA_INDEX_BITS | unit << slab_bits(size_class);
}

/* The clock of `freed_at` and `reclaim_at`. Never 0. */
static inline uint32_t arena_seconds(void)
{
	return coarse_now_ns() / NS_PER_S + 1;
}

/* ---- arena.c ---- */

/* Returns a descriptor to attach, or a negative errno. The limits have a pool's defaults. */
int arena_create_file(uint64_t budget, uint64_t cache_limit);

/* Takes `fd` on success only. */
int arena_attach(int fd, struct arena **out);

/* Copy the header of an arena that this process need not be using. */
int arena_read_header(int fd, struct arena_header *out);

/* Whether this process holds blocks. If so, make the second call while the files can be opened. */
bool arena_is_in_use(const struct arena *arena);
void arena_prepare_to_close(struct arena *arena);

/* Give up the handle. Leased blocks stay valid. */
void arena_close(struct arena *arena);
void arena_unref(struct arena *arena);

/* Map it if need be. @return 0, or -EBADMSG for an id that was never given out. */
int arena_find(struct arena *arena, uint32_t id, struct arena_block *out);
int arena_find_unit(struct arena *arena, uint32_t id, struct arena_block *out);

/* The block at `place`, which is less than unit_blocks(). */
struct arena_block block_in_unit(const struct arena_block *unit, uint32_t place);

/* Call `visit` for each block of a class that has memory, whether it is free or not. */
int arena_visit(struct arena *arena, unsigned size_class,
		void (*visit)(const struct arena_block *block, void *context), void *context);

/* A unit that was never used, and has no memory. */
int arena_add_unit(struct arena *arena, unsigned size_class, struct arena_block *out);
int arena_add_slot(struct arena *arena, uint32_t count);

/* The bytes of a class's states. */
uint64_t arena_states_size(const struct arena *arena, unsigned size_class);

/* All that the kernel holds for the file, and the part of that in free blocks. */
uint64_t arena_used(const struct arena_header *header);
uint64_t arena_idle(const struct arena_header *header);

/* Count `size` more bytes. @return 0, or -EDQUOT if the budget or the machine lacks them. */
int arena_reserve(struct arena *arena, uint64_t size);

/* ---- files.c ---- */

/* A new description of the first file, to be closed with fd_close(); or a negative errno. */
int arena_reopen(const struct arena *arena);

/* `offset` is a multiple of HUGE_PAGE. */
int arena_map(const struct arena *arena, uint64_t offset, uint64_t size, void **data);

/* Map a range copy-on-write, in place of what is at `data`. */
int arena_map_private(const struct arena *arena, uint64_t offset, uint64_t size, char *data);

/* Commit a range that need not be mapped, or give it back. */
int arena_extend(const struct arena *arena, uint64_t offset, uint64_t size);
void arena_punch(const struct arena *arena, uint64_t offset, uint64_t size);

/* Commit a range that is mapped at `data`, and lies within one huge page. */
int arena_commit(const struct arena *arena, uint64_t offset, char *data, uint64_t size);

/* ---- alloc.c. Call these between change_begin() and change_end(). ---- */

/* A block of which the first `size` bytes are committed. May give -EDQUOT, as above. */
int arena_alloc(struct arena *arena, uint64_t size, uint64_t owner, struct arena_block *out);

/* The memory that such a block takes, not counting its state. */
uint64_t arena_cost(uint64_t size);

/* Pairs with the load in reclaim_block(), which frees the block once that lease has ended. */
static inline void arena_set_owner(const struct arena_block *block, uint64_t owner)
{
	atomic_store_explicit(&block->state->owner, owner, memory_order_release);
}

/* Never waits. */
void arena_free(struct arena *arena, const struct arena_block *block);

/* Give back the memory of a unit that is on no stack, and none of whose blocks is. */
void arena_decommit(struct arena *arena, const struct arena_block *unit);

/* Give back each unit of a class whose blocks were all freed by the second `freed_by`. */
void arena_trim(struct arena *arena, unsigned size_class, uint32_t freed_by);
void arena_trim_all(struct arena *arena);

#endif
