/* The allocator in a queue's memory: power-of-two size classes, each with lock-free stacks. */
#include "ipc/queue/arena.h"

#include "ipc/queue/lease.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/memory/pool_config.h"
#include "shmbuf/memory/segment.h"
#include "shmbuf/status/status.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define ARENA_MAGIC UINT64_C(0x3245555146554253) /* "SBUFQUE2" */
#define FIRST_CHUNK (64 * KIB)
#define MAX_INDEX ((UINT32_C(1) << ARENA_INDEX_BITS) - 1)

/* Headroom is read each time that the arena grows past a multiple of this. */
#define HEADROOM_STEP HUGE_PAGE

static uint64_t class_size(unsigned size_class)
{
	return ARENA_SMALLEST << size_class;
}

static uint32_t block_id(unsigned size_class, uint32_t index)
{
	return size_class << ARENA_INDEX_BITS | index;
}

static uint64_t chunk_blocks(unsigned size_class, unsigned chunk)
{
	return MAX(FIRST_CHUNK / class_size(size_class), 1) << chunk;
}

static uint64_t chunk_size(unsigned size_class, unsigned chunk)
{
	return chunk_blocks(size_class, chunk) *
	       (class_size(size_class) + sizeof(struct block_state));
}

static int fail_damaged(void)
{
	return fail(EBADMSG, "the queue's memory is damaged");
}

int arena_reopen(const struct arena *arena)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", arena->fd);

	int fd = OWNED_FD(open(path, O_RDWR | O_CLOEXEC));

	return fd < 0 ? fail_errno("cannot reopen the queue's memory through /proc") : fd;
}

static int map_range(const struct arena *arena, uint64_t offset, uint64_t size, void **data)
{
	uint64_t inode;
	int fd = arena_reopen(arena);
	int err = fd < 0 ? fd : memfd_map_range(fd, offset, size, data, &inode);

	fd_close(fd);
	return err;
}

/* Also lengthens the file, which ftruncate() could not do safely beside another process. */
static int extend(int fd, uint64_t offset, uint64_t size)
{
	if (TEMP_FAILURE_RETRY(fallocate(fd, 0, (off_t)offset, (off_t)size)))
		return fail_errno("cannot add %s to the queue's memory", format_size(size).text);
	return 0;
}

/* Whoever first needs a chunk places it; of two who do so at once, one leaves a gap. */
static int place_chunk(struct arena *arena, unsigned size_class, unsigned chunk)
{
	uint64_t size = chunk_size(size_class, chunk), unplaced = 0;
	uint64_t states = chunk_blocks(size_class, chunk) * sizeof(struct block_state);
	uint64_t offset = atomic_fetch_add(&arena->header->end, round_up(size, HUGE_PAGE));
	int err = states < HEADROOM_STEP ? 0 : host_check_headroom(states);

	if (!err)
		err = extend(arena->fd, offset + size - states, states);
	if (err)
		return err;
	atomic_compare_exchange_strong(&arena->header->classes[size_class].chunk_offsets[chunk],
				       &unplaced, offset);
	return 0;
}

static int map_chunk(struct arena *arena, unsigned size_class, unsigned chunk)
{
	_Atomic uint64_t *offset = &arena->header->classes[size_class].chunk_offsets[chunk];
	uint64_t size = chunk_size(size_class, chunk);
	char *unmapped = NULL;
	void *data;
	int err = *offset ? 0 : place_chunk(arena, size_class, chunk);

	if (!err)
		err = map_range(arena, *offset, size, &data);
	if (err)
		return err;
	if (!atomic_compare_exchange_strong(&arena->chunks[size_class][chunk], &unmapped, data))
		munmap(data, size);
	return 0;
}

int arena_find(struct arena *arena, uint32_t id, struct arena_block *out)
{
	unsigned size_class = id >> ARENA_INDEX_BITS;
	uint32_t index = id & MAX_INDEX;

	if (size_class >= ARENA_CLASSES || index == MAX_INDEX ||
	    index >= arena->header->classes[size_class].count ||
	    index > ((uint64_t)1 << 48) / class_size(size_class))
		return fail_damaged();

	uint64_t first = chunk_blocks(size_class, 0), size = class_size(size_class);
	unsigned chunk = __builtin_clzll(first) - __builtin_clzll(index + first);
	uint64_t blocks = first << chunk, place = index + first - blocks;
	int err = arena->chunks[size_class][chunk] ? 0 : map_chunk(arena, size_class, chunk);

	if (err)
		return err;

	char *data = arena->chunks[size_class][chunk];

	*out = (struct arena_block){
		.id = id,
		.data = data + place * size,
		.capacity = size,
		.offset = arena->header->classes[size_class].chunk_offsets[chunk] + place * size,
		.state = (struct block_state *)(data + blocks * size) + place,
	};
	return 0;
}

