/* Names, the end of a stream, threads and event loops. */
#include "tests/ipc/ipc_support.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

TEST(the_back_end_is_the_one_asked_for)
{
	struct shmbuf_channel *channel = listen_fresh(NULL);
	const char *backend = shmbuf_channel_backend(channel);

	shmbuf_channel_close(channel);
	if (!getenv("SHMBUF_WAIT") && !strcmp(backend, "poll")) {
		print_message("skipped: io_uring is denied here, so both runs use poll\n");
		skip();
	}
	assert_string_equal(backend, getenv("SHMBUF_WAIT") ? "poll" : "io_uring");
}

TEST(a_name_is_in_use_only_while_its_listener_is_open)
{
	struct shmbuf_channel *first = listen_fresh(NULL), *second;

	assert_no_message(first);
	assert_fails(shmbuf_channel_listen(channel_name, NULL, &second), EADDRINUSE, channel_name);
	shmbuf_channel_close(first);
	assert_ok(shmbuf_channel_listen(channel_name, NULL, &second));
	shmbuf_channel_close(second);
	assert_fails(shmbuf_channel_connect(channel_name, NULL, 0.01, &second), ETIMEDOUT,
		     "no one is listening");
}

TEST(long_names_stay_apart_up_to_the_limit)
{
	char name[SHMBUF_MAX_CHANNEL_NAME + 2];
	struct shmbuf_channel *a, *b;

	snprintf(name, sizeof(name), "%*s", SHMBUF_MAX_CHANNEL_NAME, fresh_name());
	assert_ok(shmbuf_channel_listen(name, NULL, &a));
	assert_ok(shmbuf_channel_connect(name, NULL, 0, &b));
	shmbuf_channel_close(b);
	name[SHMBUF_MAX_CHANNEL_NAME - 1] = '!';
	assert_fails(shmbuf_channel_connect(name, NULL, 0, &b), ETIMEDOUT, "no one");
	snprintf(name, sizeof(name), "%*s", SHMBUF_MAX_CHANNEL_NAME + 1, "x");
	assert_fails(shmbuf_channel_listen(name, NULL, &b), E2BIG, "limit of 199");
	assert_fails(shmbuf_channel_listen("", NULL, &b), EINVAL, "needs a name");
	shmbuf_channel_close(a);
}

static void listen_and_hang(void *gate)
{
	struct shmbuf_channel *channel;

	assert_ok(shmbuf_channel_listen(channel_name, NULL, &channel));
	gate_signal(gate);
	sleep_until_killed();
}

TEST(a_stale_socket_path_is_replaced_and_no_other_file_is)
{
	struct gate gate = gate_open();
	struct shmbuf_channel *listener;
	struct stat info;

	snprintf(channel_name, sizeof(channel_name), "%s", scratch_path("socket"));

	pid_t first = child_start(listen_and_hang, &gate);

	gate_wait(&gate);
	assert_fails(shmbuf_channel_listen(channel_name, NULL, &listener), EADDRINUSE, "in use");
	child_kill(first);
	assert_ok(shmbuf_channel_listen(channel_name, NULL, &listener));
	assert_int_equal(stat(channel_name, &info), 0);
	assert_int_equal(info.st_mode & 0777, 0600);
	shmbuf_channel_close(connect_to_current(NULL));
	assert_stream_ends(listener);
	shmbuf_channel_close(listener);
	assert_int_equal(access(channel_name, F_OK), -1);

	close(creat(channel_name, 0600));
	assert_fails(shmbuf_channel_listen(channel_name, NULL, &listener), EEXIST, "not a socket");
	assert_int_equal(access(channel_name, F_OK), 0);
	assert_fails(shmbuf_channel_listen(scratch_path("none/socket"), NULL, &listener), ENOENT,
		     "none/socket");
	gate_close(&gate);
}

static void send_three_and_close(void *context)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);

	(void)context;
	for (uint64_t number = 0; number < 3; number++)
		send_numbered(channel, number, 100);
	shmbuf_channel_close(channel);
}

TEST(a_peer_may_come_before_the_listener_and_leave_before_it_is_accepted)
{
	struct shmbuf_channel *listener;

	fresh_name();

	pid_t child = child_start(send_three_and_close, NULL);

	usleep(20000);
	assert_ok(shmbuf_channel_listen(channel_name, NULL, &listener));
	child_join(child);
	for (uint64_t number = 0; number < 3; number++)
		assert_int_equal(receive_number(listener), number);
	assert_stream_ends(listener);

	child_join(child_start(send_three_and_close, NULL));
	assert_int_equal(receive_number(listener), 0);
	shmbuf_channel_close(listener);
}

