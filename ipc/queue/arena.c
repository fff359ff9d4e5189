/* The layout of a queue's memory: its header, the chunks of each size class, and its budget. */
#include "ipc/queue/arena.h"

#include "ipc/queue/held.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/memory/pool_config.h"
#include "shmbuf/memory/segment.h"
#include "shmbuf/status/status.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ARENA_MAGIC UINT64_C(0x3345555146554253) /* "SBUFQUE3" */
#define FIRST_CHUNK (512 * KIB)
#define MAX_CLASS_BYTES (UINT64_C(1) << 48)

/* Headroom is read each time that the arena grows past a multiple of this. */
#define HEADROOM_STEP HUGE_PAGE

unsigned arena_page_bits;
_Thread_local bool arena_ignores_budget;

__attribute__((constructor)) static void read_page_size(void)
{
	arena_page_bits = __builtin_ctz(getpagesize());
}

static uint64_t header_size(uint32_t slots)
{
	return round_up(sizeof(struct arena_header) + slots * sizeof(struct lease_slot),
			getpagesize());
}

static uint64_t chunk_units(unsigned size_class, unsigned chunk)
{
	return MAX(FIRST_CHUNK >> __builtin_ctzll(unit_size(size_class)), 1) << chunk;
}

static uint64_t chunk_states_size(unsigned size_class, unsigned chunk)
{
	return round_up(chunk_units(size_class, chunk) * sizeof(struct block_state), getpagesize());
}

static uint64_t chunk_size(unsigned size_class, unsigned chunk)
{
	return chunk_units(size_class, chunk) * unit_size(size_class) +
	       chunk_states_size(size_class, chunk);
}

static unsigned chunk_of(unsigned size_class, uint32_t unit)
{
	uint64_t first = chunk_units(size_class, 0);

	return __builtin_clzll(first) - __builtin_clzll(unit + first);
}

static uint32_t most_units(unsigned size_class)
{
	return MIN(UINT64_C(1) << (ARENA_INDEX_BITS - slab_bits(size_class)),
		   MAX_CLASS_BYTES >> __builtin_ctzll(unit_size(size_class))) -
	       1;
}

static int fail_damaged(void)
{
	return fail(EBADMSG, "the queue's memory is damaged");
}

uint64_t arena_used(const struct arena_header *header)
{
	return MAX(header->committed, 0) + header_size(header->slot_count);
}

uint64_t arena_idle(const struct arena_header *header)
{
	int64_t idle = header->idle;

	for (unsigned size_class = 0; class_has_slabs(size_class); size_class++)
		idle += header->classes[size_class].idle;
	return MAX(idle, 0);
}

uint64_t arena_states_size(const struct arena *arena, unsigned size_class)
{
	uint64_t size = 0;

	for (unsigned chunk = 0; chunk < ARENA_CHUNKS; chunk++)
		if (arena->header->classes[size_class].chunk_offsets[chunk])
			size += chunk_states_size(size_class, chunk);
	return size;
}

int arena_reserve(struct arena *arena, uint64_t size)
{
	struct arena_header *header = arena->header;
	int64_t committed = header->committed;
	uint64_t used;

	do {
		used = MAX(committed, 0) + header_size(header->slot_count);
		if (used + size > header->budget && !arena_ignores_budget)
			return fail(EDQUOT, "its budget is %s, of which %s is free",
				    format_size(header->budget).text,
				    format_size(header->budget - MIN(used, header->budget)).text);
	} while (!atomic_compare_exchange_weak(&header->committed, &committed, committed + size));
	if ((used + size) / HEADROOM_STEP == used / HEADROOM_STEP || !host_check_headroom(size))
		return 0;
	header->committed -= (int64_t)size;
	return -EDQUOT;
}

/* Of two processes that place a chunk at once, one leaves a gap. */
static int place_chunk(struct arena *arena, unsigned size_class, unsigned chunk)
{
	struct arena_header *header = arena->header;
	uint64_t size = chunk_size(size_class, chunk), unplaced = 0;
	uint64_t states = chunk_states_size(size_class, chunk);
	int err = arena_reserve(arena, states);

	if (err)
		return err;

	uint64_t offset = atomic_fetch_add(&header->end, round_up(size, HUGE_PAGE));

	err = arena_extend(arena, offset + size - states, states);
	if (!err && atomic_compare_exchange_strong(
			    &header->classes[size_class].chunk_offsets[chunk], &unplaced, offset))
		return 0;
	if (!err)
		arena_punch(arena, offset, size);
	header->committed -= (int64_t)states;
	return err;
}

