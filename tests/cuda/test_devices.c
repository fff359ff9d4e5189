/* Starting the driver, devices, pools, pinning, streams and the release fence, in one process. */
#include "tests/cuda/fixtures.h"

#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>

static void host_memory_never_starts_cuda(void)
{
	struct shmbuf_tensor tensor = ramp_on(SHMBUF_CPU, 1000, 1), view;

	assert_false(shmbuf_tensor_is_pinned(&tensor));
	assert_ok(shmbuf_tensor_acquire(&view, &tensor, SHMBUF_CPU, SHMBUF_ACCESS_READ, NULL));
	shmbuf_tensor_release(&view);
	shmbuf_tensor_release(&tensor);
	shmbuf_pool_trim(NULL);
	assert_false(shmbuf_cuda_is_started());
	assert_int_equal(count_mappings("libcuda"), 0);
}

static void a_missing_gpu_is_named(void)
{
	struct shmbuf_pool *pool;

	assert_fails(shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = SHMBUF_CUDA(70) },
					 &pool),
		     ENODEV, "there is no cuda:70");
	assert_fails(shmbuf_cuda_stream_synchronize(SHMBUF_CPU, NULL), EINVAL, "needs a GPU");
}

static void hidden_gpus_are_no_gpu(void)
{
	setenv("CUDA_VISIBLE_DEVICES", "", 1);
	assert_fails(shmbuf_cuda_device_count(), ENODEV, "no GPU");
}

static void a_driver_before_12_is_refused(void)
{
	setenv("CUSIM_DRIVER_VERSION", "11080", 1);
	assert_fails(shmbuf_cuda_device_count(), ENODEV, "for CUDA 11.8");
}

static void devices_have_distinct_uuids(void)
{
	struct shmbuf_cuda_device_info first, second;

	assert_ok(shmbuf_cuda_describe_device(GPU0, &first));
	assert_ok(shmbuf_cuda_describe_device(GPU1, &second));
	assert_int_equal(strlen(first.uuid), 40);
	assert_string_not_equal(first.uuid, second.uuid);
	assert_true(first.memory > 0 && first.multiprocessors > 0 && first.shareable);
}

static void try_gpu_in_child(void *tensor)
{
	assert_fails(shmbuf_cuda_device_count(), ENODEV, "forked");
	assert_int_equal(count_mappings("cusim-vram"), 0);
	shmbuf_tensor_release(tensor);
}

static void a_forked_child_is_told_why_it_has_no_gpu(void)
{
	struct shmbuf_tensor tensor = ramp_on(GPU0, 1000, 1);

	child_join(child_start(try_gpu_in_child, &tensor));
	assert_true(holds_ramp(&tensor, 1, NULL));
}

static void zeros_are_zero_in_recycled_memory(void)
{
	struct shmbuf_tensor tensor = ramp_on(GPU0, 1000, 1);
	static const float zeros[1000];

	shmbuf_tensor_release(&tensor);
	shmbuf_pool_trim(pool_on(GPU0));
	assert_ok(
		shmbuf_tensor_zeros(&tensor, pool_on(GPU0), SHMBUF_FLOAT32, 1, &(int64_t){ 1000 }));
	assert_memory_equal(bytes_of(&tensor, new_stream(GPU0)), zeros, sizeof(zeros));
}

static void a_full_gpu_is_an_error_with_the_sizes(void)
{
	struct shmbuf_pool_options options = { .device = GPU0, .budget = GIB };
	struct shmbuf_buffer *buffer;
	struct shmbuf_pool *pool;

	setenv("CUSIM_MEMORY_MIB", "16", 1);
	assert_ok(shmbuf_pool_create(&options, &pool));
	assert_fails(shmbuf_pool_alloc(pool, 32 * MIB, &buffer), ENOMEM, "cuda:0 has only 16");
	assert_ok(shmbuf_pool_alloc(pool, 8 * MIB, &buffer));
}

static void a_segment_is_pinned_once_and_on_demand(void)
{
	struct shmbuf_tensor first = ramp_on(SHMBUF_CPU, 1000, 1), foreign;
	struct shmbuf_tensor second = ramp_on(SHMBUF_CPU, 1000, 2);

	assert_false(shmbuf_tensor_is_pinned(&second));
	struct shmbuf_tensor on_gpu = copy_on(GPU0, &first);

	assert_true(shmbuf_tensor_is_pinned(&second));
	assert_ok(shmbuf_tensor_pin(&second, SHMBUF_CPU));
	assert_ok(shmbuf_tensor_copy(&on_gpu, &second, NULL));
	assert_true(holds_ramp(&on_gpu, 2, NULL));
	if (is_simulated())
		assert_int_equal(CUSIM(calls)("cuMemHostRegister"), 1);
	assert_ok(shmbuf_tensor_wrap(&foreign, &(float){ 0 }, SHMBUF_FLOAT32, 0, NULL));
	assert_fails(shmbuf_tensor_pin(&foreign, GPU0), EINVAL, "from a pool or a peer");
}

