/* The part that pool blocks, borrowed blocks and wrapped memory share. */
#ifndef SHMBUF_MEMORY_BUFFER_H
#define SHMBUF_MEMORY_BUFFER_H

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/process.h"
#include "shmbuf/memory/segment.h"

struct shmbuf_buffer {
	_Atomic uint32_t refs; /* handles in this process */
	uint32_t fork_stamp;
	int device;
	char *data;
	uint64_t size;

	/* Runs once no handle, forked child or queued GPU work is known to reach the memory. */
	void (*finish)(struct shmbuf_buffer *buffer, bool in_doubt);

	struct segment *segment;      /* NULL for wrapped memory */
	struct shmbuf_pool *pool;     /* NULL unless this process allocated it */
	struct status_record *record; /* NULL for wrapped memory */
	void *_Atomic sender; /* of a copy in a pool: the thread whose send it is for, or NULL */
	void *mirror;	      /* cudadrv's */

	/* While it waits for forked children (forks.h), or at the release fence (fence.h). */
	bool in_doubt; /* a child that could not be followed may read it */
	uint32_t release_stamp;
	struct shmbuf_buffer *next_deferred;
};

/* Make the first handle to a block whose `data`, `finish`, `pool` and `record` are set. */
static inline void buffer_start(struct shmbuf_buffer *buffer, struct segment *segment,
				uint64_t size, enum status_role role)
{
	struct status_buffer *shown = &buffer->record->buffer;

	atomic_store_explicit(&buffer->refs, 1, memory_order_relaxed);
	buffer->fork_stamp = fork_stamp();
	buffer->in_doubt = false;
	buffer->device = segment->device;
	buffer->size = size;
	buffer->segment = segment;

	shown->segment = segment->status_index;
	__atomic_store_n(&shown->role, role, __ATOMIC_RELAXED);
	shown->dtype = SHMBUF_NO_DTYPE;
	shown->rank = 0;
	shown->codec = SHMBUF_RAW;
	shown->offset = buffer->data - segment->data;
	shown->size = size;
	shown->since_ns = coarse_now_ns();
	shown->name[0] = '\0';
	status_show(buffer->record, STATUS_BUFFER);
}

/*
 * Fill in the dtype, shape, codec and layout; and the name, unless that is NULL. Threads that send
 * one tensor may do so at once. Only the admin commands read these, and atomics slow every message.
 */
__attribute__((no_sanitize("thread"))) static inline void
status_describe(struct status_buffer *record, const struct shmbuf_tensor *tensor, const char *name)
{
	record->dtype = tensor->dtype;
	record->rank = tensor->rank;
	record->codec = tensor->codec;

	bool packed = tensor->data == tensor->buffer->data;
	uint64_t run = 1;

	for (int axis = tensor->rank; axis--; run *= tensor->shape[axis]) {
		record->shape[axis] = tensor->shape[axis];
		packed &= (uint64_t)tensor->strides[axis] == run || tensor->shape[axis] == 1 ||
			  tensor->codec != SHMBUF_RAW;
	}
	record->encoded_size = packed ? tensor->encoded_size : STATUS_VIEW;
	if (!name)
		return;

	size_t length = 0;

	for (; name[length] && length < sizeof(record->name) - 1; length++)
		record->name[length] = name[length];
	record->name[length] = '\0';
}

/*
 * Drop a handle without waiting for GPU work that might use it, because the caller has ordered that
 * work some other way. Otherwise the same as shmbuf_buffer_unref().
 */
void buffer_unref_ordered(struct shmbuf_buffer *buffer);

/* The rest of a release, once no forked child can read the buffer. */
void buffer_finish(struct shmbuf_buffer *buffer, bool gpu_work_is_ordered);

#endif
