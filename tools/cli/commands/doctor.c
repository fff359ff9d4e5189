/* doctor: tries each fast path, and reports the limits and the GPUs. */
#include "cli/command.h"

#include <numa.h>
#include <numaif.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#define TITLE_COLUMNS 13
#define VERDICT_COLUMNS 5
#define SHMEM_ENABLED "/sys/kernel/mm/transparent_hugepage/shmem_enabled"

/* A fast path's row. `fix` is NULL if it is on, or if nothing would help. */
static json_t *verdict(const char *name, bool on, json_t *why, const char *fix)
{
	return json_pack("{ss sb so ss?}", "name", name, "on", on, "why", why, "fix", fix);
}

static json_t *io_uring_is_off(const char *cause, const char *fix)
{
	return verdict("io_uring", false, json_format("%s, so waits use poll", cause), fix);
}

static json_t *probe_io_uring(int code)
{
	char disabled[8];

	if (!code)
		return verdict("io_uring", true, json_text("the progress thread waits in it"),
			       NULL);
	if (!strcmp(getenv("SHMBUF_WAIT") ?: "", "poll"))
		return io_uring_is_off("SHMBUF_WAIT is set to poll", "unset SHMBUF_WAIT");
	if (code == ENOTSUP || code == ENOSYS)
		return io_uring_is_off("this kernel's is missing or too old",
				       "use Linux 5.11 or later");
	if (read_text(disabled, sizeof(disabled), "/proc/sys/kernel/io_uring_disabled") &&
	    disabled[0] != '0')
		return io_uring_is_off("the system has turned it off",
				       "sysctl kernel.io_uring_disabled=0");
	return io_uring_is_off(short_format("it is refused (%s)", strerror(code)).text,
			       code == ENOMEM
				       ? "raise ulimit -l"
				       : "allow io_uring_setup, io_uring_enter and "
					 "io_uring_register in the container's seccomp profile");
}

static json_t *huge_pages_are_off(const char *cause, const char *fix)
{
	return verdict("huge_pages", false, json_format("%s, so pools grow slowly", cause), fix);
}

static json_t *probe_huge_pages(const struct shmbuf_host_info *host)
{
	struct short_text size = size_text(host->huge_page_size);
	int code = host->huge_page_error;
	char setting[128];

	if (!code)
		return verdict("huge_pages", true, json_format("pools get %s pages", size.text),
			       NULL);
	if (code == EFBIG)
		return huge_pages_are_off(
			short_format("ulimit -f is under one, of %s", size.text).text,
			"raise ulimit -f");
	if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) > 0)
		return huge_pages_are_off(
			"they are disabled for this process",
			"start it from a parent that has not set PR_SET_THP_DISABLE");
	if (read_text(setting, sizeof(setting), SHMEM_ENABLED) && strstr(setting, "[deny]"))
		return huge_pages_are_off("the system denies them to shared memory",
					  "echo advise > " SHMEM_ENABLED);
	if (code == ENOMEM || code == EAGAIN || code == EBUSY)
		return huge_pages_are_off(short_format("none of %s is free", size.text).text,
					  "sysctl vm.compact_memory=1");
	return huge_pages_are_off(
		short_format("MADV_COLLAPSE of %s fails (%s)", size.text, strerror(code)).text,
		"use Linux 6.1 or later, with transparent huge pages");
}

static json_t *probe_numa(void)
{
	struct short_text nodes = counted(MAX(numa_num_configured_nodes(), 1), "node");

	if (!mbind(NULL, 0, MPOL_DEFAULT, NULL, 0, 0))
		return verdict("numa", true,
			       json_format("%s; memory is placed by mbind", nodes.text), NULL);
	if (errno == ENOSYS)
		return verdict("numa", false, json_text("this kernel has no NUMA support"),
			       "use a kernel with CONFIG_NUMA, if the machine has several nodes");
	return verdict("numa", false,
		       json_format("%s; mbind is refused (%s), so memory is placed by first touch",
				   nodes.text, strerror(errno)),
		       "give the container CAP_SYS_NICE: docker run --cap-add SYS_NICE");
}

static json_t *probe_vectors(void)
{
	const char *used = shmbuf_get_isa();
	struct short_text threads = counted(shmbuf_get_num_threads(), "thread");

	if (shmbuf_set_isa("avx512") && shmbuf_set_isa("avx2"))
		shmbuf_set_isa("portable");

	const char *best = shmbuf_get_isa();

	shmbuf_set_isa(used);
	if (strcmp(used, best) != 0)
		return verdict("vectors", false,
			       json_format("%s on %s, as SHMBUF_ISA asks; this CPU has %s", used,
					   threads.text, best),
			       "unset SHMBUF_ISA");
	return verdict("vectors", strcmp(used, "portable") != 0,
		       json_format("%s on %s, the best that this CPU has", used, threads.text),
		       NULL);
}

