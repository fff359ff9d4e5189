/* Host segments: placed, made huge, and committed, in that order. */
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/headroom.h"
#include "shmbuf/memory/placement.h"
#include "shmbuf/memory/segment.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Left for the rest of the program, which would otherwise be killed at its next page fault. */
#define SAFETY_MARGIN (24 * MIB)

/* Other processes may be growing too, so the headroom is read again after this much. */
#define RECHECK_BYTES (64 * MIB)

/* A smaller segment is not worth starting the worker threads for. */
#define THREADED_BYTES (256 * MIB)

/*
 * Reading the headroom opens a dozen files. So one reading serves a thread's small requests, until
 * they add up to a small part of the safety margin, or it is stale.
 */
#define ALLOWANCE_BYTES MIB
#define ALLOWANCE_NS (10 * NS_PER_MS)

static _Thread_local struct {
	uint64_t bytes;
	int64_t until_ns;
} allowance;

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
	static const char *const subjects[] = {
		[0] = "the machine has",
		[SHMBUF_LIMIT_CGROUP_MAX] = "the cgroup has",
		[SHMBUF_LIMIT_CGROUP_HIGH] = "below its memory.high the cgroup has",
		[SHMBUF_LIMIT_NODES] =
			"the NUMA nodes that cpuset.mems and the memory policy allow have",
		[SHMBUF_LIMIT_COMMIT] = "under vm.overcommit_memory=2 the machine has",
	};
	int64_t now = now_ns();

	if (size < allowance.bytes && now < allowance.until_ns) {
		allowance.bytes -= size;
		return 0;
	}

	struct headroom room = headroom_read();

	allowance.bytes = size <= usable(&room) ? MIN(usable(&room) - size, ALLOWANCE_BYTES) : 0;
	allowance.until_ns = now + ALLOWANCE_NS;
	if (size <= usable(&room))
		return 0;
	return fail(ENOMEM, "%s more is needed, but %s only %s to spare, of %s",
		    format_size(size).text, subjects[room.tightest],
		    format_size(usable(&room)).text, format_size(room.total).text);
}

struct batch {
	char *data;
	uint64_t piece_size; /* a huge page */
	bool huge[RECHECK_BYTES / HUGE_PAGE];
};

static void collapse_piece(void *context, size_t piece)
{
	struct batch *batch = context;

	batch->huge[piece] =
		batch->huge[piece] && memfd_collapse_huge(batch->data + piece * batch->piece_size);
}

/*
 * A huge page lands on the NUMA node of the small page that seeded it. So this thread seeds, and
 * any thread may collapse, which clears the page and is the slow part.
 */
static int commit_batch(struct segment *segment, struct placer *placer, uint64_t start,
			uint64_t size, bool try_huge)
{
	struct batch batch = { segment->data + start, MAX(host_huge_page_size(), HUGE_PAGE) };
	size_t pieces = try_huge ? size / batch.piece_size : 0;
	int err = 0;

	for (size_t piece = 0; piece < pieces; piece++)
		batch.huge[piece] = memfd_seed_huge(segment->fd, start + piece * batch.piece_size);
	/* Workers started now would inherit the CPUs that first touch confines this thread to. */
	if (segment->identity.size >= THREADED_BYTES && !placer->by_first_touch)
		parallel_for(pieces, collapse_piece, &batch);
	else
		for (size_t piece = 0; piece < pieces; piece++)
			collapse_piece(&batch, piece);
	for (uint64_t done = 0; done < size && !err; done += HUGE_PAGE) {
		if (batch.huge[done / batch.piece_size]) {
			segment->record->segment.huge += HUGE_PAGE;
			continue;
		}
		placer_next_piece(placer, (start + done) / HUGE_PAGE);
		err = memfd_commit(segment->fd, start + done, batch.data + done, HUGE_PAGE);
	}
	return err;
}

static int commit(struct segment *segment, struct placer *placer)
{
	uint64_t size = segment->identity.size, step = MAX(RECHECK_BYTES, host_huge_page_size());
	bool try_huge = !placer_interleaves(placer);

	for (uint64_t start = 0; start < size; start += step) {
		uint64_t huge_before = segment->record->segment.huge;
		int err = host_check_headroom(size - start);

		if (!err)
			err = commit_batch(segment, placer, start, MIN(size - start, step),
					   try_huge);
		if (err)
			return err;
		try_huge = segment->record->segment.huge > huge_before;
	}
	return 0;
}

void host_release_pages(struct segment *segment, uint64_t offset, uint64_t size)
{
	uint64_t page = getpagesize(), start = round_up(offset, page);
	uint64_t end = (offset + size) / page * page;
	struct stat info;

	/* The program may have closed the descriptor, whose number is then another file's. */
	if (start < end && !fstat(segment->fd, &info) && info.st_ino == segment->identity.id &&
	    !fd_was_taken(segment->fd))
		fallocate(segment->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start,
			  (off_t)(end - start));
}

uint64_t host_resident_bytes(const struct segment *segment)
{
	struct stat info;

	return fstat(segment->fd, &info) ? segment->identity.size : (uint64_t)info.st_blocks * 512;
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
