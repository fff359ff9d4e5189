/* Reads and writes that wait with a timeout, through io_uring or by plain calls. */
#include "codecs/files/io/transfer.h"

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <sys/uio.h>
#include <unistd.h>

/* Below this, making a ring costs more than the overlap saves. */
#define SMALLEST_QUEUED (256 * KIB)

/* The most that an unprivileged process may ask for, by default. */
#define PIPE_CAPACITY ((int)MIB)

#define FIFO_RETRY_NS (10 * NS_PER_MS)

#define AT_POSITION (-1)

/*
 * Marks a stream that was left in mid-message. F_SETSIG keeps a number with the open file, which
 * dup() and fork() share, and which has no effect without O_ASYNC. No program uses this signal.
 */
#define CUT_MARK SIGSTKFLT

enum request {
	REQUEST_TRANSFER,
	REQUEST_CANCEL
};

static int report(const struct transfer *transfer, int code)
{
	errno = code;
	return fail_errno("cannot %s %s", transfer->writing ? "write to" : "read", transfer->name);
}

/*
 * A blocking open() of a FIFO knows no timeout. Without blocking, a writer's fails until there is a
 * reader, and a reader's sees a false end until there has been a writer.
 */
static int open_fifo(const char *path, bool writing, double timeout, int *out)
{
	struct deadline deadline = { .timeout = timeout };
	struct pollfd end = { -1, POLLIN };
	int err = 0;

	while (!err) {
		int64_t wait_ns = deadline_slice_ns(&deadline);
		struct timespec wait = timespec_from_ns(MIN(wait_ns, FIFO_RETRY_NS));

		if (end.fd < 0)
			end.fd = OWNED_FD(open(path, (writing ? O_WRONLY : O_RDONLY) | O_NONBLOCK |
							     O_CLOEXEC));
		if (end.fd < 0 && errno != ENXIO)
			return fail_errno("cannot open %s", path);
		if ((writing && end.fd >= 0) || ppoll(&end, 1, &wait, NULL) > 0) {
			fcntl(end.fd, F_SETFL, 0);
			*out = end.fd;
			return 0;
		}
		err = wait_ns ? check_interrupt()
			      : fail(ETIMEDOUT, "%s %s nothing for %g s", path,
				     writing ? "took" : "gave", timeout);
	}
	fd_close(end.fd);
	return err;
}

int transfer_open_path(const char *path, bool writing, double timeout, int *out)
{
	struct stat info;

	if (!stat(path, &info) && S_ISFIFO(info.st_mode))
		return open_fifo(path, writing, timeout, out);

	/* A device or a remote file may be slow to open, which must not hold up forks. */
	*out = fd_own(open(path, (writing ? O_WRONLY : O_RDONLY) | O_CLOEXEC));
	return *out < 0 ? fail_errno("cannot %s %s", writing ? "write" : "open", path) : 0;
}

int transfer_open(struct transfer *transfer, int fd, const char *name, bool writing, double timeout)
{
	*transfer = (struct transfer){ .fd = fd, .name = name, .writing = writing, .origin = -1 };
	if (fstat(fd, &transfer->opened))
		return report(transfer, errno);

	bool regular = S_ISREG(transfer->opened.st_mode);

	if (regular)
		transfer->origin = lseek(fd, 0, SEEK_CUR);
	else if (writing && fcntl(fd, F_GETSIG) == CUT_MARK)
		return fail(EPIPE, "cannot write to %s: an earlier message on it was cut short",
			    name);
	transfer->timeout = regular ? -1 : timeout;
	transfer->header = (struct msghdr){ .msg_iov = transfer->spans, .msg_iovlen = 2 };
	return 0;
}

static bool has_positions(const struct transfer *transfer)
{
	return S_ISREG(transfer->opened.st_mode) || S_ISBLK(transfer->opened.st_mode);
}

static void advance(struct transfer *transfer, size_t moved)
{
	transfer->moved += moved;
	for (size_t i = 0; i < ARRAY_SIZE(transfer->spans) && moved; i++) {
		struct iovec *span = &transfer->spans[i];
		size_t length = MIN(moved, span->iov_len);

		if (length)
			*span = (struct iovec){ (char *)span->iov_base + length,
						span->iov_len - length };
		moved -= length;
	}
}

