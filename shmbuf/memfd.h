/* Shared files that cannot change size, so that no peer can turn a mapping of one into SIGBUS. */
#ifndef SHMBUF_MEMFD_H
#define SHMBUF_MEMFD_H

#include <stdint.h>

#define HUGE_PAGE ((uint64_t)2 << 20)

/* Returns a descriptor from fd_own(), or a negative errno. No memory is committed yet. */
int memfd_create_sealed(const char *name, uint64_t size);

/* Check that `fd` is sealed and holds `size` bytes, and map them at a huge-page boundary. */
int memfd_map(int fd, uint64_t size, void **data, uint64_t *inode);

#endif
