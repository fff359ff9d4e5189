/* Opening and closing a channel, and what the progress thread and the pools ask of it. */
#include "cudadrv/completion.h"
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* The progress thread starts to watch a connection after this long, or when a call first sleeps. */
#define FIRST_WATCH_NS (5 * NS_PER_MS)

/* A release rings no doorbell, so the returns are polled while any loan is out. */
#define RECLAIM_NS (250 * NS_PER_MS)

SLOW_PATH void channel_schedule_reclaim(struct shmbuf_channel *channel)
{
	channel->reclaim_scheduled = true;
	progress_schedule(&channel->task, RECLAIM_NS);
}

static void reclaim_links(struct shmbuf_channel *channel)
{
	bool again = false;

	for (size_t i = 0; i < channel->link_count; i++)
		again |= link_reclaim(channel->links[i]);
	if (again && !channel->reclaim_scheduled)
		channel_schedule_reclaim(channel);
}

static void make_progress(struct progress_task *task)
{
	struct shmbuf_channel *channel = container_of(task, struct shmbuf_channel, task);

	channel_lock(channel);
	if (!channel->shut_down) {
		int64_t now = now_ns();

		channel->unwatched = false;
		channel_poll(channel);
		if (channel->loop_timer)
			channel_wake_event_loop(channel);
		/* Not for every event on a socket, since it visits all the links. */
		if (now >= channel->next_reclaim_ns) {
			channel->next_reclaim_ns = now + RECLAIM_NS / 2;
			channel->reclaim_scheduled = false;
			reclaim_links(channel);
		} else {
			channel_schedule_reclaim(channel);
		}
	}
	channel_unlock(channel);
}

static void reclaim(struct lender *lender)
{
	struct shmbuf_channel *channel = container_of(lender, struct shmbuf_channel, lender);

	channel_lock(channel);
	if (!channel->shut_down)
		channel_poll(channel);
	reclaim_links(channel);
	channel_unlock(channel);
}

static void announce_drops(struct lender *lender)
{
	progress_schedule(&container_of(lender, struct shmbuf_channel, lender)->task, 0);
}

static uint64_t list_holders(struct lender *lender, const struct shmbuf_pool *pool, FILE *text)
{
	struct shmbuf_channel *channel = container_of(lender, struct shmbuf_channel, lender);
	uint64_t own_bytes = 0;

	channel_lock(channel);
	for (size_t i = 0; i < channel->link_count; i++) {
		const struct link *link = channel->links[i];

		if (link_has_ended(link))
			continue;

		struct lent_bytes lent = lending_bytes(link->loans, pool);

		if (lent.all)
			fprintf(text, ", %s with peer %" PRIu64 " (pid %d) of '%s'",
				format_size(lent.all).text, link->peer.id, link->peer.pid,
				channel->name);
		own_bytes += link_peer_is_this_thread(link) ? lent.without_handles : 0;
	}
	channel_unlock(channel);
	return own_bytes;
}

static int check_options(const char *name, const struct shmbuf_channel_options *options)
{
	int err = check_reserved(options);

	if (err)
		return err;
	if (options->mode > SHMBUF_LATEST)
		return fail(EINVAL, "%d is not a channel mode", options->mode);
	if (options->depth > SHMBUF_MAX_DEPTH)
		return fail(E2BIG, "a depth of %u is past the limit of %d", options->depth,
			    SHMBUF_MAX_DEPTH);
	if (options->peers && options->stay_open)
		return fail(EINVAL, "give `peers` or `stay_open`, not both: one ends the stream "
				    "after that many peers, and the other never does");
	if (!name || !*name)
		return fail(EINVAL, "a channel needs a name");
	if (options->allow_uid_count && !options->allow_uids)
		return fail(EINVAL, "`allow_uid_count` is set, but `allow_uids` is NULL");
	if (options->allow_uid_count && !name_is_path(name))
		return fail(EINVAL,
			    "other users cannot reach '%.200s': a plain name is private to its "
			    "user, so give a socket path",
			    name);
	return 0;
}

static void channel_free(struct shmbuf_channel *channel)
{
	progress_remove(&channel->task);
	fd_close(channel->epoll);
	fd_close(channel->send_fd);
	doorbell_finish(&channel->doorbell);
	send_pools_finish(&channel->pools);
	status_free(channel->record);
	free(channel->allowed_uids);
	free(channel->links);
	free(channel->targets);
	free(channel);
}

