/* Writes a message into an arena's blocks, and reads it back. */
#include "ipc/queue/item.h"

#include "ipc/queue/held.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/block.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

/* Up to here one thread copies sooner than several, as the consumer spins on a helper's core. */
#define LONGEST_PLAIN_COPY (2 * MIB)

/* From here up a copy may bypass the caches. A few in each round try the way that was slower. */
#define SHORTEST_STREAMED_COPY (512 * KIB)
#define COPIES_PER_ROUND 128
#define TRIALS_PER_ROUND 2

/*
 * The start of an item's block. After the entries come the names and any structure, with NULs, and
 * then the meta.
 */
struct item {
	uint64_t count, names_size, meta_size;
	struct item_entry {
		uint64_t encoded_size;
		uint32_t block;
		uint8_t dtype, rank, codec;
		int64_t shape[SHMBUF_MAX_RANK];
	} entries[];
};

static int fail_damaged_item(void)
{
	return fail(EBADMSG, "an item in the queue is damaged");
}

static uint64_t names_offset(uint64_t count)
{
	return sizeof(struct item) + count * sizeof(struct item_entry);
}

uint64_t item_block_size(const struct shmbuf_message *message, size_t index)
{
	if (index && message->entries[index - 1].tensor.device != SHMBUF_CPU)
		return class_size(TICKET_CLASS);

	uint64_t size = index ? shmbuf_tensor_nbytes(&message->entries[index - 1].tensor)
			      : names_offset(message->count) + message->meta_size;

	for (size_t i = 0; !index && i < message->count; i++)
		size += strlen(message->entries[i].name) + 1;
	if (!index && message->structure)
		size += strlen(message->structure) + 1;
	return MAX(size, class_size(FIRST_DATA_CLASS));
}

bool item_tensor_block(const struct arena_block *block, size_t index, uint32_t *out)
{
	const volatile struct item *item = (const struct item *)block->data;

	if (names_offset(index + 1) > block->capacity || index >= item->count)
		return false;
	*out = item->entries[index].block;
	return true;
}

static int describe_entry(struct shmbuf_tensor *out, const struct item_entry *entry, char *data)
{
	int err = tensor_describe(out, entry->dtype, entry->rank, entry->shape);

	out->data = data;
	out->codec = entry->codec;
	out->encoded_size = entry->encoded_size;
	return err;
}

/*
 * Between cores that share no cache, streaming takes under half the time of winning each line from
 * the last consumer. Between those that do, it only makes the consumer read from memory. A virtual
 * machine cannot tell which it has, and that changes, so both ways are timed.
 */
static void copy_the_faster_way(char *to, const void *from, uint64_t size)
{
	static _Atomic uint64_t ns_per_mib[2], count; /* a lost update only mistunes one copy */
	const struct block_kernels *kernels = ISA_SELECT(block_kernels);
	bool is_trial = count++ % COPIES_PER_ROUND < TRIALS_PER_ROUND;
	bool streams = (ns_per_mib[false] > ns_per_mib[true] * 3 / 2) != is_trial;
	int64_t start_ns = now_ns();

	if (streams) {
		kernels->stream(to, from, size);
		kernels->stream_end();
	} else {
		memcpy(to, from, size);
	}

	/* It rises slowly, as one copy may have been preempted. */
	uint64_t cost = (now_ns() - start_ns) * MIB / size, known = ns_per_mib[streams];

	ns_per_mib[streams] = known ? MIN(cost, known * 5 / 4) : cost;
}

static int write_tensor(struct item_entry *entry, const struct arena_block *block,
			const struct shmbuf_tensor *from, struct gpu_put *gpu)
{
	uint64_t size = shmbuf_tensor_nbytes(from);
	struct shmbuf_tensor to;

	*entry = (struct item_entry){ from->encoded_size, block->id, from->dtype, from->rank,
				      from->codec };
	memcpy(entry->shape, from->shape, from->rank * sizeof(*from->shape));
	if (from->device != SHMBUF_CPU)
		return gpu_lend(gpu, from, block);
	if (size && size <= LONGEST_PLAIN_COPY && shmbuf_tensor_is_contiguous(from)) {
		if (size < SHORTEST_STREAMED_COPY)
			memcpy(block->data, from->data, size);
		else
			copy_the_faster_way(block->data, from->data, size);
		return 0;
	}

	int err = describe_entry(&to, entry, block->data);

	return err ? err : shmbuf_tensor_copy(&to, from, NULL);
}