SLOW_PATH static int map_chunk(struct arena *arena, unsigned size_class, unsigned chunk)
{
	uint64_t offset = arena->header->classes[size_class].chunk_offsets[chunk];
	uint64_t size = chunk_size(size_class, chunk);
	char *unmapped = NULL;
	void *data = NULL;

	if (!offset)
		return fail_damaged();

	int err = arena_map(arena, offset, size, &data);

	if (err)
		return err;
	if (!atomic_compare_exchange_strong(&arena->chunks[size_class][chunk], &unmapped, data))
		munmap(data, size);
	return 0;
}

/* The chunk is mapped before the unit is counted, so that a failure strands nothing. */
int arena_add_unit(struct arena *arena, unsigned size_class, struct arena_block *out)
{
	struct arena_class *shared = &arena->header->classes[size_class];
	uint32_t unit = shared->count;

	do {
		if (unit >= most_units(size_class))
			return fail(EDQUOT, "it has as many blocks of that size as it can number");

		unsigned chunk = chunk_of(size_class, unit);
		int err = shared->chunk_offsets[chunk] ? 0 : place_chunk(arena, size_class, chunk);

		if (!err && !arena->chunks[size_class][chunk])
			err = map_chunk(arena, size_class, chunk);
		if (err)
			return err;
	} while (!atomic_compare_exchange_strong(&shared->count, &unit, unit + 1));
	return arena_find_unit(arena, unit_id(size_class, unit), out);
}

/* Unless another process has added one since there were `count`. */
int arena_add_slot(struct arena *arena, uint32_t count)
{
	if (count >= MAX_LEASES)
		return fail(EUSERS, "more than %d processes hold memory of one queue", MAX_LEASES);

	int err = arena_extend(arena, 0, header_size(count + 1));

	if (!err)
		atomic_compare_exchange_strong(&arena->header->slot_count, &count, count + 1);
	return err;
}

int arena_find_unit(struct arena *arena, uint32_t id, struct arena_block *out)
{
	unsigned size_class = class_of(id);

	if (size_class >= ARENA_CLASSES)
		return fail_damaged();

	const struct arena_class *shared = &arena->header->classes[size_class];
	uint32_t unit = index_of(id) >> slab_bits(size_class);

	if (unit >= shared->count || unit >= most_units(size_class))
		return fail_damaged();

	unsigned chunk = chunk_of(size_class, unit);
	uint64_t size = unit_size(size_class), units = chunk_units(size_class, chunk);
	uint64_t place = unit + chunk_units(size_class, 0) - units;
	int err = arena->chunks[size_class][chunk] ? 0 : map_chunk(arena, size_class, chunk);

	if (err)
		return err;

	char *data = arena->chunks[size_class][chunk];

	*out = (struct arena_block){
		.id = unit_id(size_class, unit),
		.data = data + place * size,
		.capacity = size,
		.offset = shared->chunk_offsets[chunk] + place * size,
		.state = (struct block_state *)(data + units * size) + place,
	};
	return 0;
}

/* A slab's states run backwards from its end. */
struct arena_block block_in_unit(const struct arena_block *unit, uint32_t place)
{
	uint64_t size = class_size(class_of(unit->id));

	if (size == unit->capacity)
		return *unit;
	return (struct arena_block){
		.id = unit->id + place,
		.data = unit->data + place * size,
		.capacity = size,
		.offset = unit->offset + place * size,
		.state = (struct block_state *)(unit->data + unit->capacity) - 1 - place,
	};
}

MESSAGE_PATH int arena_find(struct arena *arena, uint32_t id, struct arena_block *out)
{
	struct arena_block unit;
	int err = arena_find_unit(arena, id, &unit);

	if (err)
		return err;
	*out = block_in_unit(&unit, id - unit.id);
	if (out->capacity < unit.capacity && out->data + out->capacity > (char *)out->state)
		return fail_damaged();
	return 0;
}

int arena_visit(struct arena *arena, unsigned size_class,
		void (*visit)(const struct arena_block *block, void *context), void *context)
{
	uint32_t blocks = unit_blocks(size_class);

	for (uint32_t index = 0; index < arena->header->classes[size_class].count; index++) {
		struct arena_block unit;
		int err = arena_find_unit(arena, unit_id(size_class, index), &unit);

		if (err)
			return err;

		/* Reading a slab that has no memory would give it some. */
		for (uint32_t place = 0; place < blocks && unit.state->committed; place++) {
			struct arena_block block = block_in_unit(&unit, place);

			visit(&block, context);
		}
	}
	return 0;
}

