/* Building, checking and releasing a message. */
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/layout.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

/* Up to here, comparing every pair of names is quicker than hashing them. */
#define FEW_NAMES 5

/* More are sorted, which stays quick even for names that were chosen to have one hash. */
#define MOST_HASHED_NAMES 1024

#define GOLDEN_RATIO 0x9e3779b97f4a7c15

/* `storage` is a list of these, newest first. */
struct piece {
	struct piece *next;
	const struct shmbuf_entry *table; /* the entries that shmbuf_message_add() made last */
	size_t table_capacity;
	_Alignas(max_align_t) char bytes[];
};

void *message_reserve(struct shmbuf_message *message, size_t size)
{
	struct piece *newest = message->storage;
	struct piece *piece = malloc(sizeof(*piece) + size);

	if (!piece)
		return NULL;
	piece->next = newest;
	piece->table = newest ? newest->table : NULL;
	piece->table_capacity = newest ? newest->table_capacity : 0;
	message->storage = piece;
	return piece->bytes;
}

static int make_room_for_entry(struct shmbuf_message *message)
{
	struct piece *newest = message->storage;

	if (newest && newest->table == message->entries && message->count < newest->table_capacity)
		return 0;

	size_t capacity = 2 * message->count + 2;
	struct shmbuf_entry *entries = message_reserve(message, capacity * sizeof(*entries));

	if (!entries)
		return fail_alloc();
	if (message->count)
		memcpy(entries, message->entries, message->count * sizeof(*entries));
	newest = message->storage;
	newest->table = message->entries = entries;
	newest->table_capacity = capacity;
	return 0;
}

static int check_count(size_t count)
{
	if (count > SHMBUF_MAX_TENSORS)
		return fail(E2BIG, "%zu tensors in one message is past the limit of %d", count,
			    SHMBUF_MAX_TENSORS);
	return 0;
}

static int check_name(const char *name)
{
	if (!name)
		return fail(EINVAL, "a tensor has no name; \"\" will do");
	if (strnlen(name, SHMBUF_MAX_NAME + 1) > SHMBUF_MAX_NAME)
		return fail(E2BIG, "a tensor's name is past the limit of %d bytes",
			    SHMBUF_MAX_NAME);
	return 0;
}

static int check_meta_size(size_t size)
{
	if (size > SHMBUF_MAX_META)
		return fail(E2BIG, "%s of metadata is past the limit of %s", format_size(size).text,
			    format_size(SHMBUF_MAX_META).text);
	return 0;
}

SLOW_PATH static int check_structure(const char *structure)
{
	if (strnlen(structure, SHMBUF_MAX_STRUCTURE + 1) > SHMBUF_MAX_STRUCTURE)
		return fail(E2BIG, "a message's structure is past the limit of %s",
			    format_size(SHMBUF_MAX_STRUCTURE).text);
	return 0;
}

int shmbuf_message_add(struct shmbuf_message *message, const char *name,
		       struct shmbuf_tensor *tensor)
{
	int err = check_reserved(message);

	if (!err)
		err = check_name(name);
	if (!err)
		err = check_count(message->count + 1);
	if (!err)
		err = make_room_for_entry(message);
	if (err)
		return err;

	size_t size = strlen(name) + 1;
	char *kept = message_reserve(message, size);

	if (!kept)
		return fail_alloc();
	memcpy(kept, name, size);
	message->entries[message->count++] = (struct shmbuf_entry){ kept, *tensor };
	memset(tensor, 0, offsetof(struct shmbuf_tensor, shape));
	return 0;
}

int shmbuf_message_set_meta(struct shmbuf_message *message, const void *meta, size_t size)
{
	int err = check_reserved(message);
	void *kept = NULL;

	if (!err)
		err = check_meta_size(size);
	if (err)
		return err;
	if (size) {
		kept = message_reserve(message, size);
		if (!kept)
			return fail_alloc();
		memcpy(kept, meta, size);
	}
	message->meta = kept;
	message->meta_size = size;
	return 0;
}

int shmbuf_message_set_structure(struct shmbuf_message *message, const char *structure)
{
	int err = check_reserved(message);
	char *kept = NULL;

	if (!err && structure)
		err = check_structure(structure);
	if (err)
		return err;
	if (structure) {
		size_t size = strlen(structure) + 1;

		kept = message_reserve(message, size);
		if (!kept)
			return fail_alloc();
		memcpy(kept, structure, size);
	}
	message->structure = kept;
	return 0;
}

bool message_is_flat(const struct shmbuf_message *message)
{
	return !message->structure ||
	       !strncmp(message->structure, FLAT_STRUCTURE, strlen(FLAT_STRUCTURE));
}

struct shmbuf_tensor *shmbuf_message_find(const struct shmbuf_message *message, const char *name)
{
	for (size_t i = 0; i < message->count; i++)
		if (!strcmp(message->entries[i].name, name))
			return &message->entries[i].tensor;
	return NULL;
}

static int repeated(const char *name)
{
	return fail(EINVAL, "two tensors are called '%.256s'", name);
}