static json_t *probe_cuda(void)
{
	struct shmbuf_cuda_driver_info driver;

	if (shmbuf_cuda_device_count() > 0 && !shmbuf_cuda_describe_driver(&driver))
		return verdict("cuda", true,
			       json_format("%s; the %sdriver is for CUDA %d.%d",
					   counted(driver.devices, "GPU").text,
					   driver.simulated ? "simulated " : "",
					   driver.version / 1000, driver.version % 1000 / 10),
			       NULL);
	return verdict("cuda", false, json_text(shmbuf_last_error()),
		       !shmbuf_cuda_is_built()		? "build with -Dcuda=enabled"
		       : getenv("CUDA_VISIBLE_DEVICES") ? "check CUDA_VISIBLE_DEVICES, and that "
							  "nvidia-smi lists a GPU"
							: "install an NVIDIA driver for CUDA 12 or "
							  "later; in Docker, add --gpus all");
}

static json_t *probe_pinning(void)
{
	struct shmbuf_tensor tensor;

	if (shmbuf_cuda_device_count() < 0)
		return verdict("pinning", false, json_text("it needs CUDA"), "turn cuda on");

	int err = shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_UINT8, 0, NULL);

	if (!err) {
		err = shmbuf_tensor_pin(&tensor, SHMBUF_CPU);
		shmbuf_tensor_release(&tensor);
	}
	if (err)
		return verdict("pinning", false, json_text(shmbuf_last_error()),
			       "raise ulimit -l; in Docker, add --ulimit memlock=-1");
	return verdict("pinning", true, json_text("GPUs read shared host memory directly"), NULL);
}

static json_t *probe_peer_access(void)
{
	int gpus = shmbuf_cuda_device_count(), pairs = gpus * (gpus - 1);
	int found[SHMBUF_PEER_OFF + 1] = { 0 };

	if (gpus < 2)
		return verdict("peer_access", false, json_text("it needs two GPUs"),
			       gpus < 0 ? "turn cuda on" : NULL);
	for (int i = 0; i < gpus * gpus; i++) {
		int access = shmbuf_cuda_peer_access(SHMBUF_CUDA(i / gpus), SHMBUF_CUDA(i % gpus));

		if (access < 0)
			return verdict("peer_access", false, json_text(shmbuf_last_error()), NULL);
		found[access]++;
	}
	if (found[SHMBUF_PEER_DIRECT] == pairs)
		return verdict("peer_access", true,
			       json_text("every GPU reads every other, verified with real data"),
			       NULL);
	if (found[SHMBUF_PEER_OFF])
		return verdict("peer_access", false, json_text("SHMBUF_PEER_ACCESS is set to 0"),
			       "unset SHMBUF_PEER_ACCESS");
	return verdict("peer_access", false,
		       json_format("%d of %d paths go through host memory, since %s",
				   pairs - found[SHMBUF_PEER_DIRECT], pairs,
				   found[SHMBUF_PEER_BROKEN] ? "data sent directly did not arrive"
							     : "the driver offers no direct one"),
		       found[SHMBUF_PEER_BROKEN]
			       ? "turn off PCIe ACS, or put the IOMMU in passthrough mode"
			       : "choose GPUs that 'nvidia-smi topo -p2p r' shows as OK");
}

