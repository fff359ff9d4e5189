/* A host buffer and its copies on GPUs: what is copied, and what waits for what. */
#include "tests/cuda/fixtures.h"

#include "cudadrv/driver.h"

#include <stdlib.h>

#define COUNT 1000
#define SIZE (COUNT * sizeof(float))

/* Acquire, and check how many times the buffer went up and came down for it. */
static struct shmbuf_tensor acquire(const struct shmbuf_tensor *tensor, int device,
				    enum shmbuf_access access, shmbuf_stream stream, int up,
				    int down)
{
	struct shmbuf_copy_counters before = shmbuf_get_copy_counters();
	struct shmbuf_tensor view;

	assert_ok(shmbuf_tensor_acquire(&view, tensor, device, access, stream));
	assert_int_equal(view.device, device);
	assert_int_equal(shmbuf_get_copy_counters().host_to_device - before.host_to_device,
			 up * SIZE);
	assert_int_equal(shmbuf_get_copy_counters().device_to_host - before.device_to_host,
			 down * SIZE);
	return view;
}

static void only_a_stale_side_is_copied(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1);
	struct shmbuf_tensor view = acquire(&host, GPU0, SHMBUF_ACCESS_READ, NULL, 1, 0);

	assert_true(holds_ramp(&view, 1, NULL));
	assert_fails(shmbuf_tensor_copy(&view, &host, NULL), EINVAL, "read-only");
	acquire(&host, GPU0, SHMBUF_ACCESS_READ, NULL, 0, 0);
	acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_READ, NULL, 0, 0);

	view = acquire(&host, GPU0, SHMBUF_ACCESS_READ_WRITE, NULL, 0, 0);
	write_ramp(&view, 2, NULL);
	view = acquire(&view, SHMBUF_CPU, SHMBUF_ACCESS_READ, NULL, 0, 1);
	assert_ptr_equal(view.data, host.data);
	assert_true(holds_ramp(&host, 2, NULL));
	acquire(&host, GPU0, SHMBUF_ACCESS_READ, NULL, 0, 0);

	acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_READ_WRITE, NULL, 0, 0);
	write_ramp(&host, 3, NULL);
	view = acquire(&host, GPU0, SHMBUF_ACCESS_READ, NULL, 1, 0);
	assert_true(holds_ramp(&view, 3, NULL));
}

static void overwriting_all_copies_nothing_but_a_part_keeps_the_rest(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1), half = host;

	acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, NULL, 0, 0);
	acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_WRITE, NULL, 0, 0);
	half.shape[0] = COUNT / 2;
	half.data = (float *)half.data + COUNT / 2;
	half = acquire(&half, GPU0, SHMBUF_ACCESS_WRITE, NULL, 1, 0);
	write_ramp(&half, 7, NULL);
	acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_READ, NULL, 0, 1);
	assert_true(((float *)host.data)[1] == 2 && ((float *)host.data)[COUNT / 2 + 1] == 8);
}

static void acquiring_orders_the_streams(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1), copy = ramp_on(GPU0, COUNT, 0);
	shmbuf_stream first = new_stream(GPU0), second = new_stream(GPU0);
	struct shmbuf_tensor view = acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, first, 0, 0);

	stream_delay(GPU0, first);
	write_ramp(&view, 2, first);
	view = acquire(&host, GPU0, SHMBUF_ACCESS_READ, second, 0, 0);
	assert_true(holds_ramp(&view, 2, second));

	/* The host may not write while an upload is still to read it. */
	acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_READ_WRITE, NULL, 0, 1);
	stream_delay(GPU0, first);
	view = acquire(&host, GPU0, SHMBUF_ACCESS_READ, first, 1, 0);
	assert_ok(shmbuf_tensor_copy(&copy, &view, first));
	acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_WRITE, NULL, 0, 0);
	write_ramp(&host, 3, NULL);
	assert_true(holds_ramp(&copy, 2, first));
}

