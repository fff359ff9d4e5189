/* Memory that GPUs use: their own, pinned host memory, a peer's, and mirrors. */
#ifndef CUDADRV_MEMORY_MEMORY_H
#define CUDADRV_MEMORY_MEMORY_H

#include "cudadrv/gpu.h"
#include "shmbuf/memory/buffer.h"

/* Device segments, which live while anyone has an fd or a mapping. See struct memory_kind. */
int device_memory_headroom(int device, uint64_t *available, uint64_t *total);
int device_memory_create(struct segment *segment, const struct shmbuf_pool_options *options);
int device_memory_import(struct segment *segment);
void device_memory_destroy(struct segment *segment);

/* These make no context on the GPU that has the memory. See gpu_hooks.h for the first. */
int device_memory_map_for(struct segment *segment, int device);

/* `identity.size` bytes on `segment->device`, which are not exported, and only `device` reaches. */
int device_memory_create_for(struct segment *segment, int device);

/* Let `device` reach the segment around `address`. Returns -ENOENT, silently, if there is none. */
int device_memory_grant(const void *address, int device);

/* Pin host memory for every GPU; `device` only lends its context. */
int pages_register(int device, void *pages, size_t size);
void pages_unregister(int device, void *pages);

/* With SHMBUF_CPU, pin through a GPU that the process uses already, if there is one. */
int segment_pin(struct segment *segment, int device);
void segment_unpin(struct segment *segment);

/* Pin the host tensor's segment, if it has one, and say whether it is pinned now. */
bool tensor_try_pin(const struct shmbuf_tensor *tensor, int device);

/* As shmbuf_cuda_peer_access(), for device segments only, and making no context on `peer`. */
int peer_access_by_mapping(int device, int peer);

/* Whether the call's kernels can address a tensor in GPU memory: 1, 0, or a negative errno. */
int peer_can_reach(struct gpu_call *call, const struct shmbuf_tensor *tensor);

/* Order the call with `device`'s default stream: after its queued work, and before its next. */
int peer_join(struct gpu_call *call, int device);

/* How many buffers of this process have a mirror. */
extern _Atomic size_t live_mirrors;

/* If the tensor's buffer has ever been acquired, acquire the tensor's own side for this call. */
int mirror_prepare(struct gpu_call *call, const struct shmbuf_tensor *tensor,
		   enum shmbuf_access access);

/* Hand the buffers last used on a stream that is about to go to its GPU's default stream. */
int mirrors_leave_stream(shmbuf_stream stream);

void mirror_drop(struct shmbuf_buffer *buffer);

#endif
