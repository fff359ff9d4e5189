/* inspect: works out what its operand names, and reports on that and its tensors. */
#include "cli/command.h"
#include "cli/proc/survey.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#define REUSED "it was released while it was being read"

struct inspection {
	const struct request *request;
	struct survey survey;
	const char *name; /* the operand, less any "kind:" before it */
	uint64_t number;  /* the same, if it is one; else 0 */
	json_t *report;

	/* What the operand was found to be, if one of these. */
	const struct shmbuf_status *process;
	const struct memory *memory;

	/* Of a file or an entry. */
	const char *path;
	struct stat file;
	struct shmbuf_file_info info;
};

static void add_block_statistics(json_t *row, const struct block *block)
{
	struct shmbuf_tensor tensor = { 0 };
	const char *obstacle = block_map_tensor(block, &tensor);
	json_t *figures = json_object();

	if (!obstacle)
		add_statistics(figures, &tensor);
	if (!obstacle && block_was_released(block))
		obstacle = REUSED;
	if (obstacle)
		put(row, "stats_error", json_text(obstacle));
	else
		json_object_update(row, figures);
	json_decref(figures);
	shmbuf_tensor_release(&tensor);
}

/* The tensor is copied and then compared, so that a write by its process cannot tear the export. */
static int export_block(const struct request *request, const struct block *block)
{
	struct shmbuf_entry entry = { *block->buffer->name ? block->buffer->name : SHMBUF_UNNAMED };
	struct shmbuf_tensor live;
	const char *obstacle = block_map_tensor(block, &live);
	size_t size = shmbuf_tensor_nbytes(&live);

	if (!obstacle && shmbuf_tensor_clone(&entry.tensor, &live, NULL, NULL))
		obstacle = shmbuf_last_error();
	if (!obstacle && size && memcmp(entry.tensor.data, live.data, size) != 0)
		obstacle = "it changed while it was being read; stop its process first";
	if (!obstacle && block_was_released(block))
		obstacle = REUSED;

	int err = obstacle ? refuse("cannot export '%s': %s", entry.name, obstacle)
			   : save_message(request, &(struct shmbuf_message){ &entry, 1 });

	shmbuf_tensor_release(&entry.tensor);
	shmbuf_tensor_release(&live);
	return err;
}

static struct short_text address_of(const struct block *block)
{
	return short_format("@%" PRIu64 "+%" PRIu64, block->memory->id, block->buffer->offset);
}

static bool is_asked_for(const struct request *request, const struct block *block)
{
	FOR_EACH(name, request->tensors)
		if (!strcmp(*name, block->buffer->name) || !strcmp(*name, address_of(block).text))
			return true;
	return !request->tensors.count;
}

static bool belongs(const struct inspection *inspection, const struct block *block)
{
	const struct handle *last = &block->handles.items[block->handles.count - 1];

	FOR_EACH(handle, block->handles)
		if (handle->process == inspection->process)
			return true;
	if (inspection->process || inspection->memory)
		return block->memory == inspection->memory;
	/* A block does not record its channel: take all that its processes lent or borrowed. */
	return last->buffer->role != SHMBUF_ROLE_HELD &&
	       has_channel(last->process, inspection->name);
}

static int add_tensors(struct inspection *inspection)
{
	const struct request *request = inspection->request;
	const struct block *last = NULL;
	json_t *rows = json_array();

	put(inspection->report, "tensors", rows);
	FOR_EACH(block, inspection->survey.blocks) {
		if (!belongs(inspection, block) || !is_asked_for(request, block))
			continue;

		json_t *row = describe_block(&inspection->survey, block);

		put(row, "id", json_string(address_of(block).text));
		if (request->has[OPTION_STATS])
			add_block_statistics(row, block);
		append(rows, row);
		last = block;
	}
	sort_by_figure(rows, "bytes");
	if (!last && request->tensors.count)
		return refuse("'%s' has no tensor '%s'", request->operands[0],
			      *request->tensors.items);
	if (!request->output)
		return 0;
	if (!last)
		return refuse("'%s' has no tensor to export", request->operands[0]);
	if (json_array_size(rows) > 1)
		return refuse("-o exports one tensor, but there are %zu; choose with --tensor, by "
			      "name or by an ID such as %s",
			      json_array_size(rows), address_of(last).text);
	return export_block(request, last);
}

static void add_traffic(struct inspection *inspection, const struct filter *filter)
{
	put(inspection->report, "channels", describe_channels(&inspection->survey, filter));
	put(inspection->report, "links", describe_flows(&inspection->survey, filter));
	put(inspection->report, "stalls", describe_stalls(&inspection->survey, filter));
}

