/* What only C can reach. The formulas are checked from Python, against NumPy. */
#include "tests/cuda/gpu_support.h"

#include <fenv.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define CALL(...) (&(struct shmbuf_op_call){ __VA_ARGS__ })

static struct shmbuf_tensor wrap(void *data, enum shmbuf_dtype dtype, int64_t rows, int64_t columns)
{
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_tensor_wrap(&tensor, data, dtype, columns ? 2 : 1,
				     (int64_t[]){ rows, columns }));
	return tensor;
}

static float float_at(const struct shmbuf_tensor *tensor, int64_t index)
{
	struct shmbuf_tensor copy = copy_on(SHMBUF_CPU, tensor);
	float value = ((float *)copy.data)[index];

	shmbuf_tensor_release(&copy);
	return value;
}

TEST(a_gradient_is_normalised_in_place)
{
	float values[] = { 3, 0, -4 };
	struct shmbuf_tensor x = wrap(values, SHMBUF_FLOAT32, 3, 0), norm = { 0 };

	assert_ok(shmbuf_op_run(CALL(SHMBUF_OP_NORM, &norm, { { &x } })));
	assert_ok(shmbuf_op_run(CALL(SHMBUF_OP_DIVIDE, &x, { { &x }, { &norm } })));
	assert_int_equal(norm.rank, 0);
	assert_memory_equal(values, ((float[]){ 0.6F, 0, -0.8F }), sizeof(values));
	shmbuf_tensor_release(&norm);
}

/*
 * A copy on `device` that starts `offset` bytes into a block. A host block ends with the tensor, so
 * that the sanitizers see any access past it.
 */
static struct shmbuf_tensor shifted(const struct shmbuf_tensor *tensor, int device, size_t offset)
{
	size_t size = shmbuf_tensor_nbytes(tensor) + offset;
	char *bytes = calloc(1, size);
	struct shmbuf_tensor block = wrap(bytes, SHMBUF_UINT8, (int64_t)size, 0), copy;

	if (device == SHMBUF_CPU) {
		assert_ok(shmbuf_buffer_wrap(bytes, size, SHMBUF_CPU, free, bytes, &block.buffer));
	} else {
		block = copy_on(device, &block);
		free(bytes);
	}
	assert_ok(shmbuf_tensor_wrap(&copy, (char *)block.data + offset, tensor->dtype,
				     tensor->rank, tensor->shape));
	copy.device = device;
	copy.buffer = block.buffer;
	assert_ok(shmbuf_tensor_copy(&copy, tensor, NULL));
	return copy;
}

/* Whole numbers from 1 to `most`, on the host. */
static struct shmbuf_tensor random_tensor(enum shmbuf_dtype dtype, int rank, const int64_t *shape,
					  int most)
{
	struct shmbuf_tensor numbers, tensor = { 0 };

	assert_ok(shmbuf_tensor_alloc(&numbers, NULL, SHMBUF_UINT8, rank, shape));
	for (int64_t i = 0; i < shmbuf_tensor_count(&numbers); i++)
		((uint8_t *)numbers.data)[i] = 1 + random_below(most);
	assert_ok(shmbuf_cast(&tensor, &numbers, dtype, NULL, NULL));
	shmbuf_tensor_release(&numbers);
	return tensor;
}

/* Releases both. */
static void assert_same_bits(struct shmbuf_tensor *a, struct shmbuf_tensor *b, const char *about)
{
	struct shmbuf_tensor first = copy_on(SHMBUF_CPU, a), second = copy_on(SHMBUF_CPU, b);

	if (memcmp(first.data, second.data, shmbuf_tensor_nbytes(a)) != 0)
		fail_msg("%s gives two different %s results", about, shmbuf_dtype_name(a->dtype));
	shmbuf_tensor_release(&first);
	shmbuf_tensor_release(&second);
	shmbuf_tensor_release(a);
	shmbuf_tensor_release(b);
}

