/* Views, and copies between any two layouts on the host, at any alignment. */
#include "shmbuf/base/util.h"
#include "tests/support/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char *element(const struct shmbuf_tensor *tensor, int64_t index)
{
	int64_t offset = 0;

	for (int axis = tensor->rank - 1; axis >= 0; axis--) {
		offset += index % tensor->shape[axis] * tensor->strides[axis];
		index /= tensor->shape[axis];
	}
	return (char *)tensor->data + offset * (int64_t)shmbuf_dtype_size(tensor->dtype);
}

static void fill_randomly(const struct shmbuf_tensor *tensor)
{
	uint64_t *words = shmbuf_buffer_data(tensor->buffer);

	for (uint64_t i = 0; i < shmbuf_buffer_size(tensor->buffer) / 8; i++)
		words[i] = random_u64();
}

/* A tensor in C order that starts `offset` bytes into its buffer, with random contents. */
static struct shmbuf_tensor at_offset(enum shmbuf_dtype dtype, int rank, const int64_t *shape,
				      size_t offset)
{
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_tensor_wrap(&tensor, NULL, dtype, rank, shape));
	assert_ok(shmbuf_pool_alloc(NULL, shmbuf_tensor_nbytes(&tensor) + offset, &tensor.buffer));
	tensor.data = (char *)shmbuf_buffer_data(tensor.buffer) + offset;
	fill_randomly(&tensor);
	return tensor;
}

/* A view of that shape at any alignment, its axes in a random order, some stepped or reversed. */
static struct shmbuf_tensor random_layout(enum shmbuf_dtype dtype, int rank, const int64_t *shape)
{
	static const int64_t choices[] = { 1, 1, 1, 1, 1, 1, -1, 2 };
	int64_t sizes[SHMBUF_MAX_RANK] = { 0 }, steps[SHMBUF_MAX_RANK];
	int order[SHMBUF_MAX_RANK] = { 0 };
	struct shmbuf_tensor tensor;

	for (int axis = 0; axis < rank; axis++) {
		int other = (int)random_below(axis + 1);

		order[axis] = order[other];
		order[other] = axis;
	}
	for (int axis = 0; axis < rank; axis++) {
		steps[axis] = choices[random_below(ARRAY_SIZE(choices))];
		sizes[order[axis]] = shape[axis] * llabs(steps[axis]);
	}
	tensor = at_offset(dtype, rank, sizes, random_below(2) ? random_below(64) : 0);
	assert_ok(shmbuf_tensor_permute(&tensor, &tensor, order));
	for (int axis = 0; axis < rank; axis++)
		assert_ok(shmbuf_tensor_slice(&tensor, &tensor, axis, steps[axis] < 0 ? -1 : 0,
					      steps[axis] < 0 ? INT64_MIN : INT64_MAX,
					      steps[axis]));
	return tensor;
}

/* The whole of the target's buffer is compared, so that a stray write shows. */
static void check_copy(struct shmbuf_tensor *to, const struct shmbuf_tensor *from)
{
	char *start = shmbuf_buffer_data(to->buffer);
	size_t size = shmbuf_buffer_size(to->buffer), width = shmbuf_dtype_size(to->dtype);
	char *expected = malloc(size + 1);

	assert_non_null(expected);
	memcpy(expected, start, size);
	for (int64_t i = shmbuf_tensor_count(to) - 1; i >= 0; i--)
		memcpy(expected + (element(to, i) - start), element(from, i), width);
	assert_ok(shmbuf_tensor_copy(to, from, NULL));
	assert_int_equal(memcmp(start, expected, size), 0);
	free(expected);
}

TEST(copy_handles_any_two_layouts_on_every_tier)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_UINT8,      SHMBUF_FLOAT16,
						    SHMBUF_FLOAT32,    SHMBUF_INT64,
						    SHMBUF_COMPLEX128, SHMBUF_CLONGDOUBLE };
	static const int64_t sizes[] = { 1, 2, 3, 3, 3, 5, 8, 16, 17, 33, 64, 70, 131, 300 };
	static const char *const tiers[] = { "portable", "avx2", "avx512" };

	for (int round = 0; round < 3000; round++) {
		enum shmbuf_dtype dtype = dtypes[random_below(ARRAY_SIZE(dtypes))];
		int rank = (int)random_below(5);
		int64_t shape[4], count = 1;

		if (shmbuf_set_isa(tiers[round % 3]))
			continue;
		for (int axis = 0; axis < rank; axis++) {
			shape[axis] = sizes[random_below(count > 150 ? 2 : ARRAY_SIZE(sizes))];
			count *= shape[axis];
		}

		struct shmbuf_tensor to = random_layout(dtype, rank, shape);
		struct shmbuf_tensor from = random_layout(dtype, rank, shape);

		if (rank && !random_below(8))
			from.strides[random_below(rank)] = 0;
		check_copy(&to, &from);
		shmbuf_tensor_release(&to);
		shmbuf_tensor_release(&from);
	}
	assert_ok(shmbuf_set_isa(NULL));
}

