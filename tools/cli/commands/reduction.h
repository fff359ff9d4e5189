/* The sum or mean of a stream of messages, tensor by tensor, in the order of their arrival. */
#ifndef TOOLS_CLI_COMMANDS_REDUCTION_H
#define TOOLS_CLI_COMMANDS_REDUCTION_H

#include "codecs/files/run.h"
#include "tools/cli/render/text.h"

/* Zero the rest. */
struct reduction {
	enum shmbuf_reduction op;
	enum shmbuf_dtype dtype;  /* of the result; 0 for that of the inputs */
	struct shmbuf_pool *pool; /* of the sums; NULL for the device of the first message */

	uint64_t count;		     /* of the messages taken */
	struct shmbuf_message table; /* the first message, without its data */
	struct cast_rule cast;
	json_t *positions;	    /* in `table`, by name */
	struct shmbuf_tensor *sums; /* of the messages before `held`; zeroed if there are none */
	LIST(struct shmbuf_message) held;
};

/* Check a message against the first, and hold it. After a failure it has been released. */
int reduction_take(struct reduction *reduction, struct shmbuf_message *message);

/* Add the held messages to the sums in one pass, and give their memory back. */
int reduction_fold(struct reduction *reduction);

/* The same, giving the result. Needs at least one message. */
int reduction_finish(struct reduction *reduction, struct shmbuf_message *out);

/*
 * Or write the result as it is worked out, a piece at a time: no memory holds all of it, and each
 * piece is added while the one before is being written.
 */
int reduction_write(struct reduction *reduction, struct shmbuf_writer *to);

void reduction_release(struct reduction *reduction);

#endif
