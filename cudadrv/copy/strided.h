#ifndef CUDADRV_COPY_STRIDED_H
#define CUDADRV_COPY_STRIDED_H

#include "cudadrv/gpu.h"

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

#endif
