/* Casts, sums and encoding of strided tensors, against the same on their contiguous copies. */
#include "tests/codecs/fixtures.h"

#define RANK 3
#define MOST_INPUTS 40

/* The axes from the fastest to the slowest, and each one's step (0 to broadcast) and padding. */
struct layout {
	int order[RANK];
	int64_t steps[RANK], pads[RANK];
};

static struct layout any_layout(bool may_broadcast)
{
	struct layout layout = { { 2, 1, 0 } };
	bool is_dense = random_below(2);

	for (int i = 0; i < RANK; i++) {
		int other = random_below(3) ? i : (int)random_below(RANK), axis = layout.order[i];

		layout.order[i] = layout.order[other];
		layout.order[other] = axis;
		layout.steps[i] =
			is_dense || random_below(2)
				? 1
				: (int64_t[]){ 2, -1, 0 }[random_below(2 + may_broadcast)];
		layout.pads[i] = is_dense ? 0 : 3 * (int64_t)random_below(2);
	}
	return layout;
}

static void any_shape(int64_t *shape)
{
	static const int64_t sizes[] = { 1, 2, 3, 7, 17, 64, 70, 300, 4200 };

	do {
		for (int axis = 0; axis < RANK; axis++)
			shape[axis] = sizes[random_below(ARRAY_SIZE(sizes))];
	} while (shape[0] * shape[1] * shape[2] > by_speed(100000, 5000));
}

/* Small numbers. `*memory` gets all of the vector that the view lies in. */
static struct shmbuf_tensor view_in(struct shmbuf_tensor **memory, enum shmbuf_dtype dtype,
				    const int64_t *shape, struct layout layout)
{
	int64_t strides[RANK], count = 1, start = 0;

	for (int i = 0; i < RANK; i++) {
		int axis = layout.order[i];

		strides[axis] = count * layout.steps[i];
		start -= MIN(strides[axis], 0) * (shape[axis] - 1);
		count *= (shape[axis] - 1) * llabs(layout.steps[i]) + 1 + layout.pads[i];
	}

	struct shmbuf_tensor *piece = zeros(dtype, 251);

	for (int64_t i = 0; i < 251; i++)
		set_value(piece, i, (long double)random_below(3000) / 1000);
	*memory = placed(repeated(piece, count));

	struct shmbuf_tensor view = **memory;

	view.data = (char *)view.data + start * shmbuf_dtype_size(dtype);
	view.rank = RANK;
	memcpy(view.shape, shape, sizeof(strides));
	memcpy(view.strides, strides, sizeof(strides));
	return view;
}

static struct shmbuf_tensor any_view(enum shmbuf_dtype dtype, const int64_t *shape,
				     struct layout layout)
{
	struct shmbuf_tensor *memory;

	return view_in(&memory, dtype, shape, layout);
}

/* What `memory` must hold once `want` has been written to its `view`, and nothing else has. */
static struct shmbuf_tensor *with_written(const struct shmbuf_tensor *memory,
					  struct shmbuf_tensor view,
					  const struct shmbuf_tensor *want)
{
	struct shmbuf_tensor *copy = on_host(memory);

	view.data = (char *)copy->data + ((char *)view.data - (char *)memory->data);
	view.buffer = copy->buffer;
	view.device = copy->device;
	assert_ok(shmbuf_tensor_copy(&view, want, NULL));
	return copy;
}

static enum shmbuf_dtype any_dtype(void)
{
	return SHMBUF_BOOL + random_below(SHMBUF_FLOAT8_E5M2);
}

TEST(a_cast_takes_any_two_layouts)
{
	for (int64_t round = 0; round < by_speed(150, 20); round++) {
		struct layout layout = any_layout(false);
		struct shmbuf_tensor *memory, *want = unset_tensor();
		int64_t shape[RANK];

		any_shape(shape);

		struct shmbuf_tensor out = view_in(&memory, any_dtype(), shape, layout);
		struct shmbuf_tensor input =
			any_view(any_dtype(), shape, round % 3 ? any_layout(true) : layout);

		trying("round %d", (int)round);
		assert_ok(shmbuf_cast(want, on_host(&input), out.dtype, NULL, NULL));
		want = with_written(memory, out, want);
		assert_ok(shmbuf_decode(&out, &input, NULL, NULL));
		assert_same(memory, want);
		release_tensors();
	}
}

static void check_sum(size_t count)
{
	struct shmbuf_accumulate_options options = { .op = random_below(2),
						     .add = random_below(2) };
	struct shmbuf_tensor inputs[MOST_INPUTS], copies[MOST_INPUTS], *memory;
	struct layout layout = any_layout(false);
	bool shares = !random_below(3);
	int64_t shape[RANK];

	any_shape(shape);

	struct shmbuf_tensor out = view_in(&memory, any_dtype(), shape, layout),
			     *want = on_host(&out);

	for (size_t k = 0; k < count; k++) {
		inputs[k] = k > 5	       ? inputs[k % 5]
			    : !random_below(6) ? out
					       : any_view(out.dtype, shape,
							  shares ? layout : any_layout(true));
		copies[k] = k > 5 ? copies[k % 5] : *on_host(&inputs[k]);
	}
	assert_ok(shmbuf_accumulate(want, copies, count, &options));
	want = with_written(memory, out, want);
	assert_ok(shmbuf_accumulate(&out, inputs, count, &options));
	assert_same(memory, want);
}

