/*
 * The routes of encoded, GPU and pool tensors: each rank shows a whole tensor where it lies, and
 * the peers read it with shmbuf_accumulate() or shmbuf_tensor_copy().
 *
 * That needs no loan, as a channel's tensor does. The peers have finished reading when the call
 * succeeds, and after a failure they discard what they have read (see group_advance()).
 */
#include "codecs/accumulate/sum.h"
#include "ipc/group/group_private.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/tensor.h"

/* Up to this many bytes in all the inputs, splitting a sum saves less than its phases cost. */
#define UNSPLIT_BYTES MIB

bool tensor_is_shareable(const struct shmbuf_tensor *tensor)
{
	/* A mirror's view is not in its buffer's segment. */
	return shmbuf_buffer_pool(tensor->buffer) && tensor->device == tensor->buffer->device;
}

/* A rank without a GPU tensor is not made to start CUDA. */
static bool reads_gpu_memory(const struct call *call)
{
	return call->flags_of_all & FLAG_ON_GPU && !call->group->gpus_hidden;
}

/* Replace `exported` by a copy, unless the peers can read it as it is. */
static int make_visible(struct call *call, struct shmbuf_tensor *exported, bool snapshot)
{
	const struct shmbuf_tensor given = *exported;
	int device = reads_gpu_memory(call) ? given.device : SHMBUF_CPU;

	if (!snapshot && given.device == device && tensor_is_shareable(&given))
		return 0;

	int err = tensor_clone_to(exported, &given, device, call->stream);

	/* The GPU may be full, or unable to share memory. */
	if (err && device != SHMBUF_CPU)
		err = tensor_clone_to(exported, &given, SHMBUF_CPU, call->stream);
	if (!err)
		call_hold(call, exported);
	return err;
}

/* `exported` is NULL on a rank that sends nothing. */
static int post_location(struct call *call, struct shmbuf_tensor *exported, bool snapshot)
{
	struct location location = { .size = exported ? shmbuf_tensor_nbytes(exported) : 0,
				     .codec = exported ? exported->codec : SHMBUF_RAW };

	if (location.size) {
		int err = make_visible(call, exported, snapshot);

		if (!err)
			err = group_announce(call->group, exported->buffer->segment, call->timeout);
		if (err)
			return err;
		location.serial = exported->buffer->segment->serial;
		location.offset = (char *)exported->data - exported->buffer->segment->data;
	}
	next_header(call->group)->location = location;
	return call_advance(call);
}

static bool is_as_agreed(const struct call *call, const struct location *location,
			 const struct shmbuf_tensor *view)
{
	if (location->codec != SHMBUF_RAW)
		return call->signature.codec != SHMBUF_CODEC_RAW &&
		       location->codec < SHMBUF_CODEC_END;
	return location->size == shmbuf_tensor_count(view) * shmbuf_dtype_size(view->dtype);
}

/*
 * A view of another GPU's memory passes for this rank's own, so that all the work runs here. Sets
 * `*cannot_map`, and leaves the view unusable, if this rank's GPU cannot reach it directly.
 */
static int map_location(struct call *call, int rank, struct shmbuf_tensor *view, bool *cannot_map)
{
	struct shmbuf_group *group = call->group;
	struct location location =
		((const volatile struct phase_header *)header_of(group, rank))->location;
	struct imported_segment *import;

	if (!is_as_agreed(call, &location, view))
		return group_reject(group, rank, "it showed another tensor than was agreed");
	view->codec = location.codec;
	view->encoded_size = location.codec == SHMBUF_RAW ? 0 : location.size;
	if (!location.size)
		return 0;

	int err = group_find_import(group, rank, location.serial, &import);

	if (err)
		return err;
	if (!imported_segment_holds(import, location.offset, location.size) ||
	    (import->identity.on_gpu && !reads_gpu_memory(call)))
		return group_reject(group, rank, "it showed a tensor that is not where it may be");
	err = imported_segment_map_for(import, call->device);
	if (err) {
		*cannot_map = true;
		return import->identity.on_gpu ? 0 : err;
	}
	view->data = import->segment->data + location.offset;
	view->device = import->identity.on_gpu ? call->device : SHMBUF_CPU;
	return 0;
}

/* Point `views`, whose dtypes and shapes are set, at the senders' tensors. */
static int exchange(struct call *call, const struct shmbuf_tensor *own, bool snapshot,
		    struct shmbuf_tensor *views)
{
	struct shmbuf_group *group = call->group;
	bool cannot_map = false;

	if (own)
		views[group->rank] = *own;
	if (group->size == 1)
		return 0;

	int err = post_location(call, own ? &views[group->rank] : NULL, snapshot);

