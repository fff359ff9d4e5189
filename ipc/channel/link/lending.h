/* One link's record of the blocks that its peer has, and of the segments that the peer knows. */
#ifndef IPC_CHANNEL_LINK_LENDING_H
#define IPC_CHANNEL_LINK_LENDING_H

#include "ipc/channel/link/layout.h"
#include "shmbuf/memory/buffer.h"

struct loan {
	struct shmbuf_buffer *block; /* NULL if it is not out */
	uint64_t stamp;		     /* of the latest-mode message that it is part of, or 0 */
	uint32_t next;		     /* in that message, or among the unused */
};

/* Zeroed to begin with. Loan 0 is never used. */
struct lending {
	struct loan *loans;
	uint32_t capacity;
	uint32_t first_unused, unused_count;
	struct return_cursor returns;
	uint32_t *serials; /* of the segments that the peer knows, the last one used first */
	size_t serial_count;
	uint32_t drops_seen;
};

/* Make sure that the peer knows the blocks' segments, and that lending them cannot fail. */
int lending_prepare(struct lending *lending, int socket, struct shmbuf_buffer *const *blocks,
		    size_t count);

/* Write the chain of loans that the blocks will have, and return its first. */
uint32_t lending_write_chain(const struct lending *lending, struct link_half *own, size_t count);

/* Begin those loans. Coming second, this does not hold up the message. */
void lending_begin(struct lending *lending, struct shmbuf_buffer *const *blocks, size_t count,
		   uint64_t stamp);

/* End the loans of a latest-mode message that was skipped. */
void lending_cancel(struct lending *lending, uint32_t first, uint64_t stamp);

/* End the loans that the peer has returned. False if it returned one that it did not have. */
bool lending_collect(struct lending *lending, const struct link_half *peer);

/* Tell the peer about segments that are gone. */
void lending_forget_dropped(struct lending *lending, int socket);

uint64_t lending_bytes(const struct lending *lending, const struct shmbuf_pool *pool);

/* Retire whatever is still out, and free the record. */
void lending_finish(struct lending *lending);

#endif
