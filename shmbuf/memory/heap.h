/*
 * Carves segments into blocks. All bookkeeping is in private memory, so it serves host and device
 * segments alike. The pool's lock guards every call.
 */
#ifndef SHMBUF_MEMORY_HEAP_H
#define SHMBUF_MEMORY_HEAP_H

#include "shmbuf/memory/bins.h"
#include "shmbuf/memory/buffer.h"

/* Blocks of very different sizes never share a segment, so a small one cannot pin a large one. */
#define SIZE_CLASSES 3

struct block {
	struct shmbuf_buffer buffer;
	uint32_t holds; /* one for all of its handles, and one for each loan; 0 when it is free */
	bool is_hole;	/* free, and not among the recycled */
	bool is_fresh;	/* no block has had its memory before, so it is zeroed */
	bool in_doubt;	/* a process that has vanished may read it, so it never becomes a hole */
	struct extent extent;
	struct slab *slab;
	struct block *before, *after; /* by address */
	struct block *next_recycled;
};

/* A segment, as its owner sees it. */
struct slab {
	struct segment *segment;
	struct block *first;
	char *fresh; /* no block has reached past here */
	unsigned size_class;
	bool retired;	   /* nothing more is allocated from it */
	bool in_doubt;	   /* it has such a block */
	bool used;	   /* a block has come or gone since the pool last looked */
	int64_t used_ns;   /* when it last found so */
	uint64_t released; /* of a retired one: the bytes that the kernel has taken back */
	TAILQ_ENTRY(slab) all;
};

TAILQ_HEAD(slab_list, slab);

struct heap {
	struct slab_list slabs; /* oldest first */
	uint64_t size;		/* of the slabs, less what they have released */
	uint64_t live, peak_live;
	uint64_t frees;	 /* so far */
	uint64_t cached; /* in slabs with no live block */
	uint64_t class_size[SIZE_CLASSES];

	/*
	 * Programs ask for one size again and again, so freed blocks of the size last asked for
	 * stay whole, the warmest first. They merge when anything else happens.
	 */
	struct block *recycled;
	uint64_t recycled_size;

	struct block *spares;
	unsigned spare_count;
	struct bins bins[SIZE_CLASSES];
};

unsigned size_class_of(uint64_t size);

void heap_init(struct heap *heap);
void heap_finish(struct heap *heap);

int heap_add(struct heap *heap, struct segment *segment, unsigned size_class);

/* Returns 0, -ENOSPC (with no sentence) if nothing fits, or -ENOMEM. `size` is aligned. */
int heap_alloc(struct heap *heap, uint64_t size, struct block **out);
void heap_free(struct heap *heap, struct block *block);

void heap_retire(struct heap *heap, struct slab *slab);

/* Give the free pages of a retired host slab back to the kernel. */
void heap_release_holes(struct heap *heap, struct slab *slab);

/* Move a slab with no live block to `dropped`. The caller destroys its segment and frees it. */
void heap_remove(struct heap *heap, struct slab *slab, struct slab_list *dropped);

#endif
