/* Choosing where a sum runs, and bringing its tensors into the form that the device needs. */
#include "codecs/accumulate/sum.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>
#include <stdlib.h>

int tensor_clone_to(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int device,
		    shmbuf_stream stream)
{
	struct shmbuf_pool *pool;
	int err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool);

	return err ? err : shmbuf_tensor_clone(out, tensor, pool, stream);
}

/* Of each element of a broadcast input, from which on cast_distinct() pays. */
#define FEWEST_REPEATS 8

/* The places in a staged sum's `tensors`. */
enum {
	STAGED_TEMPORARY,
	STAGED_OUT,
	STAGED_INPUTS
};

/* Several inputs on a GPU are added there, since their sum is less to move. */
static int choose_device(const struct sum *sum)
{
	int device = sum->out->device;

	for (size_t i = 0; device == SHMBUF_CPU && sum->input_count > 1 && i < sum->input_count;
	     i++)
		device = sum->inputs[i].device;
	return device;
}

static bool must_expand(const struct shmbuf_tensor *input)
{
	return codec_of(input)->decode && !codec_of(input)->read_tile;
}

bool sum_is_elementwise(const struct sum *sum)
{
	for (size_t i = 0; i < sum->input_count; i++)
		if (sum->inputs[i].codec != SHMBUF_RAW ||
		    !tensor_same_shape(&sum->inputs[i], sum->out))
			return false;
	return true;
}

/* Whether all the tensors have one layout without gaps, so that their axes do not matter. */
static bool shares_dense_layout(const struct sum *sum)
{
	struct byte_span span = tensor_span(sum->out);
	bool shares = !span.low && (uint64_t)span.high == shmbuf_tensor_nbytes(sum->out) &&
		      sum_is_elementwise(sum);

	for (size_t i = 0; shares && i < sum->input_count; i++)
		shares = tensor_same_strides(&sum->inputs[i], sum->out);
	return shares;
}

static void flatten(struct shmbuf_tensor *tensor, int64_t count)
{
	tensor->rank = 1;
	tensor->shape[0] = count;
	tensor->strides[0] = 1;
}

/* Whether writing an element of `out` could change an element of `input` that is yet to be read. */
static bool has_hazard(const struct sum *sum, const struct shmbuf_tensor *input, int device)
{
	const struct shmbuf_tensor *out = sum->out;
	size_t size = shmbuf_dtype_size(out->dtype);

	if (!tensors_may_overlap(input, out) ||
	    (device == SHMBUF_CPU && tensors_coincide(input, out)))
		return false;
	return input->codec != SHMBUF_RAW || shmbuf_dtype_size(input->dtype) != size ||
	       (char *)input->data + sum->first * size != out->data ||
	       !shmbuf_tensor_is_contiguous(input) || !shmbuf_tensor_is_contiguous(out);
}

static bool must_copy(const struct sum *sum, const struct shmbuf_tensor *input, int device,
		      bool takes_strides)
{
	return (device == SHMBUF_CPU && input->device != device) ||
	       (!takes_strides && !shmbuf_tensor_is_contiguous(input)) ||
	       has_hazard(sum, input, device);
}

bool sum_may_fault(const struct sum *sum)
{
	for (size_t i = 0; i < sum->input_count; i++)
		if (sum->inputs[i].codec == SHMBUF_CODEC_LOSSLESS)
			return true;
	return sum->rule.max_of;
}

static bool must_keep_out(const struct sum *sum, int device)
{
	return sum->keeps_out && sum_may_fault(sum) && !(device == SHMBUF_CPU && cpu_can_undo(sum));
}

static int replace_by_clone(struct shmbuf_tensor *tensor, int device, shmbuf_stream stream)
{
	struct shmbuf_tensor original = *tensor;
	int err = tensor_clone_to(tensor, &original, device, stream);

	if (!err)
		shmbuf_tensor_release(&original);
	return err;
}

static int stage_inputs(struct staged_sum *staged, bool takes_strides)
{
	const struct sum *sum = &staged->sum;
	int err = 0;

	for (size_t i = 0; i < sum->input_count && !err; i++) {
		struct shmbuf_tensor *input = &staged->tensors[STAGED_INPUTS + i];

		if (must_expand(input)) {
			struct shmbuf_tensor encoded = *input;

			*input = (struct shmbuf_tensor){ 0 };
			err = shmbuf_decode(input, &encoded, NULL, sum->stream);
			shmbuf_tensor_release(&encoded);
		}
		if (!err && must_copy(sum, input, staged->device, takes_strides))
			err = replace_by_clone(input, staged->device, sum->stream);
	}
	return err;
}

