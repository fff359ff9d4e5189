/* GPU tensors between real processes. Each test forks its peers before it touches CUDA. */
#include "tests/cuda/fixtures.h"

#include "cudadrv/driver.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/buffer.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define COUNT 1000

/* What a test and its peers tell each other outside the channel. */
static struct shared {
	sem_t to_peer, to_test;
	char uuid[48];
	uint64_t segment;
} *shared;

static pid_t start_peer(void (*body)(void *context), int argument)
{
	if (!shared) {
		shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE,
			      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
		sem_init(&shared->to_peer, true, 0);
		sem_init(&shared->to_test, true, 0);
	}
	return child_start(body, &argument);
}

static void await(sem_t *signal)
{
	assert_int_equal(sem_timedwait(signal, &(struct timespec){ time(NULL) + (time_t)PATIENCE }),
			 0);
}

static struct shmbuf_tensor receive(struct shmbuf_channel *channel)
{
	struct shmbuf_tensor tensor;

	assert_ok(receive_tensor(channel, &tensor, PATIENCE));
	return tensor;
}

static uint64_t all_copied(void)
{
	struct shmbuf_copy_counters copied = shmbuf_get_copy_counters();

	return copied.host_to_host + copied.host_to_device + copied.device_to_host +
	       copied.device_to_device;
}

static void send_and_stay(void *device)
{
	struct shmbuf_channel *channel = connect_here();
	struct shmbuf_tensor tensor = ramp_on(*(int *)device, COUNT, 1);
	struct shmbuf_cuda_device_info info;
	uint64_t copied = all_copied();

	assert_ok(shmbuf_cuda_describe_device(tensor.device, &info));
	strcpy(shared->uuid, info.uuid);
	shared->segment = tensor.buffer->segment->identity.id;
	assert_ok(send_tensor(channel, &tensor, NULL));
	assert_int_equal(all_copied(), copied);
	assert_ok(shmbuf_cuda_stream_synchronize(*(int *)device, NULL));
	sem_post(&shared->to_test);
	pause();
}

static void a_tensor_crosses_by_reference_and_outlives_its_killed_producer(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	int fds = count_open_fds();
	pid_t producer = start_peer(send_and_stay, GPU0);
	struct shmbuf_tensor tensor, none;

	await(&shared->to_test);
	child_kill(producer);
	assert_false(shmbuf_cuda_is_started());
	tensor = receive(channel);
	assert_int_equal(tensor.device, GPU0);
	assert_int_equal(tensor.buffer->segment->identity.id, shared->segment);
	assert_int_equal(all_copied(), 0);
	assert_fails(receive_tensor(channel, &none, PATIENCE), EOWNERDEAD, NULL);
	shmbuf_channel_close(channel);
	assert_true(holds_ramp(&tensor, 1, NULL));

	shmbuf_tensor_release(&tensor);
	trim_all_pools();
	if (is_simulated()) {
		assert_int_equal(CUSIM(live_objects)(), 0);
		assert_int_equal(count_mappings("cusim-vram"), 0);
		assert_true(count_open_fds() <= fds);
	}
}

static void devices_are_matched_by_uuid(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t producer = start_peer(send_and_stay, GPU1);
	struct shmbuf_cuda_device_info info;

	setenv("CUDA_VISIBLE_DEVICES", "1,0", 1);

	struct shmbuf_tensor tensor = receive(channel);

	assert_int_equal(tensor.device, GPU0);
	assert_ok(shmbuf_cuda_describe_device(GPU0, &info));
	assert_string_equal(info.uuid, shared->uuid);
	assert_true(holds_ramp(&tensor, 1, NULL));
	child_kill(producer);
}

static void send_from_gpu_then_host(void *device)
{
	struct shmbuf_channel *channel = connect_here();
	struct shmbuf_tensor tensor = ramp_on(*(int *)device, COUNT, 1);
	struct shmbuf_cuda_device_info info;

	assert_ok(shmbuf_cuda_describe_device(tensor.device, &info));
	strcpy(shared->uuid, info.uuid);
	assert_ok(send_tensor(channel, &tensor, NULL));
	tensor = ramp_on(SHMBUF_CPU, COUNT, 2);
	assert_ok(send_tensor(channel, &tensor, NULL));
	shmbuf_channel_close(channel);
}

