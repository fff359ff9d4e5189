/* Running steps on the CPU. All of it happens inside parallel_for(). */
#ifndef OPS_CPU_CPU_H
#define OPS_CPU_CPU_H

#include "ops/cpu/kernels.h"

/* Whether the step is so simple that cpu_run_flat() can do it. */
bool cpu_step_is_flat(const struct step *step);
void cpu_run_flat(const struct step *step);

/* Copies only the part of such a step that is in use. */
void flat_step_assign(struct step *to, const struct step *from);

void cpu_map(const struct step *step);
void cpu_softmax_rows(const struct step *step);
int cpu_fold(const struct step *step);

/* Quicker ways for some folds. Each returns false if the step is not of its kind. */
bool cpu_fold_taps(const struct step *step, const struct fold_loops *loops);
bool cpu_fold_pairs(const struct step *step, const struct fold_loops *loops);

/* Any step, where the caller is a task of parallel_for(). */
static inline int cpu_run(const struct step *step)
{
	if (step->is_flat)
		cpu_run_flat(step);
	else if (step->recipe.fold)
		return cpu_fold(step);
	else if (step->recipe.along_rows)
		cpu_softmax_rows(step);
	else
		cpu_map(step);
	return 0;
}

/* The fold loop that takes the step's inputs as they are, or 0 if its formula must come first. */
int fused_fold(const struct recipe *recipe);

#endif
