/*
 * Collective calls among a fixed set of processes or threads on one machine:
 *
 *     shmbuf_group_join("job", rank, size, 30, &group);
 *     shmbuf_group_all_reduce(group, &gradients, NULL, 30);
 *     shmbuf_group_close(group);
 *
 * Every rank makes the same collective calls in the same order, one at a time. Tensors are raw,
 * with any strides and alignment, on the host or a GPU; ranks need not agree on where. No rank ever
 * writes another's tensor. A timeout bounds each wait for a peer. The calls fail in three ways:
 *
 * -EINVAL: The ranks disagree on the call, or one cannot make it. That one gets its own code.
 * Nothing has changed, and the group goes on working.
 *
 * -ERANGE: An integer sum or product does not fit its dtype. Every rank gets this, nothing has
 * changed, and the group goes on working.
 *
 * -EOWNERDEAD: A rank died, closed the group or gave up in mid-call; or, with -ETIMEDOUT, did not
 * come in time. The output is undefined, and every later call fails alike. Close the group, and
 * join a new one, under the same name if you like.
 *
 * A call on GPU tensors waits for its stream. In a forked child an inherited group gives -EBADF.
 */
#ifndef SHMBUF_GROUP_H
#define SHMBUF_GROUP_H

#include <shmbuf/accumulate.h>
#include <shmbuf/message.h>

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

/**
 * Shut down and free. No other call may be using the group. Work that has not finished fails, and
 * is done when this returns. Never waits for a peer.
 */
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

/** What a group takes beside SHMBUF_SUM and SHMBUF_MEAN. A NaN wins a minimum and a maximum. */
enum shmbuf_group_reduction {
	SHMBUF_PRODUCT = 16,
	SHMBUF_MINIMUM = 17,
	SHMBUF_MAXIMUM = 18,
	SHMBUF_BITWISE_AND = 19, /* these three for integers and bool */
	SHMBUF_BITWISE_OR = 20,
	SHMBUF_BITWISE_XOR = 21,
};

struct shmbuf_reduce_options {
	int op;		/* an enum shmbuf_reduction or shmbuf_group_reduction */
	bool has_scale; /* these two as in shmbuf_accumulate_options, for a sum or a mean */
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
	uint64_t wrap; /* not 0: integer sums and products wrap around, and give no -ERANGE */
	uint64_t reserved[3];
};

/**
 * In place. Every rank gets the same bits: for a sum or a mean, those of shmbuf_accumulate() for
 * the inputs in rank order. Complex tensors take only those two.
 */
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

/**
 * Stack the ranks' tensors along a new first axis. An `out` that is given is on the device of
 * `tensor`, and may also be flat, or have them joined along their own first axis.
 */
SHMBUF_API int shmbuf_group_all_gather(struct shmbuf_group *group, struct shmbuf_tensor *out,
				       const struct shmbuf_tensor *tensor, shmbuf_stream stream,
				       double timeout);

/** Wait until every rank has come here. */
SHMBUF_API int shmbuf_group_barrier(struct shmbuf_group *group, double timeout);

/**
 * One call for all the tensors of a message, in place. The ranks agree on its structure, and
 * on their order, names, dtypes and shapes. A tensor may stand twice. A codec takes a `key`, and no
 * `residual`.
 */
SHMBUF_API int shmbuf_group_all_reduce_message(struct shmbuf_group *group,
					       struct shmbuf_message *message,
					       const struct shmbuf_reduce_options *options,
					       double timeout);
SHMBUF_API int shmbuf_group_broadcast_message(struct shmbuf_group *group,
					      struct shmbuf_message *message, int root,
					      shmbuf_stream stream, double timeout);

/*
 * In the next five, `parts` and `outs` are arrays with a tensor for each rank. All have one dtype.
 * Their sizes may differ, but what one rank sends another must have as many elements as that one's
 * output for it. Inputs may overlap outputs. A zeroed output is allocated like this rank's input
 * for the same rank. Tensors on a GPU go through the host.
 */

