/* Everything that threads may share, used by several at once. README.md says how to add TSan. */
#include "tests/faults/faults_support.h"

#include "shmbuf/base/threads.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define THREADS 6
#define SENDERS 2

static struct shmbuf_channel *listener, *connector;
static struct shmbuf_pool *pool;
static _Atomic long rounds_left;
static long messages_each;

struct job {
	void (*body)(size_t index);
	size_t index;
};

static void *run_job(void *context)
{
	struct job *job = context;

	job->body(job->index);
	return NULL;
}

/* cmocka cannot catch a failure in another thread. */
static void run_threads(void (*body)(size_t index))
{
	pthread_t threads[THREADS];
	struct job jobs[THREADS];

	setenv("CMOCKA_TEST_ABORT", "1", 1);
	for (size_t i = 0; i < THREADS; i++) {
		jobs[i] = (struct job){ body, i };
		assert_int_equal(pthread_create(&threads[i], NULL, run_job, &jobs[i]), 0);
	}
	for (size_t i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
}

/* So that one thread releases what another has received. */
static void pass_on(struct shmbuf_message *message)
{
	static struct shmbuf_message *_Atomic place;
	struct shmbuf_message *earlier = atomic_exchange(&place, message);

	if (earlier)
		patterned_check(earlier);
	shmbuf_message_release(earlier);
	free(earlier);
}

static void send_patterned(struct shmbuf_channel *channel, uint64_t first)
{
	for (long i = 0; i < messages_each; i++) {
		struct shmbuf_message message;

		patterned_make(&message, first + i, pool, NULL);
		assert_ok(shmbuf_channel_send(channel, &message, NULL, PATIENCE));
		shmbuf_message_release(&message);
	}
}

static void receive_patterned(struct shmbuf_channel *channel, long count, bool as_event_loop)
{
	struct pollfd readable = { shmbuf_channel_fd(channel), POLLIN };

	while (count) {
		struct shmbuf_message *message = malloc(sizeof(*message));

		if (as_event_loop && !shmbuf_channel_prepare_poll(channel))
			assert_int_equal(TEMP_FAILURE_RETRY(poll(&readable, 1, PATIENCE * 1000)),
					 1);

		int err = shmbuf_channel_recv(channel, message, as_event_loop ? 0 : PATIENCE);

		if (err == -ETIMEDOUT && as_event_loop) {
			free(message);
			continue;
		}
		assert_ok(err);
		patterned_check(message);
		pass_on(message);
		count--;
	}
}

static void meddle(void)
{
	struct shmbuf_channel *other;
	struct shmbuf_buffer *buffer;
	char name[48];

	snprintf(name, sizeof(name), "test-meddler-%d", getpid());
	while (rounds_left) {
		assert_int_equal(shmbuf_channel_peers(listener, &(struct shmbuf_peer){ 0 }, 1), 1);
		assert_ok(shmbuf_channel_listen(name, NULL, &other));
		shmbuf_pool_trim(pool);
		assert_fails(shmbuf_pool_alloc(pool, GIB, &buffer), ENOMEM, "its budget is");
		shmbuf_channel_close(other);
		usleep(1000);
	}
}

static void talk_both_ways(size_t index)
{
	if (index < SENDERS)
		send_patterned(connector, index << 32);
	else if (index == SENDERS)
		receive_patterned(listener, SENDERS * messages_each, false);
	else if (index == SENDERS + 1)
		send_patterned(listener, 0);
	else if (index == SENDERS + 2)
		receive_patterned(connector, messages_each, true);
	else
		meddle();
	if (index < THREADS - 1)
		rounds_left--;
}

static void open_channels(enum shmbuf_mode mode)
{
	assert_ok(shmbuf_pool_create(&(struct shmbuf_pool_options){ .budget = 256 * MIB }, &pool));

	struct shmbuf_channel_options options = { .depth = 3, .pool = pool };

	options.mode = mode;
	listener = listen_fresh(&options);
	options.mode = SHMBUF_BROADCAST;
	connector = connect_to_current(&options);
	assert_ok(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
	messages_each = effort(300, 10000);
}

static void close_channels(struct holdings before)
{
	pass_on(NULL);
	shmbuf_channel_close(connector);
	shmbuf_channel_close(listener);
	assert_int_equal(stats_of(pool).live, 0);
	shmbuf_pool_destroy(pool);
	assert_holdings(before);
}

TEST(threads_send_receive_poll_and_trim_on_both_ends_of_a_channel)
{
	struct holdings before = holdings_count();

	open_channels(SHMBUF_BROADCAST);
	rounds_left = THREADS - 1;
	run_threads(talk_both_ways);
	close_channels(before);
}

static struct shmbuf_message kept;

/* Each goes on until the channel is shut down under it. */
static void share_one_tensor(size_t index)
{
	struct shmbuf_send_options keep = { .transfer = SHMBUF_KEEP };
	struct shmbuf_message message;
	int err = 0;

	while (!err) {
		if (index < SENDERS) {
			err = shmbuf_channel_send(listener, &kept, &keep, PATIENCE);
		} else if (!(err = shmbuf_channel_recv(connector, &message, PATIENCE))) {
			assert_int_equal(patterned_check(&message), 1);
			shmbuf_message_release(&message);
			if (--rounds_left == 0)
				shmbuf_channel_shutdown(connector);
		}
	}
	if (index >= SENDERS)
		shmbuf_channel_shutdown(listener);
	assert_true(err == -EBADF || (err == -EPIPE && index < SENDERS));
}

TEST(threads_send_one_kept_tensor_until_a_shutdown)
{
	for (enum shmbuf_mode mode = SHMBUF_SHARE; mode <= SHMBUF_LATEST; mode++) {
		struct holdings before = holdings_count();

		open_channels(mode);
		rounds_left = mode == SHMBUF_LATEST ? effort(20, 1000) : messages_each;
		patterned_make(&kept, 1, pool, NULL);
		run_threads(share_one_tensor);
		shmbuf_message_release(&kept);
		close_channels(before);
	}
}

static void count_task(void *context, size_t index)
{
	((uint8_t *)context)[index]++;
}

static void use_workers(size_t index)
{
	static const char *const specs[] = { "bf16", "int8", "lossless" };
	struct shmbuf_tensor ones, encoded;

	assert_ok(shmbuf_tensor_alloc(&ones, NULL, SHMBUF_FLOAT32, 1, &(int64_t){ 300000 }));
	for (int64_t i = 0; i < ones.shape[0]; i++)
		((float *)ones.data)[i] = 127;
	for (long round = 0; round < effort(3, 100); round++) {
		struct shmbuf_tensor sum = { 0 };
		uint8_t runs[64] = { 0 };

		shmbuf_set_num_threads(1 + (index + round) % 4);
		parallel_for(sizeof(runs), count_task, runs);
		for (size_t i = 0; i < sizeof(runs); i++)
			assert_int_equal(runs[i], 1);
		assert_ok(shmbuf_encode(&encoded, &ones, specs[index % ARRAY_SIZE(specs)], NULL));
		assert_ok(shmbuf_accumulate(&sum, (struct shmbuf_tensor[]){ ones, encoded }, 2,
					    NULL));
		for (int64_t i = 0; i < sum.shape[0]; i += 997)
			assert_true(((float *)sum.data)[i] == 254);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&sum);
	}
	shmbuf_tensor_release(&ones);
}

TEST(threads_compete_for_the_workers)
{
	run_threads(use_workers);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(threads_send_receive_poll_and_trim_on_both_ends_of_a_channel),
		cmocka_unit_test(threads_send_one_kept_tensor_until_a_shutdown),
		cmocka_unit_test(threads_compete_for_the_workers),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
