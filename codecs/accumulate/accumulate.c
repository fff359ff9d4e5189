/* shmbuf_accumulate(): checking its arguments, and deriving the rule of the sum. */
#include "codecs/accumulate/sum.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>

enum shmbuf_dtype shmbuf_accumulator_dtype(enum shmbuf_dtype dtype)
{
	switch (shmbuf_dtype_kind(dtype)) {
	case SHMBUF_KIND_BOOL:
	case SHMBUF_KIND_INT:
		return SHMBUF_INT64;
	case SHMBUF_KIND_UINT:
		return SHMBUF_UINT64;
	case SHMBUF_KIND_FLOAT:
		return dtype == SHMBUF_FLOAT64 ? SHMBUF_FLOAT64 : SHMBUF_FLOAT32;
	default:
		return SHMBUF_NO_DTYPE;
	}
}

static int check_input(const struct shmbuf_tensor *input, const struct shmbuf_tensor *first,
		       bool may_mix, const struct shmbuf_accumulate_options *options)
{
	int err = options->write_back ? tensor_check_writable(input) : sum_check_input(input);

	if (err)
		return err;
	if (!shmbuf_dtype_is_computable(input->dtype))
		return fail(EINVAL, "cannot accumulate %s", shmbuf_dtype_name(input->dtype));
	if (options->write_back && input->codec != SHMBUF_RAW)
		return fail(EINVAL, "cannot write back to an encoded tensor");
	if (!tensor_same_shape(input, first))
		return fail(EINVAL, "its shape is %s, but the first input's is %s",
			    format_shape(input).text, format_shape(first).text);
	if (may_mix ? is_integer(input->dtype) != is_integer(first->dtype)
		    : input->dtype != first->dtype)
		return fail(EINVAL, "its dtype is %s, but the first input's is %s",
			    shmbuf_dtype_name(input->dtype), shmbuf_dtype_name(first->dtype));
	return options->count ? sum_check_range(input, options->first, options->count) : 0;
}

int sum_check_options(const struct shmbuf_accumulate_options *options, size_t count)
{
	if (check_reserved(options))
		return -ENOTSUP;
	if (!count)
		return fail(EINVAL, "there is nothing to accumulate: no inputs");
	if (options->op != SHMBUF_SUM && options->op != SHMBUF_MEAN)
		return fail(EINVAL, "unknown reduction %d", options->op);
	if (options->first && !options->count)
		return fail(EINVAL, "a range needs a count");
	if (options->write_back && options->count)
		return fail(EINVAL, "cannot write back a range");
	return 0;
}

/* The result will be stored as `dtype`. A bool or a float can stand for any value. */
static void limit_to(struct sum_rule *rule, enum shmbuf_dtype dtype)
{
	if (dtype == SHMBUF_BOOL || !is_integer(dtype))
		return;
	if (!rule->min_of || integer_range_of(dtype).min > rule_limits(rule).min)
		rule->min_of = dtype;
	if (!rule->max_of || integer_range_of(dtype).max < rule_limits(rule).max)
		rule->max_of = dtype;
}

/* The dtypes often prove that a sum fits. It then needs no check, and a GPU is not waited for. */
static void plan_integers(struct sum *sum, enum shmbuf_dtype dtype, bool writes_back)
{
	struct sum_rule *rule = &sum->rule;
	__int128 least = 0, most = 0;

	limit_to(rule, dtype);
	for (size_t i = 0; i < sum->input_count; i++) {
		enum shmbuf_dtype input = sum->inputs[i].dtype;

		least += integer_range_of(input).min;
		most += input == SHMBUF_BOOL ? 1 : integer_range_of(input).max;
		if (writes_back)
			limit_to(rule, input);
	}
	if (is_integer(dtype) && !rule->add &&
	    !integer_faults(integer_quotient(least, rule->divisor), rule_limits(rule)) &&
	    !integer_faults(integer_quotient(most, rule->divisor), rule_limits(rule)))
		rule->min_of = rule->max_of = SHMBUF_NO_DTYPE;
}

