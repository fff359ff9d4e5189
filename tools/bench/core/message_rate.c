/* Small messages in a stream, from one sender and from many, at the default depth. */
#include "tools/bench/core/ping_pong.h"

#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define PAYLOAD 64
#define MESSAGES (1 << 21)
#define SOCKET_MESSAGES (1 << 18)
#define MANY_SENDERS 64
#define ROUNDS 5

struct stream {
	int senders;
	bool as_tensor; /* else as the message's opaque bytes */
};

static volatile char sink;

static void send_stream(void *context)
{
	const struct stream *stream = context;
	struct shmbuf_channel *channel = bench_channel(1, NULL);
	struct shmbuf_entry entry = { "x" };
	struct shmbuf_message message, go;
	char payload[PAYLOAD] = { 0 };

	message = stream->as_tensor ? (struct shmbuf_message){ &entry, 1 }
				    : (struct shmbuf_message){ NULL, 0, payload, PAYLOAD };
	if (stream->senders == 1)
		bench_pin(1);
	for (int i = -1; i < MESSAGES / stream->senders; i++) {
		if (stream->as_tensor) {
			bench_check(shmbuf_tensor_alloc(&entry.tensor, NULL, SHMBUF_UINT8, 1,
							&(int64_t){ PAYLOAD }));
			memcpy(entry.tensor.data, payload, PAYLOAD);
		}
		bench_check(shmbuf_channel_send(channel, &message, NULL, 30));
		if (i < 0)
			bench_check(shmbuf_channel_recv(channel, &go, 30));
	}
	/* Exits would be timed too if the first to finish did not wait for the last. */
	shmbuf_channel_recv(channel, &go, 30);
}

static void receive_stream(struct shmbuf_channel *channel, int count)
{
	struct shmbuf_message message;

	for (int i = 0; i < count; i++) {
		bench_check(shmbuf_channel_recv(channel, &message, 30));
		sink = *(const char *)(message.count ? message.entries[0].tensor.data
						     : message.meta);
		shmbuf_message_release(&message);
	}
}

static double time_stream(struct stream stream)
{
	struct shmbuf_channel *channel = bench_channel(0, NULL);
	pid_t senders[MANY_SENDERS];

	for (int i = 0; i < stream.senders; i++)
		senders[i] = bench_fork(send_stream, &stream);
	if (stream.senders == 1)
		bench_pin(0);
	receive_stream(channel, stream.senders);

	double start = bench_now();

	bench_check(shmbuf_channel_send(channel, &(struct shmbuf_message){ 0 }, NULL, 30));
	receive_stream(channel, MESSAGES);

	double seconds = bench_now() - start;

	shmbuf_channel_close(channel);
	for (int i = 0; i < stream.senders; i++)
		bench_join(senders[i]);
	bench_unpin();
	return seconds / MESSAGES;
}

static void write_stream(void *socket)
{
	char payload[PAYLOAD] = { 0 };

	bench_pin(1);
	for (int i = 0; i <= SOCKET_MESSAGES; i++)
		if (write(*(int *)socket, payload, PAYLOAD) != PAYLOAD)
			err(1, "write");
}

static double time_socket(void)
{
	char payload[PAYLOAD];
	double start = 0;
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends))
		err(1, "socketpair");

	pid_t writer = bench_fork(write_stream, &ends[1]);

	bench_pin(0);
	for (int i = 0; i <= SOCKET_MESSAGES; i++) {
		if (read(ends[0], payload, PAYLOAD) != PAYLOAD)
			err(1, "read");
		start = i ? start : bench_now();
	}

	double seconds = bench_now() - start;

	bench_join(writer);
	bench_unpin();
	close(ends[0]);
	close(ends[1]);
	return seconds / SOCKET_MESSAGES;
}

static void compare_streams(struct stream stream)
{
	double ours[ROUNDS], theirs[ROUNDS];

	for (int round = 0; round < ROUNDS; round++) {
		ours[round] = time_stream(stream);
		theirs[round] = stream.senders == 1
					? time_socket()
					: time_stream((struct stream){ 1, stream.as_tensor });
	}
	bench_report(bench_median(ours, ROUNDS),
		     stream.senders == 1 ? "a Unix socket" : "one sender",
		     bench_median(theirs, ROUNDS));
}

BENCH_GROUP(message_rate)
{
	for (int as_tensor = 0; as_tensor < 2; as_tensor++) {
		const char *kind = as_tensor ? "tensor" : "bytes";

		if (bench_case("small/%s/1-sender", kind))
			compare_streams((struct stream){ 1, as_tensor });
		if (bench_case("small/%s/%d-senders", kind, MANY_SENDERS))
			compare_streams((struct stream){ MANY_SENDERS, as_tensor });
	}
}