static void expect_unseen_gpu(int device, const char *visible)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	struct shmbuf_tensor tensor;

	child_join(start_peer(send_from_gpu_then_host, device));
	setenv("CUDA_VISIBLE_DEVICES", visible, 1);
	assert_fails(receive_tensor(channel, &tensor, PATIENCE), ENODEV, shared->uuid);
	tensor = receive(channel);
	assert_true(holds_ramp(&tensor, 2, NULL));
}

static void a_gpu_that_the_receiver_cannot_see_is_named(void)
{
	expect_unseen_gpu(GPU1, "0");
}

static void a_receiver_without_any_gpu_is_told_which_it_needs(void)
{
	expect_unseen_gpu(GPU0, "");
}

static void send_from_a_container(void *device)
{
	if (unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWNS | CLONE_NEWPID))
		skip_from_child();
	child_join(child_start(send_from_gpu_then_host, device));
}

static void containers_need_only_share_a_socket_path(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);

	join_or_skip(start_peer(send_from_a_container, GPU0));

	struct shmbuf_tensor tensor = receive(channel);

	assert_true(holds_ramp(&tensor, 1, NULL));
}

/* Memory that another library allocated, filled on a stream that is running late. */
static void send_foreign_memory(void *unused)
{
	struct shmbuf_channel *channel = connect_here();
	struct shmbuf_tensor tensor;
	shmbuf_stream stream = new_stream(GPU0);
	CUdeviceptr memory;

	(void)unused;
	assert_ok(device_enter(GPU0, NULL));
	assert_ok(CU(MemAlloc, &memory, COUNT * sizeof(float)));
	device_leave();
	assert_ok(shmbuf_tensor_wrap(&tensor, device_pointer(memory), SHMBUF_FLOAT32, 1,
				     &(int64_t){ COUNT }));
	tensor.device = GPU0;
	stream_delay(GPU0, stream);
	write_ramp(&tensor, 1, stream);

	uint64_t copied = all_copied();

	assert_ok(send_tensor(channel, &tensor, stream));
	assert_int_equal(all_copied() - copied, COUNT * sizeof(float));
	assert_int_equal(shmbuf_get_copy_counters().device_to_device, COUNT * sizeof(float));
	write_ramp(&tensor, 2, stream);
	shmbuf_channel_close(channel);
}

static void foreign_memory_is_sent_with_one_copy_on_its_stream(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t producer = start_peer(send_foreign_memory, 0);
	struct shmbuf_tensor tensor = receive(channel);

	assert_true(holds_ramp(&tensor, 1, NULL));
	child_join(producer);
}

/* Sends a first message, one behind a closed gate, and a host one; then does as `fate` says. */
enum fate {
	FINISHES,
	FAULTS
};

static void send_behind_a_gate(void *fate)
{
	struct shmbuf_channel *channel = connect_here();
	struct shmbuf_tensor first = ramp_on(GPU0, COUNT, 1), second = ramp_on(GPU0, COUNT, 0);
	struct shmbuf_tensor values = ramp_on(GPU0, COUNT, 2),
			     third = ramp_on(SHMBUF_CPU, COUNT, 3);
	shmbuf_stream stream = new_stream(GPU0);
	struct gate gate;

	assert_ok(send_tensor(channel, &first, stream));
	assert_ok(shmbuf_cuda_stream_synchronize(GPU0, stream));
	gate_close(&gate, GPU0, stream);
	assert_ok(shmbuf_tensor_copy(&second, &values, stream));
	assert_ok(send_tensor(channel, &second, stream));
	assert_ok(send_tensor(channel, &third, NULL));
	sem_post(&shared->to_test);
	await(&shared->to_peer);
	if (*(int *)fate == FAULTS)
		CUSIM(break)(CUDA_ERROR_ILLEGAL_ADDRESS);
	else
		gate_open(&gate);
	assert_fails(receive_tensor(channel, &first, PATIENCE), EPIPE, NULL);
	shmbuf_channel_close(channel);
}

