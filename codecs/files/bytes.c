/* Allocating, mapping, reading, checksumming and byte-swapping runs of bytes. */
#include "codecs/files/bytes.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/memory/segment.h"
#include "shmbuf/simd/isa.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* A pool commits its memory at once, and a stream may claim far more than it brings. */
#define LARGEST_POOLED (32 * MIB)

/* malloc() recycles smaller blocks too, and needs no segment and no progress thread. */
#define SMALLEST_POOLED (128 * KIB)

#define BLOCKS_PER_BATCH 1024
#define SWAP_CHUNK (256 * KIB)

ISA_DECLARE(const struct byte_kernels, byte_kernels);

int bytes_alloc_private(struct bytes *out, uint64_t size)
{
	struct shmbuf_buffer *buffer;
	void *data;

	if (posix_memalign(&data, size < HUGE_PAGE ? SHMBUF_ALIGNMENT : HUGE_PAGE, MAX(size, 1)))
		return fail_alloc();
	if (size >= HUGE_PAGE)
		madvise(data, size, MADV_HUGEPAGE);

	int err = shmbuf_buffer_wrap(data, size, SHMBUF_CPU, free, data, &buffer);

	if (err)
		free(data);
	else
		*out = (struct bytes){ data, size, buffer };
	return err;
}

int bytes_alloc(struct bytes *out, uint64_t size)
{
	struct shmbuf_buffer *buffer;
	int err;

	if (size < SMALLEST_POOLED)
		return bytes_alloc_private(out, size);
	if (size > LARGEST_POOLED || round_up(MAX(size, 1), HUGE_PAGE) > host_file_size_limit()) {
		err = host_check_headroom(size);
		return err ? err : bytes_alloc_private(out, size);
	}
	err = shmbuf_pool_alloc(NULL, size, &buffer);
	if (!err)
		*out = (struct bytes){ shmbuf_buffer_data(buffer), size, buffer };
	return err;
}

/* Those of files and of arenas. */
static _Atomic uint64_t mapping_count;

static void unmap(void *context)
{
	struct bytes *pages = context;

	munmap(pages->data, pages->size);
	free(pages);
	mapping_count--;
}

bool bytes_mappings_are_scarce(void)
{
	static _Atomic uint64_t allowance;

	if (!allowance)
		allowance = host_mapping_limit() / 2;
	return mapping_count >= allowance;
}

/* Give `out`, which lies within `pages`, a buffer that unmaps those. A failure does so at once. */
static int own_pages(struct bytes *out, struct bytes pages)
{
	struct bytes *kept = malloc(sizeof(*kept));

	if (!kept) {
		munmap(pages.data, pages.size);
		return fail_alloc();
	}
	*kept = pages;
	mapping_count++;

	int err = shmbuf_buffer_wrap(out->data, out->size, SHMBUF_CPU, unmap, kept, &out->buffer);

	if (err)
		unmap(kept);
	return err; /* NOLINT(clang-analyzer-unix.Malloc): the buffer owns `kept` */
}

int bytes_map(struct bytes *out, int fd, uint64_t offset, uint64_t size, int sharing)
{
	uint64_t lead = offset % (size < HUGE_PAGE ? (uint64_t)getpagesize() : HUGE_PAGE);
	char *pages = mmap_aligned(lead + size, sharing | MAP_NORESERVE, fd, offset - lead);

	if (pages == MAP_FAILED)
		return fail_to_map(size);
	*out = (struct bytes){ pages + lead, size };
	return own_pages(out, (struct bytes){ pages, lead + size });
}

void bytes_arena_open(struct bytes *arena, uint64_t size)
{
	arena->data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	arena->size = arena->data == MAP_FAILED ? 0 : size;
	if (arena->size)
		madvise(arena->data, size, MADV_HUGEPAGE);
}

int bytes_arena_take(struct bytes *arena, uint64_t size, struct bytes *out)
{
	struct bytes pages = { arena->data, round_up(size, getpagesize()) };

	if (pages.size > arena->size || bytes_mappings_are_scarce())
		return bytes_alloc_private(out, size);
	arena->data += pages.size;
	arena->size -= pages.size;
	*out = (struct bytes){ pages.data, size };
	return own_pages(out, pages);
}