int item_write(const struct arena_block *blocks, const struct shmbuf_message *message,
	       struct gpu_put *gpu)
{
	struct item *item = (struct item *)blocks[0].data;
	char *names = blocks[0].data + names_offset(message->count), *end = names;

	for (size_t i = 0; i < message->count; i++) {
		int err = write_tensor(&item->entries[i], &blocks[i + 1],
				       &message->entries[i].tensor, gpu);

		if (err)
			return err;
		end = stpcpy(end, message->entries[i].name) + 1;
	}
	if (message->structure)
		end = stpcpy(end, message->structure) + 1;
	*item = (struct item){ message->count, end - names, message->meta_size };
	if (message->meta_size)
		memcpy(end, message->meta, message->meta_size);
	return 0;
}

static int read_tensor(struct item_reader *reader, struct lease *lease, struct item_entry entry,
		       size_t index)
{
	struct shmbuf_tensor *out = &reader->message.entries[index].tensor;
	struct held_block **held = &reader->tensor_blocks[index];
	struct arena_block block;
	int err = arena_find(lease->arena, entry.block, &block);

	if (err)
		return err;
	if (describe_entry(out, &entry, block.data))
		return fail_damaged_item();
	if (class_of(block.id) == TICKET_CLASS)
		return gpu_borrow(reader->gpu, lease, &block, out);
	if (shmbuf_tensor_nbytes(out) > block.capacity)
		return fail_damaged_item();
	*held = malloc(sizeof(**held));
	if (!*held)
		return fail_alloc();
	**held = (struct held_block){ block, shmbuf_tensor_nbytes(out) };
	err = shmbuf_buffer_wrap(block.data, (*held)->size, SHMBUF_CPU, held_release, *held,
				 &out->buffer);
	if (err)
		free(*held);
	return err;
}

int item_read(struct item_reader *reader, struct lease *lease)
{
	const struct item *shared = (const struct item *)reader->block.data;
	struct item item = *(const volatile struct item *)shared;
	struct shmbuf_message *message = &reader->message;
	uint64_t room = reader->block.capacity;

	if (item.count > SHMBUF_MAX_TENSORS || item.names_size > room || item.meta_size > room ||
	    names_offset(item.count) + item.names_size + item.meta_size > room)
		return fail_damaged_item();

	/* One allocation holds the entries, their blocks, the meta and the names. */
	size_t table_size = round_up(item.count * (sizeof(struct shmbuf_entry) + sizeof(void *)),
				     _Alignof(max_align_t));
	char *storage = message_reserve(message, table_size + item.meta_size + item.names_size + 1);

	if (!storage)
		return fail_alloc();
	message->entries = (struct shmbuf_entry *)storage;
	message->meta = item.meta_size ? storage + table_size : NULL;
	message->meta_size = item.meta_size;
	reader->tensor_blocks = (struct held_block **)(message->entries + item.count);
	reader->shared_meta = (const char *)shared + names_offset(item.count) + item.names_size;

	char *name = storage + table_size + item.meta_size, *end = name + item.names_size;

	memcpy(name, reader->shared_meta - item.names_size, item.names_size);
	*end = '\0';
	for (size_t i = 0; i < item.count; i++, message->count++) {
		if (name >= end)
			return fail_damaged_item();
		message->entries[i].name = name;
		name += strlen(name) + 1;

		int err = read_tensor(reader, lease, shared->entries[i], i);

		if (err)
			return err;
	}
	message->structure = name < end ? name : NULL;
	return 0;
}

void item_claim(struct item_reader *reader, struct lease *lease)
{
	struct shmbuf_message *message = &reader->message;

	for (size_t i = 0; i < message->count; i++) {
		if (message->entries[i].tensor.device != SHMBUF_CPU)
			gpu_claim(message->entries[i].tensor.buffer, lease);
		else
			held_claim(reader->tensor_blocks[i], lease);
	}
	if (message->meta_size)
		memcpy((void *)message->meta, reader->shared_meta, message->meta_size);
	arena_free(lease->arena, &reader->block);
}
