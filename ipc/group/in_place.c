/*
 * All-reduce of host tensors that all lie in pools. Each rank adds up its share of the elements,
 * and writes the sums back into every tensor while those lines are still in its cache.
 */
#include "ipc/group/group_private.h"
#include "ipc/group/guarded_copy.h"
#include "shmbuf/base/threads.h"

/* Makes up for the cost of starting a guarded copy. */
#define SHORTEST_RUN_BYTES (2 * KIB)

/* Less than this is not worth waking a thread for. */
#define LANE_BYTES (256 * KIB)

/*
 * A peer that is on a CPU ends a run in microseconds. One that takes this long has been taken off.
 */
#define WRITER_GRACE_NS (200 * NS_PER_MS)

struct sharing {
	const struct call *call;
	const struct shmbuf_tensor *tensors;
	uint64_t first, end, lane_bytes;
	_Atomic bool failed;
};

/* Returns false once a peer has left the call. */
static bool write_back(const struct sharing *sharing, uint64_t at, const char *sums, size_t size)
{
	const struct shmbuf_group *group = sharing->call->group;

	FOR_EACH_PEER(rank, group)
		if (!guarded_copy((char *)sharing->tensors[rank].data + at, sums, size,
				  &group->members[rank].board->failed))
			return false;
	return true;
}

static void reduce_lane(void *context, size_t lane)
{
	struct sharing *sharing = context;
	const struct shmbuf_group *group = sharing->call->group;
	uint64_t at = sharing->first + lane * sharing->lane_bytes;
	uint64_t end = MIN(at + sharing->lane_bytes, sharing->end);
	size_t run_bytes = MAX(call_run_bytes(sharing->call), SHORTEST_RUN_BYTES);
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];

	for (; at < end; at += run_bytes) {
		char *own = (char *)sharing->tensors[group->rank].data + at;
		size_t size = MIN(run_bytes, end - at);

		for (int rank = 0; rank < group->size; rank++)
			inputs[rank] = (const char *)sharing->tensors[rank].data + at;
		if (call_sum(sharing->call, own, inputs, size))
			sharing->failed = true;
		if (sharing->failed || !write_back(sharing, at, own, size))
			return;
	}
}

static int reduce_share(struct call *call, const struct shmbuf_tensor *tensors)
{
	struct shmbuf_group *group = call->group;
	uint64_t each = round_up(div_round_up(call->bytes, group->size), SHMBUF_ALIGNMENT);
	uint64_t lanes = MIN(div_round_up(each, LANE_BYTES), group_threads(group));
	struct sharing sharing = { .call = call,
				   .tensors = tensors,
				   .first = group->rank * each,
				   .end = MIN((group->rank + 1) * each, call->bytes),
				   .lane_bytes =
					   round_up(div_round_up(each, lanes), SHMBUF_ALIGNMENT) };

	/* Pairs with wait_for_writers(): either that sees this, or the copies see the failure. */
	atomic_store(&group->board->writes_peers, true);
	parallel_for(lanes, reduce_lane, &sharing);
	atomic_store_explicit(&group->board->writes_peers, false, memory_order_release);
	return sharing.failed ? fail_alloc() : 0;
}

/* This rank's board says that it has failed, so no new run starts, and a stopped one never ends. */
static void wait_for_writers(const struct shmbuf_group *group)
{
	int64_t end = now_ns() + WRITER_GRACE_NS;

	FOR_EACH_PEER(rank, group) {
		const struct member *member = &group->members[rank];
		struct pollfd hang_up = { member->socket };

		while (member->board->writes_peers && !member->gone && now_ns() < end &&
		       poll(&hang_up, 1, 1) <= 0)
			;
	}
}

int reduce_in_place(struct call *call)
{
	struct shmbuf_group *group = call->group;
	struct shmbuf_tensor *tensors = call_views(call, 0);
	int err = call_exchange(call, call->source, false, all_ranks(group), tensors);

	if (err || (err = reduce_share(call, tensors)) || (err = call_step(call))) {
		group_give_up(group, err);
		wait_for_writers(group);
	}
	return err;
}
