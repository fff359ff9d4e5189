/* Keeps the blocks that a consumer holds private across a fork. */
#include "ipc/queue/held.h"

#include "shmbuf/base/process.h"

#include <stdlib.h>
#include <sys/mman.h>

/* Those that have whole pages to themselves. Guarded by fork_block(). */
static LIST_HEAD(, held_block) blocks;
static _Atomic size_t block_count;

static bool has_own_pages(const struct held_block *held)
{
	return held->size && !class_has_slabs(class_of(held->block.id));
}

static uint64_t mapped_size(const struct held_block *held)
{
	return round_up(held->size, UINT64_C(1) << arena_page_bits);
}

/* Move a block's shared mapping, or with `keep` duplicate it. It may span several files. */
static bool remap(const struct held_block *held, char *from, char *to, bool keep)
{
	uint64_t size = mapped_size(held), file_size = held->lease->arena->file_size;

	for (uint64_t done = 0, length; done < size; done += length) {
		length = MIN(size - done, file_size - (held->block.offset + done) % file_size);
		if (mremap(from + done, keep ? 0 : length, length, MREMAP_MAYMOVE | MREMAP_FIXED,
			   to + done) == MAP_FAILED)
			return false;
	}
	return true;
}

/* The block stays shared if the process has no mappings or descriptors left. */
static void make_private(struct held_block *held)
{
	const struct arena_block *block = &held->block;
	uint64_t size = mapped_size(held);
	char *shared = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (shared == MAP_FAILED)
		return;
	if (!remap(held, block->data, shared, true))
		munmap(shared, size);
	else if (!arena_map_private(held->lease->arena, block->offset, size, block->data) ||
		 !remap(held, shared, block->data, false))
		held->shared = shared;
}

void held_make_private(const struct arena *arena)
{
	struct held_block *held;

	fork_block();
	LIST_FOREACH(held, &blocks, all)
		if (!held->shared && (!arena || held->lease->arena == arena))
			make_private(held);
	fork_unblock();
}

static void before_fork(void)
{
	held_make_private(NULL);
}

__attribute__((constructor)) static void register_fork_handler(void)
{
	pthread_atfork(before_fork, NULL, NULL);
}

size_t held_count(void)
{
	return block_count;
}

void held_claim(struct held_block *held, struct lease *lease)
{
	arena_set_owner(&held->block, lease->id);
	held->lease = lease_ref(lease);
	if (!has_own_pages(held))
		return;
	fork_block();
	LIST_INSERT_HEAD(&blocks, held, all);
	block_count++;
	fork_unblock();
}

/* Returns whether the block is mapped as the arena needs it. */
static bool share_again(struct held_block *held)
{
	if (!has_own_pages(held))
		return true;
	fork_block();
	bool shared = !held->shared || remap(held, held->shared, held->block.data, false);

	LIST_REMOVE(held, all);
	block_count--;
	fork_unblock();
	return shared;
}

/* One that cannot be shared again keeps its lease, and so is reclaimed when the process ends. */
void held_release(void *context)
{
	struct held_block *held = context;

	if (held->lease && share_again(held))
		lease_return(held->lease, &held->block);
	free(held);
}
