/* top: samples the traffic on every link and in every group, and shows it on a terminal or as text.
 */
#include "cli/command.h"
#include "cli/proc/survey.h"

#include <curses.h>
#include <poll.h>
#include <term.h>
#include <time.h>

#define DEFAULT_INTERVAL 1.0
#define LONGEST_WAIT_MS 1000

/* Each counter gets a rate, named as it is with "_per_second" after it. */
static const char *const flow_counters[] = { "messages", "bytes", NULL };
static const char *const rank_counters[] = { "calls", NULL };
static const char *const copy_counters[] = { "host_to_host", "host_to_device", "device_to_host",
					     "device_to_device", NULL };

static json_t *describe_copies(const struct survey *survey, const struct filter *filter)
{
	json_t *rows = json_array();

	FOR_EACH(process, survey->all.processes) {
		const struct shmbuf_copy_counters *copied = &process->copied;
		uint64_t bytes[] = { copied->host_to_host, copied->host_to_device,
				     copied->device_to_host, copied->device_to_device };
		uint64_t total = bytes[0] + bytes[1] + bytes[2] + bytes[3];

		if (!total || !filter_takes_process(filter, process))
			continue;

		json_t *row = json_object();

		put(row, "id", json_format("%d", process->pid));
		put(row, "process", describe_process(process, 0));
		put(row, "total", json_amount(total));
		for (size_t i = 0; i < ARRAY_SIZE(bytes); i++)
			put(row, copy_counters[i], json_amount(bytes[i]));
		append(rows, row);
	}
	return rows;
}

/* A row that is new has counted from zero. */
static void add_rates(json_t *rows, const json_t *earlier_rows, double seconds,
		      const char *const *counters)
{
	json_t *earlier = json_object();

	FOR_EACH_ROW(row, earlier_rows)
		json_object_set(earlier, text_at(row, "id"), row);
	FOR_EACH_ROW(row, rows) {
		const json_t *before = json_object_get(earlier, text_at(row, "id"));

		for (const char *const *key = counters; *key; key++) {
			double growth = MAX(figure_at(row, *key) - figure_at(before, *key), 0);

			put(row, short_format("%s_per_second", *key).text,
			    json_real(growth / seconds));
		}
	}
	json_decref(earlier);
}

/* Replaces `*sample`, which is NULL at first, by the next. */
static int take_sample(json_t **sample, const char *name)
{
	const struct filter *filter = &(struct filter){ .name = name };
	struct survey survey;

	if (survey_take(&survey, 0))
		return -1;

	json_t *next = json_object(), *flows = describe_flows(&survey, filter);
	json_t *groups = describe_groups(&survey, filter);
	json_t *copies = describe_copies(&survey, filter);
	double now = (double)survey.all.time_ns * 1e-9;
	double seconds = now - figure_at(*sample, "uptime");

	if (*sample) {
		add_rates(flows, json_object_get(*sample, "links"), seconds, flow_counters);
		add_rates(groups, json_object_get(*sample, "groups"), seconds, rank_counters);
		add_rates(copies, json_object_get(*sample, "copies"), seconds, copy_counters);
		sort_by_figure(flows, "bytes_per_second");
		sort_by_figure(copies, "total");
		put(next, "seconds", json_real(seconds));
	}
	put(next, "time", json_integer(time(NULL)));
	put(next, "uptime", json_real(now));
	put(next, "processes", json_amount(survey.all.processes.count));
	put(next, "links", flows);
	put(next, "groups", groups);
	put(next, "queues", describe_each(&survey, SHMBUF_SHARED_QUEUE, filter, describe_queue));
	put(next, "copies", copies);
	put(next, "stalls", describe_stalls(&survey, filter));
	put(next, "not_seen", describe_blind_spots(&survey));
	survey_release(&survey);
	json_decref(*sample);
	*sample = next;
	return 0;
}

static void print_sample(FILE *out, size_t width, const json_t *sample)
{
	const json_t *flows = json_object_get(sample, "links");
	time_t taken = (time_t)amount_at(sample, "time");
	char clock[16];

	strftime(clock, sizeof(clock), "%T", localtime(&taken));
	fprintf(out, "shmbuf top  %s  %s, %s\n", clock,
		counted(amount_at(sample, "processes"), "process").text,
		counted(json_array_size(flows), "link").text);
	print_sections(out, sample, "rates calls queues copies stalls not_seen", width);
}

static void sleep_for(double seconds)
{
	time_t whole = (time_t)seconds;

	nanosleep(&(struct timespec){ whole, (long)((seconds - (double)whole) * 1e9) }, NULL);
}