/* Without RWF_NOWAIT, only this much is sure not to block once poll() has reported room. */
static ssize_t write_atomic_size(const struct transfer *transfer)
{
	const struct iovec *span = &transfer->spans[!transfer->spans[0].iov_len];

	return write(transfer->fd, span->iov_base, MIN(span->iov_len, PIPE_BUF));
}

static ssize_t move_when_ready(struct transfer *transfer)
{
	if (!transfer->writing)
		return readv(transfer->fd, transfer->spans, 2);
	if (S_ISSOCK(transfer->opened.st_mode))
		return sendmsg(transfer->fd, &transfer->header, MSG_DONTWAIT | MSG_NOSIGNAL);
	if (has_positions(transfer))
		return writev(transfer->fd, transfer->spans, 2);

	ssize_t moved = pwritev2(transfer->fd, transfer->spans, 2, AT_POSITION, RWF_NOWAIT);

	if (moved >= 0 || errno != EOPNOTSUPP)
		return moved;
	return transfer->timeout < 0 ? writev(transfer->fd, transfer->spans, 2)
				     : write_atomic_size(transfer);
}

/* Gives the bytes moved, 0 at the end, -EAGAIN if nothing moved in time, or an error. */
static ssize_t move_directly(struct transfer *transfer, int64_t wait_ns)
{
	struct pollfd wanted = { transfer->fd, transfer->writing ? POLLOUT : POLLIN };
	struct timespec wait = timespec_from_ns(wait_ns);
	int ready = S_ISREG(transfer->opened.st_mode) ? 1 : ppoll(&wanted, 1, &wait, NULL);

	if (!ready)
		return -EAGAIN;

	ssize_t moved = ready < 0 ? -1 : move_when_ready(transfer);

	return moved < 0 ? -errno : moved;
}

static bool open_ring(struct transfer *transfer)
{
	if (transfer->ring_state != RING_UNTRIED)
		return transfer->ring_state == RING_OPEN;

	/* A request on a pipe ends when the pipe is full or empty, so its size is the overlap. */
	if (S_ISFIFO(transfer->opened.st_mode) && fcntl(transfer->fd, F_GETPIPE_SZ) < PIPE_CAPACITY)
		fcntl(transfer->fd, F_SETPIPE_SZ, PIPE_CAPACITY);
	transfer->ring_state = uring_open(&transfer->ring, 2) ? RING_ABSENT : RING_OPEN;
	return transfer->ring_state == RING_OPEN;
}

static void close_ring(struct transfer *transfer)
{
	if (transfer->ring_state == RING_OPEN)
		uring_close(&transfer->ring);
	transfer->ring_state = RING_ABSENT;
}

/*
 * io_uring leaves a file's position behind when a request fails after moving some bytes, as on a
 * full disk, and the next would overwrite those. So requests name their offset, and reap() seeks.
 */
static void enqueue(struct transfer *transfer)
{
	if (transfer_left(transfer) < SMALLEST_QUEUED || !open_ring(transfer))
		return;

	struct io_uring_sqe *sqe = io_uring_get_sqe(&transfer->ring);
	int fd = transfer->fd;

	transfer->offset = has_positions(transfer) ? lseek(fd, 0, SEEK_CUR) : AT_POSITION;
	if (S_ISSOCK(transfer->opened.st_mode) && transfer->writing)
		io_uring_prep_sendmsg(sqe, fd, &transfer->header, MSG_WAITALL | MSG_NOSIGNAL);
	else if (S_ISSOCK(transfer->opened.st_mode))
		io_uring_prep_recvmsg(sqe, fd, &transfer->header, MSG_WAITALL);
	else if (transfer->writing)
		io_uring_prep_writev(sqe, fd, transfer->spans, 2, transfer->offset);
	else
		io_uring_prep_readv(sqe, fd, transfer->spans, 2, transfer->offset);
	/* Some file systems would copy into the page cache on this thread. */
	io_uring_sqe_set_flags(sqe, S_ISREG(transfer->opened.st_mode) ? IOSQE_ASYNC : 0);
	io_uring_sqe_set_data64(sqe, REQUEST_TRANSFER);
	transfer->queued = io_uring_submit(&transfer->ring) == 1;
	if (!transfer->queued)
		close_ring(transfer);
}

