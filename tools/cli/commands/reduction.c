/* Adds up messages, and checks that the result fits its dtype. */
#include "cli/commands/receive.h"

#include <math.h>

/* One tensor of the result. */
struct total {
	const char *name;
	enum shmbuf_dtype input, result;
	LIST(struct shmbuf_tensor) terms; /* what remains to be added */
	size_t owned;	 /* the first so many terms are our own sums; the rest are the senders' */
	uint64_t count;	 /* of the messages that had it */
	size_t tie;	 /* the first total that was the same memory in each of them */
	bool *nonfinite; /* the elements in which an input was NaN or infinite; NULL if none */
};

#define disagree(reduction, format, ...)                                                           \
	refuse("message %" PRIu64 " does not match the first: " format, (reduction)->count + 1,    \
	       __VA_ARGS__)

static int add_total(struct reduction *reduction, const struct shmbuf_entry *entry,
		     enum shmbuf_dtype result)
{
	const struct shmbuf_tensor *input = &entry->tensor;
	size_t index = reduction->table.count;
	struct shmbuf_tensor shape;

	if (!shmbuf_dtype_is_computable(input->dtype))
		return refuse("cannot reduce tensor '%s': %s is carried, but not computed on",
			      entry->name, shmbuf_dtype_name(input->dtype));
	if (check(shmbuf_tensor_wrap(&shape, NULL, result, input->rank, input->shape)) ||
	    check(shmbuf_message_add(&reduction->table, entry->name, &shape)))
		return -1;
	reduction->totals[index] =
		(struct total){ reduction->table.entries[index].name, input->dtype, result };
	return 0;
}

static int make_table(struct reduction *reduction, const struct shmbuf_message *first)
{
	enum shmbuf_dtype *dtypes = NEW_ARRAY(enum shmbuf_dtype, first->count);
	int err = check(shmbuf_file_cast_dtypes(first, reduction->dtype, dtypes));

	reduction->positions = index_by_name(first);
	reduction->totals = NEW_ARRAY(struct total, first->count);
	if (!err)
		err = check(
			shmbuf_message_set_meta(&reduction->table, first->meta, first->meta_size));
	if (!err)
		err = check(shmbuf_message_set_structure(&reduction->table, first->structure));
	for (size_t i = 0; i < first->count && !err; i++)
		err = add_total(reduction, &first->entries[i], dtypes[i]);
	free(dtypes);
	return err;
}

static struct short_text shape_text(const struct shmbuf_tensor *tensor)
{
	struct short_text text = { "" };

	for (int axis = 0; axis < tensor->rank; axis++)
		text = short_format("%s%s%" PRId64, text.text, axis ? ", " : "",
				    tensor->shape[axis]);
	return text;
}

static int take_entry(struct reduction *reduction, struct shmbuf_entry *entry)
{
	if (!json_object_get(reduction->positions, entry->name))
		return disagree(reduction, "it has an extra tensor '%s'", entry->name);

	size_t index = amount_at(reduction->positions, entry->name);
	const struct shmbuf_tensor *first = &reduction->table.entries[index].tensor;
	struct total *total = &reduction->totals[index];

	if (entry->tensor.dtype != total->input)
		return disagree(reduction, "the dtype of tensor '%s' is %s, not %s", entry->name,
				shmbuf_dtype_name(entry->tensor.dtype),
				shmbuf_dtype_name(total->input));
	if (!same_shape(&entry->tensor, first))
		return disagree(reduction, "the shape of tensor '%s' is (%s), not (%s)",
				entry->name, shape_text(&entry->tensor).text,
				shape_text(first).text);
	if (total->count++ > reduction->count)
		return disagree(reduction, "it has the tensor '%s' twice", entry->name);
	APPEND(total->terms, entry->tensor);
	entry->tensor = (struct shmbuf_tensor){ 0 };
	return 0;
}

