/* What the kernels in steps.cu take, and how their threads share a step. */
#ifndef OPS_GPU_ARGS_H
#define OPS_GPU_ARGS_H

#include "cudadrv/launch.h"
#include "ops/step.h"

#define STEP_THREADS 256

/* A thread takes this many neighbours on a walk's first axis at once. */
#define QUAD 4

/* And, in the kernels for floats, this many quads, to keep enough loads in flight. */
#define FLOAT_QUADS 2

/* The kernel for dense rows takes more, of this many inputs at most. Any others are constants. */
#define DENSE_QUADS 4
#define DENSE_INPUTS 2

/* A fold's value so far, and for an index where that lies. */
struct gathered {
	union cell cell;
	int64_t place;
};

struct sharing {
	uint32_t lanes;	 /* threads of a block that gather one output; a power of two */
	uint32_t parts;	 /* blocks that do; past 1, they leave `partials` for a second launch */
	bool by_columns; /* neighbouring threads have neighbouring outputs, and not the same one */
	bool joins;	 /* this is that second launch */
	struct gathered *partials;
};

struct step_args {
	struct step step;
	struct sharing sharing;

	/* For a batch, in place of the above. */
	const struct step *steps;
	const uint32_t *starts;
};

DECLARE_KERNEL(map_floats, struct step_args, STEP_THREADS)
DECLARE_KERNEL(fold_floats, struct step_args, STEP_THREADS)
DECLARE_KERNEL(dense_map, struct step_args, STEP_THREADS)
DECLARE_KERNEL(dense_fold, struct step_args, STEP_THREADS)
DECLARE_KERNEL(any_steps, struct step_args, STEP_THREADS)

SCALAR uint64_t quads_in_row(const struct walk *walk)
{
	return ((uint64_t)walk->axes[0].size + QUAD - 1) / QUAD;
}

SCALAR uint64_t quads_in(const struct walk *walk)
{
	uint64_t quads = quads_in_row(walk);

	for (int axis = 1; axis < walk->rank; axis++)
		quads *= walk->axes[axis].size;
	return quads;
}

/* The least power of two that is at least `count`, but no more than `most`. */
SCALAR uint32_t power_of_two_for(uint64_t count, uint32_t most)
{
	uint32_t power = 1;

	while (power < count && power < most)
		power *= 2;
	return power;
}

SCALAR struct sharing share_fold(const struct step *step)
{
	struct sharing sharing = { 1, 1 };
	uint32_t most = STEP_THREADS;

	sharing.by_columns = step_spread(step, &step->kept) < step_spread(step, &step->reduced);
	if (sharing.by_columns)
		most /= power_of_two_for(step->kept.count, 64);
	sharing.lanes = power_of_two_for(quads_in(&step->reduced) / 4, most);
	return sharing;
}

#endif
