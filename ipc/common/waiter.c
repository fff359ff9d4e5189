/* Watching sockets with io_uring or poll(), and with epoll for an event loop. */
#include "ipc/common/waiter.h"

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/uring.h"
#include "shmbuf/base/util.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#define RING_ENTRIES 64

struct watch {
	void *owner; /* NULL once removed; the place is free when it is not armed either */
	bool armed;  /* io_uring has a request for it */
	bool ready;
};

struct waiter {
	struct watch *watches;
	struct pollfd *sockets; /* beside them; -1 once removed */
	size_t count, capacity;
	size_t ready_count;
	bool all_armed;
	bool has_ring;
	struct io_uring ring;
	int epoll, alarm;
	bool alarm_set;
};

int waiter_open(struct waiter **out)
{
	struct waiter *waiter = calloc(1, sizeof(*waiter));

	if (!waiter)
		return fail_alloc();
	waiter->epoll = waiter->alarm = -1;
	waiter->has_ring = !uring_open(&waiter->ring, RING_ENTRIES);
	*out = waiter;
	return 0;
}

static void close_pollable(struct waiter *waiter)
{
	fd_close(waiter->epoll);
	fd_close(waiter->alarm);
	waiter->epoll = waiter->alarm = -1;
}

void waiter_close(struct waiter *waiter)
{
	if (!waiter)
		return;
	if (waiter->has_ring)
		uring_close(&waiter->ring);
	close_pollable(waiter);
	free(waiter->watches);
	free(waiter->sockets);
	free(waiter);
}

bool waiter_uses_io_uring(const struct waiter *waiter)
{
	return waiter->has_ring;
}

static int add_to_pollable(struct waiter *waiter, int fd)
{
	if (epoll_ctl(waiter->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN }))
		return fail_errno("cannot watch a socket");
	return 0;
}

static int grow(struct waiter *waiter)
{
	size_t capacity = 2 * waiter->capacity + 4;
	struct watch *watches = reallocarray(waiter->watches, capacity, sizeof(*watches));

	if (!watches)
		return fail_alloc();
	waiter->watches = watches;

	struct pollfd *sockets = reallocarray(waiter->sockets, capacity, sizeof(*sockets));

	if (!sockets)
		return fail_alloc();
	waiter->sockets = sockets;
	waiter->capacity = capacity;
	return 0;
}

int waiter_add(struct waiter *waiter, int socket, void *owner)
{
	size_t i = 0;

	while (i < waiter->count && (waiter->watches[i].owner || waiter->watches[i].armed))
		i++;

	int err = i == waiter->capacity ? grow(waiter) : 0;

	if (!err && waiter->epoll >= 0)
		err = add_to_pollable(waiter, socket);
	if (err)
		return err;
	waiter->watches[i] = (struct watch){ .owner = owner };
	waiter->sockets[i] = (struct pollfd){ .fd = socket, .events = POLLIN };
	waiter->count = MAX(waiter->count, i + 1);
	waiter->all_armed = false;
	return 0;
}

static void set_ready(struct waiter *waiter, struct watch *watch, bool ready)
{
	waiter->ready_count += ready - watch->ready;
	watch->ready = ready;
}

void waiter_remove(struct waiter *waiter, int socket)
{
	for (size_t i = 0; i < waiter->count; i++) {
		if (waiter->sockets[i].fd == socket) {
			set_ready(waiter, &waiter->watches[i], false);
			waiter->watches[i].owner = NULL;
			waiter->sockets[i].fd = -1;
		}
	}
	if (waiter->epoll >= 0)
		epoll_ctl(waiter->epoll, EPOLL_CTL_DEL, socket, NULL);
	shutdown(socket, SHUT_RDWR);
}

