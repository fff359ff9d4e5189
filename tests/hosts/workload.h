/* A short, checked use of each part of the library, to be run on hosts that lack something. */
#ifndef TESTS_HOSTS_WORKLOAD_H
#define TESTS_HOSTS_WORKLOAD_H

#include "tests/ipc/ipc_support.h"

void use_channel(void);
void use_queue(void);
void use_group(void);
void use_files(void);
void use_everything(void);

/* A message of one tensor, made by numbered_tensor(). Release `entry.tensor`. */
struct numbered {
	struct shmbuf_entry entry;
	uint64_t number;
	struct shmbuf_message message;
};
void numbered_init(struct numbered *numbered, uint64_t number, int64_t words);

#endif
