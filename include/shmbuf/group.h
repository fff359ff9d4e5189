/*
 * Collective calls among a fixed set of processes or threads on one machine:
 *
 *     shmbuf_group_join("job", rank, size, 30, &group);
 *     shmbuf_group_all_reduce(group, &gradients, NULL, 30);
 *     shmbuf_group_close(group);
 *
 * Every rank makes the same calls in the same order, one at a time. Tensors are raw, with any
 * strides and alignment, on the host or a GPU; ranks need not agree on where. No rank ever writes
 * another's tensor. A timeout bounds each wait for a peer. The calls fail in three ways:
 *
 *   -EINVAL      The ranks disagree on the call, or one cannot make it. That one gets its own code.
 *                Nothing has changed, and the group goes on working.
 *   -ERANGE      An integer sum does not fit its dtype. Every rank gets this, nothing has changed,
 *                and the group goes on working.
 *   -EOWNERDEAD  A rank died, closed the group or gave up in mid-call; or, with -ETIMEDOUT, did not
 *                come in time. The output is undefined, and every later call fails alike. Close the
 *                group, and join a new one, under the same name if you like.
 *
 * A call on GPU tensors waits for its stream. In a forked child an inherited group gives -EBADF.
 */
#ifndef SHMBUF_GROUP_H
#define SHMBUF_GROUP_H

#include <shmbuf/accumulate.h>

#include <sys/types.h>

#define SHMBUF_MAX_GROUP_SIZE 64
#define SHMBUF_MAX_GROUP_NAME 193 /* bytes; a socket path may have 107 */

struct shmbuf_group;

/**
 * Wait until ranks 0 to `size` - 1 have all joined. Names are scoped as those of channels are, and
 * one is free again as soon as its group is whole.
 * @return 0, -ETIMEDOUT, -EOWNERDEAD, -EINVAL if ranks disagree on the size or claim one number, or
 *         -EADDRINUSE for a second rank 0.
 */
SHMBUF_API int shmbuf_group_join(const char *name, int rank, int size, double timeout,
				 struct shmbuf_group **out);

/** From any thread: a call in progress that has to wait, and all later ones, fail with -EBADF. */
SHMBUF_API void shmbuf_group_shutdown(struct shmbuf_group *group);

/** Shut down and free. No other call may be using the group. Never waits for a peer. */
SHMBUF_API void shmbuf_group_close(struct shmbuf_group *group);

SHMBUF_API int shmbuf_group_rank(const struct shmbuf_group *group);
SHMBUF_API int shmbuf_group_size(const struct shmbuf_group *group);

struct shmbuf_lost_rank {
	int rank;  /* the lowest, if several were late */
	pid_t pid; /* as that rank knows itself; 0 if it never joined */
	uint64_t reserved[2];
};

/** The rank that this thread's last -EOWNERDEAD or -ETIMEDOUT from a group was about. */
SHMBUF_API struct shmbuf_lost_rank shmbuf_last_lost_rank(void);

struct shmbuf_reduce_options {
	enum shmbuf_reduction op;
	bool has_scale; /* these two as in shmbuf_accumulate_options */
	double scale;

	/*
	 * Exchange tensors encoded with this spec. What a lossy codec does not send is added to the
	 * next tensor of the same `key`. With a `residual`, as in shmbuf_encode_options, it is kept
	 * there, and so outlives the group. With neither it is dropped, and the sparse codecs
	 * (threshold, bitmap, flexible and adaptive) are refused.
	 */
	const char *codec;
	const char *key;
	struct shmbuf_tensor *residual;

	shmbuf_stream stream;
	uint64_t reserved[4];
};

/** In place. Every rank gets the bits of shmbuf_accumulate() for the inputs in rank order. */
SHMBUF_API int shmbuf_group_all_reduce(struct shmbuf_group *group, struct shmbuf_tensor *tensor,
				       const struct shmbuf_reduce_options *options, double timeout);

/**
 * The same result, for `root` alone.
 * @param out  On the root: `tensor` itself, a zeroed one, or one of its shape, dtype and device.
 *             The other ranks may give NULL.
 */
SHMBUF_API int shmbuf_group_reduce(struct shmbuf_group *group, struct shmbuf_tensor *out,
				   const struct shmbuf_tensor *tensor, int root,
				   const struct shmbuf_reduce_options *options, double timeout);

/** Overwrite every other rank's tensor with that of `root`. */
SHMBUF_API int shmbuf_group_broadcast(struct shmbuf_group *group, struct shmbuf_tensor *tensor,
				      int root, shmbuf_stream stream, double timeout);

/** Stack the ranks' tensors along a new first axis. `out` is on the device of `tensor`. */
SHMBUF_API int shmbuf_group_all_gather(struct shmbuf_group *group, struct shmbuf_tensor *out,
				       const struct shmbuf_tensor *tensor, shmbuf_stream stream,
				       double timeout);

/** Wait until every rank has come here. */
SHMBUF_API int shmbuf_group_barrier(struct shmbuf_group *group, double timeout);

#endif
