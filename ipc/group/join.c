/*
 * Forming a group. Rank 0 listens until all have connected. It gives each that comes a socket to
 * each that came before, so that little is left to do when the last one does.
 * Every socket starts with a hello each way, which brings the sender's control block.
 */
#include "ipc/common/rendezvous.h"
#include "ipc/group/group_private.h"
#include "shmbuf/base/process.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

/* Keeps a group's plain name apart from a channel's. */
#define NAME_PREFIX "group:"

/* On rank 0: the listener's descriptor, and then the connections that have sent no hello yet. */
struct pending {
	struct listener listener;
	struct pollfd fds[1 + SHMBUF_MAX_GROUP_SIZE];
	size_t count;
};

/* @return the peer's pid, which is 0 from another namespace; -EACCES; or the error of asking. */
static pid_t check_user(int socket)
{
	struct ucred peer;
	int err = rendezvous_peer(socket, &peer);

	if (err)
		return err;
	return peer.uid == geteuid() ? peer.pid : fail(EACCES, "the peer belongs to another user");
}

static uint64_t missing_ranks(const struct shmbuf_group *group)
{
	uint64_t ranks = 0;

	for (int rank = 0; rank < group->size; rank++)
		ranks |= group->members[rank].control ? 0 : RANK_BIT(rank);
	return ranks;
}

/*
 * Two claims to one rank may come from a process that has left and tries again, and they are read
 * in either order. Returns -EPIPE if this is the old one.
 */
static int check_identity(struct shmbuf_group *group, const struct member *peer)
{
	const struct identity *who = &peer->identity;
	bool is_free =
		who->rank >= 0 && who->rank < group->size && !group->members[who->rank].control;
	int err = group_poll(group, NULL, 0, 0);

	if (err)
		return err;
	if (!is_free && poll(&(struct pollfd){ peer->socket, POLLIN }, 1, 0) > 0)
		return -EPIPE;
	if (who->size != group->size)
		error_record("the ranks of the group '%s' disagree on its size: rank 0 says %d, "
			     "and rank %d says %d",
			     group->name, group->size, who->rank, who->size);
	else if (!is_free)
		error_record("two processes joined the group '%s' as rank %d", group->name,
			     who->rank);
	else
		return 0;
	return group_fail(group, -EINVAL, 0);
}

static int connect_pair(struct shmbuf_group *group, int a, int b, double timeout)
{
	int ends[2] = { -1, -1 }, ranks[] = { a, b }, err = 0;

	fork_block();
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends))
		err = fail_errno("cannot make a socket");
	ends[0] = fd_own(ends[0]);
	ends[1] = fd_own(ends[1]);
	fork_unblock();
	if (!err && (ends[0] < 0 || ends[1] < 0))
		err = fail(EMFILE, "cannot make a socket: too many open files");
	for (int i = 0; i < 2; i++) {
		struct control record = { .kind = RECORD_PEER, .value = ranks[1 - i] };

		if (!err)
			err = group_send(group, ranks[i], record, ends[i], timeout);
		fd_close(ends[i]);
	}
	return err;
}

/* Returns -EAGAIN if its hello has not come yet. Otherwise the socket is a member's, or closed. */
static int admit(struct shmbuf_group *group, int socket, double timeout)
{
	struct member peer = { .socket = socket };
	struct control record;
	int fd, err = control_peek(socket, &record, &fd);

	if (err == -EAGAIN)
		return err;
	if (!err)
		err = member_take_hello(&peer, &record, fd);
	if (!err)
		err = control_consume(socket);
	if (!err)
		err = check_identity(group, &peer);

	/* Something that is no rank, or has gone already, does not keep the group from forming. */
	bool ignored =
		!group->control->failed && (err == -EPIPE || err == -EPROTO || err == -EBADMSG);

	record = group_hello(group, &fd);
	if (err) {
		/* The control block tells a peer of another version, or a refused one, the cause.
		 */
		if (ignored || group->control->failed)
			control_send(socket, record, fd);
		member_finish(&peer);
		return ignored ? 0 : err;
	}

	int rank = peer.identity.rank;

	peer.hello_sent = true;
	group->members[rank] = peer;
	group->control->pids[rank] = peer.identity.pid;
	err = group_send(group, rank, record, fd, timeout);
	for (int other = 1; other < group->size && !err; other++)
		if (other != rank && group->members[other].control)
			err = connect_pair(group, rank, other, timeout);
	return err;
}

static int accept_pending(struct pending *pending)
{
	while (pending->count < ARRAY_SIZE(pending->fds)) {
		int socket = listener_accept(&pending->listener);

		if (socket < 0)
			return socket == -EAGAIN ? 0 : socket;

		int err = check_user(socket);

		if (err >= 0) {
			pending->fds[pending->count++] = (struct pollfd){ socket, POLLIN };
			continue;
		}
		fd_close(socket);
		if (err != -EACCES)
			return err;
	}
	return 0;
}

static int admit_pending(struct shmbuf_group *group, struct pending *pending, double timeout)
{
	int err = accept_pending(pending);

	for (size_t i = pending->count; !err && --i;) {
		err = admit(group, pending->fds[i].fd, timeout);
		if (err == -EAGAIN)
			err = 0;
		else
			pending->fds[i] = pending->fds[--pending->count];
	}
	pending->fds[0].events = pending->count < ARRAY_SIZE(pending->fds) ? POLLIN : 0;
	return err;
}

/* One wait of at most a slice of the time. If none is left, the `late` ranks are to blame. */
static int wait_for_ranks(struct shmbuf_group *group, const struct pollfd *more, size_t more_count,
			  struct deadline *deadline, uint64_t late)
{
	int64_t slice = deadline_slice_ns(deadline);

