/* NUMA placement of shared pages: by mbind, or if that is denied by first touch on the node. */
#ifndef SHMBUF_MEMORY_PLACEMENT_H
#define SHMBUF_MEMORY_PLACEMENT_H

#include <shmbuf/pool.h>

#include <sched.h>

/* Linux has at most 1,024 nodes. */
struct node_set {
	unsigned long words[16];
};

static inline bool node_set_has(const struct node_set *set, int node)
{
	return (unsigned)node < 8 * sizeof(*set) && set->words[node / 64] >> node % 64 & 1;
}

/* The nodes whose memory this thread may use: those of its cpuset, and of a binding policy. */
struct node_set placement_usable_nodes(void);

struct placer {
	enum shmbuf_placement placement;
	int node; /* -1 if no single node is meant */
	bool by_first_touch;
	cpu_set_t home_cpus;
};

/* Call on a shared mapping before any of its pages exist, and placer_end() once they all do. */
int placer_begin(struct placer *placer, enum shmbuf_placement placement, int near, void *data,
		 size_t size);

/* Call before touching the index-th piece of the mapping, if it is interleaved. */
void placer_next_piece(struct placer *placer, size_t index);

void placer_end(struct placer *placer);

/* Whether pages alternate between nodes, which gathering them into huge pages would undo. */
bool placer_interleaves(const struct placer *placer);

#endif
