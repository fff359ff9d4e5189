/* Ranks in child processes, and tensors that any rank can make for any other. */
#ifndef TESTS_GROUP_RANKS_H
#define TESTS_GROUP_RANKS_H

#include "tests/support/support.h"

/* Long enough that only a hang runs into it. Other support headers have their own. */
#ifndef PATIENCE
#define PATIENCE 60.0
#endif

/* In a rank's process: who it is. */
extern char group_name[128];
extern int my_rank, group_size;

/* Choose a name that no earlier group had. */
void new_group_name(void);

pid_t start_rank(int rank, int size, void (*body)(void));
struct shmbuf_group *join(void);

/* Run `body` in each rank of a new group, and wait for them. */
void on_ranks(int size, void (*body)(struct shmbuf_group *group));

enum memory {
	IN_POOL,
	PRIVATE,
	STRIDED, /* every other element, backwards */
	MISALIGNED,
	MISALIGNED_IN_POOL,
	MEMORY_KINDS
};

/* A vector that depends on `rank` and `seed` alone. Floats are finite, and integers small. */
struct shmbuf_tensor input_of(int rank, int seed, enum shmbuf_dtype dtype, int64_t count,
			      enum memory memory);

/* What accumulate gives for every rank's input_of(). */
struct shmbuf_tensor reduction_of(int seed, enum shmbuf_dtype dtype, int64_t count,
				  const struct shmbuf_reduce_options *options);

/* Compares the elements' bits, on any devices, and releases `expected`. */
void assert_holds(const struct shmbuf_tensor *tensor, struct shmbuf_tensor expected);

/* One float32 all-reduce, which must succeed and be right. */
void check_all_reduce(struct shmbuf_group *group, int64_t count, enum memory memory);

#endif
