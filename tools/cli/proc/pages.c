/* Looks at a mapping of our own, since the kernel would hold up the owner to report on its one. */
#include "tools/cli/proc/pages.h"

#include "codecs/files/bytes.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* The first line, from the mapping's own on, that starts with `key`. For free(); NULL if none. */
static char *find_line(const char *path, const void *address, const char *key)
{
	FILE *file = fopen(path, "re");
	bool reached = false, found = false;
	char *line = NULL;
	size_t capacity;

	if (!file)
		return NULL;
	while (!found && getline(&line, &capacity, file) > 0) {
		reached |= strtoull(line, NULL, 16) == (uintptr_t)address;
		found = reached && starts_with(line, key);
	}
	fclose(file);
	if (found)
		return line;
	free(line);
	return NULL;
}

/* "7f00 prefer:1 file=/x N0=3 N1=509 kernelpagesize_kB=4" */
static void put_nodes(json_t *row, char *line)
{
	json_t *nodes = json_object();

	for (int field = 0; line; field++) {
		char *word = strsep(&line, " "), *equals = strchr(word, '=');

		if (field == 1)
			put(row, "policy", json_text(word));
		if (word[0] != 'N' || !equals)
			continue;
		*equals = '\0';
		put(nodes, word + 1, json_amount(strtoull(equals + 1, NULL, 10) * getpagesize()));
	}
	put(row, "nodes", nodes);
}

void observe_pages(json_t *row, int fd)
{
	static const char huge_key[] = "ShmemPmdMapped:";
	struct statfs system;
	struct bytes mapped;
	struct stat info;

	/* Reading a hole would fill it. */
	if (fstatfs(fd, &system) || system.f_type != TMPFS_MAGIC || fstat(fd, &info) ||
	    info.st_blocks * 512 < info.st_size || !info.st_size ||
	    bytes_map(&mapped, fd, 0, info.st_size, MAP_PRIVATE))
		return;
	if (!madvise(mapped.data, mapped.size, MADV_POPULATE_READ)) {
		char *nodes = find_line("/proc/self/numa_maps", mapped.data, "");
		char *huge = find_line("/proc/self/smaps", mapped.data, huge_key);

		if (nodes)
			put_nodes(row, nodes);
		if (huge)
			put(row, "huge",
			    json_amount(strtoull(huge + strlen(huge_key), NULL, 10) * KIB));
		free(nodes);
		free(huge);
	}
	bytes_release(&mapped);
}