/* On aligned operands, and then on misaligned ones, which must give the same bits. */
static void run_misaligned(int op, enum shmbuf_dtype dtype, int device)
{
	static const int64_t sizes[] = { 1, 3, 31, 32, 33, 70, 300 };
	int64_t shape[] = {
		sizes[random_below(device ? 3 : 6)], sizes[random_below(7)], 3, 3, 4, 17
	};
	int rank = op < SHMBUF_OP_IM2COL    ? 2
		   : op == SHMBUF_OP_COL2IM ? 6
					    : 4,
	    axis = (int)random_below(2);
	struct shmbuf_window window = { .kernel = { 2, 2 },
					.padding = { 1, 1 },
					.image = { 4, 17 } };

	shape[0] = rank == 2 ? shape[0] : 1;
	shape[1] = rank == 6 ? 2 : shape[1];

	struct shmbuf_tensor values = random_tensor(dtype, rank, shape, 5);
	struct shmbuf_tensor x = copy_on(device, &values), expected = { 0 };
	struct shmbuf_op_call call = { op,
				       &expected,
				       { { &x } },
				       .axes = &axis,
				       .axis_count = 1,
				       .all_pairs = random_below(2),
				       .window = &window };

	call.all_pairs &= axis && !device;
	for (int i = 1; i < 3 && shmbuf_op_run(&call); i++)
		call.in[i].tensor = &x;
	assert_ok(shmbuf_op_run(&call));
	shmbuf_tensor_release(&x);
	x = shifted(&values, device, 1 + random_below(7));

	struct shmbuf_tensor out = shifted(&expected, device, 1 + random_below(7));
	struct shmbuf_tensor zeros;
	struct shmbuf_batch *batch;

	assert_ok(shmbuf_tensor_zeros(&zeros, NULL, out.dtype, out.rank, out.shape));
	assert_ok(shmbuf_tensor_copy(&out, &zeros, NULL));
	call.out = &out;
	assert_ok(shmbuf_batch_create(&batch));
	assert_ok(random_below(2) ? shmbuf_batch_add(batch, &call) : shmbuf_op_run(&call));
	assert_ok(shmbuf_batch_run(batch, NULL));
	shmbuf_batch_destroy(batch);
	assert_same_bits(&expected, &out, shmbuf_op_name(op));
	shmbuf_tensor_release(&zeros);
	shmbuf_tensor_release(&values);
	shmbuf_tensor_release(&x);
}

TEST(every_operation_takes_every_dtype_at_any_alignment)
{
	for (int op = 1; op < SHMBUF_OP_END; op++)
		for (enum shmbuf_dtype dtype = SHMBUF_INT8; shmbuf_dtype_is_computable(dtype);
		     dtype++)
			for (int round = 0; round < 3; round++)
				run_misaligned(op, dtype, SHMBUF_CPU);
}

TEST(every_operation_on_a_gpu_takes_any_alignment)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_INT16, SHMBUF_INT64, SHMBUF_BFLOAT16,
						    SHMBUF_FLOAT32, SHMBUF_FLOAT64 };

	require_gpus(1);
	for (int op = 1; op < SHMBUF_OP_END; op++)
		run_misaligned(op, dtypes[random_below(5)], SHMBUF_CUDA(0));
}

/* Sorts, coalesces and accumulates, with each tensor `offset` bytes into its block. */
static struct shmbuf_tensor through_sparse_calls(const struct shmbuf_coo *model, int device,
						 size_t offset)
{
	struct shmbuf_coo coo = *model, merged;
	struct shmbuf_tensor zeros;

	coo.indices = shifted(&model->indices, device, offset);
	coo.values = shifted(&model->values, device, offset);
	assert_ok(shmbuf_tensor_zeros(&zeros, NULL, coo.values.dtype, coo.rank, coo.shape));

	struct shmbuf_tensor dense = shifted(&zeros, device, offset);

	assert_ok(shmbuf_coo_accumulate(&dense, &coo, 2, NULL));
	assert_ok(shmbuf_coo_sort(&coo, NULL));
	assert_ok(shmbuf_coo_coalesce(&merged, &coo, NULL, NULL));
	assert_ok(shmbuf_coo_accumulate(&dense, &merged, 1, NULL));
	shmbuf_coo_release(&merged);
	shmbuf_coo_release(&coo);
	shmbuf_tensor_release(&zeros);
	return dense;
}

