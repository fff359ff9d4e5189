/*
 * Showing a pool tensor to the peers. That is no loan: they have finished with it when the call
 * succeeds, and after a failure they write nothing more, and throw away what they read.
 */
#include "codecs/accumulate/sum.h"
#include "ipc/group/group_private.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/tensor.h"

bool tensor_is_lendable(const struct shmbuf_tensor *tensor)
{
	/* A mirror's view is not in its buffer's segment. */
	return shmbuf_buffer_pool(tensor->buffer) && tensor->device == tensor->buffer->device &&
	       (tensor->codec != SHMBUF_RAW ||
		(uintptr_t)tensor->data % shmbuf_dtype_size(tensor->dtype) == 0);
}

struct shmbuf_tensor *call_views(struct call *call, int which)
{
	struct shmbuf_tensor *views = call->group->views + which * call->group->size;

	for (int rank = 0; rank < call->group->size; rank++)
		tensor_describe(&views[rank], call->terms.dtype, call->terms.rank,
				call->terms.shape);
	return views;
}

/* A rank without a GPU tensor is not made to start CUDA. */
static bool meets_on_gpus(const struct call *call)
{
	return call->traits_of_all & TRAIT_ON_GPU && !call->group->gpus_hidden;
}

/* Replace `shown` by a copy, unless the peers can read it as it is. */
static int make_visible(struct call *call, struct shmbuf_tensor *shown, bool snapshot)
{
	const struct shmbuf_tensor given = *shown;
	int device = meets_on_gpus(call) ? given.device : SHMBUF_CPU;

	if (!snapshot && given.device == device && tensor_is_lendable(&given))
		return 0;

	int err = tensor_clone_to(shown, &given, device, call->stream);

	/* The GPU may be full, or unable to share memory. */
	if (err && device != SHMBUF_CPU)
		err = tensor_clone_to(shown, &given, SHMBUF_CPU, call->stream);
	if (!err)
		call_hold(call, shown);
	return err;
}

static int post_offer(struct call *call, struct shmbuf_tensor *shown, bool snapshot)
{
	struct offer offer = { .size = shown ? shmbuf_tensor_nbytes(shown) : 0 };

	if (offer.size) {
		int err = make_visible(call, shown, snapshot);

		if (err ||
		    (err = group_announce(call->group, shown->buffer->segment, call->timeout)))
			return err;
		offer.serial = shown->buffer->segment->serial;
		offer.offset = (char *)shown->data - shown->buffer->segment->data;
	}
	offer.codec = shown ? shown->codec : SHMBUF_RAW;
	next_note(call->group)->offer = offer;
	return call_step(call);
}

static bool offer_fits(const struct call *call, const struct offer *offer,
		       const struct shmbuf_tensor *view)
{
	size_t size = shmbuf_dtype_size(view->dtype);

	if (offer->codec != SHMBUF_RAW)
		return call->terms.codec != SHMBUF_CODEC_RAW && offer->codec < SHMBUF_CODEC_END;
	return offer->size == shmbuf_tensor_count(view) * size && offer->offset % size == 0;
}

/* Sets `*blind`, and leaves the view unusable, if the tensor is on a GPU that is out of reach. */
static int take_offer(struct call *call, int rank, struct shmbuf_tensor *view, bool *blind)
{
	struct shmbuf_group *group = call->group;
	struct offer offer = *(const volatile struct offer *)&note_of(group, rank)->offer;
	struct import *import;

	if (!offer_fits(call, &offer, view))
		return group_reject(group, rank, "it showed another tensor than was agreed");
	view->codec = offer.codec;
	view->encoded_size = offer.codec == SHMBUF_RAW ? 0 : offer.size;
	if (!offer.size)
		return 0;

	int err = group_find_import(group, rank, offer.serial, &import);

	if (err)
		return err;
	if (offer.offset > import->identity.size ||
	    offer.size > import->identity.size - offer.offset ||
	    (import->identity.on_gpu && !meets_on_gpus(call)))
		return group_reject(group, rank, "it showed a tensor that is not where it may be");
	if (!import->segment)
		segment_import(import->fd, &import->identity, &import->segment);
	if (!import->segment) {
		*blind = true;
		return 0;
	}
	import->segment->record->segment.owner_pid = group->members[rank].identity.pid;
	view->data = import->segment->data + offer.offset;
	view->device = import->segment->device;
	return 0;
}

static int vote_on_gpus(struct call *call, bool blind)
{
	struct shmbuf_group *group = call->group;

	next_note(group)->traits = blind ? TRAIT_BLIND : 0;

	int err = group_step(group, call->timeout);

	for (int rank = 0; rank < group->size && !err; rank++)
		group->gpus_hidden |= note_of(group, rank)->traits & TRAIT_BLIND;
	return err;
}

static int exchange_once(struct call *call, const struct shmbuf_tensor *own, bool snapshot,
			 uint64_t senders, struct shmbuf_tensor *views)
{
	struct shmbuf_group *group = call->group;
	bool blind = false;

	if (own)
		views[group->rank] = *own;
	if (group->size == 1)
		return 0;

	int err = post_offer(call, own ? &views[group->rank] : NULL, snapshot);

	FOR_EACH_PEER(rank, group)
		if (!err && senders & RANK_BIT(rank))
			err = take_offer(call, rank, &views[rank], &blind);
	return err || !meets_on_gpus(call) ? err : vote_on_gpus(call, blind);
}

int call_exchange(struct call *call, const struct shmbuf_tensor *own, bool snapshot,
		  uint64_t senders, struct shmbuf_tensor *views)
{
	bool tries_gpus = meets_on_gpus(call);
	int err = exchange_once(call, own, snapshot, senders, views);

	if (!err && tries_gpus && !meets_on_gpus(call))
		err = exchange_once(call, own, snapshot, senders, views);
	call->gpu_reads_peers |= !err && call->device != SHMBUF_CPU;
	return err;
}
