/* How much host memory this process can still commit without being killed or stalled. */
#ifndef SHMBUF_MEMORY_HEADROOM_H
#define SHMBUF_MEMORY_HEADROOM_H

#include <stdbool.h>
#include <stdint.h>

enum headroom_limit {
	LIMIT_MACHINE,
	LIMIT_CGROUP,
	LIMIT_CGROUP_HIGH,
	LIMIT_NODES,
	LIMIT_COMMIT,
};

/* Under the tightest of those limits, in every enclosing cgroup. */
struct headroom {
	uint64_t available; /* counts the caches that the kernel can drop */
	uint64_t total;
	enum headroom_limit limit; /* that sets `available` */
	bool set_by_cgroup;
};

struct headroom headroom_read(void);

#endif
