/* The part that pool blocks, borrowed blocks and wrapped memory share. */
#ifndef SHMBUF_BUFFER_H
#define SHMBUF_BUFFER_H

#include "shmbuf/segment.h"

struct shmbuf_buffer {
	_Atomic uint32_t refs; /* handles in this process */
	uint32_t fork_stamp;
	int device;
	char *data;
	uint64_t size;

	/* Runs once no handle and no queued GPU work can reach the memory. */
	void (*finish)(struct shmbuf_buffer *buffer, bool held_across_fork);

	struct segment *segment;      /* NULL for wrapped memory */
	struct shmbuf_pool *pool;     /* NULL unless this process allocated it */
	struct status_record *record; /* NULL for wrapped memory */
	void *mirror;		      /* cudadrv's */
	bool held_across_fork;
	struct shmbuf_buffer *next_fenced;
};

/*
 * Drop a handle without waiting for GPU work that might use it, because the caller has ordered that
 * work some other way. Otherwise the same as shmbuf_buffer_unref().
 */
void buffer_unref_ordered(struct shmbuf_buffer *buffer);

#endif
