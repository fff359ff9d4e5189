/* GPU tensors in a queue. A test's peers are forked before it starts CUDA itself. */
#include "tests/cuda/fixtures.h"
#include "tests/queue/queue_support.h"
#include "tests/support/sandbox.h"

#include "ipc/queue/queue_private.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define COUNT 1000
#define SEGMENT_COUNT ((int64_t)MIB / 2) /* of float32 values that fill a segment */

static struct shmbuf_queue *queue;

static void open_queue(uint64_t budget)
{
	queue = new_queue((struct shmbuf_queue_options){ .budget = budget });
}

static int put_tensor(const struct shmbuf_tensor *tensor, shmbuf_stream stream, double timeout)
{
	struct shmbuf_entry entry = { "x", *tensor };

	return shmbuf_queue_put_with(queue, &(struct shmbuf_message){ &entry, 1 },
				     &(struct shmbuf_queue_put_options){ stream }, timeout);
}

static void put_ramp(int device, int64_t count, float seed)
{
	struct shmbuf_tensor tensor = ramp_on(device, count, seed);

	assert_ok(put_tensor(&tensor, NULL, PATIENCE));
	shmbuf_tensor_release(&tensor);
}

static struct shmbuf_tensor get_tensor(void)
{
	struct shmbuf_message message;
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_queue_get(queue, &message, PATIENCE));
	shmbuf_tensor_share(&tensor, &message.entries->tensor);
	shmbuf_message_release(&message);
	return tensor;
}

static void take_ramp(int device, float seed)
{
	struct shmbuf_tensor tensor = get_tensor();

	assert_int_equal(tensor.device, device);
	assert_true(holds_ramp(&tensor, seed, NULL));
	shmbuf_tensor_release(&tensor);
}

static pid_t run_until_stopped(void (*body)(void *), void *context)
{
	pid_t child = child_start(body, context);
	int status;

	assert_int_equal(waitpid(child, &status, WUNTRACED), child);
	assert_true(WIFSTOPPED(status));
	return child;
}

/* As a second or two would, and then the next call. */
static void let_upkeep_run(void)
{
	trim_all_pools();
	progress_remove(&queue->upkeep);
	queue_upkeep(queue, true);
	trim_all_pools();
}

static void assert_all_is_freed(void)
{
	let_upkeep_run();
	audit(queue);
	assert_int_equal(info_of(queue).gpu_memory, 0);
	assert_int_equal(count_mappings("cusim-vram"), 0);
	shmbuf_queue_close(queue);
}

static struct shmbuf_pool_stats pool_stats(void)
{
	struct shmbuf_pool_stats stats;

	assert_ok(shmbuf_pool_get_stats(pool_on(GPU0), &stats));
	return stats;
}

static void produce_each_kind(void *unused)
{
	shmbuf_stream stream = new_stream(GPU0);
	struct shmbuf_tensor source = ramp_on(GPU0, COUNT, 1), late = ramp_on(GPU0, COUNT, 0);
	struct shmbuf_tensor foreign = source;

	(void)unused;
	stream_delay(GPU0, stream);
	assert_ok(shmbuf_tensor_copy(&late, &source, stream));

	struct shmbuf_copy_counters before = shmbuf_get_copy_counters();

	assert_ok(put_tensor(&late, stream, 0));
	assert_int_equal(shmbuf_get_copy_counters().device_to_device, before.device_to_device);
	foreign.buffer = NULL;
	stream_delay(GPU0, stream);
	assert_ok(put_tensor(&foreign, stream, 0));
	assert_int_equal(shmbuf_get_copy_counters().device_to_device,
			 before.device_to_device + COUNT * sizeof(float));
	assert_int_equal(shmbuf_get_copy_counters().device_to_host, before.device_to_host);
	raise(SIGKILL);
}

static void tensors_are_complete_and_outlive_a_killed_producer(void)
{
	open_queue(0);
	assert_true(waitpid(child_start(produce_each_kind, NULL), NULL, 0) > 0);
	assert_int_equal(info_of(queue).items, 2);
	queue_upkeep(queue, true);

	struct shmbuf_tensor lent = get_tensor();

	take_ramp(GPU0, 1);
	let_upkeep_run();
	assert_int_equal(info_of(queue).gpu_memory, 2 * MIB);
	assert_true(holds_ramp(&lent, 1, NULL));
	shmbuf_tensor_release(&lent);
	assert_all_is_freed();
}

