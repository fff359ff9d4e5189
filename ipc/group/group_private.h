/* What the files of groups share. layout.h describes the protocol. */
#ifndef IPC_GROUP_PRIVATE_H
#define IPC_GROUP_PRIVATE_H

#include "codecs/residuals.h"
#include "ipc/common/segment_table.h"
#include "ipc/common/spin.h"
#include "ipc/group/layout.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/progress.h"
#include "shmbuf/memory/lender.h"

#include <poll.h>

#define RANK_BIT(rank) ((uint64_t)1 << (rank))

#define FOR_EACH_PEER(rank_, group)                                                                \
	for (int(rank_) = (group)->rank == 0; (rank_) < (group)->size;                             \
	     (rank_) += 1 + ((rank_) + 1 == (group)->rank))

struct member {
	const struct control_block *control; /* NULL until its hello has come */
	struct segment *control_segment;
	struct identity identity;
	struct export_table exports;
	struct import_table imports;
	uint16_t generation; /* as last read from its header */
	int socket;	     /* -1 until it is known */
	bool hello_sent, hung_up;
	struct progress_task socket_task;
	struct shmbuf_group *group; /* for that task */
};

/* Who may touch the members' sockets and tables. Joining counts as a call. */
enum group_user {
	USER_NONE,
	USER_CALL,
	USER_PROGRESS, /* never for long, so a call waits for it */
};

struct shmbuf_group {
	int rank, size;
	struct control_block *control;
	uint32_t phase; /* the last that this rank posted */
	uint32_t fork_stamp;
	_Atomic uint32_t user;	   /* enum group_user; a futex */
	const struct call *call;   /* in progress; NULL while joining */
	void *_Atomic last_caller; /* the thread pointer */
	_Atomic bool drops_due;	   /* the peers may know segments that are gone */
	uint16_t generation;	   /* for its next header */

	/* Every rank has the same values here, so that all take the same route. */
	bool oversubscribed; /* there are more ranks than CPUs */
	bool gpus_hidden;    /* a rank could not map another's GPU memory, so all use the host's */
	unsigned cpus_per_rank;
	unsigned rotation; /* see host_reduce() */

	struct spin_history spins;
	struct residuals residuals;
	struct shmbuf_buffer *control_buffer;
	struct shmbuf_tensor *views; /* two for each rank, for the call in progress */
	struct status_record *record;
	struct progress_task drop_task;
	struct lender lender;
	LIST_ENTRY(shmbuf_group) all;
	char name[SHMBUF_MAX_GROUP_NAME + 1];
	struct member members[];
};

/* One collective call of one rank. */
struct call {
	struct shmbuf_group *group;
	double timeout;
	struct signature signature;
	uint64_t bytes;	  /* of each rank's tensor */
	uint64_t senders; /* a bit for each rank that has a source */
	unsigned flags, flags_of_any, flags_of_all;
	bool in_progress; /* the peers count on this rank, so an error of its own ends the group */
	bool may_overflow;
	_Atomic bool overflowed;

	/* Contiguous, on `device`, and the same or apart. Either is NULL if this rank has none. */
	const struct shmbuf_tensor *source;
	struct shmbuf_tensor *target;
	int device;
	shmbuf_stream stream;

	struct shmbuf_buffer *held[8]; /* temporaries, until the call ends */
	size_t held_count;
	bool gpu_reads_peers;
};

/* A row of the table in collectives.c. */
extern const struct collective_info {
	const char *name;
	bool reduces, has_root;
	bool stacks; /* the result has a row for each rank */
} collectives[COLLECTIVE_END];

static inline uint64_t all_ranks(const struct shmbuf_group *group)
{
	return UINT64_MAX >> (64 - group->size);
}

/* A rank's header in the current phase, and this rank's in the next. */
static inline const struct phase_header *header_of(const struct shmbuf_group *group, int rank)
{
	return &group->members[rank].control->headers[group->phase % 2];
}

