/* Making and replacing files atomically, with O_TMPFILE or a temporary name. */
#include "codecs/files/io/atomic_file.h"

#include "codecs/files/bytes.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void name_temporary(struct atomic_file *file, const char *name, uint64_t seed)
{
	snprintf(file->temporary, sizeof(file->temporary), ".shmbuf-%016" PRIx64,
		 checksum_extend(seed, name, strlen(name)));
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
	do {
		name_temporary(file, name, now_ns());
		file->fd = OWNED_FD(openat(directory, file->temporary,
					   O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode));
	} while (file->fd < 0 && errno == EEXIST);
	file->named = file->fd >= 0;
	return file->named ? 0 : -1;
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
static int sync_data(const struct atomic_file *file)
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
	if (sync_data(file))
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
	if (sync_data(file) || move_into_place(file))
		return -1;
	file->named = false;
	return 0;
}

void atomic_file_close(struct atomic_file *file)
{
	fd_close(file->fd);
	if (file->named)
		unlinkat(file->directory, file->temporary, 0);
	fd_close(file->directory);
	*file = ATOMIC_FILE_CLOSED;
}

int atomic_file_remove(int directory, const char *name)
{
	struct atomic_file file;

	name_temporary(&file, name, 0);
	unlinkat(directory, file.temporary, 0);
	return unlinkat(directory, name, 0);
}
