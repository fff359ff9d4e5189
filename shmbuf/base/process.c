#include "shmbuf/base/process.h"

#include "shmbuf/base/host.h"
#include "shmbuf/base/util.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

_Atomic uint32_t process_fork_stamp;
uint32_t process_birth_stamp;

/* Not a recursive mutex, since a child, with its new thread id, could not unlock that. */
static pthread_mutex_t fork_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local unsigned fork_lock_depth;

/*
 * The file_identity() of each of the library's descriptors, else 0. Static, so that owning a socket
 * that has just been accepted cannot fail for lack of memory.
 */
static uint32_t owned_fds[1 << 20];
static size_t owned_end;

void fork_block(void)
{
	if (!fork_lock_depth++)
		pthread_mutex_lock(&fork_lock);
}

void fork_unblock(void)
{
	if (!--fork_lock_depth)
		pthread_mutex_unlock(&fork_lock);
}

#define UNKNOWN_FILE 1

/* Never 0. */
static uint32_t file_identity(int fd)
{
	struct stat info;

	if (fstat(fd, &info))
		return errno == EBADF ? 2 : UNKNOWN_FILE;
	return (uint32_t)(info.st_ino + info.st_dev * 0x9e3779b9) << 2 | 3;
}

bool fd_was_taken(int fd)
{
	uint32_t owned = (size_t)fd < ARRAY_SIZE(owned_fds) ? owned_fds[fd] : 0;
	uint32_t found = owned > UNKNOWN_FILE ? file_identity(fd) : UNKNOWN_FILE;

	return found != UNKNOWN_FILE && found != owned;
}

int fd_own(int fd)
{
	if (fd < 0)
		return fd;
	fork_block();
	if ((size_t)fd < ARRAY_SIZE(owned_fds)) {
		owned_fds[fd] = file_identity(fd);
		owned_end = MAX(owned_end, (size_t)fd + 1);
	} else {
		close(fd);
		errno = EMFILE;
		fd = -1;
	}
	fork_unblock();
	return fd;
}

int fd_own_and_unblock(int fd)
{
	fd = fd_own(fd);
	fork_unblock();
	return fd;
}

void fd_disown(int fd)
{
	if (fd >= 0)
		owned_fds[fd] = 0;
}

void fd_close(int fd)
{
	if (fd < 0)
		return;
	fork_block();
	if (!fd_was_taken(fd))
		close(fd);
	fd_disown(fd);
	fork_unblock();
}

/* Descriptors are numbered from the lowest free one, so a high one means that many are open. */
bool fds_are_scarce(int fd)
{
	struct rlimit limit;

	return !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)fd >= limit.rlim_cur / 4;
}

struct fd_path fd_path(int fd)
{
	struct fd_path path;

	snprintf(path.text, sizeof(path.text), PROC_SELF "/fd/%d", fd);
	return path;
}

/* glibc has this one built in, so the call allocates nothing and cannot fail. */
locale_t c_locale(void)
{
	return newlocale(LC_ALL_MASK, "C", NULL);
}

/*
 * The stamp changes both before and after the fork, so that an object which another thread makes
 * during it also counts as held across it.
 */
static void before_fork(void)
{
	fork_block();
	process_fork_stamp++;
}

static void after_fork_in_parent(void)
{
	process_fork_stamp++;
	fork_unblock();
}

static void after_fork_in_child(void)
{
	fork_lock_depth = 1;
	fork_unblock();
	process_birth_stamp = ++process_fork_stamp;
	for (size_t fd = 0; fd < owned_end; fd++) {
		if (owned_fds[fd] && !fd_was_taken((int)fd))
			close((int)fd);
		owned_fds[fd] = 0;
	}
}

/* First, so that the other child handlers may block forks and close descriptors. */
__attribute__((constructor(101))) static void register_fork_handlers(void)
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
