/* A channel's futex word and pollable socket, and its peers' handles to them. */
#include "ipc/channel/doorbell.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <sys/mman.h>
#include <sys/socket.h>

/* So that a peer which rings without end cannot keep a call from returning. */
#define RINGS_PER_SILENCE 4096

void doorbell_init(struct doorbell *doorbell)
{
	*doorbell = (struct doorbell){ &doorbell->unshared_word, 0, -1, -1, -1 };
}

void doorbell_finish(struct doorbell *doorbell)
{
	if (doorbell->word != &doorbell->unshared_word)
		munmap(doorbell->word, sizeof(*doorbell->word));
	fd_close(doorbell->page_fd);
	fd_close(doorbell->read_fd);
	fd_close(doorbell->write_fd);
}

int doorbell_fd(struct doorbell *doorbell)
{
	int ends[2] = { -1, -1 };

	if (doorbell->read_fd >= 0)
		return doorbell->read_fd;
	fork_block();
	if (!socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends)) {
		ends[0] = fd_own(ends[0]);
		ends[1] = fd_own(ends[1]);
	}
	fork_unblock();
	if (ends[0] < 0 || ends[1] < 0) {
		int err = fail_errno("cannot make a pollable descriptor");

		fd_close(ends[0]);
		fd_close(ends[1]);
		return err;
	}
	doorbell->write_fd = ends[1];
	return doorbell->read_fd = ends[0];
}

static int map_word(int fd, _Atomic uint32_t **word)
{
	void *page;
	int err = memfd_map_unforked(fd, sizeof(**word), &page, &(uint64_t){ 0 });

	if (!err)
		*word = page;
	return err;
}

static int move_word_to_page(struct doorbell *doorbell)
{
	struct doorbell_handle old = doorbell_own_handle(doorbell);
	int fd = memfd_create_sealed("shmbuf-doorbell", sizeof(*doorbell->word));
	int err = fd < 0 ? fd : memfd_commit(fd, 0, NULL, sizeof(*doorbell->word));

	if (!err)
		err = map_word(fd, &doorbell->word);
	if (err) {
		fd_close(fd);
		return err;
	}
	doorbell_ring(old, DOORBELL_FUTEX);
	return doorbell->page_fd = fd;
}

int doorbell_share(struct doorbell *doorbell, enum doorbell_kind kind)
{
	if (kind == DOORBELL_FD)
		return doorbell->write_fd;
	return doorbell->page_fd >= 0 ? doorbell->page_fd : move_word_to_page(doorbell);
}

void doorbell_silence(struct doorbell *doorbell)
{
	char ring;

	for (int i = 0; i < RINGS_PER_SILENCE; i++)
		if (recv(doorbell->read_fd, &ring, 1, MSG_DONTWAIT) < 0)
			break;
}

static int socket_option(int fd, int name)
{
	int value;

	return getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){ sizeof(value) }) ? -1 : value;
}

/* Keeping any other socket could hide the peer's death, or have this end write to a network. */
static bool is_local_datagram_socket(int fd)
{
	return socket_option(fd, SO_TYPE) == SOCK_DGRAM && socket_option(fd, SO_DOMAIN) == AF_UNIX;
}

void doorbell_import(struct doorbell_handle *handle, enum doorbell_kind kind, int *fd)
{
	if (kind == DOORBELL_FUTEX && !handle->word)
		map_word(*fd, &handle->word);
	if (kind == DOORBELL_FD && handle->fd < 0 && is_local_datagram_socket(*fd) &&
	    !fds_are_scarce(*fd)) {
		handle->fd = *fd;
		*fd = -1;
	}
}

void doorbell_release(struct doorbell_handle *handle)
{
	if (handle->word)
		munmap(handle->word, sizeof(*handle->word));
	fd_close(handle->fd);
	*handle = (struct doorbell_handle){ NULL, -1 };
}

unsigned doorbell_ring(struct doorbell_handle handle, unsigned kinds)
{
	if (kinds & DOORBELL_FUTEX && handle.word) {
		++*handle.word;
		futex_wake_all(handle.word);
		kinds &= ~DOORBELL_FUTEX;
	}
	/* A socket that is full is readable already. */
	if (kinds & DOORBELL_FD && handle.fd >= 0 &&
	    (send(handle.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1 || errno == EAGAIN))
		kinds &= ~DOORBELL_FD;
	return kinds;
}
