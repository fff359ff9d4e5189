#include "shmbuf/memory/headroom.h"
#include "tools/cli/command.h"
#include "tools/cli/commands/fast_paths.h"
#include "tools/cli/render/table.h"

#include <inttypes.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#define TITLE_COLUMNS 13
#define VERDICT_COLUMNS 5

static json_t *describe_memory(void)
{
	struct headroom room = headroom_read();

	return json_pack("{so so ss}", "total", json_amount(room.total), "available",
			 json_amount(room.available), "set_by",
			 room.set_by_cgroup ? "cgroup" : "machine");
}

static json_t *describe_budget(void)
{
	struct shmbuf_pool_stats stats;

	if (shmbuf_pool_get_stats(NULL, &stats))
		return json_pack("{so}", "error", json_text(shmbuf_last_error()));
	return json_pack("{so}", "bytes", json_amount(stats.budget));
}

static json_t *describe_descriptors(void)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_NOFILE, &limit);
	return json_pack("{so so}", "soft", json_amount(limit.rlim_cur), "hard",
			 json_amount(limit.rlim_max));
}

static json_t *describe_dev_shm(void)
{
	struct statvfs info;

	if (statvfs("/dev/shm", &info))
		return json_pack("{so}", "error", json_text(strerror(errno)));
	return json_pack("{so so}", "total", json_amount(info.f_blocks * info.f_frsize),
			 "available", json_amount(info.f_bavail * info.f_frsize));
}

static json_t *describe_store(void)
{
	struct shmbuf_store_info info;

	if (shmbuf_store_get_info(&info))
		return json_pack("{so}", "error", json_text(shmbuf_last_error()));
	return json_pack("{so ss sb so so}", "directory", json_text(info.directory), "reason",
			 info.reason, "in_memory", info.in_memory, "total",
			 json_amount(info.capacity), "available", json_amount(info.available));
}

static json_t *examine(void)
{
	static json_t *(*const probes[])(
		void) = { probe_io_uring, probe_huge_pages, probe_numa,	      probe_vectors,
			  probe_cuda,	  probe_pinning,    probe_peer_access };
	json_t *paths = json_array();

	for (size_t i = 0; i < ARRAY_SIZE(probes); i++)
		json_array_append_new(paths, probes[i]());
	return allocated(json_pack("{ss so s{so so so so so} so}", "version", shmbuf_version(),
				   "paths", paths, "limits", "memory", describe_memory(),
				   "pool_budget", describe_budget(), "open_files",
				   describe_descriptors(), "dev_shm", describe_dev_shm(), "store",
				   describe_store(), "gpus", describe_gpus()));
}

/* Frees `raw`. */
static void finish_line(size_t column, char *raw)
{
	char *text = printable(raw);

	print_wrapped(stdout, text, column);
	free(text);
	free(raw);
}

static void print_paths(const json_t *paths)
{
	const int column = TITLE_COLUMNS + VERDICT_COLUMNS;
	size_t index;
	json_t *path;

	puts("Fast paths (results are the same without them)");
	json_array_foreach(paths, index, path) {
		printf("%-*s%-*s", TITLE_COLUMNS, text_at(path, "name"), VERDICT_COLUMNS,
		       json_is_true(json_object_get(path, "on")) ? "on" : "off");
		finish_line(column, format_text("%s", text_at(path, "why")));
		if (!*text_at(path, "fix"))
			continue;
		printf("%*s", column, "fix: ");
		finish_line(column, format_text("%s", text_at(path, "fix")));
	}
}

static struct short_text room_text(const json_t *limit)
{
	return short_format("%s free of %s", size_text(amount_at(limit, "available")).text,
			    size_text(amount_at(limit, "total")).text);
}

static char *limit_text(const char *name, const json_t *limit)
{
	if (*text_at(limit, "error"))
		return format_text("%s", text_at(limit, "error"));
	if (!strcmp(name, "memory"))
		return format_text(
			"%s, in this %s%s", room_text(limit).text, text_at(limit, "set_by"),
			strcmp(text_at(limit, "set_by"), "cgroup") ? "; no cgroup limit is tighter"
								   : "");
	if (!strcmp(name, "pool_budget"))
		return format_text("%s for each pool; SHMBUF_BUDGET sets it",
				   size_text(amount_at(limit, "bytes")).text);
	if (!strcmp(name, "open_files"))
		return format_text("%" PRIu64 " (ulimit -n), of at most %" PRIu64
				   "; each peer and each segment takes one",
				   amount_at(limit, "soft"), amount_at(limit, "hard"));
	if (!strcmp(name, "dev_shm"))
		return format_text("%s; only the store uses /dev/shm", room_text(limit).text);
	return format_text("%s (%s): %s, %s", text_at(limit, "directory"), text_at(limit, "reason"),
			   room_text(limit).text,
			   json_is_true(json_object_get(limit, "in_memory")) ? "in memory"
									     : "on disk");
}

static void print_limits(json_t *limits)
{
	const char *name;
	json_t *limit;

	puts("\nLimits");
	json_object_foreach(limits, name, limit) {
		printf("%-*s", TITLE_COLUMNS, name);
		finish_line(TITLE_COLUMNS, limit_text(name, limit));
	}
}

static void print_peer_matrix(const json_t *gpus)
{
	size_t row, column;
	json_t *gpu, *access;

	printf("\nPeer access (how each row reads each column)\n%-8s", "");
	json_array_foreach(gpus, row, gpu)
		printf("%12s", text_at(gpu, "device"));
	json_array_foreach(gpus, row, gpu) {
		printf("\n%-8s", text_at(gpu, "device"));
		json_array_foreach(json_object_get(gpu, "peers"), column, access)
			printf("%12s", json_string_value(access));
	}
	putchar('\n');
}

static void print_report(const json_t *report)
{
	static const struct column gpu_columns[] = {
		{ "DEVICE", "device" },
		{ "NAME", "name" },
		{ "MEMORY", "memory", CELL_BYTES },
		{ "NODE", "node", CELL_COUNT },
		{ "SHAREABLE", "shareable" },
		{ "UUID", "uuid" },
		{ 0 },
	};
	const json_t *gpus = json_object_get(report, "gpus");

	printf("shmbuf %s\n\n", text_at(report, "version"));
	print_paths(json_object_get(report, "paths"));
	print_limits(json_object_get(report, "limits"));
	print_table(stdout, "GPUs", gpu_columns, gpus, 0);
	if (json_array_size(gpus) > 1)
		print_peer_matrix(gpus);
}

static int run_doctor(const struct request *request)
{
	json_t *report = examine();

	if (request->has[OPTION_JSON])
		print_json(report);
	else
		print_report(report);
	json_decref(report);
	return 0;
}

const struct command doctor_command = {
	.name = "doctor",
	.operands = "",
	.summary = "say which fast paths work here, and why not",
	.description =
		"Tries each fast path, and says whether it is on, why, and what would turn it on. "
		"Then shows the limits that matter, the GPUs, and how they reach each other.\n"
		"Run it in the container and with the environment of the program in question. A "
		"path that is off is no failure, so the exit status is 0.",
	.examples = "shmbuf doctor --json | jq '.paths[] | select(.on | not)'",
	.options = { { OPTION_JSON, "print one JSON object" } },
	.run = run_doctor,
};