static int inspect_process(struct inspection *inspection)
{
	const struct survey *survey = &inspection->survey;
	const struct filter *filter = &(struct filter){ inspection->process->pid };
	json_t *report = inspection->report, *own_row = describe_processes(survey, filter);

	json_object_update(report, json_array_get(own_row, 0));
	json_decref(own_row);
	put(report, "pools", describe_pools(survey, filter));
	put(report, "segments",
	    describe_each(survey, SHMBUF_SHARED_SEGMENT, filter, describe_segment_fully));
	put(report, "queues", describe_each(survey, SHMBUF_SHARED_QUEUE, filter, describe_queue));
	put(report, "datasets",
	    describe_each(survey, SHMBUF_SHARED_DATASET, filter, describe_dataset));
	put(report, "entries",
	    describe_each(survey, SHMBUF_SHARED_ENTRY, filter, describe_mapped_entry));
	put(report, "groups", describe_groups(survey, filter));
	add_traffic(inspection, filter);
	return add_tensors(inspection);
}

static int inspect_segment(struct inspection *inspection)
{
	json_object_update_new(inspection->report,
			       describe_segment_fully(&inspection->survey, inspection->memory));
	return add_tensors(inspection);
}

static bool asks_for_tensors(const struct request *request)
{
	return request->output || request->tensors.count || request->has[OPTION_STATS];
}

static int inspect_queue(struct inspection *inspection)
{
	const struct survey *survey = &inspection->survey;
	const struct memory *queue =
		survey_find_memory(survey, SHMBUF_SHARED_QUEUE, inspection->number);
	struct short_text name = memory_name(queue);
	json_t *stalls = json_array();

	put(inspection->report, "stalls", stalls);
	if (asks_for_tensors(inspection->request))
		return refuse("a queue's items can be read only by its own processes");
	json_object_update_new(inspection->report, describe_queue(survey, queue));
	add_queue_stalls(stalls, survey, &(struct filter){ .name = name.text });
	return 0;
}

static int inspect_group(struct inspection *inspection)
{
	struct filter filter = { .name = inspection->name };
	json_t *stalls = json_array();

	put(inspection->report, "name", json_text(inspection->name));
	put(inspection->report, "groups", describe_groups(&inspection->survey, &filter));
	put(inspection->report, "stalls", stalls);
	if (asks_for_tensors(inspection->request))
		return refuse("a group has no tensors of its own; inspect one of its processes");
	add_group_stalls(stalls, &inspection->survey, &filter);
	return 0;
}

static int inspect_channel(struct inspection *inspection)
{
	put(inspection->report, "name", json_text(inspection->name));
	add_traffic(inspection, &(struct filter){ .name = inspection->name });
	return add_tensors(inspection);
}

/* Counts the first message, which has been read, and those after it. */
static int64_t count_messages(struct shmbuf_reader *reader)
{
	for (int64_t count = 1;; count++) {
		struct shmbuf_file_info info;
		int err = shmbuf_reader_describe(reader, &info);

		if (err)
			return err == -EPIPE ? count : check(err);
		shmbuf_file_info_release(&info);
	}
}

static int add_table(struct inspection *inspection, struct shmbuf_reader *reader)
{
	json_t *report = inspection->report, *rows = json_array();
	struct shmbuf_file_info *info = &inspection->info;
	uint64_t decoded = 0;

	put(report, "tensors", rows);
	if (check(shmbuf_reader_describe(reader, info)))
		return -1;
	for (size_t i = 0; i < info->table.count; i++) {
		const struct shmbuf_entry *entry = &info->table.entries[i];
		const struct shmbuf_stored *stored = &info->stored[i];

		json_t *row = describe_tensor(entry->name, &entry->tensor, stored->codec,
					      stored->stored_size);

		put(row, "lossy", json_boolean(stored->lossy));
		if (stored->tied_to)
			put(row, "tied_to", json_text(stored->tied_to));
		else
			decoded += stored->size;
		append(rows, row);
	}
	put(report, "format", json_string(shmbuf_format_name(info->format)));
	put(report, "size", json_amount(info->file_size));
	put(report, "decoded_bytes", json_amount(decoded));
	put(report, "ratio",
	    inspection->request->tensors.count ? json_null()
					       : json_ratio(decoded, info->message_size));
	put(report, "meta_bytes", json_amount(info->table.meta_size));
	if (info->table.meta_size)
		json_object_set_new(report, "meta",
				    json_stringn(info->table.meta, info->table.meta_size));
	if (info->table.structure) {
		put(report, "structure", json_text(info->table.structure));
		put(report, "structure_bytes", json_amount(strlen(info->table.structure)));
	}
	shmbuf_reader_select(reader, NULL);

	int64_t messages = S_ISREG(inspection->file.st_mode) ? count_messages(reader) : 1;

	if (messages > 1)
		put(report, "messages", json_integer(messages));
	return messages < 0 ? -1 : 0;
}

