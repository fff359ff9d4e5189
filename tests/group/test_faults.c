/*
 * One rank, the victim, is killed at each phase or system call of its life, or has each allocation
 * and system call fail in turn. Every call must be right or fail, nothing may leak, and a new group
 * of the same name must work.
 */
#include "ipc/group/group_private.h"
#include "tests/faults/faults_support.h"
#include "tests/faults/injection.h"
#include "tests/group/trials.h"

#include <signal.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#define RANKS 3
#define F32 SHMBUF_FLOAT32
#define STALE "no error has been recorded"

/* One for each route. After the fourth, the ranks drop their segments. */
static const struct planned_call {
	enum collective collective;
	enum shmbuf_dtype dtype;
	int64_t count;
	enum memory memory;
	const char *codec;
} script[] = {
	{ COLLECTIVE_ALL_REDUCE, F32, 100, STRIDED },
	{ COLLECTIVE_ALL_REDUCE, F32, 9000, PRIVATE },
	{ COLLECTIVE_ALL_REDUCE, F32, 9000, IN_POOL },
	{ COLLECTIVE_ALL_REDUCE, SHMBUF_INT32, 9000, IN_POOL },
	{ COLLECTIVE_ALL_REDUCE, F32, 9000, PRIVATE, "int8" },
	{ COLLECTIVE_BROADCAST, F32, 9000, PRIVATE },
	{ COLLECTIVE_BROADCAST, F32, 9000, IN_POOL },
};

static const struct trial trials[] = {
	{ TRIAL_SEND, 0, 100, PRIVATE },
	{ TRIAL_ALL_TO_ALL, 0, 100, STRIDED },
	{ TRIAL_REDUCE_SCATTER, 0, 9000, PRIVATE, .is_async = true },
	{ TRIAL_ALL_REDUCE_MESSAGE, 0, 100, PRIVATE },
	{ TRIAL_SEND, 1, 9000, STRIDED, .is_async = true },
};

static int victim_rank;
static bool injects;

/* The victim dies when this comes to 0. It counts down before and after each phase. */
static long kill_countdown;

int __real_group_advance(struct shmbuf_group *group, double timeout);
int __wrap_group_advance(struct shmbuf_group *group, double timeout)
{
	if (--kill_countdown == 0)
		raise(SIGKILL);

	int err = __real_group_advance(group, timeout);

	if (--kill_countdown == 0)
		raise(SIGKILL);
	return err;
}

static void arm(void)
{
	error_record(STALE);
	injection.armed = injects && my_rank == victim_rank;
}

/* The victim is told of its own shortage, and the others that the victim is the cause. */
static bool succeeded(int err, bool joining)
{
	const char *text = shmbuf_last_error();
	bool expected;

	injection.armed = false;
	if (!err)
		return true;
	if (joining && err == -EOWNERDEAD)
		expected = true; /* possibly because of a rank that left the group before */
	else if (my_rank == victim_rank)
		expected = injection.failed && err != -EINVAL && err != -EOWNERDEAD &&
			   err != -ETIMEDOUT && err != -EPIPE && err != -EACCES;
	else if (err == -EINVAL)
		expected = injects && strstr(text, "cannot make this call");
	else
		expected = err == -EOWNERDEAD && shmbuf_last_lost_rank().rank == victim_rank;
	if (!expected || strstr(text, STALE))
		fail_msg("after a failed %s(), rank %d got %d: %s",
			 injection.failed ? injection.failed : "nothing", my_rank, err, text);
	return false;
}

#define ATTEMPT(call, joining) (arm(), succeeded((call), (joining)))

static bool make_call(struct shmbuf_group *group, int number)
{
	const struct planned_call *plan = &script[number];
	struct shmbuf_reduce_options options = { .codec = plan->codec, .key = "key" };
	struct shmbuf_tensor tensor =
		input_of(my_rank, number, plan->dtype, plan->count, plan->memory);
	bool reduces = plan->collective == COLLECTIVE_ALL_REDUCE;
	bool good = ATTEMPT(reduces ? shmbuf_group_all_reduce(group, &tensor, &options, PATIENCE)
				    : shmbuf_group_broadcast(group, &tensor, 1, NULL, PATIENCE),
			    false);

	if (good)
		assert_holds(&tensor,
			     reduces ? reduction_of(number, plan->dtype, plan->count, &options)
				     : input_of(1, number, plan->dtype, plan->count, PRIVATE));
	/* A peer that still reads this must not take it for the call's input. */
	if (plan->memory == IN_POOL)
		memset(tensor.data, 0x55, shmbuf_tensor_nbytes(&tensor));
	shmbuf_tensor_release(&tensor);
	if (number == 3)
		shmbuf_pool_trim(NULL);
	return good;
}

static bool make_trial(struct shmbuf_group *group, struct trial trial)
{
	trial_prepare(&trial, SHMBUF_CPU);

	bool good = ATTEMPT(trial_run(&trial, group, PATIENCE), false);

	trial_finish(&trial, good);
	return good;
}

