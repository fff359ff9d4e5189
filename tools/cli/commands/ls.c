/* ls: who holds shared memory, and what has stalled. */
#include "cli/command.h"
#include "cli/proc/survey.h"

static uint64_t sum_of(const json_t *rows, const char *key)
{
	uint64_t sum = 0;

	FOR_EACH_ROW(row, rows)
		sum += amount_at(row, key);
	return sum;
}

static void add_by_device(const json_t *rows, uint64_t *host, uint64_t *gpu)
{
	FOR_EACH_ROW(row, rows)
		*(strcmp(text_at(row, "device"), "cpu") ? gpu : host) += amount_at(row, "size");
}

static json_t *add_up(const struct survey *survey, const json_t *report)
{
	const json_t *pools = json_object_get(report, "pools");
	const json_t *queues = json_object_get(report, "queues");
	uint64_t queued = sum_of(queues, "size");
	uint64_t datasets = sum_of(json_object_get(report, "datasets"), "size");
	uint64_t host = queued + datasets, gpu = sum_of(queues, "gpu_in_no_process");
	json_t *totals = json_object();

	add_by_device(pools, &host, &gpu);
	add_by_device(json_object_get(report, "orphans"), &host, &gpu);
	put(totals, "host", json_amount(host));
	put(totals, "gpu", json_amount(gpu));
	put(totals, "stored", json_amount(sum_of(json_object_get(report, "entries"), "size")));
	put(totals, "live", json_amount(sum_of(pools, "live")));
	put(totals, "idle", json_amount(sum_of(pools, "idle")));
	put(totals, "retired", json_amount(sum_of(pools, "retired")));
	put(totals, "orphaned", json_amount(sum_of(json_object_get(report, "orphans"), "size")));
	put(totals, "queues", json_amount(queued));
	put(totals, "datasets", json_amount(datasets));
	put(totals, "denied_processes", json_amount(survey->all.denied));
	return totals;
}

static json_t *describe_all(const struct survey *survey, const struct filter *filter)
{
	json_t *report = json_object(), *notes = describe_blind_spots(survey);

	put(report, "processes", describe_processes(survey, filter));
	put(report, "pools", describe_pools(survey, filter));
	put(report, "orphans",
	    describe_each(survey, SHMBUF_SHARED_SEGMENT, filter, describe_orphan));
	put(report, "dropped",
	    describe_each(survey, SHMBUF_SHARED_SEGMENT, filter, describe_dropped));
	put(report, "queues", describe_each(survey, SHMBUF_SHARED_QUEUE, filter, describe_queue));
	put(report, "datasets",
	    describe_each(survey, SHMBUF_SHARED_DATASET, filter, describe_dataset));
	put(report, "entries", describe_entries(survey, filter, notes));
	put(report, "channels", describe_channels(survey, filter));
	put(report, "groups", describe_groups(survey, filter));
	put(report, "stalls", describe_stalls(survey, filter));
	put(report, "not_seen", notes);
	put(report, "totals", add_up(survey, report));
	return report;
}

static void print_report(const json_t *report)
{
	const json_t *totals = json_object_get(report, "totals");
	size_t processes = json_array_size(json_object_get(report, "processes"));

	printf("%s use%s shmbuf, with %s on the host and %s on GPUs; %s is stored.\n",
	       counted(processes, "process").text, processes == 1 ? "s" : "",
	       size_text(amount_at(totals, "host")).text, size_text(amount_at(totals, "gpu")).text,
	       size_text(amount_at(totals, "stored")).text);
	print_sections(stdout, report,
		       "processes pools dropped orphans queues datasets entries channels "
		       "groups stalls not_seen",
		       0);
}

static int run_ls(const struct request *request)
{
	/* Not freed, since exiting is faster. Static, so that leak checkers still find them. */
	static struct survey survey;
	static json_t *volatile report;
	struct filter filter = { (pid_t)request->pid, request->has[OPTION_USER], request->user,
				 .pattern = request->name };

	if (request->has[OPTION_JSON] && request->has[OPTION_PROMETHEUS])
		return misuse("choose one of --json and --prometheus");
	if (survey_take(&survey, 0))
		return -1;
	report = describe_all(&survey, &filter);
	if (request->has[OPTION_JSON])
		print_json(report);
	else if (request->has[OPTION_PROMETHEUS])
		print_prometheus(report);
	else
		print_report(report);
	return 0;
}

const struct command ls_command = {
	.name = "ls",
	.operands = "",
	.summary = "show who holds shared memory, and what has stalled",
	.description =
		"Lists every process, pool, queue, dataset, channel, group and stored entry that you "
		"may see, the largest first, and says what you may not. It reads /proc, so it works "
		"on stopped processes, and disturbs none.\n"
		"A process OWNS the segments of its pools. It HOLDS the buffers that it has in "
		"hand, whether its own or those that it BORROWS, and the segments that it KEEPS "
		"ALIVE after their owner has let go. In a pool, LIVE bytes are in someone's hands or "
		"in a queue, IDLE ones are kept for reuse, and RETIRED ones are out of use but not "
		"yet freed. The totals count each byte once, and only what the filters let through.\n"
		"Processes are in the order of HOLDS plus IDLE, and the first twenty have their "
		"command lines. RETIRED memory is the rest of a page that is in use, pinned or "
		"GPU memory in a segment that is being emptied, and dropped segments that "
		"another process keeps alive. Datasets and entries are listed with those who "
		"hold them, as are removed entries that are still mapped.\n"
		"For a channel, IN counts the messages queued for this end by senders that still "
		"run, and OUT those queued by it. For a queue, PUT and GET are the processes "
		"that wait to, and GPU is the size of the segments that its tensors lie in, "
		"which are usually in a producer's pool too. For a rank, CALLS counts the "
		"collective calls that it has begun, IN is the one that it sleeps in, and AWAITS "
		"lists the ranks that it waits for. Once its group has failed, LOST is the rank "
		"that is blamed.\n"
		"'Stalls' names a peer on a channel or queue if a process waits for it, and it "
		"is stopped or has made no room for a second. It names a process that for a "
		"second has had no peer or listener, or has been alone with its queue. It names "
		"a rank if others wait for it, and it is stopped, or for a second has not joined "
		"or has been busy or hung. A rank that only waits for another is passed over.\n"
		"The figures are the kernel's. Pages that an owner has given back are in none, "
		"even if a stopped peer still maps their segment. Two kinds of memory cannot be "
		"measured from outside: GPU memory that a forked child merely inherited, and a "
		"message to a stopped process whose sender has exited, which only the socket "
		"holds. 'Stalls' names that process.\n"
		"Filters combine. --json gives sizes in bytes, and U+FFFD for bytes that are not "
		"UTF-8.",
	.examples = "shmbuf ls\n"
		    "shmbuf ls --user alice --name 'grads*'\n"
		    "shmbuf ls --prometheus > shmbuf.tmp && mv shmbuf.tmp shmbuf.prom",
	.options = {
		{ OPTION_PID, "only this process" },
		{ OPTION_USER, "only the processes and entries of this user, by name or number" },
		{ OPTION_NAME, "only what has this name, or matches this shell pattern: a process, "
			       "pool, channel, group, queue, dataset or entry" },
		{ OPTION_JSON, "print one JSON object" },
		{ OPTION_PROMETHEUS, "print metrics for a textfile collector" },
	},
	.run = run_ls,
};
