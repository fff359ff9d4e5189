/* Numbered items for a queue, and an audit of its blocks. */
#include "tests/queue/queue_support.h"

#include "ipc/queue/queue_private.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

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

struct pid_text pid_text(pid_t pid)
{
	struct pid_text out;

	snprintf(out.text, sizeof(out.text), "pid %d", pid);
	return out;
}

uint64_t resident_bytes(struct shmbuf_queue *queue)
{
	struct stat file;

	assert_int_equal(fstat(shmbuf_queue_fd(queue), &file), 0);
	return (uint64_t)file.st_blocks * S_BLKSIZE;
}

void await_resident(struct shmbuf_queue *queue, uint64_t bytes)
{
	for (int tries = 0; resident_bytes(queue) > bytes; usleep(10000))
		if (++tries > 3000)
			fail_msg("the queue still has %llu bytes",
				 (unsigned long long)resident_bytes(queue));
}

static void count_unleased(const struct arena_block *block, void *count)
{
	*(int *)count += block->state->owner < FIRST_LEASE;
}

static void count_unleased_units(struct arena *arena, unsigned size_class, int *count)
{
	const struct arena_class *shared = &arena->header->classes[size_class];
	uint32_t units = shared->count;
	struct arena_block unit;

	for (uint32_t i = 0; i < shared->count; i++) {
		assert_ok(arena_find_unit(arena, unit_id(size_class, i), &unit));
		*count += !unit.state->committed;
	}
	for (uint32_t id = shared->decommitted; id != NO_BLOCK; id = unit.state->next_free) {
		assert_ok(arena_find_unit(arena, id, &unit));
		assert_true(!unit.state->committed && units--);
		--*count;
	}
}

/* A block that is on a stack twice makes it a circle. */
int count_lost_blocks(struct shmbuf_queue *queue)
{
	struct arena *arena = queue->arena;
	struct arena_block block;
	int lost = -1 - !!queue->root->mailboxes; /* the dummy node and the table are not */

	assert_int_equal(shmbuf_queue_length(queue), 0);
	progress_remove(&queue->upkeep);
	for (uint32_t size_class = 0; size_class < ARENA_CLASSES; size_class++) {
		const struct arena_class *shared = &arena->header->classes[size_class];
		uint32_t blocks = shared->count * unit_blocks(size_class);

		assert_ok(arena_visit(arena, size_class, count_unleased, &lost));
		count_unleased_units(arena, size_class, &lost);
		for (uint32_t id = shared->cached; id != NO_BLOCK; id = block.state->next_free) {
			assert_ok(arena_find(arena, id, &block));
			assert_true(block.state->owner == OWNER_NONE && blocks--);
			lost--;
		}
	}
	assert_ok(progress_add(&queue->upkeep, -1));
	progress_schedule(&queue->upkeep, NS_PER_S);
	return lost;
}

void audit(struct shmbuf_queue *queue)
{
	progress_remove(&queue->upkeep);
	queue_upkeep(queue, true);
	assert_false(queue->arena->header->sweep_wanted);
	assert_int_equal(count_lost_blocks(queue), 0);
	assert_int_equal(info_of(queue).memory, resident_bytes(queue));
	assert_int_equal(queue->arena->header->idle, 0);
}
