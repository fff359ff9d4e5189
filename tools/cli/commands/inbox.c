#include "tools/cli/commands/inbox.h"

#include "tools/cli/files.h"
#include "tools/cli/render/progress.h"

#include <inttypes.h>

/* Beyond this, one more input in a pass saves little, and keeps its sender waiting. */
#define MOST_HELD 8

#define PASS_BYTES_PER_SECOND 3e9
#define SHORTEST_LINGER 1e-4
#define LONGEST_LINGER 0.5

int inbox_open(struct inbox *inbox)
{
	struct shmbuf_channel_options options = { .stay_open = inbox->wanted };

	progress_begin("receiving", PROGRESS_MESSAGES);
	return check(shmbuf_channel_listen(inbox->name, &options, &inbox->channel));
}

void inbox_close(struct inbox *inbox)
{
	shmbuf_channel_close(inbox->channel);
	free(inbox->death);
	inbox->channel = NULL;
	inbox->death = NULL;
}

static struct short_text tally(const struct inbox *inbox)
{
	if (!inbox->wanted)
		return counted(inbox->taken, "message");
	return short_format("%" PRIu64 " of %s", inbox->taken,
			    counted(inbox->wanted, "message").text);
}

static enum arrival explain(const struct inbox *inbox, int err)
{
	if (inbox->death)
		return refuse("%s, after %s had come", inbox->death, tally(inbox).text);
	if (err == -ETIMEDOUT)
		return refuse("timed out after %g s: %s came on '%s'", inbox->timeout,
			      tally(inbox).text, inbox->name);
	return check(err);
}

/*
 * A `glance` that is not negative is a wait that may well bring nothing. After a death, a count can
 * still be met by what is queued, but nothing more is waited for.
 */
static enum arrival take(struct inbox *inbox, double glance, struct shmbuf_message *out)
{
	bool may_wait = glance < 0;
	double timeout = may_wait ? inbox->timeout : glance;
	int err;

	if (inbox->wanted && inbox->taken == inbox->wanted)
		return ARRIVAL_END;
	if (stop_was_requested())
		return ARRIVAL_FAILED;
	while ((err = shmbuf_channel_recv(inbox->channel, out, inbox->death ? 0 : timeout)) ==
	       -EOWNERDEAD) {
		if (inbox->outlives_peers)
			complain("%s; going on", shmbuf_last_error());
		else if (!inbox->death)
			inbox->death = format_text("%s", shmbuf_last_error());
		if (inbox->death && !inbox->wanted)
			break;
	}
	if (!inbox->death && err == -EPIPE)
		return ARRIVAL_END;
	if (!inbox->death && err == -ETIMEDOUT && !may_wait)
		return ARRIVAL_NOT_YET;
	if (err)
		return explain(inbox, err);

	struct message_size size = measure_message(out);

	inbox->stored_bytes += size.stored;
	inbox->decoded_bytes += size.decoded;
	progress_show(++inbox->taken, inbox->wanted);
	return ARRIVAL_MESSAGE;
}

enum arrival inbox_next(struct inbox *inbox, struct shmbuf_message *out)
{
	return take(inbox, -1, out);
}

static bool holds_message_of(const struct reduction *reduction, uint64_t peer)
{
	FOR_EACH(message, reduction->held)
		if (message->peer == peer)
			return true;
	return false;
}

/*
 * Senders that work in step finish at nearly the same time. Waiting for those that are connected
 * saves a pass over the sums, and often the sums themselves, so it is worth as long as a pass
 * takes.
 */
static double time_to_linger(struct inbox *inbox, const struct reduction *reduction, double since)
{
	struct shmbuf_peer peers[MOST_HELD + 1];
	double pass =
		(double)measure_message(reduction->held.items).decoded / PASS_BYTES_PER_SECOND;
	double left = MIN(pass, LONGEST_LINGER) - (seconds_now() - since);
	int count = left > SHORTEST_LINGER
			    ? shmbuf_channel_peers(inbox->channel, peers, ARRAY_SIZE(peers))
			    : 0;

	for (int i = 0; i < MIN(count, (int)ARRAY_SIZE(peers)); i++)
		if (!holds_message_of(reduction, peers[i].id))
			return left;
	return 0;
}

int inbox_reduce(struct inbox *inbox, struct reduction *reduction)
{
	double held_since = 0;

	for (;;) {
		struct shmbuf_message message;
		enum arrival arrival = take(
			inbox,
			reduction->held.count ? time_to_linger(inbox, reduction, held_since) : -1,
			&message);

		if (arrival == ARRIVAL_FAILED)
			return -1;
		if (arrival == ARRIVAL_END)
			return inbox->taken
				       ? 0
				       : refuse("there is nothing to reduce: every sender left "
						"'%s' without a message",
						inbox->name);
		if (!reduction->held.count)
			held_since = seconds_now();
		if (arrival == ARRIVAL_MESSAGE && reduction_take(reduction, &message))
			return -1;
		if ((arrival == ARRIVAL_NOT_YET ||
		     (reduction->held.count == MOST_HELD && inbox->taken != inbox->wanted)) &&
		    reduction_fold(reduction))
			return -1;
	}
}
