#include "shmbuf/base/util.h"
#include "tests/support/support.h"

#include <stdio.h>
#include <string.h>

#define SHAPE(...) ARRAY_SIZE(((int64_t[]){ __VA_ARGS__ })), ((int64_t[]){ __VA_ARGS__ })

TEST(every_dtype_has_a_name_that_parses)
{
	enum shmbuf_dtype parsed;

	for (int dtype = SHMBUF_BOOL; dtype < SHMBUF_DTYPE_END; dtype++) {
		assert_ok(shmbuf_dtype_parse(shmbuf_dtype_name(dtype), &parsed));
		assert_int_equal(parsed, dtype);
	}
	assert_int_equal(shmbuf_dtype_size(SHMBUF_COMPLEX128), 16);
	assert_fails(shmbuf_dtype_parse("float", &parsed), EINVAL, "unknown dtype 'float'");
}

TEST(a_new_tensor_is_in_c_order)
{
	static const float zeros[24];
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_tensor_zeros(&tensor, NULL, SHMBUF_FLOAT32, SHAPE(2, 3, 4)));
	assert_memory_equal(tensor.strides, ((int64_t[]){ 12, 4, 1 }), 3 * sizeof(int64_t));
	assert_int_equal(shmbuf_tensor_nbytes(&tensor), sizeof(zeros));
	assert_memory_equal(tensor.data, zeros, sizeof(zeros));
	assert_true(shmbuf_tensor_is_contiguous(&tensor));
	shmbuf_tensor_release(&tensor);
	assert_fails(shmbuf_tensor_check(&tensor), EINVAL, "was released");
}

TEST(rank_0_has_one_element_and_an_empty_tensor_none)
{
	struct shmbuf_tensor scalar, empty, clone;

	assert_ok(shmbuf_tensor_alloc(&scalar, NULL, SHMBUF_FLOAT64, 0, NULL));
	assert_int_equal(shmbuf_tensor_nbytes(&scalar), 8);
	assert_ok(shmbuf_tensor_wrap(&empty, NULL, SHMBUF_FLOAT64, SHAPE(3, 0, 5)));
	assert_ok(shmbuf_tensor_clone(&clone, &empty, NULL, NULL));
	assert_int_equal(shmbuf_tensor_count(&clone), 0);
	assert_int_equal(clone.shape[2], 5);
	shmbuf_tensor_release(&scalar);
	shmbuf_tensor_release(&clone);
}

TEST(a_shape_that_makes_no_sense_is_named)
{
	struct shmbuf_tensor tensor;
	int64_t huge = (int64_t)1 << 32, ones[SHMBUF_MAX_RANK + 1] = { 0 };

	assert_fails(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_INT8, SHAPE(2, -1)), EINVAL,
		     "axis 1 has the negative size -1");
	assert_fails(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_INT8, SHAPE(0, -1, -1)), EINVAL,
		     "negative size");
	assert_fails(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_INT8, SHAPE(huge, huge)), E2BIG,
		     "too large");
	assert_fails(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_INT8, SHAPE(huge, 0, huge)), E2BIG,
		     "too large");
	assert_fails(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_INT8, ARRAY_SIZE(ones), ones), E2BIG,
		     "rank 17");
	assert_fails(shmbuf_tensor_alloc(&tensor, NULL, 99, SHAPE(1)), EINVAL, "99 is not a dtype");
}

TEST(a_view_is_valid_just_when_it_stays_in_its_buffer)
{
	struct shmbuf_tensor whole;

	assert_ok(shmbuf_tensor_alloc(&whole, NULL, SHMBUF_INT16, SHAPE(40)));
	for (int trial = 0; trial < 5000; trial++) {
		struct shmbuf_tensor view = whole;
		int64_t low = (int64_t)random_below(40), high = low;
		bool empty = false;

		view.data = (int16_t *)whole.data + low;
		view.rank = random_below(4);
		for (int axis = 0; axis < view.rank; axis++) {
			view.shape[axis] = (int64_t)random_below(6);
			view.strides[axis] = (int64_t)random_below(13) - 6;
			empty |= !view.shape[axis];
			*(view.strides[axis] < 0 ? &low : &high) +=
				view.strides[axis] * (view.shape[axis] - 1);
		}
		if (empty || (low >= 0 && high < 40))
			assert_ok(shmbuf_tensor_check(&view));
		else
			assert_fails(shmbuf_tensor_check(&view), EINVAL, "outside its buffer");
	}
	shmbuf_tensor_release(&whole);
}

