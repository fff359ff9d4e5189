/* Completion words: a stream writes one to shared host memory when its earlier work is done. */
#include "cudadrv/completion.h"
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"

#include <stdlib.h>
#include <sys/mman.h>

struct completion_area {
	struct cleanup cleanup;
	int device;
	char *given, *pages; /* the caller's mapping, and the one that is registered */
	size_t size;

	/* Recorded after each device's newest message. Querying one reveals a kernel's fault. */
	struct shmbuf_cuda_event *_Atomic newest[SHMBUF_CUDA_MAX_DEVICES];

	/* One behind each queued write, oldest first, as its stream may be destroyed meanwhile. */
	struct shmbuf_cuda_event *first_write, *last_write;
	uint64_t writes_queued, writes_done, writes_to_flush;
};

/* Returns whether no write is left. */
static bool forget_done_writes(struct completion_area *area)
{
	while (area->first_write && event_has_passed(area->first_write)) {
		struct shmbuf_cuda_event *done = area->first_write;

		area->first_write = done->next;
		area->writes_done++;
		shmbuf_cuda_event_release(done);
	}
	return !area->first_write;
}

/* A write that came after its pages were unregistered would fault the GPU. */
static bool free_when_written(struct cleanup *cleanup)
{
	struct completion_area *area = container_of(cleanup, struct completion_area, cleanup);

	if (!forget_done_writes(area))
		return false;
	pages_unregister(area->device, area->pages);
	munmap(area->pages, area->size);
	for (int i = 0; i < cu.device_count; i++)
		shmbuf_cuda_event_release(area->newest[i]);
	free(area);
	return true;
}

int completion_area_open(int device, void *pages, size_t size, struct completion_area **out)
{
	struct completion_area *area = malloc(sizeof(*area));

	if (!area)
		return fail_alloc();
	*area = (struct completion_area){ { free_when_written }, device, pages, .size = size };

	/* With an old size of 0, mremap() makes a second mapping of shared pages. */
	area->pages = mremap(pages, 0, size, MREMAP_MAYMOVE);

	int err = area->pages == MAP_FAILED ? fail_alloc()
					    : pages_register(device, area->pages, size);

	if (err) {
		if (area->pages != MAP_FAILED)
			munmap(area->pages, size);
		free(area);
		return err;
	}
	*out = area;
	return 0;
}

static int queue_write(struct gpu_call *call, struct completion_area *area, _Atomic uint32_t *word,
		       uint32_t value)
{
	struct shmbuf_cuda_event *written;
	CUdeviceptr address;
	int err = CU(MemHostGetDevicePointer, &address, area->pages + ((char *)word - area->given),
		     0);

	if (!err)
		err = event_take(call->device, &written);
	if (err)
		return err;
	err = CU(StreamWriteValue32, call->stream, address, value, CU_STREAM_WRITE_VALUE_DEFAULT);
	if (!err)
		err = CU(EventRecord, written->handle, call->stream);
	if (err) {
		cu.StreamSynchronize(call->stream);
		shmbuf_cuda_event_release(written);
		return err;
	}
	*(forget_done_writes(area) ? &area->first_write : &area->last_write->next) = written;
	area->last_write = written;
	area->writes_queued++;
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
	int err = mark_stream(call, area, &mark);

	if (err)
		return err;

	CUresult result = event_status(mark, false);

	if (result == CUDA_SUCCESS)
		*word = value;
	if (result != CUDA_ERROR_NOT_READY)
		return driver_check(result, "cuEventQuery");
	return queue_write(call, area, word, value);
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

bool completion_area_is_flushed(struct completion_area *area)
{
	if (!area || forget_done_writes(area))
		return true;
	if (!area->writes_to_flush)
		area->writes_to_flush = area->writes_queued;
	return area->writes_done >= area->writes_to_flush;
}

void completion_area_wait(struct completion_area *area)
{
	for (struct shmbuf_cuda_event *event = area ? area->first_write : NULL; event;
	     event = event->next)
		event_wait(event);
}

void completion_area_close(struct completion_area *area)
{
	if (area)
		fence_defer_cleanup(&area->cleanup);
}