static void show(struct shmbuf_channel *channel)
{
	struct status_channel *shown = &channel->record->channel;

	shown->listener = channel->listening;
	shown->mode = channel->mode;
	memcpy(shown->name, channel->name, sizeof(channel->name));
	status_show(channel->record, STATUS_CHANNEL);
}

static int channel_new(const char *name, const struct shmbuf_channel_options *options,
		       struct shmbuf_channel **out)
{
	static const struct shmbuf_channel_options defaults;

	options = options ? options : &defaults;

	int err = check_options(name, options);
	size_t uids = options->allow_uid_count;

	if (!err)
		err = drain_start();
	if (err)
		return err;

	struct shmbuf_channel *channel = calloc(1, sizeof(*channel));

	if (!channel)
		return fail_alloc();
	TAILQ_INIT(&channel->pending);
	TAILQ_INIT(&channel->deaths);
	snprintf(channel->name, sizeof(channel->name), "%s", name);
	channel->fork_stamp = fork_stamp();
	channel->mode = options->mode;
	channel->depth = options->depth;
	channel->expected_peers = options->stay_open ? UINT64_MAX : MAX(options->peers, 1);
	channel->lender = (struct lender){ reclaim, announce_drops, list_holders };
	channel->task.run = make_progress;
	channel->epoll = -1;
	channel->send_fd = -1;
	doorbell_init(&channel->doorbell);
	channel->pools.given = options->pool;
	channel->pools.label = channel->name;
	channel->pools.exclusive = uids > 0;
	channel->record = status_claim();
	channel->allowed_uids = calloc(uids + 1, sizeof(uid_t));
	if (!channel->record || !channel->allowed_uids) {
		err = fail_alloc();
		goto free_channel;
	}
	channel->epoll = OWNED_FD(epoll_create1(EPOLL_CLOEXEC));
	if (channel->epoll < 0) {
		err = fail_errno("cannot open the channel '%s'", name);
		goto free_channel;
	}
	for (size_t i = 0; i < uids; i++)
		channel->allowed_uids[i] = options->allow_uids[i];
	channel->allowed_uid_count = uids;
	*out = channel;
	return 0;
free_channel:
	channel_free(channel);
	return err;
}

int shmbuf_channel_listen(const char *name, const struct shmbuf_channel_options *options,
			  struct shmbuf_channel **out)
{
	struct shmbuf_channel *channel;
	int err = channel_new(name, options, &channel);

	if (err)
		return err;
	err = listener_open(&channel->listener, name, channel->allowed_uid_count > 0);
	if (err)
		goto free_channel;
	channel->listening = true;
	show(channel);
	err = channel_watch(channel, channel->listener.fd, &channel->listener);
	if (!err)
		err = progress_add(&channel->task, channel->epoll);
	if (err)
		goto close_listener;
	lender_add(&channel->lender);
	*out = channel;
	return 0;
close_listener:
	listener_close(&channel->listener);
free_channel:
	channel_free(channel);
	return err;
}

static int open_link(struct shmbuf_channel *channel, const char *name, struct deadline *deadline)
{
	struct link *link;
	int socket = rendezvous_connect(name, deadline);
	int64_t connected = now_ticks();
	int err = socket < 0 ? socket : link_new(socket, channel->depth, &link);

	if (err) {
		fd_close(socket);
		return err;
	}
	channel->pools.exclusive = link->peer.uid != geteuid();
	/* Anyone can bind an abstract name, whatever user it is meant for. */
	if (channel->pools.exclusive && !name_is_path(name))
		err = fail(EACCES, "'%s' is held by a process of user %u", name, link->peer.uid);
	if (!err)
		err = channel_reserve_peer(channel);
	if (!err)
		err = progress_add(&channel->task, -1);
	if (!err)
		err = channel_watch(channel, socket, link);
	if (!err)
		err = link_send_hello(link, channel->pools.exclusive, deadline);
	if (err) {
		link_free(link);
		return err;
	}
	channel_add_peer(channel, link);
	channel->unwatched = true;
	progress_watch(&channel->task, channel->epoll, FIRST_WATCH_NS);
	while ((uint64_t)(now_ticks() - connected) < LISTENER_POLL_TICKS)
		cpu_relax();
	return 0;
}

