#include "shmbuf/memory/headroom.h"

#include "shmbuf/base/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct cgroup_files {
	const char *line_mark; /* what precedes the path in /proc/self/cgroup */
	const char *mount, *limit, *usage, *active_cache, *inactive_cache;
};

static const struct cgroup_files cgroup_versions[] = {
	{ "::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file ",
	  "inactive_file " },
	{ ":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
	  "total_active_file ", "total_inactive_file " },
};

/* The number after `key` on the first line that starts with it; `absent` if there is none. */
static uint64_t read_number(const char *folder, const char *name, const char *key, uint64_t absent)
{
	char text[PATH_MAX + 64], *end;
	uint64_t number = absent;

	snprintf(text, sizeof(text), "%s/%s", folder, name);
	FILE *file = fopen(text, "re");

	if (!file)
		return absent;
	while (fgets(text, sizeof(text), file)) {
		if (strncmp(text, key, strlen(key)) != 0)
			continue;
		number = strtoull(text + strlen(key), &end, 10);
		if (end == text + strlen(key))
			number = absent;
		break;
	}
	fclose(file);
	return number;
}

static void apply_cgroup(struct headroom *room, const struct cgroup_files *files,
			 const char *folder)
{
	uint64_t limit = read_number(folder, files->limit, "", UINT64_MAX);

	if (limit >= (uint64_t)1 << 60)
		return;

	uint64_t usage = read_number(folder, files->usage, "", 0);
	uint64_t cache = read_number(folder, "memory.stat", files->active_cache, 0) +
			 read_number(folder, "memory.stat", files->inactive_cache, 0);
	uint64_t available = limit - MIN(limit, usage - MIN(usage, cache));

	room->total = MIN(room->total, limit);
	if (available < room->available) {
		room->available = available;
		room->set_by_cgroup = true;
	}
}

/* Walking up also finds the limit in a container that mounts only its own group. */
static void apply_ancestry(struct headroom *room, const struct cgroup_files *files,
			   const char *path)
{
	char folder[PATH_MAX];

	snprintf(folder, sizeof(folder), "%s%.*s", files->mount, (int)strcspn(path, "\n"), path);
	for (;;) {
		apply_cgroup(room, files, folder);
		if (strlen(folder) <= strlen(files->mount))
			return;
		*strrchr(folder, '/') = '\0';
	}
}

struct headroom headroom_read(void)
{
	const uint64_t unknown_kib = (uint64_t)1 << 40;
	struct headroom room = {
		.available = read_number("/proc", "meminfo", "MemAvailable:", unknown_kib) * KIB,
		.total = read_number("/proc", "meminfo", "MemTotal:", unknown_kib) * KIB,
	};
	FILE *groups = fopen("/proc/self/cgroup", "re");
	char line[PATH_MAX];

	if (!groups)
		return room;
	while (fgets(line, sizeof(line), groups)) {
		for (size_t i = 0; i < ARRAY_SIZE(cgroup_versions); i++) {
			const struct cgroup_files *files = &cgroup_versions[i];
			const char *mark = strstr(line, files->line_mark);

			if (mark && mark == strchr(line, ':'))
				apply_ancestry(&room, files, mark + strlen(files->line_mark));
		}
	}
	fclose(groups);
	return room;
}
