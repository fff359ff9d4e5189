/* Taking a step: post it, wake those who sleep on it, and then spin, yield and sleep. */
#include "ipc/group/group_private.h"
#include "shmbuf/base/futex.h"

/*
 * A spin that fails is halved next time, since the peer is slow or needs this very core. Now and
 * then a full one, which outlasts a wake-up, finds out whether the peer has become quick again.
 */
#define LONGEST_SPIN_NS (100 * NS_PER_US)
#define FULL_SPIN_EVERY 16
#define TRIES_PER_CLOCK 64

/* For an awaited rank that is most likely ready to run on this very CPU. */
#define CROWDED_YIELDS 4

/* Sleeps double from this, and the sockets are looked at between them. */
#define FIRST_SLEEP_NS (2 * NS_PER_MS)

static _Atomic uint32_t *step_word(const struct shmbuf_group *group, int rank)
{
	return (_Atomic uint32_t *)&note_of(group, rank)->step;
}

static bool has_posted(const struct shmbuf_group *group, int rank)
{
	return atomic_load_explicit(step_word(group, rank), memory_order_acquire) == group->step;
}

static uint64_t late_ranks(const struct shmbuf_group *group)
{
	uint64_t late = 0;

	FOR_EACH_PEER(rank, group)
		late |= has_posted(group, rank) ? 0 : RANK_BIT(rank);
	return late;
}

static bool spin_for(struct shmbuf_group *group, int rank)
{
	int64_t length = group->spins++ % FULL_SPIN_EVERY ? group->spin_ns : LONGEST_SPIN_NS;

	for (int64_t end = 0, now = 0; !end || now < end; end = end ? end : now + length) {
		for (int i = 0; i < TRIES_PER_CLOCK; i++) {
			if (has_posted(group, rank)) {
				group->spin_ns = LONGEST_SPIN_NS;
				return true;
			}
			cpu_relax();
		}
		now = now_ns();
	}
	group->spin_ns /= 2;
	return false;
}

static bool yield_to(const struct shmbuf_group *group, int rank)
{
	for (int i = 0; i < CROWDED_YIELDS; i++) {
		sched_yield();
		if (has_posted(group, rank))
			return true;
	}
	return false;
}

/* The scheduler may put two ranks on one CPU even where there are enough for all. */
static bool wait_awake(struct shmbuf_group *group, int rank)
{
	if (group->crowded || group->members[rank].board->cpu == group->board->cpu)
		return yield_to(group, rank);
	return spin_for(group, rank);
}

static void sleep_on(struct shmbuf_group *group, int rank, int64_t ns)
{
	/* Pairs with the fence in group_step(): either the peer sees this, or we see its step. */
	atomic_store(&group->board->sleeps_on, rank + 1);

	uint32_t seen = atomic_load(step_word(group, rank));

	if (seen != group->step)
		futex_wait(step_word(group, rank), seen, ns);
	atomic_store_explicit(&group->board->sleeps_on, 0, memory_order_relaxed);
}

static bool any_has_left(const struct shmbuf_group *group)
{
	for (int rank = 0; rank < group->size; rank++) {
		const struct member *member = &group->members[rank];

		if (member->gone || member->board->failed || member->board->closed)
			return true;
	}
	return false;
}

/* A rank may leave as soon as all have posted, so who is late is asked after who has left. */
static int sleep_for(struct shmbuf_group *group, int rank, struct deadline *deadline)
{
	for (int64_t length = FIRST_SLEEP_NS;; length = MIN(2 * length, NS_PER_S)) {
		int64_t slice = deadline_slice_ns(deadline);

		sleep_on(group, rank, MIN(length, slice));
		if (has_posted(group, rank))
			return 0;

		int err = group_read_sockets(group, NULL, 0, 0);
		bool some_left = any_has_left(group);
		uint64_t late = late_ranks(group);

		if (err || !late)
			return err;
		if (some_left)
			return group_check_members(group);
		if (!slice)
			return group_time_out(group, deadline->timeout, late);
		if ((err = check_interrupt()))
			return err;
	}
}

int group_step(struct shmbuf_group *group, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	bool awaited = false;
	int err, cpu = sched_getcpu();

	/*
	 * Others take a posted step for work well done, which it is not if a peer left the call
	 * while this rank was using its tensor. Pairs with the fence in publish_failure().
	 */
	atomic_thread_fence(memory_order_acquire);
	FOR_EACH_PEER(rank, group)
		if (unlikely(group->members[rank].board->failed))
			return group_fail_as(group, rank);
	if (unlikely(group->board->cpu != cpu))
		group->board->cpu = cpu;
	group->step++;
	atomic_store_explicit(step_word(group, group->rank), group->step, memory_order_release);
	atomic_thread_fence(memory_order_seq_cst);
	FOR_EACH_PEER(rank, group)
		awaited |= group->members[rank].board->sleeps_on == (uint32_t)group->rank + 1;
	if (awaited)
		futex_wake_all(step_word(group, group->rank));

	bool patient = true;

	FOR_EACH_PEER(rank, group) {
		if (has_posted(group, rank) || (patient && (patient = wait_awake(group, rank))))
			continue;
		if ((err = sleep_for(group, rank, &deadline)))
			return err;
	}
	return 0;
}