static json_t *describe_gpus(void)
{
	int count = shmbuf_cuda_device_count();
	json_t *gpus = json_array();

	for (int device = SHMBUF_CUDA(0); device < SHMBUF_CUDA(count); device++) {
		struct shmbuf_cuda_device_info info;

		if (shmbuf_cuda_describe_device(device, &info))
			continue;

		json_t *peers = json_array();

		for (int peer = SHMBUF_CUDA(0); peer < SHMBUF_CUDA(count); peer++) {
			int access = shmbuf_cuda_peer_access(device, peer);

			append(peers,
			       json_string(access < 0 ? "error" : shmbuf_peer_access_name(access)));
		}
		append(gpus,
		       json_pack("{ss so so so so? sb so}", "device", device_text(device).text,
				 "name", json_text(info.name), "uuid", json_text(info.uuid),
				 "memory", json_amount(info.memory), "node",
				 info.numa_node < 0 ? NULL : json_integer(info.numa_node),
				 "shareable", info.shareable, "peers", peers));
	}
	return gpus;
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

static json_t *describe_memory(const struct shmbuf_host_info *host)
{
	static const char *const names[] = { "memory.max", "memory.high", "cpuset.mems",
					     "vm.overcommit_memory=2" };
	const char *tightest = NULL;
	json_t *limits = json_array();

	for (size_t bit = 0; bit < ARRAY_SIZE(names); bit++) {
		if (host->memory_limits & 1U << bit)
			append(limits, json_string(names[bit]));
		if (host->tightest_limit == 1U << bit)
			tightest = names[bit];
	}
	return json_pack("{so so ss so ss?}", "total", json_amount(host->memory), "available",
			 json_amount(host->available_memory), "set_by",
			 host->limited_by_cgroup ? "cgroup" : "machine", "limits", limits,
			 "tightest", tightest);
}

/* These appear only where the host has them. */
static void add_rare_limits(json_t *limits, const struct shmbuf_host_info *host)
{
	struct rlimit size;
	char count[24];

	if (host->cpu_quota)
		put(limits, "cpu_quota", json_pack("{sf}", "cpus", host->cpu_quota / 1000.0));
	if (!getrlimit(RLIMIT_FSIZE, &size) && size.rlim_cur != RLIM_INFINITY)
		put(limits, "file_size", json_pack("{so}", "bytes", json_amount(size.rlim_cur)));
	if (read_text(count, sizeof(count), "/proc/sys/vm/max_map_count"))
		put(limits, "mappings",
		    json_pack("{so}", "count", json_amount(strtoull(count, NULL, 10))));
	if (access("/proc/thread-self/fd", F_OK))
		put(limits, "proc",
		    json_pack("{ss}", "error",
			      "/proc is not mounted, so there are no queues, no limit of memory is "
			      "known, and ls sees nothing"));
	if (host->peer_identity_error)
		put(limits, "users",
		    json_pack("{so}", "error",
			      json_format("%s, so a name is a private socket file in /dev/shm",
					  host->peer_identity_error == ENOTSUP
						  ? "this kernel does not say who a peer is"
						  : "this user namespace shows this user as it "
						    "shows those outside it")));
}

static json_t *examine(void)
{
	struct shmbuf_host_info host = shmbuf_probe_host();
	json_t *paths = json_pack("[oooo]", probe_io_uring(host.io_uring_error),
				  probe_huge_pages(&host), probe_numa(), probe_vectors());
	json_t *limits =
		json_pack("{so so so so so}", "memory", describe_memory(&host), "pool_budget",
			  describe_budget(), "open_files", describe_descriptors(), "dev_shm",
			  describe_dev_shm(), "store", describe_store());

	add_rare_limits(allocated(limits), &host);
	append(paths, probe_cuda());
	append(paths, probe_pinning());
	append(paths, probe_peer_access());
	return allocated(json_pack("{ss so so so}", "version", shmbuf_version(), "paths", paths,
				   "limits", limits, "gpus", describe_gpus()));
}

static void print_path(const char *title, json_t *path)
{
	printf("%-12s%s", title, json_is_true(json_object_get(path, "on")) ? "" : "off: ");
	puts(text_at(path, "why"));
	json_decref(path);
}

void print_paths_in_use(int device)
{
	struct shmbuf_host_info host = shmbuf_probe_host();

	print_path("vectors", probe_vectors());
	print_path("io_uring", probe_io_uring(host.io_uring_error));
	print_path("huge pages", probe_huge_pages(&host));
	if (device != SHMBUF_CPU)
		print_path("cuda", probe_cuda());
}

static void print_paths(const json_t *paths)
{
	const int column = TITLE_COLUMNS + VERDICT_COLUMNS;

	puts("Fast paths (results are the same without them)");
	FOR_EACH_ROW(path, paths) {
		printf("%-*s%-*s", TITLE_COLUMNS, text_at(path, "name"), VERDICT_COLUMNS,
		       json_is_true(json_object_get(path, "on")) ? "on" : "off");
		print_wrapped(stdout, text_at(path, "why"), column);
		if (!*text_at(path, "fix"))
			continue;
		printf("%*s", column, "fix: ");
		print_wrapped(stdout, text_at(path, "fix"), column);
	}
}

static struct short_text room_text(const json_t *limit)
{
	return short_format("%s free of %s", size_text(amount_at(limit, "available")).text,
			    size_text(amount_at(limit, "total")).text);
}

static char *memory_text(const json_t *memory)
{
	char *text =
		format_text("%s, in this %s", room_text(memory).text, text_at(memory, "set_by"));
	const char *lead = "; limited by ";

	FOR_EACH_ROW(limit, json_object_get(memory, "limits")) {
		const char *name = json_string_value(limit);
		char *longer = format_text(
			"%s%s%s%s", text, lead, name,
			strcmp(name, text_at(memory, "tightest")) ? "" : " (the tightest)");

		free(text);
		text = longer;
		lead = ", ";
	}
	return text;
}

static char *limit_text(const char *name, const json_t *limit)
{
	if (*text_at(limit, "error"))
		return format_text("%s", text_at(limit, "error"));
	if (!strcmp(name, "memory"))
		return memory_text(limit);
	if (!strcmp(name, "cpu_quota"))
		return format_text(
			"%g CPUs' worth of time, which bounds the default number of threads",
			json_real_value(json_object_get(limit, "cpus")));
	if (!strcmp(name, "file_size"))
		return format_text("%s (ulimit -f); no shared tensor or saved file can be larger",
				   size_text(amount_at(limit, "bytes")).text);
	if (!strcmp(name, "mappings"))
		return format_text("%" PRIu64 " (vm.max_map_count); loaded files take at most half",
				   amount_at(limit, "count"));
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
		char *text = limit_text(name, limit);

		printf("%-*s", TITLE_COLUMNS, name);
		print_wrapped(stdout, text, TITLE_COLUMNS);
		free(text);
	}
}

