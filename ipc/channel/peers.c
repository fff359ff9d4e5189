/* Accepting connections, listing them as peers after their hello, and reporting how they end. */
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* A channel that only sends is never told of deaths that lost no message, so they pile up. */
#define MAX_UNREPORTED_DEATHS 65536

/* Past this many links, most of them ended, connections wait for the program to read some. */
#define MAX_UNREAD_LINKS (2 * SHMBUF_MAX_PEERS)

#define EVENTS_PER_POLL 64
#define RETRY_NS (10 * NS_PER_MS) /* after a shortage */

static _Thread_local struct shmbuf_peer last_dead_peer;

int channel_reserve_peer(struct shmbuf_channel *channel)
{
	size_t needed = channel->link_count + channel->pending_count + 1, capacity = 2 * needed;
	struct link ***arrays[] = { &channel->links, &channel->targets };

	if (needed <= channel->link_capacity)
		return 0;
	for (size_t i = 0; i < ARRAY_SIZE(arrays); i++) {
		struct link **grown = reallocarray(*arrays[i], capacity, sizeof(*grown));

		if (!grown)
			return fail_alloc();
		*arrays[i] = grown;
	}
	channel->link_capacity = capacity;
	return 0;
}

void channel_add_peer(struct shmbuf_channel *channel, struct link *link)
{
	struct status_link *shown = &link->record->link;

	channel->links[channel->link_count++] = link;
	channel->newest_unsent = channel->newest != NULL;
	link->task = &channel->task;
	link->listed = true;
	shown->peer = link->peer.id = ++channel->last_peer_id;
	shown->peer_pid = link->peer.pid;
	shown->channel = status_index(channel->record);
	shown->depth = channel->depth ? channel->depth : SHMBUF_DEFAULT_DEPTH;
	status_show(link->record, STATUS_LINK);
}

static void remove_pending(struct shmbuf_channel *channel, struct link *link)
{
	TAILQ_REMOVE(&channel->pending, link, entry);
	channel->pending_count--;
}

static void forget_death(struct shmbuf_channel *channel, struct link *link)
{
	TAILQ_REMOVE(&channel->deaths, link, entry);
	channel->death_count--;
	channel->lossy_death_count -= link->lost > 0;
	link->death_unreported = false;
	if (!link->listed)
		link_free(link);
}

static void note_death(struct shmbuf_channel *channel, struct link *link)
{
	if (channel->death_count == MAX_UNREPORTED_DEATHS)
		forget_death(channel, TAILQ_FIRST(&channel->deaths));
	TAILQ_INSERT_TAIL(&channel->deaths, link, entry);
	channel->death_count++;
	channel->lossy_death_count += link->lost > 0;
	link->death_unreported = true;
}

int channel_watch(struct shmbuf_channel *channel, int socket, void *owner)
{
	struct epoll_event event = { EPOLLIN, { .ptr = owner } };

	return epoll_ctl(channel->epoll, EPOLL_CTL_ADD, socket, &event)
		       ? fail_errno("cannot watch a socket")
		       : 0;
}

/* Closing alone would do neither, while a child that is being spawned has the socket too. */
static void hang_up(struct shmbuf_channel *channel, struct link *link)
{
	epoll_ctl(channel->epoll, EPOLL_CTL_DEL, link->socket, NULL);
	shutdown(link->socket, SHUT_RDWR);
}

static void end_link(struct shmbuf_channel *channel, struct link *link)
{
	hang_up(channel, link);
	link_end(link);
	link->newly_ended = true;
	if (!link->listed) {
		remove_pending(channel, link);
		link_free(link);
	} else if (link_peer_closed(link) || (link->closed_early && !link->broken)) {
		channel->abandoned += link->lost;
	} else {
		note_death(channel, link);
	}
}

/*
 * A connect that returned before this one began has its hello waiting, and gets the lower id. Such
 * a link is not ended here, since the caller may hold an event for it.
 */
static void list_in_order(struct shmbuf_channel *channel, struct link *last)
{
	for (struct link *link = TAILQ_FIRST(&channel->pending), *next; !last->listed;
	     link = next) {
		next = TAILQ_NEXT(link, entry);
		if (link != last)
			link_read_socket(link);
		if (link->loans) {
			remove_pending(channel, link);
			channel_add_peer(channel, link);
		}
	}
}

