/* Choosing and checking the store's directory, and naming its files. */
#include "ipc/store/directory.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/user.h"
#include "shmbuf/base/util.h"

#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define SHARED_MEMORY "/dev/shm"

/* Containers get 64 MB. The choice goes by capacity, so that it does not change as memory fills. */
#define SMALLEST_USEFUL (256 * MIB)

static const char *variable(const char *name)
{
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

static const char *choose_parent(const char **reason)
{
	struct statfs info;

	if (statfs(SHARED_MEMORY, &info) || access(SHARED_MEMORY, W_OK)) {
		*reason = SHARED_MEMORY " is missing or read-only";
	} else if (info.f_blocks && info.f_blocks * info.f_bsize < SMALLEST_USEFUL) {
		*reason = SHARED_MEMORY " is too small";
	} else {
		*reason = "the default";
		return SHARED_MEMORY;
	}
	return variable("TMPDIR") ? variable("TMPDIR") : P_tmpdir;
}

static int locate(struct store_directory *directory, const char *named)
{
	size_t capacity = sizeof(directory->path);
	int length;

	if (named) {
		directory->reason = "SHMBUF_DIR names it";
		length = snprintf(directory->path, capacity, "%s", named);
	} else {
		const char *parent = choose_parent(&directory->reason);

		length = snprintf(directory->path, capacity, "%s/shmbuf-%u", parent,
				  uid_for_folder(parent));
	}
	return (size_t)length < capacity ? 0 : fail(ENAMETOOLONG, "the store's path is too long");
}

static int check_private(const struct store_directory *directory)
{
	struct stat info;

	if (fstat(directory->fd, &info))
		return fail_errno("cannot open the store %s", directory->path);
	if (uid_is_ambiguous(info.st_uid) && !file_is_own(directory->fd))
		return fail(EPERM,
			    "the store %s belongs to a user outside this user namespace; set "
			    "SHMBUF_DIR to a directory of your own",
			    directory->path);
	if (info.st_uid != geteuid())
		return fail(EPERM,
			    "the store %s belongs to user %u; set SHMBUF_DIR to a directory of "
			    "your own",
			    directory->path, info.st_uid);
	if (info.st_mode & (S_IWGRP | S_IWOTH))
		return fail(EPERM,
			    "others can write to the store %s; make it private with chmod 700, "
			    "or set SHMBUF_DIR to a directory that is",
			    directory->path);
	return 0;
}

int store_directory_open(struct store_directory *directory, bool create)
{
	const char *named = variable("SHMBUF_DIR");
	int err = locate(directory, named);

	if (err)
		return err;
	if (create && mkdir(directory->path, 0700) && errno != EEXIST)
		return fail_errno("cannot make the store %s", directory->path);

	/* Anyone could have put a link at the default path. */
	directory->fd = OWNED_FD(open(directory->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC |
							       (named ? 0 : O_NOFOLLOW)));
	if (directory->fd < 0 && errno == EACCES)
		return fail(EPERM,
			    "the store %s is closed to this user; set SHMBUF_DIR to a "
			    "directory of your own",
			    directory->path);
	if (directory->fd < 0)
		return fail_errno("cannot open the store %s", directory->path);
	err = check_private(directory);
	if (err)
		fd_close(directory->fd);
	return err;
}

void replace_byte(char *text, char old, char new)
{
	for (text = strchr(text, old); text; text = strchr(text, old))
		*text = new;
}

int entry_file_of(struct entry_file *out, const char *name)
{
	if (strnlen(name, SHMBUF_MAX_STORE_NAME + 1) > SHMBUF_MAX_STORE_NAME)
		return fail(E2BIG, "an entry's name is past the limit of %d bytes",
			    SHMBUF_MAX_STORE_NAME);
	if (strchr(name, SHMBUF_STORE_SLASH))
		return fail(EINVAL, "text with the byte 0x%x cannot name an entry",
			    SHMBUF_STORE_SLASH);
	for (const char *part = name, *end;; part = end + 1) {
		end = strchrnul(part, '/');
		if (!strncmp(part, "..", end - part))
			return fail(EINVAL,
				    "'%s' cannot name an entry: a name, and each part of it "
				    "between slashes, is not empty, '.' or '..'",
				    name);
		if (!*end)
			break;
	}
	snprintf(out->name, sizeof(out->name), "%s" ENTRY_SUFFIX, name);
	replace_byte(out->name, '/', SHMBUF_STORE_SLASH);
	snprintf(out->title, sizeof(out->title), "the stored entry '%s'", name);
	return 0;
}

int shmbuf_store_get_info(struct shmbuf_store_info *out)
{
	struct store_directory directory;
	struct statfs info;
	int err = store_directory_open(&directory, false);

	*out = (struct shmbuf_store_info){ .reason = directory.reason };
	snprintf(out->directory, sizeof(out->directory), "%s", directory.path);
	if (!err)
		fd_close(directory.fd);
	else if (err != -ENOENT)
		return err;
	if (statfs(err ? dirname(directory.path) : directory.path, &info))
		return fail_errno("cannot make the store %s", out->directory);
	out->in_memory = info.f_type == TMPFS_MAGIC;
	out->capacity = info.f_blocks * info.f_bsize;
	out->available = info.f_bavail * info.f_bsize;
	return 0;
}
