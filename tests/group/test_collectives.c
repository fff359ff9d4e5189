/* What the collectives give, on every route. */
#include "ipc/group/group_private.h"
#include "tests/faults/faults_support.h"
#include "tests/group/ranks.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define F32 SHMBUF_FLOAT32
#define LARGE 300007

/* Forked ranks draw the same numbers. */
static int64_t random_count(void)
{
	static const int64_t scales[] = { 3, 300, 9000, 40000, 400000 };

	return (int64_t)random_below(scales[random_below(ARRAY_SIZE(scales))]);
}

/* Mostly one kind for all, and sometimes each rank's own. */
static enum memory random_memory(void)
{
	uint64_t kind = random_below(MEMORY_KINDS), mixed = !random_below(4);

	return (kind + mixed * my_rank) % MEMORY_KINDS;
}

static void random_reduction(struct shmbuf_group *group, int seed, const char *codec)
{
	enum shmbuf_dtype dtype = random_below(2) ? F32 : 1 + random_below(SHMBUF_FLOAT8_E5M2);
	struct shmbuf_reduce_options options = { .op = random_below(2), .codec = codec };
	int64_t count = random_count();
	int root = random_below(3) ? -1 : (int)random_below(group_size);
	struct shmbuf_tensor tensor = input_of(my_rank, seed, dtype, count, random_memory());
	struct shmbuf_tensor apart = input_of(0, -1, dtype, count, random_memory());
	struct shmbuf_tensor *out = root < 0 || random_below(2) ? &tensor : &apart;
	char key[16];

	snprintf(key, sizeof(key), "%d", seed);
	options.key = key;
	options.has_scale = random_below(2) && shmbuf_dtype_kind(dtype) == SHMBUF_KIND_FLOAT;
	options.scale = 0.3;
	assert_ok(root < 0 ? shmbuf_group_all_reduce(group, &tensor, &options, PATIENCE)
			   : shmbuf_group_reduce(group, out, &tensor, root, &options, PATIENCE));
	if (root < 0 || root == my_rank)
		assert_holds(out, reduction_of(seed, dtype, count, &options));
	if (root >= 0 && (root != my_rank || out != &tensor))
		assert_holds(&tensor, input_of(my_rank, seed, dtype, count, PRIVATE));
	shmbuf_tensor_release(&tensor);
	shmbuf_tensor_release(&apart);
}

static void assert_stacked(const struct shmbuf_tensor *stack, int seed)
{
	assert_int_equal(stack->shape[0], group_size);
	for (int rank = 0; rank < group_size; rank++) {
		struct shmbuf_tensor row;

		assert_ok(shmbuf_tensor_select(&row, stack, 0, rank));
		assert_holds(&row, input_of(rank, seed, stack->dtype, stack->shape[1], PRIVATE));
		shmbuf_tensor_release(&row);
	}
}

static void random_copy(struct shmbuf_group *group, int seed, enum shmbuf_dtype dtype,
			int64_t count)
{
	int root = (int)random_below(group_size);
	struct shmbuf_tensor tensor = input_of(my_rank, seed, dtype, count, random_memory());
	struct shmbuf_tensor stack = { 0 };

	if (random_below(2)) {
		stack = input_of(0, -1, dtype, group_size * count, random_memory());
		assert_ok(shmbuf_tensor_reshape(&stack, &stack, 2, (int64_t[]){ group_size, count },
						my_rank % 2));
	}
	assert_ok(shmbuf_group_all_gather(group, &stack, &tensor, NULL, PATIENCE));
	assert_ok(shmbuf_group_broadcast(group, &tensor, root, NULL, PATIENCE));
	assert_stacked(&stack, seed);
	assert_holds(&tensor, input_of(root, seed, dtype, count, PRIVATE));
	shmbuf_tensor_release(&stack);
	shmbuf_tensor_release(&tensor);
}

