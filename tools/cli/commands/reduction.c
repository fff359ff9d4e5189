#include "tools/cli/commands/reduction.h"

#include "codecs/files/writer.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>

#define disagree(reduction, format, ...)                                                           \
	refuse("message %" PRIu64 " does not match the first: " format, (reduction)->count + 1,    \
	       __VA_ARGS__)

static int learn_table(struct reduction *reduction, const struct shmbuf_message *first)
{
	reduction->positions = allocated(json_object());
	reduction->sums = allocated(calloc(first->count + 1, sizeof(*reduction->sums)));
	for (size_t i = 0; i < first->count; i++) {
		const char *name = first->entries[i].name;
		const struct shmbuf_tensor *tensor = &first->entries[i].tensor;
		struct shmbuf_tensor described;

		if (!shmbuf_accumulator_dtype(tensor->dtype))
			return refuse(
				"cannot reduce tensor '%s': %s is carried, but not computed on",
				name, shmbuf_dtype_name(tensor->dtype));
		if (check(tensor_describe(&described, tensor->dtype, tensor->rank,
					  tensor->shape)) ||
		    check(shmbuf_message_add(&reduction->table, name, &described)))
			return -1;
		json_object_set_new_nocheck(reduction->positions, name, json_amount(i));
	}
	return check(cast_rule_make(&reduction->cast, reduction->dtype, first))
		       ? -1
		       : check(shmbuf_message_set_meta(&reduction->table, first->meta,
						       first->meta_size));
}

static int check_entry(const struct reduction *reduction, const struct shmbuf_entry *entry)
{
	if (!json_object_get(reduction->positions, entry->name))
		return disagree(reduction, "it has an extra tensor '%s'", entry->name);

	const struct shmbuf_tensor *first =
		&reduction->table.entries[amount_at(reduction->positions, entry->name)].tensor;

	if (entry->tensor.dtype != first->dtype)
		return disagree(reduction, "the dtype of tensor '%s' is %s, not %s", entry->name,
				shmbuf_dtype_name(entry->tensor.dtype),
				shmbuf_dtype_name(first->dtype));
	if (!tensor_same_shape(&entry->tensor, first))
		return disagree(reduction, "the shape of tensor '%s' is %s, not %s", entry->name,
				format_shape(&entry->tensor).text, format_shape(first).text);
	return 0;
}

/* Puts the entries in the order of the first message's. */
static int match_table(const struct reduction *reduction, struct shmbuf_message *message)
{
	const struct shmbuf_message *table = &reduction->table;
	struct shmbuf_entry *ordered = allocated(calloc(table->count + 1, sizeof(*ordered)));
	int err = 0;

	for (size_t i = 0; i < message->count && !err; i++) {
		const struct shmbuf_entry *entry = &message->entries[i];
		struct shmbuf_entry *place = &ordered[amount_at(reduction->positions, entry->name)];

		if (!(err = check_entry(reduction, entry)) && place->name)
			err = disagree(reduction, "it has the tensor '%s' twice", entry->name);
		*place = *entry;
	}
	for (size_t i = 0; i < table->count && !err; i++)
		if (!ordered[i].name)
			err = disagree(reduction, "it lacks the tensor '%s'",
				       table->entries[i].name);
	if (!err && table->count)
		memcpy(message->entries, ordered, table->count * sizeof(*ordered));
	free(ordered);
	return err;
}

int reduction_take(struct reduction *reduction, struct shmbuf_message *message)
{
	if ((!reduction->count && learn_table(reduction, message)) ||
	    match_table(reduction, message)) {
		shmbuf_message_release(message);
		return -1;
	}
	APPEND(reduction->held, *message);
	reduction->count++;
	return 0;
}

/* `out` may be the sum so far. */
static int add_up(const struct reduction *reduction, size_t index, struct shmbuf_tensor *out,
		  struct shmbuf_accumulate_options options)
{
	struct shmbuf_tensor *inputs =
		allocated(calloc(reduction->held.count + 1, sizeof(*inputs)));
	size_t count = 0;

	if (reduction->sums[index].dtype)
		inputs[count++] = reduction->sums[index];
	FOR_EACH(message, reduction->held)
		inputs[count++] = message->entries[index].tensor;
	options.pool = reduction->pool;

	int err = shmbuf_accumulate(out, inputs, count, &options);

	free(inputs);
	if (err)
		return refuse("tensor '%s': %s", reduction->table.entries[index].name,
			      shmbuf_last_error());
	return stop_was_requested() ? -1 : 0;
}

static void give_back(struct reduction *reduction, size_t index)
{
	FOR_EACH(message, reduction->held)
		shmbuf_tensor_release(&message->entries[index].tensor);
}

static void release_held(struct reduction *reduction)
{
	FOR_EACH(message, reduction->held)
		shmbuf_message_release(message);
	reduction->held.count = 0;
}

static bool is_float(enum shmbuf_dtype dtype)
{
	return shmbuf_dtype_kind(dtype) == SHMBUF_KIND_FLOAT;
}

