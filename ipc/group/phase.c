/* The barrier between two phases: post, wake the ranks that sleep, and then spin, yield or sleep.
 */
#include "ipc/group/group_private.h"
#include "shmbuf/base/futex.h"

#define FULL_SPIN_NS (100 * NS_PER_US)
#define FULL_SPIN_EVERY 16

/* For an awaited rank that is most likely ready to run on this very CPU. */
#define YIELDS 4

/* Sleeps double from this, and the sockets are polled between them. */
#define FIRST_SLEEP_NS (2 * NS_PER_MS)

static _Atomic uint32_t *phase_word(const struct shmbuf_group *group, int rank)
{
	return (_Atomic uint32_t *)&header_of(group, rank)->phase;
}

static bool has_posted(const struct shmbuf_group *group, int rank)
{
	/* Pairs with the release in post(), and covers the header, inline buffer, slot and tensor.
	 */
	return atomic_load_explicit(phase_word(group, rank), memory_order_acquire) == group->phase;
}

static bool spin_for(struct shmbuf_group *group, int rank)
{
	struct spin spin = spin_begin(&group->spins, FULL_SPIN_NS, FULL_SPIN_EVERY);

	while (!has_posted(group, rank))
		if (!spin_continue(&spin, 1))
			return false;
	spin_succeeded(&spin);
	return true;
}

/* The scheduler may put two ranks on one CPU even where there are enough for all. */
static bool wait_awake(struct shmbuf_group *group, int rank)
{
	if (!group->oversubscribed && group->members[rank].control->cpu != group->control->cpu)
		return spin_for(group, rank);
	for (int i = 0; i < YIELDS; i++) {
		sched_yield();
		if (has_posted(group, rank))
			return true;
	}
	return false;
}

static void sleep_on(struct shmbuf_group *group, int rank, int64_t ns)
{
	/* Pairs with the fence in post(): either the peer sees this, or this rank sees its phase.
	 */
	atomic_store(&group->control->sleeps_on, rank + 1);

	uint32_t seen = atomic_load(phase_word(group, rank));

	if (seen != group->phase)
		futex_wait(phase_word(group, rank), seen, ns);
	atomic_store_explicit(&group->control->sleeps_on, 0, memory_order_relaxed);
}

static bool any_has_left(const struct shmbuf_group *group)
{
	for (int rank = 0; rank < group->size; rank++) {
		const struct member *member = &group->members[rank];

		if (member->hung_up || member->control->failed || member->control->closed)
			return true;
	}
	return false;
}

static int sleep_for(struct shmbuf_group *group, int rank, struct deadline *deadline)
{
	for (int64_t length = FIRST_SLEEP_NS;; length = MIN(2 * length, NS_PER_S)) {
		int64_t slice = deadline_slice_ns(deadline);
		uint64_t late = 0;

		sleep_on(group, rank, MIN(length, slice));
		if (has_posted(group, rank))
			return 0;

		/*
		 * A rank may close as soon as all have posted, which is no failure. So the phases
		 * are read after the check for ranks that have left.
		 */
		int err = group_read_sockets(group, NULL, 0, 0);
		bool some_left = any_has_left(group);

		FOR_EACH_PEER(peer, group)
			late |= has_posted(group, peer) ? 0 : RANK_BIT(peer);
		if (err || !late)
			return err;
		if (some_left)
			return group_check_members(group);
		if (!slice)
			return group_time_out(group, deadline->timeout, late);
		group_show_wait(group, WAIT_FOR_PHASE, late);
		/* A call's first phase may last for hours, and has no view of a peer's tensor. */
		if (group->call && !group->call->in_progress) {
			group_forget_dropped(group);
			group_sweep(group);
		}
		err = check_interrupt();
		if (err)
			return err;
	}
}

static void post(struct shmbuf_group *group)
{
	int cpu = sched_getcpu();
	bool awaited = false;

	if (unlikely(group->control->cpu != cpu))
		group->control->cpu = cpu;
	group->phase++;
	/* The release pairs with has_posted(), and the fence with sleep_on(). */
	atomic_store_explicit(phase_word(group, group->rank), group->phase, memory_order_release);
	atomic_thread_fence(memory_order_seq_cst);
	FOR_EACH_PEER(rank, group)
		awaited |= group->members[rank].control->sleeps_on == (uint32_t)group->rank + 1;
	if (awaited)
		futex_wake_all(phase_word(group, group->rank));
}

int group_advance(struct shmbuf_group *group, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	bool stays_awake = true;

	/*
	 * A peer that has left the call may have changed its tensor while this rank was reading it,
	 * and then this rank's results must reach no one. Pairs with the fence in
	 * publish_failure().
	 */
	atomic_thread_fence(memory_order_acquire);
	FOR_EACH_PEER(rank, group)
		if (unlikely(group->members[rank].control->failed))
			return group_fail_as(group, rank);
	post(group);
	FOR_EACH_PEER(rank, group) {
		if (has_posted(group, rank))
			continue;
		stays_awake = stays_awake && wait_awake(group, rank);

		int err = stays_awake ? 0 : sleep_for(group, rank, &deadline);

		if (err)
			return err;
	}
	group_end_wait(group);
	return 0;
}
