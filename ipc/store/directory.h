/* The store's directory, and the files in it. */
#ifndef IPC_STORE_DIRECTORY_H
#define IPC_STORE_DIRECTORY_H

#include <shmbuf/store.h>

#include <limits.h>

#define ENTRY_SUFFIX ".shmbuf"

struct store_directory {
	char path[SHMBUF_MAX_STORE_PATH - NAME_MAX - 1];
	const char *reason;
	int fd; /* from fd_own() */
};

/*
 * Find the directory, open it, and check that it is ours alone. Without `create`, one that does not
 * exist is -ENOENT. Sets `path` and `reason` even on failure.
 */
int store_directory_open(struct store_directory *directory, bool create);

struct entry_file {
	char name[NAME_MAX + 1];
	char title[NAME_MAX + 32]; /* for error messages */
};

void replace_byte(char *text, char old, char new);

/* Check an entry's name, and give that of its file. */
int entry_file_of(struct entry_file *out, const char *name);

#endif