static pid_t take_all_before_the_gate(struct shmbuf_channel *channel, enum fate fate)
{
	pid_t producer = start_peer(send_behind_a_gate, fate);
	struct shmbuf_tensor tensor = receive(channel);

	assert_true(holds_ramp(&tensor, 1, NULL));
	await(&shared->to_test);
	assert_fails(receive_tensor(channel, &tensor, 0.02), ETIMEDOUT, NULL);
	return producer;
}

static void a_message_shows_only_once_filled_and_keeps_its_place(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t producer = take_all_before_the_gate(channel, FINISHES);

	sem_post(&shared->to_peer);
	for (int seed = 2; seed <= 3; seed++) {
		struct shmbuf_tensor tensor = receive(channel);

		assert_true(holds_ramp(&tensor, seed, NULL));
	}
	shmbuf_channel_close(channel);
	child_join(producer);
}

static void a_message_whose_producer_died_filling_it_is_never_seen(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);

	child_kill(take_all_before_the_gate(channel, FINISHES));

	struct shmbuf_tensor tensor = receive(channel);

	assert_true(holds_ramp(&tensor, 3, NULL));
	assert_fails(receive_tensor(channel, &tensor, PATIENCE), EOWNERDEAD, NULL);
}

static void a_sticky_error_reaches_the_receiver(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t producer = take_all_before_the_gate(channel, FAULTS);
	struct shmbuf_tensor tensor;

	sem_post(&shared->to_peer);
	assert_fails(receive_tensor(channel, &tensor, PATIENCE), EIO, "GPU failed");
	tensor = receive(channel);
	assert_true(holds_ramp(&tensor, 3, NULL));
	shmbuf_channel_close(channel);
	child_join(producer);
}

#define RACE_ROUNDS 4

/* Has room for two tensors, so it takes each block back as early as it is allowed to. */
static void refill_eagerly(void *device)
{
	struct shmbuf_pool_options options = { .device = *(int *)device, .budget = 4 * MIB };
	struct shmbuf_channel *channel = connect_here();
	struct shmbuf_tensor tensor;
	struct shmbuf_pool *pool;

	assert_ok(shmbuf_pool_create(&options, &pool));
	for (int round = 0; round < RACE_ROUNDS + 1; round++) {
		while (shmbuf_tensor_alloc(&tensor, pool, SHMBUF_FLOAT32, 1, &(int64_t){ MIB / 2 }))
			usleep(200);
		write_ramp(&tensor, round, NULL);
		assert_ok(send_tensor(channel, &tensor, NULL));
	}
	shmbuf_channel_close(channel);
}

/* Returns how many of the late copies found the values that had been received. */
static int race_with_the_producer(int device, bool side_stream,
				  void (*drop)(struct shmbuf_buffer *))
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t producer = start_peer(refill_eagerly, device);
	shmbuf_stream stream = side_stream ? new_stream(GPU0) : NULL;
	struct shmbuf_tensor copies[RACE_ROUNDS];
	int right = 0;

	for (int round = 0; round < RACE_ROUNDS; round++)
		copies[round] = ramp_on(GPU0, MIB / 2, -1);
	for (int round = 0; round < RACE_ROUNDS; round++) {
		struct shmbuf_tensor tensor = receive(channel);

		tensor.flags |= SHMBUF_READ_ONLY;
		stream_delay(GPU0, stream);
		assert_ok(shmbuf_tensor_copy(&copies[round], &tensor, stream));
		drop(tensor.buffer);
	}
	receive(channel);
	for (int round = 0; round < RACE_ROUNDS; round++)
		right += holds_ramp(&copies[round], round, stream);
	child_join(producer);
	return right;
}

static void a_dropped_tensor_is_not_refilled_under_the_default_stream(void)
{
	assert_int_equal(race_with_the_producer(GPU0, false, shmbuf_buffer_unref), RACE_ROUNDS);
}

