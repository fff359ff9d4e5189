/*
 * Which processes are alive, as told by locks on single bytes of the arena's file.
 *
 * A lease owns the blocks that a process is using. Its lock is held by a mapping, which forked
 * children inherit, so it lasts as long as anyone can read those blocks; after that, any process
 * reclaims them. While such a child lives, both sides take a new lease for new blocks.
 *
 * A lease has 2^32 bytes to lock, and its process moves on to the next after a fork. An owner is
 * `lease << 32 | byte`, and lives while any of the lease's bytes up to that one is locked. So a
 * block in use has the last byte, and one that only earlier children can read has theirs.
 */
#ifndef IPC_QUEUE_LEASE_H
#define IPC_QUEUE_LEASE_H

#include "ipc/queue/locks.h"

struct lease {
	_Atomic uint32_t refs;
	uint32_t birth_stamp;
	_Atomic uint32_t unshared_stamp; /* the last fork_stamp() at which no child had it */
	uint64_t id;			 /* the owner of its blocks */
	struct lease_slot *slot;
	struct arena *arena;

	/* Guarded by fork_block(). */
	uint32_t lock_stamp;
	uint64_t locked_byte;
	void *mapping;
};

/* A reference to this process's current lease. */
int lease_get(struct arena *arena, struct lease **out);
struct lease *lease_ref(struct lease *lease);
void lease_unref(struct lease *lease);

/* Drop a reference, and free a block; but not before the children that can read it have gone. */
void lease_return(struct lease *lease, const struct arena_block *block);

/* Say that the handle has no more use for this lease, which may be NULL or the parent's. */
void lease_retire(struct lease *lease);
bool leases_any_current(const struct arena *arena);

bool owner_is_alive(const struct arena *arena, uint64_t owner);

/* Free the slots of ended leases, and say in the header what they have left to be done. */
void leases_reap(struct arena *arena);

extern _Thread_local uint32_t thread_changes; /* those ever begun */

/*
 * Around any code in which a block may be neither free, nor queued, nor leased, or in which the
 * arena's counts may be off. It must not wait for another process. The partner is leases_quiet().
 */
static inline void change_begin(const struct lease *lease)
{
	lease->slot->changes += (UINT64_C(1) << 32) + 1;
	thread_changes++;
}

static inline void change_end(const struct lease *lease)
{
	lease->slot->changes--;
}

/*
 * Whether no change is under way, but for `own` of the caller's. If this is true twice with the
 * same `*begun`, nothing else changed in between. The calling thread's changes do not count in it.
 */
bool leases_quiet(const struct lease *lease, uint32_t own, uint32_t *begun);

#endif
