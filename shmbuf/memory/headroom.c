/* Reads the headroom under the machine's, the cgroups' and the NUMA nodes' limits. */
#include "shmbuf/memory/headroom.h"

#include "shmbuf/base/host.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/placement.h"

#include <numa.h>
#include <stdio.h>

#define UNKNOWN_MEMORY ((uint64_t)1 << 50)
#define NO_LIMIT ((uint64_t)1 << 60)

static uint64_t minus(uint64_t amount, uint64_t taken)
{
	return amount - MIN(amount, taken);
}

static uint64_t kib_at(const struct kernel_file *meminfo, const char *key, uint64_t absent)
{
	return kernel_file_number(meminfo, key, absent / KIB) * KIB;
}

static void apply(struct headroom *room, enum shmbuf_memory_limit limit, uint64_t total,
		  uint64_t available)
{
	room->limits |= limit;
	room->total = MIN(room->total, total);
	if (available < room->available) {
		room->available = available;
		room->tightest = limit;
	}
}

/*
 * File cache, and the slab that file lookups fill. Part of that slab indexes the pages in use, and
 * stays. Version 1 has one figure for all kernel memory, page tables too, so more is left out.
 */
static uint64_t reclaimable(const char *folder, int version, uint64_t usage)
{
	struct kernel_file stat;

	kernel_file_read(&stat, folder, "memory.stat");
	if (version == 1)
		return kernel_file_number(&stat, "total_active_file ", 0) +
		       kernel_file_number(&stat, "total_inactive_file ", 0) +
		       minus(kernel_number(folder, "memory.kmem.usage_in_bytes", 0), usage / 16);
	return kernel_file_number(&stat, "active_file ", 0) +
	       kernel_file_number(&stat, "inactive_file ", 0) +
	       minus(kernel_file_number(&stat, "slab_reclaimable ", 0), usage / 256);
}

/* Past memory.high the kernel stalls the process until it has reclaimed, which may be never. */
static void apply_cgroup(void *room, const char *folder, int version)
{
	uint64_t max = kernel_number(folder, version == 1 ? "memory.limit_in_bytes" : "memory.max",
				     NO_LIMIT);
	uint64_t high = version == 1 ? NO_LIMIT : kernel_number(folder, "memory.high", NO_LIMIT);

	if (MIN(max, high) >= NO_LIMIT)
		return;

	uint64_t usage =
		kernel_number(folder, version == 1 ? "memory.usage_in_bytes" : "memory.current", 0);
	uint64_t used = minus(usage, reclaimable(folder, version, usage));

	if (max < NO_LIMIT)
		apply(room, SHMBUF_LIMIT_CGROUP_MAX, max, minus(max, used));
	if (high < NO_LIMIT)
		apply(room, SHMBUF_LIMIT_CGROUP_HIGH, high, minus(high, used));
}

/* A node has no MemAvailable. The kernel keeps back its watermarks, and part of its low zones. */
static void apply_nodes(struct headroom *room, uint64_t machine_total)
{
	struct node_set usable = placement_usable_nodes();
	uint64_t total = 0, spare = 0;
	bool confined = false;

	for (int node = 0; node <= numa_max_node(); node++)
		confined |= !node_set_has(&usable, node);
	for (int node = 0; confined && node <= numa_max_node(); node++) {
		struct kernel_file meminfo;
		char name[32];

		snprintf(name, sizeof(name), "node%d/meminfo", node);
		if (!node_set_has(&usable, node) ||
		    !kernel_file_read(&meminfo, "/sys/devices/system/node", name))
			continue;
		total += kib_at(&meminfo, "MemTotal:", 0);
		spare += kib_at(&meminfo, "MemFree:", 0) + kib_at(&meminfo, "Active(file):", 0) +
			 kib_at(&meminfo, "Inactive(file):", 0) +
			 kib_at(&meminfo, "SReclaimable:", 0) / 2;
	}
	if (!total || total >= machine_total)
		return;

	uint64_t watermarks = kernel_number("/proc/sys/vm", "min_free_kbytes", 0) * KIB * 3 / 2;

	apply(room, SHMBUF_LIMIT_NODES, total, minus(spare, watermarks + total / 128));
}

struct headroom headroom_read(void)
{
	struct kernel_file meminfo;

	kernel_file_read(&meminfo, "/proc", "meminfo");

	struct headroom room = { kib_at(&meminfo, "MemAvailable:", UNKNOWN_MEMORY),
				 kib_at(&meminfo, "MemTotal:", UNKNOWN_MEMORY) };
	uint64_t commit_limit = kib_at(&meminfo, "CommitLimit:", NO_LIMIT);
	uint64_t uncommitted = minus(commit_limit, kib_at(&meminfo, "Committed_AS:", 0));

	if (numa_max_node() > 0)
		apply_nodes(&room, room.total);
	if (host_overcommit_is_strict())
		apply(&room, SHMBUF_LIMIT_COMMIT, commit_limit, uncommitted);
	cgroups_visit("memory", apply_cgroup, &room);
	return room;
}
