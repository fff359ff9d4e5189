/*
 * The named store: messages that outlive their process, which any number of processes map with one
 * copy in memory. An entry is a frame in a directory that belongs to this user.
 *
 * A name is text of up to SHMBUF_MAX_STORE_NAME bytes, such as "org/model". No part of it between
 * slashes is "", "." or "..". A missing entry is -ENOENT. A directory that others own or can write
 * to is -EPERM.
 *
 * The entry NAME is the file NAME.shmbuf; change it only through these calls. In memory, a put uses
 * huge pages and the NUMA placement asked for. On a disk, it syncs the new entry before replacing
 * the old. An entry under 64 KiB is read, not mapped.
 */
#ifndef SHMBUF_STORE_H
#define SHMBUF_STORE_H

#include <shmbuf/file.h>

#define SHMBUF_MAX_STORE_NAME 240
#define SHMBUF_MAX_STORE_PATH 4096

/** Stands for '/' in the name of an entry's file, and so cannot be part of an entry's name. */
#define SHMBUF_STORE_SLASH '\x1f'

struct shmbuf_put_options {
	struct shmbuf_save_options save; /* its format is ignored */
	enum shmbuf_placement placement;
	int near;
	uint64_t reserved[4];
};

/**
 * Make or replace an entry in one step. Those who opened the old one keep it. After a failure or a
 * kill, the old one stands.
 * @return 0, -ENOSPC if the directory is full, -ENOMEM if memory is, or another negative errno.
 */
SHMBUF_API int shmbuf_store_put(const char *name, const struct shmbuf_message *message,
				const struct shmbuf_put_options *options);

struct shmbuf_open_options {
	struct shmbuf_load_options load;
	bool verify; /* check the raw payloads that are mapped too, which reads them all */
	uint64_t reserved[4];
};

/**
 * Map an entry, at a cost that does not depend on its size. A write to a tensor stays private.
 * The table, and whatever is decoded, cast or copied, is always checked against its checksum.
 */
SHMBUF_API int shmbuf_store_open(const char *name, const struct shmbuf_open_options *options,
				 struct shmbuf_message *out);

/** The entry's memory comes back when the last process that opened it lets go. */
SHMBUF_API int shmbuf_store_remove(const char *name);

/** The file of an existing entry, for shmbuf_file_describe() and shmbuf_file_convert(). */
SHMBUF_API int shmbuf_store_path(const char *name, char path[SHMBUF_MAX_STORE_PATH]);

struct shmbuf_store_entry {
	char name[SHMBUF_MAX_STORE_NAME + 1];
	uint64_t size;
	uint64_t inode; /* as /proc/PID/maps shows it */
	int64_t put_ns; /* since the epoch */
	uint64_t reserved[4];
};

/** Every entry, sorted by name. Creates nothing. Release `*entries` with free(). */
SHMBUF_API int shmbuf_store_list(struct shmbuf_store_entry **entries, size_t *count);

struct shmbuf_store_info {
	char directory[SHMBUF_MAX_STORE_PATH];
	const char *reason; /* why there: "SHMBUF_DIR names it", "/dev/shm is too small", ... */
	bool in_memory;	    /* on tmpfs */
	uint64_t capacity;  /* of its file system */
	uint64_t available;
	uint64_t reserved[4];
};

/**
 * Where the store is, or would be. Creates nothing. Sets `directory` and `reason` even on failure.
 */
SHMBUF_API int shmbuf_store_get_info(struct shmbuf_store_info *out);

#endif
