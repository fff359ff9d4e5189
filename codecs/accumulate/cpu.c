/* A sum on the CPU: each thread builds a short run of values in its first-level cache. */
#include "codecs/accumulate/sum.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <stdatomic.h>
#include <stdlib.h>

/* Runs are kept short so that reading all the inputs and writing the output overlap. */
#define SHORT_RUN (2 * CODEC_BLOCK)

/* Up to this many bytes, everything is likely to be in a cache, and long runs cost fewer calls. */
#define CACHED_BYTES (512 * KIB)

#define FEW_INPUTS 16
#define KEPT_CURSORS 128

struct pass {
	const struct sum *sum;
	const struct convert_kernels *kernels;
	struct payload *inputs; /* a raw one has no codec */
	size_t run;
	enum put put;
	bool in_place; /* the values are built in `out` itself */
	_Atomic unsigned faults;
};

/* The consecutive elements that a thread is working on. */
struct run {
	struct pass *pass;
	int64_t first; /* among the inputs' elements */
	size_t count;
	char *out;
	uint64_t *cursors;
};

void payload_put_values(const struct payload *payload, int64_t first, size_t count,
			enum shmbuf_dtype work, void *values, enum put put, uint64_t *cursor)
{
	const struct codec *codec = payload->codec;

	if (payload->values == work && !payload->unrounded &&
	    (!codec->sparse || put != PUT_STREAM)) {
		if (codec->sparse && put == PUT_STORE)
			memset(values, 0, count * element_size(work));
		codec->read_values(payload, 1, first, count, values, codec->sparse ? PUT_ADD : put,
				   cursor);
		return;
	}

	const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
	_Alignas(CACHE_LINE) float staged[TILE_BYTES / sizeof(float)];

	/* The elements that a sparse payload omits must add nothing, and only -0 never does. */
	if (codec->sparse && put == PUT_ADD)
		for (size_t i = 0; i < count; i++)
			staged[i] = -0.0F;
	else if (codec->sparse)
		memset(staged, 0, count * sizeof(float));
	codec->read_values(payload, 1, first, count, staged, codec->sparse ? PUT_ADD : PUT_STORE,
			   cursor);
	if (payload->unrounded)
		kernels->round(payload->dtype, staged, count);
	kernels->load(work, values, payload->values, staged, count, put);
}

/* Of a raw input, or of an exact codec's, which are decoded into `tile`. */
static const void *elements_of(const struct run *run, const struct payload *input, void *tile)
{
	if (!input->codec)
		return input->data + run->first * element_size(input->dtype);
	if (!input->codec->read_tile(input, run->first, tile)) {
		run->pass->faults |= SUM_MALFORMED(input->codec->id);
		memset(tile, 0, TILE_BYTES);
	}
	return tile;
}

static bool is_lossy(const struct payload *input)
{
	return input->codec && input->codec->read_values;
}

static void put_input(const struct run *run, size_t index, enum shmbuf_dtype work, void *values,
		      enum put put)
{
	const struct payload *input = &run->pass->inputs[index];
	_Alignas(CACHE_LINE) char tile[TILE_BYTES];
	uint64_t fresh_cursor = 0;

	if (is_lossy(input))
		payload_put_values(input, run->first, run->count, work, values, put,
				   index < KEPT_CURSORS ? &run->cursors[index] : &fresh_cursor);
	else
		run->pass->kernels->load(work, values, input->dtype, elements_of(run, input, tile),
					 run->count, put);
}

/* How many inputs from the index-th on one kernel can add. */
static size_t group_at(const struct pass *pass, size_t index)
{
	const struct payload *inputs = &pass->inputs[index];
	size_t most = MIN(pass->sum->input_count - index, GROUP_SIZE), size = 0;

	while (size < most && (!inputs->codec || inputs[size].groupable) &&
	       inputs[size].codec == inputs->codec && inputs[size].dtype == inputs->dtype)
		size++;
	return pass->sum->rule.work == SHMBUF_FLOAT32 && size ? size : 1;
}

static void put_group(const struct run *run, size_t index, size_t size, void *values, enum put put)
{
	const struct payload *inputs = &run->pass->inputs[index];
	const char *elements[GROUP_SIZE];

	if (size == 1) {
		put_input(run, index, run->pass->sum->rule.work, values, put);
	} else if (inputs->codec) {
		inputs->codec->read_values(inputs, size, run->first, run->count, values, put, NULL);
	} else {
		for (size_t k = 0; k < size; k++)
			elements[k] = elements_of(run, &inputs[k], NULL);
		run->pass->kernels->sum(values, inputs->dtype, elements, size, run->count, put);
	}
}

