/*
 * One read or write in flight on a descriptor. A large one goes through io_uring, so that it
 * proceeds while the caller encodes; a small one, or any where io_uring is denied, by plain calls.
 * The descriptor's flags are left as they are, since other processes may share them.
 */
#ifndef CODECS_FILES_IO_TRANSFER_H
#define CODECS_FILES_IO_TRANSFER_H

#include "shmbuf/base/uring.h"

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/stat.h>

struct transfer {
	int fd;
	const char *name;
	bool writing;
	double timeout; /* for which nothing may move */
	struct stat opened;
	off_t origin; /* where the descriptor of a regular file stood; else -1 */

	struct iovec spans[2]; /* what has yet to move */
	struct msghdr header;
	uint64_t moved; /* bytes, in all */
	bool ended;	/* a read met the end of the stream */

	enum {
		RING_UNTRIED,
		RING_OPEN,
		RING_ABSENT
	} ring_state;
	bool queued;
	off_t offset; /* of what is queued, or -1 on a stream */
	struct io_uring ring;
};

/* Get an owned descriptor for what is at `path`. Waits for a FIFO's other end. */
int transfer_open_path(const char *path, bool writing, double timeout, int *out);

/* `name` is for error messages, and must outlive the transfer. */
int transfer_open(struct transfer *transfer, int fd, const char *name, bool writing,
		  double timeout);

/* Begin to move two spans in a row, which stay valid until the next finish or close. */
void transfer_start(struct transfer *transfer, struct iovec first, struct iovec second);

/* Wait until nothing is left, or a read meets the end. Does nothing if nothing was started. */
int transfer_finish(struct transfer *transfer);

static inline size_t transfer_left(const struct transfer *transfer)
{
	return transfer->spans[0].iov_len + transfer->spans[1].iov_len;
}

/* Cancels what is in flight. */
void transfer_close(struct transfer *transfer);

/* After the close: if all that moved was appended to a regular file, keep only `size` bytes of it.
 */
void transfer_truncate(struct transfer *transfer, uint64_t size);

/* Make transfer_open() refuse to write to this pipe or socket again, in any process. */
void transfer_mark_cut(const struct transfer *transfer);

#endif
