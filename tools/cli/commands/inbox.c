/* Takes a channel's messages, up to a count or to the end of the stream. */
#include "cli/commands/receive.h"

#include <sys/stat.h>

/* The most messages in one pass over the sums. More would save little, and stall their senders. */
#define MOST_HELD 8

#define PASS_BYTES_PER_SECOND 3e9
#define SHORTEST_BATCH_WAIT 1e-4
#define LONGEST_BATCH_WAIT 0.5

#define TAP_POLL_US 100000
#define BLIND_CONNECT_SECONDS 1.0

/* A socket has many paths, and a process resolves its own from its root and working folder. */
static bool is_same_channel(const struct shmbuf_status *process, const char *its, const char *ours)
{
	if (!strchr(its, '/') || !strchr(ours, '/'))
		return process->user == geteuid() && !strcmp(its, ours);

	char *path = format_text("/proc/%d/%s/%s", process->pid, *its == '/' ? "root" : "cwd", its);
	struct stat a, b;
	bool known = !stat(path, &a) && !stat(ours, &b);

	free(path);
	return known ? a.st_dev == b.st_dev && a.st_ino == b.st_ino : !strcmp(its, ours);
}

/* Fails if the listener is in share mode, since no worker would get what a tap took. */
static int check_listener(const char *name, bool *visible)
{
	struct shmbuf_survey survey;
	bool shares = false;

	if (check(shmbuf_survey_take(0, &survey)))
		return -1;
	*visible = false;
	FOR_EACH(process, survey.processes) {
		FOR_EACH(channel, process->channels) {
			if (!channel->listener || !is_same_channel(process, channel->name, name))
				continue;
			*visible = true;
			shares |= channel->mode == SHMBUF_SHARE;
		}
	}
	shmbuf_survey_release(&survey);
	return shares ? refuse("'%s' shares its messages out, so a tap would take them from its "
			       "workers",
			       name)
		      : 0;
}

/*
 * A connect that waited would reach a new listener before its mode had been seen. So this waits for
 * the listener to show, and only now and then tries for one that is out of this process's sight.
 */
static int await_listener(struct inbox *inbox, bool *visible)
{
	for (double start = seconds_now(), next_try = start;; usleep(TAP_POLL_US)) {
		if (stop_was_requested() || check_listener(inbox->name, visible))
			return -1;

		double now = seconds_now();
		bool late = inbox->timeout >= 0 && now - start >= inbox->timeout;

		if (!*visible && !late && now < next_try)
			continue;
		next_try = now + BLIND_CONNECT_SECONDS;

		int err = shmbuf_channel_connect(inbox->name, NULL, 0, &inbox->channel);

		if (err != -ETIMEDOUT)
			return check(err);
		if (late)
			return refuse("timed out after %g s: no one is listening on '%s'",
				      inbox->timeout, inbox->name);
	}
}

/* If the listener came just after the last check, the abort tells it of any job that was sent. */
static int open_tap(struct inbox *inbox)
{
	bool visible;

	if (await_listener(inbox, &visible))
		return -1;
	if (visible || !check_listener(inbox->name, &visible))
		return 0;
	shmbuf_channel_abort(inbox->channel);
	return -1;
}

int inbox_open(struct inbox *inbox)
{
	struct shmbuf_channel_options options = { .stay_open = inbox->count && !inbox->senders,
						  .peers = inbox->senders };

	progress_begin("receiving", PROGRESS_MESSAGES);
	if (inbox->taps)
		return open_tap(inbox);
	return check(shmbuf_channel_listen(inbox->name, &options, &inbox->channel));
}

void inbox_close(struct inbox *inbox)
{
	shmbuf_channel_close(inbox->channel);
	free(inbox->death);
	free(inbox->heard.items);
}

static struct short_text tally(const struct inbox *inbox)
{
	if (!inbox->count)
		return counted(inbox->taken, "message");
	return short_format("%" PRIu64 " of %s", inbox->taken,
			    counted(inbox->count, "message").text);
}

/* After a death, what is queued can still meet a count, but nothing more is waited for. */
static int receive(struct inbox *inbox, double timeout, struct shmbuf_message *out)
{
	for (;;) {
		int err = shmbuf_channel_recv(inbox->channel, out, inbox->death ? 0 : timeout);

		if (err != -EOWNERDEAD)
			return err;
		if (inbox->keep_going)
			complain("%s; going on", shmbuf_last_error());
		else if (!inbox->death)
			inbox->death = format_text("%s", shmbuf_last_error());
		if (inbox->death && !inbox->count)
			return err;
	}
}

/*
 * Looks for a message past the count, and shuts down at once: a sender that came later still, while
 * the output is being written, would otherwise queue messages that no one takes.
 */
static enum arrival end_at_count(struct inbox *inbox)
{
	struct shmbuf_message extra;
	int err = receive(inbox, inbox->senders ? inbox->timeout : 0, &extra);
	bool waited = inbox->senders && !inbox->death;