int channel_read_link(struct shmbuf_channel *channel, struct link *link)
{
	int result = link_read_socket(link);

	if (result == -EAGAIN && !link->loans)
		return result;
	if (link->loans && !link->listed)
		list_in_order(channel, link);
	if (result == -EPIPE)
		end_link(channel, link);
	else if (link->doorbells_wanted)
		link_share_doorbell(link, &channel->doorbell);
	channel_notify(channel);
	return result;
}

static int reason_to_refuse(const struct shmbuf_channel *channel, uid_t uid)
{
	bool allowed = uid == geteuid();

	for (size_t i = 0; i < channel->allowed_uid_count; i++)
		allowed |= uid == channel->allowed_uids[i];
	if (!allowed)
		return EACCES;

	size_t connected = channel->link_count + channel->pending_count;

	for (size_t i = 0; connected >= SHMBUF_MAX_PEERS && i < channel->link_count; i++)
		connected -= link_has_ended(channel->links[i]);
	return connected >= SHMBUF_MAX_PEERS ? EUSERS : 0;
}

/* Takes `socket` on success. A peer that is refused leaves `*out` NULL. */
static int admit(struct shmbuf_channel *channel, int socket, struct link **out)
{
	struct link *link;
	int err = channel_reserve_peer(channel);

	if (!err)
		err = link_new(socket, channel->depth, &link);
	if (err)
		return err;

	int refusal = reason_to_refuse(channel, link->peer.uid);

	if (refusal)
		link_refuse(link, refusal);
	else
		err = channel_watch(channel, socket, link);
	if (err)
		link->socket = -1;
	if (refusal || err)
		link_free(link);
	else
		*out = link;
	return err;
}

/* After a shortage the socket is kept, since its peer may have sent its messages and gone. */
static int accept_one(struct shmbuf_channel *channel)
{
	struct link *link = NULL;
	int socket = listener_accept(&channel->listener);
	int err = socket < 0 ? socket : admit(channel, socket, &link);

	if (err && socket >= 0) {
		listener_put_back(&channel->listener, socket);
		channel_notify(channel);
	}
	if (!link)
		return err;
	TAILQ_INSERT_TAIL(&channel->pending, link, entry);
	channel->pending_count++;
	err = channel_read_link(channel, link);
	return err == -EAGAIN || err == -EPIPE ? 0 : err;
}

int channel_accept(struct shmbuf_channel *channel)
{
	int err = 0;

	for (int i = 0; i <= SHMBUF_MAX_PEERS && !err; i++) {
		if (channel->link_count >= MAX_UNREAD_LINKS && on_progress_thread()) {
			progress_back_off(&channel->task, RETRY_NS);
			break;
		}
		err = accept_one(channel);
	}
	return err == -EAGAIN ? 0 : err;
}

static void unlist(struct link *link)
{
	link->listed = false;
	(link->death_unreported ? link_detach : link_free)(link);
}

/* Returns whether it let go of the link. */
static bool reap(struct shmbuf_channel *channel, struct link *link)
{
	if (link_peek(link) != ARRIVAL_NONE)
		return false;
	/* A peer that closed cleanly counts as dead if one of its last messages was bad. */
	if (link->broken && !link->death_unreported && (link->other->closed || link->closed_early))
		note_death(channel, link);
	unlist(link);
	return true;
}

void channel_reap(struct shmbuf_channel *channel, size_t index)
{
	if (reap(channel, channel->links[index]))
		memmove(&channel->links[index], &channel->links[index + 1],
			(--channel->link_count - index) * sizeof(*channel->links));
}

static void reap_newly_ended(struct shmbuf_channel *channel)
{
	size_t kept = 0;

	for (size_t i = 0; i < channel->link_count; i++) {
		struct link *link = channel->links[i];
		bool newly_ended = link->newly_ended;

		link->newly_ended = false;
		if (!newly_ended || !reap(channel, link))
			channel->links[kept++] = link;
	}
	channel->link_count = kept;
}

