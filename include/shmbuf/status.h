/*
 * What processes hold, as `shmbuf ls` shows it. It is read through /proc, so a process need not
 * answer, may be stopped, and is not disturbed. The caller needs the right to trace it.
 *
 * A snapshot is not atomic: each object is as it was at some moment of the call. Times are of
 * CLOCK_MONOTONIC, and devices and descriptors are numbered as in the process that is described.
 */
#ifndef SHMBUF_STATUS_H
#define SHMBUF_STATUS_H

#include <shmbuf/channel.h>
#include <shmbuf/cuda.h>
#include <shmbuf/group.h>

struct shmbuf_status_pool {
	uint32_t index; /* unique among the process's pools and channels */
	int device;
	uint64_t budget, cache_limit;
	char label[64];
	uint64_t dropped; /* bytes of segments that it has dropped, and that others keep alive */
	uint64_t reserved[3];
};

struct shmbuf_status_segment {
	const struct shmbuf_status_pool *pool; /* NULL if it is a peer's segment */
	uint64_t id;			       /* the same in every process */
	uint64_t size;
	uint64_t live; /* bytes in blocks: all that are in use if it is owned, else the borrowed */
	uint64_t held; /* of those, the bytes that the owner itself has handles to */
	uint64_t huge; /* bytes that the owner got on huge pages */
	int fd;	       /* -1 if the process only maps it */
	int device;
	enum shmbuf_placement placement; /* as asked for */
	int node;			 /* the NUMA node that this meant, or -1 */
	pid_t owner_pid;		 /* of a peer's; 0 if that is in another PID namespace */
	bool retired, pinned;
	uint8_t device_uuid[16];
	uint64_t released; /* bytes of `size` that the owner has given back to the kernel */
	uint64_t reserved[3];
};

enum shmbuf_buffer_role {
	SHMBUF_ROLE_HELD = 0,	  /* allocated by the process, which has a handle */
	SHMBUF_ROLE_LENT = 1,	  /* allocated by it; only peers or queued GPU work have it */
	SHMBUF_ROLE_BORROWED = 2, /* a peer's */
};

struct shmbuf_status_buffer {
	const struct shmbuf_status_segment *segment;
	uint64_t offset, size;
	int64_t since_ns;
	enum shmbuf_buffer_role role;
	bool is_view;		     /* the tensor is not one run in C order from `offset` */
	char name[80];		     /* as it was last sent, cut to fit; else empty */
	struct shmbuf_tensor tensor; /* has no data; plain bytes are uint8 */
	uint32_t record, generation; /* the library's */
	uint64_t reserved[4];
};

enum shmbuf_wait {
	SHMBUF_WAIT_NONE = 0,
	SHMBUF_WAIT_MESSAGE = 1,
	SHMBUF_WAIT_ROOM = 2,
	SHMBUF_WAIT_PEERS = 3,
};

struct shmbuf_status_channel {
	uint32_t index;
	enum shmbuf_mode mode; /* of a listener */
	enum shmbuf_wait waiting;
	int64_t since_ns; /* when that wait began */
	bool listener;
	char name[SHMBUF_MAX_CHANNEL_NAME + 1];
	uint64_t reserved[4];
};

/** One end of a channel's connection to one peer. Decoded bytes are what raw tensors would take. */
struct shmbuf_status_link {
	const struct shmbuf_status_channel *channel;
	uint64_t id;	/* the same at both ends */
	pid_t peer_pid; /* 0 if it is in another PID namespace */
	uint32_t depth;
	bool ended;
	uint64_t sent, sent_bytes, sent_decoded_bytes;
	uint64_t received, received_bytes, received_decoded_bytes;
	uint64_t skipped; /* of the messages sent, those that a newer one replaced */
	uint64_t reserved[4];
};

/** A process's place in a group, from the start of its join. */
struct shmbuf_status_rank {
	uint64_t group; /* the same in every rank; 0 until rank 0 has answered its join */
	int rank, size;
	uint64_t calls;	  /* collective calls that it has begun */
	uint64_t awaited; /* while it sleeps, a bit for each rank that it waits for; else 0 */
	int64_t since_ns; /* when that wait began */
	char call[16];	  /* that it sleeps in, as "all_reduce" or "join" */
	int lost_rank;	  /* -1 unless the group has failed */
	char name[SHMBUF_MAX_GROUP_NAME + 1];
	uint64_t reserved[4];
};

/** A call that sleeps on a queue. The queues that a process has are among its files. */
struct shmbuf_status_queue_wait {
	uint64_t queue;		  /* the `id` of that file */
	enum shmbuf_wait waiting; /* for a message to get, or for room to put one */
	int64_t since_ns;
	uint64_t reserved[4];
};

/** Later releases add kinds: skip those that you do not know. */
enum shmbuf_shared_kind {
	SHMBUF_SHARED_SEGMENT = 0, /* inherited through a fork, or `removed` */
	SHMBUF_SHARED_QUEUE = 1,
	SHMBUF_SHARED_ENTRY = 2,   /* of the named store */
	SHMBUF_SHARED_DATASET = 3, /* Python's SharedList, or the cache of a CachedDataset */
};

