/* A link's life cycle, and the records on its socket. */
#include "ipc/channel/link.h"

#include "cudadrv/completion.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/memfd.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>

/* The most that are read at a time, so that a peer that floods its socket starves no other. */
#define RECORDS_PER_READ 1024

int link_new(int socket, unsigned depth, struct link **out)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size))
		return fail_errno("cannot tell who a peer is");

	struct link *link = calloc(1, sizeof(*link));

	if (!link)
		return fail_alloc();
	link->record = status_claim();
	if (!link->record) {
		free(link);
		return fail_alloc();
	}
	link->socket = socket;
	link->depth = depth;
	link->peer = (struct shmbuf_peer){ .pid = peer.pid, .uid = peer.uid };
	link->out.capacity = 1;
	*out = link;
	return 0;
}

static int attach(struct link *link, int fd, bool as_listener)
{
	struct link_memory *memory;
	void *mapping;

	fork_block();
	int err = memfd_map(fd, sizeof(*memory), &mapping, &link->record->link.id);

	if (!err)
		madvise(mapping, sizeof(*memory), MADV_DONTFORK);
	fork_unblock();
	if (err)
		return err;
	memory = mapping;
	madvise(memory, sizeof(*memory), MADV_NOHUGEPAGE);

	struct link_half *own = as_listener ? &memory->listener : &memory->connector;

	link->borrowing = borrowing_open(own);
	if (!link->borrowing) {
		munmap(memory, sizeof(*memory));
		return fail_alloc();
	}
	link->memory = memory;
	link->own = own;
	link->other = as_listener ? &memory->connector : &memory->listener;
	own->depth = link->depth;
	return 0;
}

int link_send_hello(struct link *link, bool await_welcome)
{
	struct control hello = { .kind = CONTROL_HELLO, .value = await_welcome };
	int fd = memfd_create_sealed(LINK_NAME, sizeof(struct link_memory));
	int err = fd < 0 ? fd : attach(link, fd, false);

	if (!err)
		err = control_send(link->socket, hello, fd);
	fd_close(fd);
	if (err == -EAGAIN)
		return fail(EMFILE, "too many descriptors are on their way between processes");
	/* After a hang-up, the socket still says whether that was a refusal. */
	return err == -EPIPE ? 0 : err;
}

void link_refuse(struct link *link, int reason)
{
	control_send(link->socket, (struct control){ .kind = CONTROL_REFUSED, .value = reason },
		     -1);
}

void link_break(struct link *link)
{
	if (!link->broken)
		snprintf(link->fault, sizeof(link->fault), "%s", shmbuf_last_error());
	link->broken = true;
	if (!link_has_ended(link))
		shutdown(link->socket, SHUT_RDWR);
}

static int handle_hello(struct link *link, const struct control *record, int fd)
{
	if (record->kind != CONTROL_HELLO || record->version != PROTOCOL_VERSION || fd < 0) {
		link_refuse(link, EPROTO);
		return -EPIPE;
	}

	int err = attach(link, fd, true);

	if (!err && record->value)
		control_send(link->socket, (struct control){ .kind = CONTROL_WELCOME }, -1);
	return !err || err == -ENOMEM ? err : -EPIPE;
}

static int handle_refusal(struct link *link, uint32_t reason)
{
	link->refusal = reason == EACCES || reason == EUSERS ? (int)reason : EPROTO;
	if (reason == EACCES)
		error_record("it does not allow this user");
	else if (reason == EUSERS)
		error_record("it has the limit of %d peers", SHMBUF_MAX_PEERS);
	else
		error_record("it runs a version of shmbuf with another protocol");
	link_break(link);
	return -EPIPE;
}

/* Sets `*fd` to -1 if it keeps it. */
static int handle_record(struct link *link, const struct control *record, int *fd)
{
	if (!link->memory)
		return handle_hello(link, record, *fd);

	switch (record->kind) {
	case CONTROL_HELLO:
		return 0;
	case CONTROL_REFUSED:
		return handle_refusal(link, record->value);
	case CONTROL_WELCOME:
		link->welcomed = true;
		return 0;
	case CONTROL_CLOSED:
		link->closed_early = true;
		return 0;
	case CONTROL_ABORTED:
		link->aborted = true;
		return 0;
	case CONTROL_DOORBELL:
		if (record->value >= WAKE_REASONS)
			break;
		link->armed[record->value] = false;
		return 0;
	}

	int err = import_table_update(&link->borrowing->imports, record, fd, link->peer.pid);

	borrowing_sweep(link->borrowing);
	if (err != -EBADMSG)
		return err;
	link_break(link);
	return 0;
}

int link_read_socket(struct link *link)
{
	for (int i = 0; i < RECORDS_PER_READ; i++) {
		struct control record;
		int fd = -1, err = link->broken ? -EPIPE : control_peek(link->socket, &record, &fd);

		if (!err)
			err = handle_record(link, &record, &fd);
		fd_close(fd);
		if (!err)
			err = control_consume(link->socket);
		if (err)
			return err;
	}
	return 0;
}

void link_arm(struct link *link, enum wake_reason reason, enum doorbell doorbell)
{
	bool by_futex = doorbell != DOORBELL_SOCKET;

	if (link->armed[reason] && !by_futex)
		return;
	if (reason == WAKE_FOR_ROOM)
		link->own->room_from = doorbell == DOORBELL_FUTEX_LATE
					       ? (link->out.taken + link->out.sent) / 2
					       : 0;
	link->armed[reason] = !by_futex;
	link->own->wake_requests[reason] = (link->own->wake_requests[reason] | 1) + 1 + by_futex;
}

static void wake_futex(struct link *link)
{
	link->own->wake_sequence++;
	futex_wake_all(&link->own->wake_sequence);
}

/* If the socket is full the peer will wake anyway, and the doorbell is tried again next time. */
void link_ring_doorbell(struct link *link, enum wake_reason reason)
{
	uint32_t count = link->other->wake_requests[reason];

	if (reason == WAKE_FOR_ROOM && link->in.taken < link->other->room_from)
		return;
	if (count & 1)
		wake_futex(link);
	if (count & 1 || link_has_ended(link) ||
	    !control_send(link->socket,
			  (struct control){ .kind = CONTROL_DOORBELL, .value = reason }, -1))
		link->answered[reason] = count;
}

static void close_done_area(struct link *link)
{
	if (link->out.done_area)
		completion_area_close(link->out.done_area);
	link->out.done_area = NULL;
}

void link_announce_close(struct link *link, bool abort)
{
	if (!link->memory) {
		control_send(link->socket,
			     (struct control){ .kind = abort ? CONTROL_ABORTED : CONTROL_CLOSED },
			     -1);
		return;
	}
	close_done_area(link);
	link->own->aborted = abort;
	link->own->closed = !abort;
	wake_futex(link);
}

void link_end(struct link *link)
{
	if (link_has_ended(link))
		return;
	if (link->memory) {
		link->aborted |= link->other->aborted;
		link->lost = link_queued(link);
		link->peer.undelivered = link_undelivered(link);
		close_done_area(link);
		if (!link->broken)
			lending_reclaim(&link->lending, link->other);
		lending_finish(&link->lending);
	}
	fd_close(link->socket);
	link->socket = -1;
	link->record->link.ended = true;
}

void link_detach(struct link *link)
{
	if (!link->record)
		return;
	link_end(link);
	borrowing_close(link->borrowing);
	if (link->memory)
		munmap(link->memory, sizeof(*link->memory));
	status_free(link->record);
	link->record = NULL;
}

void link_free(struct link *link)
{
	link_detach(link);
	free(link);
}