TEST(a_listener_that_stays_open_outlives_its_peers)
{
	struct shmbuf_channel *listener =
		listen_fresh(&(struct shmbuf_channel_options){ .stay_open = true });

	shmbuf_channel_close(connect_to_current(NULL));
	assert_no_message(listener);
	assert_fails(try_send_numbered(listener, 0, 1, NULL, 0), ETIMEDOUT, "a peer to connect");
	assert_fails(shmbuf_channel_wait_peers(listener, 1, 0.01), ETIMEDOUT, "0 of 1 peers");
	shmbuf_channel_close(listener);
}

TEST(a_close_is_no_death_even_before_the_accept)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);

	send_numbered(peer, 0, 1);
	send_numbered(peer, 1, 1);
	shmbuf_channel_close(listener);
	assert_fails(try_send_numbered(peer, 2, 1, NULL, PATIENCE), EPIPE, "listener has closed");
	assert_fails(shmbuf_channel_flush(peer, PATIENCE), EPIPE, "2 messages not taken");
	assert_stream_ends(peer);
	shmbuf_channel_close(peer);
}

TEST(an_abort_comes_after_the_messages_as_a_death)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);
	struct shmbuf_message message;

	send_numbered(peer, 0, 1);
	shmbuf_channel_abort(peer);
	assert_fails(try_send_numbered(peer, 1, 1, NULL, 0), EBADF, "closed");
	shmbuf_channel_close(peer);
	assert_int_equal(receive_number(listener), 0);
	assert_fails(shmbuf_channel_recv(listener, &message, PATIENCE), EOWNERDEAD, "aborted");
	assert_stream_ends(listener);
	shmbuf_channel_close(listener);
}

TEST(a_sender_hears_of_an_abort_even_before_the_accept)
{
	for (int accepted = 0; accepted < 2; accepted++) {
		struct shmbuf_channel *listener = listen_fresh(NULL);
		struct shmbuf_channel *peer = connect_to_current(NULL);

		if (accepted)
			assert_no_message(listener);
		shmbuf_channel_abort(listener);
		assert_fails(try_send_numbered(peer, 0, 1, NULL, 0), EOWNERDEAD, "aborted");
		shmbuf_channel_close(listener);
		shmbuf_channel_close(peer);
	}
}

TEST(a_stream_ends_when_the_expected_peers_and_any_others_have_gone)
{
	struct shmbuf_channel_options options = { .peers = 3 };
	struct shmbuf_channel *listener = listen_fresh(&options), *peer = connect_to_current(NULL);
	struct shmbuf_message message;

	shmbuf_channel_abort(peer);
	shmbuf_channel_close(peer);
	assert_fails(shmbuf_channel_recv(listener, &message, PATIENCE), EOWNERDEAD, "aborted");
	shmbuf_channel_close(connect_to_current(NULL));
	assert_fails(shmbuf_channel_recv(listener, &message, 0), ETIMEDOUT, "2 of 3 peers");
	for (int i = 0; i < 2; i++)
		child_join(child_start(send_three_and_close, NULL));
	for (int i = 0; i < 6; i++)
		receive_number(listener);
	assert_stream_ends(listener);
	assert_fails(shmbuf_channel_connect(channel_name, &options, 0, &peer), EINVAL, "listener");
	shmbuf_channel_close(listener);
	options.stay_open = true;
	assert_fails(shmbuf_channel_listen(channel_name, &options, &listener), EINVAL, "not both");
}

TEST(options_of_a_later_release_are_refused)
{
	struct shmbuf_channel_options options = { .reserved[2] = 1 };
	struct shmbuf_send_options sending = { .reserved[1] = 1 };
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer;
	struct shmbuf_peer described, blank = { 0 };

	assert_fails(shmbuf_channel_connect(channel_name, &options, 0, &peer), ENOTSUP, "reserved");
	assert_fails(shmbuf_channel_listen(channel_name, &options, &peer), ENOTSUP, "reserved");
	options = (struct shmbuf_channel_options){ .mode = -1 };
	assert_fails(shmbuf_channel_listen(channel_name, &options, &peer), EINVAL, "mode");
	peer = connect_to_current(NULL);
	assert_fails(try_send_numbered(peer, 0, 1, &sending, 0), ENOTSUP, "reserved");
	sending = (struct shmbuf_send_options){ .transfer = 3 };
	assert_fails(try_send_numbered(peer, 0, 1, &sending, 0), EINVAL, "transfer");
	assert_no_message(listener);
	memset(&described, 0xff, sizeof(described));
	assert_int_equal(shmbuf_channel_peers(listener, &described, 1), 1);
	assert_memory_equal(described.reserved, blank.reserved, sizeof(blank.reserved));
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
}