/* Each machine's own CPUs would reach only one way of cutting tensors up. */
static void random_calls(struct shmbuf_group *group)
{
	shmbuf_set_num_threads(1 + my_rank);
	for (int seed = 0; seed < 240 / (group_size * group_size + 2); seed++) {
		group->oversubscribed = random_below(2);
		group->cpus_per_rank = 1 + random_below(2) * random_below(6);
		random_reduction(group, seed, NULL);
		random_reduction(group, seed, NULL);
		random_copy(group, seed, 1 + random_below(SHMBUF_FLOAT8_E5M2), random_count());
	}
}

TEST(every_rank_gets_the_bits_of_accumulate_and_of_the_senders)
{
	for (int size = 1; size <= 5; size++) {
		random_u64();
		on_ranks(size, random_calls);
	}
}

static void copy_every_dtype(struct shmbuf_group *group)
{
	for (int dtype = 1; dtype < SHMBUF_DTYPE_END; dtype++) {
		random_copy(group, dtype, dtype, 7);
		random_copy(group, dtype, dtype, 150001 / (int64_t)shmbuf_dtype_size(dtype));
	}
}

TEST(every_dtype_is_broadcast_and_gathered_bit_for_bit)
{
	on_ranks(2, copy_every_dtype);
}

/* Enough pieces that each slot is used more than once, in every kind of memory. */
static void reduce_many_pieces(struct shmbuf_group *group)
{
	group->cpus_per_rank = 1;
	for (int memory = 0; memory < MEMORY_KINDS; memory++)
		check_all_reduce(group, 4 * LARGE, memory);
}

TEST(a_long_tensor_is_reduced_at_any_alignment)
{
	on_ranks(2, reduce_many_pieces);
	on_ranks(3, reduce_many_pieces);
}

static void protect_peers_memory(struct shmbuf_group *group)
{
	check_all_reduce(group, LARGE, IN_POOL);
	FOR_EACH_PEER(rank, group) {
		struct member *member = &group->members[rank];
		struct imported_segment *import;

		assert_false(LIST_EMPTY(&member->imports.segments));
		LIST_FOREACH(import, &member->imports.segments, entry)
			assert_ok(
				mprotect(import->segment->data, import->identity.size, PROT_READ));
		/* Two ranks trade their slots. */
		if (group_size > 2)
			assert_ok(mprotect(member->control_segment->data,
					   member->control_segment->identity.size, PROT_READ));
	}
	check_all_reduce(group, LARGE, IN_POOL);
	check_all_reduce(group, LARGE, PRIVATE);
}

TEST(a_large_reduction_only_reads_the_peers_memory)
{
	on_ranks(2, protect_peers_memory);
	on_ranks(3, protect_peers_memory);
}

/* Zeros but for one element, so that only one rank's part of the sum is too large. */
static struct shmbuf_tensor one_integer(enum shmbuf_dtype dtype, int64_t count, enum memory memory,
					double value)
{
	struct shmbuf_tensor tensor = input_of(0, 0, dtype, count, memory), values;

	assert_ok(shmbuf_tensor_zeros(&values, NULL, SHMBUF_FLOAT64, 1, &count));
	((double *)values.data)[count - 1] = value;
	((double *)values.data)[0] = 1;
	assert_ok(shmbuf_cast(&tensor, &values, dtype, NULL, NULL));
	shmbuf_tensor_release(&values);
	return tensor;
}

