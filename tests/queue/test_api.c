/* The contracts of <shmbuf/queue.h>. */
#include "tests/faults/faults_support.h"
#include "tests/queue/queue_support.h"

#include "ipc/queue/arena.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#define DEFAULTS ((struct shmbuf_queue_options){ 0 })

TEST(a_message_arrives_with_its_names_dtypes_shapes_and_meta)
{
	struct shmbuf_queue *queue = new_queue(DEFAULTS);
	float values[6] = { 1, 2, 3, 4, 5, 6 }, transposed[6] = { 1, 4, 2, 5, 3, 6 };
	struct shmbuf_entry entries[] = { { "raw" }, { "strided" }, { "" }, { "encoded" } };
	struct shmbuf_message sent = { entries, ARRAY_SIZE(entries), "meta", 4 }, got;
	struct shmbuf_tensor decoded = { 0 };

	assert_ok(shmbuf_tensor_wrap(&entries[0].tensor, values, SHMBUF_FLOAT32, 2,
				     (int64_t[]){ 2, 3 }));
	assert_ok(shmbuf_tensor_wrap(&entries[1].tensor, values, SHMBUF_FLOAT32, 2,
				     (int64_t[]){ 3, 2 }));
	entries[1].tensor.strides[0] = 1;
	entries[1].tensor.strides[1] = 3;
	assert_ok(shmbuf_tensor_wrap(&entries[2].tensor, NULL, SHMBUF_FLOAT8_E8M0FNU, 2,
				     (int64_t[]){ 0, 5 }));
	assert_ok(shmbuf_encode(&entries[3].tensor, &entries[0].tensor, "lossless", NULL));
	sent.structure = "[7]";
	assert_ok(shmbuf_queue_put(queue, &sent, 0));
	values[0] = 0;
	assert_ok(shmbuf_queue_get(queue, &got, 0));
	shmbuf_queue_close(queue);

	values[0] = 1;
	assert_int_equal(got.count, sent.count);
	assert_int_equal(got.meta_size, 4);
	assert_memory_equal(got.meta, "meta", 4);
	assert_string_equal(got.structure, "[7]");
	for (size_t i = 0; i < got.count; i++) {
		const struct shmbuf_tensor *tensor = &got.entries[i].tensor;

		assert_string_equal(got.entries[i].name, entries[i].name);
		assert_int_equal(tensor->dtype, entries[i].tensor.dtype);
		assert_int_equal(tensor->codec, entries[i].tensor.codec);
		assert_int_equal(tensor->flags, 0);
		assert_memory_equal(tensor->shape, entries[i].tensor.shape, 2 * sizeof(int64_t));
	}
	assert_memory_equal(got.entries[0].tensor.data, values, sizeof(values));
	assert_memory_equal(got.entries[1].tensor.data, transposed, sizeof(values));
	assert_ok(shmbuf_decode(&decoded, &got.entries[3].tensor, NULL, NULL));
	assert_memory_equal(decoded.data, values, sizeof(values));
	shmbuf_tensor_release(&decoded);
	shmbuf_tensor_release(&entries[3].tensor);
	shmbuf_message_release(&got);
}

TEST(an_empty_message_is_an_item)
{
	struct shmbuf_message empty = { 0 }, got;
	struct shmbuf_queue *queue;

	assert_ok(shmbuf_queue_create(NULL, &queue));
	assert_ok(shmbuf_queue_put(queue, &empty, 0));
	assert_ok(shmbuf_queue_get(queue, &got, 0));
	assert_true(!got.count && !got.meta && !got.meta_size);
	shmbuf_message_release(&got);
	shmbuf_queue_close(queue);
	shmbuf_queue_close(NULL);
}

