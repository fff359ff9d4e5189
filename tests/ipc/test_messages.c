/* What a message carries, and who owns its tensors afterwards. */
#include "tests/ipc/ipc_support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct shmbuf_channel *receiver, *sender;

static int open_pair(void **state)
{
	(void)state;
	receiver = listen_fresh(NULL);
	sender = connect_to_current(NULL);
	return 0;
}

static int close_pair(void **state)
{
	(void)state;
	shmbuf_channel_close(receiver);
	shmbuf_channel_close(sender);
	return 0;
}

static struct shmbuf_message cross(struct shmbuf_message *message,
				   const struct shmbuf_send_options *options)
{
	struct shmbuf_message received;

	assert_ok(shmbuf_channel_send(sender, message, options, 0));
	assert_ok(shmbuf_channel_recv(receiver, &received, PATIENCE));
	return received;
}

TEST(a_pool_tensor_is_handed_over_without_a_copy)
{
	struct shmbuf_entry entry = { "x", numbered_tensor(NULL, 7, 1000) };
	struct shmbuf_message message = { &entry, 1 };
	uint64_t copied = shmbuf_get_copy_counters().host_to_host, *original = entry.tensor.data;
	struct shmbuf_message received = cross(&message, NULL);
	struct shmbuf_tensor *x = shmbuf_message_find(&received, "x");

	assert_numbered(x, 7);
	assert_false(x->flags & SHMBUF_READ_ONLY);
	assert_int_equal((uintptr_t)x->data % SHMBUF_ALIGNMENT, 0);
	*(uint64_t *)x->data = 42;
	assert_int_equal(*original, 42);
	assert_int_equal(shmbuf_get_copy_counters().host_to_host, copied);
	assert_fails(shmbuf_channel_send(sender, &message, NULL, 0), EBADF, "handed over");
	shmbuf_message_release(&received);
}

TEST(copy_sends_a_snapshot_and_keep_shares)
{
	struct shmbuf_entry entry = { "x", numbered_tensor(NULL, 1, 10) };
	struct shmbuf_message message = { &entry, 1 };
	struct shmbuf_message copy =
		cross(&message, &(struct shmbuf_send_options){ .transfer = SHMBUF_COPY });
	struct shmbuf_message kept =
		cross(&message, &(struct shmbuf_send_options){ .transfer = SHMBUF_KEEP });

	*(uint64_t *)entry.tensor.data = 42;
	assert_numbered(&copy.entries[0].tensor, 1);
	assert_int_equal(*(uint64_t *)kept.entries[0].tensor.data, 42);
	shmbuf_message_release(&copy);
	shmbuf_message_release(&kept);
	shmbuf_tensor_release(&entry.tensor);
}

TEST(outside_memory_and_received_tensors_are_copied_in)
{
	int16_t values[2][3] = { { 1, 2, 3 }, { 4, 5, 6 } };
	struct shmbuf_entry entry = { "transposed" };
	struct shmbuf_message back;

	assert_ok(shmbuf_tensor_wrap(&entry.tensor, values, SHMBUF_INT16, 2, (int64_t[]){ 3, 2 }));
	entry.tensor.strides[0] = 1;
	entry.tensor.strides[1] = 3;

	struct shmbuf_message received = cross(&(struct shmbuf_message){ &entry, 1 }, NULL);

	assert_ok(shmbuf_tensor_check(&entry.tensor));
	assert_ok(shmbuf_channel_send(receiver, &received, NULL, 0));
	memset(received.entries[0].tensor.data, 0, sizeof(values));
	assert_ok(shmbuf_channel_recv(sender, &back, PATIENCE));
	assert_memory_equal(back.entries[0].tensor.data, ((int16_t[]){ 1, 4, 2, 5, 3, 6 }),
			    sizeof(values));
	shmbuf_message_release(&received);
	shmbuf_message_release(&back);
}

