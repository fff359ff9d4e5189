/* The table through which pools and tensors reach the GPU; see gpu_hooks.h. */
#include "cudadrv/copy/transfer.h"
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/memory/gpu_hooks.h"

static int pin(struct segment *segment)
{
	return segment_pin(segment, SHMBUF_CPU);
}

static int copy(struct shmbuf_tensor *to, const struct shmbuf_tensor *from, shmbuf_stream stream)
{
	struct gpu_call call;
	int err = gpu_begin(&call, to->device != SHMBUF_CPU ? to->device : from->device, stream);

	if (err)
		return err;
	err = mirror_prepare(&call, from, SHMBUF_ACCESS_READ);
	if (!err)
		err = mirror_prepare(&call, to, SHMBUF_ACCESS_WRITE);
	if (!err)
		err = transfer(&call, to, from);
	return gpu_end(&call, err);
}

static int zero(int device, void *data, uint64_t size)
{
	struct gpu_call call;

	/* The memory's segment has opened the GPU. */
	int err = gpu_begin(&call, device, device_gpu(device)->own_stream);

	if (err)
		return err;
	call.must_wait = true;
	return gpu_end(&call, gpu_fill(&call, data, 0, size));
}

static int relax_capture_mode(void)
{
	return CU(ThreadExchangeStreamCaptureMode,
		  &(CUstreamCaptureMode){ CU_STREAM_CAPTURE_MODE_RELAXED });
}

const struct gpu_hooks gpu_hooks = {
	.memory = { .headroom = device_memory_headroom,
		    .create = device_memory_create,
		    .import = device_memory_import,
		    .destroy = device_memory_destroy },
	.map_for = device_memory_map_for,
	.numa_node = device_numa_node,
	.pin = pin,
	.unpin = segment_unpin,
	.copy = copy,
	.zero = zero,
	.fence_record = gpu_fence_record,
	.fence_passed = gpu_fence_passed,
	.relax_capture_mode = relax_capture_mode,
	.drop_mirror = mirror_drop,
};
