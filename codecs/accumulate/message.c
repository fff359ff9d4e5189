/* shmbuf_message_accumulate(): a sum for each name, all in one pass. */
#include "codecs/accumulate/sum.h"
#include "codecs/match.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

/* The sum of one name. */
struct part {
	const char *name;
	struct shmbuf_tensor out; /* a reference of its own only if it is new */
	struct sum sum;
	const struct part *tied_to; /* the earlier part whose result this has too, or NULL */
	struct staged_sum staged;
	bool is_staged;
};

struct parts {
	struct part *each;
	struct shmbuf_tensor *inputs; /* those of the first part, then of the second, and so on */
	size_t count, input_count;
	bool is_new;
	const struct shmbuf_accumulate_options *options;
};

static int fail_in(int err, const struct part *part)
{
	return fail_within(err, "tensor '%.256s'", part->name);
}

/* For each name of `first`, the tensor in `other`, which has those names and no more. */
static int match_names(const struct shmbuf_message *first, const struct shmbuf_message *other,
		       const struct shmbuf_tensor **found)
{
	bool has_more = other->count > first->count;
	const struct shmbuf_message *larger = has_more ? other : first;
	int err = other == first ? 0 : message_check_table(other);

	if (!err)
		err = message_match(larger, has_more ? first : other, found);
	for (size_t i = 0; !err && i < larger->count; i++)
		if (!found[i])
			err = fail(EINVAL,
				   has_more
					   ? "it has a tensor '%.256s', which the first input lacks"
					   : "it lacks the first input's tensor '%.256s'",
				   larger->entries[i].name);
	return err;
}

static int gather(struct parts *parts, const struct shmbuf_message *out,
		  const struct shmbuf_message *inputs)
{
	size_t most = out->count;

	for (size_t k = 0; k < parts->input_count; k++)
		most = MAX(most, inputs[k].count);

	const struct shmbuf_tensor **found = calloc(most + 1, sizeof(*found));
	int err = 0;

	if (!found)
		return fail_alloc();
	for (size_t k = 0; !err && k < parts->input_count; k++) {
		err = shmbuf_message_check_addable(&inputs[k], inputs);
		if (!err)
			err = match_names(inputs, &inputs[k], found);
		if (err)
			error_prefix("input %zu", k);
		for (size_t i = 0; !err && i < parts->count; i++)
			parts->inputs[i * parts->input_count + k] = *found[i];
	}
	if (!err && !parts->is_new) {
		err = match_names(inputs, out, found);
		if (err)
			error_prefix("the output");
	}
	for (size_t i = 0; !err && i < parts->count; i++) {
		parts->each[i].name = inputs->entries[i].name;
		if (!parts->is_new)
			parts->each[i].out = *found[i];
		if (!parts->is_new && tensor_is_unset(found[i]))
			err = fail(EINVAL, "the output's tensor '%.256s' is unset",
				   parts->each[i].name);
	}
	free(found);
	return err;
}

/* 1 if they have the same dtype, shape and bytes, 0 if not, or a negative errno. */
static int are_equal(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b,
		     shmbuf_stream stream)
{
	struct shmbuf_tensor both[] = { *a, *b }, copies[2] = { 0 };
	int err = 0;

	if (a->dtype != b->dtype || a->codec != b->codec || !tensor_same_shape(a, b) ||
	    shmbuf_tensor_nbytes(a) != shmbuf_tensor_nbytes(b))
		return 0;
	for (int i = 0; i < 2 && !err; i++) {
		err = shmbuf_tensor_check(&both[i]);
		if (!err &&
		    (both[i].device != SHMBUF_CPU || !shmbuf_tensor_is_contiguous(&both[i]))) {
			err = tensor_clone_to(&copies[i], &both[i], SHMBUF_CPU, stream);
			both[i].data = copies[i].data;
		}
	}

	bool equal = !err && !memcmp(both[0].data, both[1].data, shmbuf_tensor_nbytes(a));

	shmbuf_tensor_release(&copies[0]);
	shmbuf_tensor_release(&copies[1]);
	return err ? err : equal;
}

/*
 * Two names of a new result are tied if they are in every input. Those that a given output ties
 * have room for one result, so each input must have one value for both, if only in two copies.
 */
static int tie(struct parts *parts, size_t index, size_t earlier)
{
	const struct shmbuf_tensor *ours = &parts->inputs[index * parts->input_count];
	const struct shmbuf_tensor *theirs = &parts->inputs[earlier * parts->input_count];

	for (size_t k = 0; k < parts->input_count; k++) {
		if (tensors_are_same_view(&ours[k], &theirs[k]))
			continue;
		if (parts->is_new)
			return 0;

		int equal = are_equal(&ours[k], &theirs[k], parts->options->stream);

		if (equal < 0)
			return fail_in(equal, &parts->each[index]);
		if (!equal || parts->options->write_back)
			return fail(EINVAL,
				    "the output ties '%.256s' to '%.256s', but %s in input %zu",
				    parts->each[index].name, parts->each[earlier].name,
				    equal ? "they are apart" : "they differ", k);
	}
	parts->each[index].tied_to = &parts->each[earlier];
	return 0;
}

