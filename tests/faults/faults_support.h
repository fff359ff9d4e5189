/* Messages that prove their own contents on any device, and a count of what a process holds. */
#ifndef TESTS_FAULTS_SUPPORT_H
#define TESTS_FAULTS_SUPPORT_H

#include "shmbuf/base/util.h"
#include "tests/ipc/ipc_support.h"

/* `slow` with SHMBUF_TEST_SLOW=1, else `quick`. */
long effort(long quick, long slow);

/*
 * The contents, the size and the layout of the message all follow from `number`. It has a tensor in
 * `host`, and unless `device` is NULL one there too, which the default stream has yet to fill.
 */
void patterned_make(struct shmbuf_message *out, uint64_t number, struct shmbuf_pool *host,
		    struct shmbuf_pool *device);

/* Check every byte, and return the number. The first is for a child that cannot use the GPU. */
uint64_t patterned_check_host(const struct shmbuf_message *message);
uint64_t patterned_check(const struct shmbuf_message *message);

struct holdings {
	int fds, shared_mappings;
};

/* Give back what the default pools have cached, and count the rest. */
struct holdings holdings_count(void);
void assert_holdings(struct holdings before);

/* Wait until it is. */
void assert_readable(int fd);

/* Between these calls it runs no task, and a fork would wait. */
void hold_progress_thread(void);
void release_progress_thread(void);

#endif