/* Two results are tied if their inputs were in every message, in whatever order that had them. */
static int note_ties(struct reduction *reduction, const struct shmbuf_message *message)
{
	size_t *ties = NEW_ARRAY(size_t, message->count);
	size_t *groups = NEW_ARRAY(size_t, reduction->table.count);
	int err = check(shmbuf_file_find_ties(message, ties));

	for (size_t i = 0; i < message->count; i++)
		groups[amount_at(reduction->positions, message->entries[i].name)] = ties[i];
	for (size_t i = 0; i < reduction->table.count; i++) {
		struct total *total = &reduction->totals[i];

		if (!reduction->count)
			total->tie = groups[i];
		else if (groups[total->tie] != groups[i])
			total->tie = i;
	}
	free(groups);
	free(ties);
	return err;
}

int reduction_take(struct reduction *reduction, struct shmbuf_message *message)
{
	int err = reduction->count ? 0 : make_table(reduction, message);

	if (!err && shmbuf_message_check_addable(message, &reduction->table))
		err = refuse("message %" PRIu64 ": %s", reduction->count + 1, shmbuf_last_error());
	if (!err)
		err = note_ties(reduction, message);
	for (size_t i = 0; i < message->count && !err; i++)
		err = take_entry(reduction, &message->entries[i]);
	for (size_t i = 0; i < reduction->table.count && !err; i++)
		if (reduction->totals[i].count == reduction->count)
			err = disagree(reduction, "it lacks the tensor '%s'",
				       reduction->totals[i].name);
	shmbuf_message_release(message);
	reduction->count++;
	return err;
}

static bool is_float(enum shmbuf_dtype dtype)
{
	return shmbuf_dtype_kind(dtype) == SHMBUF_KIND_FLOAT;
}

/* The numbers that round to a finite value of a dtype lie strictly between `low` and `high`. */
struct bounds {
	double low, high;
};

static struct bounds bounds_of(enum shmbuf_dtype dtype)
{
	static const double limits[] = {
		[SHMBUF_FLOAT16] = 65520,	   [SHMBUF_BFLOAT16] = 0x1.ffp127,
		[SHMBUF_FLOAT32] = 0x1.ffffffp127, [SHMBUF_FLOAT64] = INFINITY,
		[SHMBUF_FLOAT8_E4M3FN] = 464.001,  [SHMBUF_FLOAT8_E5M2] = 61440,
	};
	double values = dtype == SHMBUF_BOOL ? 2 : ldexp(1, 8 * (int)shmbuf_dtype_size(dtype));
	double least = shmbuf_dtype_kind(dtype) == SHMBUF_KIND_INT ? -values / 2 : 0;

	if (is_float(dtype))
		return (struct bounds){ -limits[dtype], limits[dtype] };
	return (struct bounds){ nextafter(least - 0.5, -INFINITY), least + values - 0.5 };
}

static int refuse_overflow(const struct total *total, enum shmbuf_dtype dtype)
{
	const char *remedy = dtype == SHMBUF_FLOAT64
				     ? "no --dtype is wider"
				     : "give a wider --dtype, such as int64 or float64";

	return refuse("the sum of tensor '%s' does not fit %s; %s", total->name,
		      shmbuf_dtype_name(dtype), remedy);
}

/* Elements of one tensor in C order. A `count` of 0 means all. */
struct range {
	struct total *total;
	int64_t first, count;
};

/* Replaces `out` by the elements of `tensor` in `range`, as doubles on the host. */
static int read_doubles(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			struct range range)
{
	struct shmbuf_accumulate_options options = { .dtype = SHMBUF_FLOAT64,
						     .first = range.first,
						     .count = range.count };

	shmbuf_tensor_release(out);
	if (check(device_pool(SHMBUF_CPU, &options.pool)))
		return -1;
	return check(shmbuf_accumulate(out, tensor, 1, &options));
}

/* The slow part of check_fit(). A NaN or an infinity that was in an input is no overflow. */
static int check_each_element(struct range range, const struct shmbuf_tensor *sum,
			      enum shmbuf_dtype dtype)
{
	struct total *total = range.total;
	struct bounds bounds = bounds_of(dtype);
	int64_t count = shmbuf_tensor_count(sum);
	struct shmbuf_tensor values = { 0 };
	int err = 0;

	if (!total->nonfinite)
		total->nonfinite = NEW_ARRAY(bool, shmbuf_tensor_count(total->terms.items));

