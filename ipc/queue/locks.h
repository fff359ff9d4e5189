/*
 * Shared locks on single bytes of a queue's file, which the kernel ends with their last holder.
 *
 * They are OFD locks. gVisor has only flock(), so there each byte is an empty file in /dev/shm,
 * which whoever finds it unlocked removes.
 */
#ifndef IPC_QUEUE_LOCKS_H
#define IPC_QUEUE_LOCKS_H

#include "ipc/queue/arena.h"

/* Lock `byte` until `*mapping`, of one byte, is unmapped here and in forked children. */
int lock_by_mapping(struct arena *arena, uint64_t byte, void **mapping);

/* Whether any of these bytes is locked, other than through `arena->fd`. In doubt, one is. */
bool lock_is_held(const struct arena *arena, uint64_t first, uint64_t last);

/* Remove what ended locks have left behind, for any queue. */
void locks_sweep(const struct arena *arena);

/* What a process that has the arena, or is being sent it, may yet do. Each is a byte to lock. */
enum queue_role {
	MAY_PUT,
	MAY_GET,
	QUEUE_ROLES
};

/* Say that those who have this description of the file may do everything. */
int roles_take(struct arena *arena);

/*
 * Say that this process will not do `what` before its next roles_take(). Only after this, which
 * may be given QUEUE_ROLES, do those count as others who have its descriptor from it.
 */
int role_withdraw(struct arena *arena, enum queue_role what);

bool others_have_role(struct arena *arena, enum queue_role what);

#endif
