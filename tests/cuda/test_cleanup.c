/*
 * Giving GPU and pinned memory back: it needs no call, spoils no capture, and holds up no call
 * behind foreign work, such as a pending NCCL receive. A stream behind a gate stands for that.
 */
#include "tests/cuda/fixtures.h"

#include "cudadrv/driver.h"
#include "shmbuf/base/util.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

#define COUNT 1000

static struct gate gate;

static void hold_foreign_stream(void)
{
	gate_close(&gate, GPU0, new_stream(GPU0));
}

static struct shmbuf_pool *new_pool(struct shmbuf_pool_options options)
{
	struct shmbuf_pool *pool;

	assert_ok(shmbuf_pool_create(&options, &pool));
	return pool;
}

static void alloc_and_release(struct shmbuf_pool *pool, uint64_t size)
{
	struct shmbuf_buffer *buffer;

	assert_ok(shmbuf_pool_alloc(pool, size, &buffer));
	shmbuf_buffer_unref(buffer);
}

static struct shmbuf_pool_stats stats_of(struct shmbuf_pool *pool)
{
	struct shmbuf_pool_stats stats;

	assert_ok(shmbuf_pool_get_stats(pool, &stats));
	return stats;
}

/* Stands for the program's last call, which records the release fence. */
static void make_a_call(void)
{
	shmbuf_channel_close(listen_here(SHMBUF_BROADCAST));
}

static void a_pool_grows_instead_of_waiting_for_foreign_work(void)
{
	struct shmbuf_pool *pool = pool_on(GPU0);

	hold_foreign_stream();
	for (int i = 0; i < 5; i++)
		alloc_and_release(pool, 100 * MIB);
	assert_true(stats_of(pool).size >= 500 * MIB);
	gate_open(&gate);
	shmbuf_pool_trim(pool);
	assert_int_equal(stats_of(pool).size, 0);
}

static void it_does_so_on_a_driver_for_cuda_12_0(void)
{
	setenv("CUSIM_DRIVER_VERSION", "12000", 1);
	a_pool_grows_instead_of_waiting_for_foreign_work();
}

static void *trim(void *pool)
{
	shmbuf_pool_trim(pool);
	return NULL;
}

static void a_full_pool_and_a_trim_give_up_on_foreign_work(void)
{
	struct shmbuf_pool *pool =
		new_pool((struct shmbuf_pool_options){ .device = GPU0, .budget = 4 * MIB });
	struct shmbuf_buffer *buffer;
	pthread_t thread;

	hold_foreign_stream();
	alloc_and_release(pool, 4 * MIB);
	assert_fails(shmbuf_pool_alloc(pool, 6 * MIB, &buffer), ENOMEM, "budget");
	assert_int_equal(pthread_create(&thread, NULL, trim, pool), 0);
	assert_fails(shmbuf_pool_alloc(pool, 4 * MIB, &buffer), ENOMEM, "queued GPU work");
	pthread_join(thread, NULL);
	gate_open(&gate);
	assert_ok(shmbuf_pool_alloc(pool, 4 * MIB, &buffer));
}

static void *open_gate_soon(void *unused)
{
	usleep(20000);
	gate_open(&gate);
	return unused;
}

/* If each of the first sends waited as an allocation does, the gate would open by itself. */
static void a_send_at_the_budget_waits_for_fenced_memory_within_its_timeout(void)
{
	setenv("SHMBUF_BUDGET", "2M", 1);

	struct shmbuf_channel *listener = listen_here(SHMBUF_BROADCAST), *sender = connect_here();
	struct shmbuf_entry entry = { "x" };
	struct shmbuf_message message = { &entry, 1 };
	struct shmbuf_tensor received;
	pthread_t thread;

	assert_ok(shmbuf_tensor_alloc(
		&entry.tensor,
		new_pool((struct shmbuf_pool_options){ .device = GPU0, .budget = 2 * MIB }),
		SHMBUF_FLOAT32, 1, &(int64_t){ COUNT }));
	write_ramp(&entry.tensor, 1, NULL);
	entry.tensor.buffer = NULL; /* so that a send copies it */
	hold_foreign_stream();
	alloc_and_release(pool_on(GPU0), 2 * MIB);
	for (int i = 0; i < 3; i++)
		assert_fails(shmbuf_channel_send(sender, &message, NULL, 0.01), ETIMEDOUT,
			     "queued GPU work");
	assert_int_equal(pthread_create(&thread, NULL, open_gate_soon, NULL), 0);
	assert_ok(shmbuf_channel_send(sender, &message, NULL, PATIENCE));
	pthread_join(thread, NULL);
	assert_ok(receive_tensor(listener, &received, PATIENCE));
	assert_true(holds_ramp(&received, 1, NULL));
}

