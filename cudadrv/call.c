/* One call on a GPU: its context and stream, its operands, and what is left to do at its end. */
#include "cudadrv/copy/transfer.h"
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

/* Scratch memory beyond this goes back to the driver when a stream is next waited for. */
#define SCRATCH_KEPT (512 * MIB)

/* Frees `scratch`, or else copies `staged` to `original`. */
struct gpu_cleanup {
	struct gpu_cleanup *next;
	CUdeviceptr scratch;
	struct shmbuf_tensor staged, original;
};

int gpu_begin(struct gpu_call *call, int device, shmbuf_stream stream)
{
	struct gpu *gpu;
	int err = driver_health();

	if (!err)
		err = device_enter(device, &gpu);
	if (err)
		return err;
	*call = (struct gpu_call){ .device = device,
				   .stream = stream,
				   .multiprocessors = gpu->multiprocessors,
				   .memory = gpu->memory,
				   .caller_stream = stream };
	err = stream_device(device, stream, &call->caller_device);
	if (!err && call->caller_device != device) {
		call->stream = NULL;
		err = shmbuf_cuda_stream_wait(device, NULL, call->caller_device, stream);
	}
	if (err)
		device_leave();
	return err;
}

static int order_other_streams(struct gpu_call *call)
{
	struct shmbuf_cuda_event *done;

	if (!call->other_devices && call->caller_device == call->device)
		return 0;

	int err = shmbuf_cuda_event_record(call->device, call->stream, &done);

	if (err)
		return err;
	if (call->caller_device != call->device)
		err = shmbuf_cuda_stream_wait_event(call->caller_device, call->caller_stream, done);
	for (uint64_t rest = call->other_devices; rest && !err; rest &= rest - 1)
		err = shmbuf_cuda_stream_wait_event(SHMBUF_CUDA(__builtin_ctzll(rest)), NULL, done);
	shmbuf_cuda_event_release(done);
	return err;
}

int gpu_end(struct gpu_call *call, int err)
{
	for (struct gpu_cleanup *cleanup = call->cleanups; cleanup && !err; cleanup = cleanup->next)
		if (!cleanup->scratch)
			err = transfer(call, &cleanup->original, &cleanup->staged);
	for (struct gpu_cleanup *cleanup = call->cleanups, *next; cleanup; cleanup = next) {
		next = cleanup->next;
		if (cleanup->scratch)
			cu.MemFreeAsync(cleanup->scratch, call->stream);
		free(cleanup);
	}
	if (!err)
		err = order_other_streams(call);
	if (!err && call->must_wait)
		err = gpu_wait(call);

	/* After a failure the caller frees the operands, which queued work may still use. */
	if (err && (call->must_wait || call->other_devices || call->caller_device != call->device))
		cu.StreamSynchronize(call->stream);
	device_leave();
	return err;
}

static struct gpu_cleanup *add_cleanup(struct gpu_call *call, struct gpu_cleanup *cleanup)
{
	cleanup->next = call->cleanups;
	return call->cleanups = cleanup;
}

/* A pool of our own, since the device's default one is the program's to configure. */
static int make_scratch_pool(struct gpu *gpu)
{
	CUmemPoolProps properties = {
		.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
		.location = { .type = CU_MEM_LOCATION_TYPE_DEVICE,
			      .id = SHMBUF_CUDA_ORDINAL(gpu->device) },
	};
	CUmemoryPool pool = NULL;
	int err = 0;

	pthread_mutex_lock(&gpu->lock);
	if (!gpu->scratch_pool)
		err = CU(MemPoolCreate, &pool, &properties);
	if (!err && pool) {
		cu.MemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
				       &(cuuint64_t){ SCRATCH_KEPT });
		gpu->scratch_pool = pool;
	}
	pthread_mutex_unlock(&gpu->lock);
	return err;
}

