/* The socket between each two ranks: it carries descriptors, and reports death by hanging up. */
#include "ipc/group/group_private.h"
#include "shmbuf/memory/lender.h"

#include <stdlib.h>

/* A peer that floods its socket gets this much attention at a time. */
#define RECORDS_PER_READ 4096

#define RETRY_SEND_NS NS_PER_MS

/* Reading meanwhile keeps two ranks that both have a full socket from waiting for each other. */
int group_send(struct shmbuf_group *group, int rank, struct control record, int fd, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	const struct member *member = &group->members[rank];

	for (;;) {
		int err = member->gone ? -EPIPE : control_send(member->socket, record, fd);

		/* The wait that follows will say who has gone, and why. */
		if (err != -EAGAIN)
			return err == -EPIPE ? 0 : err;
		if (!deadline_slice_ns(&deadline))
			return group_time_out(group, timeout, RANK_BIT(rank));
		if ((err = group_read_sockets(group, NULL, 0, RETRY_SEND_NS)) ||
		    (err = group_check_members(group)) || (err = check_interrupt()))
			return err;
	}
}

struct control group_hello(const struct shmbuf_group *group, int *fd)
{
	const struct segment *segment = group->board_block->segment;

	*fd = segment->fd;
	return (struct control){ .kind = RECORD_HELLO,
				 .value = group->board_block->data - segment->data,
				 .identity = segment->identity };
}

int member_take_hello(struct member *member, const struct control *hello, int fd)
{
	bool is_hello = hello->kind == RECORD_HELLO && fd >= 0 && !hello->identity.on_gpu &&
			hello->value % CACHE_LINE == 0 &&
			hello->value + sizeof(struct board) <= hello->identity.size;
	int err = is_hello ? segment_import(fd, &hello->identity, &member->board_segment)
			   : fail(EPROTO, "the process there is not a rank of a group");

	if (err) {
		fd_close(fd);
		return err;
	}

	const struct board *board = (struct board *)(member->board_segment->data + hello->value);

	member->identity = *(const volatile struct identity *)&board->identity;
	if (member->identity.version != BOARD_VERSION)
		return fail(EPROTO, "a rank runs a version of shmbuf with another protocol");
	member->board_segment->record->segment.owner_pid = member->identity.pid;
	member->board = board;
	return 0;
}

static void free_import(struct import *import)
{
	if (import->segment)
		segment_destroy(import->segment);
	else
		fd_close(import->fd);
	free(import);
}

void member_finish(struct member *member)
{
	for (struct import *import = member->imports, *next; import; import = next) {
		next = import->next;
		free_import(import);
	}
	if (member->board_segment)
		segment_destroy(member->board_segment);
	fd_close(member->socket);
	*member = (struct member){ .socket = -1 };
}

static struct import *find_import(const struct member *member, uint32_t serial)
{
	struct import *import = member->imports;

	while (import && import->serial != serial)
		import = import->next;
	return import;
}

static int add_import(struct member *member, const struct control *record, int fd)
{
	struct import *import = malloc(sizeof(*import));

	if (!import) {
		fd_close(fd);
		return fail_alloc();
	}
	*import = (struct import){ .serial = record->value,
				   .fd = fd,
				   .identity = record->identity,
				   .next = member->imports };
	member->imports = import;
	/* Mapping a host segment now lets it close its descriptor where those are scarce. */
	return record->identity.on_gpu ? 0
				       : segment_import(fd, &import->identity, &import->segment);
}

static bool awaits_mate(const struct shmbuf_group *group, uint32_t rank)
{
	return rank < (uint32_t)group->size && !group->members[rank].board &&
	       group->members[rank].socket < 0 && !group->members[rank].gone;
}

/* Takes `fd`. */
static int hear(struct shmbuf_group *group, int rank, const struct control *record, int fd)
{
	struct member *member = &group->members[rank];

	if (!member->board_segment)
		return member_take_hello(member, record, fd);
	if (record->kind == RECORD_SEGMENT && fd >= 0)
		return add_import(member, record, fd);
	if (record->kind == RECORD_MATE && fd >= 0 && awaits_mate(group, record->value)) {
		group->members[record->value].socket = fd;
		return 0;
	}
	fd_close(fd);

	struct import *import = find_import(member, record->value);

	if (record->kind != RECORD_FORGET || !import)
		return group_reject(group, rank, "it sent a record that makes no sense");
	import->forgotten = group->has_forgotten = true;
	return 0;
}