static int make_rule(struct sum *sum, enum shmbuf_dtype dtype,
		     const struct shmbuf_accumulate_options *options)
{
	struct sum_rule *rule = &sum->rule;
	bool wide = !fits_f32(dtype);

	for (size_t i = 0; i < sum->input_count; i++)
		wide |= sum->inputs[i].dtype == SHMBUF_FLOAT64;
	rule->work = is_integer(sum->inputs->dtype) ? SHMBUF_INT64
		     : wide			    ? SHMBUF_FLOAT64
						    : SHMBUF_FLOAT32;
	rule->divisor = options->op == SHMBUF_SUM ? 1
			: options->mean_of	  ? options->mean_of
						  : sum->input_count;
	rule->scale = options->has_scale ? options->scale : 1;
	rule->add = options->add;
	if (!shmbuf_dtype_is_computable(dtype) || (is_integer(dtype) && rule->work != SHMBUF_INT64))
		return fail(EINVAL, "cannot accumulate %s into %s",
			    shmbuf_dtype_name(sum->inputs->dtype), shmbuf_dtype_name(dtype));
	if (is_integer(dtype) && rule->scale != 1)
		return fail(EINVAL, "a scale needs a float output, not %s",
			    shmbuf_dtype_name(dtype));
	if (rule->work == SHMBUF_INT64)
		plan_integers(sum, dtype, options->write_back);
	return 0;
}

static int check_out_shape(const struct sum *sum, bool is_range)
{
	if (is_range && shmbuf_tensor_count(sum->out) != sum->count)
		return fail(EINVAL,
			    "the output's shape is %s, but the range has %" PRId64 " elements",
			    format_shape(sum->out).text, sum->count);
	return is_range ? 0 : sum_check_shape(sum->out, sum->inputs);
}

int sum_write_back(const struct sum *sum)
{
	int err = 0;

	for (size_t i = 0; i < sum->input_count && !err; i++) {
		struct shmbuf_tensor input = sum->inputs[i];

		err = shmbuf_decode(&input, sum->out, NULL, sum->stream);
	}
	return err;
}

static int allocate_out(const struct sum *sum, enum shmbuf_dtype dtype,
			const struct shmbuf_accumulate_options *options)
{
	const struct shmbuf_tensor *first = sum->inputs;

	if (options->count)
		return sum_allocate_out(sum->out, dtype, 1, &sum->count, options->pool,
					first->device);
	if (options->keep_layout)
		return sum_allocate_like(sum->out, dtype, first, options->pool);
	return sum_allocate_out(sum->out, dtype, first->rank, first->shape, options->pool,
				first->device);
}

int sum_prepare(struct sum *sum, struct shmbuf_tensor *out, const struct shmbuf_tensor *inputs,
		size_t count, const struct shmbuf_accumulate_options *options)
{
	bool is_new = tensor_is_unset(out), is_range = options->count;
	enum shmbuf_dtype dtype = is_new ? options->dtype : out->dtype;

	if (options->add && is_new)
		return fail(EINVAL, "there is no output to add to");

	int err = is_new ? 0 : sum_check_out(out);

	if (err)
		return err;
	for (size_t i = 0; i < count; i++) {
		err = check_input(&inputs[i], inputs, dtype, options);
		if (err)
			return fail_within(err, "input %zu", i);
	}
	dtype = dtype ? dtype : inputs->dtype;
	*sum = (struct sum){ out, inputs, count, options->first, .stream = options->stream };
	sum->count = is_range ? options->count : shmbuf_tensor_count(inputs);
	err = make_rule(sum, dtype, options);
	if (err)
		return err;
	if (is_new)
		return allocate_out(sum, dtype, options);
	for (size_t i = 0; i < count && !sum->keeps_out; i++)
		sum->keeps_out =
			options->add || options->write_back || tensors_may_overlap(out, &inputs[i]);
	return check_out_shape(sum, is_range);
}

int shmbuf_accumulate(struct shmbuf_tensor *out, const struct shmbuf_tensor *inputs, size_t count,
		      const struct shmbuf_accumulate_options *options)
{
	static const struct shmbuf_accumulate_options defaults;

	options = options ? options : &defaults;

	bool is_new = tensor_is_unset(out);
	struct sum sum;
	int err = sum_check_options(options, count);

	if (!err)
		err = sum_prepare(&sum, out, inputs, count, options);
	if (err)
		return err;
	err = sum_run(&sum);
	if (!err && options->write_back)
		err = sum_write_back(&sum);
	if (err && is_new)
		shmbuf_tensor_release(out);
	return err;
}
