/* What one process holds, learnt from /proc alone: it need not answer, and is not disturbed. */
#ifndef TOOLS_CLI_PROC_PROCESS_H
#define TOOLS_CLI_PROC_PROCESS_H

#include "shmbuf/status/layout.h"
#include "tools/cli/render/text.h"

enum memory_kind_seen {
	SEEN_SEGMENT,
	SEEN_QUEUE,
	SEEN_ENTRY,
};

/* Memory that a process keeps alive. */
struct hold {
	enum memory_kind_seen kind;
	uint64_t id; /* a segment's, else the inode */
	uint64_t size;
	int fd;				      /* in that process; -1 if it has only a mapping */
	char *path;			      /* of an entry */
	bool removed;			      /* an entry that has been removed or replaced */
	const struct status_segment *segment; /* NULL for one that a fork handed down */
	uint64_t in_hand; /* bytes in the blocks that their owner has handles to */
	const struct process *process;
};

enum visibility {
	PROCESS_UNRELATED, /* gone, or holds nothing of ours */
	PROCESS_SEEN,
	PROCESS_DENIED,
	PROCESS_OTHER_VERSION,
};

/* A status page, and so one copy of the library. */
struct page {
	int fd;
	uint64_t inode;
	uint32_t first; /* the index in `records` of its header */
};

struct process {
	int pid;
	enum visibility visibility;
	char name[64];
	char state; /* as in /proc/PID/stat */
	bool never_executed;

	/*
	 * Those of all its pages, with the indices in them adjusted to match. One that was
	 * changing, or that makes no sense, is STATUS_UNUSED.
	 */
	LIST(struct status_record) records;
	LIST(struct page) pages;
	LIST(struct hold) holds;
	LIST(int) sockets;
	uint64_t queued_fds; /* on those, which keep memory alive that no process shows */
	uint64_t untracked, copied[COPY_KINDS];
	bool unrecorded;
};

/* Most records are of buffers, and only `inspect` needs them one by one. */
enum detail {
	WITHOUT_BUFFERS,
	WITH_BUFFERS,
};

/* Fills in `process`, which has only its `pid`. Any thread may. */
void process_read(struct process *process, enum detail detail);
void process_release(struct process *process);

/* Reads `name`, `state` and `never_executed`. False for a kernel thread, or one that has exited. */
bool process_read_identity(struct process *process);

/* Whether the process's own record still is the one that was read. */
bool process_record_stands(const struct process *process, const struct status_record *record);

/* A descriptor of our own for the held memfd, or -1. */
int hold_open(const struct hold *hold);

static inline bool process_is_stopped(const struct process *process)
{
	return process->state == 'T' || process->state == 't';
}

static inline bool is_kind(const struct status_record *record, enum status_kind kind)
{
	return STATUS_KIND(record->state) == kind;
}

#define FOR_EACH_RECORD(record, process, kind)                                                     \
	FOR_EACH(record, (process)->records)                                                       \
		if (is_kind(record, kind))

/* "pid" and "name"; with NULL, a process that is known only by `pid`, if by that. */
json_t *describe_process(const struct process *process, int pid);

#endif