/* Floats cannot be added into integers, so that cast is left to whoever writes the result. */
static enum shmbuf_dtype result_dtype(const struct reduction *reduction, size_t index)
{
	enum shmbuf_dtype own = reduction->table.entries[index].tensor.dtype;
	enum shmbuf_dtype asked = cast_rule_apply(reduction->cast, own);

	return is_float(own) && !is_float(asked) ? own : asked;
}

/* What one pass over all the messages would work in, so that their timing changes no bit. */
static enum shmbuf_dtype sum_dtype(const struct reduction *reduction, size_t index)
{
	enum shmbuf_dtype own = reduction->table.entries[index].tensor.dtype;

	return is_float(own) && result_dtype(reduction, index) == SHMBUF_FLOAT64
		       ? SHMBUF_FLOAT64
		       : shmbuf_accumulator_dtype(own);
}

int reduction_fold(struct reduction *reduction)
{
	for (size_t i = 0; reduction->held.count && i < reduction->table.count; i++) {
		if (add_up(reduction, i, &reduction->sums[i],
			   (struct shmbuf_accumulate_options){ .dtype = sum_dtype(reduction, i) }))
			return -1;
		give_back(reduction, i);
	}
	release_held(reduction);
	return 0;
}

/* With a `count` of 0, all of it. */
static int finish_range(const struct reduction *reduction, size_t index, int64_t first,
			int64_t count, struct shmbuf_tensor *out)
{
	return add_up(reduction, index, out,
		      (struct shmbuf_accumulate_options){
			      .op = reduction->op,
			      .mean_of = reduction->count,
			      .dtype = reduction->table.entries[index].tensor.dtype,
			      .first = first,
			      .count = count,
		      });
}

static void settle_dtypes(struct reduction *reduction)
{
	for (size_t i = 0; i < reduction->table.count; i++)
		reduction->table.entries[i].tensor.dtype = result_dtype(reduction, i);
}

int reduction_finish(struct reduction *reduction, struct shmbuf_message *out)
{
	settle_dtypes(reduction);
	for (size_t i = 0; i < reduction->table.count; i++) {
		struct shmbuf_tensor *described = &reduction->table.entries[i].tensor,
				     result = { 0 };

		if (reduction->sums[i].dtype == described->dtype)
			shmbuf_tensor_share(&result, &reduction->sums[i]);

		int err = finish_range(reduction, i, 0, 0, &result);

		*described = result;
		if (err)
			return -1;
		give_back(reduction, i);
		shmbuf_tensor_release(&reduction->sums[i]);
	}
	*out = reduction->table;
	reduction->table = (struct shmbuf_message){ 0 };
	return 0;
}

static bool is_lossy(int codec)
{
	return shmbuf_codec_info(codec) && shmbuf_codec_info(codec)->lossy;
}

/* Any other input would be expanded or moved whole for each range. */
static bool reads_in_ranges(const struct reduction *reduction, size_t index)
{
	FOR_EACH(message, reduction->held) {
		const struct shmbuf_tensor *input = &message->entries[index].tensor;

		if (input->device != SHMBUF_CPU || !shmbuf_tensor_is_contiguous(input) ||
		    (input->codec != SHMBUF_RAW && !is_lossy(input->codec)))
			return false;
	}
	return shmbuf_pool_device(reduction->pool) == SHMBUF_CPU &&
	       reduction->sums[index].device == SHMBUF_CPU;
}

static int write_tensor(struct reduction *reduction, size_t index, struct writer *writer)
{
	const struct shmbuf_tensor *described = &reduction->table.entries[index].tensor;
	int64_t count = shmbuf_tensor_count(described), first = 0;
	int err;

	writer_start_tensor(writer, described);

	bool whole = writer_needs_whole(writer) || !reads_in_ranges(reduction, index);
	int64_t step = whole ? count : RUN_ELEMENTS;

	do {
		struct shmbuf_tensor part = { 0 };

		err = finish_range(reduction, index, first, whole ? 0 : MIN(step, count - first),
				   &part);
		if (!err)
			err = check(writer_add_part(writer, &part));
		shmbuf_tensor_release(&part);
		first += step;
	} while (first < count && !err);
	give_back(reduction, index);
	return err;
}

int reduction_write(struct reduction *reduction, struct shmbuf_writer *to)
{
	settle_dtypes(reduction);

	int err = check(writer_begin(&to->writer, &reduction->table));

	for (size_t i = 0; i < reduction->table.count && !err; i++)
		err = write_tensor(reduction, i, &to->writer);
	return err ? err : check(writer_end(&to->writer));
}

void reduction_release(struct reduction *reduction)
{
	release_held(reduction);
	for (size_t i = 0; i < reduction->table.count; i++)
		shmbuf_tensor_release(&reduction->sums[i]);
	shmbuf_message_release(&reduction->table);
	json_decref(reduction->positions);
	free(reduction->held.items);
	free(reduction->sums);
}