	FOR_EACH_PEER(rank, group)
		if (!err && call->senders & RANK_BIT(rank))
			err = map_location(call, rank, &views[rank], &cannot_map);
	if (!err && reads_gpu_memory(call))
		err = call_vote(call, FLAG_CANNOT_MAP, &cannot_map);
	if (err)
		return err;
	if (cannot_map) {
		group->gpus_hidden = true;
		return exchange(call, own, snapshot, views);
	}
	call->gpu_reads_peers = call->device != SHMBUF_CPU;
	return 0;
}

int call_exchange(struct call *call, const struct shmbuf_tensor *own, bool snapshot)
{
	struct shmbuf_tensor *views = call->group->views;

	for (int rank = 0; rank < call->group->size; rank++)
		tensor_describe(&views[rank], call->signature.dtype, call->signature.rank,
				call->signature.shape);
	return exchange(call, own, snapshot, views);
}

/* Describe the elements that `rank` adds up as a vector with no memory, and return the first. */
static int64_t describe_share(const struct call *call, int rank, struct shmbuf_tensor *share)
{
	int64_t count = shmbuf_tensor_count(call->source);
	int64_t each = round_up(div_round_up(count, call->group->size), SHMBUF_RANGE_ALIGNMENT);
	int64_t first = MIN(rank * each, count);

	tensor_describe(share, call->signature.dtype, 1, &(int64_t){ MIN(each, count - first) });
	return first;
}

static int sum_own_share(struct call *call, struct shmbuf_tensor *share)
{
	int64_t first = describe_share(call, call->group->rank, share);
	uint64_t bytes = shmbuf_tensor_nbytes(share);

	if (!bytes)
		return 0;

	int err = tensor_attach(share, NULL, call->device, bytes);

	if (err && call->device != SHMBUF_CPU) {
		describe_share(call, call->group->rank, share);
		err = tensor_attach(share, NULL, SHMBUF_CPU, bytes);
	}
	if (err)
		return err;
	call_hold(call, share);
	return call_accumulate(call, share, call->group->views, first, share->shape[0]);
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

/* A reduce-scatter into temporaries, and an all-gather from them. */
static int reduce_by_shares(struct call *call)
{
	struct shmbuf_group *group = call->group;
	size_t size = shmbuf_dtype_size(call->signature.dtype);
	struct shmbuf_tensor own, *shares = group->views + group->size;
	int64_t firsts[SHMBUF_MAX_GROUP_SIZE];
	int err = sum_own_share(call, &own);

	if (err)
		return err;
	for (int rank = 0; rank < group->size; rank++)
		firsts[rank] = describe_share(call, rank, &shares[rank]);
	err = exchange(call, &own, false, shares);
	/* Each starts with its own, so that they do not all read from one GPU at once. */
	for (int i = 0; i < group->size && !err && call->target; i++) {
		int rank = (group->rank + i) % group->size;

		err = copy_into_target(call, (char *)call->target->data + firsts[rank] * size,
				       &shares[rank]);
	}
	return err;
}

/*
 * Gathering the shares moves a whole raw tensor, which can be more than all the payloads. zstd and
 * gzip decode only as a whole, so with them a share costs as much as the sum.
 */
static bool is_worth_splitting(const struct call *call, uint64_t input_bytes)
{
	return call->group->size > 1 && input_bytes > MAX(UNSPLIT_BYTES, call->bytes) &&
	       call->signature.codec != SHMBUF_CODEC_ZSTD &&
	       call->signature.codec != SHMBUF_CODEC_GZIP;
}

int whole_reduce(struct call *call, const struct shmbuf_tensor *encoded)
{
	struct shmbuf_group *group = call->group;
	uint64_t input_bytes = 0;

	/* A rank that adds everything itself writes its tensor while the others still read. */
	bool snapshot = !encoded && !is_worth_splitting(call, group->size * call->bytes);
	int err = call_exchange(call, encoded ? encoded : call->source, snapshot);

	if (err)
		return err;
	for (int rank = 0; rank < group->size; rank++)
		input_bytes += shmbuf_tensor_nbytes(&group->views[rank]);
	if (is_worth_splitting(call, input_bytes))
		err = reduce_by_shares(call);
	else if (call->target)
		err = call_accumulate(call, call->target, group->views, 0, 0);
	return err ? err : call_advance(call);
}

int whole_copy(struct call *call)
{
	struct shmbuf_group *group = call->group;
	int err = call_exchange(call, call->source, false);

	for (int i = 0; i < group->size && !err && call->target; i++) {
		int rank = (group->rank + i) % group->size;
		const struct shmbuf_tensor *from = i ? &group->views[rank] : call->source;

		if (!(call->senders & RANK_BIT(rank)))
			continue;
		/* Only this rank's own tensor can be in its place already. */
		if (i || call_destination(call, rank) != from->data)
			err = copy_into_target(call, call_destination(call, rank), from);
	}
	return err ? err : call_advance(call);
}
