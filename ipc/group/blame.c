/*
 * Who is to blame for a timeout. A rank that sleeps keeps saying so, to its peers and on its status
 * page. So a late rank that only waits for another is told from one that is stopped or hung.
 */
#include "ipc/group/group_private.h"
#include "shmbuf/base/process.h"

#include <stdio.h>
#include <string.h>

/* A rank that waits says so after every slice of its deadline, a tenth of a second at most. */
#define SILENCE_NS (300 * NS_PER_MS)

/* Guarded by fork_block(). */
static LIST_HEAD(, shmbuf_group) groups;

ON_FORK_CHILD(forget_groups)
{
	LIST_INIT(&groups);
}

void group_register(struct shmbuf_group *group)
{
	struct status_rank *exported = &group->record->rank;

	*exported =
		(struct status_rank){ .rank = group->rank, .size = group->size, .call = "join" };
	memcpy(exported->name, group->name, sizeof(exported->name));
	status_show(group->record, STATUS_RANK);
	fork_block();
	LIST_INSERT_HEAD(&groups, group, all);
	fork_unblock();
}

void group_unregister(struct shmbuf_group *group)
{
	fork_block();
	LIST_REMOVE(group, all);
	fork_unblock();
}

void group_show_wait(struct shmbuf_group *group, enum wait_cause cause, uint64_t ranks)
{
	struct status_rank *exported = &group->record->rank;

	if (!exported->awaited) {
		exported->since_ns = now_ns();
		if (group->call)
			snprintf(exported->call, sizeof(exported->call), "%s",
				 collectives[group->call->signature.collective].name);
	}
	exported->awaited = ranks;
	/* The ranks that a phase waits for may have posted it by the time that a peer looks. */
	group->control->awaited = cause == WAIT_FOR_SOCKETS ? ranks : 0;
	group->control->lacks_fds = cause == WAIT_FOR_FDS;
	group_stamp_wait(group);
}

void group_stamp_wait(struct shmbuf_group *group)
{
	struct shmbuf_group *other;
	int64_t now = now_ns();

	fork_block();
	LIST_FOREACH(other, &groups, all)
		if (other == group || other->last_caller == __builtin_thread_pointer())
			other->control->waited_ns = now;
	fork_unblock();
}

void group_hide_wait(struct shmbuf_group *group)
{
	group->record->rank.awaited = 0;
	group->control->waited_ns = 0;
	group->control->awaited = 0;
	group->control->lacks_fds = false;
}

/* Follows the waits of the `late` ranks. If all that it finds wait, gives the longest silent. */
static uint64_t find_stuck(const struct shmbuf_group *group, uint64_t late, bool *lacks_fds)
{
	uint64_t seen = late | RANK_BIT(group->rank), stuck = 0, quietest = 0;
	int64_t now = now_ns(), oldest_ns = INT64_MAX;

	for (uint64_t left = late; left;) {
		int rank = __builtin_ctzll(left);
		const struct control_block *control = group->members[rank].control;
		int64_t waited_ns = control ? control->waited_ns : 0;

		left &= left - 1;
		if (waited_ns < now - SILENCE_NS || !control) {
			stuck |= RANK_BIT(rank);
			continue;
		}
		if (control->lacks_fds) {
			*lacks_fds = true;
			waited_ns = 0;
		}
		if (waited_ns <= oldest_ns) {
			oldest_ns = waited_ns;
			quietest = RANK_BIT(rank);
		}
		left |= control->awaited & all_ranks(group) & ~seen;
		seen |= left;
	}
	return stuck ? stuck : quietest;
}

int group_time_out(struct shmbuf_group *group, double timeout, uint64_t late_ranks)
{
	char names[SENTENCE_BYTES / 2] = "";
	bool lacks_fds = false;
	uint64_t stuck = find_stuck(group, late_ranks, &lacks_fds);
	size_t length = 0;

	for (int rank = 0; rank < group->size && length < sizeof(names); rank++)
		if (stuck & RANK_BIT(rank))
			length += snprintf(names + length, sizeof(names) - length, "%s%s",
					   length ? ", " : "", format_rank(group, rank).text);
	error_record("rank %d of the group '%s' timed out after %g s, waiting for %s%s",
		     group->rank, group->name, timeout, names,
		     lacks_fds ? ": " FDS_IN_FLIGHT_CAUSE : "");
	return group_fail(group, -ETIMEDOUT, __builtin_ctzll(stuck));
}
