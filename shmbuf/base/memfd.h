/* Shared files that cannot change size, so that no peer can turn a mapping of one into SIGBUS. */
#ifndef SHMBUF_BASE_MEMFD_H
#define SHMBUF_BASE_MEMFD_H

#include <stdbool.h>
#include <stdint.h>

/* The unit in which shared memory grows. host_huge_page_size() is this, or a multiple of it. */
#define HUGE_PAGE ((uint64_t)2 << 20)

/* Returns a descriptor from fd_own(), or a negative errno: -ENOMEM past `ulimit -f`. It is sparse.
 */
int memfd_create_sealed(const char *name, uint64_t size);

/* Check that `fd` is sealed and holds `size` bytes, and map them, aligned for huge pages. */
int memfd_map(int fd, uint64_t size, void **data, uint64_t *inode);

/* The same, for memory that a forked child does not inherit. */
int memfd_map_unforked(int fd, uint64_t size, void **data, uint64_t *inode);

/* The same for the `size` bytes from `offset`, which is a multiple of HUGE_PAGE. */
int memfd_map_range(int fd, uint64_t offset, uint64_t size, void **data, uint64_t *inode);

/* The two steps of making a page of host_huge_page_size(). The first decides its NUMA node. */
bool memfd_seed_huge(int fd, uint64_t offset);
bool memfd_collapse_huge(char *data);

/* Try to back the HUGE_PAGE bytes at `offset`, which are mapped at `data`, with a huge page. */
bool memfd_commit_huge(int fd, uint64_t offset, char *data);

/* Back a range with small pages, and map them at `data` unless that is NULL. @return 0, or -ENOMEM.
 */
int memfd_commit(int fd, uint64_t offset, char *data, uint64_t size);

/* The same for a mapping whose descriptor is closed. */
int memfd_commit_mapped(void *data, uint64_t size);

/* Reserve addresses that start at a huge page, and map `size` bytes of `fd` there. As mmap(). */
void *mmap_aligned(uint64_t size, int flags, int fd, uint64_t offset);

/* Records why mmap() failed. */
int fail_to_map(uint64_t size);

#endif