static int try_welcome(struct shmbuf_channel *channel, void *context)
{
	const struct link *link =
		channel->link_count ? channel->links[0] : TAILQ_FIRST(&channel->deaths);

	(void)context;
	if (link && link->welcomed)
		return 0;
	if (link && link->refusal)
		return fail(link->refusal, "the listener on '%s' refused: %s", channel->name,
			    link->fault);
	if (link && !link_has_ended(link))
		return -EAGAIN;
	return fail(ECONNRESET, "the listener on '%s' left before it answered", channel->name);
}

/* Nothing is sent to another user before that user has agreed to the connection. */
static int await_welcome(struct shmbuf_channel *channel, const struct deadline *deadline)
{
	progress_schedule(&channel->task, 0);
	channel_lock(channel);
	int err = channel_run(channel, WAITING_FOR_PEERS, try_welcome, NULL, *deadline);

	channel_unlock(channel);
	return err;
}

int shmbuf_channel_connect(const char *name, const struct shmbuf_channel_options *options,
			   double timeout, struct shmbuf_channel **out)
{
	struct deadline deadline = { .timeout = timeout };
	struct shmbuf_channel *channel;

	if (options && options->peers)
		return fail(EINVAL, "`peers` is for a listener: a channel that connects has one");

	int err = channel_new(name, options, &channel);

	if (err)
		return err;
	channel_show_waiting(channel, WAITING_FOR_PEERS);
	show(channel);
	err = open_link(channel, name, &deadline);
	channel_show_waiting(channel, WAITING_NOT);
	if (err) {
		channel_free(channel);
		return err;
	}
	lender_add(&channel->lender);
	err = channel->pools.exclusive ? await_welcome(channel, &deadline) : 0;
	if (err) {
		shmbuf_channel_close(channel);
		return err;
	}
	*out = channel;
	return 0;
}

static bool gpu_is_filling(struct shmbuf_channel *channel)
{
	bool filling = false;

	for (size_t i = 0; i < channel->link_count; i++) {
		struct link *link = channel->links[i];

		if (link->loans && !link_has_ended(link))
			filling |= !completion_area_is_flushed(link->loans->done_area);
	}
	return filling;
}

/* A close waits for its messages' streams. Doing so first, without the lock, holds up no one. */
static void wait_for_gpu(struct shmbuf_channel *channel)
{
	for (int64_t start_ns = 0; channel->sends_from_gpu && gpu_is_filling(channel);) {
		channel_unlock(channel);
		gpu_back_off(&start_ns, INT32_MAX);
		channel_lock(channel);
	}
}

static void end_stream(struct shmbuf_channel *channel, bool abort)
{
	if (!channel || is_inherited(channel->fork_stamp))
		return;
	fence_collect();
	channel_lock(channel);
	wait_for_gpu(channel);
	if (!channel->shut_down) {
		channel->shut_down = true;
		channel->aborted = abort;
		channel_drop_newest(channel);
		if (channel->listening) {
			/* Refuse more; those who have connected must not take the close for a
			 * death. */
			shutdown(channel->listener.fd, SHUT_RD);
			channel_accept(channel);
			epoll_ctl(channel->epoll, EPOLL_CTL_DEL, channel->listener.fd, NULL);
			listener_close(&channel->listener);
		}
		channel_drop_peers(channel);
		status_hide(channel->record);
		channel_notify(channel);
	}
	/* A thread that the shutdown has woken may free the channel as soon as it is unlocked. */
	channel_unlock(channel);
	fence_collect();
}

void shmbuf_channel_shutdown(struct shmbuf_channel *channel)
{
	end_stream(channel, false);
}

void shmbuf_channel_abort(struct shmbuf_channel *channel)
{
	end_stream(channel, true);
}

void shmbuf_channel_close(struct shmbuf_channel *channel)
{
	if (!channel || is_inherited(channel->fork_stamp))
		return;
	shmbuf_channel_shutdown(channel);
	lender_remove(&channel->lender);
	channel_free(channel);
}

int shmbuf_channel_pool(struct shmbuf_channel *channel, struct shmbuf_pool **out)
{
	int err = channel_enter(channel);

	if (err)
		return err;
	channel_unlock(channel);
	return send_pools_get(&channel->pools, SHMBUF_CPU, out);
}

const char *shmbuf_channel_backend(const struct shmbuf_channel *channel)
{
	(void)channel;
	return progress_uses_io_uring() ? "io_uring" : "poll";
}
