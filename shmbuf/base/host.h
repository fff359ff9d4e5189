/* The limits and settings of the host, as /proc, /sys and the cgroup files give them. */
#ifndef SHMBUF_BASE_HOST_H
#define SHMBUF_BASE_HOST_H

#include "shmbuf/base/error.h"

#include <stdbool.h>

/* Unlike /proc/self, it still works after the main thread has ended. */
#define PROC_SELF "/proc/thread-self"

struct kernel_file {
	char text[8192];
};

/* A file that cannot be read is empty. Returns whether it has text. */
bool kernel_file_read(struct kernel_file *file, const char *folder, const char *name);

/* What follows the first `key` that starts a word, or NULL. */
const char *kernel_file_find(const struct kernel_file *file, const char *key);
uint64_t kernel_file_number(const struct kernel_file *file, const char *key, uint64_t absent);

/* The number that a file starts with. */
uint64_t kernel_number(const char *folder, const char *name, uint64_t absent);

/* Visit the folder of each cgroup that encloses this process, for `controller`. */
void cgroups_visit(const char *controller,
		   void (*visit)(void *context, const char *folder, int version), void *context);

/* The tightest cgroup's share of CPU time, in thousandths of a CPU. 0 if there is no quota. */
uint32_t host_cpu_quota(void);

/* `ulimit -f`, which covers memfds too. A call that goes past it raises SIGXFSZ. */
uint64_t host_file_size_limit(void);

/* @return 0, or -ENOMEM if a memfd may not be this long. */
int host_check_memfd_size(uint64_t size);

/* vm.overcommit_memory is 2, so touching a hole in a memfd may raise SIGBUS. */
bool host_overcommit_is_strict(void);

/* vm.max_map_count. */
uint64_t host_mapping_limit(void);

/* Of a transparent huge page. */
uint64_t host_huge_page_size(void);

#endif
