/* A group's lifetime, and how it fails: one rank publishes the cause, and the others repeat it. */
#include "ipc/group/group_private.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/memory/fence.h"
#include "shmbuf/memory/lender.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Thread_local struct shmbuf_lost_rank last_lost_rank;

struct shmbuf_lost_rank shmbuf_last_lost_rank(void)
{
	return last_lost_rank;
}

void set_last_lost_rank(struct shmbuf_lost_rank lost)
{
	last_lost_rank = lost;
}

/* It has a pool to itself, so that it starts zeroed, and is not reused while a peer maps it. */
static int make_control_block(struct shmbuf_group *group)
{
	char label[sizeof(group->name) + 8];
	struct shmbuf_pool *pool;

	snprintf(label, sizeof(label), "group %s", group->name);

	int err = shmbuf_pool_create(&(struct shmbuf_pool_options){ .label = label }, &pool);

	if (err)
		return err;
	err = shmbuf_pool_alloc(pool, sizeof(struct control_block), &group->control_buffer);
	shmbuf_pool_destroy(pool);
	if (err)
		return err;

	struct member *self = &group->members[group->rank];

	self->identity = (struct identity){ GROUP_VERSION, group->rank, group->size, getpid() };
	/* That fails only where there are more CPUs than the set holds. */
	if (sched_getaffinity(0, sizeof(cpu_set_t), &self->identity.cpus))
		memset(&self->identity.cpus, 0xff, sizeof(cpu_set_t));
	self->control = group->control = shmbuf_buffer_data(group->control_buffer);
	group->control->identity = self->identity;
	return 0;
}

int group_new(const char *name, int rank, int size, struct shmbuf_group **out)
{
	struct shmbuf_group *group = calloc(1, sizeof(*group) + size * sizeof(group->members[0]));

	if (!group)
		return fail_alloc();
	group->rank = rank;
	group->size = size;
	group->fork_stamp = fork_stamp();
	group->user = USER_CALL;
	group->last_caller = __builtin_thread_pointer();
	snprintf(group->name, sizeof(group->name), "%s", name);
	for (int i = 0; i < size; i++)
		group->members[i].socket = -1;
	group->views = calloc(2 * size, sizeof(*group->views));
	group->held = calloc(MOST_HELD(size), sizeof(*group->held));
	group->record = status_claim();
	group->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
	TAILQ_INIT(&group->queued);
	TAILQ_INIT(&group->receives);
	TAILQ_INIT(&group->arrivals);

	int err = group->views && group->held && group->record ? make_control_block(group)
							       : fail_alloc();

	if (err) {
		status_free(group->record);
		free(group->held);
		free(group->views);
		free(group);
		return err;
	}
	group_register(group);
	*out = group;
	return 0;
}

void shmbuf_group_shutdown(struct shmbuf_group *group)
{
	if (!group || is_inherited(group->fork_stamp))
		return;
	group->control->closed = true;
	eventcount_signal(&group->control->doorbell);
}

void shmbuf_group_close(struct shmbuf_group *group)
{
	if (!group || is_inherited(group->fork_stamp))
		return;
	shmbuf_group_shutdown(group);
	group_stop_thread(group);
	group_stop_upkeep(group);
	group_finish_transfers(group);
	group_unregister(group);
	status_free(group->record);
	FOR_EACH_PEER(rank, group)
		member_finish(&group->members[rank]);
	residuals_clear(&group->residuals);
	/* Peers may still be reading it, so its pages must outlive its pool. */
	if (group->control_buffer) {
		block_begin_loan(group->control_buffer);
		block_end_loan(group->control_buffer, true);
	}
	shmbuf_buffer_unref(group->control_buffer);
	free(group->held);
	free(group->views);
	free(group);
	fence_collect();
}

int shmbuf_group_rank(const struct shmbuf_group *group)
{
	return group->rank;
}

int shmbuf_group_size(const struct shmbuf_group *group)
{
	return group->size;
}

/* Rank 0 knows of a rank before its hello has reached the others. 0 if no one knows. */
static pid_t pid_of(const struct shmbuf_group *group, int rank)
{
	const struct control_block *first = group->members[0].control;
	pid_t pid = group->members[rank].identity.pid;

	return pid || !first ? pid : first->pids[rank];
}

