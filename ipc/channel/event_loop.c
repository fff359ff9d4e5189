/* The two descriptors on which an event loop waits to receive and to send. */
#include "ipc/channel/channel_private.h"
#include "shmbuf/base/error.h"
#include "shmbuf/memory/fence.h"

#include <sys/eventfd.h>

/* How soon a loop tries again when what it waits for rings no doorbell. */
#define RECEIVE_BACKOFF_NS (200 * NS_PER_US)

void channel_wake_event_loop(struct shmbuf_channel *channel)
{
	if (channel->loop_receives)
		doorbell_ring(doorbell_own_handle(&channel->doorbell), DOORBELL_FD);
	if (channel->loop_sends)
		eventfd_write(channel->send_fd, 1);
	channel->loop_receives = channel->loop_sends = channel->loop_timer = false;
}

void channel_wake_event_loop_in(struct shmbuf_channel *channel, int64_t ns)
{
	channel->loop_timer = true;
	progress_schedule(&channel->task, ns);
}

int shmbuf_channel_fd(struct shmbuf_channel *channel)
{
	int result = channel_enter(channel);

	if (result)
		return result;
	result = doorbell_fd(&channel->doorbell);
	channel_unlock(channel);
	return result;
}

static int prepare_poll(struct shmbuf_channel *channel)
{
	int err = doorbell_fd(&channel->doorbell);

	if (err < 0)
		return err;
	/* The end of the stream is believed only after a poll for new peers. */
	err = channel->short_of_resources || !channel->link_count ? channel_poll(channel) : 0;
	if (channel_best_arrival(channel) >= ARRIVAL_READY)
		return 1;
	doorbell_silence(&channel->doorbell);
	channel_arm(channel, WAKE_FOR_MESSAGE, DOORBELL_FD, false);
	channel->loop_receives = true;

	enum arrival arrival = channel_best_arrival(channel);

	if (arrival >= ARRIVAL_READY)
		return 1;
	if (err)
		return err;
	if (arrival == ARRIVAL_FILLING || fence_has_work)
		channel_wake_event_loop_in(channel, RECEIVE_BACKOFF_NS);
	channel_show_waiting(channel, WAITING_FOR_MESSAGE);
	return 0;
}

int shmbuf_channel_prepare_poll(struct shmbuf_channel *channel)
{
	fence_collect();

	int result = channel_enter(channel);

	if (result)
		return result;
	result = prepare_poll(channel);
	channel_unlock(channel);
	return result;
}

int shmbuf_channel_send_fd(struct shmbuf_channel *channel)
{
	int result = channel_enter(channel);

	if (result)
		return result;
	if (channel->send_fd < 0)
		channel->send_fd = OWNED_FD(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	result = channel->send_fd >= 0 ? channel->send_fd
				       : fail_errno("cannot make a pollable descriptor");
	channel_unlock(channel);
	return result;
}

void shmbuf_channel_clear_send_fd(struct shmbuf_channel *channel)
{
	if (channel_enter(channel))
		return;
	if (channel->send_fd >= 0)
		eventfd_read(channel->send_fd, &(eventfd_t){ 0 });
	channel_unlock(channel);
}
