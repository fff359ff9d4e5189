/* A file that has no name until it is whole, and then takes its place in one step. */
#ifndef CODECS_FILES_IO_ATOMIC_FILE_H
#define CODECS_FILES_IO_ATOMIC_FILE_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

struct atomic_file {
	int directory;
	int fd;
	char name[NAME_MAX + 1];
	char temporary[32];
	bool will_sync; /* as far as the opening could tell */
	bool named;	/* it lies at `temporary`, for lack of O_TMPFILE or of /proc */
};

#define ATOMIC_FILE_CLOSED ((struct atomic_file){ .directory = -1, .fd = -1 })

/* These set errno and return -1, so that the caller can say what the file was for. */

/* Takes over `directory`, a descriptor from fd_own(), also on failure. */
int atomic_file_open(struct atomic_file *file, int directory, const char *name, mode_t mode);

int atomic_file_sync(const struct atomic_file *file);

/* A file that replaces another is synced first. */
int atomic_file_commit(struct atomic_file *file);

/* Without a commit, nothing is left. */
void atomic_file_close(struct atomic_file *file);

/* The same, but the directory stays open: for files that share one. */
void atomic_file_drop(struct atomic_file *file);

/* Unlink `name`, and what a writer that was killed inside its commit left of a new version. */
int atomic_file_remove(int directory, const char *name);

#endif
