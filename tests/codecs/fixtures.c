/* The tensors and comparisons of fixtures.h. */
#include "tests/codecs/fixtures.h"

#include "tests/cuda/gpu_support.h"

#include <inttypes.h>

#define GUARD_ELEMENTS 80
#define GUARD_BYTE 0xa5

const enum shmbuf_dtype lossy_dtypes[4] = { SHMBUF_FLOAT16, SHMBUF_BFLOAT16, SHMBUF_FLOAT32,
					    SHMBUF_FLOAT64 };
const char *const lossy_specs[12] = {
	"fp16",	 "bf16", "fp8e4m3",	  "fp8e5m2",	"int8",		"uint8",
	"int16", "int4", "threshold:1.5", "bitmap:0.7", "flexible:0.5", "adaptive:0.05",
};

int test_device;

static char attempt[256];

static struct kept {
	struct shmbuf_tensor tensor;
	const struct shmbuf_tensor *surroundings; /* of a guarded one */
	struct kept *next;
} *kept_tensors;

void run_placed_test(void **state)
{
	const struct placed_test *test = *state;
	bool on_gpu = !strcmp(test->where, "gpu"), any_isa = on_gpu || !strcmp(test->where, "cpu");

	release_tensors();
	attempt[0] = 0;
	if (on_gpu)
		require_gpus(1);
	if (shmbuf_set_isa(any_isa ? NULL : test->where) == -ENOTSUP)
		skip();
	shmbuf_set_num_threads(2);
	test_device = on_gpu ? SHMBUF_CUDA(0) : SHMBUF_CPU;
	test->body(state);
	release_tensors();
}

int64_t by_speed(int64_t fast, int64_t slow)
{
	const char *wanted = getenv("SHMBUF_TEST_SLOW");
	struct shmbuf_cuda_driver_info driver;

	if (test_device == SHMBUF_CPU || (wanted && !strcmp(wanted, "1")))
		return fast;
	assert_ok(shmbuf_cuda_describe_driver(&driver));
	return driver.simulated ? slow : fast;
}

void trying(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(attempt, sizeof(attempt), format, args);
	va_end(args);
}

const char *being_tried(void)
{
	return attempt;
}

struct shmbuf_tensor *unset_tensor(void)
{
	struct kept *kept = calloc(1, sizeof(*kept));

	if (!kept)
		fail_msg("out of memory");
	kept->next = kept_tensors;
	kept_tensors = kept;
	return &kept->tensor;
}

void release_tensors(void)
{
	while (kept_tensors) {
		struct kept *kept = kept_tensors;

		kept_tensors = kept->next;
		shmbuf_tensor_release(&kept->tensor);
		free(kept);
	}
}

struct shmbuf_tensor *zeros(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor *tensor = unset_tensor();

	assert_ok(shmbuf_tensor_zeros(tensor, NULL, dtype, 1, &count));
	return tensor;
}

struct shmbuf_tensor *vector_of(enum shmbuf_dtype dtype, const double *values, int64_t count)
{
	struct shmbuf_tensor *tensor = zeros(dtype, count);

	for (int64_t i = 0; i < count; i++)
		set_value(tensor, i, values[i]);
	return tensor;
}

struct shmbuf_tensor *normal_values(enum shmbuf_dtype dtype, int64_t count, double deviation)
{
	struct shmbuf_tensor *tensor = zeros(dtype, count);

	for (int64_t i = 0; i < count; i++)
		set_value(tensor, i, random_normal() * deviation);
	return tensor;
}

struct shmbuf_tensor *random_bits(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor *tensor = zeros(dtype, count);

	for (int64_t i = 0; i < count; i++)
		set_code(tensor, i, dtype == SHMBUF_BOOL ? random_below(2) : random_u64());
	return tensor;
}

struct shmbuf_tensor *repeated(const struct shmbuf_tensor *piece, int64_t count)
{
	struct shmbuf_tensor *tensor = zeros(piece->dtype, count);
	uint64_t size = shmbuf_tensor_nbytes(tensor), step = shmbuf_tensor_nbytes(piece);

	for (uint64_t done = 0; done < size; done += step)
		memcpy((char *)tensor->data + done, piece->data, MIN(step, size - done));
	return tensor;
}

struct shmbuf_tensor *with_non_finite(struct shmbuf_tensor *tensor)
{
	int64_t count = shmbuf_tensor_count(tensor);

	for (int i = 0; count && i < 6; i++)
		set_value(tensor, i ? (int64_t)random_below(count) : count - 1,
			  (double[]){ NAN, INFINITY, -INFINITY }[i % 3]);
	return tensor;
}