TEST(views_of_one_block_keep_their_strides)
{
	struct shmbuf_entry entries[] = { { "all", numbered_tensor(NULL, 3, 100) }, { "back" } };
	struct shmbuf_tensor *back = &entries[1].tensor;

	shmbuf_tensor_share(back, &entries[0].tensor);
	back->data = (uint64_t *)back->data + 90;
	back->shape[0] = 10;
	back->strides[0] = -7;

	struct shmbuf_message received = cross(&(struct shmbuf_message){ entries, 2 }, NULL);

	back = &received.entries[1].tensor;
	assert_ok(shmbuf_message_check(&received));
	assert_int_equal(back->strides[0], -7);
	assert_ptr_equal(back->data, (uint64_t *)received.entries[0].tensor.data + 90);
	shmbuf_message_release(&received);
}

static void add_random_tensor(struct shmbuf_message *message, size_t index)
{
	int64_t shape[SHMBUF_MAX_RANK];
	int rank = (int)random_below(random_below(8) ? 4 : SHMBUF_MAX_RANK + 1);
	struct shmbuf_tensor tensor;
	char name[300];

	for (int axis = 0; axis < rank; axis++)
		shape[axis] = rank > 4 ? 1 + !random_below(4) : (int64_t)random_below(9);
	assert_ok(shmbuf_tensor_alloc(&tensor, NULL, 1 + random_below(SHMBUF_DTYPE_END - 1), rank,
				      shape));
	for (uint64_t i = 0; i < shmbuf_tensor_nbytes(&tensor); i++)
		((uint8_t *)tensor.data)[i] = random_u64();
	snprintf(name, sizeof(name), "é\"%*zu", (int)random_below(random_below(8) ? 4 : 280),
		 index);
	assert_ok(shmbuf_message_add(message, name, &tensor));
}

static void assert_same(const struct shmbuf_message *a, const struct shmbuf_message *b)
{
	assert_int_equal(a->count, b->count);
	assert_int_equal(a->meta_size, b->meta_size);
	assert_memory_equal(a->meta, b->meta, a->meta_size);
	for (size_t i = 0; i < a->count; i++) {
		const struct shmbuf_tensor *x = &a->entries[i].tensor, *y = &b->entries[i].tensor;

		assert_string_equal(a->entries[i].name, b->entries[i].name);
		assert_int_equal(x->dtype, y->dtype);
		assert_int_equal(x->rank, y->rank);
		assert_memory_equal(x->shape, y->shape, x->rank * sizeof(int64_t));
		assert_memory_equal(x->data, y->data, shmbuf_tensor_nbytes(x));
	}
}

TEST(random_messages_arrive_as_they_were_sent_and_their_memory_comes_back)
{
	static uint8_t meta[70000];
	uint64_t live = stats_of(NULL).live;

	for (size_t i = 0; i < sizeof(meta); i++)
		meta[i] = random_u64();
	for (uint64_t round = 0; round < 600; round++) {
		struct shmbuf_message message = { .meta = meta };
		struct shmbuf_send_options options = { .transfer = SHMBUF_COPY + random_below(2) };

		message.meta_size = random_below(random_below(8) ? 400 : sizeof(meta));
		for (size_t count = random_below(random_below(8) ? 4 : 200); count; count--)
			add_random_tensor(&message, count);

		struct shmbuf_message received = cross(&message, &options);

		assert_same(&message, &received);
		assert_int_equal(received.seq, round);
		assert_int_equal(received.peer, 1);
		shmbuf_message_release(&message);
		shmbuf_message_release(&received);
	}
	assert_int_equal(stats_of(NULL).live, live);
}

TEST(a_message_of_the_most_tensors_crosses_and_one_more_is_refused)
{
	struct shmbuf_message message = { 0 };
	struct shmbuf_tensor one = numbered_tensor(NULL, 5, 1), shared;
	char name[16];

	for (int i = 0; i < SHMBUF_MAX_TENSORS; i++) {
		snprintf(name, sizeof(name), "%d", i);
		shmbuf_tensor_share(&shared, &one);
		assert_ok(shmbuf_message_add(&message, name, &shared));
	}
	assert_fails(shmbuf_message_add(&message, "extra", &one), E2BIG, "past the limit");

	struct shmbuf_message received = cross(&message, NULL);

	assert_int_equal(received.count, SHMBUF_MAX_TENSORS);
	assert_numbered(shmbuf_message_find(&received, name), 5);
	shmbuf_message_release(&received);
	shmbuf_message_release(&message);
	shmbuf_tensor_release(&one);
}