static void run_sparse_and_summaries_misaligned(int device)
{
	for (enum shmbuf_dtype dtype = SHMBUF_INT8; shmbuf_dtype_is_computable(dtype); dtype++) {
		for (int64_t width = 1; width < 50; width += 40) {
			struct shmbuf_coo coo = {
				random_tensor(width > 1 ? SHMBUF_INT32 : SHMBUF_INT64, 2,
					      (int64_t[]){ 20, 1 }, 9),
				random_tensor(dtype, 2, (int64_t[]){ 20, width }, 3),
				2,
				{ 10, width }
			};
			struct shmbuf_tensor expected = through_sparse_calls(&coo, device, 0);
			struct shmbuf_tensor got =
				through_sparse_calls(&coo, device, 1 + random_below(7));
			struct shmbuf_summary summaries[2];

			assert_ok(shmbuf_tensor_summarize(&summaries[0], &expected));
			assert_ok(shmbuf_tensor_summarize(&summaries[1], &got));
			assert_true(summaries[0].max > 0);
			assert_memory_equal(&summaries[0], &summaries[1], sizeof(summaries[0]));
			assert_same_bits(&expected, &got, "a sparse tensor");
			shmbuf_coo_release(&coo);
		}
	}
}

TEST(sparse_tensors_and_summaries_take_any_alignment)
{
	run_sparse_and_summaries_misaligned(SHMBUF_CPU);
}

TEST(sparse_tensors_and_summaries_on_a_gpu_take_any_alignment)
{
	require_gpus(1);
	run_sparse_and_summaries_misaligned(SHMBUF_CUDA(0));
}

/* A new result of a small call needs no plan. The same call with an output goes through one. */
TEST(a_small_call_gives_the_same_bits_with_and_without_an_output)
{
	for (int op = 1; op < SHMBUF_OP_SOFTMAX; op++) {
		for (int round = 0; round < 8; round++) {
			int64_t shape[] = { 1 + random_below(3), 1 + random_below(70) };
			enum shmbuf_dtype dtype = round % 2 ? SHMBUF_FLOAT32 : SHMBUF_FLOAT64;
			struct shmbuf_tensor x = random_tensor(dtype, round % 3, shape, 9),
					     first = { 0 };
			struct shmbuf_tensor y = random_tensor(dtype, round % 3, shape, 9), second;
			struct shmbuf_operand others[] = {
				{ &y }, SHMBUF_REAL(0.3), SHMBUF_INTEGER(-3), { &x }
			};
			struct shmbuf_op_call call = { op, &first, { { &x } } };

			for (int i = 1; i < 3 && shmbuf_op_run(&call); i++)
				call.in[i] = others[op < SHMBUF_OP_DOT ? round / 2 : 0];
			shmbuf_tensor_release(&first);
			assert_ok(shmbuf_op_run(&call));
			assert_ok(shmbuf_tensor_zeros(&second, NULL, first.dtype, first.rank,
						      first.shape));
			call.out = &second;
			assert_ok(shmbuf_op_run(&call));
			assert_same_bits(&first, &second, shmbuf_op_name(op));
			shmbuf_tensor_release(&x);
			shmbuf_tensor_release(&y);
		}
	}
}

TEST(a_dtype_that_is_only_carried_is_refused_by_name)
{
	char bytes[32] = { 0 };
	int64_t index = 0;
	struct shmbuf_tensor real = wrap(bytes, SHMBUF_FLOAT32, 1, 0), out = { 0 };
	struct shmbuf_summary summary;

	for (enum shmbuf_dtype dtype = SHMBUF_COMPLEX64; dtype < SHMBUF_DTYPE_END; dtype++) {
		struct shmbuf_tensor x = wrap(bytes, dtype, 1, 0);
		struct shmbuf_coo coo = { wrap(&index, SHMBUF_INT64, 1, 1), x, 1, { 1 } }, merged;
		const char *name = shmbuf_dtype_name(dtype);

		assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_ABS, &out, { { &x } })), EINVAL, name);
		assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_ABS, &x, { { &real } })), EINVAL, name);
		assert_fails(
			shmbuf_op_run(CALL(SHMBUF_OP_ABS, &out, { { &real } }, .dtype = dtype)),
			EINVAL, name);
		assert_fails(shmbuf_tensor_summarize(&summary, &x), EINVAL, name);
		assert_fails(shmbuf_coo_accumulate(&out, &coo, 1, NULL), EINVAL, name);
		assert_fails(shmbuf_coo_coalesce(&merged, &coo, NULL, NULL), EINVAL, name);
		assert_ok(shmbuf_coo_sort(&coo, NULL));
	}
}

