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
#include <pthread.h>

#define RANK_BIT(rank) ((uint64_t)1 << (rank))

#define FOR_EACH_PEER(rank_, group)                                                                \
	for (int(rank_) = (group)->rank == 0; (rank_) < (group)->size;                             \
	     (rank_) += 1 + ((rank_) + 1 == (group)->rank))

TAILQ_HEAD(work_list, shmbuf_work);
TAILQ_HEAD(arrival_list, arrived_tensor);

/* A tensor that this rank has sent. */
struct sent_block {
	struct shmbuf_buffer *buffer; /* on loan, with no handle */
	TAILQ_ENTRY(sent_block) entry;
};

struct member {
	const struct control_block *control; /* NULL until its hello has come */
	struct segment *control_segment;
	struct identity identity;
	struct export_table exports;
	struct import_table imports;
	uint16_t generation; /* as last read from its header */
	int socket;	     /* -1 until it is known */
	bool hello_sent;
	_Atomic bool hung_up;
	struct progress_task socket_task;
	struct shmbuf_group *group; /* for that task */

	/* Sends and receives. */
	TAILQ_HEAD(, sent_block) sent_blocks; /* that it has not been seen to take, oldest first */
	uint64_t reclaimed, arrived;	      /* counts of envelopes to it, and from it */
	unsigned readers;		      /* threads that are copying from its segments */
};

/* Who may post phases, and unmap the peers' segments. Joining counts as a call. */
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

	/* Guards the members' sockets and tables, and the lists of work. It is recursive. */
	pthread_mutex_t lock;
	struct work_list queued;      /* collective work that has not begun */
	struct work_list receives;    /* that have no tensor yet, oldest first */
	struct arrival_list arrivals; /* that have no receive yet, oldest first */
	_Atomic unsigned unfinished;  /* collective work, queued or running */
	void *_Atomic runner;	      /* the thread pointer of the one that runs it, or NULL */
	_Atomic uint32_t has_thread;  /* a futex */
	_Atomic bool work_is_in_call;
	_Atomic bool thread_stops;
	_Atomic bool thread_serves; /* it sleeps on the doorbell, and not on `started` */
	struct eventcount started, finished;
	struct progress_task reclaim_task;
	bool reclaim_scheduled;

	struct spin_history spins, receive_spins;
	struct residuals residuals;
	struct shmbuf_buffer *control_buffer;
	struct shmbuf_tensor *views; /* two for each rank, for the call in progress */
	struct shmbuf_buffer **held; /* its temporaries */
	struct status_record *record;
	struct progress_task drop_task;
	struct lender lender;
	LIST_ENTRY(shmbuf_group) all;
	char name[SHMBUF_MAX_GROUP_NAME + 1];
	struct member members[];
};

/* Each part that a call sends or receives may need a temporary, and any other call a few. */
#define MOST_HELD(size) (2 * (size) + 8)

struct shmbuf_work {
	struct shmbuf_group *group;
	uint32_t fork_stamp;
	TAILQ_ENTRY(shmbuf_work) entry;
	_Atomic bool done; /* set after the next three */
	int result;
	struct shmbuf_lost_rank lost;
	char *sentence; /* of a failure; NULL if there was no memory for it */

	int (*run)(struct shmbuf_group *group, void *context); /* NULL for a receive */
	void *context;

	/* Of a receive. */
	struct shmbuf_tensor *out;
	int from;
	int64_t tag;
	shmbuf_stream stream;
	struct deadline deadline;
	bool is_posted; /* in `receives` */
};

/* The arguments of a public call on one tensor. */
struct request {
	enum collective collective;
	const struct shmbuf_tensor *tensor;
	struct shmbuf_tensor *out;
	int root;
	bool gets_no_result, only_root_sends;
	const struct shmbuf_reduce_options *options; /* of a reduction, where it is never NULL */
	shmbuf_stream stream;
};

/* Contiguous host memory that goes to one rank, or comes from it. */
struct span {
	char *data;
	uint64_t bytes;
};

/* One collective call of one rank. */
struct call {
	struct shmbuf_group *group;
	double timeout;
	struct signature signature;
	uint64_t bytes;	  /* of each rank's tensor, or of the longest part of any */
	uint64_t senders; /* a bit for each rank that has a source */
	unsigned flags, flags_of_any, flags_of_all;
	bool in_progress; /* the peers count on this rank, so an error of its own ends the group */
	bool may_overflow;
	bool needs_host; /* no GPU kernel does its reduction */
	_Atomic bool overflowed;

	/* Contiguous, on `device`, and the same or apart. Either is NULL if this rank has none. */
	const struct shmbuf_tensor *source;
	struct shmbuf_tensor *target;
	int device;
	shmbuf_stream stream;

	size_t held_count; /* of the group's `held` */
	bool gpu_reads_peers;
};

/* A row of the table in collectives.c. */
extern const struct collective_info {
	const char *name;
	bool reduces, has_root;
	bool stacks;	/* the result has a row for each rank */
	bool scatters;	/* a sender has a part for each rank */
	bool has_parts; /* its inline buffer starts with their sizes: see parts.c */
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
	call->group->held[call->held_count++] = temporary->buffer;
}

static inline void group_lock(struct shmbuf_group *group)
{
	pthread_mutex_lock(&group->lock);
}

static inline void group_unlock(struct shmbuf_group *group)
{
	pthread_mutex_unlock(&group->lock);
}

