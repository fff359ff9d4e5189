#include "shmbuf/memory/fence.h"

#include "shmbuf/base/process.h"
#include "shmbuf/memory/gpu_hooks.h"

#define MAX_BATCHES 16

struct batch {
	void *fence;
	struct shmbuf_buffer *buffers;
};

_Atomic bool fence_has_work;

/* Deleters push here without a lock. */
static struct shmbuf_buffer *_Atomic unfenced;
static struct segment *_Atomic dropped_segments;
static _Atomic uint64_t waiting_bytes;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct batch batches[MAX_BATCHES]; /* a ring, oldest first */
static unsigned first_batch, batch_count;

ON_FORK_CHILD(forget_fences)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	fence_has_work = false;
	unfenced = NULL;
	dropped_segments = NULL;
	waiting_bytes = 0;
	batch_count = 0;
}

void fence_defer_buffer(struct shmbuf_buffer *buffer)
{
	waiting_bytes += buffer->size;
	buffer->next_deferred = unfenced;
	while (!atomic_compare_exchange_weak(&unfenced, &buffer->next_deferred, buffer))
		;
	fence_has_work = true;
}

void fence_defer_segment(struct segment *segment)
{
	segment->next_fenced = dropped_segments;
	while (!atomic_compare_exchange_weak(&dropped_segments, &segment->next_fenced, segment))
		;
	fence_has_work = true;
}

uint64_t fence_waiting_bytes(void)
{
	return waiting_bytes;
}

static void move_buffers(struct shmbuf_buffer *from, struct shmbuf_buffer **to)
{
	for (struct shmbuf_buffer *next; from; from = next) {
		next = from->next_deferred;
		from->next_deferred = *to;
		*to = from;
	}
}

static void take_passed(bool wait, struct shmbuf_buffer **passed)
{
	while (batch_count && gpu_hooks.fence_passed(batches[first_batch].fence, wait)) {
		move_buffers(batches[first_batch].buffers, passed);
		first_batch = (first_batch + 1) % MAX_BATCHES;
		batch_count--;
	}
}

/* If no event can be recorded, the buffers stay for the next try: holding them is always safe. */
static void start_batch(void)
{
	struct batch *batch = &batches[(first_batch + batch_count) % MAX_BATCHES];

	if (batch_count == MAX_BATCHES || !unfenced)
		return;
	batch->buffers = atomic_exchange(&unfenced, NULL);
	if (!gpu_hooks.fence_record(&batch->fence)) {
		batch_count++;
		return;
	}
	for (struct shmbuf_buffer *buffer = batch->buffers, *next; buffer; buffer = next) {
		next = buffer->next_deferred;
		waiting_bytes -= buffer->size;
		fence_defer_buffer(buffer);
	}
}

void fence_collect_now(bool wait)
{
	struct shmbuf_buffer *passed = NULL;

	/* A call that must not wait does not queue up behind one that does. */
	if (wait ? pthread_mutex_lock(&lock) : pthread_mutex_trylock(&lock))
		return;
	fence_has_work = false;
	if (batch_count == MAX_BATCHES)
		take_passed(wait, &passed);
	start_batch();
	take_passed(wait, &passed);
	if (batch_count || unfenced)
		fence_has_work = true;
	pthread_mutex_unlock(&lock);

	for (struct shmbuf_buffer *next; passed; passed = next) {
		next = passed->next_deferred;
		waiting_bytes -= passed->size;
		if (passed->mirror)
			gpu_hooks.drop_mirror(passed);
		passed->mirror = NULL;
		passed->finish(passed, passed->in_doubt);
	}
	for (struct segment *segment = atomic_exchange(&dropped_segments, NULL), *next; segment;
	     segment = next) {
		next = segment->next_fenced;
		segment_destroy_now(segment);
	}
}
