/* A host buffer and its copies on GPUs: what is copied, and what waits for what. */
#include "tests/cuda/fixtures.h"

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
		ON_MACHINE(a_mirror_outlives_its_stream, .gpus = 1),
		ON_MACHINE(any_order_of_acquires_sees_the_last_write, .gpus = 2),
		ON_MACHINE(any_order_of_acquires_sees_the_last_write, .gpus = 2, .peers = "absent"),
		ON_MACHINE(what_cannot_be_mirrored_is_refused, .gpus = 1),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
