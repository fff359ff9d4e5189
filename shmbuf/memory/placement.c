/* Choosing the NUMA node of new pages, and getting them there. */
#include "shmbuf/memory/placement.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/gpu_hooks.h"

#include <numa.h>
#include <numaif.h>
#include <stdlib.h>
#include <string.h>

/* MPOL_F_STATIC_NODES and MPOL_F_NUMA_BALANCING, which leave the nodes' numbers as they are. */
#define POLICY_FLAGS (1 << 15 | 1 << 13)

static bool node_exists(int node)
{
	/* A kernel without NUMA lists no nodes. */
	return node == 0 || (node > 0 && numa_bitmask_isbitset(numa_nodes_ptr, node));
}

/* get_mempolicy() would tell, but containers deny it. */
static struct node_set cpuset_nodes(void)
{
	struct node_set set = { 0 };
	struct kernel_file status;

	kernel_file_read(&status, PROC_SELF, "status");

	char *at = (char *)kernel_file_find(&status, "Mems_allowed_list:");

	if (!at)
		memset(&set, 0xff, sizeof(set));
	for (; at; at = *at == ',' ? at + 1 : NULL) {
		unsigned long node = strtoul(at, &at, 10);
		unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : node;

		for (; node <= MIN(last, 8 * sizeof(set) - 1); node++)
			set.words[node / 64] |= 1UL << node % 64;
	}
	return set;
}

struct node_set placement_usable_nodes(void)
{
	struct node_set set = cpuset_nodes(), bound;
	int mode;

	if (!get_mempolicy(&mode, bound.words, 8 * sizeof(bound), NULL, 0) &&
	    (mode & ~POLICY_FLAGS) == MPOL_BIND)
		for (size_t i = 0; i < ARRAY_SIZE(set.words); i++)
			set.words[i] &= bound.words[i];
	return set;
}

static int resolve_node(struct placer *placer, int near)
{
	unsigned cpu, node;

	placer->node = -1;
	switch (placer->placement) {
	case SHMBUF_PLACE_LOCAL:
		if (!getcpu(&cpu, &node))
			placer->node = (int)node;
		return 0;
	case SHMBUF_PLACE_NODE:
		if (!node_exists(near))
			return fail(EINVAL, "there is no NUMA node %d; the highest is %d", near,
				    numa_max_node());
		placer->node = near;
		return 0;
	case SHMBUF_PLACE_INTERLEAVE:
		return 0;
	case SHMBUF_PLACE_GPU:
		return gpu_hooks.numa_node(SHMBUF_CUDA(near), &placer->node);
	}
	return fail(EINVAL, "unknown placement %d", placer->placement);
}

bool placer_interleaves(const struct placer *placer)
{
	return placer->placement == SHMBUF_PLACE_INTERLEAVE && numa_max_node() > 0;
}

/* A preferred node spills over when it is full, where a bound one would call the OOM killer. */
static bool bind_pages(const struct placer *placer, void *data, size_t size)
{
	struct bitmask *nodes = numa_allocate_nodemask();

	if (placer_interleaves(placer))
		copy_bitmask_to_bitmask(numa_all_nodes_ptr, nodes);
	else
		numa_bitmask_setbit(nodes, placer->node);

	bool bound =
		!mbind(data, size, placer_interleaves(placer) ? MPOL_INTERLEAVE : MPOL_PREFERRED,
		       nodes->maskp, nodes->size + 1, 0);

	numa_free_nodemask(nodes);
	return bound;
}

/* Returns NULL, or why the node cannot be had. */
static const char *reach_node(struct placer *placer, void *data, size_t size)
{
	struct node_set allowed = cpuset_nodes(), only = { 0 };

	if (!node_set_has(&allowed, placer->node))
		return "it has no memory, or the cpuset.mems of this process leaves it out";
	only.words[placer->node / 64] = 1UL << placer->node % 64;
	if (bind_pages(placer, data, size) || !memcmp(&allowed, &only, sizeof(only)))
		return NULL;
	placer->by_first_touch = !sched_getaffinity(0, sizeof(cpu_set_t), &placer->home_cpus) &&
				 !numa_run_on_node(placer->node);
	return placer->by_first_touch
		       ? NULL
		       : "mbind is denied, and this process may run on none of the node's CPUs";
}

int placer_begin(struct placer *placer, enum shmbuf_placement placement, int near, void *data,
		 size_t size)
{
	*placer = (struct placer){ .placement = placement };

	int err = resolve_node(placer, near);

	/* Local pages follow the thread, and any policy that the process was started under. */
	if (err || placement == SHMBUF_PLACE_LOCAL || numa_max_node() == 0)
		return err;
	if (placer_interleaves(placer) && !bind_pages(placer, data, size))
		placer->by_first_touch =
			!sched_getaffinity(0, sizeof(cpu_set_t), &placer->home_cpus);

	const char *obstacle = placer->node < 0 ? NULL : reach_node(placer, data, size);

	if (obstacle && placement == SHMBUF_PLACE_NODE)
		return fail(EINVAL, "memory cannot be placed on NUMA node %d: %s", near, obstacle);
	/* Nearness to a GPU is a wish. The segment then shows no node. */
	if (obstacle)
		placer->node = -1;
	return 0;
}

void placer_next_piece(struct placer *placer, size_t index)
{
	int node = (int)(index % (numa_max_node() + 1));

	if (placer->by_first_touch && placer_interleaves(placer) && node_exists(node))
		numa_run_on_node(node);
}

void placer_end(struct placer *placer)
{
	if (placer->by_first_touch)
		sched_setaffinity(0, sizeof(placer->home_cpus), &placer->home_cpus);
}