static void a_dropped_tensor_is_not_refilled_under_a_side_stream(void)
{
	assert_int_equal(race_with_the_producer(GPU0, true, shmbuf_buffer_unref), RACE_ROUNDS);
}

static void a_dropped_host_tensor_is_not_refilled_under_an_upload(void)
{
	assert_int_equal(race_with_the_producer(SHMBUF_CPU, true, shmbuf_buffer_unref),
			 RACE_ROUNDS);
}

/* The gate stays shut until the block has been refilled, so the outcome is certain. */
static void without_the_fence_the_producer_wins_the_race(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t producer = start_peer(refill_eagerly, GPU0);
	struct shmbuf_tensor copy = ramp_on(GPU0, MIB / 2, -1), tensor = receive(channel);
	shmbuf_stream stream = new_stream(GPU0);
	struct gate gate;

	receive(channel);
	gate_close(&gate, GPU0, stream);
	assert_ok(shmbuf_tensor_copy(&copy, &tensor, stream));
	buffer_unref_ordered(tensor.buffer);
	receive(channel);
	gate_open(&gate);
	assert_true(holds_ramp(&copy, 2, stream));
	child_kill(producer);
}

#define WARM_UP 60
#define MEASURED 150

static long slow_calls(void)
{
	static const char *const prefixes[] = {
		"cuMemA",	  "cuMemCreate",    "cuMemMap",	  "cuMemImport",
		"cuMemExport",	  "cuMemSetAccess", "cuMemUnmap", "cuMemHostRegister",
		"cuMemHostAlloc", "cuMemcpy",	    "cuModule",	  "cuCtxSynchronize"
	};
	long sum = 0;

	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
		sum += CUSIM(calls)(prefixes[i]);
	return sum;
}

static void bounce_tensors(struct shmbuf_channel *channel, bool serves)
{
	long calls = 0;

	for (int round = 0; round < WARM_UP + MEASURED; round++) {
		struct shmbuf_tensor tensor;

		if (round == WARM_UP)
			calls = slow_calls();
		if (!serves || round) {
			tensor = receive(channel);
			shmbuf_tensor_release(&tensor);
		}
		assert_ok(shmbuf_tensor_alloc(&tensor, pool_on(GPU0), SHMBUF_UINT8, 1,
					      &(int64_t){ round % 2 ? 4 * KIB : 64 * MIB }));
		assert_ok(send_tensor(channel, &tensor, NULL));
		assert_ok(shmbuf_cuda_stream_synchronize(GPU0, NULL));
	}
	assert_int_equal(slow_calls(), calls);
}

static void answer_tensors(void *unused)
{
	struct shmbuf_channel *channel = connect_here();

	(void)unused;
	bounce_tensors(channel, false);
	shmbuf_channel_close(channel);
}

static void a_warm_handoff_allocates_maps_and_registers_nothing(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t peer = start_peer(answer_tensors, 0);

	bounce_tensors(channel, true);
	child_join(peer);
}

static void a_message_from_an_idle_stream_does_not_wait_for_the_gpu(void)
{
	struct shmbuf_channel *listener = listen_here(SHMBUF_BROADCAST), *sender = connect_here();
	struct shmbuf_tensor tensor = ramp_on(GPU0, COUNT, 1);

	assert_ok(send_tensor(sender, &tensor, NULL));
	assert_int_equal(CUSIM(calls)("cuStreamWriteValue"), 0);
	tensor = receive(listener);
	assert_true(holds_ramp(&tensor, 1, NULL));
}

static void scribble_on_own_copy(void *unused)
{
	struct shmbuf_channel *channel = connect_here();
	struct shmbuf_tensor tensor = receive(channel), own;

	(void)unused;
	assert_true(tensor.flags & SHMBUF_READ_ONLY);
	assert_ok(shmbuf_tensor_writable(&own, &tensor, NULL));
	write_ramp(&own, 9, NULL);
	assert_true(holds_ramp(&own, 9, NULL));
	assert_true(holds_ramp(&tensor, 1, NULL));
	shmbuf_channel_close(channel);
}

