/*
 * Which processes are alive, as told by OFD locks on single bytes of the arena's file.
 *
 * A lease owns the blocks that a process is using. Its lock is held by a mapping, which forked
 * children inherit, so it lasts as long as anyone can read those blocks; after that, any process
 * reclaims them. After a fork, both sides take a new lease for new blocks.
 */
#ifndef IPC_QUEUE_LEASE_H
#define IPC_QUEUE_LEASE_H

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

/* Drop a reference, and free a block; but one held across a fork is left until the lease ends. */
void lease_return(struct lease *lease, const struct arena_block *block);

bool lease_is_alive(const struct arena *arena, uint64_t id);

/* What a process that has the arena, or is being sent it, may yet do. Each is a byte to lock. */
enum presence {
	MAY_PUT,
	MAY_GET,
	PRESENCES
};

/* Say that those who have this description of the file may do everything. */
int presence_mark(int fd);

/* Say that this process will not do `what` before its next presence_mark(arena->fd). */
int presence_withdraw(struct arena *arena, enum presence what);

bool presence_of_others(const struct arena *arena, enum presence what);

#endif
