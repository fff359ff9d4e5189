#include "ipc/channel/link/link.h"

#include "cudadrv/completion.h"
#include "ipc/common/control.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/memfd.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

/* A peer that floods its socket gets this much attention at a time. */
#define RECORDS_PER_READ 1024

int link_new(int socket, unsigned depth, struct link **out)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size))
		return fail_errno("cannot tell who a peer is");

	struct link *link = calloc(1, sizeof(*link));

	if (!link || !(link->record = status_claim())) {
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

	link->borrowing = borrowing_open(own, link->peer.pid);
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

int link_say_hello(struct link *link, bool await_welcome)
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

static int hear_hello(struct link *link, const struct control *record, int fd)
{
	if (record->kind != CONTROL_HELLO || record->version != LINK_VERSION || fd < 0) {
		link_refuse(link, EPROTO);
		return -EPIPE;
	}

	int err = attach(link, fd, true);

	if (!err && record->value)
		control_send(link->socket, (struct control){ .kind = CONTROL_WELCOME }, -1);
	return !err || err == -ENOMEM ? err : -EPIPE;
}

static int hear_refusal(struct link *link, uint32_t reason)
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

/* Holding a peer's own socket would hide its death. */
static bool is_socket(int fd)
{
	struct stat info;

	return !fstat(fd, &info) && S_ISSOCK(info.st_mode);
}

/* Sets `*fd` to -1 if it keeps it. */
static int hear(struct link *link, const struct control *record, int *fd)
{
	int err = 0;

	if (!link->memory)
		return hear_hello(link, record, *fd);
	if (record->kind == CONTROL_REFUSED)
		return hear_refusal(link, record->value);
	if (record->kind == CONTROL_BELL && record->value < WANT_KINDS) {
		link->armed[record->value] = false;
	} else if (record->kind == CONTROL_SEGMENT && *fd >= 0 && !is_socket(*fd)) {
		err = borrowing_add_segment(link->borrowing, record->value, &record->identity, *fd);
		*fd = err ? *fd : -1;
	} else if (record->kind == CONTROL_FORGET) {
		borrowing_forget_segment(link->borrowing, record->value);
	} else if (record->kind == CONTROL_WELCOME) {
		link->welcomed = true;
	} else if (record->kind == CONTROL_CLOSED) {
		link->closed_unheard = true;
	} else if (record->kind == CONTROL_ABORTED) {
		link->aborted = true;
	} else if (record->kind != CONTROL_HELLO) {
		error_record("it sent a record that makes no sense");
		link_break(link);
	}
	return err;
}

int link_read_socket(struct link *link)
{
	for (int i = 0; i < RECORDS_PER_READ; i++) {
		struct control record;
		int fd = -1, err = link->broken ? -EPIPE : control_peek(link->socket, &record, &fd);

		if (!err)
			err = hear(link, &record, &fd);
		fd_close(fd);
		if (err || (err = control_consume(link->socket)))
			return err;
	}
	return 0;
}

void link_arm(struct link *link, enum want want, enum bell bell)
{
	bool by_futex = bell != BELL_SOCKET;

	if (link->armed[want] && !by_futex)
		return;
	if (want == WANT_ROOM)
		link->own->room_from =
			bell == BELL_FUTEX_LATE ? (link->out.taken + link->out.sent) / 2 : 0;
	link->armed[want] = !by_futex;
	link->own->wants[want] = (link->own->wants[want] | 1) + 1 + by_futex;
}

static void chime(struct link *link)
{
	link->own->chimes++;
	futex_wake_all(&link->own->chimes);
}

/* If the socket is full the peer will wake anyway, and the bell is tried again next time. */
void link_ring_now(struct link *link, enum want want)
{
	uint32_t count = link->other->wants[want];

	if (want == WANT_ROOM && link->in.taken < link->other->room_from)
		return;
	if (count & 1)
		chime(link);
	if (count & 1 || link_has_ended(link) ||
	    !control_send(link->socket, (struct control){ .kind = CONTROL_BELL, .value = want },
			  -1))
		link->rung[want] = count;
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
	chime(link);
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
			lending_collect(&link->lending, link->other);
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