TEST(options_of_a_later_release_are_refused)
{
	float value = 1;
	struct shmbuf_tensor x = wrap(&value, SHMBUF_FLOAT32, 1, 0);
	struct shmbuf_window window = { .reserved = { 1 } };
	struct shmbuf_batch *batch;

	assert_ok(shmbuf_batch_create(&batch));
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_EXP, &x, { { &x } }, .reserved = { 0, 1 })),
		     ENOTSUP, "reserved");
	assert_fails(
		shmbuf_batch_add(batch, CALL(SHMBUF_OP_EXP, &x, { { &x } }, .reserved = { 1 })),
		ENOTSUP, "reserved");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_IM2COL, &x, { { &x } }, .window = &window)),
		     ENOTSUP, "reserved");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_EXP, &x, { { &x } }, .condition = 50)), EINVAL,
		     "condition");
	assert_true(value == 1);
	shmbuf_batch_destroy(batch);
}

TEST(windows_and_all_pairs_stay_within_their_operands)
{
	for (int round = 0; round < 300; round++) {
		int64_t shape[] = { 1 + random_below(2), 4 + random_below(9), 4 + random_below(9),
				    4 + random_below(40) };
		int64_t count = shape[0] * shape[1] * shape[2] * shape[3];
		struct shmbuf_window window = {
			.kernel = { 1 + random_below(4), 1 + random_below(4) },
			.stride = { 1 + random_below(3), 1 + random_below(3) },
			.padding = { random_below(4), random_below(4) },
			.channels_last = round % 2
		};
		float *values = calloc(count, sizeof(float));
		struct shmbuf_tensor images,
			rows = wrap(values, SHMBUF_FLOAT32, count / shape[3], shape[3]),
			out = { 0 };

		assert_ok(shmbuf_tensor_wrap(&images, values, SHMBUF_FLOAT32, 4, shape));
		for (int op = SHMBUF_OP_IM2COL; op < SHMBUF_OP_END;
		     op += 1 + (op == SHMBUF_OP_IM2COL)) {
			assert_ok(
				shmbuf_op_run(CALL(op, &out, { { &images } }, .window = &window)));
			shmbuf_tensor_release(&out);
		}
		assert_ok(shmbuf_op_run(CALL(SHMBUF_OP_EUCLIDEAN, &out, { { &rows }, { &rows } },
					     .all_pairs = true)));
		assert_true(float_at(&out, shmbuf_tensor_count(&out) - 1) == 0);
		shmbuf_tensor_release(&out);
		free(values);
	}
}

TEST(the_callers_rounding_mode_changes_nothing)
{
	float one = 1;
	struct shmbuf_tensor x = wrap(&one, SHMBUF_FLOAT32, 1, 0);

	fesetround(FE_UPWARD);
	assert_ok(shmbuf_op_run(CALL(SHMBUF_OP_ADD, &x, { { &x }, SHMBUF_REAL(0x1p-30) })));
	fesetround(FE_TONEAREST);
	assert_true(one == 1);
}

TEST(malformed_calls_are_refused)
{
	float values[4] = { 0 };
	struct shmbuf_tensor x = wrap(values, SHMBUF_FLOAT32, 2, 2), out = { 0 }, unset = { 0 };

	assert_fails(shmbuf_op_run(CALL(0, &out)), EINVAL, "not an operation");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_END + 200, &out)), EINVAL, "not an operation");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_EXP, NULL, { { &x } })), EINVAL, "no output");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_ADD, &out, { { &x } })), EINVAL,
		     "'y' is missing");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_EXP, &out, { { &x }, { &x } })), EINVAL,
		     "takes only");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_EXP, &out, { { &unset } })), EINVAL, "unset");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_EXP, &out, { { &x } }, .dtype = 99)), EINVAL,
		     "unknown");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_VAR, &out, { { &x }, { &x } })), EINVAL,
		     "plain number");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_SUM, &out, { { &x } }, .axis_count = 1)), EINVAL,
		     "axes");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_COUNT, &out, { { &x } }, .condition = 50)),
		     EINVAL, "condition");
	assert_fails(shmbuf_op_run(CALL(SHMBUF_OP_IM2COL, &out, { { &x } })), EINVAL, "window");
	assert_int_equal(out.dtype, SHMBUF_NO_DTYPE);
}

