/* Ranks are killed, stopped and replaced at random moments. Whatever succeeds must be right. */
#include "shmbuf/base/deadline.h"
#include "tests/faults/faults_support.h"
#include "tests/group/trials.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define RANKS 4
#define F32 SHMBUF_FLOAT32

/* Some stops outlast this, and some do not. */
#define TIMEOUT 0.06
#define LONGEST_STOP_US 120000

static _Atomic long *calls_done;

static bool succeeded(int err)
{
	if (err && err != -EOWNERDEAD && err != -ETIMEDOUT)
		fail_msg("rank %d got %s: %s", my_rank, strerror(-err), shmbuf_last_error());
	return !err;
}

static bool make_trial(struct shmbuf_group *group, int number, int64_t count)
{
	struct trial trial = { number / 2 % TRIAL_KINDS, number, count / 2, number / 2 % 2,
			       .is_async = number % 5 == 0 };

	trial_prepare(&trial, SHMBUF_CPU);

	bool good = succeeded(trial_run(&trial, group, TIMEOUT));

	trial_finish(&trial, good);
	return good;
}

static bool make_call(struct shmbuf_group *group, int number)
{
	static const int64_t counts[] = { 100, 20000, 150000 };
	int64_t count = counts[number % 3];
	struct shmbuf_reduce_options options = { .codec = number % 7 == 6 ? "lossless" : NULL };
	struct shmbuf_tensor tensor = input_of(my_rank, number, F32, count, number % 2);
	int root = number % 5 == 4 ? number % RANKS : -1;
	bool good =
		succeeded(root < 0 ? shmbuf_group_all_reduce(group, &tensor, &options, TIMEOUT)
				   : shmbuf_group_broadcast(group, &tensor, root, NULL, TIMEOUT));

	if (good)
		assert_holds(&tensor, root < 0 ? reduction_of(number, F32, count, NULL)
					       : input_of(root, number, F32, count, PRIVATE));
	calls_done[my_rank] += good;
	shmbuf_tensor_release(&tensor);
	if (number % 11 == 10)
		shmbuf_pool_trim(NULL);
	return good && (number % 2 || make_trial(group, number, count));
}

static void work_for_ever(void)
{
	for (int fds = 0;;) {
		struct shmbuf_group *group;

		if (!succeeded(shmbuf_group_join(group_name, my_rank, RANKS, 10 * TIMEOUT, &group)))
			continue;
		for (int number = 0; make_call(group, number); number++)
			;
		shmbuf_group_close(group);
		shmbuf_pool_trim(NULL);
		assert_int_equal(count_mappings("shmbuf-segment"), 0);
		fds = fds ? fds : count_open_fds();
		assert_int_equal(count_open_fds(), fds);
	}
}

static void await_progress(const pid_t *ranks)
{
	int64_t end = now_ns() + (int64_t)PATIENCE * NS_PER_S;

	for (int rank = 0; rank < RANKS; rank++) {
		for (long before = calls_done[rank]; calls_done[rank] < before + 2; usleep(500)) {
			assert_int_equal(waitpid(ranks[random_below(RANKS)], NULL, WNOHANG), 0);
			assert_true(now_ns() < end);
		}
	}
}

static void storm(int faults)
{
	pid_t ranks[RANKS];

	new_group_name();
	calls_done = shared_memory(RANKS * sizeof(*calls_done));
	for (int rank = 0; rank < RANKS; rank++)
		ranks[rank] = start_rank(rank, RANKS, work_for_ever);
	while (faults--) {
		int rank = (int)random_below(RANKS);

		/* Otherwise the fault comes while the group is still forming again. */
		if (random_below(2))
			await_progress(ranks);
		usleep(random_below(random_below(2) ? 2000 : 30000));
		if (random_below(5)) {
			child_kill(ranks[rank]);
			ranks[rank] = start_rank(rank, RANKS, work_for_ever);
		} else {
			kill(ranks[rank], SIGSTOP);
			usleep(random_below(LONGEST_STOP_US));
			kill(ranks[rank], SIGCONT);
		}
	}
	await_progress(ranks);
	for (int rank = 0; rank < RANKS; rank++)
		child_kill(ranks[rank]);
}

TEST(a_group_comes_back_from_a_short_storm)
{
	storm(30);
}

TEST(a_group_comes_back_from_a_long_storm)
{
	if (effort(1, 0))
		skip();
	storm(1500);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_group_comes_back_from_a_short_storm),
		cmocka_unit_test(a_group_comes_back_from_a_long_storm),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