struct shmbuf_tensor *placed(const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor *copy = unset_tensor();

	*copy = copy_on(test_device, tensor);
	return copy;
}

struct shmbuf_tensor *on_host(const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor *copy = unset_tensor();

	*copy = copy_on(SHMBUF_CPU, tensor);
	return copy;
}

struct shmbuf_tensor *part_of(const struct shmbuf_tensor *vector, int64_t first, int64_t count)
{
	struct shmbuf_tensor *view = unset_tensor();

	assert_ok(shmbuf_tensor_slice(view, vector, 0, first, first + count, 1));
	return view;
}

struct shmbuf_tensor *scattered(const struct shmbuf_tensor *vector)
{
	int64_t count = vector->shape[0];
	struct shmbuf_tensor *view =
		part_of(placed(zeros(vector->dtype, 2 * count)), 2 * count - 1, 1);

	view->shape[0] = count;
	view->strides[0] = -2;
	assert_ok(shmbuf_tensor_copy(view, vector, NULL));
	return view;
}

struct shmbuf_tensor *guarded(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor *whole = zeros(dtype, count + 3 * GUARD_ELEMENTS);

	memset(whole->data, GUARD_BYTE, shmbuf_tensor_nbytes(whole));
	whole = placed(whole);

	int64_t first =
		random_below(2) ? GUARD_ELEMENTS : 1 + (int64_t)random_below(GUARD_ELEMENTS);
	struct shmbuf_tensor *view = part_of(whole, first, count);

	container_of(view, struct kept, tensor)->surroundings = whole;
	return view;
}

void assert_guards_hold(const struct shmbuf_tensor *tensor)
{
	const struct shmbuf_tensor *whole = container_of(tensor, struct kept, tensor)->surroundings;
	const uint8_t *bytes = on_host(whole)->data;
	uint64_t start = (char *)tensor->data - (char *)whole->data;
	uint64_t inside = shmbuf_tensor_nbytes(tensor),
		 outside = shmbuf_tensor_nbytes(whole) - inside;

	for (uint64_t i = 0; i < outside; i++)
		if (bytes[i < start ? i : i + inside] != GUARD_BYTE)
			fail_msg("%s: a byte outside the output changed", attempt);
}

struct shmbuf_tensor *encoded(const struct shmbuf_tensor *tensor, const char *spec,
			      const struct shmbuf_encode_options *options)
{
	struct shmbuf_tensor *out = unset_tensor();

	assert_ok(shmbuf_encode(out, tensor, spec, options));
	return out;
}

struct shmbuf_tensor *decoded(const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor *out = unset_tensor();

	assert_ok(shmbuf_decode(out, tensor, NULL, NULL));
	assert_int_equal(out->device, tensor->device);
	return out->device == SHMBUF_CPU ? out : on_host(out);
}

static const struct shmbuf_tensor *readable(const struct shmbuf_tensor *tensor)
{
	return tensor->device == SHMBUF_CPU && shmbuf_tensor_is_contiguous(tensor)
		       ? tensor
		       : on_host(tensor);
}

void check_same(const char *file, int line, const struct shmbuf_tensor *got,
		const struct shmbuf_tensor *want)
{
	uint64_t size = shmbuf_tensor_nbytes(got);

	got = readable(got);
	want = readable(want);
	if (got->dtype != want->dtype || got->codec != want->codec ||
	    size != shmbuf_tensor_nbytes(want))
		test_failed(file, line,
			    "%s: %" PRIu64 " bytes of %s as %s, not %" PRIu64 " of %s as %s",
			    attempt, size, shmbuf_dtype_name(got->dtype),
			    shmbuf_codec_name(got->codec), shmbuf_tensor_nbytes(want),
			    shmbuf_dtype_name(want->dtype), shmbuf_codec_name(want->codec));
	if (!size || !memcmp(got->data, want->data, size))
		return;
	for (uint64_t i = 0; got->codec != SHMBUF_RAW && i < size; i++)
		if (((char *)got->data)[i] != ((char *)want->data)[i])
			test_failed(file, line, "%s: byte %" PRIu64 " differs", attempt, i);
	for (int64_t i = 0, count = shmbuf_tensor_count(got); i < count; i++)
		if (code_at(got, i) != code_at(want, i) &&
		    !(isnan(value_at(got, i)) && isnan(value_at(want, i))))
			test_failed(file, line, "%s: element %" PRId64 " is %.20Lg, not %.20Lg",
				    attempt, i, value_at(got, i), value_at(want, i));
}
