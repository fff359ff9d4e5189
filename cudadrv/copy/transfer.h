#ifndef CUDADRV_COPY_TRANSFER_H
#define CUDADRV_COPY_TRANSFER_H

#include "cudadrv/gpu.h"

/*
 * Queue a copy between two tensors of one shape, dtype and codec that are not empty, at least one
 * of them on the call's GPU. Takes no notice of mirrors.
 */
int transfer(struct gpu_call *call, const struct shmbuf_tensor *to,
	     const struct shmbuf_tensor *from);

/* A contiguous tensor like `model`, in the call's scratch memory. */
int scratch_like(struct gpu_call *call, const struct shmbuf_tensor *model,
		 struct shmbuf_tensor *out);

/* Note that queued work reads or writes a pinned host tensor in place. */
void call_uses_host(struct gpu_call *call, const struct shmbuf_tensor *tensor, bool writes);

#endif
