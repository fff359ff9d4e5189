#include "tests/group/ranks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char group_name[128];
int my_rank, group_size;

static void (*rank_body)(void);
static void (*member_body)(struct shmbuf_group *group);

void new_group_name(void)
{
	static int made;

	snprintf(group_name, sizeof(group_name), "test-%d-%d", getpid(), made++);
}

static void run_rank(void *unused)
{
	(void)unused;
	rank_body();
}

pid_t start_rank(int rank, int size, void (*body)(void))
{
	my_rank = rank;
	group_size = size;
	rank_body = body;
	return child_start(run_rank, NULL);
}

struct shmbuf_group *join(void)
{
	struct shmbuf_group *group;

	assert_ok(shmbuf_group_join(group_name, my_rank, group_size, PATIENCE, &group));
	return group;
}

static void be_member(void)
{
	struct shmbuf_group *group = join();

	member_body(group);
	shmbuf_group_close(group);
}

void on_ranks(int size, void (*body)(struct shmbuf_group *group))
{
	pid_t ranks[SHMBUF_MAX_GROUP_SIZE];

	new_group_name();
	member_body = body;
	for (int rank = size; rank--;)
		ranks[rank] = start_rank(rank, size, be_member);
	for (int rank = 0; rank < size; rank++)
		child_join(ranks[rank]);
}

static struct shmbuf_tensor new_vector(enum shmbuf_dtype dtype, int64_t count, enum memory memory)
{
	int64_t room = memory == STRIDED ? 2 * count : count + 1;
	size_t size = room * shmbuf_dtype_size(dtype) + 1;
	struct shmbuf_tensor tensor;

	if (memory == IN_POOL || memory == MISALIGNED_IN_POOL) {
		assert_ok(shmbuf_tensor_alloc(&tensor, NULL, dtype, 1, &room));
	} else {
		assert_ok(shmbuf_tensor_wrap(&tensor, malloc(size), dtype, 1, &room));
		assert_ok(shmbuf_buffer_wrap(tensor.data, size, SHMBUF_CPU, free, tensor.data,
					     &tensor.buffer));
	}
	if (memory == STRIDED)
		assert_ok(shmbuf_tensor_slice(&tensor, &tensor, 0, INT64_MAX, INT64_MIN, -2));
	if (memory == MISALIGNED || memory == MISALIGNED_IN_POOL)
		tensor.data = (char *)tensor.data + 1;
	tensor.shape[0] = count;
	return tensor;
}

struct shmbuf_tensor input_of(int rank, int seed, enum shmbuf_dtype dtype, int64_t count,
			      enum memory memory)
{
	bool is_number = shmbuf_dtype_is_computable(dtype);
	int64_t floats = is_number ? count : (int64_t)(count * shmbuf_dtype_size(dtype) / 4 + 1);
	struct shmbuf_tensor values = new_vector(SHMBUF_FLOAT32, floats, PRIVATE);
	struct shmbuf_tensor tensor = new_vector(dtype, count, memory);
	uint32_t start = (uint32_t)(rank * 7919 + seed * 104729);
	float unit = dtype == SHMBUF_INT8 ? 0x1p-26F : 0x1p-25F;

	/* Fractions of mixed sizes, so that another order of adding gives other bits. */
	for (int64_t i = 0; i < floats; i++)
		((float *)values.data)[i] = (float)(int32_t)((start + (uint32_t)i) * 2654435761U) *
					    unit / (float)(1 + rank % 5);
	if (is_number) {
		assert_ok(shmbuf_cast(&tensor, &values, dtype, NULL, NULL));
	} else {
		values.dtype = dtype;
		values.shape[0] = count;
		assert_ok(shmbuf_tensor_copy(&tensor, &values, NULL));
	}
	shmbuf_tensor_release(&values);
	return tensor;
}

struct shmbuf_tensor reduction_of(int seed, enum shmbuf_dtype dtype, int64_t count,
				  const struct shmbuf_reduce_options *options)
{
	struct shmbuf_tensor inputs[SHMBUF_MAX_GROUP_SIZE];
	struct shmbuf_tensor out = new_vector(dtype, count, PRIVATE);
	struct shmbuf_reduce_options how = options ? *options : (struct shmbuf_reduce_options){ 0 };

	for (int rank = 0; rank < group_size; rank++) {
		struct shmbuf_tensor raw = inputs[rank] =
			input_of(rank, seed, dtype, count, PRIVATE);

		if (how.codec) {
			assert_ok(shmbuf_encode(&inputs[rank], &raw, how.codec, NULL));
			shmbuf_tensor_release(&raw);
		}
	}
	assert_ok(shmbuf_accumulate(&out, inputs, group_size,
				    &(struct shmbuf_accumulate_options){ .op = how.op,
									 .has_scale = how.has_scale,
									 .scale = how.scale }));
	for (int rank = 0; rank < group_size; rank++)
		shmbuf_tensor_release(&inputs[rank]);
	return out;
}

void assert_holds(const struct shmbuf_tensor *tensor, struct shmbuf_tensor expected)
{
	struct shmbuf_tensor got = new_vector(expected.dtype, expected.shape[0], PRIVATE);
	struct shmbuf_tensor wanted = new_vector(expected.dtype, expected.shape[0], PRIVATE);

	assert_ok(shmbuf_tensor_copy(&got, tensor, NULL));
	assert_ok(shmbuf_tensor_copy(&wanted, &expected, NULL));
	if (memcmp(got.data, wanted.data, shmbuf_tensor_nbytes(&got)) != 0)
		fail_msg("rank %d of %d has wrong values in %s (%ld,)", my_rank, group_size,
			 shmbuf_dtype_name(got.dtype), (long)got.shape[0]);
	shmbuf_tensor_release(&got);
	shmbuf_tensor_release(&wanted);
	shmbuf_tensor_release(&expected);
}

void check_all_reduce(struct shmbuf_group *group, int64_t count, enum memory memory)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, SHMBUF_FLOAT32, count, memory);

	assert_ok(shmbuf_group_all_reduce(group, &tensor, NULL, PATIENCE));
	assert_holds(&tensor, reduction_of(0, SHMBUF_FLOAT32, count, NULL));
	shmbuf_tensor_release(&tensor);
}
