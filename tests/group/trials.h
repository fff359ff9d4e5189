/* One call of any kind beyond those on a single tensor, in steps that a test can put faults
 * between. */
#ifndef TESTS_GROUP_TRIALS_H
#define TESTS_GROUP_TRIALS_H

#include "tests/group/ranks.h"

enum trial_kind {
	TRIAL_ALL_GATHER,
	TRIAL_GATHER,
	TRIAL_SCATTER,
	TRIAL_ALL_TO_ALL,
	TRIAL_REDUCE_SCATTER,
	TRIAL_MAXIMUM,
	TRIAL_ALL_REDUCE_MESSAGE,
	TRIAL_BROADCAST_MESSAGE,
	TRIAL_SEND, /* to the next rank, and then a receive from the one before */
	TRIAL_KINDS
};

#define TRIAL_RANKS 9

/* Set the first five. The tensors are float32, of at most `count` elements, and differ in size. */
struct trial {
	enum trial_kind kind;
	int seed;
	int64_t count;
	enum memory memory;
	bool is_async;

	double timeout;
	struct shmbuf_tensor inputs[TRIAL_RANKS], outs[TRIAL_RANKS];
};

void trial_prepare(struct trial *trial, int device);
int trial_run(struct trial *trial, struct shmbuf_group *group, double timeout);

/* Check the outputs if the call succeeded, and release all. */
void trial_finish(struct trial *trial, bool succeeded);

/* All three, for a call that must succeed. */
void check_trial(struct shmbuf_group *group, struct trial trial, int device);

#endif