	group_show_wait(group, WAIT_FOR_SOCKETS, late);
	return slice ? group_poll(group, more, more_count, slice)
		     : group_time_out(group, deadline->timeout, late);
}

static int join_as_rank_0(struct shmbuf_group *group, const char *address,
			  struct deadline *deadline)
{
	struct pending pending = { .count = 1 };
	int err = listener_open(&pending.listener, address, false);

	if (err == -EADDRINUSE)
		return fail(EADDRINUSE, "another process is forming the group '%s' as rank 0",
			    group->name);
	if (err)
		return err;
	pending.fds[0] = (struct pollfd){ pending.listener.fd, POLLIN };
	while (!err && missing_ranks(group)) {
		err = admit_pending(group, &pending, deadline->timeout);
		if (!err && missing_ranks(group))
			err = wait_for_ranks(group, pending.fds, pending.count, deadline,
					     missing_ranks(group));
	}
	listener_close(&pending.listener);
	while (--pending.count)
		fd_close(pending.fds[pending.count].fd);
	return err;
}

static int send_hellos(struct shmbuf_group *group, double timeout)
{
	int fd, err = 0;
	struct control hello = group_hello(group, &fd);

	for (int rank = 0; rank < group->size && !err; rank++) {
		struct member *member = &group->members[rank];

		if (member->socket < 0 || member->hello_sent)
			continue;
		member->hello_sent = true;
		err = group_send(group, rank, hello, fd, timeout);
	}
	return err;
}

/* A rank 0 that hangs up before it has answered was forming an earlier group of this name. */
static int connect_to_rank_0(struct shmbuf_group *group, const char *address,
			     struct deadline *deadline)
{
	struct member *first = &group->members[0];

	if (first->control || (first->socket >= 0 && !first->hung_up))
		return 0;
	member_finish(first);
	group_show_wait(group, WAIT_FOR_SOCKETS, RANK_BIT(0));

	int socket = rendezvous_connect(address, deadline);

	if (socket == -ETIMEDOUT)
		return group_time_out(group, deadline->timeout, RANK_BIT(0));
	if (socket < 0)
		return socket;
	first->socket = socket;

	pid_t pid = check_user(socket);

	first->identity.pid = MAX(pid, 0);
	return MIN(pid, 0);
}

/* A hello comes from its sender, but the socket for it from rank 0, which may itself be waiting. */
static uint64_t ranks_that_owe_a_record(const struct shmbuf_group *group)
{
	uint64_t ranks = 0;

	FOR_EACH_PEER(rank, group)
		if (!group->members[rank].control)
			ranks |= RANK_BIT(group->members[rank].socket < 0 ? 0 : rank);
	return ranks;
}

static void show_group_id(struct shmbuf_group *group)
{
	const struct segment *first =
		group->rank ? group->members[0].control_segment : group->control_buffer->segment;

	group->record->rank.group = first ? first->identity.id : 0;
}

static int join_as_other_rank(struct shmbuf_group *group, const char *address,
			      struct deadline *deadline)
{
	for (;;) {
		int err = connect_to_rank_0(group, address, deadline);

		if (!err)
			err = send_hellos(group, deadline->timeout);

		show_group_id(group);
		if (err || !missing_ranks(group))
			return err;
		err = wait_for_ranks(group, NULL, 0, deadline, ranks_that_owe_a_record(group));
		if (err)
			return err;
	}
}

/* Every rank works these out from the same figures, so all cut a tensor into the same pieces. */
static void divide_cpus(struct shmbuf_group *group)
{
	cpu_set_t cpus = group->members[0].identity.cpus;

	for (int rank = 1; rank < group->size; rank++)
		CPU_OR(&cpus, &cpus, &group->members[rank].identity.cpus);
	group->oversubscribed = CPU_COUNT(&cpus) < group->size;
	group->cpus_per_rank = MAX(CPU_COUNT(&cpus) / group->size, 1);
}

static int form(struct shmbuf_group *group, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	char address[sizeof(NAME_PREFIX) + sizeof(group->name)];
	int err = 0;

	snprintf(address, sizeof(address), "%s%s", name_is_path(group->name) ? "" : NAME_PREFIX,
		 group->name);
	show_group_id(group);
	if (group->size > 1)
		err = (group->rank ? join_as_other_rank : join_as_rank_0)(group, address,
									  &deadline);
	if (!err)
		err = group_start_upkeep(group);
	if (err)
		return err;
	group_end_wait(group);
	divide_cpus(group);
	return group_advance(group, timeout);
}

int shmbuf_group_join(const char *name, int rank, int size, double timeout,
		      struct shmbuf_group **out)
{
	struct shmbuf_group *group;

	if (!name || !*name)
		return fail(EINVAL, "a group needs a name");
	if (strlen(name) > SHMBUF_MAX_GROUP_NAME)
		return fail(E2BIG, "the group name '%.40s...' is past the limit of %d bytes", name,
			    SHMBUF_MAX_GROUP_NAME);
	if (size > SHMBUF_MAX_GROUP_SIZE)
		return fail(E2BIG, "a group of %d ranks is past the limit of %d", size,
			    SHMBUF_MAX_GROUP_SIZE);
	if (rank < 0 || rank >= size)
		return fail(EINVAL, "a group of %d ranks has no rank %d", size, rank);

	int err = group_new(name, rank, size, &group);

	if (err)
		return err;
	err = form(group, timeout);
	if (err)
		goto close_group;
	group->record->rank.call[0] = '\0';
	group_leave(group);
	*out = group;
	return 0;
close_group:
	if (!group->control->failed) {
		error_prefix("cannot join the group '%s'", name);
		group_give_up(group, err);
	}
	shmbuf_group_close(group);
	return err;
}
