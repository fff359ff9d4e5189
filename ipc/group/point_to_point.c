/*
 * Sends and receives. A send copies its tensor into a pool block, behind an envelope, and lends the
 * block until the receiver marks it as taken. So it never waits for the receiver, and what it sent
 * outlives it.
 *
 * The envelopes for one receiver form a list from the newest back. The receiver follows it as far
 * as the last that it has seen, and so reads only blocks that it has not yet given back.
 */
#include "ipc/group/group_private.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>
#include <stdlib.h>

struct arrived_tensor {
	int from;
	int64_t tag;
	uint64_t bytes;
	enum shmbuf_dtype dtype;
	uint64_t place; /* as `newest` in an outbox; an address if this rank sent it */
	TAILQ_ENTRY(arrived_tensor) entry;
};

static int check_rank(const struct shmbuf_group *group, int rank)
{
	if (rank >= 0 && rank < group->size)
		return 0;
	return fail(EINVAL, "the group '%s' has ranks 0 to %d, and no rank %d", group->name,
		    group->size - 1, rank);
}

/* For a timeout, which here does not end the group. */
static void name_as_late(const struct shmbuf_group *group, int rank)
{
	pid_t pid = rank == SHMBUF_ANY_RANK ? 0 : group->members[rank].identity.pid;

	set_last_lost_rank((struct shmbuf_lost_rank){ rank, pid });
}

/* ---- Sending ---- */

static void end_loan(struct member *member, struct sent_block *block, bool in_doubt)
{
	TAILQ_REMOVE(&member->sent_blocks, block, entry);
	block_end_loan(block->buffer, in_doubt);
	member->reclaimed++;
	free(block);
}

/* Pairs with the store in take(), and covers the receiver's reads of the block. */
static bool is_taken(const struct sent_block *block)
{
	return ((const struct envelope *)block->buffer->data)->taken;
}

/* The receiver's count says how far to look. */
static void reclaim_from(struct shmbuf_group *group, struct member *member)
{
	uint64_t taken = member->hung_up ? UINT64_MAX : member->control->taken[group->rank];

	for (struct sent_block *block = TAILQ_FIRST(&member->sent_blocks), *next;
	     block && member->reclaimed < taken; block = next) {
		next = TAILQ_NEXT(block, entry);
		if (taken == UINT64_MAX || is_taken(block))
			end_loan(member, block, false);
	}
}

bool group_reclaim(struct shmbuf_group *group)
{
	bool any_out = false;

	group_lock(group);
	for (int rank = 0; rank < group->size; rank++) {
		reclaim_from(group, &group->members[rank]);
		any_out |= !TAILQ_EMPTY(&group->members[rank].sent_blocks);
	}
	group_unlock(group);
	return any_out;
}

/* The receiver's progress thread empties a full socket, unless its process is stopped. */
static int announce(struct shmbuf_group *group, int to, const struct segment *segment,
		    double timeout)
{
	struct member *member = &group->members[to];
	struct deadline deadline = { .timeout = timeout };

	for (int64_t start_ns = 0;;) {
		group_lock(group);

		int refusal = export_table_announce(&member->exports, member->socket, segment);

		group_unlock(group);
		if (refusal != -EAGAIN && refusal != -ETOOMANYREFS && refusal != -EPIPE)
			return refusal;

		int err = group_read_sockets(group, NULL, 0, 0);

		if (!err)
			err = group_check_open(group);
		if (!err)
			err = group_check_member(group, to);
		if (err)
			return err;
		err = deadline_back_off(&deadline, &start_ns);
		if (err == -ETIMEDOUT) {
			name_as_late(group, to);
			return fail(ETIMEDOUT, "timed out after %g s, passing memory to %s: %s",
				    timeout, format_rank(group, to).text,
				    refusal == -ETOOMANYREFS ? FDS_IN_FLIGHT_CAUSE
							     : "it does not read its socket");
		}
		if (err)
			return err;
	}
}

struct send_wait {
	struct pool_wait pool;
	struct shmbuf_group *group;
	int to;
};

static int check_receiver(struct pool_wait *pool_wait)
{
	const struct send_wait *wait = container_of(pool_wait, struct send_wait, pool);
	int err = group_check_open(wait->group);

	if (err)
		return err;
	group_stamp_wait(wait->group);
	return group_check_member(wait->group, wait->to);
}

/* At the pool's budget, it waits for the receivers to give blocks back. */
static int allocate_block(struct shmbuf_group *group, int to, uint64_t bytes, double timeout,
			  struct shmbuf_buffer **out)
{
	struct send_wait wait = { { { timeout }, check_receiver }, group, to };

