#include "tools/cli/command.h"
#include "tools/cli/render/holdings.h"
#include "tools/cli/render/links.h"
#include "tools/cli/render/screen.h"
#include "tools/cli/render/table.h"

#include <time.h>
#include <unistd.h>

#define DEFAULT_INTERVAL 1.0

/* Each counter, and the name of its rate. */
static const char *const flow_rates[][2] = {
	{ "messages", "messages_per_second" },
	{ "bytes", "bytes_per_second" },
};

static const char *const copy_rates[COPY_KINDS][2] = {
	[COPY_HOST_TO_HOST] = { "host_to_host", "host_to_host_per_second" },
	[COPY_HOST_TO_DEVICE] = { "host_to_device", "host_to_device_per_second" },
	[COPY_DEVICE_TO_HOST] = { "device_to_host", "device_to_host_per_second" },
	[COPY_DEVICE_TO_DEVICE] = { "device_to_device", "device_to_device_per_second" },
};

static json_t *describe_copies(const struct survey *survey)
{
	json_t *rows = json_array();

	FOR_EACH(process, survey->processes) {
		uint64_t total = 0;

		for (int kind = 0; kind < COPY_KINDS; kind++)
			total += process->copied[kind];
		if (!total)
			continue;

		json_t *row = json_object();

		put(row, "id", json_format("%d", process->pid));
		put(row, "process", describe_process(process, 0));
		put(row, "total", json_amount(total));
		for (int kind = 0; kind < COPY_KINDS; kind++)
			put(row, copy_rates[kind][0], json_amount(process->copied[kind]));
		json_array_append_new(rows, row);
	}
	return rows;
}

/* A row that is new has counted from zero. */
static void add_rates(json_t *rows, const json_t *earlier_rows, double seconds,
		      const char *const rates[][2], size_t rate_count)
{
	json_t *earlier = json_object(), *row;
	size_t index;

	json_array_foreach(earlier_rows, index, row)
		json_object_set(earlier, text_at(row, "id"), row);
	json_array_foreach(rows, index, row) {
		const json_t *before = json_object_get(earlier, text_at(row, "id"));

		for (size_t i = 0; i < rate_count; i++) {
			double growth =
				figure_at(row, rates[i][0]) - figure_at(before, rates[i][0]);

			put(row, rates[i][1], json_real(MAX(growth, 0) / seconds));
		}
	}
	json_decref(earlier);
}

/* Replaces `*sample`, which is NULL at first, by the next. */
static int take_sample(json_t **sample, const char *channel)
{
	struct channel_filter filter = { channel };
	struct survey survey;

	if (survey_take(&survey, WITHOUT_BUFFERS))
		return -1;

	json_t *next = json_object(), *flows = describe_flows(&survey, filter);
	json_t *copies = describe_copies(&survey);
	double now = (double)survey.time_ns * 1e-9, seconds = now - figure_at(*sample, "uptime");

	if (*sample) {
		add_rates(flows, json_object_get(*sample, "links"), seconds, flow_rates,
			  ARRAY_SIZE(flow_rates));
		add_rates(copies, json_object_get(*sample, "copies"), seconds, copy_rates,
			  ARRAY_SIZE(copy_rates));
		sort_by_figure(flows, "bytes_per_second");
		sort_by_figure(copies, "total");
		put(next, "seconds", json_real(seconds));
	}
	put(next, "time", json_integer(time(NULL)));
	put(next, "uptime", json_real(now));
	put(next, "processes", json_amount(survey.processes.count));
	put(next, "links", flows);
	put(next, "queues", channel ? json_array() : describe_queues(&survey, NULL));
	put(next, "copies", copies);
	put(next, "stalls", describe_stalls(&survey, filter));
	put(next, "not_seen", describe_blind_spots(&survey));
	survey_release(&survey);
	json_decref(*sample);
	*sample = next;
	return 0;
}