static void check_overflow(struct shmbuf_group *group, enum shmbuf_dtype dtype, int64_t count,
			   double value, const char *codec)
{
	enum memory memory = random_memory();
	struct shmbuf_tensor tensor = one_integer(dtype, count, memory, value), made = { 0 };
	struct shmbuf_reduce_options options = { .codec = codec };
	const char *name = shmbuf_dtype_name(dtype);

	assert_fails(shmbuf_group_all_reduce(group, &tensor, &options, PATIENCE), ERANGE, name);
	assert_fails(shmbuf_group_reduce(group, &tensor, &tensor, 0, &options, PATIENCE), ERANGE,
		     name);
	assert_fails(shmbuf_group_reduce(group, &made, &tensor, 1, &options, PATIENCE), ERANGE,
		     name);
	assert_null(made.buffer);
	assert_holds(&tensor, one_integer(dtype, count, PRIVATE, value));
	options.op = SHMBUF_MEAN;
	assert_ok(shmbuf_group_all_reduce(group, &tensor, &options, PATIENCE));
	assert_holds(&tensor, one_integer(dtype, count, PRIVATE, value));
	shmbuf_tensor_release(&tensor);
}

static void overflow(struct shmbuf_group *group)
{
	for (int64_t count = 2; count <= 200000; count *= 100000) {
		check_overflow(group, SHMBUF_UINT8, count, 200, NULL);
		check_overflow(group, SHMBUF_INT16, count, -20000, NULL);
		check_overflow(group, SHMBUF_INT32, count, 0x1p30, "lossless");
		check_overflow(group, SHMBUF_INT64, count, 0x1p62, NULL);
		check_overflow(group, SHMBUF_UINT64, count, 0x1p63, "lossless");
	}
}

TEST(an_integer_sum_that_overflows_fails_on_all_and_changes_nothing)
{
	on_ranks(2, overflow);
	on_ranks(3, overflow);
}

static void encoded_calls(struct shmbuf_group *group)
{
	static const char *const codecs[] = { "bf16",	   "int8",     "fp8e4m3",  "threshold:50",
					      "bitmap:20", "adaptive", "lossless", "zstd" };

	for (size_t i = 0; i < 2 * ARRAY_SIZE(codecs); i++)
		random_reduction(group, (int)i, codecs[i / 2]);

	struct shmbuf_reduce_options dense = { .codec = "int16" };
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, LARGE, IN_POOL);

	assert_ok(shmbuf_group_all_reduce(group, &tensor, &dense, PATIENCE));
	assert_holds(&tensor, reduction_of(0, F32, LARGE, &dense));
}

TEST(encoded_reductions_add_what_the_payloads_decode_to)
{
	on_ranks(2, encoded_calls);
	on_ranks(3, encoded_calls);
}

static float reduce_value(struct shmbuf_group *group, float value, int64_t count,
			  struct shmbuf_reduce_options options)
{
	float values[] = { value, value };
	struct shmbuf_tensor tensor;

	options.codec = options.codec ? options.codec : "threshold:1";
	assert_ok(shmbuf_tensor_wrap(&tensor, values, F32, 1, &count));
	assert_ok(shmbuf_group_all_reduce(group, &tensor, &options, PATIENCE));
	return values[0];
}

static void keep_residuals(struct shmbuf_group *group)
{
	struct shmbuf_tensor own = { 0 }, longer = input_of(0, 0, F32, 3, PRIVATE);
	struct shmbuf_reduce_options other = { .key = "b" }, keyed = { .key = "a" };
	struct shmbuf_reduce_options given = { .residual = &own };

	for (int turn = 0; turn < 2; turn++) {
		assert_true(reduce_value(group, 0.625F, 2, other) == 2 * turn);
		assert_true(reduce_value(group, -0.625F, 1, keyed) == -2 * turn);
		assert_true(reduce_value(group, 0.625F, 1, given) == 2 * turn);
	}
	assert_true(*(float *)own.data == 0.25F);
	keyed.codec = "threshold:0.25";
	assert_fails(shmbuf_group_all_reduce(group, &longer, &keyed, PATIENCE), EINVAL, "key 'a'");
	assert_true(reduce_value(group, 0, 1, keyed) == -0.5F);
	assert_false(isfinite(reduce_value(group, my_rank ? INFINITY : 0, 1, given)));
	assert_true(isfinite(*(float *)own.data));

	struct shmbuf_tensor strided = input_of(0, 0, F32, 3, STRIDED);

	given = (struct shmbuf_reduce_options){ .codec = "int8", .residual = &strided };
	assert_fails(shmbuf_group_all_reduce(group, &strided, &given, PATIENCE), EINVAL,
		     "overlaps");
	assert_fails(shmbuf_group_reduce(group, &strided, &longer, 0, &given, PATIENCE), EINVAL,
		     "overlaps the output");
	check_all_reduce(group, 3, PRIVATE);
}

