#include "tools/bench/core/ping_pong.h"

#include <err.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define ROUNDS 21
#define TRIPS_PER_ROUND 2000
#define WAKES_PER_ROUND 11

struct match {
	const struct player *players[2];
	double pause;
	volatile double received_at;
};

void *bench_shared_memory(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

struct shmbuf_channel *bench_channel(int side, const struct shmbuf_channel_options *options)
{
	struct shmbuf_channel *channel;
	char name[64];

	snprintf(name, sizeof(name), "bench-%d", side ? getppid() : getpid());
	bench_check(side ? shmbuf_channel_connect(name, options, 30, &channel)
			 : shmbuf_channel_listen(name, options, &channel));
	return channel;
}

static void take_side(struct match *match, int side)
{
	bench_pin(side);
	for (int i = 0; i < 2; i++)
		if (match->players[i]->open)
			match->players[i]->open(side);
}

static void leave_side(struct match *match, int side)
{
	for (int i = 0; i < 2; i++)
		if (match->players[i]->close)
			match->players[i]->close(side);
	bench_unpin();
}

static void answer(void *context)
{
	struct match *match = context;

	take_side(match, 1);
	for (int round = 0; round < 2 * ROUNDS; round++) {
		const struct player *player = match->players[round % 2];

		for (int trip = match->pause ? WAKES_PER_ROUND : TRIPS_PER_ROUND; trip; trip--) {
			player->receive(1);
			if (match->pause)
				match->received_at = bench_now();
			player->send(1);
		}
	}
	leave_side(match, 1);
}

static double time_trips(const struct player *player)
{
	double start = bench_now();

	for (int trip = 0; trip < TRIPS_PER_ROUND; trip++) {
		player->send(0);
		player->receive(0);
	}
	return (bench_now() - start) / (2 * TRIPS_PER_ROUND);
}

static double time_wakes(const struct match *match, const struct player *player)
{
	double times[WAKES_PER_ROUND];

	for (int wake = 0; wake < WAKES_PER_ROUND; wake++) {
		double start = bench_now() + match->pause, now;

		while ((now = bench_now()) < start)
			;
		player->send(0);
		player->receive(0);
		times[wake] = match->received_at - now;
	}
	return bench_median(times, WAKES_PER_ROUND);
}

void ping_pong(const struct player *ours, const struct player *theirs, double pause)
{
	struct match *match = bench_shared_memory(sizeof(*match));
	double times[2][ROUNDS];

	*match = (struct match){ { ours, theirs }, pause };

	pid_t other = bench_fork(answer, match);

	take_side(match, 0);
	for (int round = 0; round < 2 * ROUNDS; round++) {
		const struct player *player = match->players[round % 2];

		times[round % 2][round / 2] =
			pause ? time_wakes(match, player) : time_trips(player);
	}
	leave_side(match, 0);
	bench_join(other);
	munmap(match, sizeof(*match));
	bench_report(bench_median(times[0], ROUNDS), theirs->name, bench_median(times[1], ROUNDS));
}
