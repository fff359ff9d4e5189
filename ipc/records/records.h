/*
 * A record table is one memfd of numbered records, each a few byte strings, its parts. A record
 * never changes or moves once it can be found, so readers take no lock. There are two kinds:
 *
 * - A list is appended to by one thread, and then sealed against writes.
 * - A cache has a fixed number of slots, which any thread of any holder may fill, once each.
 *
 * A forked child goes on using a finished table, and any other process attaches its descriptor.
 */
#ifndef IPC_RECORDS_RECORDS_H
#define IPC_RECORDS_RECORDS_H

#include "shmbuf/base/util.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/uio.h>

/* Every part but a record's first starts at a multiple of this. */
#define RECORD_PART_ALIGNMENT 64

enum record_table_kind {
	RECORD_LIST = 1,
	RECORD_CACHE = 2,
};

/* At the start of the file. Only `end` and `stored` change after the file is sealed. */
struct record_table_header {
	uint64_t magic;
	uint64_t kind;
	uint64_t length;
	uint64_t budget;
	uint64_t slots_offset;
	uint64_t slot_count;	 /* less than `length` if a cache's budget cannot hold so many */
	_Atomic uint64_t end;	 /* of the bytes that have been given out */
	_Atomic uint64_t stored; /* records */
};

/* One process's view. */
struct record_table {
	int fd;
	struct record_builder *builder; /* NULL once the table is finished */
	enum record_table_kind kind;
	uint64_t length, slot_count, size;
	struct record_table_header *header; /* the start of the mapping, which has `size` bytes */
	_Atomic uint64_t *slots;
};

/*
 * `name` may be NULL. If a process of this user holds a table of that name, `*out` is that one.
 * While one is being built, this waits for it, or for its builder to fail. Otherwise `*out` is
 * empty and has a `builder`: append to it and finish it, or close it to let another process build.
 */
int record_list_open(const char *name, double timeout, struct record_table **out);

/* After a failure of either, only close the table. -ENOMEM past SHMBUF_BUDGET or the headroom. */
int record_list_append(struct record_table *table, const struct iovec *parts, size_t count);
int record_list_finish(struct record_table *table);

/* `name` is as for a list. The first holder's budget counts; another length is -EINVAL. */
int record_cache_open(const char *name, uint64_t length, uint64_t budget, double timeout,
		      struct record_table **out);

/* Whether a put could succeed: none has stored this record, begun to, or found it too large. */
bool record_cache_wants(const struct record_table *table, uint64_t index);

/*
 * Never waits. A process that dies in here leaves that one slot empty for good.
 * @return 0; with no sentence -EEXIST if it is not wanted, or -ENOSPC past the budget; or -ENOMEM
 * if memory is short, after which it may be tried again.
 */
int record_cache_put(struct record_table *table, uint64_t index, const struct iovec *parts,
		     size_t count);

/* Takes `fd`, which is not one of fd_own()'s, on success only. */
int record_table_attach(int fd, struct record_table **out);

/* Does nothing for NULL. */
void record_table_close(struct record_table *table);

/* A cursor over a record's parts. */
struct record {
	uint64_t parts_left;
	uint64_t size_offset, part_offset; /* of the next part */
};

/* @return 0, -ENOENT with no sentence if there is no such record, or -EBADMSG. */
int record_find(const struct record_table *table, uint64_t index, struct record *out);

/* Needs `parts_left`. The part lies in the shared mapping, and must not be written. */
int record_next_part(const struct record_table *table, struct record *record, struct iovec *out);

/*
 * A copy-on-write mapping of a part, which outlives the table. NULL if the process cannot spare a
 * mapping: copy the part then.
 */
void *record_part_map(const struct record_table *table, struct iovec part);
void record_part_unmap(void *data, size_t size);

#endif