static void a_broadcast_tensor_is_written_only_as_a_copy(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t peers[] = { start_peer(scribble_on_own_copy, 0),
			  start_peer(scribble_on_own_copy, 0) };
	struct shmbuf_tensor tensor = ramp_on(GPU0, COUNT, 1);

	assert_ok(shmbuf_channel_wait_peers(channel, 2, PATIENCE));
	assert_ok(send_tensor(channel, &tensor, NULL));
	child_join(peers[0]);
	child_join(peers[1]);
}

static void send_own_share(void *device)
{
	struct shmbuf_channel *channel = connect_here();
	struct shmbuf_tensor tensor = ramp_on(*(int *)device, COUNT, 2.0F * *(int *)device);

	assert_ok(send_tensor(channel, &tensor, NULL));
	shmbuf_channel_close(channel);
}

static void tensors_of_producers_on_the_host_and_every_gpu_are_averaged(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	int gpus = this_machine->gpus;
	struct shmbuf_accumulate_options mean = { .op = SHMBUF_MEAN };
	struct shmbuf_tensor inputs[9];

	for (int device = SHMBUF_CPU; device <= gpus; device++)
		child_join(start_peer(send_own_share, device));
	for (int i = 0; i <= gpus; i++)
		inputs[i] = receive(channel);

	struct shmbuf_tensor out = ramp_on(GPU0, COUNT, 0);

	assert_ok(shmbuf_accumulate(&out, inputs, gpus + 1, &mean));
	for (int i = 0; i <= gpus; i++)
		shmbuf_tensor_release(&inputs[i]);
	shmbuf_channel_close(channel);
	assert_true(holds_ramp(&out, gpus, NULL));
}

#define AVERAGED(...)                                                                              \
	ON_MACHINE(tensors_of_producers_on_the_host_and_every_gpu_are_averaged, __VA_ARGS__)

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(a_tensor_crosses_by_reference_and_outlives_its_killed_producer,
			   .gpus = 1),
		ON_MACHINE(devices_are_matched_by_uuid, .gpus = 2),
		ON_MACHINE(a_gpu_that_the_receiver_cannot_see_is_named, .gpus = 2),
		ON_MACHINE(a_receiver_without_any_gpu_is_told_which_it_needs, .gpus = 1),
		ON_MACHINE(containers_need_only_share_a_socket_path, .gpus = 1),
		ON_MACHINE(foreign_memory_is_sent_with_one_copy_on_its_stream, .gpus = 1),
		ON_MACHINE(a_message_shows_only_once_filled_and_keeps_its_place, .gpus = 1),
		ON_MACHINE(a_message_whose_producer_died_filling_it_is_never_seen, .gpus = 1),
		ON_MACHINE(a_sticky_error_reaches_the_receiver, .gpus = 1, .simulated = true),
		ON_MACHINE(a_dropped_tensor_is_not_refilled_under_the_default_stream, .gpus = 1),
		ON_MACHINE(a_dropped_tensor_is_not_refilled_under_a_side_stream, .gpus = 1),
		ON_MACHINE(a_dropped_host_tensor_is_not_refilled_under_an_upload, .gpus = 1),
		ON_MACHINE(without_the_fence_the_producer_wins_the_race, .gpus = 1),
		ON_MACHINE(a_warm_handoff_allocates_maps_and_registers_nothing, .gpus = 1,
			   .simulated = true),
		ON_MACHINE(a_message_from_an_idle_stream_does_not_wait_for_the_gpu, .gpus = 1,
			   .simulated = true),
		ON_MACHINE(a_broadcast_tensor_is_written_only_as_a_copy, .gpus = 1),
		AVERAGED(.gpus = 1),
		AVERAGED(.gpus = 2),
		AVERAGED(.gpus = 2, .peers = "lying"),
		AVERAGED(.gpus = 4, .peers = "absent"),
		AVERAGED(.gpus = 8, .peers = "partial"),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