/* If the kernel has no memory for the poll, every socket counts as ready, after a back-off. */
static void wait_in_poll(struct waiter *waiter, int64_t ns)
{
	struct timespec limit = timespec_from_ns(ns),
			backoff = timespec_from_ns(MIN(ns, NS_PER_MS));
	int found = ppoll(waiter->sockets, waiter->count, &limit, NULL);

	if (!found || (found < 0 && errno == EINTR))
		return;
	if (found < 0 && ns)
		nanosleep(&backoff, NULL);
	for (size_t i = 0; i < waiter->count; i++)
		if (found < 0 ? waiter->watches[i].owner != NULL : waiter->sockets[i].revents)
			set_ready(waiter, &waiter->watches[i], true);
}

static void arm_all(struct waiter *waiter)
{
	for (size_t i = 0; i < waiter->count; i++) {
		struct watch *watch = &waiter->watches[i];

		if (!watch->owner || watch->armed || watch->ready)
			continue;
		if (!io_uring_sq_space_left(&waiter->ring))
			io_uring_submit(&waiter->ring);

		struct io_uring_sqe *request = io_uring_get_sqe(&waiter->ring);

		if (!request)
			return;
		io_uring_prep_poll_add(request, waiter->sockets[i].fd, POLLIN);
		request->user_data = i;
		watch->armed = true;
	}
	io_uring_submit(&waiter->ring);
	waiter->all_armed = !io_uring_sq_ready(&waiter->ring);
}

/* A request is cancelled when the thread that made it exits. It counts as ready, and is renewed. */
static void collect(struct waiter *waiter)
{
	struct io_uring_cqe *completion;

	while (!io_uring_peek_cqe(&waiter->ring, &completion)) {
		struct watch *watch = &waiter->watches[completion->user_data];

		watch->armed = false;
		set_ready(waiter, watch, watch->owner != NULL);
		io_uring_cqe_seen(&waiter->ring, completion);
	}
}

static void wait_in_ring(struct waiter *waiter, int64_t ns)
{
	struct __kernel_timespec limit = { .tv_sec = ns / NS_PER_S, .tv_nsec = ns % NS_PER_S };
	struct io_uring_cqe *completion;

	if (!waiter->all_armed)
		arm_all(waiter);
	if (ns)
		io_uring_wait_cqe_timeout(&waiter->ring, &completion, &limit);
	collect(waiter);
}

bool waiter_wait(struct waiter *waiter, int64_t ns)
{
	(waiter->has_ring ? wait_in_ring : wait_in_poll)(waiter, waiter->ready_count ? 0 : ns);
	return waiter->ready_count > 0;
}

bool waiter_is_ready(const struct waiter *waiter, int socket)
{
	for (size_t i = 0; i < waiter->count; i++)
		if (waiter->sockets[i].fd == socket)
			return waiter->watches[i].ready;
	return false;
}

void *waiter_next_ready(struct waiter *waiter, size_t *cursor)
{
	while (waiter->ready_count && *cursor < waiter->count) {
		struct watch *watch = &waiter->watches[(*cursor)++];

		if (watch->ready) {
			set_ready(waiter, watch, false);
			waiter->all_armed = false;
			return watch->owner;
		}
	}
	return NULL;
}

static int open_pollable(struct waiter *waiter)
{
	waiter->epoll = OWNED_FD(epoll_create1(EPOLL_CLOEXEC));
	if (waiter->epoll >= 0)
		waiter->alarm = OWNED_FD(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
	if (waiter->alarm < 0)
		return fail_errno("cannot make a pollable descriptor");

	int err = add_to_pollable(waiter, waiter->alarm);

	for (size_t i = 0; i < waiter->count && !err; i++)
		if (waiter->sockets[i].fd >= 0)
			err = add_to_pollable(waiter, waiter->sockets[i].fd);
	return err;
}

int waiter_pollable(struct waiter *waiter)
{
	int err = waiter->epoll < 0 ? open_pollable(waiter) : 0;

	if (err)
		close_pollable(waiter);
	return err ? err : waiter->epoll;
}

void waiter_set_alarm(struct waiter *waiter, int64_t ns)
{
	if (waiter->alarm >= 0 && (ns || waiter->alarm_set))
		timerfd_settime(waiter->alarm, 0,
				&(struct itimerspec){ .it_value = timespec_from_ns(ns) }, NULL);
	waiter->alarm_set = ns != 0;
}
