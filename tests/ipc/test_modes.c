/* Who gets a message, and what a full queue does. */
#include "tests/ipc/ipc_support.h"

#include <stdatomic.h>
#include <stdlib.h>

#define LARGE_WORDS 1024

static int fill_queue(struct shmbuf_channel *channel, int64_t words)
{
	int count = 0, err;

	while (!(err = try_send_numbered(channel, count, words, NULL, 0)))
		count++;
	assert_fails(err, ETIMEDOUT, "to take messages");
	return count;
}

static void close_all(struct shmbuf_channel *a, struct shmbuf_channel *b, struct shmbuf_channel *c)
{
	shmbuf_channel_close(a);
	shmbuf_channel_close(b);
	shmbuf_channel_close(c);
}

TEST(the_lower_depth_that_was_set_holds)
{
	static const struct {
		unsigned listener, connector;
		int64_t words;
		int room;
	} cases[] = {
		{ 0, 0, LARGE_WORDS, SHMBUF_DEFAULT_DEPTH },
		{ 0, 0, 1, SHMBUF_DEFAULT_SMALL_DEPTH },
		{ 1, 0, 1, 1 },
		{ 0, 3, 1, 3 },
		{ 5, 9, 1, 5 },
		{ 1000, 0, LARGE_WORDS, 1000 },
		{ SHMBUF_MAX_DEPTH, SHMBUF_MAX_DEPTH, 1, SHMBUF_MAX_DEPTH },
	};

	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
		struct shmbuf_channel *ends[2];

		ends[0] = listen_fresh(
			&(struct shmbuf_channel_options){ .depth = cases[i].listener });
		ends[1] = connect_to_current(
			&(struct shmbuf_channel_options){ .depth = cases[i].connector });
		assert_ok(shmbuf_channel_wait_peers(ends[0], 1, PATIENCE));
		for (int round = 0; round < 4; round++) {
			assert_int_equal(fill_queue(ends[round % 2], cases[i].words),
					 cases[i].room);
			for (int number = 0; number < cases[i].room; number++)
				assert_int_equal(receive_number(ends[1 - round % 2]), number);
		}
		close_all(ends[0], ends[1], NULL);
	}
}

TEST(a_queue_grows_to_the_listeners_depth_once_that_is_known)
{
	struct shmbuf_channel *listener =
		listen_fresh(&(struct shmbuf_channel_options){ .depth = 700 });
	struct shmbuf_channel *peer = connect_to_current(NULL);
	uint64_t sent = 0, taken = 0, longest = 0;

	for (int round = 0; round < 40; round++) {
		while (!try_send_numbered(peer, sent, 1, NULL, 0))
			sent++;
		longest = sent - taken;
		for (uint64_t count = 1 + random_below(longest); count; count--)
			assert_int_equal(receive_number(listener), taken++);
	}
	assert_int_equal(longest, 700);
	close_all(listener, peer, NULL);
}

TEST(broadcast_reaches_every_peer_read_only_or_none)
{
	struct shmbuf_channel *listener =
		listen_fresh(&(struct shmbuf_channel_options){ .depth = 2 });
	struct shmbuf_message message;
	struct shmbuf_tensor own;

	assert_fails(try_send_numbered(listener, 0, 1, NULL, 0.01), ETIMEDOUT, "a peer to connect");

	struct shmbuf_channel *early = connect_to_current(NULL);

	send_numbered(listener, 0, 1);

	struct shmbuf_channel *late = connect_to_current(NULL);

	send_numbered(listener, 1, 100000);
	assert_fails(try_send_numbered(listener, 2, 1, NULL, 0), ETIMEDOUT,
		     "waiting for peer 1 (pid");
	assert_ok(shmbuf_channel_recv(late, &message, PATIENCE));
	assert_true(message.entries[0].tensor.flags & SHMBUF_READ_ONLY);
	assert_ok(shmbuf_tensor_writable(&own, &message.entries[0].tensor, NULL));
	*(uint64_t *)own.data = 0;
	assert_no_message(late);
	assert_int_equal(receive_number(early), 0);
	assert_int_equal(receive_number(early), 1);
	shmbuf_tensor_release(&own);
	shmbuf_message_release(&message);
	close_all(listener, early, late);
}

