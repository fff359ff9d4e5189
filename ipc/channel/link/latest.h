/*
 * Newest-wins delivery through three slots, with one writer for every word. Neither side waits.
 *
 * A stamp is a version and the slot that holds it. The sender publishes a stamp as `newest`. The
 * receiver stores it as `claimed`, and may read the slot if it is still the newest after that. The
 * sender never writes the newest or the claimed slot, which always leaves it one. `latest_taken`
 * tells it whether a slot's message was received, or was skipped and has loans to take back.
 */
#ifndef IPC_CHANNEL_LINK_LATEST_H
#define IPC_CHANNEL_LINK_LATEST_H

#include "ipc/channel/link/layout.h"

static inline uint64_t stamp_after(uint64_t stamp, unsigned slot)
{
	return ((stamp >> 2) + 1) << 2 | slot;
}

static inline unsigned stamp_slot(uint64_t stamp)
{
	return (stamp & 3) % LATEST_SLOTS;
}

/* Both stores and both loads are sequentially consistent: one side always sees the other's. */
static inline void latest_publish(struct link_half *sender, uint64_t stamp)
{
	atomic_store(&sender->newest, stamp);
}

static inline unsigned latest_claimed_slot(const struct link_half *receiver)
{
	return stamp_slot(atomic_load(&receiver->claimed));
}

static inline bool latest_claim(struct link_half *receiver, const struct link_half *sender,
				uint64_t stamp)
{
	atomic_store(&receiver->claimed, stamp);
	return atomic_load(&sender->newest) == stamp;
}

#endif
