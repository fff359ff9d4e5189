/* The blocks of a segment, each with the handles that processes have to it. */
#ifndef TOOLS_CLI_PROC_BLOCKS_H
#define TOOLS_CLI_PROC_BLOCKS_H

#include "tools/cli/proc/survey.h"

struct handle {
	const struct process *process;
	const struct status_record *record;
	uint64_t segment;
};

struct block_seen {
	const struct memory *memory;
	struct {
		const struct handle *items;
		size_t count;
	} handles; /* the owner's comes first, if it has one */
	uint64_t offset, size;
};

struct blocks {
	LIST(struct handle) handles;
	LIST(struct block_seen) all; /* by segment and offset */
};

void blocks_gather(struct blocks *out, const struct survey *survey);
void blocks_release(struct blocks *blocks);

/* A tensor's row, with "segment", "offset", "state", "seconds" and "holders". */
json_t *describe_block(const struct survey *survey, const struct block_seen *block);

#define BLOCK_MAP_LEGEND "# owner's  + lent  . idle  x retired"

/* A character for each equal part of the segment. */
json_t *draw_block_map(const struct blocks *blocks, const struct memory *memory);

/* The tensor's name as its holders know it, cut to fit; empty if it was never sent. */
const char *block_name(const struct block_seen *block);

/* Map the block's tensor. Returns NULL, or why it cannot be. */
const char *block_map_tensor(const struct block_seen *block, struct shmbuf_tensor *out);

/* Whether someone has held it ever since the survey, so that it cannot have been reused. */
bool block_stands(const struct block_seen *block);

#endif