/* Holds one tensor at a time. A tie has the statistics of its first name. */
static int add_values(struct inspection *inspection, struct shmbuf_reader *reader)
{
	struct shmbuf_load_options options = { .encoded = true };
	const struct shmbuf_message *table = &inspection->info.table;
	const json_t *rows = json_object_get(inspection->report, "tensors");
	uint64_t done = 0, total = measure_message(table).decoded;
	json_t *positions = index_by_name(table);
	int err = 0;

	progress_begin("reading", PROGRESS_BYTES);
	for (size_t i = 0; i < table->count && !err; i++) {
		const char *tied_to = inspection->info.stored[i].tied_to;
		struct shmbuf_tensor tensor = { 0 };

		done += inspection->info.stored[i].size;
		if (tied_to) {
			json_object_update_missing(
				json_array_get(rows, i),
				json_array_get(rows, amount_at(positions, tied_to)));
			continue;
		}
		err = check(shmbuf_reader_read_tensor(reader, table->entries[i].name, &options,
						      &tensor));
		/* The table was read first, so it must still be that of these values. */
		if (!err)
			err = check_unchanged(inspection->path, &inspection->file);
		if (!err)
			add_statistics(json_array_get(rows, i), &tensor);
		progress_show(done, total);
		shmbuf_tensor_release(&tensor);
	}
	json_decref(positions);
	progress_clear();
	return err;
}

static int read_file(struct inspection *inspection,
		     int (*add)(struct inspection *inspection, struct shmbuf_reader *reader))
{
	struct shmbuf_reader *reader = NULL;
	int err = open_input(inspection->request, inspection->path, &reader);

	if (!err)
		err = add(inspection, reader);
	shmbuf_reader_close(reader);
	return err;
}

static int inspect_path(struct inspection *inspection, const char *path)
{
	const struct request *request = inspection->request;

	inspection->path = path;
	if (!stat(path, &inspection->file) && S_ISFIFO(inspection->file.st_mode) &&
	    (request->has[OPTION_STATS] || request->output))
		return refuse(
			"--stats and -o read their input twice, and so need a file, not a pipe");
	if (read_file(inspection, add_table))
		return -1;
	if (request->output && json_object_get(inspection->report, "messages"))
		return refuse("-o exports one message, but '%s' holds several; convert it instead",
			      inspection->name);
	if (request->has[OPTION_STATS] && read_file(inspection, add_values))
		return -1;
	return request->output ? convert_file(request, path, request->output, NULL) : 0;
}

static int inspect_file(struct inspection *inspection)
{
	const struct request *request = inspection->request;
	struct shmbuf_file_end end;

	put(inspection->report, "name", json_text(inspection->name));
	if (input_end(inspection->name, &end))
		return -1;
	if (request->output && !request->tensors.count &&
	    check_replacement(request, inspection->name, request->output))
		return -1;
	return inspect_path(inspection, end.path ?: "/dev/stdin");
}

static int inspect_entry(struct inspection *inspection)
{
	char path[SHMBUF_MAX_STORE_PATH];

	if (check(shmbuf_store_path(inspection->name, path)))
		return -1;
	json_object_update_new(inspection->report, describe_entry_file(&inspection->survey, path));
	observe_pages(inspection->report, open(path, O_RDONLY | O_CLOEXEC));
	return inspect_path(inspection, path);
}

static bool is_process(struct inspection *inspection)
{
	inspection->process =
		survey_find_process(&inspection->survey, (int)MIN(inspection->number, INT_MAX));
	return inspection->process;
}

static bool is_segment(struct inspection *inspection)
{
	inspection->memory =
		survey_find_memory(&inspection->survey, SHMBUF_SHARED_SEGMENT, inspection->number);
	return inspection->memory;
}

static bool is_queue(struct inspection *inspection)
{
	return survey_find_memory(&inspection->survey, SHMBUF_SHARED_QUEUE, inspection->number);
}

static bool is_channel(struct inspection *inspection)
{
	FOR_EACH(process, inspection->survey.all.processes)
		if (has_channel(process, inspection->name))
			return true;
	return false;
}