TEST(a_write_to_a_read_only_tensors_writable_handle_stays_private)
{
	for (int64_t size = 100; size < 2000000; size *= 100) {
		struct shmbuf_tensor shared, own;

		assert_ok(shmbuf_tensor_alloc(&shared, NULL, SHMBUF_UINT8, 1, &size));
		memset(shared.data, 7, size);
		shared.flags |= SHMBUF_READ_ONLY;
		assert_ok(shmbuf_tensor_writable(&own, &shared, NULL));
		assert_memory_equal(own.data, shared.data, size);
		memset(own.data, 9, size);
		assert_null(memchr(shared.data, 9, size));
		shmbuf_tensor_release(&shared);
		shmbuf_tensor_release(&own);
	}
}

TEST(a_message_keeps_its_names_and_refuses_one_that_stands_twice)
{
	struct shmbuf_message message = { 0 };
	struct shmbuf_tensor tensor;
	char name[16];

	for (int64_t i = 0; i < 100; i++) {
		snprintf(name, sizeof(name), "t%d", (int)i);
		assert_ok(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_UINT8, 1, &i));
		assert_ok(shmbuf_message_add(&message, name, &tensor));
	}
	assert_ok(shmbuf_message_check(&message));
	assert_int_equal(shmbuf_message_find(&message, "t42")->shape[0], 42);
	assert_null(shmbuf_message_find(&message, "t100"));
	message.entries[99].name = "t1";
	assert_fails(shmbuf_message_check(&message), EINVAL, "two tensors are called 't1'");
	shmbuf_message_release(&message);
}

TEST(fields_of_a_later_release_are_refused)
{
	struct shmbuf_tensor tensor, view;
	struct shmbuf_message message = { .reserved = { 1 } };

	assert_ok(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_UINT8, 0, NULL));
	assert_fails(shmbuf_message_check(&message), ENOTSUP, "reserved");
	assert_fails(shmbuf_message_add(&message, "x", &tensor), ENOTSUP, "reserved");
	assert_fails(shmbuf_message_set_meta(&message, "x", 1), ENOTSUP, "reserved");
	assert_fails(shmbuf_tensor_reshape(&view, &tensor, 0, NULL, 2), EINVAL, "not an order");
	assert_fails(shmbuf_tensor_alloc_ordered(&view, NULL, SHMBUF_UINT8, 0, NULL, 2), EINVAL,
		     "not an order");
	for (int bit = 2; bit < 8; bit++) {
		tensor.flags = 1 << bit;
		assert_fails(shmbuf_tensor_check(&tensor), EINVAL, "flags");
	}
	shmbuf_tensor_release(&tensor);
}

TEST(zeros_are_zero_wherever_earlier_blocks_lay)
{
	struct shmbuf_tensor kept[8] = { 0 };

	for (int round = 0; round < 500; round++) {
		struct shmbuf_tensor *tensor = &kept[random_below(8)];
		int64_t size = 1 + (int64_t)random_below(1 << (4 + round % 14));

		shmbuf_tensor_release(tensor);
		assert_ok(shmbuf_tensor_zeros(tensor, NULL, SHMBUF_UINT8, 1, &size));
		assert_int_equal(*(char *)tensor->data, 0);
		assert_memory_equal(tensor->data, (char *)tensor->data + 1, size - 1);
		memset(tensor->data, 0xff, size);
	}
	for (size_t i = 0; i < 8; i++)
		shmbuf_tensor_release(&kept[i]);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(zeros_are_zero_wherever_earlier_blocks_lay),
		cmocka_unit_test(every_dtype_has_a_name_that_parses),
		cmocka_unit_test(fields_of_a_later_release_are_refused),
		cmocka_unit_test(a_new_tensor_is_in_c_order),
		cmocka_unit_test(rank_0_has_one_element_and_an_empty_tensor_none),
		cmocka_unit_test(a_shape_that_makes_no_sense_is_named),
		cmocka_unit_test(a_view_is_valid_just_when_it_stays_in_its_buffer),
		cmocka_unit_test(a_write_to_a_read_only_tensors_writable_handle_stays_private),
		cmocka_unit_test(a_message_keeps_its_names_and_refuses_one_that_stands_twice),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