/** outs[r] becomes the `tensor` of rank r, on every rank. */
SHMBUF_API int shmbuf_group_all_gather_parts(struct shmbuf_group *group, struct shmbuf_tensor *outs,
					     const struct shmbuf_tensor *tensor,
					     shmbuf_stream stream, double timeout);

/** The same for `root` alone. The other ranks may give NULL. */
SHMBUF_API int shmbuf_group_gather(struct shmbuf_group *group, struct shmbuf_tensor *outs,
				   const struct shmbuf_tensor *tensor, int root,
				   shmbuf_stream stream, double timeout);

/** On rank r, `out` becomes parts[r] of `root`. The other ranks may give NULL for `parts`. */
SHMBUF_API int shmbuf_group_scatter(struct shmbuf_group *group, struct shmbuf_tensor *out,
				    const struct shmbuf_tensor *parts, int root,
				    shmbuf_stream stream, double timeout);

/** On rank r, outs[s] becomes parts[r] of rank s. */
SHMBUF_API int shmbuf_group_all_to_all(struct shmbuf_group *group, struct shmbuf_tensor *outs,
				       const struct shmbuf_tensor *parts, shmbuf_stream stream,
				       double timeout);

/** On rank r, `out` becomes the reduction of every rank's parts[r]. It takes no codec. */
SHMBUF_API int shmbuf_group_reduce_scatter(struct shmbuf_group *group, struct shmbuf_tensor *out,
					   const struct shmbuf_tensor *parts,
					   const struct shmbuf_reduce_options *options,
					   double timeout);

/*
 * Sends and receives are not ordered with the collective calls, and any threads may make them at
 * any time. The tensors that one rank sends another with one tag arrive in order.
 */

#define SHMBUF_ANY_RANK (-1)

/**
 * Leave a copy in this process's default pool for the rank `to`, which may be this one. It does not
 * wait for the receive unless the pool is at its budget, and the copy arrives even if this process
 * then exits.
 * @return 0; -ENOMEM or -ETIMEDOUT, after which the group goes on; or -EOWNERDEAD if that rank has
 * left.
 */
SHMBUF_API int shmbuf_group_send(struct shmbuf_group *group, const struct shmbuf_tensor *tensor,
				 int to, int64_t tag, shmbuf_stream stream, double timeout);

/**
 * Fill `out` with the next tensor of that tag, which must have its dtype and number of elements.
 * @param from  A rank, or SHMBUF_ANY_RANK.
 * @return the sender's rank; -ETIMEDOUT, or -EINVAL for a tensor that does not fit, after which
 *         nothing is lost and the group goes on; or -EOWNERDEAD if `from` has left. With
 *         SHMBUF_ANY_RANK, that is once a rank has died or all the others have closed.
 */
SHMBUF_API int shmbuf_group_recv(struct shmbuf_group *group, struct shmbuf_tensor *out, int from,
				 int64_t tag, shmbuf_stream stream, double timeout);

/** An asynchronous call. */
struct shmbuf_work;

/**
 * Have `run` make collective calls on a thread of the group, or on one that waits for them. Work
 * runs in the order in which it was started, and a blocking collective call first waits for it all.
 * `run` is called exactly once, even if the group is closed first.
 */
SHMBUF_API int shmbuf_group_start(struct shmbuf_group *group,
				  int (*run)(struct shmbuf_group *group, void *context),
				  void *context, struct shmbuf_work **work);

/**
 * Begin shmbuf_group_recv(). `*out` must last until the work is done. Receives that match the same
 * tensor get it in the order in which they were begun.
 */
SHMBUF_API int shmbuf_group_start_recv(struct shmbuf_group *group, struct shmbuf_tensor *out,
				       int from, int64_t tag, shmbuf_stream stream, double timeout,
				       struct shmbuf_work **work);

SHMBUF_API bool shmbuf_work_is_done(struct shmbuf_work *work);

/**
 * From any thread, any number of times.
 * @return what the call returned, with its error text; or, if the work is not done, -ETIMEDOUT or
 *         -EINTR.
 */
SHMBUF_API int shmbuf_work_wait(struct shmbuf_work *work, double timeout);

/** Free work that is done. That may be after its group was closed. */
SHMBUF_API void shmbuf_work_release(struct shmbuf_work *work);

#endif
