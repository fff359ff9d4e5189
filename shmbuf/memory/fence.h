/*
 * The release fence. Queued GPU work may still read a pinned or device buffer when its last handle
 * goes, so the buffer waits here until an event that was recorded after that has passed.
 */
#ifndef SHMBUF_MEMORY_FENCE_H
#define SHMBUF_MEMORY_FENCE_H

#include "shmbuf/memory/buffer.h"

/* These two call no CUDA. */
void fence_defer_buffer(struct shmbuf_buffer *buffer);
void fence_defer_segment(struct segment *segment);

extern _Atomic bool fence_has_work;
void fence_collect_now(bool wait);

/* The size of the buffers that are waiting. */
uint64_t fence_waiting_bytes(void);

/*
 * Record an event for what was deferred, and finish what has passed, or with `wait` everything.
 * This would break a graph capture, so call it on entering the library, with no lock held, and
 * never from a deleter.
 */
static inline void fence_collect(bool wait)
{
	if (atomic_load_explicit(&fence_has_work, memory_order_relaxed))
		fence_collect_now(wait);
}

#endif
