/* A link's life cycle, and the records on its socket. */
#include "ipc/channel/link.h"

#include "cudadrv/completion.h"
#include "ipc/common/rendezvous.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* The most that are read at a time, so that a peer that floods its socket starves no other. */
#define RECORDS_PER_READ 1024

int link_new(int socket, unsigned depth, struct link **out)
{
	struct ucred peer;
	int err = rendezvous_peer(socket, &peer);

	if (err)
		return err;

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
	link->in_this_process = peer.pid == getpid();
	link->doorbell.fd = -1;
	link->out.capacity = 1;
	*out = link;
	return 0;
}

static int attach(struct link *link, int fd, enum link_side side)
{
	int err = loans_open(fd, side, &link->record->link.id, &link->loans);

	if (err)
		return err;
	link->own = link->loans->own;
	link->other = link->loans->other;
	link->in.slot = link->other->queue;
	if (link->depth)
		link->own->depth = link->depth;
	if (side == SIDE_CONNECTOR && link->in_this_process)
		link_note_thread(link);
	return 0;
}

static int send_when_allowed(int socket, struct control record, int fd, struct deadline *deadline)
{
	int64_t start_ns = 0;

	for (;;) {
		int err = control_send(socket, record, fd);

		if (err != -ETOOMANYREFS)
			return err;
		err = deadline_back_off(deadline, &start_ns);
		if (err == -ETIMEDOUT)
			return fail(ETIMEDOUT,
				    "timed out after %g s, connecting: " FDS_IN_FLIGHT_CAUSE,
				    deadline->timeout);
		if (err)
			return err;
	}
}

/* Under a low `ulimit -f`, a link does without its extensions. */
static int create_link_memory(void)
{
	bool extensible = sizeof(struct link_memory) <= host_file_size_limit();
	int fd = memfd_create_sealed(LINK_NAME,
				     extensible ? sizeof(struct link_memory) : HALVES_SIZE);
	int err =
		fd >= 0 && host_overcommit_is_strict() ? memfd_commit(fd, 0, NULL, HALVES_SIZE) : 0;

	if (err)
		fd_close(fd);
	return err ? err : fd;
}

int link_send_hello(struct link *link, bool await_welcome, struct deadline *deadline)
{
	struct control hello = { .kind = CONTROL_HELLO, .value = await_welcome };
	int fd = create_link_memory();
	int err = fd < 0 ? fd : attach(link, fd, SIDE_CONNECTOR);

	if (!err)
		err = send_when_allowed(link->socket, hello, fd, deadline);
	fd_close(fd);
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

	int err = attach(link, fd, SIDE_LISTENER);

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
	if (!link->loans)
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
		link->doorbells_wanted |= record->value & (DOORBELL_FUTEX | DOORBELL_FD);
		return 0;
	case CONTROL_DOORBELL_HANDLE:
		if (*fd >= 0)
			doorbell_import(&link->doorbell, record->value, fd);
		return 0;
	}

	int err = import_table_update(&link->loans->borrowing.imports, record, fd, link->peer.pid);

	borrowing_sweep(link->loans);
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

		/* A link works without the handle, so that is not worth waiting for a descriptor.
		 */
		if (!err || (err == -EMFILE && record.kind == CONTROL_DOORBELL_HANDLE))
			err = handle_record(link, &record, &fd);
		fd_close(fd);
		if (!err)
			err = control_consume(link->socket);
		if (err)
			return err;
	}
	return 0;
}

void link_arm(struct link *link, enum wake_reason reason, enum doorbell_kind kind, bool late)
{
	uint32_t request = link->own->wake_requests[reason];
	/* The peer stores its answer before it rings, so a request with none will still be rung. */
	unsigned pending =
		link->other->wake_answers[reason] != request ? request & DOORBELL_KINDS : 0;

	if (link_has_ended(link) || (reason == WAKE_FOR_MESSAGE && pending & kind))
		return;
	if (reason == WAKE_FOR_MESSAGE)
		link_note_thread(link);
	else
		link->own->room_from = late ? (link->out.taken + link->out.sent) / 2 : 0;
	link->own->wake_requests[reason] = ((request | DOORBELL_KINDS) + 1) | pending | kind;
}

/* If the socket is full, the peer's progress thread has yet to read it, and will wake it then. */
void link_relay_doorbell(struct link *link)
{
	struct control record = { .kind = CONTROL_DOORBELL, .value = link->doorbells_owed };
	int err = control_send(link->socket, record, -1);

	if (!err || err == -EAGAIN || err == -EPIPE)
		link->doorbells_owed = 0;
}

void link_ring_doorbell(struct link *link, enum wake_reason reason)
{
	uint32_t request = link->other->wake_requests[reason];

	if (link_has_ended(link) ||
	    (reason == WAKE_FOR_ROOM && link->in.taken < link->other->room_from))
		return;
	link->own->wake_answers[reason] = link->answered[reason] = request;
	link->doorbells_owed |= doorbell_ring(link->doorbell, request & DOORBELL_KINDS);
	if (link->doorbells_owed)
		link_relay_doorbell(link);
	if (link->doorbells_owed)
		progress_schedule(link->task, 0);
}

void link_share_doorbell(struct link *link, struct doorbell *doorbell)
{
	unsigned kinds = link->doorbells_wanted & ~link->doorbells_sent;

	/* Another user could shut the one socket down, for every peer. */
	if (kinds & DOORBELL_FD && link->peer.uid != geteuid())
		kinds &= ~DOORBELL_FD;
	link->doorbells_wanted = 0;
	for (unsigned kind = DOORBELL_FUTEX; kind <= DOORBELL_FD; kind <<= 1) {
		struct control record = { .kind = CONTROL_DOORBELL_HANDLE, .value = kind };
		int fd = kinds & kind ? doorbell_share(doorbell, kind) : -1;

		if (fd >= 0 && !control_send(link->socket, record, fd))
			link->doorbells_sent |= kind;
	}
}

void link_announce_close(struct link *link, bool abort)
{
	if (!link->loans) {
		control_send(link->socket,
			     (struct control){ .kind = abort ? CONTROL_ABORTED : CONTROL_CLOSED },
			     -1);
		return;
	}
	if (!link_has_ended(link))
		completion_area_wait(link->loans->done_area);
	link->own->aborted = abort;
	link->own->closed = !abort;
}

/* A peer that closed, or that this end is leaving, goes on returning blocks. A dead one does not.
 */
static void end_loans(struct link *link)
{
	struct loans *loans = link->loans;
	bool never_joined =
		link->closed_early || link->refusal || (link->aborted && !link->other->aborted);
	bool orderly = link->own->closed || link->own->aborted || link->other->closed ||
		       link->other->aborted;

	if (never_joined)
		lending_cancel_untaken(loans);
	if (!link->broken && !orderly)
		lending_reclaim(loans);
	if (link->broken || !orderly)
		lending_give_up(loans);
	drain_add(loans, link->peer.pid);
}

void link_end(struct link *link)
{
	if (link_has_ended(link))
		return;
	if (link->loans) {
		link->lost = link_queued(link);
		link->peer.undelivered = link_undelivered(link);
		end_loans(link);
		link->aborted |= link->other->aborted;
	}
	doorbell_release(&link->doorbell);
	fd_close(link->socket);
	link->socket = -1;
	link->record->link.ended = true;
}

void link_detach(struct link *link)
{
	if (!link->record)
		return;
	link_end(link);
	if (link->loans)
		drain_detach(link->loans);
	status_free(link->record);
	link->record = NULL;
}

void link_free(struct link *link)
{
	link_detach(link);
	free(link);
}