TEST(residuals_are_kept_by_key_or_by_the_caller)
{
	on_ranks(2, keep_residuals);
}

static void keep_no_residual(struct shmbuf_group *group)
{
	static const char *const sparse[] = { "threshold:1", "bitmap:1", "flexible", "adaptive" };
	struct shmbuf_reduce_options int8 = { .codec = "int8" };
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, 4096, PRIVATE), zeros;

	for (size_t i = 0; i < ARRAY_SIZE(sparse); i++) {
		struct shmbuf_reduce_options options = { .codec = sparse[i],
							 .key = my_rank ? NULL : "a" };

		assert_fails(shmbuf_group_all_reduce(group, &tensor, &options, PATIENCE), EINVAL,
			     "`key` or a `residual`");
		assert_fails(shmbuf_group_reduce(group, &tensor, &tensor, 0, &options, PATIENCE),
			     EINVAL, "`key` or a `residual`");
	}
	assert_ok(shmbuf_group_all_reduce(group, &tensor, &int8, PATIENCE));
	assert_holds(&tensor, reduction_of(0, F32, 4096, &int8));
	memset(tensor.data, 0, shmbuf_tensor_nbytes(&tensor));
	assert_ok(shmbuf_group_all_reduce(group, &tensor, &int8, PATIENCE));
	assert_ok(shmbuf_tensor_zeros(&zeros, NULL, F32, 1, tensor.shape));
	assert_holds(&tensor, zeros);
}

TEST(without_a_key_nothing_is_carried_over_and_sparse_codecs_are_refused)
{
	on_ranks(2, keep_no_residual);
}

static void gather_from_the_output(struct shmbuf_group *group)
{
	for (int turn = 0; turn < 4; turn++) {
		int64_t count = turn % 2 ? LARGE : 10;
		struct shmbuf_tensor stack, row, input = input_of(my_rank, 1, F32, count, PRIVATE);

		assert_ok(shmbuf_tensor_alloc(&stack, NULL, F32, 2,
					      (int64_t[]){ group_size, count }));
		assert_ok(shmbuf_tensor_select(&row, &stack, 0, turn / 2 ? 0 : my_rank));
		assert_ok(shmbuf_tensor_copy(&row, &input, NULL));
		assert_ok(shmbuf_group_all_gather(group, &stack, &row, NULL, PATIENCE));
		assert_stacked(&stack, 1);
	}
}

TEST(the_input_of_a_gather_may_lie_in_its_output)
{
	on_ranks(3, gather_from_the_output);
}

static _Atomic int *arrivals;

static void count_arrivals(struct shmbuf_group *group)
{
	for (int round = 1; round <= 300; round++) {
		if (round % 100 == my_rank)
			usleep(5000);
		arrivals[round % 2]++;
		assert_ok(shmbuf_group_barrier(group, PATIENCE));
		assert_int_equal(arrivals[round % 2], (round + 1) / 2 * group_size);
	}
}

TEST(no_rank_passes_a_barrier_before_all_have_reached_it)
{
	for (int size = 2; size <= 8; size *= 4) {
		arrivals = shared_memory(2 * sizeof(*arrivals));
		on_ranks(size, count_arrivals);
	}
}