void bytes_arena_close(struct bytes *arena)
{
	if (arena->size)
		munmap(arena->data, arena->size);
}

void bytes_release(struct bytes *bytes)
{
	shmbuf_buffer_unref(bytes->buffer);
	*bytes = (struct bytes){ 0 };
}

struct batch {
	int fd; /* to read the bytes from, or -1 if they are there */
	uint64_t offset;
	char *data;
	uint64_t size;
	uint64_t *hashes; /* one for each block, or NULL */
	size_t word_size;
	_Atomic int error;
};

static void read_part(struct batch *batch, uint64_t start, char *to, uint64_t size)
{
	for (uint64_t done = 0; done < size && !batch->error;) {
		ssize_t got = pread(batch->fd, to + done, size - done,
				    (off_t)(batch->offset + start + done));

		if (got > 0)
			done += got;
		else if (!got || errno != EINTR)
			batch->error = got ? errno : ENODATA;
	}
}

/* Each block is hashed by the thread that read it, while it is still in that core's cache. */
static void process_block(void *context, size_t index)
{
	struct batch *batch = context;
	uint64_t start = index * CHECKSUM_BLOCK, size = MIN(CHECKSUM_BLOCK, batch->size - start);
	char *data = batch->data + start;

	if (batch->fd >= 0)
		read_part(batch, start, data, size);
	if (batch->hashes)
		batch->hashes[index] = ISA_SELECT(byte_kernels)->hash(data, size, 0);
}

int read_at(int fd, uint64_t offset, void *data, uint64_t size, uint64_t *checksum)
{
	uint64_t hashes[BLOCKS_PER_BATCH];
	struct batch batch = { .fd = fd, .hashes = checksum ? hashes : NULL };

	for (uint64_t done = 0; done < size && !batch.error; done += batch.size) {
		batch.offset = offset + done;
		batch.data = (char *)data + done;
		batch.size = MIN(size - done, BLOCKS_PER_BATCH * CHECKSUM_BLOCK);

		size_t blocks = div_round_up(batch.size, CHECKSUM_BLOCK);

		parallel_for(blocks, process_block, &batch);
		for (size_t i = 0; checksum && i < blocks; i++)
			*checksum = ISA_SELECT(byte_kernels)
					    ->hash(&hashes[i], sizeof(hashes[i]), *checksum);
	}
	return batch.error;
}

static void read_swapped_block(void *context, size_t index)
{
	struct batch *batch = context;
	uint64_t end = MIN((index + 1) * SWAP_CHUNK, batch->size);
	_Alignas(CACHE_LINE) char stage[32 * KIB];

	for (uint64_t start = index * SWAP_CHUNK; start < end; start += sizeof(stage)) {
		uint64_t size = MIN(sizeof(stage), end - start);

		read_part(batch, start, stage, size);
		ISA_SELECT(byte_kernels)->swap(batch->data + start, stage, size, batch->word_size);
	}
}

int read_swapped_at(int fd, uint64_t offset, void *data, uint64_t size, size_t word_size)
{
	struct batch batch = { fd, offset, data, size, .word_size = word_size };

	parallel_for(div_round_up(size, SWAP_CHUNK), read_swapped_block, &batch);
	return batch.error;
}

uint64_t checksum_extend(uint64_t checksum, const void *data, uint64_t size)
{
	read_at(-1, 0, (void *)data, size, &checksum);
	return checksum;
}

struct swap_job {
	char *to;
	const char *from;
	uint64_t size;
	size_t word_size;
};

static void swap_chunk(void *context, size_t index)
{
	const struct swap_job *job = context;
	uint64_t offset = index * SWAP_CHUNK;
	uint64_t size = MIN(SWAP_CHUNK, job->size - offset);

	ISA_SELECT(byte_kernels)->swap(job->to + offset, job->from + offset, size, job->word_size);
}

void copy_swapped(void *to, const void *from, uint64_t size, size_t word_size)
{
	struct swap_job job = { to, from, size, word_size };

	parallel_for(div_round_up(size, SWAP_CHUNK), swap_chunk, &job);
}
