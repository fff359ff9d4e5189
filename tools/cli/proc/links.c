/* Channels, links and stalls, as rows of a report. */
#include "cli/proc/survey.h"

/* A listener that has not accepted the link has no end of it yet, and is found by its pid. */
static const struct shmbuf_status *peer_of(const struct survey *survey, const struct link_end *end)
{
	if (end->other)
		return end->other->process;
	return end->link->ended ? NULL : survey_find_process(survey, end->link->peer_pid);
}

/* Messages that this end has sent, and its peer has not taken; -1 if that is unknown. */
static int64_t queue_from(const struct survey *survey, const struct link_end *end)
{
	uint64_t sent = end->link->sent - end->link->skipped;
	uint64_t taken = end->other ? end->other->link->received : 0;

	if (end->link->ended)
		return 0;
	if (sent && !end->other && (end->link->channel->listener || !peer_of(survey, end)))
		return -1;
	return (int64_t)MIN(sent - MIN(sent, taken), SHMBUF_MAX_DEPTH);
}

static json_t *describe_channel(const struct survey *survey, const struct shmbuf_status *process,
				const struct shmbuf_status_channel *channel, size_t first_end)
{
	static const char *const modes[] = { "broadcast", "share", "latest" };
	static const char *const waits[] = { NULL, "message", "room", "peers" };
	int64_t peers = 0, outgoing = 0, incoming = 0;
	json_t *row = json_object();

	for (size_t i = 0; i < process->links.count; i++) {
		const struct link_end *end = &survey->ends.items[first_end + i];

		if (end->link->channel != channel)
			continue;
		peers += !end->link->ended;
		outgoing += MAX(queue_from(survey, end), 0);
		incoming += end->other ? MAX(queue_from(survey, end->other), 0) : 0;
	}
	put(row, "name", json_text(channel->name));
	put(row, "process", describe_process(process, 0));
	put(row, "index", json_integer(channel->index));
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

json_t *describe_channels(const struct survey *survey, const struct filter *filter)
{
	json_t *rows = json_array();
	size_t first_end = 0;

	FOR_EACH(process, survey->all.processes) {
		FOR_EACH(channel, process->channels)
			if (filter_takes(filter, process, channel->name))
				append(rows, describe_channel(survey, process, channel, first_end));
		first_end += process->links.count;
	}
	return rows;
}

static json_t *waiting_side(const struct link_end *from, const struct link_end *to, int64_t queued)
{
	if (from && from->link->channel->waiting == SHMBUF_WAIT_ROOM && queued)
		return json_string("sender");
	if (to && to->link->channel->waiting == SHMBUF_WAIT_MESSAGE)
		return json_string("receiver");
	return json_null();
}

/* The flow out of `end`, or else into it. */
static json_t *describe_flow(const struct survey *survey, const struct link_end *end, bool outward)
{
	const struct link_end *from = outward ? end : end->other, *to = outward ? end->other : end;
	uint64_t bytes = from ? from->link->sent_bytes : end->link->received_bytes;
	uint64_t decoded =
		from ? from->link->sent_decoded_bytes : end->link->received_decoded_bytes;
	int64_t queued = from ? queue_from(survey, from) : -1;
	json_t *row = json_object(), *own = describe_process(end->process, 0);
	json_t *peer = describe_process(peer_of(survey, end), end->link->peer_pid);

	put(row, "id",
	    json_format("%" PRIu64 ":%s", end->link->id,
			outward == !!end->link->channel->listener ? "down" : "up"));
	put(row, "channel", json_text(end->link->channel->name));
	put(row, "from", outward ? own : peer);
	put(row, "to", outward ? peer : own);
	put(row, "messages", json_amount(from ? from->link->sent : end->link->received));
	put(row, "bytes", json_amount(bytes));
	put(row, "decoded_bytes", json_amount(decoded));
	put(row, "ratio", json_ratio(decoded, bytes));
	put(row, "queued", queued < 0 ? json_null() : json_integer(queued));
	put(row, "depth", from ? json_integer(from->link->depth) : json_null());
	put(row, "waiting", waiting_side(from, to, queued));
	return row;
}

json_t *describe_flows(const struct survey *survey, const struct filter *filter)
{
	json_t *rows = json_array();

	FOR_EACH(end, survey->ends) {
		const struct link_end *other = end->other;
		bool sends = end->link->sent;
		bool receives = other ? other->link->sent : end->link->received;

		/* A link is described once, from its connecting end if that is visible. */
		if ((other && end->link->channel->listener) ||
		    !(filter_takes(filter, end->process, end->link->channel->name) ||
		      (other && filter_takes(filter, other->process, other->link->channel->name))))
			continue;
		if (!sends && !receives) {
			receives = end->link->channel->waiting == SHMBUF_WAIT_MESSAGE;
			sends = !receives;
		}
		if (sends)
			append(rows, describe_flow(survey, end, true));
		if (receives)
			append(rows, describe_flow(survey, end, false));
	}
	return rows;
}

static const char *state_of_peer(const struct shmbuf_status *peer, const struct link_end *end)
{
	if (!peer)
		return "is not visible";
	if (peer->stopped)
		return "is stopped";
	if (!end->other)
		return "has not accepted it";
	return end->other->link->channel->waiting == SHMBUF_WAIT_ROOM ? "is waiting to send too"
								      : "is not receiving";
}

static void add_stall(json_t *notes, const struct survey *survey, const struct link_end *end)
{
	const struct shmbuf_status_channel *channel = end->link->channel;
	const struct shmbuf_status *peer = peer_of(survey, end);
	double seconds = survey_seconds_since(survey, channel->since_ns);
	bool stopped = peer && peer->stopped;
	bool wants_room = channel->waiting == SHMBUF_WAIT_ROOM;

	if (!channel->waiting || end->link->ended || end->process->stopped)
		return;
	if (wants_room ? queue_from(survey, end) &&
				 (stopped || is_long_wait(survey, channel->since_ns))
		       : stopped)
		append(notes,
		       json_format("%s has waited %s to %s on '%s'. Its peer %s%s%s.",
				   process_text(end->process).text, duration_text(seconds).text,
				   wants_room ? "send" : "receive", channel->name,
				   peer ? process_text(peer).text : "", peer ? " " : "",
				   state_of_peer(peer, end)));
}

static bool has_peers(const struct shmbuf_status *process,
		      const struct shmbuf_status_channel *channel)
{
	FOR_EACH(link, process->links)
		if (link->channel == channel && !link->ended)
			return true;
	return false;
}

/* The usual causes are a mistyped name, and a job that never started. */
static void add_wait_for_peer(json_t *notes, const struct survey *survey,
			      const struct shmbuf_status *process,
			      const struct shmbuf_status_channel *channel)
{
	double seconds = survey_seconds_since(survey, channel->since_ns);
	bool alone = channel->waiting == SHMBUF_WAIT_PEERS ||
		     (channel->waiting == SHMBUF_WAIT_ROOM && !has_peers(process, channel));

	if (!alone || !is_long_wait(survey, channel->since_ns) || process->stopped)
		return;

	const char *awaited = channel->listener ? "a peer to connect to" : "a listener on";

	append(notes, json_format("%s has waited %s for %s '%s'.", process_text(process).text,
				  duration_text(seconds).text, awaited, channel->name));
}

/* Once its sender has exited, a segment that was sent to a stopped process is only in a socket. */
static void add_unread_memory(json_t *notes, const struct shmbuf_status *process,
			      const struct filter *filter)
{
	bool concerned = false;

	FOR_EACH(channel, process->channels)
		concerned |= filter_takes(filter, process, channel->name);
	FOR_EACH(rank, process->ranks)
		concerned |= filter_takes(filter, process, rank->name);
	if (concerned && process->queued_fds)
		append(notes,
		       json_format(
			       "%s, which is stopped, has not yet taken in %s sent to it. Those "
			       "whose sender has since exited are in no figure here.",
			       process_text(process).text,
			       counted(process->queued_fds, "shared memory file").text));
}

json_t *describe_stalls(const struct survey *survey, const struct filter *filter)
{
	json_t *notes = json_array();

	FOR_EACH(end, survey->ends)
		if (filter_takes(filter, end->process, end->link->channel->name))
			add_stall(notes, survey, end);
	FOR_EACH(process, survey->all.processes) {
		FOR_EACH(channel, process->channels)
			if (filter_takes(filter, process, channel->name))
				add_wait_for_peer(notes, survey, process, channel);
		add_unread_memory(notes, process, filter);
	}
	add_group_stalls(notes, survey, filter);
	add_queue_stalls(notes, survey, filter);
	return notes;
}
