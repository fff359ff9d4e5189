/* What the files of groups share. board.h describes the protocol. */
#ifndef IPC_GROUP_PRIVATE_H
#define IPC_GROUP_PRIVATE_H

#include "ipc/common/control.h"
#include "ipc/group/board.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"

#include <shmbuf/codec.h>

#include <poll.h>

#define RANK_BIT(rank) ((uint64_t)1 << (rank))

#define FOR_EACH_PEER(rank_, group)                                                                \
	for (int(rank_) = (group)->rank == 0; (rank_) < (group)->size;                             \
	     (rank_) += 1 + ((rank_) + 1 == (group)->rank))

/* A segment that a peer has sent. One on a GPU is mapped only when it is needed. */
struct import {
	uint32_t serial;
	bool forgotten;
	int fd;
	struct segment_identity identity;
	struct segment *segment;
	struct import *next;
};

struct member {
	const struct board *board; /* NULL until it has said hello */
	struct segment *board_segment;
	struct identity identity;
	struct import *imports;
	uint16_t farewells;
	int socket; /* -1 before it is known, and after it has hung up */
	bool greeted, gone;
};

struct shmbuf_group {
	int rank, size;
	struct board *board;
	uint32_t step;
	uint32_t fork_stamp;
	_Atomic bool busy;

	bool crowded; /* there are more ranks than CPUs */
	unsigned cpus_per_rank;
	int64_t spin_ns;
	unsigned spins;

	uint32_t *announced; /* serials of the segments that the peers know */
	size_t announced_count;
	uint32_t drops_seen;
	uint16_t farewells;
	bool has_forgotten;
	bool gpus_hidden; /* a rank could not map another's GPU memory, so all go through the host
			   */

	void *residuals;
	struct shmbuf_buffer *board_block;
	struct shmbuf_tensor *views; /* two for each rank, for the call in progress */
	char name[SHMBUF_MAX_GROUP_NAME + 1];
	struct member members[];
};

/* One collective call of one rank. */
struct call {
	struct shmbuf_group *group;
	double timeout;
	struct terms terms;
	uint64_t bytes; /* of each rank's tensor */
	unsigned traits;
	unsigned traits_of_any, traits_of_all;
	bool agreed;

	/* Contiguous, on `device`, and the same or apart. Either is NULL if this rank has none. */
	const struct shmbuf_tensor *source;
	struct shmbuf_tensor *target;
	int device;
	shmbuf_stream stream;

	struct shmbuf_buffer *held[8]; /* until the call ends */
	size_t held_count;
	bool gpu_reads_peers;
};

static inline uint64_t all_ranks(const struct shmbuf_group *group)
{
	return UINT64_MAX >> (64 - group->size);
}

/* A rank takes no more than its share of the CPUs, since the others are at work too. */
static inline unsigned group_threads(const struct shmbuf_group *group)
{
	return MIN(group->cpus_per_rank, shmbuf_get_num_threads());
}

/* A rank's note and slot of the step that was taken last, and this rank's of the next. */
static inline const struct note *note_of(const struct shmbuf_group *group, int rank)
{
	return &group->members[rank].board->notes[group->step % 2];
}

static inline char *slot_of(const struct shmbuf_group *group, int rank)
{
	return (char *)group->members[rank].board->slots[group->step % 2];
}

static inline struct note *next_note(const struct shmbuf_group *group)
{
	return &group->board->notes[(group->step + 1) % 2];
}

static inline char *next_slot(const struct shmbuf_group *group)
{
	return group->board->slots[(group->step + 1) % 2];
}

static inline void call_hold(struct call *call, const struct shmbuf_tensor *made)
{
	call->held[call->held_count++] = made->buffer;
}

/* ---- Life and failure: group.c ---- */

int group_new(const char *name, int rank, int size, struct shmbuf_group **out);

/* End the group for everyone, with the recorded sentence. Returns `err`. */
int group_fail(struct shmbuf_group *group, int err, int lost_rank);

/* End it because of this rank's own `err`, unless it has ended already. Keeps the sentence. */
void group_give_up(struct shmbuf_group *group, int err);

/* Fail as the board of `rank` says, which may be this one. */
int group_fail_as(struct shmbuf_group *group, int rank);

/* Fail if a peer has failed or gone, or the group has been shut down. */
int group_check_members(struct shmbuf_group *group);

int group_time_out(struct shmbuf_group *group, double timeout, uint64_t late_ranks);
int group_refuse_closed(const struct shmbuf_group *group);
int group_reject(struct shmbuf_group *group, int rank, const char *what);

