/* Stands in for this folder in a build without the CUDA toolkit. */
#include "cudadrv/completion.h"
#include "cudadrv/gpu.h"
#include "shmbuf/base/error.h"
#include "shmbuf/memory/gpu_hooks.h"
#include "shmbuf/tensor/tensor.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define REFUSE(name, ...)                                                                          \
	int name(__VA_ARGS__)                                                                      \
	{                                                                                          \
		return fail(ENODEV, "this build of shmbuf has no CUDA support; install the CUDA "  \
				    "toolkit, with nvcc on the PATH, and build it again");         \
	}

#define IGNORE(name, ...)                                                                          \
	void name(__VA_ARGS__)                                                                     \
	{                                                                                          \
	}

/* clang-format off */
static REFUSE(headroom, int device, uint64_t *available, uint64_t *total)
static REFUSE(refuse_segment, struct segment *segment)
static REFUSE(map_for, struct segment *segment, int device)
static REFUSE(numa_node, int device, int *node)
static REFUSE(copy, struct shmbuf_tensor *to, const struct shmbuf_tensor *from,
	      shmbuf_stream stream)

REFUSE(completion_area_open, int device, void *pages, size_t size, struct completion_area **out)
REFUSE(completion_signal, struct completion_area *area, int device, shmbuf_stream stream,
       _Atomic uint32_t *word, uint32_t value)
REFUSE(completion_health, struct completion_area *area)
IGNORE(completion_area_wait, struct completion_area *area)
IGNORE(completion_area_close, struct completion_area *area)

REFUSE(gpu_begin, struct gpu_call *call, int device, shmbuf_stream stream)
REFUSE(gpu_end, struct gpu_call *call, int err)
REFUSE(gpu_operand, struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use,
       struct shmbuf_tensor *view)
REFUSE(gpu_would_stage, struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use)
REFUSE(gpu_scratch, struct gpu_call *call, uint64_t size, void **out)
REFUSE(gpu_fill, struct gpu_call *call, void *data, uint8_t byte, uint64_t size)
REFUSE(gpu_copy, struct gpu_call *call, void *to, const void *from, uint64_t size)
REFUSE(gpu_write, struct gpu_call *call, void *to, const void *host, uint64_t size)
REFUSE(gpu_read, struct gpu_call *call, void *host, const void *from, uint64_t size)
REFUSE(gpu_wait, struct gpu_call *call)
REFUSE(gpu_launch, struct gpu_call *call, const struct gpu_launch *launch)
REFUSE(mirror_update_host, const struct shmbuf_tensor *tensor, bool writes)

REFUSE(shmbuf_cuda_device_count, void)
REFUSE(shmbuf_cuda_describe_driver, struct shmbuf_cuda_driver_info *out)
REFUSE(shmbuf_cuda_describe_device, int device, struct shmbuf_cuda_device_info *out)
REFUSE(shmbuf_cuda_stream_create, int device, shmbuf_stream *out)
IGNORE(shmbuf_cuda_stream_destroy, int device, shmbuf_stream stream)
REFUSE(shmbuf_cuda_stream_synchronize, int device, shmbuf_stream stream)
REFUSE(shmbuf_cuda_stream_wait, int device, shmbuf_stream stream, int other_device,
       shmbuf_stream other)
REFUSE(shmbuf_cuda_event_record, int device, shmbuf_stream stream, struct shmbuf_cuda_event **out)
REFUSE(shmbuf_cuda_event_wait, struct shmbuf_cuda_event *event, double timeout)
REFUSE(shmbuf_cuda_stream_wait_event, int device, shmbuf_stream stream,
       struct shmbuf_cuda_event *event)
IGNORE(shmbuf_cuda_event_release, struct shmbuf_cuda_event *event)
REFUSE(shmbuf_tensor_pin, const struct shmbuf_tensor *tensor, int device)
REFUSE(shmbuf_cuda_peer_access, int device, int peer)
IGNORE(shmbuf_cuda_allow_peer_access, bool allow)
REFUSE(shmbuf_tensor_acquire, struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
       int device, enum shmbuf_access access, shmbuf_stream stream)

const struct gpu_hooks gpu_hooks = {
	.memory = { .headroom = headroom, .import = refuse_segment },
	.map_for = map_for,
	.numa_node = numa_node,
	.pin = refuse_segment,
	.copy = copy,
};
/* clang-format on */

bool completion_area_is_flushed(struct completion_area *area)
{
	return true;
}

bool shmbuf_cuda_is_built(void)
{
	return false;
}

bool shmbuf_cuda_is_started(void)
{
	return false;
}