static int write_header(int fd, const struct shmbuf_pool_options *wanted,
			const struct shmbuf_pool_options *limits)
{
	const char *variable = getenv("SHMBUF_BUDGET");
	uint64_t limit = host_file_size_limit();
	bool one_file = limit >= MAX_CLASS_BYTES;

	/* The clock counts whole seconds, and is read once in each. */
	struct arena_header header = {
		.magic = ARENA_MAGIC,
		.budget = limits->budget,
		.gpu_budget = wanted->budget || (variable && *variable) ? limits->budget : 0,
		.cache_limit = limits->cache_limit,
		.file_size = one_file ? UINT64_MAX : limit / HUGE_PAGE * HUGE_PAGE,
		.idle_seconds = pool_options_expire(wanted) ? IDLE_SECONDS - 1 : 0,
		.end = round_up(header_size(MAX_LEASES), HUGE_PAGE),
	};
	int err = host_check_memfd_size(header.end);

	if (err)
		return err;
	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++)
		header.classes[size_class] = (struct arena_class){ NO_BLOCK, NO_BLOCK };
	errno = ENOSPC; /* a short write sets none */
	if (pwrite(fd, &header, sizeof(header), 0) != sizeof(header) ||
	    ftruncate(fd, (off_t)(one_file ? header.end : header.file_size)) ||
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
	err = write_header(fd, &wanted, &limits);
	if (err)
		close(fd);
	return err ? err : fd;
}

int arena_read_header(int fd, struct arena_header *out)
{
	ssize_t got = pread(fd, out, sizeof(*out), 0);

	if (got < 0 && errno != ESPIPE)
		return fail_errno("cannot read descriptor %d as a queue", fd);
	if (got != sizeof(*out) || out->magic != ARENA_MAGIC || out->file_size < HUGE_PAGE)
		return fail(EBADMSG, "descriptor %d is not a queue of this version of shmbuf", fd);
	return 0;
}

int arena_attach(int fd, struct arena **out)
{
	struct arena *arena = calloc(1, sizeof(*arena));
	struct arena_header copy;
	struct stat info;
	void *header;

	if (!arena)
		return fail_alloc();
	arena->refs = 1;
	arena->fd = fd;
	arena->kept_fd = -1;

	int err = arena_read_header(fd, &copy);

	if (!err && fstat(fd, &info))
		err = fail_errno("cannot read descriptor %d as a queue", fd);
	if (!err) {
		arena->inode = info.st_ino;
		arena->file_size = copy.file_size;
		err = roles_take(arena);
	}
	if (!err)
		err = arena_map(arena, 0, header_size(MAX_LEASES), &header);
	if (err) {
		free(arena);
		return err;
	}
	fcntl(fd, F_SETFD, FD_CLOEXEC);
	arena->header = header;
	locks_sweep(arena);
	*out = arena;
	return 0;
}

bool arena_is_in_use(const struct arena *arena)
{
	const struct lease *lease = arena->lease;

	return arena->refs > 1 + !!lease || (lease && lease->refs > 1);
}

void arena_prepare_to_close(struct arena *arena)
{
	fork_block();
	int fd = arena->file_size == UINT64_MAX ? arena_reopen(arena) : -1;

	if (fd >= 0 && !fds_are_scarce(fd)) {
		fd_disown(fd);
		arena->kept_fd = fd;
	} else {
		fd_close(fd);
		held_make_private(arena);
	}
	fork_unblock();
}

/*
 * The whole file stays while a block is in use, or a forked child has its descriptor. So the idle
 * blocks are given up first, unless another process is there to use them or give them back.
 */
void arena_close(struct arena *arena)
{
	struct lease *lease = arena->lease;
	bool in_use = arena_is_in_use(arena);

	arena->closed = true;
	if (in_use)
		status_note_unrecorded();
	lease_retire(lease);

	bool trims =
		in_use || (arena_idle(arena->header) > FIRST_CHUNK && !leases_any_current(arena));

	if (trims && !lease_get(arena, &lease)) {
		lease_retire(lease);
		change_begin(lease);
		arena_trim_all(arena);
		change_end(lease);
		lease_unref(lease);
	}
	fork_block();
	lease_unref(arena->lease);
	arena->lease = NULL;
	close(arena->fd);
	arena->fd = -1;
	fork_unblock();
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
	if (arena->role_mapping)
		munmap(arena->role_mapping, 1);
	locks_sweep(arena);
	if (arena->kept_fd >= 0)
		close(arena->kept_fd);
	munmap(arena->header, header_size(MAX_LEASES));
	free(arena);
}
