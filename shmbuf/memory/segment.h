/* A segment is one shareable allocation: a sealed memfd, or GPU memory exported as an fd. */
#ifndef SHMBUF_MEMORY_SEGMENT_H
#define SHMBUF_MEMORY_SEGMENT_H

#include "shmbuf/status/status.h"

#include <sys/queue.h>

/* What travels beside a segment's fd. */
struct segment_identity {
	uint64_t id;
	uint64_t size;
	uint8_t on_gpu;
	uint8_t device_uuid[16];
	uint8_t padding[7];
};

/* Work for the cleanup thread (fence.h). `run` may call CUDA, and returns false to be run again. */
struct cleanup {
	bool (*run)(struct cleanup *cleanup);
	struct cleanup *next;
};

struct segment {
	char *data;
	struct segment_identity identity;
	int fd;		 /* from fd_own(); -1 once a borrower has closed it to save descriptors */
	int device;	 /* as this process numbers it */
	uint32_t serial; /* unique among the segments that this process ever had */
	uint32_t status_index;	     /* of `record` */
	_Atomic bool pinned;	     /* registered with CUDA in this process */
	_Atomic bool pinned_by_peer; /* of this process's own: a borrower has said so */
	uint64_t live;		     /* bytes in blocks that are out; guarded by its pool or link */
	uint64_t lent_only; /* those of them, in a pool, to which this process has no handle */
	void *gpu_state;    /* cudadrv's */
	struct status_record *record;
	LIST_ENTRY(segment) all;
	struct cleanup cleanup;
};

/* The hooks that a kind of memory fills in. */
struct memory_kind {
	/* Bytes that could be allocated now, and that there are in all. */
	int (*headroom)(int device, uint64_t *available, uint64_t *total);

	/*
	 * Make committed memory of at least `identity.size` bytes on `device`, and set `data`,
	 * `fd`, the true `identity.size`, and `identity.id`; for a GPU also `identity.device_uuid`.
	 * A failure leaves nothing behind, and is -ENOMEM if a smaller segment might fit.
	 */
	int (*create)(struct segment *segment, const struct shmbuf_pool_options *options);

	/* Check and map a peer's `fd` and `identity`, and set `data` and `device`. */
	int (*import)(struct segment *segment);

	/* Unmap. The caller closes `fd`. Never called in a forked child. */
	void (*destroy)(struct segment *segment);
};

/* @return 0, or -ENOMEM if the machine or the cgroup cannot spare `size` more bytes. */
int host_check_headroom(uint64_t size);

/*
 * Give the whole pages in a range of this process's own host segment back to the kernel, whoever
 * maps them. They must never be used again, as a GPU that has them pinned would not see new ones.
 */
void host_release_pages(struct segment *segment, uint64_t offset, uint64_t size);

/* The bytes that the kernel has for it, not counting those that only a pin keeps. */
uint64_t host_resident_bytes(const struct segment *segment);

/*
 * A descriptor through which segment_is_in_use() can tell, after the segment has been destroyed
 * here, whether any process or socket still has it. -1 if there can be none.
 */
int segment_open_probe(const struct segment *segment);
bool segment_is_in_use(int probe, uint64_t id);

extern const struct memory_kind host_memory;
const struct memory_kind *memory_kind_of(int device);

int segment_create(const struct shmbuf_pool_options *options, uint64_t size, uint32_t pool_index,
		   struct segment **out);

/* Takes `fd`, which must come from fd_own(), on success only. */
int segment_import(int fd, const struct segment_identity *identity, struct segment **out);

/* The same, but GPU memory is mapped for `device` alone, unless that is SHMBUF_CPU. */
int segment_import_for(int fd, const struct segment_identity *identity, int device,
		       struct segment **out);

/* Calls no CUDA: one that CUDA knows goes to the cleanup thread. */
void segment_destroy(struct segment *segment);

/* Whether this process has any. Needs fork_block(). */
bool segments_exist(void);

/* Whether the segment with this serial still takes part in sharing. */
bool segment_exists(uint32_t serial);

static inline void segment_add_live(struct segment *segment, int64_t bytes)
{
	segment->live += bytes;
	segment->record->segment.live = segment->live;
}

static inline bool segment_gpu_visible(const struct segment *segment)
{
	return segment->device != SHMBUF_CPU ||
	       atomic_load_explicit(&segment->pinned, memory_order_relaxed);
}

#endif
