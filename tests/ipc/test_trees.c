/* Structures, ties and deltas on channels. */
#include "tests/ipc/ipc_support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORDS 4096

static struct shmbuf_message cross(struct shmbuf_message *message,
				   const struct shmbuf_send_options *options)
{
	struct shmbuf_channel *receiver = listen_fresh(NULL), *sender = connect_to_current(NULL);
	struct shmbuf_message received;

	assert_ok(shmbuf_channel_send(sender, message, options, PATIENCE));
	assert_ok(shmbuf_channel_recv(receiver, &received, PATIENCE));
	shmbuf_channel_close(receiver);
	shmbuf_channel_close(sender);
	return received;
}

TEST(a_structure_of_any_size_crosses_beside_the_meta)
{
	char text[600];

	/* These sizes pass from the slot to a block of their own. */
	for (size_t size = 0; size < sizeof(text); size += size < 280 || size > 360 ? 40 : 1) {
		struct shmbuf_entry entry = { "x", numbered_tensor(NULL, size, 8) };
		struct shmbuf_message message = { &entry, 1, "meta", 5, .structure = text };

		memset(text, 's', size);
		text[size] = 0;

		struct shmbuf_message received = cross(&message, NULL);

		assert_string_equal(received.structure, text);
		assert_string_equal(received.meta, "meta");
		assert_numbered(shmbuf_message_find(&received, "x"), size);
		shmbuf_message_release(&received);
	}
}

TEST(a_structure_past_the_limit_is_refused)
{
	struct shmbuf_message message = { 0 };
	char *text = calloc(SHMBUF_MAX_STRUCTURE + 2, 1);

	memset(text, 's', SHMBUF_MAX_STRUCTURE + 1);
	assert_fails(shmbuf_message_set_structure(&message, text), E2BIG, "64 MiB");
	message.structure = text;
	assert_fails(shmbuf_message_check(&message), E2BIG, "64 MiB");
	free(text);
}

TEST(a_tied_tensor_is_copied_once)
{
	struct shmbuf_tensor weight = numbered_tensor(NULL, 1, WORDS);
	struct shmbuf_entry entries[] = { { "in", weight },
					  { "other", numbered_tensor(NULL, 2, WORDS) },
					  { "out", weight } };
	uint64_t copied = shmbuf_get_copy_counters().host_to_host;
	struct shmbuf_message received =
		cross(&(struct shmbuf_message){ entries, 3 },
		      &(struct shmbuf_send_options){ .transfer = SHMBUF_COPY });

	assert_int_equal(shmbuf_get_copy_counters().host_to_host - copied,
			 2 * shmbuf_tensor_nbytes(&weight));
	assert_ptr_equal(received.entries[0].tensor.data, received.entries[2].tensor.data);
	shmbuf_tensor_release(&received.entries[0].tensor);
	assert_numbered(shmbuf_message_find(&received, "out"), 1);
	assert_numbered(shmbuf_message_find(&received, "other"), 2);
	shmbuf_message_release(&received);
	shmbuf_tensor_release(&entries[1].tensor);
	shmbuf_tensor_release(&weight);
}

TEST(a_repeated_name_is_found_among_any_number)
{
	for (size_t count = 2; count < 4000; count = 2 * count + 1) {
		struct shmbuf_message message = { 0 };
		struct shmbuf_tensor tensor;
		char name[32];

		for (size_t i = 0; i < count; i++) {
			snprintf(name, sizeof(name), "layers.%zu.weight", i);
			assert_ok(shmbuf_tensor_wrap(&tensor, name, SHMBUF_UINT8, 0, NULL));
			assert_ok(shmbuf_message_add(&message, name, &tensor));
		}
		assert_ok(shmbuf_message_check(&message));
		message.entries[count / 3].name = name;
		assert_fails(shmbuf_message_check(&message), EINVAL, "two tensors are called");
		shmbuf_message_release(&message);
	}
}

TEST(a_delta_crosses_and_applies_in_place)
{
	struct shmbuf_entry held = { "x", numbered_tensor(NULL, 1, WORDS) };
	struct shmbuf_entry changed = { "x", numbered_tensor(NULL, 1, WORDS) };
	struct shmbuf_message base = { &held, 1 };
	struct shmbuf_send_options options = { .transfer = SHMBUF_KEEP,
					       .codec = "delta",
					       .base = &base };

	((uint64_t *)changed.tensor.data)[100] = 42;

	struct shmbuf_message received = cross(&(struct shmbuf_message){ &changed, 1 }, &options);

	assert_true(received.entries[0].tensor.encoded_size < 256);
	assert_ok(shmbuf_message_decode_into(&base, &received, &base, NULL));
	assert_memory_equal(held.tensor.data, changed.tensor.data, WORDS * sizeof(uint64_t));
	shmbuf_message_release(&received);
	shmbuf_tensor_release(&changed.tensor);
	shmbuf_tensor_release(&held.tensor);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_structure_of_any_size_crosses_beside_the_meta),
		cmocka_unit_test(a_structure_past_the_limit_is_refused),
		cmocka_unit_test(a_tied_tensor_is_copied_once),
		cmocka_unit_test(a_repeated_name_is_found_among_any_number),
		cmocka_unit_test(a_delta_crosses_and_applies_in_place),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
