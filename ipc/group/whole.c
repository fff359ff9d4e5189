/* Collectives in which each rank shows a whole tensor, and the library's own calls read it. */
#include "codecs/accumulate/sum.h"
#include "ipc/group/group_private.h"
#include "shmbuf/tensor/tensor.h"

/* Up to this many bytes in all the inputs, splitting a sum saves less than its steps cost. */
#define UNSPLIT_BYTES MIB

/* The elements that `rank` adds up, as a tensor of one axis with no memory. */
static struct shmbuf_tensor describe_share(const struct call *call, int rank, int64_t *first)
{
	int64_t count = shmbuf_tensor_count(call->source);
	int64_t each = round_up(div_round_up(count, call->group->size), SHMBUF_RANGE_ALIGNMENT);
	struct shmbuf_tensor share;

	*first = MIN(rank * each, count);
	tensor_describe(&share, call->terms.dtype, 1, &(int64_t){ MIN(each, count - *first) });
	return share;
}

static int sum_own_share(struct call *call, const struct shmbuf_tensor *inputs,
			 struct shmbuf_tensor *share)
{
	struct shmbuf_accumulate_options options = call_reduction(call);

	*share = describe_share(call, call->group->rank, &options.first);
	if (!(options.count = share->shape[0]))
		return 0;

	int err = tensor_attach(share, NULL, call->device, shmbuf_tensor_nbytes(share));

	if (err && call->device != SHMBUF_CPU) {
		*share = describe_share(call, call->group->rank, &options.first);
		err = tensor_attach(share, NULL, SHMBUF_CPU, shmbuf_tensor_nbytes(share));
	}
	if (err)
		return err;
	call_hold(call, share);
	return shmbuf_accumulate(share, inputs, call->group->size, &options);
}

static int copy_into_target(const struct call *call, char *to, const struct shmbuf_tensor *from)
{
	struct shmbuf_tensor place = *call->target;

	place.data = to;
	place.rank = from->rank;
	memcpy(place.shape, from->shape, sizeof(place.shape));
	memcpy(place.strides, from->strides, sizeof(place.strides));
	return shmbuf_tensor_copy(&place, from, call->stream);
}

static int reduce_split(struct call *call, const struct shmbuf_tensor *inputs)
{
	struct shmbuf_group *group = call->group;
	size_t size = shmbuf_dtype_size(call->terms.dtype);
	struct shmbuf_tensor own, *shares = call_views(call, 1);
	int64_t firsts[SHMBUF_MAX_GROUP_SIZE];
	int err = sum_own_share(call, inputs, &own);

	for (int rank = 0; rank < group->size; rank++)
		shares[rank] = describe_share(call, rank, &firsts[rank]);
	if (!err)
		err = call_exchange(call, &own, false, all_ranks(group), shares);
	/* Each starts with its own, so that they do not all read from one GPU at once. */
	for (int i = 0; i < group->size && !err && call->target; i++) {
		int rank = (group->rank + i) % group->size;

		err = copy_into_target(call, (char *)call->target->data + firsts[rank] * size,
				       &shares[rank]);
	}
	return err;
}

/* Gathering the shares moves a whole raw tensor, which can be more than all the payloads. */
static bool is_worth_splitting(const struct call *call, uint64_t input_bytes)
{
	return call->group->size > 1 && input_bytes > MAX(UNSPLIT_BYTES, call->bytes);
}

/* These decode only as a whole, so a share costs as much as the sum. */
static bool has_no_ranges(const struct call *call)
{
	return call->terms.codec == SHMBUF_CODEC_ZSTD || call->terms.codec == SHMBUF_CODEC_GZIP;
}

int reduce_whole(struct call *call, const struct shmbuf_tensor *encoded)
{
	struct shmbuf_group *group = call->group;
	struct shmbuf_tensor *inputs = call_views(call, 0);
	struct shmbuf_accumulate_options options = call_reduction(call);
	uint64_t input_bytes = 0;

	/* A rank that adds everything itself writes its tensor while the others still read. */
	bool snapshot = !encoded && !is_worth_splitting(call, group->size * call->bytes);
	int err = call_exchange(call, encoded ? encoded : call->source, snapshot, all_ranks(group),
				inputs);

	if (err)
		return err;
	for (int rank = 0; rank < group->size; rank++)
		input_bytes += shmbuf_tensor_nbytes(&inputs[rank]);
	if (is_worth_splitting(call, input_bytes) && !has_no_ranges(call))
		err = reduce_split(call, inputs);
	else if (call->target)
		err = shmbuf_accumulate(call->target, inputs, group->size, &options);
	return err ? err : call_step(call);
}

char *spread_destination(const struct call *call, int sender)
{
	bool stacks = call->terms.collective == COLLECTIVE_ALL_GATHER;

	return (char *)call->target->data + (stacks ? sender * call->bytes : 0);
}

int spread_whole(struct call *call, uint64_t senders)
{
	struct shmbuf_group *group = call->group;
	struct shmbuf_tensor *views = call_views(call, 0);
	int err = call_exchange(call, call->source, false, senders, views);

	for (int i = 0; i < group->size && !err && call->target; i++) {
		int rank = (group->rank + i) % group->size;
		const struct shmbuf_tensor *from = i ? &views[rank] : call->source;

		if (senders & RANK_BIT(rank) && spread_destination(call, rank) != from->data)
			err = copy_into_target(call, spread_destination(call, rank), from);
	}
	return err ? err : call_step(call);
}
