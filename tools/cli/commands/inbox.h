/* The messages that a listener is to take: a count of them, or all until every peer has closed. */
#ifndef TOOLS_CLI_COMMANDS_INBOX_H
#define TOOLS_CLI_COMMANDS_INBOX_H

#include "tools/cli/commands/reduction.h"

/* Zero the rest. */
struct inbox {
	const char *name;
	uint64_t wanted; /* 0 for all */
	double timeout;	 /* for each */
	bool outlives_peers;

	struct shmbuf_channel *channel;
	uint64_t taken;
	uint64_t stored_bytes, decoded_bytes;
	char *death; /* what was said of it, while the queues are searched for the rest */
};

int inbox_open(struct inbox *inbox);
void inbox_close(struct inbox *inbox);

enum arrival {
	ARRIVAL_FAILED = -1,
	ARRIVAL_MESSAGE,
	ARRIVAL_NOT_YET, /* never from inbox_next() */
	ARRIVAL_END,
};

enum arrival inbox_next(struct inbox *inbox, struct shmbuf_message *out);

/* Give every message to `reduction`, which is then ready to be finished. */
int inbox_reduce(struct inbox *inbox, struct reduction *reduction);

#endif
