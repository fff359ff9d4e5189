/* What the rest of the library may ask of `delta`. */
#ifndef CODECS_DELTA_DELTA_H
#define CODECS_DELTA_DELTA_H

#include "codecs/codec.h"

/* The base to encode `tensor` against: `found`, or a zeroed tensor if that is NULL or unlike it. */
const struct shmbuf_tensor *delta_base_for(const struct shmbuf_tensor *tensor,
					   const struct shmbuf_tensor *found);

/* Refuse a base that is encoded, or not of the tensor's dtype and shape. */
int delta_check_base(const struct shmbuf_tensor *tensor, const struct shmbuf_tensor *base);

/* Of a `delta` payload on the host. One that needs none is a `lossless` payload. */
bool delta_needs_base(const struct payload *payload);

/*
 * These take a host payload that needs its base, and contiguous host memory. `elements` may be
 * `base`. Unless delta_check() has passed, which `checked` says, a failure may leave them partly
 * written.
 */
int delta_check(const struct payload *payload, const void *base);
int delta_apply(const struct payload *payload, const void *base, void *elements, bool checked);

#endif