/* Join, make the calls, and close. Returns whether all of that succeeded. */
static bool live_once(void)
{
	struct shmbuf_group *group;
	bool good = ATTEMPT(shmbuf_group_join(group_name, my_rank, RANKS, PATIENCE, &group), true);

	if (!good)
		return false;
	for (int number = 0; good && number < (int)ARRAY_SIZE(script); number++)
		good = make_call(group, number);
	for (size_t i = 0; good && i < ARRAY_SIZE(trials); i++)
		good = make_trial(group, trials[i]);
	good = good && ATTEMPT(shmbuf_group_barrier(group, PATIENCE), false);
	shmbuf_group_close(group);
	return good;
}

static void live_for_ever(void)
{
	for (struct holdings before = holdings_count();; assert_holdings(before))
		live_once();
}

static void live_until_it_works(void)
{
	for (int tries = 0; !live_once(); tries++)
		assert_true(tries < 100);
}

static pid_t survivors[RANKS];

static void start_survivors(int victim)
{
	new_group_name();
	victim_rank = victim;
	for (int rank = 0; rank < RANKS; rank++)
		survivors[rank] = rank == victim ? 0 : start_rank(rank, RANKS, live_for_ever);
}

/* child_kill() also finds out if one has aborted. */
static void stop_survivors(void)
{
	for (int rank = 0; rank < RANKS; rank++)
		if (survivors[rank])
			child_kill(survivors[rank]);
}

static long kill_at;

static void die_at_a_phase(void)
{
	kill_countdown = kill_at;
	live_until_it_works();
}

/* Returns false if the victim came to its end first. */
static bool kill_at_phase(void)
{
	pid_t victim = start_rank(victim_rank, RANKS, die_at_a_phase);
	int status;

	assert_int_equal(waitpid(victim, &status, 0), victim);
	assert_true(!status || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
	return status;
}

static void be_traced(void)
{
	assert_int_equal(ptrace(PTRACE_TRACEME, 0, NULL, NULL), 0);
	raise(SIGSTOP);
	live_until_it_works();
}

static bool kill_at_system_call(void)
{
	pid_t victim = start_rank(victim_rank, RANKS, be_traced);
	int status;

	for (long stops = 0;; stops++) {
		assert_int_equal(waitpid(victim, &status, 0), victim);
		if (!WIFSTOPPED(status)) {
			assert_int_equal(status, 0);
			return false;
		}
		/* It stops on the way in and on the way out. */
		if (stops == 2 * kill_at)
			break;
		assert_int_equal(ptrace(PTRACE_SYSCALL, victim, NULL, NULL), 0);
	}
	child_kill(victim);
	return true;
}

/* Rank 0 forms the group, and rank 1 is the root of the broadcasts. */
static void kill_at_each(bool (*kill_victim)(void), long stride)
{
	long kills = 0;

	for (int victim = 0; victim < effort(2, RANKS); victim++) {
		start_survivors(victim);
		for (kill_at = 1 + (long)random_below(stride); kill_victim(); kill_at += stride) {
			child_join(start_rank(victim, RANKS, live_until_it_works));
			kills++;
		}
		stop_survivors();
	}
	print_message("%ld kills\n", kills);
	assert_true(kills >= 4);
}

TEST(a_rank_may_die_before_or_after_any_phase)
{
	kill_at_each(kill_at_phase, effort(5, 1));
}

TEST(a_rank_may_die_at_any_system_call)
{
	pid_t probe = fork();
	int status;

	if (!probe)
		_exit(ptrace(PTRACE_TRACEME, 0, NULL, NULL) != 0);
	assert_int_equal(waitpid(probe, &status, 0), probe);
	if (status)
		skip();
	kill_at_each(kill_at_system_call, effort(29, 1));
}

/* This process is the victim, so that ASan looks for its leaks at exit. */
static long fail_each_call(int victim, bool lasting, long stride)
{
	long failures = 0;

	start_survivors(victim);
	my_rank = victim;

	struct holdings before = holdings_count();

	for (long nth = 1 + (long)random_below(stride);; nth += stride, failures++) {
		injection = (struct injection){ .countdown = nth, .lasting = lasting };

		bool good = live_once();

		assert_holdings(before);
		assert_int_equal(stats_of(NULL).live, 0);
		if (good && !injection.failed)
			break;
	}
	stop_survivors();
	return failures;
}

TEST(any_allocation_or_system_call_may_fail)
{
	long failures = 0;

	injects = true;
	for (int victim = 0; victim < 2; victim++)
		for (int lasting = 0; lasting < effort(1, 2); lasting++)
			failures += fail_each_call(victim, lasting, effort(3, 1));
	print_message("%ld failures\n", failures);
	assert_true(failures >= 20);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_rank_may_die_before_or_after_any_phase),
		cmocka_unit_test(a_rank_may_die_at_any_system_call),
		cmocka_unit_test(any_allocation_or_system_call_may_fail),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
