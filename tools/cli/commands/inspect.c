/* Works out what the operand names, and prints its report. */
#include "tools/cli/commands/inspect.h"

#include "tools/cli/files.h"
#include "tools/cli/proc/blocks.h"
#include "tools/cli/render/entries.h"
#include "tools/cli/render/holdings.h"
#include "tools/cli/render/links.h"
#include "tools/cli/render/statistics.h"
#include "tools/cli/render/tensors.h"

#include <limits.h>
#include <sys/stat.h>

static bool is_process(const struct inspection *inspection)
{
	return inspection->number <= INT_MAX &&
	       survey_find_process(&inspection->survey, (int)inspection->number);
}

static bool is_segment(const struct inspection *inspection)
{
	return survey_find_memory(&inspection->survey, SEEN_SEGMENT, inspection->number);
}

static bool is_queue(const struct inspection *inspection)
{
	return survey_find_memory(&inspection->survey, SEEN_QUEUE, inspection->number);
}

static bool is_channel(const struct inspection *inspection)
{
	FOR_EACH(process, inspection->survey.processes) {
		FOR_EACH_RECORD(record, process, STATUS_CHANNEL) {
			if (!strcmp(record->channel.name, inspection->name))
				return true;
		}
	}
	return false;
}

static bool is_entry(const struct inspection *inspection)
{
	char path[SHMBUF_MAX_STORE_PATH];

	return !shmbuf_store_path(inspection->name, path);
}

/* One that may not be looked at counts, so that reading it says why. */
static bool is_file(const struct inspection *inspection)
{
	struct stat info;

	if (is_standard_stream(inspection->name))
		return true;
	return stat(inspection->name, &info) ? errno == EACCES
					     : !S_ISSOCK(info.st_mode) && !S_ISDIR(info.st_mode);
}

static const struct kind {
	const char *name, *prefix;
	bool (*exists)(const struct inspection *inspection);
	int (*inspect)(struct inspection *inspection);
	bool yields; /* to a pid that happens to be the same number */
} kinds[] = {
	{ "process", "pid:", is_process, inspect_process },
	{ "channel", "channel:", is_channel, inspect_channel },
	{ "entry", "entry:", is_entry, inspect_entry },
	{ "file", "file:", is_file, inspect_file },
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
	struct process process = { (int)MIN(inspection->number, INT_MAX) };

	process_read(&process, WITHOUT_BUFFERS);
	if (process.visibility == PROCESS_DENIED)
		complain("not allowed to look into process %d; %s", process.pid,
			 remedy_for_denial());
	else if (process.visibility == PROCESS_OTHER_VERSION)
		complain("process %d runs another version of shmbuf", process.pid);
	else if (process_read_identity(&process))
		complain("process %d (%s) holds nothing of shmbuf's", process.pid, process.name);
	else
		complain("found no process, segment, channel, stored entry or file called '%s'",
			 operand);
	process_release(&process);
}

static const struct kind *identify(struct inspection *inspection, const char *operand)
{
	const struct kind *found = NULL, *end = kinds + ARRAY_SIZE(kinds);

	for (const struct kind *kind = kinds; kind < end; kind++)
		if (starts_with(operand, kind->prefix) &&
		    names(inspection, kind, operand + strlen(kind->prefix)))
			return kind;
	for (const struct kind *kind = kinds; kind < end; kind++) {
		if (!names(inspection, kind, operand) || (found && kind->yields))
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
	{ "decoded", "decoded_bytes", CELL_BYTES },
	{ "ratio", "ratio", CELL_FIGURE },
	{ "live", "live", CELL_BYTES },
	{ "idle", "idle", CELL_BYTES },
	{ "items", "items", CELL_COUNT },
	{ "limit", "max_items", CELL_COUNT },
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
	{ "blocks", "map" },
	{ 0 },
};

static void print_segments(const json_t *rows)
{
	static const struct column placement[] = {
		{ "SEGMENT", "id" },
		{ "ON", "device" },
		{ "SIZE", "size", CELL_BYTES },
		{ "HUGE", "huge", CELL_BYTES },
		{ "PINNED", "pinned", CELL_BYTES },
		{ "ASKED", "placement" },
		{ "OBSERVED", "nodes", CELL_NODES },
		{ 0 },
	};
	static const struct column maps[] = {
		{ "SEGMENT", "id" },
		{ "OWNER", "owner", CELL_PROCESSES },
		{ "MAP", "map" },
		{ 0 },
	};

	print_table(stdout, "Segments", placement, rows, 0);
	print_table(stdout, "Blocks (" BLOCK_MAP_LEGEND ")", maps, rows, 0);
}

static void print_report(const struct request *request, const json_t *report)
{
	print_fields(fields, report);
	if (json_object_get(report, "map"))
		printf("%-15s " BLOCK_MAP_LEGEND "\n", "");
	print_pools(json_object_get(report, "pools"));
	print_segments(json_object_get(report, "segments"));
	print_queues(stdout, json_object_get(report, "queues"), 0);
	print_entries(json_object_get(report, "entries"));
	print_channels(json_object_get(report, "channels"));
	print_flows(json_object_get(report, "links"));
	if (json_object_get(report, "messages"))
		puts("\nOnly the first message is shown.");
	print_tensors(json_object_get(report, "tensors"));
	if (request->has[OPTION_STATS])
		print_statistics(json_object_get(report, "tensors"));
	print_notes(stdout, "Stalls", json_object_get(report, "stalls"));
}

static int run_inspect(const struct request *request)
{
	struct inspection inspection = { request };
	bool exports_here = request->output && is_standard_stream(request->output);

	if (survey_take(&inspection.survey, WITH_BUFFERS))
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
		"so it works on a stopped process, and disturbs none.\n"
		"If a word could mean two things, put pid:, segment:, channel:, entry: or file: "
		"before it. A tensor that is 'in transit' is in a queue, or has been released and "
		"not yet taken back by its owner.",
	.examples = "shmbuf inspect model.safetensors --stats\n"
		    "shmbuf inspect 4711 --tensor batch -o batch.npy",
	.fewest_operands = 1,
	.most_operands = 1,
	.first_operand = OPERAND_ANYTHING,
	.options = {
		{ OPTION_STATS, "read the host tensors: minimum, maximum, mean, NaNs, infinities "
				"and a histogram" },
		{ OPTION_TENSOR, "only the tensor with this name or ID" },
		{ OPTION_OUTPUT, "export a host tensor, or all those of a file or an entry" },
		{ OPTION_JSON, "print one JSON object" },
	},
	.run = run_inspect,
};