static void add_float_run(const struct run *run)
{
	static double zeros[CODEC_TILE];
	const struct pass *pass = run->pass;
	const struct convert_kernels *kernels = pass->kernels;
	const struct sum_rule *rule = &pass->sum->rule;
	enum shmbuf_dtype dtype = pass->sum->out->dtype, work = rule->work;
	bool rescales = rule_rescales(rule), from_out = rule->add && !rescales;
	_Alignas(CACHE_LINE) char tile[TILE_BYTES];
	void *values = pass->in_place ? run->out : tile;
	enum put put = from_out ? PUT_ADD : pass->in_place ? pass->put : PUT_STORE;

	if (from_out && !pass->in_place)
		kernels->load(work, values, dtype, run->out, run->count, PUT_STORE);
	for (size_t i = 0, size; i < pass->sum->input_count; i += size, put = PUT_ADD) {
		size = group_at(pass, i);
		put_group(run, i, size, values, put);
	}
	if (rescales)
		kernels->scale(work, values, run->count, (double)rule->divisor, rule->scale);
	if (rescales && rule->add)
		kernels->load(work, values, dtype, run->out, run->count, PUT_ADD);
	if (rule->finite_only)
		kernels->subtract(work, values, values, zeros, run->count, INFINITY);
	if (!pass->in_place)
		kernels->store(dtype, run->out, work, values, run->count, pass->put);
}

static void add_to_totals(const struct run *run, __int128 *totals, enum shmbuf_dtype dtype,
			  const void *from)
{
	int64_t values[CODEC_TILE];

	run->pass->kernels->load(SHMBUF_INT64, values, dtype, from, run->count, PUT_STORE);
	for (size_t i = 0; i < run->count; i++)
		totals[i] += dtype == SHMBUF_UINT64 ? (__int128)(uint64_t)values[i] : values[i];
}

/* Integers, in 128 bits: for a mean, a float output, or values near the limits of int64. */
static unsigned add_wide_run(const struct run *run)
{
	const struct pass *pass = run->pass;
	const struct sum_rule *rule = &pass->sum->rule;
	struct integer_range limits = rule_limits(rule);
	enum shmbuf_dtype dtype = pass->sum->out->dtype;
	enum shmbuf_dtype work = is_integer(dtype) ? SHMBUF_INT64 : SHMBUF_FLOAT64;
	__int128 totals[CODEC_TILE];
	union {
		uint64_t integers[CODEC_TILE];
		double floats[CODEC_TILE];
	} values;
	unsigned faults = 0;

	memset(totals, 0, run->count * sizeof(totals[0]));
	for (size_t k = 0; k < pass->sum->input_count; k++)
		add_to_totals(run, totals, pass->inputs[k].dtype,
			      elements_of(run, &pass->inputs[k], &values));
	if (work == SHMBUF_INT64) {
		for (size_t i = 0; rule->divisor != 1 && i < run->count; i++)
			totals[i] = integer_quotient(totals[i], rule->divisor);
		if (rule->add)
			add_to_totals(run, totals, dtype, run->out);
		for (size_t i = 0; rule->max_of && i < run->count; i++)
			faults |= integer_faults(totals[i], limits);
		for (size_t i = 0; i < run->count; i++)
			values.integers[i] =
				dtype == SHMBUF_BOOL ? totals[i] != 0 : (uint64_t)totals[i];
	} else {
		for (size_t i = 0; i < run->count; i++)
			values.floats[i] =
				f64_from_i128(totals[i]) / (double)rule->divisor * rule->scale;
		if (rule->add)
			pass->kernels->load(work, &values, dtype, run->out, run->count, PUT_ADD);
		for (size_t i = 0; rule->max_of && i < run->count; i++)
			faults |= float_faults(values.floats[i], limits);
	}
	pass->kernels->store(dtype, run->out, work, &values, run->count, pass->put);
	return faults;
}

/* The usual sum of integers, in 64 bits. Returns false, and stores nothing, if that may wrap. */
static bool add_narrow_run(const struct run *run, unsigned *faults)
{
	const struct pass *pass = run->pass;
	const struct sum *sum = pass->sum;
	struct integer_range limits = rule_limits(&sum->rule);
	enum shmbuf_dtype dtype = sum->out->dtype;
	_Alignas(CACHE_LINE) int64_t totals[CODEC_TILE], tile[CODEC_TILE];
	uint64_t bound = 0;

	for (size_t k = 0; k < sum->input_count; k++)
		bound |= pass->kernels->load_integers(totals, pass->inputs[k].dtype,
						      elements_of(run, &pass->inputs[k], tile),
						      run->count, k ? PUT_ADD : PUT_STORE);
	if (sum->rule.add)
		bound |= pass->kernels->load_integers(totals, dtype, run->out, run->count, PUT_ADD);
	if (bound >= INT64_MAX / (sum->input_count + 1))
		return false;
	if (sum->rule.max_of && limits.min > INT64_MIN)
		*faults = pass->kernels->outside(totals, run->count, limits.min,
						 (int64_t)MIN(limits.max, INT64_MAX));
	pass->kernels->store(dtype, run->out, SHMBUF_INT64, totals, run->count, pass->put);
	return true;
}

static void add_integer_run(const struct run *run)
{
	const struct sum *sum = run->pass->sum;
	unsigned faults = 0;

	if (sum->rule.divisor != 1 || !is_integer(sum->out->dtype) || !add_narrow_run(run, &faults))
		faults = add_wide_run(run);
	if (faults)
		run->pass->faults |= faults;
}

