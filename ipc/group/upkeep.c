/*
 * What the progress thread does for a group between calls: it reads the sockets, unmaps the
 * segments that peers have dropped, and tells them of this process's. A call does all that itself.
 */
#include "ipc/group/group_private.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/memory/fence.h"

#define RETRY_NS (100 * NS_PER_MS)

/* Lets the next call of a running job send the records, with no switch of threads. */
#define DROP_DELAY_NS (10 * NS_PER_MS)

void group_announce_drops(struct shmbuf_group *group)
{
	/* Cleared first, so that a drop during this loop is not lost. */
	group->drops_due = false;
	group->generation = 0;
	FOR_EACH_PEER(rank, group) {
		struct member *member = &group->members[rank];
		int err = export_table_forget_dropped(&member->exports, member->socket);

		if (err && err != -EPIPE) {
			group->drops_due = true;
			progress_schedule(&group->drop_task, RETRY_NS);
		}
		group->generation += member->exports.generation;
	}
}

void member_sweep(struct member *member)
{
	import_table_sweep(&member->imports, imported_segment_free, NULL);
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
	for (uint32_t user = USER_NONE;
	     !atomic_compare_exchange_strong(&group->user, &user, USER_CALL); user = USER_NONE) {
		if (user == USER_CALL)
			return fail(EBUSY, "another thread is in a call of the group '%s'",
				    group->name);
		futex_wait(&group->user, USER_PROGRESS, RETRY_NS);
	}
	return 0;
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
	/* No later call gets as far as reading this peer's tensors. */
	if (member->hung_up || group->control->failed) {
		import_table_finish(&member->imports, imported_segment_free, NULL);
		progress_remove(task);
	}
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

/* A group makes no loans, and is a lender only to hear of drops. */
static void reclaim_nothing(struct lender *lender)
{
	(void)lender;
}

static uint64_t list_no_holders(struct lender *lender, const struct shmbuf_pool *pool, FILE *text)
{
	(void)lender, (void)pool, (void)text;
	return 0;
}

int group_start_upkeep(struct shmbuf_group *group)
{
	group->drop_task.run = run_drop_task;

	int err = progress_add(&group->drop_task, -1);

	if (err)
		return err;
	group->lender = (struct lender){ .reclaim = reclaim_nothing,
					 .segments_dropped = note_drops,
					 .list_holders = list_no_holders };
	lender_add(&group->lender);
	FOR_EACH_PEER(rank, group) {
		struct member *member = &group->members[rank];

		member->group = group;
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
	FOR_EACH_PEER(rank, group)
		progress_remove(&group->members[rank].socket_task);
}
