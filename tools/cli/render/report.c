/* The sections that reports are made of, as tables and as metrics. */
#include "cli/render/render.h"

/* A section with no columns is an array of sentences. */
static const struct {
	const char *name, *heading;
	struct column columns[12];
	const char *key; /* of its rows in the report, if that is not `name` */
} tables[] = {
	{ "processes",
	  "Processes (HOLDS: what each keeps from being reused or freed)",
	  { { "PID", "pid", CELL_COUNT },
	    { "USER", "user" },
	    { "NAME", "name" },
	    { "HOLDS", "holds", CELL_BYTES },
	    { "IDLE", "idle", CELL_BYTES },
	    { "OWNS", "owns", CELL_BYTES },
	    { "BORROWS", "borrows", CELL_BYTES },
	    { "KEEPS ALIVE", "keeps_alive", CELL_BYTES },
	    { "STOPPED", "stopped" },
	    { "COMMAND", "command" } } },
	{ "pools",
	  "Pools (IDLE: kept for reuse. RETIRED: out of use, but not yet freed)",
	  { { "OWNER", "owner", CELL_PROCESSES },
	    { "LABEL", "label" },
	    { "ON", "device" },
	    { "LIVE", "live", CELL_BYTES },
	    { "IDLE", "idle", CELL_BYTES },
	    { "RETIRED", "retired", CELL_BYTES },
	    { "HELD BY", "holders", CELL_PROCESSES } } },
	{ "dropped",
	  "Dropped segments (RETIRED in their pool until the last keeper lets go)",
	  { { "SEGMENT", "id" },
	    { "SIZE", "size", CELL_BYTES },
	    { "OWNER", "owner", CELL_PROCESSES },
	    { "KEPT ALIVE BY", "kept_alive_by", CELL_PROCESSES } } },
	{ "orphans",
	  "Segments without an owner (freed when the last keeper lets go)",
	  { { "SEGMENT", "id" },
	    { "ON", "device" },
	    { "SIZE", "size", CELL_BYTES },
	    { "OWNER", "owner", CELL_PROCESSES },
	    { "IS", "owner_state" },
	    { "KEPT ALIVE BY", "kept_alive_by", CELL_PROCESSES } } },
	{ "segments",
	  "Segments",
	  { { "SEGMENT", "id" },
	    { "ON", "device" },
	    { "SIZE", "size", CELL_BYTES },
	    { "HUGE", "huge", CELL_BYTES },
	    { "PINNED", "pinned", CELL_BYTES },
	    { "ASKED", "placement" },
	    { "OBSERVED", "nodes", CELL_NODES } } },
	{ "blocks",
	  "Blocks (" BLOCK_MAP_LEGEND ")",
	  { { "SEGMENT", "id" }, { "OWNER", "owner", CELL_PROCESSES }, { "MAP", "map" } },
	  "segments" },
	{ "rates",
	  "Links",
	  { { "CHANNEL", "channel" },
	    { "FROM", "from", CELL_PROCESSES },
	    { "TO", "to", CELL_PROCESSES },
	    { "MSG/S", "messages_per_second", CELL_FIGURE },
	    { "BYTES/S", "bytes_per_second", CELL_BYTES },
	    { "QUEUE", "queued", CELL_COUNT },
	    { "RATIO", "ratio", CELL_FIGURE },
	    { "WAITING", "waiting" } },
	  "links" },
	{ "calls",
	  "Groups (AWAITS: other ranks. LOST: the rank that ended the group)",
	  { { "GROUP", "name" },
	    { "PROCESS", "process", CELL_PROCESSES },
	    { "RANK", "rank", CELL_COUNT },
	    { "OF", "size", CELL_COUNT },
	    { "CALLS/S", "calls_per_second", CELL_FIGURE },
	    { "IN", "waits_in" },
	    { "AWAITS", "waits_for", CELL_RANKS },
	    { "FOR", "waited_seconds", CELL_SECONDS },
	    { "LOST", "lost_rank", CELL_COUNT } },
	  "groups" },
	{ "queues",
	  "Queues (PUT, GET: who waits to)",
	  { { "QUEUE", "id" },
	    { "SIZE", "size", CELL_BYTES },
	    { "IDLE", "idle", CELL_BYTES },
	    { "GPU", "gpu", CELL_BYTES },
	    { "ITEMS", "items", CELL_COUNT },
	    { "LIMIT", "max_items", CELL_COUNT },
	    { "PUT", "waiting_to_put", CELL_PROCESSES },
	    { "GET", "waiting_to_get", CELL_PROCESSES },
	    { "FOR", "waited_seconds", CELL_SECONDS },
	    { "KEPT ALIVE BY", "kept_alive_by", CELL_PROCESSES } } },
	{ "datasets",
	  "Datasets",
	  { { "NAME", "name" },
	    { "TYPE", "type" },
	    { "SIZE", "size", CELL_BYTES },
	    { "KEPT ALIVE BY", "kept_alive_by", CELL_PROCESSES } } },
	{ "entries",
	  "Stored entries (freed once removed, and mapped by no one)",
	  { { "NAME", "name" },
	    { "SIZE", "size", CELL_BYTES },
	    { "AGE", "age_seconds", CELL_SECONDS },
	    { "STATE", "state" },
	    { "IN", "directory" },
	    { "MAPPED BY", "mapped_by", CELL_PROCESSES } } },
	{ "channels",
	  "Channels (IN, OUT: messages queued)",
	  { { "NAME", "name" },
	    { "PROCESS", "process", CELL_PROCESSES },
	    { "ROLE", "role" },
	    { "MODE", "mode" },
	    { "PEERS", "peers", CELL_COUNT },
	    { "IN", "queued_in", CELL_COUNT },
	    { "OUT", "queued_out", CELL_COUNT },
	    { "AWAITS", "waits_for" },
	    { "FOR", "waited_seconds", CELL_SECONDS } } },
	{ "links",
	  "Links",
	  { { "CHANNEL", "channel" },
	    { "FROM", "from", CELL_PROCESSES },
	    { "TO", "to", CELL_PROCESSES },
	    { "MESSAGES", "messages", CELL_COUNT },
	    { "SIZE", "bytes", CELL_BYTES },
	    { "RATIO", "ratio", CELL_FIGURE },
	    { "QUEUE", "queued", CELL_COUNT },
	    { "WAITING", "waiting" } } },
	{ "groups",
	  "Groups (AWAITS: other ranks. LOST: the rank that ended the group)",
	  { { "GROUP", "name" },
	    { "PROCESS", "process", CELL_PROCESSES },
	    { "RANK", "rank", CELL_COUNT },
	    { "OF", "size", CELL_COUNT },
	    { "CALLS", "calls", CELL_COUNT },
	    { "IN", "waits_in" },
	    { "AWAITS", "waits_for", CELL_RANKS },
	    { "FOR", "waited_seconds", CELL_SECONDS },
	    { "LOST", "lost_rank", CELL_COUNT } } },
	{ "copies",
	  "Bytes copied each second",
	  { { "PROCESS", "process", CELL_PROCESSES },
	    { "HOST>HOST", "host_to_host_per_second", CELL_BYTES },
	    { "HOST>GPU", "host_to_device_per_second", CELL_BYTES },
	    { "GPU>HOST", "device_to_host_per_second", CELL_BYTES },
	    { "GPU>GPU", "device_to_device_per_second", CELL_BYTES },
	    { "SO FAR", "total", CELL_BYTES } } },
	{ "tensors",
	  "Tensors",
	  { { "NAME", "name" },
	    { "DTYPE", "dtype" },
	    { "SHAPE", "shape", CELL_SHAPE },
	    { "CODEC", "codec" },
	    { "SIZE", "bytes", CELL_BYTES },
	    { "RATIO", "ratio", CELL_FIGURE },
	    { "TIED TO", "tied_to" },
	    { "HELD BY", "holders", CELL_PROCESSES },
	    { "STATE", "state" },
	    { "FOR", "seconds", CELL_SECONDS },
	    { "ID", "id" } } },
	{ "statistics",
	  "Statistics (MIN, MAX and MEAN are of the finite elements)",
	  { { "NAME", "name" },
	    { "MIN", "min", CELL_FIGURE },
	    { "MAX", "max", CELL_FIGURE },
	    { "MEAN", "mean", CELL_FIGURE },
	    { "NAN", "nan", CELL_COUNT },
	    { "INF", "inf", CELL_COUNT },
	    { "MIN TO MAX", "histogram", CELL_HISTOGRAM },
	    { "ID", "id" },
	    { "NOT READ", "stats_error" } },
	  "tensors" },
	{ "gpus",
	  "GPUs",
	  { { "DEVICE", "device" },
	    { "NAME", "name" },
	    { "MEMORY", "memory", CELL_BYTES },
	    { "NODE", "node", CELL_COUNT },
	    { "SHAREABLE", "shareable" },
	    { "UUID", "uuid" } } },
	{ "stalls", "Stalls" },
	{ "not_seen", "Not seen" },
};