static void a_call_orders_the_streams_of_its_operands(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1), target = ramp_on(GPU0, COUNT, 0);
	shmbuf_stream writer = new_stream(GPU0), reader = new_stream(GPU0), own = new_stream(GPU0);
	struct shmbuf_tensor view = acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, writer, 0, 0);

	acquire(&target, GPU0, SHMBUF_ACCESS_WRITE, reader, 0, 0);
	stream_delay(GPU0, writer);
	write_ramp(&view, 2, writer);
	assert_ok(shmbuf_tensor_copy(&target, &view, own));
	assert_true(holds_ramp(&target, 2, reader));

	/* The host's handle is brought up to date too. */
	write_ramp(&view, 3, writer);
	assert_ok(shmbuf_tensor_copy(&target, &host, own));
	assert_true(holds_ramp(&target, 3, reader));
}

/* A host tensor whose ramp from 2 is only in its mirror, and not even there yet. */
static struct shmbuf_tensor written_on_a_gpu(struct shmbuf_tensor *view)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1);
	shmbuf_stream stream = new_stream(GPU0);

	*view = acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, stream, 0, 0);
	stream_delay(GPU0, stream);
	write_ramp(view, 2, stream);
	return host;
}

static void calls_on_the_host_see_a_write_on_a_gpu(void)
{
	struct shmbuf_tensor view, host = written_on_a_gpu(&view), out = { 0 };
	struct shmbuf_summary summary;

	assert_ok(shmbuf_tensor_clone(&out, &host, NULL, NULL));
	assert_true(holds_ramp(&out, 2, NULL));

	host = written_on_a_gpu(&view);
	assert_ok(shmbuf_op_run(
		&(struct shmbuf_op_call){ SHMBUF_OP_ADD, &out, { { &host }, SHMBUF_REAL(1) } }));
	assert_true(holds_ramp(&out, 3, NULL));

	host = written_on_a_gpu(&view);
	assert_ok(shmbuf_tensor_summarize(&summary, &host));
	assert_true(summary.min == 2);

	host = written_on_a_gpu(&view);
	assert_ok(shmbuf_cast(&out, &host, SHMBUF_FLOAT32, NULL, NULL));
	assert_true(holds_ramp(&out, 2, NULL));
}

static void a_send_and_a_save_carry_a_write_on_a_gpu(void)
{
	struct shmbuf_channel *receiver = listen_here(0), *sender = connect_here();
	struct shmbuf_tensor view, received;
	struct shmbuf_entry entry = { "x", written_on_a_gpu(&view) };
	struct shmbuf_message loaded;

	assert_ok(shmbuf_file_save(scratch_path("x.npy"), &(struct shmbuf_message){ &entry, 1 },
				   NULL));
	assert_ok(shmbuf_file_load(scratch_path("x.npy"), NULL, &loaded));
	assert_true(holds_ramp(&loaded.entries[0].tensor, 2, NULL));

	entry.tensor = written_on_a_gpu(&view);
	assert_ok(send_tensor(sender, &entry.tensor, NULL));
	assert_ok(receive_tensor(receiver, &received, PATIENCE));
	assert_true(holds_ramp(&received, 2, NULL));
}

static void a_call_that_writes_on_the_host_makes_the_mirror_stale(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1);
	struct shmbuf_op_call add_one = { SHMBUF_OP_ADD, &host, { { &host }, SHMBUF_REAL(1) } };
	struct shmbuf_batch *batch;

	/* Planned before there is a mirror. */
	assert_ok(shmbuf_batch_create(&batch));
	assert_ok(shmbuf_batch_add(batch, &add_one));

	struct shmbuf_tensor view = acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, NULL, 0, 0);

	write_ramp(&view, 5, NULL);
	assert_ok(shmbuf_batch_run(batch, NULL));
	view = acquire(&host, GPU0, SHMBUF_ACCESS_READ, NULL, 1, 0);
	assert_true(holds_ramp(&view, 6, NULL));
	assert_ok(shmbuf_op_run(&add_one));
	assert_true(holds_ramp(&view, 7, NULL));
	shmbuf_batch_destroy(batch);
}