static int run_batch(const struct request *request, const char *name, double interval,
		     json_t **sample)
{
	uint64_t count = request->count		      ? request->count
			 : request->has[OPTION_BATCH] ? UINT64_MAX
						      : 1;

	for (uint64_t done = 0; done < count; done++) {
		sleep_for(interval);
		if (take_sample(sample, name))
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

/* What follows a blank line is a heading. */
static void draw_lines(int first_line, char *text, int room)
{
	bool heading = true;

	for (int row = -first_line; text && row < room; row++) {
		char *line = strsep(&text, "\n");

		attrset(heading ? A_BOLD : A_NORMAL);
		if (row >= 0)
			mvaddnstr(row, 0, line, (int)text_fit(line, COLS));
		heading = !*line;
	}
}

static void draw(int *first_line, const json_t *sample)
{
	int count = 0, room = MAX(LINES - 1, 1);
	char *text = NULL;
	size_t size;
	FILE *out = allocated(open_memstream(&text, &size));

	print_sample(out, COLS, sample);
	fclose(out);
	for (size_t i = 0; i < size; i++)
		count += text[i] == '\n';
	*first_line = MAX(MIN(*first_line, count - room), 0);
	erase();
	draw_lines(*first_line, text, room);
	attrset(A_REVERSE);
	mvaddstr(room, 0, " q quits ");
	if (count > room)
		printw(" arrows scroll: lines %d to %d of %d ", *first_line + 1, *first_line + room,
		       count);
	attrset(A_NORMAL);
	refresh();
	free(text);
}

static int lines_moved_by(int key)
{
	switch (key) {
	case KEY_UP:
		return -1;
	case KEY_DOWN:
		return 1;
	case KEY_PPAGE:
		return 2 - LINES;
	case KEY_NPAGE:
	case ' ':
		return LINES - 2;
	default:
		return 0;
	}
}

static bool terminal_has_gone(void)
{
	struct pollfd input = { STDIN_FILENO };

	return poll(&input, 1, 0) > 0;
}

/* Shows the sample for so long. False if the user has asked to stop. */
static bool show_sample(int *first_line, const json_t *sample, double seconds)
{
	double end = seconds_now() + seconds;

	for (double left = seconds; left > 0; left = end - seconds_now()) {
		draw(first_line, sample);
		timeout((int)MIN(left * 1e3 + 1, LONGEST_WAIT_MS));

		int key = getch();

		if (key == 'q' || key == 'Q' || stop_was_requested() || terminal_has_gone())
			return false;
		*first_line += lines_moved_by(key);
	}
	return true;
}

static int run_live(const struct request *request, const char *name, double interval,
		    json_t **sample)
{
	SCREEN *screen = NULL;
	int first_line = 0, err = 0;

	catch_stop_signals();
	/* setupterm() is tried first, since newterm() leaks when it fails. */
	if (setupterm(NULL, STDOUT_FILENO, &(int){ 0 }) == OK && del_curterm(cur_term) == OK)
		screen = newterm(NULL, stdout, stdin);
	if (!screen)
		return refuse("cannot drive a terminal of the type '%s'; set TERM, or use --batch",
			      getenv("TERM") ?: "");
	cbreak();
	noecho();
	curs_set(0);
	keypad(stdscr, TRUE);
	for (uint64_t done = 0; !err && (!request->count || done <= request->count); done++) {
		if (!show_sample(&first_line, *sample, interval))
			break;
		err = take_sample(sample, name);
	}
	endwin();
	delscreen(screen);
	return err;
}

static int run_top(const struct request *request)
{
	const char *name = request->operand_count ? request->operands[0] : NULL;
	double interval = request->has[OPTION_INTERVAL] ? request->interval : DEFAULT_INTERVAL;
	bool live = !request->has[OPTION_BATCH] && !request->has[OPTION_JSON] &&
		    isatty(STDIN_FILENO) && isatty(STDOUT_FILENO);
	json_t *sample = NULL;
	int err = take_sample(&sample, name);

	if (!err)
		err = (live ? run_live : run_batch)(request, name, interval, &sample);
	json_decref(sample);
	return err;
}

const struct command top_command = {
	.name = "top",
	.operands = "[NAME]",
	.summary = "watch the traffic on links, groups and queues",
	.description =
		"Shows each link: its messages and bytes each second, its queue, how many times "
		"smaller its codec makes them, and which side is waiting. A waiting sender has a "
		"slow receiver, and a waiting receiver a slow sender. Below are each rank of a group "
		"with its calls each second, each queue, and the bytes that each process copies. "
		"NAME picks one channel, group or queue:ID.\n"
		"The arrow and page keys scroll, and q quits. Without a terminal, or with --json, "
		"it prints one sample, unless --count or --batch asks for more.",
	.examples = "shmbuf top\n"
		    "shmbuf top grads --json --count 60 > minute.jsonl",
	.most_operands = 1,
	.first_operand = OPERAND_TRAFFIC,
	.options = {
		{ OPTION_BATCH, "print one sample after another, as plain text" },
		{ OPTION_COUNT, "stop after N samples" },
		{ OPTION_INTERVAL, "take a sample every S seconds; 1 by default" },
		{ OPTION_JSON, "print a JSON object, on one line, for each sample" },
	},
	.run = run_top,
};