TEST(a_flush_ends_when_all_is_taken)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);
	struct shmbuf_peer described;

	send_numbered(peer, 0, 1);
	assert_fails(shmbuf_channel_flush(peer, 0.01), ETIMEDOUT, "to take messages");
	assert_int_equal(shmbuf_channel_peers(peer, &described, 1), 1);
	assert_int_equal(described.undelivered, 1);
	assert_int_equal(described.pid, getpid());
	receive_number(listener);
	shmbuf_channel_close(listener);
	assert_ok(shmbuf_channel_flush(peer, PATIENCE));
	shmbuf_channel_close(peer);
}

TEST(one_message_may_use_more_segments_than_a_socket_queues)
{
	enum {
		SEGMENTS = 400
	};
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);
	struct shmbuf_message message = { 0 }, received;
	char name[16];
	int err;

	for (int i = 0; i < SEGMENTS; i++) {
		struct shmbuf_pool *pool;

		assert_ok(shmbuf_pool_create(NULL, &pool));

		struct shmbuf_tensor tensor = numbered_tensor(pool, i, 1);

		snprintf(name, sizeof(name), "%d", i);
		assert_ok(shmbuf_message_add(&message, name, &tensor));
		shmbuf_pool_destroy(pool);
	}
	while ((err = shmbuf_channel_send(peer, &message, NULL, 0)) == -ETIMEDOUT)
		assert_no_message(listener);
	assert_ok(err);
	assert_ok(shmbuf_channel_recv(listener, &received, PATIENCE));
	for (int i = 0; i < SEGMENTS; i++)
		assert_numbered(&received.entries[i].tensor, i);
	shmbuf_message_release(&received);
	shmbuf_message_release(&message);
	shmbuf_channel_close(listener);
	shmbuf_channel_close(peer);
}

static bool is_readable(int fd, int timeout_ms)
{
	return TEMP_FAILURE_RETRY(poll(&(struct pollfd){ fd, POLLIN }, 1, timeout_ms)) == 1;
}

static void wait_in_event_loop(struct shmbuf_channel *channel)
{
	int ready;

	while (!(ready = shmbuf_channel_prepare_poll(channel)))
		assert_true(is_readable(shmbuf_channel_fd(channel), (int)PATIENCE * 1000));
	assert_int_equal(ready, 1);
}

#define ECHOES 3000

static void echo(void *context)
{
	struct shmbuf_channel *channel =
		connect_to_current(&(struct shmbuf_channel_options){ .depth = 2 });

	(void)context;
	for (int i = 0; i < ECHOES; i++)
		send_numbered(channel, receive_number(channel), 1);
	shmbuf_channel_close(channel);
}

/* An event loop has no periodic poll to hide a lost wake-up. */
TEST(an_event_loop_is_woken_for_every_message_and_the_end)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);

	assert_int_equal(shmbuf_channel_prepare_poll(listener), 0);
	assert_false(is_readable(shmbuf_channel_fd(listener), 0));

	pid_t child = child_start(echo, NULL);

	for (uint64_t number = 0; number < ECHOES; number++) {
		send_numbered(listener, number, 1);
		wait_in_event_loop(listener);
		assert_int_equal(receive_number(listener), number);
	}
	wait_in_event_loop(listener);
	assert_stream_ends(listener);
	child_join(child);
	shmbuf_channel_close(listener);
}

TEST(an_event_loop_is_woken_when_another_call_has_read_its_doorbell)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);

	assert_int_equal(shmbuf_channel_prepare_poll(listener), 0);
	send_numbered(peer, 0, 1);
	assert_int_equal(shmbuf_channel_peers(listener, NULL, 0), 1);
	assert_true(is_readable(shmbuf_channel_fd(listener), (int)PATIENCE * 1000));
	shmbuf_channel_close(listener);
	shmbuf_channel_close(peer);
}

static void *send_all(void *channel)
{
	for (uint64_t number = 0; number < ECHOES / 2; number++)
		send_numbered(channel, number, 1 + (int64_t)(number % 700) * 64);
	return NULL;
}

static void *sum_half(void *channel)
{
	uintptr_t sum = 0;

	for (int i = 0; i < ECHOES / 2; i++)
		sum += receive_number(channel);
	return (void *)sum;
}

