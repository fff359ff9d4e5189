/* Coherence between a buffer and its copies on GPUs. */
#ifndef CUDADRV_MEMORY_MIRROR_H
#define CUDADRV_MEMORY_MIRROR_H

#include "cudadrv/gpu.h"

/* How many buffers of this process have a mirror. */
extern _Atomic size_t live_mirrors;

/* If the tensor's buffer has ever been acquired, acquire the tensor's own side for this call. */
int mirror_prepare(struct gpu_call *call, const struct shmbuf_tensor *tensor,
		   enum shmbuf_access access);

/* Hand the buffers last used on a stream that is about to go to its GPU's default stream. */
int mirrors_leave_stream(shmbuf_stream stream);

void mirror_drop(struct shmbuf_buffer *buffer);

#endif