int channel_poll(struct shmbuf_channel *channel)
{
	struct epoll_event events[EVENTS_PER_POLL];
	bool put_back = channel->listening && listener_has_put_back(&channel->listener);
	int shortage = put_back ? channel_accept(channel) : 0;
	size_t rounds = (channel->link_count + channel->pending_count) / EVENTS_PER_POLL + 1;

	for (int count = EVENTS_PER_POLL; count == EVENTS_PER_POLL && rounds--;) {
		count = epoll_wait(channel->epoll, events, EVENTS_PER_POLL, 0);
		for (int i = 0; i < count; i++) {
			void *owner = events[i].data.ptr;
			int err = owner == &channel->listener ? channel_accept(channel)
							      : channel_read_link(channel, owner);

			if (err && err != -EAGAIN && err != -EPIPE)
				shortage = err;
		}
		if (count > 0 || put_back)
			reap_newly_ended(channel);
	}
	channel->short_of_resources = shortage;
	if (shortage) {
		progress_back_off(&channel->task, RETRY_NS);
		channel_notify(channel);
	}
	if (unlikely(channel->newest_unsent))
		channel_offer_newest(channel);
	return shortage;
}

int channel_report_death(struct shmbuf_channel *channel, struct link *link)
{
	char pid[32] = "", unread[64] = "";

	if (link->peer.pid)
		snprintf(pid, sizeof(pid), " (pid %d)", link->peer.pid);
	if (link->peer.undelivered)
		snprintf(unread, sizeof(unread), "; %" PRIu64 " message%s not delivered",
			 link->peer.undelivered, link->peer.undelivered == 1 ? " was" : "s were");
	error_record("peer %" PRIu64 "%s of '%s' %s%s%s", link->peer.id, pid, channel->name,
		     link->refusal   ? "refused the connection: "
		     : link->broken  ? "is broken, and was dropped: "
		     : link->aborted ? "aborted"
				     : "died",
		     link->fault, unread);
	last_dead_peer = link->peer;
	forget_death(channel, link);
	return -EOWNERDEAD;
}

struct shmbuf_peer shmbuf_last_dead_peer(void)
{
	return last_dead_peer;
}

static void close_link(struct shmbuf_channel *channel, struct link *link)
{
	link_announce_close(link, channel->aborted);
	if (!link_has_ended(link))
		hang_up(channel, link);
}

void channel_drop_peers(struct shmbuf_channel *channel)
{
	struct link *link, *next;

	for (link = TAILQ_FIRST(&channel->pending); link; link = next) {
		next = TAILQ_NEXT(link, entry);
		link_read_socket(link);
		close_link(channel, link);
		remove_pending(channel, link);
		link_free(link);
	}
	while (channel->link_count) {
		link = channel->links[--channel->link_count];
		close_link(channel, link);
		unlist(link);
	}
	for (link = TAILQ_FIRST(&channel->deaths); link; link = next) {
		next = TAILQ_NEXT(link, entry);
		forget_death(channel, link);
	}
}

static int try_count_peers(struct shmbuf_channel *channel, void *count)
{
	if (channel->link_count >= *(size_t *)count)
		return 0;
	if (channel->listening)
		return -EAGAIN;
	if (channel->death_count)
		return channel_report_death(channel, TAILQ_FIRST(&channel->deaths));
	return channel->link_count ? fail(EINVAL, "a channel that connects has only one peer")
				   : fail(EPIPE, "the listener on '%s' has closed", channel->name);
}

int shmbuf_channel_wait_peers(struct shmbuf_channel *channel, size_t count, double timeout)
{
	if (count > SHMBUF_MAX_PEERS)
		return fail(E2BIG, "%zu peers is past the limit of %d", count, SHMBUF_MAX_PEERS);

	int err = channel_enter(channel);

	if (err)
		return err;
	channel_poll(channel);
	err = channel_run(channel, WAITING_FOR_PEERS, try_count_peers, &count,
			  (struct deadline){ timeout });
	if (err == -ETIMEDOUT)
		err = fail(ETIMEDOUT, "timed out after %g s: '%s' has %zu of %zu peers", timeout,
			   channel->name, channel->link_count, count);
	channel_unlock(channel);
	return err;
}

int shmbuf_channel_peers(struct shmbuf_channel *channel, struct shmbuf_peer *out, size_t capacity)
{
	int err = channel_enter(channel);

	if (err)
		return err;
	channel_poll(channel);
	for (size_t i = 0; i < MIN(channel->link_count, capacity); i++) {
		struct link *link = channel->links[i];

		out[i] = link->peer;
		if (!link_has_ended(link))
			out[i].undelivered = link_undelivered(link);
	}

	int count = (int)channel->link_count;

	channel_unlock(channel);
	return count;
}
