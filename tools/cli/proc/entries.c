/* Stored entries, and who maps them, as rows of a report. */
#include "cli/proc/survey.h"

#include <glob.h>
#include <sys/stat.h>
#include <time.h>

#define SUFFIX ".shmbuf"
#define DEFAULT_STORES "{/dev/shm," P_tmpdir "}/shmbuf-[0-9]*"

static json_t *describe_entry(const char *path, uint64_t inode, uint64_t size,
			      const struct memory *mapped)
{
	int length = (int)(strlen(path) - strlen(SUFFIX));
	const char *slash = memrchr(path, '/', length);
	int folder = slash ? (int)(slash - path) : -1;
	char *name = format_text("%.*s", length - folder - 1, path + folder + 1);
	json_t *row = json_object();

	for (char *at = name; *at; at++)
		if (*at == SHMBUF_STORE_SLASH)
			*at = '/';
	put(row, "name", json_text(name));
	free(name);
	put(row, "directory", json_format("%.*s", MAX(folder, 0), path));
	put(row, "inode", json_amount(inode));
	put(row, "size", json_amount(size));
	put(row, "mapped_by", mapped ? describe_keepers(mapped) : json_array());
	return row;
}

json_t *describe_entry_file(const struct survey *survey, const char *path)
{
	struct stat info;

	if (lstat(path, &info) || !S_ISREG(info.st_mode))
		return NULL;

	json_t *row = describe_entry(path, info.st_ino, info.st_size,
				     survey_find_memory(survey, SHMBUF_SHARED_ENTRY, info.st_ino));

	put(row, "state", json_string("stored"));
	put(row, "uid", json_integer(info.st_uid));
	put(row, "age_seconds", json_integer(MAX(time(NULL) - info.st_mtime, 0)));
	return row;
}

json_t *describe_mapped_entry(__attribute__((unused)) const struct survey *survey,
			      const struct memory *memory)
{
	const struct shmbuf_status_file *file = memory->holds.items->file;
	json_t *row = describe_entry(file->path, memory->id, memory->size, memory);

	put(row, "state", json_string(file->removed ? "removed" : "mapped"));
	return row;
}

static void add_own_store(json_t *rows, const struct survey *survey, json_t *notes)
{
	char path[SHMBUF_MAX_STORE_PATH];
	struct shmbuf_store_entry *entries;
	size_t count;

	if (shmbuf_store_list(&entries, &count)) {
		append(notes, json_format("Left out the store: %s.", shmbuf_last_error()));
		return;
	}
	for (size_t i = 0; i < count; i++)
		if (!shmbuf_store_path(entries[i].name, path))
			append(rows, describe_entry_file(survey, path));
	free(entries);
}

static void add_other_stores(json_t *rows, const struct survey *survey, json_t *notes)
{
	struct shmbuf_store_info own = { 0 };
	glob_t stores = { 0 };

	shmbuf_store_get_info(&own);
	glob(DEFAULT_STORES, GLOB_BRACE | GLOB_ONLYDIR, NULL, &stores);
	for (size_t i = 0; i < stores.gl_pathc; i++) {
		const char *folder = stores.gl_pathv[i];
		glob_t files = { 0 };
		uint64_t uid;

		if (!parse_number(strchr(basename(folder), '-') + 1, &uid) || uid == geteuid() ||
		    !strcmp(folder, own.directory))
			continue;
		if (access(folder, R_OK | X_OK))
			append(notes, json_format("Not allowed to list the store %s.", folder));
		glob(short_format("%s/*" SUFFIX, folder).text, GLOB_PERIOD, NULL, &files);
		for (size_t j = 0; j < files.gl_pathc; j++)
			append(rows, describe_entry_file(survey, files.gl_pathv[j]));
		globfree(&files);
	}
	globfree(&stores);
}

static bool is_taken(const struct survey *survey, const struct filter *filter, const json_t *row)
{
	const char *name = text_at(row, "name");
	const json_t *owner = json_object_get(row, "uid");

	FOR_EACH_ROW(mapper, json_object_get(row, "mapped_by"))
		if (filter_takes(filter, survey_find_process(survey, (int)amount_at(mapper, "pid")),
				 name))
			return true;
	return !filter->pid && filter_matches_name(filter, name) &&
	       (!filter->has_user || (owner && json_integer_value(owner) == filter->user));
}

json_t *describe_entries(const struct survey *survey, const struct filter *filter, json_t *notes)
{
	bool *listed = NEW_ARRAY(bool, survey->memories.count);
	json_t *rows = json_array();

	add_own_store(rows, survey, notes);
	add_other_stores(rows, survey, notes);
	FOR_EACH_ROW(row, rows) {
		const struct memory *memory =
			survey_find_memory(survey, SHMBUF_SHARED_ENTRY, amount_at(row, "inode"));

		if (memory)
			listed[memory - survey->memories.items] = true;
	}
	FOR_EACH(memory, survey->memories)
		if (memory->kind == SHMBUF_SHARED_ENTRY && !listed[memory - survey->memories.items])
			append(rows, describe_mapped_entry(survey, memory));
	free(listed);
	for (size_t i = json_array_size(rows); i--;)
		if (!is_taken(survey, filter, json_array_get(rows, i)))
			json_array_remove(rows, i);
	sort_by_figure(rows, "size");
	return rows;
}
