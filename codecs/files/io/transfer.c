/* Reads and writes that wait with a timeout, and go on in the background meanwhile. */
#include "codecs/files/io/transfer.h"

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

/* Below this, waking a thread costs more than the overlap saves. */
#define SMALLEST_IN_BACKGROUND (256 * KIB)

#define FILE_BYTES_BEFORE_THREAD (4 * MIB)

/* The most that an unprivileged process may ask for, by default. */
#define PIPE_CAPACITY ((int)MIB)

#define FIFO_RETRY_NS (10 * NS_PER_MS)

#define AT_POSITION (-1)

/*
 * Marks a stream that was left in mid-message. F_SETSIG keeps a number with the open file, which
 * dup() and fork() share, and which has no effect without O_ASYNC. No program uses this signal.
 */
#define CUT_MARK SIGSTKFLT

/* The kernel shortens a write that crosses `ulimit -f`, and answers the next with SIGXFSZ. */
static bool is_at_size_limit(const struct transfer *transfer)
{
	uint64_t limit = host_file_size_limit();

	if (limit == UINT64_MAX || !S_ISREG(transfer->opened.st_mode))
		return false;

	off_t at = lseek(transfer->fd, 0,
			 fcntl(transfer->fd, F_GETFL) & O_APPEND ? SEEK_END : SEEK_CUR);

	return at >= 0 && (uint64_t)at >= limit;
}

