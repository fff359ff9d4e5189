/* The snapshots of all processes, joined by the memory and links that they share, and as rows. */
#ifndef CLI_SURVEY_H
#define CLI_SURVEY_H

#include "cli/render/render.h"

/* survey.c */

/* One process's descriptor or mapping, which keeps memory alive. */
struct hold {
	enum shmbuf_shared_kind kind;
	uint64_t id, size;
	int fd;
	const struct shmbuf_status *process;
	const struct shmbuf_status_segment *segment; /* one of these two is set */
	const struct shmbuf_status_file *file;
};

/* One segment, queue or entry, however many processes hold it. */
struct memory {
	enum shmbuf_shared_kind kind;
	uint64_t id, size;
	uint64_t resident;			     /* the bytes of a segment that have pages */
	const struct shmbuf_status *dropped_by;	     /* whose pool still counts the segment */
	const struct hold *owner;		     /* of a segment, if that is visible */
	const struct shmbuf_status_segment *segment; /* any process's view of it, or NULL */
	LIST(const struct hold) holds;		     /* by pid; a process may have several */
};

struct handle {
	const struct shmbuf_status *process;
	const struct shmbuf_status_buffer *buffer;
};

/* A block of a segment, with the handles that processes have to it. */
struct block {
	const struct memory *memory;
	const struct shmbuf_status_buffer *buffer; /* the first handle's */
	LIST(const struct handle) handles;	   /* the owner's comes first, if it has one */
};

struct link_end {
	const struct shmbuf_status *process;
	const struct shmbuf_status_link *link;
	const struct link_end *other; /* NULL if that is not visible */
};

struct member {
	const struct shmbuf_status *process;
	const struct shmbuf_status_rank *rank;
	uint64_t group; /* 0 while no rank 0 of that name is joining */
};

struct survey {
	struct shmbuf_survey all;
	LIST(struct hold) holds;
	LIST(struct memory) memories; /* by kind and id */
	LIST(struct handle) handles;
	LIST(struct block) blocks;   /* by segment and offset; only with SHMBUF_STATUS_BUFFERS */
	LIST(struct link_end) ends;  /* by process */
	LIST(struct member) members; /* by group and rank */
};

/* `flags` are those of shmbuf_survey_take(). */
int survey_take(struct survey *out, unsigned flags);
void survey_release(struct survey *survey);

/* NULL if there is none. */
const struct shmbuf_status *survey_find_process(const struct survey *survey, int pid);
const struct memory *survey_find_memory(const struct survey *survey, enum shmbuf_shared_kind kind,
					uint64_t id);

bool has_channel(const struct shmbuf_status *process, const char *name);

/* 0 for two members of one group. */
int compare_groups(const struct member *a, const struct member *b);

static inline bool is_joining(const struct shmbuf_status_rank *rank)
{
	return !strcmp(rank->call, "join");
}

/* Whether it is the first of its process's holds. */
static inline bool is_first_hold(const struct memory *memory, const struct hold *hold)
{
	return hold == memory->holds.items || hold->process != hold[-1].process;
}

/* "segment:ID" or "queue:ID". */
struct short_text memory_name(const struct memory *memory);

/* A descriptor of our own for the memory, or -1 if no process has one. */
int memory_open(const struct memory *memory);

static inline double survey_seconds_since(const struct survey *survey, int64_t time_ns)
{
	return MAX((double)survey->all.time_ns - (double)time_ns, 0) * 1e-9;
}

/* A shorter wait is ordinary back-pressure. */
static inline bool is_long_wait(const struct survey *survey, int64_t since_ns)
{
	return survey_seconds_since(survey, since_ns) >= 1;
}

/* "name[pid]" */
struct short_text process_text(const struct shmbuf_status *process);

/* What would let the caller look into every process. */
const char *remedy_for_denial(void);

/* "pid" and "name"; with NULL, a process of which at most `pid` is known. */
json_t *describe_process(const struct shmbuf_status *process, int pid);

/* Sentences on what the survey could not see. */
json_t *describe_blind_spots(const struct survey *survey);

/* filter.c */

/* A row must meet every condition that is set. */
struct filter {
	pid_t pid;
	bool has_user;
	uid_t user;
	const char *name;    /* of a channel, group or queue */
	const char *pattern; /* a name or a shell pattern, of any object or of its process */
};

bool filter_matches_name(const struct filter *filter, const char *name);

/* For the object of `process` that is called `name`. */
bool filter_takes(const struct filter *filter, const struct shmbuf_status *process,
		  const char *name);

/* For a process and its memory, which a pattern also finds by the name of any of its objects. */
bool filter_takes_process(const struct filter *filter, const struct shmbuf_status *process);
bool filter_takes_memory(const struct filter *filter, const struct memory *memory);

/* memory.c */

json_t *describe_processes(const struct survey *survey, const struct filter *filter);
json_t *describe_pools(const struct survey *survey, const struct filter *filter);

/* One piece of memory as a row, or NULL to leave it out. */
typedef json_t *memory_row(const struct survey *survey, const struct memory *memory);

memory_row describe_segment;
memory_row describe_dataset;
memory_row describe_orphan;  /* a segment that no visible pool counts any more */
memory_row describe_dropped; /* one that its pool counts only until its keepers let go */

/* The rows of all the memory of one kind, the largest first. */
json_t *describe_each(const struct survey *survey, enum shmbuf_shared_kind kind,
		      const struct filter *filter, memory_row *describe);

/* Empty if it has none. */
const char *dataset_name(const struct shmbuf_status_file *file);

/* Each process that keeps it alive, once. */
json_t *describe_keepers(const struct memory *memory);

/* entries.c */

/*
 * The caller's store, other users' default ones where it may read them, and whatever else is still
 * mapped. Adds to `notes` what it could not see.
 */
json_t *describe_entries(const struct survey *survey, const struct filter *filter, json_t *notes);

memory_row describe_mapped_entry;

/* NULL if there is no such file. */
json_t *describe_entry_file(const struct survey *survey, const char *path);

/* links.c */

/* A row for each process's end of each channel. */
json_t *describe_channels(const struct survey *survey, const struct filter *filter);

/* A row for each direction of a link that is in use, with an "id" that lasts as long as it does. */
json_t *describe_flows(const struct survey *survey, const struct filter *filter);

/* Sentences on what holds up a channel, a group or a queue. */
json_t *describe_stalls(const struct survey *survey, const struct filter *filter);

/* groups.c and queues.c */

/* A row for each rank, with an "id" that lasts as long as it does. */
json_t *describe_groups(const struct survey *survey, const struct filter *filter);
memory_row describe_queue;

void add_group_stalls(json_t *notes, const struct survey *survey, const struct filter *filter);
void add_queue_stalls(json_t *notes, const struct survey *survey, const struct filter *filter);

/* blocks.c */

/* A tensor's row, with "segment", "offset", "state", "seconds" and "holders". */
json_t *describe_block(const struct survey *survey, const struct block *block);

/* describe_segment(), with the map of its blocks and the placement of its pages. */
memory_row describe_segment_fully;

/*
 * Sets "nodes", the bytes on each NUMA node, "policy" and "huge" in `row`, unless the file is on
 * disk or has holes. Closes `fd`, which may be -1.
 */
void observe_pages(json_t *row, int fd);

/* Maps the block's tensor. Returns NULL, or why it cannot be mapped. */
const char *block_map_tensor(const struct block *block, struct shmbuf_tensor *out);

/* Whether every holder has let go since the survey, so that it may have been reused. */
bool block_was_released(const struct block *block);

#endif