	group_lock(group);
	reclaim_from(group, &group->members[to]);
	group_unlock(group);
	pool_wait_begin(&wait.pool);

	int err = shmbuf_pool_alloc(NULL, sizeof(struct envelope) + bytes, out);

	pool_wait_end(&wait.pool);
	if (err == -ETIMEDOUT)
		name_as_late(group, to);
	return err;
}

/* Lend the block, whose envelope lacks only its place in the list. */
static int post(struct shmbuf_group *group, int to, struct shmbuf_buffer *buffer)
{
	struct envelope *envelope = (struct envelope *)buffer->data;
	struct outbox *outbox = &group->control->outboxes[to];
	struct member *member = &group->members[to];
	uint64_t offset = buffer->data - buffer->segment->data;
	uint64_t place = (uint64_t)buffer->segment->serial << 32 | offset / SHMBUF_ALIGNMENT;
	struct sent_block *block = malloc(sizeof(*block));

	if (!block)
		return fail_alloc();
	block->buffer = buffer;
	block_begin_loan(buffer);
	group_lock(group);
	envelope->number = outbox->sent + 1;
	envelope->previous = outbox->newest;
	TAILQ_INSERT_TAIL(&member->sent_blocks, block, entry);
	/* Both pair with the loads in collect_from(), and cover the block. */
	atomic_store_explicit(&outbox->newest, to == group->rank ? (uintptr_t)envelope : place,
			      memory_order_release);
	atomic_store_explicit(&outbox->sent, envelope->number, memory_order_release);
	group_schedule_reclaim(group);
	group_unlock(group);
	eventcount_signal((struct eventcount *)&member->control->doorbell);
	return 0;
}

int shmbuf_group_send(struct shmbuf_group *group, const struct shmbuf_tensor *tensor, int to,
		      int64_t tag, shmbuf_stream stream, double timeout)
{
	struct shmbuf_buffer *buffer;
	int err = group_check_open(group);

	if (!err)
		err = check_rank(group, to);
	if (!err)
		err = check_raw(tensor);
	if (!err)
		err = group_check_member(group, to);
	if (err)
		return err;

	uint64_t bytes = shmbuf_tensor_nbytes(tensor);

	err = allocate_block(group, to, bytes, timeout, &buffer);
	if (err)
		return err;
	*(struct envelope *)buffer->data =
		(struct envelope){ .tag = tag, .bytes = bytes, .dtype = tensor->dtype };
	err = copy_to_host(buffer->data + sizeof(struct envelope), tensor, stream);
	if (!err && to != group->rank)
		err = announce(group, to, buffer->segment, timeout);
	if (!err)
		err = post(group, to, buffer);
	shmbuf_buffer_unref(buffer);
	return err;
}

/* ---- Receiving ---- */

bool member_has_tensors(const struct member *member)
{
	const struct shmbuf_group *group = member->group;

	return member->control->outboxes[group->rank].sent >
	       group->control->taken[member - group->members];
}

/* The envelope at `place`, which `bytes` of elements follow, or NULL with `*err`. Needs the lock.
 */
static struct envelope *find_envelope(struct shmbuf_group *group, int from, uint64_t place,
				      uint64_t bytes, int *err)
{
	uint64_t offset = (place & UINT32_MAX) * SHMBUF_ALIGNMENT;
	struct imported_segment *import;

	if (from == group->rank)
		return (struct envelope *)(uintptr_t)place;
	*err = group_find_import(group, from, place >> 32, &import);
	if (*err)
		return NULL;
	if (import->identity.on_gpu ||
	    !imported_segment_holds(import, offset + sizeof(struct envelope), bytes))
		*err = group_reject(group, from, "it sent a tensor that is not where it may be");
	else if (!import->segment)
		*err = imported_segment_map(import);
	return *err ? NULL : (struct envelope *)(import->segment->data + offset);
}

static void free_arrivals(struct arrival_list *list)
{
	for (struct arrived_tensor *arrival = TAILQ_FIRST(list), *next; arrival; arrival = next) {
		next = TAILQ_NEXT(arrival, entry);
		free(arrival);
	}
	TAILQ_INIT(list);
}

