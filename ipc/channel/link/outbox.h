/* Which memory a channel may show its peers, and where it puts copies of the rest. */
#ifndef IPC_CHANNEL_LINK_OUTBOX_H
#define IPC_CHANNEL_LINK_OUTBOX_H

#include <shmbuf/cuda.h>

struct outbox {
	struct shmbuf_pool *given; /* by the user, or NULL */

	/* A peer sees whole segments, so one of another user is shown only this channel's own. */
	bool exclusive;
	const char *label;
	struct shmbuf_pool *_Atomic own[SHMBUF_CUDA_MAX_DEVICES + 1]; /* by device */
};

int outbox_pool(struct outbox *outbox, int device, struct shmbuf_pool **out);

/* Whether the tensor can be sent where it lies. */
bool outbox_may_lend(const struct outbox *outbox, const struct shmbuf_tensor *tensor);

void outbox_finish(struct outbox *outbox);

#endif