void print_sections(FILE *out, const json_t *report, const char *names, size_t width)
{
	for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
		const json_t *rows = json_object_get(report, tables[i].key ?: tables[i].name);

		if (!strstr(names, tables[i].name))
			continue;
		if (tables[i].columns[0].key)
			print_table(out, tables[i].heading, tables[i].columns, rows, width);
		else
			print_notes(out, tables[i].heading, rows);
	}
}

/* Each set of labels tells a section's rows apart, since a collector refuses a repeated series. */
static const struct section {
	const char *key;
	const char *labels[5];
	struct metric {
		const char *name, *key, *help;
	} metrics[7];
} sections[] = {
	{ "totals",
	  { NULL },
	  { { "host_bytes", "host", "Host memory in pools, orphans, queues and datasets." },
	    { "gpu_bytes", "gpu", "GPU memory in pools, orphaned segments and queues." },
	    { "stored_bytes", "stored", "Stored entries, and removed ones that are mapped." },
	    { "orphaned_bytes", "orphaned", "Segments that have no owner any more." },
	    { "denied_processes", "denied_processes", "Processes that could not be read." } } },
	{ "processes",
	  { "pid", "name", "user" },
	  { { "process_held_bytes", "holds", "What a process keeps from being reused." },
	    { "process_idle_bytes", "idle", "What its pools keep for reuse." },
	    { "process_stopped", "stopped", "1 if a process is stopped." } } },
	{ "pools",
	  { "owner", "index", "label", "device" },
	  { { "pool_live_bytes", "live", "Bytes in buffers that someone holds." },
	    { "pool_idle_bytes", "idle", "Bytes ready to be allocated." },
	    { "pool_retired_bytes", "retired", "Bytes out of use, but not yet freed." },
	    { "pool_budget_bytes", "budget", "The most that a pool may hold." } } },
	{ "channels",
	  { "process", "index", "name", "role" },
	  { { "channel_peers", "peers", "Connected peers." },
	    { "channel_queued_in_messages", "queued_in", "Messages queued for this end." },
	    { "channel_queued_out_messages", "queued_out", "Messages queued by this end." },
	    { "channel_wait_seconds", "waited_seconds", "How long its wait has lasted." } } },
	{ "groups",
	  { "process", "name", "id", "rank" },
	  { { "group_size", "size", "The ranks that its group has when whole." },
	    { "group_calls", "calls", "Collective calls that a rank has begun." },
	    { "group_wait_seconds", "waited_seconds", "How long its wait has lasted." },
	    { "group_failed", "failed", "1 if the group has ended for this rank." } } },
	{ "queues",
	  { "id" },
	  { { "queue_bytes", "size", "The host memory of a queue." },
	    { "queue_idle_bytes", "idle", "The part of that which is kept for reuse." },
	    { "queue_gpu_bytes", "gpu", "The GPU segments that its tensors lie in." },
	    { "queue_budget_bytes", "budget", "The most that a queue may hold." },
	    { "queue_items", "items", "Items in a queue." },
	    { "queue_wait_seconds", "waited_seconds", "The longest wait to put or get." } } },
	{ "datasets",
	  { "id", "name", "type" },
	  { { "dataset_bytes", "size", "The memory of a SharedList or a CachedDataset." } } },
	{ "entries",
	  { "name", "directory", "inode", "state" },
	  { { "entry_bytes", "size", "The size of a stored entry." } } },
};

