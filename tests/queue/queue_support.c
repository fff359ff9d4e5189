/* Numbered items for a queue, and an audit of its blocks. */
#include "tests/queue/queue_support.h"

#include "ipc/queue/arena.h"

#include <stdlib.h>

#define MOST_WORDS (3 * MIB / 8)

struct shmbuf_queue *new_queue(struct shmbuf_queue_options options)
{
	struct shmbuf_queue *queue;

	assert_ok(shmbuf_queue_create(&options, &queue));
	return queue;
}

static uint64_t word_of(uint64_t number, int64_t index)
{
	return (number + 1) * 0x9e3779b97f4a7c15 + index;
}

/* The source is not allocated, so that the tests of failing calls count only the library's. */
int put_item(struct shmbuf_queue *queue, uint64_t number, int64_t words, double timeout)
{
	static uint64_t large[MOST_WORDS];
	uint64_t small[2048], *values = words > (int64_t)ARRAY_SIZE(small) ? large : small;
	struct shmbuf_entry entry = { "x" };
	struct shmbuf_message message = { &entry, 1, &number, sizeof(number) };

	assert_in_range(words, 1, MOST_WORDS);
	for (int64_t i = 0; i < words; i++)
		values[i] = word_of(number, i);
	assert_ok(shmbuf_tensor_wrap(&entry.tensor, values, SHMBUF_UINT64, 1, &words));
	return shmbuf_queue_put(queue, &message, timeout);
}

uint64_t check_item(const struct shmbuf_message *message)
{
	assert_true(message->count == 1 && message->meta_size == sizeof(uint64_t));

	uint64_t number = *(const uint64_t *)message->meta;
	const struct shmbuf_tensor *x = &message->entries[0].tensor;

	for (int64_t i = 0; i < x->shape[0]; i++)
		if (((const uint64_t *)x->data)[i] != word_of(number, i))
			fail_msg("word %lld of item %llu is wrong", (long long)i,
				 (unsigned long long)number);
	return number;
}

int64_t take_item(struct shmbuf_queue *queue, double timeout)
{
	struct shmbuf_message message;
	int err = shmbuf_queue_get(queue, &message, timeout);

	if (err == -ETIMEDOUT)
		return -1;
	assert_ok(err);

	uint64_t number = check_item(&message);

	shmbuf_message_release(&message);
	return (int64_t)number;
}

struct shmbuf_queue_info info_of(struct shmbuf_queue *queue)
{
	struct shmbuf_queue_info info;

	assert_ok(shmbuf_queue_describe(shmbuf_queue_fd(queue), &info));
	return info;
}

static void mark_free(struct arena *arena, uint32_t id, bool *is_free)
{
	struct arena_block block;

	for (; id != NO_BLOCK; id = block.state->next_free) {
		uint32_t index = id % (UINT32_C(1) << ARENA_INDEX_BITS);

		assert_ok(arena_find(arena, id, &block));
		assert_int_equal(block.state->owner, OWNER_NONE);
		assert_false(is_free[index]);
		is_free[index] = true;
	}
}

int count_lost_blocks(struct shmbuf_queue *queue)
{
	struct arena_block block;
	struct arena *arena;
	int lost = -1; /* the dummy node is not */

	assert_int_equal(shmbuf_queue_length(queue), 0);
	assert_ok(arena_attach(dup(shmbuf_queue_fd(queue)), &arena));
	for (uint32_t size_class = 0; size_class < ARENA_CLASSES; size_class++) {
		struct arena_class *shared = &arena->header->classes[size_class];
		bool *is_free = calloc(shared->count + 1, sizeof(*is_free));

		mark_free(arena, (uint32_t)shared->cached, is_free);
		mark_free(arena, (uint32_t)shared->decommitted, is_free);
		for (uint32_t i = 0; i < shared->count; i++) {
			assert_ok(arena_find(arena, size_class << ARENA_INDEX_BITS | i, &block));
			lost += !is_free[i] && block.state->owner < FIRST_LEASE &&
				block.state->committed;
		}
		free(is_free);
	}
	arena_close(arena);
	return lost;
}
