/* A message made ready to send: every tensor in a pool block, and one table for all its peers. */
#ifndef IPC_PARCEL_H
#define IPC_PARCEL_H

#include "ipc/link_layout.h"
#include "ipc/outbox.h"
#include "shmbuf/util.h"

#define SMALL_MESSAGE_BYTES 4096

/* This many of `bytes` reach the peer however short the table is, so another user gets them zeroed.
 */
#define SHORT_TABLE_BYTES (CACHE_LINE - offsetof(struct slot, bytes))

struct parcel {
	struct slot_header header;
	uint8_t bytes[sizeof(((struct slot *)0)->bytes)];

	struct shmbuf_buffer **blocks; /* in the order of their loans */
	size_t block_count;
	uint64_t size, decoded_size;

	/* The stream that fills it; SHMBUF_CPU if it is whole already. */
	int device;
	shmbuf_stream stream;

	/* Blocks that this message has are borrowed from it. The parcel has a reference to the
	 * rest. */
	const struct shmbuf_message *source;
	struct shmbuf_buffer **storage; /* a place for a spilled table, then one for each tensor */
	struct shmbuf_buffer *few[8];
};

/* Allocates from pools, so no channel may be locked. `message` is not changed. */
int parcel_pack(struct parcel *parcel, const struct shmbuf_message *message,
		const struct shmbuf_send_options *options, struct outbox *outbox);

/* A copy that needs its message no longer, and is read-only. Release it, then free it. */
int parcel_keep(const struct parcel *parcel, struct parcel **out);

void parcel_release(struct parcel *parcel);

#endif
