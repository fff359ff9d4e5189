/*
 * What the headers of glibc 2.28 and Linux 4.18 lack. The build includes this in every file where
 * glibc is older than 2.35. A kernel that does not know a constant refuses it at run time.
 */
#ifndef SHMBUF_BASE_OLD_GLIBC_H
#define SHMBUF_BASE_OLD_GLIBC_H

#include <sys/syscall.h>
#include <unistd.h>

#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23

#if defined(__GLIBC__) && __GLIBC_MINOR__ < 29
static inline int getcpu(unsigned *cpu, unsigned *node)
{
	return (int)syscall(SYS_getcpu, cpu, node, NULL);
}
#endif

#if defined(__GLIBC__) && __GLIBC_MINOR__ < 30
static inline pid_t gettid(void)
{
	return (pid_t)syscall(SYS_gettid);
}

static inline int tgkill(pid_t process, pid_t thread, int signal)
{
	return (int)syscall(SYS_tgkill, process, thread, signal);
}

static inline ssize_t getdents64(int fd, void *entries, size_t size)
{
	return syscall(SYS_getdents64, fd, entries, size);
}
#endif

#endif
