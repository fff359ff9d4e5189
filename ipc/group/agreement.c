/* What every collective call does: enter, agree with the other ranks, and leave. */
#include "ipc/group/decline.h"
#include "ipc/group/group_private.h"
#include "shmbuf/memory/fence.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/cuda.h>

#include <stdio.h>
#include <string.h>

int call_begin(struct call *call, struct shmbuf_group *group, enum collective collective,
	       double timeout)
{
	if (unlikely(is_inherited(group->fork_stamp)))
		return fail(EBADF,
			    "the group '%s' belongs to the parent process; join one after the fork",
			    group->name);
	if (unlikely(group->board->closed))
		return group_refuse_closed(group);
	if (unlikely(group->board->failed))
		return group_fail_as(group, group->rank);
	if (unlikely(atomic_exchange_explicit(&group->busy, true, memory_order_acquire)))
		return fail(EBUSY, "another thread is in a call of the group '%s'", group->name);
	fence_collect(false);
	*call = (struct call){ .group = group,
			       .timeout = timeout,
			       .terms = { .collective = collective, .scale = 1 } };
	return 0;
}

static size_t terms_size(const struct terms *terms)
{
	return offsetof(struct terms, shape) + terms->rank * sizeof(terms->shape[0]);
}

/* As "all_reduce (mean, int8) of float32 (2, 3)". The terms may be a broken peer's. */
static void print_terms(FILE *text, const struct terms *terms)
{
	static const char *const names[COLLECTIVE_END] = { "barrier", "all_reduce", "reduce",
							   "broadcast", "all_gather" };
	struct shmbuf_tensor tensor = { .rank = MIN(terms->rank, SHMBUF_MAX_RANK) };
	unsigned collective = terms->collective;

	fputs(collective < COLLECTIVE_END ? names[collective] : "something unknown", text);
	if (collective == COLLECTIVE_BARRIER)
		return;
	if (collective == COLLECTIVE_ALL_REDUCE || collective == COLLECTIVE_REDUCE) {
		fputs(terms->op == SHMBUF_MEAN ? " (mean" : " (sum", text);
		if (terms->scale != 1)
			fprintf(text, ", scale %.17g", terms->scale);
		if (terms->codec != SHMBUF_CODEC_RAW)
			fprintf(text, terms->codec_parameter > 0 ? ", codec %s:%g" : ", codec %s",
				shmbuf_codec_name(terms->codec), terms->codec_parameter);
		fputs(")", text);
	}
	memcpy(tensor.shape, terms->shape, sizeof(tensor.shape));
	fprintf(text, " of %s %s", shmbuf_dtype_name(terms->dtype), format_shape(&tensor).text);
	if (collective == COLLECTIVE_REDUCE || collective == COLLECTIVE_BROADCAST)
		fprintf(text, " with root %d", terms->root);
}

/* Every rank names the same two: rank 0, and the first that differs from it. */
static int report_disagreement(const struct shmbuf_group *group)
{
	struct terms first = *(const volatile struct terms *)&note_of(group, 0)->terms, other;
	char sentence[SENTENCE_BYTES] = "";
	FILE *text = fmemopen(sentence, sizeof(sentence) - 1, "w");
	int rank = 0;

	if (!text)
		return fail(EINVAL, "the ranks of the group '%s' disagree", group->name);
	first.rank = MIN(first.rank, SHMBUF_MAX_RANK);
	do
		other = *(const volatile struct terms *)&note_of(group, ++rank)->terms;
	while (rank + 1 < group->size && !memcmp(&first, &other, terms_size(&first)));
	fputs("rank 0 called ", text);
	print_terms(text, &first);
	fprintf(text, ", but rank %d called ", rank);
	print_terms(text, &other);
	fclose(text);
	return fail(EINVAL, "the ranks of the group '%s' disagree: %s", group->name, sentence);
}

