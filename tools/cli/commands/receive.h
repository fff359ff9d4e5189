/* The parts of `recv` that `demo` shares: taking messages, and adding them up. */
#ifndef CLI_RECEIVE_H
#define CLI_RECEIVE_H

#include "cli/command.h"

/* reduction.c: the sum or mean of messages, tensor by tensor, in the order of their arrival. */

/* Set the first three fields, and zero the rest. */
struct reduction {
	enum shmbuf_reduction op;
	enum shmbuf_dtype dtype;  /* of the result; 0 for that of the inputs */
	struct shmbuf_pool *pool; /* of the sums; NULL for the device of the first message */

	uint64_t count;		     /* of the messages taken */
	struct shmbuf_message table; /* the result, without its data */
	json_t *positions;	     /* in `table`, by name */
	struct total *totals;	     /* one for each entry of `table` */
};

/* Checks a message against the first, and holds its tensors. Releases the message. */
int reduction_take(struct reduction *reduction, struct shmbuf_message *message);

/* Adds the held tensors to the running sums in one pass, and gives their memory back. */
int reduction_add_held(struct reduction *reduction);

/*
 * Puts the result into `table`, or with a `writer` writes it a piece at a time. Fails if it does
 * not fit its dtype. Needs at least one message.
 */
int reduction_finish(struct reduction *reduction, struct shmbuf_writer *writer);

void reduction_release(struct reduction *reduction);

/* inbox.c: the messages that a listener or a tap is to take. */

/* Set the first seven fields, and zero the rest. */
struct inbox {
	const char *name;
	uint64_t count, senders; /* 0 for any number */
	double timeout;		 /* for each message */
	bool keep_going;
	bool taps; /* connect, and leave the rest of the stream to the other peers */
	const struct shmbuf_message *base; /* of the deltas that come, or NULL */

	struct shmbuf_channel *channel;
	uint64_t taken;
	struct message_size size;
	LIST(uint64_t) heard; /* the senders of the reduced messages */
	char *death;	      /* the error for a dead sender, while the queues are being drained */
	bool left_out;	      /* there was a message past `count` */
};

int inbox_open(struct inbox *inbox);
void inbox_close(struct inbox *inbox);

enum arrival {
	ARRIVAL_FAILED = -1,
	ARRIVAL_MESSAGE,
	ARRIVAL_NOT_YET,
	ARRIVAL_END, /* check `left_out` */
};

/* With a `poll` of 0 or more, waits only for so many seconds, and may give ARRIVAL_NOT_YET. */
enum arrival inbox_next(struct inbox *inbox, double poll, struct shmbuf_message *out);

/* Gives every message to `reduction`, which is then ready to be finished. */
int inbox_reduce(struct inbox *inbox, struct reduction *reduction);

#endif