static int report(const struct transfer *transfer, int code)
{
	if (code == EFBIG && is_at_size_limit(transfer))
		return fail(EFBIG, "cannot write to %s: File too large: `ulimit -f` allows %s",
			    transfer->name, format_size(host_file_size_limit()).text);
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

		int ready = writing && end.fd >= 0 ? 1 : ppoll(&end, 1, &wait, NULL);

		if (ready < 0 && errno != EINTR) {
			err = fail_errno("cannot wait for %s", path);
			break;
		}
		if (ready > 0) {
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

/* Without RWF_NOWAIT: once poll() has reported room, PIPE_BUF fits, or an empty pipe's capacity. */
static ssize_t write_what_fits(const struct transfer *transfer)
{
	const struct iovec *span = &transfer->spans[!transfer->spans[0].iov_len];
	int unread = 1, room = PIPE_BUF;

	if (S_ISFIFO(transfer->opened.st_mode) && !ioctl(transfer->fd, FIONREAD, &unread) &&
	    !unread)
		room = fcntl(transfer->fd, F_GETPIPE_SZ);
	return write(transfer->fd, span->iov_base, MIN(span->iov_len, (size_t)MAX(room, PIPE_BUF)));
}

static ssize_t move_when_ready(struct transfer *transfer)
{
	if (!transfer->writing)
		return readv(transfer->fd, transfer->spans, 2);
	if (S_ISSOCK(transfer->opened.st_mode))
		return sendmsg(transfer->fd, &transfer->header, MSG_DONTWAIT | MSG_NOSIGNAL);
	if (has_positions(transfer) && is_at_size_limit(transfer)) {
		errno = EFBIG;
		return -1;
	}
	if (has_positions(transfer))
		return writev(transfer->fd, transfer->spans, 2);

	ssize_t moved = pwritev2(transfer->fd, transfer->spans, 2, AT_POSITION, RWF_NOWAIT);

	return moved >= 0 || errno != EOPNOTSUPP ? moved : write_what_fits(transfer);
}

/*
 * 1 if the descriptor is ready, 0 if not, or -1 if the kernel has no memory to tell. The wait also
 * ends when `stop_fd`, which may be -1, is ready.
 */
static int await_ready(const struct transfer *transfer, int stop_fd, const struct timespec *wait)
{
	struct pollfd wanted[] = { { transfer->fd, transfer->writing ? POLLOUT : POLLIN },
				   { stop_fd, POLLIN } };

	if (S_ISREG(transfer->opened.st_mode))
		return 1;
	if (ppoll(wanted, ARRAY_SIZE(wanted), wait, NULL) < 0)
		return errno == EINTR ? 0 : -1;
	return wanted[0].revents != 0;
}

/* Once the descriptor is ready. Returns whether anything moved. */
static bool move_some(struct transfer *transfer)
{
	ssize_t moved = move_when_ready(transfer);

	if (moved > 0)
		advance(transfer, moved);
	else if (!moved && !transfer->writing)
		transfer->ended = true;
	else if (!moved || (errno != EAGAIN && errno != EINTR))
		transfer->error = moved ? errno : EIO;
	return moved > 0;
}

static bool is_pending(const struct transfer *transfer)
{
	return transfer_left(transfer) && !transfer->ended && !transfer->error;
}

static void *move_in_background(void *context)
{
	struct transfer *transfer = context;

	pthread_mutex_lock(&transfer->lock);
	while (transfer->thread == THREAD_RUNNING) {
		uint64_t turn = transfer->turn;

		if (turn % 2 == 0 || !is_pending(transfer)) {
			pthread_cond_wait(&transfer->changed, &transfer->lock);
			continue;
		}
		pthread_mutex_unlock(&transfer->lock);

		bool ready = await_ready(transfer, transfer->stop_fd, NULL) > 0;

		pthread_mutex_lock(&transfer->lock);
		/* In a later turn, the caller may have used up what was ready. */
		if (ready && turn == transfer->turn)
			move_some(transfer);
	}
	transfer->thread = THREAD_ABSENT;
	pthread_cond_signal(&transfer->changed);
	pthread_mutex_unlock(&transfer->lock);
	return NULL;
}

static bool start_thread(struct transfer *transfer)
{
	if (transfer->thread != THREAD_UNTRIED)
		return transfer->thread == THREAD_RUNNING;

	/* A small file is done in less time than a thread takes to start and to end. */
	if (S_ISREG(transfer->opened.st_mode) && transfer->moved < FILE_BYTES_BEFORE_THREAD)
		return false;
	/* A larger pipe takes fewer calls, and rides out longer pauses of its other end. */
	if (S_ISFIFO(transfer->opened.st_mode) && fcntl(transfer->fd, F_GETPIPE_SZ) < PIPE_CAPACITY)
		fcntl(transfer->fd, F_SETPIPE_SZ, PIPE_CAPACITY);
	transfer->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	transfer->changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
	transfer->thread = THREAD_RUNNING;
	transfer->stop_fd = OWNED_FD(eventfd(0, EFD_CLOEXEC));
	if (transfer->stop_fd >= 0 && thread_start("shmbuf-io", move_in_background, transfer))
		return true;
	fd_close(transfer->stop_fd);
	transfer->thread = THREAD_ABSENT;
	return false;
}

/* Waits only for a system call of the thread's that is under way. */
static void take_back(struct transfer *transfer)
{
	if (transfer->turn % 2 == 0)
		return;
	transfer->turn++;
	pthread_mutex_lock(&transfer->lock);
	/* The thread blocks SIGPIPE. The caller's own attempt raises it. */
	if (transfer->error == EPIPE)
		transfer->error = 0;
	pthread_mutex_unlock(&transfer->lock);
}

void transfer_start(struct transfer *transfer, struct iovec first, struct iovec second)
{
	take_back(transfer);
	transfer->error = 0;
	transfer->spans[0] = first;
	transfer->spans[1] = second;
	if (transfer_left(transfer) >= SMALLEST_IN_BACKGROUND && start_thread(transfer)) {
		pthread_mutex_lock(&transfer->lock);
		transfer->turn++;
		pthread_mutex_unlock(&transfer->lock);
		pthread_cond_signal(&transfer->changed);
	} else if (transfer->writing && is_pending(transfer) &&
		   await_ready(transfer, -1, &(struct timespec){ 0 }) > 0) {
		move_some(transfer); /* what fits in the kernel's buffer can drain meanwhile */
	}
}

int transfer_finish(struct transfer *transfer)
{
	struct deadline deadline = { .timeout = transfer->timeout };

	take_back(transfer);
	while (is_pending(transfer)) {
		int64_t wait_ns = deadline_slice_ns(&deadline);
		struct timespec wait = timespec_from_ns(wait_ns);
		int ready = await_ready(transfer, -1, &wait);

		if (ready < 0)
			return fail_errno("cannot wait for %s", transfer->name);
		if (ready && (move_some(transfer) || !is_pending(transfer)))
			deadline = (struct deadline){ .timeout = transfer->timeout };
		else if (!wait_ns)
			return fail(ETIMEDOUT, "%s %s nothing for %g s", transfer->name,
				    transfer->writing ? "took" : "gave", transfer->timeout);
		else if (check_interrupt())
			return -EINTR;
	}
	return transfer->error ? report(transfer, transfer->error) : 0;
}

void transfer_close(struct transfer *transfer)
{
	take_back(transfer);
	if (transfer->thread != THREAD_RUNNING) {
		transfer->thread = THREAD_ABSENT;
		return;
	}
	pthread_mutex_lock(&transfer->lock);
	transfer->thread = THREAD_STOPPING;
	eventfd_write(transfer->stop_fd, 1);
	pthread_cond_signal(&transfer->changed);
	while (transfer->thread != THREAD_ABSENT)
		pthread_cond_wait(&transfer->changed, &transfer->lock);
	pthread_mutex_unlock(&transfer->lock);
	fd_close(transfer->stop_fd);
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