TEST(bad_arguments_are_refused_and_add_nothing)
{
	struct shmbuf_queue *queue = new_queue(DEFAULTS), *other;
	struct shmbuf_entry entries[] = { { "x" }, { "x" } };
	struct shmbuf_message message = { entries, 1 };
	int ends[2], value = 0;

	assert_fails(
		shmbuf_queue_create(&(struct shmbuf_queue_options){ .reserved[3] = 1 }, &other),
		ENOTSUP, "reserved");
	assert_fails(shmbuf_queue_wait(queue, 2, false, 0), EINVAL, "not an event");
	assert_fails(shmbuf_queue_put(queue, &message, 0), EINVAL, "tensor 'x'");
	assert_ok(shmbuf_tensor_wrap(&entries[0].tensor, &value, SHMBUF_INT32, 0, NULL));
	entries[1].tensor = entries[0].tensor;
	assert_fails(shmbuf_queue_put(queue, &(struct shmbuf_message){ entries, 2 }, 0), EINVAL,
		     "two tensors");
	assert_fails(shmbuf_queue_put(queue, &(struct shmbuf_message){ .reserved[0] = 1 }, 0),
		     ENOTSUP, "reserved");
	assert_fails(shmbuf_queue_put_with(queue, &message,
					   &(struct shmbuf_queue_put_options){ .reserved[0] = 1 },
					   0),
		     ENOTSUP, "reserved");
	audit(queue);
	shmbuf_queue_close(queue);

	assert_int_equal(pipe(ends), 0);
	assert_fails(shmbuf_queue_attach(ends[0], &other), EBADMSG, "not a queue");
	assert_int_equal(close(ends[0]) | close(ends[1]), 0);
	assert_fails(shmbuf_queue_attach(ends[0], &other), EBADF, "descriptor");
}

TEST(a_full_queue_takes_only_what_is_requeued)
{
	struct shmbuf_queue *queue = new_queue((struct shmbuf_queue_options){ .max_items = 2 });
	struct shmbuf_message first;

	assert_fails(shmbuf_queue_get(queue, &first, 0.001), ETIMEDOUT, "empty");
	assert_fails(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, false, 0), ETIMEDOUT, "empty");
	assert_ok(put_item(queue, 0, 1, 0));
	assert_ok(put_item(queue, 1, 1, 0));
	assert_fails(put_item(queue, 2, 1, 0.001), ETIMEDOUT, "full");
	assert_fails(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ROOM, false, 0), ETIMEDOUT, "full");
	assert_ok(shmbuf_queue_get(queue, &first, 0));
	assert_ok(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ROOM, false, 0));
	assert_ok(put_item(queue, 2, 1, 0));
	assert_ok(shmbuf_queue_requeue(queue, &first));
	shmbuf_message_release(&first);
	assert_int_equal(shmbuf_queue_length(queue), 3);
	for (int i = 1; i <= 3; i++)
		assert_int_equal(take_item(queue, 0), i % 3);
	shmbuf_queue_close(queue);
}

static void put_one_and_die(void *queue)
{
	assert_ok(put_item(queue, 7, 100, 0));
	raise(SIGSTOP);
}

TEST(an_item_outlives_its_producer_and_the_description_says_who_that_was)
{
	struct shmbuf_queue *queue = new_queue((struct shmbuf_queue_options){ 5, 8 * MIB });
	pid_t child = child_start(put_one_and_die, queue);
	struct shmbuf_queue_info info;

	assert_ok(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, false, PATIENCE));
	while (!info_of(queue).last_producer)
		usleep(100);
	child_kill(child);
	memset(&info, 0xff, sizeof(info));
	assert_ok(shmbuf_queue_describe(shmbuf_queue_fd(queue), &info));
	assert_true(info.items == 1 && info.max_items == 5 && info.budget == 8 * MIB);
	assert_true(info.last_producer == child && !info.last_consumer && info.memory);
	assert_memory_equal(info.reserved, (uint64_t[3]){ 0 }, sizeof(info.reserved));
	assert_int_equal(take_item(queue, 0), 7);
	assert_fails(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, false, 0), ETIMEDOUT,
		     pid_text(child).text);
	shmbuf_queue_close(queue);
}

static void run_as_another_program(void *queue)
{
	char number[16];

	snprintf(number, sizeof(number), "%d", dup(shmbuf_queue_fd(queue)));
	execl("/proc/self/exe", "test_queue_api", number, NULL);
	abort();
}

/* The other program's main(). */
static int attach_and_put(int fd)
{
	struct shmbuf_queue *queue;

	if (shmbuf_queue_attach(fd, &queue) || put_item(queue, 42, 1, 0))
		return 1;
	shmbuf_queue_close(queue);
	return 0;
}

TEST(another_program_attaches_and_counts_as_a_peer_until_it_ends)
{
	struct shmbuf_queue *queue = new_queue(DEFAULTS);
	pid_t child = child_start(run_as_another_program, queue);

	assert_ok(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, true, PATIENCE));
	assert_int_equal(take_item(queue, 0), 42);
	assert_fails(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, true, PATIENCE), EOWNERDEAD,
		     "no producer is left");
	child_join(child);
	shmbuf_queue_close(queue);
}

