/* What a queue's memory costs, when it goes back, and waiting for it at the budget. */
#include "tests/faults/faults_support.h"
#include "tests/queue/queue_support.h"

#include "ipc/queue/queue_private.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define MIB_WORDS ((int64_t)MIB / 8)

/* The header, the chunks' states, and the dummy node's slab. */
#define EMPTY_SIZE (48 * (uint64_t)getpagesize())

static struct shmbuf_queue *queue_with(uint64_t budget, uint64_t cache_limit)
{
	return new_queue((struct shmbuf_queue_options){ 0, budget, cache_limit });
}

/* So that a test need not wait for ten. */
static struct shmbuf_queue *queue_that_ages_in_a_second(void)
{
	struct shmbuf_queue *queue = queue_with(0, 0);

	assert_int_equal(queue->arena->header->idle_seconds, 9);
	queue->arena->header->idle_seconds = 1;
	return queue;
}

static void pause_for_ever(void *unused)
{
	(void)unused;
	for (;;)
		pause();
}

static void take_and_stop(void *queue)
{
	static struct shmbuf_message message;

	assert_ok(shmbuf_queue_get(queue, &message, PATIENCE));
	raise(SIGSTOP);
	shmbuf_message_release(&message);
}

static pid_t start_holder(struct shmbuf_queue *queue)
{
	pid_t child = child_start(take_and_stop, queue);

	assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
	return child;
}

TEST(backlogs_of_small_items_stay_within_the_budget_as_the_kernel_counts)
{
	struct shmbuf_queue *queue = queue_with(2 * MIB, 64 * KIB);

	for (int64_t words = 1; words <= 1024; words *= 4) {
		int64_t count = 0;
		int err;

		while (!(err = put_item(queue, count, words, PATIENCE)))
			count++;
		assert_fails(err, ENOMEM, "its budget is 2");
		assert_in_range(resident_bytes(queue), 2 * MIB - 2 * EMPTY_SIZE, 2 * MIB);
		assert_int_equal(info_of(queue).memory, resident_bytes(queue));
		for (int64_t i = 0; i < count; i++)
			assert_int_equal(take_item(queue, 0), i);
	}
	await_resident(queue, EMPTY_SIZE + 64 * KIB);
	audit(queue);
	shmbuf_queue_close(queue);
}

static void burst(struct shmbuf_queue *queue)
{
	for (int i = 0; i < 2000; i++)
		assert_ok(put_item(queue, i, i < 8 ? MIB_WORDS : 100, 0));
	for (int i = 0; i < 2000; i++)
		assert_int_equal(take_item(queue, 0), i);
}

TEST(idle_memory_goes_back_unless_a_cache_limit_was_given)
{
	struct shmbuf_queue *limited = queue_with(0, GIB), *idle = queue_that_ages_in_a_second();
	struct shmbuf_queue *trickling = queue_that_ages_in_a_second();

	burst(limited);
	burst(idle);
	burst(trickling);
	for (int i = 0; resident_bytes(trickling) > 2 * MIB; i++, usleep(10000)) {
		assert_true(i < 100 * PATIENCE);
		assert_ok(put_item(trickling, i, MIB_WORDS, 0));
		assert_int_equal(take_item(trickling, 0), i);
	}
	await_resident(idle, EMPTY_SIZE);
	assert_int_equal(limited->arena->header->idle_seconds, 0);
	assert_true(info_of(limited).idle > 10 * MIB);
	shmbuf_queue_close(limited);
	shmbuf_queue_close(idle);
	shmbuf_queue_close(trickling);
}

TEST(what_a_killed_process_and_a_forked_child_held_goes_back_with_no_call)
{
	struct shmbuf_queue *queue = queue_with(0, 1);
	struct shmbuf_message kept, released;

	for (int i = 0; i < 3; i++)
		assert_ok(put_item(queue, i, i == 1 ? 1 : MIB_WORDS, 0));

	pid_t holder = start_holder(queue);

	assert_ok(shmbuf_queue_get(queue, &kept, 0));
	assert_ok(shmbuf_queue_get(queue, &released, 0));

	pid_t reader = child_start(pause_for_ever, NULL);

	shmbuf_message_release(&released);

	/* This child never had the released tensor. */
	pid_t later = child_start(pause_for_ever, NULL);

	queue_upkeep(queue, true);
	assert_true(resident_bytes(queue) > 2 * MIB);
	child_kill(holder);
	child_kill(reader);
	await_resident(queue, EMPTY_SIZE);
	assert_int_equal(check_item(&kept), 1);
	child_kill(later);
	shmbuf_message_release(&kept);
	audit(queue);
	shmbuf_queue_close(queue);
}