static int find_ties(struct parts *parts)
{
	struct shmbuf_message model = { calloc(parts->count + 1, sizeof(*model.entries)),
					parts->count };
	uint32_t *ties = NULL;

	if (!model.entries)
		return fail_alloc();
	for (size_t i = 0; i < parts->count; i++)
		model.entries[i].tensor =
			parts->is_new ? parts->inputs[i * parts->input_count] : parts->each[i].out;

	int err = message_find_ties(&model, &ties);

	for (size_t i = 0; !err && i < parts->count; i++)
		if (is_tied(ties, i))
			err = tie(parts, i, ties[i]);
	free(ties);
	free(model.entries);
	return err;
}

/* The memory that an operand of a part reaches. */
struct extent {
	uintptr_t low, high;
	const struct shmbuf_tensor *tensor;
	struct part *part;
	bool is_written;
};

static int compare_extents(const void *first, const void *second)
{
	const struct extent *a = first, *b = second;

	if (a->tensor->device != b->tensor->device)
		return a->tensor->device - b->tensor->device;
	return (a->low > b->low) - (a->low < b->low);
}

/* The bytes that it reaches by the axes whose stride is not a multiple of `period` bytes. */
static struct byte_span span_within(const struct shmbuf_tensor *tensor, int64_t period)
{
	struct shmbuf_tensor row = *tensor;

	for (int axis = 0; axis < row.rank; axis++)
		if (row.strides[axis] * element_size(row.dtype) % period == 0)
			row.shape[axis] = 1;
	return tensor_span(&row);
}

/* Whether two raw tensors take different parts of each row of a third, as its columns do. */
static bool are_interleaved(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	for (int axis = 0; axis < a->rank; axis++) {
		int64_t period = llabs(a->strides[axis]) * element_size(a->dtype);

		if (!period)
			continue;

		struct byte_span first = span_within(a, period), second = span_within(b, period);
		int64_t distance =
			(int64_t)((uintptr_t)b->data - (uintptr_t)a->data) + second.low - first.low;
		int64_t start = (distance % period + period) % period;

		if (start >= first.high - first.low && start + second.high - second.low <= period)
			return true;
	}
	return false;
}

/* An output that another part reads is written last. Two results cannot share any memory. */
static int separate_pair(const struct extent *a, const struct extent *b)
{
	if (a->part == b->part || (!a->is_written && !b->is_written))
		return 0;
	if (a->tensor->codec == SHMBUF_RAW && b->tensor->codec == SHMBUF_RAW &&
	    are_interleaved(a->tensor, b->tensor))
		return 0;
	if (a->is_written && b->is_written)
		return fail(EINVAL, "the results for '%.256s' and '%.256s' would overlap in memory",
			    a->part->name, b->part->name);
	(a->is_written ? a : b)->part->sum.defers = true;
	return 0;
}

static int separate(struct parts *parts)
{
	struct extent *extents =
		calloc(parts->count * (parts->input_count + 1) + 1, sizeof(*extents));
	size_t count = 0;
	int err = 0;

	if (!extents)
		return fail_alloc();
	for (struct part *part = parts->each; part < parts->each + parts->count; part++) {
		for (size_t k = 0; !part->tied_to && part->sum.count && k <= parts->input_count;
		     k++) {
			const struct shmbuf_tensor *tensor =
				k ? &part->sum.inputs[k - 1] : &part->out;
			struct byte_span span = tensor_span(tensor);

			extents[count++] =
				(struct extent){ (uintptr_t)tensor->data + span.low,
						 (uintptr_t)tensor->data + span.high, tensor, part,
						 !k || parts->options->write_back };
		}
	}
	qsort(extents, count, sizeof(*extents), compare_extents);
	for (size_t i = 0; i < count && !err; i++)
		for (size_t j = i + 1; j < count && !err && extents[j].low < extents[i].high &&
				       extents[j].tensor->device == extents[i].tensor->device;
		     j++)
			err = separate_pair(&extents[i], &extents[j]);
	free(extents);
	return err;
}

/* A GPU checks a sparse payload only once it is at work. */
static bool may_fail_late(const struct sum *sum)
{
	for (size_t k = 0; k < sum->input_count; k++)
		if (sum->inputs[k].codec != SHMBUF_RAW && !codec_find(sum->inputs[k].codec)->size &&
		    (sum->inputs[k].device != SHMBUF_CPU || sum->out->device != SHMBUF_CPU))
			return true;
	return sum_may_fault(sum);
}

