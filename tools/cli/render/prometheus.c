#include "tools/cli/render/prometheus.h"

#include "tools/cli/render/text.h"

/* Each set of labels tells a section's rows apart, since a collector refuses a repeated series. */
static const struct section {
	const char *key;
	const char *labels[5];
	struct metric {
		const char *name, *key, *help;
	} metrics[6];
} sections[] = {
	{ "totals",
	  { NULL },
	  { { "host_bytes", "host", "Host memory in pools, orphaned segments and queues." },
	    { "gpu_bytes", "gpu", "GPU memory in pools and orphaned segments." },
	    { "stored_bytes", "stored", "Stored entries, and removed ones that are mapped." },
	    { "orphaned_bytes", "orphaned", "Segments that have no owner any more." },
	    { "denied_processes", "denied_processes", "Processes that could not be read." } } },
	{ "processes",
	  { "pid", "name" },
	  { { "process_held_bytes", "holds", "What a process keeps from being reused." },
	    { "process_stopped", "stopped", "1 if a process is stopped." } } },
	{ "pools",
	  { "owner", "index", "label", "device" },
	  { { "pool_live_bytes", "live", "Bytes in buffers that someone holds." },
	    { "pool_idle_bytes", "idle", "Bytes ready to be allocated." },
	    { "pool_retired_bytes", "retired", "Bytes unusable until their segment is empty." },
	    { "pool_budget_bytes", "budget", "The most that a pool may hold." } } },
	{ "channels",
	  { "process", "index", "name", "role" },
	  { { "channel_peers", "peers", "Connected peers." },
	    { "channel_queued_in_messages", "queued_in", "Messages queued for this end." },
	    { "channel_queued_out_messages", "queued_out", "Messages queued by this end." },
	    { "channel_wait_seconds", "waited_seconds", "How long its wait has lasted." } } },
	{ "queues",
	  { "id" },
	  { { "queue_bytes", "size", "The memory of a PyTorch queue." },
	    { "queue_items", "items", "Items in a PyTorch queue." } } },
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
			size_t index;
			json_t *row;

			printf("# HELP shmbuf_%s %s\n# TYPE shmbuf_%s gauge\n", metric->name,
			       metric->help, metric->name);
			if (json_is_object(rows))
				print_sample(&sections[i], metric, rows);
			json_array_foreach(rows, index, row)
				print_sample(&sections[i], metric, row);
		}
	}
}