TEST(a_descriptor_that_was_opened_afresh_counts_as_a_peer)
{
	struct shmbuf_queue *queue = new_queue((struct shmbuf_queue_options){ 1 }), *second;
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", shmbuf_queue_fd(queue));
	assert_ok(shmbuf_queue_attach(open(path, O_RDWR), &second));
	assert_ok(put_item(second, 0, 1, 0));
	assert_fails(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ROOM, true, 0), ETIMEDOUT, "full");
	shmbuf_queue_close(second);
	assert_fails(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ROOM, true, 0), EOWNERDEAD,
		     "no consumer is left");
	shmbuf_queue_close(queue);
}

static void wait_in_vain(void *queue)
{
	assert_fails(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, true, PATIENCE), EOWNERDEAD,
		     "empty");
}

TEST(consumers_do_not_wait_for_each_other)
{
	struct shmbuf_queue *queue = new_queue(DEFAULTS);
	pid_t first = child_start(wait_in_vain, queue), second = child_start(wait_in_vain, queue);

	shmbuf_queue_close(queue);
	child_join(first);
	child_join(second);
}

static void wait_for_item_then_room(void *queue)
{
	assert_int_equal(take_item(queue, PATIENCE), 0);
	assert_ok(put_item(queue, 1, 1, 0));
	assert_ok(put_item(queue, 2, 1, PATIENCE));
	raise(SIGSTOP);
}

static enum shmbuf_wait shown_wait(pid_t pid)
{
	enum shmbuf_wait waiting = SHMBUF_WAIT_NONE;
	struct shmbuf_status status;

	if (shmbuf_status_read(pid, 0, &status))
		return waiting;
	if (status.queue_waits.count)
		waiting = status.queue_waits.items->waiting;
	shmbuf_status_release(&status);
	return waiting;
}

TEST(a_call_that_sleeps_shows_in_its_process_status)
{
	struct shmbuf_queue *queue = new_queue((struct shmbuf_queue_options){ 1 });
	pid_t child = child_start(wait_for_item_then_room, queue);

	while (shown_wait(child) != SHMBUF_WAIT_MESSAGE)
		usleep(1000);
	assert_ok(put_item(queue, 0, 1, 0));
	while (shown_wait(child) != SHMBUF_WAIT_ROOM)
		usleep(1000);
	assert_int_equal(take_item(queue, 0), 1);
	assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
	assert_int_equal(shown_wait(child), SHMBUF_WAIT_NONE);
	child_kill(child);
	shmbuf_queue_close(queue);
}

/* The first item's table is changed, a byte at a time. */
TEST(a_damaged_item_is_an_error_or_stays_within_the_queue)
{
	int refused = 0;

	for (size_t at = 0; at < 180; at++) {
		struct shmbuf_queue *queue = new_queue(DEFAULTS);
		struct shmbuf_message message;
		struct arena_block item;
		struct arena *arena;

		assert_ok(put_item(queue, 0, 8, 0));
		assert_ok(arena_attach(dup(shmbuf_queue_fd(queue)), &arena));
		assert_ok(arena_find(arena, 3 << ARENA_INDEX_BITS, &item));
		item.data[at] = (char)(item.data[at] ^ (1 + random_below(255)));

		int err = shmbuf_queue_get(queue, &message, 0);

		refused += err == -EBADMSG;
		if (err != -EBADMSG) {
			assert_ok(err);
			for (size_t i = 0; i < message.count; i++)
				assert_in_range(shmbuf_tensor_nbytes(&message.entries[i].tensor), 0,
						item.capacity);
			shmbuf_message_release(&message);
		}
		arena_close(arena);
		shmbuf_queue_close(queue);
	}
	assert_true(refused > 20);
}

int main(int count, char **arguments)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_message_arrives_with_its_names_dtypes_shapes_and_meta),
		cmocka_unit_test(an_empty_message_is_an_item),
		cmocka_unit_test(bad_arguments_are_refused_and_add_nothing),
		cmocka_unit_test(a_full_queue_takes_only_what_is_requeued),
		cmocka_unit_test(
			an_item_outlives_its_producer_and_the_description_says_who_that_was),
		cmocka_unit_test(another_program_attaches_and_counts_as_a_peer_until_it_ends),
		cmocka_unit_test(a_descriptor_that_was_opened_afresh_counts_as_a_peer),
		cmocka_unit_test(consumers_do_not_wait_for_each_other),
		cmocka_unit_test(a_call_that_sleeps_shows_in_its_process_status),
		cmocka_unit_test(a_damaged_item_is_an_error_or_stays_within_the_queue),
	};

	if (count > 1)
		return attach_and_put((int)strtol(arguments[1], NULL, 10));
	return cmocka_run_group_tests(tests, NULL, NULL);
}
