/* Promises 9 and 10: what happens without a call from the program, and what the budget counts. */
#include "tests/ipc/ipc_support.h"

#include <glob.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define MIB (1 << 20)
#define MIB_WORDS (MIB / 8)

typedef struct shmbuf_channel_options options;

static struct gate to_parent, to_child;
static struct shmbuf_pool *pool;

static int set_up(void **state)
{
	(void)state;
	to_parent = gate_open();
	to_child = gate_open();
	return shmbuf_pool_create(&(struct shmbuf_pool_options){ .budget = 16 * MIB }, &pool);
}

static int tear_down(void **state)
{
	(void)state;
	gate_close(&to_parent);
	gate_close(&to_child);
	shmbuf_pool_destroy(pool);
	return 0;
}

/* What the kernel has for the segments that a process has open. This makes no call of shmbuf's. */
static int64_t resident_bytes(pid_t pid)
{
	char pattern[64];
	int64_t bytes = 0;
	glob_t paths;

	snprintf(pattern, sizeof(pattern), "/proc/%d/fd/*", pid);
	assert_int_equal(glob(pattern, 0, NULL, &paths), 0);
	for (size_t i = 0; i < paths.gl_pathc; i++) {
		char target[64] = "";
		struct stat info;

		if (readlink(paths.gl_pathv[i], target, sizeof(target) - 1) > 0 &&
		    strstr(target, "shmbuf-segment") && !stat(paths.gl_pathv[i], &info))
			bytes += info.st_blocks * 512;
	}
	globfree(&paths);
	return bytes;
}

static void stop(pid_t child)
{
	assert_int_equal(kill(child, SIGSTOP), 0);
	assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
}

static int send_copy(struct shmbuf_channel *channel, int64_t bytes, double timeout)
{
	static char zeros[32 * MIB];
	struct shmbuf_entry entry = { "x" };

	assert_ok(shmbuf_tensor_wrap(&entry.tensor, zeros, SHMBUF_UINT8, 1, &bytes));
	return shmbuf_channel_send(channel, &(struct shmbuf_message){ &entry, 1 }, NULL, timeout);
}

static void expect_seven(void *unused)
{
	(void)unused;
	assert_int_equal(receive_number(connect_to_current(NULL)), 7);
}

TEST(a_late_joiner_gets_the_newest_from_a_listener_that_makes_no_call)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .mode = SHMBUF_LATEST });

	send_numbered(listener, 7, 100);
	child_join(child_start(expect_seven, NULL));
	shmbuf_channel_close(listener);
}

static void take_one_and_idle(void *unused)
{
	(void)unused;
	receive_number(connect_to_current(NULL));
	gate_signal(&to_parent);
	sleep_until_killed();
}

TEST(a_dropped_segment_has_no_pages_even_in_a_stopped_peer)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .pool = pool });
	pid_t peer = child_start(take_one_and_idle, NULL);

	send_numbered(listener, 0, 4 * MIB_WORDS);
	gate_wait(&to_parent);
	stop(peer);
	assert_int_equal(resident_bytes(peer), 4 * MIB);
	shmbuf_pool_trim(pool);
	assert_int_equal(resident_bytes(peer), 0);
	assert_int_equal(stats_of(pool).size, 0);
	child_kill(peer);
	shmbuf_channel_close(listener);
}

static void hold_one_in_a_child(void *unused)
{
	struct shmbuf_message held;

	(void)unused;
	assert_ok(shmbuf_channel_recv(connect_to_current(NULL), &held, PATIENCE));
	if (fork())
		_exit(0);
	gate_wait(&to_child);
	assert_int_equal(number_of(&held), 3);
	gate_signal(&to_parent);
}

TEST(what_a_dead_peers_child_still_reads_counts_until_that_has_gone)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .pool = pool });
	pid_t peer = child_start(hold_one_in_a_child, NULL);
	struct shmbuf_buffer *buffer;

	send_numbered(listener, 3, 9 * MIB_WORDS);
	child_join(peer);
	assert_eventually(stats_of(pool).live == 0);
	assert_int_equal(stats_of(pool).retired, 9 * MIB);
	assert_fails(shmbuf_pool_alloc(pool, 9 * MIB, &buffer), ENOMEM, "9 MiB retired");
	gate_signal(&to_child);
	gate_wait(&to_parent);
	assert_eventually(stats_of(pool).size == 0);
	shmbuf_channel_close(listener);
}

static void hold_past_the_close(void *unused)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);
	struct shmbuf_message held;

	(void)unused;
	assert_ok(shmbuf_channel_recv(channel, &held, PATIENCE));
	gate_wait(&to_child);
	shmbuf_channel_close(channel);
	gate_wait(&to_child);
	assert_int_equal(number_of(&held), 0);
	shmbuf_message_release(&held);
	sleep_until_killed();
}

