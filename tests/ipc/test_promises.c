/* What a fork, a kill or a shortage may cost: promises 1 to 4, and 7. */
#include "tests/ipc/ipc_support.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#define SEGMENT "shmbuf-segment"
#define WORDS 4096
#define MIB (1 << 20)

static struct gate to_parent, to_child;

static int open_gates(void **state)
{
	(void)state;
	to_parent = gate_open();
	to_child = gate_open();
	return 0;
}

static int close_gates(void **state)
{
	(void)state;
	gate_close(&to_parent);
	gate_close(&to_child);
	return 0;
}

static void assert_death(struct shmbuf_channel *channel, pid_t pid)
{
	struct shmbuf_message message;
	char name[32];

	snprintf(name, sizeof(name), "(pid %d)", pid);
	assert_fails(shmbuf_channel_recv(channel, &message, PATIENCE), EOWNERDEAD, name);
	assert_int_equal(shmbuf_last_dead_peer().pid, pid);
}

/* Whatever block the sender's pool takes for free gets other contents. */
static void churn(struct shmbuf_pool *pool)
{
	struct shmbuf_tensor tensors[100];

	stats_of(pool);
	for (size_t i = 0; i < 100; i++)
		tensors[i] = numbered_tensor(pool, 999, WORDS);
	for (size_t i = 0; i < 100; i++)
		shmbuf_tensor_release(&tensors[i]);
}

static void check_when_told(void *message)
{
	gate_wait(&to_child);
	assert_int_equal(number_of(message), 1);
	shmbuf_message_release(message);
	gate_signal(&to_parent);
}

TEST(a_block_that_a_receivers_child_holds_is_not_reused)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);
	struct shmbuf_message message;

	send_numbered(peer, 1, WORDS);
	assert_ok(shmbuf_channel_recv(listener, &message, PATIENCE));

	pid_t child = child_start(check_when_told, &message);

	shmbuf_message_release(&message);
	churn(NULL);
	gate_signal(&to_child);
	child_join(child);
	shmbuf_channel_close(listener);
	shmbuf_channel_close(peer);
}

static void hold_in_grandchild(void *context)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);
	struct shmbuf_message message;

	(void)context;
	assert_ok(shmbuf_channel_recv(channel, &message, PATIENCE));
	if (!fork()) {
		alarm((unsigned)PATIENCE);
		check_when_told(&message);
		_exit(0);
	}
	gate_signal(&to_parent);
	sleep_until_killed();
}

TEST(a_death_is_seen_while_a_forked_child_lives_and_what_that_holds_stays)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	pid_t child = child_start(hold_in_grandchild, NULL);

	send_numbered(listener, 1, WORDS);
	gate_wait(&to_parent);
	child_kill(child);
	assert_death(listener, child);
	churn(NULL);
	gate_signal(&to_child);
	close(to_parent.fds[1]);
	to_parent.fds[1] = -1;
	gate_wait(&to_parent);
	shmbuf_channel_close(listener);
}

static void use_inherited(void *channel)
{
	struct shmbuf_message message = { 0 };

	assert_fails(shmbuf_channel_send(channel, &message, NULL, 0), EBADF, "parent process");
	assert_fails(shmbuf_channel_recv(channel, &message, 0), EBADF, "parent process");
	assert_int_equal(count_mappings("shmbuf-link"), 0);
	shmbuf_channel_close(channel);
}

TEST(an_inherited_channel_is_inert)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);

	send_numbered(peer, 1, 1);
	child_join(child_start(use_inherited, peer));
	child_join(child_start(use_inherited, listener));
	send_numbered(peer, 2, 1);
	assert_int_equal(receive_number(listener), 1);
	assert_int_equal(receive_number(listener), 2);
	shmbuf_channel_close(listener);
	shmbuf_channel_close(peer);
}

static void send_five_and_die(void *context)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);

	(void)context;
	/* Sizes of each class, so that several descriptors are still in the socket. */
	for (int number = 0; number < 5; number++)
		send_numbered(channel, number, 36 << 4 * number);
	gate_signal(&to_parent);
	sleep_until_killed();
}