TEST(names_and_numbers_agree)
{
	for (int op = 1; op < SHMBUF_OP_END; op++)
		assert_int_equal(shmbuf_op_find(shmbuf_op_name(op)), op);
	assert_null(shmbuf_op_name(-1));
	assert_fails(shmbuf_op_find("nothing"), ENOENT, "nothing");
}

static int triple(const struct shmbuf_op_call *call, void *calls)
{
	++*(int *)calls;
	return shmbuf_op_run(CALL(SHMBUF_OP_MULTIPLY, call->out, { call->in[0], SHMBUF_INTEGER(3) },
				  .stream = call->stream));
}

TEST(a_registered_operation_runs_alone_and_in_a_batch)
{
	static int calls;
	float value = 1;
	struct shmbuf_tensor x = wrap(&value, SHMBUF_FLOAT32, 1, 0);
	struct shmbuf_batch *batch;
	int op = shmbuf_op_register("triple", triple, &calls);

	assert_int_equal(shmbuf_op_find("triple"), op);
	assert_fails(shmbuf_op_register("triple", triple, NULL), EEXIST, "already");
	assert_ok(shmbuf_op_run(CALL(op, &x, { { &x } })));
	assert_ok(shmbuf_batch_create(&batch));
	assert_ok(shmbuf_batch_add(batch, CALL(SHMBUF_OP_ADD, &x, { { &x }, SHMBUF_REAL(1) })));
	assert_ok(shmbuf_batch_add(batch, CALL(op, &x, { { &x } })));
	assert_ok(shmbuf_batch_add(batch, CALL(SHMBUF_OP_NEGATIVE, &x, { { &x } })));
	assert_ok(shmbuf_batch_run(batch, NULL));
	assert_true(value == -12);
	assert_int_equal(calls, 2);
	shmbuf_batch_destroy(batch);
}

TEST(a_batch_on_a_gpu_keeps_the_order_of_calls_that_depend_on_each_other)
{
	float values[64][5];
	struct shmbuf_batch *batch;
	struct shmbuf_tensor row, total = { 0 };

	require_gpus(1);
	for (int i = 0; i < 64 * 5; i++)
		values[i / 5][i % 5] = (float)i;

	struct shmbuf_tensor host = wrap(values, SHMBUF_FLOAT32, 64, 5),
			     x = copy_on(SHMBUF_CUDA(0), &host);

	assert_ok(shmbuf_batch_create(&batch));
	for (int i = 0; i < 64; i++) {
		assert_ok(shmbuf_tensor_select(&row, &x, 0, i));
		assert_ok(shmbuf_batch_add(
			batch, CALL(SHMBUF_OP_ADD, &row, { { &row }, SHMBUF_INTEGER(i) })));
		shmbuf_tensor_release(&row);
	}
	assert_ok(shmbuf_batch_add(batch, CALL(SHMBUF_OP_SUM, &total, { { &x } })));
	shmbuf_tensor_release(&x);
	for (int run = 1; run <= 2; run++) {
		assert_ok(shmbuf_batch_run(batch, NULL));
		assert_int_equal((int)float_at(&total, 0), 319 * 160 + run * 5 * 63 * 32);
	}
	shmbuf_batch_destroy(batch);
	shmbuf_tensor_release(&total);
}

TEST(a_sparse_tensor_goes_through_a_message)
{
	int32_t indices[] = { 1, 0, 0, 2, 1, 0 };
	float values[] = { 1, 2, 4 };
	struct shmbuf_coo coo = { wrap(indices, SHMBUF_INT32, 3, 2),
				  wrap(values, SHMBUF_FLOAT32, 3, 0),
				  2,
				  { 2, 3 } },
			  found, merged;
	struct shmbuf_message message = { 0 };
	struct shmbuf_tensor dense = { 0 };

	assert_ok(shmbuf_message_add_coo(&message, "g", &coo));
	assert_fails(shmbuf_message_find_coo(&found, &message, "h"), ENOENT, "h.indices");
	assert_ok(shmbuf_message_find_coo(&found, &message, "g"));
	shmbuf_message_release(&message);

	assert_ok(shmbuf_coo_coalesce(&merged, &found, NULL, NULL));
	assert_memory_equal(merged.indices.data, ((int32_t[]){ 0, 2, 1, 0 }), 4 * sizeof(int32_t));
	assert_ok(shmbuf_coo_accumulate(&dense, &merged, 2, NULL));
	assert_memory_equal(dense.data, ((float[]){ 0, 0, 4, 10, 0, 0 }), 6 * sizeof(float));
	assert_ok(shmbuf_coo_sort(&found, NULL));
	assert_memory_equal(values, ((float[]){ 2, 1, 4 }), sizeof(values));
	indices[5] = 3;
	assert_fails(shmbuf_coo_accumulate(&dense, &found, 1, NULL), ERANGE, "index 3 on axis 1");
	shmbuf_tensor_release(&dense);
	shmbuf_coo_release(&merged);
	shmbuf_coo_release(&found);
}

