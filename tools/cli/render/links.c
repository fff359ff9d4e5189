#include "tools/cli/render/links.h"

#include "tools/cli/render/tensors.h"

#include <inttypes.h>

/* A shorter wait for room is ordinary back-pressure. */
#define STALL_SECONDS 1.0

static bool lets_through(struct channel_filter filter, const struct process *process,
			 const struct status_channel *channel)
{
	return (!filter.name || !strcmp(filter.name, channel->name)) &&
	       (!filter.process || filter.process == process);
}

/* Also one that has not accepted the link yet, and so has no end of it. */
static const struct process *peer_of(const struct survey *survey, const struct link_end *end)
{
	if (end->other)
		return end->other->process;
	return end->link->ended ? NULL : survey_find_process(survey, end->link->peer_pid);
}

/* Messages that this end has sent, and its peer has not taken; -1 if that is not to be seen. */
static int64_t queue_from(const struct survey *survey, const struct link_end *end)
{
	uint64_t sent =
		end->link->sent.messages - MIN(end->link->skipped, end->link->sent.messages);
	uint64_t taken = end->other ? end->other->link->received.messages : 0;

	if (end->link->ended)
		return 0;
	if (sent && !end->other && (end->channel->listener || !peer_of(survey, end)))
		return -1;
	return (int64_t)MIN(sent - MIN(sent, taken), SHMBUF_MAX_DEPTH);
}

static json_t *json_queue(int64_t length)
{
	return length < 0 ? json_null() : json_integer(length);
}

static json_t *describe_channel(const struct survey *survey, const struct process *process,
				const struct status_channel *channel, const struct link_end *ends)
{
	static const char *const modes[] = { "broadcast", "share", "latest" };
	static const char *const waits[] = { NULL, "message", "room", "peers" };
	const struct link_end *last = survey->ends.items + survey->ends.count;
	int64_t peers = 0, outgoing = 0, incoming = 0;
	json_t *row = json_object();

	for (const struct link_end *end = ends; end < last && end->process == process; end++) {
		if (end->channel != channel)
			continue;
		peers += !end->link->ended;
		outgoing += MAX(queue_from(survey, end), 0);
		incoming += end->other ? MAX(queue_from(survey, end->other), 0) : 0;
	}
	put(row, "name", json_text(channel->name));
	put(row, "process", describe_process(process, 0));
	put(row, "index",
	    json_integer(container_of(channel, struct status_record, channel) -
			 process->records.items));
	put(row, "role", json_string(channel->listener ? "listens" : "connects"));
	put(row, "mode", channel->listener ? json_string(modes[channel->mode]) : json_null());
	put(row, "peers", json_integer(peers));
	put(row, "queued_in", json_integer(incoming));
	put(row, "queued_out", json_integer(outgoing));
	put(row, "waits_for",
	    channel->waiting ? json_string(waits[channel->waiting]) : json_null());
	put(row, "waited_seconds",
	    channel->waiting ? json_real(survey_seconds_since(survey, channel->since_ns))
			     : json_null());
	return row;
}

json_t *describe_channels(const struct survey *survey, struct channel_filter filter)
{
	json_t *rows = json_array();
	size_t first = 0;

	FOR_EACH(process, survey->processes) {
		while (first < survey->ends.count && survey->ends.items[first].process < process)
			first++;
		FOR_EACH_RECORD(record, process, STATUS_CHANNEL) {
			if (lets_through(filter, process, &record->channel))
				json_array_append_new(
					rows, describe_channel(survey, process, &record->channel,
							       survey->ends.items + first));
		}
	}
	return rows;
}

static json_t *waiting_side(const struct link_end *from, const struct link_end *to, int64_t queued)
{
	if (from && from->channel->waiting == WAITING_FOR_ROOM && queued)
		return json_string("sender");
	if (to && to->channel->waiting == WAITING_FOR_MESSAGE)
		return json_string("receiver");
	return json_null();
}

/* The flow out of `end`, or else into it. */
static json_t *describe_flow(const struct survey *survey, const struct link_end *end, bool outward)
{
	const struct link_end *from = outward ? end : end->other, *to = outward ? end->other : end;
	const struct status_traffic *traffic = from ? &from->link->sent : &end->link->received;
	int64_t queued = from ? queue_from(survey, from) : -1;
	json_t *row = json_object(), *own = describe_process(end->process, 0);
	json_t *peer = describe_process(peer_of(survey, end), end->link->peer_pid);

	put(row, "id",
	    json_format("%" PRIu64 ":%s", end->link->id,
			outward == !!end->channel->listener ? "down" : "up"));
	put(row, "channel", json_text(end->channel->name));
	put(row, "from", outward ? own : peer);
	put(row, "to", outward ? peer : own);
	put(row, "messages", json_amount(traffic->messages));
	put(row, "bytes", json_amount(traffic->bytes));
	put(row, "decoded_bytes", json_amount(traffic->decoded_bytes));
	put(row, "ratio", json_ratio(traffic->decoded_bytes, traffic->bytes));
	put(row, "queued", json_queue(queued));
	put(row, "depth", from ? json_integer(from->link->depth) : json_null());
	put(row, "waiting", waiting_side(from, to, queued));
	return row;
}