TEST(the_last_user_to_close_leaves_no_idle_memory_with_a_forked_child)
{
	struct shmbuf_queue *queue = queue_with(0, 0), *other;
	int fd = fcntl(shmbuf_queue_fd(queue), F_DUPFD, 0);
	struct stat info = { 0 };

	assert_ok(shmbuf_queue_attach(dup(shmbuf_queue_fd(queue)), &other));
	burst(queue);
	burst(other);

	pid_t bystander = child_start(pause_for_ever, NULL);

	shmbuf_queue_close(queue);
	assert_true(resident_bytes(other) > 8 * MIB);
	shmbuf_queue_close(other);
	assert_ok(fd < 0 ? -1 : fstat(fd, &info));
	assert_in_range(info.st_blocks * S_BLKSIZE, 0, EMPTY_SIZE);
	child_kill(bystander);
	close(fd);
}

TEST(an_item_can_be_requeued_at_the_budget)
{
	struct shmbuf_queue *queue = queue_with(3 * MIB, 0);
	struct shmbuf_message first;

	assert_ok(put_item(queue, 0, MIB_WORDS, 0));
	assert_ok(put_item(queue, 1, MIB_WORDS, 0));
	assert_ok(shmbuf_queue_get(queue, &first, 0));
	assert_ok(shmbuf_queue_requeue(queue, &first));
	shmbuf_message_release(&first);
	assert_in_range(resident_bytes(queue), 0, 3 * MIB);
	assert_fails(put_item(queue, 2, MIB_WORDS, 0), ENOMEM, "2 unread items");
	assert_int_equal(take_item(queue, 0), 1);
	assert_int_equal(take_item(queue, 0), 0);
	audit(queue);
	shmbuf_queue_close(queue);
}

static void check_later(void *message)
{
	raise(SIGSTOP);
	check_item(message);
}

TEST(forking_again_and_again_costs_nothing_once_the_children_have_gone)
{
	struct shmbuf_queue *queue = queue_with(4 * MIB, 0);
	struct shmbuf_message kept[40], large;
	int mappings = 0;

	for (size_t i = 0; i < ARRAY_SIZE(kept); i++) {
		assert_ok(put_item(queue, i, 1, 0));
		assert_ok(put_item(queue, i, MIB_WORDS, 0));
		assert_ok(shmbuf_queue_get(queue, &kept[i], 0));
		assert_ok(shmbuf_queue_get(queue, &large, 0));

		pid_t child = child_start(check_later, &large);

		assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
		if (i % 2) {
			shmbuf_message_release(&large);
			assert_ok(put_item(queue, 1000, MIB_WORDS, 0));
			assert_int_equal(take_item(queue, 0), 1000);
		}
		kill(child, SIGCONT);
		child_join(child);
		shmbuf_message_release(&large);
		mappings = i == 1 ? count_mappings("shmbuf-queue") : mappings;
	}
	assert_in_range(count_mappings("shmbuf-queue"), 0, mappings + ARRAY_SIZE(kept) / 2);
	for (size_t i = 0; i < ARRAY_SIZE(kept); i++) {
		assert_int_equal(check_item(&kept[i]), i);
		shmbuf_message_release(&kept[i]);
	}
	audit(queue);
	assert_in_range(resident_bytes(queue), 0, EMPTY_SIZE);
	shmbuf_queue_close(queue);
}

TEST(a_put_for_which_no_memory_can_come_fails_at_once_and_changes_nothing)
{
	struct shmbuf_queue *queue = queue_with(3 * MIB, 0);
	struct shmbuf_message kept;

	assert_ok(put_item(queue, 0, MIB_WORDS, 0));
	assert_ok(put_item(queue, 1, MIB_WORDS, 0));
	assert_fails(put_item(queue, 2, MIB_WORDS, SHMBUF_FOREVER), ENOMEM, "2 unread items");

	pid_t consumer = child_start(pause_for_ever, NULL);

	assert_fails(put_item(queue, 2, 3 * MIB_WORDS, SHMBUF_FOREVER), ENOMEM, "is free");
	assert_int_equal(take_item(queue, 0), 0);
	assert_ok(shmbuf_queue_get(queue, &kept, 0));
	assert_fails(put_item(queue, 2, 2 * MIB_WORDS, SHMBUF_FOREVER), ENOMEM,
		     "with this process");
	shmbuf_message_release(&kept);
	assert_ok(put_item(queue, 3, 2 * MIB_WORDS, 0));
	assert_int_equal(take_item(queue, 0), 3);
	child_kill(consumer);
	audit(queue);
	shmbuf_queue_close(queue);
}

TEST(a_put_waits_for_the_process_that_has_the_memory_and_names_it)
{
	struct shmbuf_queue *queue = queue_with(2 * MIB, 0);

	assert_ok(put_item(queue, 0, MIB_WORDS, 0));
	for (int i = 1; i <= 2; i++) {
		pid_t holder = start_holder(queue);

		assert_fails(put_item(queue, i, MIB_WORDS, 0), ETIMEDOUT, "is free");
		assert_fails(put_item(queue, i, MIB_WORDS, 0.01), ETIMEDOUT, pid_text(holder).text);
		kill(holder, i == 1 ? SIGCONT : SIGKILL);
		assert_ok(put_item(queue, i, MIB_WORDS, PATIENCE));
		assert_int_equal(waitpid(holder, NULL, 0), holder);
	}
	assert_int_equal(take_item(queue, 0), 2);
	audit(queue);
	shmbuf_queue_close(queue);
}