/* Numbers the peers of `rank` from 0. */
static inline int peer_index(int rank, int peer)
{
	return peer - (peer > rank);
}

/* Where the tensor of `sender` belongs in the target of a broadcast or a gather. */
static inline char *call_destination(const struct call *call, int sender)
{
	bool stacks = collectives[call->signature.collective].stacks;

	return (char *)call->target->data + (stacks ? sender * call->bytes : 0);
}

/* ---- group.c: lifetime and failure ---- */

int group_new(const char *name, int rank, int size, struct shmbuf_group **out);

/* Refuse a group that is inherited, closed or failed. */
int group_check_open(struct shmbuf_group *group);

void set_last_lost_rank(struct shmbuf_lost_rank lost);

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

/* End it if that peer has failed, closed or died. */
int group_check_member(struct shmbuf_group *group, int rank);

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

/* Tell the peers, and those of this thread's other groups, that it waits and is not hung. */
void group_stamp_wait(struct shmbuf_group *group);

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

/* Become USER_CALL, after the progress thread and any work that has been started. */
int group_enter(struct shmbuf_group *group);

/* Pairs with the next thread's acquire, in group_enter() or try_enter(). */
static inline void group_leave(struct shmbuf_group *group)
{
	group->call = NULL;
	atomic_store_explicit(&group->work_is_in_call, false, memory_order_relaxed);
	atomic_store_explicit(&group->user, USER_NONE, memory_order_release);
}

/* Have group_reclaim() called for as long as any block is out. Needs the lock. */
void group_schedule_reclaim(struct shmbuf_group *group);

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

/* A segment that the peer has announced. It stays until the next sweep. */
int group_find_import(struct shmbuf_group *group, int rank, uint32_t serial,
		      struct imported_segment **out);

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

/* Go on to another call without leaving the group. */
void call_restart(struct call *call, enum collective collective);

/* The first phase. With `err`, tell the peers why this rank declines, and return it. */
int call_agree(struct call *call, int err);

/* group_advance(), after the work on the call's stream. */
int call_advance(struct call *call);

/* A phase in which every rank learns whether any has `*raised` the flag. */
int call_vote(struct call *call, enum rank_flag flag, bool *raised);

int call_end(struct call *call, int err);

/* ---- collectives.c ---- */

/* shmbuf_tensor_check(), for a tensor that must be raw. */
int check_raw(const struct shmbuf_tensor *tensor);
int check_raw_output(const struct shmbuf_tensor *out);

int call_describe_root(struct call *call, int root);

/* All that lies between call_begin() and call_end(). */
int call_run(struct call *call, const struct request *request);

/* Copy contiguous host memory into `out`, or back, whatever its strides and device. */
int copy_from_host(struct shmbuf_tensor *out, const void *data, shmbuf_stream stream);
int copy_to_host(void *data, const struct shmbuf_tensor *tensor, shmbuf_stream stream);

/* ---- reduce.c ---- */

extern const struct shmbuf_reduce_options default_reduction;

/* "sum", or NULL if `op` is no reduction. */
const char *reduction_name(int op);

/* Check the options, but for the codec, against the signature's dtype, and put them there. */
int call_describe_reduction(struct call *call, const struct shmbuf_reduce_options *options);

/*
 * shmbuf_accumulate() of one input for each rank, as the signature says. With a `count`, of a
 * range. An overflow is no error here: it sets `overflowed`, and the call goes on to its end.
 */
int call_accumulate(struct call *call, struct shmbuf_tensor *out,
		    const struct shmbuf_tensor *inputs, int64_t first, int64_t count);

/*
 * Any reduction of host memory, inside parallel_for(). `out` may be one of the inputs. Fails only
 * for lack of memory.
 */
int call_reduce(struct call *call, char *out, const char *const *inputs, size_t bytes);

/* The same for a little, from outside parallel_for(). */
int call_reduce_small(struct call *call, char *out, const char *const *inputs, size_t bytes);

/* Fail on every rank if one has overflowed. The group goes on. */
int call_check_overflow(struct call *call);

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

/* Both arrays have a span for each rank. A reduction has one output, which each of `outs` is. */
int host_exchange(struct call *call, const struct span *parts, const struct span *outs);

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

/* ---- point_to_point.c ---- */

/* Finish the receives that can be finished, on this thread. */
void group_serve_receives(struct shmbuf_group *group);

/* Give the pool the blocks that their receivers have taken. Returns whether any is still out. */
bool group_reclaim(struct shmbuf_group *group);

/* Whether a tensor that the peer has sent is still to be received. */
bool member_has_tensors(const struct member *member);

/* On closing, when no thread uses the group. */
void group_finish_transfers(struct shmbuf_group *group);

/* ---- work.c ---- */

void eventcount_signal(struct eventcount *events);

/* Keep the result, with this thread's error text. The work may be freed at once. */
void work_finish(struct shmbuf_work *work, int result);

/* Wait for a receive, but do not report its result. @return 0, -ETIMEDOUT or -EINTR. */
int work_await_receive(struct shmbuf_work *work, double timeout);

/* With the lock held. */
int group_start_thread(struct shmbuf_group *group);

/* After work or a receive has been added. */
void group_wake_thread(struct shmbuf_group *group);

/* After a shutdown: wait until the thread has finished all the work, and ended. */
void group_stop_thread(struct shmbuf_group *group);

/* Wait until all collective work is done. @return 0 or -EINTR. */
int group_await_work(struct shmbuf_group *group);

#endif
