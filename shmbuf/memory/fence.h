/*
 * The release fence. Queued GPU work may still read a pinned or device buffer when its last handle
 * goes, so the buffer waits here until an event that was recorded after that has passed.
 *
 * Only the program's calls record the event, since that spoils a graph capture. The cleanup thread
 * does the rest if no call comes, and all unmapping and unregistering, which may wait for the whole
 * GPU. It runs only while it has such work.
 */
#ifndef SHMBUF_MEMORY_FENCE_H
#define SHMBUF_MEMORY_FENCE_H

#include "shmbuf/memory/buffer.h"

/* These two call no CUDA, and any locks may be held. */
void fence_defer_buffer(struct shmbuf_buffer *buffer);
void fence_defer_cleanup(struct cleanup *cleanup);

/* Whether buffers are waiting. */
extern _Atomic bool fence_has_work;
void fence_collect_now(void);

/*
 * Record an event for what was deferred, and finish what has passed. Never waits for the GPU. Call
 * it on entering the library, with no lock held, and never from a deleter.
 */
static inline void fence_collect(void)
{
	if (atomic_load_explicit(&fence_has_work, memory_order_relaxed))
		fence_collect_now();
}

/* The size of the waiting buffers that are this pool's, or whose mirrors may be. */
uint64_t fence_waiting_bytes(const struct shmbuf_pool *pool);

/* Whether a cleanup is still to be done, or a thread is finishing buffers. */
bool fence_is_cleaning(void);

/*
 * Sleep between polls of work that may be another library's, and so may never end. Start
 * `*start_ns` at 0. Returns false, at once, when `seconds` have gone by.
 */
bool gpu_back_off(int64_t *start_ns, int seconds);

#endif
