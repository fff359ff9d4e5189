/* Exact sums of integers on the CPU, for any mix of dtypes: in 64 bits, or if need be in 128. */
#include "codecs/accumulate/pass.h"
#include "shmbuf/base/util.h"

static void add_to_totals(const struct run *run, __int128 *totals, enum shmbuf_dtype dtype,
			  const void *from)
{
	int64_t values[CODEC_TILE];

	run->pass->kernels->load(SHMBUF_INT64, values, dtype, from, run->count, PUT_STORE);
	for (size_t i = 0; i < run->count; i++)
		totals[i] += dtype == SHMBUF_UINT64 ? (__int128)(uint64_t)values[i] : values[i];
}

/* Integers, in 128 bits: for values near the limits of int64, and what else 64 bits cannot do. */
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
		add_to_totals(run, totals, pass->inputs[k].dtype, run_elements(run, k, &values));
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
	pass->kernels->store(dtype, run->out, work, &values, run->count, run->put);
	return faults;
}

/* Below this, float64 holds a total, and its quotient rounds to the integer that the exact one
 * does. */
#define EXACT_IN_F64 ((uint64_t)1 << 52)

/* A mean, or a sum for a float output. `values` holds the totals, and is overwritten. */
static void store_through_f64(const struct run *run, void *values)
{
	const struct convert_kernels *kernels = run->pass->kernels;
	const struct sum *sum = run->pass->sum;

	kernels->cast(SHMBUF_FLOAT64, values, SHMBUF_INT64, values, run->count, PUT_STORE);
	if (rule_rescales(&sum->rule))
		kernels->scale(SHMBUF_FLOAT64, values, run->count, (double)sum->rule.divisor,
			       sum->rule.scale);
	if (sum->rule.add)
		kernels->load(SHMBUF_FLOAT64, values, sum->out->dtype, run->out, run->count,
			      PUT_ADD);
	kernels->store(sum->out->dtype, run->out, SHMBUF_FLOAT64, values, run->count, run->put);
}

/* The usual sum of integers, in 64 bits. Returns false, and stores nothing, if that may not do. */
static bool add_narrow_run(const struct run *run, unsigned *faults)
{
	const struct pass *pass = run->pass;
	const struct sum *sum = pass->sum;
	const struct sum_rule *rule = &sum->rule;
	struct integer_range limits = rule_limits(rule);
	enum shmbuf_dtype dtype = sum->out->dtype;
	bool is_plain = is_integer(dtype) && rule->divisor == 1;
	_Alignas(CACHE_LINE) int64_t totals[CODEC_TILE], tile[CODEC_TILE];
	uint64_t bound = 0;

	if (!is_plain && (rule->max_of || dtype == SHMBUF_BOOL || (is_integer(dtype) && rule->add)))
		return false;
	for (size_t k = 0; k < sum->input_count; k++)
		bound |= pass->kernels->load_integers(totals, pass->inputs[k].dtype,
						      run_elements(run, k, tile), run->count,
						      k ? PUT_ADD : PUT_STORE);
	if (is_plain && rule->add)
		bound |= pass->kernels->load_integers(totals, dtype, run->out, run->count, PUT_ADD);
	if (bound >=
	    (is_plain || !is_integer(dtype) ? INT64_MAX : EXACT_IN_F64) / (sum->input_count + 1))
		return false;
	if (rule->max_of && limits.min > INT64_MIN)
		*faults = pass->kernels->outside(totals, run->count, limits.min,
						 (int64_t)MIN(limits.max, INT64_MAX));
	if (is_plain)
		pass->kernels->store(dtype, run->out, SHMBUF_INT64, totals, run->count, run->put);
	else
		store_through_f64(run, totals);
	return true;
}

void run_sum_integers(const struct run *run)
{
	unsigned faults = 0;

	if (!add_narrow_run(run, &faults))
		faults = add_wide_run(run);
	if (faults)
		run->pass->faults |= faults;
}

static bool is_out(const struct sum *sum, size_t input)
{
	return sum->inputs[input].data == sum->out->data;
}

bool cpu_can_undo(const struct sum *sum)
{
	size_t reads_of_out = sum->rule.add;

	if (!is_integer(sum->out->dtype) || sum->out->dtype == SHMBUF_BOOL ||
	    sum->rule.divisor != 1 || sum->first)
		return false;
	for (size_t k = 0; k < sum->input_count; k++) {
		if (sum->inputs[k].codec != SHMBUF_RAW ||
		    (is_out(sum, k) && sum->inputs[k].dtype == SHMBUF_BOOL))
			return false;
		reads_of_out += is_out(sum, k);
	}
	return reads_of_out == 1;
}

/* A sum that does not fit leaves its low bits, so subtracting the other inputs restores `out`. */
void run_undo_integers(const struct run *run)
{
	const struct convert_kernels *kernels = run->pass->kernels;
	const struct sum *sum = run->pass->sum;
	uint64_t values[CODEC_TILE], added[CODEC_TILE];

	kernels->load(SHMBUF_INT64, values, sum->out->dtype, run->out, run->count, PUT_STORE);
	for (size_t k = 0; k < sum->input_count; k++) {
		if (is_out(sum, k))
			continue;
		kernels->load(SHMBUF_INT64, added, sum->inputs[k].dtype, raw_elements(run, k),
			      run->count, PUT_STORE);
		for (size_t i = 0; i < run->count; i++)
			values[i] -= added[i];
	}
	kernels->store(sum->out->dtype, run->out, SHMBUF_INT64, values, run->count, PUT_STORE);
}
