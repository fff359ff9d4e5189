/*
 * Each test here runs in a process of its own, which has not started CUDA and so may fork peers.
 * The simulator builds the machine that the test asks for; a real one must have enough GPUs.
 */
#ifndef TESTS_CUDA_FIXTURES_H
#define TESTS_CUDA_FIXTURES_H

#include "tests/cuda/gpu_support.h"
#include "tests/cuda/sim/cusim.h"

#include <semaphore.h>

#define GPU0 SHMBUF_CUDA(0)
#define GPU1 SHMBUF_CUDA(1)

/* Long enough that only a hang runs into it. */
#define PATIENCE 60.0

struct machine {
	int gpus;
	const char *peers; /* CUSIM_PEERS; NULL for whatever there is */
	bool simulated;	   /* the test needs the simulator's controls */
	void (*body)(void);
};

/* `ON_MACHINE(copies_arrive, .gpus = 2)` is a row of a cmocka table. */
#define ON_MACHINE(test, ...)                                                                      \
	{                                                                                          \
		.name = #test " (" #__VA_ARGS__ ")",                                               \
		.test_func = run_on_machine,                                                       \
		.initial_state = &(struct machine){ .body = (test), __VA_ARGS__ },                 \
	}
void run_on_machine(void **state);

/* What the running test asked for. */
extern const struct machine *this_machine;

/* A test skips by calling the first; if a peer of its does, the second passes that on. */
_Noreturn void skip_from_child(void);
void join_or_skip(pid_t child);
bool has_skipped(pid_t child);

/* `CUSIM(calls)("cuMemMap")`. Only for a machine that is `.simulated`, or after is_simulated(). */
#define CUSIM(name) ((__typeof__(&cusim_##name))driver_symbol("cusim_" #name))
void *driver_symbol(const char *name);
bool is_simulated(void);

/* Holds up a stream until it is opened, or for a few seconds. */
struct gate {
	sem_t opened, passed;
};
void gate_close(struct gate *gate, int device, shmbuf_stream stream);
void gate_open(struct gate *gate);

/* Holds up a stream for a moment: long enough for work that fails to wait for it to run first. */
void stream_delay(int device, shmbuf_stream stream);

shmbuf_stream new_stream(int device);
struct shmbuf_pool *pool_on(int device);

/* float32 vectors whose element i is `seed` + i % 1000. */
struct shmbuf_tensor ramp_on(int device, int64_t count, float seed);
void write_ramp(struct shmbuf_tensor *tensor, float seed, shmbuf_stream stream);
bool holds_ramp(const struct shmbuf_tensor *tensor, float seed, shmbuf_stream stream);

/* The bytes of any tensor, contiguous, for the caller to free. */
void *bytes_of(const struct shmbuf_tensor *tensor, shmbuf_stream stream);

/* A test and the peers that it forks meet on one socket path. */
struct shmbuf_channel *listen_here(enum shmbuf_mode mode);
struct shmbuf_channel *connect_here(void);

/* Messages of one tensor, which a send hands over. */
int send_tensor(struct shmbuf_channel *channel, struct shmbuf_tensor *tensor, shmbuf_stream stream);
int receive_tensor(struct shmbuf_channel *channel, struct shmbuf_tensor *out, double timeout);

/* Give back all that the default pools hold. */
void trim_all_pools(void);

#endif
