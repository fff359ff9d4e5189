/* Streams and events. */
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

#define EVENT_SPIN_NS (200 * NS_PER_US)

/* A stream that shmbuf_cuda_stream_create() made. */
struct own_stream {
	CUstream handle;
	struct own_stream *next;
};

static pthread_mutex_t own_streams_lock = PTHREAD_MUTEX_INITIALIZER;
static struct own_stream *own_streams;

static pthread_mutex_t spare_lock = PTHREAD_MUTEX_INITIALIZER;
static struct shmbuf_cuda_event *spare_events[SHMBUF_CUDA_MAX_DEVICES];

int event_take(int device, struct shmbuf_cuda_event **out)
{
	struct shmbuf_cuda_event **spares = &spare_events[SHMBUF_CUDA_ORDINAL(device)];

	pthread_mutex_lock(&spare_lock);
	struct shmbuf_cuda_event *event = *spares;

	if (event)
		*spares = event->next;
	pthread_mutex_unlock(&spare_lock);

	if (!event) {
		event = malloc(sizeof(*event));
		if (!event)
			return fail_alloc();

		int err = CU(EventCreate, &event->handle, CU_EVENT_DISABLE_TIMING);

		if (err) {
			free(event);
			return err;
		}
		event->device = device;
	}
	event->next = NULL;
	*out = event;
	return 0;
}

void shmbuf_cuda_event_release(struct shmbuf_cuda_event *event)
{
	/* In a forked child another thread may have held the lock. */
	if (!event || !shmbuf_cuda_is_started())
		return;
	pthread_mutex_lock(&spare_lock);
	event->next = spare_events[SHMBUF_CUDA_ORDINAL(event->device)];
	spare_events[SHMBUF_CUDA_ORDINAL(event->device)] = event;
	pthread_mutex_unlock(&spare_lock);
}

CUresult event_status(const struct shmbuf_cuda_event *event, bool wait)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	CUresult result = cu.CtxPushCurrent(device_gpu(event->device)->context);

	if (result)
		return result;

	/* Otherwise the query would invalidate a graph that any thread is capturing. */
	bool relaxed = !cu.ThreadExchangeStreamCaptureMode(&mode);

	result = wait ? cu.EventSynchronize(event->handle) : cu.EventQuery(event->handle);
	if (relaxed)
		cu.ThreadExchangeStreamCaptureMode(&mode);
	device_leave();
	return result;
}

bool event_has_passed(const struct shmbuf_cuda_event *event)
{
	CUresult result = event_status(event, false);

	if (result_is_sticky(result))
		driver_fail(result, "queued GPU work");
	return !result || result_is_sticky(result);
}

int event_wait(const struct shmbuf_cuda_event *event)
{
	int err = driver_check(event_status(event, true), "cuEventSynchronize");

	/* The caller frees what the work uses, also after a failure. */
	if (err)
		event_status(event, true);
	return err;
}

static bool is_default_stream(shmbuf_stream stream)
{
	return !stream || stream == SHMBUF_STREAM_LEGACY || stream == SHMBUF_STREAM_PER_THREAD;
}

/* Needs the lock. */
static struct own_stream **find_own_stream(shmbuf_stream stream)
{
	struct own_stream **place = &own_streams;

	while (*place && (*place)->handle != stream)
		place = &(*place)->next;
	return place;
}

bool stream_is_foreign(shmbuf_stream stream)
{
	if (is_default_stream(stream))
		return false;
	pthread_mutex_lock(&own_streams_lock);
	bool foreign = !*find_own_stream(stream);

	pthread_mutex_unlock(&own_streams_lock);
	return foreign;
}

int stream_device(int device, shmbuf_stream stream, int *out)
{
	CUcontext context;
	CUdevice handle;

	*out = device;
	if (is_default_stream(stream) || cu.device_count == 1)
		return 0;

	int err = CU(StreamGetCtx, stream, &context);

	if (err || context == device_gpu(device)->context)
		return err;
	err = CU(CtxPushCurrent, context);
	if (err)
		return err;
	err = CU(CtxGetDevice, &handle);
	device_leave();
	for (int i = 0; !err && i < cu.device_count; i++) {
		CUdevice candidate;

		err = device_handle(SHMBUF_CUDA(i), &candidate);
		if (!err && candidate == handle)
			*out = SHMBUF_CUDA(i);
	}
	return err;
}

