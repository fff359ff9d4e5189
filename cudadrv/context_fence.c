/*
 * Fences over whole contexts, for work on streams that cannot be named. They cover other libraries'
 * work too, which may never end, so they are only polled.
 */
#include "cudadrv/driver.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"

#include <stdlib.h>
#include <unistd.h>

#define CONTEXT_WAIT_SECONDS 60
#define SYNCHRONIZE_WAIT_NS (2 * NS_PER_MS)
#define RETRY_US 10000

struct context_fence {
	struct shmbuf_cuda_event *events;

	/* A driver before CUDA 12.5 has no event for a context, so a thread waits for them. */
	uint64_t devices;
	_Atomic bool thread_began;
	_Atomic unsigned users; /* its owner, and that thread until the work is over */
};

static void fence_unref(struct context_fence *fence)
{
	if (--fence->users)
		return;
	for (struct shmbuf_cuda_event *event = fence->events, *next; event; event = next) {
		next = event->next;
		shmbuf_cuda_event_release(event);
	}
	free(fence);
}

/* Whether the context is lost, so that no queued work will run. A failed record is no proof. */
static bool device_is_lost(int device)
{
	struct gpu *gpu;

	if (!driver_health() || device_enter_context(device, &gpu))
		return false;

	bool lost = result_is_sticky(cu.StreamSynchronize(gpu->own_stream));

	device_leave();
	return lost;
}

static int add_event(struct context_fence *fence, int device)
{
	struct shmbuf_cuda_event *event;
	struct gpu *gpu;
	int err = device_enter_context(device, &gpu);

	if (err)
		return err;
	err = event_take(device, &event);
	if (!err) {
		event->next = fence->events;
		fence->events = event;
		err = CU(CtxRecordEvent, gpu->context, event->handle);
	}
	device_leave();
	return err && device_is_lost(device) ? 0 : err;
}

static bool synchronize(struct context_fence *fence, int device)
{
	int err = device_enter_context(device, NULL);

	fence->thread_began = true;
	if (err)
		return false;
	err = driver_check(cu.CtxSynchronize(), "cuCtxSynchronize");
	device_leave();
	return !err || device_is_lost(device);
}

static void *synchronize_all(void *context)
{
	struct context_fence *fence = context;

	for (uint64_t rest = fence->devices; rest; rest &= rest - 1)
		while (!synchronize(fence, SHMBUF_CUDA(__builtin_ctzll(rest))))
			usleep(RETRY_US);
	fence_unref(fence);
	return NULL;
}

/* The caller stays until the thread is in the driver, and so cannot begin a capture before that. */
static int start_thread(struct context_fence *fence)
{
	fence->users++;
	if (!thread_start("shmbuf-fence", synchronize_all, fence)) {
		fence->users--;
		return fail(ENOMEM, "cannot start a thread: out of threads or memory");
	}
	while (!fence->thread_began)
		sched_yield();
	for (int64_t end = now_ns() + SYNCHRONIZE_WAIT_NS; fence->users > 1 && now_ns() < end;)
		sched_yield();
	return 0;
}

static int record(uint64_t devices, struct context_fence **out)
{
	struct context_fence *fence = malloc(sizeof(*fence));

	if (!fence)
		return fail_alloc();
	*fence = (struct context_fence){ .devices = devices, .users = 1 };

	int err = cu.CtxRecordEvent || !devices ? 0 : start_thread(fence);

	for (; cu.CtxRecordEvent && devices && !err; devices &= devices - 1)
		err = add_event(fence, SHMBUF_CUDA(__builtin_ctzll(devices)));
	if (err)
		fence_unref(fence);
	else
		*out = fence;
	return err;
}

int gpu_fence_record(void **fence)
{
	uint64_t devices = 0;
	int err = driver_start();

	for (int i = 0; !err && i < cu.device_count; i++) {
		bool in_use;

		err = device_in_use(SHMBUF_CUDA(i), &in_use);
		if (in_use)
			devices |= device_bit(SHMBUF_CUDA(i));
	}
	return err ? err : record(devices, (struct context_fence **)fence);
}

bool gpu_fence_passed(void *context)
{
	struct context_fence *fence = context;

	if (fence->users > 1)
		return false;
	for (struct shmbuf_cuda_event *event = fence->events; event; event = event->next)
		if (!event_has_passed(event))
			return false;
	fence_unref(fence);
	return true;
}

int context_wait(int device, shmbuf_stream stream, int other)
{
	struct context_fence *fence;
	int err = record(device_bit(other), &fence);

	if (err)
		return err;
	if (device != SHMBUF_CPU && fence->events) {
		err = shmbuf_cuda_stream_wait_event(device, stream, fence->events);
		fence_unref(fence);
		return err;
	}
	for (int64_t start_ns = 0; !gpu_fence_passed(fence);) {
		if (!gpu_back_off(&start_ns, CONTEXT_WAIT_SECONDS)) {
			fence_unref(fence);
			return fail(ETIMEDOUT,
				    "the tensor was last used on another library's stream, and the "
				    "work on cuda:%d was not done after %d s; give that stream to "
				    "acquire, to wait for it alone",
				    SHMBUF_CUDA_ORDINAL(other), CONTEXT_WAIT_SECONDS);
		}
	}
	return driver_health();
}
