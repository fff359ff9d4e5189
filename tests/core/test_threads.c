#include "shmbuf/base/threads.h"
#include "tests/support/support.h"

#include <fenv.h>
#include <stdatomic.h>

#define TASKS 1000

static _Atomic unsigned runs[TASKS];

static void count_run(void *context, size_t index)
{
	(void)context;
	runs[index]++;
}

static void run_and_check(void *context)
{
	(void)context;
	for (int round = 0; round < 200; round++) {
		size_t count = random_below(TASKS);

		shmbuf_set_num_threads(1 + random_below(6));
		parallel_for(count, count_run, NULL);
		for (size_t index = 0; index < TASKS; index++)
			assert_int_equal(atomic_exchange(&runs[index], 0), index < count);
	}
}

TEST(each_task_runs_once_with_any_thread_count_and_in_a_forked_child)
{
	run_and_check(NULL);
	child_join(child_start(run_and_check, NULL));
}

static void run_nested(void *context, size_t index)
{
	(void)index;
	parallel_for(TASKS, count_run, context);
}

TEST(a_task_may_have_tasks)
{
	shmbuf_set_num_threads(4);
	parallel_for(10, run_nested, NULL);
	for (size_t index = 0; index < TASKS; index++)
		assert_int_equal(atomic_exchange(&runs[index], 0), 10);
}

static void add_a_little(void *sums, size_t index)
{
	volatile float one = 1, little = 0x1p-30F;

	((float *)sums)[index] = one + little;
}

TEST(tasks_round_to_nearest_whatever_the_caller_has_set)
{
	float sums[TASKS];

	fesetround(FE_UPWARD);
	parallel_for(TASKS, add_a_little, sums);
	assert_int_equal(fegetround(), FE_UPWARD);
	fesetround(FE_TONEAREST);
	for (size_t index = 0; index < TASKS; index++)
		assert_true(sums[index] == 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_task_runs_once_with_any_thread_count_and_in_a_forked_child),
		cmocka_unit_test(a_task_may_have_tasks),
		cmocka_unit_test(tasks_round_to_nearest_whatever_the_caller_has_set),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