static int report_decline(const struct shmbuf_group *group)
{
	char reason[SENTENCE_BYTES];
	int rank = 0;

	while (rank + 1 < group->size && !(note_of(group, rank)->traits & TRAIT_DECLINES))
		rank++;
	memcpy(reason, group_pouch(group, rank, group->step), sizeof(reason));
	return fail(EINVAL, "rank %d of the group '%s' cannot make this call: %.*s", rank,
		    group->name, (int)sizeof(reason), reason);
}

static int read_farewells(struct shmbuf_group *group, int rank)
{
	uint16_t farewells = note_of(group, rank)->farewells;

	if (likely(farewells == group->members[rank].farewells))
		return 0;
	group->members[rank].farewells = farewells;
	return group_read_socket(group, rank);
}

static int compare_notes(struct call *call, bool *same_terms)
{
	struct shmbuf_group *group = call->group;
	int err = 0;

	*same_terms = true;
	call->traits_of_any = call->traits_of_all = call->traits;
	FOR_EACH_PEER(rank, group) {
		const struct note *note = note_of(group, rank);
		unsigned traits = *(const volatile uint16_t *)&note->traits;

		call->traits_of_any |= traits;
		call->traits_of_all &= traits;
		*same_terms &= !memcmp(&note->terms, &call->terms, terms_size(&call->terms));
		err = err ? err : read_farewells(group, rank);
	}
	return err;
}

int call_agree(struct call *call, int err)
{
	struct shmbuf_group *group = call->group;
	struct note *note = next_note(group);
	char *reason = group_pouch(group, group->rank, group->step + 1);
	bool same_terms;

	if (unlikely(err)) {
		call->traits = TRAIT_DECLINES;
		snprintf(reason, SENTENCE_BYTES, "%s", shmbuf_last_error());
	}

	int step_err = group_announce_drops(group, call->timeout);

	note->traits = call->traits;
	note->farewells = group->farewells;
	memcpy(&note->terms, &call->terms, terms_size(&call->terms));
	if (step_err || (step_err = group_step(group, call->timeout)) ||
	    (step_err = compare_notes(call, &same_terms))) {
		group_give_up(group, step_err);
		return err && step_err != -EINTR ? fail(-err, "%.*s", SENTENCE_BYTES, reason)
						 : step_err;
	}
	if (unlikely(call->traits_of_any & TRAIT_DECLINES))
		return err ? err : report_decline(group);
	call->agreed = same_terms;
	return likely(same_terms) ? 0 : report_disagreement(group);
}

static int wait_for_gpu(struct call *call)
{
	struct shmbuf_cuda_event *event;
	int err = shmbuf_cuda_event_record(call->device, call->stream, &event);

	if (err)
		return err;
	err = shmbuf_cuda_event_wait(event, call->timeout);
	shmbuf_cuda_event_release(event);
	call->gpu_reads_peers &= err != 0;
	return err;
}

int call_step(struct call *call)
{
	int err = call->device == SHMBUF_CPU ? 0 : wait_for_gpu(call);

	return err ? err : group_step(call->group, call->timeout);
}

int call_end(struct call *call, int err)
{
	struct shmbuf_group *group = call->group;

	if (unlikely(err) && call->agreed) {
		group_give_up(group, err);
		/* The peers' segments may be unmapped once this has returned. */
		if (call->gpu_reads_peers)
			shmbuf_cuda_stream_synchronize(call->device, call->stream);
	}
	while (call->held_count)
		shmbuf_buffer_unref(call->held[--call->held_count]);
	if (unlikely(group->has_forgotten)) {
		group_drop_forgotten(group);
		fence_collect(false);
	}
	atomic_store_explicit(&group->busy, false, memory_order_release);
	return err;
}

void group_decline(struct shmbuf_group *group, double timeout)
{
	struct call call;

	if (!call_begin(&call, group, COLLECTIVE_BARRIER, timeout))
		call_end(&call, call_agree(&call, -EINVAL));
}