#define STREAM_LENGTH 50

static void take_stream(void *queue)
{
	for (int i = 0; i < STREAM_LENGTH; i++)
		assert_int_equal(take_item(queue, PATIENCE), i);
}

static void *take_stream_in_thread(void *queue)
{
	take_stream(queue);
	return NULL;
}

TEST(the_budget_slows_a_producer_to_the_pace_of_a_process_or_thread)
{
	for (int threaded = 0; threaded < 2; threaded++) {
		struct shmbuf_queue *queue = queue_with(3 * MIB, 0);
		pid_t child = threaded ? 0 : child_start(take_stream, queue);
		pthread_t thread;

		if (threaded)
			assert_ok(pthread_create(&thread, NULL, take_stream_in_thread, queue));
		while (threaded && !queue_has_consumer_thread(queue))
			usleep(100);
		for (int i = 0; i < STREAM_LENGTH; i++) {
			assert_ok(put_item(queue, i, MIB_WORDS >> i % 3 << 1, PATIENCE));
			assert_in_range(resident_bytes(queue), 0, 3 * MIB);
		}
		if (threaded)
			assert_ok(pthread_join(thread, NULL));
		else
			child_join(child);
		shmbuf_queue_close(queue);
	}
}

static void put_small_items(void *queue)
{
	for (;;)
		assert_ok(put_item(queue, 0, MIB_WORDS / 16, SHMBUF_FOREVER));
}

static void take_slowly(void *queue)
{
	for (;; usleep(20000))
		take_item(queue, SHMBUF_FOREVER);
}

TEST(small_items_do_not_keep_a_large_one_out)
{
	struct shmbuf_queue *queue = queue_with(3 * MIB, 0);
	pid_t producer = child_start(put_small_items, queue);

	while (shmbuf_queue_length(queue) < 40)
		usleep(1000);

	pid_t consumer = child_start(take_slowly, queue);

	assert_ok(put_item(queue, 1, MIB_WORDS, PATIENCE));
	child_kill(producer);
	child_kill(consumer);
	shmbuf_queue_close(queue);
}

static void keep_all(void *queue)
{
	static struct shmbuf_message messages[8];

	for (size_t i = 0; !shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, true, PATIENCE); i++)
		assert_ok(shmbuf_queue_get(queue, &messages[i], 0));
}

TEST(a_consumer_that_keeps_everything_and_waits_for_more_is_not_waited_for)
{
	struct shmbuf_queue *queue = queue_with(3 * MIB, 0);
	pid_t consumer = child_start(keep_all, queue);

	assert_ok(put_item(queue, 0, MIB_WORDS, 0));
	assert_ok(put_item(queue, 1, MIB_WORDS, 0));
	assert_fails(put_item(queue, 2, MIB_WORDS, PATIENCE), ENOMEM, pid_text(consumer).text);
	shmbuf_queue_close(queue);
	child_join(consumer);
}

static void put_as_sole_user(void *queue)
{
	struct shmbuf_message message = { .meta = (char[1000]){ 0 }, .meta_size = 1000 };
	struct shmbuf_queue_put_options options = { .sole_user = true };
	int err;

	while (!(err = shmbuf_queue_put_with(queue, &message, &options, PATIENCE)))
		continue;
	assert_fails(err, ENOMEM, "unread items");
}

TEST(producers_do_not_wait_for_each_other_at_the_budget)
{
	struct shmbuf_queue *queue = queue_with(MIB, 0);
	pid_t first = child_start(put_as_sole_user, queue);
	pid_t second = child_start(put_as_sole_user, queue);

	shmbuf_queue_close(queue);
	child_join(first);
	child_join(second);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			backlogs_of_small_items_stay_within_the_budget_as_the_kernel_counts),
		cmocka_unit_test(idle_memory_goes_back_unless_a_cache_limit_was_given),
		cmocka_unit_test(
			what_a_killed_process_and_a_forked_child_held_goes_back_with_no_call),
		cmocka_unit_test(the_last_user_to_close_leaves_no_idle_memory_with_a_forked_child),
		cmocka_unit_test(an_item_can_be_requeued_at_the_budget),
		cmocka_unit_test(forking_again_and_again_costs_nothing_once_the_children_have_gone),
		cmocka_unit_test(
			a_put_for_which_no_memory_can_come_fails_at_once_and_changes_nothing),
		cmocka_unit_test(a_put_waits_for_the_process_that_has_the_memory_and_names_it),
		cmocka_unit_test(the_budget_slows_a_producer_to_the_pace_of_a_process_or_thread),
		cmocka_unit_test(
			a_consumer_that_keeps_everything_and_waits_for_more_is_not_waited_for),
		cmocka_unit_test(small_items_do_not_keep_a_large_one_out),
		cmocka_unit_test(producers_do_not_wait_for_each_other_at_the_budget),
	};

	unsetenv("SHMBUF_CACHE");
	return cmocka_run_group_tests(tests, NULL, NULL);
}