/* As a program's own kernel does, this writes through the pointer, unseen by the mirror. */
static void a_read_on_the_host_does_not_end_a_write_on_a_gpu(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1), part;
	struct shmbuf_tensor view = acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, NULL, 0, 0),
			     raw = view;

	raw.buffer = NULL;
	write_ramp(&raw, 2, NULL);
	assert_ok(shmbuf_tensor_slice(&part, &host, 0, 0, 1, 1));
	assert_int_equal(shmbuf_get_copy_counters().device_to_host, 0);
	assert_true(holds_ramp(&host, 2, NULL));
	write_ramp(&raw, 3, NULL);
	acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_READ, NULL, 0, 1);
	assert_true(((float *)host.data)[0] == 3);
}

static void read_in_a_child(void *tensor)
{
	assert_fails(shmbuf_tensor_check(tensor), EBADF, "before forking");
}

static void a_forked_child_is_refused_stale_values(void)
{
	struct shmbuf_tensor view, host = written_on_a_gpu(&view);

	child_join(child_start(read_in_a_child, &host));
}

static void a_mirror_outlives_its_stream(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1);
	shmbuf_stream stream = new_stream(GPU0);
	struct shmbuf_tensor view = acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, stream, 0, 0);

	stream_delay(GPU0, stream);
	write_ramp(&view, 2, stream);
	shmbuf_cuda_stream_destroy(GPU0, stream);
	acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_READ, NULL, 0, 1);
	assert_true(holds_ramp(&host, 2, NULL));
}

/* As another library makes them. */
static shmbuf_stream new_foreign_stream(void)
{
	CUstream stream;

	assert_ok(device_enter(GPU0, NULL));
	assert_ok(CU(StreamCreate, &stream, CU_STREAM_NON_BLOCKING));
	return stream;
}

static void a_stream_may_be_destroyed_by_its_owner(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1), view;

	/* The next use is the host's, the default stream's, and a new stream's with its handle. */
	for (int round = 0; round < 3; round++) {
		shmbuf_stream stream = new_foreign_stream();
		int device = round ? GPU0 : SHMBUF_CPU;

		view = acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, stream, 0, 0);
		stream_delay(GPU0, stream);
		write_ramp(&view, 2 + round, stream);
		assert_ok(CU(StreamDestroy, stream));
		stream = round == 2 ? new_foreign_stream() : NULL;
		view = acquire(&host, device, SHMBUF_ACCESS_READ, stream, 0, !round);
		assert_true(holds_ramp(&view, 2 + round, stream));
	}
}

static void so_it_may_on_a_driver_for_cuda_12_0(void)
{
	setenv("CUSIM_DRIVER_VERSION", "12000", 1);
	a_stream_may_be_destroyed_by_its_owner();
}

static void a_stream_that_is_ours_or_given_again_is_waited_for_alone(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 1);
	shmbuf_stream streams[] = { new_stream(GPU0), new_foreign_stream() };
	struct gate gate;

	acquire(&host, GPU0, SHMBUF_ACCESS_READ, NULL, 1, 0);
	gate_close(&gate, GPU0, new_stream(GPU0));
	for (int i = 0; i < 2; i++) {
		struct shmbuf_tensor view =
			acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, streams[i], 0, 0);

		stream_delay(GPU0, streams[i]);
		write_ramp(&view, 2 + i, streams[i]);
		acquire(&host, SHMBUF_CPU, SHMBUF_ACCESS_READ, i ? streams[i] : NULL, 0, 1);
		assert_true(holds_ramp(&host, 2 + i, NULL));
	}
	gate_open(&gate);
}

static void a_copy_between_mirrors_waits_for_the_writers_stream(void)
{
	struct shmbuf_tensor view, host = written_on_a_gpu(&view);
	shmbuf_stream stream = new_stream(GPU0);

	acquire(&host, GPU1, SHMBUF_ACCESS_READ, NULL, 0, 0);
	view = acquire(&host, GPU0, SHMBUF_ACCESS_WRITE, stream, 0, 0);
	stream_delay(GPU0, stream);
	write_ramp(&view, 3, stream);
	view = acquire(&host, GPU1, SHMBUF_ACCESS_READ, NULL, 0, 0);
	assert_true(holds_ramp(&view, 3, NULL));
}

