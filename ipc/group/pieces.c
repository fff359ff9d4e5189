/*
 * Collectives on host tensors that peers cannot read, through the slots. They go a piece at a time,
 * so that what one rank has just touched is still in a cache when another reads it.
 *
 * A piece of a reduction has a part for each rank. A rank stages the others' parts in its slot, and
 * after a step each of them writes its sum over what it read there. After one more step the slot is
 * its owner's again. That moves each line between caches half as often as two one-way slots would.
 */
#include "codecs/codec.h"
#include "ipc/group/group_private.h"
#include "shmbuf/base/threads.h"

#include <string.h>

#define PART_BYTES (64 * KIB)

struct pipeline {
	const struct call *call;
	uint64_t senders;
	uint64_t part_bytes, parts_per_piece, pieces;
	unsigned lanes; /* threads that share each part */
	uint64_t round;
	_Atomic bool failed;
};

/* Some bytes of every part, from `start` on. */
struct span {
	uint64_t start, size;
};

/* Those bytes of one part of one piece. */
struct run {
	uint64_t in_tensor, in_slot, size;
};

/* Ranks that share a CPU pay a context switch for each step, so they take few and long ones. */
static struct pipeline plan(const struct call *call, uint64_t parts_per_piece)
{
	const struct shmbuf_group *group = call->group;
	uint64_t for_one_thread =
		group->crowded ? CODEC_CHUNK * shmbuf_dtype_size(call->terms.dtype) : PART_BYTES;
	uint64_t longest = MIN(for_one_thread * group->cpus_per_rank, SLOT_BYTES / parts_per_piece);
	struct pipeline line = { call, .parts_per_piece = parts_per_piece };

	longest -= longest % SHMBUF_ALIGNMENT;
	line.pieces = div_round_up(call->bytes, longest * parts_per_piece);
	line.part_bytes = round_up(div_round_up(call->bytes, line.pieces * parts_per_piece),
				   SHMBUF_ALIGNMENT);
	line.lanes = MIN(div_round_up(line.part_bytes, PART_BYTES), group_threads(group));
	return line;
}

static struct span span_of_lane(const struct pipeline *line, size_t lane)
{
	uint64_t each = round_up(div_round_up(line->part_bytes, line->lanes), SHMBUF_ALIGNMENT);
	uint64_t start = MIN(lane * each, line->part_bytes);

	return (struct span){ start, MIN(each, line->part_bytes - start) };
}

/* Empty for a piece before the first, whose number has wrapped around, or after the last. */
static struct run find_run(const struct pipeline *line, uint64_t piece, int part, struct span span)
{
	uint64_t in_slot = part * line->part_bytes + span.start;
	uint64_t in_tensor = piece * line->parts_per_piece * line->part_bytes + in_slot;

	if (piece >= line->pieces || in_tensor >= line->call->bytes)
		return (struct run){ 0 };
	return (struct run){ in_tensor, in_slot, MIN(span.size, line->call->bytes - in_tensor) };
}

static void refill_slot(const struct pipeline *line, struct span span)
{
	const struct call *call = line->call;
	char *slot = next_slot(call->group);

	FOR_EACH_PEER(rank, call->group) {
		struct run summed = find_run(line, line->round - 2, rank, span);
		struct run fresh = find_run(line, line->round, rank, span);

		if (call->target)
			memcpy((char *)call->target->data + summed.in_tensor, slot + summed.in_slot,
			       summed.size);
		memcpy(slot + fresh.in_slot, (char *)call->source->data + fresh.in_tensor,
		       fresh.size);
	}
}

static void sum_own_part(struct pipeline *line, struct span span)
{
	const struct call *call = line->call;
	const struct shmbuf_group *group = call->group;
	struct run run = find_run(line, line->round - 1, group->rank, span);
	char *out = call->target ? (char *)call->target->data + run.in_tensor
				 : slot_of(group, call->terms.root) + run.in_slot;
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];

	if (!run.size)
		return;
	FOR_EACH_PEER(rank, group)
		inputs[rank] = slot_of(group, rank) + run.in_slot;
	inputs[group->rank] = (const char *)call->source->data + run.in_tensor;
	if (call_sum(call, out, inputs, run.size))
		line->failed = true;
	if (call->terms.collective == COLLECTIVE_ALL_REDUCE)
		FOR_EACH_PEER(rank, group)
			memcpy(slot_of(group, rank) + run.in_slot, out, run.size);
}

static void reduce_round(void *context, size_t lane)
{
	struct pipeline *line = context;
	struct span whole = span_of_lane(line, lane);
	size_t run_bytes = call_run_bytes(line->call);

	for (uint64_t at = 0; at < whole.size; at += run_bytes) {
		struct span span = { whole.start + at, MIN(run_bytes, whole.size - at) };

		refill_slot(line, span);
		sum_own_part(line, span);
	}
}

/* What the last round reads from the slots stays there without another step. */
static int run_rounds(struct pipeline *line, uint64_t steps, void (*round)(void *, size_t))
{
	int err = 0;

	for (line->round = 0; line->round <= steps && !err; line->round++) {
		parallel_for(line->lanes, round, line);
		if (line->failed)
			err = fail_alloc();
		else if (line->round < steps)
			err = group_step(line->call->group, line->call->timeout);
	}
	return err;
}

int reduce_in_pieces(struct call *call)
{
	struct pipeline line = plan(call, call->group->size);

	return run_rounds(&line, line.pieces + 1, reduce_round);
}

static void spread_round(void *context, size_t lane)
{
	const struct pipeline *line = context;
	const struct call *call = line->call;
	const struct shmbuf_group *group = call->group;
	struct run run = find_run(line, line->round, 0, span_of_lane(line, lane));

	if (call->source) {
		const char *from = (const char *)call->source->data + run.in_tensor;
		char *own_place = call->target ? spread_destination(call, group->rank) : NULL;

		memcpy(next_slot(group) + run.in_slot, from, run.size);
		if (own_place && own_place != call->source->data)
			memcpy(own_place + run.in_tensor, from, run.size);
	}
	run = find_run(line, line->round - 1, 0, span_of_lane(line, lane));
	FOR_EACH_PEER(rank, group)
		if (call->target && line->senders & RANK_BIT(rank))
			memcpy(spread_destination(call, rank) + run.in_tensor,
			       slot_of(group, rank) + run.in_slot, run.size);
}

int spread_in_pieces(struct call *call, uint64_t senders)
{
	struct pipeline line = plan(call, 1);

	line.senders = senders;
	return run_rounds(&line, line.pieces, spread_round);
}
