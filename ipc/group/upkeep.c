/*
 * What the progress thread does for a group between calls: it reads the sockets, unmaps the
 * segments that peers have dropped, and tells them of this process's. A call does all that itself.
 * It also takes back the blocks of tensors that have been received.
 */
#include "ipc/group/group_private.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/memory/fence.h"

#define RETRY_NS (100 * NS_PER_MS)

/* Lets the next call of a running job send the records, with no switch of threads. */
#define DROP_DELAY_NS (10 * NS_PER_MS)

/* A receive rings no doorbell, so the sender polls while any block is out. */
#define RECLAIM_NS (250 * NS_PER_MS)

void group_announce_drops(struct shmbuf_group *group)
{
	/* Cleared first, so that a drop during this loop is not lost. */
	group->drops_due = false;
	group->generation = 0;
	group_lock(group);
	FOR_EACH_PEER(rank, group) {
		struct member *member = &group->members[rank];
		int err = export_table_forget_dropped(&member->exports, member->socket);

		if (err && err != -EPIPE) {
			group->drops_due = true;
			progress_schedule(&group->drop_task, RETRY_NS);
		}
		group->generation += member->exports.generation;
	}
	group_unlock(group);
}

void member_sweep(struct member *member)
{
	group_lock(member->group);
	if (!member->readers)
		import_table_sweep(&member->imports, imported_segment_free, NULL);
	group_unlock(member->group);
	if (!on_progress_thread())
		fence_collect();
}

/* Pairs with the releases in group_leave() and leave(). */
static bool try_enter(struct shmbuf_group *group)
{
	return atomic_compare_exchange_strong(&group->user, &(uint32_t){ USER_NONE },
					      USER_PROGRESS);
}

static void leave(struct shmbuf_group *group)
{
	group->user = USER_NONE;
	futex_wake_all(&group->user);
}

/* Pairs with the same releases. */
int group_enter(struct shmbuf_group *group)
{
	bool is_work = group->runner == __builtin_thread_pointer();
	int err = unlikely(group->unfinished) && !is_work ? group_await_work(group) : 0;

	if (unlikely(err))
		return err;
	for (uint32_t user = USER_NONE;
	     !atomic_compare_exchange_strong(&group->user, &user, USER_CALL); user = USER_NONE) {
		/* Work waits for a blocking call, but not for itself from a signal handler. */
		if (user == USER_CALL && (!is_work || group->work_is_in_call))
			return fail(EBUSY, "another thread is in a call of the group '%s'",
				    group->name);
		/* A call that leaves wakes no one. */
		futex_wait(&group->user, user, user == USER_CALL ? NS_PER_MS : RETRY_NS);
	}
	if (unlikely(is_work))
		group->work_is_in_call = true;
	return 0;
}

/* No later collective call gets as far as reading this peer's tensors, but a receive may. */
static void unmap_all(struct member *member)
{
	struct shmbuf_group *group = member->group;

	group_lock(group);

	bool needed = member->readers || (!group->control->failed && member_has_tensors(member));

	if (!needed)
		import_table_finish(&member->imports, imported_segment_free, NULL);
	group_unlock(group);
	if (needed)
		progress_back_off(&member->socket_task, RECLAIM_NS);
	else
		progress_remove(&member->socket_task);
}

static void run_socket_task(struct progress_task *task)
{
	struct member *member = container_of(task, struct member, socket_task);
	struct shmbuf_group *group = member->group;

	if (!try_enter(group)) {
		if (poll(&(struct pollfd){ member->socket, POLLIN }, 1, 0))
			progress_back_off(task, RETRY_NS);
		return;
	}
	if (group_read_socket(group, (int)(member - group->members)))
		progress_back_off(task, RETRY_NS);
	member_sweep(member);
	if (member->hung_up || group->control->failed)
		unmap_all(member);
	leave(group);
}

static void run_drop_task(struct progress_task *task)
{
	struct shmbuf_group *group = container_of(task, struct shmbuf_group, drop_task);

	if (!group->drops_due)
		return;
	if (!try_enter(group)) {
		progress_schedule(task, RETRY_NS);
		return;
	}
	group_announce_drops(group);
	leave(group);
}

static void note_drops(struct lender *lender)
{
	struct shmbuf_group *group = container_of(lender, struct shmbuf_group, lender);

	group->drops_due = true;
	progress_schedule(&group->drop_task, DROP_DELAY_NS);
}

void group_schedule_reclaim(struct shmbuf_group *group)
{
	if (!group->reclaim_scheduled)
		progress_schedule(&group->reclaim_task, RECLAIM_NS);
	group->reclaim_scheduled = true;
}

static void run_reclaim_task(struct progress_task *task)
{
	struct shmbuf_group *group = container_of(task, struct shmbuf_group, reclaim_task);

	group_lock(group);
	group->reclaim_scheduled = false;
	if (group_reclaim(group))
		group_schedule_reclaim(group);
	group_unlock(group);
}

static void reclaim(struct lender *lender)
{
	group_reclaim(container_of(lender, struct shmbuf_group, lender));
}

static uint64_t list_holders(struct lender *lender, const struct shmbuf_pool *pool, FILE *text)
{
	struct shmbuf_group *group = container_of(lender, struct shmbuf_group, lender);
	uint64_t own_bytes = 0;

	group_lock(group);
	for (int rank = 0; rank < group->size; rank++) {
		struct sent_block *block;
		uint64_t bytes = 0;

		TAILQ_FOREACH(block, &group->members[rank].sent_blocks, entry)
			bytes +=
				shmbuf_buffer_pool(block->buffer) == pool ? block->buffer->size : 0;
		if (bytes)
			fprintf(text, ", %s sent to %s of the group '%s'", format_size(bytes).text,
				format_rank(group, rank).text, group->name);
		own_bytes += rank == group->rank ? bytes : 0;
	}
	group_unlock(group);
	return own_bytes;
}

int group_start_upkeep(struct shmbuf_group *group)
{
	group->drop_task.run = run_drop_task;
	group->reclaim_task.run = run_reclaim_task;
	for (int rank = 0; rank < group->size; rank++) {
		group->members[rank].group = group;
		TAILQ_INIT(&group->members[rank].sent_blocks);
	}

	int err = progress_add(&group->drop_task, -1);

	if (err)
		return err;
	group->lender = (struct lender){ .reclaim = reclaim,
					 .segments_dropped = note_drops,
					 .list_holders = list_holders };
	lender_add(&group->lender);
	err = progress_add(&group->reclaim_task, -1);
	if (err)
		return err;
	FOR_EACH_PEER(rank, group) {
		struct member *member = &group->members[rank];

		member->socket_task.run = run_socket_task;
		err = progress_add(&member->socket_task, member->socket);
		if (err)
			return err;
	}
	return 0;
}

void group_stop_upkeep(struct shmbuf_group *group)
{
	if (!group->lender.reclaim)
		return;
	lender_remove(&group->lender);
	progress_remove(&group->drop_task);
	progress_remove(&group->reclaim_task);
	FOR_EACH_PEER(rank, group)
		progress_remove(&group->members[rank].socket_task);
}
