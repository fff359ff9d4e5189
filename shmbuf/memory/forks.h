/*
 * A forked child can read every block that had a handle at the fork. So when the parent releases
 * such a block, it waits here until those children have exited or called exec.
 */
#ifndef SHMBUF_MEMORY_FORKS_H
#define SHMBUF_MEMORY_FORKS_H

#include "shmbuf/memory/buffer.h"

/*
 * For a buffer from before a fork, whose last handle has gone. Returns true if it has to wait, and
 * then calls buffer_finish() later. Sets `in_doubt` if a child could not be followed.
 */
bool forks_defer(struct shmbuf_buffer *buffer);

/* Finish the buffers whose children have gone. The progress thread does this too. Hold no lock. */
void forks_collect(void);

/* The bytes of `pool` that are waiting. */
uint64_t forks_waiting_bytes(const struct shmbuf_pool *pool);

#endif
