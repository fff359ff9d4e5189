#include "codecs/files/bytes.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/simd/isa.h"

#include <stdlib.h>
#include <sys/mman.h>

#define BLOCKS_PER_BATCH 1024
#define SWAP_CHUNK (256 * KIB)

ISA_DECLARE(const struct byte_kernels, byte_kernels);

int bytes_alloc(struct bytes *out, uint64_t size)
{
	int err = shmbuf_pool_alloc(NULL, size, &out->buffer);

	if (err)
		return err;
	out->data = shmbuf_buffer_data(out->buffer);
	out->size = size;
	return 0;
}

struct reservation {
	char *start;
	size_t size;
};

static void release_reservation(void *context)
{
	struct reservation *space = context;

	if (space->start != MAP_FAILED)
		munmap(space->start, space->size);
	free(space);
}

int bytes_map(struct bytes *out, int fd, uint64_t offset, uint64_t size, int sharing)
{
	struct reservation *space = malloc(sizeof(*space));
	uint64_t lead = offset % HUGE_PAGE;
	struct shmbuf_buffer *buffer;
	int err;

	if (!space)
		return fail_alloc();
	space->size = lead + size + HUGE_PAGE;
	space->start = mmap(NULL, space->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	char *pages = (char *)round_up((uintptr_t)space->start, HUGE_PAGE);

	if (space->start == MAP_FAILED ||
	    mmap(pages, lead + size, PROT_READ | PROT_WRITE, sharing | MAP_NORESERVE | MAP_FIXED,
		 fd, (off_t)(offset - lead)) == MAP_FAILED)
		err = fail_errno("cannot map %s", format_size(size).text);
	else
		err = shmbuf_buffer_wrap(pages + lead, size, SHMBUF_CPU, release_reservation, space,
					 &buffer);
	if (err) {
		release_reservation(space);
		return err;
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the buffer owns `space` */
	*out = (struct bytes){ pages + lead, size, buffer };
	return 0;
}

void bytes_release(struct bytes *bytes)
{
	shmbuf_buffer_unref(bytes->buffer);
	*bytes = (struct bytes){ 0 };
}

struct hash_batch {
	const char *data;
	uint64_t size;
	uint64_t hashes[BLOCKS_PER_BATCH];
};

static void hash_block(void *context, size_t index)
{
	struct hash_batch *batch = context;
	uint64_t offset = index * CHECKSUM_BLOCK;
	uint64_t size = MIN(CHECKSUM_BLOCK, batch->size - offset);

	batch->hashes[index] = ISA_SELECT(byte_kernels)->hash(batch->data + offset, size, 0);
}

uint64_t checksum_extend(uint64_t checksum, const void *data, uint64_t size)
{
	const struct byte_kernels *kernels = ISA_SELECT(byte_kernels);
	struct hash_batch batch;

	for (uint64_t done = 0; done < size; done += batch.size) {
		batch.data = (const char *)data + done;
		batch.size = MIN(size - done, BLOCKS_PER_BATCH * CHECKSUM_BLOCK);

		size_t blocks = div_round_up(batch.size, CHECKSUM_BLOCK);

		parallel_for(blocks, hash_block, &batch);
		for (size_t i = 0; i < blocks; i++)
			checksum = kernels->hash(&batch.hashes[i], sizeof(uint64_t), checksum);
	}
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