/* ---- Sockets: records.c ---- */

/* Numbered apart from a link's, so that a channel and a group refuse each other. */
enum record_kind {
	RECORD_HELLO = 64, /* with a board's segment; `value` is its offset there */
	RECORD_MATE,	   /* from rank 0, with a socket to the rank `value` */
	RECORD_SEGMENT,	   /* with its fd; `value` is its serial */
	RECORD_FORGET,
};

int group_send(struct shmbuf_group *group, int rank, struct control record, int fd, double timeout);
struct control group_hello(const struct shmbuf_group *group, int *fd);

/* Map the board that a hello brought. Takes `fd`. */
int member_take_hello(struct member *member, const struct control *hello, int fd);
void member_finish(struct member *member);

/* Act on the records that a peer has sent, and note if it has hung up. */
int group_read_socket(struct shmbuf_group *group, int rank);

/* Wait up to `ns` for news on a peer's socket or on `more`, and read the peers' sockets. */
int group_read_sockets(struct shmbuf_group *group, const struct pollfd *more, size_t more_count,
		       int64_t ns);

int group_announce(struct shmbuf_group *group, const struct segment *segment, double timeout);
int group_announce_drops(struct shmbuf_group *group, double timeout);

/* The segment stays until group_drop_forgotten(). */
int group_find_import(struct shmbuf_group *group, int rank, uint32_t serial, struct import **out);
void group_drop_forgotten(struct shmbuf_group *group);

/* ---- Waiting: step.c ---- */

/*
 * Post the next step, and wait until all have. A rank posts only if no peer had left the call when
 * it finished with their memory.
 */
int group_step(struct shmbuf_group *group, double timeout);

/* ---- A call's frame: call.c ---- */

int call_begin(struct call *call, struct shmbuf_group *group, enum collective collective,
	       double timeout);

/* The first step. With `err`, tell the peers why this rank declines, and return it. */
int call_agree(struct call *call, int err);

/* A step that this rank's GPU has reached too. */
int call_step(struct call *call);
int call_end(struct call *call, int err);

/* ---- Reading peers' tensors where they lie: exchange.c ---- */

bool tensor_is_lendable(const struct shmbuf_tensor *tensor);

/*
 * Show `own`, or with `snapshot` a copy, to the peers, and point `views` at what the ranks in
 * `senders` show. The caller has set the views' dtypes and shapes. They last as long as the call.
 */
int call_exchange(struct call *call, const struct shmbuf_tensor *own, bool snapshot,
		  uint64_t senders, struct shmbuf_tensor *views);

/* The views for the first or second exchange of a call, each of the agreed dtype and shape. */
struct shmbuf_tensor *call_views(struct call *call, int which);

/* ---- Adding: sum.c ---- */

struct shmbuf_accumulate_options call_reduction(const struct call *call);

/* How much to give call_sum() at a time, so that reading, adding and passing on overlap. */
size_t call_run_bytes(const struct call *call);

/* Inside parallel_for(): reduce a run of host memory from each rank. `out` may be one of them. */
int call_sum(const struct call *call, void *out, const char *const *inputs, size_t bytes);

/* ---- Raw host tensors: small.c, in_place.c and pieces.c ---- */

/* What `rank` fills for the first step of a call. */
char *group_pouch(const struct shmbuf_group *group, int rank, uint32_t step);

bool call_is_small(const struct call *call);
void stage_small(struct call *call);
int reduce_small(struct call *call);
void spread_small(struct call *call, uint64_t senders);

int reduce_in_place(struct call *call);
int reduce_in_pieces(struct call *call);
int spread_in_pieces(struct call *call, uint64_t senders);

/* ---- Encoded, GPU and pool tensors, whole: whole.c ---- */

/* `encoded` may be NULL. */
int reduce_whole(struct call *call, const struct shmbuf_tensor *encoded);
int spread_whole(struct call *call, uint64_t senders);

/* Where in the target the tensor of `sender` belongs. */
char *spread_destination(const struct call *call, int sender);

/* ---- What lossy codecs have not sent yet: residuals.c ---- */

/*
 * Check or make the residual for a call's source, and point `out` at it and at the codec's state.
 */
int call_find_residual(struct call *call, const struct shmbuf_reduce_options *options,
		       struct shmbuf_encode_options *out);
void group_free_residuals(struct shmbuf_group *group);

#endif
