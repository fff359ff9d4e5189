/* Using another GPU's memory in a call. */
#ifndef CUDADRV_MEMORY_PEER_H
#define CUDADRV_MEMORY_PEER_H

#include "cudadrv/gpu.h"

/* Whether the call's kernels can address a tensor in GPU memory: 1, 0, or a negative errno. */
int peer_can_reach(struct gpu_call *call, const struct shmbuf_tensor *tensor);

/* Order the call with `device`'s default stream: after its queued work, and before its next. */
int peer_join(struct gpu_call *call, int device);

#endif
