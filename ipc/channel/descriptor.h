/*
 * A descriptor is a message as it crosses a link: a table that says where its tensors lie. It
 * has the meta bytes, a row for each tensor, and then any structure with its NUL. A row is:
 *
 *     dtype, rank, codec, flags      a byte each
 *     shape                          a number for each axis
 *     encoded size, or strides       if it is encoded, or not in C order
 *     segment serial, offset         of the element at index (0, ..., 0)
 *     name                           ending in NUL
 *
 * Numbers are LEB128, and strides zigzag. Tensor i goes with the message's i-th loan, so tied
 * tensors are several loans of one block.
 */
#ifndef IPC_CHANNEL_DESCRIPTOR_H
#define IPC_CHANNEL_DESCRIPTOR_H

#include "ipc/channel/loans.h"

#include <shmbuf/cuda.h>

#include <errno.h>
#include <string.h>

enum row_flags {
	ROW_STRIDED = 1 << 0,
	ROW_READ_ONLY = 1 << 1,
};

#define TABLE_SMALLEST_ROW 7

/* The most that table_write_row() writes for a tensor of this rank. */
static inline size_t table_row_bound(int rank, const char *name)
{
	return 4 + 10 * (2 * rank + 3) + strlen(name) + 1;
}

/* The pools that a channel may send from, and where it puts copies of other tensors. */
struct send_pools {
	struct shmbuf_pool *given; /* by the user, or NULL */

	/* A peer can reach whole segments, so another user gets only this channel's own. */
	bool exclusive;
	const char *label;
	struct shmbuf_pool *_Atomic own[SHMBUF_CUDA_MAX_DEVICES + 1]; /* by device */
};

int send_pools_get(struct send_pools *pools, int device, struct shmbuf_pool **out);
void send_pools_finish(struct send_pools *pools);

#define SMALL_MESSAGE_BYTES 4096

/*
 * This many of `bytes` reach the peer however short the table is, so they are zeroed first if the
 * peer is another user.
 */
#define SHORT_TABLE_BYTES (CACHE_LINE - offsetof(struct slot, bytes))

/* Packed once, for all the peers that get it. Every tensor lies in a pool block. */
struct descriptor {
	struct slot_header header;
	uint8_t bytes[sizeof(((struct slot *)0)->bytes)];

	struct shmbuf_buffer **blocks; /* in the order of their loans */
	size_t block_count;
	uint64_t size, decoded_size;

	/* The GPU and the stream that fill it; SHMBUF_CPU if it is whole already. */
	int device;
	shmbuf_stream stream;

	/*
	 * The message keeps its own blocks alive. The descriptor has a reference to each other
	 * block: copies, encodings and a spilled table. NULL once the descriptor has a reference to
	 * them all.
	 */
	const struct shmbuf_message *source;
	struct shmbuf_buffer **storage; /* a place for a spilled table, then one for each tensor */
	struct shmbuf_buffer *inline_storage[8];
};

/* Allocates from pools, so no channel may be locked. `message` is not changed. */
int descriptor_pack(struct descriptor *descriptor, const struct shmbuf_message *message,
		    const struct shmbuf_send_options *options, struct send_pools *pools);
void descriptor_release(struct descriptor *descriptor);

/* At least how many bytes packing allocates on `device`. */
uint64_t descriptor_copied_bytes(const struct shmbuf_message *message,
				 const struct shmbuf_send_options *options,
				 const struct send_pools *pools, int device);

/* A copy that needs its message no longer, to be posted once the message has been filled. */
int descriptor_keep(const struct descriptor *descriptor, struct descriptor **out);
void descriptor_free(struct descriptor *kept);

/* Whether a message that failed to unpack is worth another try, and so has kept its loans. */
static inline bool unpack_may_retry(int err)
{
	return err == -ENOENT || err == -ENOMEM || err == -EMFILE;
}

/*
 * `header` is a private copy of the slot's. Returns 0, -ENOENT with no error text if a segment has
 * not been announced yet, -EBADMSG if the peer is broken, or why a segment cannot be mapped.
 */
int descriptor_unpack(struct shmbuf_message *out, const struct slot *slot,
		      const struct slot_header *header, struct loans *loans,
		      struct status_traffic *traffic);

#endif
