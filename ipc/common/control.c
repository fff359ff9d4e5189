/* Sending and receiving a record, with at most one fd. */
#include "ipc/common/control.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"

#include <string.h>
#include <sys/socket.h>

/* Padding would leave room for a second descriptor, so only CMSG_LEN bytes of this are offered. */
union one_fd {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

int control_send(int socket, struct control record, int fd)
{
	union one_fd rights = { .bytes = { 0 } };
	struct iovec data = { &record, sizeof(record) };
	struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1 };

	record.version = PROTOCOL_VERSION;
	if (fd >= 0) {
		rights.header.cmsg_len = CMSG_LEN(sizeof(fd));
		rights.header.cmsg_level = SOL_SOCKET;
		rights.header.cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(&rights.header), &fd, sizeof(fd));
		message.msg_control = &rights;
		message.msg_controllen = sizeof(rights);
	}
	if (sendmsg(socket, &message, MSG_NOSIGNAL) >= 0)
		return 0;
	if (errno == EAGAIN || errno == ETOOMANYREFS)
		return -errno;
	return errno == EPIPE || errno == ECONNRESET ? -EPIPE
						     : fail_errno("cannot write to a peer");
}

/*
 * After a peer's death, Linux gives ECONNRESET once, before the records that are still queued.
 * gVisor gives it after them, each time.
 */
static ssize_t receive(int socket, struct msghdr *message, int flags)
{
	ssize_t size = recvmsg(socket, message, flags);

	if (size < 0 && errno == ECONNRESET)
		size = recvmsg(socket, message, flags);
	if (size >= 0 || errno != ECONNRESET)
		return size;
	message->msg_controllen = 0;
	return 0;
}

static int peek(int socket, struct control *record, int *fd)
{
	union one_fd rights;
	struct iovec data = { record, sizeof(*record) };
	struct msghdr message = { .msg_iov = &data,
				  .msg_iovlen = 1,
				  .msg_control = &rights,
				  .msg_controllen = CMSG_LEN(sizeof(*fd)) };
	ssize_t size = receive(socket, &message, MSG_PEEK | MSG_CMSG_CLOEXEC);

	if (size < 0)
		return errno == EAGAIN ? -EAGAIN : fail_errno("cannot read from a peer");
	/* At the limit on open files, gVisor gives a header with no descriptor in it. */
	if (message.msg_controllen && rights.header.cmsg_type == SCM_RIGHTS &&
	    rights.header.cmsg_len >= CMSG_LEN(sizeof(*fd))) {
		memcpy(fd, CMSG_DATA(&rights.header), sizeof(*fd));
		*fd = fd_own(*fd);
	}
	if (*fd < 0 && (message.msg_controllen || message.msg_flags & MSG_CTRUNC))
		return fail(EMFILE, "cannot take shared memory from a peer: too many open files");
	return size ? 0 : -EPIPE;
}

int control_peek(int socket, struct control *record, int *fd)
{
	*record = (struct control){ 0 };
	*fd = -1;
	fork_block();
	int err = peek(socket, record, fd);

	fork_unblock();
	if (err) {
		fd_close(*fd);
		*fd = -1;
	}
	return err;
}

/* gVisor leaves the record queued after a read into no buffer. */
int control_consume(int socket)
{
	struct iovec data = { &(struct control){ 0 }, sizeof(struct control) };

	if (receive(socket, &(struct msghdr){ .msg_iov = &data, .msg_iovlen = 1 }, 0) < 0)
		return fail_errno("cannot read from a peer");
	return 0;
}