static int prepare(struct parts *parts)
{
	bool keeps_out = false;
	int err = find_ties(parts);

	for (size_t i = 0; i < parts->count && !err; i++) {
		struct part *part = &parts->each[i];

		if (part->tied_to)
			continue;
		err = sum_prepare(&part->sum, &part->out, &parts->inputs[i * parts->input_count],
				  parts->input_count, parts->options);
		if (err)
			return fail_in(err, part);
		keeps_out |= part->sum.keeps_out;
	}
	if (!err && (!parts->is_new || parts->options->write_back))
		err = separate(parts);
	for (struct part *part = parts->each; !err && part < parts->each + parts->count; part++) {
		part->is_staged = !part->tied_to && part->sum.count;
		if (!part->is_staged)
			continue;
		part->sum.defers |= keeps_out && may_fail_late(&part->sum);
		err = sum_stage(&part->staged, &part->sum);
		if (err)
			return fail_in(err, part);
	}
	return err;
}

/* Run the parts whose results are `deferred`, or the others. */
static int run_some(struct parts *parts, bool deferred)
{
	const struct sum **on_cpu = calloc(parts->count + 1, sizeof(*on_cpu));
	size_t count = 0, failed;

	if (!on_cpu)
		return fail_alloc();
	for (struct part *part = parts->each; part < parts->each + parts->count; part++)
		if (part->is_staged && part->sum.defers == deferred &&
		    part->staged.device == SHMBUF_CPU)
			on_cpu[count++] = &part->staged.sum;

	int err = count ? accumulate_many_on_cpu(on_cpu, count, &failed) : 0;

	if (err)
		err = fail_in(err, container_of(on_cpu[failed], struct part, staged.sum));
	free(on_cpu);
	for (struct part *part = parts->each; !err && part < parts->each + parts->count; part++) {
		if (part->is_staged && part->sum.defers == deferred &&
		    part->staged.device != SHMBUF_CPU)
			err = accumulate_on_gpu(part->staged.device, &part->staged.sum);
		if (err)
			return fail_in(err, part);
	}
	return err;
}

/* The deferred parts run first, so that no output has changed when one of them fails. */
static int run(struct parts *parts)
{
	int err = prepare(parts);

	if (!err)
		err = run_some(parts, true);
	if (!err)
		err = run_some(parts, false);
	for (size_t i = 0; i < parts->count; i++)
		if (parts->each[i].is_staged)
			err = sum_unstage(&parts->each[i].staged, err);
	for (size_t i = 0; i < parts->count && !err && parts->options->write_back; i++)
		if (parts->each[i].is_staged)
			err = sum_write_back(&parts->each[i].sum);
	return err;
}

static int make_message(struct shmbuf_message *out, const struct parts *parts,
			const struct shmbuf_message *first)
{
	int err = shmbuf_message_set_meta(out, first->meta, first->meta_size);

	if (!err)
		err = shmbuf_message_set_structure(out, first->structure);
	for (size_t i = 0; i < parts->count && !err; i++) {
		const struct part *part = &parts->each[i];
		struct shmbuf_tensor tensor;

		shmbuf_tensor_share(&tensor, part->tied_to ? &part->tied_to->out : &part->out);
		err = shmbuf_message_add(out, part->name, &tensor);
		shmbuf_tensor_release(&tensor);
	}
	if (err)
		shmbuf_message_release(out);
	return err;
}

int shmbuf_message_accumulate(struct shmbuf_message *out, const struct shmbuf_message *inputs,
			      size_t count, const struct shmbuf_accumulate_options *options)
{
	static const struct shmbuf_accumulate_options defaults;
	struct parts parts = { .input_count = count,
			       .is_new = !out->entries,
			       .options = options ? options : &defaults };
	int err = sum_check_options(parts.options, count);

	if (err)
		return err;
	if (parts.options->count)
		return fail(EINVAL, "a range is of one tensor, and cannot be taken of messages");
	err = message_check_table(inputs);
	if (err)
		return fail_within(err, "input 0");
	parts.count = inputs->count;
	parts.each = calloc(parts.count + 1, sizeof(*parts.each));
	parts.inputs = reallocarray(NULL, count, (parts.count + 1) * sizeof(*parts.inputs));
	err = parts.each && parts.inputs ? gather(&parts, out, inputs) : fail_alloc();
	if (!err)
		err = run(&parts);
	if (!err && parts.is_new)
		err = make_message(out, &parts, inputs);
	for (size_t i = 0; parts.is_new && parts.each && i < parts.count; i++)
		shmbuf_tensor_release(&parts.each[i].out);
	free(parts.inputs);
	free(parts.each);
	return err;
}
