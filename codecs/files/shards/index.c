/* Parses an index: a JSON object whose "weight_map" gives each tensor's file. */
#include "codecs/files/shards/shards.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define SHORTEST_ENTRY "\"\":\"\""

/* Unescapes into `*strings`, which has room: no string is longer than its text. */
static bool scan_string(struct json *json, char **strings, const char **out)
{
	size_t length;

	*out = *strings;
	if (!json_read_string(json, *strings, json->end - json->at, &length) ||
	    strlen(*out) != length)
		return false;
	*strings += length + 1;
	return true;
}

static bool scan_map(struct json *json, struct shard_index *index)
{
	bool good = json_accept(json, "{");
	char *strings = index->strings;

	while (json_next(json, "}", index->count, &good)) {
		struct index_entry *entry = &index->entries[index->count++];

		*entry = (struct index_entry){ 0 };
		good = scan_string(json, &strings, &entry->tensor) && json_accept(json, ":") &&
		       scan_string(json, &strings, &entry->file);
	}
	return good;
}

static int scan_index(struct shard_index *index, const char *text, size_t size)
{
	struct json json = { text, text + size };
	bool has_map = false;

	json_accept(&json, BYTE_ORDER_MARK);

	bool good = json_accept(&json, "{");

	for (size_t i = 0, length; json_next(&json, "}", i, &good); i++) {
		char key[16];

		good = json_read_key(&json, key, sizeof(key), &length);

		const char *value = json.at;
		bool is_map = good && length == strlen(key) && !strcmp(key, "weight_map");

		good = good && (is_map ? !has_map && scan_map(&json, index) : json_skip(&json));
		has_map |= is_map;
		if (good && !strcmp(key, "metadata"))
			index->metadata = (struct json){ value, json.at };
	}
	if (!good || !json_accept(&json, "") || json.at != json.end)
		return fail(EBADMSG, "it is malformed JSON, or no index of shards, at byte %td",
			    json.at - text);
	return has_map ? 0 : fail(EBADMSG, "it is JSON with no weight_map, so no index of shards");
}

/* Links may lead anywhere, as they do in Hugging Face's cache. An index alone may not. */
static bool stays_in_folder(const char *file)
{
	return *file && *file != '/' && strcmp(file, "..") != 0 && strncmp(file, "../", 3) != 0 &&
	       !strstr(file, "/../") && !ends_with(file, "/..");
}

static int compare_files(const void *a, const void *b)
{
	return strcmp(((const struct index_entry *)a)->file, ((const struct index_entry *)b)->file);
}

static int number_shards(struct shard_index *index)
{
	index->files = malloc((index->count + 1) * sizeof(*index->files));
	if (!index->files)
		return fail_alloc();
	qsort(index->entries, index->count, sizeof(*index->entries), compare_files);
	for (size_t i = 0; i < index->count; i++) {
		struct index_entry *entry = &index->entries[i];

		if (!i || compare_files(entry, entry - 1)) {
			if (!stays_in_folder(entry->file))
				return fail(EBADMSG, "its shard '%.256s' is outside its folder",
					    entry->file);
			index->files[index->shard_count++] = entry->file;
		}
		entry->shard = index->shard_count - 1;
	}
	return 0;
}

int index_parse(struct shard_index *out, const char *text, size_t size)
{
	out->strings = malloc(size + 1);
	out->entries = malloc((size / strlen(SHORTEST_ENTRY) + 1) * sizeof(*out->entries));

	int err = out->strings && out->entries ? scan_index(out, text, size) : fail_alloc();

	if (!err)
		err = number_shards(out);
	if (err)
		return err;
	qsort(out->entries, out->count, sizeof(*out->entries), compare_strings);
	for (size_t i = 1; i < out->count; i++)
		if (!compare_strings(&out->entries[i - 1], &out->entries[i]))
			return fail(EBADMSG, "it lists the tensor '%.256s' twice",
				    out->entries[i].tensor);
	return 0;
}

void index_release(struct shard_index *index)
{
	free(index->entries);
	free(index->files);
	free(index->strings);
}

struct index_entry *index_find(const struct shard_index *index, const char *tensor)
{
	return bsearch(&(struct index_entry){ tensor }, index->entries, index->count,
		       sizeof(*index->entries), compare_strings);
}