/** Other shared memory that the process maps or has open. One file may be listed several times. */
struct shmbuf_status_file {
	enum shmbuf_shared_kind kind;
	int fd;	       /* -1 for a mapping */
	uint64_t id;   /* its inode */
	uint64_t size; /* in memory if it is open, else up to the end of the mapping */
	char *path;    /* of an entry; a dataset's "list:NAME" or "cache:NAME"; else NULL */
	/*
	 * An entry that has been removed or replaced; or a segment that counts in the `dropped` of
	 * one of the process's pools, and which the process only watches through `fd`.
	 */
	bool removed;
	uint64_t reserved[4];
};

#define SHMBUF_STATUS_LIST(type)                                                                   \
	struct {                                                                                   \
		type *items;                                                                       \
		size_t count;                                                                      \
	}

struct shmbuf_status {
	pid_t pid;
	bool stopped;
	char name[64];
	SHMBUF_STATUS_LIST(struct shmbuf_status_pool) pools;
	SHMBUF_STATUS_LIST(struct shmbuf_status_segment) segments;
	SHMBUF_STATUS_LIST(struct shmbuf_status_buffer) buffers;
	SHMBUF_STATUS_LIST(struct shmbuf_status_channel) channels;
	SHMBUF_STATUS_LIST(struct shmbuf_status_link) links;
	SHMBUF_STATUS_LIST(struct shmbuf_status_file) files;
	struct shmbuf_copy_counters copied;
	uint64_t queued_fds; /* unread in its sockets, where they keep memory alive unseen */
	uint64_t untracked;  /* objects that are missing, since the process has too many */
	void *storage;	     /* the library's */
	SHMBUF_STATUS_LIST(struct shmbuf_status_rank) ranks;
	SHMBUF_STATUS_LIST(struct shmbuf_status_queue_wait) queue_waits;
	uid_t user; /* effective */
	uint64_t reserved[3];
};

enum shmbuf_status_flags {
	SHMBUF_STATUS_BUFFERS = 1 << 0, /* list the buffers too, which are usually most objects */
};

/**
 * Take a snapshot of one process, which may be the caller.
 * @param out  Set only on success. Release with shmbuf_status_release().
 * @return 0, -ESRCH, -ENODATA if it holds nothing of shmbuf's, -EACCES, or -EPROTO if it runs a
 *         version whose status this one cannot read.
 */
SHMBUF_API int shmbuf_status_read(pid_t pid, unsigned flags, struct shmbuf_status *out);
SHMBUF_API void shmbuf_status_release(struct shmbuf_status *status);

struct shmbuf_survey {
	SHMBUF_STATUS_LIST(struct shmbuf_status) processes; /* by pid */
	size_t denied, other_versions; /* processes that gave -EACCES, and -EPROTO */
	int64_t time_ns;
	uint64_t reserved[4];
};

/** Take a snapshot of every process that uses shmbuf. `out` is set only on success. */
SHMBUF_API int shmbuf_survey_take(unsigned flags, struct shmbuf_survey *out);
SHMBUF_API void shmbuf_survey_release(struct shmbuf_survey *survey);

/**
 * Open a host segment or a file of the process for reading, by its `fd` and `id`.
 * @return a descriptor for the caller to close, or -ESTALE if the process has none for it now.
 */
SHMBUF_API int shmbuf_status_open(const struct shmbuf_status *status, int fd, uint64_t id);

/** Whether the process has had the buffer ever since the snapshot, so that no one has reused it. */
SHMBUF_API bool shmbuf_status_still_has(const struct shmbuf_status *status,
					const struct shmbuf_status_buffer *buffer);

enum shmbuf_memory_limit {
	SHMBUF_LIMIT_CGROUP_MAX = 1 << 0,  /* memory.max */
	SHMBUF_LIMIT_CGROUP_HIGH = 1 << 1, /* memory.high */
	SHMBUF_LIMIT_NODES = 1 << 2,  /* cpuset.mems, or a policy that binds to some NUMA nodes */
	SHMBUF_LIMIT_COMMIT = 1 << 3, /* vm.overcommit_memory=2 */
};

/** What this machine allows the calling process. */
struct shmbuf_host_info {
	uint64_t memory, available_memory; /* under the machine's and every cgroup's limits */
	bool limited_by_cgroup;		   /* `available_memory` is a cgroup's */
	int io_uring_error;		   /* 0 if waits can use io_uring, else an errno */
	int huge_page_error;		   /* the same for huge pages in pools */
	uint64_t huge_page_size;
	uint32_t cpu_quota;	/* in thousandths of a CPU; 0 if there is none */
	uint32_t memory_limits; /* each enum shmbuf_memory_limit that is set */
	uint32_t
		tightest_limit; /* the one that sets `available_memory`; 0 for the machine's size */
	/*
	 * 0 if the kernel tells this user's processes from others; EOVERFLOW if a user namespace
	 * shows them alike; ENOTSUP if it names no peer. Socket files then take the place of names.
	 */
	int peer_identity_error;
	uint64_t reserved[1];
};

/** Finds out by trying: it sets up a ring, and commits one huge page. */
SHMBUF_API struct shmbuf_host_info shmbuf_probe_host(void);

#endif
