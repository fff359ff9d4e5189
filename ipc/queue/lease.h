/*
 * Who is still there, told by locks that the kernel holds on the arena's file.
 *
 * A lease owns the blocks that a process is using. Its lock is held by a mapping, which forked
 * children inherit, so it lasts as long as anyone can read those blocks; after that, any process
 * takes them back. A fork ends the lease's use for new blocks.
 */
#ifndef SHMBUF_LEASE_H
#define SHMBUF_LEASE_H

#include "ipc/queue/arena.h"

struct lease {
	_Atomic uint32_t refs;
	uint32_t fork_stamp;
	uint64_t id;
	void *mapping;
	struct arena *arena;
};

/* A reference to this process's current lease. */
int lease_get(struct arena *arena, struct lease **out);
struct lease *lease_ref(struct lease *lease);
void lease_unref(struct lease *lease);

/* Free one of its blocks: at once, or if that was held across a fork, when the lease has ended. */
void lease_return(struct lease *lease, const struct arena_block *block);

bool lease_is_alive(const struct arena *arena, uint64_t id);

/* Mark a description of the file as a way for processes to use the arena. */
int presence_mark(int fd);

/* @return 1 if another process has the arena or is being sent it, 0 if not, or a negative errno. */
int presence_of_others(struct arena *arena);

#endif
