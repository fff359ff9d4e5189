#include "tools/cli/inbox.h"

#include "tools/cli/files.h"
#include "tools/cli/progress.h"

#include <inttypes.h>

/* Beyond this, one more input in a pass saves little, and keeps its sender waiting. */
#define MOST_HELD 8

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

/* After a death, a count can still be met by what is queued. Nothing more is waited for. */
enum arrival inbox_next(struct inbox *inbox, bool may_wait, struct shmbuf_message *out)
{
	int err;

	if (inbox->wanted && inbox->taken == inbox->wanted)
		return ARRIVAL_END;
	if (stop_was_requested())
		return ARRIVAL_FAILED;
	while ((err = shmbuf_channel_recv(inbox->channel, out,
					  may_wait && !inbox->death ? inbox->timeout : 0)) ==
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

/* Whatever has arrived is added in one pass, and no message is held while waiting for another. */
int inbox_reduce(struct inbox *inbox, struct reduction *reduction)
{
	for (;;) {
		struct shmbuf_message message;
		enum arrival arrival = inbox_next(inbox, !reduction->held.count, &message);

		if (arrival == ARRIVAL_FAILED)
			return -1;
		if (arrival == ARRIVAL_END)
			return inbox->taken
				       ? 0
				       : refuse("there is nothing to reduce: every sender left "
						"'%s' without a message",
						inbox->name);
		if (arrival == ARRIVAL_MESSAGE && reduction_take(reduction, &message))
			return -1;
		if ((arrival == ARRIVAL_NOT_YET ||
		     (reduction->held.count == MOST_HELD && inbox->taken != inbox->wanted)) &&
		    reduction_fold(reduction))
			return -1;
	}
}
