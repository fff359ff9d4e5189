#include "tools/bench/core/iceoryx.h"

#include <err.h>
#include <iceoryx_binding_c/api.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAYLOAD 4096

static iox_pub_storage_t publisher_storage;
static iox_sub_storage_t subscriber_storage;
static iox_pub_t publisher;
static iox_sub_t subscriber;

static void open_ports(int side)
{
	static const char *const sides[] = { "ping", "pong" };
	iox_pub_options_t publishing;
	iox_sub_options_t subscribing;

	iox_set_loglevel(Iceoryx_LogLevel_Off);
	iox_runtime_init(sides[side]);
	iox_pub_options_init(&publishing);
	iox_sub_options_init(&subscribing);
	publisher = iox_pub_init(&publisher_storage, "bench", sides[side], "x", &publishing);
	subscriber = iox_sub_init(&subscriber_storage, "bench", sides[!side], "x", &subscribing);
	while (!iox_pub_has_subscribers(publisher))
		usleep(1000);
}

static void publish(int side)
{
	void *chunk;

	(void)side;
	if (iox_pub_loan_chunk(publisher, &chunk, PAYLOAD) != AllocationResult_SUCCESS)
		errx(1, "iceoryx has no chunk to lend");
	iox_pub_publish_chunk(publisher, chunk);
}

static void take(int side)
{
	const void *chunk;

	(void)side;
	while (iox_sub_take_chunk(subscriber, &chunk) != ChunkReceiveResult_SUCCESS)
		;
	iox_sub_release_chunk(subscriber, chunk);
}

static void run_daemon(void *context)
{
	(void)context;
	if (freopen("/dev/null", "w", stdout) && freopen("/dev/null", "w", stderr))
		execlp("iox-roudi", "iox-roudi", "--kill-delay", "0", NULL);
	_exit(1);
}

static void play(void *ours)
{
	ping_pong(ours, &(struct player){ "iceoryx", open_ports, publish, take }, 0);
}

void ping_pong_with_iceoryx(const struct player *ours)
{
	pid_t daemon = bench_fork(run_daemon, NULL);

	usleep(500000);
	if (waitpid(daemon, NULL, WNOHANG)) {
		bench_skip("iox-roudi did not start");
		return;
	}
	/* A process can start iceoryx's runtime only once. */
	bench_join(bench_fork(play, (void *)ours));
	kill(daemon, SIGTERM);
	waitpid(daemon, NULL, 0);
}