static void any_order_of_acquires_sees_the_last_write(void)
{
	struct shmbuf_tensor host = ramp_on(SHMBUF_CPU, COUNT, 0), view;
	shmbuf_stream streams[3][2] = { { 0 },
					{ NULL, new_stream(GPU0) },
					{ NULL, new_stream(GPU1) } };
	struct shmbuf_pool_stats stats;
	float last = 0;

	for (int step = 0; step < 300; step++) {
		int device = (int)random_below(3);
		shmbuf_stream stream = streams[device][random_below(2)];
		enum shmbuf_access access = 1 + random_below(3);

		assert_ok(shmbuf_tensor_acquire(&view, &host, device, access, stream));
		if (access & SHMBUF_ACCESS_READ)
			assert_true(holds_ramp(&view, last, stream));
		if (access & SHMBUF_ACCESS_WRITE)
			write_ramp(&view, ++last, stream);
		shmbuf_tensor_release(&view);
	}
	shmbuf_tensor_release(&host);
	trim_all_pools();
	assert_ok(shmbuf_pool_get_stats(pool_on(GPU1), &stats));
	assert_int_equal(stats.size, 0);
}

static void what_cannot_be_mirrored_is_refused(void)
{
	struct shmbuf_tensor on_gpu = ramp_on(GPU0, COUNT, 1), host = ramp_on(SHMBUF_CPU, COUNT, 1);
	struct shmbuf_tensor view;

	assert_fails(shmbuf_tensor_acquire(&view, &on_gpu, SHMBUF_CPU, SHMBUF_ACCESS_READ, NULL),
		     EINVAL, "has no mirrors");
	assert_fails(shmbuf_tensor_acquire(&view, &host, SHMBUF_CUDA(70), SHMBUF_ACCESS_READ, NULL),
		     ENODEV, "cuda:70");
	host.flags = SHMBUF_READ_ONLY;
	assert_fails(shmbuf_tensor_acquire(&view, &host, GPU0, SHMBUF_ACCESS_WRITE, NULL), EINVAL,
		     "read-only");
	host.buffer = NULL;
	assert_fails(shmbuf_tensor_acquire(&view, &host, GPU0, SHMBUF_ACCESS_READ, NULL), EINVAL,
		     "needs a buffer");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(only_a_stale_side_is_copied, .gpus = 1),
		ON_MACHINE(overwriting_all_copies_nothing_but_a_part_keeps_the_rest, .gpus = 1),
		ON_MACHINE(acquiring_orders_the_streams, .gpus = 1),
		ON_MACHINE(a_call_orders_the_streams_of_its_operands, .gpus = 1),
		ON_MACHINE(calls_on_the_host_see_a_write_on_a_gpu, .gpus = 1),
		ON_MACHINE(a_send_and_a_save_carry_a_write_on_a_gpu, .gpus = 1),
		ON_MACHINE(a_call_that_writes_on_the_host_makes_the_mirror_stale, .gpus = 1),
		ON_MACHINE(a_read_on_the_host_does_not_end_a_write_on_a_gpu, .gpus = 1),
		ON_MACHINE(a_forked_child_is_refused_stale_values, .gpus = 1),
		ON_MACHINE(a_mirror_outlives_its_stream, .gpus = 1),
		ON_MACHINE(a_stream_may_be_destroyed_by_its_owner, .gpus = 1),
		ON_MACHINE(so_it_may_on_a_driver_for_cuda_12_0, .gpus = 1, .simulated = true),
		ON_MACHINE(a_stream_that_is_ours_or_given_again_is_waited_for_alone, .gpus = 1),
		ON_MACHINE(any_order_of_acquires_sees_the_last_write, .gpus = 2),
		ON_MACHINE(any_order_of_acquires_sees_the_last_write, .gpus = 2, .peers = "absent"),
		ON_MACHINE(a_copy_between_mirrors_waits_for_the_writers_stream, .gpus = 2,
			   .peers = "absent"),
		ON_MACHINE(what_cannot_be_mirrored_is_refused, .gpus = 1),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
