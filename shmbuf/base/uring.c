#include "shmbuf/base/uring.h"

#include "shmbuf/base/process.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Linux 5.11: timeouts on waits, and no completion is ever dropped. */
#define NEEDED_FEATURES (IORING_FEAT_EXT_ARG | IORING_FEAT_NODROP)

/* A child's copy of the ring would keep its requests, and so their sockets, open after we die. */
static int keep_from_children(struct io_uring *ring)
{
	int err = io_uring_ring_dontfork(ring);

	if (err)
		return err;
	ring->ring_fd = fd_own(ring->ring_fd);
	return ring->ring_fd < 0 ? -EMFILE : 0;
}

int uring_open(struct io_uring *ring, unsigned entries)
{
	const char *asked = getenv("SHMBUF_WAIT");

	if (asked && !strcmp(asked, "poll"))
		return -ENOTSUP;
	fork_block();
	int err = io_uring_queue_init(entries, ring, 0);

	if (!err) {
		err = (ring->features & NEEDED_FEATURES) == NEEDED_FEATURES
			      ? keep_from_children(ring)
			      : -ENOTSUP;
		if (err)
			io_uring_queue_exit(ring);
	}
	fork_unblock();
	return err;
}

void uring_close(struct io_uring *ring)
{
	fork_block();
	fd_disown(ring->ring_fd);
	io_uring_queue_exit(ring);
	fork_unblock();
}
