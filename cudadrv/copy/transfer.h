/* Copies to, from and between GPUs. */
#ifndef CUDADRV_COPY_TRANSFER_H
#define CUDADRV_COPY_TRANSFER_H

#include "cudadrv/gpu.h"

/*
 * Queue a copy between two tensors of one shape, dtype and codec that are not empty and do not
 * overlap, at least one of them on the call's GPU. Takes no notice of mirrors.
 */
int transfer(struct gpu_call *call, const struct shmbuf_tensor *to,
	     const struct shmbuf_tensor *from);

/*
 * Through pinned slots, between the call's GPU and memory that it cannot address. Host memory
 * has been read or written on return. Another GPU's half runs on its default stream.
 */
int bounce(struct gpu_call *call, void *to, int to_device, const void *from, int from_device,
	   uint64_t size);

/* One kernel, between raw tensors that the call can address and that do not overlap. */
int strided_copy(struct gpu_call *call, const struct shmbuf_tensor *to,
		 const struct shmbuf_tensor *from);

static inline struct shmbuf_tensor bytes_as_tensor(void *data, uint64_t size, int device)
{
	return (struct shmbuf_tensor){ .data = data,
				       .device = device,
				       .dtype = SHMBUF_UINT8,
				       .rank = 1,
				       .shape = { (int64_t)size },
				       .strides = { 1 } };
}

/* A contiguous tensor like `model`, in the call's scratch memory. */
int scratch_like(struct gpu_call *call, const struct shmbuf_tensor *model,
		 struct shmbuf_tensor *out);

/* Note that queued work reads or writes a pinned host tensor in place. */
void call_uses_host(struct gpu_call *call, const struct shmbuf_tensor *tensor, bool writes);

#endif