int gpu_scratch(struct gpu_call *call, uint64_t size, void **out)
{
	struct gpu *gpu = device_gpu(call->device);
	int err = gpu->scratch_pool ? 0 : make_scratch_pool(gpu);

	if (err)
		return err;

	struct gpu_cleanup *cleanup = malloc(sizeof(*cleanup));

	if (!cleanup)
		return fail_alloc();
	err = CU(MemAllocFromPoolAsync, &cleanup->scratch, MAX(size, 1), gpu->scratch_pool,
		 call->stream);
	if (err) {
		free(cleanup);
		return fail_within(err, "cannot get %s of working memory on cuda:%d",
				   format_size(size).text, SHMBUF_CUDA_ORDINAL(call->device));
	}
	*out = device_pointer(add_cleanup(call, cleanup)->scratch);
	return 0;
}

int gpu_would_stage(struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use)
{
	size_t alignment = use & GPU_ALIGNED		 ? 16
			   : tensor->codec == SHMBUF_RAW ? shmbuf_dtype_size(tensor->dtype)
							 : 1;

	if (!shmbuf_tensor_nbytes(tensor))
		return 0;
	if ((uintptr_t)tensor->data % alignment ||
	    (use & GPU_CONTIGUOUS && !shmbuf_tensor_is_contiguous(tensor)) ||
	    (use & GPU_LOCAL && tensor->device != call->device))
		return 1;
	if (tensor->device == SHMBUF_CPU)
		return !tensor_try_pin(tensor, call->device);

	int reach = peer_can_reach(call, tensor);

	return reach < 0 ? reach : !reach;
}

static int stage(struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use,
		 struct shmbuf_tensor *view)
{
	int err = scratch_like(call, tensor, view);

	if (!err && use & GPU_READ)
		err = transfer(call, view, tensor);
	if (err || !(use & GPU_WRITE))
		return err;

	struct gpu_cleanup *cleanup = malloc(sizeof(*cleanup));

	if (!cleanup)
		return fail_alloc();
	*cleanup = (struct gpu_cleanup){ .staged = *view, .original = *tensor };
	add_cleanup(call, cleanup);
	return 0;
}

static int use_in_place(struct gpu_call *call, unsigned use, struct shmbuf_tensor *view)
{
	CUdeviceptr address;

	if (view->device != SHMBUF_CPU)
		return peer_join(call, view->device);

	int err = CU(MemHostGetDevicePointer, &address, view->data, 0);

	if (err)
		return err;
	call_uses_host(call, view, use & GPU_WRITE);
	view->data = device_pointer(address);
	return 0;
}

int gpu_operand(struct gpu_call *call, const struct shmbuf_tensor *tensor, unsigned use,
		struct shmbuf_tensor *view)
{
	struct shmbuf_tensor result = *tensor;

	if (shmbuf_tensor_nbytes(tensor)) {
		int err = mirror_prepare(call, tensor, use & SHMBUF_ACCESS_READ_WRITE);
		int staged = err ? err : gpu_would_stage(call, tensor, use);

		if (staged < 0)
			return staged;
		err = staged ? stage(call, tensor, use, &result) : use_in_place(call, use, &result);
		if (err)
			return err;
	}
	result.buffer = NULL;
	result.device = call->device;
	*view = result;
	return 0;
}

int gpu_fill(struct gpu_call *call, void *data, uint8_t byte, uint64_t size)
{
	return size ? CU(MemsetD8Async, device_address(data), byte, size, call->stream) : 0;
}

int gpu_copy(struct gpu_call *call, void *to, const void *from, uint64_t size)
{
	return size ? CU(MemcpyAsync, device_address(to), device_address(from), size, call->stream)
		    : 0;
}

int gpu_read(struct gpu_call *call, void *host, const void *from, uint64_t size)
{
	int err = gpu_copy(call, host, from, size);

	return err ? err : gpu_wait(call);
}

int gpu_wait(struct gpu_call *call)
{
	int err = CU(StreamSynchronize, call->stream);

	/* The caller frees what the work uses, also after a failure. */
	if (err)
		cu.StreamSynchronize(call->stream);
	return err;
}
