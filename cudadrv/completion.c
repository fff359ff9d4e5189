#include "cudadrv/completion.h"

#include "cudadrv/pinning.h"
#include "cudadrv/stream.h"

#include <stdlib.h>

struct completion_area {
	int device;
	void *pages;

	/* Recorded behind each device's newest write: asking about one brings a fault to light. */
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

static int queue_write(struct gpu_call *call, struct completion_area *area, void *word,
		       uint32_t value)
{
	struct shmbuf_cuda_event *_Atomic *newest =
		&area->newest[SHMBUF_CUDA_ORDINAL(call->device)];
	struct shmbuf_cuda_event *event = *newest, *none = NULL;
	CUdeviceptr address;
	int err = CU(MemHostGetDevicePointer, &address, word, 0);

	if (err || (!event && (err = event_take(call->device, &event))))
		return err;
	if (!atomic_compare_exchange_strong(newest, &none, event) && none != event)
		shmbuf_cuda_event_release(event);
	err = CU(StreamWriteValue32, call->stream, address, value, CU_STREAM_WRITE_VALUE_DEFAULT);

	/* Once the write is queued the message is on its way, so nothing may fail the send. */
	if (!err)
		cu.EventRecord((*newest)->handle, call->stream);
	return err;
}

int completion_signal(struct completion_area *area, int device, shmbuf_stream stream,
		      _Atomic uint32_t *word, uint32_t value)
{
	struct gpu_call call;
	int err = gpu_begin(&call, device, stream);

	if (err)
		return err;
	err = queue_write(&call, area, (void *)word, value);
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
	void *fence;

	if (!area)
		return;

	/* The writes may be on any streams, some of them destroyed since. */
	for (int tries = 0; tries < 3; tries++)
		if (!gpu_fence_record(&fence) &&
		    (gpu_fence_passed(fence, true) || gpu_fence_passed(fence, true)))
			break;
	pages_unregister(area->device, area->pages);
	for (int i = 0; i < cu.device_count; i++)
		shmbuf_cuda_event_release(area->newest[i]);
	free(area);
}