json_t *describe_flows(const struct survey *survey, struct channel_filter filter)
{
	json_t *rows = json_array();

	FOR_EACH(end, survey->ends) {
		const struct link_end *other = end->other;
		bool sends = end->link->sent.messages;
		bool receives = other ? other->link->sent.messages : end->link->received.messages;

		/* A link is described once, from its connecting end if that is to be seen. */
		if ((other && end->channel->listener) ||
		    !(lets_through(filter, end->process, end->channel) ||
		      (other && lets_through(filter, other->process, other->channel))))
			continue;
		if (!sends && !receives) {
			receives = end->channel->waiting == WAITING_FOR_MESSAGE;
			sends = !receives;
		}
		if (sends)
			json_array_append_new(rows, describe_flow(survey, end, true));
		if (receives)
			json_array_append_new(rows, describe_flow(survey, end, false));
	}
	return rows;
}

static struct short_text process_text(const struct process *process)
{
	return short_format("%s[%d]", process->name, process->pid);
}

static const char *conduct_of(const struct process *peer, const struct link_end *end)
{
	if (!peer)
		return "is not to be seen";
	if (process_is_stopped(peer))
		return "is stopped";
	if (!end->other)
		return "has not accepted it";
	return end->other->channel->waiting == WAITING_FOR_ROOM ? "is waiting to send too"
								: "is not receiving";
}

static void add_stall(json_t *notes, const struct survey *survey, const struct link_end *end)
{
	const struct status_channel *channel = end->channel;
	const struct process *peer = peer_of(survey, end);
	double seconds = survey_seconds_since(survey, channel->since_ns);
	bool stopped = peer && process_is_stopped(peer);
	bool wants_room = channel->waiting == WAITING_FOR_ROOM;

	if (!channel->waiting || end->link->ended || process_is_stopped(end->process))
		return;
	if (wants_room ? queue_from(survey, end) && (stopped || seconds >= STALL_SECONDS) : stopped)
		json_array_append_new(
			notes,
			json_format("%s has waited %s to %s on '%s'. Its peer %s%s%s.",
				    process_text(end->process).text, duration_text(seconds).text,
				    wants_room ? "send" : "receive", channel->name,
				    peer ? process_text(peer).text : "", peer ? " " : "",
				    conduct_of(peer, end)));
}

static bool has_peers(const struct process *process, const struct status_channel *channel)
{
	FOR_EACH_RECORD(record, process, STATUS_LINK) {
		if (&process->records.items[record->link.channel].channel == channel &&
		    !record->link.ended)
			return true;
	}
	return false;
}

/* A mistyped name ends in this, as does a job that never started. */
static void add_lonely_wait(json_t *notes, const struct survey *survey,
			    const struct process *process, const struct status_channel *channel)
{
	double seconds = survey_seconds_since(survey, channel->since_ns);
	bool lonely = channel->waiting == WAITING_FOR_PEERS ||
		      (channel->waiting == WAITING_FOR_ROOM && !has_peers(process, channel));

	if (!lonely || seconds < STALL_SECONDS || process_is_stopped(process))
		return;

	const char *awaited = channel->listener ? "a peer to connect to" : "a listener on";

	json_array_append_new(
		notes, json_format("%s has waited %s for %s '%s'.", process_text(process).text,
				   duration_text(seconds).text, awaited, channel->name));
}

/* Once its sender has exited, a queued segment is in no process: only in the socket. */
static void add_unread_memory(json_t *notes, const struct process *process,
			      struct channel_filter filter)
{
	bool concerned = false;

	if (!process->queued_fds)
		return;
	FOR_EACH_RECORD(record, process, STATUS_CHANNEL)
		concerned |= lets_through(filter, process, &record->channel);
	if (concerned)
		json_array_append_new(
			notes,
			json_format(
				"%s%s has not yet taken in %s sent to it. Memory that came from "
				"a sender that has since exited is in no figure here.",
				process_text(process).text,
				process_is_stopped(process) ? ", which is stopped," : "",
				counted(process->queued_fds, "shared memory file").text));
}

json_t *describe_stalls(const struct survey *survey, struct channel_filter filter)
{
	json_t *notes = json_array();

	FOR_EACH(end, survey->ends)
		if (lets_through(filter, end->process, end->channel))
			add_stall(notes, survey, end);
	FOR_EACH(process, survey->processes) {
		FOR_EACH_RECORD(record, process, STATUS_CHANNEL) {
			if (lets_through(filter, process, &record->channel))
				add_lonely_wait(notes, survey, process, &record->channel);
		}
		add_unread_memory(notes, process, filter);
	}
	return notes;
}

void print_channels(const json_t *rows)
{
	static const struct column columns[] = {
		{ "NAME", "name" },
		{ "PROCESS", "process", CELL_PROCESSES },
		{ "ROLE", "role" },
		{ "MODE", "mode" },
		{ "PEERS", "peers", CELL_COUNT },
		{ "IN", "queued_in", CELL_COUNT },
		{ "OUT", "queued_out", CELL_COUNT },
		{ "AWAITS", "waits_for" },
		{ "FOR", "waited_seconds", CELL_SECONDS },
		{ 0 },
	};

	print_table(stdout, "Channels (IN, OUT: messages queued)", columns, rows, 0);
}

void print_flows(const json_t *rows)
{
	static const struct column columns[] = {
		{ "CHANNEL", "channel" },
		{ "FROM", "from", CELL_PROCESSES },
		{ "TO", "to", CELL_PROCESSES },
		{ "MESSAGES", "messages", CELL_COUNT },
		{ "SIZE", "bytes", CELL_BYTES },
		{ "RATIO", "ratio", CELL_FIGURE },
		{ "QUEUE", "queued", CELL_COUNT },
		{ "WAITING", "waiting" },
		{ 0 },
	};

	print_table(stdout, "Links", columns, rows, 0);
}
