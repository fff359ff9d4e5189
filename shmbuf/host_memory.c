/* Host segments: placed, made huge, and committed, in that order. */
#include "shmbuf/error.h"
#include "shmbuf/headroom.h"
#include "shmbuf/memfd.h"
#include "shmbuf/placement.h"
#include "shmbuf/process.h"
#include "shmbuf/segment.h"
#include "shmbuf/util.h"

#include <sys/mman.h>

/* Left for the rest of the program, which would otherwise be killed at its next page fault. */
#define SAFETY_MARGIN (24 * MIB)

/* Other processes may be growing too, so the headroom is read again after this much. */
#define RECHECK_BYTES (64 * MIB)

static uint64_t usable(const struct headroom *room)
{
	uint64_t margin = SAFETY_MARGIN + room->available / 128; /* page tables, in two processes */

	return room->available - MIN(room->available, margin);
}

static int host_headroom(int device, uint64_t *available, uint64_t *total)
{
	struct headroom room = headroom_read();

	(void)device;
	*available = usable(&room);
	*total = room.total;
	return 0;
}

int host_check_headroom(uint64_t size)
{
	struct headroom room = headroom_read();

	if (size <= usable(&room))
		return 0;
	return fail(ENOMEM, "%s more is needed, but the %s has only %s to spare, of %s",
		    format_size(size).text, room.set_by_cgroup ? "cgroup" : "machine",
		    format_size(usable(&room)).text, format_size(room.total).text);
}

static int commit(struct segment *segment, struct placer *placer)
{
	uint64_t size = segment->identity.size;
	int huge_tries_left = placer_interleaves(placer) ? 0 : 8;

	for (uint64_t offset = 0; offset < size; offset += HUGE_PAGE) {
		int err = offset % RECHECK_BYTES ? 0 : host_check_headroom(size - offset);

		if (err)
			return err;
		placer_next_piece(placer, offset / HUGE_PAGE);
		if (huge_tries_left &&
		    memfd_commit_huge(segment->fd, offset, segment->data + offset)) {
			segment->record->segment.huge += HUGE_PAGE;
			continue;
		}
		huge_tries_left = MAX(huge_tries_left - 1, 0);
		err = memfd_commit(segment->fd, offset, segment->data + offset, HUGE_PAGE);
		if (err)
			return err;
	}
	return 0;
}

static int host_import(struct segment *segment)
{
	void *data;
	int err = memfd_map(segment->fd, segment->identity.size, &data, &segment->identity.id);

	if (!err)
		segment->data = data;
	return err;
}

static void host_destroy(struct segment *segment)
{
	munmap(segment->data, segment->identity.size);
}

static int host_create(struct segment *segment, const struct shmbuf_pool_options *options)
{
	struct placer placer;

	segment->identity.size = round_up(segment->identity.size, HUGE_PAGE);
	segment->fd = memfd_create_sealed(SEGMENT_NAME, segment->identity.size);
	if (segment->fd < 0)
		return segment->fd;

	int err = host_import(segment);

	if (err)
		goto close_fd;
	err = placer_begin(&placer, options->placement, options->near, segment->data,
			   segment->identity.size);
	if (err)
		goto unmap;
	err = commit(segment, &placer);
	placer_end(&placer);
	if (err)
		goto unmap;
	segment->record->segment.placement = options->placement;
	segment->record->segment.node = placer.node;
	return 0;
unmap:
	host_destroy(segment);
close_fd:
	fd_close(segment->fd);
	return err;
}

const struct memory_kind host_memory = {
	.headroom = host_headroom,
	.create = host_create,
	.import = host_import,
	.destroy = host_destroy,
};