static inline struct phase_header *next_header(const struct shmbuf_group *group)
{
	return &group->control->headers[(group->phase + 1) % 2];
}

/*
 * What `rank` fills for that phase. Two ranks swap buffers at every other phase, so that each
 * writes the one that it has just read, and still has in its cache: a third of the time of a small
 * call. A buffer has one writer at a time all the same, and no tensor ever lies in it.
 */
static inline char *inline_buffer(const struct shmbuf_group *group, int rank, uint32_t phase)
{
	int owner = group->size == 2 ? rank ^ (int)(phase / 2 % 2) : rank;

	return (char *)group->members[owner].control->inline_buffers[phase % 2];
}

static inline void call_hold(struct call *call, const struct shmbuf_tensor *temporary)
{
	call->held[call->held_count++] = temporary->buffer;
}

/* Where the tensor of `sender` belongs in the target of a broadcast or a gather. */
static inline char *call_destination(const struct call *call, int sender)
{
	bool stacks = collectives[call->signature.collective].stacks;

	return (char *)call->target->data + (stacks ? sender * call->bytes : 0);
}

/* ---- group.c: lifetime and failure ---- */

int group_new(const char *name, int rank, int size, struct shmbuf_group **out);

/* "rank 2 (pid 345)" */
struct rank_text {
	char text[48];
};
struct rank_text format_rank(const struct shmbuf_group *group, int rank);

/* End the group for every rank, with the recorded sentence. Returns `err`. */
int group_fail(struct shmbuf_group *group, int err, int lost_rank);

/* End it because of this rank's own `err`, unless it has ended already. Keeps the sentence. */
void group_give_up(struct shmbuf_group *group, int err);

/* End it with the failure that `rank` has published, which may be this rank. */
int group_fail_as(struct shmbuf_group *group, int rank);

/* End it because `rank` broke the protocol. */
int group_reject(struct shmbuf_group *group, int rank, const char *what);

/* Fail if a peer has failed, closed or died, or if the group has been shut down. */
int group_check_members(struct shmbuf_group *group);

/* ---- blame.c ---- */

/* Show it on the status page, and count it among this process's groups. */
void group_register(struct shmbuf_group *group);
void group_unregister(struct shmbuf_group *group);

enum wait_cause {
	WAIT_FOR_PHASE,
	WAIT_FOR_SOCKETS, /* until the ranks connect, send a hello, or make room for a record */
	WAIT_FOR_FDS,	  /* until this user has fewer descriptors in flight */
};

/* Call before each sleep of a long wait, and the second function when it is over. */
void group_show_wait(struct shmbuf_group *group, enum wait_cause cause, uint64_t ranks);
void group_hide_wait(struct shmbuf_group *group);

static inline void group_end_wait(struct shmbuf_group *group)
{
	if (unlikely(group->record->rank.awaited))
		group_hide_wait(group);
}

/* End the group because the `late_ranks` did not come in time, and name those that are stuck. */
int group_time_out(struct shmbuf_group *group, double timeout, uint64_t late_ranks);

/* ---- upkeep.c ---- */

int group_start_upkeep(struct shmbuf_group *group);
void group_stop_upkeep(struct shmbuf_group *group);

/* Become USER_CALL once the progress thread has left. @return 0 or -EBUSY. */
int group_enter(struct shmbuf_group *group);

/* Pairs with the next thread's acquire, in group_enter() or try_enter(). */
static inline void group_leave(struct shmbuf_group *group)
{
	group->call = NULL;
	atomic_store_explicit(&group->user, USER_NONE, memory_order_release);
}

void group_announce_drops(struct shmbuf_group *group);
void member_sweep(struct member *member);

/* Tell the peers to forget the segments that are gone. Never waits: what fails is tried again. */
static inline void group_forget_dropped(struct shmbuf_group *group)
{
	if (unlikely(group->drops_due))
		group_announce_drops(group);
}

