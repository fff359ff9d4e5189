/*
 * The routes of raw host tensors. A small one travels inline, with the call's first phase. A large
 * one goes a piece at a time, so that what a rank has just written is still in a cache when its
 * peers read it.
 *
 * A reduction is a reduce-scatter and an all-gather. Each piece has one part for each rank, and
 * takes three rounds, with a phase between each two:
 *
 *     stage    a rank copies the peers' parts from its tensor into its slot
 *     sum      it adds up its own part, and copies the sum into its slot
 *     gather   it copies the peers' sums from their slots into its tensor
 *
 * One round does these for three successive pieces. If all the tensors lie in pools, the peers read
 * those and not the slots, which saves both copies. No rank writes another's tensor or slot.
 */
#include "codecs/cast/cast.h"
#include "ipc/group/group_private.h"
#include "shmbuf/base/threads.h"

#include <string.h>

/* A thread's share of a part. A phase and the start of a copy cost little beside this much. */
#define REDUCED_PART_BYTES (512 * KIB)

/* A broadcast's root copies one piece while the others read the one before, so pieces are short. */
#define COPIED_PART_BYTES (64 * KIB)

/* Less than this is not worth waking a thread for. */
#define LANE_BYTES (64 * KIB)

/* A sum of this much is still in the first-level cache when it is scaled. */
#define RUN_BYTES (16 * KIB)

/* Reduce `bytes` from `at` on, of one input for each rank. `out` may be one of them. */
static int sum_run(struct call *call, char *out, const char *const *inputs, size_t at, size_t bytes)
{
	const struct signature *signature = &call->signature;
	int size = call->group->size, divisor = signature->op == SHMBUF_MEAN ? size : 1;

	/* The commonest case skips accumulate's checks, and its temporary for a sum in place. */
	if (signature->dtype == SHMBUF_FLOAT32 && size <= GROUP_SIZE) {
		const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
		size_t count = bytes / sizeof(float);
		const char *runs[GROUP_SIZE];

		for (int rank = 0; rank < size; rank++)
			runs[rank] = inputs[rank] + at;
		kernels->sum(out + at, SHMBUF_FLOAT32, runs, size, count, PUT_STORE);
		if (divisor != 1 || signature->scale != 1)
			kernels->scale(SHMBUF_FLOAT32, out + at, count, divisor, signature->scale);
		return 0;
	}

	struct shmbuf_tensor views[SHMBUF_MAX_GROUP_SIZE + 1];
	int64_t count = bytes / shmbuf_dtype_size(signature->dtype);

	for (int i = 0; i <= size; i++)
		shmbuf_tensor_wrap(&views[i], (i < size ? (char *)inputs[i] : out) + at,
				   signature->dtype, 1, &count);
	return call_accumulate(call, &views[size], views, 0, 0);
}

/* Runs inside parallel_for(), like all floating-point work. Fails only for lack of memory. */
static int sum(struct call *call, char *out, const char *const *inputs, size_t bytes)
{
	int err = 0;

	for (size_t at = 0; at < bytes && !err; at += RUN_BYTES)
		err = sum_run(call, out, inputs, at, MIN(RUN_BYTES, bytes - at));
	return err;
}

/* ---- Inline ---- */

void inline_stage(struct call *call)
{
	const struct shmbuf_group *group = call->group;

	if (call->source && call->bytes)
		memcpy(inline_buffer(group, group->rank, group->phase + 1), call->source->data,
		       call->bytes);
}

/* A rank reads its own source, since its inline buffer has most likely moved to a peer's cache. */
static const char *inline_tensor_of(const struct call *call, int rank)
{
	const struct shmbuf_group *group = call->group;

	return rank == group->rank ? call->source->data : inline_buffer(group, rank, group->phase);
}

struct inline_sum {
	struct call *call;
	int err;
};