/* Whether the queued request is over, and if so with what result. NULL waits without end. */
static bool reap(struct transfer *transfer, struct __kernel_timespec *wait, ssize_t *result)
{
	struct io_uring_cqe *cqe;

	while (!io_uring_wait_cqe_timeout(&transfer->ring, &cqe, wait)) {
		bool over = io_uring_cqe_get_data64(cqe) == REQUEST_TRANSFER;

		*result = cqe->res;
		io_uring_cqe_seen(&transfer->ring, cqe);
		if (over) {
			if (*result > 0 && transfer->offset != AT_POSITION)
				lseek(transfer->fd, transfer->offset + *result, SEEK_SET);
			transfer->queued = false;
			return true;
		}
	}
	return false;
}

/* The kernel may use the spans until the request is reaped. It reports what it had moved. */
static ssize_t cancel(struct transfer *transfer)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(&transfer->ring);
	ssize_t result = -ECANCELED;

	io_uring_prep_cancel64(sqe, REQUEST_TRANSFER, 0);
	io_uring_sqe_set_data64(sqe, REQUEST_CANCEL);
	do
		io_uring_submit(&transfer->ring);
	while (!reap(transfer, NULL, &result));
	return result == -ECANCELED ? -EAGAIN : result;
}

static ssize_t move_in_ring(struct transfer *transfer, int64_t wait_ns)
{
	struct __kernel_timespec wait = { wait_ns / NS_PER_S, wait_ns % NS_PER_S };
	ssize_t result;

	if (!reap(transfer, &wait, &result))
		return wait_ns ? -EAGAIN : cancel(transfer);
	if (result != -EAGAIN && result != -ECANCELED)
		return result;
	/* The ring will not wait on this descriptor, or cannot start a worker for it. */
	close_ring(transfer);
	return move_directly(transfer, wait_ns);
}

void transfer_start(struct transfer *transfer, struct iovec first, struct iovec second)
{
	transfer->spans[0] = first;
	transfer->spans[1] = second;
	enqueue(transfer);

	/* What fits in the kernel's buffer can drain meanwhile. An error recurs in the finish. */
	if (!transfer->queued && transfer->writing && transfer_left(transfer)) {
		ssize_t moved = move_directly(transfer, 0);

		advance(transfer, MAX(moved, 0));
	}
}

int transfer_finish(struct transfer *transfer)
{
	struct deadline deadline = { .timeout = transfer->timeout };

	while (transfer_left(transfer) && !transfer->ended) {
		int64_t wait_ns = deadline_slice_ns(&deadline);

		if (!transfer->queued)
			enqueue(transfer);

		ssize_t moved = transfer->queued ? move_in_ring(transfer, wait_ns)
						 : move_directly(transfer, wait_ns);

		if (moved > 0) {
			advance(transfer, moved);
			deadline = (struct deadline){ .timeout = transfer->timeout };
		} else if (!moved && !transfer->writing) {
			transfer->ended = true;
		} else if (moved != -EAGAIN && moved != -EINTR) {
			return report(transfer, moved ? (int)-moved : EIO);
		} else if (!wait_ns) {
			return fail(ETIMEDOUT, "%s %s nothing for %g s", transfer->name,
				    transfer->writing ? "took" : "gave", transfer->timeout);
		} else if (check_interrupt()) {
			return -EINTR;
		}
	}
	return 0;
}

void transfer_close(struct transfer *transfer)
{
	if (transfer->queued) {
		ssize_t moved = cancel(transfer);

		transfer->moved += MAX(moved, 0);
	}
	close_ring(transfer);
}

void transfer_truncate(struct transfer *transfer, uint64_t size)
{
	off_t end = transfer->origin + (off_t)size;
	struct stat info;

	if (transfer->moved == size || transfer->origin < transfer->opened.st_size ||
	    fstat(transfer->fd, &info) ||
	    info.st_size != transfer->origin + (off_t)transfer->moved ||
	    ftruncate(transfer->fd, end))
		return;
	lseek(transfer->fd, end, SEEK_SET);
	transfer->moved = size;
}

void transfer_mark_cut(const struct transfer *transfer)
{
	mode_t mode = transfer->opened.st_mode;

	if ((S_ISFIFO(mode) || S_ISSOCK(mode)) && !(fcntl(transfer->fd, F_GETFL) & O_ASYNC))
		fcntl(transfer->fd, F_SETSIG, CUT_MARK);
}
