/* Queues, and the waits on them that have stalled, as rows of a report. */
#include "cli/proc/survey.h"

#include <shmbuf/queue.h>

/* The process's longest wait of one kind on the queue, or NULL. */
static const struct shmbuf_status_queue_wait *find_wait(const struct hold *hold,
							enum shmbuf_wait kind)
{
	const struct shmbuf_status_queue_wait *longest = NULL;

	FOR_EACH(wait, hold->process->queue_waits)
		if (wait->queue == hold->id && wait->waiting == kind &&
		    (!longest || wait->since_ns < longest->since_ns))
			longest = wait;
	return longest;
}

static json_t *describe_waiters(const struct survey *survey, const struct memory *queue,
				enum shmbuf_wait kind)
{
	json_t *rows = json_array();

	FOR_EACH(hold, queue->holds) {
		const struct shmbuf_status_queue_wait *wait = find_wait(hold, kind);

		if (!wait || !is_first_hold(queue, hold))
			continue;

		json_t *row = describe_process(hold->process, 0);

		put(row, "seconds", json_real(survey_seconds_since(survey, wait->since_ns)));
		append(rows, row);
	}
	sort_by_figure(rows, "seconds");
	return rows;
}

static json_t *describe_last_user(const struct survey *survey, pid_t pid)
{
	return pid ? describe_process(survey_find_process(survey, pid), pid) : json_null();
}

/*
 * A queue keeps the GPU segments of its tensors alive, which are usually in a pool too. It gives
 * only their sum, so this is what exceeds all the GPU memory that its processes are seen to have.
 */
static uint64_t gpu_bytes_in_no_process(const struct survey *survey, const struct memory *queue,
					uint64_t bytes)
{
	FOR_EACH(memory, survey->memories) {
		bool seen = false;

		if (!bytes || !memory->segment || memory->segment->device == SHMBUF_CPU)
			continue;
		FOR_EACH(hold, memory->holds)
			FOR_EACH(user, queue->holds)
				seen |= user->process == hold->process;
		bytes -= seen ? MIN(bytes, memory->size) : 0;
	}
	return bytes;
}

json_t *describe_queue(const struct survey *survey, const struct memory *memory)
{
	json_t *getters = describe_waiters(survey, memory, SHMBUF_WAIT_MESSAGE);
	json_t *putters = describe_waiters(survey, memory, SHMBUF_WAIT_ROOM);
	json_t *row = json_object();
	struct shmbuf_queue_info summary;
	int fd = memory_open(memory);
	bool known = fd >= 0 && !shmbuf_queue_describe(fd, &summary);

	if (fd >= 0)
		close(fd);
	put(row, "id", json_string(memory_name(memory).text));
	put(row, "size", json_amount(known ? summary.memory : memory->size));
	if (known) {
		put(row, "idle", json_amount(summary.idle));
		put(row, "gpu", summary.gpu_memory ? json_amount(summary.gpu_memory) : json_null());
		put(row, "gpu_in_no_process",
		    json_amount(gpu_bytes_in_no_process(survey, memory, summary.gpu_memory)));
		put(row, "budget", json_amount(summary.budget));
		put(row, "items", json_amount(summary.items));
		put(row, "max_items",
		    summary.max_items ? json_amount(summary.max_items) : json_null());
		put(row, "last_producer", describe_last_user(survey, summary.last_producer));
		put(row, "last_consumer", describe_last_user(survey, summary.last_consumer));
	}
	put(row, "waiting_to_get", getters);
	put(row, "waiting_to_put", putters);
	put(row, "waited_seconds",
	    json_array_size(getters) || json_array_size(putters)
		    ? json_real(MAX(figure_at(json_array_get(getters, 0), "seconds"),
				    figure_at(json_array_get(putters, 0), "seconds")))
		    : json_null());
	put(row, "kept_alive_by", describe_keepers(memory));
	return row;
}

/* The processes that could end a wait: those that have the queue open, and do not share the wait.
 */
struct others {
	size_t count;
	const struct shmbuf_status *example; /* a stopped one, if there is any */
};

static struct others find_others(const struct memory *queue, enum shmbuf_wait kind)
{
	struct others others = { 0 };
	const struct shmbuf_status *last = NULL;

	FOR_EACH(hold, queue->holds) {
		if (hold->fd < 0 || hold->process == last || find_wait(hold, kind))
			continue;
		last = hold->process;
		if (!others.count++ || last->stopped)
			others.example = last;
	}
	return others;
}

/* As on a channel, a consumer that waits for a running producer is no stall. */
static void add_stall(json_t *notes, const struct survey *survey, const struct memory *queue,
		      const struct hold *hold, enum shmbuf_wait kind)
{
	const struct shmbuf_status_queue_wait *wait = find_wait(hold, kind);

	if (!wait || hold->process->stopped)
		return;

	struct others others = find_others(queue, kind);
	bool stopped = others.example && others.example->stopped;
	struct short_text cause;

	if (!stopped && (!is_long_wait(survey, wait->since_ns) ||
			 (kind == SHMBUF_WAIT_MESSAGE && others.count)))
		return;
	if (!others.count)
		cause = short_format("No other process is left to end that wait");
	else if (stopped || others.count == 1)
		cause = short_format("Its peer %s is %s", process_text(others.example).text,
				     stopped ? "stopped" : "not making room");
	else
		cause = short_format("None of its %zu peers is making room", others.count);
	append(notes,
	       json_format("%s has waited %s to %s %s. %s.", process_text(hold->process).text,
			   duration_text(survey_seconds_since(survey, wait->since_ns)).text,
			   kind == SHMBUF_WAIT_ROOM ? "put on" : "get from",
			   memory_name(queue).text, cause.text));
}

void add_queue_stalls(json_t *notes, const struct survey *survey, const struct filter *filter)
{
	FOR_EACH(queue, survey->memories) {
		if (queue->kind != SHMBUF_SHARED_QUEUE)
			continue;
		FOR_EACH(hold, queue->holds) {
			if (!is_first_hold(queue, hold) ||
			    !filter_takes(filter, hold->process, memory_name(queue).text))
				continue;
			add_stall(notes, survey, queue, hold, SHMBUF_WAIT_MESSAGE);
			add_stall(notes, survey, queue, hold, SHMBUF_WAIT_ROOM);
		}
	}
}
