#include "shmbuf/memory/heap.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

#define MAX_SPARES 4096

unsigned size_class_of(uint64_t size)
{
	return (size > 256 * KIB) + (size > 16 * MIB);
}

static struct block *block_new(struct heap *heap)
{
	struct block *block = heap->spares;

	if (likely(block)) {
		heap->spares = block->after;
		heap->spare_count--;
		return block;
	}
	block = calloc(1, sizeof(*block));
	if (!block)
		return NULL;
	block->buffer.record = status_claim();
	if (!block->buffer.record) {
		free(block);
		return NULL;
	}
	return block;
}

static void block_destroy(struct block *block)
{
	status_free(block->buffer.record);
	free(block);
}

static void block_discard(struct heap *heap, struct block *block)
{
	if (heap->spare_count == MAX_SPARES) {
		block_destroy(block);
		return;
	}
	block->after = heap->spares;
	heap->spares = block;
	heap->spare_count++;
}

void heap_init(struct heap *heap)
{
	TAILQ_INIT(&heap->slabs);
}

void heap_finish(struct heap *heap)
{
	for (struct block *block = heap->spares, *next; block; block = next) {
		next = block->after;
		block_destroy(block);
	}
}

int heap_add(struct heap *heap, struct segment *segment, unsigned size_class)
{
	struct slab *slab = malloc(sizeof(*slab));
	struct block *block = slab ? block_new(heap) : NULL;

	if (!block) {
		free(slab);
		return fail_alloc();
	}
	*slab = (struct slab){
		.segment = segment, .first = block, .fresh = segment->data, .size_class = size_class
	};
	block->buffer.data = segment->data;
	block->extent.size = segment->identity.size;
	block->slab = slab;
	block->is_hole = true;
	block->before = block->after = NULL;
	bins_insert(&heap->bins[size_class], &block->extent);
	TAILQ_INSERT_TAIL(&heap->slabs, slab, all);
	heap->size += block->extent.size;
	heap->cached += block->extent.size;
	heap->class_size[size_class] += block->extent.size;
	return 0;
}

static void split(struct block *block, struct block *rest, uint64_t size)
{
	rest->buffer.data = block->buffer.data + size;
	rest->extent.size = block->extent.size - size;
	rest->slab = block->slab;
	rest->is_hole = true;
	rest->before = block;
	rest->after = block->after;
	if (rest->after)
		rest->after->before = rest;
	block->after = rest;
	block->extent.size = size;
}

static void absorb_next(struct heap *heap, struct block *block)
{
	struct block *next = block->after;

	block->extent.size += next->extent.size;
	block->after = next->after;
	if (block->after)
		block->after->before = block;
	block_discard(heap, next);
}

/* The free blocks of a retired slab still merge, but are in no bin. */
static void unbin(struct heap *heap, struct block *block)
{
	if (!block->slab->retired)
		bins_remove(&heap->bins[block->slab->size_class], &block->extent);
}

SLOW_PATH static void make_hole(struct heap *heap, struct block *block)
{
	block->is_hole = true;
	if (block->after && block->after->is_hole) {
		unbin(heap, block->after);
		absorb_next(heap, block);
	}
	if (block->before && block->before->is_hole) {
		block = block->before;
		unbin(heap, block);
		absorb_next(heap, block);
	}
	if (!block->slab->retired)
		bins_insert(&heap->bins[block->slab->size_class], &block->extent);
}

static void merge_recycled(struct heap *heap)
{
	for (struct block *block; (block = heap->recycled);) {
		heap->recycled = block->next_recycled;
		make_hole(heap, block);
	}
}

SLOW_PATH static int carve(struct heap *heap, uint64_t size, struct block **out)
{
	struct bins *bins = &heap->bins[size_class_of(size)];

	merge_recycled(heap);
	heap->recycled_size = size;

	struct extent *extent = bins_find(bins, size);

	if (!extent)
		return -ENOSPC;

	struct block *block = container_of(extent, struct block, extent), *rest = NULL;

	if (extent->size > size) {
		rest = block_new(heap);
		if (!rest)
			return fail_alloc();
	}
	bins_remove(bins, extent);
	if (rest) {
		split(block, rest, size);
		bins_insert(bins, &rest->extent);
	}
	block->is_hole = false;
	block->is_fresh = block->buffer.data >= block->slab->fresh;
	block->slab->fresh = MAX(block->slab->fresh, block->buffer.data + size);
	*out = block;
	return 0;
}

int heap_alloc(struct heap *heap, uint64_t size, struct block **out)
{
	struct block *block = heap->recycled;
	int err = 0;

	if (likely(block && size == heap->recycled_size))
		heap->recycled = block->next_recycled;
	else
		err = carve(heap, size, &block);
	if (err)
		return err;

	struct segment *segment = block->slab->segment;

	if (!segment->live)
		heap->cached -= segment->identity.size;
	segment_add_live(segment, (int64_t)size);
	block->slab->used = true;
	heap->live += size;
	heap->peak_live = MAX(heap->peak_live, heap->live);
	block->holds = 1;
	*out = block;
	return 0;
}

void heap_free(struct heap *heap, struct block *block)
{
	struct slab *slab = block->slab;

	heap->live -= block->extent.size;
	heap->frees++;
	block->is_fresh = false;
	segment_add_live(slab->segment, -(int64_t)block->extent.size);
	if (!slab->segment->live)
		heap->cached += slab->segment->identity.size;
	slab->used = true;
	if (block->extent.size != heap->recycled_size || slab->retired) {
		if (!block->in_doubt)
			make_hole(heap, block);
		return;
	}
	/*
	 * Its first line is in a peer's cache, and the next allocation will write to it. On a GPU's
	 * address a prefetch is harmless.
	 */
	prefetch_to_write(block->buffer.data);
	block->next_recycled = heap->recycled;
	heap->recycled = block;
}

SLOW_PATH void heap_retire(struct heap *heap, struct slab *slab)
{
	if (slab->retired)
		return;
	merge_recycled(heap);
	for (struct block *block = slab->first; block; block = block->after)
		if (block->is_hole)
			unbin(heap, block);
	slab->retired = true;
	slab->segment->record->segment.retired = true;
	heap->class_size[slab->size_class] -= slab->segment->identity.size;
}

void heap_release_holes(struct heap *heap, struct slab *slab)
{
	struct segment *segment = slab->segment;

	for (const struct block *block = slab->first; block; block = block->after)
		if (block->is_hole)
			host_release_pages(segment, block->buffer.data - segment->data,
					   block->extent.size);

	uint64_t size = segment->identity.size;
	uint64_t released = size - MIN(size, MAX(host_resident_bytes(segment), segment->live));

	heap->size += slab->released - released;
	segment->record->segment.released = slab->released = released;
}

void heap_remove(struct heap *heap, struct slab *slab, struct slab_list *dropped)
{
	heap_retire(heap, slab);
	for (struct block *block = slab->first, *next; block; block = next) {
		next = block->after;
		block->in_doubt = false;
		block_discard(heap, block);
	}
	heap->size -= slab->segment->identity.size - slab->released;
	heap->cached -= slab->segment->identity.size;
	TAILQ_REMOVE(&heap->slabs, slab, all);
	TAILQ_INSERT_TAIL(dropped, slab, all);
}
