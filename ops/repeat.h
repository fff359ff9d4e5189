/*
 * Planning is most of a small call. So each operation remembers its last plan that was one flat
 * step from one host tensor to a new one, for calls that differ from that one only in their data.
 */
#ifndef OPS_REPEAT_H
#define OPS_REPEAT_H

#include "ops/step.h"

#include <shmbuf/ops.h>

/* Whether the call is of that kind, as far as can be told before it is planned. */
bool call_may_repeat(const struct shmbuf_op_call *call);

/* After such a call has succeeded with this step alone. */
void remember_call(const struct shmbuf_op_call *call, const struct step *step);

/* Returns false, having done nothing, if the call needs planning, or would fail. */
bool repeat_call(const struct shmbuf_op_call *call);

#endif
