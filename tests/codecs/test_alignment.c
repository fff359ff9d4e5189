/* Inputs, outputs, residuals and payloads at any byte address give the bits that aligned ones do.
 */
#include "tests/codecs/fixtures.h"

/* A whole tile, whole blocks and a partial one. */
#define COUNT (4096 + 512 + 37)

static const char *const exact_specs[] = { "lossless", "zstd", "gzip" };

/* A copy on the test's device, raw or encoded, that starts at no multiple of its element's size. */
static struct shmbuf_tensor *misaligned(const struct shmbuf_tensor *tensor)
{
	uint64_t size = shmbuf_tensor_nbytes(tensor),
		 unit = MAX(shmbuf_dtype_size(tensor->dtype), 2);
	uint64_t offset = 1 + random_below(unit - 1) + unit * random_below(4);
	struct shmbuf_tensor *room = zeros(SHMBUF_UINT8, (int64_t)(offset + size));
	struct shmbuf_tensor *copy = unset_tensor();

	memcpy((char *)room->data + offset, on_host(tensor)->data, size);
	room = placed(room);
	*copy = *tensor;
	copy->data = (char *)room->data + offset;
	copy->device = room->device;
	copy->buffer = shmbuf_buffer_ref(room->buffer);
	return copy;
}

static void check_decode(const struct shmbuf_tensor *payload, enum shmbuf_dtype dtype)
{
	struct shmbuf_tensor *want = zeros(dtype, COUNT), *got = misaligned(want);

	assert_ok(shmbuf_decode(want, payload, NULL, NULL));
	assert_ok(shmbuf_decode(got, misaligned(payload), NULL, NULL));
	assert_same(got, want);
}

TEST(casts_take_any_address)
{
	for (enum shmbuf_dtype from = SHMBUF_BOOL; from <= SHMBUF_FLOAT8_E5M2; from++) {
		struct shmbuf_tensor *values = random_bits(from, COUNT);

		for (enum shmbuf_dtype to = SHMBUF_BOOL; to <= SHMBUF_FLOAT8_E5M2; to++) {
			trying("%s to %s", shmbuf_dtype_name(from), shmbuf_dtype_name(to));
			check_decode(values, to);
		}
		release_tensors();
	}
}

static void check_encode(const struct shmbuf_tensor *values, const char *spec,
			 struct shmbuf_tensor *residual)
{
	struct shmbuf_encode_options aligned = { .residual = residual ? placed(residual) : NULL };
	struct shmbuf_encode_options options = { .residual =
							 residual ? misaligned(residual) : NULL };

	assert_same(encoded(misaligned(values), spec, &options),
		    encoded(placed(values), spec, &aligned));
	if (residual)
		assert_same(options.residual, aligned.residual);
}

TEST(lossy_codecs_take_any_address)
{
	FOR_EACH(dtype, lossy_dtypes) {
		struct shmbuf_tensor *values = with_non_finite(normal_values(*dtype, COUNT, 1));
		struct shmbuf_tensor *own = normal_values(*dtype, COUNT, 1);
		struct shmbuf_tensor *wide =
			normal_values(shmbuf_accumulator_dtype(*dtype), COUNT, 1);

		FOR_EACH(spec, lossy_specs) {
			trying("%s of %s", *spec, shmbuf_dtype_name(*dtype));
			check_encode(values, *spec, NULL);
			check_encode(values, *spec, own);
			if (wide->dtype != *dtype)
				check_encode(values, *spec, wide);
			check_decode(encoded(values, *spec, NULL), *dtype);
		}
		release_tensors();
	}
}

TEST(exact_codecs_take_any_address)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_BITS16,	SHMBUF_COMPLEX32,
						    SHMBUF_COMPLEX64,	SHMBUF_COMPLEX128,
						    SHMBUF_CLONGDOUBLE, SHMBUF_INT8,
						    SHMBUF_BFLOAT16,	SHMBUF_FLOAT32,
						    SHMBUF_INT64 };

	FOR_EACH(dtype, dtypes) {
		struct shmbuf_tensor *values = zeros(*dtype, COUNT);

		for (uint64_t i = 0; i < shmbuf_tensor_nbytes(values); i++)
			((uint8_t *)values->data)[i] = 60 + random_below(5);
		FOR_EACH(spec, exact_specs) {
			trying("%s of %s", *spec, shmbuf_dtype_name(*dtype));
			check_encode(values, *spec, NULL);
			check_decode(encoded(values, *spec, NULL), *dtype);
		}
		release_tensors();
	}
}

TEST(sums_take_any_address)
{
	for (enum shmbuf_dtype dtype = SHMBUF_BOOL; dtype <= SHMBUF_FLOAT8_E5M2; dtype++) {
		struct shmbuf_tensor *values = normal_values(dtype, COUNT, 4);
		struct shmbuf_tensor inputs[] = { *values, *values,
						  *encoded(values, "lossless", NULL),
						  *encoded(values, "threshold:4", NULL) };
		struct shmbuf_tensor moved[ARRAY_SIZE(inputs)];

		for (size_t i = 0; i < ARRAY_SIZE(inputs); i++)
			moved[i] = *misaligned(&inputs[i]);
		for (int round = 0; round < 4; round++) {
			struct shmbuf_accumulate_options options = { .op = round % 2,
								     .add = round / 2 };
			struct shmbuf_tensor *want = on_host(values), *got = misaligned(values);
			size_t count = round % 3 ? ARRAY_SIZE(inputs) : 2;

			trying("%s, round %d", shmbuf_dtype_name(dtype), round);
			assert_ok(shmbuf_accumulate(want, inputs, count, &options));
			assert_ok(shmbuf_accumulate(got, moved, count, &options));
			assert_same(got, want);
		}
		release_tensors();
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		EVERYWHERE(casts_take_any_address),
		EVERYWHERE(lossy_codecs_take_any_address),
		EVERYWHERE(exact_codecs_take_any_address),
		EVERYWHERE(sums_take_any_address),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