static void read_ramp_in_child(void *tensor)
{
	assert_true(((float *)((struct shmbuf_tensor *)tensor)->data)[999] == 1000);
}

static void a_forked_child_can_read_a_pinned_tensor(void)
{
	struct shmbuf_tensor tensor = ramp_on(SHMBUF_CPU, 1000, 1);

	assert_ok(shmbuf_tensor_pin(&tensor, GPU0));
	child_join(child_start(read_ramp_in_child, &tensor));
}

static void a_pool_near_a_gpu_is_pinned_from_the_start(void)
{
	struct shmbuf_pool_options options = { .placement = SHMBUF_PLACE_GPU, .pinned = true };
	struct shmbuf_tensor tensor;
	struct shmbuf_pool *pool;

	assert_ok(shmbuf_pool_create(&options, &pool));
	assert_ok(shmbuf_tensor_alloc(&tensor, pool, SHMBUF_UINT8, 0, NULL));
	assert_true(shmbuf_tensor_is_pinned(&tensor));
}

static void a_writable_source_may_change_once_the_upload_returns(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, 1000, 1), target = ramp_on(GPU0, 1000, 0);
	shmbuf_stream stream = new_stream(GPU0);

	stream_delay(GPU0, stream);
	assert_ok(shmbuf_tensor_copy(&target, &host, stream));
	write_ramp(&host, 2, NULL);
	assert_true(holds_ramp(&target, 1, stream));
}

/* More slots' worth than are in flight at a time, and a part of one. */
static void ordinary_memory_goes_up_and_down_through_pinned_slots(void)
{
	struct shmbuf_tensor tensor = ramp_on(GPU0, 4 * MIB + 1001, 1), spaced;
	shmbuf_stream stream = new_stream(GPU0);
	static float values[2000];

	stream_delay(GPU0, stream);
	write_ramp(&tensor, 2, stream);
	assert_true(holds_ramp(&tensor, 2, stream));
	tensor.shape[0] = 1000;
	assert_ok(shmbuf_tensor_wrap(&spaced, values, SHMBUF_FLOAT32, 1, tensor.shape));
	spaced.strides[0] = 2;
	assert_ok(shmbuf_tensor_copy(&spaced, &tensor, stream));
	assert_true(holds_ramp(&spaced, 2, NULL));
	if (is_simulated())
		assert_int_equal(CUSIM(pageable_bytes)(), 0);
}

static void released_memory_waits_for_queued_work(int device)
{
	struct shmbuf_tensor source = ramp_on(device, MIB / 2, 1),
			     target = ramp_on(GPU0, MIB / 2, 0);
	shmbuf_stream stream = new_stream(GPU0);

	source.flags |= SHMBUF_READ_ONLY;
	assert_ok(shmbuf_tensor_copy(&target, &source, stream));
	stream_delay(GPU0, stream);
	assert_ok(shmbuf_tensor_copy(&target, &source, stream));
	shmbuf_tensor_release(&source);
	source = ramp_on(device, MIB / 2, 2);
	assert_true(holds_ramp(&target, 1, stream));
}

static void released_device_memory_waits_for_a_side_stream(void)
{
	released_memory_waits_for_queued_work(GPU0);
}

static void released_pinned_memory_waits_for_a_side_stream(void)
{
	released_memory_waits_for_queued_work(SHMBUF_CPU);
}

/* It has no event for a whole context, and reads no fatbin of a later toolkit. */
static void a_driver_for_cuda_12_0_does_the_same(void)
{
	setenv("CUSIM_DRIVER_VERSION", "12000", 1);
	released_memory_waits_for_queued_work(GPU0);
	assert_true(CUSIM(calls)("cuCtxSynchronize") > 0);
	assert_int_equal(shmbuf_cuda_peer_access(GPU0, GPU1), SHMBUF_PEER_DIRECT);
}

static void a_device_pool_stays_flat(void)
{
	struct shmbuf_pool_stats stats;

	for (int i = 0; i < 2000; i++) {
		struct shmbuf_buffer *buffer;

		assert_ok(shmbuf_pool_alloc(pool_on(GPU0), 1 + random_below(MIB), &buffer));
		shmbuf_buffer_unref(buffer);
	}
	assert_ok(shmbuf_pool_get_stats(pool_on(GPU0), &stats));
	assert_in_range(stats.size, 1, 300 * MIB);
	shmbuf_pool_trim(pool_on(GPU0));
	assert_ok(shmbuf_pool_get_stats(pool_on(GPU0), &stats));
	assert_int_equal(stats.size, 0);
}

