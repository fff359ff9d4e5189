/*
 * One read or write in flight on a descriptor. Between its start and its finish, a thread moves a
 * large one while the caller encodes. An io_uring would do that too, but the kernel interrupts the
 * threads that have used one, and the program's own waits would then fail with EINTR.
 * The descriptor's flags are left as they are, since other processes may share them.
 */
#ifndef CODECS_FILES_IO_TRANSFER_H
#define CODECS_FILES_IO_TRANSFER_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/stat.h>

struct transfer {
	int fd;
	const char *name;
	bool writing;
	double timeout; /* for which nothing may move */
	struct stat opened;
	off_t origin; /* where the descriptor of a regular file stood; else -1 */

	/* Between a start and the next finish or close, these are the thread's, under `lock`. */
	struct iovec spans[2]; /* what has yet to move */
	struct msghdr header;
	uint64_t moved; /* bytes, in all */
	bool ended;	/* a read met the end of the stream */
	int error;	/* a positive errno */

	enum {
		THREAD_UNTRIED,
		THREAD_RUNNING,
		THREAD_STOPPING,
		THREAD_ABSENT
	} thread;
	_Atomic uint64_t turn; /* odd while it is the thread's */
	pthread_mutex_t lock;
	pthread_cond_t changed;
	int stop_fd;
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