/* The tag changes with every push and pop, so that a stale exchange fails. */
static uint64_t next_top(uint64_t top, uint32_t id)
{
	return ((top >> 32) + 1) << 32 | id;
}

static void push(_Atomic uint64_t *stack, const struct arena_block *block)
{
	uint64_t top = *stack;

	do
		block->state->next_free = (uint32_t)top;
	while (!atomic_compare_exchange_weak(stack, &top, next_top(top, block->id)));
}

/* @return 0, -ENOENT if the stack is empty, or another negative errno. */
static int pop(struct arena *arena, _Atomic uint64_t *stack, struct arena_block *out)
{
	for (uint64_t top = *stack; (uint32_t)top != NO_BLOCK;) {
		int err = arena_find(arena, (uint32_t)top, out);

		if (err ||
		    atomic_compare_exchange_weak(stack, &top, next_top(top, out->state->next_free)))
			return err;
	}
	return -ENOENT;
}

static bool has_own_pages(const struct arena_block *block)
{
	return block->capacity >= (uint64_t)getpagesize();
}

static int pop_cached(struct arena *arena, unsigned size_class, struct arena_block *out)
{
	int err = pop(arena, &arena->header->classes[size_class].cached, out);

	if (!err && has_own_pages(out))
		arena->header->idle -= (int64_t)out->state->committed;
	return err;
}

/* Stop counting a block that is on no stack, and give its pages, if it has any, to the system. */
static void decommit(struct arena *arena, const struct arena_block *block)
{
	arena->header->committed -= (int64_t)atomic_exchange(&block->state->committed, 0);
	if (has_own_pages(block))
		madvise(block->data, block->capacity, MADV_REMOVE);
	push(&arena->header->classes[block->id >> ARENA_INDEX_BITS].decommitted, block);
}

void arena_free(struct arena *arena, const struct arena_block *block)
{
	struct arena_header *header = arena->header;
	int64_t committed = (int64_t)block->state->committed;

	arena_set_owner(block, OWNER_NONE);
	if (has_own_pages(block)) {
		if (arena->closed || header->idle + committed > (int64_t)header->cache_limit) {
			decommit(arena, block);
			return;
		}
		header->idle += committed;
	}
	push(&header->classes[block->id >> ARENA_INDEX_BITS].cached, block);
}

/* Free the blocks of a class whose lease has ended. */
static void reclaim(struct arena *arena, unsigned size_class)
{
	uint64_t known = OWNER_NONE;
	bool alive = true;
	struct arena_block block;

	for (uint32_t index = 0; index < arena->header->classes[size_class].count; index++) {
		if (arena_find(arena, block_id(size_class, index), &block))
			return;

		uint64_t owner = block.state->owner;

		if (owner < FIRST_LEASE)
			continue;
		if (owner != known)
			alive = lease_is_alive(arena, owner);
		known = owner;
		if (!alive &&
		    atomic_compare_exchange_strong(&block.state->owner, &owner, OWNER_NONE))
			arena_free(arena, &block);
	}
}

/* Blocks under a page keep their pages, but stop counting: a backlog must not use up the budget. */
static void trim(struct arena *arena)
{
	struct arena_block block;

	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++) {
		if (class_size(size_class) >= (uint64_t)getpagesize())
			reclaim(arena, size_class);
		while (!pop_cached(arena, size_class, &block))
			decommit(arena, &block);
	}
}

/* Before each of the first blocks is added, and then about eight times for each doubling. */
static bool reclaim_is_due(uint32_t count)
{
	return count < 64 || __builtin_ctz(count) + __builtin_clz(count) >= 28;
}

static int take_block(struct arena *arena, unsigned size_class, struct arena_block *out)
{
	struct arena_class *shared = &arena->header->classes[size_class];
	int err = pop_cached(arena, size_class, out);

	if (err == -ENOENT && reclaim_is_due(shared->count)) {
		reclaim(arena, size_class);
		err = pop_cached(arena, size_class, out);
	}
	if (err == -ENOENT)
		err = pop(arena, &shared->decommitted, out);
	if (err != -ENOENT)
		return err;

	uint32_t index = shared->count;

	do {
		if (index >= MAX_INDEX)
			return fail(ENOMEM, "a queue holds at most %u items", MAX_INDEX);
	} while (!atomic_compare_exchange_weak(&shared->count, &index, index + 1));
	return arena_find(arena, block_id(size_class, index), out);
}

static int check_room(const struct arena *arena, uint64_t more)
{
	uint64_t committed = MAX(arena->header->committed, 0), budget = arena->header->budget;

	if (committed + more > budget)
		return fail(ENOMEM, "its budget is %s", format_size(budget).text);
	if ((committed + more) / HEADROOM_STEP == committed / HEADROOM_STEP)
		return 0;
	return host_check_headroom(more);
}

