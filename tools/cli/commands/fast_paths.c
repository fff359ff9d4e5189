#include "tools/cli/commands/fast_paths.h"

#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/uring.h"

#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#define SHMEM_ENABLED "/sys/kernel/mm/transparent_hugepage/shmem_enabled"

static json_t *verdict(const char *name, bool on, json_t *why, const char *fix)
{
	return allocated(
		json_pack("{ss sb so ss?}", "name", name, "on", on, "why", why, "fix", fix));
}

static bool is_set_to(const char *variable, const char *value)
{
	const char *found = getenv(variable);

	return found && !strcmp(found, value);
}

static json_t *io_uring_is_off(const char *cause, const char *fix)
{
	return verdict("io_uring", false, json_format("%s, so waits use poll", cause), fix);
}

json_t *probe_io_uring(void)
{
	struct io_uring ring;
	char disabled[8];
	int err = uring_open(&ring, 2);

	if (!err) {
		uring_close(&ring);
		return verdict("io_uring", true, json_text("waits and streams use it"), NULL);
	}
	if (is_set_to("SHMBUF_WAIT", "poll"))
		return io_uring_is_off("SHMBUF_WAIT is set to poll", "unset SHMBUF_WAIT");
	if (err == -ENOTSUP)
		return io_uring_is_off("this kernel's is too old", "use Linux 5.11 or later");
	if (read_text(disabled, sizeof(disabled), "/proc/sys/kernel/io_uring_disabled") &&
	    disabled[0] != '0')
		return io_uring_is_off("the system has turned it off",
				       "sysctl kernel.io_uring_disabled=0");
	return io_uring_is_off(short_format("it is refused (%s)", strerror(-err)).text,
			       err == -ENOMEM
				       ? "raise ulimit -l"
				       : "allow io_uring_setup, io_uring_enter and "
					 "io_uring_register in the container's seccomp profile");
}

/* Gives 0 or an errno. */
static int try_huge_page(void)
{
	int fd = memfd_create_sealed("probe", HUGE_PAGE), code;
	uint64_t inode;
	void *data;

	if (fd < 0)
		return -fd;
	if (!(code = -memfd_map(fd, HUGE_PAGE, &data, &inode))) {
		code = memfd_commit_huge(fd, 0, data) ? 0 : errno;
		munmap(data, HUGE_PAGE);
	}
	fd_close(fd);
	return code;
}

static json_t *huge_pages_are_off(const char *cause, const char *fix)
{
	return verdict("huge_pages", false, json_format("%s, so pools grow slowly", cause), fix);
}

json_t *probe_huge_pages(void)
{
	int code = try_huge_page();
	char setting[128];

	if (!code)
		return verdict("huge_pages", true, json_text("pools get 2 MiB pages"), NULL);
	if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) > 0)
		return huge_pages_are_off(
			"they are disabled for this process",
			"start it from a parent that has not set PR_SET_THP_DISABLE");
	if (read_text(setting, sizeof(setting), SHMEM_ENABLED) && strstr(setting, "[deny]"))
		return huge_pages_are_off("the system denies them to shared memory",
					  "echo advise > " SHMEM_ENABLED);
	if (code == ENOMEM || code == EAGAIN || code == EBUSY)
		return huge_pages_are_off("none is free", "sysctl vm.compact_memory=1");
	return huge_pages_are_off(short_format("MADV_COLLAPSE fails (%s)", strerror(code)).text,
				  "use Linux 6.1 or later, with transparent huge pages");
}

json_t *probe_numa(void)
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

json_t *probe_vectors(void)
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

json_t *probe_cuda(void)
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

json_t *probe_pinning(void)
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

json_t *probe_peer_access(void)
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

json_t *describe_gpus(void)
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

			json_array_append_new(
				peers, json_string(access < 0 ? "error"
							      : shmbuf_peer_access_name(access)));
		}
		json_array_append_new(
			gpus,
			json_pack("{ss so so so so? sb so}", "device", device_text(device).text,
				  "name", json_text(info.name), "uuid", json_text(info.uuid),
				  "memory", json_amount(info.memory), "node",
				  info.numa_node < 0 ? NULL : json_integer(info.numa_node),
				  "shareable", info.shareable, "peers", peers));
	}
	return gpus;
}
