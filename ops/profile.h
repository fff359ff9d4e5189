#ifndef OPS_PROFILE_H
#define OPS_PROFILE_H

#include <shmbuf/ops.h>

#include <stdatomic.h>

extern _Atomic bool profile_is_on;

/* Count a call that succeeded, and that began at `start` by now_ns(). */
void profile_record(const struct shmbuf_op_call *call, unsigned causes, int64_t start);

#endif
