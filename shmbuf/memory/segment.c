#include "shmbuf/memory/segment.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"
#include "shmbuf/memory/gpu_hooks.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Guarded by fork_block(). */
static LIST_HEAD(, segment) segments;
static uint32_t last_serial;

/* A child keeps mapped only what its inherited handles can reach. */
ON_FORK_CHILD(unmap_unused_segments)
{
	struct segment *segment;

	LIST_FOREACH(segment, &segments, all) {
		if (segment->live > segment->lent_only)
			status_note_inherited();
		else if (segment->device == SHMBUF_CPU)
			munmap(segment->data, segment->identity.size);
	}
	LIST_INIT(&segments);
}

const struct memory_kind *memory_kind_of(int device)
{
	return device == SHMBUF_CPU ? &host_memory : &gpu_hooks.memory;
}

static void segment_free(struct segment *segment)
{
	status_free(segment->record);
	free(segment);
}

static struct segment *segment_new(void)
{
	struct segment *segment = calloc(1, sizeof(*segment));

	if (!segment)
		return NULL;
	segment->record = status_claim();
	if (!segment->record) {
		free(segment);
		return NULL;
	}
	segment->status_index = status_index(segment->record);
	segment->record->segment.node = -1;
	return segment;
}

static void segment_publish(struct segment *segment)
{
	struct status_segment *shown = &segment->record->segment;

	shown->id = segment->identity.id;
	shown->size = segment->identity.size;
	shown->address = (uintptr_t)segment->data;
	shown->fd = segment->fd;
	shown->device = segment->device;
	memcpy(shown->device_uuid, segment->identity.device_uuid, sizeof(shown->device_uuid));
	status_show(segment->record, STATUS_SEGMENT);

	fork_block();
	segment->serial = ++last_serial;
	LIST_INSERT_HEAD(&segments, segment, all);
	fork_unblock();
}

static void segment_withdraw(struct segment *segment)
{
	fork_block();
	LIST_REMOVE(segment, all);
	fork_unblock();
}

int segment_create(const struct shmbuf_pool_options *options, uint64_t size, uint32_t pool_index,
		   struct segment **out)
{
	struct segment *segment = segment_new();

	if (!segment)
		return fail_alloc();
	segment->device = options->device;
	segment->identity.size = size;
	segment->identity.on_gpu = options->device != SHMBUF_CPU;
	segment->record->segment.pool = pool_index;

	int err = memory_kind_of(options->device)->create(segment, options);

	if (err) {
		segment_free(segment);
		return err;
	}
	segment_publish(segment);
	if (options->pinned && options->device == SHMBUF_CPU)
		err = gpu_hooks.pin(segment);
	if (err) {
		segment_destroy(segment);
		return err;
	}
	*out = segment;
	return 0;
}

int segment_import(int fd, const struct segment_identity *identity, struct segment **out)
{
	return segment_import_for(fd, identity, SHMBUF_CPU, out);
}

int segment_import_for(int fd, const struct segment_identity *identity, int device,
		       struct segment **out)
{
	struct segment *segment = segment_new();

	if (!segment)
		return fail_alloc();
	segment->fd = fd;
	segment->identity = *identity;

	int err = !identity->on_gpu	 ? host_memory.import(segment)
		  : device == SHMBUF_CPU ? gpu_hooks.memory.import(segment)
					 : gpu_hooks.map_for(segment, device);

	if (err) {
		segment_free(segment);
		return err;
	}
	/* The mapping holds the memory. The fd only serves private views and the admin commands. */
	if (fds_are_scarce(fd)) {
		fd_close(fd);
		segment->fd = -1;
	}
	segment_publish(segment);
	*out = segment;
	return 0;
}

bool segments_exist(void)
{
	return !LIST_EMPTY(&segments);
}

bool segment_exists(uint32_t serial)
{
	struct segment *segment;

	fork_block();
	LIST_FOREACH(segment, &segments, all)
		if (segment->serial == serial)
			break;
	fork_unblock();
	return segment != NULL;
}

static struct flock lock_of(uint64_t id, short type)
{
	return (struct flock){ .l_type = type, .l_start = (off_t)(id & INT64_MAX), .l_len = 1 };
}

/*
 * Every descriptor of a segment, in any process, and every mapping of a host segment, refers to the
 * open file description that its owner made. So a lock on that lasts as long as they do, and a new
 * description sees it. All GPU segments may be one device file, so each locks a byte of its own.
 */
int segment_open_probe(const struct segment *segment)
{
	struct flock lock = lock_of(segment->identity.id, F_RDLCK);
	char path[64];

	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", segment->fd);
	if (fcntl(segment->fd, F_OFD_SETLK, &lock))
		return -1;
	return OWNED_FD(open(path, O_RDONLY | O_CLOEXEC));
}

bool segment_is_in_use(int probe, uint64_t id)
{
	struct flock lock = lock_of(id, F_WRLCK);

	return !fcntl(probe, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

static bool destroy_now(struct cleanup *cleanup)
{
	struct segment *segment = container_of(cleanup, struct segment, cleanup);

	status_hide(segment->record);
	if (segment->pinned)
		gpu_hooks.unpin(segment);
	memory_kind_of(segment->device)->destroy(segment);
	fd_close(segment->fd);
	segment_free(segment);
	return true;
}

void segment_destroy(struct segment *segment)
{
	/* A child that is forked before the cleanup would keep it for good. */
	if (segment->pinned)
		madvise(segment->data, segment->identity.size, MADV_DONTFORK);
	segment_withdraw(segment);
	segment->cleanup.run = destroy_now;
	if (segment_gpu_visible(segment))
		fence_defer_cleanup(&segment->cleanup);
	else
		destroy_now(&segment->cleanup);
}
