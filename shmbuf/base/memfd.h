/* Shared files that cannot change size, so that no peer can turn a mapping of one into SIGBUS. */
#ifndef SHMBUF_BASE_MEMFD_H
#define SHMBUF_BASE_MEMFD_H

#include <stdbool.h>
#include <stdint.h>

#define HUGE_PAGE ((uint64_t)2 << 20)

/* Returns a descriptor from fd_own(), or a negative errno. No memory is committed yet. */
int memfd_create_sealed(const char *name, uint64_t size);

/* Check that `fd` is sealed and holds `size` bytes, and map them, aligned for huge pages. */
int memfd_map(int fd, uint64_t size, void **data, uint64_t *inode);

/* The same, for memory that a forked child does not inherit. */
int memfd_map_unforked(int fd, uint64_t size, void **data, uint64_t *inode);

/* The same for the `size` bytes from `offset`, which is a multiple of HUGE_PAGE. */
int memfd_map_range(int fd, uint64_t offset, uint64_t size, void **data, uint64_t *inode);

/* The two steps of memfd_commit_huge(). The first decides the page's NUMA node. */
bool memfd_seed_huge(int fd, uint64_t offset);
bool memfd_collapse_huge(char *data);

/* Try to back the huge page at `offset`, which is mapped at `data`, with one. */
static inline bool memfd_commit_huge(int fd, uint64_t offset, char *data)
{
	return memfd_seed_huge(fd, offset) && memfd_collapse_huge(data);
}

/* Back a range with small pages, and map them at `data` unless that is NULL. @return 0, or -ENOMEM.
 */
int memfd_commit(int fd, uint64_t offset, char *data, uint64_t size);

#endif
