/* The locks by which a queue's users learn of each other's deaths. */
#include "ipc/queue/locks.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/user.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* In `lock_folder`, once some user of the queue cannot reach it. Every byte then counts as locked.
 */
#define NO_FOLDER UINT64_MAX

static int fail_to_lock(void)
{
	return fail_errno("cannot lock the queue's memory");
}

/* ---- Lock files ---- */

/* Only on a tmpfs do all who see the files also see their locks. Returns -1 with errno. */
static int open_folder(uint64_t *identity)
{
	const char *parent = user_shared_folder();
	char path[48];
	struct statfs system;
	struct stat info;

	snprintf(path, sizeof(path), "%s/.shmbuf-locks-%u", parent, uid_for_folder(parent));
	mkdir(path, 0700);

	int folder = OWNED_FD(open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));

	*identity = NO_FOLDER;
	if (folder >= 0 && file_is_own(folder) && !fstat(folder, &info) &&
	    !fstatfs(folder, &system) && system.f_type == TMPFS_MAGIC)
		*identity = info.st_dev << 40 ^ info.st_ino;
	return folder;
}

static bool is_linked(int fd)
{
	struct stat info;

	return fstat(fd, &info) || info.st_nlink;
}

/* The file may be removed between its opening and its locking. */
static int lock_file_in(int folder, const char *name)
{
	for (;;) {
		int fd = OWNED_FD(openat(folder, name, O_RDWR | O_CREAT | O_CLOEXEC, 0600));
		int err = fd < 0 || TEMP_FAILURE_RETRY(flock(fd, LOCK_SH)) ? fail_to_lock() : 0;

		if (!err && is_linked(fd))
			return fd;
		fd_close(fd);
		if (err)
			return err;
	}
}

/* Returns a descriptor to keep open, or a negative errno. */
static int lock_file(struct arena *arena, uint64_t byte)
{
	uint64_t identity, known = 0;
	int folder = open_folder(&identity), fd;
	char name[40];

	if (folder < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
		return fail_to_lock();
	if (!atomic_compare_exchange_strong(&arena->header->lock_folder, &known, identity) &&
	    known != identity)
		arena->header->lock_folder = identity = NO_FOLDER;
	snprintf(name, sizeof(name), "%" PRIx64 "-%" PRIx64, arena->inode, byte);
	fd = identity == NO_FOLDER ? arena_reopen(arena) : lock_file_in(folder, name);
	fd_close(folder);
	return fd;
}

/* Returns whether the file is gone. */
static bool remove_if_unlocked(int folder, const char *name)
{
	int fd = OWNED_FD(openat(folder, name, O_RDONLY | O_CLOEXEC));
	bool gone = fd < 0 ? errno == ENOENT
			   : !flock(fd, LOCK_EX | LOCK_NB) &&
				     (!is_linked(fd) || !unlinkat(folder, name, 0));

	fd_close(fd);
	return gone;
}

/* Returns how many of a queue's files in the range it removed, or -1 if one stays. */
static int remove_in_range(DIR *files, uint64_t inode, uint64_t first, uint64_t last)
{
	int removed = 0;

	rewinddir(files);
	for (const struct dirent *entry = readdir(files); entry; entry = readdir(files)) {
		char *end;
		uint64_t queue = strtoull(entry->d_name, &end, 16);

		if (*end != '-' || queue != inode ||
		    strtoull(end + 1, NULL, 16) - first > last - first)
			continue;
		if (!remove_if_unlocked(dirfd(files), entry->d_name))
			return -1;
		removed++;
	}
	return removed;
}

/* NULL unless it is the folder that the queue's lock files are in. */
static DIR *list_folder(const struct arena *arena)
{
	uint64_t identity, known = arena->header->lock_folder;
	int folder = open_folder(&identity);
	DIR *files = NULL;

	fork_block();
	if (identity != NO_FOLDER && (!known || known == identity))
		files = fdopendir(folder);
	if (files)
		fd_disown(folder);
	else
		fd_close(folder);
	fork_unblock();
	return files;
}

/* A lease may move to its next byte meanwhile, so only a listing with none of them is the proof. */
static bool file_is_locked(const struct arena *arena, uint64_t first, uint64_t last)
{
	DIR *files = list_folder(arena);
	int removed = -1;

	if (!files)
		return true;
	do
		removed = remove_in_range(files, arena->inode, first, last);
	while (removed > 0);
	closedir(files);
	return removed;
}

void locks_sweep(const struct arena *arena)
{
	DIR *files = arena->has_lock_files ? list_folder(arena) : NULL;

	if (!files)
		return;
	for (const struct dirent *entry = readdir(files); entry; entry = readdir(files))
		if (entry->d_name[0] != '.')
			remove_if_unlocked(dirfd(files), entry->d_name);
	closedir(files);
}

/* ---- Locks ---- */

static int lock_byte(int fd, uint64_t byte)
{
	struct flock lock = { .l_type = F_RDLCK, .l_start = (off_t)byte, .l_len = 1 };

	return fcntl(fd, F_OFD_SETLK, &lock) ? fail_to_lock() : 0;
}

int lock_by_mapping(struct arena *arena, uint64_t byte, void **mapping)
{
	int fd = arena->has_lock_files ? lock_file(arena, byte) : arena_reopen(arena);

	if (fd < 0)
		return fd;

	int err = arena->has_lock_files ? 0 : lock_byte(fd, byte);
	void *page = err ? NULL : mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);

	if (page == MAP_FAILED)
		err = fail(ENOMEM, "cannot map the queue's memory: %m");
	fd_close(fd);
	if (!err)
		*mapping = page;
	return err;
}