TEST(a_sum_takes_any_layouts)
{
	for (int64_t round = 0; round < by_speed(150, 20); round++) {
		trying("round %d", (int)round);
		check_sum(1 + random_below(round % 8 ? 4 : MOST_INPUTS));
		release_tensors();
	}
}

TEST(a_strided_total_that_overflows_is_left_as_it_was)
{
	for (int round = 0; round < 24; round++) {
		enum shmbuf_dtype dtype = SHMBUF_INT8 + round % 8;
		struct shmbuf_tensor *memory;
		int64_t shape[RANK];

		any_shape(shape);

		struct shmbuf_tensor out = view_in(&memory, dtype, shape, any_layout(false));
		struct shmbuf_tensor large = *placed(VECTOR(dtype, INFINITY)),
				     *before = on_host(memory);

		large.rank = RANK;
		memcpy(large.shape, shape, sizeof(shape));
		memset(large.strides, 0, sizeof(shape));

		struct shmbuf_tensor inputs[] = { large, any_view(dtype, shape, any_layout(true)),
						  large, out };
		bool adds = round < 8;

		trying("round %d", round);
		assert_fails(shmbuf_accumulate(&out, inputs, 4 - adds,
					       &(struct shmbuf_accumulate_options){
						       .add = adds || round >= 16 }),
			     ERANGE, "does not fit");
		assert_same(memory, before);
		release_tensors();
	}
}

TEST(a_new_sum_keeps_the_layout_only_if_asked)
{
	const int64_t shape[] = { 4, 3, 5 };
	struct shmbuf_tensor input =
		any_view(SHMBUF_FLOAT32, shape, (struct layout){ { 1, 2, 0 }, { 1, 1, 1 } });
	struct shmbuf_tensor *plain = unset_tensor(), *kept = unset_tensor();

	assert_ok(shmbuf_accumulate(plain, &input, 1, NULL));
	assert_true(shmbuf_tensor_is_contiguous(plain));
	assert_ok(shmbuf_accumulate(kept, &input, 1,
				    &(struct shmbuf_accumulate_options){ .keep_layout = true }));
	assert_memory_equal(kept->strides, input.strides, sizeof(shape));
	assert_same(on_host(kept), plain);
}

TEST(a_payload_does_not_depend_on_the_layout)
{
	for (size_t round = 0; round < 6 * ARRAY_SIZE(lossy_specs); round++) {
		const char *spec = lossy_specs[round / 6];
		int64_t shape[RANK];

		any_shape(shape);

		struct shmbuf_tensor input =
			any_view(lossy_dtypes[random_below(4)], shape, any_layout(true));
		struct shmbuf_encode_options ours = { .residual =
							      round % 2 ? unset_tensor() : NULL };
		struct shmbuf_encode_options plain = { .residual =
							       round % 2 ? unset_tensor() : NULL };

		trying("%s, round %d", spec, (int)round);
		assert_same(encoded(&input, spec, &ours), encoded(on_host(&input), spec, &plain));
		if (ours.residual && ours.residual->data)
			assert_same(ours.residual, plain.residual);
		release_tensors();
	}
}

TEST(a_large_transposed_cast_bypasses_the_caches_with_the_same_bits)
{
	const int64_t shape[] = { 1, 2051, 2064 };
	struct shmbuf_tensor input =
		any_view(SHMBUF_FLOAT64, shape, (struct layout){ { 1, 2, 0 }, { 1, 1, 1 } });
	struct shmbuf_tensor *got = unset_tensor(), *want = unset_tensor();

	assert_ok(shmbuf_cast(got, &input, SHMBUF_FLOAT32, NULL, NULL));
	assert_ok(shmbuf_cast(want, on_host(&input), SHMBUF_FLOAT32, NULL, NULL));
	assert_memory_equal(got->data, want->data, shmbuf_tensor_nbytes(want));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_BOTH_DEVICES(a_cast_takes_any_two_layouts),
		ON_BOTH_DEVICES(a_sum_takes_any_layouts),
		ON_BOTH_DEVICES(a_strided_total_that_overflows_is_left_as_it_was),
		ON_BOTH_DEVICES(a_new_sum_keeps_the_layout_only_if_asked),
		RUN_ON("cpu", a_payload_does_not_depend_on_the_layout),
		RUN_ON("cpu", a_large_transposed_cast_bypasses_the_caches_with_the_same_bits),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
