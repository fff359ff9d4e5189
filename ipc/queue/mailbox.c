/* The sockets in which a queue keeps descriptors. */
#include "ipc/queue/mailbox.h"

#include "ipc/common/control.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* A record of the chain has this many mailboxes, and then the chain's next socket. */
#define MAILBOXES_PER_RECORD 7
#define RECORD_FDS (MAILBOXES_PER_RECORD + 1)

/* The first is the start of a second chain, which has the memfds. */
#define FIRST_GPU_MAILBOX 1

struct chain_record {
	char byte;
	struct iovec data;
	struct msghdr message;
	union {
		size_t alignment;
		char bytes[CMSG_SPACE(RECORD_FDS * sizeof(int))];
	} rights;
};

static void empty(int socket)
{
	while (recv(socket, &(char){ 0 }, 1, 0) >= 0)
		continue;
}

static int fail_to_send(int err)
{
	return err == -ETOOMANYREFS ? fail(ETOOMANYREFS, FDS_IN_FLIGHT_CAUSE) : err;
}

/* Once it is connected, no other socket can send to it. */
int mailboxes_create(void)
{
	struct sockaddr_un address = { AF_UNIX };
	uint64_t name;

	if (getrandom(&name, sizeof(name), 0) < 0)
		return fail_errno("cannot name a queue's socket");

	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 +
			 snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1,
				  "shmbuf-mailbox-%016" PRIx64, name);

	if (fd >= 0 && !bind(fd, (struct sockaddr *)&address, size) &&
	    !connect(fd, (struct sockaddr *)&address, size)) {
		empty(fd);
		return fd;
	}

	int err = fail_errno("cannot make a queue's socket");

	if (fd >= 0)
		close(fd);
	return err;
}

static void start_record(struct chain_record *record)
{
	*record = (struct chain_record){ .data = { &record->byte, 1 },
					 .message = { .msg_iov = &record->data,
						      .msg_iovlen = 1,
						      .msg_control = &record->rights,
						      .msg_controllen = sizeof(record->rights) } };
}

/* If two processes do this at once, the first record counts, and the other is never seen. */
static int extend_chain(int socket)
{
	struct chain_record record;
	int fds[RECORD_FDS], made = 0, err = 0;

	while (!err && made < RECORD_FDS) {
		fds[made] = mailboxes_create();
		err = MIN(fds[made], 0);
		made += !err;
	}
	start_record(&record);

	struct cmsghdr *rights = (struct cmsghdr *)&record.rights;

	rights->cmsg_len = CMSG_LEN(sizeof(fds));
	rights->cmsg_level = SOL_SOCKET;
	rights->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(rights), fds, made * sizeof(*fds));
	if (!err && sendmsg(socket, &record.message, MSG_NOSIGNAL) < 0)
		err = errno == ETOOMANYREFS ? fail_to_send(-errno)
					    : fail_errno("cannot add mailboxes to a queue");
	while (made)
		close(fds[--made]);
	return err;
}

/* Returns the descriptor at `place` in the socket's first record, or -EAGAIN if it has none. */
static int peek_at(int socket, unsigned place)
{
	struct chain_record record;
	int fds[RECORD_FDS];

	start_record(&record);
	if (recvmsg(socket, &record.message, MSG_PEEK | MSG_CMSG_CLOEXEC) < 0)
		return errno == EAGAIN ? -EAGAIN : fail_errno("cannot read a queue's socket");

	const struct cmsghdr *rights = CMSG_FIRSTHDR(&record.message);
	size_t count = 0;

	if (rights && rights->cmsg_type == SCM_RIGHTS) {
		count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
		memcpy(fds, CMSG_DATA(rights), count * sizeof(int));
	}
	for (size_t i = 0; i < count; i++)
		if (i != place || count < RECORD_FDS)
			close(fds[i]);
	if (count < RECORD_FDS)
		return fail(EMFILE, "cannot reach an item's memory: too many open files");
	return fds[place];
}

static int follow(int socket, unsigned place)
{
	int fd = peek_at(socket, place);

	if (fd != -EAGAIN)
		return fd;

	int err = extend_chain(socket);

	return err ? err : peek_at(socket, place);
}

/* Call within fork_block(), and close the result there. */
static int open_mailbox(int chain, uint32_t number)
{
	if (chain < 0)
		return fail(ENOTSUP, "this handle of the queue cannot carry GPU tensors, as it was "
				     "attached without shmbuf_queue_attach_gpu()");
	for (int socket = chain;; number -= MAILBOXES_PER_RECORD) {
		int next = follow(socket, number < MAILBOXES_PER_RECORD ? number : RECORD_FDS - 1);

		if (socket != chain)
			close(socket);
		if (next < 0 || number < MAILBOXES_PER_RECORD)
			return next;
		socket = next;
	}
}

int mailbox_store(int chain, uint32_t number, const struct segment_identity *identity, int fd)
{
	struct control record = { .kind = CONTROL_SEGMENT, .identity = *identity };

	fork_block();
	int mailbox = open_mailbox(chain, FIRST_GPU_MAILBOX + number), err = MIN(mailbox, 0);

	if (!err) {
		empty(mailbox);
		err = fd < 0 ? 0 : fail_to_send(control_send(mailbox, record, fd));
		close(mailbox);
	}
	fork_unblock();
	return err;
}

int mailbox_peek(int chain, uint32_t number, struct segment_identity *identity)
{
	struct control record = { 0 };
	int fd = -1;

	fork_block();
	int mailbox = open_mailbox(chain, FIRST_GPU_MAILBOX + number), err = MIN(mailbox, 0);

	if (!err) {
		err = control_peek(mailbox, &record, &fd);
		close(mailbox);
	}
	fork_unblock();
	if (err == -EAGAIN || (!err && fd < 0))
		return fail(EBADMSG, "the memory of an item in the queue is missing");
	*identity = record.identity;
	return err ? err : fd;
}

/* If two processes do this at once, the first record counts, and the other is never seen. */
static int add_memfd(int mailbox, uint64_t size)
{
	int fd = memfd_create_sealed(QUEUE_NAME "-part", size);
	int err = fd < 0 ? fd
			 : control_send(mailbox, (struct control){ .kind = CONTROL_SEGMENT }, fd);

	fd_close(fd);
	return err == -EAGAIN ? 0 : fail_to_send(err);
}

int mailbox_open_memfd(int chain, uint32_t number, uint64_t size)
{
	int second_chain = open_mailbox(chain, 0), fd = -1;
	struct control record;

	if (second_chain < 0)
		return second_chain;

	int mailbox = open_mailbox(second_chain, number);

	close(second_chain);
	if (mailbox < 0)
		return mailbox;

	int err = control_peek(mailbox, &record, &fd);

	if (err == -EAGAIN)
		err = add_memfd(mailbox, size);
	if (!err && fd < 0)
		err = control_peek(mailbox, &record, &fd);
	close(mailbox);
	if (err == -EAGAIN || (!err && fd < 0))
		return fail(EBADMSG, "a part of the queue's memory is missing");
	return err ? err : fd;
}