static void sum_inline_buffers(void *context, size_t only_task)
{
	struct inline_sum *task = context;
	struct call *call = task->call;
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];

	(void)only_task;
	for (int rank = 0; rank < call->group->size; rank++)
		inputs[rank] = inline_tensor_of(call, rank);
	task->err = sum(call, call->target->data, inputs, call->bytes);
}

int inline_reduce(struct call *call)
{
	struct inline_sum task = { call };

	if (call->target)
		parallel_for(1, sum_inline_buffers, &task);
	return task.err;
}

int inline_copy(struct call *call)
{
	for (int rank = 0; rank < call->group->size && call->target && call->bytes; rank++)
		if (call->senders & RANK_BIT(rank))
			memmove(call_destination(call, rank), inline_tensor_of(call, rank),
				call->bytes);
	return 0;
}

/* ---- In pieces ---- */

struct pipeline {
	struct call *call;
	uint64_t pieces, parts, part_bytes; /* `parts` in each piece */
	unsigned lanes;			    /* threads that share each part */
	unsigned rotation;		    /* rank r has the part r + rotation */

	/* Every rank's tensor, for what the peers read there. NULL for what goes through slots. */
	const struct shmbuf_tensor *inputs, *sums;

	uint64_t round;
	_Atomic bool failed;
};

/* One lane's bytes of one part of one piece. */
struct range {
	uint64_t in_tensor, in_slot, size;
};

static void plan(struct pipeline *line, uint64_t parts, uint64_t bytes_per_thread)
{
	const struct shmbuf_group *group = line->call->group;
	uint64_t bytes = line->call->bytes, longest = bytes_per_thread * group->cpus_per_rank;

	if (!line->sums)
		longest = MIN(longest, SLOT_BYTES / parts / SHMBUF_ALIGNMENT * SHMBUF_ALIGNMENT);
	line->parts = parts;
	line->pieces = div_round_up(bytes, longest * parts);
	line->part_bytes = round_up(div_round_up(bytes, line->pieces * parts), SHMBUF_ALIGNMENT);
	/* A rank takes no more than its share of the CPUs, since the others are at work too. */
	line->lanes = MIN(div_round_up(line->part_bytes, LANE_BYTES),
			  MIN(group->cpus_per_rank, shmbuf_get_num_threads()));
}

/* The part of `rank` in the piece that entered `age` rounds ago. Empty if there is no such piece.
 */
static struct range find_range(const struct pipeline *line, uint64_t age, int rank, size_t lane)
{
	uint64_t each = round_up(div_round_up(line->part_bytes, line->lanes), SHMBUF_ALIGNMENT);
	uint64_t start = MIN(lane * each, line->part_bytes), piece = line->round - age;
	uint64_t in_slot = (rank + line->rotation) % line->parts * line->part_bytes + start;
	uint64_t in_tensor = piece * line->parts * line->part_bytes + in_slot;

	if (piece >= line->pieces || in_tensor >= line->call->bytes)
		return (struct range){ 0 };
	each = MIN(each, line->part_bytes - start);
	return (struct range){ in_tensor, in_slot, MIN(each, line->call->bytes - in_tensor) };
}

static char *in_next_slot(const struct shmbuf_group *group, struct range range)
{
	return group->control->slots[(group->phase + 1) % 2] + range.in_slot;
}

static char *in_tensor(const struct shmbuf_tensor *tensor, struct range range)
{
	return (char *)tensor->data + range.in_tensor;
}

/* Where a peer has `range` in the current phase: in its tensor, or with NULL in its slot. */
static const char *at_peer(const struct shmbuf_group *group, const struct shmbuf_tensor *tensors,
			   int rank, struct range range)
{
	if (tensors)
		return in_tensor(&tensors[rank], range);
	return group->members[rank].control->slots[group->phase % 2] + range.in_slot;
}