TEST(a_killed_senders_messages_arrive_and_then_its_memory_goes)
{
	shmbuf_pool_trim(NULL);

	int segments = count_mappings(SEGMENT);
	struct shmbuf_channel *listener = listen_fresh(NULL);
	int fds = count_open_fds() + 1; /* with the doorbell, if it is shared */

	for (int accepted = 0; accepted < 2; accepted++) {
		pid_t child = child_start(send_five_and_die, NULL);
		struct shmbuf_message held;

		/* A record that the sender never read makes its death a reset. */
		if (accepted) {
			assert_ok(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
			send_numbered(listener, 0, 1);
		}
		gate_wait(&to_parent);
		child_kill(child);
		assert_ok(shmbuf_channel_recv(listener, &held, PATIENCE));
		for (uint64_t number = 1; number < 5; number++)
			assert_int_equal(receive_number(listener), number);
		assert_death(listener, child);
		assert_stream_ends(listener);
		assert_int_equal(count_mappings(SEGMENT), segments + 1);
		assert_int_equal(number_of(&held), 0);
		shmbuf_message_release(&held);
		assert_int_equal(count_mappings(SEGMENT), segments);
		assert_eventually(!count_mappings("shmbuf-link") && count_open_fds() <= fds);
	}
	shmbuf_channel_close(listener);
}

static void take_one_and_hang(void *context)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);
	struct shmbuf_message message;

	(void)context;
	assert_ok(shmbuf_channel_recv(channel, &message, PATIENCE));
	gate_signal(&to_parent);
	sleep_until_killed();
}

static void kill_soon(void *victim)
{
	usleep(30000);
	kill(*(pid_t *)victim, SIGKILL);
}

TEST(a_waiting_sender_is_told_how_much_a_dead_receiver_missed)
{
	struct shmbuf_channel_options options = { .depth = 3 };

	assert_ok(shmbuf_pool_create(NULL, &options.pool));

	struct shmbuf_channel *listener = listen_fresh(&options);
	pid_t child = child_start(take_one_and_hang, NULL);

	for (uint64_t number = 0; number < 4; number++)
		send_numbered(listener, number, WORDS);

	pid_t killer = child_start(kill_soon, &child);

	assert_fails(try_send_numbered(listener, 4, WORDS, NULL, SHMBUF_FOREVER), EOWNERDEAD,
		     "3 messages were not delivered");
	assert_int_equal(shmbuf_last_dead_peer().undelivered, 3);
	assert_fails(try_send_numbered(listener, 4, WORDS, NULL, 0), EPIPE, "every peer");
	assert_int_equal(stats_of(options.pool).live, 0);
	assert_int_equal(stats_of(options.pool).retired, 0);
	child_join(killer);
	child_kill(child);
	shmbuf_channel_close(listener);
	shmbuf_pool_destroy(options.pool);
}

