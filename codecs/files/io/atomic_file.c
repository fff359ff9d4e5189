/* Making and replacing files atomically, with O_TMPFILE or a temporary name. */
#include "codecs/files/io/atomic_file.h"

#include "codecs/files/bytes.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Without O_TMPFILE, this many writers of one file at a time get a name that is cleared up. */
#define REUSED_NAMES 4

static void name_temporary(struct atomic_file *file, const char *name, uint64_t seed)
{
	snprintf(file->temporary, sizeof(file->temporary), ".shmbuf-%016" PRIx64,
		 checksum_extend(seed, name, strlen(name)));
}

/*
 * On a tmpfs, what a killed writer left would keep its memory, and a lock proves whether the writer
 * lives. Elsewhere a lock might not reach another machine.
 */
static bool can_clear_up(int directory)
{
	struct statfs system;

	return !fstatfs(directory, &system) && system.f_type == TMPFS_MAGIC;
}

/* A writer keeps the lock until its file has left the temporary name. */
static bool lock_if_named(int directory, const char *temporary, int fd)
{
	struct stat opened, named;

	return !flock(fd, LOCK_EX | LOCK_NB) && !fstat(fd, &opened) &&
	       !fstatat(directory, temporary, &named, AT_SYMLINK_NOFOLLOW) &&
	       opened.st_ino == named.st_ino;
}

/* Returns the first seed whose name is free, or one past those that are reused. */
static uint64_t clear_up(int directory, const char *name)
{
	uint64_t free_seed = REUSED_NAMES + 1;

	for (uint64_t seed = REUSED_NAMES; seed; seed--) {
		struct atomic_file left;

		name_temporary(&left, name, seed);

		int fd = OWNED_FD(openat(directory, left.temporary,
					 O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));

		if (fd < 0 || (lock_if_named(directory, left.temporary, fd) &&
			       !unlinkat(directory, left.temporary, 0)))
			free_seed = seed;
		fd_close(fd);
	}
	return free_seed;
}

static int open_named(struct atomic_file *file, mode_t mode)
{
	uint64_t seed = can_clear_up(file->directory) ? clear_up(file->directory, file->name)
						      : (uint64_t)now_ns();

	for (;; seed = now_ns()) {
		name_temporary(file, file->name, seed);
		file->fd = OWNED_FD(openat(file->directory, file->temporary,
					   O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode));
		if (file->fd < 0 && errno != EEXIST)
			return -1;
		file->named = file->fd >= 0 &&
			      (seed > REUSED_NAMES ||
			       lock_if_named(file->directory, file->temporary, file->fd));
		if (file->named)
			return 0;
		fd_close(file->fd);
	}
}

int atomic_file_open(struct atomic_file *file, int directory, const char *name, mode_t mode)
{
	*file = (struct atomic_file){ .directory = directory, .fd = -1 };
	if (snprintf(file->name, sizeof(file->name), "%s", name) > NAME_MAX) {
		errno = ENAMETOOLONG;
		return -1;
	}
	name_temporary(file, name, 0);
	file->will_sync = !fstatat(directory, name, &(struct stat){ 0 }, 0);
	file->fd = OWNED_FD(openat(directory, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
	if (file->fd < 0 && errno != EOPNOTSUPP && errno != EISDIR && errno != ENOENT)
		return -1;
	/* Only through /proc can such a file be given a name. */
	if (file->fd >= 0 && !access(fd_path(file->fd).text, F_OK))
		return 0;
	fd_close(file->fd);
	file->will_sync = true;
	return open_named(file, mode);
}

static int link_as(const struct atomic_file *file, const char *name)
{
	return linkat(AT_FDCWD, fd_path(file->fd).text, file->directory, name, AT_SYMLINK_FOLLOW);
}

static int move_into_place(const struct atomic_file *file)
{
	return renameat(file->directory, file->temporary, file->directory, file->name);
}

/* Without this, the new name can reach the disk before the data, and a power cut takes both files.
 */
int atomic_file_sync(const struct atomic_file *file)
{
	return fsync(file->fd) && errno != EINVAL ? -1 : 0;
}

/*
 * A link cannot replace a file, so a replacement takes two calls and a temporary name. All writers
 * of one path use the same one, and only for whole, synced files. So a writer that finds it taken,
 * by one that was stopped or killed between its two calls, does that rename first instead of
 * waiting.
 */
static int replace(const struct atomic_file *file)
{
	if (atomic_file_sync(file))
		return -1;
	while (link_as(file, file->temporary))
		if (errno != EEXIST || (move_into_place(file) && errno != ENOENT))
			return -1;
	if (!move_into_place(file) || errno == ENOENT)
		return 0;

	int code = errno;

	unlinkat(file->directory, file->temporary, 0);
	errno = code;
	return -1;
}

int atomic_file_commit(struct atomic_file *file)
{
	if (!file->named) {
		if (!link_as(file, file->name))
			return 0;
		return errno == EEXIST ? replace(file) : -1;
	}
	/* These are network file systems, which may report a full disk no sooner than this. */
	if (atomic_file_sync(file) || move_into_place(file))
		return -1;
	file->named = false;
	return 0;
}

void atomic_file_drop(struct atomic_file *file)
{
	if (file->named)
		unlinkat(file->directory, file->temporary, 0);
	fd_close(file->fd);
	file->named = false;
	file->fd = -1;
}

void atomic_file_close(struct atomic_file *file)
{
	atomic_file_drop(file);
	fd_close(file->directory);
	*file = ATOMIC_FILE_CLOSED;
}

int atomic_file_remove(int directory, const char *name)
{
	struct atomic_file file;

	name_temporary(&file, name, 0);
	unlinkat(directory, file.temporary, 0);
	if (can_clear_up(directory))
		clear_up(directory, name);
	return unlinkat(directory, name, 0);
}