TEST(large_copies_are_streamed_whole)
{
	struct shmbuf_tensor to, from;

	assert_ok(shmbuf_tensor_alloc(&to, NULL, SHMBUF_INT64, 2, (int64_t[]){ 1456, 1456 }));
	assert_ok(shmbuf_tensor_clone(&from, &to, NULL, NULL));
	fill_randomly(&from);
	check_copy(&to, &from);
	assert_ok(shmbuf_tensor_permute(&from, &from, NULL));
	check_copy(&to, &from);
	assert_ok(shmbuf_tensor_permute(&from, &from, NULL));
	assert_ok(shmbuf_tensor_slice(&to, &to, 1, 1, INT64_MAX, 1));
	assert_ok(shmbuf_tensor_slice(&from, &from, 1, 0, -1, 1));
	check_copy(&to, &from);
	shmbuf_tensor_release(&to);
	shmbuf_tensor_release(&from);
}

TEST(large_misaligned_tensors_of_wide_elements_are_copied_and_made_writable)
{
	struct shmbuf_tensor to = at_offset(SHMBUF_CLONGDOUBLE, 2, (int64_t[]){ 728, 728 }, 3);
	struct shmbuf_tensor from = at_offset(SHMBUF_CLONGDOUBLE, 2, to.shape, 5), own;

	assert_ok(shmbuf_tensor_permute(&from, &from, NULL));
	check_copy(&to, &from);
	assert_ok(shmbuf_tensor_clone(&own, &from, NULL, NULL));
	assert_int_equal(memcmp(own.data, to.data, shmbuf_tensor_nbytes(&to)), 0);
	shmbuf_tensor_release(&own);
	to.flags = SHMBUF_READ_ONLY;
	assert_ok(shmbuf_tensor_writable(&own, &to, NULL));
	assert_int_equal(memcmp(own.data, to.data, shmbuf_tensor_nbytes(&to)), 0);
	shmbuf_tensor_release(&own);
	shmbuf_tensor_release(&to);
	shmbuf_tensor_release(&from);
}

TEST(overlapping_copy_reads_the_old_values)
{
	struct shmbuf_tensor square, view, shifted;

	assert_ok(shmbuf_tensor_alloc(&square, NULL, SHMBUF_INT32, 2, (int64_t[]){ 400, 400 }));
	fill_randomly(&square);
	assert_ok(shmbuf_tensor_permute(&view, &square, NULL));
	check_copy(&square, &view);
	check_copy(&view, &view);
	shmbuf_tensor_release(&view);
	assert_ok(shmbuf_tensor_slice(&view, &square, 0, 0, -1, 1));
	assert_ok(shmbuf_tensor_slice(&shifted, &square, 0, 1, INT64_MAX, 1));
	check_copy(&shifted, &view);
	view.strides[0] = 1;
	assert_fails(shmbuf_tensor_copy(&view, &shifted, NULL), EINVAL, "overlaps itself");
	shmbuf_tensor_release(&view);
	shmbuf_tensor_release(&shifted);
	shmbuf_tensor_release(&square);
}

TEST(reshape_keeps_the_order_of_elements_or_refuses)
{
	static const int64_t shapes[][4] = { { 2, 3, 4, 5 },  { 6, 1, 20, 1 }, { 1, 120, 1, 1 },
					     { 2, 12, 1, 5 }, { 3, 2, 10, 2 }, { 6, 2, 2, 5 } };
	int refused = 0, rounds = 1000;

	for (int round = 0; round < rounds; round++) {
		struct shmbuf_tensor view, old = random_layout(SHMBUF_INT8, 4, shapes[round % 6]);
		enum shmbuf_order order = random_below(2);
		int err = shmbuf_tensor_reshape(&view, &old, 4, shapes[random_below(6)], order);

		if (err) {
			assert_fails(err, EXDEV, "only a copy");
			assert_false(shmbuf_tensor_has_order(&old, order));
			refused++;
		} else {
			if (order == SHMBUF_FORTRAN_ORDER) {
				assert_ok(shmbuf_tensor_permute(&old, &old, NULL));
				assert_ok(shmbuf_tensor_permute(&view, &view, NULL));
			}
			for (int i = 0; i < 120; i++)
				assert_ptr_equal(element(&view, i), element(&old, i));
			shmbuf_tensor_release(&view);
		}
		shmbuf_tensor_release(&old);
	}
	assert_in_range(refused, rounds / 10, rounds - rounds / 5);
}

