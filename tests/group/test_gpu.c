/* Collectives on GPU tensors. */
#include "tests/cuda/fixtures.h"
#include "tests/group/trials.h"

#include "cudadrv/driver.h"

#include <stdlib.h>

#define F32 SHMBUF_FLOAT32
#define SMALL 1001
#define LARGE 140001 /* split among two ranks, or more */

static int device;

/* Without a buffer, it stands for memory from another library. */
static struct shmbuf_tensor device_input(int seed, int64_t count, struct shmbuf_buffer **foreign)
{
	struct shmbuf_tensor host = input_of(my_rank, seed, F32, count, PRIVATE);
	struct shmbuf_tensor tensor = copy_on(device, &host);

	shmbuf_tensor_release(&host);
	if (device != SHMBUF_CPU)
		assert_ok(shmbuf_cuda_stream_synchronize(device, NULL));
	*foreign = seed % 2 ? tensor.buffer : NULL;
	tensor.buffer = seed % 2 ? NULL : tensor.buffer;
	return tensor;
}

static void check_reduction(struct shmbuf_group *group, int seed, int64_t count, const char *codec)
{
	struct shmbuf_reduce_options options = { .op = SHMBUF_MEAN, .codec = codec, .key = codec };
	struct shmbuf_buffer *foreign;
	struct shmbuf_tensor tensor = device_input(seed, count, &foreign);

	assert_ok(shmbuf_group_all_reduce(group, &tensor, &options, PATIENCE));
	assert_holds(&tensor, reduction_of(seed, F32, count, &options));
	shmbuf_tensor_release(&tensor);
	shmbuf_buffer_unref(foreign);
}

static void check_others(struct shmbuf_group *group, int seed)
{
	struct shmbuf_buffer *foreign;
	struct shmbuf_tensor tensor = device_input(seed, SMALL, &foreign), row;
	struct shmbuf_tensor stack = { 0 }, sum = { 0 };

	assert_ok(shmbuf_group_all_gather(group, &stack, &tensor, NULL, PATIENCE));
	assert_int_equal(stack.device, device);
	for (int rank = 0; rank < group_size; rank++) {
		assert_ok(shmbuf_tensor_select(&row, &stack, 0, rank));
		assert_holds(&row, input_of(rank, seed, F32, SMALL, PRIVATE));
	}
	assert_ok(shmbuf_group_reduce(group, &sum, &tensor, 1, NULL, PATIENCE));
	if (my_rank == 1)
		assert_holds(&sum, reduction_of(seed, F32, SMALL, NULL));
	assert_ok(shmbuf_group_broadcast(group, &tensor, 1, NULL, PATIENCE));
	assert_holds(&tensor, input_of(1, seed, F32, SMALL, PRIVATE));
}

static void check_overflow(struct shmbuf_group *group, int64_t count)
{
	struct shmbuf_tensor host = input_of(my_rank, 0, SHMBUF_INT64, count, PRIVATE);

	((int64_t *)host.data)[count - 1] = INT64_MAX;

	struct shmbuf_tensor tensor = copy_on(device, &host);

	assert_fails(shmbuf_group_all_reduce(group, &tensor, NULL, PATIENCE), ERANGE, "int64");
	assert_holds(&tensor, host);
	shmbuf_tensor_release(&tensor);
}

static void check_misaligned(struct shmbuf_group *group, int64_t count)
{
	struct shmbuf_tensor longer = input_of(0, 0, F32, count + 1, PRIVATE);
	struct shmbuf_tensor tensor = copy_on(device, &longer);
	struct shmbuf_tensor host = input_of(my_rank, 0, F32, count, PRIVATE);

	tensor.data = (char *)tensor.data + 1;
	tensor.shape[0] = count;
	assert_ok(shmbuf_tensor_copy(&tensor, &host, NULL));
	assert_ok(shmbuf_group_all_reduce(group, &tensor, NULL, PATIENCE));
	assert_ok(shmbuf_group_broadcast(group, &tensor, 1, NULL, PATIENCE));
	assert_holds(&tensor, reduction_of(0, F32, count, NULL));
	shmbuf_tensor_release(&tensor);
}

