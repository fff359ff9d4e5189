/* A sum on the CPU: each thread builds a short run of values in its first-level cache. */
#include "codecs/accumulate/pass.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

/* Runs are kept short so that reading all the inputs and writing the output overlap. */
#define SHORT_RUN (2 * CODEC_BLOCK)

/* Up to this many bytes, everything is likely to be in a cache, and long runs cost fewer calls. */
#define CACHED_BYTES (512 * KIB)

#define FEW_INPUTS 16
#define KEPT_CURSORS 128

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

const void *run_elements(const struct run *run, size_t index, void *tile)
{
	const struct payload *input = &run->pass->inputs[index];

	if (!input->codec)
		return raw_elements(run, index);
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
		run->pass->kernels->load(work, values, input->dtype, run_elements(run, index, tile),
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
			elements[k] = raw_elements(run, index + k);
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
	enum put put = from_out ? PUT_ADD : pass->in_place ? run->put : PUT_STORE;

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
		kernels->store(dtype, run->out, work, values, run->count, run->put);
}

static void cast_run(const struct run *run)
{
	const struct pass *pass = run->pass;
	const struct payload *input = pass->inputs;
	enum shmbuf_dtype dtype = pass->sum->out->dtype;
	_Alignas(CACHE_LINE) char tile[TILE_BYTES];

	if (!is_lossy(input)) {
		pass->kernels->cast(dtype, run->out, input->dtype, run_elements(run, 0, tile),
				    run->count, run->put);
	} else if (dtype == pass->sum->rule.work || dtype == input->values) {
		put_input(run, 0, dtype, run->out, run->put);
	} else {
		put_input(run, 0, input->values, tile, PUT_STORE);
		pass->kernels->store(dtype, run->out, input->values, tile, run->count, run->put);
	}
}

/* Returns how many elements it did. */
static size_t add_alike_run(const struct run *run)
{
	const struct sum *sum = run->pass->sum;
	const struct sum_rule *rule = &sum->rule;
	const char *inputs[ALIKE_INPUTS + 1];
	struct alike_sum alike = { sum->out->dtype, run->out, inputs,
				   .rescales = rule_rescales(rule) };

	if (alike.rescales) {
		alike.adds_out = rule->add;
		alike.divisor = (double)rule->divisor;
		alike.inverse = rule->divisor & (rule->divisor - 1) ? 0 : 1 / alike.divisor;
		alike.scale = isnan(rule->scale) ? NAN : rule->scale;
	} else if (rule->add) {
		inputs[alike.input_count++] = run->out;
	}
	for (size_t k = 0; k < sum->input_count; k++)
		inputs[alike.input_count++] = raw_elements(run, k);
	return ISA_SELECT(alike_kernels)->sum(&alike, run->count, run->put);
}

/* After a partial sum has overflowed, the next tile is done in wider integers. */
static void add_alike_runs(struct run run)
{
	size_t size = element_size(run.pass->sum->out->dtype), left = run.count;

	for (bool overflowed = false; left; overflowed = !overflowed) {
		run.count = overflowed ? MIN(left, CODEC_TILE) : left;
		if (overflowed)
			run_sum_integers(&run);
		else
			run.count = add_alike_run(&run);
		run.first += (int64_t)run.count;
		run.out += run.count * size;
		left -= run.count;
	}
}

void run_sum(const struct run *run)
{
	const struct pass *pass = run->pass;

	if (pass->sum->rule.is_cast)
		cast_run(run);
	else if (pass->undoes)
		run_undo_integers(run);
	else if (pass->alike)
		add_alike_runs(*run);
	else if (pass->sum->rule.work == SHMBUF_INT64)
		run_sum_integers(run);
	else
		add_float_run(run);
}

static void sum_chunk(struct pass *pass, size_t index)
{
	const struct sum *sum = pass->sum;
	int64_t start = (int64_t)index * CODEC_CHUNK, end = MIN(start + CODEC_CHUNK, sum->count);
	uint64_t cursors[KEPT_CURSORS];
	struct run run = { .pass = pass, .put = pass->put, .cursors = cursors };

	memset(cursors, 0, MIN(sum->input_count, KEPT_CURSORS) * sizeof(cursors[0]));
	for (; start < end; start += (int64_t)pass->run) {
		run.first = sum->first + start;
		run.count = MIN((int64_t)pass->run, end - start);
		run.out = (char *)sum->out->data + start * element_size(sum->out->dtype);
		run_sum(&run);
	}
}

static void run_task(void *context, size_t index)
{
	struct pass *pass = context;

	if (pass->strided)
		strided_task(pass, index);
	else
		sum_chunk(pass, index);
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

static bool is_alike(const struct pass *pass)
{
	const struct sum *sum = pass->sum;
	enum shmbuf_dtype dtype = sum->out->dtype;
	bool alike = dtype <= SHMBUF_FLOAT64 && sum->input_count <= ALIKE_INPUTS &&
		     !sum->rule.is_cast && !sum->rule.finite_only &&
		     !(is_integer(dtype) && rule_rescales(&sum->rule));

	for (size_t i = 0; alike && i < sum->input_count; i++)
		alike = !pass->inputs[i].codec && pass->inputs[i].dtype == dtype;
	return alike;
}

static void plan(struct pass *pass)
{
	const struct sum *sum = pass->sum;
	const struct shmbuf_tensor *out = sum->out;
	uint64_t moved = sum->count * element_size(out->dtype);
	bool all_sparse = true;
	bool needs_tiles = false, out_is_input = false, out_is_later_input = false;

	for (size_t i = 0; i < sum->input_count; i++) {
		const struct payload *input = &pass->inputs[i];
		bool is_out = !input->codec &&
			      input->data + sum->first * element_size(input->dtype) == out->data;

		moved += input->codec ? input->size
				      : (uint64_t)sum->count * element_size(input->dtype);
		needs_tiles |= input->codec && (input->codec->read_tile || input->codec->sparse);
		all_sparse &= input->codec && input->codec->sparse;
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

	/* Each run of a list of entries ends in a mispredicted branch, so these are as long as
	 * fits. */
	if (all_sparse && sum->rule.work == SHMBUF_FLOAT32 && !sum->rule.is_cast)
		pass->run = TILE_BYTES / sizeof(float);
	pass->alike = is_alike(pass);
	if (pass->alike || (sum->rule.is_cast && !first->codec))
		pass->run = CODEC_CHUNK;
}

/* The caller frees `pass->strided`, after a failure too. */
static int open_pass(struct pass *pass, const struct sum *sum, struct payload *inputs)
{
	bool contiguous = shmbuf_tensor_is_contiguous(sum->out);

	*pass = (struct pass){ sum, ISA_SELECT(convert_kernels), inputs,
			       .task_count = div_round_up(sum->count, CODEC_CHUNK) };
	for (size_t i = 0; i < sum->input_count; i++) {
		if (sum->inputs[i].codec == SHMBUF_RAW) {
			payload_describe(&inputs[i], NULL, &sum->inputs[i]);
			contiguous &= shmbuf_tensor_is_contiguous(&sum->inputs[i]);
			continue;
		}

		int err = payload_open(&inputs[i], &sum->inputs[i], sum->first,
				       sum->first + sum->count);

		if (err)
			return err;
	}
	if (sum->rule.is_cast)
		simplify_cast(inputs, sum->out->dtype);
	plan(pass);
	return contiguous ? 0 : strided_plan(pass);
}

int accumulate_on_cpu(const struct sum *sum)
{
	struct payload few[FEW_INPUTS];
	struct payload *inputs =
		sum->input_count <= FEW_INPUTS ? few : calloc(sum->input_count, sizeof(few[0]));
	struct pass pass;

	if (!inputs)
		return fail_alloc();

	int err = open_pass(&pass, sum, inputs);

	if (!err)
		parallel_for(pass.task_count, run_task, &pass);
	if (pass.faults && sum->keeps_out && cpu_can_undo(sum)) {
		pass.undoes = true;
		pass.run = CODEC_TILE;
		parallel_for(pass.task_count, run_task, &pass);
	}
	if (pass.faults)
		err = sum_fail(sum, pass.faults);
	free(pass.strided);
	if (inputs != few)
		free(inputs);
	return err;
}

struct passes {
	struct pass *each;
	size_t count, task_count;
};

static void run_task_of_many(void *context, size_t index)
{
	const struct passes *passes = context;
	size_t low = 0, high = passes->count;

	while (high - low > 1) {
		size_t middle = (low + high) / 2;

		*(passes->each[middle].first_task <= index ? &low : &high) = middle;
	}
	run_task(&passes->each[low], index - passes->each[low].first_task);
}

static void run_every_task(void *context, __attribute__((unused)) size_t index)
{
	for (size_t i = 0; i < ((struct passes *)context)->task_count; i++)
		run_task_of_many(context, i);
}

int accumulate_many_on_cpu(const struct sum *const *sums, size_t count, size_t *failed)
{
	size_t input_count = sums[0]->input_count;
	struct passes passes = { calloc(count, sizeof(struct pass)) };
	struct payload *inputs = reallocarray(NULL, count, input_count * sizeof(*inputs));
	int64_t elements = 0;
	int err = 0;

	*failed = 0;
	if (!passes.each || !inputs) {
		free(inputs);
		free(passes.each);
		return fail_alloc();
	}
	for (; !err && passes.count < count; passes.count++) {
		struct pass *pass = &passes.each[passes.count];

		*failed = passes.count;
		err = open_pass(pass, sums[passes.count], inputs + passes.count * input_count);
		pass->first_task = passes.task_count;
		passes.task_count += pass->task_count;
		elements += pass->sum->count;
	}
	if (!err && elements <= CODEC_CHUNK)
		parallel_for(1, run_every_task, &passes);
	else if (!err)
		parallel_for(passes.task_count, run_task_of_many, &passes);
	for (size_t i = 0; i < passes.count; i++) {
		if (!err && passes.each[i].faults) {
			err = sum_fail(sums[i], passes.each[i].faults);
			*failed = i;
		}
		free(passes.each[i].strided);
	}
	free(inputs);
	free(passes.each);
	return err;
}