TEST(a_stopped_or_dead_peer_does_not_hold_up_another)
{
	struct shmbuf_channel *listener =
		listen_fresh(&(struct shmbuf_channel_options){ .mode = SHMBUF_LATEST });
	pid_t child = child_start(take_one_and_hang, NULL);

	assert_ok(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
	kill(child, SIGSTOP);

	struct shmbuf_channel *peer = connect_to_current(NULL);

	for (uint64_t number = 0; number < 600; number++) {
		if (number == 300) {
			child_kill(child);
			assert_death(listener, child);
		}
		assert_ok(try_send_numbered(listener, number, 1, NULL, 0));
		send_numbered(peer, receive_number(peer), 1);
		assert_int_equal(receive_number(listener), number);
	}
	shmbuf_channel_close(listener);
	shmbuf_channel_close(peer);
}

TEST(a_connector_hears_of_a_listener_that_died_before_accepting_it)
{
	struct shmbuf_channel *listener;
	pid_t child;

	fresh_name();
	if (!(child = fork())) {
		shmbuf_channel_listen(channel_name, NULL, &listener);
		sleep_until_killed();
	}

	struct shmbuf_channel *peer = connect_to_current(NULL);

	send_numbered(peer, 0, 1);
	child_kill(child);
	assert_fails(shmbuf_channel_flush(peer, PATIENCE), EOWNERDEAD,
		     "1 message was not delivered");
	assert_stream_ends(peer);
	shmbuf_channel_close(peer);
}

TEST(a_receiver_lets_go_of_segments_that_their_pool_has_dropped)
{
	struct shmbuf_channel_options options = { 0 };

	assert_ok(shmbuf_pool_create(NULL, &options.pool));

	int segments = count_mappings(SEGMENT);
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(&options);

	send_numbered(peer, 0, WORDS);
	receive_number(listener);
	assert_int_equal(count_mappings(SEGMENT), segments + 2);
	shmbuf_pool_trim(options.pool);
	assert_eventually(count_mappings(SEGMENT) == segments);
	shmbuf_channel_close(listener);
	shmbuf_channel_close(peer);
	shmbuf_pool_destroy(options.pool);
}

TEST(a_pool_over_its_budget_names_the_peer_that_holds_it)
{
	struct shmbuf_channel_options options = { 0 };
	struct shmbuf_buffer *buffer;
	char holder[64];

	assert_ok(shmbuf_pool_create(&(struct shmbuf_pool_options){ .budget = 4 * MIB },
				     &options.pool));

	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(&options);

	send_numbered(peer, 0, 3 * MIB / 8);
	snprintf(holder, sizeof(holder), "3 MiB with peer 1 (pid %d)", getpid());
	assert_fails(shmbuf_pool_alloc(options.pool, 3 * MIB, &buffer), ENOMEM, holder);
	receive_number(listener);
	assert_ok(shmbuf_pool_alloc(options.pool, 3 * MIB, &buffer));
	shmbuf_buffer_unref(buffer);
	shmbuf_channel_close(listener);
	shmbuf_channel_close(peer);
	shmbuf_pool_destroy(options.pool);
}

static void send_when_told(void *unused)
{
	(void)unused;
	gate_wait(&to_child);
	send_numbered(connect_to_current(NULL), 7, WORDS);
	sleep_until_killed();
}

static void receive_at_the_fd_limit(void *context)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	pid_t sender = child_start(send_when_told, NULL);
	struct shmbuf_message message;
	int last = -1, refusals = 0, err;

	(void)context;
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 64, 64 }), 0);
	for (int fd; (fd = open("/dev/null", O_RDONLY)) >= 0;)
		last = fd;
	gate_signal(&to_child);
	while ((err = shmbuf_channel_recv(listener, &message, PATIENCE))) {
		assert_fails(err, EMFILE, "many open files");
		if (last > refusals)
			close(last - refusals++);
	}
	assert_in_range(refusals, 1, 3);
	assert_int_equal(number_of(&message), 7);
	child_kill(sender);
}

TEST(running_out_of_descriptors_loses_no_message)
{
	child_join(child_start(receive_at_the_fd_limit, NULL));
}

#define WITH_GATES(test) cmocka_unit_test_setup_teardown(test, open_gates, close_gates)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_GATES(a_block_that_a_receivers_child_holds_is_not_reused),
		WITH_GATES(a_death_is_seen_while_a_forked_child_lives_and_what_that_holds_stays),
		WITH_GATES(an_inherited_channel_is_inert),
		WITH_GATES(a_killed_senders_messages_arrive_and_then_its_memory_goes),
		WITH_GATES(a_waiting_sender_is_told_how_much_a_dead_receiver_missed),
		WITH_GATES(a_stopped_or_dead_peer_does_not_hold_up_another),
		WITH_GATES(a_connector_hears_of_a_listener_that_died_before_accepting_it),
		WITH_GATES(a_receiver_lets_go_of_segments_that_their_pool_has_dropped),
		WITH_GATES(a_pool_over_its_budget_names_the_peer_that_holds_it),
		WITH_GATES(running_out_of_descriptors_loses_no_message),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
