/* Copies through a few pinned slots, of which one fills while another drains. */
#include "cudadrv/copy/transfer.h"
#include "cudadrv/driver.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/walk.h"

#include <stdlib.h>
#include <sys/queue.h>

/* Long enough to hide the ten or so driver calls that each filling costs. */
#define SLOT_SIZE (4 * MIB)
#define SLOTS_PER_GPU 8

/* The GPU fills two slots ahead of the one that the host empties. */
#define DOWNLOAD_SLOTS 3

struct slot {
	void *pages;
	struct shmbuf_cuda_event *idle; /* follows its last use; NULL if there has been none */
	TAILQ_ENTRY(slot) entry;
};

/* The slots that no thread is filling, the longest unused first. */
struct slot_queue {
	TAILQ_HEAD(, slot) slots;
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
	if (!queue->made++)
		TAILQ_INIT(&queue->slots);
	*out = slot;
	return 0;
}

/*
 * The slot may still be in use: wait for its `idle` event before touching it. One that is idle is
 * preferred, since the oldest may be behind a stream that is held up.
 */
static int take_slot(struct gpu_call *call, struct slot **out)
{
	struct slot_queue *queue = &queues[SHMBUF_CUDA_ORDINAL(call->device)];
	struct slot *slot;
	int err = 0;

	pthread_mutex_lock(&queues_lock);
	TAILQ_FOREACH(slot, &queue->slots, entry)
		if (!slot->idle || !event_status(slot->idle, false))
			break;
	if (!slot && queue->made >= SLOTS_PER_GPU)
		slot = TAILQ_FIRST(&queue->slots);
	if (slot) {
		TAILQ_REMOVE(&queue->slots, slot, entry);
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
	TAILQ_INSERT_TAIL(&queue->slots, slot, entry);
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
	int err = slot->idle ? event_wait(slot->idle) : 0;

	if (!err)
		parallel_memcpy(slot->pages, from, (int64_t)size);
	return err;
}

static int download(struct gpu_call *call, char *to, const char *from, uint64_t size)
{
	struct slot *slots[DOWNLOAD_SLOTS];
	uint64_t pieces = div_round_up(size, SLOT_SIZE), taken = 0, emptied = 0;
	int err = 0;

	while (!err && emptied < pieces) {
		bool fills = taken < MIN(pieces, emptied + DOWNLOAD_SLOTS);
		uint64_t piece = fills ? taken : emptied, offset = piece * SLOT_SIZE;
		uint64_t length = MIN(SLOT_SIZE, size - offset);
		struct slot **slot = &slots[piece % DOWNLOAD_SLOTS];

		err = fills ? take_slot(call, slot) : event_wait((*slot)->idle);
		if (err)
			break;
		if (fills) {
			taken++;
			err = use_slot(call, *slot, call->device, (char *)from + offset, length,
				       true);
		} else {
			parallel_memcpy(to + offset, (*slot)->pages, (int64_t)length);
			return_slot(call, *slot);
			emptied++;
		}
	}
	for (; emptied < taken; emptied++)
		return_slot(call, slots[emptied % DOWNLOAD_SLOTS]);
	return err;
}

int bounce(struct gpu_call *call, void *to, int to_device, const void *from, int from_device,
	   uint64_t size)
{
	int err = 0;

	if (to_device == SHMBUF_CPU)
		return download(call, to, from, size);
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
