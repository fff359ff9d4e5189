/* A small host tensor travels with a call's first step, and each rank reads all of them. */
#include "ipc/group/group_private.h"
#include "shmbuf/base/threads.h"

#include <string.h>

/*
 * Two ranks swap pouches at every other step, so that each writes the one that it has just read,
 * and still has in its cache.
 */
char *group_pouch(const struct shmbuf_group *group, int rank, uint32_t step)
{
	int owner = group->size == 2 ? rank ^ (int)(step / 2 % 2) : rank;

	return (char *)group->members[owner].board->pouches[step % 2];
}

bool call_is_small(const struct call *call)
{
	return call->terms.codec == SHMBUF_CODEC_RAW && !(call->traits_of_any & TRAIT_ON_GPU) &&
	       call->bytes <= POUCH_BYTES && call->bytes * (call->group->size - 1) <= POUCH_BYTES;
}

void stage_small(struct call *call)
{
	const struct shmbuf_group *group = call->group;

	if (call->source && call->bytes)
		memcpy(group_pouch(group, group->rank, group->step + 1), call->source->data,
		       call->bytes);
}

/* Its own pouch has most likely moved to a peer's cache, so a rank reads its source again. */
static const void *small_tensor_of(const struct call *call, int rank)
{
	const struct shmbuf_group *group = call->group;

	return rank == group->rank ? call->source->data : group_pouch(group, rank, group->step);
}

struct small_sum {
	const struct call *call;
	int err;
};

static void sum_pouches(void *context, size_t only_task)
{
	struct small_sum *sum = context;
	const struct call *call = sum->call;
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];

	(void)only_task;
	for (int rank = 0; rank < call->group->size; rank++)
		inputs[rank] = small_tensor_of(call, rank);
	sum->err = call_sum(call, call->target->data, inputs, call->bytes);
}

int reduce_small(struct call *call)
{
	struct small_sum sum = { call };

	if (call->target && call->bytes)
		parallel_for(1, sum_pouches, &sum);
	return sum.err;
}

void spread_small(struct call *call, uint64_t senders)
{
	for (int rank = 0; rank < call->group->size && call->target && call->bytes; rank++)
		if (senders & RANK_BIT(rank))
			memmove(spread_destination(call, rank), small_tensor_of(call, rank),
				call->bytes);
}