static void a_message_mixes_devices_layouts_and_codecs(void)
{
	struct shmbuf_entry entries[] = {
		{ "host", ramp_on(SHMBUF_CPU, COUNT, 0) },
		{ "second", ramp_on(GPU1, COUNT, 1) },
		{ "every other", ramp_on(GPU0, 4, 2) },
		{ "empty", ramp_on(GPU0, 0, 3) },
		{ "encoded" },
	};
	struct shmbuf_message sent = { entries, ARRAY_SIZE(entries) }, got;
	struct shmbuf_tensor decoded = { 0 };

	open_queue(0);
	entries[2].tensor.shape[0] = entries[2].tensor.strides[0] = 2;
	assert_ok(shmbuf_encode(&entries[4].tensor, &entries[1].tensor, "fp16", NULL));
	entries[3].tensor.device = SHMBUF_CUDA(63);
	assert_fails(shmbuf_queue_put(queue, &sent, 0), ENODEV, "63");
	entries[3].tensor.device = GPU0;
	assert_ok(shmbuf_queue_put(queue, &sent, 0));
	assert_ok(shmbuf_queue_get(queue, &got, 0));
	assert_ok(shmbuf_queue_requeue(queue, &got));
	shmbuf_message_release(&got);
	assert_ok(shmbuf_queue_get(queue, &got, 0));
	for (size_t i = 0; i < got.count; i++) {
		assert_int_equal(got.entries[i].tensor.device, entries[i].tensor.device);
		shmbuf_tensor_release(&entries[i].tensor);
	}

	float *values = bytes_of(&got.entries[2].tensor, NULL);

	assert_true(values[0] == 2 && values[1] == 4);
	free(values);
	assert_ok(shmbuf_decode(&decoded, &got.entries[4].tensor, NULL, NULL));
	assert_true(holds_ramp(&got.entries[0].tensor, 0, NULL) && holds_ramp(&decoded, 1, NULL));
	shmbuf_tensor_release(&decoded);
	shmbuf_queue_close(queue);
	trim_all_pools();
	assert_true(holds_ramp(&got.entries[1].tensor, 1, NULL));
	shmbuf_message_release(&got);
	trim_all_pools();
	assert_int_equal(count_mappings("cusim-vram"), 0);
}

static void produce_on_second(void *unused)
{
	(void)unused;
	put_ramp(GPU1, COUNT, 5);
	shmbuf_queue_close(queue);
}

static void see_only(void *devices)
{
	struct shmbuf_message message;

	setenv("CUDA_VISIBLE_DEVICES", devices, 1);
	if (*(char *)devices == '0')
		assert_fails(shmbuf_queue_get(queue, &message, 0), ENODEV, "GPU-");
	else
		take_ramp(GPU0, 5);
}

static void an_item_waits_for_a_consumer_that_can_reach_its_gpu(void)
{
	struct shmbuf_message message;
	struct shmbuf_queue *attached;

	open_queue(0);
	child_join(child_start(produce_on_second, NULL));
	child_join(child_start(see_only, "0"));
	assert_ok(shmbuf_queue_attach(dup(shmbuf_queue_fd(queue)), &attached));
	assert_fails(shmbuf_queue_get(attached, &message, 0), ENOTSUP, "shmbuf_queue_attach_gpu");
	shmbuf_queue_attach_gpu(attached, dup(shmbuf_queue_gpu_fd(queue)));
	shmbuf_queue_close(queue);
	queue = attached;
	child_join(child_start(see_only, "1"));
	assert_all_is_freed();
}

#define STREAM_LENGTH 40

static void take_stream_and_stop(void *unused)
{
	(void)unused;
	for (int i = 0; i < STREAM_LENGTH; i++)
		take_ramp(GPU0, (float)i);
	get_tensor();
	trim_all_pools();
	assert_in_range(CUSIM(calls)("cuMemImport"), 1, 3);
	raise(SIGSTOP);
}

static void blocks_come_back_but_not_from_a_killed_consumer(void)
{
	setenv("SHMBUF_BUDGET", "6M", 1);
	open_queue(0);

	pid_t consumer = child_start(take_stream_and_stop, NULL);
	struct shmbuf_tensor source = ramp_on(GPU0, SEGMENT_COUNT, 0), foreign = source;

	foreign.buffer = NULL;
	for (int i = 0; i <= STREAM_LENGTH; i++) {
		write_ramp(&source, (float)i, NULL);
		assert_ok(put_tensor(&foreign, NULL, PATIENCE));
	}
	assert_int_equal(waitpid(consumer, NULL, WUNTRACED), consumer);
	assert_ok(put_tensor(&foreign, NULL, 0));
	assert_fails(put_tensor(&foreign, NULL, 0.01), ETIMEDOUT, pid_text(consumer).text);
	child_kill(consumer);
	take_ramp(GPU0, STREAM_LENGTH);
	shmbuf_tensor_release(&source);
	let_upkeep_run();
	assert_int_equal(pool_stats().size, 0);
	assert_all_is_freed();
}

static void produce_and_stop(void *seed)
{
	put_ramp(GPU0, COUNT, (float)*(int *)seed);
	raise(SIGSTOP);
}

