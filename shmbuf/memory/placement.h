/* NUMA placement of shared pages: by mbind, or if that is denied by first touch on the node. */
#ifndef SHMBUF_MEMORY_PLACEMENT_H
#define SHMBUF_MEMORY_PLACEMENT_H

#include <shmbuf/pool.h>

#include <sched.h>

struct placer {
	enum shmbuf_placement placement;
	int node; /* -1 if no single node is meant */
	bool by_first_touch;
	cpu_set_t home_cpus;
};

/* Call on a shared mapping before any of its pages exist, and placer_end() once they all do. */
int placer_begin(struct placer *placer, enum shmbuf_placement placement, int near, void *data,
		 size_t size);

/* Call before touching the index-th piece of the mapping. */
void placer_next_piece(struct placer *placer, size_t index);

void placer_end(struct placer *placer);

/* Whether pages alternate between nodes, which gathering them into huge pages would undo. */
bool placer_interleaves(const struct placer *placer);

#endif
