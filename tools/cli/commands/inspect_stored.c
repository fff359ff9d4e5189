/* Files and stored entries. */
#include "codecs/files/load.h"
#include "tools/cli/commands/inspect.h"
#include "tools/cli/files.h"
#include "tools/cli/proc/pages.h"
#include "tools/cli/render/entries.h"
#include "tools/cli/render/progress.h"
#include "tools/cli/render/statistics.h"
#include "tools/cli/render/tensors.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Gives how many there are in all, from the end of the first. */
static int64_t count_messages(struct reader *reader)
{
	int64_t count = 1;

	for (; reader->input.position < reader->input.file.size; count++) {
		struct shmbuf_file_info info;

		if (check(describe_next_message(reader, &info)))
			return -1;
		shmbuf_file_info_release(&info);
	}
	return count;
}

static int add_table(struct inspection *inspection, struct reader *reader)
{
	const char *only = inspection->request->tensor;
	json_t *report = inspection->report, *rows;
	struct shmbuf_file_info info;
	uint64_t decoded = 0;

	if (check(describe_next_message(reader, &info)))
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
	put(report, "ratio", json_ratio(decoded, reader->input.position - reader->start));
	put(report, "meta_bytes", json_amount(info.table.meta_size));
	if (info.table.meta_size)
		json_object_set_new(report, "meta",
				    json_stringn(info.table.meta, info.table.meta_size));
	shmbuf_file_info_release(&info);
	if (only && !json_array_size(rows))
		return refuse("'%s' has no tensor '%s'", inspection->request->operands[0], only);

	int64_t messages = count_messages(reader);

	if (messages > 1)
		put(report, "messages", json_integer(messages));
	return messages < 0 ? -1 : 0;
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

static int add_values(struct inspection *inspection, struct reader *reader)
{
	struct shmbuf_load_options options = { .mapping = SHMBUF_MAP_ALWAYS, .encoded = true };
	const struct request *request = inspection->request;
	struct shmbuf_message message;

	if (request->output && json_object_get(inspection->report, "messages"))
		return refuse("-o exports one message, but '%s' holds several; convert it instead",
			      inspection->name);
	if (check(load_next_message(reader, &options, &message)))
		return -1;

	int err = request->has[OPTION_STATS] ? add_file_statistics(inspection, &message) : 0;

	if (!err && request->output)
		err = save_message(request, &message);
	shmbuf_message_release(&message);
	return err;
}

static int read_path(struct inspection *inspection, const char *path,
		     int (*add)(struct inspection *inspection, struct reader *reader))
{
	struct reader reader;
	int err = check(reader_open(&reader, (struct shmbuf_file_end){ path, -1 }, SHMBUF_FOREVER));

	if (!err)
		err = add(inspection, &reader);
	reader_close(&reader);
	return err;
}

static int inspect_path(struct inspection *inspection, const char *path)
{
	bool wants_values = inspection->request->has[OPTION_STATS] || inspection->request->output;
	struct stat info;

	if (wants_values && !stat(path, &info) && S_ISFIFO(info.st_mode))
		return refuse(
			"--stats and -o read their input twice, and so need a file, not a pipe");
	if (read_path(inspection, path, add_table))
		return -1;
	return wants_values ? read_path(inspection, path, add_values) : 0;
}

int inspect_file(struct inspection *inspection)
{
	put(inspection->report, "name", json_text(inspection->name));
	if (check_input(inspection->name))
		return -1;
	return inspect_path(inspection,
			    is_standard_stream(inspection->name) ? "/dev/stdin" : inspection->name);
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
