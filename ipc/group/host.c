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
 * those and not the slots, which saves both copies. No rank writes another's tensor.
 *
 * The other collectives take two rounds for a piece: a rank stages what it sends, and its peers
 * then copy it or add it up.
 */
#include "ipc/group/group_private.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/tensor/block.h"

#include <string.h>

/* A thread's share of a part. A phase and the start of a copy cost little beside this much. */
#define PART_BYTES (128 * KIB)

/* Where nothing is staged in the cache, or each phase costs a context switch. */
#define LONG_PART_BYTES (512 * KIB)

/* Less than this is not worth waking a thread for. */
#define LANE_BYTES (64 * KIB)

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

int inline_reduce(struct call *call)
{
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];

	if (!call->target)
		return 0;
	for (int rank = 0; rank < call->group->size; rank++)
		inputs[rank] = inline_tensor_of(call, rank);
	return call_reduce_small(call, call->target->data, inputs, call->bytes);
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

	/* Of host_exchange(). */
	const struct span *sends, *outs;
	bool streams;

	uint64_t round;
	_Atomic bool failed;
};

/* One lane's bytes of one part of one piece. */
struct range {
	uint64_t in_tensor, in_slot, size;
};

/* A slot has to hold `slot_parts` parts. */
static void plan(struct pipeline *line, uint64_t parts, uint64_t slot_parts)
{
	const struct shmbuf_group *group = line->call->group;
	uint64_t per_thread = line->inputs || group->oversubscribed ? LONG_PART_BYTES : PART_BYTES;
	uint64_t bytes = line->call->bytes, longest = per_thread * group->cpus_per_rank;

	if (!line->sums)
		longest =
			MIN(longest, SLOT_BYTES / slot_parts / SHMBUF_ALIGNMENT * SHMBUF_ALIGNMENT);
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

/*
 * What `rank` fills for that phase. Two ranks trade slots at every phase, so that each overwrites
 * the lines that it has just read, and need not win them back from the other's cache. That saves a
 * quarter of the time. So a round reads each place of a slot before it writes that place.
 */
static char *slot_of(const struct shmbuf_group *group, int rank, uint32_t phase)
{
	if (group->size == 2)
		return (char *)group->members[(rank + phase) % 2].control->slots[0];
	return (char *)group->members[rank].control->slots[phase % 2];
}

static char *in_next_slot(const struct shmbuf_group *group, struct range range)
{
	return slot_of(group, group->rank, group->phase + 1) + range.in_slot;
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
	return slot_of(group, rank, group->phase) + range.in_slot;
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
	if (call_reduce(call, out, inputs, range.size))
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
	plan(&line, group->size, group->size);
	err = run_rounds(&line, line.pieces + 1, reduce_round);
	if (err || !line.sums)
		return err;
	/* The caller may change its tensor only when the peers have gathered from it. */
	return call_advance(call);
}

/* What is left of `range` in a span that may be shorter than the longest. */
static struct span clip(struct span span, struct range range)
{
	if (range.in_tensor >= span.bytes)
		return (struct span){ 0 };
	return (struct span){ span.data + range.in_tensor,
			      MIN(range.size, span.bytes - range.in_tensor) };
}

/* Where in its slot `from` stages `range` of what it sends `to`. */
static struct range staged_for(const struct pipeline *line, int from, int to, struct range range)
{
	if (collectives[line->call->signature.collective].scatters)
		range.in_slot += peer_index(from, to) * line->part_bytes;
	return range;
}

static void stage_parts(const struct pipeline *line, struct range fresh)
{
	const struct shmbuf_group *group = line->call->group;

	FOR_EACH_PEER(rank, group) {
		struct span part = clip(line->sends[rank], fresh);

		if (!part.bytes)
			continue;
		memcpy(in_next_slot(group, staged_for(line, group->rank, rank, fresh)), part.data,
		       part.bytes);
		if (!collectives[line->call->signature.collective].scatters)
			return;
	}
}

static void copy_out(const struct pipeline *line, struct span to, const char *from)
{
	if (!to.bytes || to.data == from)
		return;
	if (line->streams)
		ISA_SELECT(block_kernels)->stream(to.data, from, to.bytes);
	else
		memcpy(to.data, from, to.bytes);
}

static void take_parts(struct pipeline *line, struct range staged)
{
	const struct shmbuf_group *group = line->call->group;
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];
	int self = group->rank;

	FOR_EACH_PEER(rank, group)
		inputs[rank] = at_peer(group, NULL, rank, staged_for(line, rank, self, staged));
	if (!collectives[line->call->signature.collective].reduces) {
		FOR_EACH_PEER(rank, group)
			copy_out(line, clip(line->outs[rank], staged), inputs[rank]);
		return;
	}

	struct span out = clip(line->outs[self], staged);

	inputs[self] = clip(line->sends[self], staged).data;
	if (call_reduce(line->call, out.data, inputs, out.bytes))
		line->failed = true;
}

/* Each piece is staged before its place is written, so an output may start where a part does. */
static void exchange_round(void *context, size_t lane)
{
	struct pipeline *line = context;
	struct range fresh = find_range(line, 0, 0, lane);
	int self = line->call->group->rank;

	take_parts(line, find_range(line, 1, 0, lane));
	stage_parts(line, fresh);
	if (!collectives[line->call->signature.collective].reduces)
		copy_out(line, clip(line->outs[self], fresh), clip(line->sends[self], fresh).data);
	if (line->streams)
		ISA_SELECT(block_kernels)->stream_end();
}

int host_exchange(struct call *call, const struct span *parts, const struct span *outs)
{
	struct pipeline line = { call, .sends = parts, .outs = outs };
	int size = call->group->size;
	uint64_t written = 0;

	for (int rank = 0; rank < size; rank++)
		written += outs[rank].bytes;
	line.streams = written >= SMALLEST_STREAMED;
	plan(&line, 1, collectives[call->signature.collective].scatters ? MAX(size - 1, 1) : 1);
	return run_rounds(&line, line.pieces, exchange_round);
}

int host_copy(struct call *call)
{
	struct span parts[SHMBUF_MAX_GROUP_SIZE], outs[SHMBUF_MAX_GROUP_SIZE];

	for (int rank = 0; rank < call->group->size; rank++) {
		bool arrives = call->target && call->senders & RANK_BIT(rank);

		parts[rank].data = call->source ? call->source->data : NULL;
		parts[rank].bytes = call->source ? call->bytes : 0;
		outs[rank].data = arrives ? call_destination(call, rank) : NULL;
		outs[rank].bytes = arrives ? call->bytes : 0;
	}
	return host_exchange(call, parts, outs);
}
