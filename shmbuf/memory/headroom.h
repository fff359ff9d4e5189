/* How much host memory this process can still commit without being killed or stalled. */
#ifndef SHMBUF_MEMORY_HEADROOM_H
#define SHMBUF_MEMORY_HEADROOM_H

#include <shmbuf/status.h>

/* Under the tightest of the machine's size and its limits, in every enclosing cgroup. */
struct headroom {
	uint64_t available; /* counts the caches that the kernel can drop */
	uint64_t total;
	unsigned limits;   /* each enum shmbuf_memory_limit that is set */
	unsigned tightest; /* the one that sets `available`, or 0 */
};

struct headroom headroom_read(void);

#endif