static int check_names_by_hash(const struct shmbuf_entry *entries, size_t count)
{
	uint16_t table[4 * MOST_HASHED_NAMES]; /* entries counted from 1, with linear probing */
	size_t size = 4 * count;

	memset(table, 0, size * sizeof(*table));
	for (size_t i = 0; i < count; i++) {
		const char *name = entries[i].name;
		size_t left = strlen(name);
		uint64_t hash = 0, word;

		for (; left >= sizeof(word); left -= sizeof(word), name += sizeof(word)) {
			memcpy(&word, name, sizeof(word));
			hash = (hash ^ hash >> 32 ^ word) * GOLDEN_RATIO;
		}
		while (left--)
			hash = (hash ^ hash >> 32 ^ (uint8_t)*name++) * GOLDEN_RATIO;

		size_t at = (hash >> 32) * size >> 32;

		for (; table[at]; at = at + 1 < size ? at + 1 : 0)
			if (!strcmp(entries[i].name, entries[table[at] - 1].name))
				return repeated(entries[i].name);
		table[at] = i + 1;
	}
	return 0;
}

SLOW_PATH static int check_names_differ(const struct shmbuf_entry *entries, size_t count)
{
	if (count <= FEW_NAMES) {
		for (size_t i = 1; i < count; i++)
			for (size_t j = 0; j < i; j++)
				if (*entries[i].name == *entries[j].name &&
				    !strcmp(entries[i].name, entries[j].name))
					return repeated(entries[i].name);
		return 0;
	}
	if (count <= MOST_HASHED_NAMES)
		return check_names_by_hash(entries, count);

	const char **names = malloc(count * sizeof(*names));
	int err = 0;

	if (!names)
		return fail_alloc();
	for (size_t i = 0; i < count; i++)
		names[i] = entries[i].name;
	qsort(names, count, sizeof(*names), compare_strings);
	for (size_t i = 1; i < count && !err; i++)
		if (!strcmp(names[i - 1], names[i]))
			err = repeated(names[i]);
	free(names);
	return err;
}

int message_check_table(const struct shmbuf_message *message)
{
	int err = check_reserved(message);

	if (!err)
		err = check_count(message->count);
	if (!err)
		err = check_meta_size(message->meta_size);
	if (!err && unlikely(message->structure))
		err = check_structure(message->structure);
	for (size_t i = 0; i < message->count && !err; i++)
		err = check_name(message->entries[i].name);
	if (!err && message->count > 1)
		err = check_names_differ(message->entries, message->count);
	return err;
}

int shmbuf_message_check(const struct shmbuf_message *message)
{
	int err = message_check_table(message);

	for (size_t i = 0; i < message->count && !err; i++) {
		err = shmbuf_tensor_check(&message->entries[i].tensor);
		if (err)
			error_prefix("tensor '%.256s'", message->entries[i].name);
	}
	return err;
}

static bool may_be_tied(const struct shmbuf_tensor *tensor)
{
	if (!tensor->data || tensor->flags & SHMBUF_SPENT || tensor->rank > SHMBUF_MAX_RANK)
		return false;
	for (int axis = 0; axis < tensor->rank; axis++)
		if (tensor->shape[axis] <= 0)
			return false;
	return true;
}

/* The stride of an axis of one element means nothing, and nor do those of an encoded tensor. */
static int64_t stride_of(const struct shmbuf_tensor *tensor, int axis)
{
	return tensor->codec == SHMBUF_RAW && tensor->shape[axis] > 1 ? tensor->strides[axis] : 0;
}

/* The layout counts too, as all the prefixes of one array have one address. */
static uint32_t hash_view(const struct shmbuf_tensor *tensor)
{
	uint64_t hash = (uintptr_t)tensor->data * GOLDEN_RATIO;

	for (int axis = 0; axis < tensor->rank; axis++)
		hash = ((hash + tensor->shape[axis]) * GOLDEN_RATIO + stride_of(tensor, axis)) *
		       GOLDEN_RATIO;
	return (hash ^ hash >> 29) * GOLDEN_RATIO >> 32;
}

SLOW_PATH int message_search_ties(const struct shmbuf_message *message, uint32_t **ties)
{
	size_t count = message->count, buckets = 4;
	int err = check_count(count);
	bool found = false;

	if (err)
		return err;
	while (buckets < 2 * count)
		buckets *= 2;

	/* After the result comes a hash table with linear probing, of entries counted from 1. */
	uint32_t *first = calloc(count + buckets, sizeof(*first));

	if (!first)
		return fail_alloc();
	for (size_t i = 0; i < count; i++) {
		const struct shmbuf_tensor *tensor = &message->entries[i].tensor;
		uint32_t *table = first + count;

		first[i] = i;
		if (!may_be_tied(tensor))
			continue;

		size_t at = hash_view(tensor) & (buckets - 1);

		while (table[at] &&
		       !tensors_are_same_view(tensor, &message->entries[table[at] - 1].tensor))
			at = (at + 1) & (buckets - 1);
		if (table[at])
			found = true;
		else
			table[at] = i + 1;
		first[i] = table[at] - 1;
	}
	if (found)
		*ties = first;
	else
		free(first);
	return 0;
}

MESSAGE_PATH void shmbuf_message_release(struct shmbuf_message *message)
{
	if (!message)
		return;
	for (size_t i = 0; i < message->count; i++)
		shmbuf_tensor_release(&message->entries[i].tensor);
	for (struct piece *piece = message->storage, *next; piece; piece = next) {
		next = piece->next;
		free(piece);
	}
	*message = (struct shmbuf_message){ 0 };
}