TEST(share_gives_each_message_to_one_peer_with_room)
{
	struct shmbuf_channel *listener =
		listen_fresh(&(struct shmbuf_channel_options){ .mode = SHMBUF_SHARE, .depth = 2 });
	struct shmbuf_channel *stuck = connect_to_current(NULL), *busy = connect_to_current(NULL);

	assert_ok(shmbuf_channel_wait_peers(listener, 2, PATIENCE));
	assert_int_equal(fill_queue(listener, 1), 4);
	assert_int_equal(receive_number(busy), 1);
	assert_int_equal(receive_number(busy), 3);
	for (uint64_t number = 4; number < 50; number++) {
		send_numbered(listener, number, 1);
		assert_int_equal(receive_number(busy), number);
	}
	assert_int_equal(receive_number(stuck), 0);
	assert_int_equal(receive_number(stuck), 2);
	assert_no_message(stuck);
	close_all(listener, stuck, busy);
}

TEST(a_reply_goes_only_to_the_named_peer)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	struct shmbuf_channel *quiet = connect_to_current(NULL), *asker = connect_to_current(NULL);
	struct shmbuf_message question;

	send_numbered(asker, 1, 1);
	assert_ok(shmbuf_channel_recv(listener, &question, PATIENCE));

	struct shmbuf_send_options reply = { .to = question.peer };

	assert_ok(try_send_numbered(listener, 2, 1, &reply, 0));
	assert_int_equal(receive_number(asker), 2);
	assert_no_message(quiet);
	shmbuf_channel_close(asker);
	assert_fails(try_send_numbered(listener, 3, 1, &reply, 0), ENOTCONN, "peer 2 has left");
	shmbuf_message_release(&question);
	close_all(listener, quiet, NULL);
}

TEST(latest_skips_to_the_newest_and_serves_those_who_join_later)
{
	struct shmbuf_channel_options options = { .mode = SHMBUF_LATEST };

	assert_ok(shmbuf_pool_create(NULL, &options.pool));

	struct shmbuf_channel *listener = listen_fresh(&options);

	send_numbered(listener, 0, LARGE_WORDS);

	struct shmbuf_channel *slow = connect_to_current(NULL);

	assert_ok(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
	assert_int_equal(receive_number(slow), 0);
	for (uint64_t number = 1; number <= 1000; number++)
		assert_ok(try_send_numbered(listener, number, LARGE_WORDS, NULL, 0));
	assert_in_range(stats_of(options.pool).live, 1, 2 * LARGE_WORDS * sizeof(uint64_t));

	struct shmbuf_channel *late = connect_to_current(NULL);

	assert_ok(shmbuf_channel_wait_peers(listener, 2, PATIENCE));
	assert_int_equal(receive_number(late), 1000);
	assert_int_equal(receive_number(slow), 1000);
	assert_no_message(slow);
	close_all(listener, slow, late);
	shmbuf_pool_destroy(options.pool);
}

TEST(latest_keeps_its_order_with_addressed_messages)
{
	struct shmbuf_channel *listener =
		listen_fresh(&(struct shmbuf_channel_options){ .mode = SHMBUF_LATEST });
	struct shmbuf_channel *peer = connect_to_current(NULL);
	struct shmbuf_send_options addressed = { .to = 1 };

	assert_ok(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
	assert_ok(try_send_numbered(listener, 0, 1, &addressed, 0));
	send_numbered(listener, 1, 1);
	send_numbered(listener, 2, 1);
	assert_ok(try_send_numbered(listener, 3, 1, &addressed, 0));
	shmbuf_channel_close(listener);
	assert_int_equal(receive_number(peer), 0);
	assert_int_equal(receive_number(peer), 2);
	assert_int_equal(receive_number(peer), 3);
	assert_stream_ends(peer);
	shmbuf_channel_close(peer);
}

#define RACE_MESSAGES 30000

static void follow_latest(void *context)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);

	(void)context;
	for (uint64_t seen = 0; seen != RACE_MESSAGES;) {
		uint64_t number = receive_number(channel);

		assert_true(number > seen);
		seen = number;
	}
	shmbuf_channel_close(channel);
}

