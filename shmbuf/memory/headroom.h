#ifndef SHMBUF_MEMORY_HEADROOM_H
#define SHMBUF_MEMORY_HEADROOM_H

#include <stdbool.h>
#include <stdint.h>

/* Host memory under the tightest of the machine's and every enclosing cgroup's limits. */
struct headroom {
	uint64_t available; /* counts file cache, which the kernel can drop */
	uint64_t total;
	bool set_by_cgroup; /* `available` is a cgroup's */
};

struct headroom headroom_read(void);

#endif