/* Unmap what the peers have dropped. No view of their tensors may be in use. */
static inline void group_sweep(struct shmbuf_group *group)
{
	FOR_EACH_PEER(rank, group)
		if (unlikely(group->members[rank].imports.needs_sweep))
			member_sweep(&group->members[rank]);
}

/* ---- sockets.c ---- */

/* Numbered apart from enum control_kind, so that a channel and a group refuse each other. */
enum record_kind {
	RECORD_HELLO = 64, /* with the control block's segment; `value` is its offset there */
	RECORD_PEER,	   /* from rank 0, with a socket to the rank `value` */
};

int group_send(struct shmbuf_group *group, int rank, struct control record, int fd, double timeout);
struct control group_hello(const struct shmbuf_group *group, int *fd);

/* Map the control block that a hello brought. Takes `fd`. */
int member_take_hello(struct member *member, const struct control *hello, int fd);
void member_finish(struct member *member);

/* Act on the records that a peer has sent, and notice if it has hung up. */
int group_read_socket(struct shmbuf_group *group, int rank);

/* Wait up to `ns` for a peer's socket or one of `more`, and read the peers' sockets. */
int group_read_sockets(struct shmbuf_group *group, const struct pollfd *more, size_t more_count,
		       int64_t ns);

/* The same, for a loop that waits: also fails if the group has ended or the wait is interrupted. */
int group_poll(struct shmbuf_group *group, const struct pollfd *more, size_t more_count,
	       int64_t ns);

int group_announce(struct shmbuf_group *group, const struct segment *segment, double timeout);

/* ---- phase.c ---- */

/*
 * Post the next phase, and wait until all have. Fails without posting if a peer has left the call,
 * since what this rank has read from that peer's tensor may then be anything.
 */
int group_advance(struct shmbuf_group *group, double timeout);

/* ---- call.c: what every collective does ---- */

int call_begin(struct call *call, struct shmbuf_group *group, enum collective collective,
	       double timeout);

/* The first phase. With `err`, tell the peers why this rank declines, and return it. */
int call_agree(struct call *call, int err);

/* group_advance(), after the work on the call's stream. */
int call_advance(struct call *call);

/* A phase in which every rank learns whether any has `*raised` the flag. */
int call_vote(struct call *call, enum rank_flag flag, bool *raised);

/*
 * shmbuf_accumulate() of one input for each rank, as the signature says. With a `count`, of a
 * range. An overflow is no error here: it sets `overflowed`, and the call goes on to its end.
 */
int call_accumulate(struct call *call, struct shmbuf_tensor *out,
		    const struct shmbuf_tensor *inputs, int64_t first, int64_t count);

int call_end(struct call *call, int err);

/* ---- host.c: raw host tensors, inline or in pieces ---- */

/* Before the ranks agree, this holds for one whose own tensor could travel inline. */
static inline bool call_is_inline(const struct call *call)
{
	return call->signature.codec == SHMBUF_CODEC_RAW && !(call->flags_of_any & FLAG_ON_GPU) &&
	       call->bytes * MAX(call->group->size - 1, 1) <= INLINE_BYTES;
}

void inline_stage(struct call *call);
int inline_reduce(struct call *call);
int inline_copy(struct call *call);

int host_reduce(struct call *call);
int host_copy(struct call *call);

/* ---- whole.c: tensors that the peers read where they lie ---- */

bool tensor_is_shareable(const struct shmbuf_tensor *tensor);

/*
 * A phase that shows `own` to the peers, or with `snapshot` a copy of it. `call->group->views` then
 * has the tensor of each sender, until the call ends.
 */
int call_exchange(struct call *call, const struct shmbuf_tensor *own, bool snapshot);

/* `encoded` is this rank's payload, or NULL. */
int whole_reduce(struct call *call, const struct shmbuf_tensor *encoded);
int whole_copy(struct call *call);

#endif
