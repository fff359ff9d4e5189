#include "shmbuf/memory/placement.h"

#include "shmbuf/base/error.h"
#include "shmbuf/memory/gpu_hooks.h"

#include <numa.h>
#include <numaif.h>

static bool node_exists(int node)
{
	/* A kernel without NUMA lists no nodes. */
	return node == 0 || (node > 0 && numa_bitmask_isbitset(numa_nodes_ptr, node));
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

int placer_begin(struct placer *placer, enum shmbuf_placement placement, int near, void *data,
		 size_t size)
{
	*placer = (struct placer){ .placement = placement };

	int err = resolve_node(placer, near);

	/* Local pages follow the thread, and any policy that the process was started under. */
	if (err || placement == SHMBUF_PLACE_LOCAL || numa_max_node() == 0)
		return err;
	if ((placer->node >= 0 || placer_interleaves(placer)) && !bind_pages(placer, data, size))
		placer->by_first_touch =
			!sched_getaffinity(0, sizeof(placer->home_cpus), &placer->home_cpus);
	return 0;
}

void placer_next_piece(struct placer *placer, size_t index)
{
	if (!placer->by_first_touch)
		return;

	int node = placer->node >= 0 ? placer->node : (int)(index % (numa_max_node() + 1));

	if (node_exists(node))
		numa_run_on_node(node);
}

void placer_end(struct placer *placer)
{
	if (placer->by_first_touch)
		sched_setaffinity(0, sizeof(placer->home_cpus), &placer->home_cpus);
}
