#include "tests/ipc/ipc_support.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

char channel_name[128];

const char *fresh_name(void)
{
	static unsigned count;

	snprintf(channel_name, sizeof(channel_name), "test-%d-%u", getpid(), count++);
	return channel_name;
}

struct shmbuf_channel *listen_fresh(const struct shmbuf_channel_options *options)
{
	struct shmbuf_channel *channel;

	assert_ok(shmbuf_channel_listen(fresh_name(), options, &channel));
	return channel;
}

struct shmbuf_channel *connect_to_current(const struct shmbuf_channel_options *options)
{
	struct shmbuf_channel *channel;

	assert_ok(shmbuf_channel_connect(channel_name, options, PATIENCE, &channel));
	return channel;
}

static uint64_t word_of(uint64_t number, int64_t index)
{
	return (number + 1) * 0x9e3779b97f4a7c15 + index;
}

struct shmbuf_tensor numbered_tensor(struct shmbuf_pool *pool, uint64_t number, int64_t words)
{
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_tensor_alloc(&tensor, pool, SHMBUF_UINT64, 1, &words));
	for (int64_t i = 0; i < words; i++)
		((uint64_t *)tensor.data)[i] = word_of(number, i);
	return tensor;
}

void assert_numbered(const struct shmbuf_tensor *tensor, uint64_t number)
{
	assert_int_equal(tensor->dtype, SHMBUF_UINT64);
	for (int64_t i = 0; i < tensor->shape[0]; i++)
		if (((const uint64_t *)tensor->data)[i] != word_of(number, i))
			fail_msg("word %lld of tensor %llu is wrong", (long long)i,
				 (unsigned long long)number);
}

int try_send_numbered(struct shmbuf_channel *channel, uint64_t number, int64_t words,
		      const struct shmbuf_send_options *options, double timeout)
{
	struct shmbuf_pool *pool;
	int err = shmbuf_channel_pool(channel, &pool);

	if (err)
		return err;

	struct shmbuf_entry entry = { "x", numbered_tensor(pool, number, words) };
	struct shmbuf_message message = { &entry, 1, &number, sizeof(number) };

	err = shmbuf_channel_send(channel, &message, options, timeout);
	shmbuf_tensor_release(&entry.tensor);
	return err;
}

void send_numbered(struct shmbuf_channel *channel, uint64_t number, int64_t words)
{
	assert_ok(try_send_numbered(channel, number, words, NULL, PATIENCE));
}

uint64_t number_of(const struct shmbuf_message *message)
{
	uint64_t number;

	assert_int_equal(message->count, 1);
	assert_int_equal(message->meta_size, sizeof(number));
	memcpy(&number, message->meta, sizeof(number));
	assert_numbered(&message->entries[0].tensor, number);
	return number;
}

uint64_t receive_number(struct shmbuf_channel *channel)
{
	struct shmbuf_message message;

	assert_ok(shmbuf_channel_recv(channel, &message, PATIENCE));

	uint64_t number = number_of(&message);

	shmbuf_message_release(&message);
	return number;
}

void assert_no_message(struct shmbuf_channel *channel)
{
	struct shmbuf_message message;

	assert_fails(shmbuf_channel_recv(channel, &message, 0), ETIMEDOUT, "waiting for a message");
}

void assert_stream_ends(struct shmbuf_channel *channel)
{
	struct shmbuf_message message;

	assert_fails(shmbuf_channel_recv(channel, &message, PATIENCE), EPIPE, "has closed");
}

struct gate gate_open(void)
{
	struct gate gate;

	assert_int_equal(pipe(gate.fds), 0);
	return gate;
}

void gate_signal(struct gate *gate)
{
	assert_int_equal(write(gate->fds[1], "", 1), 1);
}

void gate_wait(struct gate *gate)
{
	char byte;

	assert_int_equal(read(gate->fds[0], &byte, 1), 1);
}

void gate_close(struct gate *gate)
{
	close(gate->fds[0]);
	close(gate->fds[1]);
}

void sleep_until_killed(void)
{
	for (;;)
		pause();
}

void *shared_memory(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	assert_true(memory != MAP_FAILED);
	return memory;
}

struct shmbuf_pool_stats stats_of(struct shmbuf_pool *pool)
{
	struct shmbuf_pool_stats stats;

	assert_ok(shmbuf_pool_get_stats(pool, &stats));
	return stats;
}