static bool is_group(struct inspection *inspection)
{
	FOR_EACH(member, inspection->survey.members)
		if (!strcmp(member->rank->name, inspection->name))
			return true;
	return false;
}

static bool is_entry(struct inspection *inspection)
{
	char path[SHMBUF_MAX_STORE_PATH];

	return !shmbuf_store_path(inspection->name, path);
}

/* A path that may not be examined counts as a file, so that the read reports the denial. */
static bool is_file(struct inspection *inspection)
{
	struct stat info;

	if (is_standard_stream(inspection->name))
		return true;
	return stat(inspection->name, &info) ? errno == EACCES
					     : !S_ISSOCK(info.st_mode) && !S_ISDIR(info.st_mode);
}

static bool is_folder(struct inspection *inspection)
{
	struct stat info;

	return !stat(inspection->name, &info) && S_ISDIR(info.st_mode);
}

static const struct kind {
	const char *name, *prefix;
	bool (*exists)(struct inspection *inspection);
	int (*inspect)(struct inspection *inspection);
	bool yields; /* an earlier kind of the same name wins, and is no ambiguity */
} kinds[] = {
	{ "process", "pid:", is_process, inspect_process },
	{ "channel", "channel:", is_channel, inspect_channel },
	{ "group", "group:", is_group, inspect_group },
	{ "entry", "entry:", is_entry, inspect_entry },
	{ "file", "file:", is_file, inspect_file },
	{ "file", "file:", is_folder, inspect_file, true },
	{ "segment", "segment:", is_segment, inspect_segment, true },
	{ "queue", "queue:", is_queue, inspect_queue, true },
};

static bool names(struct inspection *inspection, const struct kind *kind, const char *name)
{
	inspection->name = name;
	if (!parse_number(name, &inspection->number))
		inspection->number = 0;
	return kind->exists(inspection);
}

static void explain_absence(const struct inspection *inspection, const char *operand)
{
	struct shmbuf_status status = { 0 };
	int err = shmbuf_status_read((pid_t)MIN(inspection->number, INT_MAX), 0, &status);

	if (!err || err == -ESRCH)
		complain("found no process, segment, channel, group, queue, stored entry or file "
			 "called '%s'",
			 operand);
	else if (err == -EACCES)
		complain("%s; %s", shmbuf_last_error(), remedy_for_denial());
	else
		check(err);
	shmbuf_status_release(&status);
}

static const struct kind *identify(struct inspection *inspection, const char *operand)
{
	const struct kind *found = NULL, *end = kinds + ARRAY_SIZE(kinds);

	for (const struct kind *kind = kinds; kind < end; kind++)
		if (starts_with(operand, kind->prefix) &&
		    names(inspection, kind, operand + strlen(kind->prefix)))
			return kind;
	for (const struct kind *kind = kinds; kind < end; kind++) {
		if ((found && kind->yields) || !names(inspection, kind, operand))
			continue;
		if (found) {
			complain("'%s' is ambiguous; say %s%s or %s%s", operand, found->prefix,
				 operand, kind->prefix, operand);
			return NULL;
		}
		found = kind;
	}
	if (!found)
		explain_absence(inspection, operand);
	return found;
}

static const struct column fields[] = {
	{ "kind", "kind" },
	{ "id", "id" },
	{ "pid", "pid", CELL_COUNT },
	{ "name", "name" },
	{ "user", "user" },
	{ "command", "command" },
	{ "stopped", "stopped" },
	{ "holds", "holds", CELL_BYTES },
	{ "owns", "owns", CELL_BYTES },
	{ "borrows", "borrows", CELL_BYTES },
	{ "keeps alive", "keeps_alive", CELL_BYTES },
	{ "directory", "directory" },
	{ "age", "age_seconds", CELL_SECONDS },
	{ "format", "format" },
	{ "messages", "messages", CELL_COUNT },
	{ "device", "device" },
	{ "device UUID", "device_uuid" },
	{ "size", "size", CELL_BYTES },
	{ "released", "released", CELL_BYTES },
	{ "budget", "budget", CELL_BYTES },
	{ "decoded", "decoded_bytes", CELL_BYTES },
	{ "ratio", "ratio", CELL_FIGURE },
	{ "live", "live", CELL_BYTES },
	{ "idle", "idle", CELL_BYTES },
	{ "on GPUs", "gpu", CELL_BYTES },
	{ "items", "items", CELL_COUNT },
	{ "limit", "max_items", CELL_COUNT },
	{ "last producer", "last_producer", CELL_PROCESSES },
	{ "last consumer", "last_consumer", CELL_PROCESSES },
	{ "waiting to put", "waiting_to_put", CELL_PROCESSES },
	{ "waiting to get", "waiting_to_get", CELL_PROCESSES },
	{ "waited", "waited_seconds", CELL_SECONDS },
	{ "retired", "retired" },
	{ "owner", "owner", CELL_PROCESSES },
	{ "owner is", "owner_state" },
	{ "pool", "pool" },
	{ "kept alive by", "kept_alive_by", CELL_PROCESSES },
	{ "mapped by", "mapped_by", CELL_PROCESSES },
	{ "NUMA asked", "placement" },
	{ "NUMA policy", "policy" },
	{ "NUMA observed", "nodes", CELL_NODES },
	{ "huge pages", "huge", CELL_BYTES },
	{ "pinned", "pinned", CELL_BYTES },
	{ "meta", "meta" },
	{ "structure", "structure_bytes", CELL_BYTES },
	{ "blocks", "map" },
	{ 0 },
};

