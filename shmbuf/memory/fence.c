/* The release fence, and the cleanup thread. */
#include "shmbuf/memory/fence.h"

#include "shmbuf/base/process.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/gpu_hooks.h"

#include <stdlib.h>

#define MAX_BATCHES 16
#define POLL_NS (100 * NS_PER_MS)

struct batch {
	void *fence;
	struct shmbuf_buffer *buffers;
};

_Atomic bool fence_has_work;

static struct fence {
	/* Deleters push here without a lock. Taking from it needs `lock`. */
	struct shmbuf_buffer *_Atomic unfenced;

	pthread_mutex_t lock;
	struct batch batches[MAX_BATCHES]; /* a ring, oldest first */
	unsigned first_batch;
	_Atomic unsigned batch_count;
	struct shmbuf_buffer *wrapped; /* have passed, but finishing them calls the program */
	bool collected;		       /* by a call, since the cleanup thread last looked */

	_Atomic size_t cleaning; /* the cleanups, and the threads that are finishing buffers */
} fence = { .lock = PTHREAD_MUTEX_INITIALIZER };

/* Nothing else is locked, and CUDA is not called, while `lock` is held. */
static struct cleaner {
	pthread_mutex_t lock;
	pthread_cond_t wake;
	pthread_mutex_t at_work; /* held while the thread may be in the driver */
	struct cleanup *fresh;
	bool running;
} cleaner = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_MUTEX_INITIALIZER };

ON_FORK_CHILD(forget_fences)
{
	fence_has_work = false;
	fence = (struct fence){ .lock = PTHREAD_MUTEX_INITIALIZER };
	cleaner = (struct cleaner){ PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
				    PTHREAD_MUTEX_INITIALIZER };
}

/* ---- Buffers ---- */

void fence_defer_buffer(struct shmbuf_buffer *buffer)
{
	buffer->next_deferred = fence.unfenced;
	while (!atomic_compare_exchange_weak(&fence.unfenced, &buffer->next_deferred, buffer))
		;
	fence_has_work = true;
}

static void move_buffers(struct shmbuf_buffer *from, struct shmbuf_buffer **to)
{
	for (struct shmbuf_buffer *next; from; from = next) {
		next = from->next_deferred;
		from->next_deferred = *to;
		*to = from;
	}
}

static struct batch *batch_at(unsigned index)
{
	return &fence.batches[(fence.first_batch + index) % MAX_BATCHES];
}

static void take_passed(struct shmbuf_buffer **passed)
{
	while (fence.batch_count && gpu_hooks.fence_passed(batch_at(0)->fence)) {
		move_buffers(batch_at(0)->buffers, passed);
		fence.first_batch = (fence.first_batch + 1) % MAX_BATCHES;
		fence.batch_count--;
	}
}

/* If no event can be recorded, the buffers stay for the next try: holding them is always safe. */
static void start_batch(void)
{
	struct batch *batch = batch_at(fence.batch_count);

	if (fence.batch_count == MAX_BATCHES || !fence.unfenced)
		return;
	batch->buffers = atomic_exchange(&fence.unfenced, NULL);
	if (!gpu_hooks.fence_record(&batch->fence)) {
		fence.batch_count++;
		return;
	}
	for (struct shmbuf_buffer *buffer = batch->buffers, *next; buffer; buffer = next) {
		next = buffer->next_deferred;
		fence_defer_buffer(buffer);
	}
}

static void unlock_fence(void)
{
	/* Cleared first, so that a deleter's store is not lost. */
	if (!fence.batch_count && !fence.wrapped)
		fence_has_work = false;
	if (fence.batch_count || fence.wrapped || fence.unfenced)
		fence_has_work = true;
	pthread_mutex_unlock(&fence.lock);
}

static void finish_and_unlock(struct shmbuf_buffer *passed, bool in_a_call)
{
	struct shmbuf_buffer *left = NULL;
	bool any = passed;

	fence.cleaning += any;
	unlock_fence();
	for (struct shmbuf_buffer *next; passed; passed = next) {
		next = passed->next_deferred;
		if (passed->mirror)
			gpu_hooks.drop_mirror(passed);
		passed->mirror = NULL;
		if (in_a_call || passed->segment) {
			passed->finish(passed, passed->in_doubt);
		} else {
			passed->next_deferred = left;
			left = passed;
		}
	}
	if (left) {
		pthread_mutex_lock(&fence.lock);
		move_buffers(left, &fence.wrapped);
		unlock_fence();
	}
	fence.cleaning -= any;
}

static uint64_t bytes_in(const struct shmbuf_buffer *buffer, const struct shmbuf_pool *pool)
{
	bool on_gpu = shmbuf_pool_device(pool) != SHMBUF_CPU;
	uint64_t bytes = 0;

	for (; buffer; buffer = buffer->next_deferred)
		if (buffer->pool == pool || (on_gpu && buffer->mirror))
			bytes += MAX(buffer->size, 1);
	return bytes;
}