TEST(a_summary_leaves_out_what_is_not_finite)
{
	float values[] = { 2, NAN, -6, INFINITY, 10, -INFINITY, 2 };
	struct shmbuf_tensor x = wrap(values, SHMBUF_FLOAT32, 7, 0), encoded;
	struct shmbuf_summary summary, decoded;

	assert_ok(shmbuf_tensor_summarize(&summary, &x));
	assert_true(summary.finite == 4 && summary.nan == 1 && summary.infinite == 2);
	assert_true(summary.min == -6 && summary.max == 10 && summary.mean == 2);
	assert_memory_equal(summary.histogram, ((uint64_t[16]){ [0] = 1, [8] = 2, [15] = 1 }),
			    sizeof(summary.histogram));
	assert_ok(shmbuf_encode(&encoded, &x, "bf16", NULL));
	assert_ok(shmbuf_tensor_summarize(&decoded, &encoded));
	assert_memory_equal(&decoded, &summary, sizeof(summary));
	shmbuf_tensor_release(&encoded);

	x = wrap(values + 1, SHMBUF_FLOAT32, 1, 0);
	assert_ok(shmbuf_tensor_summarize(&summary, &x));
	assert_true(!summary.finite && isnan(summary.min) && isnan(summary.mean));
	x = wrap((uint8_t[]){ 7, 7, 7 }, SHMBUF_UINT8, 3, 0);
	assert_ok(shmbuf_tensor_summarize(&summary, &x));
	assert_true(summary.min == 7 && summary.mean == 7 && summary.histogram[0] == 3);
}

TEST(the_profiler_is_off_until_asked)
{
	float values[4] = { 0 };
	struct shmbuf_tensor x = wrap(values, SHMBUF_FLOAT32, 4, 0);
	struct shmbuf_profile_row row;

	assert_int_equal(shmbuf_profile_read(NULL, 0), 0);
	shmbuf_profile_enable(true);
	assert_ok(shmbuf_op_run(CALL(SHMBUF_OP_ABS, &x, { { &x } })));
	shmbuf_profile_enable(false);
	assert_int_equal(shmbuf_profile_read(&row, 1), 1);
	assert_string_equal(row.name, "abs");
	assert_true(row.calls == 1 && row.bytes == 32 && !row.causes);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_gradient_is_normalised_in_place),
		cmocka_unit_test(every_operation_takes_every_dtype_at_any_alignment),
		cmocka_unit_test(every_operation_on_a_gpu_takes_any_alignment),
		cmocka_unit_test(sparse_tensors_and_summaries_take_any_alignment),
		cmocka_unit_test(sparse_tensors_and_summaries_on_a_gpu_take_any_alignment),
		cmocka_unit_test(a_small_call_gives_the_same_bits_with_and_without_an_output),
		cmocka_unit_test(a_dtype_that_is_only_carried_is_refused_by_name),
		cmocka_unit_test(options_of_a_later_release_are_refused),
		cmocka_unit_test(windows_and_all_pairs_stay_within_their_operands),
		cmocka_unit_test(the_callers_rounding_mode_changes_nothing),
		cmocka_unit_test(malformed_calls_are_refused),
		cmocka_unit_test(names_and_numbers_agree),
		cmocka_unit_test(a_registered_operation_runs_alone_and_in_a_batch),
		cmocka_unit_test(
			a_batch_on_a_gpu_keeps_the_order_of_calls_that_depend_on_each_other),
		cmocka_unit_test(a_sparse_tensor_goes_through_a_message),
		cmocka_unit_test(a_summary_leaves_out_what_is_not_finite),
		cmocka_unit_test(the_profiler_is_off_until_asked),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
