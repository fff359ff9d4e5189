/*
 * Forming a group. Rank 0 listens until all have come, and then gives each two ranks a socket.
 * Every socket starts with a hello each way, which brings the sender's board.
 */
#include "ipc/common/rendezvous.h"
#include "ipc/group/group_private.h"
#include "shmbuf/base/process.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

/* Keeps a group's plain name apart from a channel's. */
#define NAME_PREFIX "group:"

/* Rank 0's listener, and those who have connected but not said who they are. */
struct door {
	struct listener listener;
	struct pollfd fds[1 + SHMBUF_MAX_GROUP_SIZE];
	size_t count;
};

static bool is_same_user(int socket)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid();
}

static uint64_t ranks_with_boards(const struct shmbuf_group *group)
{
	uint64_t ranks = 0;

	for (int rank = 0; rank < group->size; rank++)
		ranks |= group->members[rank].board ? RANK_BIT(rank) : 0;
	return ranks;
}

static int check_newcomer(struct shmbuf_group *group, const struct identity *who)
{
	/* What looks like a second claim may be a rank that has left, and is trying again. */
	int err = group_check_members(group);

	if (err)
		return err;
	if (who->size != group->size)
		error_record("the ranks of the group '%s' disagree on its size: rank 0 says %d, "
			     "and rank %d says %d",
			     group->name, group->size, who->rank, who->size);
	else if (who->rank < 0 || who->rank >= group->size || group->members[who->rank].board)
		error_record("two processes joined the group '%s' as rank %d", group->name,
			     who->rank);
	else
		return 0;
	return group_fail(group, -EINVAL, 0);
}

/* The newcomer gets rank 0's board in any case, and reads there why it was refused. */
static int admit(struct shmbuf_group *group, struct member *newcomer, double timeout)
{
	int fd, rank = newcomer->identity.rank, err = group_read_sockets(group, NULL, 0, 0);
	struct control hello = group_hello(group, &fd);

	if (err || (err = check_newcomer(group, &newcomer->identity))) {
		control_send(newcomer->socket, hello, fd);
		member_finish(newcomer);
		return err;
	}
	group->members[rank] = *newcomer;
	group->members[rank].greeted = true;
	group->board->present = ranks_with_boards(group);
	return group_send(group, rank, hello, fd, timeout);
}

/* Returns -EAGAIN if the stranger has not spoken yet. Otherwise its socket has been dealt with. */
static int hear_stranger(struct shmbuf_group *group, int socket, double timeout)
{
	struct member stranger = { .socket = socket };
	struct control record;
	int fd, err = control_peek(socket, &record, &fd);

	if (err == -EAGAIN)
		return err;
	if (!err && !(err = member_take_hello(&stranger, &record, fd)) &&
	    !(err = control_consume(socket)))
		return admit(group, &stranger, timeout);
	if (err == -EPROTO) {
		record = group_hello(group, &fd);
		control_send(socket, record, fd);
	}
	member_finish(&stranger);
	return err == -EPIPE || err == -EPROTO || err == -EBADMSG ? 0 : err;
}

static int answer_door(struct shmbuf_group *group, struct door *door, double timeout)
{
	while (door->count < ARRAY_SIZE(door->fds)) {
		int socket = listener_accept(&door->listener);

		if (socket == -EAGAIN)
			break;
		if (socket < 0)
			return socket;
		if (is_same_user(socket))
			door->fds[door->count++] = (struct pollfd){ socket, POLLIN };
		else
			fd_close(socket);
	}
	for (size_t i = door->count; --i;) {
		int err = hear_stranger(group, door->fds[i].fd, timeout);

		if (err == -EAGAIN)
			continue;
		door->fds[i] = door->fds[--door->count];
		if (err)
			return err;
	}
	door->fds[0].events = door->count < ARRAY_SIZE(door->fds) ? POLLIN : 0;
	return 0;
}

static int wait_at_door(struct shmbuf_group *group, struct door *door, struct deadline *deadline)
{
	for (;;) {
		int err = answer_door(group, door, deadline->timeout);
		uint64_t missing = all_ranks(group) & ~ranks_with_boards(group);

		if (err || !missing)
			return err;

		int64_t slice = deadline_slice_ns(deadline);

		if (!slice)
			return group_time_out(group, deadline->timeout, missing);
		if ((err = group_read_sockets(group, door->fds, door->count, slice)) ||
		    (err = group_check_members(group)) || (err = check_interrupt()))
			return err;
	}
}

