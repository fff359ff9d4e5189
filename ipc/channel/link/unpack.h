/* From a slot that a peer wrote to a message of borrowed tensors. */
#ifndef IPC_CHANNEL_LINK_UNPACK_H
#define IPC_CHANNEL_LINK_UNPACK_H

#include "ipc/channel/link/borrowing.h"

#include <errno.h>

/* Whether a message that failed to unpack is worth another try, and so has kept its loans. */
static inline bool unpack_may_retry(int err)
{
	return err == -ENOENT || err == -ENOMEM || err == -EMFILE;
}

/*
 * `header` is a private copy of the slot's. Returns 0, -ENOENT with no sentence if a segment has
 * not been announced yet, -EBADMSG if the peer is broken, or why a segment cannot be mapped.
 */
int unpack(struct shmbuf_message *out, const struct slot *slot, const struct slot_header *header,
	   const struct link_half *peer, struct borrowing *borrowing,
	   struct status_traffic *traffic);

#endif
