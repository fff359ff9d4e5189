/* A send's wait at its pool's budget, also for a caller that encodes the message first. */
#ifndef IPC_CHANNEL_MEMORY_WAIT_H
#define IPC_CHANNEL_MEMORY_WAIT_H

#include "shmbuf/memory/lender.h"

#include <shmbuf/channel.h>

struct memory_wait {
	struct pool_wait pool;
	struct shmbuf_channel *channel;
};

/* As pool_wait_begin(), and a shutdown of the channel ends the wait too. Hold no lock. */
void channel_begin_memory_wait(struct shmbuf_channel *channel, struct memory_wait *wait,
			       double timeout);

/* `err` is the result of the work between the two calls. */
void channel_end_memory_wait(struct memory_wait *wait, int err);

#endif
