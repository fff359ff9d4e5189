/* Numbered messages with checkable contents, and ways for test processes to take turns. */
#ifndef TESTS_IPC_SUPPORT_H
#define TESTS_IPC_SUPPORT_H

#include "tests/support/support.h"

/* Long enough for a loaded machine; a test that needs all of it has failed. */
#define PATIENCE 30.0

/* Another name on each call. The children of a test read the current one from channel_name. */
extern char channel_name[128];
const char *fresh_name(void);

struct shmbuf_channel *listen_fresh(const struct shmbuf_channel_options *options);
struct shmbuf_channel *connect_to_current(const struct shmbuf_channel_options *options);

/* A pool tensor of `words` uint64 values that follow from `number`. */
struct shmbuf_tensor numbered_tensor(struct shmbuf_pool *pool, uint64_t number, int64_t words);
void assert_numbered(const struct shmbuf_tensor *tensor, uint64_t number);

/* The message has such a tensor, called "x", and the number as its meta. */
int try_send_numbered(struct shmbuf_channel *channel, uint64_t number, int64_t words,
		      const struct shmbuf_send_options *options, double timeout);
void send_numbered(struct shmbuf_channel *channel, uint64_t number, int64_t words);

/* Check a numbered message, and return its number. */
uint64_t number_of(const struct shmbuf_message *message);
uint64_t receive_number(struct shmbuf_channel *channel);

void assert_no_message(struct shmbuf_channel *channel);
void assert_stream_ends(struct shmbuf_channel *channel);

/* A one-way signal between processes. Open it before the fork. */
struct gate {
	int fds[2];
};
struct gate gate_open(void);
void gate_signal(struct gate *gate);
void gate_wait(struct gate *gate);
void gate_close(struct gate *gate);

_Noreturn void sleep_until_killed(void);

/* Zeroed memory that forked children share. */
void *shared_memory(size_t size);

struct shmbuf_pool_stats stats_of(struct shmbuf_pool *pool);

#endif
