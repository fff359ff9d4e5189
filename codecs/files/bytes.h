/* Runs of bytes: who keeps them alive, their checksum, and their byte order. */
#ifndef CODECS_FILES_BYTES_H
#define CODECS_FILES_BYTES_H

#include "shmbuf/base/util.h"

#include <shmbuf/tensor.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are mapped as they are stored");

/* Part of the frame's format. */
#define CHECKSUM_BLOCK (256 * KIB)

/* Holds a reference to `buffer`, if it has one. */
struct bytes {
	char *data;
	uint64_t size;
	struct shmbuf_buffer *buffer;
};

/* Scratch memory: from the default pool, which recycles it, unless it is very large. */
int bytes_alloc(struct bytes *out, uint64_t size);

/* From the heap, in huge pages where they fit. */
int bytes_alloc_private(struct bytes *out, uint64_t size);

/*
 * Map part of a file for reading and writing, with MAP_PRIVATE or MAP_SHARED. Addresses and offsets
 * agree modulo a huge page, so that the file's huge pages are mapped as such.
 */
int bytes_map(struct bytes *out, int fd, uint64_t offset, uint64_t size, int sharing);

/* Whether loaded tensors have half of vm.max_map_count. The rest is left to the program. */
bool bytes_mappings_are_scarce(void);

/*
 * An arena lets allocations that are smaller than a huge page share huge pages. Each still goes
 * back to the kernel by itself. One that is used up, or could not be made, falls back on the heap.
 */
void bytes_arena_open(struct bytes *arena, uint64_t size);
int bytes_arena_take(struct bytes *arena, uint64_t size, struct bytes *out);
void bytes_arena_close(struct bytes *arena);

void bytes_release(struct bytes *bytes);

/* Extend `checksum` over more bytes. A run may be given in parts that are whole blocks. */
uint64_t checksum_extend(uint64_t checksum, const void *data, uint64_t size);

/*
 * pread() on the worker threads, extending `*checksum` unless that is NULL. Returns 0 or a positive
 * errno, which is ENODATA if the file ends first.
 */
int read_at(int fd, uint64_t offset, void *data, uint64_t size, uint64_t *checksum);

/* The same, with each word reversed while it is in the cache. */
int read_swapped_at(int fd, uint64_t offset, void *data, uint64_t size, size_t word_size);

/* The bytes that change places with the byte order: a real number, or half of a complex one. */
static inline size_t word_size_of(enum shmbuf_dtype dtype)
{
	bool is_complex =
		shmbuf_dtype_kind(dtype) == SHMBUF_KIND_COMPLEX || dtype == SHMBUF_CLONGDOUBLE;

	return shmbuf_dtype_size(dtype) / (is_complex ? 2 : 1);
}

/* Copy with each word of 1, 2, 4, 8 or 16 bytes reversed. Any alignment will do. */
void copy_swapped(void *to, const void *from, uint64_t size, size_t word_size);

struct byte_kernels {
	uint64_t (*hash)(const void *data, size_t size, uint64_t seed);
	void (*swap)(char *to, const char *from, size_t size, size_t word_size);
};

#endif