static int stage_out(struct staged_sum *staged)
{
	const struct shmbuf_tensor *out = staged->sum.out;
	struct shmbuf_tensor *temporary = &staged->tensors[STAGED_TEMPORARY];

	staged->sum.out = temporary;
	staged->sum.keeps_out = false;
	if (staged->sum.rule.add)
		return tensor_clone_to(temporary, out, out->device, staged->sum.stream);
	return sum_allocate_out(temporary, out->dtype, out->rank, out->shape, NULL, out->device);
}

static bool is_ready(const struct sum *sum, int device)
{
	for (size_t i = 0; i < sum->input_count; i++)
		if (must_expand(&sum->inputs[i]) || must_copy(sum, &sum->inputs[i], device, false))
			return false;
	return !sum->defers && shmbuf_tensor_is_contiguous(sum->out) && !must_keep_out(sum, device);
}

int sum_stage(struct staged_sum *staged, const struct sum *given)
{
	struct sum *sum = &staged->sum;
	int device = choose_device(given);

	*staged = (struct staged_sum){ *given, device };
	if (is_ready(sum, device))
		return 0;

	int err = tensor_check_distinct(sum->out);

	if (err)
		return err;

	bool flattens = shares_dense_layout(sum);
	struct shmbuf_tensor *tensors =
		reallocarray(NULL, STAGED_INPUTS + sum->input_count, sizeof(*tensors));

	if (!tensors)
		return fail_alloc();
	tensors[STAGED_TEMPORARY].buffer = NULL;
	for (size_t i = STAGED_OUT; i < STAGED_INPUTS + sum->input_count; i++) {
		shmbuf_tensor_share(&tensors[i],
				    i == STAGED_OUT ? sum->out : &sum->inputs[i - STAGED_INPUTS]);
		if (flattens)
			flatten(&tensors[i], sum->count);
	}
	staged->tensors = tensors;
	sum->out = &tensors[STAGED_OUT];
	sum->inputs = &tensors[STAGED_INPUTS];

	bool takes_strides = device == SHMBUF_CPU ? flattens || cpu_takes_strides(sum)
						  : sum->count == shmbuf_tensor_count(sum->inputs);

	err = stage_inputs(staged, takes_strides);
	if (!err &&
	    (sum->defers || must_keep_out(sum, device) ||
	     (device == SHMBUF_CPU && !takes_strides && !shmbuf_tensor_is_contiguous(sum->out))))
		err = stage_out(staged);
	return err;
}

int sum_unstage(struct staged_sum *staged, int err)
{
	struct shmbuf_tensor *tensors = staged->tensors;

	if (!tensors)
		return err;
	if (!err && staged->sum.out == &tensors[STAGED_TEMPORARY])
		err = shmbuf_tensor_copy(&tensors[STAGED_OUT], staged->sum.out, staged->sum.stream);
	for (size_t i = 0; i < STAGED_INPUTS + staged->sum.input_count; i++)
		shmbuf_buffer_unref(tensors[i].buffer);
	free(tensors);
	return err;
}

/* A cast of a broadcast input casts each distinct element once, and then copies the results. */
static int cast_distinct(const struct sum *sum)
{
	struct shmbuf_tensor distinct = *sum->inputs, results = { 0 };

	for (int axis = 0; axis < distinct.rank; axis++)
		distinct.shape[axis] = distinct.strides[axis] ? distinct.shape[axis] : 1;

	int err = cast_keeping_layout(&results, &distinct, sum->out->dtype, NULL, sum->stream);

	if (err)
		return err;
	for (int axis = 0; axis < distinct.rank; axis++) {
		results.shape[axis] = sum->out->shape[axis];
		results.strides[axis] = distinct.strides[axis] ? results.strides[axis] : 0;
	}
	err = shmbuf_tensor_copy(sum->out, &results, sum->stream);
	shmbuf_tensor_release(&results);
	return err;
}