int group_read_socket(struct shmbuf_group *group, int rank)
{
	struct member *member = &group->members[rank];
	int err = 0;

	for (int i = 0; i < RECORDS_PER_READ && !err && member->socket >= 0; i++) {
		struct control record;
		int fd;

		if (!(err = control_peek(member->socket, &record, &fd)) &&
		    !(err = hear(group, rank, &record, fd)))
			err = control_consume(member->socket);
	}
	if (err == -EPIPE) {
		fd_close(member->socket);
		member->socket = -1;
		member->gone = true;
	}
	return err == -EAGAIN || err == -EPIPE ? 0 : err;
}

int group_read_sockets(struct shmbuf_group *group, const struct pollfd *more, size_t more_count,
		       int64_t ns)
{
	struct pollfd fds[2 * SHMBUF_MAX_GROUP_SIZE + 1];
	struct timespec limit = timespec_from_ns(ns);
	int err = 0;

	for (int rank = 0; rank < group->size; rank++)
		fds[rank] = (struct pollfd){ group->members[rank].socket, POLLIN };
	for (size_t i = 0; i < more_count; i++)
		fds[group->size + i] = more[i];
	if (ppoll(fds, group->size + more_count, &limit, NULL) < 0)
		return errno == EINTR ? 0 : fail_errno("cannot wait for the ranks of a group");
	for (int rank = 0; rank < group->size && !err; rank++)
		if (fds[rank].revents)
			err = group_read_socket(group, rank);
	return err;
}

static int send_to_all(struct shmbuf_group *group, struct control record, int fd, double timeout)
{
	int err;

	FOR_EACH_PEER(rank, group)
		if ((err = group_send(group, rank, record, fd, timeout)))
			return err;
	return 0;
}

int group_announce(struct shmbuf_group *group, const struct segment *segment, double timeout)
{
	for (size_t i = 0; i < group->announced_count; i++)
		if (group->announced[i] == segment->serial)
			return 0;

	uint32_t *grown =
		reallocarray(group->announced, group->announced_count + 1, sizeof(*grown));
	struct control record = { .kind = RECORD_SEGMENT,
				  .value = segment->serial,
				  .identity = segment->identity };

	if (!grown)
		return fail_alloc();
	group->announced = grown;
	grown[group->announced_count++] = segment->serial;
	return send_to_all(group, record, segment->fd, timeout);
}

int group_announce_drops(struct shmbuf_group *group, double timeout)
{
	uint32_t drops = atomic_load_explicit(&segments_dropped, memory_order_acquire);
	size_t before = group->announced_count;
	int err = 0;

	if (likely(drops == group->drops_seen))
		return 0;
	group->drops_seen = drops;
	for (size_t i = before; i-- && !err;) {
		struct control record = { .kind = RECORD_FORGET, .value = group->announced[i] };

		if (segment_exists(record.value))
			continue;
		group->announced[i] = group->announced[--group->announced_count];
		err = send_to_all(group, record, -1, timeout);
	}
	group->farewells += group->announced_count != before;
	return err;
}

int group_find_import(struct shmbuf_group *group, int rank, uint32_t serial, struct import **out)
{
	if ((*out = find_import(&group->members[rank], serial)))
		return 0;

	int err = group_read_socket(group, rank);

	if (err || (*out = find_import(&group->members[rank], serial)))
		return err;
	return group_reject(group, rank, "it used a segment that it never sent");
}

void group_drop_forgotten(struct shmbuf_group *group)
{
	group->has_forgotten = false;
	FOR_EACH_PEER(rank, group) {
		for (struct import **link = &group->members[rank].imports, *import;
		     (import = *link);) {
			if (import->forgotten) {
				*link = import->next;
				free_import(import);
			} else {
				link = &import->next;
			}
		}
	}
}
