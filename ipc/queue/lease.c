/* Leases: taking and renewing them, and reaping those that have ended. */
#include "ipc/queue/lease.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define LAST_BYTE (FIRST_LEASE - 1)
#define REAP_EVERY_SLOTS 16

_Thread_local uint32_t thread_changes;
static uint64_t this_process; /* guarded by fork_block(); 0 until it is needed */

ON_FORK_CHILD(forget_process)
{
	this_process = 0;
}

bool owner_is_alive(const struct arena *arena, uint64_t owner)
{
	return lock_is_held(arena, owner & ~LAST_BYTE, owner);
}

/* The new lock is taken before the old one goes, so that the lease never seems to have ended. */
static int hold_lock(struct lease *lease, uint64_t byte)
{
	void *mapping;
	int err = lock_by_mapping(lease->arena, byte, &mapping);

	if (err)
		return err;
	if (lease->mapping)
		munmap(lease->mapping, 1);
	lease->mapping = mapping;
	lease->locked_byte = byte;
	lease->lock_stamp = fork_stamp();
	return 0;
}

/* The owner that lives as long as the children forked so far, or 0 if they have gone. */
static uint64_t find_children(struct lease *lease)
{
	if (lease->unshared_stamp == fork_stamp())
		return 0;
	if (lease->lock_stamp != fork_stamp() &&
	    (lease->arena->closed || hold_lock(lease, lease->locked_byte + 1)))
		return lease->locked_byte;
	if (owner_is_alive(lease->arena, lease->locked_byte - 1))
		return lease->locked_byte - 1;
	lease->unshared_stamp = fork_stamp();
	return 0;
}

static uint32_t slot_count(const struct arena *arena)
{
	return MIN(arena->header->slot_count, MAX_LEASES);
}

void lease_retire(struct lease *lease)
{
	if (lease && !is_inherited(lease->birth_stamp))
		lease->slot->current = false;
}

bool leases_any_current(const struct arena *arena)
{
	for (uint32_t i = 0; i < slot_count(arena); i++) {
		const struct lease_slot *slot = &arena->header->slots[i];
		uint64_t lease = slot->lease;

		if (lease && slot->current && owner_is_alive(arena, lease))
			return true;
	}
	return false;
}

/* The flags are set before the slot is freed, in case this process dies in between. */
void leases_reap(struct arena *arena)
{
	struct arena_header *header = arena->header;

	for (uint32_t i = 0; i < slot_count(arena); i++) {
		struct lease_slot *slot = &header->slots[i];
		uint64_t lease = slot->lease;

		if (!lease || owner_is_alive(arena, lease))
			continue;
		if ((uint32_t)slot->changes)
			header->sweep_wanted = true;
		header->reclaim_at = 1;
		atomic_compare_exchange_strong(&slot->lease, &lease, 0);
	}
}

static bool take_free_slot(struct lease *lease, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++) {
		struct lease_slot *slot = &lease->arena->header->slots[i];
		uint64_t none = 0;

		if (slot->lease || !atomic_compare_exchange_strong(&slot->lease, &none, lease->id))
			continue;
		if (!this_process)
			this_process = (uint64_t)now_ns() << 22 ^ getpid();
		slot->changes &= ~(uint64_t)UINT32_MAX;
		slot->process = this_process;
		slot->pid = getpid();
		slot->blocked = false;
		slot->current = true;
		lease->slot = slot;
		return true;
	}
	return false;
}

static int take_slot(struct lease *lease)
{
	for (;;) {
		uint32_t count = slot_count(lease->arena);

		if (take_free_slot(lease, count))
			return 0;
		if (count % REAP_EVERY_SLOTS == 0) {
			leases_reap(lease->arena);
			if (take_free_slot(lease, count))
				return 0;
		}

		int err = arena_add_slot(lease->arena, count);

		if (err)
			return err;
	}
}

SLOW_PATH static int renew(struct arena *arena)
{
	struct lease *lease = arena->lease;

	if (lease && !is_inherited(lease->birth_stamp) && !find_children(lease))
		return 0;
	lease = malloc(sizeof(*lease));
	if (!lease)
		return fail_alloc();

	/* A file offset has 63 bits. */
	uint64_t first_byte = (1 + arena->header->leases++ % (INT32_MAX - 1)) * FIRST_LEASE;

	*lease = (struct lease){ .refs = 1,
				 .birth_stamp = fork_stamp(),
				 .unshared_stamp = fork_stamp(),
				 .id = first_byte | LAST_BYTE,
				 .arena = arena };
	arena->refs++;

	int err = hold_lock(lease, first_byte);

	if (!err)
		err = take_slot(lease);
	if (err) {
		lease_unref(lease);
		return err;
	}
	lease_retire(arena->lease);
	lease_unref(arena->lease);
	arena->lease = lease;
	return 0;
}

int lease_get(struct arena *arena, struct lease **out)
{
	fork_block();
	int err = arena->lease && arena->lease->unshared_stamp == fork_stamp() ? 0 : renew(arena);

	if (!err)
		*out = lease_ref(arena->lease);
	fork_unblock();
	return err;
}

struct lease *lease_ref(struct lease *lease)
{
	lease->refs++;
	return lease;
}

void lease_unref(struct lease *lease)
{
	if (!lease || --lease->refs)
		return;
	if (lease->mapping)
		munmap(lease->mapping, 1);
	arena_unref(lease->arena);
	free(lease);
}

/* Returns whether some child can read the block, which is then theirs. */
SLOW_PATH static bool leave_to_children(struct lease *lease, const struct arena_block *block)
{
	if (is_inherited(lease->birth_stamp))
		return true;
	fork_block();
	uint64_t children = find_children(lease);

	fork_unblock();
	if (!children)
		return false;
	block->state->owner = children;
	lease->arena->header->reclaim_at = 1;
	return true;
}

void lease_return(struct lease *lease, const struct arena_block *block)
{
	if (lease->unshared_stamp == fork_stamp() || !leave_to_children(lease, block)) {
		change_begin(lease);
		arena_free(lease->arena, block);
		change_end(lease);
	}
	lease_unref(lease);
}

/* A slot's count is read before its lease, or a new lease's change could pass for a dead one's. */
bool leases_quiet(const struct lease *lease, uint32_t own, uint32_t *begun)
{
	*begun = -thread_changes;
	for (uint32_t i = 0; i < slot_count(lease->arena); i++) {
		const struct lease_slot *slot = &lease->arena->header->slots[i];
		uint64_t changes = slot->changes;

		if ((uint32_t)changes != (slot == lease->slot ? own : 0) && slot->lease)
			return false;
		*begun += changes >> 32;
	}
	return true;
}