TEST(views_follow_python_and_name_what_is_wrong)
{
	struct shmbuf_tensor x, view;
	int32_t values[12];

	assert_ok(shmbuf_tensor_wrap(&x, values, SHMBUF_INT32, 2, (int64_t[]){ 3, 4 }));
	assert_ok(shmbuf_tensor_slice(&view, &x, -1, -1, 0, -2));
	assert_int_equal(view.shape[1], 2);
	assert_ptr_equal(element(&view, 3), &values[5]);
	assert_ok(shmbuf_tensor_slice(&view, &x, 0, 2, 1, INT64_MAX));
	assert_int_equal(view.shape[0], 0);
	assert_ok(shmbuf_tensor_select(&view, &x, 1, -1));
	assert_ptr_equal(element(&view, 1), &values[7]);
	assert_ok(shmbuf_tensor_broadcast(&view, &view, 2, (int64_t[]){ 5, 3 }));
	assert_ptr_equal(element(&view, 13), &values[7]);
	assert_true(view.flags & SHMBUF_READ_ONLY);
	assert_ok(shmbuf_tensor_reshape(&view, &x, 2, (int64_t[]){ -1, 2 }, SHMBUF_C_ORDER));
	assert_int_equal(view.shape[0], 6);

	assert_fails(shmbuf_tensor_slice(&view, &x, 2, 0, 1, 1), EINVAL, "axis 2 is out of range");
	assert_fails(shmbuf_tensor_slice(&view, &x, 0, 0, 1, 0), EINVAL, "step");
	assert_fails(shmbuf_tensor_select(&view, &x, 0, 3), ERANGE, "index 3");
	assert_fails(shmbuf_tensor_permute(&view, &x, (int[]){ 1, -1 }), EINVAL, "twice");
	assert_fails(shmbuf_tensor_broadcast(&view, &x, 2, (int64_t[]){ 3, 8 }), EINVAL,
		     "(3, 4) to (3, 8)");
	assert_fails(shmbuf_tensor_reshape(&view, &x, 2, (int64_t[]){ -1, 5 }, SHMBUF_C_ORDER),
		     EINVAL, "(3, 4) to (-1, 5)");
}

static void check_offsets(const char *name, enum shmbuf_order order, int count, const int *axes)
{
	struct shmbuf_tensor x, part;
	int64_t offsets[60];
	char path[64];

	snprintf(path, sizeof(path), "nd4j/tad/2x3x4x5_%s.offsets.npy", name);

	FILE *file = fopen(data_path(path), "rb");

	if (!file)
		fail_msg("cannot open the reference file");
	assert_ok(fseek(file, 128, SEEK_SET));

	int64_t found = (int64_t)fread(offsets, 8, 60, file);

	fclose(file);
	assert_ok(shmbuf_tensor_alloc_ordered(&x, NULL, SHMBUF_INT8, 4, (int64_t[]){ 2, 3, 4, 5 },
					      order));
	assert_int_equal(shmbuf_tensor_count_along(&x, count, axes), found);
	for (int64_t i = 0; i < found; i++) {
		assert_ok(shmbuf_tensor_along(&part, &x, count, axes, i));
		assert_int_equal((char *)part.data - (char *)x.data, offsets[i]);
		for (int axis = 0; axis < count; axis++) {
			assert_int_equal(part.shape[axis], x.shape[axes[axis]]);
			assert_int_equal(part.strides[axis], x.strides[axes[axis]]);
		}
		shmbuf_tensor_release(&part);
	}
	shmbuf_tensor_release(&x);
}

TEST(sub_tensors_lie_where_nd4j_puts_them)
{
	check_offsets("c_dims02", SHMBUF_C_ORDER, 2, (int[]){ 0, 2 });
	check_offsets("c_dims1", SHMBUF_C_ORDER, 1, (int[]){ 1 });
	check_offsets("f_dims0", SHMBUF_FORTRAN_ORDER, 1, (int[]){ 0 });
	check_offsets("f_dims23", SHMBUF_FORTRAN_ORDER, 2, (int[]){ 2, 3 });
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(copy_handles_any_two_layouts_on_every_tier),
		cmocka_unit_test(large_copies_are_streamed_whole),
		cmocka_unit_test(
			large_misaligned_tensors_of_wide_elements_are_copied_and_made_writable),
		cmocka_unit_test(overlapping_copy_reads_the_old_values),
		cmocka_unit_test(reshape_keeps_the_order_of_elements_or_refuses),
		cmocka_unit_test(views_follow_python_and_name_what_is_wrong),
		cmocka_unit_test(sub_tensors_lie_where_nd4j_puts_them),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
