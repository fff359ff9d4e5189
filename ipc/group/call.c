/* What every collective call does: enter, agree with the other ranks, pass phases, and leave. */
#include "ipc/group/binding.h"
#include "ipc/group/group_private.h"
#include "shmbuf/base/process.h"
#include "shmbuf/memory/fence.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/cuda.h>

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define PREFETCH_BYTES (4 * KIB)

static void describe(struct call *call, struct shmbuf_group *group, enum collective collective,
		     double timeout)
{
	*call = (struct call){ .group = group,
			       .timeout = timeout,
			       .signature = { .collective = collective, .scale = 1 } };
}

int call_begin(struct call *call, struct shmbuf_group *group, enum collective collective,
	       double timeout)
{
	int err = group_check_open(group);

	if (likely(!err))
		err = group_enter(group);
	if (unlikely(err))
		return err;
	/* The call that this one has waited for may have ended the group. */
	if (unlikely(group->control->failed)) {
		group_leave(group);
		return group_fail_as(group, group->rank);
	}
	group->call = call;
	group->record->rank.calls++;
	atomic_store_explicit(&group->last_caller, __builtin_thread_pointer(),
			      memory_order_relaxed);
	fence_collect();
	describe(call, group, collective, timeout);
	return 0;
}

static void release_temporaries(struct call *call)
{
	while (call->held_count)
		shmbuf_buffer_unref(call->group->held[--call->held_count]);
}

void call_restart(struct call *call, enum collective collective)
{
	release_temporaries(call);
	describe(call, call->group, collective, call->timeout);
}

static size_t signature_size(const struct signature *signature)
{
	return offsetof(struct signature, shape) + signature->rank * sizeof(signature->shape[0]);
}

/* A copy that is safe to use, although a broken peer may have written anything. */
static struct signature read_signature(const struct shmbuf_group *group, int rank)
{
	struct signature signature =
		((const volatile struct phase_header *)header_of(group, rank))->signature;

	signature.rank = MIN(signature.rank, SHMBUF_MAX_RANK);
	signature.collective %= COLLECTIVE_END;
	signature.op = reduction_name(signature.op) ? signature.op : SHMBUF_SUM;
	return signature;
}

/* As "all_reduce (mean, codec int8) of float32 (2, 3)". */
static void print_signature(FILE *text, const struct signature *signature)
{
	const struct collective_info *info = &collectives[signature->collective];
	struct shmbuf_tensor tensor = { .rank = signature->rank };

	fputs(info->name, text);
	if (info->reduces) {
		locale_t locale = uselocale(c_locale());

		fprintf(text, " (%s%s", reduction_name(signature->op),
			signature->wraps ? ", wrap" : "");
		if (signature->scale != 1)
			fprintf(text, ", scale %.17g", signature->scale);
		if (signature->codec != SHMBUF_CODEC_RAW)
			fprintf(text,
				signature->codec_parameter > 0 ? ", codec %s:%g" : ", codec %s",
				shmbuf_codec_name(signature->codec), signature->codec_parameter);
		fputs(")", text);
		uselocale(locale);
	}
	memcpy(tensor.shape, signature->shape, sizeof(tensor.shape));
	if (signature->is_message)
		fprintf(text,
			" of %" PRId64 " tensors of %" PRId64 " bytes, whose names, dtypes, shapes "
			"and plain values hash to %016" PRIx64,
			signature->shape[MESSAGE_TENSORS], signature->shape[MESSAGE_BYTES],
			(uint64_t)signature->shape[MESSAGE_DIGEST]);
	else if (info->has_parts)
		fprintf(text, " of %s parts", shmbuf_dtype_name(signature->dtype));
	else if (signature->dtype)
		fprintf(text, " of %s %s", shmbuf_dtype_name(signature->dtype),
			format_shape(&tensor).text);
	if (info->has_root)
		fprintf(text, " with root %d", signature->root);
}

/* Every rank names the same two: rank 0, and the first that differs from it. */
static int report_disagreement(const struct shmbuf_group *group)
{
	struct signature first = read_signature(group, 0), other;
	char sentence[SENTENCE_BYTES] = "";
	FILE *text = fmemopen(sentence, sizeof(sentence) - 1, "w");
	int rank = 0;

	if (!text)
		return fail(EINVAL, "the ranks of the group '%s' disagree", group->name);
	do
		other = read_signature(group, ++rank);
	while (rank + 1 < group->size && !memcmp(&first, &other, signature_size(&first)));
	fputs("rank 0 called ", text);
	print_signature(text, &first);
	fprintf(text, ", but rank %d called ", rank);
	print_signature(text, &other);
	fclose(text);
	return fail(EINVAL, "the ranks of the group '%s' disagree: %s", group->name, sentence);
}