TEST(a_peer_that_closes_costs_only_what_it_holds_and_only_meanwhile)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .pool = pool });
	pid_t peer = child_start(hold_past_the_close, NULL);

	for (uint64_t number = 0; number < 5; number++)
		send_numbered(listener, number, 32);
	gate_signal(&to_child);
	assert_eventually(stats_of(pool).live == 256);

	struct shmbuf_tensor overwriting = numbered_tensor(pool, 9, 32);

	shmbuf_tensor_release(&overwriting);
	gate_signal(&to_child);
	assert_eventually(stats_of(pool).live == 0);
	assert_int_equal(stats_of(pool).idle, 2 * MIB);
	child_kill(peer);
	shmbuf_channel_close(listener);
}

TEST(a_short_connection_costs_its_messages)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .stay_open = true });

	for (uint64_t number = 0; number < 300; number++) {
		struct shmbuf_channel *sender = connect_to_current(&(options){ .pool = pool });

		send_numbered(sender, number, 32);
		shmbuf_channel_close(sender);
	}
	assert_int_equal(stats_of(pool).size, 2 * MIB);
	assert_int_equal(stats_of(pool).live, 300 * 256);

	uint64_t sum = 0;

	for (int i = 0; i < 300; i++)
		sum += receive_number(listener);
	assert_int_equal(sum, 299 * 300 / 2);
	assert_int_equal(stats_of(pool).idle, 2 * MIB);
	shmbuf_channel_close(listener);
}

TEST(forking_again_and_again_costs_nothing_once_the_children_have_gone)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	struct shmbuf_channel *sender = connect_to_current(&(options){ .pool = pool });

	for (uint64_t number = 0; number < 40; number++) {
		struct shmbuf_message held;

		send_numbered(sender, number, MIB_WORDS);
		assert_ok(shmbuf_channel_recv(listener, &held, PATIENCE));

		pid_t child = fork();

		if (!child)
			_exit(number_of(&held) != number);
		child_join(child);
		shmbuf_message_release(&held);
	}
	assert_int_equal(stats_of(pool).idle, 2 * MIB);
	shmbuf_channel_close(sender);
	shmbuf_channel_close(listener);
}

/* One test for all, since it takes the ten seconds. */
TEST(idle_memory_goes_back_unless_the_pool_has_a_cache_limit)
{
	struct shmbuf_pool *limited;
	struct shmbuf_buffer *buffer;

	shmbuf_pool_trim(NULL);
	assert_ok(shmbuf_pool_create(&(struct shmbuf_pool_options){ .cache_limit = 64 * MIB },
				     &limited));
	assert_ok(shmbuf_pool_alloc(limited, 6 * MIB, &buffer));
	shmbuf_buffer_unref(buffer);

	/* A segment of 12 MiB, of which one stays in use; and a small one that is wholly idle. */
	assert_ok(shmbuf_pool_alloc(pool, 12 * MIB, &buffer));
	shmbuf_buffer_unref(buffer);

	struct shmbuf_tensor kept = numbered_tensor(pool, 5, MIB_WORDS);

	assert_ok(shmbuf_pool_alloc(pool, 1, &buffer));
	shmbuf_buffer_unref(buffer);
	assert_int_equal(resident_bytes(getpid()), 20 * MIB);
	assert_eventually(resident_bytes(getpid()) == 7 * MIB);
	assert_numbered(&kept, 5);
	assert_int_equal(stats_of(pool).size, MIB);
	assert_int_equal(stats_of(limited).idle, 6 * MIB);
	shmbuf_tensor_release(&kept);
	shmbuf_pool_destroy(limited);
}

static void receive_when_told(void *unused)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);
	struct shmbuf_message message;

	(void)unused;
	gate_wait(&to_child);
	while (!shmbuf_channel_recv(channel, &message, PATIENCE))
		shmbuf_message_release(&message);
}

TEST(at_the_budget_a_send_waits_for_what_can_come_back)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .pool = pool });
	pid_t peer = child_start(receive_when_told, NULL);
	struct shmbuf_buffer *own;
	char holder[64];

	snprintf(holder, sizeof(holder), "10 MiB with peer 1 (pid %d)", peer);
	assert_ok(send_copy(listener, 10 * MIB, PATIENCE));
	assert_fails(send_copy(listener, 10 * MIB, 0.01), ETIMEDOUT, holder);
	assert_fails(send_copy(listener, 17 * MIB, SHMBUF_FOREVER), ENOMEM, "budget is 16 MiB");
	assert_ok(shmbuf_pool_alloc(pool, 6 * MIB, &own));
	assert_fails(send_copy(listener, 11 * MIB, SHMBUF_FOREVER), ENOMEM, "6 MiB with this");
	shmbuf_buffer_unref(own);
	gate_signal(&to_child);
	for (int i = 0; i < 10; i++)
		assert_ok(send_copy(listener, 10 * MIB, PATIENCE));
	shmbuf_channel_close(listener);
	child_join(peer);
}

