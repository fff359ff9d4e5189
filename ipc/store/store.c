/* Opening, listing and removing entries. */
#include "codecs/files/io/atomic_file.h"
#include "codecs/files/load.h"
#include "ipc/store/directory.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/status/status.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* A smaller entry is copied, which is quicker, and spares one of the process's limited mappings. */
#define SMALLEST_MAPPED (64 * KIB)

static int no_entry(const struct store_directory *directory, const char *name)
{
	return fail(ENOENT, "the store %s has no entry '%s'", directory->path, name);
}

/* Returns 1 for a regular file, 0 for anything else or nothing, or why that cannot be told. */
static int stat_entry(const struct store_directory *directory, const char *file, struct stat *info)
{
	if (!fstatat(directory->fd, file, info, AT_SYMLINK_NOFOLLOW))
		return S_ISREG(info->st_mode);
	return errno == ENOENT ? 0 : fail_errno("cannot read the store %s", directory->path);
}

/* Check that the entry exists. Close the directory after a success. */
static int find_entry(struct store_directory *directory, struct entry_file *file, const char *name)
{
	struct stat info;
	int err = entry_file_of(file, name);

	if (!err)
		err = store_directory_open(directory, false);
	if (err)
		return err == -ENOENT ? no_entry(directory, name) : err;

	int found = stat_entry(directory, file->name, &info);

	if (found > 0)
		return 0;
	fd_close(directory->fd);
	return found ? found : no_entry(directory, name);
}

static int load_entry(int fd, const struct entry_file *file,
		      const struct shmbuf_open_options *options, struct shmbuf_message *out)
{
	struct shmbuf_load_options load = options->load;
	struct shmbuf_reader *reader;
	int err = check_reserved(options);

	if (!err)
		err = reader_open((struct shmbuf_file_end){ .fd = fd }, file->title, SHMBUF_FOREVER,
				  &reader);
	if (err)
		return err;
	if (load.mapping == SHMBUF_MAP_AUTO && reader->input.size >= SMALLEST_MAPPED)
		load.mapping = SHMBUF_MAP_ALWAYS;
	err = load_message(reader, &load, options->verify ? LOAD_FILE : LOAD_UNVERIFIED, out);
	shmbuf_reader_close(reader);
	if (!err)
		status_note_unrecorded();
	return err;
}

int shmbuf_store_open(const char *name, const struct shmbuf_open_options *options,
		      struct shmbuf_message *out)
{
	static const struct shmbuf_open_options defaults;
	struct store_directory directory;
	struct entry_file file;
	int err = find_entry(&directory, &file, name);

	if (err)
		return err;

	int fd = OWNED_FD(openat(directory.fd, file.name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC));

	err = fd < 0 ? fail_errno("cannot open %s", file.title)
		     : load_entry(fd, &file, options ? options : &defaults, out);
	fd_close(fd);
	fd_close(directory.fd);
	return err;
}

int shmbuf_store_remove(const char *name)
{
	struct store_directory directory;
	struct entry_file file;
	int err = find_entry(&directory, &file, name);

	if (err)
		return err;
	if (atomic_file_remove(directory.fd, file.name))
		err = fail_errno("cannot remove %s", file.title);
	fd_close(directory.fd);
	return err;
}

int shmbuf_store_path(const char *name, char path[SHMBUF_MAX_STORE_PATH])
{
	struct store_directory directory;
	struct entry_file file;
	int err = find_entry(&directory, &file, name);

	if (err)
		return err;
	snprintf(path, SHMBUF_MAX_STORE_PATH, "%s/%s", directory.path, file.name);
	fd_close(directory.fd);
	return 0;
}

/* Returns 1; 0 for a file that is no entry, or that has gone meanwhile; or a negative errno. */
static int describe_entry(const struct store_directory *directory, const char *file,
			  struct shmbuf_store_entry *out)
{
	const char *suffix = strrchr(file, '.');
	struct stat info;

	if (!suffix || suffix == file || suffix - file > SHMBUF_MAX_STORE_NAME ||
	    strcmp(suffix, ENTRY_SUFFIX) != 0)
		return 0;

	int found = stat_entry(directory, file, &info);

	if (found <= 0)
		return found;
	*out = (struct shmbuf_store_entry){
		.size = info.st_size,
		.inode = info.st_ino,
		.put_ns = info.st_mtim.tv_sec * NS_PER_S + info.st_mtim.tv_nsec,
	};
	memcpy(out->name, file, suffix - file);
	replace_byte(out->name, SHMBUF_STORE_SLASH, '/');
	return 1;
}

static int compare_entries(const void *a, const void *b)
{
	return strcmp(((const struct shmbuf_store_entry *)a)->name,
		      ((const struct shmbuf_store_entry *)b)->name);
}

static int list_entries(const struct store_directory *directory,
			struct shmbuf_store_entry **entries, size_t *count)
{
	struct dirent **files;
	int file_count = scandirat(directory->fd, ".", &files, NULL, NULL);

	if (file_count < 0)
		return fail_errno("cannot list the store %s", directory->path);
	*entries = calloc(file_count + 1, sizeof(**entries));

	int result = *entries ? 0 : fail_alloc();

	for (int i = 0; i < file_count; i++) {
		if (result >= 0)
			result = describe_entry(directory, files[i]->d_name, *entries + *count);
		*count += result > 0;
		free(files[i]);
	}
	free(files);
	if (result < 0 || !*entries) {
		free(*entries);
		*entries = NULL;
		*count = 0;
		return result;
	}
	qsort(*entries, *count, sizeof(**entries), compare_entries);
	return 0;
}

int shmbuf_store_list(struct shmbuf_store_entry **entries, size_t *count)
{
	struct store_directory directory;
	int err = store_directory_open(&directory, false);

	*entries = NULL;
	*count = 0;
	if (err)
		return err == -ENOENT ? 0 : err;
	err = list_entries(&directory, entries, count);
	fd_close(directory.fd);
	return err;
}