/* Put the envelopes that `from` has sent since the last time in `found`, oldest first. */
static int follow_list(struct shmbuf_group *group, int from, struct arrival_list *found)
{
	struct member *member = &group->members[from];
	uint64_t place = member->control->outboxes[group->rank].newest, newest = 0;

	for (uint64_t count = 0; !count || newest - count > member->arrived; count++) {
		int err = 0;
		const volatile struct envelope *envelope =
			find_envelope(group, from, place, 0, &err);

		if (!envelope)
			return err;

		struct arrived_tensor *arrival = malloc(sizeof(*arrival));

		if (!arrival)
			return fail_alloc();
		*arrival = (struct arrived_tensor){ from, envelope->tag, envelope->bytes,
						    envelope->dtype, place };
		TAILQ_INSERT_HEAD(found, arrival, entry);
		newest = count ? newest : envelope->number;
		place = envelope->previous;
		if (envelope->number != newest - count || newest <= member->arrived ||
		    !shmbuf_dtype_size(arrival->dtype))
			return group_reject(group, from, "its envelopes make no sense");
	}
	member->arrived = newest;
	return 0;
}

static bool has_sent_more(const struct shmbuf_group *group, int from)
{
	const struct member *member = &group->members[from];

	return member->control->outboxes[group->rank].sent > member->arrived;
}

/* Add those to the arrivals. A failure loses nothing. */
static int collect_from(struct shmbuf_group *group, int from)
{
	struct arrival_list found = TAILQ_HEAD_INITIALIZER(found);
	int err = has_sent_more(group, from) ? follow_list(group, from, &found) : 0;

	if (err)
		free_arrivals(&found);
	else
		TAILQ_CONCAT(&group->arrivals, &found, entry);
	return err;
}

static bool has_left(const struct member *member)
{
	return member->hung_up || member->control->closed || member->control->failed;
}

/* The peer whose leaving ends a wait for `from`, or -1. */
static int find_lost(const struct shmbuf_group *group, int from)
{
	int closed = 0, last = -1;

	if (from != SHMBUF_ANY_RANK)
		return has_left(&group->members[from]) ? from : -1;
	FOR_EACH_PEER(rank, group) {
		const struct member *member = &group->members[rank];

		if (!has_left(member))
			continue;
		if (member->control->failed || !member->control->closed)
			return rank;
		closed++;
		last = rank;
	}
	return closed == group->size - 1 ? last : -1;
}

static int time_out(const struct shmbuf_group *group, const struct shmbuf_work *receive)
{
	bool any = receive->from == SHMBUF_ANY_RANK;

	name_as_late(group, receive->from);
	return fail(ETIMEDOUT,
		    "rank %d of the group '%s' timed out after %g s, waiting for a tensor with the "
		    "tag %" PRId64 " from %s",
		    group->rank, group->name, receive->deadline.timeout, receive->tag,
		    any ? "any rank" : format_rank(group, receive->from).text);
}

static int check_fit(const struct shmbuf_group *group, const struct arrived_tensor *arrival,
		     const struct shmbuf_tensor *out)
{
	if (arrival->dtype == out->dtype && arrival->bytes == shmbuf_tensor_nbytes(out))
		return 0;
	return fail(EINVAL,
		    "%s sent %" PRIu64 " elements of %s with the tag %" PRId64
		    ", but the output is %s %s",
		    format_rank(group, arrival->from).text,
		    arrival->bytes / shmbuf_dtype_size(arrival->dtype),
		    shmbuf_dtype_name(arrival->dtype), arrival->tag, shmbuf_dtype_name(out->dtype),
		    format_shape(out).text);
}

/* Lets go of the lock while it copies. Returns the sender's rank. */
static int take(struct shmbuf_group *group, struct shmbuf_work *receive,
		struct arrived_tensor *arrival)
{
	int from = arrival->from, err = check_fit(group, arrival, receive->out);
	struct envelope *envelope =
		err ? NULL : find_envelope(group, from, arrival->place, arrival->bytes, &err);

	if (!envelope)
		return err;
	TAILQ_REMOVE(&group->arrivals, arrival, entry);
	group->members[from].readers++;
	group_unlock(group);
	err = copy_from_host(receive->out, envelope + 1, receive->stream);
	group_lock(group);
	group->members[from].readers--;
	if (err) {
		TAILQ_INSERT_HEAD(&group->arrivals, arrival, entry);
		return err;
	}
	free(arrival);
	envelope->taken = true;
	group->control->taken[from]++;
	return from;
}

static struct arrived_tensor *find_match(const struct shmbuf_group *group,
					 const struct shmbuf_work *receive)
{
	struct arrived_tensor *arrival;

	TAILQ_FOREACH(arrival, &group->arrivals, entry)
		if (arrival->tag == receive->tag &&
		    (receive->from == SHMBUF_ANY_RANK || receive->from == arrival->from))
			break;
	return arrival;
}