static int report_decline(const struct shmbuf_group *group)
{
	char reason[SENTENCE_BYTES];
	int rank = 0;

	while (rank + 1 < group->size && !(header_of(group, rank)->flags & FLAG_DECLINES))
		rank++;
	memcpy(reason, inline_buffer(group, rank, group->phase), sizeof(reason));
	return fail(EINVAL, "rank %d of the group '%s' cannot make this call: %.*s", rank,
		    group->name, (int)sizeof(reason), reason);
}

/*
 * Lets the peers' tensors, or their tables and first parts, come from their caches while the
 * headers are compared. Unless this is inlined, GCC drops the call as one that has no effect.
 */
static inline __attribute__((always_inline)) void prefetch_inline_buffers(const struct call *call)
{
	const struct shmbuf_group *group = call->group;
	size_t bytes = MIN(call->bytes, PREFETCH_BYTES);

	FOR_EACH_PEER(rank, group) {
		const char *buffer = inline_buffer(group, rank, group->phase);

		for (size_t at = 0; at < bytes && call->senders & RANK_BIT(rank); at += CACHE_LINE)
			__builtin_prefetch(buffer + at);
	}
}

/* Post the signature and the flags, and read the peers'. Sets `in_progress` if all agree. */
static int exchange_headers(struct call *call)
{
	struct shmbuf_group *group = call->group;
	struct phase_header *own = next_header(group);
	size_t size = signature_size(&call->signature);
	bool agreed = true;

	group_forget_dropped(group);
	own->generation = group->generation;
	own->flags = call->flags;
	/* GCC makes `rep movs` of a memcpy() here, which is slow to start. */
	memmove(&own->signature, &call->signature, size);

	int err = group_advance(group, call->timeout);

	if (err)
		return err;
	if ((call->target || collectives[call->signature.collective].has_parts) &&
	    call_is_inline(call))
		prefetch_inline_buffers(call);
	call->flags_of_any = call->flags_of_all = call->flags;
	FOR_EACH_PEER(rank, group) {
		const struct phase_header *header = header_of(group, rank);
		unsigned flags = *(const volatile uint16_t *)&header->flags;

		call->flags_of_any |= flags;
		call->flags_of_all &= flags;
		agreed &= !memcmp(&header->signature, &call->signature, size);
		if (likely(header->generation == group->members[rank].generation))
			continue;
		group->members[rank].generation = header->generation;
		err = group_read_socket(group, rank);
		if (err)
			return err;
	}
	call->in_progress = agreed && !(call->flags_of_any & FLAG_DECLINES);
	return 0;
}

int call_agree(struct call *call, int own_err)
{
	struct shmbuf_group *group = call->group;
	char *reason = inline_buffer(group, group->rank, group->phase + 1);

	if (unlikely(own_err)) {
		call->flags = FLAG_DECLINES;
		snprintf(reason, SENTENCE_BYTES, "%s", shmbuf_last_error());
	}

	int err = exchange_headers(call);

	if (likely(call->in_progress))
		return 0;
	if (err)
		group_give_up(group, err);
	if (own_err && err != -EINTR)
		return fail(-own_err, "%.*s", SENTENCE_BYTES, reason);
	if (err)
		return err;
	return call->flags_of_any & FLAG_DECLINES ? report_decline(group)
						  : report_disagreement(group);
}

static int wait_for_gpu(struct call *call)
{
	struct shmbuf_cuda_event *event;
	int err = shmbuf_cuda_event_record(call->device, call->stream, &event);

	if (err)
		return err;
	err = shmbuf_cuda_event_wait(event, call->timeout);
	shmbuf_cuda_event_release(event);
	if (!err)
		call->gpu_reads_peers = false;
	return err;
}

int call_advance(struct call *call)
{
	int err = call->device == SHMBUF_CPU ? 0 : wait_for_gpu(call);

	return err ? err : group_advance(call->group, call->timeout);
}

int call_vote(struct call *call, enum rank_flag flag, bool *raised)
{
	struct shmbuf_group *group = call->group;

	next_header(group)->flags = *raised ? flag : 0;

	int err = group_advance(group, call->timeout);

	for (int rank = 0; rank < group->size && !err; rank++)
		*raised |= (header_of(group, rank)->flags & flag) != 0;
	return err;
}

int call_end(struct call *call, int err)
{
	struct shmbuf_group *group = call->group;

	/* A peer that has left may have reused the payload that this rank was still reading. */
	if (unlikely(err == -EBADMSG) && call->in_progress) {
		int departure = group_check_members(group);

		err = departure ? departure : err;
	}
	if (unlikely(err) && call->in_progress) {
		group_give_up(group, err);
		/* The peers' segments may be unmapped once this has returned. */
		if (call->gpu_reads_peers)
			shmbuf_cuda_stream_synchronize(call->device, call->stream);
	}
	release_temporaries(call);
	group_sweep(group);
	group_leave(group);
	return err;
}

void group_decline(struct shmbuf_group *group, double timeout)
{
	struct call call;

	if (!call_begin(&call, group, COLLECTIVE_BARRIER, timeout))
		call_end(&call, call_agree(&call, -EINVAL));
}