	bool *nonfinite = total->nonfinite + range.first;

	for (size_t term = total->owned; term < total->terms.count && !err; term++) {
		err = read_doubles(&values, &total->terms.items[term], range);
		for (int64_t i = 0; i < count && !err; i++)
			nonfinite[i] |= !isfinite(((double *)values.data)[i]);
	}
	if (!err)
		err = read_doubles(&values, sum, (struct range){ 0 });
	for (int64_t i = 0; i < count && !err; i++) {
		double value = ((double *)values.data)[i];
		bool storable = is_float(dtype) && (isnan(value) || dtype != SHMBUF_FLOAT8_E4M3FN);

		if (!(value > bounds.low && value < bounds.high) && !(nonfinite[i] && storable))
			err = refuse_overflow(total,
					      isfinite(value) || nonfinite[i] ? dtype : sum->dtype);
	}
	shmbuf_tensor_release(&values);
	return err;
}

/* Fails unless `sum`, which holds `range`, can be cast to `dtype` with no more than rounding. */
static int check_fit(struct range range, const struct shmbuf_tensor *sum, enum shmbuf_dtype dtype)
{
	struct bounds bounds = bounds_of(dtype);
	struct shmbuf_tensor largest;
	double magnitude = 0;

	if (!shmbuf_tensor_count(sum) || (!is_float(sum->dtype) && sum->dtype == dtype))
		return 0; /* shmbuf_accumulate() has checked its own integer results */
	shmbuf_tensor_wrap(&largest, &magnitude, SHMBUF_FLOAT64, 0, NULL);
	if (check(shmbuf_op_run(
		    &(struct shmbuf_op_call){ SHMBUF_OP_ABS_MAX, &largest, { { sum } } })))
		return -1;
	if (magnitude < MIN(-bounds.low, bounds.high))
		return 0;
	return check_each_element(range, sum, dtype);
}

/* Returns 0, -ERANGE with no message, or -1. */
static int add_terms(struct reduction *reduction, struct range range, struct shmbuf_tensor *out,
		     enum shmbuf_reduction op, enum shmbuf_dtype dtype)
{
	const struct total *total = range.total;
	struct shmbuf_accumulate_options options = { .op = op,
						     .mean_of = reduction->count,
						     .dtype = dtype,
						     .pool = reduction->pool,
						     .first = range.first,
						     .count = range.count };
	int err = shmbuf_accumulate(out, total->terms.items, total->terms.count, &options);

	if (err && err != -ERANGE)
		return refuse("tensor '%s': %s", total->name, shmbuf_last_error());
	return stop_was_requested() ? -1 : err;
}

static void release_terms(struct total *total)
{
	FOR_EACH(term, total->terms)
		shmbuf_tensor_release(term);
	total->terms.count = total->owned = 0;
}

/* What one pass over all the messages would work in, so that their timing changes no bit. */
static enum shmbuf_dtype running_dtype(const struct total *total)
{
	if (is_float(total->input) && total->result == SHMBUF_FLOAT64)
		return SHMBUF_FLOAT64;
	return shmbuf_accumulator_dtype(total->input);
}

/* The running sum has left 64 bits, but the result may still fit: keep copies of the terms. */
static int copy_terms(const struct reduction *reduction, struct total *total)
{
	for (; total->owned < total->terms.count; total->owned++) {
		struct shmbuf_tensor *term = &total->terms.items[total->owned], copy = { 0 };

		if (check(shmbuf_decode(&copy, term, reduction->pool, NULL)))
			return -1;
		shmbuf_tensor_release(term);
		*term = copy;
	}
	return 0;
}

static int add_held_terms(struct reduction *reduction, struct total *total)
{
	struct shmbuf_tensor sum = { 0 };
	struct range all = { total };

	if (total->owned)
		shmbuf_tensor_share(&sum, total->terms.items);

	int err = add_terms(reduction, all, &sum, SHMBUF_SUM, running_dtype(total));

	if (!err)
		err = check_fit(all, &sum, sum.dtype);
	if (err) {
		shmbuf_tensor_release(&sum);
		return err == -ERANGE ? copy_terms(reduction, total) : err;
	}
	release_terms(total);
	APPEND(total->terms, sum);
	total->owned = 1;
	return 0;
}

