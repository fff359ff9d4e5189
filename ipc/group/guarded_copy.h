/*
 * A copy into another process's memory that that process can call off, even while this one is
 * stopped in the middle of it. It runs as a restartable sequence: whenever the kernel has taken the
 * thread off its CPU, the thread goes on by looking at the flag again.
 */
#ifndef IPC_GROUP_GUARDED_COPY_H
#define IPC_GROUP_GUARDED_COPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* It needs x86-64, Linux 4.18 and glibc 2.35. */
bool guarded_copy_works(void);

/* Copy unless `*stop` is set. Returns whether all was copied. */
bool guarded_copy(void *to, const void *from, size_t size, const _Atomic uint32_t *stop);

#endif
