/* Streams and events, and the two ways in which queued work gets to run: a wait, and the clock. */
#include "tests/cuda/sim/sim.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LAG_US 1000

/* The first `count` operations of a stream. */
struct mark {
	CUstream stream;
	uint64_t count;
};

/* One of three: `work`, a wait for `awaited`, or a call of `host_function`. */
struct operation {
	uint64_t serial;
	struct work work;
	struct mark awaited;
	CUhostFn host_function;
	void *host_argument;
	bool host_started;
	STAILQ_ENTRY(operation) queue;
	_Alignas(16) char payload[];
};

/* Never freed, since marks refer to it. */
struct CUstream_st {
	unsigned long long id;
	CUcontext context;
	bool blocking; /* takes turns with the legacy stream */
	uint64_t queued, done;
	STAILQ_HEAD(, operation) queue;
	CUstream next;
};

struct CUevent_st {
	CUcontext context;
	struct mark *marks;
	size_t mark_count;
};

/* A handle points into this table, so that a new stream gets that of a destroyed one. */
static CUstream handles[4096];

static CUstream streams;
static size_t stream_count;
static uint64_t last_serial;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static void start_thread(void *(*body)(void *), void *argument)
{
	sigset_t all, before;
	pthread_t thread;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	if (pthread_create(&thread, NULL, body, argument))
		abort();
	pthread_detach(thread);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool has_passed(struct mark mark)
{
	return !mark.stream || mark.stream->done >= mark.count;
}

static struct mark mark_of(CUstream stream)
{
	return (struct mark){ stream, stream->queued };
}

static void retire_first(CUstream stream)
{
	struct operation *first = STAILQ_FIRST(&stream->queue);

	STAILQ_REMOVE_HEAD(&stream->queue, queue);
	free(first);
	stream->done++;
	pthread_cond_broadcast(&changed);
}

static void *call_host_function(void *argument)
{
	CUstream stream = argument;

	pthread_mutex_lock(&sim.lock);
	struct operation *first = STAILQ_FIRST(&stream->queue);

	pthread_mutex_unlock(&sim.lock);
	first->host_function(first->host_argument);
	pthread_mutex_lock(&sim.lock);
	retire_first(stream);
	pthread_mutex_unlock(&sim.lock);
	return NULL;
}

static bool can_step(CUstream stream)
{
	struct operation *first = STAILQ_FIRST(&stream->queue);

	return first && has_passed(first->awaited) && !first->host_started;
}

static void step(CUstream stream)
{
	struct operation *first = STAILQ_FIRST(&stream->queue);

	if (first->host_function && !sim.sticky) {
		first->host_started = true;
		start_thread(call_host_function, stream);
		return;
	}
	if (first->work.run && (!sim.sticky || first->work.always))
		first->work.run(stream->context, first->payload);
	regions_close();
	retire_first(stream);
}

static void run_until(struct mark mark)
{
	while (!has_passed(mark)) {
		struct operation *first = STAILQ_FIRST(&mark.stream->queue);

		if (can_step(mark.stream))
			step(mark.stream);
		else if (first->host_started)
			pthread_cond_wait(&changed, &sim.lock);
		else
			run_until(first->awaited);
	}
}

/* Of the streams that can go on with work queued up to `serial`, the one whose work is newest. */
static CUstream pick_stream(uint64_t serial)
{
	CUstream best = NULL;
	uint64_t best_serial = 0;

	for (CUstream stream = streams; stream; stream = stream->next) {
		uint64_t next = can_step(stream) ? STAILQ_FIRST(&stream->queue)->serial : 0;

		if (next > best_serial && next <= serial) {
			best = stream;
			best_serial = next;
		}
	}
	return best;
}

static void *run_late_work(void *unused)
{
	pthread_mutex_lock(&sim.lock);
	for (;;) {
		while (!pick_stream(last_serial))
			pthread_cond_wait(&changed, &sim.lock);

		uint64_t due = last_serial;

		pthread_mutex_unlock(&sim.lock);
		usleep(LAG_US);
		pthread_mutex_lock(&sim.lock);
		for (CUstream stream; (stream = pick_stream(due));)
			step(stream);
	}
	return unused;
}

static CUstream new_stream(bool blocking)
{
	CUstream stream = sim_calloc(sizeof(*stream));

	stream->context = current_context();
	stream->blocking = blocking;
	STAILQ_INIT(&stream->queue);
	stream->next = streams;
	streams = stream;
	stream->id = ++stream_count;
	return stream;
}

static CUstream stream_of(CUstream handle)
{
	if (!*(CUstream *)handle) {
		fputs("simulated GPU: a stream is used after it was destroyed\n", stderr);
		abort();
	}
	return *(CUstream *)handle;
}

/* NULL unless the handle is a stream of the current context. */
static CUstream resolve(CUstream stream)
{
	static __thread CUstream per_thread[MAX_DEVICES];
	CUcontext context = current_context();

	if ((uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD)
		return stream_of(stream)->context == context ? stream_of(stream) : NULL;

	CUstream *implicit =
		stream == CU_STREAM_PER_THREAD ? &per_thread[context->ordinal] : &context->legacy;

	if (!*implicit)
		*implicit = new_stream(true);
	return *implicit;
}

static struct operation *append(CUstream stream, size_t payload_size)
{
	struct operation *operation = sim_calloc(sizeof(*operation) + payload_size);

	if (!last_serial)
		start_thread(run_late_work, NULL);
	operation->serial = ++last_serial;
	STAILQ_INSERT_TAIL(&stream->queue, operation, queue);
	stream->queued++;
	pthread_cond_broadcast(&changed);
	return operation;
}

static void append_wait(CUstream stream, struct mark mark)
{
	if (mark.stream != stream && !has_passed(mark))
		append(stream, 0)->awaited = mark;
}

/* Resolve a stream that is about to be used, and queue the waits that the legacy stream implies. */
static CUstream use(CUstream handle)
{
	CUstream stream = resolve(handle), legacy = current_context()->legacy;

	for (CUstream other = streams; stream && stream->blocking && other; other = other->next)
		if (other->context == stream->context && other->blocking &&
		    (stream == legacy || other == legacy))
			append_wait(stream, mark_of(other));
	return stream;
}

CUresult stream_queue(CUstream stream, struct work work)
{
	stream = use(stream);
	if (!stream)
		return CUDA_ERROR_INVALID_HANDLE;

	struct operation *operation = append(stream, work.size);

	operation->work = work;
	memcpy(operation->payload, work.payload, work.size);
	return CUDA_SUCCESS;
}

CUresult stream_finish(CUstream stream)
{
	stream = use(stream);
	if (!stream)
		return CUDA_ERROR_INVALID_HANDLE;
	run_until(mark_of(stream));
	return sim.sticky;
}

void context_finish(CUcontext context)
{
	for (CUstream stream = streams; stream; stream = stream->next)
		if (stream->context == context)
			run_until(mark_of(stream));
}

void legacy_finish(CUcontext context)
{
	for (CUstream stream = streams; stream; stream = stream->next)
		if (stream->context == context && stream->blocking)
			run_until(mark_of(stream));
}

bool stream_exists(CUstream stream)
{
	return resolve(stream) != NULL;
}

CUresult cuCtxSynchronize(void)
{
	API(NEEDS_CONTEXT);
	context_finish(current_context());
	return sim.sticky;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
	API(NEEDS_CONTEXT);
	for (size_t i = 0; i < sizeof(handles) / sizeof(handles[0]); i++) {
		if (!handles[i]) {
			handles[i] = new_stream(!(Flags & CU_STREAM_NON_BLOCKING));
			*phStream = (CUstream)&handles[i];
			return CUDA_SUCCESS;
		}
	}
	return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuStreamDestroy(CUstream hStream)
{
	API_FREEING(NEEDS_CONTEXT);
	stream_of(hStream);
	*(CUstream *)hStream = NULL;
	return status;
}

static CUstream resolve_in_any_context(CUstream handle)
{
	return (uintptr_t)handle > (uintptr_t)CU_STREAM_PER_THREAD ? stream_of(handle)
								   : resolve(handle);
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *pctx)
{
	API(NEEDS_CONTEXT);
	*pctx = resolve_in_any_context(hStream)->context;
	return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream hStream, unsigned long long *streamId)
{
	API(NEEDS_CONTEXT);
	*streamId = resolve_in_any_context(hStream)->id;
	return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream)
{
	API(NEEDS_CONTEXT);
	return stream_finish(hStream);
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags)
{
	API(NEEDS_CONTEXT);
	if (Flags || !(hStream = use(hStream)))
		return Flags ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_HANDLE;
	for (size_t i = 0; i < hEvent->mark_count; i++)
		append_wait(hStream, hEvent->marks[i]);
	return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData)
{
	API(NEEDS_CONTEXT);
	if (!(hStream = use(hStream)))
		return CUDA_ERROR_INVALID_HANDLE;

	struct operation *operation = append(hStream, 0);

	operation->host_function = fn;
	operation->host_argument = userData;
	return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
	API(NEEDS_CONTEXT);
	if (Flags & CU_EVENT_INTERPROCESS)
		return CUDA_ERROR_NOT_SUPPORTED;
	*phEvent = sim_calloc(sizeof(**phEvent));
	(*phEvent)->context = current_context();
	return CUDA_SUCCESS;
}

/* Of one stream, or with NULL of all those of the event's context. */
static void record(CUevent event, CUstream only)
{
	free(event->marks);
	event->marks = sim_calloc((stream_count + 1) * sizeof(event->marks[0]));
	event->mark_count = 0;
	for (CUstream stream = streams; stream; stream = stream->next)
		if (only ? stream == only : stream->context == event->context)
			event->marks[event->mark_count++] = mark_of(stream);
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
	API(NEEDS_CONTEXT);
	if (hEvent->context != current_context() || !(hStream = use(hStream)))
		return CUDA_ERROR_INVALID_HANDLE;
	record(hEvent, hStream);
	return CUDA_SUCCESS;
}

#if CUDA_VERSION < 12050
__attribute__((visibility("default")))
#endif
CUresult
cuCtxRecordEvent(CUcontext hCtx, CUevent hEvent)
{
	API(NEEDS_HEALTH);
	if (hEvent->context != hCtx)
		return CUDA_ERROR_INVALID_HANDLE;
	record(hEvent, NULL);
	return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent)
{
	API(NEEDS_HEALTH);
	for (size_t i = 0; i < hEvent->mark_count; i++)
		if (!has_passed(hEvent->marks[i]))
			return CUDA_ERROR_NOT_READY;
	return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent hEvent)
{
	API(NEEDS_HEALTH);
	for (size_t i = 0; i < hEvent->mark_count; i++)
		run_until(hEvent->marks[i]);
	return sim.sticky;
}