TEST(latest_is_whole_and_ascending_under_a_racing_sender)
{
	struct shmbuf_channel *listener =
		listen_fresh(&(struct shmbuf_channel_options){ .mode = SHMBUF_LATEST });
	pid_t readers[] = { child_start(follow_latest, NULL), child_start(follow_latest, NULL) };

	assert_ok(shmbuf_channel_wait_peers(listener, 2, PATIENCE));
	for (uint64_t number = 1; number <= RACE_MESSAGES; number++)
		send_numbered(listener, number, 1 + (int64_t)random_below(300));
	assert_ok(shmbuf_channel_flush(listener, PATIENCE));
	child_join(readers[0]);
	child_join(readers[1]);
	shmbuf_channel_close(listener);
}

static void take_shares(void *counts)
{
	struct shmbuf_channel *channel = connect_to_current(NULL);
	struct shmbuf_message message;
	int err;

	while (!(err = shmbuf_channel_recv(channel, &message, PATIENCE))) {
		((_Atomic uint8_t *)counts)[number_of(&message)]++;
		shmbuf_message_release(&message);
	}
	assert_fails(err, EPIPE, "closed");
}

TEST(share_delivers_every_message_once_among_processes)
{
	struct shmbuf_channel *listener =
		listen_fresh(&(struct shmbuf_channel_options){ .mode = SHMBUF_SHARE, .depth = 8 });
	uint8_t *counts = shared_memory(RACE_MESSAGES);
	pid_t workers[3];

	for (size_t i = 0; i < 3; i++)
		workers[i] = child_start(take_shares, counts);
	assert_ok(shmbuf_channel_wait_peers(listener, 3, PATIENCE));
	for (uint64_t number = 0; number < RACE_MESSAGES / 4; number++)
		send_numbered(listener, number, 1 + (int64_t)random_below(300));
	shmbuf_channel_close(listener);
	for (size_t i = 0; i < 3; i++)
		child_join(workers[i]);
	for (size_t number = 0; number < RACE_MESSAGES / 4; number++)
		assert_int_equal(counts[number], 1);
}

TEST(a_flooding_peer_does_not_starve_another)
{
	struct shmbuf_channel *listener = listen_fresh(NULL);
	struct shmbuf_channel *flood = connect_to_current(NULL), *rare = connect_to_current(NULL);
	int waited = 0;

	assert_ok(shmbuf_channel_wait_peers(listener, 2, PATIENCE));
	send_numbered(rare, 1, 1);
	do
		send_numbered(flood, 0, 1);
	while (receive_number(listener) == 0 && ++waited < 10000);
	assert_in_range(waited, 0, SHMBUF_DEFAULT_SMALL_DEPTH);
	close_all(listener, flood, rare);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_lower_depth_that_was_set_holds),
		cmocka_unit_test(a_queue_grows_to_the_listeners_depth_once_that_is_known),
		cmocka_unit_test(broadcast_reaches_every_peer_read_only_or_none),
		cmocka_unit_test(share_gives_each_message_to_one_peer_with_room),
		cmocka_unit_test(a_reply_goes_only_to_the_named_peer),
		cmocka_unit_test(latest_skips_to_the_newest_and_serves_those_who_join_later),
		cmocka_unit_test(latest_keeps_its_order_with_addressed_messages),
		cmocka_unit_test(latest_is_whole_and_ascending_under_a_racing_sender),
		cmocka_unit_test(share_delivers_every_message_once_among_processes),
		cmocka_unit_test(a_flooding_peer_does_not_starve_another),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