TEST(a_codec_encodes_floats_and_passes_integers)
{
	float values[] = { 1.0F, -2.5F, 1.00390625F };
	struct shmbuf_entry entries[] = { { "f" }, { "i", numbered_tensor(NULL, 2, 4) } };
	struct shmbuf_message message = { entries, 2 };

	assert_ok(shmbuf_tensor_wrap(&entries[0].tensor, values, SHMBUF_FLOAT32, 1,
				     (int64_t[]){ 3 }));
	assert_fails(shmbuf_channel_send(sender, &message,
					 &(struct shmbuf_send_options){ .codec = "bf17" }, 0),
		     EINVAL, "bf17");

	struct shmbuf_message received =
		cross(&message, &(struct shmbuf_send_options){ .codec = "bf16" });

	assert_int_equal(received.entries[0].tensor.codec, SHMBUF_CODEC_BF16);
	assert_numbered(&received.entries[1].tensor, 2);
	assert_ok(shmbuf_message_decode(&received, SHMBUF_CPU, NULL));
	assert_memory_equal(received.entries[0].tensor.data, ((float[]){ 1.0F, -2.5F, 1.0F }),
			    sizeof(values));
	shmbuf_message_release(&received);
}

TEST(a_refused_message_stays_with_its_sender)
{
	struct shmbuf_entry entries[] = { { "x", numbered_tensor(NULL, 1, 4) },
					  { "x", numbered_tensor(NULL, 2, 4) } };
	struct shmbuf_message message = { entries, 2 };

	assert_fails(shmbuf_channel_send(sender, &message, NULL, 0), EINVAL, "two tensors");
	entries[1].name = "y";
	assert_fails(
		shmbuf_channel_send(sender, &message, &(struct shmbuf_send_options){ .to = 9 }, 0),
		EINVAL, "never had a peer 9");
	assert_no_message(receiver);
	assert_numbered(&entries[1].tensor, 2);
	shmbuf_message_release(&message);
}

TEST(tensors_may_be_released_in_any_order_and_after_the_channel)
{
	enum {
		HELD = 300
	};
	struct shmbuf_message *held = calloc(HELD, sizeof(*held));

	for (uint64_t number = 0; number < 20000; number++) {
		struct shmbuf_message *place = &held[random_below(HELD)];

		if (place->count)
			number_of(place);
		shmbuf_message_release(place);
		send_numbered(sender, number, 1 + (int64_t)random_below(200));
		assert_ok(shmbuf_channel_recv(receiver, place, PATIENCE));
	}
	shmbuf_channel_close(receiver);
	shmbuf_channel_close(sender);
	receiver = sender = NULL;
	for (size_t i = 0; i < HELD; i++) {
		struct shmbuf_tensor scribble = numbered_tensor(NULL, 0, 200);

		number_of(&held[i]);
		shmbuf_message_release(&held[i]);
		shmbuf_tensor_release(&scribble);
	}
	free(held);
}

#define ON_A_PAIR(test) cmocka_unit_test_setup_teardown(test, open_pair, close_pair)

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_A_PAIR(a_pool_tensor_is_handed_over_without_a_copy),
		ON_A_PAIR(copy_sends_a_snapshot_and_keep_shares),
		ON_A_PAIR(outside_memory_and_received_tensors_are_copied_in),
		ON_A_PAIR(views_of_one_block_keep_their_strides),
		ON_A_PAIR(random_messages_arrive_as_they_were_sent_and_their_memory_comes_back),
		ON_A_PAIR(a_message_of_the_most_tensors_crosses_and_one_more_is_refused),
		ON_A_PAIR(a_codec_encodes_floats_and_passes_integers),
		ON_A_PAIR(a_refused_message_stays_with_its_sender),
		ON_A_PAIR(tensors_may_be_released_in_any_order_and_after_the_channel),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
