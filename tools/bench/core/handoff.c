/* The time from one process's allocation to another's release. */
#include "shmbuf/base/futex.h"
#include "shmbuf/base/util.h"
#include "tools/bench/core/iceoryx.h"

#include <stdatomic.h>
#include <stdio.h>

#define SLEEP_PAUSE 300e-6
#define LONG_SLEEP_PAUSE 5e-3 /* by when the receiver has gone from its futex to io_uring */

static struct shmbuf_channel *channel;
static int64_t tensor_bytes;

static void open_channel(int side)
{
	channel = bench_channel(side, NULL);
}

static void send_tensor(int side)
{
	struct shmbuf_entry entry;

	(void)side;
	entry.name = "x";
	bench_check(shmbuf_tensor_alloc(&entry.tensor, NULL, SHMBUF_UINT8, 1, &tensor_bytes));
	bench_check(shmbuf_channel_send(channel, &(struct shmbuf_message){ &entry, 1 }, NULL, 30));
}

static void receive_tensor(int side)
{
	struct shmbuf_message message;

	(void)side;
	bench_check(shmbuf_channel_recv(channel, &message, 30));
	shmbuf_message_release(&message);
}

static void close_channel(int side)
{
	(void)side;
	shmbuf_channel_close(channel);
	shmbuf_pool_trim(NULL);
}

static const struct player tensors = { "shmbuf", open_channel, send_tensor, receive_tensor,
				       close_channel };

static struct word {
	_Alignas(128) _Atomic uint32_t count;
} *words;
static uint32_t words_sent, words_seen;

static void reset_words(int side)
{
	words_sent = words[side].count;
	words_seen = words_sent;
}

static void store_word(int side)
{
	atomic_store_explicit(&words[side].count, ++words_sent, memory_order_release);
}

static void spin_on_word(int side)
{
	while (atomic_load_explicit(&words[!side].count, memory_order_acquire) == words_seen)
		;
	words_seen++;
}

static void wake_futex(int side)
{
	store_word(side);
	futex_wake_all(&words[side].count);
}

static void sleep_on_futex(int side)
{
	while (words[!side].count == words_seen)
		futex_wait(&words[!side].count, words_seen, -1);
	words_seen++;
}

static void measure_idling(void)
{
	struct shmbuf_channel *listener = bench_channel(0, NULL), *peer;
	struct shmbuf_message message;
	char name[64];

	snprintf(name, sizeof(name), "bench-%d", getpid());
	bench_check(shmbuf_channel_connect(name, NULL, 0, &peer));

	int64_t start = clock_read_ns(CLOCK_PROCESS_CPUTIME_ID);

	shmbuf_channel_recv(listener, &message, 1);
	bench_report_amount("% of a core",
			    (double)(clock_read_ns(CLOCK_PROCESS_CPUTIME_ID) - start) / NS_PER_S *
				    100,
			    "the limit", 1);
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
}

BENCH_GROUP(handoff)
{
	static const struct {
		const char *name;
		int64_t bytes;
	} sizes[] = {
		{ "4KiB", 4 * KIB }, { "1MiB", MIB }, { "64MiB", 64 * MIB }, { "1GiB", GIB }
	};
	const struct player line = { "a cache line", reset_words, store_word, spin_on_word };
	const struct player futex = { "a futex", reset_words, wake_futex, sleep_on_futex };

	words = bench_shared_memory(2 * sizeof(*words));
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		tensor_bytes = sizes[i].bytes;
		if (bench_case("handoff/poll/%s", sizes[i].name))
			ping_pong(&tensors, &line, 0);
	}
	tensor_bytes = 4 * KIB;
	if (bench_case("handoff/poll/iceoryx"))
		ping_pong_with_iceoryx(&tensors);
	if (bench_case("handoff/sleep"))
		ping_pong(&tensors, &futex, SLEEP_PAUSE);
	if (bench_case("handoff/sleep/after-5ms"))
		ping_pong(&tensors, &futex, LONG_SLEEP_PAUSE);
	if (bench_case("handoff/idle"))
		measure_idling();
}