static int introduce(struct shmbuf_group *group, int a, int b, double timeout)
{
	int ends[2], ranks[] = { a, b }, err = 0;

	fork_block();
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends)) {
		err = fail_errno("cannot make a socket");
		fork_unblock();
		return err;
	}
	ends[0] = fd_own(ends[0]);
	ends[1] = fd_own(ends[1]);
	fork_unblock();
	if (ends[0] < 0 || ends[1] < 0)
		err = fail_alloc();
	for (int i = 0; i < 2; i++) {
		struct control mate = { .kind = RECORD_MATE, .value = ranks[1 - i] };

		if (!err)
			err = group_send(group, ranks[i], mate, ends[i], timeout);
		fd_close(ends[i]);
	}
	return err;
}

static int host(struct shmbuf_group *group, const char *address, struct deadline *deadline)
{
	struct door door = { .count = 1 };
	int err = listener_open(&door.listener, address, false);

	if (err)
		return err == -EADDRINUSE
			       ? fail(EADDRINUSE,
				      "another process is forming the group '%s' as rank 0",
				      group->name)
			       : err;
	door.fds[0] = (struct pollfd){ door.listener.fd, POLLIN };
	err = wait_at_door(group, &door, deadline);
	listener_close(&door.listener, address);
	while (--door.count)
		fd_close(door.fds[door.count].fd);
	for (int a = 1; a < group->size && !err; a++)
		for (int b = a + 1; b < group->size && !err; b++)
			err = introduce(group, a, b, deadline->timeout);
	return err;
}

static int greet_new_mates(struct shmbuf_group *group, double timeout)
{
	int fd, err;
	struct control hello = group_hello(group, &fd);

	FOR_EACH_PEER(rank, group) {
		struct member *member = &group->members[rank];

		if (member->socket < 0 || member->greeted)
			continue;
		member->greeted = true;
		if ((err = group_send(group, rank, hello, fd, timeout)))
			return err;
	}
	return 0;
}

/* A host that hangs up before it has answered was forming an earlier group of this name. */
static int reach_host(struct shmbuf_group *group, const char *address, struct deadline *deadline)
{
	struct member *host = &group->members[0];

	if (host->socket >= 0 || host->board)
		return 0;

	int socket = rendezvous_connect(address, deadline);

	if (socket < 0)
		return socket == -ETIMEDOUT ? group_time_out(group, deadline->timeout, RANK_BIT(0))
					    : socket;
	*host = (struct member){ .socket = socket };
	return is_same_user(socket) ? 0 : fail(EACCES, "its rank 0 belongs to another user");
}

/* Those who have not come at all are to blame before those who wait for them too. */
static uint64_t late_for_guest(const struct shmbuf_group *group, uint64_t missing)
{
	const struct board *host = group->members[0].board;
	uint64_t absent = host ? missing & ~host->present : RANK_BIT(0);

	return absent ? absent : missing;
}

static int visit(struct shmbuf_group *group, const char *address, struct deadline *deadline)
{
	for (;;) {
		int err = reach_host(group, address, deadline);
		uint64_t missing = all_ranks(group) & ~ranks_with_boards(group);

		if (err || (err = greet_new_mates(group, deadline->timeout)) || !missing)
			return err;

		int64_t slice = deadline_slice_ns(deadline);

		if (!slice)
			return group_time_out(group, deadline->timeout,
					      late_for_guest(group, missing));
		if ((err = group_read_sockets(group, NULL, 0, slice)) ||
		    (group->members[0].board && (err = group_check_members(group))) ||
		    (err = check_interrupt()))
			return err;
	}
}

/* Every rank works these out from the same figures, so all cut a tensor into the same pieces. */
static void share_out_cpus(struct shmbuf_group *group)
{
	cpu_set_t cpus = group->members[0].identity.cpus;

	for (int rank = 1; rank < group->size; rank++)
		CPU_OR(&cpus, &cpus, &group->members[rank].identity.cpus);
	group->crowded = CPU_COUNT(&cpus) < group->size;
	group->cpus_per_rank = MAX(CPU_COUNT(&cpus) / group->size, 1);
}

static int form(struct shmbuf_group *group, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	char address[sizeof(NAME_PREFIX) + sizeof(group->name)];
	int err = 0;

	snprintf(address, sizeof(address), "%s%s", name_is_path(group->name) ? "" : NAME_PREFIX,
		 group->name);
	if (group->size > 1)
		err = (group->rank ? visit : host)(group, address, &deadline);
	if (err)
		return err;
	share_out_cpus(group);
	return group_step(group, timeout);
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
	if (!(err = form(group, timeout))) {
		*out = group;
		return 0;
	}
	if (!group->board->failed) {
		error_prefix("cannot join the group '%s'", name);
		group_give_up(group, err);
	}
	shmbuf_group_close(group);
	return err;
}
