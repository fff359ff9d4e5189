/* Matching the entries of a message by name. */
#include "codecs/match.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/structure.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

static int compare_entries(const void *a, const void *b)
{
	return strcmp((*(const struct shmbuf_entry *const *)a)->name,
		      (*(const struct shmbuf_entry *const *)b)->name);
}

int message_match(const struct shmbuf_message *message, const struct shmbuf_message *other,
		  const struct shmbuf_tensor **found)
{
	size_t i = 0;

	/* Two versions of one model usually have the same order. */
	for (; i < MIN(message->count, other->count) &&
	       !strcmp(message->entries[i].name, other->entries[i].name);
	     i++)
		found[i] = &other->entries[i].tensor;
	if (i == message->count)
		return 0;

	const struct shmbuf_entry **sorted = calloc(other->count + 1, sizeof(*sorted));

	if (!sorted)
		return fail_alloc();
	for (size_t j = 0; j < other->count; j++)
		sorted[j] = &other->entries[j];
	qsort(sorted, other->count, sizeof(*sorted), compare_entries);
	for (; i < message->count; i++) {
		const struct shmbuf_entry *entry = &message->entries[i];
		const struct shmbuf_entry **match =
			bsearch(&entry, sorted, other->count, sizeof(*sorted), compare_entries);

		found[i] = match ? &(*match)->tensor : NULL;
	}
	free(sorted);
	return 0;
}

int message_find_bytes(const struct shmbuf_message *message, bool **is_bytes)
{
	*is_bytes = NULL;
	if (!message_holds_bytes(message))
		return 0;

	const struct shmbuf_tensor **found = calloc(message->count + 1, sizeof(*found));
	struct shmbuf_message names = { 0 };

	*is_bytes = calloc(message->count + 1, sizeof(**is_bytes));
	if (!found || !*is_bytes) {
		free(found);
		return fail_alloc();
	}

	int err = message_list_bytes(message, &names);

	if (!err)
		err = message_match(message, &names, found);
	for (size_t i = 0; i < message->count && !err; i++)
		(*is_bytes)[i] = found[i];
	shmbuf_message_release(&names);
	free(found);
	return err;
}

/*
 * A tie is encoded under its first name; a base that lacks that one may have another. Bytes have no
 * base, since a receiver that applies deltas in place cannot change its own.
 */
int message_match_bases(const struct shmbuf_message *message, const uint32_t *ties,
			const struct shmbuf_message *base, const struct shmbuf_tensor ***bases)
{
	const struct shmbuf_tensor **found = calloc(message->count + 1, sizeof(*found));
	bool *is_bytes = NULL;

	free(*bases);
	*bases = found;
	if (!found)
		return fail_alloc();

	int err = message_match(message, base, found);

	if (!err)
		err = message_find_bytes(message, &is_bytes);
	for (size_t i = 0; i < message->count && !err; i++) {
		if (is_bytes && is_bytes[i])
			found[i] = NULL;
		else if (is_tied(ties, i) && !found[ties[i]])
			found[ties[i]] = found[i];
	}
	free(is_bytes);
	return err;
}

int message_find_bases(const struct shmbuf_message *message, const struct shmbuf_message *base,
		       const struct shmbuf_tensor ***bases)
{
	*bases = NULL;
	if (!base)
		return 0;

	uint32_t *ties;
	int err = message_check_table(base);

	if (err)
		return fail_within(err, "the base");
	err = message_find_ties(message, &ties);
	if (!err)
		err = message_match_bases(message, ties, base, bases);
	free(ties);
	return err;
}