/* Enter the GPU that the stream really belongs to, and set `device` to it. */
static int stream_enter(int *device, shmbuf_stream stream)
{
	int given = *device, err = device_enter(given, NULL);

	if (err)
		return err;
	err = stream_device(given, stream, device);
	if (!err && *device == given)
		return 0;
	device_leave();
	return err ? err : device_enter(*device, NULL);
}

int stream_identify(int *device, shmbuf_stream stream, unsigned long long *id)
{
	int err = stream_enter(device, stream);

	if (err)
		return err;
	err = CU(StreamGetId, stream, id);
	device_leave();
	return err;
}

int shmbuf_cuda_event_record(int device, shmbuf_stream stream, struct shmbuf_cuda_event **out)
{
	struct shmbuf_cuda_event *event = NULL;
	int err = stream_enter(&device, stream);

	if (err)
		return err;
	err = event_take(device, &event);
	if (!err)
		err = CU(EventRecord, event->handle, stream);
	device_leave();
	if (err)
		shmbuf_cuda_event_release(event);
	else
		*out = event;
	return err;
}

/* The driver's own wait has no timeout, and ignores signals. */
int shmbuf_cuda_event_wait(struct shmbuf_cuda_event *event, double timeout)
{
	struct deadline deadline = { .timeout = timeout };
	int64_t start = now_ns();
	int err = driver_start();

	while (!err) {
		CUresult result = event_status(event, false);

		if (result != CUDA_ERROR_NOT_READY)
			return driver_check(result, "cuEventQuery");

		int64_t slice = deadline_slice_ns(&deadline), waited = now_ns() - start;

		if (!slice)
			return fail(ETIMEDOUT, "the work on cuda:%d was not done after %g s",
				    SHMBUF_CUDA_ORDINAL(event->device), timeout);
		if (waited > EVENT_SPIN_NS) {
			struct timespec backoff = timespec_from_ns(MIN(slice, waited / 16));

			nanosleep(&backoff, NULL);
			err = check_interrupt();
		}
	}
	return err;
}

int shmbuf_cuda_stream_wait_event(int device, shmbuf_stream stream, struct shmbuf_cuda_event *event)
{
	int err = stream_enter(&device, stream);

	if (err)
		return err;
	err = CU(StreamWaitEvent, stream, event->handle, CU_EVENT_WAIT_DEFAULT);
	device_leave();
	return err;
}

int shmbuf_cuda_stream_wait(int device, shmbuf_stream stream, int other_device, shmbuf_stream other)
{
	struct shmbuf_cuda_event *event;

	if (device == other_device &&
	    (stream ? stream : SHMBUF_STREAM_LEGACY) == (other ? other : SHMBUF_STREAM_LEGACY))
		return driver_start();

	int err = shmbuf_cuda_event_record(other_device, other, &event);

	if (err)
		return err;
	err = shmbuf_cuda_stream_wait_event(device, stream, event);
	shmbuf_cuda_event_release(event);
	return err;
}

int shmbuf_cuda_stream_create(int device, shmbuf_stream *out)
{
	struct own_stream *own = malloc(sizeof(*own));

	if (!own)
		return fail_alloc();

	int err = device_enter(device, NULL);

	if (!err) {
		err = CU(StreamCreate, &own->handle, CU_STREAM_NON_BLOCKING);
		device_leave();
	}
	if (err) {
		free(own);
		return err;
	}
	*out = own->handle;
	pthread_mutex_lock(&own_streams_lock);
	own->next = own_streams;
	own_streams = own;
	pthread_mutex_unlock(&own_streams_lock);
	return 0;
}

void shmbuf_cuda_stream_destroy(int device, shmbuf_stream stream)
{
	/* A stream that a mirror still names is better leaked than left dangling. */
	if (is_default_stream(stream) || driver_start() || mirrors_leave_stream(stream) ||
	    stream_enter(&device, stream))
		return;
	pthread_mutex_lock(&own_streams_lock);
	struct own_stream **place = find_own_stream(stream), *own = *place;

	if (own)
		*place = own->next;
	pthread_mutex_unlock(&own_streams_lock);
	free(own);
	cu.StreamDestroy(stream);
	device_leave();
}

int shmbuf_cuda_stream_synchronize(int device, shmbuf_stream stream)
{
	int err = stream_enter(&device, stream);

	if (err)
		return err;
	err = CU(StreamSynchronize, stream);
	device_leave();
	return err;
}