static int send_copies(struct shmbuf_channel *channel, size_t count, int64_t bytes)
{
	static const char *const names[] = { "a", "b", "c", "d", "e" };
	static char zeros[4 * MIB + 5];
	struct shmbuf_entry entries[5];

	for (size_t i = 0; i < count; i++) {
		entries[i].name = names[i];
		/* Each starts elsewhere, or they would be tied and copied once. */
		shmbuf_tensor_wrap(&entries[i].tensor, zeros + i, SHMBUF_UINT8, 1, &bytes);
	}
	return shmbuf_channel_send(channel, &(struct shmbuf_message){ entries, count }, NULL,
				   PATIENCE);
}

static void *send_from_a_thread(void *channel)
{
	for (int i = 0; i < 5; i++)
		if (send_copies(channel, 3, 4 * MIB))
			return NULL;
	return channel;
}

TEST(threads_take_turns_at_the_budget)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .pool = pool });
	pid_t peer = child_start(receive_when_told, NULL);
	pthread_t threads[4];
	void *result;

	for (size_t i = 0; i < 4; i++)
		assert_int_equal(pthread_create(&threads[i], NULL, send_from_a_thread, listener),
				 0);
	gate_signal(&to_child);
	for (size_t i = 0; i < 4; i++) {
		assert_int_equal(pthread_join(threads[i], &result), 0);
		assert_non_null(result);
	}
	shmbuf_channel_close(listener);
	child_join(peer);
}

TEST(a_send_does_not_wait_for_memory_that_could_never_be_enough)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .pool = pool });
	pid_t peer = child_start(receive_when_told, NULL);
	struct shmbuf_buffer *small;

	assert_ok(send_copy(listener, 2 * MIB, PATIENCE));
	assert_fails(send_copies(listener, 5, 4 * MIB), ENOMEM, "the message needs 20 MiB");
	assert_ok(shmbuf_pool_alloc(pool, 1, &small));
	assert_fails(send_copy(listener, 15 * MIB, PATIENCE), ENOMEM, "256 B with this process");
	shmbuf_buffer_unref(small);
	child_kill(peer);
	shmbuf_channel_close(listener);
}

static void send_one_and_exit(void *unused)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);

	(void)unused;
	send_numbered(channel, 4, 256);
	shmbuf_channel_close(channel);
}

TEST(a_sender_that_has_exited_costs_its_messages)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	struct shmbuf_message held;

	shmbuf_pool_trim(NULL);

	int64_t before = resident_bytes(getpid());

	child_join(child_start(send_one_and_exit, NULL));
	assert_ok(shmbuf_channel_recv(listener, &held, PATIENCE));
	assert_int_equal(number_of(&held), 4);
	assert_true(resident_bytes(getpid()) - before <= getpagesize());
	shmbuf_message_release(&held);
	shmbuf_channel_close(listener);
}

TEST(a_worker_that_is_forked_later_does_not_keep_what_a_killed_one_had)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .pool = pool });
	pid_t first = child_start(receive_when_told, NULL);

	assert_ok(send_copy(listener, 10 * MIB, PATIENCE));

	pid_t second = child_start(receive_when_told, NULL);

	child_kill(first);
	assert_eventually(stats_of(pool).size == 0);
	child_kill(second);
	shmbuf_channel_close(listener);
}

TEST(a_send_does_not_wait_for_memory_that_its_own_process_has)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	struct shmbuf_channel *sender = connect_to_current(&(options){ .pool = pool });

	assert_ok(send_copy(sender, 10 * MIB, PATIENCE));
	assert_fails(send_copy(sender, 10 * MIB, SHMBUF_FOREVER), ENOMEM, "with peer 1");
	shmbuf_channel_close(sender);
	shmbuf_channel_close(listener);
}

static bool is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ fd, POLLIN }, 1, milliseconds) == 1;
}

static void send_in_a_loop(int64_t bytes, unsigned depth)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .pool = pool, .depth = depth });
	int fd = shmbuf_channel_send_fd(listener);
	pid_t peer = child_start(receive_when_told, NULL);

	assert_ok(send_copy(listener, bytes, PATIENCE));
	assert_fails(send_copy(listener, bytes, 0), ETIMEDOUT, "peer 1 (pid");
	gate_signal(&to_child);
	for (int sent = 0, err = -ETIMEDOUT; sent < 30; sent += !err) {
		if (err) {
			assert_int_equal(err, -ETIMEDOUT);
			assert_true(is_readable(fd, PATIENCE * 1000));
			shmbuf_channel_clear_send_fd(listener);
		}
		err = send_copy(listener, bytes, 0);
	}
	shmbuf_channel_close(listener);
	child_join(peer);
}