bool lock_is_held(const struct arena *arena, uint64_t first, uint64_t last)
{
	struct flock lock = { .l_type = F_WRLCK,
			      .l_start = (off_t)first,
			      .l_len = (off_t)(last - first + 1) };

	if (arena->has_lock_files)
		return file_is_locked(arena, first, last);
	return fcntl(arena->fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;
}

/* ---- Roles ---- */

/*
 * The roles have to travel with the descriptor. With lock files, a flock() on the description
 * stands for both kinds, and a process that has withdrawn one holds the other's file instead. It
 * keeps that file between waits, so that a peer which checks both locks in turn never misses it.
 */
static int lock_kinds(const struct arena *arena, int fd, enum queue_role withdrawn)
{
	int err = 0;

	if (arena->has_lock_files)
		return withdrawn == QUEUE_ROLES && TEMP_FAILURE_RETRY(flock(fd, LOCK_SH))
			       ? fail_to_lock()
			       : 0;
	for (enum queue_role kept = 0; !err && kept < QUEUE_ROLES; kept++)
		err = kept == withdrawn ? 0 : lock_byte(fd, kept);
	return err;
}

static void replace_role_file(struct arena *arena, void *mapping)
{
	void *old = atomic_exchange(&arena->role_mapping, mapping);

	if (old)
		munmap(old, 1);
}

int roles_take(struct arena *arena)
{
	int err = lock_kinds(arena, arena->fd, QUEUE_ROLES);

	if (err == -EINVAL) {
		arena->has_lock_files = true;
		err = lock_kinds(arena, arena->fd, QUEUE_ROLES);
	}
	if (!err)
		arena->has_withdrawn = false;
	return err;
}

/* Duplicates of a descriptor share its locks, so this process moves to a description of its own. */
int role_withdraw(struct arena *arena, enum queue_role what)
{
	void *mapping = NULL;

	fork_block();
	int fd = arena_reopen(arena);
	int err = fd < 0 ? fd : lock_kinds(arena, fd, what);

	if (!err && arena->has_lock_files && what != QUEUE_ROLES)
		err = lock_by_mapping(arena, what == MAY_PUT ? MAY_GET : MAY_PUT, &mapping);
	if (!err && dup3(fd, arena->fd, O_CLOEXEC) < 0)
		err = fail_errno("cannot reopen the queue's memory");
	if (!err) {
		arena->has_withdrawn = what != QUEUE_ROLES;
		replace_role_file(arena, mapping);
	} else if (mapping) {
		munmap(mapping, 1);
	}
	fd_close(fd);
	fork_unblock();
	return err;
}

/* Only taking a flock() tells whether it is free. */
static bool others_have_flock(const struct arena *arena)
{
	fork_block();
	bool others = flock(arena->fd, LOCK_EX | LOCK_NB);

	if (!others)
		flock(arena->fd, arena->has_withdrawn ? LOCK_UN : LOCK_SH);
	fork_unblock();
	return others;
}

/* A process may move from one kind of lock to the other, and takes the new one first. */
bool others_have_role(struct arena *arena, enum queue_role what)
{
	if (!arena->has_lock_files)
		return lock_is_held(arena, what, what);
	if (!arena->has_withdrawn)
		replace_role_file(arena, NULL);
	return others_have_flock(arena) || lock_is_held(arena, what, what) ||
	       others_have_flock(arena);
}