	if (err == -ETIMEDOUT && waited)
		return refuse("timed out after %g s, waiting for the senders on '%s' to close",
			      inbox->timeout, inbox->name);
	if (err != -ETIMEDOUT && err != -EPIPE && check(err))
		return ARRIVAL_FAILED;
	inbox->left_out = !err;
	(inbox->left_out ? shmbuf_channel_abort : shmbuf_channel_shutdown)(inbox->channel);
	if (inbox->left_out)
		shmbuf_message_release(&extra);
	return ARRIVAL_END;
}

enum arrival inbox_next(struct inbox *inbox, double poll, struct shmbuf_message *out)
{
	if (stop_was_requested())
		return ARRIVAL_FAILED;
	if (inbox->taps && inbox->count && inbox->taken == inbox->count) {
		shmbuf_channel_shutdown(inbox->channel);
		return ARRIVAL_END;
	}
	if (inbox->count && inbox->taken == inbox->count)
		return end_at_count(inbox);

	int err = receive(inbox, poll < 0 ? inbox->timeout : poll, out);

	if (err && inbox->death)
		return refuse("%s, after %s had come", inbox->death, tally(inbox).text);
	if (err == -EPIPE && inbox->count)
		return refuse("%s has closed, but only %s came",
			      inbox->taps ? "the listener" : "every sender", tally(inbox).text);
	if (err == -EPIPE) {
		shmbuf_channel_shutdown(inbox->channel);
		return ARRIVAL_END;
	}
	if (err == -ETIMEDOUT && poll >= 0)
		return ARRIVAL_NOT_YET;
	if (err == -ETIMEDOUT)
		return refuse("timed out after %g s: %s came on '%s'%s", inbox->timeout,
			      tally(inbox).text, inbox->name,
			      inbox->senders ? ", and not every sender has come and closed" : "");
	if (check(err))
		return ARRIVAL_FAILED;

	struct message_size size = measure_message(out);

	inbox->size.stored += size.stored;
	inbox->size.decoded += size.decoded;
	progress_show(++inbox->taken, inbox->count);
	if (inbox->base &&
	    check(shmbuf_message_decode_delta(out, inbox->base, SHMBUF_SAME_DEVICE, NULL))) {
		shmbuf_message_release(out);
		return ARRIVAL_FAILED;
	}
	return ARRIVAL_MESSAGE;
}

/* The messages that wait to be added in one pass. */
struct batch {
	uint64_t peers[MOST_HELD];
	size_t count;
	double deadline;
};

static bool contains(const uint64_t *ids, size_t count, uint64_t id)
{
	for (size_t i = 0; i < count; i++)
		if (ids[i] == id)
			return true;
	return false;
}

/*
 * Senders that work in step finish at nearly the same time. Waiting for a connected one that is not
 * in the batch saves a pass over the sums, so it is worth as much time as a pass takes.
 */
static double time_to_wait(struct inbox *inbox, const struct batch *batch)
{
	struct shmbuf_peer peers[MOST_HELD + 1];
	double left = batch->deadline - seconds_now();
	int count = left > SHORTEST_BATCH_WAIT
			    ? shmbuf_channel_peers(inbox->channel, peers, ARRAY_SIZE(peers))
			    : 0;

	for (int i = 0; i < MIN(count, (int)ARRAY_SIZE(peers)); i++)
		if (!contains(batch->peers, batch->count, peers[i].id))
			return left;
	return 0;
}

/* With more senders than were announced, the result would depend on which of them came in time. */
static int check_sender(struct inbox *inbox, uint64_t peer)
{
	if (!inbox->senders || contains(inbox->heard.items, inbox->heard.count, peer))
		return 0;
	APPEND(inbox->heard, peer);
	if (inbox->heard.count > inbox->senders)
		return refuse("more than %s sent on '%s', so there is no result; check --senders",
			      counted(inbox->senders, "sender").text, inbox->name);
	return 0;
}

int inbox_reduce(struct inbox *inbox, struct reduction *reduction)
{
	struct batch batch = { 0 };

	for (;;) {
		struct shmbuf_message message;
		enum arrival arrival =
			inbox_next(inbox, batch.count ? time_to_wait(inbox, &batch) : -1, &message);

		if (arrival == ARRIVAL_FAILED)
			return -1;
		if (arrival == ARRIVAL_END)
			break;
		if (arrival == ARRIVAL_MESSAGE) {
			double pass =
				(double)measure_message(&message).decoded / PASS_BYTES_PER_SECOND;
			uint64_t peer = message.peer;

			if (!batch.count)
				batch.deadline = seconds_now() + MIN(pass, LONGEST_BATCH_WAIT);
			batch.peers[batch.count++] = peer;
			if (reduction_take(reduction, &message) || check_sender(inbox, peer))
				return -1;
			if (batch.count < MOST_HELD || inbox->taken == inbox->count)
				continue;
		}
		if (reduction_add_held(reduction))
			return -1;
		batch.count = 0;
	}
	if (inbox->left_out)
		return refuse("more than %s came on '%s', so there is no result; raise --count, or "
			      "give --senders",
			      counted(inbox->count, "message").text, inbox->name);
	if (!inbox->taken)
		return refuse(
			"there is nothing to reduce: every sender left '%s' without a message",
			inbox->name);
	return 0;
}
