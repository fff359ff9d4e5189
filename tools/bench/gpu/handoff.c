/*
 * Allocate GPU memory, queue a write to it, send it, and have another process receive and release
 * it. The limit is the same write, followed by a word that the other process spins on.
 */
#include "cudadrv/memory/memory.h"
#include "tools/bench/core/ping_pong.h"
#include "tools/bench/gpu/rig.h"

#include <sched.h>

#define TIMEOUT 60.0
#define WORDS_SIZE (64 * KIB)
#define WORDS_APART 64

/* Any pause makes ping_pong() time a few hundred single trips, and not many thousands. */
#define PAUSE 1e-6

static int64_t size;
static struct shmbuf_channel *channel;
static struct shmbuf_pool *pool;

static _Atomic uint32_t *words;
static uint32_t sent, received;
static CUdeviceptr scratch;

static void touch(CUdeviceptr memory)
{
	bench_check(CU(MemsetD8Async, memory, 1, sizeof(uint32_t), NULL));
}

/* The simulator leaves queued work for a millisecond unless something waits for it. */
static void hurry(void)
{
	if (rig_is_simulated())
		rig_finish();
}

static void open_channel(int side)
{
	channel = bench_channel(side, NULL);
	bench_check(shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = GPU0 }, &pool));
}

static void send_tensor(int side)
{
	struct shmbuf_entry entry = { "x" };

	(void)side;
	bench_check(shmbuf_tensor_alloc(&entry.tensor, pool, SHMBUF_UINT8, 1, &size));
	touch(device_address(entry.tensor.data));
	bench_check(
		shmbuf_channel_send(channel, &(struct shmbuf_message){ &entry, 1 }, NULL, TIMEOUT));
	hurry();
}

static void receive_tensor(int side)
{
	struct shmbuf_message message;

	(void)side;
	bench_check(shmbuf_channel_recv(channel, &message, TIMEOUT));
	shmbuf_message_release(&message);
}

static void close_channel(int side)
{
	(void)side;
	shmbuf_channel_close(channel);
}

static void open_words(int side)
{
	(void)side;
	scratch = rig_device_memory(sizeof(uint32_t));
	bench_check(pages_register(GPU0, (void *)words, WORDS_SIZE));
}

static void send_word(int side)
{
	CUdeviceptr word;

	touch(scratch);
	bench_check(CU(MemHostGetDevicePointer, &word, (void *)&words[side ? WORDS_APART : 0], 0));
	bench_check(CU(StreamWriteValue32, NULL, word, ++sent, CU_STREAM_WRITE_VALUE_DEFAULT));
	hurry();
}

static void receive_word(int side)
{
	for (received++; words[side ? 0 : WORDS_APART] != received;)
		sched_yield();
}

static void close_words(int side)
{
	(void)side;
	rig_finish();
}

static void compare(void *context)
{
	static const struct player ours = { "shmbuf", open_channel, send_tensor, receive_tensor,
					    close_channel };
	static const struct player bare = { "a bare completion word", open_words, send_word,
					    receive_word, close_words };

	size = (int64_t)rig_size(*(uint64_t *)context);
	words = bench_shared_memory(WORDS_SIZE);
	ping_pong(&ours, &bare, PAUSE);
}

BENCH_GROUP(gpu_handoff)
{
	gpu_case(1, compare, &(uint64_t){ 4 * KIB }, "handoff/4KiB");
	gpu_case(1, compare, &(uint64_t){ 16 * MIB }, "handoff/16MiB");
	gpu_case(1, compare, &(uint64_t){ 1024 * MIB }, "handoff/1GiB");
}
