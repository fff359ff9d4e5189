/* Two processes on two CPUs, which pass something back and forth. */
#ifndef TOOLS_BENCH_PING_PONG_H
#define TOOLS_BENCH_PING_PONG_H

#include "tools/bench/bench.h"

/* `side` is 0 or 1. `open` and `close` run in that side's process, and may be NULL. */
struct player {
	const char *name;
	void (*open)(int side);
	void (*send)(int side);
	void (*receive)(int side);
	void (*close)(int side);
};

/*
 * Let the two take turns in the same pair of processes, and report their median one-way times.
 * With a `pause`, each send waits that long for the other side to fall asleep, and is timed alone.
 */
void ping_pong(const struct player *ours, const struct player *theirs, double pause);

/* Zeroed memory that the processes of a case share. */
void *bench_shared_memory(size_t size);

/* A listener for side 0, and for side 1 a connection to it, on a name of this benchmark run's. */
struct shmbuf_channel *bench_channel(int side, const struct shmbuf_channel_options *options);

#endif