static void use_every_route(struct shmbuf_group *group)
{
	assert_int_equal(shmbuf_group_rank(group), my_rank);
	assert_int_equal(shmbuf_group_size(group), group_size);
	check_all_reduce(group, 100, PRIVATE);
	check_all_reduce(group, 5000, PRIVATE);
	check_all_reduce(group, 5000, IN_POOL);
}

static void form_the_largest_group(void *unused)
{
	(void)unused;
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 256, 256 }), 0);
	/* Root is exempt from the limit on descriptors in flight. */
	if (geteuid() == 0 && setuid(65534))
		print_message("still root, so descriptors in flight are not limited\n");
	on_ranks(SHMBUF_MAX_GROUP_SIZE, use_every_route);
}

TEST(the_largest_group_works_with_few_descriptors)
{
	child_join(child_start(form_the_largest_group, NULL));
}

static void *be_thread_rank(void *rank)
{
	struct shmbuf_tensor tensor = input_of(rank != NULL, 0, F32, LARGE, IN_POOL);
	struct shmbuf_group *group;

	assert_ok(shmbuf_group_join(scratch_path("socket"), rank != NULL, 2, PATIENCE, &group));
	assert_ok(shmbuf_group_all_reduce(group, &tensor, NULL, PATIENCE));
	assert_holds(&tensor, reduction_of(0, F32, LARGE, NULL));
	shmbuf_tensor_release(&tensor);
	shmbuf_group_close(group);
	return NULL;
}

static int count_segments(void)
{
	shmbuf_pool_trim(NULL);
	return count_mappings("shmbuf-segment");
}

TEST(threads_form_a_group_on_a_socket_path_and_leave_nothing_behind)
{
	struct shmbuf_tensor first = input_of(0, 0, F32, 1, IN_POOL);
	const char *path = scratch_path("socket");
	pthread_t other;

	shmbuf_tensor_release(&first);
	group_size = 2;

	int segments = count_segments(), fds = count_open_fds();

	assert_int_equal(pthread_create(&other, NULL, be_thread_rank, &group_size), 0);
	be_thread_rank(NULL);
	pthread_join(other, NULL);
	assert_eventually(count_segments() <= segments && count_open_fds() <= fds);
	assert_int_equal(access(path, F_OK), -1);
}

static void drop_segments(struct shmbuf_group *group)
{
	assert_int_equal(count_segments(), group_size);
	check_all_reduce(group, LARGE, IN_POOL);
	shmbuf_pool_trim(NULL);
	assert_ok(shmbuf_group_barrier(group, PATIENCE));
	assert_int_equal(count_segments(), group_size);
	check_all_reduce(group, LARGE, IN_POOL);
}

TEST(peers_unmap_a_segment_that_its_owner_has_dropped)
{
	on_ranks(3, drop_segments);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_rank_gets_the_bits_of_accumulate_and_of_the_senders),
		cmocka_unit_test(every_dtype_is_broadcast_and_gathered_bit_for_bit),
		cmocka_unit_test(a_long_tensor_is_reduced_at_any_alignment),
		cmocka_unit_test(a_large_reduction_only_reads_the_peers_memory),
		cmocka_unit_test(an_integer_sum_that_overflows_fails_on_all_and_changes_nothing),
		cmocka_unit_test(encoded_reductions_add_what_the_payloads_decode_to),
		cmocka_unit_test(residuals_are_kept_by_key_or_by_the_caller),
		cmocka_unit_test(
			without_a_key_nothing_is_carried_over_and_sparse_codecs_are_refused),
		cmocka_unit_test(the_input_of_a_gather_may_lie_in_its_output),
		cmocka_unit_test(no_rank_passes_a_barrier_before_all_have_reached_it),
		cmocka_unit_test(the_largest_group_works_with_few_descriptors),
		cmocka_unit_test(peers_unmap_a_segment_that_its_owner_has_dropped),
		cmocka_unit_test(threads_form_a_group_on_a_socket_path_and_leave_nothing_behind),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