static void every_call(struct shmbuf_group *group)
{
	for (int seed = 0; seed < 2; seed++) {
		check_reduction(group, seed, SMALL, NULL);
		check_reduction(group, seed, LARGE, NULL);
		check_others(group, seed);
	}
	check_overflow(group, SMALL);
	check_overflow(group, LARGE / 2);
	check_misaligned(group, SMALL);
	check_misaligned(group, LARGE);
	check_reduction(group, 0, 0, NULL);
	check_reduction(group, 0, SMALL, "int8");
	check_reduction(group, 1, SMALL, "threshold:40");
	for (int kind = 0; kind < TRIAL_KINDS; kind++)
		check_trial(group,
			    (struct trial){ kind, 4 * kind, kind % 2 ? SMALL : LARGE / 2, PRIVATE,
					    .is_async = kind % 3 == 0 },
			    device);
}

static void spread_over_gpus(struct shmbuf_group *group)
{
	int gpus = shmbuf_cuda_device_count();

	device = SHMBUF_CUDA(my_rank % gpus);
	every_call(group);
	for (int other = GPU0; other <= gpus; other++) {
		bool has_context;

		assert_ok(device_in_use(other, &has_context));
		assert_int_equal(has_context, other == device);
	}
}

static void ranks_on_their_own_or_a_shared_gpu_get_the_hosts_bits(void)
{
	on_ranks(3, spread_over_gpus);
}

static void stay_on_the_gpu(struct shmbuf_group *group)
{
	device = SHMBUF_CUDA(my_rank % this_machine->gpus);

	struct shmbuf_buffer *foreign;
	struct shmbuf_tensor tensor = device_input(0, LARGE, &foreign);
	struct shmbuf_tensor later = device_input(2, LARGE, &foreign);
	struct shmbuf_reduce_options options = { .stream = new_stream(device) };
	uint64_t downloaded = shmbuf_get_copy_counters().device_to_host;

	stream_delay(device, options.stream);
	assert_ok(shmbuf_tensor_copy(&tensor, &later, options.stream));
	assert_ok(shmbuf_group_all_reduce(group, &tensor, &options, PATIENCE));
	assert_int_equal(shmbuf_get_copy_counters().device_to_host, downloaded);
	assert_holds(&tensor, reduction_of(2, F32, LARGE, NULL));
}

static void a_reduction_follows_its_stream_and_stays_on_the_gpu(void)
{
	on_ranks(2, stay_on_the_gpu);
}

static void see_one_gpu_each(struct shmbuf_group *group)
{
	setenv("CUDA_VISIBLE_DEVICES", my_rank ? "1" : "0", 1);
	device = GPU0;
	every_call(group);
}

static void ranks_that_cannot_see_each_others_gpu_go_through_the_host(void)
{
	on_ranks(2, see_one_gpu_each);
}

static void mix_host_and_gpu(struct shmbuf_group *group)
{
	device = my_rank ? GPU0 : SHMBUF_CPU;
	every_call(group);
	assert_int_equal(shmbuf_cuda_is_started(), my_rank);
}

static void a_host_rank_takes_part_without_starting_cuda(void)
{
	on_ranks(2, mix_host_and_gpu);
}

static void break_one_gpu(struct shmbuf_group *group)
{
	device = SHMBUF_CUDA(my_rank);

	struct shmbuf_buffer *foreign;
	struct shmbuf_tensor tensor = device_input(0, SMALL, &foreign);

	if (my_rank)
		CUSIM(break)(700);
	assert_fails(shmbuf_group_all_reduce(group, &tensor, NULL, PATIENCE),
		     my_rank ? EIO : EOWNERDEAD, my_rank ? "" : "gave up");
	assert_int_equal(shmbuf_last_lost_rank().rank, 1);
}

static void a_rank_whose_gpu_fails_is_named(void)
{
	on_ranks(2, break_one_gpu);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(ranks_on_their_own_or_a_shared_gpu_get_the_hosts_bits, .gpus = 2),
		ON_MACHINE(ranks_on_their_own_or_a_shared_gpu_get_the_hosts_bits, .gpus = 2,
			   .peers = "absent"),
		ON_MACHINE(ranks_on_their_own_or_a_shared_gpu_get_the_hosts_bits, .gpus = 2,
			   .peers = "lying"),
		ON_MACHINE(a_reduction_follows_its_stream_and_stays_on_the_gpu, .gpus = 2,
			   .simulated = true),
		ON_MACHINE(a_reduction_follows_its_stream_and_stays_on_the_gpu, .gpus = 1),
		ON_MACHINE(ranks_that_cannot_see_each_others_gpu_go_through_the_host, .gpus = 2),
		ON_MACHINE(a_host_rank_takes_part_without_starting_cuda, .gpus = 1),
		ON_MACHINE(a_rank_whose_gpu_fails_is_named, .gpus = 2, .simulated = true),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