static void cast_run(const struct run *run)
{
	const struct pass *pass = run->pass;
	const struct payload *input = pass->inputs;
	enum shmbuf_dtype dtype = pass->sum->out->dtype;
	_Alignas(CACHE_LINE) char tile[TILE_BYTES];

	if (!is_lossy(input)) {
		pass->kernels->cast(dtype, run->out, input->dtype, elements_of(run, input, tile),
				    run->count, pass->put);
	} else if (dtype == pass->sum->rule.work || dtype == input->values) {
		put_input(run, 0, dtype, run->out, pass->put);
	} else {
		put_input(run, 0, input->values, tile, PUT_STORE);
		pass->kernels->store(dtype, run->out, input->values, tile, run->count, pass->put);
	}
}

static void sum_chunk(void *context, size_t index)
{
	struct pass *pass = context;
	const struct sum *sum = pass->sum;
	int64_t start = (int64_t)index * CODEC_CHUNK, end = MIN(start + CODEC_CHUNK, sum->count);
	void (*kernel)(const struct run *run) = sum->rule.is_cast		 ? cast_run
						: sum->rule.work == SHMBUF_INT64 ? add_integer_run
										 : add_float_run;
	uint64_t cursors[KEPT_CURSORS];
	struct run run = { .pass = pass, .cursors = cursors };

	memset(cursors, 0, MIN(sum->input_count, KEPT_CURSORS) * sizeof(cursors[0]));
	for (; start < end; start += (int64_t)pass->run) {
		run.first = sum->first + start;
		run.count = MIN((int64_t)pass->run, end - start);
		run.out = (char *)sum->out->data + start * element_size(sum->out->dtype);
		kernel(&run);
	}
	if (pass->put == PUT_STREAM)
		pass->kernels->stream_end();
}

/* Where it changes no bits, a payload goes to the output without passing through float32. */
static void simplify_cast(struct payload *input, enum shmbuf_dtype dtype)
{
	if (!is_lossy(input) || (input->dtype != dtype && element_size(input->dtype) == 2))
		return;
	if (input->codec->plain_dtype) {
		input->dtype = input->codec->plain_dtype;
		input->codec = NULL;
	} else if (element_size(input->dtype) == 2 && input->groupable) {
		input->values = input->dtype;
	}
}

static void plan(struct pass *pass)
{
	const struct sum *sum = pass->sum;
	const struct shmbuf_tensor *out = sum->out;
	uint64_t moved = sum->count * element_size(out->dtype);
	bool needs_tiles = false, out_is_input = false, out_is_later_input = false;

	for (size_t i = 0; i < sum->input_count; i++) {
		const struct payload *input = &pass->inputs[i];
		bool is_out = !input->codec &&
			      input->data + sum->first * element_size(input->dtype) == out->data;

		moved += input->codec ? input->size
				      : (uint64_t)sum->count * element_size(input->dtype);
		needs_tiles |= input->codec && (input->codec->read_tile || input->codec->sparse);
		out_is_input |= is_out;
		out_is_later_input |= is_out && (i || sum->rule.add);
	}
	pass->put = sum->rule.add || out_is_input ? PUT_STORE : put_for(out->data, moved);

	/* If one kernel call gives the result, it can write `out` with non-temporal stores. */
	const struct payload *first = pass->inputs;
	bool one_kernel =
		sum->rule.is_cast
			? !first->codec || (first->values == out->dtype && !first->unrounded)
			: out->dtype == sum->rule.work && !rule_rescales(&sum->rule) &&
				  group_at(pass, 0) == sum->input_count;

	pass->in_place = out->dtype == sum->rule.work && (pass->put == PUT_STORE || one_kernel) &&
			 !out_is_later_input && !(sum->rule.add && rule_rescales(&sum->rule));
	pass->run = needs_tiles || one_kernel || moved <= CACHED_BYTES ? CODEC_TILE : SHORT_RUN;
}

int accumulate_on_cpu(const struct sum *sum)
{
	struct payload few[FEW_INPUTS];
	struct pass pass = {
		.sum = sum,
		.kernels = ISA_SELECT(convert_kernels),
		.inputs = sum->input_count <= FEW_INPUTS ? few
							 : calloc(sum->input_count, sizeof(few[0])),
	};
	int err = 0;

	if (!pass.inputs)
		return fail_alloc();
	for (size_t i = 0; i < sum->input_count && !err; i++) {
		if (sum->inputs[i].codec == SHMBUF_RAW)
			payload_describe(&pass.inputs[i], NULL, &sum->inputs[i]);
		else
			err = payload_open(&pass.inputs[i], &sum->inputs[i], sum->first,
					   sum->first + sum->count);
	}
	if (!err) {
		if (sum->rule.is_cast)
			simplify_cast(pass.inputs, sum->out->dtype);
		plan(&pass);
		parallel_for(div_round_up(sum->count, CODEC_CHUNK), sum_chunk, &pass);
	}
	if (pass.faults)
		err = sum_fail(sum, pass.faults);
	if (pass.inputs != few)
		free(pass.inputs);
	return err;
}