static void print_label(const char *name, const json_t *value)
{
	printf("%s=\"", name);
	if (json_is_integer(value))
		printf("%" JSON_INTEGER_FORMAT, json_integer_value(value));
	for (const char *text = json_string_value(value); text && *text; text++) {
		if (*text == '\\' || *text == '"' || *text == '\n')
			putchar('\\');
		putchar(*text == '\n' ? 'n' : *text);
	}
	putchar('"');
}

static void print_sample(const struct section *section, const struct metric *metric,
			 const json_t *row)
{
	const json_t *figure = json_object_get(row, metric->key);

	printf("shmbuf_%s", metric->name);
	for (const char *const *label = section->labels; *label; label++) {
		const json_t *value = json_object_get(row, *label);

		putchar(label == section->labels ? '{' : ',');
		if (json_is_object(value)) {
			print_label("pid", json_object_get(value, "pid"));
			putchar(',');
			value = json_object_get(value, "name");
		}
		print_label(*label, value);
	}
	printf("%s %.16g\n", section->labels[0] ? "}" : "",
	       json_is_true(figure) ? 1 : json_number_value(figure));
}

void print_prometheus(const json_t *report)
{
	for (size_t i = 0; i < ARRAY_SIZE(sections); i++) {
		const json_t *rows = json_object_get(report, sections[i].key);

		for (const struct metric *metric = sections[i].metrics; metric->name; metric++) {
			printf("# HELP shmbuf_%s %s\n# TYPE shmbuf_%s gauge\n", metric->name,
			       metric->help, metric->name);
			if (json_is_object(rows))
				print_sample(&sections[i], metric, rows);
			FOR_EACH_ROW(row, rows)
				print_sample(&sections[i], metric, row);
		}
	}
}
