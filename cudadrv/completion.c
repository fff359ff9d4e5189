/* Completion words: a stream writes one to shared host memory when its earlier work is done. */
#include "cudadrv/completion.h"
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"

#include <stdlib.h>

/* A write that came after its pages were unregistered would fault the GPU. */
#define CLOSE_TRIES 3

struct completion_area {
	int device;
	void *pages;

	/* Recorded after each device's newest message. Querying one reveals a kernel's fault. */
	struct shmbuf_cuda_event *_Atomic newest[SHMBUF_CUDA_MAX_DEVICES];
};

int completion_area_open(int device, void *pages, size_t size, struct completion_area **out)
{
	struct completion_area *area = calloc(1, sizeof(*area));

	if (!area)
		return fail_alloc();

	int err = pages_register(device, pages, size);

	if (err) {
		free(area);
		return err;
	}
	area->device = device;
	area->pages = pages;
	*out = area;
	return 0;
}

static int mark_stream(struct gpu_call *call, struct completion_area *area,
		       struct shmbuf_cuda_event **out)
{
	struct shmbuf_cuda_event *_Atomic *newest =
		&area->newest[SHMBUF_CUDA_ORDINAL(call->device)];
	struct shmbuf_cuda_event *event = *newest;
	int err = event ? 0 : event_take(call->device, &event);

	if (err)
		return err;
	*out = *newest = event;
	return CU(EventRecord, event->handle, call->stream);
}

/* If the stream is idle the host writes the word, as the GPU may be in another process's time
 * slice. */
static int write_when_done(struct gpu_call *call, struct completion_area *area,
			   _Atomic uint32_t *word, uint32_t value)
{
	struct shmbuf_cuda_event *mark;
	CUdeviceptr address;
	int err = mark_stream(call, area, &mark);

	if (err)
		return err;

	CUresult result = event_status(mark, false);

	if (result == CUDA_SUCCESS)
		*word = value;
	if (result != CUDA_ERROR_NOT_READY)
		return driver_check(result, "cuEventQuery");
	err = CU(MemHostGetDevicePointer, &address, (void *)word, 0);
	if (err)
		return err;
	return CU(StreamWriteValue32, call->stream, address, value, CU_STREAM_WRITE_VALUE_DEFAULT);
}

int completion_signal(struct completion_area *area, int device, shmbuf_stream stream,
		      _Atomic uint32_t *word, uint32_t value)
{
	struct gpu_call call;
	int err = gpu_begin(&call, device, stream);

	if (err)
		return err;
	err = write_when_done(&call, area, word, value);
	gpu_end(&call, err);
	return err;
}

int completion_health(struct completion_area *area)
{
	for (int i = 0; i < cu.device_count; i++) {
		CUresult result = area->newest[i] ? event_status(area->newest[i], false) : 0;

		if (result_is_sticky(result))
			return driver_fail(result, "queued GPU work");
	}
	return driver_health();
}

void completion_area_close(struct completion_area *area)
{
	bool recorded = false, passed = false;
	void *fence = NULL;

	if (!area)
		return;

	/* The writes may be on any streams, some of them destroyed since. */
	for (int tries = 0; !passed && tries < CLOSE_TRIES; tries++) {
		recorded = recorded || !gpu_fence_record(&fence);
		passed = recorded && gpu_fence_passed(fence, true);
	}
	pages_unregister(area->device, area->pages);
	for (int i = 0; i < cu.device_count; i++)
		shmbuf_cuda_event_release(area->newest[i]);
	free(area);
}