struct rank_text format_rank(const struct shmbuf_group *group, int rank)
{
	struct rank_text out;
	int pid = pid_of(group, rank);

	snprintf(out.text, sizeof(out.text), pid ? "rank %d (pid %d)" : "rank %d", rank, pid);
	return out;
}

static int publish_failure(struct shmbuf_group *group, int err, int rank, pid_t pid)
{
	struct control_block *control = group->control;

	last_lost_rank = (struct shmbuf_lost_rank){ rank, pid };
	group_lock(group);
	if (control->failed) {
		group_unlock(group);
		return err;
	}
	control->failure.rank = rank;
	control->failure.pid = pid;
	snprintf(control->failure.sentence, SENTENCE_BYTES, "%s", shmbuf_last_error());
	control->failed = -err;
	group_unlock(group);
	/*
	 * The caller may now change the tensor that peers are reading. Pairs with the first fence
	 * in group_advance(): a peer that has read such a change also sees `failed`.
	 */
	atomic_thread_fence(memory_order_seq_cst);
	group->record->rank.lost_rank = rank;
	group->record->rank.failed = true;
	group_end_wait(group);
	return err;
}

int group_fail(struct shmbuf_group *group, int err, int lost_rank)
{
	return publish_failure(group, err, lost_rank, pid_of(group, lost_rank));
}

void group_give_up(struct shmbuf_group *group, int err)
{
	char own_sentence[SENTENCE_BYTES];

	if (group->control->failed)
		return;
	snprintf(own_sentence, sizeof(own_sentence), "%s", shmbuf_last_error());
	error_prefix("%s of the group '%s' gave up", format_rank(group, group->rank).text,
		     group->name);
	group_fail(group, err == -ETIMEDOUT ? err : -EOWNERDEAD, group->rank);
	error_record("%s", own_sentence);
}

int group_fail_as(struct shmbuf_group *group, int rank)
{
	const struct control_block *control = group->members[rank].control;
	uint32_t code = control->failed;
	struct failure failure = *(const volatile struct failure *)&control->failure;

	if (code != ETIMEDOUT && code != EINVAL && code != EPROTO)
		code = EOWNERDEAD;
	error_record("%.*s", SENTENCE_BYTES - 1, failure.sentence);
	return publish_failure(group, -(int)code, failure.rank, failure.pid);
}

int group_reject(struct shmbuf_group *group, int rank, const char *what)
{
	error_record("%s of the group '%s' is broken: %s", format_rank(group, rank).text,
		     group->name, what);
	return group_fail(group, -EOWNERDEAD, rank);
}

int group_check_open(struct shmbuf_group *group)
{
	if (unlikely(is_inherited(group->fork_stamp)))
		return fail(EBADF,
			    "the group '%s' belongs to the parent process; join one after the fork",
			    group->name);
	if (unlikely(group->control->closed))
		return fail(EBADF, "the group '%s' is closed", group->name);
	return unlikely(group->control->failed) ? group_fail_as(group, group->rank) : 0;
}

int group_check_member(struct shmbuf_group *group, int rank)
{
	const struct member *member = &group->members[rank];

	/* Why a rank left before its hello came here, only rank 0 can tell, and will. */
	if (!member->control)
		return 0;

	bool has_left = member->hung_up || member->control->closed;

	if (member->control->failed)
		return group_fail_as(group, rank);
	if (!has_left)
		return 0;
	error_record(member->control->closed ? "%s has closed the group '%s'"
					     : "%s of the group '%s' died",
		     format_rank(group, rank).text, group->name);
	return group_fail(group, -EOWNERDEAD, rank);
}

/* A rank that failed and then left is not the cause, so failures are looked for first. */
int group_check_members(struct shmbuf_group *group)
{
	int err = group_check_open(group);

	FOR_EACH_PEER(rank, group)
		if (!err && group->members[rank].control && group->members[rank].control->failed)
			err = group_fail_as(group, rank);
	FOR_EACH_PEER(rank, group)
		if (!err)
			err = group_check_member(group, rank);
	return err;
}