int reduction_add_held(struct reduction *reduction)
{
	for (size_t i = 0; i < reduction->table.count; i++)
		if (add_held_terms(reduction, &reduction->totals[i]))
			return -1;
	return 0;
}

/* A cast saturates or gives infinity, so the result is first made in a dtype that shows that. */
static enum shmbuf_dtype checked_dtype(const struct total *total)
{
	if (is_float(total->input))
		return running_dtype(total);
	if (is_float(total->result))
		return SHMBUF_FLOAT64;
	return total->result == SHMBUF_BOOL ? SHMBUF_INT64 : total->result;
}

static int finish_range(struct reduction *reduction, struct range range, struct shmbuf_tensor *out)
{
	const struct total *total = range.total;
	struct shmbuf_tensor sum = { 0 };
	int err = add_terms(reduction, range, &sum, reduction->op, checked_dtype(total));

	*out = (struct shmbuf_tensor){ 0 };
	if (err == -ERANGE)
		err = refuse_overflow(total, total->result);
	if (!err)
		err = check_fit(range, &sum, total->result);
	if (!err && sum.dtype == total->result)
		shmbuf_tensor_share(out, &sum);
	else if (!err)
		err = check(shmbuf_cast(out, &sum, total->result, reduction->pool, NULL));
	shmbuf_tensor_release(&sum);
	return err;
}

static bool is_lossy(int codec)
{
	return shmbuf_codec_info(codec) && shmbuf_codec_info(codec)->lossy;
}

/* Any other term would be decoded or moved whole for each range. */
static bool reads_in_ranges(const struct reduction *reduction, const struct total *total)
{
	FOR_EACH(term, total->terms)
		if (term->device != SHMBUF_CPU || !shmbuf_tensor_is_contiguous(term) ||
		    (term->codec != SHMBUF_RAW && !is_lossy(term->codec)))
			return false;
	return shmbuf_pool_device(reduction->pool) == SHMBUF_CPU;
}

/* Each piece is added while the one before it is being written. */
static int write_tensor(struct reduction *reduction, struct total *total,
			struct shmbuf_writer *writer)
{
	int64_t count = shmbuf_tensor_count(total->terms.items);
	bool whole = !reads_in_ranges(reduction, total);
	int64_t stride = whole ? count : SHMBUF_PIECE_ELEMENTS;

	for (int64_t first = 0; first < count; first += stride) {
		struct range range = { total, first, whole ? 0 : MIN(stride, count - first) };
		struct shmbuf_tensor piece;

		if (finish_range(reduction, range, &piece))
			return -1;
		if (check(shmbuf_writer_append(writer, &piece)))
			return -1;
	}
	return 0;
}

int reduction_finish(struct reduction *reduction, struct shmbuf_writer *writer)
{
	struct shmbuf_message *table = &reduction->table;
	bool in_pieces = writer;

	/* A writer finds ties by their memory, so such a result is made whole first. */
	for (size_t i = 0; i < table->count; i++)
		in_pieces &= reduction->totals[i].tie == i;

	int err = in_pieces ? check(shmbuf_writer_begin(writer, table)) : 0;

	for (size_t i = 0; i < table->count && !err; i++) {
		struct total *total = &reduction->totals[i];
		struct shmbuf_tensor *result = &table->entries[i].tensor;

		if (total->tie != i)
			shmbuf_tensor_share(result, &table->entries[total->tie].tensor);
		else if (in_pieces)
			err = write_tensor(reduction, total, writer);
		else
			err = finish_range(reduction, (struct range){ total }, result);
		release_terms(total);
	}
	return err || in_pieces || !writer ? err : check(shmbuf_writer_write(writer, table));
}

void reduction_release(struct reduction *reduction)
{
	for (size_t i = 0; i < reduction->table.count; i++) {
		release_terms(&reduction->totals[i]);
		free(reduction->totals[i].terms.items);
		free(reduction->totals[i].nonfinite);
	}
	shmbuf_message_release(&reduction->table);
	json_decref(reduction->positions);
	free(reduction->totals);
}