TEST(an_event_loop_waits_for_room_and_for_memory)
{
	send_in_a_loop(8, 1);
	send_in_a_loop(MIB, 1);
	send_in_a_loop(10 * MIB, 0);
}

static void work_and_reply(void *unused)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);
	struct shmbuf_message job;

	(void)unused;
	while (!shmbuf_channel_recv(channel, &job, PATIENCE)) {
		send_numbered(channel, number_of(&job), 1024);
		shmbuf_message_release(&job);
	}
	shmbuf_channel_close(channel);
}

TEST(a_busy_worker_is_given_one_job_ahead_and_a_late_one_the_next)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .mode = SHMBUF_SHARE });
	pid_t busy = child_start(receive_when_told, NULL);

	send_numbered(listener, 0, 1);
	assert_fails(try_send_numbered(listener, 1, 1, NULL, 0.01), ETIMEDOUT, "peer 1 (pid");

	pid_t late = child_start(work_and_reply, NULL);

	for (uint64_t number = 1; number < 20; number++) {
		send_numbered(listener, number, 1);
		assert_int_equal(receive_number(listener), number);
	}
	shmbuf_channel_close(listener);
	child_kill(busy);
	child_join(late);
}

TEST(all_the_jobs_may_be_sent_before_any_result_is_read)
{
	struct shmbuf_channel *listener = listen_fresh(&(options){ .mode = SHMBUF_SHARE });
	pid_t workers[] = { child_start(work_and_reply, NULL), child_start(work_and_reply, NULL) };
	uint64_t sum = 0;

	assert_ok(shmbuf_channel_wait_peers(listener, 2, PATIENCE));
	for (uint64_t number = 0; number < 200; number++)
		send_numbered(listener, number, 1);
	for (int i = 0; i < 200; i++)
		sum += receive_number(listener);
	assert_int_equal(sum, 199 * 200 / 2);
	shmbuf_channel_close(listener);
	child_join(workers[0]);
	child_join(workers[1]);
}

static void come_and_go(void *unused)
{
	(void)unused;
	for (uint64_t number = 0; number < 20; number++) {
		struct shmbuf_channel *channel = connect_to_current(NULL);

		send_numbered(channel, number, 1);
		shmbuf_channel_close(channel);
		usleep(1000);
	}
	gate_signal(&to_parent);
}

TEST(the_programs_own_waits_are_never_interrupted)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	struct epoll_event event = { EPOLLIN };
	int epoll = epoll_create1(EPOLL_CLOEXEC);

	assert_no_message(listener);
	assert_int_equal(shmbuf_channel_prepare_poll(listener), 0);
	assert_int_equal(epoll_ctl(epoll, EPOLL_CTL_ADD, to_parent.fds[0], &event), 0);

	pid_t peer = child_start(come_and_go, NULL);

	assert_int_equal(epoll_wait(epoll, &event, 1, PATIENCE * 1000), 1);
	child_join(peer);
	shmbuf_channel_close(listener);
	assert_int_equal(epoll_ctl(epoll, EPOLL_CTL_DEL, to_parent.fds[0], NULL), 0);
	assert_int_equal(epoll_wait(epoll, &event, 1, 100), 0);
	close(epoll);
}

#define WITH_POOL(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_POOL(idle_memory_goes_back_unless_the_pool_has_a_cache_limit),
		WITH_POOL(a_late_joiner_gets_the_newest_from_a_listener_that_makes_no_call),
		WITH_POOL(a_dropped_segment_has_no_pages_even_in_a_stopped_peer),
		WITH_POOL(what_a_dead_peers_child_still_reads_counts_until_that_has_gone),
		WITH_POOL(a_peer_that_closes_costs_only_what_it_holds_and_only_meanwhile),
		WITH_POOL(a_short_connection_costs_its_messages),
		WITH_POOL(forking_again_and_again_costs_nothing_once_the_children_have_gone),
		WITH_POOL(at_the_budget_a_send_waits_for_what_can_come_back),
		WITH_POOL(threads_take_turns_at_the_budget),
		WITH_POOL(a_send_does_not_wait_for_memory_that_could_never_be_enough),
		WITH_POOL(a_sender_that_has_exited_costs_its_messages),
		WITH_POOL(a_worker_that_is_forked_later_does_not_keep_what_a_killed_one_had),
		WITH_POOL(a_send_does_not_wait_for_memory_that_its_own_process_has),
		WITH_POOL(an_event_loop_waits_for_room_and_for_memory),
		WITH_POOL(a_busy_worker_is_given_one_job_ahead_and_a_late_one_the_next),
		WITH_POOL(all_the_jobs_may_be_sent_before_any_result_is_read),
		WITH_POOL(the_programs_own_waits_are_never_interrupted),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
