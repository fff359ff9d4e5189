/* A message made ready to send: every tensor in a pool block, and one table for all its peers. */
#ifndef IPC_CHANNEL_LINK_DESCRIPTOR_H
#define IPC_CHANNEL_LINK_DESCRIPTOR_H

#include "ipc/channel/link/layout.h"
#include "ipc/channel/link/outbox.h"
#include "shmbuf/base/util.h"

#define SMALL_MESSAGE_BYTES 4096

/*
 * This many of `bytes` reach the peer however short the table is, so they are zeroed first if the
 * peer is another user.
 */
#define SHORT_TABLE_BYTES (CACHE_LINE - offsetof(struct slot, bytes))

struct parcel {
	struct slot_header header;
	uint8_t bytes[sizeof(((struct slot *)0)->bytes)];

	struct shmbuf_buffer **blocks; /* in the order of their loans */
	size_t block_count;
	uint64_t size, decoded_size;

	/* The GPU and the stream that fill it; SHMBUF_CPU if it is whole already. */
	int device;
	shmbuf_stream stream;

	/*
	 * The message keeps its own blocks alive. The parcel has a reference to each other block:
	 * copies, encodings and a spilled table. NULL once the parcel has a reference to them all.
	 */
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