TEST(threads_send_and_receive_on_one_channel_at_once)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	pid_t child = child_start(echo, NULL);
	pthread_t threads[4];
	uintptr_t total = 0;

	for (size_t i = 0; i < 4; i++)
		assert_int_equal(
			pthread_create(&threads[i], NULL, i % 2 ? send_all : sum_half, listener),
			0);
	for (size_t i = 0; i < 4; i++) {
		void *sum;

		pthread_join(threads[i], &sum);
		total += (uintptr_t)sum;
	}
	assert_int_equal(total, ECHOES / 2 * (ECHOES / 2 - 1));
	child_join(child);
	shmbuf_channel_close(listener);
}

static void *receive_for_ever(void *channel)
{
	struct shmbuf_message message;

	return (void *)(intptr_t)shmbuf_channel_recv(channel, &message, SHMBUF_FOREVER);
}

TEST(a_shutdown_ends_the_waits_of_other_threads)
{
	struct shmbuf_channel *ends[2] = { listen_fresh(
		&(struct shmbuf_channel_options){ .stay_open = true }) };

	ends[1] = connect_to_current(NULL);
	for (int end = 1; end >= 0; end--) {
		pthread_t threads[2];

		for (size_t i = 0; i < 2; i++)
			assert_int_equal(
				pthread_create(&threads[i], NULL, receive_for_ever, ends[end]), 0);
		usleep(20000);
		shmbuf_channel_shutdown(ends[end]);
		for (size_t i = 0; i < 2; i++) {
			void *result;

			pthread_join(threads[i], &result);
			assert_int_equal((intptr_t)result, -EBADF);
		}
		assert_fails(try_send_numbered(ends[end], 0, 1, NULL, 0), EBADF, "is closed");
		shmbuf_channel_close(ends[end]);
	}
}

static void *open_and_wait_briefly(void *context)
{
	struct shmbuf_channel *channel = listen_fresh(NULL);

	(void)context;
	assert_no_message(channel);
	return channel;
}

TEST(a_channel_outlives_the_thread_that_opened_it)
{
	pthread_t thread;
	void *listener;

	assert_int_equal(pthread_create(&thread, NULL, open_and_wait_briefly, NULL), 0);
	pthread_join(thread, &listener);

	pid_t child = child_start(send_three_and_close, NULL);

	assert_int_equal(receive_number(listener), 0);
	child_join(child);
	shmbuf_channel_close(listener);
}

static bool always_interrupt(void)
{
	return true;
}

TEST(the_interrupt_check_ends_a_wait)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer;
	struct shmbuf_message message;

	shmbuf_set_interrupt_check(always_interrupt);
	assert_fails(shmbuf_channel_recv(listener, &message, SHMBUF_FOREVER), EINTR, "interrupted");
	assert_fails(shmbuf_channel_connect(fresh_name(), NULL, SHMBUF_FOREVER, &peer), EINTR,
		     "interrupted");
	shmbuf_set_interrupt_check(NULL);
	shmbuf_channel_close(listener);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_back_end_is_the_one_asked_for),
		cmocka_unit_test(a_name_is_in_use_only_while_its_listener_is_open),
		cmocka_unit_test(long_names_stay_apart_up_to_the_limit),
		cmocka_unit_test(a_stale_socket_path_is_replaced_and_no_other_file_is),
		cmocka_unit_test(
			a_peer_may_come_before_the_listener_and_leave_before_it_is_accepted),
		cmocka_unit_test(a_listener_that_stays_open_outlives_its_peers),
		cmocka_unit_test(a_close_is_no_death_even_before_the_accept),
		cmocka_unit_test(a_flush_ends_when_all_is_taken),
		cmocka_unit_test(one_message_may_use_more_segments_than_a_socket_queues),
		cmocka_unit_test(an_event_loop_is_woken_for_every_message_and_the_end),
		cmocka_unit_test(an_event_loop_is_woken_when_another_call_has_read_its_doorbell),
		cmocka_unit_test(threads_send_and_receive_on_one_channel_at_once),
		cmocka_unit_test(a_shutdown_ends_the_waits_of_other_threads),
		cmocka_unit_test(a_channel_outlives_the_thread_that_opened_it),
		cmocka_unit_test(an_abort_comes_after_the_messages_as_a_death),
		cmocka_unit_test(a_sender_hears_of_an_abort_even_before_the_accept),
		cmocka_unit_test(a_stream_ends_when_the_expected_peers_and_any_others_have_gone),
		cmocka_unit_test(options_of_a_later_release_are_refused),
		cmocka_unit_test(the_interrupt_check_ends_a_wait),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
