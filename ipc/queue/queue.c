/* A queue's handle: making, describing and closing it, and its upkeep on the progress thread. */
#include "ipc/queue/held.h"
#include "ipc/queue/mailbox.h"
#include "ipc/queue/queue_private.h"
#include "ipc/queue/sweep.h"
#include "shmbuf/base/error.h"
#include "shmbuf/memory/fence.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* After a fork each held block takes up to three mappings, of the 65,530 that Linux allows. */
#define MANY_HELD 8192

/* The second by which a class's blocks must have been freed to go back now, or 0 if none would. */
static uint32_t trim_threshold(const struct arena_header *header, unsigned size_class, bool urgent)
{
	uint32_t oldest = header->classes[size_class].oldest_freed, now = arena_seconds();

	if (!oldest)
		return 0;

	/* Larger blocks keep to the cache limit as they are freed. */
	if (urgent || (class_has_slabs(size_class) && arena_idle(header) > header->cache_limit))
		return UINT32_MAX;
	return header->idle_seconds && oldest + header->idle_seconds <= now
		       ? now - header->idle_seconds
		       : 0;
}

static bool needs_upkeep(const struct shmbuf_queue *queue)
{
	const struct arena_header *header = queue->arena->header;

	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++)
		if (trim_threshold(header, size_class, false))
			return true;
	return header->reclaim_at || header->sweep_wanted || queue->root->mailboxes;
}

void queue_upkeep(struct shmbuf_queue *queue, bool urgent)
{
	struct arena *arena = queue->arena;
	uint32_t now = arena_seconds();
	struct lease *lease;

	if (urgent || atomic_exchange(&arena->header->reaped_at, now) != now)
		leases_reap(arena);
	if (!(urgent || needs_upkeep(queue)) || lease_get(arena, &lease))
		return;
	arena_repair(lease, urgent);
	gpu_upkeep(&queue->gpu, lease, urgent);
	change_begin(lease);
	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++) {
		uint32_t freed_by = trim_threshold(arena->header, size_class, urgent);

		if (freed_by)
			arena_trim(arena, size_class, freed_by);
	}
	change_end(lease);
	lease_unref(lease);
}

/*
 * A process's queues share one wake-up in each second. Its moment depends on the pid, since sweeps
 * that always began together would always fail.
 */
static void schedule_upkeep(struct shmbuf_queue *queue)
{
	int64_t phase_ns = (int64_t)getpid() * 37 % 1000 * NS_PER_MS;

	progress_schedule(&queue->upkeep, NS_PER_S - (now_ns() + phase_ns) % NS_PER_S);
}

static void run_upkeep(struct progress_task *task)
{
	struct shmbuf_queue *queue = container_of(task, struct shmbuf_queue, upkeep);

	queue_upkeep(queue, false);
	schedule_upkeep(queue);
}

static int start_upkeep(struct shmbuf_queue *queue)
{
	int err = progress_add(&queue->upkeep, -1);

	if (err)
		return err;
	queue->upkeep_stamp = fork_stamp();
	schedule_upkeep(queue);
	return 0;
}

int queue_enter(struct shmbuf_queue *queue)
{
	int err = 0;

	if (unlikely(is_inherited(queue->upkeep_stamp))) {
		fork_block();
		err = is_inherited(queue->upkeep_stamp) ? start_upkeep(queue) : 0;
		fork_unblock();
	}
	if (queue->root->mailboxes)
		fence_collect();
	return err;
}

/* Takes `fd` on success only. */
static int open_handle(int fd, const struct shmbuf_queue_options *to_create,
		       struct shmbuf_queue **out)
{
	struct shmbuf_queue *queue = calloc(1, sizeof(*queue));

	if (!queue)
		return fail_alloc();
	queue->gpu.chain = to_create ? mailboxes_create() : -1;
	queue->upkeep.run = run_upkeep;

	int err = to_create ? MIN(queue->gpu.chain, 0) : 0;

	if (!err)
		err = arena_attach(fd, &queue->arena);
	if (err)
		goto free_queue;
	queue->root = root_of(queue->arena);
	queue->arena->chain = &queue->gpu.chain;
	if (to_create)
		err = list_start(queue->arena, to_create->max_items);
	if (!err)
		err = start_upkeep(queue);
	if (!err) {
		*out = queue;
		return 0;
	}
	arena_unref(queue->arena);
free_queue:
	gpu_close(&queue->gpu);
	free(queue);
	return err;
}

int shmbuf_queue_attach(int fd, struct shmbuf_queue **out)
{
	return open_handle(fd, NULL, out);
}

int shmbuf_queue_create(const struct shmbuf_queue_options *options, struct shmbuf_queue **out)
{
	struct shmbuf_queue_options wanted =
		options ? *options : (struct shmbuf_queue_options){ 0 };
	int err = check_reserved(&wanted);
	int fd = err ? err : arena_create_file(wanted.budget, wanted.cache_limit);

	if (fd < 0)
		return fd;
	err = open_handle(fd, &wanted, out);
	if (err)
		close(fd);
	return err;
}

void shmbuf_queue_close(struct shmbuf_queue *queue)
{
	if (!queue)
		return;
	progress_remove(&queue->upkeep);

	/* The tensors that stay keep the whole file, and so whatever dead processes left in it. */
	if (arena_is_in_use(queue->arena)) {
		queue_upkeep(queue, true);
		arena_prepare_to_close(queue->arena);
	}
	fork_block();
	queue->arena->chain = NULL;
	fork_unblock();
	gpu_close(&queue->gpu);
	arena_close(queue->arena);
	free(queue);
}

bool queue_is_crowded(const struct shmbuf_queue *queue)
{
	const struct arena_header *header = queue->arena->header;

	return header->committed - header->idle > (int64_t)(header->budget / 2) ||
	       held_count() > MANY_HELD;
}

int shmbuf_queue_fd(const struct shmbuf_queue *queue)
{
	return queue->arena->fd;
}

int shmbuf_queue_gpu_fd(const struct shmbuf_queue *queue)
{
	return queue->gpu.chain;
}

/* The progress thread uses the descriptor only within fork_block(). */
void shmbuf_queue_attach_gpu(struct shmbuf_queue *queue, int fd)
{
	if (fd < 0 && queue->arena->file_size != UINT64_MAX)
		return;
	fork_block();
	int old = atomic_exchange(&queue->gpu.chain, MAX(fd, -1));

	if (old >= 0 && old != fd)
		close(old);
	if (fd >= 0)
		fcntl(fd, F_SETFD, FD_CLOEXEC);
	fork_unblock();
}

int shmbuf_queue_describe(int fd, struct shmbuf_queue_info *out)
{
	struct arena_header header;
	struct root root;
	int err = arena_read_header(fd, &header);

	if (err)
		return err;
	memcpy(&root, header.root, sizeof(root));
	*out = (struct shmbuf_queue_info){
		.memory = arena_used(&header),
		.idle = arena_idle(&header),
		.budget = header.budget,
		.items = distance(root.head.link, root.tail.link),
		.max_items = root.max_items,
		.last_producer = root.tail.last_pid,
		.last_consumer = root.head.last_pid,
		.gpu_memory = root.gpu_memory,
	};
	return 0;
}