uint64_t fence_waiting_bytes(const struct shmbuf_pool *pool)
{
	pthread_mutex_lock(&fence.lock);
	uint64_t bytes = bytes_in(fence.unfenced, pool);

	for (unsigned i = 0; i < fence.batch_count; i++)
		bytes += bytes_in(batch_at(i)->buffers, pool);
	pthread_mutex_unlock(&fence.lock);
	return bytes;
}

/* ---- The cleanup thread ---- */

/* While the program makes calls they do this, so that none finds its memory half returned. */
static void finish_passed_without_a_call(void)
{
	struct shmbuf_buffer *passed = NULL;

	pthread_mutex_lock(&fence.lock);
	if (!fence.collected)
		take_passed(&passed);
	fence.collected = false;
	finish_and_unlock(passed, false);
}

/* Adds those that are not ready to `waiting`, and returns that. */
static struct cleanup *run_cleanups(struct cleanup *cleanup, struct cleanup *waiting)
{
	for (struct cleanup *next; cleanup; cleanup = next) {
		next = cleanup->next;
		if (cleanup->run(cleanup)) {
			fence.cleaning--;
		} else {
			cleanup->next = waiting;
			waiting = cleanup;
		}
	}
	return waiting;
}

static struct timespec time_in(int64_t ns)
{
	return timespec_from_ns(clock_read_ns(CLOCK_REALTIME) + ns);
}

static void *clean(void *unused)
{
	struct cleanup *waiting = NULL;

	for (int64_t start_ns = 0; gpu_hooks.relax_capture_mode();)
		gpu_back_off(&start_ns, INT32_MAX);
	pthread_mutex_lock(&cleaner.lock);
	while (cleaner.fresh || waiting || fence.batch_count) {
		struct timespec next_poll = time_in(POLL_NS);

		if (!cleaner.fresh)
			pthread_cond_timedwait(&cleaner.wake, &cleaner.lock, &next_poll);

		struct cleanup *fresh = cleaner.fresh;

		cleaner.fresh = NULL;
		pthread_mutex_unlock(&cleaner.lock);
		pthread_mutex_lock(&cleaner.at_work);
		if (!fresh)
			finish_passed_without_a_call();
		waiting = run_cleanups(fresh, run_cleanups(waiting, NULL));
		pthread_mutex_unlock(&cleaner.at_work);
		pthread_mutex_lock(&cleaner.lock);
	}
	cleaner.running = false;
	pthread_mutex_unlock(&cleaner.lock);
	return unused;
}

/* Keeps the thread out of a driver that is shutting down, whose own exit handlers run later. */
static void stop_cleaning(void)
{
	struct timespec limit = time_in(NS_PER_S);

	pthread_mutex_timedlock(&cleaner.at_work, &limit);
}

/* A thread that cannot be started now is started by the next call that finds work here. */
static void start_cleaning(struct cleanup *cleanup)
{
	static bool stops_at_exit;

	pthread_mutex_lock(&cleaner.lock);
	if (cleanup) {
		cleanup->next = cleaner.fresh;
		cleaner.fresh = cleanup;
		pthread_cond_signal(&cleaner.wake);
	}
	if (!cleaner.running && (cleaner.fresh || fence.batch_count)) {
		stops_at_exit = stops_at_exit || !atexit(stop_cleaning);
		cleaner.running = thread_start("shmbuf-cleanup", clean, NULL);
		if (!cleaner.running)
			fence_has_work = true;
	}
	pthread_mutex_unlock(&cleaner.lock);
}

void fence_defer_cleanup(struct cleanup *cleanup)
{
	fence.cleaning++;
	start_cleaning(cleanup);
}

bool fence_is_cleaning(void)
{
	return fence.cleaning;
}

/* ---- The program's calls ---- */

void fence_collect_now(void)
{
	pthread_mutex_lock(&fence.lock);
	struct shmbuf_buffer *passed = fence.wrapped;

	fence.wrapped = NULL;
	fence.collected = true;
	if (fence.batch_count == MAX_BATCHES)
		take_passed(&passed);
	start_batch();
	take_passed(&passed);
	finish_and_unlock(passed, true);
	start_cleaning(NULL);
}

bool gpu_back_off(int64_t *start_ns, int seconds)
{
	int64_t now = now_ns();

	if (!*start_ns)
		*start_ns = now;
	if (now - *start_ns >= seconds * NS_PER_S)
		return false;

	struct timespec pause = timespec_from_ns(backoff_ns(now - *start_ns));

	nanosleep(&pause, NULL);
	return true;
}