static void print_report(const struct request *request, const json_t *report)
{
	print_fields(fields, report);
	if (json_object_get(report, "map"))
		printf("%-15s " BLOCK_MAP_LEGEND "\n", "");
	print_sections(stdout, report,
		       "pools segments blocks queues datasets entries channels links groups", 0);
	if (json_object_get(report, "messages"))
		puts("\nOnly the first message is shown.");
	print_sections(stdout, report,
		       request->has[OPTION_STATS] ? "tensors statistics stalls" : "tensors stalls",
		       0);
}

static int run_inspect(const struct request *request)
{
	struct inspection inspection = { request };
	bool exports_here = request->output && is_standard_stream(request->output);

	if (survey_take(&inspection.survey, SHMBUF_STATUS_BUFFERS))
		return -1;

	const struct kind *kind = identify(&inspection, request->operands[0]);
	int err = -1;

	if (kind) {
		inspection.report = allocated(json_pack("{ss}", "kind", kind->name));
		err = kind->inspect(&inspection);
	}
	if (!err && !exports_here && request->has[OPTION_JSON])
		print_json(inspection.report);
	else if (!err && !exports_here)
		print_report(request, inspection.report);
	json_decref(inspection.report);
	shmbuf_file_info_release(&inspection.info);
	survey_release(&inspection.survey);
	return err;
}

const struct command inspect_command = {
	.name = "inspect",
	.operands = "PID|SEGMENT|NAME|FILE",
	.summary = "show the tensors of a process, channel, entry or file",
	.description =
		"Shows the tensors of a process, segment, channel, stored entry or file: what they "
		"are, who holds them and for how long, and where their memory lies. It reads /proc, "
		"so it works on a stopped process, and disturbs none. Of a group or a queue, it shows who has it and who waits.\n"
		"If a word could mean two things, put pid:, segment:, channel:, group:, queue:, entry: or file: "
		"before it. A tensor that is 'in transit' is in a queue, or has been released and "
		"not yet taken back by its owner.\n"
		"A segment is shown with the processes that keep it, its NUMA placement as asked "
		"for and as observed, its huge and pinned bytes, and a map of its blocks. A "
		"queue is shown with its memory, budget and items, and who last put and got. A "
		"file is described from its headers alone; of several messages, inspect gives "
		"their number and the first. RATIO is the decoded size over the stored one.\n"
		"A live tensor has the name under which it was last sent, cut to 79 bytes, or "
		"else its ID. A strided view is listed, but cannot be read. An export fails if "
		"the tensor is written to or released meanwhile, and --stats and -o fail if a "
		"file changes while they read it. --stats counts NaNs and infinities apart from "
		"the other values, and passes over complex dtypes and those that are only "
		"carried.",
	.examples = "shmbuf inspect model.safetensors --stats\n"
		    "shmbuf inspect 4711 --tensor batch -o batch.npy",
	.fewest_operands = 1,
	.most_operands = 1,
	.first_operand = OPERAND_ANYTHING,
	.options = {
		{ OPTION_STATS, "read the host tensors: minimum, maximum, mean, NaNs, infinities "
				"and a histogram" },
		{ OPTION_TENSOR, "only the tensor with this name or ID; may be repeated" },
		{ OPTION_OUTPUT, "export a host tensor, or all those of a file or an entry" },
		{ OPTION_FORCE, "replace the output whatever it holds; see 'shmbuf help convert'" },
		{ OPTION_JSON, "print one JSON object" },
	},
	.run = run_inspect,
};