static void the_segments_of_dead_producers_count_against_the_budget(void)
{
	open_queue(20 * MIB);
	for (int i = 0; i < 10; i++)
		child_kill(run_until_stopped(produce_and_stop, &i));
	assert_int_equal(info_of(queue).gpu_memory, 20 * MIB);

	struct shmbuf_tensor tensor = ramp_on(GPU0, COUNT, 10);

	assert_fails(put_tensor(&tensor, NULL, SHMBUF_FOREVER), ENOMEM, "budget on cuda:0 is 20");
	for (int i = 0; i <= 10; i++) {
		take_ramp(GPU0, (float)i);
		assert_ok(shmbuf_cuda_stream_synchronize(GPU0, NULL));
		if (i == 1)
			assert_ok(put_tensor(&tensor, NULL, PATIENCE));
	}
	shmbuf_tensor_release(&tensor);
	assert_all_is_freed();
}

static void the_limit_on_descriptors_in_flight_is_named_and_loses_nothing(void)
{
	struct shmbuf_tensor tensor = ramp_on(GPU0, COUNT, 1);
	int count = 0, err = 0;

	/* Root is exempt. */
	if (!getuid())
		become_user(61000 + getpid() % 1000);
	open_queue(0);
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 100, 100 }), 0);
	for (; !err; count += !err) {
		struct shmbuf_tensor copy;
		struct shmbuf_pool *pool;

		assert_ok(
			shmbuf_pool_create(&(struct shmbuf_pool_options){ .device = GPU0 }, &pool));
		assert_ok(shmbuf_tensor_clone(&copy, &tensor, pool, NULL));
		err = put_tensor(&copy, NULL, SHMBUF_FOREVER);
		if (err)
			assert_fails(err, ETOOMANYREFS, "descriptors in flight");
		shmbuf_tensor_release(&copy);
		shmbuf_pool_destroy(pool);
	}
	assert_int_equal(shmbuf_queue_length(queue), count);
	while (count--)
		take_ramp(GPU0, 1);
	shmbuf_tensor_release(&tensor);
	assert_all_is_freed();
}

static void produce_for_ever(void *unused)
{
	(void)unused;
	for (int i = 0;; i++)
		put_ramp(GPU0, COUNT + i % 3 * COUNT, 7);
}

static void consume_for_ever(void *unused)
{
	(void)unused;
	for (;;)
		take_ramp(GPU0, 7);
}

static void kills_at_random_leave_every_item_whole_and_no_memory_behind(void)
{
	void (*const roles[])(void *) = { produce_for_ever, consume_for_ever };
	pid_t children[4];

	queue = new_queue((struct shmbuf_queue_options){ .max_items = 8 });
	for (size_t i = 0; i < ARRAY_SIZE(children); i++)
		children[i] = child_start(roles[i % 2], NULL);
	for (long kills = getenv("SHMBUF_TEST_SLOW") ? 2000 : 40; kills--;) {
		size_t victim = random_below(ARRAY_SIZE(children));

		usleep(random_below(30000));
		child_kill(children[victim]);
		children[victim] = child_start(roles[victim % 2], NULL);
	}
	for (size_t i = 0; i < ARRAY_SIZE(children); i++)
		child_kill(children[i]);
	assert_true(info_of(queue).last_consumer);
	while (shmbuf_queue_length(queue))
		take_ramp(GPU0, 7);
	assert_all_is_freed();
}

/* Each driver call of a put and a get fails in turn. */
static void a_failed_driver_call_loses_nothing(void)
{
	struct shmbuf_tensor source = ramp_on(GPU0, COUNT, 1), foreign = source;
	bool pending = false;

	foreign.buffer = NULL;
	for (long nth = 1; !pending; nth++) {
		struct shmbuf_message message;

		open_queue(0);
		CUSIM(fail_call)(nth, 999);

		int err = put_tensor(&foreign, NULL, 0);
		int items = !err;

		if (!err)
			err = shmbuf_queue_get(queue, &message, 0);
		pending = CUSIM(fail_call)(0, 0);
		assert_int_equal(shmbuf_queue_length(queue), items && err);
		if (!err)
			shmbuf_message_release(&message);
		else if (items)
			take_ramp(GPU0, 1);
		let_upkeep_run();
		audit(queue);
		shmbuf_queue_close(queue);
		trim_all_pools();
		assert_int_equal(pool_stats().live, 4096);
	}
	shmbuf_tensor_release(&source);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(tensors_are_complete_and_outlive_a_killed_producer, .gpus = 1),
		ON_MACHINE(a_message_mixes_devices_layouts_and_codecs, .gpus = 2),
		ON_MACHINE(an_item_waits_for_a_consumer_that_can_reach_its_gpu, .gpus = 2),
		ON_MACHINE(blocks_come_back_but_not_from_a_killed_consumer, .gpus = 1,
			   .simulated = true),
		ON_MACHINE(the_segments_of_dead_producers_count_against_the_budget, .gpus = 1),
		ON_MACHINE(the_limit_on_descriptors_in_flight_is_named_and_loses_nothing,
			   .gpus = 1),
		ON_MACHINE(kills_at_random_leave_every_item_whole_and_no_memory_behind, .gpus = 1,
			   .simulated = true),
		ON_MACHINE(a_failed_driver_call_loses_nothing, .gpus = 1, .simulated = true),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
