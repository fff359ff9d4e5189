/* The socket between each two ranks: it carries descriptors, and reports a death by hanging up. */
#include "ipc/group/group_private.h"
#include "shmbuf/memory/buffer.h"

/* So that a peer which floods its socket cannot keep this rank from the others. */
#define RECORDS_PER_READ 4096

#define RETRY_SEND_NS NS_PER_MS

/*
 * Takes the result of one try to send, and returns -EAGAIN when it is time for another. Reading
 * meanwhile keeps two ranks that both have a full socket from waiting for each other. A hang-up is
 * no error here: the wait that follows reports it, with its cause.
 */
static int after_send(struct shmbuf_group *group, int rank, int err, struct deadline *deadline)
{
	if (likely(err != -EAGAIN && err != -ETOOMANYREFS)) {
		if (group->call)
			group_end_wait(group);
		return err == -EPIPE ? 0 : err;
	}
	group_show_wait(group, err == -EAGAIN ? WAIT_FOR_SOCKETS : WAIT_FOR_FDS, RANK_BIT(rank));
	if (!deadline_slice_ns(deadline)) {
		if (err == -EAGAIN)
			return group_time_out(group, deadline->timeout, RANK_BIT(rank));
		error_record(
			"%s of the group '%s' timed out after %g s, passing memory to rank %d: %s",
			format_rank(group, group->rank).text, group->name, deadline->timeout, rank,
			FDS_IN_FLIGHT_CAUSE);
		return group_fail(group, -ETIMEDOUT, group->rank);
	}
	err = group_poll(group, NULL, 0, RETRY_SEND_NS);
	return err ? err : -EAGAIN;
}

int group_send(struct shmbuf_group *group, int rank, struct control record, int fd, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	int err;

	do {
		err = control_send(group->members[rank].socket, record, fd);
		err = after_send(group, rank, err, &deadline);
	} while (err == -EAGAIN);
	return err;
}

int group_announce(struct shmbuf_group *group, const struct segment *segment, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	int err;

	FOR_EACH_PEER(rank, group) {
		struct member *member = &group->members[rank];

		do {
			group_lock(group);
			err = export_table_announce(&member->exports, member->socket, segment);
			group_unlock(group);
			err = after_send(group, rank, err, &deadline);
		} while (err == -EAGAIN);
		if (err)
			return err;
	}
	return 0;
}

struct control group_hello(const struct shmbuf_group *group, int *fd)
{
	const struct segment *segment = group->control_buffer->segment;

	*fd = segment->fd;
	return (struct control){ .kind = RECORD_HELLO,
				 .value = group->control_buffer->data - segment->data,
				 .identity = segment->identity };
}

int member_take_hello(struct member *member, const struct control *hello, int fd)
{
	bool is_hello = hello->kind == RECORD_HELLO && fd >= 0 && !hello->identity.on_gpu &&
			hello->value % _Alignof(struct control_block) == 0 &&
			hello->value + sizeof(struct control_block) <= hello->identity.size;
	int err = is_hello ? segment_import(fd, &hello->identity, &member->control_segment)
			   : fail(EPROTO, "the process there is not a rank of a group");

	if (err) {
		fd_close(fd);
		return err;
	}

	const struct control_block *control =
		(void *)(member->control_segment->data + hello->value);

	member->identity = *(const volatile struct identity *)&control->identity;
	if (member->identity.version != GROUP_VERSION)
		return fail(EPROTO, "a rank runs a version of shmbuf with another protocol");
	member->control_segment->record->segment.owner_pid = member->identity.pid;
	member->control = control;
	return 0;
}

void member_finish(struct member *member)
{
	export_table_finish(&member->exports);
	import_table_finish(&member->imports, imported_segment_free, NULL);
	if (member->control_segment)
		segment_destroy(member->control_segment);
	fd_close(member->socket);
	*member = (struct member){ .socket = -1 };
}

static bool lacks_socket(const struct shmbuf_group *group, uint32_t rank)
{
	return rank < (uint32_t)group->size && !group->members[rank].control &&
	       group->members[rank].socket < 0;
}

/* Takes `fd`. */
static int take_record(struct shmbuf_group *group, int rank, const struct control *record, int fd)
{
	struct member *member = &group->members[rank];

	if (!member->control_segment)
		return member_take_hello(member, record, fd);
	if (record->kind == RECORD_PEER && fd >= 0 && lacks_socket(group, record->value)) {
		group->members[record->value].socket = fd;
		return 0;
	}

	int err = import_table_update(&member->imports, record, &fd, member->identity.pid);

	fd_close(fd);
	return err == -EBADMSG ? group_reject(group, rank, "it sent a record that makes no sense")
			       : err;
}

int group_read_socket(struct shmbuf_group *group, int rank)
{
	struct member *member = &group->members[rank];
	int err = 0;

	group_lock(group);
	for (int i = 0; i < RECORDS_PER_READ && !err; i++) {
		struct control record;
		int fd;

		err = control_peek(member->socket, &record, &fd);
		if (!err)
			err = take_record(group, rank, &record, fd);
		if (!err)
			err = control_consume(member->socket);
	}
	if (err == -EPIPE)
		member->hung_up = true;
	group_unlock(group);
	return err == -EAGAIN || err == -EPIPE ? 0 : err;
}

int group_find_import(struct shmbuf_group *group, int rank, uint32_t serial,
		      struct imported_segment **out)
{
	struct import_table *imports = &group->members[rank].imports;

	group_lock(group);

	int err = import_table_find(imports, serial) ? 0 : group_read_socket(group, rank);

	*out = import_table_find(imports, serial);
	group_unlock(group);
	if (err || *out)
		return err;
	return group_reject(group, rank, "it used a segment that it never sent");
}

int group_read_sockets(struct shmbuf_group *group, const struct pollfd *more, size_t more_count,
		       int64_t ns)
{
	struct pollfd fds[2 * SHMBUF_MAX_GROUP_SIZE + 1];
	struct timespec limit = timespec_from_ns(ns);
	int err = 0;

	for (int rank = 0; rank < group->size; rank++) {
		const struct member *member = &group->members[rank];

		fds[rank] = (struct pollfd){ member->hung_up ? -1 : member->socket, POLLIN };
	}
	for (size_t i = 0; i < more_count; i++)
		fds[group->size + i] = more[i];
	if (ppoll(fds, group->size + more_count, &limit, NULL) < 0)
		return errno == EINTR ? 0 : fail_errno("cannot wait for the ranks of a group");
	for (int rank = 0; rank < group->size && !err; rank++)
		if (fds[rank].revents)
			err = group_read_socket(group, rank);
	return err;
}

int group_poll(struct shmbuf_group *group, const struct pollfd *more, size_t more_count, int64_t ns)
{
	int err = group_read_sockets(group, more, more_count, ns);

	/* Until rank 0 has answered, its hang-up is no failure: see connect_to_rank_0(). */
	if (!err && group->members[0].control)
		err = group_check_members(group);
	return err ? err : check_interrupt();
}