static void print_peer_matrix(const json_t *gpus)
{
	printf("\nPeer access (how each row reads each column)\n%-8s", "");
	FOR_EACH_ROW(gpu, gpus)
		printf("%12s", text_at(gpu, "device"));
	FOR_EACH_ROW(gpu, gpus) {
		printf("\n%-8s", text_at(gpu, "device"));
		FOR_EACH_ROW(access, json_object_get(gpu, "peers"))
			printf("%12s", json_string_value(access));
	}
	putchar('\n');
}

static void print_report(const json_t *report)
{
	const json_t *gpus = json_object_get(report, "gpus");

	printf("shmbuf %s\n\n", text_at(report, "version"));
	print_paths(json_object_get(report, "paths"));
	print_limits(json_object_get(report, "limits"));
	print_sections(stdout, report, "gpus", 0);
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
		"path that is off is no failure, so the exit status is 0.\n"
		"Memory: under a cgroup's limit, of version 1 or 2, file cache and reclaimable "
		"slab do not count as used. memory.high is a limit too, since the kernel stalls "
		"a process that goes past it. Under vm.overcommit_memory=2, each connection "
		"commits 1.8 MiB at once, and 52 MiB more when it first has over 1,024 messages "
		"queued or over 16,383 tensors lent.\n"
		"NUMA: a pool or a put fails on a node outside cpuset.mems, and, where mbind is "
		"denied, on one whose CPUs the process may not run on. A pool that asks to be "
		"near a GPU takes any node in that case.\n"
		"Huge pages: where they are over 2 MiB, as on AArch64 with 16 or 64 KiB pages, "
		"only the whole ones within a segment are huge, and queues and the store have "
		"small pages.\n"
		"ulimit -f: a pool has more segments and a queue more files, which a C handle "
		"reaches through shmbuf_queue_attach_gpu(). Below 55 MiB, a channel's peer has "
		"at most 1,024 messages queued, and holds at most 16,383 tensors. A save or a "
		"put of a larger file fails, and the old one stays. Below 2 MiB, nothing can be "
		"shared.\n"
		"User namespaces: only one level is seen through, so in deeper ones two users "
		"may get 'the name is in use', or be refused the store. A process that itself "
		"runs as uid 65534 in a namespace, or under gVisor, proves its peers with a "
		"socket file that only its owner can open. A plain name is then a file in "
		"/dev/shm, or in /tmp if that cannot be written. Such a process reaches only the "
		"plain names of others like it, while any process of its user can reach its "
		"names. A socket path works, unless its file is open to other users.\n"
		"gVisor: it has no OFD locks, so a queue locks empty files in "
		"/dev/shm/.shmbuf-locks-UID, and the next queue removes those of killed "
		"processes. It has no O_TMPFILE, so a writer that is killed leaves a hidden "
		"file, which on a tmpfs the next save of that name removes.",
	.examples = "shmbuf doctor --json | jq '.paths[] | select(.on | not)'",
	.options = { { OPTION_JSON, "print one JSON object" } },
	.run = run_doctor,
};