static void an_event_times_out_and_then_passes(void)
{
	shmbuf_stream stream = new_stream(GPU0);
	struct shmbuf_cuda_event *event;
	struct gate gate;

	gate_close(&gate, GPU0, stream);
	assert_ok(shmbuf_cuda_event_record(GPU0, stream, &event));
	assert_fails(shmbuf_cuda_event_wait(event, 0), ETIMEDOUT, "cuda:0");
	assert_fails(shmbuf_cuda_event_wait(event, 0.005), ETIMEDOUT, "cuda:0");
	gate_open(&gate);
	assert_ok(shmbuf_cuda_event_wait(event, PATIENCE));
	shmbuf_cuda_event_release(event);
}

/* Without the wait the reader sees the old values, which shows that a lost one would be caught. */
static void a_stream_sees_anothers_work_only_after_waiting(void)
{
	struct shmbuf_tensor tensor = ramp_on(GPU0, 1000, 1), newer = ramp_on(GPU0, 1000, 2);
	shmbuf_stream writer = new_stream(GPU0);
	shmbuf_stream readers[] = { new_stream(GPU0), NULL, SHMBUF_STREAM_PER_THREAD };
	struct gate gate;

	gate_close(&gate, GPU0, writer);
	assert_ok(shmbuf_tensor_copy(&tensor, &newer, writer));
	assert_true(holds_ramp(&tensor, 1, readers[0]));
	gate_open(&gate);
	for (size_t i = 0; i < ARRAY_SIZE(readers); i++) {
		stream_delay(GPU0, writer);
		write_ramp(&tensor, 3 + i, writer);
		assert_ok(shmbuf_cuda_stream_wait(GPU0, readers[i], GPU0, writer));
		assert_true(holds_ramp(&tensor, 3 + i, readers[i]));
	}
}

static void a_sticky_error_is_repeated_and_memory_still_comes_back(void)
{
	struct shmbuf_tensor tensor = ramp_on(GPU0, 1000, 1), other = ramp_on(GPU0, 1000, 2);

	CUSIM(break)(700);
	assert_fails(shmbuf_cuda_stream_synchronize(GPU0, NULL), EIO, "ILLEGAL_ADDRESS");
	assert_fails(shmbuf_tensor_copy(&tensor, &other, NULL), EIO, "until it restarts");
	shmbuf_tensor_release(&tensor);
	shmbuf_tensor_release(&other);
	shmbuf_pool_trim(pool_on(GPU0));
	assert_int_equal(CUSIM(live_objects)(), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(host_memory_never_starts_cuda, .gpus = 1),
		ON_MACHINE(a_missing_gpu_is_named, .gpus = 1),
		ON_MACHINE(hidden_gpus_are_no_gpu, .gpus = 1),
		ON_MACHINE(a_driver_before_12_is_refused, .gpus = 1, .simulated = true),
		ON_MACHINE(devices_have_distinct_uuids, .gpus = 2),
		ON_MACHINE(a_forked_child_is_told_why_it_has_no_gpu, .gpus = 1),
		ON_MACHINE(zeros_are_zero_in_recycled_memory, .gpus = 1),
		ON_MACHINE(a_full_gpu_is_an_error_with_the_sizes, .gpus = 1, .simulated = true),
		ON_MACHINE(a_segment_is_pinned_once_and_on_demand, .gpus = 1),
		ON_MACHINE(a_forked_child_can_read_a_pinned_tensor, .gpus = 1),
		ON_MACHINE(a_pool_near_a_gpu_is_pinned_from_the_start, .gpus = 1),
		ON_MACHINE(a_writable_source_may_change_once_the_upload_returns, .gpus = 1),
		ON_MACHINE(ordinary_memory_goes_up_and_down_through_pinned_slots, .gpus = 1),
		ON_MACHINE(released_device_memory_waits_for_a_side_stream, .gpus = 1),
		ON_MACHINE(released_pinned_memory_waits_for_a_side_stream, .gpus = 1),
		ON_MACHINE(a_driver_for_cuda_12_0_does_the_same, .gpus = 2, .simulated = true),
		ON_MACHINE(a_device_pool_stays_flat, .gpus = 1),
		ON_MACHINE(an_event_times_out_and_then_passes, .gpus = 1),
		ON_MACHINE(a_stream_sees_anothers_work_only_after_waiting, .gpus = 1),
		ON_MACHINE(a_sticky_error_is_repeated_and_memory_still_comes_back, .gpus = 1,
			   .simulated = true),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
