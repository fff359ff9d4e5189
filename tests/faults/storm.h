/*
 * A storm has rounds. In each, a hub listens and spokes connect, and all send, receive, hold
 * messages and fork, while the test kills and stops them. They keep their accounts in shared
 * memory.
 */
#ifndef TESTS_FAULTS_STORM_H
#define TESTS_FAULTS_STORM_H

#include "tests/faults/faults_support.h"

#include <stdatomic.h>

#define STORM_DEPTH 4
#define MAX_SPOKES 256 /* in a round, the dead included */
#define MAX_FORKS 256
#define MAX_DOWN (1 << 22)

enum storm_phase {
	STORM_INJECTING,
	STORM_DRAINING,	     /* no more faults; the hub stops sending */
	STORM_FLUSHED,	     /* the spokes have taken everything, and may close */
	STORM_SPOKES_EXITED, /* they have exited, and the hub may close */
	STORM_HUB_KILLED,    /* the other way for a round to end */
};

/* Messages are numbered from 0, so these are counts too. */
struct sender_account {
	_Atomic uint64_t begun;
	_Atomic uint64_t safe; /* the send has returned, and its GPU work has finished */
};

struct spoke_account {
	struct sender_account sent;
	_Atomic uint64_t arrived; /* at the hub */
	_Atomic uint64_t taken;	  /* of the hub's messages */
	_Atomic pid_t pid;
	bool reported_dead;
};

struct accounts {
	enum shmbuf_mode mode;
	bool on_gpu;
	_Atomic enum storm_phase phase;

	struct sender_account hub;
	uint64_t undelivered; /* as the hub was told of each death */
	_Atomic uint8_t times_taken[MAX_DOWN];

	struct spoke_account spokes[MAX_SPOKES];
	_Atomic unsigned fork_count;
	_Atomic pid_t forks[MAX_FORKS];
};

extern struct accounts *accounts;

void run_hub(void *unused);
void run_spoke(void *its_account);

#endif