static void sizes_may_change_under_a_tight_budget(void)
{
	struct shmbuf_pool *pool =
		new_pool((struct shmbuf_pool_options){ .device = GPU0, .budget = 8 * MIB });

	for (int round = 0; round < 40; round++)
		alloc_and_release(pool, round % 2 ? 8 * MIB : 100);
}

static void a_close_waits_for_its_own_streams_only(void)
{
	struct shmbuf_channel *listener = listen_here(SHMBUF_BROADCAST), *sender = connect_here();
	struct shmbuf_tensor tensors[] = { ramp_on(GPU0, COUNT, 0), ramp_on(GPU0, COUNT, 0) };
	shmbuf_stream streams[] = { new_stream(GPU0), new_stream(GPU0) };

	hold_foreign_stream();
	stream_delay(GPU0, streams[0]);
	for (int i = 0; i < 2; i++) {
		stream_delay(GPU0, streams[i]);
		write_ramp(&tensors[i], 1 + i, streams[i]);
		assert_ok(send_tensor(sender, &tensors[i], streams[i]));
		shmbuf_cuda_stream_destroy(GPU0, streams[i]);
	}
	shmbuf_channel_close(sender);
	for (int i = 0; i < 2; i++) {
		assert_ok(receive_tensor(listener, &tensors[i], PATIENCE));
		assert_true(holds_ramp(&tensors[i], 1 + i, NULL));
	}
	shmbuf_channel_close(listener);
	gate_open(&gate);
}

/* Their segments are dropped, as the pools cache nothing. */
static void release_gpu_and_pinned_memory(void)
{
	struct shmbuf_buffer *buffers[2];

	for (int device = SHMBUF_CPU; device <= GPU0; device++) {
		struct shmbuf_pool_options options = { .device = device,
						       .pinned = device == SHMBUF_CPU,
						       .cache_limit = 1 };

		assert_ok(shmbuf_pool_alloc(new_pool(options), MIB, &buffers[device]));
	}
	shmbuf_buffer_unref(buffers[0]);
	shmbuf_buffer_unref(buffers[1]);
}

static bool nothing_is_mapped(void)
{
	return !count_mappings("cusim-vram") && !count_mappings("shmbuf-segment");
}

static void no_call_waits_while_a_segment_is_unmapped(void)
{
	struct gate own;

	release_gpu_and_pinned_memory();
	gate_close(&own, GPU0, NULL);
	make_a_call();
	hold_foreign_stream();
	gate_open(&own);
	assert_ok(shmbuf_cuda_stream_synchronize(GPU0, NULL));
	make_a_call();
	assert_eventually(CUSIM(calls)("cuMemUnmap") || CUSIM(calls)("cuMemHostUnregister"));
	make_a_call();
	gate_open(&gate);
	assert_eventually(nothing_is_mapped());
}