static int commit(struct arena *arena, const struct arena_block *block, uint64_t size)
{
	uint64_t unit = MIN(block->capacity, HUGE_PAGE), end = round_up(size, unit);
	uint64_t start = block->state->committed;

	if (start >= end)
		return 0;

	int err = check_room(arena, end - start);

	if (err) {
		trim(arena);
		err = check_room(arena, end - start);
	}
	for (uint64_t at = start; !err && at < end; at += unit) {
		if (unit < HUGE_PAGE ||
		    !memfd_commit_huge(arena->fd, block->offset + at, block->data + at))
			err = memfd_commit(arena->fd, block->offset + at, block->data + at, unit);
		if (err)
			break;
		block->state->committed = at + unit;
		arena->header->committed += (int64_t)unit;
	}
	return err;
}

int arena_alloc(struct arena *arena, uint64_t size, uint64_t owner, struct arena_block *out)
{
	if (size > class_size(ARENA_CLASSES - 1))
		return fail(ENOMEM, "a queue cannot hold %s in one piece", format_size(size).text);

	unsigned size_class = __builtin_clzll(ARENA_SMALLEST - 1) -
			      __builtin_clzll(MAX(size, ARENA_SMALLEST) - 1);
	int err = take_block(arena, size_class, out);

	if (err)
		return err;
	if (out->capacity < size)
		return fail_damaged();
	arena_set_owner(out, owner);
	err = commit(arena, out, MAX(size, 1));
	if (err)
		arena_free(arena, out);
	return err;
}

static int write_header(int fd, const struct shmbuf_pool_options *limits)
{
	struct arena_header header = { .magic = ARENA_MAGIC,
				       .budget = limits->budget,
				       .cache_limit = limits->cache_limit,
				       .end = round_up(sizeof(header), HUGE_PAGE) };

	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++)
		header.classes[size_class] = (struct arena_class){ NO_BLOCK, NO_BLOCK };
	errno = ENOSPC; /* a short write sets none */
	if (pwrite(fd, &header, sizeof(header), 0) != sizeof(header) ||
	    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL))
		return fail_errno("cannot make a queue's memory");
	return 0;
}

/* Forked children keep the descriptor, so it is not one of fd_own()'s. */
int arena_create_file(uint64_t budget, uint64_t cache_limit)
{
	struct shmbuf_pool_options wanted = { .budget = budget, .cache_limit = cache_limit };
	struct shmbuf_pool_options limits;
	int err = pool_options_resolve(&wanted, &limits);

	if (err)
		return err;

	int fd = memfd_create(QUEUE_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);

	if (fd < 0)
		return fail_errno("cannot make a queue's memory");
	err = write_header(fd, &limits);
	if (err)
		close(fd);
	return err ? err : fd;
}

int arena_read_header(int fd, struct arena_header *out)
{
	ssize_t got = pread(fd, out, sizeof(*out), 0);

	if (got < 0 && errno != ESPIPE)
		return fail_errno("cannot read descriptor %d as a queue", fd);
	if (got != sizeof(*out) || out->magic != ARENA_MAGIC)
		return fail(EBADMSG, "descriptor %d is not a queue of this version of shmbuf", fd);
	return 0;
}

int arena_attach(int fd, struct arena **out)
{
	struct arena *arena = calloc(1, sizeof(*arena));
	struct arena_header copy;
	void *header;

	if (!arena)
		return fail_alloc();
	arena->refs = 1;
	arena->fd = fd;

	int err = arena_read_header(fd, &copy);

	if (!err)
		err = presence_mark(fd);
	if (!err)
		err = map_range(arena, 0, sizeof(copy), &header);
	if (err) {
		free(arena);
		return err;
	}
	fcntl(fd, F_SETFD, FD_CLOEXEC);
	arena->header = header;
	*out = arena;
	return 0;
}

/* A block that is still in use keeps the whole file, so the idle ones are given up first. */
void arena_close(struct arena *arena)
{
	arena->closed = true;
	lease_unref(arena->lease);
	arena->lease = NULL;
	if (arena->refs > 1) {
		trim(arena);
		status_note_unrecorded();
	}
	close(arena->fd);
	arena->fd = -1;
	arena_unref(arena);
}

void arena_unref(struct arena *arena)
{
	if (--arena->refs)
		return;
	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++)
		for (unsigned chunk = 0; chunk < ARENA_CHUNKS; chunk++)
			if (arena->chunks[size_class][chunk])
				munmap(arena->chunks[size_class][chunk],
				       chunk_size(size_class, chunk));
	munmap(arena->header, sizeof(*arena->header));
	free(arena);
}
