/* What running a call shares with batches, summaries, sparse tensors and the profiler. */
#ifndef OPS_RUN_H
#define OPS_RUN_H

#include <shmbuf/ops.h>

#include <stdatomic.h>

/* Check all but the operands of a built-in operation; and the tensors of a registered one. */
int op_check_call(const struct shmbuf_op_call *call);

/* Run a built-in call with a zeroed `out` if it needs no plan. Otherwise do nothing, and say so. */
bool run_directly(const struct shmbuf_op_call *call);

/* A raw copy of `tensor` in the default pool of `device`. SHMBUF_SAME_DEVICE is the tensor's. */
int decode_on(int device, struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
	      shmbuf_stream stream);

extern _Atomic bool profile_is_on;

/* Count a call that succeeded, and that began at `start` by now_ns(). */
void profile_record(const struct shmbuf_op_call *call, unsigned causes, int64_t start);

#endif
