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

/* Whether writing an element of `out` could change an element of `input` that is yet to be read. */
static bool has_hazard(const struct sum *sum, const struct shmbuf_tensor *input)
{
	const struct shmbuf_tensor *out = sum->out;
	size_t size = shmbuf_dtype_size(out->dtype);

	if (!tensors_may_overlap(input, out))
		return false;
	return input->codec != SHMBUF_RAW || shmbuf_dtype_size(input->dtype) != size ||
	       (char *)input->data + sum->first * size != out->data ||
	       !shmbuf_tensor_is_contiguous(input) || !shmbuf_tensor_is_contiguous(out);
}

static bool must_copy(const struct sum *sum, const struct shmbuf_tensor *input, int device)
{
	bool takes_strides = device != SHMBUF_CPU && sum->count == shmbuf_tensor_count(input);

	return (device == SHMBUF_CPU && input->device != device) ||
	       (!takes_strides && !shmbuf_tensor_is_contiguous(input)) || has_hazard(sum, input);
}

bool sum_may_fault(const struct sum *sum)
{
	for (size_t i = 0; i < sum->input_count; i++)
		if (sum->inputs[i].codec == SHMBUF_CODEC_LOSSLESS)
			return true;
	return sum->rule.max_of;
}

static int accumulate_on(const struct sum *sum, int device)
{
	return device == SHMBUF_CPU ? accumulate_on_cpu(sum) : accumulate_on_gpu(device, sum);
}

/* The sum goes to a temporary if it may fail halfway, or if the CPU cannot write `out`'s strides.
 */
static int run_ready(const struct sum *sum, int device)
{
	struct shmbuf_tensor *out = sum->out, packed;
	struct sum inner = *sum;

	if (!(sum->keeps_out && sum_may_fault(sum)) &&
	    (device != SHMBUF_CPU || shmbuf_tensor_is_contiguous(out)))
		return accumulate_on(sum, device);

	int err = sum->rule.add ? tensor_clone_to(&packed, out, out->device, sum->stream)
				: sum_allocate_out(&packed, out->dtype, out->rank, out->shape, NULL,
						   out->device);

	if (err)
		return err;
	inner.out = &packed;
	err = accumulate_on(&inner, device);
	if (!err)
		err = shmbuf_tensor_copy(out, &packed, sum->stream);
	shmbuf_tensor_release(&packed);
	return err;
}

static int run_staged(const struct sum *sum, int device)
{
	struct shmbuf_tensor *staged = calloc(sum->input_count, sizeof(*staged));
	struct sum ready = *sum;
	int err = 0;

	if (!staged)
		return fail_alloc();
	for (size_t i = 0; i < sum->input_count && !err; i++) {
		const struct shmbuf_tensor *input = &sum->inputs[i];

		if (must_expand(input))
			err = shmbuf_decode(&staged[i], input, NULL, sum->stream);
		else
			shmbuf_tensor_share(&staged[i], input);
		if (!err && must_copy(sum, &staged[i], device)) {
			struct shmbuf_tensor original = staged[i];

			err = tensor_clone_to(&staged[i], &original, device, sum->stream);
			if (!err)
				shmbuf_tensor_release(&original);
		}
	}
	ready.inputs = staged;
	if (!err)
		err = run_ready(&ready, device);
	for (size_t i = 0; i < sum->input_count; i++)
		shmbuf_tensor_release(&staged[i]);
	free(staged);
	return err;
}

int sum_run(const struct sum *sum)
{
	int device = choose_device(sum);

	if (!sum->count)
		return 0;
	for (size_t i = 0; i < sum->input_count; i++)
		if (must_expand(&sum->inputs[i]) || must_copy(sum, &sum->inputs[i], device))
			return run_staged(sum, device);
	return run_ready(sum, device);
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