/*
 * Finish the oldest receive that can be. All are matched against the same arrivals, so that none
 * overtakes an older one, and a peer counts as lost only when all that it sent is among those.
 */
static bool serve_one(struct shmbuf_group *group)
{
	struct shmbuf_work *receive;
	int err = group_check_open(group);

	for (int rank = 0; rank < group->size && !err; rank++)
		err = collect_from(group, rank);
	TAILQ_FOREACH(receive, &group->receives, entry) {
		struct arrived_tensor *arrival = err ? NULL : find_match(group, receive);
		int lost = err || arrival ? -1 : find_lost(group, receive->from);

		for (int rank = 0; lost >= 0 && rank < group->size; rank++)
			if (has_sent_more(group, rank))
				return true;
		if (!err && !arrival && lost < 0 && deadline_slice_ns(&receive->deadline))
			continue;
		TAILQ_REMOVE(&group->receives, receive, entry);
		receive->is_posted = false;
		work_finish(receive, err	 ? err
				     : arrival	 ? take(group, receive, arrival)
				     : lost >= 0 ? group_check_member(group, lost)
						 : time_out(group, receive));
		return true;
	}
	return false;
}

void group_serve_receives(struct shmbuf_group *group)
{
	bool served = false;

	group_lock(group);
	while (!TAILQ_EMPTY(&group->receives) && serve_one(group))
		served = true;
	group_unlock(group);
	if (served)
		eventcount_signal(&group->control->doorbell);
}

static int post_receive(struct shmbuf_work *receive, bool needs_thread)
{
	struct shmbuf_group *group = receive->group;
	int err = group_check_open(group);

	if (!err && receive->from != SHMBUF_ANY_RANK)
		err = check_rank(group, receive->from);
	if (!err)
		err = receive->out ? check_raw_output(receive->out)
				   : fail(EINVAL, "the output is NULL");
	if (err)
		return err;
	group_lock(group);
	err = needs_thread ? group_start_thread(group) : 0;
	if (!err)
		TAILQ_INSERT_TAIL(&group->receives, receive, entry);
	group_unlock(group);
	return err;
}

static struct shmbuf_work describe_receive(struct shmbuf_group *group, struct shmbuf_tensor *out,
					   int from, int64_t tag, shmbuf_stream stream,
					   double timeout)
{
	return (struct shmbuf_work){ .group = group,
				     .fork_stamp = group->fork_stamp,
				     .out = out,
				     .from = from,
				     .tag = tag,
				     .stream = stream,
				     .deadline.timeout = timeout,
				     .is_posted = true };
}

/* Returns false if another thread has begun to finish it. */
static bool cancel(struct shmbuf_work *receive)
{
	group_lock(receive->group);

	bool was_posted = receive->is_posted;

	if (was_posted)
		TAILQ_REMOVE(&receive->group->receives, receive, entry);
	group_unlock(receive->group);
	return was_posted;
}

int shmbuf_group_recv(struct shmbuf_group *group, struct shmbuf_tensor *out, int from, int64_t tag,
		      shmbuf_stream stream, double timeout)
{
	struct shmbuf_work receive = describe_receive(group, out, from, tag, stream, timeout);
	int result = post_receive(&receive, false);

	if (result)
		return result;
	while (work_await_receive(&receive, SHMBUF_FOREVER))
		if (cancel(&receive))
			return -EINTR;
	result = shmbuf_work_wait(&receive, 0);
	free(receive.sentence);
	return result;
}

int shmbuf_group_start_recv(struct shmbuf_group *group, struct shmbuf_tensor *out, int from,
			    int64_t tag, shmbuf_stream stream, double timeout,
			    struct shmbuf_work **work)
{
	struct shmbuf_work *receive = malloc(sizeof(*receive));

	if (!receive)
		return fail_alloc();
	*receive = describe_receive(group, out, from, tag, stream, timeout);

	int err = post_receive(receive, true);

	if (err) {
		free(receive);
		return err;
	}
	group_wake_thread(group);
	*work = receive;
	return 0;
}

void group_finish_transfers(struct shmbuf_group *group)
{
	group_serve_receives(group);
	free_arrivals(&group->arrivals);
	for (int rank = 0; rank < group->size; rank++) {
		struct member *member = &group->members[rank];
		bool may_read = rank != group->rank && !member->hung_up;

		for (struct sent_block *block = TAILQ_FIRST(&member->sent_blocks), *next; block;
		     block = next) {
			next = TAILQ_NEXT(block, entry);
			end_loan(member, block, may_read && !is_taken(block));
		}
	}
}
