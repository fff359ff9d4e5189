/* Copies through a few pinned slots, of which one fills while another drains. */
#include "cudadrv/copy/transfer.h"
#include "cudadrv/driver.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/walk.h"

#include <stdlib.h>

/* Long enough to hide the ten or so driver calls that each filling costs. */
#define SLOT_SIZE (4 * MIB)
#define SLOTS_PER_GPU 8

struct slot {
	void *pages;
	struct shmbuf_cuda_event *idle; /* follows its last use; NULL if there has been none */
	struct slot *next;
};

/* The slots that no thread is filling, the longest unused first. */
struct slot_queue {
	struct slot *first, *last;
	unsigned made;
};

static struct slot_queue queues[SHMBUF_CUDA_MAX_DEVICES];
static pthread_mutex_t queues_lock = PTHREAD_MUTEX_INITIALIZER;

static int make_slot(struct slot_queue *queue, struct slot **out)
{
	struct slot *slot = calloc(1, sizeof(*slot));

	if (!slot)
		return fail_alloc();

	int err = CU(MemHostAlloc, &slot->pages, SLOT_SIZE, CU_MEMHOSTALLOC_PORTABLE);

	if (err) {
		free(slot);
		return err;
	}
	queue->made++;
	*out = slot;
	return 0;
}

/* The slot may still be in use: wait for its `idle` event before touching it. */
static int take_slot(struct gpu_call *call, struct slot **out)
{
	struct slot_queue *queue = &queues[SHMBUF_CUDA_ORDINAL(call->device)];
	int err = 0;

	pthread_mutex_lock(&queues_lock);
	struct slot *slot = queue->first;

	if (slot &&
	    (queue->made >= SLOTS_PER_GPU || !slot->idle || !event_status(slot->idle, false))) {
		queue->first = slot->next;
		*out = slot;
	} else {
		err = make_slot(queue, out);
	}
	pthread_mutex_unlock(&queues_lock);
	return err;
}

static void return_slot(struct gpu_call *call, struct slot *slot)
{
	struct slot_queue *queue = &queues[SHMBUF_CUDA_ORDINAL(call->device)];

	pthread_mutex_lock(&queues_lock);
	slot->next = NULL;
	*(queue->first ? &queue->last->next : &queue->first) = slot;
	queue->last = slot;
	pthread_mutex_unlock(&queues_lock);
}

/* Queue one half of a bounce behind the slot's last use, and make it the last use. */
static int use_slot(struct gpu_call *call, struct slot *slot, int device, void *memory,
		    uint64_t size, bool fill_slot)
{
	shmbuf_stream stream = device == call->device ? call->stream : NULL;
	struct shmbuf_cuda_event *done = NULL;
	int err = device_enter(device, NULL);

	if (err)
		return err;
	if (slot->idle)
		err = CU(StreamWaitEvent, stream, slot->idle->handle, CU_EVENT_WAIT_DEFAULT);
	if (!err)
		err = event_take(device, &done);
	if (!err)
		err = fill_slot ? CU(MemcpyDtoHAsync, slot->pages, device_address(memory), size,
				     stream)
				: CU(MemcpyHtoDAsync, device_address(memory), slot->pages, size,
				     stream);
	if (!err) {
		err = CU(EventRecord, done->handle, stream);
		if (err)
			cu.StreamSynchronize(stream);
	}
	device_leave();
	shmbuf_cuda_event_release(err ? done : slot->idle);
	if (!err)
		slot->idle = done;
	return err;
}

/* One core cannot keep up with the link, so all of them copy. */
static int fill_from_host(struct slot *slot, const char *from, uint64_t size)
{
	int err =
		slot->idle ? driver_check(event_status(slot->idle, true), "cuEventSynchronize") : 0;

	if (!err)
		parallel_memcpy(slot->pages, from, (int64_t)size);
	return err;
}

int bounce(struct gpu_call *call, void *to, int to_device, const void *from, int from_device,
	   uint64_t size)
{
	int err = 0;

	for (uint64_t offset = 0; !err && offset < size; offset += SLOT_SIZE) {
		uint64_t piece = MIN(SLOT_SIZE, size - offset);
		char *source = (char *)from + offset;
		struct slot *slot;

		err = take_slot(call, &slot);
		if (err)
			break;
		err = from_device == SHMBUF_CPU
			      ? fill_from_host(slot, source, piece)
			      : use_slot(call, slot, from_device, source, piece, true);
		if (!err)
			err = use_slot(call, slot, to_device, (char *)to + offset, piece, false);
		return_slot(call, slot);
	}
	return err;
}