static void print_sample(FILE *out, size_t width, const void *sample)
{
	static const struct column flow_columns[] = {
		{ "CHANNEL", "channel" },
		{ "FROM", "from", CELL_PROCESSES },
		{ "TO", "to", CELL_PROCESSES },
		{ "MSG/S", "messages_per_second", CELL_FIGURE },
		{ "BYTES/S", "bytes_per_second", CELL_BYTES },
		{ "QUEUE", "queued", CELL_COUNT },
		{ "RATIO", "ratio", CELL_FIGURE },
		{ "WAITING", "waiting" },
		{ 0 },
	};
	static const struct column copy_columns[] = {
		{ "PROCESS", "process", CELL_PROCESSES },
		{ "HOST>HOST", "host_to_host_per_second", CELL_BYTES },
		{ "HOST>GPU", "host_to_device_per_second", CELL_BYTES },
		{ "GPU>HOST", "device_to_host_per_second", CELL_BYTES },
		{ "GPU>GPU", "device_to_device_per_second", CELL_BYTES },
		{ "SO FAR", "total", CELL_BYTES },
		{ 0 },
	};
	const json_t *flows = json_object_get(sample, "links");
	time_t taken = (time_t)amount_at(sample, "time");
	char clock[16];

	strftime(clock, sizeof(clock), "%T", localtime(&taken));
	fprintf(out, "shmbuf top  %s  %s, %s\n", clock,
		counted(amount_at(sample, "processes"), "process").text,
		counted(json_array_size(flows), "link").text);
	print_table(out, "Links", flow_columns, flows, width);
	print_queues(out, json_object_get(sample, "queues"), width);
	print_table(out, "Bytes copied each second", copy_columns,
		    json_object_get(sample, "copies"), width);
	print_notes(out, "Stalls", json_object_get(sample, "stalls"));
	print_notes(out, "Not seen", json_object_get(sample, "not_seen"));
}

static void sleep_for(double seconds)
{
	time_t whole = (time_t)seconds;

	nanosleep(&(struct timespec){ whole, (long)((seconds - (double)whole) * 1e9) }, NULL);
}

static int run_batch(const struct request *request, const char *channel, double interval,
		     json_t **sample)
{
	uint64_t count = request->count		      ? request->count
			 : request->has[OPTION_BATCH] ? UINT64_MAX
						      : 1;

	for (uint64_t done = 0; done < count; done++) {
		sleep_for(interval);
		if (take_sample(sample, channel))
			return -1;
		if (request->has[OPTION_JSON]) {
			print_json(*sample);
		} else {
			fputs(done ? "\n" : "", stdout);
			print_sample(stdout, 0, *sample);
		}
		if (fflush(stdout))
			break;
	}
	return 0;
}

static int run_live(const struct request *request, const char *channel, double interval,
		    json_t **sample)
{
	struct screen screen = { .print = print_sample };
	int err = 0;

	catch_stop_signals();
	if (screen_open(&screen))
		return -1;
	for (uint64_t done = 0; !err && (!request->count || done <= request->count); done++) {
		if (!screen_show(&screen, *sample, interval))
			break;
		err = take_sample(sample, channel);
	}
	screen_close(&screen);
	return err;
}

static int run_top(const struct request *request)
{
	const char *channel = request->operand_count ? request->operands[0] : NULL;
	double interval = request->has[OPTION_INTERVAL] ? request->interval : DEFAULT_INTERVAL;
	bool live = !request->has[OPTION_BATCH] && !request->has[OPTION_JSON] &&
		    isatty(STDIN_FILENO) && isatty(STDOUT_FILENO);
	json_t *sample = NULL;
	int err = take_sample(&sample, channel);

	if (!err)
		err = (live ? run_live : run_batch)(request, channel, interval, &sample);
	json_decref(sample);
	return err;
}

const struct command top_command = {
	.name = "top",
	.operands = "[NAME]",
	.summary = "watch the traffic on every link",
	.description =
		"Shows each link, or those of the channel NAME: its messages and bytes each "
		"second, its queue, how many times smaller its codec makes them, and which side is "
		"waiting. A waiting sender has a slow receiver, and a waiting receiver a slow "
		"sender. Below are the bytes that each process copies.\n"
		"The arrow and page keys scroll, and q quits. Without a terminal, or with --json, "
		"it prints one sample, unless --count or --batch asks for more.",
	.examples = "shmbuf top\n"
		    "shmbuf top grads --json --count 60 > minute.jsonl",
	.most_operands = 1,
	.first_operand = OPERAND_CHANNEL,
	.options = {
		{ OPTION_BATCH, "print one sample after another, as plain text" },
		{ OPTION_COUNT, "stop after N samples" },
		{ OPTION_INTERVAL, "take a sample every S seconds; 1 by default" },
		{ OPTION_JSON, "print a JSON object, on one line, for each sample" },
	},
	.run = run_top,
};