static void sum_own_part(struct pipeline *line, size_t lane)
{
	struct call *call = line->call;
	const struct shmbuf_group *group = call->group;
	struct range range = find_range(line, 1, group->rank, lane);
	char *out = call->target ? in_tensor(call->target, range) : in_next_slot(group, range);
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];

	FOR_EACH_PEER(rank, group)
		inputs[rank] = at_peer(group, line->inputs, rank, range);
	inputs[group->rank] = in_tensor(call->source, range);
	if (sum(call, out, inputs, range.size))
		line->failed = true;
	if (call->signature.collective == COLLECTIVE_ALL_REDUCE && !line->sums)
		memcpy(in_next_slot(group, range), out, range.size);
}

static void reduce_round(void *context, size_t lane)
{
	struct pipeline *line = context;
	const struct call *call = line->call;
	const struct shmbuf_group *group = call->group;

	FOR_EACH_PEER(rank, group) {
		struct range summed = find_range(line, 2, rank, lane);
		struct range fresh = find_range(line, 0, rank, lane);

		if (call->target)
			memcpy(in_tensor(call->target, summed),
			       at_peer(group, line->sums, rank, summed), summed.size);
		if (!line->inputs)
			memcpy(in_next_slot(group, fresh), in_tensor(call->source, fresh),
			       fresh.size);
	}
	sum_own_part(line, lane);
}

/*
 * Run the rounds up to `last`, with a phase between each two. The last needs none after it for the
 * slots that it reads: their owners cannot reuse them before this rank posts its next phase.
 */
static int run_rounds(struct pipeline *line, uint64_t last, void (*round)(void *, size_t))
{
	for (;; line->round++) {
		parallel_for(line->lanes, round, line);
		if (line->failed)
			return fail_alloc();
		if (line->round == last)
			return 0;

		int err = call_advance(line->call);

		if (err)
			return err;
	}
}

int host_reduce(struct call *call)
{
	struct shmbuf_group *group = call->group;
	struct pipeline line = { call };
	int err;

	if (!(call->flags_of_any & FLAG_PRIVATE)) {
		/* This takes the place of round 0, which only stages. */
		err = call_exchange(call, call->source, false);
		if (err)
			return err;
		line.inputs = group->views;
		line.round = 1;
	}
	if (line.inputs && call->signature.collective == COLLECTIVE_ALL_REDUCE &&
	    !call->may_overflow) {
		line.sums = line.inputs;
		/*
		 * A rank that gathers a part caches both the peer's sum and its own copy. If the
		 * next call has the same tensors, those are two inputs of that part. So the parts
		 * move on by one rank at each call, and a rank sums one that it has just gathered.
		 */
		line.rotation = group->rotation++ % group->size;
	}
	plan(&line, group->size, REDUCED_PART_BYTES);
	err = run_rounds(&line, line.pieces + 1, reduce_round);
	if (err || !line.sums)
		return err;
	/* The caller may change its tensor only when the peers have gathered from it. */
	return call_advance(call);
}

static void copy_round(void *context, size_t lane)
{
	const struct pipeline *line = context;
	const struct call *call = line->call;
	const struct shmbuf_group *group = call->group;
	struct range fresh = find_range(line, 0, 0, lane), staged = find_range(line, 1, 0, lane);

	if (call->source)
		memcpy(in_next_slot(group, fresh), in_tensor(call->source, fresh), fresh.size);
	if (!call->target)
		return;
	if (call->source && call->source->data != call_destination(call, group->rank))
		memcpy(call_destination(call, group->rank) + fresh.in_tensor,
		       in_tensor(call->source, fresh), fresh.size);
	FOR_EACH_PEER(rank, group)
		if (call->senders & RANK_BIT(rank))
			memcpy(call_destination(call, rank) + staged.in_tensor,
			       at_peer(group, NULL, rank, staged), staged.size);
}

int host_copy(struct call *call)
{
	struct pipeline line = { call };

	/* Ranks that share a CPU pay a context switch for each phase, so they take fewer. */
	plan(&line, 1, call->group->oversubscribed ? REDUCED_PART_BYTES : COPIED_PART_BYTES);
	return run_rounds(&line, line.pieces, copy_round);
}
