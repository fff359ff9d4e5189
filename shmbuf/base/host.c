/* Reading the limits and settings of the host. */
#include "shmbuf/base/host.h"

#include "shmbuf/base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define CGROUP_MOUNT "/sys/fs/cgroup"
#define DEFAULT_MAX_MAP_COUNT 65530

bool kernel_file_read(struct kernel_file *file, const char *folder, const char *name)
{
	size_t length = 0;

	snprintf(file->text, sizeof(file->text), "%s/%s", folder, name);

	int fd = open(file->text, O_RDONLY | O_CLOEXEC);

	for (ssize_t got = 1; fd >= 0 && got > 0; length += MAX(got, 0))
		got = read(fd, file->text + length, sizeof(file->text) - 1 - length);
	if (fd >= 0)
		close(fd);
	file->text[length] = '\0';
	return length;
}

const char *kernel_file_find(const struct kernel_file *file, const char *key)
{
	for (const char *at = strstr(file->text, key); at; at = strstr(at + 1, key))
		if (at == file->text || at[-1] == '\n' || at[-1] == ' ')
			return at + strlen(key);
	return NULL;
}

uint64_t kernel_file_number(const struct kernel_file *file, const char *key, uint64_t absent)
{
	const char *text = kernel_file_find(file, key);
	char *end = NULL;
	uint64_t number = text ? strtoull(text, &end, 10) : 0;

	return end == text ? absent : number;
}

uint64_t kernel_number(const char *folder, const char *name, uint64_t absent)
{
	struct kernel_file file;

	kernel_file_read(&file, folder, name);
	return kernel_file_number(&file, "", absent);
}

static bool lists(char *controllers, const char *controller)
{
	while (controllers)
		if (!strcmp(strsep(&controllers, ","), controller))
			return true;
	return false;
}

/* Walking up also finds the limit in a container that mounts only its own group. */
void cgroups_visit(const char *controller,
		   void (*visit)(void *context, const char *folder, int version), void *context)
{
	struct kernel_file groups;
	char folder[PATH_MAX];

	kernel_file_read(&groups, PROC_SELF, "cgroup");
	for (char *lines = groups.text; lines;) {
		char *path = strsep(&lines, "\n");

		strsep(&path, ":");

		char *controllers = strsep(&path, ":");
		int version = path && *controllers ? 1 : 2;

		if (!path || *path != '/' || (version == 1 && !lists(controllers, controller)))
			continue;

		size_t mount = snprintf(folder, sizeof(folder), CGROUP_MOUNT "/%s",
					version == 1 ? controller : ".");

		snprintf(folder + mount, sizeof(folder) - mount, "%s", path[1] ? path : "");
		for (; strlen(folder) >= mount; *strrchr(folder, '/') = '\0')
			visit(context, folder, version);
	}
}

static void apply_cpu_quota(void *context, const char *folder, int version)
{
	uint64_t *tightest = context;
	struct kernel_file file;

	kernel_file_read(&file, folder, version == 1 ? "cpu.cfs_quota_us" : "cpu.max");

	/* No quota is "-1" in version 1, and "max" in version 2. */
	uint64_t quota = kernel_file_number(&file, "", UINT64_MAX);

	if (quota > UINT64_MAX / 2000)
		return;

	uint64_t period = version == 1 ? kernel_number(folder, "cpu.cfs_period_us", 0)
				       : strtoull(file.text + strcspn(file.text, " "), NULL, 10);

	if (period)
		*tightest = MIN(*tightest, div_round_up(1000 * quota, period));
}

uint32_t host_cpu_quota(void)
{
	uint64_t tightest = UINT64_MAX;

	cgroups_visit("cpu", apply_cpu_quota, &tightest);
	return tightest > UINT32_MAX ? 0 : tightest;
}

uint64_t host_file_size_limit(void)
{
	struct rlimit limit;

	return getrlimit(RLIMIT_FSIZE, &limit) ? UINT64_MAX : limit.rlim_cur;
}

int host_check_memfd_size(uint64_t size)
{
	uint64_t limit = host_file_size_limit();

	if (size <= limit)
		return 0;
	return fail(ENOMEM, "%s of shared memory is needed in one file, and `ulimit -f` allows %s",
		    format_size(size).text, format_size(limit).text);
}

bool host_overcommit_is_strict(void)
{
	return kernel_number("/proc/sys/vm", "overcommit_memory", 0) == 2;
}

uint64_t host_mapping_limit(void)
{
	return kernel_number("/proc/sys/vm", "max_map_count", DEFAULT_MAX_MAP_COUNT);
}

/* Without the file, it is what one page of 8-byte page table entries maps. */
uint64_t host_huge_page_size(void)
{
	static _Atomic uint64_t size;
	uint64_t page = getpagesize();

	if (!size)
		size = kernel_number("/sys/kernel/mm/transparent_hugepage", "hpage_pmd_size",
				     page / 8 * page);
	return size;
}
