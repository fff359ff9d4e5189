/* Files and stored entries. */
#include "tools/cli/entries.h"
#include "tools/cli/files.h"
#include "tools/cli/inspect.h"
#include "tools/cli/pages.h"
#include "tools/cli/progress.h"
#include "tools/cli/statistics.h"
#include "tools/cli/tensors.h"

#include <fcntl.h>
#include <unistd.h>

static int add_table(struct inspection *inspection, const char *path)
{
	const char *only = inspection->request->tensor;
	json_t *report = inspection->report, *rows;
	struct shmbuf_file_info info;
	uint64_t decoded = 0;

	if (check(shmbuf_file_describe(path, &info)))
		return -1;
	put(report, "tensors", rows = json_array());
	for (size_t i = 0; i < info.table.count; i++) {
		const struct shmbuf_entry *entry = &info.table.entries[i];
		const struct shmbuf_stored *stored = &info.stored[i];

		decoded += stored->size;
		if (only && strcmp(only, entry->name) != 0)
			continue;

		json_t *row = describe_tensor(entry->name, &entry->tensor, stored->codec,
					      stored->stored_size);

		put(row, "lossy", json_boolean(stored->lossy));
		json_array_append_new(rows, row);
	}
	put(report, "format", json_string(shmbuf_format_name(info.format)));
	put(report, "size", json_amount(info.file_size));
	put(report, "decoded_bytes", json_amount(decoded));
	put(report, "ratio", json_ratio(decoded, info.file_size));
	put(report, "meta_bytes", json_amount(info.table.meta_size));
	if (info.table.meta_size)
		json_object_set_new(report, "meta",
				    json_stringn(info.table.meta, info.table.meta_size));
	shmbuf_file_info_release(&info);
	if (only && !json_array_size(rows))
		return refuse("'%s' has no tensor '%s'", inspection->request->operands[0], only);
	return 0;
}

static int add_file_statistics(struct inspection *inspection, const struct shmbuf_message *message)
{
	const json_t *rows = json_object_get(inspection->report, "tensors");
	struct shmbuf_message selected;
	uint64_t done = 0;

	if (select_tensors(inspection->request, message, &selected))
		return -1;
	if (selected.count != json_array_size(rows))
		return refuse("'%s' was replaced while it was being read", inspection->name);

	uint64_t total = measure_message(&selected).decoded;

	progress_begin("reading", PROGRESS_BYTES);
	for (size_t i = 0; i < selected.count; i++) {
		add_statistics(json_array_get(rows, i), &selected.entries[i].tensor);
		progress_show(done += decoded_size(&selected.entries[i].tensor), total);
	}
	progress_clear();
	return 0;
}

static int inspect_path(struct inspection *inspection, const char *path)
{
	struct shmbuf_load_options options = { .mapping = SHMBUF_MAP_ALWAYS, .encoded = true };
	const struct request *request = inspection->request;
	struct shmbuf_message message;

	if (add_table(inspection, path))
		return -1;
	if (!request->has[OPTION_STATS] && !request->output)
		return 0;
	if (check(shmbuf_file_load(path, &options, &message)))
		return -1;

	int err = request->has[OPTION_STATS] ? add_file_statistics(inspection, &message) : 0;

	if (!err && request->output)
		err = save_message(request, &message);
	shmbuf_message_release(&message);
	return err;
}

int inspect_file(struct inspection *inspection)
{
	put(inspection->report, "name", json_text(inspection->name));
	return inspect_path(inspection, inspection->name);
}

int inspect_entry(struct inspection *inspection)
{
	char path[SHMBUF_MAX_STORE_PATH];

	if (check(shmbuf_store_path(inspection->name, path)))
		return -1;
	json_object_update_new(inspection->report, describe_entry_file(&inspection->survey, path));

	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd >= 0) {
		observe_pages(inspection->report, fd);
		close(fd);
	}
	return inspect_path(inspection, path);
}