static void begin_capture(shmbuf_stream stream)
{
	PFN_cuStreamBeginCapture_v10010 begin = driver_symbol("cuStreamBeginCapture_v2");

	assert_ok(device_enter(GPU0, NULL));
	assert_int_equal(begin(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
}

static CUresult end_capture(shmbuf_stream stream)
{
	PFN_cuStreamEndCapture_v10000 end = driver_symbol("cuStreamEndCapture");

	return end(stream, &(CUgraph){ NULL });
}

static void segments_go_without_a_call_and_spoil_no_capture(void)
{
	shmbuf_stream stream = new_stream(GPU0);
	struct shmbuf_tensor late = ramp_on(GPU0, COUNT, 1);

	release_gpu_and_pinned_memory();
	hold_foreign_stream();
	make_a_call();
	begin_capture(stream);

	/* No fence can be recorded for this one now. */
	shmbuf_tensor_release(&late);
	gate_open(&gate);
	assert_eventually(!count_mappings("shmbuf-segment") && count_mappings("cusim-vram") <= 1);
	assert_int_equal(end_capture(stream), CUDA_SUCCESS);
}

static void the_simulator_invalidates_a_capture(void)
{
	shmbuf_stream stream = new_stream(GPU0);
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

	begin_capture(stream);
	assert_int_not_equal(cu.MemAddressReserve(&(CUdeviceptr){ 0 }, 2 * MIB, 0, 0, 0), 0);
	assert_int_equal(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
	assert_int_equal(cu.ThreadExchangeStreamCaptureMode(&mode), CUDA_SUCCESS);
	begin_capture(stream);
	assert_int_not_equal(cu.CtxSynchronize(), 0);
	assert_int_equal(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

static void idle_segments_go_without_a_call(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1), on_gpu = copy_on(GPU0, &host);

	assert_true(shmbuf_tensor_is_pinned(&host));
	shmbuf_tensor_release(&host);
	shmbuf_tensor_release(&on_gpu);
	make_a_call();
	assert_false(nothing_is_mapped());
	assert_eventually(nothing_is_mapped());
}

static void receive_one_and_stop(void *unused)
{
	struct shmbuf_channel *channel = connect_here();
	struct shmbuf_tensor tensor;

	(void)unused;
	assert_ok(receive_tensor(channel, &tensor, PATIENCE));
	shmbuf_tensor_release(&tensor);
	shmbuf_pool_trim(NULL);
	raise(SIGSTOP);
	pause();
}

static void a_segment_that_a_stopped_peer_keeps_counts_until_it_runs(void)
{
	struct shmbuf_channel *channel = listen_here(SHMBUF_BROADCAST);
	pid_t peer = child_start(receive_one_and_stop, NULL);
	struct shmbuf_tensor tensor = ramp_on(GPU0, COUNT, 1);

	assert_ok(send_tensor(channel, &tensor, NULL));
	assert_int_equal(waitpid(peer, NULL, WUNTRACED), peer);
	shmbuf_pool_trim(pool_on(GPU0));
	assert_int_equal(count_mappings("cusim-vram"), 0);
	assert_int_equal(stats_of(pool_on(GPU0)).retired, 2 * MIB);
	assert_int_equal(stats_of(pool_on(GPU0)).size, 2 * MIB);
	kill(peer, SIGCONT);
	assert_eventually(!stats_of(pool_on(GPU0)).size);
	child_kill(peer);
}

static void warm_calls_and_a_first_kernel_wait_for_no_foreign_work(void)
{
	struct shmbuf_channel *listener = listen_here(SHMBUF_BROADCAST), *sender = connect_here();
	struct shmbuf_tensor tensor, sum;

	setenv("CUSIM_MAPPING_WAITS", "1", 1);
	sum = ramp_on(GPU0, COUNT, 0);
	for (int round = 0; round < 4; round++) {
		if (round == 1)
			hold_foreign_stream();
		tensor = ramp_on(GPU0, COUNT, round);
		assert_ok(send_tensor(sender, &tensor, NULL));
		assert_ok(receive_tensor(listener, &tensor, PATIENCE));
		if (round)
			assert_ok(shmbuf_accumulate(&sum, &tensor, 1, NULL));
		assert_true(holds_ramp(&sum, round, NULL));
		shmbuf_tensor_release(&tensor);
	}
	gate_open(&gate);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(a_pool_grows_instead_of_waiting_for_foreign_work, .gpus = 1),
		ON_MACHINE(it_does_so_on_a_driver_for_cuda_12_0, .gpus = 1, .simulated = true),
		ON_MACHINE(a_full_pool_and_a_trim_give_up_on_foreign_work, .gpus = 1),
		ON_MACHINE(a_send_at_the_budget_waits_for_fenced_memory_within_its_timeout,
			   .gpus = 1),
		ON_MACHINE(sizes_may_change_under_a_tight_budget, .gpus = 1),
		ON_MACHINE(a_close_waits_for_its_own_streams_only, .gpus = 1),
		ON_MACHINE(no_call_waits_while_a_segment_is_unmapped, .gpus = 1, .simulated = true),
		ON_MACHINE(segments_go_without_a_call_and_spoil_no_capture, .gpus = 1),
		ON_MACHINE(the_simulator_invalidates_a_capture, .gpus = 1, .simulated = true),
		ON_MACHINE(idle_segments_go_without_a_call, .gpus = 1, .simulated = true),
		ON_MACHINE(a_segment_that_a_stopped_peer_keeps_counts_until_it_runs, .gpus = 1),
		ON_MACHINE(warm_calls_and_a_first_kernel_wait_for_no_foreign_work, .gpus = 1),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
