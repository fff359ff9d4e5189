/*
 * Following forked children. Each fork gets an empty memfd, of which only the child keeps a
 * writable mapping. The kernel refuses F_SEAL_WRITE while that exists. Unlike a pipe's end, the
 * mapping survives a child that closes all its descriptors, and like one it passes to
 * grandchildren.
 */
#include "shmbuf/memory/forks.h"

#include "shmbuf/base/progress.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#define POLL_NS (250 * NS_PER_MS)

/* With no buffer waiting, a poll only closes descriptors. */
#define IDLE_POLL_NS NS_PER_S

struct child {
	uint32_t stamp; /* fork_stamp() during its fork */
	int fd;
	struct child *next;
};

/* All guarded by fork_block(). */
static struct child *children; /* newest first */
static struct shmbuf_buffer *waiting;
static bool some_child_ended;	  /* since `waiting` was last searched */
static uint32_t unfollowed_stamp; /* of the last fork that has no `struct child` */
static void *new_mapping;

static void poll_children(struct progress_task *task)
{
	(void)task;
	forks_collect();
}

static struct progress_task task = { .run = poll_children };

static bool has_ended(const struct child *child)
{
	return !fcntl(child->fd, F_ADD_SEALS, F_SEAL_WRITE);
}

static void forget_ended_children(void)
{
	for (struct child **place = &children, *child; (child = *place);) {
		if (!has_ended(child)) {
			place = &child->next;
			continue;
		}
		*place = child->next;
		fd_close(child->fd);
		free(child);
		some_child_ended = true;
	}
}

static bool follow_child(uint32_t stamp)
{
	struct child *child = malloc(sizeof(*child));
	int fd =
		child ? OWNED_FD(memfd_create("shmbuf-fork", MFD_CLOEXEC | MFD_ALLOW_SEALING)) : -1;
	void *mapping = MAP_FAILED;

	if (fd >= 0 && !fds_are_scarce(fd))
		mapping = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (mapping == MAP_FAILED) {
		fd_close(fd);
		free(child);
		return false;
	}
	*child = (struct child){ stamp, fd, children };
	children = child;
	new_mapping = mapping;
	return true;
}

static void before_fork(void)
{
	fork_block();
	forget_ended_children();
	if (segments_exist() && !follow_child(fork_stamp() + 1))
		unfollowed_stamp = fork_stamp() + 1;
}

static void after_fork_in_parent(void)
{
	int fork_errno = errno;

	if (new_mapping) {
		munmap(new_mapping, 1);
		if (task.slot || !progress_add(&task, -1))
			progress_schedule(&task, POLL_NS);
	}
	new_mapping = NULL;
	fork_unblock();
	errno = fork_errno;
}

/* The child keeps the mapping. process.c has closed the descriptors, and reset the lock. */
static void after_fork_in_child(void)
{
	for (struct child *child; (child = children); free(child))
		children = child->next;
	waiting = NULL;
	new_mapping = NULL;
	task.slot = 0;
}

/* Between process.c's handlers and progress.c's. */
__attribute__((constructor(102))) static void register_fork_handlers(void)
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* A living child that was forked while the buffer had a handle. */
static bool has_reader(const struct shmbuf_buffer *buffer, bool probe)
{
	for (const struct child *child = children; child && child->stamp >= buffer->fork_stamp;
	     child = child->next)
		if (child->stamp <= buffer->release_stamp && !(probe && has_ended(child)))
			return true;
	return false;
}

bool forks_defer(struct shmbuf_buffer *buffer)
{
	fork_block();
	buffer->release_stamp = fork_stamp();
	buffer->in_doubt = unfollowed_stamp && unfollowed_stamp >= buffer->fork_stamp;

	bool deferred = has_reader(buffer, true);

	if (deferred && !waiting)
		progress_schedule(&task, POLL_NS);
	if (deferred) {
		buffer->next_deferred = waiting;
		waiting = buffer;
	}
	fork_unblock();
	return deferred;
}

void forks_collect(void)
{
	struct shmbuf_buffer *unread = NULL, *buffer;

	fork_block();
	forget_ended_children();
	for (struct shmbuf_buffer **place = &waiting; some_child_ended && *place;) {
		buffer = *place;
		if (has_reader(buffer, false)) {
			place = &buffer->next_deferred;
			continue;
		}
		*place = buffer->next_deferred;
		buffer->next_deferred = unread;
		unread = buffer;
	}
	some_child_ended = false;
	if (children)
		progress_schedule(&task, waiting ? POLL_NS : IDLE_POLL_NS);
	fork_unblock();
	while (unread) {
		buffer = unread;
		unread = buffer->next_deferred;
		buffer_finish(buffer, false);
	}
}

uint64_t forks_waiting_bytes(const struct shmbuf_pool *pool)
{
	uint64_t bytes = 0;

	fork_block();
	for (const struct shmbuf_buffer *buffer = waiting; buffer; buffer = buffer->next_deferred)
		bytes += buffer->pool == pool ? buffer->size : 0;
	fork_unblock();
	return bytes;
}
