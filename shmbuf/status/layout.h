/*
 * The status page: a memfd named STATUS_NAME in which a process describes what it holds, and which
 * shmbuf_status_read() reads through /proc/PID/fd. It is an array of records, the first of which is
 * the header. Only its process writes it.
 *
 * A record's `state` is set after the rest is filled in, and cleared first. Figures that change
 * afterwards are single words. So a process that is stopped or killed at any point leaves a
 * consistent page; a reader copies a record, and keeps it if `state` has not changed meanwhile.
 */
#ifndef SHMBUF_STATUS_LAYOUT_H
#define SHMBUF_STATUS_LAYOUT_H

#include <shmbuf/status.h>

#include <stdatomic.h>

#define STATUS_NAME "shmbuf-status"
#define SEGMENT_NAME "shmbuf-segment"
#define LINK_NAME "shmbuf-link"
#define QUEUE_NAME                                                                                 \
	"shmbuf-queue" /* has no owner; those who have it are found by its descriptor              \
			*/
#define RECORDS_NAME "shmbuf-records"		  /* found likewise; ":KEY:KIND:NAME" follows */
#define STATUS_MAGIC UINT64_C(0x5441545346554253) /* "SBUFSTAT" */
#define STATUS_VERSION 2
#define STATUS_RECORD_SIZE 256
#define STATUS_MAX_RECORDS (1 << 19)

enum status_kind {
	STATUS_UNUSED,
	STATUS_POOL,
	STATUS_SEGMENT,
	STATUS_BUFFER,
	STATUS_CHANNEL,
	STATUS_LINK,
	STATUS_RANK,
	STATUS_QUEUE_WAIT,
};

#define STATUS_KIND(state) ((state) & 0xff) /* the bits above count the record's uses */

enum status_copy {
	COPY_HOST_TO_HOST,
	COPY_HOST_TO_DEVICE,
	COPY_DEVICE_TO_HOST,
	COPY_DEVICE_TO_DEVICE,
	COPY_KINDS
};

struct status_header {
	uint64_t magic;
	uint32_t version;
	_Atomic uint32_t records;   /* none at or past this index has ever been used */
	_Atomic uint64_t untracked; /* objects that found the page full */
	_Atomic uint64_t copied[COPY_KINDS];
	uint32_t unrecorded; /* not 0 if it may map memory that only /proc/PID/maps shows */
};

struct status_pool {
	uint64_t budget;
	uint64_t cache_limit;
	uint64_t dropped; /* in segments that it has dropped, and that others still keep alive */
	int32_t device;
	char label[64];
};

struct status_segment {
	uint64_t id; /* the same in every process: the memfd's inode, or random for a GPU's */
	uint64_t size;
	uint64_t address;  /* in this process */
	uint64_t live;	   /* bytes in blocks: all that are out if owned, else those borrowed */
	uint64_t huge;	   /* bytes that the owner got on huge pages */
	uint64_t released; /* bytes of a retired one that the owner has given back to the kernel */
	uint32_t pool;	   /* the index of its pool's record; 0 if it is a peer's segment */
	int32_t fd;	   /* -1 if this process only maps it */
	int32_t device;
	int32_t placement; /* enum shmbuf_placement, as asked for */
	int32_t node;	   /* the node that this meant, or -1 */
	int32_t owner_pid; /* of a peer's segment; 0 if that is in another PID namespace */
	uint8_t retired;
	uint8_t pinned;
	uint8_t device_uuid[16];
};

enum status_role {
	ROLE_HELD = SHMBUF_ROLE_HELD,
	ROLE_LENT = SHMBUF_ROLE_LENT,
	ROLE_BORROWED = SHMBUF_ROLE_BORROWED,
};

struct status_buffer {
	uint32_t segment; /* the index of its segment's record */
	uint8_t role;
	uint8_t dtype; /* SHMBUF_NO_DTYPE for plain bytes */
	uint8_t rank;
	uint8_t codec;
	uint64_t offset;
	uint64_t size;	  /* of the payload; a block is this rounded up to SHMBUF_ALIGNMENT */
	int64_t since_ns; /* CLOCK_MONOTONIC */
	char name[80];	  /* cut to fit; empty until it is sent */
	int64_t shape[SHMBUF_MAX_RANK];
	uint64_t encoded_size; /* STATUS_VIEW unless the tensor is one C-order run from `offset` */
};

#define STATUS_VIEW UINT64_MAX

enum status_waiting {
	WAITING_NOT = SHMBUF_WAIT_NONE,
	WAITING_FOR_MESSAGE = SHMBUF_WAIT_MESSAGE,
	WAITING_FOR_ROOM = SHMBUF_WAIT_ROOM,
	WAITING_FOR_PEERS = SHMBUF_WAIT_PEERS,
};

struct status_channel {
	uint8_t listener;
	uint8_t mode;
	uint8_t waiting;  /* enum status_waiting, set while a call sleeps */
	int64_t since_ns; /* when that wait began */
	char name[200];
};

struct status_traffic {
	uint64_t messages;
	uint64_t bytes;		/* as they travel */
	uint64_t decoded_bytes; /* as they would be raw */
};

/* The queue towards a peer is this side's `sent.messages` less that side's `received.messages`. */
struct status_link {
	uint64_t id;	  /* the same on both sides: the link memfd's inode */
	uint32_t channel; /* the index of its channel's record */
	int32_t peer_pid;
	uint64_t peer;
	uint32_t depth;
	uint8_t ended;
	struct status_traffic sent;
	struct status_traffic received;
	uint64_t skipped; /* of `sent.messages`, those that a newer one replaced */
};

/* A process's place in a group. */
struct status_rank {
	uint64_t group; /* the same in every rank: the id of rank 0's control segment, once known */
	uint64_t calls; /* collective calls that it has begun */
	uint64_t awaited; /* while it sleeps, a bit for each rank that it waits for */
	int64_t since_ns; /* when that wait began */
	uint8_t rank, size;
	uint8_t failed;
	uint8_t lost_rank; /* if it has failed */
	char call[16];	   /* in which it last slept */
	char name[SHMBUF_MAX_GROUP_NAME + 1];
};

/* One call that sleeps on a queue. See status_queue_wait_begin(). */
struct status_queue_wait {
	uint64_t queue; /* its memfd's inode */
	int64_t since_ns;
	uint8_t waiting; /* enum shmbuf_wait */
};

struct status_record {
	_Atomic uint32_t state;
	uint32_t next_unused; /* the writer's free list */
	union {
		struct status_pool pool;
		struct status_segment segment;
		struct status_buffer buffer;
		struct status_channel channel;
		struct status_link link;
		struct status_rank rank;
		struct status_queue_wait queue_wait;
		char bytes[STATUS_RECORD_SIZE - 8];
	};
};

_Static_assert(sizeof(struct status_record) == STATUS_RECORD_SIZE, "records have a fixed size");
_Static_assert(sizeof(struct status_header) <= STATUS_RECORD_SIZE, "the header is record 0");

#endif