/* A cast that widens takes no longer than the copy would. */
static bool casts_repeats(const struct sum *sum)
{
	int64_t repeats = 1;

	if (!sum->rule.is_cast || sum->count < CODEC_TILE || sum->out->device != SHMBUF_CPU ||
	    element_size(sum->out->dtype) > element_size(sum->inputs->dtype))
		return false;
	for (int axis = 0; axis < sum->inputs->rank; axis++)
		repeats *= sum->inputs->strides[axis] ? 1 : sum->inputs->shape[axis];
	return repeats >= FEWEST_REPEATS && sum->inputs->device == SHMBUF_CPU &&
	       sum_is_elementwise(sum);
}

int sum_run(const struct sum *sum)
{
	struct staged_sum staged;

	if (!sum->count)
		return 0;
	if (casts_repeats(sum))
		return cast_distinct(sum);

	int err = sum_stage(&staged, sum);

	if (!err)
		err = staged.device == SHMBUF_CPU ? accumulate_on_cpu(&staged.sum)
						  : accumulate_on_gpu(staged.device, &staged.sum);
	return sum_unstage(&staged, err);
}

int sum_fail(const struct sum *sum, unsigned faults)
{
	if (faults >= SUM_MALFORMED(0))
		return fail(EBADMSG, "a %s payload is malformed",
			    shmbuf_codec_name(__builtin_ctz(faults / SUM_MALFORMED(0))));

	enum shmbuf_dtype dtype = faults & SUM_TOO_HIGH ? sum->rule.max_of : sum->rule.min_of;

	if (dtype != sum->out->dtype)
		return fail(ERANGE,
			    "the result does not fit %s, to which it is written back; give inputs "
			    "of a wider dtype",
			    shmbuf_dtype_name(dtype));
	return fail(ERANGE, "the sum does not fit %s; ask for a wider dtype, such as %s",
		    shmbuf_dtype_name(dtype), element_size(dtype) < 8 ? "int64" : "float64");
}

int sum_check_input(const struct shmbuf_tensor *input)
{
	struct payload payload;

	return input->codec == SHMBUF_RAW ? shmbuf_tensor_check(input)
					  : payload_open(&payload, input, 0, 0);
}

int sum_check_range(const struct shmbuf_tensor *input, int64_t first, int64_t count)
{
	int64_t all = shmbuf_tensor_count(input);

	if (first < 0 || count < 0 || first > all || count > all - first)
		return fail(EINVAL,
			    "%" PRId64 " elements from %" PRId64 " on are not within the %" PRId64
			    " of the input",
			    count, first, all);
	if (input->codec != SHMBUF_RAW && first % CODEC_TILE)
		return fail(
			EINVAL,
			"a range of an encoded input starts at a multiple of %d, not at %" PRId64,
			CODEC_TILE, first);
	return 0;
}

int sum_check_out(const struct shmbuf_tensor *out)
{
	int err = tensor_check_writable(out);

	if (err)
		return fail_within(err, "the output");
	return out->codec == SHMBUF_RAW ? 0 : fail(EINVAL, "the output is encoded");
}

int sum_check_shape(const struct shmbuf_tensor *out, const struct shmbuf_tensor *input)
{
	if (!tensor_same_shape(out, input))
		return fail(EINVAL, "the output's shape is %s, but the input's is %s",
			    format_shape(out).text, format_shape(input).text);
	return 0;
}

int sum_allocate_out(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, int rank,
		     const int64_t *shape, struct shmbuf_pool *pool, int device)
{
	int err = tensor_describe(out, dtype, rank, shape);

	return err ? err : tensor_attach(out, pool, device, shmbuf_tensor_nbytes(out));
}

int sum_allocate_like(struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		      const struct shmbuf_tensor *like, struct shmbuf_pool *pool)
{
	int err = sum_allocate_out(out, dtype, like->rank, like->shape, pool, like->device);

	if (!err && !shmbuf_tensor_is_contiguous(like))
		order_like(out, like);
	return err;
}

int cast_keeping_layout(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			enum shmbuf_dtype dtype, struct shmbuf_pool *pool, shmbuf_stream stream)
{
	if (!tensor_is_unset(out) || dtype == tensor->dtype || shmbuf_tensor_is_contiguous(tensor))
		return shmbuf_cast(out, tensor, dtype, pool, stream);

	int err = sum_allocate_like(out, dtype, tensor, pool);

	if (err)
		return err;
	err = shmbuf_decode(out, tensor, NULL, stream);
	if (err)
		shmbuf_tensor_release(out);
	return err;
}
